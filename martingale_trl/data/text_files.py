"""Open text files as editors and spreadsheets save them, and write files that are never seen half done."""

import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from martingale_trl.errors import MartingaleError

Source = str | os.PathLike[str]
T = TypeVar("T")

_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254",
    "cp1255", "cp1256", "cp1257", "cp874", "cp932", "cp949", "gb18030", "big5", "koi8-r",
)  # fmt: skip
# chardet ranks the code pages for any bytes, so its first counts only with enough text and a clear lead.
_LEAST_BYTES, _LEAST_CONFIDENCE, _LEAST_LEAD = 16, 0.05, 1.5
# Other code pages, read as Windows-1252, give other letters, or these in other places: "Gdañsk", "£ódŸ".
_PLAINLY_WESTERN = re.compile(
    r"""(?: [\x01-\x7f‘’“”–—…€•°±×§©®™«»·\xa0\xad]
          | [áàâäåçéëíîóôöúüß](?![à-ÿ]{2}) | [ÁÄÅÇÉÖÜŠšž] | (?<=[\dNn.])[ºª](?![a-z])
          | ñ(?=[aeiouáéíóú]) | ã(?=[oe]) | õ(?=e) | [èê](?=[b-df-hj-np-tv-z]{1,2}e|s\b)
          | [£¥²½](?![^\W\d]) | [¿¡](?=[A-ZÁÉ]) )*+""",
    re.VERBOSE,
)
_TYPED_FROM_CHARS = 10 * 2**20


@contextmanager
def open_text(path: Path, name: str, encoding: str | None = None) -> Iterator[TextIO]:
    encoding = encoding or _encoding_of(path, name)
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise MartingaleError(
            f"{name}: the text is not all {encoding}; name its encoding with --encoding, or save it as UTF-8"
        ) from None


@contextmanager
def reading(name: str, kind: str, fix: str) -> Iterator[None]:
    """Around a library's reader, whose errors (of zip, XML, Arrow and so on) share no base class."""
    try:
        yield
    except MartingaleError:
        raise
    except Exception as error:
        raise MartingaleError(
            f"{name}: not a {kind} ({str(error.__cause__ or error)[:200]}); {fix}"
        ) from None


def _encoding_of(path: Path, name: str) -> str:
    import chardet  # scripts/gpu_check.py runs the rest without it.

    with path.open("rb") as file:
        # Words of plain ASCII would only outvote the others, and a repeated word is no new evidence.
        lines = (line for line in file if not line.isascii() or b"\0" in line)
        words = (word for line in lines for word in line.split() if not word.isascii() or b"\0" in word)
        sample = b" ".join(dict.fromkeys(words)) or b"plain"
    # charset-normalizer would need no pins in the lm-eval extra, but read a lone UTF-8 "£" as "Â£".
    best, *others = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=sys.maxsize, include_encodings=_ENCODINGS
    )
    encoding = (best["encoding"] or "").lower()
    needed = max([_LEAST_CONFIDENCE, *(_LEAST_LEAD * other["confidence"] for other in others)])
    if encoding.startswith(("ascii", "utf")):
        return encoding
    if encoding and best["confidence"] >= needed and len(sample) >= _LEAST_BYTES:
        return encoding
    if _PLAINLY_WESTERN.fullmatch(sample.decode("cp1252", errors="replace")):
        return "cp1252"
    raise MartingaleError(
        f"{name} is not UTF-8, and its encoding cannot be told; name that with --encoding (cp1252 for "
        "Western Europe and the Americas, cp1250 for Central Europe), or save the file as UTF-8. If it is "
        "not text, save it as CSV, JSON Lines, Parquet or .xlsx"
    )


def write_lines(path: Source, lines: Iterable[str]) -> None:
    """Replace `path` in one step. If anything fails on the way, the old file stays."""
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise MartingaleError(f"{path} is not a regular file; give the name of a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_rows(path: Source, items: Iterable[T], to_row: Callable[[T], dict[str, Any]]) -> None:
    """Write JSON Lines that `datasets` can open, at any size. `to_row` gives every item the same columns."""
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
    """`load_dataset("json", ...)` types each column from the first 10 MiB, and users train through that call.

    In datasets 5.2, a later value in a column of nulls fails with "Couldn't cast array of type double to
    null", and so does a message with a new key. Only a file that would fail so is changed here.
    """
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
