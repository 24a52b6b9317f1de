"""Match a file's column names to the fields that we read."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from martingale_trl.data.cells import check_nesting, decode_json, is_empty, show
from martingale_trl.data.records import Prompt
from martingale_trl.errors import MartingaleError

Cells = Mapping[str, Any]
"""One row of a user's file, by column name."""
T = TypeVar("T")

MAX_COLUMNS = 10_000
_LABEL_CHARS = 64


def plain_name(column: object) -> str:
    """`Question ID`, `question_id` and `questionId` are one name."""
    return re.sub(r"[\s_\ufeff\u200b-]", "", str(column)).casefold()


class Columns:
    """The columns of one row, which a layout claims by name. The rest become metadata."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.all = list(columns)
        if len(self.all) > MAX_COLUMNS:
            raise MartingaleError(f"the row has more than the limit of {MAX_COLUMNS:,} columns; remove some")
        self.unclaimed = self.all.copy()
        self._plain_names = {column: plain_name(column) for column in self.all}

    def find(self, *names: str) -> list[str]:
        wanted = {plain_name(name) for name in names}
        return [column for column, name in self._plain_names.items() if name in wanted]

    def find_first(self, *names: str) -> list[str]:
        return next(filter(None, map(self.find, names)), [])

    def claim(self, *names: str) -> list[str]:
        found = self.find(*names)
        self.unclaimed = [column for column in self.unclaimed if column not in found]
        return found

    def claim_first(self, *names: str) -> list[str]:
        return self.claim(*self.find_first(*names))

    def claim_named(self, name: str | None, *otherwise: str) -> list[str]:
        """The column that the user named, which no other field may then claim. Its exact spelling wins."""
        if name is None:
            return self.claim(*otherwise)
        found = [name] if name in self.all else self.find(name) if name else []
        self.unclaimed = [column for column in self.unclaimed if column not in found]
        self._plain_names = {
            column: plain for column, plain in self._plain_names.items() if column not in found
        }
        return found

    def describe(self) -> str:
        names = [show(column) for column in self.all[:20]]
        return ", ".join(names) + (", ..." if len(self.all) > 20 else "") if names else "none"


def read_field(row: Cells, columns: list[str], convert: Callable[[Any, str], T | None]) -> T | None:
    """The value of a field that may go by several names. Columns that disagree are refused."""
    if len(columns) == 1:
        return convert(row[columns[0]], columns[0])
    result, origin = None, ""
    for column in columns:
        value = convert(row[column], column)
        if value is None or value == "":
            continue
        if result is not None and value != result:
            raise MartingaleError(
                f"`{origin}` is {show(row[origin])} but `{column}` is {show(row[column])}, and both name the "
                "same field; remove or rename one of the columns"
            )
        result, origin = value, column
    return result


def read_metadata(row: Cells, packed: list[str], others: list[str]) -> dict[str, Any]:
    """The contents of the `metadata` column, with the row's unclaimed columns."""
    metadata = {}
    for column in packed:
        if row[column] == "{}":
            continue
        value = decode_json(row[column])
        if isinstance(value, dict):
            metadata.update(value)
        elif not is_empty(value):
            metadata[column] = value
    for column in others:
        value = row[column]
        # A stray space after a label must not make it a group of its own.
        metadata[column] = value.strip() if type(value) is str and len(value) <= _LABEL_CHARS else value
    check_nesting(metadata)
    return metadata


def check_version(value: Any, column: str, newest: int = 1) -> int | None:
    """The version in a `format_version` cell, which must be one that this release reads."""
    if is_empty(value):
        return None
    version = str(value).strip().removesuffix(".0")
    if version.isdecimal() and len(version) < 9 and 1 <= int(version) <= newest:
        return int(version)
    fix = "upgrade martingale-trl" if version.isdecimal() else "correct or remove the column"
    raise MartingaleError(
        f"`{column}` is {show(value)}, but this release reads up to version {newest}; {fix}"
    )


def identity(content: Prompt) -> str:
    """An id for a question that has none: the same in every file, whatever the order of rows."""
    text = " ".join(content.split()) if isinstance(content, str) else json.dumps(content, sort_keys=True)
    return hashlib.sha256(unicodedata.normalize("NFC", text).encode(errors="surrogatepass")).hexdigest()[:16]
