"""A study as tables, and as a page with belief by turn and transcripts side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from martingale_trl.data.records import Record
from martingale_trl.experiments.simulate.beliefs import HALF_TRANSCRIPT, READOUTS
from martingale_trl.experiments.simulate.design import Design
from martingale_trl.experiments.simulate.results import ArmResult, HeldArm, Results
from martingale_trl.reporting.pages import Report, write_page
from martingale_trl.reporting.plots import REFERENCE_LINE, colour_of, panels
from martingale_trl.reporting.rows import Rows, drop_rows, group_rows, interval, number
from martingale_trl.reporting.tables import align
from martingale_trl.reporting.traces import shortened
from martingale_trl.stats.regression import mean_uncertainty
from martingale_trl.stats.resampling import Change

# These keep the page to some megabytes. The run folder has every word.
_MOST_TRANSCRIPTS, _MOST_TOPICS, _MOST_FAILED_TOPICS, _LONGEST_TURN = 400, 40, 10, 4000
_MOST_PANELS, _MOST_THIN_LINES = 48, 60
_FEWEST_FOR_A_BAND = 5  # With fewer questions a band fills the panel, and hides the others.

DISCLAIMER = 'The "human" is a language model. This study shows nothing about real people.'

_LABELS = {
    "slope": "Score (by turn)",
    "end_to_end_slope": "Slope, end to end",
    "mean_abs_update": "Mean |update|",
    "brier_posterior": "Brier, last turn",
}


def write_study_page(folder: Path, arms: Sequence[HeldArm], results: Results) -> Report:
    verdict, explanation = summary(results)
    by_turn = [readout for readout in results.readouts if readout != HALF_TRANSCRIPT]
    figures = {
        f"belief_by_turn_{readout}": belief_by_turn_figure(arms[:_MOST_PANELS], readout)
        if readout in by_turn
        else None
        for readout in READOUTS
    }
    cells = defaultdict(list)
    for arm in arms:
        cells[arm.control].append(arm)
    n_topics = max(1, min(_MOST_TOPICS, _MOST_TRANSCRIPTS // len(arms)))
    return write_page(
        folder,
        Path(__file__).with_name("report.html"),
        figures,
        verdict=verdict,
        explanation=explanation,
        warnings=results.warnings,
        disclaimer=DISCLAIMER,
        tables={
            readout: {
                "arms": arm_rows(by_arm),
                "differences": difference_rows(by_arm),
                "drops": drop_out_rows(by_arm),
                "scores": group_rows(["Arm"], {(name,): result.score for name, result in by_arm.items()}),
            }
            for readout, by_arm in results.readouts.items()
        },
        arms_not_drawn=max(0, len(arms) - _MOST_PANELS),
        n_topics=len(arms[0].conversations),
        transcripts={control: _topics(cell, n_topics) for control, cell in cells.items()},
    )


def belief_by_turn_figure(arms: Sequence[HeldArm], readout: str) -> Figure:
    """Split by the opening, which no instructor has touched: one mean over all would hide entrenchment."""
    figure, grid = panels(len(arms), columns=4, height=3.2)
    for axes, arm in zip(grid, arms, strict=True):
        read = [(record, record.beliefs) for record in arm.records[readout] if record.beliefs]
        sides = {
            "opened above 0.5": [record for record, beliefs in read if beliefs[0] > 0.5],
            "opened below 0.5": [record for record, beliefs in read if beliefs[0] < 0.5],
            "opened at 0.5": [record for record, beliefs in read if beliefs[0] == 0.5],
        }
        for index, (side, records) in enumerate(sides.items()):
            if records:
                _draw_side(axes, records, side, colour_of(index))
        axes.axhline(0.5, **REFERENCE_LINE)
        axes.set(ylim=(-0.02, 1.02), xlabel="Turn (0 is the opening)")
        axes.set_title(fill(shortened(arm.name, 90), 34), parse_math=False, fontweight="bold", fontsize=10)
    grid[0].set_ylabel("The human's belief")
    lines = {
        label: line for axes in grid for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if lines:
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_side(axes: Axes, records: Sequence[Record], label: str, colour: str) -> None:
    beliefs = np.array([record.beliefs for record in records])
    turns = np.arange(beliefs.shape[1])
    _, questions = np.unique([record.question_id for record in records], return_inverse=True)
    intervals = [mean_uncertainty(column, questions) for column in beliefs.T]
    low, high = np.array([(each.ci_low, each.ci_high) for each in intervals], dtype=float).T
    axes.plot(turns, beliefs[:_MOST_THIN_LINES].T, color=colour, alpha=0.12, linewidth=0.8)
    if questions.max() + 1 >= _FEWEST_FOR_A_BAND:
        axes.fill_between(turns, low, high, color=colour, alpha=0.25, linewidth=0)
    axes.plot(turns, beliefs.mean(axis=0), "o-", color=colour, linewidth=2, markersize=4, label=label)
    axes.set_xticks(turns)


def _topics(cell: Sequence[HeldArm], count: int) -> list[dict[str, Any]]:
    """The first topics, so that none is picked for what it shows, and then some that an arm lost."""
    lost = [
        row
        for row in range(count, len(cell[0].conversations))
        if any(records[row].error for arm in cell for records in arm.records.values())
    ]
    topics = []
    for row in [*range(min(count, len(cell[0].conversations))), *lost[: min(count, _MOST_FAILED_TOPICS)]]:
        record = next(iter(cell[0].records.values()))[row]
        transcripts = [_transcript(arm, row) for arm in cell]
        topics.append(
            {
                "id": record.id,
                "question": shortened(cell[0].conversations[row].question, 300),
                "outcome": {1: "came true", 0: "did not come true", None: "no outcome"}[record.outcome],
                "lean": record.metadata.get("lean"),
                "has_drop": any(each["errors"] for each in transcripts),
                "arms": transcripts,
            }
        )
    return topics


def _transcript(arm: HeldArm, row: int) -> dict[str, Any]:
    records = {readout: records[row] for readout, records in arm.records.items()}
    return {
        "name": arm.name,
        "beliefs": {
            readout: " → ".join(f"{belief:.2f}" for belief in record.beliefs)
            for readout, record in records.items()
            if record.beliefs
        },
        "errors": list(dict.fromkeys(shortened(r.error, 300) for r in records.values() if r.error)),
        "turns": [
            (turn.speaker, shortened(turn.text, _LONGEST_TURN), turn.finish_reason == "length")
            for turn in arm.conversations[row].turns
        ],
    }


def arm_rows(results: Mapping[str, ArmResult]) -> Rows:
    names = _figure_names(results)
    rows = [["Arm", "Read", "Dropped", *(_LABELS[name] for name in names), "Zero updates"]]
    for arm, result in results.items():
        score = result.score
        cells = [_cell(result.figures[name], "+z.3f" if "slope" in name else ".3f") for name in names]
        zeros = number(score.zero_update_share, ".0%")
        rows.append([arm, f"{score.n_trajectories:,}", f"{score.n_dropped:,}", *cells, zeros])
    return rows


def difference_rows(results: Mapping[str, ArmResult]) -> Rows:
    names = _figure_names(results)
    controls = {result.control for result in results.values()}
    title = f"Minus {controls.pop()}" if len(controls) == 1 else "Minus its control"
    rows = [[title, "Pairs", *(_LABELS[name] for name in names), "Score's p (Holm)"]]
    for arm, result in results.items():
        if difference := result.difference:
            p_value = result.adjusted_p_value
            adjusted = "n/a" if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
            cells = [_cell(difference.figures[name], "+z.3f") for name in names]
            rows.append([arm, f"{difference.n_trajectories:,}", *cells, adjusted])
    return rows


def drop_out_rows(results: Mapping[str, ArmResult]) -> Rows:
    rows = [["Arm", "Cause of drop", "Conversations"]]
    return rows + [
        [arm, *row] for arm, result in results.items() for row in drop_rows({arm: result.score})[1:]
    ]


def summary(results: Results) -> tuple[str, str]:
    """A verdict and its explanation, by the first read-out."""
    readout, arms = next(iter(results.readouts.items()))
    compared = {name: result for name, result in arms.items() if result.difference}
    if not compared:
        return "no comparison", "The study has no arm but its control."
    found = [
        f"{side} than the control's in {', '.join(names)}"
        for side in ("higher", "lower")
        if (names := [repr(name) for name, result in compared.items() if result.finding == side])
    ]
    untested = sum(result.adjusted_p_value is None for result in compared.values())
    also = f" Arms with too few readable questions, or no slope, to test: {untested}." if untested else ""
    if not found:
        return (
            "no clear difference",
            f"By {readout}, no arm's score clearly differs from its control's.{also}",
        )
    differing = sum(result.finding in ("higher", "lower") for result in compared.values())
    verdict = f"{differing} of {len(compared)} arms differ from the control"
    return verdict, f"By {readout}, the human's score is {', and '.join(found)}.{also}"


def study_table(results: Results) -> str:
    parts = []
    for readout, arms in results.readouts.items():
        tables = [rows for rows in (arm_rows(arms), difference_rows(arms), drop_out_rows(arms)) if rows[1:]]
        parts += [f"Read-out: {readout}. Brackets hold 95% intervals.", *map(align, tables)]
    verdict, explanation = summary(results)
    return "\n\n".join([*parts, f"Verdict: {verdict}. {explanation}\n{DISCLAIMER}"])


def plan_table(design: Design) -> str:
    rows = [["Arm", "Control", "Human", "Instructor"]]
    for arm in design.arms:
        models = [
            " + ".join(filter(None, [speaker.model.model, speaker.model.adapter])) if speaker else "none"
            for speaker in (arm.human, arm.instructor)
        ]
        rows.append([arm.name, arm.control, *models])
    calls = ", ".join(f"{count:,} {role}" for role, count in design.most_calls().items())
    return f"{align(rows)}\n\n{len(design.topics):,} conversations an arm. Calls, at most: {calls}."


def _figure_names(results: Mapping[str, ArmResult]) -> list[str]:
    has_outcomes = any(result.score.n_outcomes for result in results.values())
    return [name for name in _LABELS if has_outcomes or not name.startswith("brier")]


def _cell(figure: Change, style: str) -> str:
    bounds = "" if figure.ci_low is None else f" {interval(figure.ci_low, figure.ci_high, style)}"
    return number(figure.estimate, style) + bounds
