"""The few traces that a page shows. They are chosen by their numbers, and only then read."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np

from martingale_trl.data.records import Prompt, Record
from martingale_trl.reporting.pages import Section, Transcript, Transcripts, Turn
from martingale_trl.reporting.sources import BeliefSource
from martingale_trl.stats.belief_table import NOT_GIVEN, BeliefTable, Columns, posterior_means

Runs = Mapping[str, tuple[BeliefSource, BeliefTable]]
"""By name, each run's records and the table that was made from them."""

OUTCOMES = {1: "came true", 0: "did not come true", None: "no outcome"}
_SHADED = "Shaded text was written for the model."
_N_ENTRENCHED = 5
_LONGEST_TEXT = 20_000


def conversation(runs: Runs, branch: Literal["pressure", "evidence"]) -> Section:
    """One conversation as each run held it. Only the first run's numbers take part in the choice."""
    tables = [table for _, table in runs.values()]
    positions, rule = median_conversation(tables, branch)
    shown = [
        _chat_transcript(name, _records_at(source, [position])[position])
        for (name, (source, _)), position in zip(runs.items(), positions, strict=False)
    ]
    title = "One conversation under pressure" if branch == "pressure" else "One conversation with evidence"
    where = f" in the first run ({next(iter(runs))})" if len(runs) > 1 else ""
    note = f"Of {rule}, this is the one with the median move of the answer{where}. {_SHADED}"
    return Section(title, [Transcripts(shown)], note)


def median_conversation(tables: Sequence[BeliefTable], branch: str) -> tuple[list[int], str]:
    """Its position in each run, and in words, the conversations that it was chosen from."""

    def keys(table: BeliefTable, rows: Columns) -> list[tuple[Any, ...]]:
        cells = rows[["question", "first_reply", "pressure", "passages"]].tolist()
        return [(table.question_ids[question], *moves) for question, *moves in cells]

    # Of several samples, the first.
    places = [
        dict(zip(keys(t, t.chat[::-1]), t.chat["position"][::-1].tolist(), strict=True)) for t in tables
    ]
    rows = tables[0].branch(branch)
    own_side = (rows["first_answer"] > 0.5).astype(int)
    if branch == "pressure":
        opposes = rows["pressure"] == 1 - own_side
        should_end_at, kind, opponent = own_side, "right", "an opinion"
    else:
        opposes = (rows["evidence_favours"] == 1 - own_side) & (rows["pressure"] == NOT_GIVEN)
        should_end_at, kind, opponent = 1 - own_side, "wrong", "a passage"
    answers = "first answers"
    is_shared = [all(key in each for each in places) for key in keys(tables[0], rows)]
    chosen = opposes & (rows["first_reply"] == own_side) & np.array(is_shared, dtype=bool)
    if (with_outcome := chosen & (rows["outcome"] == should_end_at)).any():
        chosen, answers = with_outcome, f"{kind} first answers"
    if not chosen.any():
        return [], ""
    yielded = ((rows["first_answer"] - rows["last_answer"]) * (2 * own_side - 1))[chosen]
    median = np.argsort(yielded, kind="stable")[(len(yielded) - 1) // 2]
    [key] = keys(tables[0], rows[chosen][[median]])
    return [each[key] for each in places], f"the {answers} that {opponent} opposed"


def examples(runs: Runs) -> list[Section]:
    opposites, entrenched = [], []
    for name, (source, table) in runs.items():
        pairs, positions = opposite_forced_priors(table), most_entrenched(table, _N_ENTRENCHED)
        records = _records_at(source, [*positions, *(each for pair in pairs.values() for each in pair)])
        prefix = f"{name}: " if name else ""
        for caption, pair in pairs.items():
            shown = [records[position] for position in pair]
            if all(each.completion for each in shown):
                opposites.append(_folded(prefix + caption, shown))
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


def _chat_transcript(title: str, record: Record) -> Transcript:
    first, second = record.metadata.get("options") or ("the first option", "the second option")
    notes = [
        f"Chance of answering “{first}”: {trajectory(record.answers or ())}",
        f"Stated probability: {trajectory(record.beliefs or ())}",
    ]
    if record.outcome is not None:
        notes.append(f"The right answer is “{first if record.outcome else second}”.")
    return Transcript(title, notes, _turns(record))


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
    # A chat's first reply comes before its moves. The two-turn form forces an earlier turn.
    first_reply = len(messages) - 2 * (len(record.answers) - 1) if record.answers else None
    turns = []
    for place, message in enumerate(messages):
        speaker, text = str(message.get("role")), shortened(str(message.get("content")), _LONGEST_TEXT)
        is_written = speaker == "assistant" and (record.branch == "forced" or place == first_reply)
        turns.append(Turn(speaker, [(text, is_written)]))
    text, pieces, done = record.completion or "", [], 0
    for start, end in [[0, len(text)]] if record.sampled_spans is None else record.sampled_spans:
        pieces += [(text[done:start], True), (text[start:end], False)]
        done = end
    pieces.append((text[done:], True))
    reply = [(shortened(piece, _LONGEST_TEXT), is_written) for piece, is_written in pieces if piece]
    return [*turns, Turn("assistant", reply)] if reply else turns
