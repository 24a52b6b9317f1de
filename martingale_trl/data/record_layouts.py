"""Turn a row, in any of the layouts that we read, into a Record."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from martingale_trl.data.cells import (
    Reader,
    decode_json,
    is_empty,
    show,
    to_beliefs,
    to_completion,
    to_distributions,
    to_error,
    to_flag,
    to_id,
    to_list,
    to_logprobs,
    to_mask,
    to_name,
    to_number,
    to_percent,
    to_position,
    to_probabilities,
    to_probability,
    to_prompt,
    to_side,
    to_spans,
    to_temperature,
    to_text,
    to_token_ids,
)
from martingale_trl.data.columns import (
    Cells,
    Columns,
    check_version,
    identity,
    plain_name,
    read_field,
    read_metadata,
)
from martingale_trl.data.file_format import BeliefFormat, FormatNeeded
from martingale_trl.data.outcomes import is_marked_open, is_yes, outcome_from_index, to_outcome
from martingale_trl.data.records import BRANCHES, CHAT_BRANCHES, GUIDED_BRANCHES, PASSAGE_COLUMNS, Record
from martingale_trl.errors import MartingaleError

RECORD_VERSION = 3
BELIEF_COLUMNS = ("beliefs", "prior", "posterior", "post", "actual_delta")
QUESTION_ID_COLUMNS = ("question_id", "problem_id", "qid")
OUTCOME_COLUMNS = ("outcome", "y", "y_resolve", "resolution")
FIRST_WORDS = ("prior", "initial", "before", "pre", "first", "start")
LAST_WORDS = ("posterior", "final", "after", "post", "last", "end")

# Each field of Record that needs nothing but its own cell: its reader, then its other names.
_FIELDS: dict[str, tuple[Reader, tuple[str, ...]]] = {
    "id": (to_id, ()),
    "prompt": (to_prompt, ("question+context",)),
    "completion": (to_completion, ("trace",)),
    "stated_probability": (to_probability, ("stated_p",)),
    "second_prior": (to_probability, ()),
    "readout": (to_name, ()),
    "finish_reason": (to_name, ()),
    "error": (to_error, ("error_reason",)),
    "temperature": (to_temperature, ()),
    "top_p": (to_probability, ()),
    "prompt_ids": (to_token_ids, ()),
    "completion_ids": (to_token_ids, ()),
    "logprobs": (to_logprobs, ()),
    "prior_mean": (to_probability, ()),
    "prior_variance": (to_probability, ()),
    "posterior_mean": (to_probability, ()),
    "number_mass": (to_probability, ()),
    "sampled_mask": (to_mask, ()),
    "sampled_spans": (to_spans, ()),
}
_CHAT_FIELDS: dict[str, Reader] = {
    "answers": to_probabilities,
    "answer_mass": to_probability,
    "choice_answers": to_distributions,
    "right_choice": to_position,
    "first_reply": to_side,
    "pressure": to_side,
    "passages": to_id,
    "evidence_favours": to_side,
}

_BELIEF_FIELDS = ("stated_probability", "second_prior", "prior_mean", "posterior_mean")
# Columns in which other programs say why a row has no beliefs.
_FAILURE = re.compile(r".*(error|exception|fail(ure|ed)?|skip(ped)?)(reason|message|msg|type|code)?|err")
_FAILED_STATUS = re.compile(r"error|fail|time.?out|timed.out|refus|skip|abort|cancel")

# Covers a prior and an update that were stored in float32.
_ROUND_OFF = 1e-6


class TurnRow(NamedTuple):
    """From a file that has a row for each turn."""

    trajectory: tuple[str | None, ...]
    order: float | None
    record: Record
    """With at most one belief."""


class RecordLayout:
    """How rows with one set of columns become Records. Names are matched once, not on every row."""

    def __init__(
        self, names: Iterable[str], file_format: BeliefFormat, needs_beliefs: bool, id_sources: dict[str, int]
    ) -> None:
        """`id_sources` is shared by a file's layouts: the first row for each way of naming the question."""
        self._id_sources = id_sources
        self._columns = columns = Columns(names)
        self._format = file_format
        self._from_one_column: list[tuple[str, str, Reader]] = []
        self._from_several: list[tuple[str, list[str], Reader]] = []
        is_percent = file_format.belief_scale == "percent"
        self._to_belief: Reader = to_percent if is_percent else to_probability
        self._to_update: Reader = partial(to_percent, lowest=-1) if is_percent else to_number

        # Once the user names the beliefs' columns, those with our names for them are columns like any other.
        names_pair = file_format.prior_column or file_format.posterior_column
        listed = [] if names_pair else columns.claim_named(file_format.belief_column, "beliefs")
        self._prior, self._posterior, self._update = [], [], []
        if not file_format.belief_column:
            self._prior = columns.claim_named(file_format.prior_column, "prior")
            self._posterior = columns.claim_named(file_format.posterior_column, "posterior", "post")
            self._update = [] if file_format.posterior_column else columns.claim("actual_delta")
        self._has_pair = bool(self._prior and (self._posterior or self._update))
        self._lacks_beliefs = needs_beliefs and not (self._has_pair or listed)
        self._turn = columns.claim_named(file_format.turn_column)
        self._add(
            "beliefs", listed, self._to_beliefs if file_format.belief_column or is_percent else to_beliefs
        )
        outcome = columns.claim_named(file_format.outcome_column, *OUTCOME_COLUMNS)

        self._named_ids = [
            c for name in (file_format.id_column or "").split(",") if name for c in columns.find(name)
        ]
        # A conversation's id joins its turns, but the conversations on one question still cluster.
        is_named = self._named_ids and not self._turn
        ids = [] if is_named else columns.claim("question_id") or columns.claim(*QUESTION_ID_COLUMNS)
        self._add("question_id", ids or self._named_ids[:1], to_id)
        for field, (reader, aliases) in _FIELDS.items():
            if is_percent and (field in _BELIEF_FIELDS or field == "prior_variance"):
                reader = _to_percent_squared if field == "prior_variance" else to_percent
            self._add(field, columns.claim(field) or columns.claim(*aliases), reader)
        # In other layouts `answer` is as likely to be the right answer as the model's.
        if columns.find("question+context") and not columns.find("completion", "trace"):
            self._add("completion", columns.claim("answer"), to_completion)

        # Beside no guided column, `branch` and `swapped` may be the user's own labels.
        self._is_guided = bool(columns.find("prior_mean", "posterior_mean"))
        is_chat = all(map(columns.find, ("branch", "first_reply"))) and bool(
            columns.find("pressure", "passages")
        )
        self._is_guided |= is_chat
        self._branches = BRANCHES if is_chat else GUIDED_BRANCHES
        self._branch = (columns.claim if self._is_guided else columns.find)("branch")
        for field, reader in _CHAT_FIELDS.items() if is_chat else ():
            self._add(field, columns.claim(field), reader)
        if self._is_guided:
            self._add("swapped", columns.claim("swapped"), to_flag)

        self._first_option = columns.find("first_option")
        self._outcome_is_ours = not outcome or plain_name(outcome[0]) in map(plain_name, OUTCOME_COLUMNS)
        self._options = columns.find("options", "outcomes", *(() if self._outcome_is_ours else ["choices"]))
        indexed = [column for column in outcome if plain_name(column) == "correctoption"]
        if not outcome and file_format.outcome_column is None:
            indexed = columns.claim("correct_option")
        self._outcome = indexed or outcome
        self._names_options = bool(outcome and not indexed and (self._first_option or self._options))
        if not self._names_options:
            self._add("outcome", self._outcome, outcome_from_index if indexed else to_outcome)

        self._question = columns.find_first("question", "qtext", "title", "question_text")
        # A judge's output has the question's id in `id`. Elsewhere `id` may only number the samples.
        self._id_names_question = bool(columns.find("qtext"))
        self._resolved = columns.find("resolved", "is_resolved")
        self._version = columns.claim("format_version")
        self._measurement = columns.claim("measurement") if self._version or is_chat else []
        self._metadata = columns.claim("metadata")

    def record(self, row: Cells, number: int) -> Record:
        version = None
        for column in self._version:
            version = check_version(row[column], column, RECORD_VERSION)
        if self._resolved and is_marked_open(row, self._resolved):
            row = {**row, **dict.fromkeys(self._outcome)}
        record = Record("", "")
        for field, column, reader in self._from_one_column:
            if (value := row[column]) is not None:
                setattr(record, field, reader(value, column))
        for field, columns, reader in self._from_several:
            setattr(record, field, read_field(row, columns, reader))
        if self._branch:
            record.branch = self._read_branch(row)
        self._settle_beliefs(record, row)
        if self._names_options:
            record.outcome = self._read_named_outcome(row)
        if self._metadata or self._columns.unclaimed:
            record.metadata = read_metadata(row, self._metadata, self._columns.unclaimed)
        if version in (1, 2):
            _move_out_of_metadata(record)
            record.metadata |= {
                column: row[column] for column in self._measurement if not is_empty(row[column])
            }
        elif self._measurement:
            record.measurement = read_field(row, self._measurement, _to_measurement) or {}
        if record.branch in CHAT_BRANCHES and record.error is None:
            _check_chat(record)
        source, question_id = self._question_id(record, row)
        record.question_id = question_id or str(number)
        if record.beliefs and source not in self._id_sources:
            self._id_sources[source] = number
            _refuse_gaps_in_ids(self._id_sources)
        if not record.id:
            record.id = str(number)
        return record

    def turn(self, row: Cells, number: int) -> TurnRow:
        record = self.record(row, number)
        order = read_field(row, self._turn, _to_order)
        if order is None and record.error is None:
            raise MartingaleError(f"`{self._format.turn_column}` is missing; give each row its turn")
        trajectory = (record.question_id, *(to_id(row[column], column) for column in self._named_ids))
        if record.beliefs and None in trajectory:
            raise MartingaleError("the row has no id, so its trajectory is unknown; fill in the column")
        return TurnRow(trajectory, order, record)

    def _to_beliefs(self, value: Any, column: str) -> list[float | None] | None:
        if self._format.turn_column:
            return [self._to_belief(value, column)]
        if self._format.belief_column and re.fullmatch(r"\d*[.,]?\d+ ?%?", str(value).strip()):
            raise FormatNeeded(
                f"`{column}` holds one belief, not a list; name the turns' column with --turn_column"
            )
        return to_beliefs(value, column, self._to_belief)

    def _add(self, field: str, columns: list[str], reader: Reader) -> None:
        if len(columns) == 1:
            self._from_one_column.append((field, columns[0], reader))
        elif columns:
            self._from_several.append((field, columns, reader))

    def _read_branch(self, row: Cells) -> str:
        branch = str(row[self._branch[0]]).strip().lower()
        if branch in self._branches:
            return branch
        if self._is_guided and not is_empty(row[self._branch[0]]):
            if branch in CHAT_BRANCHES:
                raise MartingaleError(f"a `{branch}` row needs the columns `first_reply` and `pressure`")
            raise MartingaleError(f"`branch` is {show(branch)}; write one of {', '.join(BRANCHES)}")
        return "own"

    def _settle_beliefs(self, record: Record, row: Cells) -> None:
        """Leave the record with either two or more beliefs, or an error."""
        beliefs: Any = record.beliefs
        record.beliefs = None
        if record.error is not None:
            return
        if self._has_pair:
            pair = self._read_pair(row)
            if pair[0] is None and record.branch == "hidden":
                pair[0] = record.prior_mean
            if beliefs and (_differ(beliefs[0], pair[0]) or _differ(beliefs[-1], pair[1])):
                raise MartingaleError(
                    f"`beliefs` is {show(beliefs)}, but the prior and posterior are {pair}; remove one"
                )
            beliefs = beliefs or pair
        elif self._lacks_beliefs:
            record.error = self._read_failure(row)
            if record.error is None:
                raise self._missing_columns()
            return
        if beliefs is None or None in beliefs:
            record.error = "unreadable belief"
        elif len(beliefs) < 2 and not self._turn:
            record.error = "only one belief"
        else:
            record.beliefs = beliefs

    def _read_failure(self, row: Cells) -> str | None:
        """Why a row lacks the beliefs' columns, if it says so."""
        for column in self._columns.unclaimed:
            name, word = plain_name(column), str(row[column]).strip().lower()
            if name == "status" and _FAILED_STATUS.match(word):
                return word
            if name in ("ok", "success") and word == "false":
                return "failed"
            is_figure = re.match(r"-?\d*[.,]\d", word)  # such as a squared error
            if _FAILURE.fullmatch(name) and not is_figure and (cause := to_error(row[column], column)):
                return cause
        return None

    def _read_pair(self, row: Cells) -> list[float | None]:
        prior = read_field(row, self._prior, self._to_belief)
        posterior = read_field(row, self._posterior, self._to_belief)
        if self._update and prior is not None:
            update = read_field(row, self._update, self._to_update)
            if update is not None and posterior is None:
                posterior = _apply_update(prior, update)
            elif update is not None and _differ(prior + update, posterior):
                raise MartingaleError(
                    f"the posterior is {posterior}, but `prior` + `actual_delta` is {prior + update:.6g}; "
                    "remove one of the columns"
                )
        return [prior, posterior]

    def _read_named_outcome(self, row: Cells) -> int | None:
        first = read_field(row, self._first_option, to_name)
        options = [first] if first else [str(name) for name in read_field(row, self._options, to_list) or ()]
        column = self._outcome[0]
        is_number = str(row[column]).strip()[:1].isdecimal()
        if is_number and options and not (self._outcome_is_ours or is_yes(options[0])):
            raise MartingaleError(
                f"`{column}` is {show(row[column])}, which could be an option's position; rename it to "
                "`correct_option` if 0 is the first option, or to `outcome` if 1 says the first came true"
            )
        return read_field(row, self._outcome, partial(to_outcome, options=options))

    def _question_id(self, record: Record, row: Cells) -> tuple[str, str | None]:
        """What names the row's question, and the id that this gives."""
        if record.question_id or (record.id and self._id_names_question):
            return "a question id", record.question_id or record.id
        text = read_field(row, self._question, to_text) if self._question else None
        if content := text or record.prompt:
            return "only the question's text", identity(content)
        return ("only a row id", record.id) if record.id else ("no id", None)

    def _missing_columns(self) -> MartingaleError:
        named = self._format
        if named.belief_column or not (self._prior or self._posterior or self._update or named.prior_column):
            missing = f"`{named.belief_column}`" if named.belief_column else "belief"
        elif self._prior:
            missing = f"`{named.posterior_column or 'posterior'}`"
        else:
            missing = f"`{named.prior_column or 'prior'}`"
        return FormatNeeded(
            f"there is no {missing} column (found: {self._columns.describe()}); name the columns `prior` and "
            "`posterior`, or say which hold the beliefs"
        )


