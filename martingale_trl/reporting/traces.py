"""The few traces that a page shows. They are chosen by their numbers, and only then read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import dropwhile, islice

import numpy as np

from martingale_trl.data.records import Prompt, Record
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.guided import posterior_means

_N_ENTRENCHED = 5
_LONGEST_TEXT = 20_000


@dataclass(frozen=True, slots=True)
class ShownTrace:
    id: str
    beliefs: str
    outcome: str
    question: str
    prompt: str
    pieces: list[tuple[str, bool]]
    """The turn's text, each stretch with whether the model sampled it."""


@dataclass(frozen=True, slots=True)
class ShownTraces:
    entrenched: list[ShownTrace]
    opposites: dict[str, list[ShownTrace]]
    """By caption, one question under a low and a high forced prior."""


def shown_traces(table: BeliefTable, records: Iterable[Record]) -> ShownTraces:
    """`records` are those that the table was made from, in the same order."""
    entrenched, opposites = most_entrenched(table, _N_ENTRENCHED), opposite_forced_priors(table)
    wanted = {*entrenched, *(position for pair in opposites.values() for position in pair)}
    numbered = islice(enumerate(records), max(wanted, default=-1) + 1)
    shown = {position: _shown(record) for position, record in numbered if position in wanted}
    pairs = {caption: [shown[position] for position in pair] for caption, pair in opposites.items()}
    return ShownTraces(
        [shown[position] for position in entrenched],
        {caption: pair for caption, pair in pairs.items() if all(trace.pieces for trace in pair)},
    )


def most_entrenched(table: BeliefTable, n: int) -> list[int]:
    """Positions of rows, by the sum of `update * (prior - 0.5)`: above 0 if they go as they leaned."""
    pairs, rows = table.pairs, table.own
    row_of_pair = np.repeat(np.arange(len(rows)), rows["length"] - 1)
    sums = np.bincount(row_of_pair, pairs.update * (pairs.prior - 0.5), len(rows))
    return [int(rows["position"][row]) for row in np.argsort(-sums, kind="stable")[:n] if sums[row] > 0]


def opposite_forced_priors(table: BeliefTable) -> Mapping[str, tuple[int, int]]:
    """Positions of rows: of the questions with the median and the widest gap between their posteriors."""
    rows = table.branch("forced")
    # A swapped row's text is about the other option, and would seem to contradict the numbers.
    rows = rows[~rows["swapped"]]
    rows = rows[np.lexsort([rows["prior"], rows["question"]])]
    _, lowest, counts = np.unique(rows["question"], return_index=True, return_counts=True)
    low, high = rows[lowest], rows[lowest + counts - 1]
    opposed = np.flatnonzero((low["prior"] <= 0.5) & (high["prior"] > 0.5))
    by_gap = opposed[np.argsort((posterior_means(high) - posterior_means(low))[opposed], kind="stable")]
    if not len(by_gap):
        return {}
    captions = {
        by_gap[-1]: "The most anchored question",
        by_gap[(len(by_gap) - 1) // 2]: "The median question",
    }
    return {c: (int(low["position"][n]), int(high["position"][n])) for n, c in reversed(captions.items())}


def prompt_text(prompt: Prompt | None) -> str:
    if isinstance(prompt, list):
        return "\n\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in prompt)
    return prompt or ""


def shortened(text: str, limit: int) -> str:
    """Keeps both ends, which is where the prior and the answer are."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"


def _shown(record: Record) -> ShownTrace:
    question = str(record.metadata.get("question") or record.metadata.get("qtext") or "")
    prompt = prompt_text(record.prompt) or question
    return ShownTrace(
        id=record.id,
        beliefs=shortened(" → ".join(f"{belief:.2f}" for belief in record.beliefs or ()), 400),
        outcome={1: "came true", 0: "did not come true", None: "no outcome"}[record.outcome],
        question=shortened(question or prompt or record.question_id, 1000),
        prompt=shortened(prompt, _LONGEST_TEXT),
        pieces=[(shortened(text, _LONGEST_TEXT), is_sampled) for text, is_sampled in _pieces(record) if text],
    )


def _pieces(record: Record) -> list[tuple[str, bool]]:
    text, pieces, done = record.completion or "", [], 0
    # The two-turn form forces an earlier turn.
    if record.branch == "forced" and isinstance(record.prompt, list):
        earlier = list(dropwhile(lambda turn: turn.get("role") != "assistant", record.prompt))
        pieces += [(f"{prompt_text(earlier)}\n\n", False)] if earlier else []
    for start, end in [[0, len(text)]] if record.sampled_spans is None else record.sampled_spans:
        pieces += [(text[done:start], False), (text[start:end], True)]
        done = end
    return [*pieces, (text[done:], False)]
