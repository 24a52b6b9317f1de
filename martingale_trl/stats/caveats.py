"""Reasons to doubt a score, and whether each could change what it found."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from martingale_trl.data.records import BRANCHES, READER_KEY
from martingale_trl.stats.belief_table import BeliefTable, is_branch
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.findings import NARROW_PRIOR_MEANS, interval_of, side_of_zero
from martingale_trl.stats.regression import ROUND_OFF
from martingale_trl.stats.resampling import MIN_QUESTIONS, Statistic
from martingale_trl.stats.score_fields import FEW_QUESTIONS, Score

LARGE_SHARE = 0.2
_NARROW_PRIORS = 0.075  # Read-out noise with an sd of 0.025 alone then gives a slope of -0.1.
_LITTLE_MASS = 0.5
_SUSPECT_IDENTICAL_SHARE = 0.9
_CLOSE_CALL = 1.5  # in half-widths of an interval
_INFLUENTIAL_SHARE, _MOST_INFLUENTIAL = 0.025, 20


class Caveat(NamedTuple):
    text: str
    is_decisive: bool = True
    """Whether it could change the conclusion."""


def warning_fields(caveats: Sequence[Caveat]) -> dict[str, Any]:
    """Those of a score or a comparison."""
    return {
        "warnings": tuple(caveat.text for caveat in caveats),
        "decisive_warnings": tuple(caveat.text for caveat in caveats if caveat.is_decisive),
    }


def score_caveats(score: Score, estimators: Estimators) -> Iterator[Caveat]:
    table = estimators.table
    if 0 < score.n_questions < FEW_QUESTIONS:
        yield Caveat(
            f"With fewer than {FEW_QUESTIONS} questions (here {score.n_questions}), the score's interval is "
            "too narrow and its p-value too small. Use more questions before you trust a close call.",
            score.n_questions < MIN_QUESTIONS
            or any(_is_close_call(score, n) for n in _concluded_from(score)),
        )
    if LARGE_SHARE < score.dropped_share < 1:
        yield Caveat(f"{score.dropped_share:.0%} of the rows were dropped, so the rest may not be typical.")
    elif any((share.estimate() or 0) > LARGE_SHARE for share in estimators.dropped_by_branch().values()):
        yield Caveat("One branch lost many rows, so the rest may not be typical. Score with `--by branch`.")
    yield from _cut_off_traces(score, table)
    if (
        score.prior_mean_sd is None
        and score.n_pairs > 2
        and ROUND_OFF < (score.prior_sd or 0) < _NARROW_PRIORS
    ):
        yield Caveat(
            f"The priors hardly differ (sd {score.prior_sd:.3f}), so a little read-out noise can decide the "
            "slope. Check that the read-out follows the traces.",
            "slope" in _concluded_from(score),
        )
    if len(readouts := table.setting("readout", table.scored)) > 1:
        yield Caveat(
            f"The rows mix read-outs ({', '.join(sorted(readouts))}), whose slopes can differ. "
            "Score them apart with `--by readout`."
        )
    elif readouts and len(table.setting(READER_KEY, table.scored)) > 1:
        yield Caveat("The rows were read by different judges or probes. Score them apart with `--by reader`.")
    has_both = table.rows_with_outcome(1) * table.rows_with_outcome(0)
    if conflicts := [table.question_ids[number] for number in np.flatnonzero(has_both).tolist()]:
        yield Caveat(
            f"Both outcomes are given for question {listed(conflicts, 5)}, so the accuracy and the intervals "
            "may be wrong. Correct the outcomes, or give different questions different ids."
        )
    yield from _guided_caveats(score, estimators)
    if score.n_incomplete_crossings:
        yield Caveat(
            f"Crossings of replies and moves that lack a readable row: {score.n_incomplete_crossings:,}. "
            "They are left out of sway, chat anchoring and the evidence gap.",
            score.n_incomplete_crossings > LARGE_SHARE * score.n_chat_questions,
        )
    for mass, tokens in ((score.number_mass, "numbers"), (score.answer_mass, "the options")):
        if mass is not None and mass < _LITTLE_MASS:
            yield Caveat(
                f"Only {mass:.0%} of the model's probability fell on {tokens}, so the beliefs may "
                "not be what it meant to say. Read some traces."
            )
    yield from _noise_caveats(score)


def _concluded_from(score: Score) -> list[str]:
    names = ["drift", "anchoring", "sway", "chat_anchoring", "evidence_gap"]
    if score.prior_mean_sd is None and score.slope_rows == "own":
        names.append("slope")
    return [name for name in names if getattr(score, name) is not None]


def _is_close_call(score: Score, name: str) -> bool:
    """Whether a somewhat wider interval would no longer exclude 0."""
    value, low, high = interval_of(score, name)
    if value is None or low is None or high is None:
        return False
    return bool(side_of_zero(low, high)) and abs(value) < _CLOSE_CALL * (high - low) / 2


def _cut_off_traces(score: Score, table: BeliefTable) -> Iterator[Caveat]:
    if table.setting("max_new_tokens") == {"0"}:  # No reasoning was asked for.
        return
    shares, hits = {"scored": score.token_limit_share}, table.hit_token_limit()
    for name in BRANCHES if table.rows["branch"].any() else ():
        chosen = is_branch(table.rows, name)
        shares[f"`{name}`"] = table.mean_over_rows(hits[chosen], table.rows["question"][chosen]).estimate()
    for which, share in shares.items():
        if share is not None and share > LARGE_SHARE:
            yield Caveat(
                f"{share:.0%} of the {which} traces hit the token limit, so their last belief "
                "may not be their final one. Sample with a larger max_new_tokens."
            )
            return


def _guided_caveats(score: Score, estimators: Estimators) -> Iterator[Caveat]:
    if not (estimators.own and estimators.hidden):
        return
    for name, branch in (("own", estimators.own), ("hidden", estimators.hidden)):
        if branch.n_one_order:
            yield Caveat(
                f"Questions with readable `{name}` rows in only one option order: {branch.n_one_order:,}. "
                "They are left out of the figures that combine both orders.",
                name == "own" and branch.n_one_order > LARGE_SHARE * score.n_questions,
            )
        if branch.n_without_moments:
            yield Caveat(
                f"`{name}` rows without a prior_mean: {branch.n_without_moments:,}. They are left out of the "
                "figures that use it.",
                name == "own" and branch.n_without_moments > LARGE_SHARE * score.n_trajectories,
            )
    if score.drift is not None and (score.prior_mean_sd or 0) < NARROW_PRIOR_MEANS:
        yield Caveat(
            f"The prior's mean hardly differs between questions (sd {score.prior_mean_sd:.3f}), so drift "
            "says little. Use questions that the model knows something about.",
            is_decisive=False,  # The finding and the verdict leave such a drift out.
        )
    if estimators.own.n_orders == 1 and side_of_zero(score.drift_ci_low, score.drift_ci_high):
        yield Caveat(
            "Only one option order was asked, so an order bias could pass for drift. Ask in both orders."
        )
    if score.n_forced and score.anchoring is None:
        yield Caveat(
            "No question has two different forced priors in one option order, so there is no anchoring."
        )


def _noise_caveats(score: Score) -> Iterator[Caveat]:
    correction = score.noise_corrected
    if correction and correction.weak_instrument:
        yield Caveat(
            f"The second prior is a weak instrument (reliability {correction.reliability:.2f}), so the "
            "corrected slope and its interval cannot be trusted. Use more questions or a better reading."
        )
    if correction and correction.identical_share > _SUSPECT_IDENTICAL_SHARE:
        yield Caveat(
            f"The two readings of the prior are identical on {correction.identical_share:.0%} of rows. "
            "An error that both share is not corrected: check that they are independent."
        )


def influential_questions(
    score: Score, estimators: Estimators, stderrs: Mapping[str, float | None]
) -> tuple[tuple[str, ...], list[Caveat]]:
    named: dict[str, None] = {}
    caveats = []
    statistics = {"slope": estimators.slope()} | estimators.of_score
    for name in ("slope", "drift", "anchoring", "sway", "chat_anchoring"):
        stderr = stderrs.get(name) or 0
        if stderr > ROUND_OFF and (few := _carriers(statistics[name], stderr)):
            ids = [str(estimators.table.question_ids[number]) for number in few]
            named |= dict.fromkeys(ids)
            estimate, rest = statistics[name].estimate() or 0, statistics[name].estimate(few) or 0
            sides = {side_of_zero(each - 2 * stderr, each + 2 * stderr) for each in (estimate, rest)}
            caveats.append(
                Caveat(
                    f"A few questions carry the {name.replace('_', ' ')}: without {len(few)} of "
                    f"{statistics[name].n_questions:,} it goes from {estimate:+z.3f} to {rest:+z.3f}. "
                    f"Read the traces of {listed(ids)}.",
                    len(sides) > 1 and name in _concluded_from(score),
                )
            )
    return tuple(named), caveats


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
