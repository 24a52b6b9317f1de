"""The page for one run, for two compared, or for several side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from martingale_trl.reporting import belief_plots, rows
from martingale_trl.reporting.pages import Report, write_page
from martingale_trl.reporting.sources import BeliefSource, SideBySide
from martingale_trl.reporting.tables import CORRECTED_NOTE, align, comparison_table, score_table
from martingale_trl.reporting.traces import shown_traces
from martingale_trl.reporting.training_curves import Curves, training_figure
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.compare import compare_beliefs, on_shared_questions
from martingale_trl.stats.findings import describe_score, interval_of
from martingale_trl.stats.guardrails import GuardrailAlarm
from martingale_trl.stats.score import Score, score_beliefs
from martingale_trl.stats.verdict import remaining_biases

_MOST_PANELS = 12
# What the page may hold, whichever of its three kinds it is.
_PICTURES = ("forest", "anchoring", "updates", "binned_updates", "calibration", "brier_change")
_PARTS = ("tone", "summary", "change_rows", "group_rows", "score_rows", "power")


def write_report(
    folder: Path,
    sources: Sequence[BeliefSource],
    *,
    by: Sequence[str] = (),
    side_by_side: bool = False,
    alarms: Sequence[GuardrailAlarm] = (),
    curves: Curves | None = None,
    figures: Mapping[str, Figure | None] | None = None,
    template: str = "report.html",
    warnings: Sequence[str] = (),
    **values: Any,
) -> Report:
    """Two sources are compared as before and after, unless `side_by_side`.

    A `template` that extends report.html can show further `figures` and `values`. Values also replace the
    page's own, such as `subject`, `verdict` and `explanation`. `alarms` enter the verdict of a comparison.
    """
    content: dict[str, Any] = dict.fromkeys(_PARTS)
    if len(sources) == 2 and not side_by_side:
        content |= _comparison(sources, by, alarms)
    elif len(sources) == 1 and not by:
        content |= _one_run(sources[0])
    else:
        content |= _several(sources, by)
    pictures = dict.fromkeys(_PICTURES) | content.pop("figures") | {"training": training_figure(curves or {})}
    results = {name: content.pop(name) for name in ("table", "values")}
    content["warnings"] = (*warnings, *content["warnings"])
    content.setdefault("subject", " and ".join(source.name for source in sources))
    report = write_page(folder, template, pictures | dict(figures or {}), **content | values)
    return replace(report, **results)


def _one_run(source: BeliefSource) -> dict[str, Any]:
    table = source.table()
    score = score_beliefs(table, strict=False)
    verdict, explanation = describe_score(score)
    scores = {"this run": score}
    return {
        "verdict": verdict,
        "explanation": explanation,
        "summary": _summary([score]),
        "findings": {},
        "power": rows.power_sentence(score),
        "warnings": score.warnings,
        "score_rows": rows.score_rows(scores),
        "drop_rows": rows.drop_rows(scores),
        "traces": {"": shown_traces(table, source.read())},
        "figures": _figures({"": table}, {"": score})
        | {"brier_change": belief_plots.brier_change_figure([table])},
        "table": score_table({source.name: score}),
        "values": rows.score_values(["run"], {(source.name,): score}),
    }


def _comparison(
    sources: Sequence[BeliefSource], by: Sequence[str], alarms: Sequence[GuardrailAlarm]
) -> dict[str, Any]:
    shared = [source.table(by) for source in sources]
    comparison = compare_beliefs(*shared, alarms=alarms)
    shared = on_shared_questions(*shared)
    scores = {"before": comparison.before, "after": comparison.after}
    is_partial = comparison.verdict == "improved" and remaining_biases(comparison.after)
    figures = _figures(dict(zip(scores, shared, strict=True)), scores)
    figures["brier_change"] = belief_plots.brier_change_figure(shared)
    figures["forest"] = belief_plots.change_forest_figure(comparison.groups)
    return {
        "subject": " → ".join(source.name for source in sources),
        "verdict": comparison.verdict,
        "explanation": rows.verdict_explanation(comparison),
        "tone": "partial" if is_partial else comparison.verdict,
        "summary": _summary(list(scores.values())),
        "warnings": comparison.warnings,
        "findings": {name.capitalize(): score.finding for name, score in scores.items()},
        "change_rows": rows.change_rows(comparison),
        "group_rows": comparison.groups and rows.bias_change_rows(" / ".join(by), comparison.groups),
        "group_note": CORRECTED_NOTE,
        "score_rows": rows.score_rows(scores),
        "drop_rows": rows.drop_rows(scores),
        "traces": {
            name.capitalize(): shown_traces(table, source.read())
            for name, table, source in zip(scores, shared, sources, strict=True)
        },
        "figures": figures,
        "table": comparison_table(comparison),
        "values": rows.change_values(comparison),
    }


def _several(sources: Sequence[BeliefSource], by: Sequence[str]) -> dict[str, Any]:
    several = SideBySide.of(sources, by)
    scores = {" / ".join(key): score for key, score in several.scores.items()}
    tables = dict(zip(scores, several.tables.values(), strict=True)) if len(scores) <= _MOST_PANELS else {}
    table_rows = rows.group_rows(several.columns, several.scores)
    # A trace is shown under its run, not under each of its groups.
    wholes = zip(sources, several.wholes, strict=True) if len(sources) <= _MOST_PANELS else ()
    return {
        "verdict": f"{len(scores)} scores",
        "explanation": "",
        "warnings": [f"{name}: {warning}" for name, score in scores.items() for warning in score.warnings],
        "findings": {name: scores[name].finding for name in tables},
        "group_rows": table_rows,
        "group_note": "Each row is of its own questions. To test a difference, compare two runs.",
        "drop_rows": rows.group_drop_rows(several.columns, several.scores),
        "traces": {source.name: shown_traces(table, source.read()) for source, table in wholes},
        "figures": (_figures(tables, scores) if tables else {})
        | {"forest": belief_plots.forest_figure(scores)},
        "table": align(table_rows),
        "values": rows.score_values(several.columns, several.scores),
    }


def _figures(tables: Mapping[str, BeliefTable], scores: Mapping[str, Score]) -> dict[str, Figure | None]:
    return {
        "anchoring": belief_plots.anchoring_figure(tables, scores),
        "updates": belief_plots.update_figure(tables, scores),
        "binned_updates": belief_plots.binned_update_figure(scores),
        "calibration": belief_plots.calibration_figure(tables),
    }


def _summary(scores: Sequence[Score]) -> list[tuple[str, str, str]]:
    """For the page's top: each main figure's label, its value in each run, and the last one's interval."""
    tiles = []
    for name in (*rows.BIASES, "brier_posterior", "token_limit_share"):
        figures = [interval_of(score, name) for score in scores]
        if any(value is not None for value, _, _ in figures):
            (label, style), (_, low, high) = rows.FIGURES[name], figures[-1]
            note = "" if low is None else f"{'after: ' * (len(scores) > 1)}{low:{style}} to {high:{style}}"
            tiles.append((label, " → ".join(rows.number(value, style) for value, _, _ in figures), note))
    return tiles
