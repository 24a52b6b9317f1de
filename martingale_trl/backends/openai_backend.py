"""Sampling from any OpenAI-compatible server: vLLM, SGLang, llama.cpp, Ollama or a hosted service."""

import copy
import logging
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

from martingale_trl.backends.adapters import adapter_base, has_tokenizer, refuse_if_ignored, saved_template
from martingale_trl.backends.backend import (
    NEXT_TOKEN_COUNT,
    SLOT_DIGITS,
    Answer,
    JudgeSettings,
    Request,
    SamplingSettings,
    wanted_among_likeliest,
)
from martingale_trl.backends.chat_replies import (
    NEGLIGIBLE_MASS,
    continuation_answer,
    first_logprobs,
    from_ollama,
    has_overwritten_token,
    hides_reasoning,
    next_tokens_answer,
    text_answer,
    token_ids_answer,
)
from martingale_trl.backends.chat_template import BRACKETED, CONVERSATION, THINKING_MARKS
from martingale_trl.backends.chat_tokenizer import load_tokenizer
from martingale_trl.backends.http_client import HttpClient, Rejected, RowFailure, as_they_finish
from martingale_trl.backends.served_models import ServedModel, Server
from martingale_trl.data.fingerprints import fingerprint, source_fingerprint
from martingale_trl.data.records import Message, Record
from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)

ONE_TOKEN = SamplingSettings(temperature=1, top_p=1, max_new_tokens=1)
# Room for every number of up to three digits, each of which is one token in some vocabularies.
_LONG_NEXT_TOKEN_COUNT = 1200
_REFUSES_SAMPLING = re.compile(r"(?=.*(temperature|top_p))(?=.*(support|deprecated|cannot both))")
_SPECIAL_TOKEN = (
    "special token in the text: the server would read {mark} in {text!r} as one. Take it out, or use the "
    "vllm_server or transformers backend, which keep it as text"
)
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


@dataclass
class _Dialect:
    """What a service takes, as its refusals have shown."""

    limit_field: str = "max_tokens"
    most_listed: int = _LONG_NEXT_TOKEN_COUNT
    takes_seed: bool = True
    takes_top_p_of_one: bool = True
    takes_sampling: bool = True
    is_ollama: bool = False


