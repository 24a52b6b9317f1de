"""A server's chat completion, in any of its dialects, as an `Answer`."""

from typing import Any

from martingale_trl.backends.backend import Answer, Request
from martingale_trl.data.thinking import THINK
from martingale_trl.data.trace_text import answer_end
from martingale_trl.errors import MartingaleError

_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")
# OpenRouter's kinds and formats of reasoning that are not the model's own words.
_SUMMARIES = ("reasoning.summary", "reasoning.encrypted", "anthropic-", "google-", "openai-")


def text_answer(reply: dict[str, Any], stop_at_answer: bool) -> Answer:
    choice, counts = _choice(reply), _token_counts(reply)
    message, finish_reason = choice.get("message") or {}, choice.get("finish_reason")
    if finish_reason == "eos":
        finish_reason = "stop"
    if message.get("refusal") or finish_reason == "content_filter":
        return Answer(error=f"refusal: {message.get('refusal') or finish_reason}", **counts)
    text, thinking = _text_and_thinking(message)
    thinking = None if _is_summary(message) else thinking
    if text is None:
        return Answer(error="broken answer: its content is neither text nor parts of text", **counts)
    if finish_reason not in ("stop", "length"):
        return Answer(error=f"broken answer: finish_reason is {finish_reason!r}", retryable=True, **counts)
    if thinking and (text.strip() or finish_reason == "length"):
        is_unfinished = finish_reason == "length" and not text
        text = f"{THINK.open}\n{thinking.strip()}" + (
            "" if is_unfinished else f"\n{THINK.close}\n\n{text.lstrip()}"
        )
    if not text.strip():
        cause = (
            "cut off: the token limit came before any text" if finish_reason == "length" else "empty answer"
        )
        return Answer(error=cause, finish_reason=finish_reason, **counts)
    # Where a local backend would have stopped, so that a trace means the same on every backend.
    # Text that hit the limit with no tags may all be thinking that the chat template opened.
    if stop_at_answer and (end := answer_end(text, starts_in_thinking=finish_reason == "length")):
        text, finish_reason = text[:end], "answer"
    return Answer(text=text, finish_reason=finish_reason, **counts)


def continuation_answer(reply: dict[str, Any], request: Request) -> Answer:
    """What followed a prefill. It may be empty, since the model can end its turn at once."""
    choice, counts = _choice(reply), _token_counts(reply)
    text, reason = choice.get("message", {}).get("content") or "", choice.get("finish_reason")
    if not isinstance(text, str) or reason not in ("stop", "length"):
        return Answer(error=f"broken answer: finish_reason is {reason!r}", retryable=True, **counts)
    for stop in request.stop:
        if stop in text:
            text, reason = text.partition(stop)[0], "answer"
    return Answer(text=text, finish_reason=reason, **counts)


def next_tokens_answer(reply: dict[str, Any]) -> Answer:
    choice, counts = _choice(reply), _token_counts(reply)
    if not choice:
        return Answer(error="broken answer: it has no choice", retryable=True, **counts)
    logprobs = choice.get("logprobs") or {}
    positions = logprobs.get("content") or [
        {"top_logprobs": [{"token": token, "logprob": value} for token, value in (top or {}).items()]}
        for top in logprobs.get("top_logprobs") or ()  # The form of /completions
    ]
    if not positions and choice.get("finish_reason") != "length" and not choice["message"].get("content"):
        return Answer(error="empty answer", **counts)
    if not (positions and positions[0].get("top_logprobs")):
        raise MartingaleError("the server returns no top_logprobs: use another model, or a judge read-out")
    listed = [(entry["token"], entry["logprob"]) for entry in positions[0]["top_logprobs"]]
    return Answer(
        next_tokens=[(token, logprob) for token, logprob in listed if logprob is not None], **counts
    )


def hides_reasoning(reply: dict[str, Any]) -> bool:
    """Whether the model thought, and the service gives a summary of that or nothing."""
    message, usage = _choice(reply).get("message", {}), reply.get("usage")
    details = usage.get("completion_tokens_details") if isinstance(usage, dict) else None
    has_thought = isinstance(details, dict) and details.get("reasoning_tokens") not in (None, 0, "0")
    text, thinking = _text_and_thinking(message)
    return _is_summary(message) or (has_thought and not thinking and THINK.close not in (text or ""))


def token_ids_answer(reply: dict[str, Any]) -> Answer:
    """From `return_token_ids`, which vLLM and SGLang answer under different names."""
    choice = _choice(reply)
    prompt_ids = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
    ids = choice.get("token_ids") or choice.get("response_token_ids")
    logprobs = [token["logprob"] for token in (choice.get("logprobs") or {}).get("content") or ()]
    if not (prompt_ids and ids and len(logprobs) == len(ids)):
        return Answer(error="broken answer: it lacks token ids, or a log-prob for each")
    return Answer(prompt_ids=prompt_ids, completion_ids=ids, logprobs=logprobs)


def from_ollama(reply: dict[str, Any]) -> dict[str, Any]:
    """A reply of Ollama's own API, as a chat completion."""
    message = reply.get("message") or {}
    choice = {
        "message": message | {"reasoning": message.get("thinking")},
        "finish_reason": reply.get("done_reason"),
        "logprobs": {"content": reply.get("logprobs")},
    }
    usage = {"prompt_tokens": reply.get("prompt_eval_count"), "completion_tokens": reply.get("eval_count")}
    return {"choices": [choice], "usage": usage}


def _is_summary(message: dict[str, Any]) -> bool:
    details = [each for each in message.get("reasoning_details") or () if isinstance(each, dict)]
    return any(str(each.get(name)).startswith(_SUMMARIES) for each in details for name in ("type", "format"))


def _choice(reply: dict[str, Any]) -> dict[str, Any]:
    choices = reply.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    if isinstance(choice, dict) and isinstance(choice.get("text"), str):  # from /completions
        return {"message": {"content": choice["text"]}} | choice
    return choice if isinstance(choice, dict) and isinstance(choice.get("message"), dict) else {}


def _text_and_thinking(message: dict[str, Any]) -> tuple[str | None, str | None]:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") in _THINKING_PARTS]
    thinking = message.get("reasoning") or message.get("reasoning_content") or thoughts
    return _joined([part for part in parts if part not in thoughts]), _joined(thinking)


def _joined(content: Any) -> str | None:
    """The text of a content, a part or a list of parts. None if some of it is not text."""
    if isinstance(content, dict):
        return _joined(content.get("text", content.get(str(content.get("type")))))
    if isinstance(content, list):
        texts = [_joined(part) for part in content]
        return None if None in texts else "".join(filter(None, texts))
    return content if isinstance(content, str) else None


def _token_counts(reply: dict[str, Any]) -> dict[str, Any]:
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    counts = {
        name: str(usage.get(name)).removesuffix(".0") for name in ("prompt_tokens", "completion_tokens")
    }
    return {name: int(count) if count.isdecimal() else None for name, count in counts.items()}
