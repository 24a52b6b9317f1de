"""A vLLM server that is spoken to in token ids, so that its records hold what a trainer needs."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

from martingale_trl.backends.backend import NEXT_TOKEN_COUNT, Answer, Request, SamplingSettings
from martingale_trl.backends.chat_replies import next_tokens_answer
from martingale_trl.backends.chat_tokenizer import ChatTokenizer, TokenizingBackend
from martingale_trl.backends.http_client import RowFailure
from martingale_trl.backends.openai_backend import CHECK_MESSAGES, OpenAIBackend
from martingale_trl.backends.served_models import ServedModel
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError

_MOST_IDS = 256  # in one request


class VllmServerBackend(TokenizingBackend, OpenAIBackend):
    """The chat template is applied here, by `tokenizer`: by default the one that `model` names."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str,
        adapter: str | None = None,
        api_key_env: str | None = None,
        batch_size: int = 64,
        timeout: float = 600,
        tokenizer: Any = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        given: dict[str, Any] = {"api_key_env": api_key_env, "batch_size": batch_size, "timeout": timeout}
        super().__init__(model, base_url=base_url, adapter=adapter, **given)
        self._chat = ChatTokenizer(model if tokenizer is None else tokenizer, chat_template_kwargs)
        self._is_known_to_temper = False

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"backend": "vllm_server", **self._chat.identity()}

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        served = self._served()
        if requests and settings.temperature not in (0, 1):
            self._require_tempered_logprobs(served)
        prompts = self._chat.prompts(requests)  # A tokenizer takes one thread at a time, so it stays in this.

        def ask(index: int, stop: threading.Event) -> Answer:
            request = requests[index]
            fields: dict[str, Any] = {"prompt": prompts[index], "stop": list(request.stop) or None}
            fields |= {"top_logprobs": 0, "return_token_ids": True}
            [choice] = self._complete(served, request, settings, fields, stop)["choices"]
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if (end := choice["finish_reason"]) not in ("stop", "length") or len(ids) != len(logprobs):
                return Answer(error=f"broken answer: finish_reason is {end!r}", retryable=True)
            return Answer(completion_ids=ids, logprobs=logprobs, finish_reason=end)

        for index, answer in self._run(ask, range(len(requests))):
            if (ids := answer.completion_ids) is not None:
                kept = self._chat.early_end(requests[index], settings, prompts[index], ids)
                logprobs = answer.logprobs if settings.temperature > 0 and settings.top_p == 1 else None
                end = answer.finish_reason if kept is None else "answer"
                answer = self._chat.answer(requests[index], prompts[index], ids[:kept], logprobs, end)
            yield index, answer

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        served = self._served()
        if any(request.temperature != 1 for request in requests):
            self._require_tempered_logprobs(served)
        prompts = self._chat.prompts(requests, at_next_token=True)
        wanted = {each.wanted: self._chat.tokens_matching(each.wanted) for each in requests if each.wanted}

        def ask(index: int, stop: threading.Event) -> Answer:
            request = requests[index]
            settings = SamplingSettings(request.temperature, 1, 1)
            fields = {"prompt": prompts[index], "top_logprobs": NEXT_TOKEN_COUNT}
            if not request.wanted:
                return next_tokens_answer(self._complete(served, request, settings, fields, stop))
            texts = wanted[request.wanted]
            ids, listed = list(texts), dict[str, float]()
            fields |= {"top_logprobs": 0, "return_tokens_as_token_ids": True}
            for start in range(0, len(ids), _MOST_IDS):
                fields["logprob_token_ids"] = ids[start : start + _MOST_IDS]
                listed |= _first_logprobs(self._complete(served, request, settings, fields, stop))
            return Answer(next_tokens=[(texts[i], listed[f"token_id:{i}"]) for i in ids], next_token_ids=ids)

        yield from self._run(ask, range(len(requests)))

    def sample_with_logprobs(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.logprobs]

    def _served(self) -> ServedModel:
        if (served := super()._served()).engine != "vllm":
            raise MartingaleError(f"{self._client.base_url} is no vLLM server. Use the openai backend.")
        return served

    def _require_tempered_logprobs(self, served: ServedModel) -> None:
        """By default vLLM takes them before the temperature, and no route says which way it was started."""
        if self._is_known_to_temper:
            return
        fields = {
            "prompt": self._chat.encode(CHECK_MESSAGES),
            "top_logprobs": 10,
            "return_tokens_as_token_ids": True,
        }

        def spread(temperature: float) -> float:
            settings = SamplingSettings(temperature, 1, 1)
            try:
                reply = self._complete(served, Request(CHECK_MESSAGES), settings, fields, threading.Event())
            except RowFailure as failure:
                raise self._unanswered(failure) from None
            best = sorted(_first_logprobs(reply).values(), reverse=True)
            return best[0] - best[9]

        # Twice the temperature halves the gaps between log-probs.
        if spread(2) > 0.75 * spread(1):
            raise MartingaleError(
                f"{self._client.base_url} gives log-probs from before the temperature. Start vLLM with "
                "--logprobs-mode processed_logprobs."
            )
        self._is_known_to_temper = True


def _first_logprobs(reply: dict[str, Any]) -> dict[str, float]:
    return reply["choices"][0]["logprobs"]["top_logprobs"][0]


BACKEND = VllmServerBackend
