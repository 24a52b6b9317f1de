"""A server's chat completion, in any of its dialects, as an `Answer`."""

import math
from typing import Any

from martingale_trl.backends.backend import Answer, Request
from martingale_trl.backends.chat_template import token_text
from martingale_trl.data.thinking import THINK
from martingale_trl.data.trace_text import answer_end
from martingale_trl.errors import MartingaleError

_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")
# OpenRouter's kinds and formats of reasoning that are not the model's own words.
_SUMMARIES = ("reasoning.summary", "reasoning.encrypted", "anthropic-", "google-", "openai-")
# What services list in place of a log-prob that they do not have.
_PLACEHOLDER = -9999
# Less probability than this moves no belief by much.
NEGLIGIBLE_MASS = 0.003


def text_answer(reply: dict[str, Any], stop_at_answer: bool) -> Answer:
    choice, counts = _choice(reply), _token_counts(reply)
    message, finish_reason = choice.get("message") or {}, choice.get("finish_reason")
    if finish_reason == "eos":
        finish_reason = "stop"
    if refusal := _refusal(choice):
        return Answer(error=refusal, **counts)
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
    if refusal := _refusal(choice):
        return Answer(error=refusal, **counts)
    listed = _first_listing(choice.get("logprobs") or {})
    if not listed and choice.get("finish_reason") != "length" and not choice["message"].get("content"):
        return Answer(error="empty answer", **counts)
    if not listed:
        raise MartingaleError("the server returns no top_logprobs: use another model, or a judge read-out")
    if listed[0][0].startswith("token_id:"):
        raise MartingaleError("the server's top_logprobs are token ids: drop --return-tokens-as-token-ids")
    real = [(token_text(token), logprob) for token, logprob in listed if logprob > _PLACEHOLDER]
    # A model gives every token some chance, and all of them together a chance of 1.
    if len(real) < min(len(listed), 2) or sum(math.exp(min(logprob, 1)) for _, logprob in real) > 1.05:
        error = "broken answer: its log-probs are placeholders, not the model's. Use a judge read-out"
        return Answer(error=error, retryable=True, **counts)
    return Answer(next_tokens=real, **counts)


def has_overwritten_token(reply: dict[str, Any], asked: int) -> bool:
    """Whether a likely token's log-prob gave way to that of a rare one with the same text, such as <0x37>.

    /completions keys its list by text. The list is then short, and one entry is out of its rank's order.
    """
    logprobs = _choice(reply).get("logprobs") or {}
    if logprobs.get("content") or len(listed := _first_listing(logprobs)) >= asked:
        return False
    chances = [math.exp(logprob) for _, logprob in listed]
    if 1 - sum(chances) <= NEGLIGIBLE_MASS:
        return False
    # The sampled token comes first whatever its rank, and has its own log-prob beside the list.
    sampled = (logprobs.get("token_logprobs") or [-math.inf])[0]
    ranked = zip([1.0, *chances[1:]], chances[1:], chances[2:], strict=False)
    return math.exp(sampled) > chances[0] + NEGLIGIBLE_MASS or any(
        above > NEGLIGIBLE_MASS and chance < below for above, chance, below in ranked
    )


def first_logprobs(reply: dict[str, Any]) -> list[float]:
    return [logprob for _, logprob in _first_listing(_choice(reply).get("logprobs") or {})]


def _first_listing(logprobs: Any) -> list[tuple[str, float]]:
    try:
        if positions := logprobs.get("content"):
            pairs = [(entry["token"], entry["logprob"]) for entry in positions[0].get("top_logprobs") or ()]
        else:  # The form of /completions
            pairs = list(((logprobs.get("top_logprobs") or [None])[0] or {}).items())
        listed = [(token, float(logprob)) for token, logprob in pairs if logprob is not None]
        if all(isinstance(token, str) for token, _ in listed):
            return listed
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise MartingaleError(
        "the server's top_logprobs are not token texts with their log-probs: use another server, or a "
        "judge read-out"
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
    if isinstance(choice, dict) and str(choice.get("finish_reason")).startswith("content_filter"):
        return choice | {"message": {"refusal": choice["finish_reason"]}}  # Gemini sends no message.
    return choice if isinstance(choice, dict) and isinstance(choice.get("message"), dict) else {}


def _refusal(choice: dict[str, Any]) -> str | None:
    words = choice.get("message", {}).get("refusal")
    return f"refusal: {words}" if words else None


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