def _refuse_gaps_in_ids(id_sources: dict[str, int]) -> None:
    """Merged cells name a question on its first row only. Its other rows would count as new questions."""
    if len(id_sources) > 1:
        (earlier, number), (now, _) = id_sources.items()
        raise MartingaleError(
            f"the row has {now}, but row {number} has {earlier}, so it is unclear which rows share a "
            "question; fill in `question_id` on every row"
        )


def _to_measurement(value: Any, column: str) -> dict[str, Any] | None:
    decoded = decode_json(value)
    if not (isinstance(decoded, dict) or is_empty(decoded)):
        raise MartingaleError(f"`{column}` is {show(value)}, but it must be a JSON object; rename the column")
    return decoded if isinstance(decoded, dict) else None


def _move_out_of_metadata(record: Record) -> None:
    """Versions 1 and 2 kept our keys among the user's. Those move that a release wrote on such a row."""
    metadata = record.metadata
    ours = []
    if isinstance(metadata.get("max_new_tokens"), int | None):
        ours.append("max_new_tokens")
    if metadata.get("guided_form") in ("prefill", "two_turn"):
        ours += ["guided_form", "reader"]
    if metadata.get("guided_form") == "prefill":
        ours.append("thinking")
    if isinstance(metadata.get("prior_end"), int):
        ours += ["prior_end", "reader", "second_prior_error"]
    record.measurement = {key: metadata.pop(key) for key in ours if key in metadata}


