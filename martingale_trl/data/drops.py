"""Count the rows that cannot be scored."""

from collections import Counter
from collections.abc import Iterable, Mapping

from martingale_trl.data.records import Record


def count_drops(records: Iterable[Record]) -> Counter[str]:
    """The number of failed records, by cause."""
    return Counter(cause for record in records if (cause := record.drop_cause) is not None)


def describe_drops(counter: Mapping[str, int]) -> str:
    """One line for people, such as `3 rows dropped (2 unreadable belief, 1 refusal)`."""
    causes = [(cause, count) for cause, count in Counter(counter).most_common() if count]
    if not causes:
        return "no rows dropped"
    total = sum(count for _, count in causes)
    # Other programs' error messages can differ on every row, and span lines.
    parts = [f"{count:,} {' '.join(cause.split())[:80]}" for cause, count in causes[:8]]
    if rest := causes[8:]:
        parts.append(f"{sum(count for _, count in rest):,} for other causes")
    return f"{total:,} {'row' if total == 1 else 'rows'} dropped ({', '.join(parts)})"
