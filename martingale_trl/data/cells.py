"""Turn one cell of a user's file into a typed value. An empty cell is None, never a default."""

import ast
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from martingale_trl.data.file_format import FormatNeeded
from martingale_trl.data.records import Message, Prompt
from martingale_trl.errors import MartingaleError

Reader = Callable[[Any, str], Any]
"""Takes a cell and its column's name."""

MAX_NESTING = 32
"""Levels of lists and objects inside one cell."""
NESTED_TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels; flatten or remove them"

_EMPTY = frozenset(["", "nan", "null", "none", "na", "n/a", "#n/a", "<na>", "-", "–", "—"])
_GAP_MARKS = frozenset(
    ["NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "n/a", "-", "–", "—"]
)
_NUMBER = re.compile(r"([-+]?(?:\d{1,40}(?:\.\d{0,400})?|\.\d{1,400})(?:e[-+]?\d{1,3})?)\s?(%?)", re.ASCII)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_QUOTED_ITEMS = re.compile(rf"(?:(?:{_QUOTED.pattern})[,\s]*+)++")
_FRACTION = re.compile(r"-?0[.,]\d+")
_FALSE = ("false", "no", "0", "0.0")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

show = reprlib.repr
"""A value for an error message, cut short."""


def is_empty(value: Any) -> bool:
    if value is None:
        return True
    if isinstance(value, str):
        return value.strip().lower() in _EMPTY
    if isinstance(value, dict):
        return not value
    return isinstance(value, Real) and value != value


def to_number(value: Any, column: str) -> float | None:
    """Also reads decimal commas and percent signs. No column of ours is large enough to group thousands."""
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, str):
        spelled = unicodedata.normalize("NFKC", value).strip().lower().replace(",", ".").replace("−", "-")
        if match := _NUMBER.fullmatch(spelled):
            value = Decimal(match[1]).scaleb(-2 if match[2] else 0)
    if is_empty(value):
        return None
    if isinstance(value, (Decimal, Real)) and not isinstance(value, bool):
        with suppress(OverflowError):
            if math.isfinite(number := float(value)):
                return number
    raise MartingaleError(f"`{column}` is {show(value)}, which is not a number; correct it or leave it empty")


def to_probability(value: Any, column: str) -> float | None:
    # Nearly every cell is a plain number, and a file may hold millions.
    if type(value) is float and 0.0 <= value <= 1.0:
        return value
    if type(value) is str and value[:2] in ("0.", "0,") and value[2:].isdecimal():
        return float(value.replace(",", "."))
    number = to_number(value, column)
    if number is None or 0 <= number <= 1:
        return number
    cause = f"`{column}` is {show(value)}, but a probability lies between 0 and 1"
    if 1 < number <= 100:
        raise FormatNeeded(
            f"{cause}; if the column holds percentages, divide it by 100 or say so with --belief_scale"
        )
    raise MartingaleError(f"{cause}; correct it")


def to_percent(value: Any, column: str, lowest: float = 0.0) -> float | None:
    """From a scale of 0 to 100, on which 1 is 1%. A percent sign changes nothing."""
    number = to_number(value, column)
    if number is not None and not str(value).strip().endswith(("%", "％")):
        number = float(Decimal(repr(number)).scaleb(-2))  # so that 7 is the same float as 0.07
    if number is None or lowest <= number <= 1:
        return number
    raise MartingaleError(f"`{column}` is {show(value)}, but a percentage lies between 0 and 100; correct it")


def to_beliefs(value: Any, column: str, to_belief: Reader = to_probability) -> list[float | None] | None:
    return [to_belief(item, column) for item in to_list(value, column) or ()] or None


def to_text(value: Any, column: str) -> str | None:
    if isinstance(value, str):
        return value
    if is_empty(value):
        return None
    if isinstance(value, Real):
        return str(value)
    raise MartingaleError(f"`{column}` is {show(value)}, but it must be text")


def to_name(value: Any, column: str) -> str | None:
    """An id or a label. 7, 7.0 and " 7" are one name, since tools retype such columns."""
    if type(value) is str:
        return value.strip() or None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return to_text(value, column)


def to_id(value: Any, column: str) -> str | None:
    """As `to_name`, but the marks that R and pandas write for a gap do not join rows into one question."""
    name = value.strip() if type(value) is str else to_name(value, column)
    return None if not name or name in _GAP_MARKS else name


def as_list(value: Any) -> Any:
    """A list, also from JSON or as Python prints one. Any other cell, such as `[1] A source`, stays."""
    if isinstance(value, tuple):
        return list(value)
    if getattr(value, "ndim", None) == 1:
        return value.tolist()
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    decoded = decode_json(value)
    return decoded if isinstance(decoded, list) else _printed_texts(value) or value


def to_list(value: Any, column: str) -> list[Any] | None:
    """A list, or one written into a cell: `[0.2, 0.4]`, `['Yes', 'No']`, `0,2; 0,4` or `0.2 0.4`."""
    if isinstance(value := as_list(value), list):
        return value
    if is_empty(value):
        return None
    if not isinstance(value, str):
        raise MartingaleError(f"`{column}` is {show(value)}, but it must be a list")
    if texts := _printed_texts(value):
        return texts
    inner = value.strip().removeprefix("[").removesuffix("]").strip()
    # "0,2 0,4" has decimal commas; in "0.2,0.4" and "New York,Rome" the commas separate.
    has_spaced_numbers = " " in inner and ("," not in inner or re.search(r"\d,\d", inner))
    commas = ", " if ", " in inner else None if has_spaced_numbers else ","
    separator = next((mark for mark in ";|" if mark in inner), commas)
    return [item.strip().strip("'\"") for item in inner.split(separator)]


