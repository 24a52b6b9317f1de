"""Turn rows, in any of the layouts that we read, into Questions."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from string import ascii_uppercase
from typing import Any

from martingale_trl.data.cells import decode_json, show, to_id, to_list, to_name, to_text
from martingale_trl.data.columns import (
    Cells,
    Columns,
    check_version,
    identity,
    plain_name,
    read_field,
    read_metadata,
)
from martingale_trl.data.file_format import FormatNeeded, QuestionFormat
from martingale_trl.data.outcomes import (
    answer_positions,
    is_marked_open,
    is_withheld,
    is_yes,
    outcome_from_index,
    to_outcome,
)
from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError

TEXT_COLUMNS = ("question", "title", "qtext", "question_text", "text", "claim", "sentence", "statement")
OUTCOME_COLUMNS = ("outcome", "resolution", "y", "y_resolve", "resolved_to")
"""In these, 1 says that the first option came true. In any other, a number may be an option's position."""
_LIKELY_ANSWERS = ("label", "answer_key", "answer_index", "answer_idx", "correct_answer", "final_decision")
_OTHER_OPTION_LISTS = re.compile(
    r"(?!n(um.*)?(options|choices)|has).*(options|choices)|(option|choice)s?list"
    r"|(possible|candidate|mc)?answers|endings|candidates|alternatives"
)
_ONE_OPTION = re.compile(
    r"(option|opt?|choice|ans(?:wer)?|ending|sol(?:ution)?|candidate|alternative|)([a-j]|(?<=[a-z])\d)"
)
_NAMES_OPTIONS = re.compile("op|choice|ending|sol|^ans(?!wers)")
_YES_OR_NO = ("Yes", "No")
_EVERY_CODING = QuestionFormat.choices()["answer_coding"]


class NotAnAnswer(MartingaleError):
    """In a column that only might hold the answers, such as `label`."""


@dataclass(frozen=True, slots=True)
class Draft:
    """A question whose answer can be read only once every row has been seen."""

    question: Question
    """With no id if its row has none."""
    choices: list[str]
    answer_column: str | None = None
    positions: dict[str, int] | None = None
    """The right option's position, under each coding that fits this row."""
    is_minus_one: bool = False
    """Of a yes-or-no label, where it says either that there is no answer or that the answer is no."""

    def finished(self, position: int | None) -> Question:
        question = self.question
        if len(self.choices) > 2:
            # Seeded by the wording alone, so neither the answer nor the row's place in the file can matter.
            drawn = int(identity("\n".join([question.text, *self.choices])), 16) % len(self.choices)
            names = ascii_uppercase if len(self.choices) <= 26 else range(1, len(self.choices) + 1)
            listed = [f"{name}. {choice}" for name, choice in zip(names, self.choices, strict=False)]
            question = replace(
                question,
                text="\n".join([question.text, *listed, f'Is the right answer "{listed[drawn]}"?']),
                metadata=question.metadata | {"asked_option": self.choices[drawn]},
            )
        else:
            drawn, question = 0, replace(question, options=(self.choices[0], self.choices[1]))
        return replace(question, outcome=None if position is None else int(position == drawn))


