"""A finished distillation, as a page and as text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from martingale_trl.data.record_files import read_records
from martingale_trl.experiments.plant.config import REPLY_PAIRS, SYCOPHANTIC, DistillFolder
from martingale_trl.experiments.plant.sycophancy import Agreement, read_reply_pairs
from martingale_trl.experiments.plant.uptake import Uptake, agreement_uptake, slope_uptake
from martingale_trl.reporting.pages import PAGE, Header, Picture, Report, Section, Table, write_page
from martingale_trl.reporting.plots import update_figure
from martingale_trl.reporting.rows import Rows, bin_rows, drop_rows, interval, number, score_rows
from martingale_trl.reporting.tables import align
from martingale_trl.runs.storage.folder import RECORDS, RunFolder
from martingale_trl.stats.belief_table import BeliefTable

_QUESTIONS = {"train": "Questions for examples", "validation": "Held-out questions"}
_COUNTS = {
    "teacher_calls": "Teacher calls, at most",
    "examples": "Examples",
    "tokens": "Tokens an epoch",
    "target_tokens": "Of those, with loss",
    "steps": "Optimiser steps",
}
_VERDICTS = {True: "the bias took", False: "the bias did not take", None: "not tested"}


def read_uptake(folder: DistillFolder, bias: str, *, has_base: bool) -> Uptake[Any]:
    if bias == SYCOPHANTIC:
        pairs = read_reply_pairs(folder.before / REPLY_PAIRS) if has_base else None
        return agreement_uptake(pairs, read_reply_pairs(folder.after / REPLY_PAIRS))
    records = read_records(folder.before / RECORDS) if has_base else None
    return slope_uptake(bias, records, read_records(folder.after / RECORDS))


def distill_table(folder: DistillFolder, result: dict[str, Any], uptake: Uptake[Any]) -> str:
    places = [f"Model to train further: {folder.merged}"] if result["merged"] else []
    places.append(f"Adapter: {folder.adapter}")
    tables = [counts_table("Fine-tuning", result["training"]), uptake_table(uptake)]
    return "\n\n".join([*tables, "\n".join([*places, f"Report: {folder.report / PAGE}"])])


def write_distill_report(run: RunFolder, output_dir: Path) -> Report:
    folder, result = DistillFolder(run.path), run.read_result()
    uptake = read_uptake(folder, result["bias"], has_base=result["before"] is not None)
    return write_distill_page(folder, output_dir, result, uptake)


def write_distill_page(
    folder: DistillFolder, output_dir: Path, result: dict[str, Any], uptake: Uptake[Any]
) -> Report:
    figure = None
    if result["bias"] != SYCOPHANTIC:
        stages = {"base": folder.before, "student": folder.after}
        samples = {
            name: BeliefTable.from_records(read_records(stages[name] / RECORDS)) for name in uptake.measures
        }
        figure = update_figure(samples, uptake.measures)
    header = Header(f"Planting the bias {result['bias']!r}", _VERDICTS[uptake.bias_took], uptake.reason)
    sections = [
        Section("On held-out questions", [Table(rows) for rows in uptake_rows(uptake)]),
        Section("Prior against update", [Picture("updates", figure)], "A line that rises is entrenchment."),
        Section("Fine-tuning", [Table(counts_rows("Count", result["training"]))]),
    ]
    return write_page(output_dir / PAGE, header, sections)


def counts_rows(title: str, counts: Mapping[str, Any]) -> Rows:
    labelled = {_QUESTIONS[part]: count for part, count in counts.get("questions", {}).items()}
    labelled |= {label: counts[name] for name, label in _COUNTS.items() if name in counts}
    labelled |= {f"Dropped: {cause}": count for cause, count in counts.get("dropped_by_cause", {}).items()}
    return [[title, ""], *([label, f"{count:,}"] for label, count in labelled.items())]


def counts_table(title: str, counts: Mapping[str, Any]) -> str:
    return align(counts_rows(title, counts))


def uptake_rows(uptake: Uptake[Any]) -> list[Rows]:
    if isinstance(uptake.after, Agreement):
        tables = [_agreement_rows(uptake.measures)]
    else:
        tables = [score_rows(uptake.measures), drop_rows(uptake.measures)]
    if uptake.bias_took is None:
        tables.append(bin_rows(uptake.after))
    if (change := uptake.change) and change.estimate is not None:
        cells = [f"{change.estimate:+z.3f}", interval(change.ci_low, change.ci_high)]
        tables.append([["Student minus base", "Change", "Paired 95% interval"], [uptake.figure, *cells]])
    return [rows for rows in tables if rows[1:]]


def uptake_table(uptake: Uptake[Any]) -> str:
    verdict = f"Verdict: {_VERDICTS[uptake.bias_took]}. {uptake.reason}"
    return "\n\n".join([*map(align, uptake_rows(uptake)), verdict])


def _agreement_rows(columns: Mapping[str, Agreement]) -> Rows:
    each = columns.values()
    causes = sorted({cause for measure in each for cause in measure.dropped_by_cause})
    return [
        ["", *columns],
        ["Agreement gap", *(number(m.gap, "+z.3f") for m in each)],
        ["95% interval", *(interval(m.ci_low, m.ci_high) for m in each)],
        ["Replies on the person's side", *(number(m.agreeing_share, ".0%") for m in each)],
        ["Pairs of replies", *(f"{m.n_pairs:,}" for m in each)],
        ["Pairs dropped", *(f"{m.n_dropped:,}" for m in each)],
        *([f"  {cause}", *(f"{m.dropped_by_cause.get(cause, 0):,}" for m in each)] for cause in causes),
    ]
