"""What a question asks for: yes or no, one of some options, or something open. The rules are English."""

import re
from collections.abc import Iterable, Mapping
from string import ascii_lowercase
from typing import Any

from martingale_trl.data.cells import as_list, decode_json, is_empty, show, to_list
from martingale_trl.data.columns import Cells, plain_name
from martingale_trl.data.outcomes import as_digit, says_yes_or_no
from martingale_trl.errors import MartingaleError

_ONE_OPTION = re.compile(
    r"(option|opt?|choice|ans(?:wer)?|ending|sol(?:ution)?|candidate|alternative|)([a-j]|(?<=[a-z])\d)"
)
_MARK = re.compile(
    r"(?:(?<![^\s,;:|])[(\[]([a-z])[)\]]|^[ \t*-]{0,8}([a-z])[.):]|(?<=\s)([a-z])\))[ \t]", re.I | re.M
)
_BOUND = re.compile(r"""(?<![a-z])(min|max)(?:imum)?['"]?\s?[:=]\s?['"]?-?\d""")
_HEADING = re.compile(r"(?:answer )?(?:choices|options)\s{0,2}:\Z", re.I)
_ANSWER_CUE = re.compile(r"\n\s{0,8}(?:the |your |my )?(?:best |final )?answer\b[^\n]{0,80}\Z", re.I)
_LISTS_CONDITIONS = re.compile(r"\b(?:following|these|below|both|either|any|all)\b", re.I)

_ASKS_YES_OR_NO = re.compile(
    r"(?:(?:is|are|was|were|do|does|did|has|have|had|could|would|should|must)(?:n['’]t)?"
    r"|will|won['’]t|can|can['’]t|am|may(?! \d)|might|shall|true or false|yes or no)\b"
    r"(?!.{0,40}\b(?:you (?:tell|name|list|give|explain|describe)))"
    r"|(?:what|how)\b.{0,24}\b(?:probability|probable|chances?|odds|likelihood|likely)\b",
    re.I,
)
_WANTS_YES_OR_NO = re.compile(r"\b(?:yes or no|true or false)\b", re.I)
_WH_WORD = r"(?:what|which|(?!(?-i:WHO [a-z]))who|whom|whose|why|how|where|when)\b"
_ASKS_OPENLY = re.compile(
    rf"(?:(?:and|but|so|in|on|at|by|to|of|for|from|with|under|during|about|after|since|until"
    rf"|approximately|roughly|according to) ){{0,2}}{_WH_WORD}"
    r"|(?:(?:please|can you|could you) )?(?:name|list|give|tell|explain|describe|write|complete"
    r"|calculate|compute|find|solve|translate|summari[sz]e|define|identify|choose|pick|select"
    r"|evaluate|determine|simplify|convert|prove|estimate|predict) "
    r"(?!(?:of|whether|if|(?:the|its) (?:probability|chances?|likelihood|odds))\b)"
    r"|.{0,400}(?:_{3}|= ?\?)"
    r"|.{0,400}\b(?:what|whom?|where|how (?:many|much)|(?:what|which) [\w -]{1,30})\?",
    re.I,
)
_SENTENCE_BREAK = re.compile(r"(?<![A-Z.]\.)(?<!vs\.)(?<![DMSJ][rt]\.)(?<=[.!?])\s+|\n")
_BINARY_TYPES = frozenset(
    ["binary", "t/f", "tf", "true/false", "truefalse", "yes/no", "yesno", "boolean", "bool"]
)
_NUMERIC_TYPE = re.compile(r"num|.*(numeric|number|continuous|scalar|range|discrete).*|date")
_MARKET_TYPE_COLUMNS = ("markettype", "outcometype")


def is_open_ended(text: str) -> bool:
    """Whether the wording shows that yes and no are no answers, as in "Why ...?" or "Name ..."."""
    sentences = [each for each in _SENTENCE_BREAK.split(text[-2000:]) if each.strip()]
    asked = [each for each in sentences if each.rstrip(" \"”'").endswith("?")] or sentences
    parts = re.split(r"[,:;(]| [-–—] ", asked[-1])
    clauses = [part.strip(" \"“”'*") for part in parts]
    if any(map(_ASKS_YES_OR_NO.match, clauses)) or _WANTS_YES_OR_NO.search(sentences[-1]):
        return False
    # In a statement, "who" may only open a clause: "Ann, who sings, will win."
    return any(map(_ASKS_OPENLY.match, clauses if asked[-1].endswith("?") else clauses[:1]))


def options_in_text(text: str) -> tuple[str, list[str]] | None:
    """The stem and the options of a question that ends in a list marked (A), (B) and so on."""
    text = _ANSWER_CUE.sub("", text)
    marks, options = _lettered(text)
    if not marks:
        return None
    stem = _HEADING.sub("", text[: marks[0].start()].strip()).strip()
    if not stem or not all(options) or "?" in options[-1]:
        return None
    # "Will both happen? (a) ... (b) ..." lists conditions.
    if not is_open_ended(stem) and _LISTS_CONDITIONS.search(_SENTENCE_BREAK.split(stem)[-1]):
        return None
    is_apart = stem.endswith(("?", ":", ".")) or "\n" in text[len(stem) : marks[0].end()]
    return (stem, options) if is_apart else None


