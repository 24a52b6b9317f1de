"""Read and write files of questions."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from martingale_trl.data import builtin
from martingale_trl.data.columns import Cells, identity, plain_name
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.question_layouts import (
    OPEN_ENDED,
    OUTCOME_COLUMNS,
    QUESTION_VERSION,
    TEXT_COLUMNS,
    Draft,
    QuestionLayout,
    fitting_codings,
    right_position,
)
from martingale_trl.data.question_material import MATERIAL_COLUMNS, material_of
from martingale_trl.data.question_options import type_columns
from martingale_trl.data.records import Question, describe_drops
from martingale_trl.data.sources import convert_rows, memory_rows, source_rows, without_lines
from martingale_trl.data.text_files import Source, to_json, write_rows
from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)

QuestionSource = Source | Iterable[Question | str | Cells]
"""A `datasets.Dataset` or `DatasetDict` and a pandas `DataFrame` count too."""

_LEFT_OUT = "left out"
_OTHER_COLUMNS = ("id", "background", "options", "answer", "label", "forecast_due_date")
_KEY_COLUMNS = (*TEXT_COLUMNS, *OUTCOME_COLUMNS, *MATERIAL_COLUMNS, *_OTHER_COLUMNS)


def read_questions(
    source: QuestionSource,
    *,
    split: str | None = None,
    resolutions: Source | None = None,
    file_format: QuestionFormat = QuestionFormat(),
) -> list[Question]:
    """The questions of a file, a saved or Hub data set, or rows in memory. Rows that are left out are logged.

    `resolutions` is the resolution set that goes with a native ForecastBench question set.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "questions"
    rows = _rows(source, name, split, resolutions, file_format)
    results = _drafts(rows, name, file_format)
    _refuse_mostly_open_questions(results, name)
    left_out = Counter(result for result in results if isinstance(result, str))
    drafts = {number: result for number, result in enumerate(results, 1) if isinstance(result, Draft)}
    _refuse_partly_readable_labels(drafts, name)
    codings = fitting_codings(drafts.values())
    finished = []
    for number, draft in drafts.items():
        try:
            finished.append(draft.finished(right_position(draft, codings)))
        except MartingaleError as error:
            raise MartingaleError(f"{name}, row {number}: {error}") from None
    questions: dict[str, Question] = {}
    for number, question in zip(drafts, _with_ids(finished), strict=True):
        if question.id not in questions:
            questions[question.id] = question
        elif question == questions[question.id]:
            left_out["a repeat of an earlier row"] += 1
        else:
            raise MartingaleError(
                f"{name}, row {number}: an earlier row has the same id ({question.id}) but other contents; "
                "give each question its own `id`"
            )
    if not questions:
        message = f"{name} has no usable question: {describe_drops(left_out)}"
        if any("answer" in cause for cause in left_out):
            message += ". Name the answers' column with --outcome_column, or give '' for none"
        raise MartingaleError(message)
    if left_out:
        logger.warning("%s: read %d questions; %s", name, len(questions), describe_drops(left_out))
    _log_how_it_was_read(name, [*drafts.values()], codings)
    return list(questions.values())


def write_questions(path: Source, questions: Iterable[Question]) -> None:
    """Write JSON Lines. The file appears whole or not at all."""
    write_rows(path, questions, lambda question: _to_row(question) | {"metadata": to_json(question.metadata)})


def _with_ids(questions: list[Question]) -> Iterator[Question]:
    """A question with no id is named by its wording, and by what is shown with it where that differs."""
    wordings = [f"{question.text} {question.background or ''}" for question in questions]
    materials = [str(material_of(question)) for question in questions]
    versions = Counter(wording for wording, _ in set(zip(wordings, materials, strict=True)))
    for question, wording, material in zip(questions, wordings, materials, strict=True):
        content = wording + material if versions[wording] > 1 else wording
        yield replace(question, id=question.id or identity(content))


def _to_row(question: Question) -> dict[str, Any]:
    return {
        "format_version": QUESTION_VERSION,
        "id": question.id,
        "question": question.text,
        "background": question.background,
        "options": list(question.options),
        "outcome": question.outcome,
        "metadata": question.metadata,
        "multiple_choice": question.choices and to_json(asdict(question.choices)),
    }


def _as_row(given: Any) -> Any:
    if isinstance(given, Question):
        return _to_row(given)
    return {"question": given} if isinstance(given, str) else given


def _rows(
    source: QuestionSource,
    name: str,
    split: str | None,
    resolutions: Source | None,
    file_format: QuestionFormat,
) -> list[tuple[int | None, Any]]:
    if name.startswith(builtin.PREFIX):
        source, split = builtin.part_file(name.removeprefix(builtin.PREFIX), split), None
    if isinstance(source, str | os.PathLike):
        rows = list(source_rows(source, split, _KEY_COLUMNS, file_format))
    else:
        rows = list(memory_rows(source, name, split, file_format))
    only = rows[0][1] if len(rows) == 1 else None
    if isinstance(only, dict) and isinstance(only.get("questions"), list) and "forecast_due_date" in only:
        markets = _forecastbench_rows(only, name, resolutions)
        return list(without_lines({_LEFT_OUT: row} if isinstance(row, str) else row for row in markets))
    if resolutions is not None:
        raise MartingaleError(f"{name} is not a ForecastBench question set; leave `resolutions` out")
    return [(line, _as_row(row)) for line, row in rows]


