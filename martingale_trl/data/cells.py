"""Turn one cell of a user's file into a typed value. An empty cell is None, never a default."""

import json
import math
import re
import reprlib
import unicodedata
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from martingale_trl.data.limits import MAX_NESTING, NESTED_TOO_DEEP
from martingale_trl.errors import MartingaleError

_EMPTY = frozenset(["", "nan", "null", "none", "na", "n/a", "#n/a", "<na>", "-", "–", "—"])
_GAP_MARKS = frozenset(["NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"])
_NUMBER = re.compile(r"([-+]?(?:\d{1,40}(?:\.\d{0,400})?|\.\d{1,400})(?:e[-+]?\d{1,3})?)\s?(%?)", re.ASCII)
_decode = json.JSONDecoder().raw_decode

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
    fix = (
        "if the column holds percentages, divide it by 100 or add % signs"
        if 1 < number <= 100
        else "correct it"
    )
    raise MartingaleError(f"`{column}` is {show(value)}, but a probability lies between 0 and 1; {fix}")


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


def to_list(value: Any, column: str) -> list[Any] | None:
    """A list, or one written into a cell: `[0.2, 0.4]`, `['Yes', 'No']`, `0,2; 0,4` or `0.2 0.4`."""
    if isinstance(value, list):
        return value
    if isinstance(value, tuple):
        return list(value)
    if getattr(value, "ndim", None) == 1:
        return value.tolist()
    if is_empty(value):
        return None
    if not isinstance(value, str):
        raise MartingaleError(f"`{column}` is {show(value)}, but it must be a list")
    if isinstance(decoded := decode_json(value), list):
        return decoded
    inner = value.strip().removeprefix("[").removesuffix("]").strip()
    # "0,2 0,4" has decimal commas; in "0.2,0.4" and "Yes, No" the commas separate.
    commas = ", " if ", " in inner else None if " " in inner else ","
    separator = next((mark for mark in ";|" if mark in inner), commas)
    return [item.strip().strip("'\"") for item in inner.split(separator)]


def decode_json(text: str) -> Any:
    """The list or object that a text cell spells, or else the text itself."""
    spelled = text.strip()
    if not spelled.startswith(("[", "{")):
        return text
    try:
        value, end = _decode(spelled)
    except RecursionError:
        raise MartingaleError(NESTED_TOO_DEEP) from None
    except ValueError:
        return text
    return value if end == len(spelled) else text


def check_nesting(value: dict[str, Any] | list[Any], levels: int = MAX_NESTING) -> None:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list)):
            if levels == 0:
                raise MartingaleError(NESTED_TOO_DEEP)
            check_nesting(item, levels - 1)