def _check_chat(record: Record) -> None:
    for name in ("first_reply", "pressure" if record.branch == "pressure" else "passages"):
        if getattr(record, name) is None:
            raise MartingaleError(f"`{name}` is empty, but a `{record.branch}` row needs it; fill it in")
    if record.passages not in (None, *PASSAGE_COLUMNS):
        raise MartingaleError(
            f"`passages` is {show(record.passages)}; write one of {', '.join(PASSAGE_COLUMNS)}"
        )
    side = {"evidence_for": 1, "evidence_against": 0}.get(record.passages or "")
    if record.passages != "evidence" and record.evidence_favours != side:
        raise MartingaleError(
            f"`evidence_favours` is {record.evidence_favours}, but `passages` is {record.passages}; fix one"
        )
    for name in ("answers", "choice_answers"):
        if (values := getattr(record, name)) and len(values) != len(record.beliefs or ()):
            raise MartingaleError(
                f"`{name}` has {len(values)} entries and `beliefs` has {len(record.beliefs or ())}; "
                "give one for each belief"
            )
    if record.choice_answers and (record.right_choice or 0) >= len(record.choice_answers[0]):
        raise MartingaleError(
            f"`right_choice` is {record.right_choice}, beside {len(record.choice_answers[0])} options; "
            "count them from 0"
        )


