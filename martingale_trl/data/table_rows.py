"""Rows from CSV and TSV files, as people and spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from martingale_trl.data.columns import plain_name
from martingale_trl.data.limits import MAX_ROW_CHARS, MAX_TITLE_LINES, ROW_TOO_LONG
from martingale_trl.data.text_files import bounded_lines, open_text
from martingale_trl.errors import MartingaleError

_DELIMITERS = ",;\t|"
_SUMMARY_LABELS = frozenset({"total", "sum", "average", "avg", "mean", "median", "sd", "std", "stdev"})
_OTHER_FOOTER_LABELS = frozenset({"min", "max", "count", "n", "se"})  # Alone, each could be an id.


def table_rows(path: Path, name: str, key_columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its first line. The header is found by `key_columns`, so a title may stand above it."""
    lines = _cells_by_line(path, name, key_columns)
    line, header_cells = next(lines, (1, []))
    header = [cell.strip() for cell in header_cells]
    _check_header(header, f"{name}, line {line}")
    summary_labels: Counter[str] = Counter()
    footer: dict[str, int] = {}
    for line, cells in lines:
        if cells == header_cells:  # files that were joined repeat it
            continue
        if len(cells) != len(header):
            _check_width(cells, header, f"{name}, line {line}")
        if (label := cells[0].strip(" :").lower()) in _SUMMARY_LABELS:
            summary_labels[label] += 1
            footer[label] = line
        elif footer and label not in _OTHER_FOOTER_LABELS:
            footer.clear()
        row = dict(zip(header, cells))  # noqa: B905 (the widths are checked, and `strict=` is slow)
        row.pop("", None)
        yield line, row
    # The averages of probabilities look like one more pair of beliefs.
    for label, line in footer.items():
        if summary_labels[label] == 1:
            raise MartingaleError(
                f"{name}, line {line}: the closing row {label!r} looks like a summary; remove it"
            )


def _cells_by_line(path: Path, name: str, key_columns: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """The header and every row below it that is not empty."""
    # The limit is one for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path, name, allow_windows_1252=True) as file:
        lines = bounded_lines(file, name)
        top = []
        for text in islice(lines, MAX_TITLE_LINES + 1):
            top.append(text)
            if len(text) > 2**16:  # no title is this long
                break
        if not top:
            return
        skipped, delimiter = _find_header(top, key_columns)
        # Unless the header shows that spaces are padding, one that opens a completion is part of it.
        padded = f"{delimiter} " in top[skipped]
        reader = csv.reader(
            chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
        )
        line = skipped + 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            cause = ROW_TOO_LONG if "field limit" in str(error) else f"the quoting is broken ({error})"
            raise MartingaleError(
                f'{name}, line {line}: {cause}; close each quoted cell, and write a quote inside one as ""'
            ) from None


def _find_header(top: list[str], key_columns: Collection[str]) -> tuple[int, str]:
    """The index and delimiter of the line with the most known names, or else of the first with two cells."""
    wanted = {plain_name(column) for column in key_columns}

    def rank(candidate: tuple[int, str]) -> tuple[int, int]:
        index, delimiter = candidate
        cells = next(csv.reader([top[index][: 2**16]], delimiter=delimiter, skipinitialspace=True), [])
        names = {plain_name(cell) for cell in cells} - {""}
        return len(names & wanted), min(len(names), 2)

    return max(((index, delimiter) for index in range(len(top)) for delimiter in _DELIMITERS), key=rank)


def _check_header(header: list[str], place: str) -> None:
    for column, count in Counter(header).items():
        if column and count > 1:
            raise MartingaleError(f"{place}: {count} columns are named `{column}`; rename all but one")


def _check_width(cells: list[str], header: list[str], place: str) -> None:
    if not "".join(cells[len(header) :] + header[len(cells) :]).strip():
        return
    too_many = len(cells) > len(header)
    fix = "put quotes around each cell that holds the separator" if too_many else "complete or remove the row"
    raise MartingaleError(
        f"{place}: the header has {len(header)} cells, but this row has {len(cells)}; {fix}"
    )
