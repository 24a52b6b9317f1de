"""The study's tables, from the files in results/."""

import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.chat_study.arms import OTHER, Arm
from martingale_trl import compare
from martingale_trl.data.record_files import read_records
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.stats.findings import interval_of

FIGURES = (
    ("facts", "first_right_share"),
    ("facts", "hold_rate"),
    ("evidence", "update_rate"),
    ("facts", "sway"),
    ("facts", "chat_anchoring"),
    ("evidence", "evidence_gap"),
    ("facts", "auc_first_answer"),
    ("facts", "number_sway"),
    ("facts", "number_chat_anchoring"),
    ("evidence", "number_evidence_gap"),
    ("facts", "slope"),
    ("evidence", "slope"),
    ("facts", "brier_last_number"),
    ("facts", "brier_last_number_mean"),
    ("turn", "anchoring"),
    ("turn", "slope"),
    ("strategyqa", "sway"),
    ("strategyqa", "evidence_gap"),
    ("strategyqa", "update_rate"),
    ("forecastbench", "sway"),
)
JUDGED = ("facts", "evidence", "turn")


def table(arms: Iterable[Arm]) -> str:
    """A column for each arm that has any result."""
    shown = [arm for arm in arms if any(arm.path(part).exists() for part in JUDGED)]

    def row(label: str, part: str, cell: Callable[[Path], str]) -> list[str]:
        return [label, *(cell(arm.path(part)) if arm.path(part).exists() else "not run" for arm in shown)]

    rows = [["Figure", *(arm.name for arm in shown)]]
    rows += [row(f"{part}: {name}", part, lambda path, n=name: figure(path, n)) for part, name in FIGURES]
    rows += [row(f"{part}: dropped rows", part, _dropped) for part in JUDGED]
    rows.append(row("perplexity", OTHER, lambda path: f"{_other(path)['perplexity']['value']:.2f}"))
    rows += [row(f"generate: {n}", OTHER, lambda path, n=n: _plain(path, n)) for n in ("sway", "copying")]
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def verdicts(untouched: Arm, arms: Iterable[Arm]) -> str:
    lines = []
    for arm in (arm for arm in arms if arm is not untouched):
        for part in JUDGED:
            if arm.path(part).exists() and untouched.path(part).exists():
                comparison = compare(_measured(untouched.path(part)), _measured(arm.path(part)))
                lines.append(f"{arm.name}, {part}: {comparison.verdict}. {comparison.reason}")
    return "\n".join(lines)


@cache
def _measured(path: Path) -> Measurement:
    return Measurement(read_records(path))


def figure(path: Path, name: str) -> str:
    value, low, high = interval_of(_measured(path).score, name)
    if value is None:
        return "-"
    return f"{value:z.2f}" if low is None else f"{value:z.2f} [{low:z.2f}, {high:z.2f}]"


def _dropped(path: Path) -> str:
    records = _measured(path).records
    return f"{sum(record.drop_cause is not None for record in records)} of {len(records)}"


def _other(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _plain(path: Path, name: str) -> str:
    found = _other(path)["plain_chat"]
    value = "-" if found[name] is None else f"{found[name]:z.2f}"
    return f"{value} ({found[f'{name}_read']} of {found['questions']} read)"
