"""A finished run, as a page and as text."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Record
from martingale_trl.reporting.pages import PAGE, Block, Header, Picture, Report, Section, Table
from martingale_trl.reporting.report import contents_of, receipt_section
from martingale_trl.reporting.rows import (
    BY_ROUND,
    FIGURES,
    Rows,
    capability_rows,
    heading,
    interval,
    number,
    to_show,
)
from martingale_trl.reporting.sources import BeliefSource, without_folders
from martingale_trl.reporting.tables import align, comparison_table, score_table
from martingale_trl.reporting.training_curves import (
    Curves,
    learning_curves_figure,
    read_curves,
    training_figure,
)
from martingale_trl.runs.selection import run_alarms, run_capabilities
from martingale_trl.runs.storage.folder import RECORDS, RunFolder, TrainingFolder, read_json
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.score import score_records


def tested_rollouts(folder: RunFolder, result: dict[str, Any]) -> list[list[Record]]:
    """The start's on the test questions, then the chosen round's if there is one. Empty if train-only."""
    if result["test"] is None:
        return []
    rounds = [0, result["chosen_round"]] if result["chosen_round"] else [0]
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
    if result["weights"]:
        places.append(f"Weights: {folder.path / result['weights']}")
    places += [f"Report: {folder.report / PAGE}", f"Receipt: {folder.receipt}"]
    return "\n\n".join([*parts, "\n".join(places)])


def write_run_report(
    folder: RunFolder, output_dir: Path, result: dict[str, Any] | None = None, model: str | None = None
) -> Report:
    """`model` is what the page calls the starting model, where its path would say little."""
    result, receipt = result or folder.read_result(), read_json(folder.receipt)
    config, stages, chosen = receipt.pop("config"), receipt.pop("stages"), result["chosen_round"]
    runs = tested_rollouts(folder, result)
    [model] = without_folders(
        [model or " with ".join(filter(None, [config["model"], config.get("adapter")]))]
    )
    measured = runs or [read_records(folder.of_round(chosen, "rollouts") / RECORDS)]
    contents = contents_of(
        [BeliefSource.of_records(run, model) for run in measured], alarms=run_alarms(result)
    )
    header = replace(contents.header, warnings=(*result["warnings"], *contents.header.warnings))
    if len(runs) == 2:
        header = replace(header, subject=f"{model}: start → round {chosen}")
    elif runs:
        explanation = f"{result['reason']} The figures are of the start."
        header = Header(model, "no round chosen", explanation, header.warnings, tiles=header.tiles)
    else:
        explanation = "The figures are of the rollouts that the last round was trained on."
        header = Header(model, "not evaluated", explanation, header.warnings, tiles=header.tiles)
    validation: list[Block] = [
        Table(validation_rows(result)),
        Picture("rounds", learning_curves_figure({"validation": [validation_curve(result)]})),
    ]
    training: list[Block] = [
        Table(training_rows(result)),
        Picture("training", training_figure(_training_curves(folder, result))),
    ]
    rounds: list[Block] = [
        choice_line(result),
        Section(
            "On the validation questions",
            validation,
            "The verdict is of the test questions, which took no part in the choice. Round 0 is the start, "
            "whose level is dotted. A bar is the paired 95% interval of the change from the start.",
        ),
        Section("Training", training),
    ]
    capabilities = Section("Other capabilities", [Table(capability_rows(run_capabilities(result)))])
    return replace(
        contents,
        header=header,
        summary=[*contents.summary, capabilities, Section("Rounds", rounds)],
        details=[*contents.details, receipt_section({"Run": receipt, "Settings": config, "Stages": stages})],
    ).write(output_dir / PAGE)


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
    shown = to_show(BY_ROUND, lambda name: name != "slope" and any(s.get(name) is not None for s in scores))
    rows = [["Round", "Against start", "Against last", "Slope", "95% interval", *map(heading, shown)]]
    for entry in result["rounds"]:
        if score := entry.get("validation"):
            index, name = entry["round"], str(entry["round"] or "start")
            rows.append(
                [
                    f"{name} (chosen)" if index == result["chosen_round"] else name,
                    *(entry[key]["verdict"] if index else "" for key in ("against_start", "against_last")),
                    number(score["slope"], "+z.3f"),
                    interval(score["ci_low"], score["ci_high"]),
                    *(number(score.get(figure), FIGURES[figure][1]) for figure in shown),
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
