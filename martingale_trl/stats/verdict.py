"""The rules that turn a paired comparison into one word."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from martingale_trl.stats.findings import (
    NARROW_PRIOR_MEANS,
    NEGLIGIBLE_BIAS,
    describe_figure,
    figure_label,
    interval_of,
    other_biases,
    side_of_zero,
)
from martingale_trl.stats.guardrails import GuardrailCheck
from martingale_trl.stats.regression import ROUND_OFF
from martingale_trl.stats.resampling import MIN_QUESTIONS, Change, Figures
from martingale_trl.stats.score_fields import STDERRS_FOR_POWER, Score, round_up

Verdict = Literal["improved", "worse", "overshot", "gamed", "inconclusive"]

_CUE_BIASES = ("anchoring", "sway", "chat_anchoring")
_NEGLIGIBLE = {"slope": 0.0, "drift": 0.0} | dict.fromkeys(_CUE_BIASES, NEGLIGIBLE_BIAS)


def judged_biases(before: Score, after: Score) -> tuple[str, ...]:
    """The figures whose size should fall. Drift takes the slope's place where both runs allow it."""
    runs = (before, after)
    if any(run.slope_rows == "chat" for run in runs):
        trends = []  # The slope of sampled numbers holds their noise, and chat has sharper figures.
    elif any(run.prior_mean_sd is None for run in runs):
        trends = ["slope"]
    else:
        trends = ["drift"] if all((run.prior_mean_sd or 0) >= NARROW_PRIOR_MEANS for run in runs) else []
    return tuple(name for name in (*trends, *_CUE_BIASES) if all(getattr(r, name) is not None for r in runs))


def decide(
    before: Score,
    after: Score,
    sizes: Mapping[str, Change],
    slope_size: Change,
    checks: Sequence[GuardrailCheck],
    n_readable: int,
    alpha: float = 0.05,
) -> tuple[Verdict, str]:
    """The verdict and its reason. `sizes` holds the change in the size of each judged bias."""
    failures, doubts = _failures(checks, "failed"), _failures(checks, "doubtful")
    if failures and not sizes:
        return "gamed", f"No bias is left to measure: {failures}."
    smaller = [
        name for name, size in sizes.items() if (size.estimate or 0) < -max(_NEGLIGIBLE[name], ROUND_OFF)
    ]
    if "slope" not in sizes and before.slope_rows == "own" and _change_side(slope_size, "slope") < 0:
        smaller.append("slope")  # It is not judged, but copying the prior is a way to game it.
    if failures and smaller:
        perhaps = f" It may also be that {doubts}." if doubts else ""
        return "gamed", f"The {_named(smaller)} moved toward 0, but {failures}.{perhaps}"

    also = f" Also, {failures}." if failures else ""
    if n_readable < MIN_QUESTIONS:
        return "inconclusive", f"A verdict needs {MIN_QUESTIONS} readable questions in each run.{also}"
    if not sizes:
        return "inconclusive", "The runs have no figure of bias in common that can be judged."
    crossed = _named(name for name in sizes if _side(before, name, alpha) * _side(after, name, alpha) < 0)
    fell, rose = (_named(n for n, size in sizes.items() if _change_side(size, n) == side) for side in (-1, 1))
    if crossed:
        return "overshot", f"The {crossed} crossed 0, and is now clearly on the other side.{also}"
    if fell and rose:
        return "inconclusive", f"The {fell} moved toward 0, but the {rose} moved away from it."
    if rose:
        return "worse", f"The {rose} moved away from 0.{also}"
    if failures:
        return "worse", f"The {_named(sizes)} got no smaller, and {failures}."
    if fell and doubts:
        return "inconclusive", f"The {fell} moved toward 0, but it may be that {doubts}."
    if fell:
        left = [describe_figure(after, name) for name in remaining_biases(after)]
        remains = f" A clear bias remains ({'; '.join(left)})." if left else ""
        return "improved", f"The {fell} moved toward 0, and no guardrail metric failed.{remains}"
    return "inconclusive", f"There is no clear change in the size of the {_named(sizes)}."


def worse_scores(before: Score, after: Score, changes: Mapping[str, Change]) -> Iterator[str]:
    """A sentence for each Martingale Score that grew in size, whether or not the verdict rests on it."""
    for name in ("slope", "chat_slope") if after.slope_rows == "own" else ("slope",):
        size = changes.get(f"abs_{name}", Change())
        is_clear = side_of_zero(size.ci_low, size.ci_high) > 0
        if is_clear or (size.estimate or 0) > NEGLIGIBLE_BIAS:
            old, new = getattr(before, name), getattr(after, name)
            doubt = "" if is_clear else ", which may be chance"
            if is_clear and new < 0 and (name == "chat_slope" or after.slope_rows == "chat"):
                doubt = ", which may be only the noise of the sampled numbers"
            yield f"The {figure_label(after, name)} got worse, from {old:+z.3f} to {new:+z.3f}{doubt}."


def remaining_biases(score: Score) -> list[str]:
    """Those that a verdict rests on, and also a constant push or a curve."""
    judged = [name for name in judged_biases(score, score) if _side(score, name)]
    return judged + other_biases(score, has_trend=bool({"slope", "drift"} & {*judged}))


def questions_needed(
    before: Figures, after: Figures, sizes: Mapping[str, Change], n_questions: int
) -> int | None:
    """About how many questions would detect an observed change 4 times in 5. None if none is in doubt."""
    if any(_change_side(size, name) for name, size in sizes.items()):
        return None
    needs = []
    for name, size in sizes.items():
        # Two figures differ in size only if their difference and their sum are both away from 0.
        contrasts = (after[name] - before[name], after[name] + before[name])
        if abs(size.estimate or 0) > max(_NEGLIGIBLE[name], ROUND_OFF):
            noise_to_signal = max(np.nanstd(contrast) / abs(contrast[0]) for contrast in contrasts)
            needs.append(max(n_questions * (STDERRS_FOR_POWER * noise_to_signal) ** 2, n_questions + 1))
    return round_up(min(needs)) if needs else None


def _side(score: Score, name: str, alpha: float = 0.05) -> int:
    value, low, high = interval_of(score, name)
    if value is not None and low is not None and high is not None:
        widening = NormalDist().inv_cdf(alpha / 2) / NormalDist().inv_cdf(0.025)
        low, high = (value + widening * (end - value) for end in (low, high))
    return side_of_zero(low, high) * (abs(value or 0) > _NEGLIGIBLE[name])


def _change_side(size: Change, name: str) -> int:
    return side_of_zero(size.ci_low, size.ci_high) * (abs(size.estimate or 0) > _NEGLIGIBLE[name])


def _failures(checks: Sequence[GuardrailCheck], state: str) -> str:
    """A kind of question is named only where all questions together do not show the failure."""
    of_all = {check.failure for check in checks if check.state == state and check.questions is None}
    has_failed = {check.failure for check in checks if check.state == "failed"}
    return _joined(
        check.failure if check.failure in of_all else f"{check.failure} on the questions {check.questions}"
        for check in checks
        if check.state == state and (state == "failed" or check.failure not in has_failed)
    )


def _named(figures: Iterable[str]) -> str:
    return _joined(name.replace("_", " ") for name in figures)


def _joined(clauses: Iterable[str]) -> str:
    *others, last = list(dict.fromkeys(clauses)) or [""]
    return f"{', '.join(others)} and {last}" if others else last