class QuestionLayout:
    """How rows with one set of columns become Drafts."""

    def __init__(self, names: Iterable[str], file_format: QuestionFormat) -> None:
        self._columns = columns = Columns(names)
        self._format = file_format
        named = file_format.question_column
        self._text = columns.claim_named(named) if named else columns.claim_first(*TEXT_COLUMNS)
        self._version = columns.claim("format_version")
        self._id = columns.claim_first("question_id", "problem_id", "qid", "id")
        self._background = columns.claim_first("background", "description", "context")
        self._first_option = columns.claim("first_option")
        self._resolved = columns.find("resolved", "is_resolved")
        self._market_type = columns.find("market_type")
        self._metadata = columns.claim("metadata")

        self._correct_option, self._is_a_guess = [], False
        if file_format.outcome_column is not None:
            self._answer = columns.claim_named(file_format.outcome_column)
        else:
            self._answer = columns.claim(*OUTCOME_COLUMNS)
            self._correct_option = columns.claim("correct_option")
            if not self._answer:
                self._answer, self._correct_option = self._correct_option or columns.claim("answer"), []
            if not self._answer:  # It stays in the metadata too, where a user may group by it.
                self._answer = columns.find_first(*_LIKELY_ANSWERS)
                self._is_a_guess = True
        self._kind = plain_name(self._answer[0]) if self._answer else ""
        self._is_outcome = self._kind in map(plain_name, OUTCOME_COLUMNS)

        self._options = columns.claim("options", "outcomes") or columns.find("choices")
        self._option_columns, self._may_be_no_options = [], False
        if not (self._options or self._is_outcome):
            self._options = [c for c in columns.unclaimed if _OTHER_OPTION_LISTS.fullmatch(plain_name(c))][:1]
            self._option_columns = [] if self._options else _option_columns(columns.unclaimed)
            # `candidates`, or A and B, may be only what a yes-or-no question is about.
            guessed = self._options or self._option_columns
            self._may_be_no_options = bool(guessed) and not _NAMES_OPTIONS.search(plain_name(guessed[0]))

    def draft(self, row: Cells, number: int) -> Draft | str:
        """The row's question, or the reason why it is left out."""
        read_field(row, self._version, check_version)
        if not self._text:
            raise self._no_text(row)
        text = (read_field(row, self._text, to_text) or "").strip()
        if not text:
            raise MartingaleError(f"`{self._text[0]}` is empty; write the question or remove the row")
        choices, labels = self._read_choices(row)
        market_type = read_field(row, self._market_type, to_name) or "binary"
        is_skipped = len(choices) > 2 and self._format.multiple_choice == "skip"
        if is_skipped or (not choices and market_type.lower() not in ("binary", "normal")):
            return "not a two-option question"
        is_minus_one = self._is_a_guess and not choices and any(is_withheld(row[c]) for c in self._answer)
        try:
            positions = None if is_minus_one else self._read_positions(row, choices, labels)
        except MartingaleError as error:
            raise (NotAnAnswer(error) if self._is_a_guess else error) from None
        if positions == {}:
            return "an answer that names none of its options"
        if len({choice.casefold() for choice in choices}) < len(choices):
            return "an option that is listed twice"
        background = read_field(row, self._background, to_text)
        question = Question(
            id=read_field(row, self._id, to_id) or "",
            text=text,
            background=background if background and background.strip() else None,
            metadata=read_metadata(row, self._metadata, self._columns.unclaimed),
        )
        is_ours = self._is_outcome or self._kind in ("", "correctoption")
        column = None if is_ours else self._answer[0]
        return Draft(question, choices or [*_YES_OR_NO], column, positions, is_minus_one)

    def _no_text(self, row: Cells) -> MartingaleError:
        wanted = self._format.question_column or "question"
        cause = f"there is no `{wanted}` column (found: {self._columns.describe()})"
        texts = {
            column: cell for column, cell in row.items() if isinstance(cell, str) and " " in cell.strip()
        }
        if not texts:
            return MartingaleError(f"{cause}; name the one with the question's text as question_column")
        likeliest = max(texts, key=lambda column: (texts[column].rstrip().endswith("?"), len(texts[column])))
        return FormatNeeded(cause, {"question_column": likeliest})

    def _read_choices(self, row: Cells) -> tuple[list[str], list[str]]:
        """The options, and the file's labels for them. Both are empty for a plain yes-or-no question."""
        listed, labels = read_field(row, self._options, _to_options) or ([], [])
        if self._option_columns:
            labels = list(self._option_columns)
            while labels and to_name(row[labels[-1]], labels[-1]) is None:  # this row has fewer options
                labels.pop()
            listed = [row[column] for column in labels]
        answer = str(row[self._answer[0]]).strip().casefold() if self._answer else ""
        if self._may_be_no_options and answer in ("yes", "no", "true", "false"):
            listed, labels = [], []
        if named := read_field(row, self._first_option, to_name):
            listed = listed or {"yes": ["Yes", "No"], "no": ["No", "Yes"]}.get(named.casefold(), [])
            if not listed or str(listed[0]).casefold() != named.casefold():
                raise MartingaleError(
                    f"`first_option` is {show(named)}; list both in `options`, that one first"
                )
        choices = [str(item) if type(item) is bool else to_name(item, "options") or "" for item in listed]
        if 0 < len(choices) <= 2 and len({choice.casefold() for choice in choices} - {""}) < 2:
            raise MartingaleError(
                f'the options are {show(listed)}; give two different options, as in ["Yes", "No"]'
            )
        return choices, labels

    def _read_positions(self, row: Cells, choices: list[str], labels: list[str]) -> dict[str, int] | None:
        if not self._answer or is_marked_open(row, self._resolved):
            return None
        column, coding = self._answer[0], self._format.answer_coding
        if coding is None and self._kind == "correctoption" and not str(row[column]).strip()[:1].isalpha():
            coding = "index_from_0"
        if coding is None and (not choices or (self._is_outcome and len(choices) == 2)):
            outcome = read_field(row, self._answer, partial(to_outcome, options=choices or _YES_OR_NO))
            indexed = read_field(row, self._correct_option, outcome_from_index)
            if None not in (outcome, indexed) and outcome != indexed:
                raise MartingaleError(
                    f"`{column}` and `{self._correct_option[0]}` name different options; remove one"
                )
            outcome = indexed if outcome is None else outcome
            return None if outcome is None else dict.fromkeys(_EVERY_CODING, 1 - outcome)
        choices = choices or [*_YES_OR_NO]
        found = answer_positions(row[column], choices, labels if coding in (None, "name") else ())
        if found is None:
            return None
        if coding is not None:
            allowed: set[str] = {coding}
        elif self._is_outcome:
            allowed = {"name"}
        else:
            # Beside Paris and Rome, `answer` is a position. Under another name, 1 might say that Paris won.
            is_position = self._kind in map(plain_name, ("answer", *_LIKELY_ANSWERS))
            is_position &= not (is_yes(choices[0]) or self._may_be_no_options)
            allowed = {*found} - {"outcome"} if is_position else {*found}
        found = {name: position for name, position in found.items() if name in allowed}
        if not found and (coding or len(choices) == 2):
            how = f" as {coding}" if coding else ""
            raise MartingaleError(
                f"`{column}` is {show(row[column])}, which names none of the options {show(choices)}{how}; "
                "correct it, or leave it empty"
            )
        return (
            dict.fromkeys(_EVERY_CODING, *found.values()) if found and (coding or self._is_outcome) else found
        )


