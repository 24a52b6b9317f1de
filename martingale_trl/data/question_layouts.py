"""Turn rows, in any of the layouts that we read, into Questions."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from string import ascii_uppercase
from typing import Any

from martingale_trl.data.cells import is_empty, show, to_id, to_name, to_text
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
    as_digit,
    is_marked_open,
    is_withheld,
    is_yes,
    outcome_from_index,
    says_yes_or_no,
    to_outcome,
)
from martingale_trl.data.question_material import (
    check_length,
    named_material,
    with_material,
    without_last_question,
)
from martingale_trl.data.question_options import (
    is_a_free_answer,
    is_a_range,
    is_of_another_type,
    is_open_ended,
    option_columns,
    options_in_text,
    to_options,
)
from martingale_trl.data.records import Choices, Question
from martingale_trl.errors import MartingaleError

QUESTION_VERSION = 2
OPEN_ENDED = "an open-ended question"

_STATEMENT_COLUMNS = ("claim", "sentence", "statement")
TEXT_COLUMNS = ("question", "title", "qtext", "question_text", "text", *_STATEMENT_COLUMNS)
OUTCOME_COLUMNS = ("outcome", "resolution", "y", "y_resolve", "resolved_to")
"""In these, 1 says that the first option came true. In any other, a number may be an option's position."""
_LIKELY_ANSWERS = ("label", "answer_key", "answer_index", "answer_idx", "correct_answer", "final_decision")
_OTHER_OPTION_LISTS = re.compile(
    r"(?!n(um.*)?(options|choices)|has).*(options|choices)|(option|choice)s?list"
    r"|(possible|candidate|mc)?answers|endings|candidates|alternatives"
)
_RIGHT_ANSWERS = re.compile(r"(best|gold|correct|reference|expected|final|short|possible|)answers?")
_NAMES_OPTIONS = re.compile("op|choice|ending|sol|^ans(?!wers)")
_YES_OR_NO = ("Yes", "No")
_EVERY_CODING = QuestionFormat.choices()["answer_coding"]


@dataclass(frozen=True, slots=True)
class Draft:
    """A question whose answer can be read only once every row has been seen."""

    question: Question
    """With no id if its row has none."""
    choices: list[str]
    answer_column: str | None = None
    positions: dict[str, int] | None = None
    """The right option's position, under each coding that fits this row."""
    fault: str | None = None
    """Why a column that only might hold the answers, such as `label`, holds none in this row."""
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
                choices=Choices(question.text, tuple(self.choices), drawn, position),
            )
        else:
            drawn, question = 0, replace(question, options=(self.choices[0], self.choices[1]))
        return replace(question, outcome=None if position is None else int(position == drawn))


