"""Turn a row, in any of the layouts that we read, into a Record."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from martingale_trl.data.cells import (
    is_empty,
    show,
    to_id,
    to_list,
    to_name,
    to_number,
    to_probability,
    to_text,
)
from martingale_trl.data.chat import to_completion, to_prompt
from martingale_trl.data.columns import Columns, Row, check_version, identity, read_field, read_metadata
from martingale_trl.data.outcomes import outcome_from_index, to_outcome
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError

# Covers a prior and an update that were stored in float32.
_ROUND_OFF = 1e-6
_FRACTION = re.compile(r"-?0[.,]\d+")

Beliefs = list[float | None]


def _to_beliefs(value: Any, column: str) -> Beliefs | None:
    if type(value) is list:
        # Nearly every list is fine as it stands, and a file may hold millions.
        for item in value:
            if type(item) is not float or not 0 <= item <= 1:
                break
        else:
            return value.copy() or None
    return [to_probability(item, column) for item in to_list(value, column) or ()] or None


def _to_error(value: Any, column: str) -> str | None:
    spelled = str(value).strip().lower()
    if is_empty(value) or spelled in ("false", "no", "0", "0.0", "[]"):
        return None
    if _FRACTION.fullmatch(spelled):
        raise MartingaleError(
            f"`{column}` is {show(value)}, but that column says why a row failed; rename it"
        )
    if isinstance(value, Mapping):
        return f"error: {value.get('message', value)}"
    return value if isinstance(value, str) else f"error: {value}"


def _to_token_ids(value: Any, column: str) -> list[int] | None:
    ids = to_list(value, column)
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0):
        raise MartingaleError(f"`{column}` is {show(value)}, but token ids are whole numbers from 0 up")
    return ids


def _to_logprobs(value: Any, column: str) -> list[float] | None:
    logprobs = to_list(value, column)
    if logprobs and not set(map(type, logprobs)) <= {float, int}:
        raise MartingaleError(f"`{column}` is {show(value)}, but it must hold one number for each token")
    return logprobs


def _to_temperature(value: Any, column: str) -> float | None:
    temperature = to_number(value, column)
    if temperature is not None and temperature < 0:
        raise MartingaleError(f"`{column}` is {show(value)}, but a temperature is 0 or more")
    return temperature


# Fields of Record that need nothing but their own cell: the reader, then the field's other names.
_SIMPLE_FIELDS: dict[str, tuple[Callable[[Any, str], Any], tuple[str, ...]]] = {
    "prompt": (to_prompt, ("question+context",)),
    "completion": (to_completion, ("trace",)),
    "stated_probability": (to_probability, ("stated_p",)),
    "second_prior": (to_probability, ()),
    "readout": (to_name, ()),
    "finish_reason": (to_name, ()),
    "error": (_to_error, ()),
    "temperature": (_to_temperature, ()),
    "top_p": (to_probability, ()),
    "prompt_ids": (_to_token_ids, ()),
    "completion_ids": (_to_token_ids, ()),
    "logprobs": (_to_logprobs, ()),
}
BELIEF_COLUMNS = ("beliefs", "prior", "posterior", "post", "actual_delta")


class RecordLayout:
    """How rows with one set of columns become Records. Names are matched once, not on every row."""

    def __init__(self, names: Iterable[str]) -> None:
        self._columns = columns = Columns(names)
        self._version = columns.claim("format_version")
        self._id = columns.claim("id")
        self._question_id = columns.claim("question_id") or columns.claim("problem_id", "qid")
        self._question = columns.find("question") or columns.find("qtext")
        # A judge's output has the question's id in `id`. Elsewhere `id` may only number the samples.
        self._id_names_question = bool(columns.find("qtext"))
        self._beliefs = columns.claim("beliefs")
        self._prior = columns.claim("prior")
        self._posterior = columns.claim("posterior", "post")
        self._update = columns.claim("actual_delta")
        self._outcome = columns.claim("outcome", "y", "y_resolve", "resolution")
        self._correct_option = [] if self._outcome else columns.claim("correct_option")
        self._first_option = columns.find("first_option")
        self._options = columns.find("options", "outcomes")
        self._metadata = columns.claim("metadata")
        self._simple = []
        self._repeated = []
        for field, (convert, aliases) in _SIMPLE_FIELDS.items():
            found = columns.claim(field) or columns.claim(*aliases)
            # In other layouts `answer` is as likely to be the right answer as the model's.
            if field == "completion" and not found and columns.find("question+context"):
                found = columns.claim("answer")
            if len(found) == 1:
                self._simple.append((field, found[0], convert))
            elif found:
                self._repeated.append((field, found, convert))
        self._has_pair = bool(self._prior and (self._posterior or self._update))

    def record(self, row: Row, number: int) -> Record:
        if self._version:
            read_field(row, self._version, check_version)
        fields = {}
        for field, column, convert in self._simple:
            if (value := row[column]) is not None:
                fields[field] = convert(value, column)
        for field, columns, convert in self._repeated:
            fields[field] = read_field(row, columns, convert)
        if fields.get("error") is None:
            beliefs = self._read_beliefs(row)
            if beliefs is None or None in beliefs:
                fields["error"] = "unreadable belief"
            elif len(beliefs) < 2:
                fields["error"] = "only one belief"
            else:
                fields["beliefs"] = beliefs
        if self._outcome or self._correct_option:
            fields["outcome"] = self._read_outcome(row)
        if self._metadata or self._columns.unclaimed:
            fields["metadata"] = read_metadata(row, self._metadata, self._columns.unclaimed)
        own_id = read_field(row, self._id, to_id) if self._id else None
        record_id = own_id or str(number)
        return Record(
            record_id, self._read_question_id(row, own_id, fields.get("prompt")) or record_id, **fields
        )

    def _read_beliefs(self, row: Row) -> Beliefs | None:
        if not self._beliefs:
            if not self._has_pair:
                raise self._missing_columns()
            return self._read_pair(row)
        beliefs = read_field(row, self._beliefs, _to_beliefs)
        if not self._has_pair:
            return beliefs
        pair = self._read_pair(row)
        if beliefs and (_differ(beliefs[0], pair[0]) or _differ(beliefs[-1], pair[1])):
            raise MartingaleError(
                f"`beliefs` is {show(beliefs)}, but the prior and posterior are {pair}; remove one of them"
            )
        return beliefs or pair

    def _read_pair(self, row: Row) -> Beliefs:
        prior = read_field(row, self._prior, to_probability)
        posterior = read_field(row, self._posterior, to_probability)
        if self._update and prior is not None:
            update = read_field(row, self._update, to_number)
            if update is not None and posterior is None:
                posterior = _apply_update(prior, update)
            elif update is not None and _differ(prior + update, posterior):
                raise MartingaleError(
                    f"the posterior is {posterior}, but `prior` + `actual_delta` is {prior + update:.6g}; "
                    "remove one of the columns"
                )
        return [prior, posterior]

    def _read_outcome(self, row: Row) -> int | None:
        if self._correct_option:
            return read_field(row, self._correct_option, outcome_from_index)
        if not (self._first_option or self._options):
            return read_field(row, self._outcome, to_outcome)
        first = read_field(row, self._first_option, to_name)
        options = [first] if first else [str(name) for name in read_field(row, self._options, to_list) or ()]
        return read_field(row, self._outcome, partial(to_outcome, options=options))

    def _read_question_id(self, row: Row, own_id: str | None, prompt: Any) -> str | None:
        if self._question_id and (explicit := read_field(row, self._question_id, to_id)):
            return explicit
        if own_id and self._id_names_question:
            return own_id
        content = (self._question and read_field(row, self._question, to_text)) or prompt
        return identity(content) if content else None

    def _missing_columns(self) -> MartingaleError:
        has_posterior = self._posterior or self._update
        missing = "`posterior`" if self._prior else "`prior`" if has_posterior else "belief"
        return MartingaleError(
            f"there is no {missing} column (found: {self._columns.describe()}); name the columns `prior` and "
            "`posterior`, or give a list in `beliefs`"
        )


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
