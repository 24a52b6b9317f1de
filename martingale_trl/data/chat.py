"""Read prompts and completions, which come as text or as chat messages."""

from collections.abc import Mapping
from typing import Any

from martingale_trl.data.cells import check_nesting, decode_json, is_empty, show, to_list, to_text
from martingale_trl.data.records import Message, Prompt
from martingale_trl.errors import MartingaleError

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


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
    return message | {"content": "".join(part["text"] for part in parts)}
