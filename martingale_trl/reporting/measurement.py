"""What `measure` returns."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from martingale_trl.data.record_files import write_records
from martingale_trl.data.records import Record
from martingale_trl.reporting import rows, tables
from martingale_trl.stats.score import Score, score_quietly

if TYPE_CHECKING:
    import pandas

_NOT_COLUMNS = ("metadata", "prompt_ids", "completion_ids", "logprobs", "sampled_mask", "training")


class Measurement:
    """A model's records with their score. It prints as a table, in a notebook too."""

    def __init__(self, records: Iterable[Record], name: str = "model") -> None:
        self.records = list(records)
        self.name = name

    @cached_property
    def score(self) -> Score:
        """A figure that the records do not allow is None, and `score.warnings` says why."""
        return score_quietly(self.records)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each record, failed ones too, with its metadata as columns and without its tokens."""
        names = [each.name for each in fields(Record) if each.name not in _NOT_COLUMNS]
        values = []
        for record in self.records:
            beliefs: Sequence[float | None] = record.beliefs or [None]
            row = {name: getattr(record, name) for name in names}
            row |= {"prior": beliefs[0], "posterior": beliefs[-1]}
            values.append(row | {f"metadata.{k}" if k in row else k: v for k, v in record.metadata.items()})
        return tables.data_frame(values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the records as JSON Lines, which `martingale score` and the trainers read."""
        write_records(path, self.records)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page, and return its path."""
        from martingale_trl.reporting.report import report  # Matplotlib is slow to import.

        return report(self, path=path).page

    def __repr__(self) -> str:
        return "\n\n".join([tables.score_table({self.name: self.score}, brief=True), *self._notes()])

    def _repr_html_(self) -> str:
        return tables.notebook_html([rows.score_rows({self.name: self.score}, brief=True)], self._notes())

    def _notes(self) -> list[str]:
        warnings = (f"Warning: {warning}" for warning in self.score.decisive_warnings)
        return [*filter(None, [self.score.finding, rows.power_sentence(self.score)]), *warnings]
