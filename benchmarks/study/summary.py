"""The study's targets, tables and plot, from its cells' results."""

from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.chat_study.tables import markdown
from benchmarks.study.cell import Result
from martingale_trl.reporting.plots import REFERENCE_LINE, panels, save_figure

_PLOTTED = {
    "slope": "Martingale Score",
    "mean_abs_update": "Mean |update|",
    "zero_update_share": "Share of zero updates",
    "prior_sd": "Spread of priors",
}
_COLOURS = {
    "A": "#D55E00",
    "A-information": "#E69F00",
    "B": "#CC79A7",
    "C": "#009E73",
    "projection": "#0072B2",
}


def by_round(seeds: list[Result], figure: str) -> list[float]:
    """The mean over seeds, the start first."""
    return np.mean([[score[figure] for score in seed["scores"]] for seed in seeds], axis=0).tolist()


def missed_targets(seeds: list[Result]) -> list[str]:
    slopes, sizes, zeros, spreads = (by_round(seeds, figure) for figure in _PLOTTED)
    met = {
        "slope": abs(slopes[-1]) <= 0.04,
        "overshoot": min(np.sign(slopes[0]) * np.array(slopes)) >= -0.05,
        "updates": sizes[-1] >= 0.9 * sizes[0],
        "zero updates": zeros[-1] <= zeros[0] + 0.03,
        "spread": spreads[-1] >= 0.9 * spreads[0],
        "readable": by_round(seeds, "dropped_share")[-1] <= 0.01,
        "Brier": _mean_change(seeds, "brier_posterior")[1] <= 0,
    }
    if seeds[0]["cell"]["arm"] == "shuffled" or seeds[0]["cell"]["bias"] == "none":
        _, low, high = _mean_change(seeds, "slope")
        del met["slope"], met["overshoot"]
        met["a control's slope moved"] = low <= 0 <= high
    return [name for name, holds in met.items() if not holds]


def _mean_change(seeds: list[Result], figure: str) -> tuple[float, float, float]:
    """With its 95% interval by question. Seeds have separate questions, so their margins add in squares."""
    changes = [seed["changes"][figure] for seed in seeds]
    margin = np.linalg.norm([(c["ci_high"] - c["ci_low"]) / 2 for c in changes]) / len(changes)
    estimate = mean(change["estimate"] for change in changes)
    return estimate, estimate - margin, estimate + margin


def _groups(results: Iterable[Result], **wanted: str) -> list[list[Result]]:
    """The cells that differ only in their seed."""
    groups: dict[tuple, list[Result]] = {}
    for result in results:
        if wanted.items() <= result["cell"].items():
            groups.setdefault(tuple((result["cell"] | {"seed": 0}).values()), []).append(result)
    return list(groups.values())


def _change(figure: str) -> Callable[[list[Result]], str]:
    return lambda seeds: "{:+z.3f} [{:+z.3f}, {:+z.3f}]".format(*_mean_change(seeds, figure))


def _kept(figure: str) -> Callable[[list[Result]], str]:
    return lambda seeds: f"{by_round(seeds, figure)[-1] / by_round(seeds, figure)[0]:.0%}"


def _slopes(values: Iterable[float]) -> str:
    return ", ".join(f"{value:+z.3f}" for value in values)


_COLUMNS: dict[str, Callable[[list[Result]], str]] = {
    "Bias": lambda seeds: seeds[0]["cell"]["bias"],
    "Arm": lambda seeds: seeds[0]["cell"]["arm"],
    "Learning rate": lambda seeds: f"{seeds[0]['cell']['learning_rate']:.0e}".replace("0e+00", "-"),
    "Slope: start, rounds": lambda seeds: _slopes(by_round(seeds, "slope")),
    "Last, by seed": lambda seeds: _slopes(seed["scores"][-1]["slope"] for seed in seeds),
    "Slope's change": _change("slope"),
    "Mean abs. update": _kept("mean_abs_update"),
    "Zero updates": lambda seeds: f"{_mean_change(seeds, 'zero_update_share')[0]:+z.3f}",
    "Priors' spread": _kept("prior_sd"),
    "Readable": lambda seeds: f"{1 - by_round(seeds, 'dropped_share')[-1]:.1%}",
    "Brier's change": _change("brier_posterior"),
    "Missed": lambda seeds: ", ".join(missed_targets(seeds)) or "none",
}


def tables(results: list[Result]) -> str:
    """As Markdown."""
    parts = []
    for split, size in dict.fromkeys((r["cell"]["split"], r["cell"]["size"]) for r in results):
        rows = [
            [cell(seeds) for cell in _COLUMNS.values()] for seeds in _groups(results, split=split, size=size)
        ]
        parts.append(f"{split}, {size} model\n\n{markdown([list(_COLUMNS), *rows])}")
    for seeds in _groups(results, split="test", bias="curved"):
        for when, index in (("before", 0), ("after", -1)):
            bins = [b for seed in seeds for b in seed["scores"][index]["update_by_prior"]]
            prior, update, count = np.array(bins).T
            # Roughly: a normal's sd is 1.25 times its mean size.
            sd = 1.25 * by_round(seeds, "mean_abs_update")[index]
            fit, covariance = np.polyfit(prior, update, 2, w=np.sqrt(count) / sd, cov="unscaled")
            margin = 1.96 * np.sqrt(covariance[0, 0])
            parts.append(f"Curved bias, {when}: the coefficient on prior² is {fit[0]:+.2f} ± {margin:.2f}")
    return "\n\n".join(parts)


def save_plot(results: list[Result], path: Path) -> None:
    figure, grid = panels(len(_PLOTTED), shared=False, height=3.4)
    for axes, (name, title) in zip(grid, _PLOTTED.items(), strict=True):
        for seeds in _groups(results, split="test", size="cut", bias="entrenched"):
            if (arm := seeds[0]["cell"]["arm"]) in _COLOURS and arm not in axes.get_legend_handles_labels()[
                1
            ]:
                width = 3 if arm == "projection" else 1.5
                axes.plot(by_round(seeds, name), color=_COLOURS[arm], linewidth=width, label=arm)
                for seed in seeds:
                    axes.plot(by_round([seed], name), ".", color=_COLOURS[arm], alpha=0.5)
        axes.set(title=title, xlabel="Round", xticks=range(4))
    grid[0].axhline(0, **REFERENCE_LINE)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel(
        "A planted bias in a cut-down SmolLM2-135M. Lines are means, dots are seeds.", fontsize=9
    )
    save_figure(figure, path)
