"""Reasons to doubt a score."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from martingale_trl.data.records import READER_KEY
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.findings import NARROW_PRIOR_MEANS, side_of_zero
from martingale_trl.stats.regression import ROUND_OFF
from martingale_trl.stats.resampling import MIN_QUESTIONS, Statistic
from martingale_trl.stats.score_fields import FEW_QUESTIONS, Score

_LARGE_SHARE = 0.2
_NARROW_PRIORS = 0.075  # Read-out noise with an sd of 0.025 alone then gives a slope of -0.1.
_LITTLE_NUMBER_MASS = 0.5
_INFLUENTIAL_SHARE, _MOST_INFLUENTIAL = 0.025, 20


def score_warnings(score: Score, estimators: Estimators) -> Iterator[str]:
    table = estimators.table
    if 0 < score.n_questions < FEW_QUESTIONS:
        yield (
            f"With fewer than {FEW_QUESTIONS} questions (here {score.n_questions}), the score's interval is "
            "too narrow and its p-value too small. Use more questions before you trust a close call."
        )
    if _LARGE_SHARE < score.dropped_share < 1:
        yield f"{score.dropped_share:.0%} of the rows were dropped, so the rest may not be typical."
    elif any((share.estimate() or 0) > _LARGE_SHARE for share in estimators.dropped_by_branch().values()):
        yield "One branch lost many rows, so the rest may not be typical. Score with `--by branch`."
    # Guided reasoning is closed at its budget by design, and the belief is still read.
    if not table.is_guided and (score.token_limit_share or 0) > _LARGE_SHARE:
        yield (
            f"{score.token_limit_share:.0%} of the scored traces hit the token limit, so their last belief "
            "may not be their final one. Sample with a larger max_new_tokens."
        )
    if (
        score.prior_mean_sd is None
        and score.n_pairs > 2
        and ROUND_OFF < (score.prior_sd or 0) < _NARROW_PRIORS
    ):
        yield (
            f"The priors hardly differ (sd {score.prior_sd:.3f}), so a little read-out noise can decide the "
            "slope. Check that the read-out follows the traces."
        )
    if len(readouts := table.setting("readout", table.scored)) > 1:
        yield (
            f"The rows mix read-outs ({', '.join(sorted(readouts))}), whose slopes can differ. "
            "Score them apart with `--by readout`."
        )
    elif readouts and len(table.setting(READER_KEY, table.scored)) > 1:
        yield "The rows were read by different judges or probes. Score them apart with `--by reader`."
    has_both = table.rows_with_outcome(1) * table.rows_with_outcome(0)
    if conflicts := [table.question_ids[number] for number in np.flatnonzero(has_both).tolist()]:
        yield (
            f"Both outcomes are given for question {listed(conflicts, 5)}, so the accuracy and the intervals "
            "may be wrong. Correct the outcomes, or give different questions different ids."
        )
    yield from _guided_warnings(score, estimators)


def _guided_warnings(score: Score, estimators: Estimators) -> Iterator[str]:
    if not (estimators.own and estimators.hidden):
        return
    for name, branch in (("own", estimators.own), ("hidden", estimators.hidden)):
        if branch.n_one_order:
            yield (
                f"Questions with readable `{name}` rows in only one option order: {branch.n_one_order:,}. "
                "They are left out of the figures that combine both orders."
            )
        if branch.n_without_moments:
            yield (
                f"`{name}` rows without a prior_mean: {branch.n_without_moments:,}. They are left out of the "
                "figures that use it."
            )
    if score.drift is not None and (score.prior_mean_sd or 0) < NARROW_PRIOR_MEANS:
        yield (
            f"The prior's mean hardly differs between questions (sd {score.prior_mean_sd:.3f}), so drift "
            "says little. Use questions that the model knows something about."
        )
    if estimators.own.n_orders == 1 and side_of_zero(score.drift_ci_low, score.drift_ci_high):
        yield "Only one option order was asked, so an order bias could pass for drift. Ask in both orders."
    if score.n_forced and score.anchoring is None:
        yield "No question has two different forced priors in one option order, so there is no anchoring."
    if score.number_mass is not None and score.number_mass < _LITTLE_NUMBER_MASS:
        yield (
            f"Only {score.number_mass:.0%} of the model's probability fell on numbers, so the beliefs may "
            "not be what it meant to say. Read some traces."
        )


def influential_questions(
    estimators: Estimators, stderrs: Mapping[str, float | None]
) -> tuple[tuple[str, ...], list[str]]:
    named: dict[str, None] = {}
    warnings = []
    statistics = {"slope": estimators.slope()} | estimators.of_score
    for name, statistic in statistics.items():
        stderr = (stderrs.get(name) or 0) if name in ("slope", "drift", "anchoring") else 0
        if stderr > ROUND_OFF and (few := _carriers(statistic, stderr)):
            ids = [str(estimators.table.question_ids[number]) for number in few]
            named |= dict.fromkeys(ids)
            warnings.append(
                f"A few questions carry the {name}: without {len(few)} of {statistic.n_questions:,} it goes "
                f"from {statistic.estimate():+z.3f} to {statistic.estimate(few):+z.3f}. "
                f"Read the traces of {listed(ids)}."
            )
    return tuple(named), warnings


def _carriers(statistic: Statistic, stderr: float) -> list[int]:
    """The fewest questions that pull one way, hold half of the variance, and move the estimate by `stderr`.

    Leaving out the most influential few moves any estimate. Holding half of its variance is what is rare.
    """
    estimate, (questions, without) = statistic.estimate(), statistic.leave_one_out()
    if estimate is None or len(questions) < MIN_QUESTIONS or not np.isfinite(without).all():
        return []
    most = min(int(np.ceil(_INFLUENTIAL_SHARE * len(questions))), _MOST_INFLUENTIAL)
    pulls, found = without - without.mean(), []
    by_pull = np.argsort(pulls)
    for strongest in (by_pull[:most], by_pull[::-1][:most]):
        holds_half = np.cumsum(pulls[strongest] ** 2) > pulls @ pulls / 2
        for count in np.flatnonzero(holds_half) + 1:
            few = questions[strongest[:count]].tolist()
            if (rest := statistic.estimate(few)) is not None and abs(rest - estimate) > stderr:
                found = few
                break
    return found


def listed(names: Sequence[Hashable], most: int = _MOST_INFLUENTIAL) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(each)[:80] for each in names[:most]) + rest
