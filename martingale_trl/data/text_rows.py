"""Rows from JSON Lines, JSON, CSV, TSV and workbooks, as people and spreadsheets save them.

`json` and `csv` do the parsing. The table libraries were tried, and misread in silence:

- pandas 3.1 shifts every column when rows have one cell too many, pads a row that was cut off, and reads
  the JSON id "007" as 7. Importing it costs 0.4 s.
- pyarrow 27 takes the rest of the file into a cell whose quote is never closed. It also refuses JSON whose
  ids are numbers in some rows and text in others.
- `csv.Sniffer` and CleverCSV split a file of one column at "t" and at spaces.
"""

import csv
import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from martingale_trl.data.cells import NESTED_TOO_DEEP
from martingale_trl.data.columns import plain_name
from martingale_trl.data.text_files import open_text, reading
from martingale_trl.errors import MartingaleError

MAX_ROW_CHARS = 32 * 2**20
"""Of one line. 128,000 tokens with their log-probs take about 4 million."""
MAX_DOCUMENT_BYTES = 2**30
"""Of a file that is one JSON document or workbook, which must be held in memory whole."""
MAX_TITLE_LINES = 50

_ROW_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
_WRAPPER_KEYS = frozenset(["metadata", "_metadata", "saved_content", "data"])

_DELIMITERS = ",;\t|"
_SUMMARY_LABELS = frozenset({"total", "sum", "average", "avg", "mean", "median", "sd", "std", "stdev"})
_OTHER_FOOTER_LABELS = frozenset({"min", "max", "count", "n", "se"})  # Alone, each could be an id.


def text_rows(
    path: Path, name: str, key_columns: Collection[str], encoding: str | None
) -> Iterator[tuple[int | None, Any]]:
    """Each row with its line, where it has one. The content tells the forms apart, not only the suffix."""
    with open_text(path, name, encoding) as file:
        lines = iter(partial(file.readline, MAX_ROW_CHARS + 1), "")
        top = []
        for text in lines:
            top.append(text.removeprefix("\ufeff"))
            if text.strip("\ufeff \t\n"):
                break
        first = "".join(top[-1:]).strip()
        suffix = path.suffix.lower()
        is_json_lines = suffix in (".jsonl", ".ndjson")
        if not (is_json_lines or suffix == ".json" or re.match(r'\{\s*(["}]|$)|\[\s*([{\]"]|$)', first)):
            yield from _table_rows(_cells_by_line(_bounded(chain(top, lines), name), name, key_columns), name)
            return
        is_long = len(first) >= MAX_ROW_CHARS
        is_open = not is_json_lines if is_long else first.startswith("{") and not first.endswith("}")
        if not (is_open or first.startswith("[")):
            yield from _json_lines(_bounded(chain(top, lines), name), name)
            return
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise MartingaleError(
                f"{name}: a JSON document is over {MAX_DOCUMENT_BYTES:,} bytes; save it as JSON Lines"
            )
        document = _parse_json((top[-1] + file.read()).strip(), name, len(top))
    yield from ((None, row) for row in _unwrap(document))


