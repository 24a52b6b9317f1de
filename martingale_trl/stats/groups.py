"""One score for each value of a column."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.sample import SampleBuilder
from martingale_trl.stats.score import Score, score_sample

logger = logging.getLogger(__name__)

_RECORD_COLUMNS = ("question_id", "outcome", "readout", "finish_reason", "temperature", "top_p")
_MISSING = "(missing)"
_MAX_GROUPS = 1000


def score_groups(records: Iterable[Record], column: str, *, clustered: bool = True) -> dict[str, Score]:
    """`column` is a field of the record or one of the file's other columns, in any case."""
    builders: defaultdict[str, SampleBuilder] = defaultdict(SampleBuilder)
    other_columns: set[str] = set()
    for record in records:
        builders[_group_of(record, column)].add(record)
        other_columns.update(record.metadata)
        if len(builders) > _MAX_GROUPS:
            raise MartingaleError(
                f"Column {column!r} has more than {_MAX_GROUPS} values. Group by a coarser column."
            )
    if not builders.keys() - {_MISSING}:
        choices = ", ".join([*sorted(other_columns), *_RECORD_COLUMNS])
        raise MartingaleError(
            f"No row has a value to group by in column {column!r}. Group by one of: {choices}."
        )
    scores = {
        group: score_sample(builders[group].build(), clustered=clustered, strict=False)
        for group in sorted(builders, key=_numbers_then_names)
    }
    if column.lower() == "outcome":
        logger.warning("Given the outcome, even a Bayesian's updates are predictable: expect slopes below 0.")
    for group, score in scores.items():
        for warning in score.warnings:
            logger.warning("%s %r: %s", column, group, warning)
    return scores


def _group_of(record: Record, column: str) -> str:
    value = record.metadata.get(column)
    if value is None:
        name = column.lower()
        if name in _RECORD_COLUMNS:
            value = getattr(record, name)
        else:
            value = next((value for key, value in record.metadata.items() if key.lower() == name), None)
    return _MISSING if value is None or value == "" else str(value)


def _numbers_then_names(group: str) -> tuple[float, str]:
    is_number = group.removeprefix("-").replace(".", "", 1).isdecimal()
    return (float(group) if is_number else float("inf"), group)
