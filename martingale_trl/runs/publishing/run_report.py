"""A finished run, as a page and as text."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Record
from martingale_trl.reporting.pages import PAGE, Report
from martingale_trl.reporting.report import write_report
from martingale_trl.reporting.rows import Rows, capability_rows, interval, number
from martingale_trl.reporting.sources import BeliefSource
from martingale_trl.reporting.sweep_results import learning_curves_figure
from martingale_trl.reporting.tables import align, comparison_table, score_table
from martingale_trl.reporting.training_curves import Curves, read_curves
from martingale_trl.runs.selection import run_alarms, run_capabilities
from martingale_trl.runs.storage.folder import RECORDS, RunFolder, TrainingFolder, read_json
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.score import score_records

_FIGURES = {
    "anchoring": ("Anchoring", "+z.3f"),
    "drift": ("Drift", "+z.3f"),
    "mean_abs_update": ("Mean |update|", ".3f"),
    "prior_sd": ("Prior sd", ".3f"),
    "dropped_share": ("Dropped", ".1%"),
    "token_limit_share": ("Token limit", ".1%"),
    "brier_posterior": ("Brier", ".3f"),
}


def tested_rollouts(folder: RunFolder, result: dict[str, Any]) -> list[list[Record]]:
    """The start's on the test questions, then the chosen round's if there is one. None if train-only."""
    rounds = [] if result["test"] is None else [0, *filter(None, [result["chosen_round"]])]
    return [read_records(folder.of_round(index, "test") / RECORDS) for index in rounds]


def validation_curve(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        entry["validation"] | {"changes": entry.get("against_start", {}).get("changes", {})}
        for entry in result["rounds"]
        if "validation" in entry
    ]


def run_table(folder: RunFolder) -> str:
    result = folder.read_result()
    tested, parts = tested_rollouts(folder, result), [f"Training\n{align(training_rows(result))}"]
    if tested:
        parts.append(f"Validation questions\n{align(validation_rows(result))}")
    parts.append(choice_line(result))
    if capabilities := run_capabilities(result):
        parts.append(f"Other capabilities\n{align(capability_rows(capabilities))}")
    if len(tested) == 2:
        comparison = compare_records(*tested, alarms=run_alarms(result))
        parts.append(f"Test questions\n{comparison_table(comparison)}")
    elif tested:
        parts.append(f"Test questions\n{score_table({'start': score_records(tested[0])})}")
    places = [f"Warning: {warning}" for warning in result["warnings"]]
    places += [f"Weights: {folder.path / result['weights']}"] if result["weights"] else []
    places += [f"Report: {folder.report / PAGE}", f"Receipt: {folder.receipt}"]
    return "\n\n".join([*parts, "\n".join(places)])


def write_run_report(
    folder: RunFolder, output_dir: Path, result: dict[str, Any] | None = None, model: str | None = None
) -> Report:
    """`model` is what the page calls the starting model, where its path would say little."""
    result, receipt = result or folder.read_result(), read_json(folder.receipt)
    config, stages, chosen = receipt.pop("config"), receipt.pop("stages"), result["chosen_round"]
    runs = tested_rollouts(folder, result)
    model = model or " with ".join(filter(None, [config["model"], config.get("adapter")]))
    headline: dict[str, Any] = {"subject": f"{model}: start → round {chosen}" if len(runs) == 2 else model}
    if not runs:
        runs = [read_records(folder.of_round(chosen, "rollouts") / RECORDS)]
        explanation = "The figures are of the rollouts that the last round was trained on."
        headline |= {"verdict": "not evaluated", "explanation": explanation}
    elif len(runs) == 1:
        explanation = f"{result['reason']} The figures are of the start."
        headline |= {"verdict": "no round chosen", "explanation": explanation}
    return write_report(
        output_dir,
        [BeliefSource.of_records(run, model) for run in runs],
        alarms=run_alarms(result),
        curves=_training_curves(folder, result),
        warnings=result["warnings"],
        **headline,
        template="run.html",
        figures={"rounds": learning_curves_figure({"validation": [validation_curve(result)]})},
        choice=choice_line(result),
        validation_rows=validation_rows(result),
        training_rows=training_rows(result),
        capability_rows=capability_rows(run_capabilities(result)),
        receipt={"Run": flat_rows(receipt), "Settings": flat_rows(config), "Stages": flat_rows(stages)},
    )


def _training_curves(folder: RunFolder, result: dict[str, Any]) -> Curves:
    """Steps count on across rounds."""
    curves: Curves = defaultdict(list)
    earlier = 0
    for entry in result["rounds"]:
        if "training" in entry:
            state = TrainingFolder(folder.of_round(entry["round"], "training")).trainer_state
            for name, points in read_curves(state).items():
                curves[name] += [(earlier + step, value) for step, value in points]
            earlier += entry["training"]["steps"]
    return curves


def validation_rows(result: Mapping[str, Any]) -> Rows:
    """Only the header, for a run that evaluated nothing."""
    scores = validation_curve(result)
    shown = {name: how for name, how in _FIGURES.items() if any(s.get(name) is not None for s in scores)}
    rows = [["Round", "Slope", "95% interval", *(label for label, _ in shown.values())]]
    rows[0] += ["Against start", "Against last"]
    for entry in result["rounds"]:
        if score := entry.get("validation"):
            index = entry["round"]
            rows.append(
                [
                    f"{index or 'start'}{' (chosen)' * (index == result['chosen_round'])}",
                    number(score["slope"], "+z.3f"),
                    interval(score["ci_low"], score["ci_high"]),
                    *(number(score.get(name), style) for name, (_, style) in shown.items()),
                    *(entry[name]["verdict"] if index else "" for name in ("against_start", "against_last")),
                ]
            )
    return rows


def training_rows(result: Mapping[str, Any]) -> Rows:
    rows = [["Round", "Slope of rollouts", "Rows trained", "Dropped", "Steps", "Log-prob gap"]]
    for entry in result["rounds"]:
        if training := entry.get("training"):
            counts = training["rows"], sum(training["dropped_by_cause"].values()), training["steps"]
            gap = number((training["logprob_gap"] or {}).get("gap"), ".2g")
            slope = number((entry["rollouts"] or {}).get("slope"), "+z.3f")
            rows.append([str(entry["round"]), slope, *(f"{count:,}" for count in counts), gap])
    return rows


def choice_line(result: Mapping[str, Any]) -> str:
    chosen = f"Round {result['chosen_round']} is chosen. " if result["chosen_round"] else ""
    stopped = f" The run stopped early: {result['stopped']}" if result["stopped"] else ""
    return f"{chosen}{result['reason']}{stopped}"


def flat_rows(values: Mapping[str, Any]) -> Rows:
    """A row for each value that is set, named by its dotted path."""
    return [["Item", "Value"], *_flatten(values, "")]


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[list[str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield [f"{prefix}{key}", text]
