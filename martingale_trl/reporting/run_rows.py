"""A run's result.json and receipt.json as rows of text cells, for the terminal and the page."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from martingale_trl.reporting.rows import Rows, interval

_FIGURES = {
    "mean_abs_update": ("Mean |update|", ".3f"),
    "prior_sd": ("Prior sd", ".3f"),
    "dropped_share": ("Dropped", ".1%"),
    "brier_posterior": ("Brier", ".3f"),
}


def validation_rows(result: Mapping[str, Any]) -> Rows:
    """Only the header, for a run that evaluated nothing."""
    rows = [["Round", "Slope", "95% interval", *(label for label, _ in _FIGURES.values())]]
    rows[0] += ["Against start", "Against last"]
    for entry in result["rounds"]:
        if score := entry.get("validation"):
            number = entry["round"]
            rows.append(
                [
                    f"{number or 'start'}{' (chosen)' * (number == result['chosen_round'])}",
                    _cell(score["slope"], "+z.3f"),
                    interval(score["ci_low"], score["ci_high"]),
                    *(_cell(score[name], style) for name, (_, style) in _FIGURES.items()),
                    *(entry[name]["verdict"] if number else "" for name in ("against_start", "against_last")),
                ]
            )
    return rows


def training_rows(result: Mapping[str, Any]) -> Rows:
    rows = [["Round", "Slope of rollouts", "Rows trained", "Dropped", "Steps", "Log-prob gap"]]
    for entry in result["rounds"]:
        if training := entry.get("training"):
            counts = training["rows"], sum(training["dropped_by_cause"].values()), training["steps"]
            gap = _cell((training["logprob_gap"] or {}).get("gap"), ".2g")
            slope = _cell(entry["rollouts"]["slope"], "+z.3f")
            rows.append([str(entry["round"]), slope, *(f"{count:,}" for count in counts), gap])
    return rows


def choice_line(result: Mapping[str, Any]) -> str:
    chosen = f"Round {result['chosen_round']} is chosen. " if result["chosen_round"] else ""
    stopped = f" The run stopped early: {result['stopped']}" if result["stopped"] else ""
    return f"{chosen}{result['reason']}{stopped}"


def flat_rows(values: Mapping[str, Any], header: str = "Item") -> Rows:
    """A row for each value that is set, named by its dotted path."""
    return [[header, "Value"], *_flatten(values, "")]


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[list[str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield [
                f"{prefix}{key}",
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            ]


def _cell(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)