def _printed_texts(cell: str) -> list[str] | None:
    """A list of texts as Python or NumPy prints it. They may hold commas."""
    inner = cell.strip().removeprefix("[").removesuffix("]").strip()
    if _QUOTED_ITEMS.fullmatch(inner):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in _QUOTED.findall(inner)]
    return None


def to_error(value: Any, column: str) -> str | None:
    spelled = str(value).strip().lower()
    if is_empty(value) or spelled in (*_FALSE, "[]"):
        return None
    if _FRACTION.fullmatch(spelled):
        raise MartingaleError(
            f"`{column}` is {show(value)}, but that column says why a row failed; rename it"
        )
    if isinstance(value, Mapping):
        return f"error: {value.get('message', value)}"
    return value if isinstance(value, str) else f"error: {value}"


def _checked(read: Reader, fits: Callable[[Any], bool], wanted: str) -> Reader:
    """`read`, for a column that takes only some of its values."""

    def read_and_check(value: Any, column: str) -> Any:
        result = read(value, column)
        if result not in (None, []) and not fits(result):
            raise MartingaleError(f"`{column}` is {show(value)}, but it must hold {wanted}")
        return result

    return read_and_check


def _to_whole(value: Any, column: str) -> float | None:
    number = to_number(value, column)
    return int(number) if number is not None and number.is_integer() else number


def _to_belief_lists(value: Any, column: str) -> list[Any] | None:
    return [to_probabilities(item, column) or [] for item in to_list(value, column) or ()] or None


def _are_distributions(rows: list[list[float]]) -> bool:
    return all(len(row) == len(rows[0]) and abs(sum(row) - 1) <= 0.02 for row in rows)


def _are_ids(items: list[Any]) -> bool:
    return set(map(type, items)) == {int} and min(items) >= 0


def _is_span(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and _are_ids([*item]) and item[0] <= item[1]


to_token_ids = _checked(to_list, _are_ids, "token ids, which are whole numbers from 0 up")
to_logprobs = _checked(to_list, lambda items: {*map(type, items)} <= {float, int}, "a number for each token")
to_mask = _checked(to_list, lambda items: all(item in (0, 1) for item in items), "0 or 1 for each token")
to_spans = _checked(to_list, lambda items: all(map(_is_span, items)), "[start, end] pairs")
to_side = _checked(_to_whole, lambda side: side in (0, 1), "1 for the first option or 0 for the second")
to_position = _checked(_to_whole, lambda at: _are_ids([at]), "an option's position, counted from 0")
to_temperature = _checked(to_number, lambda number: number >= 0, "a temperature, which is 0 or more")
to_probabilities = _checked(to_beliefs, lambda numbers: None not in numbers, "probabilities with no gap")
to_distributions = _checked(_to_belief_lists, _are_distributions, "lists of one length that each sum to 1")


def to_flag(value: Any, column: str) -> bool:
    spelled = str(value).strip().lower()
    if spelled in ("true", "yes", "1", "1.0"):
        return True
    if is_empty(value) or spelled in _FALSE:
        return False
    raise MartingaleError(f"`{column}` is {show(value)}, but it must be true or false")


def to_prompt(value: Any, column: str) -> Prompt | None:
    if isinstance(value, str):
        # A table can hold messages only as JSON text.
        decoded = decode_json(value) if value.startswith("[{") else None
        if not (isinstance(decoded, list) and all(map(_is_message, decoded))):
            return value
        value = decoded
    messages = to_list(value, column)
    return [_to_message(message, column) for message in messages] if messages else None


def to_completion(value: Any, column: str) -> str | None:
    """The text that the model wrote. Reasoning kept beside the content goes back between its think tags."""
    if isinstance(value, str) or is_empty(value) or isinstance(value, int | float):
        return to_text(value, column)
    messages = to_prompt([value] if isinstance(value, Mapping) else value, column)
    if not isinstance(messages, list):
        return messages
    message = messages[0]
    if len(messages) > 1 or message["role"] != "assistant" or message.get("tool_calls"):
        raise MartingaleError(
            f"`{column}` must be text, or one assistant message without tool calls; "
            "move earlier turns into `prompt`"
        )
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    return f"<think>\n{reasoning}\n</think>\n\n{message['content']}" if reasoning else message["content"]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and "content" in value


def _to_message(value: Any, column: str) -> Message:
    if not _is_message(value):
        raise MartingaleError(f"`{column}` holds {show(value)}, but a message needs `role` and `content`")
    # Arrow gives every message the keys of all the others, with nulls.
    message = {key: item for key, item in value.items() if item is not None}
    check_nesting(message)
    content = message.get("content", "")
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise MartingaleError(f"`{column}` has a message with the content {show(content)}; only text is read")
    return {"role": message["role"]} | message | {"content": "".join(part["text"] for part in parts)}


def decode_json(value: Any) -> Any:
    """The list or object that a text cell spells, or else the cell itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value.strip())
    except RecursionError:
        raise MartingaleError(NESTED_TOO_DEEP) from None
    except ValueError:
        return value


def check_nesting(value: dict[str, Any] | list[Any], levels: int = MAX_NESTING) -> None:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list)):
            if levels == 0:
                raise MartingaleError(NESTED_TOO_DEEP)
            check_nesting(item, levels - 1)
