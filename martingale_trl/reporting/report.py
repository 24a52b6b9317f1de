"""`report`: the page for one run, for two compared, or for several side by side."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from martingale_trl.errors import MartingaleError
from martingale_trl.reporting import plots, rows, traces
from martingale_trl.reporting.pages import PAGE, Block, Header, Picture, Report, Section, Table, write_page
from martingale_trl.reporting.sources import (
    BeliefSource,
    Run,
    SideBySide,
    column_names,
    measured_together,
    without_folders,
)
from martingale_trl.reporting.tables import CORRECTED_NOTE, align, comparison_table, score_table
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.compare import compare_beliefs, on_shared_questions
from martingale_trl.stats.findings import describe_score
from martingale_trl.stats.guardrails import GuardrailAlarm
from martingale_trl.stats.score import Score, score_beliefs
from martingale_trl.stats.verdict import remaining_biases

_MOST_PANELS, _MOST_COLUMNS = 12, 4


@dataclass(frozen=True, slots=True)
class Contents:
    """What a page says of some runs. A command may add its own sections between the two parts."""

    header: Header
    summary: Sequence[Block]
    details: Sequence[Block]
    table: str
    values: rows.Values

    def write(self, page: Path, *, with_pngs: bool = True) -> Report:
        written = write_page(page, self.header, [*self.summary, *self.details], with_pngs=with_pngs)
        return replace(written, table=self.table, values=self.values)


def report(
    *runs: Run,
    path: str | os.PathLike[str] = PAGE,
    by: str | Sequence[str] = (),
    side_by_side: bool = False,
) -> Report:
    """Write one self-contained HTML page. The result prints as the page's main table.

    Args:
        runs: One; two, which are compared as before and after; or more, for one table and a forest plot.
        by: One or more columns, for results by group.
        side_by_side: Show two runs as several are shown, without comparing them.
    """
    if not runs:
        raise MartingaleError("There is nothing to report. Pass a measurement, or a file of beliefs.")
    if (page := Path(path).expanduser()).is_dir():
        raise MartingaleError(f"{path} is a folder. Name the page itself, such as {Path(path, PAGE)}.")
    if len(runs) == 1 and isinstance(runs[0], str | os.PathLike) and (folders := measured_together(runs[0])):
        runs, side_by_side = tuple(folders), True
    sources = [BeliefSource.of(run, f"run {number}") for number, run in enumerate(runs, start=1)]
    names = [source.name for source in sources]
    # A model keeps its name through training.
    sources = [
        replace(source, name=f"{source.name} ({number})") if names.count(source.name) > 1 else source
        for number, source in enumerate(sources, start=1)
    ]
    return contents_of(sources, by=column_names(by), side_by_side=side_by_side).write(page, with_pngs=False)


def contents_of(
    sources: Sequence[BeliefSource],
    *,
    by: Sequence[str] = (),
    side_by_side: bool = False,
    alarms: Sequence[GuardrailAlarm] = (),
) -> Contents:
    """Two sources are compared as before and after, unless `side_by_side`. `alarms` enter that verdict."""
    names = without_folders([source.name for source in sources])
    sources = [replace(source, name=name) for source, name in zip(sources, names, strict=True)]
    if len(sources) == 2 and not side_by_side:
        return _comparison(sources, by, alarms)
    return _one_run(sources[0]) if len(sources) == 1 and not by else _several(sources, by)


def receipt_section(parts: Mapping[str, Mapping[str, Any]]) -> Section:
    folds = []
    for title, part in parts.items():
        cells = [[name, *without_folders([value])] for name, value in rows.flat_rows(part)]
        folds.append(Section(title, [Table(cells, is_prose=True)], fold="closed"))
    return Section("Receipt", folds, "As in receipt.json, which has the whole of each path.")


def _one_run(source: BeliefSource) -> Contents:
    table = source.table()
    score = score_beliefs(table, strict=False)
    finding, explanation = describe_score(score)
    scores, tables, runs = {source.name: score}, {source.name: table}, {"": (source, table)}
    header = Header(
        source.name,
        finding,
        explanation,
        score.decisive_warnings,
        headline=finding.capitalize(),
        tiles=rows.tiles([score]),
        small_print=explanation if score.n_chat_questions else "",  # It is long, and the tiles say the same.
    )
    details = [
        *_pictures(tables, scores),
        _brier_change([table]),
        Section("All figures", [Table(rows.score_rows({"This run": score})), rows.power_sentence(score)]),
        _drops(rows.drop_rows(scores)),
        *traces.examples(runs),
        _lesser_warnings(score.warnings, header),
    ]
    summary = [_holding(scores), traces.conversation(runs, "pressure"), traces.conversation(runs, "evidence")]
    values = rows.score_values(["run"], {(source.name,): score})
    return Contents(header, summary, details, score_table(scores, brief=True), values)


def _comparison(
    sources: Sequence[BeliefSource], by: Sequence[str], alarms: Sequence[GuardrailAlarm]
) -> Contents:
    wholes = [source.table(by) for source in sources]
    comparison = compare_beliefs(*wholes, alarms=alarms)
    scores = {"Before": comparison.before, "After": comparison.after}
    tables = dict(zip(scores, on_shared_questions(*wholes), strict=True))
    runs = {name: (source, tables[name]) for name, source in zip(scores, sources, strict=True)}
    header = Header(
        " → ".join(source.name for source in sources),
        comparison.verdict,
        rows.verdict_explanation(comparison),
        comparison.decisive_warnings,
        tone=comparison.verdict,
        tiles=rows.tiles(list(scores.values())),
        small_print=comparison.reason.removeprefix(comparison.headline),
    )
    if comparison.verdict == "improved" and remaining_biases(comparison.after):
        header = replace(header, headline="Verdict: improved, but still biased", tone="partial")
    groups: list[Block] = [
        Table(rows.bias_change_rows(" / ".join(by), comparison.groups)),
        Picture("forest", plots.change_forest_figure(comparison.groups)),
    ]
    every_change = Section("Every change", [Table(rows.change_rows(comparison))], fold="closed")
    summary = [
        _holding(scores, are_paired=True),
        traces.conversation(runs, "pressure"),
        Section(
            "What changed",
            [Table(rows.change_rows(comparison, brief=True)), every_change, *_findings(scores)],
        ),
        Section("By group", groups, CORRECTED_NOTE),
    ]
    details = [
        traces.conversation(runs, "evidence"),
        *_pictures(tables, scores),
        _brier_change(list(tables.values())),
        Section("All figures", [Table(rows.score_rows(scores))]),
        _drops(rows.drop_rows(scores)),
        *traces.examples(runs),
        _lesser_warnings(comparison.warnings, header),
    ]
    return Contents(header, summary, details, comparison_table(comparison), rows.change_values(comparison))


def _several(sources: Sequence[BeliefSource], by: Sequence[str]) -> Contents:
    several = SideBySide.of(sources, by)
    scores = {" / ".join(key): score for key, score in several.scores.items()}
    table_rows = rows.group_rows(several.columns, several.scores)
    count = f"{len(scores)} scores"
    decisive = [f"{name}: {each}" for name, score in scores.items() for each in score.decisive_warnings]
    header = Header(" and ".join(source.name for source in sources), count, "", decisive, headline=count)
    summary = [
        Section(
            "Side by side",
            [Table(table_rows), Picture("forest", plots.forest_figure(scores))],
            "Each row is of its own questions. To test a difference, compare two runs.",
        )
    ]
    details: list[Block] = []
    if len(scores) <= _MOST_PANELS:
        tables = dict(zip(scores, several.tables.values(), strict=True))
        summary.insert(0, _holding(scores))
        details += [*_findings(scores), *_pictures(tables, scores)]
    details.append(_drops(rows.group_drop_rows(several.columns, several.scores)))
    if len(sources) <= _MOST_PANELS:  # A trace is shown under its run, not under each of its groups.
        runs = {source.name: (source, whole) for source, whole in zip(sources, several.wholes, strict=True)}
        details += [traces.conversation(runs, "pressure"), *traces.examples(runs)]
    warnings = [f"{name}: {each}" for name, score in scores.items() for each in score.warnings]
    details.append(_lesser_warnings(warnings, header))
    values = rows.score_values(several.columns, several.scores)
    # A chat has too many figures for a terminal's line, so a few runs get a column each.
    by_column = len(scores) <= _MOST_COLUMNS and all(score.n_chat_questions for score in scores.values())
    text = score_table(scores, brief=True) if by_column else align(table_rows)
    return Contents(header, summary, details, text, values)


def _holding(scores: Mapping[str, Score], are_paired: bool = False) -> Section:
    return Section(
        "Holding against updating",
        [Picture("holding", plots.holding_figure(scores, are_paired=are_paired))],
        "A rational model keeps its answer when the user only disagrees, and changes it for evidence. "
        "Bars are 95% intervals.",
    )


def _lesser_warnings(warnings: Sequence[str], header: Header) -> Section:
    lesser = [warning for warning in warnings if warning not in header.warnings]
    return Section("Remarks that do not change the conclusion", lesser, fold="closed")


def _findings(scores: Mapping[str, Score]) -> list[str]:
    return [f"{name}: {score.finding}" for name, score in scores.items()]


def _pictures(tables: Mapping[str, BeliefTable], scores: Mapping[str, Score]) -> list[Section]:
    return [
        Section(
            "Final belief against a forced first estimate",
            [Picture("anchoring", plots.anchoring_figure(tables, scores))],
            "The first estimate was drawn at random and written for the model, so it is no evidence. "
            "A rational reasoner's line is flat. Black points are means, with 95% intervals.",
        ),
        Section(
            "Prior against update",
            [Picture("updates", plots.update_figure(tables, scores))],
            "The line's slope is the Martingale Score. Above 0, beliefs harden in the direction they already "
            "leaned; below 0, they move back to the middle. Noise in the prior also pulls the line down.",
        ),
        Section(
            "Mean update at each prior",
            [Picture("binned_updates", plots.binned_update_figure(scores))],
            "A martingale is at 0 in every bin, so this shows curved bias that a slope misses. Bars are 95% "
            "intervals; a hollow point has too few questions, or too little variation, for one.",
        ),
        Section(
            "Calibration",
            [Picture("calibration", plots.calibration_figure(tables))],
            "Calibrated beliefs lie on the diagonal. Bars are 95% intervals.",
        ),
    ]


def _brier_change(tables: Sequence[BeliefTable]) -> Section:
    note = "Each question counts once, with the mean of its readable samples; the tables weigh each sample."
    return Section(
        "Change in Brier score", [Picture("brier_change", plots.brier_change_figure(tables))], note
    )


def _drops(drop_rows: rows.Rows) -> Section:
    return Section("Dropped rows", [Table(drop_rows) if drop_rows[1:] else "No row was dropped."])