class QuestionLayout:
    """How rows with one set of columns become Drafts."""

    def __init__(self, names: Iterable[str], file_format: QuestionFormat, types: Collection[str]) -> None:
        self._columns = columns = Columns(names)
        self._format = file_format
        self._material = named_material(columns, file_format)
        named = file_format.question_column
        self._text = columns.claim_named(named) if named else columns.claim_first(*TEXT_COLUMNS)
        self._is_statement = any(plain_name(column) in _STATEMENT_COLUMNS for column in self._text)
        self._version = columns.claim("format_version")
        self._stored_choices = columns.claim("multiple_choice") if self._version else []
        self._id = columns.claim_first("question_id", "problem_id", "qid", "id")
        self._background = columns.claim_first("background", "description", "context")
        self._first_option = columns.claim("first_option")
        self._resolved = columns.find("resolved", "is_resolved")
        self._types = [column for column in columns.all if column in types]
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

        # Where no column picks one of `answers`, they are the spellings of the right answer.
        self._right_answers = []
        if not self._answer and file_format.outcome_column is None:
            self._right_answers = [c for c in columns.unclaimed if _RIGHT_ANSWERS.fullmatch(plain_name(c))]

        self._options = columns.claim("options", "outcomes") or columns.find("choices")
        self._option_columns, self._may_be_no_options = [], False
        if not (self._options or self._is_outcome):
            lists = [c for c in columns.unclaimed if _OTHER_OPTION_LISTS.fullmatch(plain_name(c))]
            self._options = [column for column in lists if column not in self._right_answers][:1]
            self._option_columns = [] if self._options else option_columns(columns.unclaimed)
            # `candidates`, or A and B, may be only what a yes-or-no question is about.
            guessed = self._options or self._option_columns
            self._may_be_no_options = bool(guessed) and not _NAMES_OPTIONS.search(plain_name(guessed[0]))

    def draft(self, row: Cells, number: int) -> Draft | str:
        """The row's question, or the reason why it is left out."""
        read_field(row, self._version, partial(check_version, newest=QUESTION_VERSION))
        question = self._read_question(row)
        if any(is_a_range(row[column]) for column in self._options):
            return "not a two-option question"
        choices, labels = self._read_choices(row)
        answer = row[self._answer[0]] if self._answer else None
        is_a_word = says_yes_or_no(answer)
        if is_of_another_type(row, self._types, bool(choices), is_a_word):
            return "not a two-option question"
        # A statement, or a question that was answered with yes or no, needs no look at its wording.
        if not (choices or is_a_word or self._is_statement):
            has_outcome = self._is_outcome and as_digit(answer) is not None
            found = options_in_text(question.text)
            if found and (not has_outcome or is_open_ended(found[0])):
                question, choices = replace(question, text=found[0]), found[1]
            elif not has_outcome and self._is_open_ended(question.text, row):
                return OPEN_ENDED
        if len(choices) > 2 and self._format.multiple_choice == "skip":
            return "not a two-option question"
        check_length(question, choices)

        is_minus_one = self._is_a_guess and not choices and is_withheld(answer)
        positions = fault = None
        try:
            positions = None if is_minus_one else self._read_positions(row, choices, labels)
        except MartingaleError as error:
            if not self._is_a_guess:
                raise
            fault = str(error)
        if positions == {}:
            return "an answer that names none of its options"
        if len({choice.casefold() for choice in choices}) < len(choices):
            return "an option that is listed twice"
        is_ours = self._is_outcome or self._kind in ("", "correctoption")
        column = None if is_ours else self._answer[0]
        return Draft(question, choices or [*_YES_OR_NO], column, positions, fault, is_minus_one)

    def _is_open_ended(self, text: str, row: Cells) -> bool:
        return is_open_ended(text) or any(is_a_free_answer(row[column]) for column in self._right_answers)

    def _read_question(self, row: Cells) -> Question:
        metadata = with_material(
            read_metadata(row, self._metadata, self._columns.unclaimed), row, self._material
        )
        text, metadata = without_last_question(metadata, (read_field(row, self._text, to_text) or "").strip())
        if not text and self._text:
            raise MartingaleError(f"`{self._text[0]}` is empty; write the question or remove the row")
        if not text and "messages" in metadata:
            raise MartingaleError("the conversation does not end in a user's message; add the `question`")
        if not text:
            raise self._no_text(row)
        background = read_field(row, self._background, to_text)
        return Question(
            id=read_field(row, self._id, to_id) or "",
            text=text,
            background=background if background and background.strip() else None,
            metadata=metadata,
            choices=read_field(row, self._stored_choices, _to_choices),
        )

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
        listed, labels = read_field(row, self._options, to_options) or ([], [])
        if self._option_columns:
            labels = list(self._option_columns)
            while labels and to_name(row[labels[-1]], labels[-1]) is None:  # this row has fewer options
                labels.pop()
            listed = [row[column] for column in labels]
        answer = str(row[self._answer[0]]).strip().casefold() if self._answer else ""
        if self._may_be_no_options and len(answer) > 1 and says_yes_or_no(answer):  # F may be a letter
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
        word = str(row[column]).strip().lower()
        is_a_label = word.isalpha() and word in map(str.lower, labels)
        if coding is None and (not choices or (self._is_outcome and len(choices) == 2 and not is_a_label)):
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


def _to_choices(value: Any, column: str) -> Choices | None:
    if is_empty(value):
        return None
    with suppress(TypeError, ValueError, KeyError):
        given = json.loads(value)
        choices = Choices(**given | {"texts": tuple(given["texts"])})
        if {choices.asked, choices.right or 0} <= set(range(len(choices.texts))):
            return choices
    raise MartingaleError(f"`{column}` is {show(value)}, which is not as it was written; remove the column")
