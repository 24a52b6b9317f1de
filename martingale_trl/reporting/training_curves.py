"""Curves of training: what the trainer logged at each step, and what validation showed after each round."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.plots import COLOURS, REFERENCE_LINE, colour_of, panels
from martingale_trl.reporting.rows import BIASES, BY_ROUND, heading, to_show

Curves = dict[str, list[tuple[float, float]]]
"""Each logged metric's (step, value) points."""

Curve = Sequence[Mapping[str, Any]]
"""One run's `Score.to_dict()` on the validation questions: of the start, then after each round.

A round's also has its `changes` from the start, as a comparison gives them.
"""

_DASHES = ("solid", "dashed", "dotted")
_SHOWN_FIRST = ("loss", "kl", "grad_norm", "clip_ratio")
_NOT_CURVES = ("step", "epoch", "train_loss", "total_flos")
_NOT_CURVE_ENDINGS = ("_runtime", "_per_second", "num_tokens", "_tokens_seen")


def read_curves(path: Path) -> Curves:
    curves: Curves = defaultdict(list)
    try:
        for entry in json.loads(path.read_bytes())["log_history"]:
            for name, value in entry.items():
                is_curve = name not in _NOT_CURVES and not name.endswith(_NOT_CURVE_ENDINGS)
                if is_curve and isinstance(value, int | float):
                    curves[name].append((float(entry["step"]), value))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MartingaleError(
            f"{path} is not a trainer state with a `log_history` of steps ({type(error).__name__}: {error}). "
            "Restore it, or name the two record files to report without training curves."
        ) from None
    # A figure of the whole round is logged once, and makes no curve beside the loss.
    fewest = min(2, len(curves.get("loss", ())))
    shown = {
        name
        for name, points in curves.items()
        if len(points) >= fewest or name.startswith(("eval_", *_SHOWN_FIRST))
    }
    return {name: curves[name] for name in (*_SHOWN_FIRST, *sorted(shown)) if name in shown}


def training_figure(curves: Curves) -> Figure | None:
    if not curves:
        return None
    figure, grid = panels(len(curves), columns=3, shared=False, height=2.4)
    for axes, (name, points) in zip(grid, curves.items(), strict=True):
        steps, values = zip(*points, strict=True)
        axes.plot(steps, values, color=colour_of(1), linewidth=1.2, marker="." if len(points) < 50 else None)
        # Matplotlib skips these points, and a diverged run must not look healthy.
        n_broken = sum(not math.isfinite(value) for value in values)
        axes.set_title(f"{name} ({n_broken} not finite)" if n_broken else name, parse_math=False, fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelsize=8)
    figure.supxlabel("Optimiser step", fontsize=10)
    return figure


def learning_curves_figure(arms: Mapping[str, Sequence[Curve]]) -> Figure | None:
    """A panel for each figure, a thin line for each seed, and a thick one for an arm's mean.

    `arms` holds a curve for each seed, as far as the seed got. None if there is nothing to draw.
    """
    points = [point for curves in arms.values() for curve in curves for point in curve]
    drawn = to_show(BY_ROUND, lambda name: any(point.get(name) is not None for point in points))
    if not drawn:
        return None
    styles: list[dict[str, Any]] = [
        {"color": colour_of(index), "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)]}
        for index in range(len(arms))
    ]
    figure, grid = panels(len(drawn), columns=3, shared=False, height=3.0)
    for axes, name in zip(grid, drawn, strict=True):
        if name in BIASES:
            axes.axhline(0, **REFERENCE_LINE)
        for curves, style in zip(arms.values(), styles, strict=True):
            _draw_arm(axes, [curve for curve in curves if curve], name, style)
        axes.set_title(heading(name), fontsize=10)
        axes.set_xlabel("Round", fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.tick_params(labelsize=8)
    if len(arms) == 1:
        return figure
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


def _draw_arm(axes: Axes, seeds: Sequence[Curve], name: str, style: Mapping[str, Any]) -> None:
    if not seeds:
        return
    values = [np.array([point.get(name) for point in curve], dtype=np.float64) for curve in seeds]
    for curve, seed in zip(seeds, values, strict=True):
        axes.plot(seed, linewidth=0.7, alpha=0.4, **style)
        changes = [point.get("changes", {}).get(name, {}) for point in curve]
        low, high = np.array(
            [[each.get("ci_low"), each.get("ci_high")] for each in changes], dtype=np.float64
        ).T
        axes.vlines(range(len(curve)), seed[0] + low, seed[0] + high, color=style["color"], alpha=0.5)
    if len(seeds) == 1:
        axes.plot(
            [0, len(values[0]) - 1], [values[0][0]] * 2, color=style["color"], linewidth=1, linestyle=":"
        )
    # The mean stops with the shortest run. Past it, a seed's absence would look like learning.
    shortest = min(map(len, values))
    axes.plot(np.mean([seed[:shortest] for seed in values], axis=0), linewidth=2, marker=".", **style)
