"""Open text files as editors and spreadsheets save them, and write files that are never seen half done."""

import codecs
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from martingale_trl.data.limits import MAX_ROW_CHARS, ROW_TOO_LONG
from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)


def encoding_of(head: bytes) -> str:
    """The encoding that a file's first bytes announce."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


@contextmanager
def open_text(path: Path, name: str, *, allow_windows_1252: bool = False) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(4))
    if allow_windows_1252 and encoding == "utf-8-sig" and not _is_utf8(path):
        logger.warning("%s is not UTF-8, so it is read as Windows-1252; check any accented letters", name)
        encoding = "cp1252"
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise MartingaleError(f"{name}: the text is in an unknown encoding; save it as UTF-8") from None


def _is_utf8(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            while file.read(2**20):
                pass
    except UnicodeError:
        return False
    return True


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """The file's lines. One that is over the limit is refused without reading the rest of it."""
    for line, text in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
        if len(text) > MAX_ROW_CHARS:
            raise MartingaleError(f"{name}, line {line}: {ROW_TOO_LONG}; put one row on each line")
        yield text


def write_lines(path: str | os.PathLike[str], lines: Iterable[str]) -> None:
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
