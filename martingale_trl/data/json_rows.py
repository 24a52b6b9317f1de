"""Rows from JSON Lines and from JSON documents."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from martingale_trl.data.limits import MAX_DOCUMENT_BYTES, MAX_ROW_CHARS, NESTED_TOO_DEEP
from martingale_trl.data.text_files import bounded_lines, open_text
from martingale_trl.errors import MartingaleError

_WRAPPER_KEYS = frozenset(["metadata", "_metadata", "saved_content", "data"])
_decode = json.JSONDecoder().raw_decode


def json_rows(path: Path, name: str) -> Iterator[tuple[int | None, Any]]:
    """Each row with its line, where it has one. The content tells the two forms apart, not the suffix."""
    if _is_one_document(path, name):
        for row in _unwrap(_read_document(path, name)):
            yield None, row
        return
    with open_text(path, name) as file:
        for line, text in enumerate(bounded_lines(file, name), 1):
            # Joining files leaves their byte-order marks at the start of lines.
            text = text.strip().lstrip("\ufeff")
            if not text:
                continue
            try:
                value, end = _decode(text)
                if end != len(text):
                    raise json.JSONDecodeError("Extra data", text, end)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"{name}, line {line}", error) from None
            if type(value) is dict and "data" not in value and "saved_content" not in value:
                yield line, value
            else:
                for row in _unwrap(value):
                    yield line, row


def _is_one_document(path: Path, name: str) -> bool:
    with open_text(path, name) as file:
        first = ""
        while not first and (text := file.readline(MAX_ROW_CHARS + 1)):
            first = text.strip()
    if len(text) > MAX_ROW_CHARS:
        return first.startswith("[") or path.suffix.lower() not in (".jsonl", ".ndjson")
    return first.startswith("[") or (first.startswith("{") and not first.endswith("}"))


def _read_document(path: Path, name: str) -> Any:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise MartingaleError(
            f"{name}: a JSON document may have at most {MAX_DOCUMENT_BYTES:,} bytes; save it as JSON Lines"
        )
    with open_text(path, name) as file:
        text = file.read()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        place = f"{name}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else name
        raise _invalid(place, error) from None


def _unwrap(value: Any) -> Iterator[Any]:
    while isinstance(value, dict) and value.keys() <= _WRAPPER_KEYS:
        content = value.get("saved_content", value.get("data"))
        if not isinstance(content, list | dict):
            break
        value = content
    if not isinstance(value, list):
        yield value
        return
    # Each row is let go once it is read, so a large document is not held beside all of its records.
    value.reverse()
    while value:
        yield value.pop()


def _invalid(place: str, error: Exception) -> MartingaleError:
    if isinstance(error, RecursionError):
        return MartingaleError(f"{place}: {NESTED_TOO_DEEP}")
    cause = (
        f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "a huge number"
    )
    return MartingaleError(
        f"{place}: not valid JSON ({cause}); repair the line, or remove it if it was cut off"
    )
