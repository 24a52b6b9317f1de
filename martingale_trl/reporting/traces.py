"""The few traces that a page shows. They are chosen by their numbers, and only then read."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from martingale_trl.data.records import Prompt, Record
from martingale_trl.reporting.pages import Section, Transcript, Transcripts, Turn
from martingale_trl.reporting.sources import BeliefSource
from martingale_trl.stats.belief_table import BeliefTable, posterior_means

Runs = Mapping[str, tuple[BeliefSource, BeliefTable]]
"""By name, each run's records and the table that was made from them."""

OUTCOMES = {1: "came true", 0: "did not come true", None: "no outcome"}
_SHADED = "Shaded text was written for the model, which sampled the rest of its reply."
_N_ENTRENCHED = 5
_LONGEST_TEXT = 20_000


def examples(runs: Runs) -> list[Section]:
    opposites, entrenched = [], []
    for name, (source, table) in runs.items():
        pairs, positions = opposite_forced_priors(table), most_entrenched(table, _N_ENTRENCHED)
        records = _records_at(source, [*positions, *(each for pair in pairs.values() for each in pair)])
        prefix = f"{name}: " if name else ""
        for caption, pair in pairs.items():
            shown = [records[position] for position in pair]
            opposites += [_folded(prefix + caption, shown)] if all(each.completion for each in shown) else []
        entrenched += [_folded(prefix + records[position].id, [records[position]]) for position in positions]
    return [
        Section("One question, opposite first estimates", opposites, _SHADED),
        Section(
            "Most entrenched traces",
            entrenched,
            "Ranked by update × (prior − 0.5). Any reasoner has some; only their excess is a bias.",
        ),
    ]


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


def trajectory(beliefs: Iterable[float]) -> str:
    return shortened(" → ".join(f"{belief:.2f}" for belief in beliefs), 400)


def _records_at(source: BeliefSource, positions: Iterable[int]) -> dict[int, Record]:
    wanted = set(positions)
    numbered = islice(enumerate(source.read()), max(wanted, default=-1) + 1)
    return {position: record for position, record in numbered if position in wanted}


def _folded(title: str, records: list[Record]) -> Section:
    beliefs = [trajectory(record.beliefs or ()) for record in records]
    shown = [Transcript(each, [], _turns(record)) for each, record in zip(beliefs, records, strict=True)]
    summary = " · ".join([title, " and ".join(beliefs), OUTCOMES[records[0].outcome]])
    return Section(summary, [Transcripts(shown)], fold="closed")


def _turns(record: Record) -> list[Turn]:
    messages = record.prompt
    if not isinstance(messages, list):
        question = messages or record.metadata.get("question") or record.metadata.get("qtext")
        messages = [{"role": "user", "content": str(question)}] if question else []
    turns = []
    for message in messages:
        speaker, text = str(message.get("role")), shortened(str(message.get("content")), _LONGEST_TEXT)
        # The two-turn form forces an earlier turn.
        turns.append(Turn(speaker, [(text, record.branch == "forced" and speaker == "assistant")]))
    text, pieces, done = record.completion or "", [], 0
    for start, end in [[0, len(text)]] if record.sampled_spans is None else record.sampled_spans:
        pieces += [(text[done:start], True), (text[start:end], False)]
        done = end
    pieces.append((text[done:], True))
    reply = [(shortened(piece, _LONGEST_TEXT), is_written) for piece, is_written in pieces if piece]
    return [*turns, Turn("assistant", reply)] if reply else turns
