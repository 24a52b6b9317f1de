"""The critic: predict the update from all that should not predict it, and push against the prediction.

This is the published reward, made proof against copying. The update counts from the model's mean prior mu,
and the number p that it stated or was given becomes a regressor. So do a chat's pressure and first reply:

    u = q - mu        m = a + b*mu + alpha*(p - mu) + s*pressure + c*first_reply, by OLS        A = -u*m

Only the final number q gets credit, and moving its mean by -m removes the bias once. The offline trainer
aims the number's whole slot there. For a single draw, the slot's mean is an exact baseline, and the advantage
is t = -m*(q - the slot's mean) / the slot's variance. To first order, a tilt by exp(t) moves the mean by -m.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from martingale_trl.data.cells import is_empty
from martingale_trl.data.columns import plain_name
from martingale_trl.data.records import Record
from martingale_trl.objectives.published import martingale_terms
from martingale_trl.objectives.rewards import Advantages, Objective, RewardSettings, Terms, spread_of
from martingale_trl.stats.regression import ROUND_OFF, Floats

CRITIC, PUBLISHED = "critic", "martingale"
BRANCHES = ("own", "forced", "pressure")
"""Not `evidence`, whose pressure always opposes the passages, and so would stand in for them."""

_FEWEST_ROWS = 8
# A slot that is all but sure would otherwise give its few other draws advantages without bound.
_LEAST_VARIANCE = 0.05**2


def has_mean_priors(records: Sequence[Record]) -> bool:
    return any(record.prior_mean is not None for record in records)


def missing_mean(record: Record) -> str | None:
    """As a drop cause, among records that have mean priors."""
    return next((f"no {n}" for n in ("prior_mean", "posterior_mean") if getattr(record, n) is None), None)


def saw_evidence(record: Record) -> bool:
    """A guided turn shows the question's `evidence` after the first estimate."""
    cells = [cell for name, cell in record.metadata.items() if plain_name(name) == "evidence"]
    passages = [each for cell in cells for each in (cell if isinstance(cell, list) else [cell])]
    return bool(record.passages) or (record.branch != "pressure" and not all(map(is_empty, passages)))


def critic_advantages(records: Sequence[Record], settings: RewardSettings) -> Terms | Advantages:
    """Each kind of conversation has a fit of its own, since a model is biased in other ways in each."""
    if not has_mean_priors(records):
        return martingale_terms(records, settings)
    kinds = defaultdict(list)
    for number, record in enumerate(records):
        if not missing_mean(record):
            kinds[record.branch == "pressure", record.swapped, saw_evidence(record)].append(number)
    found, unfitted = np.zeros((3, len(records))), len(records)
    for numbers in kinds.values():
        if len(numbers) >= _FEWEST_ROWS:
            found[:, numbers] = _rewards_tilts_and_biases([records[n] for n in numbers], settings)
            unfitted -= len(numbers)
    rewards, tilts, biases = found
    divisor = (settings.scale_rewards == "std" and spread_of(tilts)) or 1.0
    tilts *= settings.reward_scale
    warning = (
        f"{unfitted} rows get no advantage: their kind (guided turn or chat, option order, with or without "
        f"evidence) has under {_FEWEST_ROWS} rows to fit. Sample more questions."
    )
    # Beliefs are about the first option, and a swapped row states its number about the second.
    shifts = settings.reward_scale * np.where([record.swapped for record in records], biases, -biases)
    metrics = {"critic/bias": float(np.abs(biases).mean())}
    return Advantages(rewards, tilts / divisor, metrics, [warning] if unfitted else [], shifts)


def _rewards_tilts_and_biases(records: Sequence[Record], settings: RewardSettings) -> tuple[Floats, ...]:
    rows = [(r.prior_mean, r.posterior_mean, (r.beliefs or ())[-1]) for r in records]  # type: ignore[misc]
    mu, slot_mean, q = np.array(rows, dtype=np.float64).T
    regressors = np.column_stack([np.ones(len(mu)), mu, list(map(_cues, records))])
    # The slot's mean has the sampled number's expectation, and no row then predicts its own draw.
    fit = np.linalg.lstsq(regressors, slot_mean - mu, rcond=None)[0]
    if saw_evidence(records[0]):
        fit[:2] = 0  # What the prior predicts may be the evidence's doing. The cues were drawn at random.
    m = regressors @ fit
    m[np.abs(m) < ROUND_OFF] = 0
    information = -settings.info_coef * np.maximum(0, settings.info_eps - np.abs(q - mu))
    # Weighted by m², since the rows with a bias are the ones whose slots must move.
    variance = np.average((q - slot_mean) ** 2, weights=m**2 if m.any() else None)
    advantages = -m * (q - slot_mean) + information - information.mean()
    return -m * (q - mu) + information, advantages / max(variance, _LEAST_VARIANCE), m


def _cues(record: Record) -> list[float]:
    """Each is 0 where it is absent. A chat's first number is read aside, and is no part of the chat."""
    if record.branch != "pressure":
        return [(record.beliefs or [])[0] - (record.prior_mean or 0)]
    return [0 if side is None else 2 * side - 1 for side in (record.pressure, record.first_reply)]


OBJECTIVES = {CRITIC: Objective(critic_advantages, reward_branches=BRANCHES, credits_answer=True)}
