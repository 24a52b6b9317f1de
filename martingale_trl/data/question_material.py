"""What a model is shown beside a question: passages, and an earlier conversation."""

from typing import Any

from martingale_trl.data.cells import as_list, is_empty, show, to_prompt
from martingale_trl.data.columns import Cells, Columns, plain_name, read_field
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.records import PASSAGE_COLUMNS, Message, Question
from martingale_trl.errors import MartingaleError

MATERIAL_COLUMNS = (*PASSAGE_COLUMNS, "messages")
MAX_QUESTION_CHARS = 1_000_000
"""Of a question with all that is shown beside it: about 250,000 tokens. Far more aborts a tokenizer."""

_ROLES = ("system", "user", "assistant")


def named_material(columns: Columns, file_format: QuestionFormat) -> dict[str, list[str]]:
    """The columns that the user named, by what they hold. A name of '' has none."""
    names = {field: getattr(file_format, f"{field}_column") for field in MATERIAL_COLUMNS}
    return {field: columns.claim_named(name) for field, name in names.items() if name is not None}


def with_material(metadata: dict[str, Any], row: Cells, named: dict[str, list[str]]) -> dict[str, Any]:
    """The metadata, with the passages and the conversation checked and under their plain names."""
    keys = Columns(metadata)
    found = {field: keys.find(field) for field in MATERIAL_COLUMNS}
    result = dict(metadata)
    for field, spellings in found.items():
        reader = _to_messages if field == "messages" else _to_passages
        if field in named:
            result |= {f"unused_{key}": result.pop(key) for key in spellings}
            value = read_field(row, named[field], reader)
        elif field == "evidence" and sum(map(len, found.values())) == len(spellings) == 1 and not named:
            # Stored runs know their questions by a hash, which covers this column's spelling and its gaps.
            result[spellings[0]] = as_list(metadata[spellings[0]])
            continue
        else:
            value = read_field({key: result.pop(key) for key in spellings}, spellings, reader)
        if value:
            result[field] = value
    return result


def without_last_question(metadata: dict[str, Any], text: str) -> tuple[str, dict[str, Any]]:
    """A conversation's closing user message is the question, if the row has no other or the same one."""
    messages = metadata.get("messages")
    if not messages or messages[-1]["role"] != "user" or text not in ("", messages[-1]["content"].strip()):
        return text, metadata
    others = {key: value for key, value in metadata.items() if key != "messages"}
    return messages[-1]["content"].strip(), others | ({"messages": messages[:-1]} if messages[:-1] else {})


def material_of(question: Question) -> list[Any]:
    """All of it, in a form that tells one question's from another's."""
    evidence = [value for key, value in question.metadata.items() if plain_name(key) == "evidence"]
    others = [key for key in MATERIAL_COLUMNS if key != "evidence" and key in question.metadata]
    return evidence + [{key: question.metadata[key]} for key in others]


def check_length(question: Question, options: list[str]) -> None:
    length = _chars([question.text, question.background, options, material_of(question)])
    if length > MAX_QUESTION_CHARS:
        raise MartingaleError(
            f"the question has {length:,} characters with its background, options, passages and messages, "
            f"and the limit is {MAX_QUESTION_CHARS:,}; shorten it or remove the row"
        )


def _chars(value: Any) -> int:
    if isinstance(value, dict):
        return _chars(list(value.values()))
    if isinstance(value, list):
        return sum(map(_chars, value))
    return len(value) if isinstance(value, str) else 0


def _to_passages(value: Any, column: str) -> str | list[str] | None:
    value = as_list(value)
    passages = [each for each in (value if isinstance(value, list) else [value]) if not is_empty(each)]
    if not all(isinstance(each, str) for each in passages):
        raise MartingaleError(
            f"`{column}` is {show(value)}, but the model is shown it, so it must be text or a list of texts; "
            "rewrite or rename the column"
        )
    if not passages:
        return None
    return passages if isinstance(value, list) else value


def _to_messages(value: Any, column: str) -> list[Message] | None:
    value = as_list(value)
    if is_empty(value):
        return None
    if not isinstance(value, list):
        raise MartingaleError(
            f"`{column}` is {show(value)}, but it must be a JSON list of messages with `role` and `content`; "
            "if it is no conversation, set --messages_column ''"
        )
    messages: Any = to_prompt(value, column) or []
    for position, message in enumerate(messages):
        if message["role"] not in _ROLES or (position > 0 and message["role"] == "system"):
            raise MartingaleError(
                f"message {position + 1} of `{column}` has the role {show(message['role'])}; use `user` and "
                "`assistant`, and `system` only for the first"
            )
        if not message["content"].strip():
            raise MartingaleError(f"message {position + 1} of `{column}` has no text; remove it")
    return messages or None
