"""The model's own numbers: its first statement is the prior, and its last the posterior."""

import re
from collections.abc import Sequence

from martingale_trl.backends.backend import Backend
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.probability import Statement, parse_probability, probability_statements
from martingale_trl.data.trace_text import reply_start, without_think_tags
from martingale_trl.elicitation.readouts import (
    Excerpt,
    Readout,
    ReadoutSettings,
    Trace,
    Unreadable,
    with_yes_for,
)
from martingale_trl.errors import MartingaleError

# Thinking often opens by repeating the instruction's "P = X", which states no belief.
_PLACEHOLDER = re.compile(r" ?X\b")
# As in "P(yes) = 0.7 and P(no) = 0.3".
_JOINS_ONE_BELIEF = re.compile(r"[^\w\n]{0,8}(?:and|so|or)?[^\w\n]{0,8}")


class SelfReport(Readout):
    name = "self_report"
    needs_stated_prior = True

    def cuts(self, trace: Trace) -> list[int] | Unreadable:
        if trace.is_cut_off:
            return Unreadable("cut off: the trace reached the token limit before it ended")
        statements = _statements(trace.text)
        if len(statements) < 2:
            has_copied = len(probability_statements(trace.text)) > len(statements)
            detail = ': the model copied the prompt\'s "P = X"' if has_copied else ""
            return Unreadable(f"{'only one' if statements else 'no'} probability stated{detail}")
        start = reply_start(trace.text)
        if start is None or statements[-1].start < start:
            return Unreadable("no final probability: the last one is inside the thinking")
        first, last = statements[0], statements[-1]
        if first.start >= start and without_think_tags(trace.text[:start]):
            return Unreadable("no prior: the first probability comes after the thinking")
        if _JOINS_ONE_BELIEF.fullmatch(trace.text, first.end, last.start):
            return Unreadable("only one probability stated")
        if last.value is not None and parse_probability(trace.text[start:]) != last.value:
            return Unreadable("no final probability: later text gives another")
        return [first.end, last.end]

    def read(self, excerpts: Sequence[Excerpt], caller: Caller) -> list[float | Unreadable]:
        return [_last_statement(excerpt) for excerpt in excerpts]


def _statements(text: str) -> list[Statement]:
    """Unreadable ones included, so that an interim value never stands in for the first or the last."""
    statements = probability_statements(text)
    while statements and _PLACEHOLDER.match(text, statements[0].end) and statements[0].value is None:
        del statements[0]
    return statements


def _last_statement(excerpt: Excerpt) -> float | Unreadable:
    text = excerpt.trace.text
    earlier = [statement for statement in _statements(text) if statement.end <= excerpt.end]
    if not earlier:
        return Unreadable("no probability stated")
    last = earlier[-1]
    if last.value is None:
        return Unreadable(f"unreadable probability: {text[last.start : last.end + 20]!r}")
    said = text[last.start : last.end]
    # A statement that names its side was read as the probability of yes.
    return last.value if with_yes_for(excerpt.trace.options[0], said) == said else round(1 - last.value, 12)


def build(settings: ReadoutSettings, judge: Backend | None, policy: Backend | None) -> SelfReport:
    if judge is not None:
        raise MartingaleError("self_report uses no judge: drop the judge, or choose another readout")
    return SelfReport()
