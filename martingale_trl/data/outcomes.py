"""Read how a question resolved: 1 if its first option came true, 0 if not, None if that is unknown."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from martingale_trl.data.cells import is_empty, show
from martingale_trl.errors import MartingaleError

_WORDS = dict.fromkeys(["yes", "y", "true", "t", "supports", "supported"], 1)
_WORDS |= dict.fromkeys(["no", "n", "false", "f", "refutes", "refuted"], 0)
_DIGITS = {
    f"{digit}{zeros}": digit for digit in (0, 1) for zeros in ("", ".0", ",0", ".00", ",00", ".000", ",000")
} | {"0%": 0, "100%": 1}
_UNRESOLVED = re.compile(r"(un|not (yet )?)resolved|not yet|open|pending")
# MKT is a market that closed at its price.
_UNDECIDED = re.compile(
    r"(un|not (yet )?)(resolved|known|decided|determined)|open|closed|pending|tbd|tba|\?|mkt|n/a\b.*"
    r"|cancel(l?ed)?|annulled|ambiguous|invalid|void(ed)?|postponed|abandoned|maybe|not[ _]enough[ _]info"
)
_LETTER = re.compile(r"\(?([a-z])\)?")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,9})(?:[.,]0+)?(?:e\+?0+)?")


def to_outcome(value: Any, column: str, options: Sequence[str] = ()) -> int | None:
    """`options` holds both options, only the first, or none. A value that names one is read by that name."""
    if type(value) is int and 0 <= value <= 1:
        return value
    if not options and type(value) is str and value in _DIGITS:
        return _DIGITS[value]
    if value is None:
        return None
    word = _plain(str(value))
    names = [_plain(option) for option in options]
    if word in names and isinstance(value, str):
        outcome = int(word == names[0])
        if _DIGITS.get(word, outcome) != outcome:
            raise MartingaleError(
                f"`{column}` is {show(value)}, which could be an option's name or say whether the first "
                "option came true; rename the options"
            )
        return outcome
    if (digit := as_digit(word)) is not None:
        return digit
    if is_empty(value) or _UNDECIDED.fullmatch(word):
        return None
    first = names[0] if names else "yes"
    # Under the options No, Yes a boolean could stand for Yes, or for the first option.
    if word in _WORDS and first in _WORDS and (isinstance(value, str) or _WORDS[first]):
        return int(_WORDS[word] == _WORDS[first])
    if len(names) == 1 and first not in _WORDS and word not in _WORDS and _is_a_name(value):
        return 0
    allowed = " or ".join(map(show, options)) if options else "yes or no"
    raise MartingaleError(
        f"`{column}` is {show(value)}, which is not an outcome; write 1 if the first option came true and 0 "
        f"if not, or {allowed}, or leave it empty"
    )


def as_digit(value: Any) -> int | None:
    """0 or 1, however a spreadsheet spelled it."""
    word = _plain(str(value))
    number = _WHOLE_NUMBER.fullmatch(word)
    return _DIGITS.get(number[1] if number else word)


def is_marked_open(row: Mapping[str, Any], resolved_columns: Sequence[str]) -> bool:
    """An open market may carry its price where the outcome will be."""
    words = (_plain(str(row[column])) for column in resolved_columns)
    return any(_WORDS.get(word, as_digit(word)) == 0 or _UNRESOLVED.fullmatch(word) for word in words)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()


def _is_a_name(value: Any) -> bool:
    return isinstance(value, str) and any(letter.isalpha() for letter in value)


def outcome_from_index(value: Any, column: str) -> int | None:
    """From the position of the correct option, counted from 0."""
    if is_empty(value):
        return None
    index = as_digit(value)
    if index is None:
        raise MartingaleError(
            f"`{column}` is {show(value)}; write 0 for the first option or 1 for the second"
        )
    return 1 - index


def answer_positions(value: Any, options: Sequence[str], labels: Sequence[str] = ()) -> dict[str, int] | None:
    """For each coding under which `value` names one of `options`, that option's position. None is no answer.

    `labels` are the file's own names for the options, such as A to D.
    """
    word = _plain(str(value))
    names, labels = [*map(_plain, options)], [*map(_plain, labels)]
    if word in labels:
        return {"name": labels.index(word)}
    if value is None or (word not in names and (is_empty(value) or _UNDECIDED.fullmatch(word))):
        return None
    found = {"name": names.index(word)} if word in names else {}
    meanings = [_WORDS.get(name) for name in names]
    if word in _WORDS and _WORDS[word] in meanings:
        found["name"] = meanings.index(_WORDS[word])
    if letter := _LETTER.fullmatch(word):
        found["letter"] = ord(letter[1]) - ord("a")
    if number := _WHOLE_NUMBER.fullmatch(word):
        found |= {"index_from_0": int(number[1]), "index_from_1": int(number[1]) - 1}
        if len(options) == 2:
            found["outcome"] = 1 - int(number[1])
    found = {coding: position for coding, position in found.items() if 0 <= position < len(options)}
    if number and not found:
        if is_withheld(value):
            return None
        raise MartingaleError(
            f"the answer is {show(value)}, but there are {len(options)} options; correct it"
        )
    return found


def is_withheld(value: Any) -> bool:
    """Data sets write -1 for an answer that they lack or hide."""
    number = _WHOLE_NUMBER.fullmatch(_plain(str(value)))
    return bool(number and number[1] == "-1")


def says_yes_or_no(value: Any) -> bool:
    return _plain(str(value)) in _WORDS


def is_yes(option: str) -> bool:
    return _WORDS.get(_plain(option)) == 1
