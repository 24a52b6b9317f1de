"""Write JSON Lines that `datasets.load_dataset("json", ...)` can open, at any size.

That loader fixes each column's type from the first 10 MiB, and fails on a later value that does not fit.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from martingale_trl.data.sources import Source
from martingale_trl.data.text_files import write_lines

T = TypeVar("T")

_TYPED_FROM_CHARS = 10 * 2**20


def write_rows(path: Source, items: Iterable[T], to_row: Callable[[T], dict[str, Any]]) -> None:
    """`to_row` gives every item the same columns."""
    write_lines(path, _lines(list(items), to_row))


def to_json(value: Any) -> str:
    text = _encode(value)
    if "\\ud" not in text:
        return text
    # Half of a surrogate pair, which a server can leave when it cuts text off, is not valid in Arrow.
    whole = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
    return _encode(json.loads(whole))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = json.JSONEncoder(default=_plain).encode


def _lines(items: list[T], to_row: Callable[[T], dict[str, Any]]) -> Iterator[str]:
    early: dict[str, set[Any]] = {}
    late: dict[str, set[Any]] = {}
    size = 0
    for row in map(to_row, items):
        shapes = late
        if size < _TYPED_FROM_CHARS:
            size += len(to_json(row)) + 1
            shapes = early
        for column, value in row.items():
            if value is not None and not (isinstance(value, list) and not value):
                shapes.setdefault(column, set()).add(_shape(value))
    # A prompt can turn from text to messages, or its messages can gain a key. As JSON text, all of them fit.
    changing = [column for column in late if column in early and not late[column] <= early[column]]
    # A column that is null at first gets an empty value in row 1: "" types it as text, and {} as anything.
    placeholders = {column: "" if late[column] == {str} else {} for column in late if column not in early}
    for row in map(to_row, items):
        for column in changing:
            if isinstance(row[column], list):
                row[column] = to_json(row[column])
        yield to_json(row | placeholders)
        placeholders = {}


def _shape(value: Any) -> Any:
    if isinstance(value, list):
        return frozenset(map(frozenset, value)) if isinstance(value[0], dict) else list
    return str if isinstance(value, str) else "number"
