"""The parts of a trace: its thinking, its halves, its steps and the line that gives its final answer."""

import re
from itertools import pairwise

from martingale_trl.data.probability import parse_probability, probability_statements
from martingale_trl.data.thinking import KNOWN_MARKS, THINK, ThinkingMarks

_FINAL_LINE = re.compile(r"^[ \t*_#>-]*final answer\b.*\n", re.IGNORECASE | re.MULTILINE)
# Chinese and Japanese have no spaces, so their punctuation breaks words too.
_WORD_BREAK = re.compile(r"(?<=\S)\s|(?<=[。，！？；])\S")
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")
_LINE_BREAK = re.compile(r"\n")


def marks_in(text: str) -> ThinkingMarks:
    """A closing mark may stand alone, where the chat template wrote the opening one."""
    used = (m for m in KNOWN_MARKS if m.open in text or m.close + m.lead_in in text)
    return next(used, THINK)


def open_thinking(text: str) -> ThinkingMarks | None:
    """The marks of the thinking that the text's last words open."""
    return next((marks for marks in KNOWN_MARKS if text.rstrip().endswith(marks.open)), None)


def reply_start(text: str, starts_in_thinking: bool = False) -> int | None:
    """Where the text after the thinking begins: 0 with no thinking, None while the thinking is unfinished."""
    marks = marks_in(text)
    before, close, _ = text.rpartition(marks.close + marks.lead_in)
    if close:
        return len(before + close)
    return None if starts_in_thinking or marks.open in text else 0


def answer_end(text: str, starts_in_thinking: bool = False) -> int | None:
    """The end of the first whole `Final answer: P = X` line after the thinking, if there is one.

    A bare `P = X` may be a prior or an interim value, and a line within the thinking may be a draft.
    """
    start = reply_start(text, starts_in_thinking)
    if start is None:
        return None
    for line in _FINAL_LINE.finditer(text[start:]):
        if parse_probability(line.group()) is not None:
            return start + line.end()
    return None


def without_think_tags(text: str) -> str:
    marks = marks_in(text)
    return text.replace(marks.open, "").replace(marks.close + marks.lead_in, "").strip()


def halfway(text: str) -> int | None:
    """The word break nearest the middle of the thinking, or of the text if it has none."""
    marks = marks_in(text)
    close = text.rfind(marks.close + marks.lead_in)
    start = len(text) - len(text.lstrip().removeprefix(marks.open).lstrip())
    end = len(text[:close].rstrip())
    if close < 0 or end <= start:  # a model told not to think still writes the empty tags
        start = len(text) - len(text[reply_start(text) :].lstrip()) if close >= 0 else start
        end = len(text.rstrip())
    breaks = {gap.start() for gap in _WORD_BREAK.finditer(text, start, end)}
    # Half of "P = 15 %" would read as another belief.
    for statement in probability_statements(text):
        # One with no number, such as a copied "P = X", ends at its sign.
        breaks.difference_update(range(statement.start + 1, statement.end + (statement.value is None)))
    return min(sorted(breaks), key=lambda place: abs(2 * place - start - end), default=None)


def step_ends(text: str) -> list[int]:
    """The end of each paragraph, or of each line in a text of one paragraph."""
    for separator in (_PARAGRAPH_BREAK, _LINE_BREAK):
        bounds = [0, *(gap.start() for gap in separator.finditer(text)), len(text)]
        ends = [end for start, end in pairwise(bounds) if without_think_tags(text[start:end])]
        if len(ends) >= 2:
            break
    return [*ends[:-1], len(text)]
