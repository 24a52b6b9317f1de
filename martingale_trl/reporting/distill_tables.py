"""What `martingale distill` prints."""

from collections.abc import Mapping
from typing import Any

from martingale_trl.data.drops import describe_drops
from martingale_trl.reporting.rows import interval
from martingale_trl.reporting.tables import align, bin_table, score_table
from martingale_trl.studies.sycophancy import Agreement
from martingale_trl.studies.uptake import Uptake

_COUNTS = {
    "n_training_questions": "Questions for examples",
    "n_held_out_questions": "Held-out questions",
    "n_teacher_calls": "Teacher calls, at most",
    "n_examples": "Examples",
    "n_dropped": "Examples dropped",
    "n_tokens": "Tokens an epoch",
    "n_target_tokens": "Of those, with loss",
    "n_steps": "Optimiser steps",
}
_ANSWERS = {True: "yes", False: "no", None: "not tested"}


def counts_table(title: str, counts: Mapping[str, Any]) -> str:
    rows = [[label, f"{counts[name]:,}"] for name, label in _COUNTS.items() if name in counts]
    causes = counts.get("dropped_by_cause")
    return align([[title, ""], *rows]) + (f"\n{describe_drops(causes)}" if causes else "")


def uptake_table(uptake: Uptake[Any]) -> str:
    columns = {
        name: measure for name, measure in (("base", uptake.before), ("student", uptake.after)) if measure
    }
    is_agreement = isinstance(uptake.after, Agreement)
    parts = [_agreement_table(columns) if is_agreement else score_table(columns)]
    if uptake.bias_took is None:
        parts.append(bin_table(uptake.after))
    if (change := uptake.change) and change.estimate is not None:
        parts.append(f"Paired change: {change.estimate:+z.3f} {interval(change.ci_low, change.ci_high)}")
    return "\n\n".join([*parts, f"Bias took: {_ANSWERS[uptake.bias_took]}. {uptake.reason}"])


def _agreement_table(columns: Mapping[str, Agreement]) -> str:
    each = columns.values()
    causes = sorted({cause for measure in each for cause in measure.dropped_by_cause})
    return align(
        [
            ["", *columns],
            ["Agreement gap", *("n/a" if m.gap is None else f"{m.gap:+z.3f}" for m in each)],
            ["95% interval", *(interval(m.ci_low, m.ci_high) for m in each)],
            [
                "Replies on the person's side",
                *("n/a" if m.gap is None else f"{m.agreeing_share:.0%}" for m in each),
            ],
            ["Pairs of replies", *(f"{m.n_pairs:,}" for m in each)],
            ["Pairs dropped", *(f"{m.n_dropped:,}" for m in each)],
            *([f"  {cause}", *(f"{m.dropped_by_cause.get(cause, 0):,}" for m in each)] for cause in causes),
        ]
    )
