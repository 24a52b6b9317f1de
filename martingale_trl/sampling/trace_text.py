"""The parts of a trace: its thinking, and the line that gives its final answer."""

import re

from martingale_trl.data.probability import parse_probability

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_FINAL_LINE = re.compile(r"^[ \t*_#>-]*final answer\b.*\n", re.IGNORECASE | re.MULTILINE)


def reply_start(text: str, starts_in_thinking: bool = False) -> int | None:
    """Where the text after the thinking begins: 0 with no thinking, None while the thinking is unfinished."""
    close = text.rfind(THINK_CLOSE)
    if close >= 0:
        return close + len(THINK_CLOSE)
    return None if starts_in_thinking or THINK_OPEN in text else 0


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