def _drafts(rows: list[tuple[int | None, Any]], name: str, file_format: QuestionFormat) -> list[Draft | str]:
    types = type_columns(row for _, row in rows)

    def layout(columns: tuple[str, ...]) -> Callable[[Cells, int], Draft | str]:
        # Left-out entries keep their place among the rows, so that errors count rows as the file does.
        if columns == (_LEFT_OUT,):
            return lambda row, _: row[_LEFT_OUT]
        return QuestionLayout(columns, file_format, types).draft

    return list(convert_rows(rows, name, layout, file_format))


def _refuse_mostly_open_questions(drafts: list[Draft | str], name: str) -> None:
    """Wording does not give every open question away, so the rest of such a file cannot be trusted."""
    if (count := drafts.count(OPEN_ENDED)) > len(drafts) / 2:
        raise MartingaleError(
            f"{name}, row {drafts.index(OPEN_ENDED) + 1}: the question is open-ended, as are {count:,} of "
            f"the {len(drafts):,} rows, so it has no probability of yes. List each question's possible "
            "answers in a column `options`, or rewrite it to ask for yes or no"
        )


def _refuse_partly_readable_labels(drafts: dict[int, Draft], name: str) -> None:
    """A column such as `label` holds the answers of all its rows, or of none."""
    answered = [draft.positions for draft in drafts.values() if draft.positions]
    has_a_no = any(1 in positions.values() for positions in answered)
    for number, draft in drafts.items():
        # With no answer in it, `label` may be a topic. `correct_answer` then answers open questions.
        fault = draft.fault if answered or plain_name(draft.answer_column) != "label" else None
        if answered and draft.is_minus_one and not has_a_no:
            fault = (
                f"`{draft.answer_column}` is -1 and never 0, so it could mean no; write 0 or leave it empty"
            )
        if fault:
            raise MartingaleError(
                f"{name}, row {number}: {fault}. If the column holds no answers, set --outcome_column ''"
            )


def _log_how_it_was_read(name: str, drafts: list[Draft], codings: set[str]) -> None:
    if count := sum(len(draft.choices) > 2 for draft in drafts):
        logger.info(
            f"{name}: {count:,} multiple-choice questions each ask about one option, drawn at random."
        )
    if column := next((draft.answer_column for draft in drafts if draft.answer_column), None):
        how = f", as {min(codings)}" if len(codings) == 1 else ""
        count = sum(bool(draft.positions) for draft in drafts)
        logger.info(f"{name}: {count:,} of {len(drafts):,} questions have an outcome in `{column}`{how}.")


def _forecastbench_rows(question_set: dict[str, Any], name: str, resolutions: Source | None) -> Iterator[Any]:
    """For each question of a native set, a row in our layout or the reason why it is left out."""
    date = question_set["forecast_due_date"]
    if resolutions is None:
        logger.warning("%s: without its resolution set, no question has an outcome", name)
    resolved = {} if resolutions is None else _forecastbench_resolutions(resolutions, date)
    for number, question in enumerate(question_set["questions"], 1):
        if not isinstance(question, dict) or not {"id", "source", "question"} <= question.keys():
            raise MartingaleError(f"{name}, row {number}: a question needs `id`, `source` and `question`")
        key = f"{question['source']}:{question['id']}"
        resolution = resolved.get(key, {})
        if isinstance(question["id"], list):
            yield "a combination of questions"
        elif isinstance(question.get("resolution_dates"), list):
            yield "a data series with several horizons"
        elif resolutions is not None and not resolution:
            yield "not in the resolution set"
        elif resolution and resolution.get("resolved") is not True:
            yield "unresolved"  # `resolved_to` then holds the market's price
        elif resolution and resolution.get("resolved_to") not in (0, 1):
            yield "resolved to neither yes nor no"
        else:
            price = None
            with suppress(TypeError, ValueError):
                price = float(question.get("freeze_datetime_value", ""))
            yield {
                "id": key,
                "question": question["question"],
                "background": None if question.get("background") == "N/A" else question.get("background"),
                **{field: question.get(field) for field in ("source", "url", "resolution_criteria")},
                "forecast_date": date,
                "resolution_date": resolution.get("resolution_date"),
                "market_probability": price,
                "outcome": resolution.get("resolved_to"),
            }


def _forecastbench_resolutions(source: Source, date: str) -> dict[str, dict[str, Any]]:
    document: Any = next((row for _, row in source_rows(source, None, ())), None)
    entries = document.get("resolutions") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise MartingaleError(f"{source} has no `resolutions` list; give a ForecastBench resolution set")
    if (its_date := document.get("forecast_due_date")) != date:
        raise MartingaleError(
            f"{source} resolves the questions of {its_date}, but these are of {date}; "
            "give the resolution set of the same date"
        )
    # Older sets list a market once for each horizon, and its resolved entry must win.
    entries.sort(key=lambda entry: entry.get("resolved") is True)
    return {f"{entry.get('source')}:{entry.get('id')}": entry for entry in entries}
