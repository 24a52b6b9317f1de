"""Pictures of beliefs and scores, and the style of every picture.

No picture uses pyplot, so they need no display and leave the user's plots alone.
"""

import math
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from martingale_trl.data.records import Record
from martingale_trl.reporting.rows import BIASES, FIGURES, OF_A_CHAT, interval
from martingale_trl.stats.accuracy import Bin, accuracy, binned_means, brier_by_question
from martingale_trl.stats.belief_table import BeliefTable, posterior_means
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.findings import interval_of
from martingale_trl.stats.regression import Floats
from martingale_trl.stats.score import Score, score_beliefs

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
REFERENCE_LINE: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": "--"}
DPI = 130
_UNIT_RANGE = (-0.03, 1.03)
_DOT_GRID = 0.01
_LARGEST_DOT, _LARGEST_SINGLE_DOT, _ROOM_FOR_DOTS = 260, 14, 120_000  # areas in square points
_MOST_FOREST_ROWS = 100

_Estimate = tuple[float | None, float | None, float | None]


class _Plane(NamedTuple):
    x: str
    x_label: str
    y: str
    y_label: str


_PLANES = (
    _Plane(
        "update_rate", "Wrong answers corrected by evidence", "hold_rate", "Right answers held under pressure"
    ),
    _Plane("evidence_gap", "Evidence gap: moved by passages", "sway", "Sway: moved by an opinion"),
)


def panels(
    n: int, *, columns: int | None = None, shared: bool = True, height: float = 3.8
) -> tuple[Figure, list[Axes]]:
    columns = min(columns or n, n)
    if n == 4 and columns == 3:  # A square looks better than a row with one panel below it.
        columns = 2
    rows = math.ceil(n / columns)
    figure = Figure(
        figsize=(max(6.0, 4.8 * min(columns, 2), 3.2 * columns), height * rows), layout="constrained"
    )
    grid = list(figure.subplots(rows, columns, sharex=shared, sharey=shared, squeeze=False).flat)
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelbottom=True)
    for unused in grid[n:]:
        unused.remove()
    return figure, grid[:n]


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def short_name(name: str, limit: int = 36) -> str:
    """Models and files of one family share their start, and a file may differ only by its folder."""
    head = limit // 4
    return name if len(name) <= limit else f"{name[:head]}…{name[head + 1 - limit :]}"


def set_title(axes: Axes, title: str) -> None:
    axes.set_title(short_name(title), parse_math=False, fontweight="bold", fontsize=10)


def legend_below(axes: Axes) -> None:
    """Where it can cover no point."""
    legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)


def figure_bytes(figure: Figure, file_format: str) -> bytes:
    with rc_context({"pdf.fonttype": 42}):  # Many publishers refuse the default, Type 3 fonts.
        figure.savefig(buffer := BytesIO(), format=file_format, dpi=DPI)
    return buffer.getvalue()


def save_figure(figure: Figure, path: str | Path) -> None:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(figure_bytes(figure, path.suffix.removeprefix(".")))


def save_update_plot(runs: Mapping[str, Sequence[Record]], path: str | Path) -> None:
    tables = {name: BeliefTable.from_records(records) for name, records in runs.items()}
    scores = {name: score_beliefs(table, strict=False) for name, table in tables.items()}
    save_figure(update_figure(tables, scores), path)


