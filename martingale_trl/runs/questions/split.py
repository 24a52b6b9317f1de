"""Training, validation and test questions that have nothing in common."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import combinations
from typing import Any

from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Question, Record
from martingale_trl.elicitation.readouts import Trace
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.resampling import MIN_QUESTIONS

logger = logging.getLogger(__name__)

_TEST_SHARE = _VALIDATION_SHARE = 0.2
_SHORTEST_DISTINCTIVE_TEXT = 20  # Shorter ones turn up inside other questions' prompts by chance.


@dataclass(frozen=True)
class QuestionFile(QuestionFormat):
    file: str
    """A file, a folder, a Hub data set or `builtin:PART`."""
    split: str | None = None
    """Which split of a data set to read."""
    resolutions: str | None = None
    """The resolution set of a ForecastBench question set."""

    def read(self) -> list[Question]:
        return read_questions(self.file, split=self.split, resolutions=self.resolutions, file_format=self)


@dataclass(frozen=True)
class QuestionSettings(QuestionFile):
    test_share: float | None = None
    """The share held out for the test, by a hash of each question's text. By default 0.2."""
    test_from: str | None = None
    """Split by time instead: test questions were asked from this date on, and the others resolved before it.
    Questions that were open on that date, and earlier copies of a test question, are left out."""
    test_file: str | None = None
    """Test questions in a file of their own."""
    validation_share: float | None = None
    """The share of the rest that is held out for validation. By default 0.2."""
    validation_file: str | None = None
    """Validation questions in a file of their own."""
    forecast_date_column: str = "forecast_date"
    """For `test_from`, the ISO date on which a question was asked."""
    resolution_date_column: str = "resolution_date"
    """For `test_from`, the ISO date on which a question resolved."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for ways in (("test_share", "test_from", "test_file"), ("validation_share", "validation_file")):
            if len(given := [way for way in ways if getattr(self, way) is not None]) > 1:
                raise MartingaleError(
                    f"{' and '.join(given)} are both set. Keep one, and make the other null."
                )
            if (share := getattr(self, ways[0])) is not None and not 0 < share < 1:
                raise MartingaleError(f"{ways[0]} is {share}. Give a number between 0 and 1.")
        if self.test_from is not None:
            _moment(self.test_from, "test_from")


@dataclass(frozen=True)
class Split:
    parts: dict[str, list[Question]]
    """`train`, `validation` and `test`."""
    rule: str
    left_out: Counter[str]

    def to_dict(self) -> dict[str, Any]:
        sizes = {name: len(part) for name, part in self.parts.items()}
        return {"rule": self.rule, **sizes, "left_out": dict(self.left_out)}


def split_questions(settings: QuestionSettings, *, needs_held_out: bool = True) -> Split:
    """Hashes are of a question's text. So copies stay together, whatever their ids and their order."""
    rest = settings.read()
    left_out = Counter[str]()
    if settings.test_from is not None:
        rest, test = _by_time(rest, settings, left_out)
        test_rule = f"asked from {settings.test_from} on, the others having resolved before that"
    else:
        rest, test, test_rule = _hold_out(
            rest, "test", settings.test_file, settings.test_share or _TEST_SHARE, settings
        )
    train, validation, validation_rule = _hold_out(
        rest, "validation", settings.validation_file, settings.validation_share or _VALIDATION_SHARE, settings
    )
    split = Split(
        {"train": train, "validation": validation, "test": test},
        f"test: {test_rule}; validation: {validation_rule}",
        left_out,
    )
    _refuse_overlap(split)
    fewest_held_out = MIN_QUESTIONS if needs_held_out else 0
    for name, part in split.parts.items():
        if len(part) < (fewest := 2 if name == "train" else fewest_held_out):
            raise MartingaleError(
                f"{settings.file} gives {len(part)} {name} questions, and a run needs {fewest} or more "
                f"({split.rule}). Add questions, or change the split in `questions`."
            )
    return split


