"""Decide what a source is (a file, a saved data set, a Hub name or rows in memory) and read its rows.

The imports of `datasets` and pyarrow are slow, so they wait until they are needed.
"""

import difflib
import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

from martingale_trl.data.cells import show
from martingale_trl.data.columns import Cells, Columns, plain_name
from martingale_trl.data.file_format import FileFormat
from martingale_trl.data.inspect_logs import inspect_log_rows, is_json_log
from martingale_trl.data.text_files import Source, reading
from martingale_trl.data.text_rows import text_rows, workbook_rows
from martingale_trl.errors import MartingaleError
from martingale_trl.hub_errors import loading

LocatedRows = Iterable[tuple[int | None, Any]]
"""Rows, each with its line in the file where it has one."""
T = TypeVar("T")

HUB_PREFIX = "hf://datasets/"

MAX_UNPACKED_BYTES = 8 * 2**30
"""Of a pipe or a gzip file, which is copied to a temporary file."""

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_MAX_LAYOUTS = 256
_BATCH_ROWS = 1024
_YES_OR_NO_LABELS = ({"yes", "no"}, {"true", "false"}, {"1", "0"})


def source_rows(
    source: Source, split: str | None, key_columns: Collection[str], file_format: FileFormat = FileFormat()
) -> LocatedRows:
    """`key_columns` tell a header from a title, and a row from an object of rows."""
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return memory_rows(_saved_dataset(path, name), name, split, file_format)
    if name and path.exists():
        return _file_rows(path, name, split, key_columns, file_format)
    could_be_hub = isinstance(source, str) and _HUB_NAME.fullmatch(name)
    if name.startswith(HUB_PREFIX) or (
        could_be_hub and not _FILE_SUFFIX.search(name) and not _similar_names(path.parent, folders_only=True)
    ):
        return memory_rows(_hub_dataset(name.removeprefix(HUB_PREFIX), split), name, None, file_format)
    fix = f"did you mean {similar[0]}?" if (similar := _similar_names(path)) else "check the path"
    hub = f" (for a Hub data set of this name, write {HUB_PREFIX}{name})" if could_be_hub else ""
    raise MartingaleError(f"{name}: no such file or folder; {fix}{hub}")


def memory_rows(
    rows: Any, name: str, split: str | None = None, file_format: FileFormat = FileFormat()
) -> LocatedRows:
    """The rows of a `Dataset`, one split of a `DatasetDict`, a pandas `DataFrame` or any other iterable."""
    if isinstance(rows, Mapping) and rows and all(hasattr(each, "features") for each in rows.values()):
        if split not in rows and (split or len(rows) > 1):
            asked = f", and no split {split!r}" if split else ""
            raise MartingaleError(
                f"{name} has the splits {', '.join(rows)}{asked}; choose one with `--split`"
            )
        rows = rows[split or next(iter(rows))]
    elif not hasattr(rows, "features") or split != str(rows.split):
        _check_only_split(name, split)
    if hasattr(rows, "features"):
        rows = _dataset_rows(rows, file_format)
    elif hasattr(rows, "itertuples"):
        rows = _frame_rows(rows, name)
    elif isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise MartingaleError(
            f"{name} is {show(rows)}; give a file, a Dataset, a DataFrame or a list of rows"
        )
    return without_lines(rows)


def without_lines(rows: Iterable[Any]) -> LocatedRows:
    return ((None, row) for row in rows)


def convert_rows(
    rows: LocatedRows,
    name: str,
    layout_for: Callable[[tuple[str, ...]], Callable[[Cells, int], T]],
    file_format: FileFormat = FileFormat(),
) -> Iterator[T]:
    """Convert each row by the layout for its columns, and add the place to any error. Rows count from 1."""
    layouts: dict[tuple[str, ...], Callable[[Cells, int], T]] = {}
    number, unseen = 0, file_format.named_columns()
    for number, (line, row) in enumerate(rows, 1):
        try:
            if type(row) is not dict and not isinstance(row, Mapping):
                raise MartingaleError(
                    f"{show(row)} is not a row; each row must be an object with named fields"
                )
            columns = tuple(row)
            if (convert := layouts.get(columns)) is None:
                if len(layouts) == _MAX_LAYOUTS:
                    layouts.clear()
                convert = layouts[columns] = layout_for(columns)
                unseen = [column for column in unseen if not Columns(columns).find(column)]
            converted = convert(row, number)
        except MartingaleError as error:
            place = f"row {number}" if line in (None, number) else f"row {number} (line {line})"
            error.args = (f"{name}, {place}: {error.args[0]}",)  # Its class stays.
            raise
        yield converted
    if number == 0:
        raise MartingaleError(f"{name} is empty: it has no rows; check the step that wrote it")
    if unseen:  # Single rows of JSON may lack it.
        raise MartingaleError(
            f"{name} has no column {unseen[0]!r}; choose from {Columns(columns).describe()}"
        )


