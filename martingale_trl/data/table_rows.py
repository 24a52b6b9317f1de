"""Rows from CSV and TSV files, as people and spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from martingale_trl.data.columns import plain_name
from martingale_trl.data.limits import MAX_ROW_CHARS, ROW_TOO_LONG
from martingale_trl.data.text_files import bounded_lines, open_text
from martingale_trl.errors import MartingaleError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50


def table_rows(path: Path, name: str, key_columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its first line. The header is found by `key_columns`, so a title may stand above it."""
    # The limit is one for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path, name, allow_windows_1252=True) as file:
        lines = bounded_lines(file, name)
        top = list(islice(lines, _MAX_TITLE_LINES + 1))
        skipped, delimiter = _find_header(top, key_columns)
        reader = csv.reader(
            chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        line = skipped + 1
        try:
            header = [cell.strip() for cell in next(reader, [])]
            _check_header(header, f"{name}, line {line}")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if "".join(cells).strip() and cells != header:
                    if len(cells) != len(header):
                        _check_width(cells, header, delimiter, f"{name}, line {line}")
                    row = dict(zip(header, cells, strict=False))
                    row.pop("", None)
                    yield line, row
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            cause = ROW_TOO_LONG if "field limit" in str(error) else f"the quoting is broken ({error})"
            raise MartingaleError(
                f'{name}, line {line}: {cause}; close each quoted cell, and write a quote inside one as ""'
            ) from None


def _find_header(top: list[str], key_columns: Collection[str]) -> tuple[int, str]:
    """The index of the header among the first lines, and its delimiter."""
    wanted = {plain_name(column) for column in key_columns}
    best, best_rank = (0, ","), (-1, -1)
    for index, text in enumerate(top):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text[: 2**16]], delimiter=delimiter, skipinitialspace=True), [])
            names = {plain_name(cell) for cell in cells} - {""}
            known = len(names & wanted)
            # With no known name anywhere, the widest line is the likeliest header to show in the error.
            rank = (known, 0 if known else len(names))
            if rank > best_rank:
                best, best_rank = (index, delimiter), rank
    return best


def _check_header(header: list[str], place: str) -> None:
    for column, count in Counter(header).items():
        if column and count > 1:
            raise MartingaleError(
                f"{place}: {count} columns are named `{column}`; rename or remove all but one"
            )


def _check_width(cells: list[str], header: list[str], delimiter: str, place: str) -> None:
    if len(cells) > len(header) and not "".join(cells[len(header) :]).strip():
        return
    if len(cells) < len(header) and not "".join(header[len(cells) :]):
        return
    fix = (
        f"quote each cell that holds {delimiter!r}"
        if len(cells) > len(header)
        else "complete or remove the row"
    )
    raise MartingaleError(f"{place}: the row has {len(cells)} cells, but the header has {len(header)}; {fix}")
