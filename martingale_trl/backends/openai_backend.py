"""Sampling from any OpenAI-compatible server: vLLM, SGLang, llama.cpp, Ollama or a hosted service."""

import json
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

from martingale_trl.backends.backend import (
    LONG_NEXT_TOKEN_COUNT,
    NEXT_TOKEN_COUNT,
    Answer,
    JudgeSettings,
    Request,
    SamplingSettings,
    wanted_among_likeliest,
)
from martingale_trl.backends.chat_replies import (
    continuation_answer,
    from_ollama,
    hides_reasoning,
    next_tokens_answer,
    text_answer,
    token_ids_answer,
)
from martingale_trl.backends.http_client import HttpClient, Item, Rejected, RowFailure, as_they_finish
from martingale_trl.backends.served_models import ServedModel, find_served_model
from martingale_trl.data.fingerprints import fingerprint, source_fingerprint
from martingale_trl.data.records import Message, Record
from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)

# This many requests in a row that ran out of retries mean that the server is down.
_FAILURES_TO_STOP = 8
# With more probability than this outside a short list of tokens, the long one is asked for.
_MOST_UNLISTED = 0.003
_REFUSES_SAMPLING = re.compile(r"(?=.*(temperature|top_p))(?=.*(support|deprecated|cannot both))")
_CHAT = "/chat/completions"
CHECK_MESSAGES: list[Message] = [{"role": "user", "content": "Say OK."}]
_OLLAMA_NEUTRAL = {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_CHAT_FIELDS = ("messages", "top_logprobs", "chat_template_kwargs")
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
# Records store these, so they are set in one place only.
_OURS = {
    "model",
    "messages",
    "temperature",
    "top_p",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "n",
    "stream",
}


class OpenAIBackend:
    """`batch_size` requests are under way at once. `adapter` is a folder that the server is asked to load.

    `extra_body` adds fields to every request; a field set to None is left out. `timeout` is in seconds.
    """

    keeping_prefixes = nullcontext  # A server keeps them by itself.

    def __init__(
        self,
        model: str,
        *,
        base_url: str,
        adapter: str | None = None,
        api_key_env: str | None = None,
        batch_size: int = 16,
        timeout: float = 600,
        max_retries: int = 6,
        extra_body: dict[str, Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if batch_size < 1:
            raise MartingaleError(f"batch_size is {batch_size}: give 1 or more")
        self._extra_body = dict(extra_body or {})
        if chat_template_kwargs:
            given = self._extra_body.get("chat_template_kwargs") or {}
            self._extra_body["chat_template_kwargs"] = given | chat_template_kwargs
        for name, value in self._extra_body.items():
            if name in _OURS and (name, value) != ("seed", None):
                raise MartingaleError(f"extra_body may not set {name}: the sampling settings decide it")
        self._client = HttpClient(base_url, api_key_env, timeout, max_retries)
        self._model, self._batch_size = model, batch_size
        self.adapter = (
            None if adapter is None else str(Path(adapter).resolve() if Path(adapter).exists() else adapter)
        )
        self._limit_field = "max_tokens"
        self._fixed_sampling = self._is_ollama = False
        self._lists_long = self._takes_seed = True
        self._warn_once = cache(logger.warning)
        self._rendered = lru_cache(maxsize=4096)(self._render)
        self.prefix_room: float = 16 * batch_size  # Enough to keep it busy, and few enough for its cache.

    def identity(self) -> dict[str, Any]:
        return {
            "backend": "openai",
            "base_url": self._client.base_url,
            "model": self._model,
            "adapter": self.adapter and source_fingerprint(self.adapter),
            "extra_body": fingerprint(self._extra_body),  # It may hold a key.
        }

    def check(self) -> ServedModel:
        """Find the model and load the adapter. A hosted service gets one request for a few tokens.

        Its list of models shows little: some are public, some refuse a good key, and some lack aliases.
        """
        served = self._served()
        if not served.is_self_hosted:
            try:
                self._complete(
                    served, Request(CHECK_MESSAGES), SamplingSettings(1, 1, 16), {}, threading.Event()
                )
            except RowFailure as failure:
                if failure.retryable:
                    raise self._unanswered(failure) from None
        return served

    def can_prefill(self) -> bool:
        return self._served().engine is not None

    def turn_opening(self, messages: list[Message]) -> str:
        served = self._served()
        try:
            return "" if served.engine == "sglang" else self._rendered(served.engine, json.dumps(messages))
        except RowFailure as failure:
            if failure.retryable:
                raise self._unanswered(failure) from None
            return ""

    def turn_lead_in(self) -> str:
        return ""

    def encode(self, text: str, users: Sequence[str] = ()) -> list[int] | None:
        return None

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        served = self._served()

        def ask(request: Request, stop: threading.Event) -> Answer:
            if request.prefill:
                fields = {"stop": list(request.stop) or None}
                return continuation_answer(self._complete(served, request, settings, fields, stop), request)
            reply = self._complete(served, request, settings, {}, stop)
            if hides_reasoning(reply) and not isinstance(settings, JudgeSettings):
                self._warn_once(
                    f"{self._model} hides its reasoning, so traces hold only its reply, and a prior in a "
                    "reply comes after some thought. Use the guided read-out, which asks for the prior apart."
                )
            return text_answer(reply, settings.stop_at_answer)

        yield from self._run(ask, requests)

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        served = self._served()
        settings = SamplingSettings(temperature=1, top_p=1, max_new_tokens=1)

        def listing(request: Request, count: int, stop: threading.Event) -> Answer:
            fields: dict[str, Any] = {"logprobs": True, "top_logprobs": count}
            if served.is_self_hosted and request.is_plain:
                fields["chat_template_kwargs"] = {"enable_thinking": False}
            answer = next_tokens_answer(self._complete(served, request, settings, fields, stop))
            if not (request.wanted and answer.next_tokens):
                return answer
            wanted = wanted_among_likeliest(answer.next_tokens, request)
            return replace(answer, next_tokens=wanted.next_tokens, unlisted=wanted.unlisted)

        def ask(request: Request, stop: threading.Event) -> Answer:
            answer = listing(request, NEXT_TOKEN_COUNT, stop)
            if answer.unlisted and answer.unlisted[0] > _MOST_UNLISTED and self._lists_long:
                try:
                    return listing(request, LONG_NEXT_TOKEN_COUNT, stop)
                except Rejected as rejection:
                    if "logprob" not in rejection.detail.lower():
                        raise
                    self._lists_long = False  # The read-out judges whether the short list will do.
            return answer

        yield from self._run(ask, requests)

    def sample_with_logprobs(self, records: Sequence[Record]) -> list[Record]:
        """A short sample for each prompt, whose token ids and log-probs show the server's weights."""
        served = self._served()
        if served.engine not in ("vllm", "sglang"):
            return []
        # At temperature 1 and top-p 1, it does not matter at which step the server takes its log-probs.
        settings, fields = SamplingSettings(1, 1, 64), {"logprobs": True, "return_token_ids": True}

        def ask(request: Request, stop: threading.Event) -> Answer:
            try:
                return token_ids_answer(self._complete(served, request, settings, fields, stop))
            except Rejected as rejection:
                return Answer(error=rejection.detail)

        requests = [Request(cast(list[Message], record.prompt), record.id) for record in records]
        answers = dict(self._run(ask, requests))
        sampled = []
        for index, record in enumerate(records):
            if (answer := answers[index]).retryable:
                raise self._unanswered(answer.error)
            if answer.error:
                self._warn_once(f"{self._client.base_url} gave no log-probs to check it by ({answer.error}).")
                continue
            blank = Record(record.id, record.question_id, error="not read", temperature=1.0, top_p=1.0)
            ids = {"prompt_ids": answer.prompt_ids, "completion_ids": answer.completion_ids}
            sampled.append(replace(blank, logprobs=answer.logprobs, **ids))  # type: ignore[arg-type]
        return sampled

    def _served(self) -> ServedModel:
        """Asked anew for each job, since a server that was restarted has lost the adapter."""
        return find_served_model(self._client, self._model, self.adapter)

    def _unanswered(self, cause: object) -> MartingaleError:
        return MartingaleError(f"{self._client.base_url}: {cause}. Check the server.")

    def _run(
        self, ask: Callable[[Item, threading.Event], Answer], items: Sequence[Item]
    ) -> Iterator[tuple[int, Answer]]:
        failures_in_a_row, lock = 0, threading.Lock()

        def answer(item: Item, stop: threading.Event) -> Answer:
            nonlocal failures_in_a_row
            try:
                result = ask(item, stop)
            except RowFailure as failure:
                result = Answer(error=str(failure), retryable=failure.retryable)
            with lock:
                failures_in_a_row = failures_in_a_row + 1 if result.retryable else 0
                if failures_in_a_row >= _FAILURES_TO_STOP:
                    raise MartingaleError(
                        f"{self._client.base_url}: {_FAILURES_TO_STOP} requests in a row failed "
                        f"({result.error}). Check the server, then run again: finished calls are kept."
                    )
            return result

        return as_they_finish(answer, items, self._batch_size)

    def _complete(
        self,
        served: ServedModel,
        request: Request,
        settings: SamplingSettings,
        fields: dict[str, Any],
        stop: threading.Event,
    ) -> dict[str, Any]:
        """One chat completion, in the dialect that this server takes."""
        seed = request.seed(settings) if self._takes_seed else None
        body: dict[str, Any] = {"model": served.name, "messages": request.messages, "seed": seed}
        body |= served.neutral_sampling | fields | {self._limit_field: settings.token_limit}
        if not (self._fixed_sampling and _may_leave_out(settings)):
            # Top-p does nothing to a greedy draw, and some services refuse the two together.
            body |= {
                "temperature": settings.temperature,
                "top_p": settings.top_p if settings.temperature else None,
            }
        body = {name: value for name, value in (body | self._extra_body).items() if value is not None}
        if self._is_ollama:
            return self._ask_ollama(body, stop)
        try:
            path, sent = self._route(served, request, body)
            reply = self._client.request(path, sent, stop)
            if reply.get("system_fingerprint") != "fp_ollama":
                return reply
            self._is_ollama = True
        except Rejected as rejection:
            detail = rejection.detail.lower() if rejection.status in (400, 422) else ""
            refuses_sampling = _REFUSES_SAMPLING.match(detail)
            if "max_tokens" in body and "max_completion_tokens" in detail and "support" in detail:
                self._limit_field = "max_completion_tokens"
            elif refuses_sampling and "temperature" in body and _may_leave_out(settings):
                if settings.temperature == 0:
                    self._warn_once(
                        f"{self._model} takes no temperature, so its readings are not deterministic"
                    )
                self._fixed_sampling = True
            elif "seed" in body and re.search(r"\bseed\b", detail) and not refuses_sampling:
                self._warn_once(f"{self._model} takes no seed, so its samples cannot be drawn again")
                self._takes_seed = False
            elif refuses_sampling:
                raise MartingaleError(
                    f"{self._model} refuses the sampling settings: {rejection.detail}. "
                    "Set temperature and top_p to 1."
                ) from None
            else:
                raise
        return self._complete(served, request, settings, fields, stop)

    def _ask_ollama(self, body: dict[str, Any], stop: threading.Event) -> dict[str, Any]:
        """Through its own API. Its OpenAI one adds a top-k and a penalty, and cuts prompts in silence."""
        options = _OLLAMA_NEUTRAL | {"top_p": 1, "num_predict": body["max_tokens"]}
        options |= {name: body[name] for name in ("temperature", "top_p", "seed") if name in body}
        sent = {"stream": False, "truncate": False, "shift": False} | body
        sent["options"] = options | body.get("options", {})
        if effort := body.get("reasoning_effort"):
            sent["think"] = effort != "none" and effort
        try:
            return from_ollama(self._client.request(f"{self._client.root_url}/api/chat", sent, stop))
        except Rejected as rejection:
            raise MartingaleError(
                f"{rejection} An Ollama server must be reached at its own address."
            ) from None

    def _route(self, served: ServedModel, request: Request, body: dict[str, Any]) -> tuple[str, Any]:
        """The path and body, which depend on the server where a prefill or a `prompt` must be continued."""
        if not (request.prefill or "prompt" in body):
            return _CHAT, body
        if served.engine == "sglang":  # It appends the turn's text to the rendered prompt itself.
            turn = {"role": "assistant", "content": request.prefill}
            raw = {"continue_final_message": True, "separate_reasoning": False, "skip_special_tokens": False}
            return _CHAT, body | raw | {"messages": [*request.messages, turn]}
        if "prompt" not in body:  # As a chat message, a turn that opens the thinking would be rewritten.
            body = body | {
                "prompt": self._rendered(served.engine, json.dumps(request.messages)) + request.prefill
            }
        kept = {name: value for name, value in body.items() if name not in _CHAT_FIELDS}
        if "top_logprobs" in body:
            kept["logprobs"] = body["top_logprobs"]
        if served.engine == "vllm":
            kept |= {"add_special_tokens": False, "skip_special_tokens": False}
            kept["spaces_between_special_tokens"] = False
        return "/completions", kept

    def _render(self, engine: str | None, messages: str) -> str:
        """The prompt that the server's own chat template makes of these messages, which are JSON."""
        root, never = self._client.root_url, threading.Event()
        body = {"model": self._model, "messages": json.loads(messages), "add_generation_prompt": True}
        body |= {name: value for name, value in self._extra_body.items() if name in _TEMPLATE_FIELDS}
        if engine == "llamacpp":
            return self._client.request(f"{root}/apply-template", body, never)["prompt"]
        tokens = self._client.request(f"{root}/tokenize", body, never)["tokens"]
        body = {"model": self._model, "tokens": tokens}
        return self._client.request(f"{root}/detokenize", body, never)["prompt"]


def _may_leave_out(settings: SamplingSettings) -> bool:
    """For a judge, or where they are the service's own anyway: a record's temperature is never false."""
    return isinstance(settings, JudgeSettings) or settings.temperature == settings.top_p == 1


BACKEND = OpenAIBackend
