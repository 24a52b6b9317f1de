"""How a resumed job tells whether it still has the same model and the same settings."""

import hashlib
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

_SAMPLED_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja"}
_OTHER_MODEL_FILES = re.compile(r"merges\.txt|vocab\.txt|.*\.(model|tiktoken)|(modeling|tokenization)_.*\.py")
_PIECES, _PIECE_BYTES = 64, 4096
_FULL_HASH = re.compile(r" version [0-9a-f]{16,40}\Z")
_LARGE_FILE_BYTES = 2**28
_CLOCK_TICK_NS = 50_000_000


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any], within: str = "") -> list[str]:
    """One clause for each difference between stored settings and today's. Nested names are joined by dots.

    They are compared as JSON would store them, and a name that is missing counts as None. A model whose
    fingerprint an early release stored counts as the same if that much of it is.
    """
    changes = []
    for name in {**before, **now}:
        old, new = (json.loads(json.dumps(each.get(name), default=str)) for each in (before, now))
        if isinstance(old, dict) and isinstance(new, dict):
            changes += changed_settings(old, new, f"{within}{name}.")
        elif old not in (new, as_first_released(new)):
            changes.append(f"`{within}{name}` was {_short(old)} and is now {_short(new)}")
    return changes


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."  # Room for a Hub name and its commit


def as_first_released(value: Any) -> Any:
    """The same settings with each model's fingerprint as releases 0.1.0 and 0.2.0 stored it.

    Theirs saw only a sample of the weights, or a Hub model's name. Today's is theirs and then a full hash.
    """
    if isinstance(value, Mapping):
        return {name: as_first_released(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_first_released(item) for item in value]
    return _FULL_HASH.sub("", value) if isinstance(value, str) else value


def source_fingerprint(source: str) -> str:
    """A name as it is, or a hash of a folder: the same path may hold new weights, and folders move."""
    if not Path(source).is_dir():
        return source
    files = [
        _FileVersion.of(path)
        for path in sorted(Path(source).iterdir())
        if (path.suffix in _SAMPLED_SUFFIXES or _OTHER_MODEL_FILES.fullmatch(path.name)) and path.is_file()
    ]
    # Clocks tick, so a file that was written just now could be written again with the same time.
    is_settled = all(abs(time.time_ns() - file.changed) > _CLOCK_TICK_NS for file in files)
    return (_remembered_folder_hash if is_settled else _folder_hash)(tuple(files))


def model_fingerprint(source: str, commit: str | None) -> str:
    """Of a folder, or of a Hub model at a commit."""
    return source_fingerprint(source) if commit is None else f"{source} version {commit}"


class _FileVersion(NamedTuple):
    path: Path
    size: int
    modified: int
    changed: int
    """Unlike `modified`, no copy can carry it over."""

    @classmethod
    def of(cls, path: Path) -> "_FileVersion":
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _folder_hash(files: tuple[_FileVersion, ...]) -> str:
    sample = hashlib.sha256()
    for path, size, *_ in files:
        if path.suffix in _SAMPLED_SUFFIXES:
            sample.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                    file.seek(offset)
                    sample.update(file.read(_PIECE_BYTES))
    whole = fingerprint({file.path.name: _file_hash(file) for file in files})
    return f"files {sample.hexdigest()[:16]} version {whole[:16]}"


_remembered_folder_hash = lru_cache(maxsize=64)(_folder_hash)


def _file_hash(file: _FileVersion) -> str:
    """A large file's is kept in the Hub client's cache, so that 60 GB are read only once."""
    from huggingface_hub import constants
    from xxhash import xxh3_128  # scripts/gpu_check.py runs the rest without it.

    note = Path(constants.HF_ASSETS_CACHE, "martingale_trl", "file_hashes", fingerprint(repr(file)))
    with suppress(OSError):
        if known := note.read_text():
            return known
    with file.path.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxh3_128).hexdigest()
    if file.size >= _LARGE_FILE_BYTES and _FileVersion.of(file.path) == file:
        with suppress(OSError):  # Without the note, the file is only read again.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