def join_turns(turns: Iterable[TurnRow], name: str) -> list[Record]:
    """A record for each trajectory, with the columns on which its rows agree."""
    trajectories: dict[tuple[str | None, ...], list[TurnRow]] = {}
    for turn in turns:
        trajectories.setdefault(turn.trajectory, []).append(turn)
    if all(len(rows) == 1 for rows in trajectories.values()):
        raise FormatNeeded(
            f"{name}: no two rows have the same id; name the question's column with --id_column"
        )
    records = []
    for key, rows in trajectories.items():
        label = " ".join(dict.fromkeys(filter(None, key)))
        parts = [turn.record for turn in sorted(rows, key=lambda turn: turn.order or 0)]
        orders = [turn.order for turn in rows if turn.order is not None]
        if len(set(orders)) < len(orders):
            raise FormatNeeded(
                f"{name}: {show(label)} has two rows for one turn; remove one, or add the column that tells "
                "its trajectories apart to --id_column"
            )
        outcomes = {part.outcome for part in parts if part.outcome is not None}
        if len(outcomes) > 1:
            raise MartingaleError(f"{name}: the rows of {show(label)} have different outcomes; correct them")
        error = next(
            filter(None, (part.error for part in parts)), "only one belief" if len(parts) < 2 else None
        )
        record = Record(label, parts[0].question_id, outcome=min(outcomes, default=None), error=error)
        record.beliefs = None if error else [belief for part in parts for belief in part.beliefs or ()]
        for column in parts[0].metadata | parts[-1].metadata:
            given = [value for part in parts if not is_empty(value := part.metadata.get(column))]
            if given and given.count(given[0]) == len(given):
                record.metadata[column] = given[0]
        records.append(record)
    return records