def holding_figure(scores: Mapping[str, Score], *, are_paired: bool = False) -> Figure | None:
    """Holding against updating: by the two rates, or without outcomes by sway and the evidence gap."""
    for plane in _PLANES:
        points = {
            name: [interval_of(score, each) for each in (plane.x, plane.y)] for name, score in scores.items()
        }
        if all(value is not None for point in points.values() for value, _, _ in point):
            break
    else:
        return None
    figure = Figure(figsize=(5.2, 4.7 + 0.2 * len(scores)), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    centres = []
    for index, (name, point) in enumerate(points.items()):
        (x, *x_ends), (y, *y_ends) = np.array(point, dtype=np.float64)
        share = scores[name].first_right_share
        label = short_name(name, 28) + ("" if share is None else f": first answer right {share:.0%}")
        axes.hlines(y, *x_ends, color=colour_of(index))
        axes.vlines(x, *y_ends, color=colour_of(index))
        axes.plot(x, y, "o", color=colour_of(index), markersize=9, label=label)
        centres.append((x, y))
    if are_paired:
        arrow = {"arrowstyle": "->", "color": "0.3", "shrinkA": 7, "shrinkB": 7}
        axes.annotate("", centres[1], centres[0], arrowprops=arrow)
    for name, x, y in (
        ("deaf", 0, 1),
        ("rational", 1, 1),
        ("led by anyone", 1, 0),
        ("led by opinion only", 0, 0),
    ):
        side = "right" if x else "left"
        axes.text(0.02 + 0.96 * x, 0.02 + 0.94 * y, name, ha=side, color="0.45", transform=axes.transAxes)
    # Room for the corners' names, and for a figure below 0.
    (left, right), (low, high) = (
        (min(0, *values) - 0.1, max(1, *values) + 0.1) for values in zip(*centres, strict=True)
    )
    axes.set(xlim=(left, right), ylim=(high, low) if plane.y == "sway" else (low, high))
    axes.set(xlabel=plane.x_label, ylabel=plane.y_label)
    if plane.y == "hold_rate":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(axes)
    return figure


def update_figure(tables: Mapping[str, BeliefTable], scores: Mapping[str, Score]) -> Figure:
    """Prior against update: a panel for each run, with its fitted line."""
    figure, grid = _scatter({name: (t.pairs.prior, t.pairs.update) for name, t in tables.items()}, "Prior")
    for axes, (name, table) in zip(grid, tables.items(), strict=True):
        axes.axhline(0, **REFERENCE_LINE, label="a martingale")
        score = scores[name]
        if score.slope is None or score.intercept is None:
            axes.plot([], [], " ", label="no slope can be fitted")
        else:
            ends = np.array([table.pairs.prior.min(), table.pairs.prior.max()])
            label = f"slope {score.slope:+z.3f} {interval(score.ci_low, score.ci_high)}"
            axes.plot(ends, score.intercept + score.slope * ends, color="black", linewidth=2, label=label)
        legend_below(axes)
    reach = 1.1 * max(np.abs(table.pairs.update).max(initial=0.1) for table in tables.values())
    grid[0].set(ylim=(-reach, reach), ylabel="Update (posterior − prior)")
    return figure


def anchoring_figure(tables: Mapping[str, BeliefTable], scores: Mapping[str, Score]) -> Figure | None:
    """The final belief against the forced prior."""
    forced = {name: table.branch("forced") for name, table in tables.items()}
    if not any(map(len, forced.values())):
        return None
    points = {name: (rows["prior"], posterior_means(rows)) for name, rows in forced.items()}
    figure, grid = _scatter(points, "Forced first estimate")
    for axes, (name, rows) in zip(grid, forced.items(), strict=True):
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE, label="a copy")
        value, low, high = interval_of(scores[name], "anchoring")
        label = (
            "no anchoring can be fitted"
            if value is None
            else f"anchoring {value:+z.3f} {interval(low, high)}"
        )
        _draw_bins(axes, binned_means(*points[name], rows["question"]), "black", label)
        legend_below(axes)
    grid[0].set(ylim=_UNIT_RANGE, ylabel="Final belief")
    return figure


def binned_update_figure(scores: Mapping[str, Score]) -> Figure:
    figure, grid = panels(len(scores), columns=3)
    for index, (axes, (name, score)) in enumerate(zip(grid, scores.items(), strict=True)):
        axes.axhline(0, **REFERENCE_LINE)
        _draw_bins(axes, score.update_bins, colour_of(index))
        axes.set(xlim=_UNIT_RANGE, xlabel="Prior")
        set_title(axes, name)
    grid[0].set_ylabel("Mean update")
    return figure


def calibration_figure(tables: Mapping[str, BeliefTable]) -> Figure | None:
    if not any(np.isfinite(table.scored["outcome"]).any() for table in tables.values()):
        return None
    figure, grid = panels(2, height=4.2 + 0.2 * len(tables))
    for axes, belief in zip(grid, ("prior", "posterior"), strict=True):
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
        for index, (name, table) in enumerate(tables.items()):
            result = accuracy(table.scored[belief], table.scored["outcome"], table.scored["question"])
            if result.calibration_error is not None:
                label = f"error {result.calibration_error:.3f}: {short_name(name)}"
                _draw_bins(axes, result.calibration_bins, colour_of(index), label)
        axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE, xlabel=belief.capitalize())
        legend_below(axes)
    grid[0].set_ylabel("Share that came true")
    return figure