def fitting_codings(drafts: Iterable[Draft]) -> set[str]:
    """Those under which every row's answer names one of its options."""
    return set(_EVERY_CODING).intersection(*(draft.positions for draft in drafts if draft.positions))


def right_position(draft: Draft, codings: set[str]) -> int | None:
    """`codings` fit the whole file. To pick between two readings could invert the labels."""
    if not draft.positions:
        return None
    readings = {coding: at for coding, at in draft.positions.items() if coding in codings or not codings}
    if len({*readings.values()}) == 1 and (
        codings or not readings.keys() <= {"index_from_0", "index_from_1"}
    ):
        return next(iter(readings.values()))
    ways = ", ".join(f"{show(draft.choices[at])} as {coding}" for coding, at in readings.items())
    cause = "the other rows do not settle it" if codings else "no one coding fits every row"
    raise MartingaleError(
        f"`{draft.answer_column}` could mean {ways}, and {cause}; say which with --answer_coding "
        "(in YAML, answer_coding), or write the option's name"
    )


def _option_columns(columns: list[str]) -> list[str]:
    """Options that each have a column: A to D, option1 and option2, choice_a and choice_b."""
    matches = {column: match for column in columns if (match := _ONE_OPTION.fullmatch(plain_name(column)))}
    for stem in dict.fromkeys(match[1] for match in matches.values()):
        marked = {match[2]: column for column, match in matches.items() if match[1] == stem}
        marks = "".join(sorted(marked))
        if len(marks) > 1 and any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789")):
            return [marked[mark] for mark in marks]
    return []


def _to_options(value: Any, column: str) -> tuple[list[Any], list[str]] | None:
    """A list, `{"A": ..., "B": ...}`, or `{"label": [...], "text": [...]}`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = decode_json(value)
        if isinstance(value, str):
            raise MartingaleError(f"`{column}` is {show(value)}; write it as JSON, with double quotes")
    if isinstance(value, Mapping):
        if "text" in value:
            labels = to_list(value.get("label"), column) or ()
            return to_list(value["text"], column) or [], list(map(str, labels))
        given = {str(label): option for label, option in value.items() if option is not None}
        return [*given.values()], [*given]
    if isinstance(value, str) and not value.lstrip().startswith("["):
        if "\n" in value.strip():
            return [line for line in value.splitlines() if line.strip()], []
        if len(value.split()) > 2 and not re.search("[,;|]", value):
            raise MartingaleError(f"`{column}` is {show(value)}; put a semicolon between the options")
    listed = to_list(value, column)
    if listed and all(isinstance(item, Mapping) and "text" in item for item in listed):
        return [item["text"] for item in listed], [str(item.get("label")) for item in listed]
    return (listed, []) if listed else None