def _file_rows(
    path: Path, name: str, split: str | None, key_columns: Collection[str], file_format: FileFormat
) -> LocatedRows:
    read = partial(_file_rows, name=name, split=split, key_columns=key_columns, file_format=file_format)
    if not path.is_file():
        return _rows_of_a_copy(path.open("rb"), "input", name, read)
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith(b"\x1f\x8b"):
        return _rows_of_a_copy(gzip.open(path), path.stem, name, read)
    key_columns = [*key_columns, *file_format.named_columns()]
    if head == b"PK\x03\x04" and path.suffix != ".eval":
        return workbook_rows(path, name, key_columns, split)
    _check_only_split(name, split)
    if head == b"PAR1" or (head and path.suffix.lower() == ".parquet"):
        return memory_rows(_parquet_dataset(path, name), name, None, file_format)
    if path.suffix == ".eval":
        return without_lines(inspect_log_rows(path, name))
    rows = text_rows(path, name, key_columns, file_format.encoding)
    first = list(islice(rows, 1))
    if first and is_json_log(first[0][1]):
        return without_lines(inspect_log_rows(path, name))
    if first and key_columns and (inner := _rows_inside(first[0][1], key_columns)):
        first += islice(rows, 1)
        if len(first) == 1:
            return without_lines(inner)
    return chain(first, rows)


def _rows_inside(value: Any, key_columns: Collection[str]) -> list[Any]:
    """The rows of a file that is one object: by column (as from pandas), under one name, or keyed by id."""
    if not isinstance(value, dict) or "error" in value:
        return []
    if not {*map(plain_name, key_columns)}.isdisjoint(map(plain_name, value)):
        keys = dict.fromkeys(chain.from_iterable(value.values())) if _holds_objects(value) else ()
        return [{column: cells.get(key) for column, cells in value.items()} for key in keys]
    if len(tables := [*filter(_holds_objects, value.values())]) == 1:
        return tables[0] if isinstance(tables[0], list) else _rows_inside(tables[0], key_columns)
    if all(isinstance(item, str) and item.endswith("?") for item in value.values()) and len(value) > 1:
        return [{"id": key, "question": text} for key, text in value.items()]
    keyed = value.items() if _holds_objects(value) else ()
    return [row if "id" in map(plain_name, row) else {"id": key, **row} for key, row in keyed]


def _holds_objects(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return bool(items) and all(isinstance(item, dict) for item in items)


def _rows_of_a_copy(
    stream: IO[bytes] | gzip.GzipFile, file_name: str, name: str, read: Callable[[Path], LocatedRows]
) -> LocatedRows:
    """The readers look ahead and start again, which a stream does not allow."""
    with stream, tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, file_name)
        try:
            with copy.open("wb") as file:
                while chunk := stream.read(2**20):
                    file.write(chunk)
                    if file.tell() > MAX_UNPACKED_BYTES:
                        raise MartingaleError(
                            f"{name} holds over {MAX_UNPACKED_BYTES:,} bytes; save it as a plain file"
                        )
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise MartingaleError(f"{name}: not a whole gzip file ({error}); copy it again") from None
        yield from read(copy)


def _similar_names(path: Path, *, folders_only: bool = False) -> list[Path]:
    try:
        names = [entry.name for entry in os.scandir(path.parent) if entry.is_dir() or not folders_only]
    except OSError:
        return []
    return [path.parent / name for name in difflib.get_close_matches(path.name, names, cutoff=0.75)]


def _frame_rows(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise MartingaleError(f"{name}: two columns have the same name; rename one")
    for row in frame.astype(object).where(frame.notna(), None).to_dict("records"):
        yield {str(key): cell.tolist() if hasattr(cell, "tolist") else cell for key, cell in row.items()}


def _parquet_dataset(path: Path, name: str) -> Any:
    import datasets
    import pyarrow.parquet

    with reading(name, "readable Parquet file", "copy or write it again"):
        # Without a fingerprint, `datasets` would hash the whole table.
        return datasets.Dataset(pyarrow.parquet.ParquetFile(path).read(), fingerprint="parquet")


def _saved_dataset(folder: Path, name: str) -> Any:
    if not any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        raise MartingaleError(f"{name} is a folder, but not one written by `save_to_disk`; name a file in it")
    import datasets

    with reading(name, "readable saved data set", "save it again"):
        return datasets.load_from_disk(str(folder))


def _hub_dataset(repository: str, split: str | None) -> Any:
    if not _HUB_NAME.fullmatch(repository):
        raise MartingaleError(
            f"{HUB_PREFIX}{repository}: write a Hub data set as {HUB_PREFIX}owner/name; to read one of its "
            "files, subsets or revisions, download the file and give that"
        )
    import datasets

    fix = "download its file, and give that"
    with reading(repository, "readable Hub data set", fix), loading("the data set", repository):
        # Without the prefix, a local folder of that name would be read in its place.
        return datasets.load_dataset(HUB_PREFIX + repository, split=split)


def _check_only_split(name: str, split: str | None) -> None:
    """Input without splits counts as `train`. Serving it as `test` too would evaluate on training rows."""
    if split not in (None, "train"):
        raise MartingaleError(
            f"{name} has no splits, so no split {split!r}; give those rows as their own file"
        )


def _dataset_rows(dataset: Any, file_format: FileFormat) -> Iterator[dict[str, Any]]:
    """Class labels that may be answers get their words back: under `names=["yes", "no"]`, 0 means yes."""
    answers = {"label", "answer", plain_name(file_format.outcome_column or "label")}
    words = {
        column: dict(enumerate(names))  # -1 marks a row with no label
        for column, feature in (dataset.features or {}).items()
        if (names := getattr(feature, "names", None))
        and (plain_name(column) in answers or {str(name).lower() for name in names} in _YES_OR_NO_LABELS)
    }
    for batch in dataset.with_format(None).iter(_BATCH_ROWS):
        batch |= {column: [*map(words[column].get, batch[column])] for column in words}
        yield from (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))
