"""A finished sweep: its summary over seeds, and its page."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from martingale_trl.reporting.pages import Report, write_page
from martingale_trl.reporting.run_rows import flat_rows
from martingale_trl.reporting.sweep_curves import Curve, learning_curves_figure
from martingale_trl.reporting.sweep_table import sweep_notes, sweep_sections
from martingale_trl.runs.folder import RunFolder, read_json
from martingale_trl.runs.run_report import read_result, tested_rollouts, validation_curve
from martingale_trl.stats.seeds import FinishedRun, SweepSummary, summarise_sweep


def summarise(folder: RunFolder, result: dict[str, Any]) -> SweepSummary:
    """Of each run's chosen round on the test questions."""
    arms: dict[str, dict[int, FinishedRun | str]] = defaultdict(dict)
    places: dict[str, list[str]] = defaultdict(list)
    for run in result["runs"]:
        if run["error"] is not None:
            arms[run["arm"]][run["seed"]] = run["error"]
            continue
        own = read_result(run_folder := RunFolder(folder.path / run["folder"]))
        tested = tested_rollouts(run_folder, own)
        arms[run["arm"]][run["seed"]] = FinishedRun(tested[0], tested[-1])
        kept_start = ["No round was chosen, so the start stands for the result."] * (not own["chosen_round"])
        for warning in (*kept_start, *own["warnings"]):
            places[warning].append(f"{run['arm']!r} seed {run['seed']}")
    summary = summarise_sweep(arms, result["control"])
    warnings = [
        f"{'Every run' if len(runs) == len(result['runs']) else ', '.join(runs)}: {warning}"
        for warning, runs in places.items()
    ]
    return replace(summary, warnings=(*summary.warnings, *warnings))


def write_sweep_report(folder: RunFolder, output_dir: Path, result: dict[str, Any] | None = None) -> Report:
    result = result or read_result(folder)
    summary, receipt = summarise(folder, result), read_json(folder.receipt)
    curves: dict[str, list[Curve]] = {arm: [] for arm in summary.arms}
    finished = [run for run in result["runs"] if run["error"] is None]
    for run in finished:
        curves[run["arm"]].append(validation_curve(read_result(RunFolder(folder.path / run["folder"]))))
    of_runs = {f"{run['arm']}, seed {run['seed']}": receipt["runs"][run["folder"]] for run in finished}
    return write_page(
        output_dir,
        "sweep.html",
        {"rounds": learning_curves_figure(curves)},
        verdict=f"{len(finished)} of {len(result['runs'])} runs finished",
        explanation="The tables are of each run's chosen round, on the test questions.",
        warnings=summary.warnings,
        sections=sweep_sections(summary),
        notes=sweep_notes(replace(summary, warnings=())),
        receipt={
            title: flat_rows(part)
            for title, part in ({"The shared start": receipt["start"]} | of_runs).items()
        },
    )
