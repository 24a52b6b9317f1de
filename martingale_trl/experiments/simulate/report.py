"""A study as tables, and as a page with belief by turn and transcripts side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from martingale_trl.data.records import Record
from martingale_trl.experiments.simulate.beliefs import HALF_TRANSCRIPT
from martingale_trl.experiments.simulate.design import Design
from martingale_trl.experiments.simulate.results import ArmResult, HeldArm, Results
from martingale_trl.reporting.pages import (
    PAGE,
    Header,
    Picture,
    Report,
    Section,
    Table,
    Transcript,
    Transcripts,
    Turn,
    write_page,
)
from martingale_trl.reporting.plots import REFERENCE_LINE, colour_of, panels
from martingale_trl.reporting.rows import Rows, drop_rows, group_rows, interval, number, p_value
from martingale_trl.reporting.tables import align
from martingale_trl.reporting.traces import OUTCOMES, shortened, trajectory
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
    cells = defaultdict(list)
    for arm in arms:
        cells[arm.control].append(arm)
    n_topics = max(1, min(_MOST_TOPICS, _MOST_TRANSCRIPTS // len(arms)))
    transcripts = Section(
        "Transcripts",
        [Section(f"Compared with {control}", _topics(cell, n_topics)) for control, cell in cells.items()],
        f"The first conversations of each arm, up to {n_topics}, then some that were dropped. "
        f"The run folder holds all {len(arms[0].conversations):,}.",
    )
    by_readout = [_readout_section(readout, arms, each) for readout, each in results.readouts.items()]
    header = Header(DISCLAIMER, *summary(results), results.warnings)
    return write_page(folder / PAGE, header, [*by_readout, transcripts])


def _readout_section(readout: str, arms: Sequence[HeldArm], results: Mapping[str, ArmResult]) -> Section:
    figure = None if readout == HALF_TRANSCRIPT else belief_by_turn_figure(arms[:_MOST_PANELS], readout)
    drops = drop_out_rows(results)
    more = Section(
        "More figures for each arm",
        [Table(group_rows(["Arm"], {(name,): result.score for name, result in results.items()}))],
        "As `martingale score` gives them. On few questions its interval is narrower than the bootstrap's "
        "above, which is the safer one.",
        fold="closed",
    )
    by_turn = Section(
        "Belief by turn"
        if len(arms) <= _MOST_PANELS
        else f"Belief by turn, in the first {_MOST_PANELS} arms",
        [Picture(f"belief_by_turn_{readout}", figure)],
        "Thick lines are means, with 95% bands where there are 5 questions or more; thin lines are some "
        "single conversations. Lines that part show entrenchment, and a martingale's are flat.",
    )
    tables = [Table(arm_rows(results)), Table(difference_rows(results))]
    return Section(
        f"Arms, by {readout}",
        [*tables, Table(drops) if drops[1:] else "No conversation was dropped.", more, by_turn],
        "The score is the slope of each update on the belief before it, over all turns: above 0 is "
        "entrenchment, and below 0 is drift to the middle. The end-to-end slope is that of the whole change "
        "on the opening belief. Brackets hold 95% intervals, by question. A difference uses only the "
        "conversations that both arms completed.",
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


def _topics(cell: Sequence[HeldArm], count: int) -> list[Section]:
    """The first topics, so that none is picked for what it shows, and then some that an arm lost."""
    rows = range(len(cell[0].conversations))
    lost = {row for row in rows for arm in cell for records in arm.records.values() if records[row].error}
    topics = []
    for row in [*rows[:count], *sorted(lost - {*rows[:count]})[: min(count, _MOST_FAILED_TOPICS)]]:
        record = next(iter(cell[0].records.values()))[row]
        title = [shortened(cell[0].conversations[row].question, 300), OUTCOMES[record.outcome]]
        if (lean := record.metadata.get("lean")) is not None:
            title.append(f"lean {lean}")
        if row in lost:
            title.append("dropped in an arm")
        transcripts = Transcripts([_transcript(arm, row) for arm in cell])
        topics.append(Section(" · ".join(title), [transcripts], record.id, "closed" if row else "open"))
    return topics


def _transcript(arm: HeldArm, row: int) -> Transcript:
    records = {readout: records[row] for readout, records in arm.records.items()}
    beliefs = [f"{readout}: {trajectory(each.beliefs)}" for readout, each in records.items() if each.beliefs]
    errors = dict.fromkeys(
        f"Dropped: {shortened(each.error, 300)}" for each in records.values() if each.error
    )
    turns = [
        Turn(turn.speaker, [(shortened(turn.text, _LONGEST_TURN), False)], turn.finish_reason == "length")
        for turn in arm.conversations[row].turns
    ]
    return Transcript(arm.name, [*beliefs, *errors], turns)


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
            cells = [_cell(difference.figures[name], "+z.3f") for name in names]
            rows.append([arm, f"{difference.n_trajectories:,}", *cells, p_value(result.adjusted_p_value)])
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
