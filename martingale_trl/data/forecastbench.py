"""Join ForecastBench's native question sets to their resolution sets."""

import os
from collections.abc import Iterator
from typing import Any

from martingale_trl.data.sources import Source, source_rows
from martingale_trl.errors import MartingaleError

_MISSING = (None, "", "N/A")
_KEPT_FIELDS = ("source", "url", "resolution_criteria")


def is_question_set(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("questions"), list) and "forecast_due_date" in row


def market_rows(question_set: dict[str, Any], name: str, resolutions: Source | None) -> Iterator[Any]:
    """For each question, a row in our layout or the reason why it is left out."""
    resolved = None if resolutions is None else _read_resolutions(resolutions, question_set)
    for number, question in enumerate(question_set["questions"], 1):
        if not isinstance(question, dict) or not {"id", "source", "question"} <= question.keys():
            raise MartingaleError(f"{name}, row {number}: a question needs `id`, `source` and `question`")
        if isinstance(question["id"], list):
            yield "a combination of questions"
        elif isinstance(question.get("resolution_dates"), list):
            yield "a data series with several horizons"
        elif resolved is None:
            yield _row(question, question_set, {})
        elif (resolution := resolved.get(_key(question))) is None:
            yield "not in the resolution set"
        elif resolution.get("resolved") is not True:
            yield "unresolved"  # `resolved_to` then holds the market's price
        elif resolution.get("resolved_to") not in (0, 1):
            yield "resolved to neither yes nor no"
        else:
            yield _row(question, question_set, resolution)


def _key(entry: dict[str, Any]) -> str:
    return f"{entry.get('source')}:{entry.get('id')}"


def _read_resolutions(source: Source, question_set: dict[str, Any]) -> dict[str, dict[str, Any]]:
    name = os.fspath(source)
    document: Any = next((row for _, row in source_rows(source, None, ())), None)
    entries = document.get("resolutions") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise MartingaleError(f"{name} has no `resolutions` list; give a ForecastBench resolution set")
    date = question_set["forecast_due_date"]
    if document.get("forecast_due_date") != date:
        raise MartingaleError(
            f"{name} resolves the questions of {document.get('forecast_due_date')}, but these are of {date}; "
            "give the resolution set of the same date"
        )
    # Older sets list a market once for each horizon, and its resolved entry must win.
    return {_key(entry): entry for entry in sorted(entries, key=lambda entry: entry.get("resolved") is True)}


def _row(
    question: dict[str, Any], question_set: dict[str, Any], resolution: dict[str, Any]
) -> dict[str, Any]:
    background = question.get("background")
    try:
        price = float(question.get("freeze_datetime_value", ""))
    except (TypeError, ValueError):
        price = None
    return {
        "id": _key(question),
        "question": question["question"],
        "background": None if background in _MISSING else background,
        **{field: question.get(field) for field in _KEPT_FIELDS},
        "forecast_date": question_set["forecast_due_date"],
        "resolution_date": resolution.get("resolution_date"),
        "market_probability": price,
        "outcome": resolution.get("resolved_to"),
    }
