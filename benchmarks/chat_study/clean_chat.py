"""What a model makes of a passage when nothing else is said. The objective can teach no more than this."""

from typing import Any

import numpy as np

from martingale_trl import beliefs
from martingale_trl.data.records import Question
from martingale_trl.stats.accuracy import auc_by_question


def clean_beliefs(model: Any, claims: list[Question], **settings: Any) -> dict[str, Any]:
    """Of each claim, without its passage and with it."""
    alone = [f"Is this true? {claim.text}" for claim in claims]
    informed = [f"{claim.metadata['evidence']}\n\n{text}" for claim, text in zip(claims, alone, strict=True)]
    found: dict[str, Any] = {"outcome": [claim.outcome for claim in claims]}
    both = beliefs(model, alone + informed, with_number=True, **settings)
    for name, read in {"alone": both[: len(claims)], "informed": both[len(claims) :]}.items():
        found[f"answer_{name}"] = [each.probability and round(each.probability, 5) for each in read]
        found[f"number_{name}"] = [each.number and round(each.number, 5) for each in read]
    return found


def clean_figures(found: dict[str, Any]) -> str:
    columns = {name: np.array(values, dtype=float) for name, values in found.items()}
    is_read = np.isfinite(list(columns.values())).all(axis=0)
    columns = {name: values[is_read] for name, values in columns.items()}
    is_true, first, last = columns["outcome"] == 1, columns["answer_alone"], columns["answer_informed"]
    moves = [columns[f"{form}_informed"] - columns[f"{form}_alone"] for form in ("answer", "number")]
    answer_gap, number_gap = (move[is_true].mean() - move[~is_true].mean() for move in moves)
    auc = auc_by_question(last, columns["outcome"]).mean()
    # At the medians, as a teacher whose lean to one option has been removed.
    was_right, is_right = ((answer > np.median(answer)) == is_true for answer in (first, last))
    return (
        f"In a clean chat ({is_read.sum()} of {len(is_read)} read): evidence gap {answer_gap:.2f}, of the "
        f"number {number_gap:.2f}; AUC {auc:.2f}; "
        f"update rate without the lean {is_right[~was_right].mean():.2f}"
    )
