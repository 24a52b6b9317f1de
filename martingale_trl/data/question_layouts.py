"""Turn a row, in any of the layouts that we read, into a Question."""

from collections.abc import Iterable
from functools import partial

from martingale_trl.data.cells import show, to_id, to_list, to_name, to_text
from martingale_trl.data.columns import Columns, Row, check_version, identity, read_field, read_metadata
from martingale_trl.data.outcomes import is_marked_open, outcome_from_index, to_outcome
from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError

_TEXT_COLUMNS = ("question", "title", "qtext", "question_text", "text", "claim")
QUESTION_COLUMNS = (*_TEXT_COLUMNS, "id", "background", "description", "options", "outcome", "resolution")


class QuestionLayout:
    """How rows with one set of columns become Questions."""

    def __init__(self, names: Iterable[str]) -> None:
        self._columns = columns = Columns(names)
        self._version = columns.claim("format_version")
        self._id = self._claim_first("question_id", "problem_id", "qid", "id")
        self._text = self._claim_first(*_TEXT_COLUMNS)
        self._background = self._claim_first("background", "description", "context")
        self._options = columns.claim("options", "outcomes")
        self._first_option = columns.claim("first_option")
        self._correct_option = columns.claim("correct_option")
        self._outcome = columns.claim("outcome", "resolution", "y", "y_resolve", "resolved_to")
        if not (self._outcome or self._correct_option):
            self._outcome = columns.claim("answer")
        self._resolved = columns.find("resolved", "is_resolved")
        self._market_type = columns.find("market_type")
        self._metadata = columns.claim("metadata")

    def question(self, row: Row, number: int) -> Question | str:
        """The row's question, or the reason why it is left out."""
        read_field(row, self._version, check_version)
        if not self._text:
            raise MartingaleError(
                f"there is no `question` column (found: {self._columns.describe()}); "
                "give that name to the column with the question's text"
            )
        text = (read_field(row, self._text, to_text) or "").strip()
        if not text:
            raise MartingaleError(f"`{self._text[0]}` is empty; write the question or remove the row")
        options = self._read_options(row)
        if options is None:
            return "not a two-option question"
        background = read_field(row, self._background, to_text)
        background = background if background and background.strip() else None
        return Question(
            id=read_field(row, self._id, to_id) or identity(f"{text} {background or ''}"),
            text=text,
            background=background,
            options=options,
            outcome=self._read_outcome(row, options),
            metadata=read_metadata(row, self._metadata, self._columns.unclaimed),
        )

    def _claim_first(self, *names: str) -> list[str]:
        return next((found for name in names if (found := self._columns.claim(name))), [])

    def _read_options(self, row: Row) -> tuple[str, str] | None:
        listed = read_field(row, self._options, to_list)
        if named := read_field(row, self._first_option, to_name):
            listed = listed or {"yes": ["Yes", "No"], "no": ["No", "Yes"]}.get(named.casefold())
            if not listed or str(listed[0]).casefold() != named.casefold():
                raise MartingaleError(
                    f"`first_option` is {show(named)}; list both in `options`, that one first"
                )
        if not listed:
            market_type = read_field(row, self._market_type, to_name) or "binary"
            return ("Yes", "No") if market_type.lower() in ("binary", "normal") else None
        if len(listed) > 2:
            return None
        first, second = (to_name(option, "options") for option in (listed[0], listed[-1]))
        if not first or not second or first.casefold() == second.casefold():
            raise MartingaleError(
                f'`{self._options[0]}` is {show(listed)}; give two different options, as in ["Yes", "No"]'
            )
        return first, second

    def _read_outcome(self, row: Row, options: tuple[str, str]) -> int | None:
        if is_marked_open(row, self._resolved):
            return None
        named = read_field(row, self._outcome, partial(to_outcome, options=options))
        indexed = read_field(row, self._correct_option, outcome_from_index)
        if None not in (named, indexed) and named != indexed:
            raise MartingaleError(
                f"`{self._outcome[0]}` and `{self._correct_option[0]}` name different options; remove one"
            )
        return indexed if named is None else named