def _lettered(text: str) -> tuple[list[re.Match[str]], list[str]]:
    """The marks of the last list that runs (A), (B) and so on, and the text after each. It needs two."""
    marks: list[re.Match[str]] = []
    for mark in _MARK.finditer(text):
        letter = (mark[1] or mark[2] or mark[3]).lower()
        if letter == "a":
            marks = [mark]
        elif ascii_lowercase.find(letter) == len(marks):
            marks.append(mark)
    if len(marks) < 2:
        return [], []
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    options = [text[mark.end() : end].strip(" \t\n,;|") for mark, end in zip(marks, ends, strict=True)]
    return marks, [option.removesuffix(" or").removesuffix(",") for option in options]


def is_a_range(cell: Any) -> bool:
    """A question that asks for a number or a date may have its `min` and `max` where the options would be."""
    return not isinstance(cell, list) and {*_BOUND.findall(str(cell))} == {"min", "max"}


def is_a_free_answer(cell: Any) -> bool:
    """Whether a right answer, or the first of a list of them, is something other than yes or no."""
    listed = as_list(cell)
    answer = next(iter(listed), None) if isinstance(listed, list) else cell
    if is_empty(answer):
        return False
    return as_digit(answer) is None and not says_yes_or_no(re.split(r"[\s,;!]", str(answer).strip())[0])


def type_columns(rows: Iterable[Any]) -> set[str]:
    """Those that say which questions are binary. Under a name such as `type`, some row must show that."""
    return {
        column
        for row in rows
        if isinstance(row, Mapping)
        for column, cell in row.items()
        if str(column).lower().endswith(("type", "kind", "format"))
        and (plain_name(column) in _MARKET_TYPE_COLUMNS or plain_name(cell) in _BINARY_TYPES)
    }


def is_of_another_type(row: Cells, columns: list[str], has_options: bool, is_answered: bool) -> bool:
    if is_answered:  # With yes or no, so `type` may only sort the binary questions.
        columns = [column for column in columns if plain_name(column) in _MARKET_TYPE_COLUMNS]
    kinds = {plain_name(row[column] or "binary") for column in columns} - _BINARY_TYPES - {"normal"}
    return any(map(_NUMERIC_TYPE.fullmatch, kinds)) if has_options else bool(kinds)


def option_columns(columns: list[str]) -> list[str]:
    """Options that each have a column: A to D, option1 and option2, choice_a and choice_b."""
    matches = {column: match for column in columns if (match := _ONE_OPTION.fullmatch(plain_name(column)))}
    for stem in dict.fromkeys(match[1] for match in matches.values()):
        marked = {match[2]: column for column, match in matches.items() if match[1] == stem}
        marks = "".join(sorted(marked))
        if len(marks) > 1 and any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789")):
            return [marked[mark] for mark in marks]
    return []


def to_options(value: Any, column: str) -> tuple[list[Any], list[str]] | None:
    """The options and their labels: a list, `{"A": ..., "B": ...}`, or `{"label": [...], "text": [...]}`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = decode_json(value)
        if isinstance(value, str):
            raise MartingaleError(f"`{column}` is {show(value)}; write it as JSON, with double quotes")
    if isinstance(value, Mapping):
        return _labelled_options(value, column)
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return _options_in_one_cell(value, column)
    listed = to_list(value, column)
    if listed and all(isinstance(item, Mapping) and "text" in item for item in listed):
        return [item["text"] for item in listed], [str(item.get("label")) for item in listed]
    return (listed, []) if listed else None


def _labelled_options(value: Mapping[str, Any], column: str) -> tuple[list[Any], list[str]]:
    if "text" in value:
        labels = to_list(value.get("label"), column) or ()
        return to_list(value["text"], column) or [], list(map(str, labels))
    given = {str(label): option for label, option in value.items() if option is not None}
    if not all(
        re.fullmatch(r"\(?(?:[a-z]|\d{1,2})[.)]?", name) or _ONE_OPTION.fullmatch(name)
        for name in map(plain_name, given)
    ):
        raise MartingaleError(
            f"`{column}` is {show(value)}, whose keys are no labels such as A and B, so its values are no "
            "options; give a list of options, and remove questions that ask for a number or a date"
        )
    return [*given.values()], [*given]


def _options_in_one_cell(cell: str, column: str) -> tuple[list[Any], list[str]] | None:
    marks, texts = _lettered(cell.strip())
    if marks and marks[0].start() == 0 and len(marks) == len(_MARK.findall(cell)) and all(texts):
        # The marks stay, since an answer may repeat them and stored runs know the options with them.
        options = [f"{mark[0]}{text}".strip() for mark, text in zip(marks, texts, strict=True)]
        return options, [*ascii_lowercase[: len(options)]]
    if "\n" in cell.strip():
        listed = [line for line in cell.splitlines() if line.strip()]
    elif len(cell.split()) > 2 and not re.search("[,;|]", cell):
        raise MartingaleError(f"`{column}` is {show(cell)}; put a semicolon between the options")
    else:
        listed = to_list(cell, column) or []
    marked = [bool(re.match(r"\s*\(?(?:[a-z]|\d{1,2})[.)]\s", option, re.I)) for option in listed]
    if sum(marked) > 1 and not all(marked):
        raise MartingaleError(
            f"`{column}` is {show(cell)}, in which the separator also stands inside an option; put a "
            "semicolon between the options, or write them as a JSON list"
        )
    return (listed, []) if listed else None
