"""Named runs of beliefs, in memory or on disk, and the scores of several."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, Self

from martingale_trl.data.file_format import BeliefFormat
from martingale_trl.data.record_files import iter_records, records_from_rows
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.rows import ALL
from martingale_trl.stats.belief_table import BeliefTable, Group
from martingale_trl.stats.score import Score, score_several

_RECORDS = "records.jsonl"
_MOST_FOLDERS = 4

Run = Measurement | str | os.PathLike[str] | Iterable[Any]
"""A measurement, the path of a file of beliefs, or its rows: records, dicts, a Dataset or a DataFrame."""


@dataclass(frozen=True, slots=True)
class BeliefSource:
    name: str
    read: Callable[[], Iterable[Record]]
    """It may be called twice, so that a large file's traces need never be in memory."""

    @classmethod
    def of(cls, run: Run, name: str) -> Self:
        """`name` is for rows, which have none of their own."""
        if isinstance(run, Measurement):
            return cls.of_records(run.records, run.name)
        if isinstance(run, str | os.PathLike):
            return cls.of_file(run)
        if not isinstance(run, Iterable):
            raise MartingaleError(
                f"{name} is a {type(run).__name__}. Pass a measurement, a path or rows of beliefs."
            )
        given: Any = run if hasattr(run, "__len__") else list(run)
        if isinstance(given, Sequence) and all(isinstance(each, Record) for each in given):
            return cls.of_records(given, name)
        return cls.of_records(records_from_rows(given, name), name)

    @classmethod
    def of_records(cls, records: Sequence[Record], name: str) -> Self:
        return cls(name, lambda: records)

    @classmethod
    def of_file(
        cls,
        path: str | os.PathLike[str],
        split: str | None = None,
        file_format: BeliefFormat = BeliefFormat(),
    ) -> Self:
        """`path` may also be the folder that `measure` wrote."""
        in_folder = Path(path, _RECORDS).expanduser()
        file = in_folder if split is None and os.path.isfile(in_folder) else path
        read = partial(iter_records, file, split=split, file_format=file_format)
        # A pipe can be read only once.
        return cls.of_records(list(read()), str(path)) if Path(path).is_fifo() else cls(str(path), read)

    def table(self, by: Sequence[str] = ()) -> BeliefTable:
        return BeliefTable.from_records(self.read(), by)


@dataclass(frozen=True, slots=True)
class SideBySide:
    """A score for each run, or for each run's groups and then for the whole of it."""

    columns: Sequence[str]
    """What the parts of a key are."""
    scores: dict[Group, Score]
    tables: dict[Group, BeliefTable]
    wholes: list[BeliefTable]

    @classmethod
    def of(cls, sources: Sequence[BeliefSource], by: Sequence[str] = (), *, clustered: bool = True) -> Self:
        check_distinct([source.name for source in sources])
        is_named = len(sources) > 1 or not by
        wholes = [source.table(by) for source in sources]
        tables: dict[tuple[str, ...], BeliefTable] = {}
        for source, whole in zip(sources, wholes, strict=True):
            groups = whole.groups()
            if by and (ALL,) * len(by) in groups:
                raise MartingaleError(
                    f"{source.name} has a group called {ALL!r}, as the total is. Rename it."
                )
            groups[(ALL,) * len(by)] = whole
            tables |= {(source.name, *key) if is_named else key: table for key, table in groups.items()}
        columns = ["run", *("by.run" if name == "run" else name for name in by)] if is_named else by
        return cls(columns, score_several(tables, clustered=clustered), tables, wholes)


def measured_together(path: str | os.PathLike[str]) -> list[str]:
    """If `measure` wrote several models into this folder, the folder of each."""
    folder = Path(path).expanduser()
    if not os.path.isdir(folder) or (folder / _RECORDS).exists():
        return []
    return sorted(str(file.parent) for file in folder.glob(f"*/{_RECORDS}"))


def without_folders(names: Sequence[str]) -> list[str]:
    """For a page that will be shared: of each absolute path, only as much as tells the names apart.

    A name is a model, a file, or `MODEL with ADAPTER`.
    """

    def end_of(text: str, depth: int) -> str:
        path = PurePath(text)
        if not path.is_absolute():
            return text
        return "/".join(path.parts[1:][-depth - 1 if path.name == _RECORDS else -depth :])

    for depth in range(1, _MOST_FOLDERS):
        short = [" with ".join(end_of(part, depth) for part in name.split(" with ")) for name in names]
        if len(set(short)) == len(set(names)):
            return short
    return [f"{name} ({number})" for number, name in enumerate(short, start=1)]


def check_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise MartingaleError(f"{repeated[0]!r} is given twice. Give each run once, under a name of its own.")


def column_names(by: str | Sequence[str]) -> Sequence[str]:
    return [by] if isinstance(by, str) else by or ()