@dataclass(eq=False, repr=False)
class OpenAIBackend:
    """`batch_size` requests are under way at once. `adapter` is a folder that the server is asked to load.

    `extra_body` adds fields to every request; a field set to None is left out. `timeout` is in seconds.
    """

    model: str
    _: KW_ONLY
    base_url: str
    adapter: str | None = None
    api_key_env: str | None = None
    batch_size: int = 16
    timeout: float = 600
    max_retries: int = 6
    extra_body: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    keeping_prefixes = nullcontext  # A server keeps them by itself.

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise MartingaleError(f"batch_size is {self.batch_size}: give 1 or more")
        body = self._extra_body = dict(self.extra_body or {})
        for name, value in body.items():
            if name in _OURS and (name, value) != ("seed", None):
                raise MartingaleError(f"extra_body may not set {name}: the sampling settings decide it")
        if self.chat_template_kwargs:
            body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | self.chat_template_kwargs
        self._client = HttpClient(
            self.base_url, self.api_key_env, self.timeout, self.max_retries, self.batch_size, body
        )
        self._server = Server(self._client, self.model, {k: body[k] for k in _TEMPLATE_FIELDS if k in body})
        self.adapter = _as_the_server_sees(self.adapter)
        self._dialect = _Dialect()
        self._warn_once = cache(logger.warning)
        self.parallel_calls = self.batch_size
        self.prefix_room: float = 16 * self.batch_size  # Enough to keep it busy, and few enough to cache.

    def with_adapter(self, adapter: str | Path | None) -> Self:
        """A backend with another adapter, or none, under the same limit. Old adapters are unloaded."""
        sibling = copy.copy(self)
        sibling.adapter = _as_the_server_sees(adapter)
        return sibling

    def identity(self) -> dict[str, Any]:
        return {
            "backend": "openai",
            "base_url": self._client.base_url,
            "model": self.model,
            "adapter": self.adapter and source_fingerprint(self.adapter),
            "extra_body": fingerprint(self._extra_body),  # It may hold a key.
        }

    def check(self) -> ServedModel:
        """Find the model and load the adapter. A hosted service gets one request for a few tokens.

        Its list of models shows little: some are public, some refuse a good key, and some lack aliases.
        """
        self._server.forget()
        served = self._served()
        if not served.is_self_hosted:
            with self._needing_an_answer():
                settings = replace(ONE_TOKEN, max_new_tokens=16)
                self._complete(served, Request(CHECK_MESSAGES), settings, {}, threading.Event())
        return served

    def can_prefill(self) -> bool:
        return self._served().is_self_hosted

    def turn_opening(self, messages: list[Message]) -> str:
        if self._served().engine != "sglang":
            with self._needing_an_answer():
                return self._server.prompt(messages)
        return ""

    def turn_lead_in(self) -> str:
        with self._needing_an_answer():
            return self._server.template().lead_in
        return ""

    def encode(self, text: str, users: Sequence[str] = ()) -> list[int] | None:
        with self._needing_an_answer():
            for part in users:
                if marks := self._marks_in(part):
                    raise MartingaleError(_SPECIAL_TOKEN.format(mark=marks[0], text=part[:80]))
        return None

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        served = self._served()

        def ask(index: int, stop: threading.Event) -> Answer:
            self._require_shown_as_written(request := requests[index])
            if request.prefill:
                fitting = replace(settings, max_new_tokens=self._reply_limit(served, request, settings))
                fields = {"stop": list(request.stop) or None}
                return continuation_answer(self._complete(served, request, fitting, fields, stop), request)
            reply = self._complete(served, request, settings, {}, stop)
            if hides_reasoning(reply) and not isinstance(settings, JudgeSettings):
                self._warn_once(
                    f"{self.model} hides its reasoning, so traces hold only its reply, and a prior in a "
                    "reply comes after some thought. Use the guided read-out, which asks for the prior apart."
                )
            return text_answer(reply, settings.stop_at_answer)

        yield from self._run(ask, range(len(requests)))

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        served = self._served()

        def wanted(request: Request, count: int, stop: threading.Event) -> Answer:
            answer = self._likeliest(served, request, count, stop)
            if not (request.wanted and answer.next_tokens):
                return answer
            found = wanted_among_likeliest(answer.next_tokens, request)
            return replace(answer, next_tokens=found.next_tokens, unlisted=found.unlisted)

        def ask(index: int, stop: threading.Event) -> Answer:
            self._require_shown_as_written(request := requests[index])
            answer = wanted(request, NEXT_TOKEN_COUNT, stop)
            can_list_more = self._dialect.most_listed > NEXT_TOKEN_COUNT
            if answer.unlisted and answer.unlisted[0] > NEGLIGIBLE_MASS and can_list_more:
                return wanted(request, _LONG_NEXT_TOKEN_COUNT, stop)
            return answer  # The read-out judges whether the list will do.

        yield from self._run(ask, range(len(requests)))

    def sample_with_logprobs(self, records: Sequence[Record]) -> list[Record]:
        """A short sample for each prompt, whose token ids and log-probs show the server's weights."""
        served = self._served()
        if served.engine not in ("vllm", "sglang"):
            return []
        # At temperature 1 and top-p 1, it does not matter at which step the server takes its log-probs.
        settings, fields = SamplingSettings(1, 1, 64), {"logprobs": True, "return_token_ids": True}

        def ask(index: int, stop: threading.Event) -> Answer:
            try:
                return token_ids_answer(self._complete(served, requests[index], settings, fields, stop))
            except Rejected as rejection:
                return Answer(error=rejection.detail)

        requests = [Request(cast(list[Message], record.prompt), record.id) for record in records]
        answers = dict(self._run(ask, range(len(requests))))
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
        if self.adapter is None:
            return self._server.base()
        return self._server.adapted(self.adapter, self._require_adapter_applies)

    def _require_adapter_applies(self, adapted: ServedModel) -> None:
        base = self._server.base()
        self._require_adapters_template(str(self.adapter))
        with self._needing_an_answer():
            with_it, without = self._logprobs_to_compare(adapted), self._logprobs_to_compare(base)
            refuse_if_ignored(str(self.adapter), with_it, without, self._client.base_url)

    def _require_adapters_template(self, adapter: str) -> None:
        """The server applies its base model's chat template, unless it was started with another."""
        if not (template := saved_template(adapter)) or "chat_template" in self._extra_body:
            return
        base = adapter_base(adapter)
        with suppress(MartingaleError):  # The base may be on the server's machine alone.
            if load_tokenizer(base).chat_template == template:
                return
        if not self._server_writes_as(template, adapter if has_tokenizer(adapter) else base):
            raise MartingaleError(
                f"{adapter} was trained with a chat template of its own, which {self._client.base_url} does "
                "not apply. Use the vllm_server backend, or start vLLM with that file as --chat-template. On "
                "another server, load the template and the adapter yourself, and give its name as the model."
            )

    def _server_writes_as(self, template: Any, tokenizer_source: str) -> bool:
        if self._server.base().engine != "vllm":  # SGLang does not show its prompts.
            return False
        (tokenizer := load_tokenizer(tokenizer_source)).chat_template = template
        options = self._extra_body.get("chat_template_kwargs", {})
        ours = tokenizer.apply_chat_template(
            CONVERSATION, add_generation_prompt=True, tokenize=False, **options
        )
        with self._needing_an_answer():
            return ours == self._server.prompt(CONVERSATION)
        return False

    def _logprobs_to_compare(self, served: ServedModel) -> list[float]:
        # The salt keeps the prompt out of the prefix cache, which would change the rounding.
        fields = {"logprobs": True, "top_logprobs": 5, "cache_salt": secrets.token_hex(16)}
        reply = self._complete(served, Request(CHECK_MESSAGES), ONE_TOKEN, fields, threading.Event())
        return first_logprobs(reply)

    def _marks_in(self, text: str) -> list[str]:
        return self._server.template().marks_in(text) if BRACKETED.search(text) else []

    def _require_shown_as_written(self, request: Request) -> None:
        """The server tokenises the messages, so we can only refuse those that it would change."""
        for message in request.messages:
            if message["role"] == "system":
                self._server.template().require_system_is_shown([message], self.model)
            # A trace that a judge reads has thinking marks, which open no turn.
            text = str(message["content"])
            if marks := [mark for mark in self._marks_in(text) if mark not in THINKING_MARKS]:
                start = max(text.index(marks[0]) - 30, 0)
                raise RowFailure(_SPECIAL_TOKEN.format(mark=marks[0], text=text[start : start + 80]))

    def _reply_limit(self, served: ServedModel, request: Request, settings: SamplingSettings) -> int:
        """So that the turn and its closing text fit the context."""
        if served.context is None or served.engine == "sglang":
            return settings.token_limit
        written = self._server.prompt(request.messages) + request.prefill + request.closing
        room = served.context - (SLOT_DIGITS + 1 if request.closing else 0)
        if len(written.encode()) + settings.token_limit < room:  # A token has at least one byte.
            return settings.token_limit
        if (tokens := self._server.count_tokens(written)) >= room:
            raise RowFailure(f"context too long: {tokens} tokens, and the model takes {served.context}")
        return min(settings.token_limit, room - tokens)

    def _likeliest(self, served: ServedModel, request: Request, count: int, stop: threading.Event) -> Answer:
        """Up to `count` tokens: fewer if the service takes fewer, or if a longer list overwrites its own."""
        count = min(count, self._dialect.most_listed)
        fields: dict[str, Any] = {"logprobs": True, "top_logprobs": count}
        if served.is_self_hosted and request.is_plain:
            fields["chat_template_kwargs"] = {"enable_thinking": False}
        try:
            reply = self._complete(served, request, ONE_TOKEN, fields, stop)
        except Rejected as rejection:
            if "logprob" not in rejection.detail.lower() or count <= 2:
                raise
            named = [n for n in map(int, re.findall(r"\d+", rejection.detail)) if n != rejection.status]
            halved = NEXT_TOKEN_COUNT if count > NEXT_TOKEN_COUNT else count // 2
            most = max((n for n in named if 2 <= n < count), default=halved)
            self._dialect.most_listed = min(most, self._dialect.most_listed)
            return self._likeliest(served, request, count, stop)
        answer = next_tokens_answer(reply)
        if answer.next_tokens and has_overwritten_token(reply, count):
            return self._likeliest(served, request, count // 2, stop)
        return answer

    @contextmanager
    def _needing_an_answer(self) -> Iterator[None]:
        """For a request outside any row. An outage stops the job, and a fault of this request is skipped."""
        try:
            yield
        except RowFailure as failure:
            if failure.retryable:
                raise self._unanswered(failure) from None

    def _unanswered(self, cause: object) -> MartingaleError:
        return MartingaleError(f"{self._client.base_url}: {cause}. Check the server.")

    def _run(
        self, ask: Callable[[int, threading.Event], Answer], indices: Sequence[int]
    ) -> Iterator[tuple[int, Answer]]:
        return self._run_batches(lambda batch, stop: [ask(batch[0], stop)], [[index] for index in indices])

    def _run_batches(
        self, ask: Callable[[list[int], threading.Event], list[Answer]], batches: Sequence[list[int]]
    ) -> Iterator[tuple[int, Answer]]:
        def answer(batch: list[int], stop: threading.Event) -> list[Answer]:
            try:
                answers = ask(batch, stop)
            except RowFailure as failure:
                answers = [Answer(error=str(failure), retryable=failure.retryable)] * len(batch)
            if not stop.is_set():
                self._client.count_outcome(answers[0].error if answers[0].retryable else None)
            return answers

        with closing(as_they_finish(answer, batches, self.batch_size)) as arriving:
            for place, answers in arriving:
                yield from zip(batches[place], answers, strict=True)

    def _complete(
        self,
        served: ServedModel,
        request: Request,
        settings: SamplingSettings,
        fields: dict[str, Any],
        stop: threading.Event,
    ) -> dict[str, Any]:
        """One completion, asked again while each refusal teaches something about this server."""
        has_reloaded = False
        while True:
            body = self._body(served, request, settings, fields)
            if self._dialect.is_ollama:
                return self._ask_ollama(body, stop)
            try:
                reply = self._client.request(*self._route(served, request, body), stop)
            except Rejected as rejection:
                has_lost_adapter = self.adapter and served.name.rpartition(":")[2] in rejection.detail
                if has_lost_adapter and served.name != self.model and not has_reloaded:
                    self._server.reload_adapter(served, str(self.adapter))
                    has_reloaded = True
                else:
                    self._learn_from(rejection, body, settings)
                continue
            if reply.get("system_fingerprint") != "fp_ollama":
                return reply
            self._dialect.is_ollama = True

    def _body(
        self, served: ServedModel, request: Request, settings: SamplingSettings, fields: dict[str, Any]
    ) -> dict[str, Any]:
        dialect = self._dialect
        seed = request.seed(settings) if dialect.takes_seed else None
        body: dict[str, Any] = {"model": served.name, "messages": request.messages, "seed": seed}
        body |= served.neutral_sampling | fields | {dialect.limit_field: settings.token_limit}
        if dialect.takes_sampling or not _may_leave_out(settings):
            body["temperature"] = settings.temperature
            # Top-p does nothing to a greedy draw, and some services refuse the two together.
            if settings.temperature and (settings.top_p < 1 or dialect.takes_top_p_of_one):
                body["top_p"] = settings.top_p
        return {name: value for name, value in (body | self._extra_body).items() if value is not None}

    def _learn_from(self, rejection: Rejected, body: dict[str, Any], settings: SamplingSettings) -> None:
        """Change the dialect so that the next body may be taken, or raise."""
        detail = rejection.detail.lower() if rejection.status in (400, 422) else ""
        refuses_sampling = _REFUSES_SAMPLING.match(detail)
        if "max_tokens" in body and "max_completion_tokens" in detail and "support" in detail:
            self._dialect.limit_field = "max_completion_tokens"
        elif body.get("top_p") == 1 and "top_p" in detail:
            self._dialect.takes_top_p_of_one = False
        elif refuses_sampling and "temperature" in body and _may_leave_out(settings):
            if settings.temperature == 0:
                self._warn_once(f"{self.model} takes no temperature, so its readings are not deterministic")
            self._dialect.takes_sampling = False
        elif "seed" in body and re.search(r"\bseed\b", detail) and not refuses_sampling:
            self._warn_once(f"{self.model} takes no seed, so its samples cannot be drawn again")
            self._dialect.takes_seed = False
        elif refuses_sampling:
            raise MartingaleError(
                f"{self.model} refuses the sampling settings: {rejection.detail}. "
                "Set temperature and top_p to 1."
            ) from None
        else:
            raise rejection

    def _ask_ollama(self, body: dict[str, Any], stop: threading.Event) -> dict[str, Any]:
        """Through its own API. Its OpenAI one adds a top-k and a penalty, and cuts prompts in silence."""
        options = _OLLAMA_NEUTRAL | {"top_p": 1, "num_predict": body["max_tokens"]}
        options |= {name: body[name] for name in ("temperature", "top_p", "seed") if name in body}
        sent = {"stream": False, "truncate": False, "shift": False} | body
        sent["options"] = options | body.get("options", {})
        if "enable_thinking" in (template := body.get("chat_template_kwargs") or {}):
            sent["think"] = template["enable_thinking"]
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
            body = body | {"prompt": self._server.prompt(request.messages) + request.prefill}
        kept = {name: value for name, value in body.items() if name not in _CHAT_FIELDS}
        if "top_logprobs" in body:
            kept["logprobs"] = body["top_logprobs"]
        if served.engine == "vllm":
            kept |= {"add_special_tokens": False, "skip_special_tokens": False}
            kept["spaces_between_special_tokens"] = False
        return "/completions", kept


def _as_the_server_sees(adapter: str | Path | None) -> str | None:
    """A path that does not exist here may exist there."""
    if adapter is None:
        return None
    return str(Path(adapter).resolve() if Path(adapter).exists() else adapter)


def _may_leave_out(settings: SamplingSettings) -> bool:
    """For a judge, or where they are the service's own anyway: a record's temperature is never false."""
    return isinstance(settings, JudgeSettings) or settings.temperature == settings.top_p == 1


BACKEND = OpenAIBackend
