"""Sort questions into buckets of difficulty."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from martingale_trl.data.cells import show
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Question, Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.accuracy import brier_by_question
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.regression import ROUND_OFF

BUCKETS = ("easy", "medium", "hard", "too_hard")


@dataclass(frozen=True)
class Buckets:
    bucket_of: dict[str, str]
    """By question id."""
    drops: Counter[str]
    """The questions that are in no bucket, by cause."""


def buckets_by_brier(
    questions: Sequence[Question], start: Sequence[Record], edges: Sequence[float] | None
) -> Buckets:
    """By the mean Brier score of the posteriors in `start`, the starting policy's rollouts."""
    brier = brier_by_question(BeliefTable.from_records(start), "posterior")
    scores, drops = {}, Counter[str]()
    for question in questions:
        if question.outcome is None:
            drops["no outcome"] += 1
        elif question.id not in brier:
            drops["no readable starting rollout with an outcome"] += 1
        else:
            scores[question.id] = brier[question.id]
    return Buckets(_cut(scores, edges, "Brier score"), drops)


def buckets_by_column(questions: Sequence[Question], column: str, edges: Sequence[float] | None) -> Buckets:
    """By a column of buckets' names, or of numbers in which higher is harder."""
    cells = {
        question.id: _name_or_number(cell, question.id, column)
        for question in questions
        if (cell := question.metadata.get(column)) not in (None, "")
    }
    if not cells:
        found = ", ".join(sorted({name for question in questions for name in question.metadata})) or "none"
        raise MartingaleError(
            f"bucket_column is {column!r}, but no question has a value there. The spare columns are: {found}."
        )
    drops = Counter(f"no {column}" for question in questions if question.id not in cells)
    numbers = {key: cell for key, cell in cells.items() if isinstance(cell, float)}
    names = {key: cell for key, cell in cells.items() if isinstance(cell, str)}
    if names and numbers:
        raise MartingaleError(
            f"`{column}` mixes names (question {next(iter(names))!r}) with numbers (question "
            f"{next(iter(numbers))!r}). Use one kind."
        )
    if names and edges is not None:
        raise MartingaleError(f"`{column}` already names each question's bucket. Leave bucket_edges out.")
    return Buckets(names or _cut(numbers, edges, f"`{column}`"), drops)


def _name_or_number(cell: Any, question_id: str, column: str) -> str | float:
    if isinstance(cell, str) and (name := "_".join(cell.lower().replace("-", " ").split())) in BUCKETS:
        return name
    try:
        number = math.nan if isinstance(cell, bool) else float(cell)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise MartingaleError(
            f"question {question_id!r}: `{column}` is {show(cell)}. Use {', '.join(BUCKETS)}, or a number."
        )
    return number


def _cut(scores: Mapping[str, float], edges: Sequence[float] | None, what: str) -> dict[str, str]:
    if edges is not None:
        return {key: BUCKETS[bisect_left(edges, score - ROUND_OFF)] for key, score in scores.items()}
    if len(scores) > 1 and max(scores.values()) - min(scores.values()) <= ROUND_OFF:
        raise MartingaleError(
            f"All {len(scores)} questions have the same {what}, so none is harder than another. "
            "Set bucket_column to a column that tells them apart."
        )
    # Equal quarters, so that arms differ in difficulty and not in variety. A hash breaks ties, as ids
    # often follow the source or the date.
    ranked = sorted(scores, key=lambda key: (round(scores[key], 9), fingerprint(key)))
    return {key: BUCKETS[rank * len(BUCKETS) // len(ranked)] for rank, key in enumerate(ranked)}
