"""A sweep's results, as tables and as a page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from martingale_trl.reporting.pages import PAGE, Block, Header, Picture, Report, Section, Table, write_page
from martingale_trl.reporting.report import receipt_section
from martingale_trl.reporting.rows import BY_ROUND, FIGURES, OF_A_CHAT, Rows, heading, interval, to_show
from martingale_trl.reporting.tables import align
from martingale_trl.reporting.training_curves import Curve, learning_curves_figure
from martingale_trl.stats.regression import ROUND_OFF
from martingale_trl.stats.seeds import ArmSummary, OverSeeds, PairedChange, SweepSummary

_CHANGES = (*OF_A_CHAT, "slope", "abs_slope", "mean_abs_update", "brier_posterior")
_LONGEST_FAILURE = 160
_ONE_SEED = "* One seed: the interval covers the choice of questions, but not the randomness of training."


def write_sweep_page(
    folder: Path,
    summary: SweepSummary,
    curves: Mapping[str, Sequence[Curve]],
    receipts: Mapping[str, Mapping[str, Any]],
) -> Report:
    """`curves` holds one for each finished seed of each arm, and `receipts` the parts of receipt.json."""
    finished = sum(len(arm.verdicts) for arm in summary.arms.values())
    verdict = (
        f"{finished} of {finished + sum(len(arm.failures) for arm in summary.arms.values())} runs finished"
    )
    explanation = "The tables are of each run's chosen round, on the test questions."
    header = Header(", ".join(summary.arms), verdict, explanation, summary.warnings, f"Sweep: {verdict}")
    sections: list[Block] = [
        *(Section(title, [Table(rows)]) for title, rows in sweep_sections(summary).items()),
        *sweep_notes(replace(summary, warnings=())),
    ]
    learning = Section(
        "Learning curves",
        [Picture("rounds", learning_curves_figure(curves))],
        "On the validation questions. A thin line is one seed, and a thick one an arm's mean. Round 0 is the "
        "start. A bar is the paired 95% interval of one seed's change from the start.",
    )
    return write_page(folder / PAGE, header, [*sections, learning, receipt_section(receipts)])


def sweep_table(summary: SweepSummary) -> str:
    """All of `sweep_sections` under their titles, then `sweep_notes`."""
    tables = [f"{title}\n{align(rows)}" for title, rows in sweep_sections(summary).items()]
    return "\n\n".join([*tables, "\n".join(sweep_notes(summary))])


def sweep_sections(summary: SweepSummary) -> dict[str, Rows]:
    """Tables by title. Cells are plain text, and hold users' names of arms: escape them in a page."""
    arms = summary.arms
    sections = {
        f"Mean (sd) over seeds, on {summary.n_questions:,} questions": _mean_rows(arms),
        "Minus the start": _change_rows(arms, {name: arm.against_start for name, arm in arms.items()}),
        f"Minus the control, {summary.control!r}": _change_rows(
            arms, {name: arm.against_control for name, arm in arms.items() if arm.against_control}
        ),
        "Verdicts against the start": [["Arm", "Seeds"], *([n, _verdicts(arm)] for n, arm in arms.items())],
        "Failed runs": [["Arm", "Seed", "Cause"]]
        + [
            [name, str(seed), " ".join(cause.split())[:_LONGEST_FAILURE]]
            for name, arm in arms.items()
            for seed, cause in arm.failures.items()
        ],
    }
    return {title: rows for title, rows in sections.items() if len(rows) > 1}


def sweep_notes(summary: SweepSummary) -> list[str]:
    """What a reader must know beside the tables, the summary's warnings included."""
    groups = [g for arm in summary.arms.values() for g in (arm.against_start, arm.against_control) if g]
    starred = any(group[name].n == 1 for group in groups for name in _CHANGES if name in group)
    return [
        "Intervals are paired, at 95% each, and cover the choice of both questions and seeds.",
        *([_ONE_SEED] if starred else []),
        *(f"Warning: {warning}" for warning in summary.warnings),
    ]


def _mean_rows(arms: Mapping[str, ArmSummary]) -> Rows:
    figures = _shown(BY_ROUND, arms)
    rows = [["Arm", "n", *map(heading, figures)]]
    last_start = None
    for name, arm in arms.items():
        n, asked = len(arm.verdicts), len(arm.verdicts) + len(arm.failures)
        count = str(n) if n == asked else f"{n} of {asked}"
        if not n:
            rows.append([name, count, "failed", *[""] * (len(figures) - 1)])
            continue
        # A start that all seeds share is one measurement. An sd of 0 would claim more.
        is_shared = all((figure.sd or 0) < ROUND_OFF for figure in arm.before.values())
        before = {key: replace(each, sd=None) if is_shared else each for key, each in arm.before.items()}
        start = [
            "(start)",
            "1" if is_shared else str(n),
            *(_mean(key, before.get(key), n) for key in figures),
        ]
        if start != last_start:
            rows.append(start)
            last_start = start
        rows.append([name, count, *(_mean(key, arm.after.get(key), n) for key in figures)])
    return rows


def _change_rows(arms: Mapping[str, ArmSummary], changes: Mapping[str, Mapping[str, PairedChange]]) -> Rows:
    figures = _shown(_CHANGES, arms)
    rows = [
        ["Arm", "n", *("Size of the slope" if name == "abs_slope" else heading(name) for name in figures)]
    ]
    for arm, by_figure in changes.items():
        n = by_figure["dropped_share"].n  # the one figure that every finished run has
        cells = [_change(by_figure.get(name), n) for name in figures]
        rows.append([arm, str(n), *(cells if arms[arm].verdicts else ["failed", *[""] * (len(cells) - 1)])])
    return rows


def _shown(names: Sequence[str], arms: Mapping[str, ArmSummary]) -> list[str]:
    measured = {name for arm in arms.values() for name, figure in arm.after.items() if figure.n}
    return to_show(names, lambda name: name in measured or name == "slope")


def _mean(name: str, figure: OverSeeds | None, n: int) -> str:
    if figure is None or figure.mean is None:
        return "n/a"
    mean, style = format(figure.mean, FIGURES[name][1]), FIGURES[name][1].removeprefix("+z")
    return mean + ("" if figure.sd is None else f" ({figure.sd:{style}})") + _own_count(figure.n, n)


def _change(change: PairedChange | None, n: int) -> str:
    if change is None or change.estimate is None:
        return "n/a"
    star = "*" if change.n == 1 else ""
    return f"{change.estimate:+z.3f} {interval(change.ci_low, change.ci_high)}{star}{_own_count(change.n, n)}"


def _own_count(own: int, of_row: int) -> str:
    return "" if own == of_row else f" n={own}"


def _verdicts(arm: ArmSummary) -> str:
    counts = Counter(arm.verdicts.values()) + Counter({"failed": len(arm.failures)})
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