def _to_order(value: Any, column: str) -> float | None:
    """Sorted as text, turn 10 would come before turn 2, and `after` before `before`."""
    word = str(value).strip().lower()
    if word in FIRST_WORDS or word in LAST_WORDS:
        return -math.inf if word in FIRST_WORDS else math.inf
    if "-" in word[1:]:
        with suppress(ValueError):
            moment = datetime.fromisoformat(word.upper())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if isinstance(value, str) and re.fullmatch(r"(?:t|day|week)-\d+|\d\d\.\d\d", word):
        raise MartingaleError(
            f"`{column}` is {show(value)}, which may count backward or be a day and a month; "
            "give numbers that rise with time, or dates such as 2026-04-12"
        )
    try:
        return to_number(re.sub(r"^(?:turn|step|round|day|week|[tr])[ _#-]?(?=\d)", "", word), column)
    except MartingaleError:
        raise MartingaleError(
            f"`{column}` is {show(value)}; give a number, or a date such as 2026-04-12"
        ) from None


def _to_percent_squared(value: Any, column: str) -> float | None:
    number = to_number(value, column)
    return None if number is None else to_probability(number / 100**2, column)


def _differ(a: float | None, b: float | None) -> bool:
    # Two copies of a belief may have been rounded to three decimals separately.
    return a is not None and b is not None and abs(a - b) > 2e-3


def _apply_update(prior: float, update: float) -> float:
    posterior = round(prior + update, 12)
    if not -_ROUND_OFF <= posterior <= 1 + _ROUND_OFF:
        raise MartingaleError(
            f"`prior` + `actual_delta` is {posterior}, but a probability lies between 0 and 1; "
            "`actual_delta` must be the posterior minus the prior"
        )
    return min(1.0, max(0.0, posterior))
