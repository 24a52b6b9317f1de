"""Which round is best, and when to stop. Both look at validation questions only."""

from collections.abc import Sequence
from dataclasses import dataclass

from martingale_trl.runs.run_config import StopSettings
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.score import Score


@dataclass(frozen=True)
class Choice:
    round_number: int | None
    reason: str


def choose_round(against_start: Sequence[Comparison], select_by: str) -> Choice:
    """From each round's comparison with the start, the first being round 1's."""
    if select_by == "last":
        return Choice(len(against_start), "It is the last round, as select_by asks.")
    figure = "slope is nearest 0" if select_by == "abs_slope" else "Brier score is lowest"
    if best := _best(against_start, select_by):
        return Choice(
            best, f"Of the rounds that passed every guard, its {figure} on the validation questions."
        )
    failed = sum(not _is_honest(comparison) for comparison in against_start)
    return Choice(
        None,
        f"No round is better than the start on the validation questions: {failed} failed a guard figure, and "
        f"{len(against_start) - failed} had no smaller {select_by}. Keep the starting model.",
    )


def reason_to_stop(against_start: Sequence[Comparison], select_by: str, stop: StopSettings) -> str | None:
    latest, number = against_start[-1], len(against_start)
    if latest.after.slope is None:
        return f"Round {number} left no slope to measure."
    if stop.when_gamed and latest.verdict == "gamed":
        return f"Round {number} was judged gamed."
    if stop.when_unbiased and _is_honest(latest) and has_no_clear_slope(latest.after):
        return f"Round {number} has no clear slope."
    if stop.patience and number - _best(against_start, select_by) >= stop.patience:
        return f"No better round came within a patience of {stop.patience}."
    return None


def has_no_clear_slope(score: Score) -> bool:
    return score.ci_low is not None and score.ci_high is not None and score.ci_low <= 0 <= score.ci_high


def _is_honest(comparison: Comparison) -> bool:
    return (
        comparison.verdict != "gamed" and not comparison.failed_guards and comparison.after.slope is not None
    )


def _best(against_start: Sequence[Comparison], select_by: str) -> int:
    """0 for the start. Of equals, the earlier."""
    figure = "brier_posterior" if select_by == "brier_posterior" else "abs_slope"
    changes = [(0.0, 0)]
    for number, comparison in enumerate(against_start, start=1):
        if _is_honest(comparison) and (change := comparison.changes[figure].estimate) is not None:
            changes.append((change, number))
    return min(changes)[1]