def workbook_rows(
    path: Path, name: str, key_columns: Collection[str], sheet: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows of the named sheet, or of the only one with a header that we know."""
    sheets = _sheets(path, name)
    ranks = {
        title: [_header_rank(cells, key_columns) for cells in rows[: MAX_TITLE_LINES + 1]]
        for title, rows in sheets.items()
    }
    known = [title for title in sheets if max(ranks[title])[0]] or list(sheets)
    if sheet not in sheets and (sheet not in (None, "train") or len(known) > 1):
        raise MartingaleError(f"{name} has the sheets {', '.join(sheets)}; choose one with `--split`")
    for title in [sheet] if sheet in sheets else known:
        skipped = ranks[title].index(max(ranks[title]))
        yield from _table_rows(islice(enumerate(sheets[title], 1), skipped, None), name)


def _sheets(path: Path, name: str) -> dict[str, list[list[str]]]:
    """The cells of each visible sheet that has any, as a CSV file would hold them."""
    import openpyxl

    sheets = {}
    fix = "save it as CSV, or unpack an archive"
    # openpyxl warns of styles that it lacks.
    with (
        reading(name, "readable .xlsx workbook", fix),
        path.open("rb") as file,
        catch_warnings(action="ignore"),
    ):
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_DOCUMENT_BYTES:,} bytes")
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs state them wrongly.
            rows = [[*map(_cell_text, cells)] for cells in sheet.iter_rows(values_only=True)]
            if sheet.sheet_state == "visible" and any(map(any, rows)):
                width = max(map(len, rows))
                sheets[sheet.title] = [cells + [""] * (width - len(cells)) for cells in rows]
    return sheets


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)


def _bounded(lines: Iterator[str], name: str) -> Iterator[str]:
    for line, text in enumerate(lines, 1):
        if len(text) > MAX_ROW_CHARS:
            raise MartingaleError(f"{name}, line {line}: {_ROW_TOO_LONG}; put one row on each line")
        yield text


def _json_lines(lines: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(lines, 1):
        # Joining files leaves their byte-order marks at the start of lines.
        text = text.strip().lstrip("\ufeff")
        if not text:
            continue
        for row in _unwrap(_parse_json(text, name, line)):
            yield line, row


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place, cause = f"{name}, line {first_line + error.lineno - 1}", f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError) as error:
        place, cause = name if "\n" in text else f"{name}, line {first_line}", "a huge number"
        if isinstance(error, RecursionError):
            raise MartingaleError(f"{place}: {NESTED_TOO_DEEP}") from None
    raise MartingaleError(
        f"{place}: not valid JSON ({cause}); repair the line, or remove it if it was cut off"
    )


def _unwrap(value: Any) -> Iterable[Any]:
    while isinstance(value, dict) and value.keys() <= _WRAPPER_KEYS:
        content = value.get("saved_content", value.get("data"))
        if not isinstance(content, list | dict):
            break
        value = content
    if not isinstance(value, list):
        return (value,)
    # Each row is let go once it is read, so a large document is not held beside all of its records.
    value.reverse()
    return (value.pop() for _ in range(len(value)))


def _table_rows(lines: Iterator[tuple[int, list[str]]], name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its first line, from cells that start with the header."""
    lines = (each for each in lines if "".join(each[1]).strip())
    line, header_cells = next(lines, (1, []))
    header = [cell.strip() for cell in header_cells]
    for column, count in Counter(filter(None, header)).items():
        if count > 1:
            raise MartingaleError(
                f"{name}, line {line}: {count} columns are named `{column}`; rename all but one"
            )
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


def _cells_by_line(
    lines: Iterator[str], name: str, key_columns: Collection[str]
) -> Iterator[tuple[int, list[str]]]:
    """The header, which is found by `key_columns`, and every row below it."""
    # The limit is one for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    top = []
    for text in islice(lines, MAX_TITLE_LINES + 1):
        top.append(text)
        if len(text) > 2**16:  # no title is this long
            break
    if not top:
        return
    ranks = {
        (index, mark): _header_rank(
            next(csv.reader([text[: 2**16]], delimiter=mark, skipinitialspace=True), []), key_columns
        )
        for index, text in enumerate(top)
        for mark in _DELIMITERS
    }
    skipped, delimiter = max(ranks, key=ranks.__getitem__)
    # Unless the header shows that spaces are padding, one that opens a completion is part of it.
    padded = f"{delimiter} " in top[skipped]
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    line = skipped + 1
    try:
        for cells in reader:
            following = skipped + reader.line_num + 1
            if following > line + 1 and _holds_rows(cells, delimiter, padded):
                raise MartingaleError(
                    f"{name}, lines {line} to {following - 1}: a quoted cell holds what look like rows; "
                    "remove the quotes if they are stray, or else save the file as JSON Lines or .xlsx"
                )
            yield line, cells
            line = following
    except csv.Error as error:
        cause = _ROW_TOO_LONG if "field limit" in str(error) else f"the quoting is broken ({error})"
        raise MartingaleError(
            f'{name}, line {line}: {cause}; close each quoted cell, and write a quote inside one as ""'
        ) from None


def _holds_rows(cells: list[str], delimiter: str, padded: bool) -> bool:
    """Two stray quotes make one cell of the rows between them. Unquoted, each line is then a whole row."""
    lines = [line.rstrip(" ") for line in delimiter.join(cells).split("\n") if line.strip()]
    if len(lines) < 2 or any('"' in cell and "\n" in cell for cell in cells):  # Its quotes were escaped.
        return False
    if len(cells) == 1:  # Rows of one column each ask a question, or all state something.
        endings = [line[-1] for line in lines]
        return endings.count("?") > len(lines) / 2 or set(endings) == {"."}
    # In prose, a space follows a comma.
    separator = re.compile(re.escape(delimiter) + ("" if padded else "(?! )"))
    widths = [len(separator.findall(line)) + 1 for line in lines]
    is_whole = sum(width >= len(cells) for width in widths) >= 0.9 * len(lines)
    return is_whole and widths.count(len(cells)) >= len(lines) / 2


def _header_rank(cells: list[str], key_columns: Collection[str]) -> tuple[int, int]:
    """The header is the line with the most known names, or else the first with two cells."""
    wanted = {plain_name(column) for column in key_columns} - {"y"}  # which is also a cell's yes
    names = {plain_name(cell) for cell in cells} - {""}
    has_number = any(re.fullmatch(r"[\d.,%]+", name) for name in names)  # as in the row `q1,prior,0.2`
    return max(len(names & wanted) - has_number, 0), min(len(names), 2)


def _check_width(cells: list[str], header: list[str], place: str) -> None:
    if not "".join(cells[len(header) :] + header[len(cells) :]).strip():
        return
    too_many = len(cells) > len(header)
    fix = "put quotes around each cell that holds the separator" if too_many else "complete or remove the row"
    raise MartingaleError(
        f"{place}: the header has {len(header)} cells, but this row has {len(cells)}; {fix}"
    )
