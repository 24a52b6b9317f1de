"""`compare`: two runs on the same questions, for Python and notebooks."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING

from martingale_trl.reporting import rows, tables
from martingale_trl.reporting.sources import BeliefSource, Run, column_names
from martingale_trl.stats.compare import Comparison, compare_beliefs

if TYPE_CHECKING:
    import pandas


class PrintableComparison(Comparison):
    """What `compare` returns."""

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each figure: before, after, and the change with its interval."""
        return tables.data_frame(rows.change_values(self))

    def __repr__(self) -> str:
        return tables.comparison_table(self)

    def _repr_html_(self) -> str:
        shown = [rows.change_rows(self), rows.bias_change_rows("Group", self.groups)]
        notes = [tables.verdict_line(self), *(f"Warning: {warning}" for warning in self.decisive_warnings)]
        return tables.notebook_html(shown, notes)


def compare(before: Run, after: Run, *, by: str | Sequence[str] = (), seed: int = 0) -> PrintableComparison:
    """The paired changes between two runs on the same questions, and a `verdict`.

    Args:
        before, after: Each a measurement, the path of its folder or of a file of beliefs, or its rows.
        by: One or more columns. Adds `groups`, a comparison for each value, corrected for their number.
        seed: The bootstrap's.
    """
    sources = BeliefSource.of(before, "before"), BeliefSource.of(after, "after")
    comparison = compare_beliefs(*(source.table(column_names(by)) for source in sources), seed=seed)
    return PrintableComparison(**{each.name: getattr(comparison, each.name) for each in fields(comparison)})
