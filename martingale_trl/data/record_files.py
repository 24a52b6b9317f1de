"""Read and write files of records."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from martingale_trl.data.cells import is_empty, to_beliefs, to_number
from martingale_trl.data.columns import Cells, Columns
from martingale_trl.data.file_format import BeliefFormat, FormatNeeded
from martingale_trl.data.record_layouts import (
    BELIEF_COLUMNS,
    FIRST_WORDS,
    LAST_WORDS,
    OUTCOME_COLUMNS,
    QUESTION_ID_COLUMNS,
    RECORD_VERSION,
    RecordLayout,
    join_turns,
)
from martingale_trl.data.records import Record
from martingale_trl.data.sources import LocatedRows, convert_rows, memory_rows, source_rows
from martingale_trl.data.text_files import Source, to_json, write_rows
from martingale_trl.errors import MartingaleError

_STORED_FIELDS = [each.name for each in fields(Record) if each.name != "training"]
_FLOAT_FIELDS = (
    "beliefs", "stated_probability", "second_prior", "temperature", "top_p", "logprobs", "prior_mean",
    "prior_variance", "posterior_mean", "number_mass", "answers", "answer_mass", "choice_answers",
)  # fmt: skip

_SAMPLE_ROWS, _MOST_GUESSES = 2000, 8
_BELIEF_WORDS = {
    "p", "prob", "probs", "probability", "probabilities", "belief", "beliefs", "credence", "confidence",
    "forecast", "forecasts", "estimate", "prediction", "price", "prior", "posterior", "initial", "final",
    "before", "after",
}  # fmt: skip
_TURN_WORDS = {
    "turn", "step", "round", "t", "time", "timestamp", "date", "day", "stage", "phase", "iteration",
}  # fmt: skip
_ID_WORDS = {"id", "question", "market", "game", "match", "item", "problem", "event", "conversation"}


def read_records(
    source: Source, *, split: str | None = None, file_format: BeliefFormat = BeliefFormat()
) -> list[Record]:
    """The records of a file, a saved data set or a Hub data set. Failed rows have `error` set."""
    return list(iter_records(source, split=split, file_format=file_format))


def iter_records(
    source: Source, *, split: str | None = None, file_format: BeliefFormat = BeliefFormat()
) -> Iterator[Record]:
    """`read_records`, one row at a time. A bad row raises when it is reached."""
    rows = partial(source_rows, source, split, BELIEF_COLUMNS, file_format)
    try:
        yield from _records(rows(), os.fspath(source), file_format)
    except FormatNeeded as error:
        if not Path(source).is_fifo():  # which cannot be read twice
            with suppress(MartingaleError):
                error.settings = _working_settings(list(islice(rows(), _SAMPLE_ROWS)), file_format)
        raise


def read_traces(source: Source, *, split: str | None = None, encoding: str | None = None) -> list[Record]:
    """`read_records` for rows whose beliefs are still to be read."""
    rows = source_rows(
        source, split, (*BELIEF_COLUMNS, "completion", "trace"), BeliefFormat(encoding=encoding)
    )
    return list(_records(rows, os.fspath(source), BeliefFormat(), needs_beliefs=False))


def records_from_rows(rows: Iterable[Cells], source: str) -> list[Record]:
    """One Record for each row in memory, in order. `source` names the input in errors."""
    return list(_records(memory_rows(rows, source), source, BeliefFormat()))


def write_records(path: Source, records: Iterable[Record]) -> None:
    """Write JSON Lines. The file appears whole or not at all."""
    write_rows(path, records, record_row)


def record_row(record: Record) -> dict[str, Any]:
    """The record as one row of a records file, with the same type in each column whatever the record."""
    row = {"format_version": RECORD_VERSION} | {name: getattr(record, name) for name in _STORED_FIELDS}
    # Arrow cannot add a key to a column of objects, or put 0.6 into a column that began with 1.
    for name in ("metadata", "measurement"):
        row[name] = to_json(row[name])
    for name in _FLOAT_FIELDS:
        row[name] = _as_floats(row[name])
    for name in ("first_reply", "pressure", "evidence_favours"):
        if isinstance(row[name], bool):
            row[name] = int(row[name])
    return row


def _as_floats(value: Any) -> Any:
    if value is None or isinstance(value, float):
        return value
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return [_as_floats(item) for item in value] if is_list else float(value)


def _records(
    rows: LocatedRows, name: str, file_format: BeliefFormat, needs_beliefs: bool = True
) -> Iterable[Record]:
    layout = partial(RecordLayout, file_format=file_format, needs_beliefs=needs_beliefs, id_sources={})
    records: Iterable[Record]
    if file_format.turn_column:
        records = join_turns(
            convert_rows(rows, name, lambda columns: layout(columns).turn, file_format), name
        )
    else:
        records = convert_rows(rows, name, lambda columns: layout(columns).record, file_format)
    return _checked_as_percent(records, name) if file_format.belief_scale == "percent" else records


def _checked_as_percent(records: Iterable[Record], name: str) -> Iterator[Record]:
    highest = 0.0
    for record in records:
        highest = max(highest, *record.beliefs or (0.0,))
        yield record
    if 0 < highest <= 0.01:
        raise MartingaleError(
            f"{name}: no belief is above 1, so its scale is not percent; leave --belief_scale out"
        )


def _working_settings(sample: list[tuple[int | None, Any]], given: BeliefFormat) -> dict[str, str]:
    """The first guess under which the sample is read. It is only ever shown, since names can mislead."""
    for settings in _guesses([row for _, row in sample if isinstance(row, dict)], given):
        with suppress(MartingaleError):
            if settings and any(
                record.beliefs for record in list(_records(sample, "", replace(given, **settings)))
            ):
                return settings
    return {}


def _guesses(rows: list[dict[str, Any]], given: BeliefFormat) -> Iterator[dict[str, Any]]:
    columns = Columns(dict.fromkeys(chain.from_iterable(rows)))
    cells = {column: [row[column] for row in rows if not is_empty(row.get(column))] for column in columns.all}
    words = {
        column: {*re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())}
        for column in cells
    }
    columns.claim(*OUTCOME_COLUMNS, "format_version")
    numbers = {
        c: found for c in columns.unclaimed if not words[c] & {"id", "qid"} and (found := _numbers(cells[c]))
    }
    turns = [column for column in cells if words[column] & _TURN_WORDS and not words[column] & _BELIEF_WORDS]
    likely = [column for column in numbers if words[column] & _BELIEF_WORDS]
    likely = likely or [column for column in numbers if column not in turns]
    # Columns that are named like a first belief come first, and those like a last belief last.
    likely.sort(key=lambda c: (not words[c].isdisjoint(LAST_WORDS), words[c].isdisjoint(FIRST_WORDS)))
    layouts: list[dict[str, str]] = [{}]
    if len(likely) > 1:
        layouts.append({"prior_column": likely[0], "posterior_column": likely[-1]})
    for belief in likely:
        layouts += [
            {"belief_column": belief},
            *({"belief_column": belief, "turn_column": turn} for turn in turns),
        ]
    repeated = [
        c
        for c in columns.unclaimed
        if c not in turns + likely and 1 < len({*map(str, cells[c])}) < len(cells[c])
    ]
    ids = [] if columns.find(*QUESTION_ID_COLUMNS) else [c for c in repeated if words[c] & _ID_WORDS][:1]
    ids = given.id_column.split(",") if given.id_column else ids
    for layout in layouts[:_MOST_GUESSES]:
        named = [*layout.values(), *given.named_columns(), *(() if layout else columns.find(*BELIEF_COLUMNS))]
        values = [value for column in named if column not in turns + ids for value in numbers.get(column, ())]
        # One stray 20 among probabilities is a slip, and no reason to divide the others by 100.
        scale = {"belief_scale": "percent"} if sum(value > 1 for value in values) > len(values) / 4 else {}
        has_turns = "turn_column" in layout or given.turn_column
        others = [c for c in repeated if has_turns and c not in ids + columns.find(*QUESTION_ID_COLUMNS)]
        for more in [[], *([column] for column in others[:_MOST_GUESSES]), others]:
            guess = layout | ({"id_column": ",".join(ids + more)} if ids + more else {}) | scale
            yield {name: value for name, value in guess.items() if getattr(given, name) != value}


def _numbers(cells: list[Any]) -> list[float]:
    """Those of a column, or none if one of its cells is no belief on either scale."""
    lists = [cell if isinstance(cell, list) or str(cell).startswith("[") else [cell] for cell in cells]
    try:
        found = [
            number for cell in lists for number in to_beliefs(cell, "", to_number) or () if number is not None
        ]
    except MartingaleError:
        return []
    return found if all(0 <= number <= 100 for number in found) else []