def draw_questions(questions: Sequence[Question], most: int | None, seed: int) -> list[Question]:
    """A random subset, in the given order. A larger `most` keeps the smaller one's questions."""
    drawn = {q.id for q in sorted(questions, key=lambda q: fingerprint([seed, wording(q.text)]))[:most]}
    return [question for question in questions if question.id in drawn]


def refuse_held_out_rollouts(records: Sequence[Record], split: Split, source: str) -> None:
    asked = {(wording(Trace.of(record).question), record.question_id) for record in records}
    wordings, ids = {text for text, _ in asked}, {key for _, key in asked if not key.isdecimal()}
    # Rows from other programs may hold the question only inside a prompt, and be numbered in place of an id.
    prompts = "\n".join({wording(Trace.of(r).question) for r in records if "question" not in r.metadata})
    for name in ("validation", "test"):
        for question in split.parts[name]:
            text = wording(question.text)
            is_quoted = len(text) >= _SHORTEST_DISTINCTIVE_TEXT and text in prompts
            if question.id in ids or text in wordings or is_quoted:
                raise MartingaleError(
                    f"{source} has rollouts of the {name} question {question.id!r}. Remove those of held-out "
                    "questions, or name other questions as questions.validation_file and questions.test_file."
                )


def _hold_out(
    questions: list[Question], name: str, file: str | None, share: float, file_format: QuestionFormat
) -> tuple[list[Question], list[Question], str]:
    if file is not None:
        return questions, read_questions(file, file_format=file_format), "a file of its own"
    rest, held_out = [], []
    for question in questions:
        draw = int(fingerprint([name, wording(question.text)])[:8], 16) / 16**8  # Uniform from 0 to 1.
        if draw < share:
            held_out.append(question)
        else:
            rest.append(question)
    return rest, held_out, f"{share:.0%} of {'all' if name == 'test' else 'the rest'}, by a hash of the text"


def _by_time(
    questions: list[Question], settings: QuestionSettings, left_out: Counter[str]
) -> tuple[list[Question], list[Question]]:
    cutoff = _moment(settings.test_from, "test_from")
    columns = settings.forecast_date_column, settings.resolution_date_column
    for column in columns:
        if not any(question.metadata.get(column) for question in questions):
            raise MartingaleError(
                f"{settings.file} has no `{column}`, which a split by time needs. Name the columns with "
                "questions.forecast_date_column and questions.resolution_date_column."
            )
    earlier, test = [], []
    for question in questions:
        place = f"{settings.file}, question {question.id!r}"
        asked, resolved = (
            _moment(cell, f"{place}: `{column}`") if (cell := question.metadata.get(column)) else None
            for column in columns
        )
        if asked and resolved and resolved < cutoff <= asked:
            left_out["resolved before it was asked"] += 1
        elif asked and asked >= cutoff:
            test.append(question)
        elif resolved and resolved < cutoff:
            earlier.append(question)
        else:
            left_out["open at test_from" if asked and resolved else "no date"] += 1
    tested = {wording(question.text) for question in test}
    kept = [question for question in earlier if wording(question.text) not in tested]
    left_out += Counter({"same text as a test question": len(earlier) - len(kept)})
    return kept, test


def _refuse_overlap(split: Split) -> None:
    for (name, part), (other_name, other) in combinations(split.parts.items(), 2):
        ids, wordings = {q.id for q in other}, {wording(q.text) for q in other}
        if shared := [q for q in part if q.id in ids or wording(q.text) in wordings]:
            raise MartingaleError(
                f"{len(shared)} {name} questions have the id or the text of a {other_name} question, such as "
                f"{shared[0].id!r}. Remove them from one of the files."
            )


def wording(text: str) -> str:
    """Two questions with the same are one."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _moment(value: object, place: str) -> datetime:
    try:
        moment = datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise MartingaleError(f"{place} is {value!r}. Give a date such as 2026-04-12.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
