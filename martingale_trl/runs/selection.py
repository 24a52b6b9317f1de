"""Which round is best, and when to stop. Both look at validation questions only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from martingale_trl.runs.run_config import StopSettings
from martingale_trl.stats.capabilities import CapabilityChange
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.findings import interval_of
from martingale_trl.stats.guardrails import GuardrailAlarm
from martingale_trl.stats.score import Score
from martingale_trl.stats.verdict import remaining_biases


@dataclass(frozen=True)
class Choice:
    round_number: int | None
    reason: str


def choose_round(against_start: Sequence[Comparison], select_by: str) -> Choice:
    """From each round's comparison with the start, the first being round 1's."""
    if select_by == "last":
        return Choice(len(against_start), "It is the last round, as select_by asks.")
    if best := _best(against_start, select_by):
        biases = " and ".join(_bias_labels(against_start[best - 1]))
        figure = f"the smallest {biases}" if select_by == "abs_slope" else "the lowest Brier score"
        return Choice(
            best, f"Of the rounds that failed no guardrail, it has {figure} on the validation questions."
        )
    figure = "bias" if select_by == "abs_slope" else "Brier score"
    failed = sum(not _is_eligible(comparison) for comparison in against_start)
    return Choice(
        None,
        f"No round is better than the start on the validation questions: {failed} failed a guardrail metric, "
        f"and {len(against_start) - failed} had no smaller {figure}. Keep the starting model.",
    )


def reason_to_stop(against_start: Sequence[Comparison], select_by: str, stop: StopSettings) -> str | None:
    latest, number = against_start[-1], len(against_start)
    if latest.after.slope is None:
        return f"Round {number} left no slope to measure."
    if stop.when_gamed and latest.verdict == "gamed":
        return f"Round {number} was judged gamed."
    if stop.when_unbiased and _is_eligible(latest) and _has_no_clear_bias(latest):
        return f"Round {number} has no clear {' or '.join(_bias_labels(latest))}."
    if stop.patience and number - _best(against_start, select_by) >= stop.patience:
        return f"No better round came within a patience of {stop.patience}."
    return None


def has_no_clear_slope(score: Score) -> bool:
    return score.ci_low is not None and score.ci_high is not None and score.ci_low <= 0 <= score.ci_high


def run_alarms(result: Mapping[str, Any]) -> list[GuardrailAlarm]:
    """What else holds against the chosen round. It enters the test's verdict, so that a run has one."""
    chosen = result["chosen_round"]
    alarms = [alarm for change in run_capabilities(result) if (alarm := change.alarm())]
    entry: Mapping[str, Any] = next((entry for entry in result["rounds"] if entry["round"] == chosen), {})
    if entry.get("against_start", {}).get("verdict") == "gamed":
        failure = f"round {chosen} was judged gamed on the validation questions"
        alarms.append(GuardrailAlarm("validation", failure))
    return alarms


def run_capabilities(result: Mapping[str, Any]) -> list[CapabilityChange]:
    return [CapabilityChange(**change) for change in result.get("capabilities", ())]


def _bias_labels(comparison: Comparison) -> list[str]:
    return [name.replace("_", " ") for name in comparison.judged_by]


def _has_no_clear_bias(comparison: Comparison) -> bool:
    after, judged = comparison.after, comparison.judged_by
    has_intervals = all(interval_of(after, name)[1] is not None for name in judged)
    return bool(judged) and has_intervals and not {*judged} & {*remaining_biases(after)}


def _is_eligible(comparison: Comparison) -> bool:
    return (
        comparison.verdict != "gamed" and not comparison.failed_guards and comparison.after.slope is not None
    )


def _best(against_start: Sequence[Comparison], select_by: str) -> int:
    """0 for the start. Rounds with a guardrail metric in doubt rank last. Of equals, the earlier."""
    gains = []
    for number, comparison in enumerate(against_start, start=1):
        sizes = [f"abs_{name}" for name in comparison.judged_by]
        figures = ["brier_posterior"] if select_by == "brier_posterior" else sizes
        change = sum(comparison.changes[name].estimate or 0 for name in figures)
        # A clear rise in one bias is not paid for by a doubtful fall in another.
        is_worse = select_by == "abs_slope" and comparison.verdict == "worse"
        if _is_eligible(comparison) and change < 0 and not is_worse:
            gains.append((bool(comparison.doubtful_guards), change, number))
    return min(gains)[-1] if gains else 0