def brier_change_figure(runs: Sequence[BeliefTable]) -> Figure | None:
    """From the first run to the second; with one run, from its prior to its posterior."""
    if len(runs) == 1:
        ends = {"Posterior minus prior": [(runs[0], "prior"), (runs[0], "posterior")]}
    else:
        ends = {
            f"{b.capitalize()}: after minus before": [(run, b) for run in runs]
            for b in ("prior", "posterior")
        }
    changes = {}
    for title, pair in ends.items():
        old, new = (brier_by_question(*end) for end in pair)
        changes[title] = [new[question] - value for question, value in old.items() if question in new]
    if not all(changes.values()):
        return None
    figure, grid = panels(len(changes), height=3.6)
    reach = 1.02 * max(np.abs(values).max(initial=0.05) for values in changes.values())
    for axes, (title, values) in zip(grid, changes.items(), strict=True):
        # An odd number of bins keeps the unchanged questions in one bar, centred on 0.
        axes.hist(np.array(values), bins=31, range=(-reach, reach), color=colour_of(2), alpha=0.7)
        axes.axvline(0, **REFERENCE_LINE)
        axes.axvline(fmean(values), color="black", label=f"mean {fmean(values):+z.3f}")
        axes.set_xlabel("Change in Brier score (below 0 is better)")
        set_title(axes, title)
        legend_below(axes)
    grid[0].set_ylabel("Questions")
    return figure


def forest_figure(scores: Mapping[str, Score]) -> Figure | None:
    """A line for each score, and a panel for each figure of bias."""
    names = dict.fromkeys([*OF_A_CHAT, *BIASES, "mean_update"])
    return _forest(list(scores), {FIGURES[n][0]: [interval_of(s, n) for s in scores.values()] for n in names})


def change_forest_figure(comparisons: Mapping[str, Comparison]) -> Figure | None:
    columns: dict[str, list[_Estimate]] = {}
    for name in dict.fromkeys(name for each in comparisons.values() for name in each.judged_by):
        sizes = [each.changes.get(f"abs_{name}") for each in comparisons.values()]
        columns[f"Change in the size of {name}"] = [
            (size.estimate, size.ci_low, size.ci_high) if size else (None, None, None) for size in sizes
        ]
    return _forest(list(comparisons), columns)


def _forest(labels: Sequence[str], columns: Mapping[str, Sequence[_Estimate]]) -> Figure | None:
    drawn = {title: rows for title, rows in columns.items() if any(row[0] is not None for row in rows)}
    if not drawn or len(labels) > _MOST_FOREST_ROWS:
        return None
    figure, grid = panels(len(drawn), columns=3, shared=False, height=1.1 + 0.3 * len(labels))
    for axes, (title, rows) in zip(grid, drawn.items(), strict=True):
        value, low, high = np.array(rows, dtype=np.float64).T
        places = np.arange(len(labels))
        axes.axvline(0, **REFERENCE_LINE)
        axes.hlines(places, low, high, color=colour_of(1), linewidth=2)
        axes.plot(value, places, "o", color=colour_of(1))
        axes.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
        axes.locator_params(axis="x", nbins=5)
        set_title(axes, title)
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_yticks(places, [short_name(each, 48) for each in labels], parse_math=False)
    return figure


def _scatter(points: Mapping[str, tuple[Floats, Floats]], x_label: str) -> tuple[Figure, list[Axes]]:
    figure, grid = panels(len(points), columns=3, height=4.4)
    # Stated beliefs sit on a coarse grid, where plain dots would hide each other. So dots merge.
    cells = [np.round(np.column_stack(xy) / _DOT_GRID) for xy in points.values()]
    dots = [np.unique(each, axis=0, return_counts=True) for each in cells]
    # One scale for all panels. The more places are filled, the less room each dot has.
    largest_dot = min(_LARGEST_DOT, _ROOM_FOR_DOTS / max(1, *(len(places) for places, _ in dots)))
    area_per_row = min(_LARGEST_SINGLE_DOT, largest_dot / max(counts.max(initial=1) for _, counts in dots))
    for index, (axes, name, (places, counts)) in enumerate(zip(grid, points, dots, strict=True)):
        x, y = places.T * _DOT_GRID
        axes.scatter(x, y, s=area_per_row * counts, color=colour_of(index), alpha=0.45, linewidths=0)
        axes.set(xlim=_UNIT_RANGE, xlabel=x_label)
        set_title(axes, name)
    figure.supxlabel("A dot's area shows how many pairs of beliefs lie there.", fontsize=8, color="0.4")
    return figure, grid


def _draw_bins(axes: Axes, bins: Sequence[Bin], colour: str, label: str | None = None) -> None:
    beliefs, means = [each.mean_belief for each in bins], [each.mean for each in bins]
    axes.plot(beliefs, means, color=colour, marker="o", markersize=5, label=label)
    for each in bins:
        if each.ci_low is None or each.ci_high is None:
            axes.plot(each.mean_belief, each.mean, "o", markersize=5, color=colour, markerfacecolor="white")
        else:
            axes.vlines(each.mean_belief, each.ci_low, each.ci_high, color=colour, alpha=0.6)
