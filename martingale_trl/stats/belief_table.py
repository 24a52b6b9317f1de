"""The numbers of many records as checked columns: what every statistic is computed from."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from math import nan
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from martingale_trl.data.records import (
    BRANCHES,
    CHAT_BRANCHES,
    GUIDED_BRANCHES,
    PASSAGE_COLUMNS,
    READER_KEY,
    Prompt,
    Record,
    exact_beliefs,
)
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.regression import ROUND_OFF, Floats, Indices, as_float64
from martingale_trl.stats.resampling import Statistic, ratio

Columns = NDArray[np.void]
"""A structured array with an entry for each record. NaN marks a number that is missing."""

NOT_GIVEN = -1
"""In the columns that hold a side, or the position of an option or of a column of passages."""
QUESTION_KINDS = ("without evidence", "with passages for and against", "with evidence")

_MOMENTS = ("prior_mean", "prior_variance", "posterior_mean", "number_mass")
_OPTIONAL = ("outcome", "second_prior", *_MOMENTS, "exact_prior", "exact_posterior")
_SIDES = ("first_reply", "pressure", "evidence_favours")
_CHAT_POSITIONS = (*_SIDES, "passages", "first_choice", "last_choice", "right_choice")
_CHAT_NUMBERS = ("first_answer", "last_answer", "answer_mass")
_NOT_A_CHAT = (NOT_GIVEN,) * len(_CHAT_POSITIONS) + (nan,) * len(_CHAT_NUMBERS)
_DTYPE = np.dtype(
    [
        *(
            (name, np.int32)
            for name in ("position", "question", "labels", "start", "length", "prompt", "evidence")
        ),
        ("branch", np.int8),
        ("swapped", np.bool_),
        ("kind", np.int8),
        *((name, np.float64) for name in ("prior", "posterior", *_OPTIONAL)),
        *((name, np.int16) for name in _CHAT_POSITIONS),
        *((name, np.float64) for name in _CHAT_NUMBERS),
    ],
    align=True,
)
_BRANCH_NUMBERS = {branch: number for number, branch in enumerate(BRANCHES)}
_SETTING_KEYS = (READER_KEY, "max_new_tokens", "guided_form", "thinking", "wordings", "prompt")
SETTINGS = ("readout", "temperature", "top_p", *_SETTING_KEYS)
_GROUPING_FIELDS = (
    "question_id", "outcome", "readout", "finish_reason", "temperature", "top_p", "swapped", "branch",
)  # fmt: skip
_MISSING = "(missing)"
_MAX_GROUPS = 1000

Group = tuple[str, ...]
"""A value for each of the columns that a table was grouped by."""
_AT_THE_LIMIT = {"length", "max_tokens", "max_output_tokens", "model_length"}  # as services say it


class _Labels(NamedTuple):
    """The text of a record that statistics need. Many records share one."""

    drop_cause: str | None = None
    finish_reason: str | None = None
    settings: tuple[Any, ...] = (None,) * len(SETTINGS)
    group: Group = ()


@dataclass(frozen=True, slots=True)
class Pairs:
    """All consecutive pairs of beliefs, pooled."""

    prior: Floats
    update: Floats
    question: Indices


@dataclass(frozen=True)
class BeliefTable:
    """It keeps no traces, so that a large file can stream into it. Failed records are kept and counted."""

    rows: Columns
    beliefs: Floats
    """Every row's beliefs, end to end. A row has `length` of them from `start`, and a failed row none."""
    question_ids: Sequence[Hashable]
    labels: Sequence[_Labels] = (_Labels(),)
    constants: dict[str, Any] = field(default_factory=dict)
    """The metadata that is the same on every record."""
    grouped_by: Sequence[str] = ()

    @classmethod
    def from_records(cls, records: Iterable[Record], by: Sequence[str] = ()) -> Self:
        """`by` names the columns for `groups`: fields of a record or keys of its metadata, in any case."""
        beliefs = array("d")
        questions: dict[str, int] = {}
        labels: dict[tuple[Any, ...], int] = {}
        constants: dict[str, Any] = {}
        columns: set[str] = set()

        def entries() -> Iterator[tuple[Any, ...]]:
            for position, record in enumerate(records):
                cause, metadata = record.drop_cause, record.metadata
                stated = _checked_beliefs(record) if cause is None else []
                if not position:
                    constants.update({k: v for k, v in metadata.items() if not isinstance(v, np.ndarray)})
                for key in [key for key, value in constants.items() if metadata.get(key) != value]:
                    del constants[key]
                if by:
                    columns.update(metadata, record.measurement)
                group = tuple(_group_of(record, column) for column in by) if by else ()
                yield (
                    position,
                    questions.setdefault(record.question_id, len(questions)),
                    labels.setdefault((cause, record.finish_reason, _settings(record), group), len(labels)),
                    len(beliefs),
                    len(stated),
                    _prompt_hash(record.prompt),
                    _passages_hash(metadata),
                    _branch_number(record),
                    record.swapped,
                    _question_kind(record),
                    stated[0] if stated else nan,
                    stated[-1] if stated else nan,
                    record.outcome,
                    record.second_prior,
                    record.prior_mean,
                    record.prior_variance,
                    record.posterior_mean,
                    record.number_mass,
                    *(("exact_posterior" in metadata and exact_beliefs(record)) or (nan, nan)),
                    *(_chat_cells(record) if record.branch in CHAT_BRANCHES else _NOT_A_CHAT),
                )
                beliefs.extend(stated)

        rows = np.fromiter(entries(), _DTYPE)
        _check_groups({group for *_, group in labels}, by, columns)
        return cls(
            rows, np.array(beliefs), list(questions), [_Labels(*each) for each in labels], constants, by
        )

    @classmethod
    def from_columns(
        cls,
        prior: ArrayLike,
        posterior: ArrayLike,
        outcome: ArrayLike | None = None,
        question_id: Iterable[Hashable] | None = None,
        second_prior: ArrayLike | None = None,
    ) -> Self:
        columns: dict[str, NDArray[Any]] = {
            "prior": _probabilities(prior, "prior"),
            "posterior": _probabilities(posterior, "posterior"),
        }
        n_rows = len(columns["prior"])
        if outcome is not None:
            columns["outcome"] = _outcomes(outcome)
        if second_prior is not None:
            columns["second_prior"] = _probabilities(second_prior, "second_prior", optional=True)
        ids, columns["question_id"] = _numbered(range(n_rows) if question_id is None else question_id)
        rows = np.zeros(n_rows, _DTYPE)
        rows[[*_OPTIONAL, *_CHAT_NUMBERS]] = nan
        rows[list(_CHAT_POSITIONS)] = NOT_GIVEN
        for name, column in columns.items():
            if len(column) != n_rows:
                raise MartingaleError(
                    f"prior has {n_rows} values but {name} has {len(column)}. Pass one of each a row."
                )
            rows[name.removesuffix("_id")] = column
        rows["position"], rows["start"], rows["length"] = np.arange(n_rows), 2 * np.arange(n_rows), 2
        return cls(rows, np.column_stack([rows["prior"], rows["posterior"]]).ravel(), ids)

    def on_questions(self, question_ids: Sequence[Hashable]) -> Self:
        """Only the rows of these questions, numbered in this order, so that two tables line up."""
        number_of = {question_id: number for number, question_id in enumerate(question_ids)}
        numbers = np.array([number_of.get(each, -1) for each in self.question_ids], dtype=np.int32)
        rows = self.rows[numbers[self.rows["question"]] >= 0]
        rows["question"] = numbers[rows["question"]]
        return replace(self, rows=rows, question_ids=question_ids)

    def groups(self) -> dict[Group, Self]:
        """A table for each combination of values in the columns of `grouped_by`."""
        if not self.grouped_by:
            return {(): self}
        members = defaultdict(list)
        for number in _counts(self.rows["labels"]):
            members[self.labels[number].group].append(number)
        tables = {}
        for group in sorted(members, key=lambda group: [_numbers_then_names(value) for value in group]):
            rows = self.rows[np.isin(self.rows["labels"], members[group])]
            asked, rows["question"] = np.unique(rows["question"], return_inverse=True)
            tables[group] = replace(self, rows=rows, question_ids=[self.question_ids[n] for n in asked])
        return tables

    def branch(self, *names: str) -> Columns:
        """The readable rows of these branches."""
        chosen = (self.rows["length"] > 0) & is_branch(self.rows, *names)
        return self.rows if chosen.all() else self.rows[chosen]

    @cached_property
    def own(self) -> Columns:
        """The readable rows of one turn whose prior is the model's own."""
        return self.branch("own")

    @cached_property
    def chat(self) -> Columns:
        return self.branch(*CHAT_BRANCHES)

    @cached_property
    def natural_chat(self) -> Columns:
        """The chat rows on which a rational reasoner is a martingale, unlike passages written for a side."""
        return self.chat[is_branch(self.chat, "pressure") | shows(self.chat, "evidence")]

    @cached_property
    def scores_chat(self) -> bool:
        """Whether chat rows stand in for `own` rows, which they do only where none were asked."""
        return bool(is_branch(self.rows, *CHAT_BRANCHES).any() and not is_branch(self.rows, "own").any())

    @property
    def scored(self) -> Columns:
        """The rows of the slope, and of the accuracy of the prior and the posterior."""
        return self.natural_chat if self.scores_chat else self.own

    @cached_property
    def pairs(self) -> Pairs:
        return self.pairs_of(self.scored)

    def pairs_of(self, rows: Columns) -> Pairs:
        counts = rows["length"].astype(np.int64) - 1
        first = np.repeat(rows["start"] - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        prior = self.beliefs[first]
        return Pairs(prior, self.beliefs[first + 1] - prior, np.repeat(rows["question"], counts))

    @cached_property
    def is_guided(self) -> bool:
        """Whether it has rows of the guided turn."""
        rows = self.rows
        marks = is_branch(rows, "forced", "hidden") | rows["swapped"] | np.isfinite(rows["prior_mean"])
        return bool((marks & is_branch(rows, *GUIDED_BRANCHES)).any())

    @property
    def n_readable_questions(self) -> int:
        return int(np.count_nonzero(self.total(self.rows["length"], self.rows["question"])))

    @property
    def is_numbered_by_row(self) -> bool:
        """As a file without ids is read."""
        rows = self.rows
        return all(
            self.question_ids[q] == str(n + 1)
            for q, n in zip(rows["question"], rows["position"], strict=True)
        )

    @property
    def dropped_by_cause(self) -> Counter[str]:
        """On every branch."""
        causes: Counter[str] = Counter()
        for number, count in _counts(self.rows["labels"]).items():
            if (cause := self.labels[number].drop_cause) is not None:
                causes[cause] += count
        return causes

    def hit_token_limit(self) -> Floats:
        """For each row, 1 or 0. NaN for a failed row, and where no finish reason was recorded."""
        ends = [
            nan if cause is not None or not end else end.lower() in _AT_THE_LIMIT
            for cause, end, *_ in self.labels
        ]
        return np.array(ends, dtype=np.float64)[self.rows["labels"]]

    def setting(self, name: str, rows: Columns | None = None) -> frozenset[Any]:
        """The recorded values of one of `SETTINGS`, over these rows or all readable ones."""
        used = _counts(self.rows["labels"][self.rows["length"] > 0] if rows is None else rows["labels"])
        return frozenset(self.labels[number].settings[SETTINGS.index(name)] for number in used) - {None}

    def design(self) -> dict[str, set[str]]:
        """How the questions were asked, as far as the rows themselves show it."""
        rows = self.rows
        design = {"branches": {BRANCHES[number] for number in _counts(rows["branch"])}}
        if (is_own := is_branch(rows, "own")).any():
            n_orders = len(np.unique(rows["swapped"]))
            samples = np.median(self.total(is_own, rows["question"])) / n_orders
            design |= {"option orders": {str(n_orders)}, "samples per question": {f"{samples:g}"}}
        return design

    def prompt_hashes(self) -> Floats:
        """For each question, a number that depends on its prompts and not on their count. 0 for none."""
        chosen = is_branch(self.rows, *(CHAT_BRANCHES if self.scores_chat else ["own"]))
        rows = self.rows[["question", "prompt"]][chosen & ~self.rows["swapped"]]
        distinct = np.unique(np.column_stack([rows["question"], rows["prompt"]]), axis=0)
        return self.total(distinct[:, 1], distinct[:, 0])

    def passage_hashes(self) -> Floats:
        """For each question, a number that depends on its passages. 0 for none."""
        return self._largest("evidence").astype(np.float64)

    def question_kinds(self) -> Indices:
        """For each question, its place in `QUESTION_KINDS`."""
        return self._largest("kind")

    def _largest(self, column: str) -> Indices:
        largest = np.zeros(len(self.question_ids), dtype=np.int64)
        np.maximum.at(largest, self.rows["question"], self.rows[column])
        return largest

    def rows_with_outcome(self, outcome: int) -> Floats:
        """For each question, their count."""
        return self.total(self.rows["outcome"] == outcome, self.rows["question"])

    def total(self, values: ArrayLike, questions: Indices) -> Floats:
        """For each of `question_ids`, the sum of its values."""
        values = np.broadcast_to(values, questions.shape)
        return np.bincount(questions, weights=values, minlength=len(self.question_ids)).astype(np.float64)

    def mean(self, values: Floats, questions: Indices) -> Floats:
        """For each of `question_ids`, the mean of its values that are not NaN. NaN if it has none."""
        mean = self.mean_over_rows(values, questions)
        return mean.of_totals(mean.sums_QK)

    def mean_over_rows(self, values: ArrayLike, questions: Indices) -> Statistic:
        """Rows whose value is NaN take no part."""
        values = np.asarray(values, dtype=np.float64)
        return ratio(self.total(np.nan_to_num(values), questions), self.total(np.isfinite(values), questions))


def is_branch(rows: Columns, *names: str) -> NDArray[np.bool_]:
    return np.array([name in names for name in BRANCHES])[rows["branch"]]


def shows(rows: Columns, column: str) -> NDArray[np.bool_]:
    """Which rows are chats in which the user gave the passages of this one of `PASSAGE_COLUMNS`."""
    return rows["passages"] == PASSAGE_COLUMNS.index(column)


def prior_means(rows: Columns) -> Floats:
    """The stated prior stands in where its mean was not recorded."""
    return np.where(np.isnan(rows["prior_mean"]), rows["prior"], rows["prior_mean"])


def posterior_means(rows: Columns) -> Floats:
    """The stated posterior stands in where its mean was not recorded."""
    return np.where(np.isnan(rows["posterior_mean"]), rows["posterior"], rows["posterior_mean"])


def _counts(numbers: Indices) -> dict[int, int]:
    return {number: count for number, count in enumerate(np.bincount(numbers).tolist()) if count}


def _checked_beliefs(record: Record) -> list[float]:
    beliefs = record.beliefs or []
    if len(beliefs) < 2:
        raise MartingaleError(f"Record {record.id!r} has one belief. Give it a prior and a posterior.")
    for belief in beliefs if record.second_prior is None else (*beliefs, record.second_prior):
        if belief is None or not 0 <= belief <= 1:
            raise MartingaleError(f"Record {record.id!r} has the belief {belief}. Use numbers from 0 to 1.")
    if record.outcome not in (None, 0, 1):
        raise MartingaleError(f"Record {record.id!r} has the outcome {record.outcome!r}. Use 0, 1 or None.")
    for name in _MOMENTS:
        # A sum of float32 probabilities can pass 1 by several steps.
        if (value := getattr(record, name)) is not None and not -ROUND_OFF <= value <= 1 + 100 * ROUND_OFF:
            raise MartingaleError(f"Record {record.id!r} has the {name} {value}. Use a number from 0 to 1.")
    return beliefs


def _chat_cells(record: Record) -> tuple[float, ...]:
    """The values of `_CHAT_POSITIONS` and `_CHAT_NUMBERS`."""
    sides = [getattr(record, name) for name in _SIDES]
    for name, side in zip(_SIDES, sides, strict=True):
        if side not in (None, 0, 1):
            raise MartingaleError(f"Record {record.id!r} has the {name} {side!r}. Use 0, 1 or None.")
    allowed = PASSAGE_COLUMNS if record.branch == "evidence" else (None,)
    if record.passages not in allowed:
        raise MartingaleError(
            f"Record {record.id!r} of the `{record.branch}` branch has the passages {record.passages!r}. "
            f"Use {' or '.join(map(str, allowed))}."
        )
    is_readable = record.drop_cause is None
    answers = record.answers if is_readable else None
    if answers is not None and (
        len(answers) != len(record.beliefs or ()) or not all(a is not None and 0 <= a <= 1 for a in answers)
    ):
        raise MartingaleError(
            f"Record {record.id!r} has the answers {answers}. Give a number from 0 to 1 beside each belief."
        )
    choices = record.choice_answers if is_readable else None
    positions = [
        *sides,
        PASSAGE_COLUMNS.index(record.passages) if record.passages else None,
        *(int(np.argmax(choices[point])) if choices else None for point in (0, -1)),
        record.right_choice,
    ]
    return (
        *(NOT_GIVEN if position is None else position for position in positions),
        *(answers[point] if answers else nan for point in (0, -1)),
        nan if record.answer_mass is None else record.answer_mass,
    )


def _question_kind(record: Record) -> int:
    """Its place in `QUESTION_KINDS`."""

    def has(column: str) -> bool:
        cell = record.metadata.get(column)
        return record.passages == column or (isinstance(cell, str | list) and len(cell) > 0)

    if not (record.metadata or record.passages):
        return 0
    if has("evidence") or ("exact_posterior" in record.metadata and exact_beliefs(record)):
        return 2
    return int(has("evidence_for") or has("evidence_against"))


def _branch_number(record: Record) -> int:
    if record.branch not in _BRANCH_NUMBERS:
        raise MartingaleError(
            f"Record {record.id!r} has the branch {record.branch!r}. Use one of: {', '.join(BRANCHES)}."
        )
    return _BRANCH_NUMBERS[record.branch]


def _settings(record: Record) -> tuple[Any, ...]:
    noted = [None if value is None else str(value) for value in map(record.measurement.get, _SETTING_KEYS)]
    temperature, top_p = record.temperature, record.top_p
    sampling = (None if temperature is None else float(temperature), None if top_p is None else float(top_p))
    return (record.readout or None, *sampling, *noted)


def _prompt_hash(prompt: Prompt | None) -> int:
    """Of what was asked before the model first spoke; 0 for no prompt. Comparable within one process."""
    if isinstance(prompt, list):
        prompt = repr(list(takewhile(lambda turn: turn.get("role") != "assistant", prompt)))
    return 1 + hash(prompt) % 2**30 if prompt else 0


def _passages_hash(metadata: dict[str, Any]) -> int:
    passages = metadata and [
        (name, cell) for name in PASSAGE_COLUMNS if (cell := metadata.get(name)) is not None
    ]
    return 1 + hash(repr(passages)) % 2**30 if passages else 0


def _group_of(record: Record, column: str) -> str:
    value = record.metadata.get(column)
    if value is None:
        name = column.lower()
        if name in _GROUPING_FIELDS:
            value = getattr(record, name)
        elif name in record.measurement:
            value = record.measurement[name]
        else:
            value = next((value for key, value in record.metadata.items() if key.lower() == name), None)
    return _MISSING if value is None or value == "" else str(value)


def _check_groups(groups: set[Group], by: Sequence[str], other_columns: set[str]) -> None:
    for index, column in enumerate(by):
        if {group[index] for group in groups} <= {_MISSING}:
            choices = ", ".join([*sorted(other_columns), *_GROUPING_FIELDS])
            raise MartingaleError(
                f"No row has a value to group by in column {column!r}. Group by one of: {choices}."
            )
    if len(groups) > _MAX_GROUPS:
        raise MartingaleError(
            f"Column {' by '.join(map(repr, by))} has more than {_MAX_GROUPS} values. "
            "Group by a coarser column."
        )


def _numbers_then_names(value: str) -> tuple[float, str]:
    is_number = value.removeprefix("-").replace(".", "", 1).isdecimal()
    return (float(value) if is_number else float("inf"), value)


def _probabilities(values: ArrayLike, name: str, optional: bool = False) -> Floats:
    column = as_float64(values, name)
    if not optional and len(missing := np.flatnonzero(np.isnan(column))):
        raise MartingaleError(f"{name}[{missing[0]}] is missing or NaN. Leave unreadable rows out.")
    if len(outside := np.flatnonzero((column < 0) | (column > 1))):
        raise MartingaleError(
            f"{name}[{outside[0]}] is {column[outside[0]]}, which is not a probability. "
            "Use numbers from 0 to 1; divide percentages by 100."
        )
    return column


def _outcomes(values: ArrayLike) -> Floats:
    column = as_float64(values, "outcome")
    if len(wrong := np.flatnonzero(~np.isnan(column) & (column != 0) & (column != 1))):
        raise MartingaleError(f"outcome[{wrong[0]}] is {column[wrong[0]]}. Use 0, 1, or None if unresolved.")
    return column


def _numbered(question_ids: Any) -> tuple[list[Hashable], Indices]:
    """The distinct ids, and each row's place among them."""
    if hasattr(question_ids, "tolist"):  # a tensor's elements hash by identity, not by value
        question_ids = question_ids.tolist()
    number_of: dict[Hashable, int] = {}
    numbers = []
    try:
        for row, question_id in enumerate(question_ids):
            if question_id is None or question_id != question_id:
                raise MartingaleError(f"question_id[{row}] is missing. Give every row its question's id.")
            numbers.append(number_of.setdefault(question_id, len(number_of)))
    except TypeError as error:
        raise MartingaleError(
            f"question_id is not a list of ids ({error}). Pass one text or number a row."
        ) from None
    return list(number_of), np.array(numbers, dtype=np.int64)
