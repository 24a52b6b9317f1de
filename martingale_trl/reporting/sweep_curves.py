"""The learning curves of a sweep's arms, laid over each other."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from martingale_trl.reporting.plots import REFERENCE_LINE, colour_of, panels
from martingale_trl.reporting.sweep_table import LABELS

Curve = Sequence[Mapping[str, Any]]
"""One run's `Score.to_dict()` on the validation questions: of the start, then after each round."""

_DRAWN = ("slope", "mean_abs_update", "zero_update_share", "prior_sd", "dropped_share", "brier_posterior")
_DASHES = ("solid", "dashed", "dotted")
_COLOURS = 6  # after which they repeat


def learning_curves_figure(arms: Mapping[str, Sequence[Curve]]) -> Figure | None:
    """A panel for each figure, a thin line for each seed, and a thick one for an arm's mean.

    `arms` holds a curve for each seed, as far as the seed got. None if there is nothing to draw.
    """
    points = [point for curves in arms.values() for curve in curves for point in curve]
    drawn = [name for name in _DRAWN if any(point.get(name) is not None for point in points)]
    if not drawn:
        return None
    styles: list[dict[str, Any]] = [
        {"color": colour_of(index), "linestyle": _DASHES[index // _COLOURS % len(_DASHES)]}
        for index in range(len(arms))
    ]
    figure, grid = panels(len(drawn), columns=3, shared=False, height=3.0)
    for axes, name in zip(grid, drawn, strict=True):
        if name == "slope":
            axes.axhline(0, **REFERENCE_LINE)
        for curves, style in zip(arms.values(), styles, strict=True):
            _draw_arm(axes, [[point.get(name) for point in curve] for curve in curves if curve], style)
        axes.set_title(LABELS[name], fontsize=10)
        axes.set_xlabel("Round", fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.tick_params(labelsize=8)
    names = [name if any(len(c) > 1 for c in curves) else f"{name} (failed)" for name, curves in arms.items()]
    legend = figure.legend(
        [Line2D([], [], linewidth=2, **style) for style in styles],
        names,
        loc="outside lower center",
        ncols=min(len(arms), 4),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_arm(axes: Axes, seeds: list[list[float | None]], style: Mapping[str, Any]) -> None:
    if not seeds:
        return
    values = [np.array(seed, dtype=np.float64) for seed in seeds]
    for seed in values:
        axes.plot(seed, linewidth=0.7, alpha=0.4, **style)
    # The mean stops with the shortest run. Past it, a seed's absence would look like learning.
    shortest = min(map(len, values))
    axes.plot(np.mean([seed[:shortest] for seed in values], axis=0), linewidth=2, marker=".", **style)
