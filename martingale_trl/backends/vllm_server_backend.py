"""A vLLM server that is spoken to in token ids, so that its records hold what a trainer needs."""

import json
import math
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from safetensors.numpy import save_file

from martingale_trl.backends.adapters import share_with_server
from martingale_trl.backends.backend import NEXT_TOKEN_COUNT, Answer, Request, SamplingSettings
from martingale_trl.backends.chat_replies import first_logprobs
from martingale_trl.backends.chat_tokenizer import Tokenizers, TokenizingBackend
from martingale_trl.backends.http_client import RowFailure
from martingale_trl.backends.openai_backend import CHECK_MESSAGES, ONE_TOKEN, OpenAIBackend
from martingale_trl.backends.served_models import ServedModel
from martingale_trl.backends.vllm_backend import LOWEST_TEMPERATURE, id_groups
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError

_SLOTS_IN_A_REQUEST = 16


@dataclass(eq=False, repr=False, kw_only=True)
class VllmServerBackend(TokenizingBackend, OpenAIBackend):
    """The chat template is applied here, by `tokenizer`: by default the adapter's, or else the model's.

    `source` is the model's folder or Hub name, where the server has another name for it.
    """

    batch_size: int = 64
    tokenizer: Any = None
    source: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        template_kwargs = self._extra_body.pop("chat_template_kwargs", None)
        self._tokenizers = Tokenizers(self.tokenizer, self.source or self.model, template_kwargs)
        self._chat = self._tokenizers.for_adapter(self.adapter)
        self._known_to_temper = threading.Event()  # Shared with the backends of other adapters.

    def with_adapter(self, adapter: str | Path | None) -> Self:
        sibling = super().with_adapter(adapter)
        sibling._chat = self._tokenizers.for_adapter(sibling.adapter)
        return sibling

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"backend": "vllm_server", **self._chat.identity()}

    def check_for_training(
        self, *, temperature: float, lora_rank: int, folder: str | Path, wait: float = 240
    ) -> ServedModel:
        """Wait up to `wait` seconds for it to start, and test its flags with no weights of ours.

        `folder` is where adapters will be saved for it.
        """
        self._client.wait_until_listening(wait)
        served = self.check()
        if temperature not in (0, 1):
            self._require_tempered_logprobs(served)
        Path(folder).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="_adapter-", dir=Path(folder).resolve()) as adapter:
            _save_adapter_of_no_layer(Path(adapter), lora_rank)
            self._server.try_loading(adapter)
        return served

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        served = self._served()
        if requests and settings.temperature not in (0, 1):
            self._require_tempered_logprobs(served)
        prompts, context = self._chat.prompts(requests), served.context or math.inf
        yield from self._remove_too_long(requests, prompts, context)

        def ask(index: int, stop: threading.Event) -> Answer:
            request, prompt = requests[index], prompts[index]
            limit = min(settings.token_limit, self._chat.reply_limit(request, prompt, context))
            fields: dict[str, Any] = {"prompt": prompt, "stop": list(request.stop) or None}
            fields |= {"top_logprobs": 0, "return_token_ids": True, "stop_token_ids": self._chat.end_ids}
            fitting = replace(settings, max_new_tokens=int(limit))
            [choice] = self._complete(served, request, fitting, fields, stop)["choices"]
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if (end := choice["finish_reason"]) not in ("stop", "length") or len(ids) != len(logprobs):
                return Answer(error=f"broken answer: finish_reason is {end!r}", retryable=True)
            kept = self._chat.early_end(request, settings, prompt, ids)
            logprobs = logprobs if settings.temperature > 0 and settings.top_p == 1 else None
            return self._chat.answer(request, prompt, ids[:kept], logprobs, end if kept is None else "answer")

        yield from self._run(ask, list(prompts))

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        served = self._served()
        if any(request.temperature != 1 for request in requests):
            self._require_tempered_logprobs(served)
        prompts = self._chat.prompts(requests, at_next_token=True)
        yield from self._remove_too_long(requests, prompts, served.context or math.inf)

        def ask(batch: list[int], stop: threading.Event) -> list[Answer]:
            request = requests[batch[0]]
            settings = replace(ONE_TOKEN, temperature=max(request.temperature, LOWEST_TEMPERATURE))
            fields = {"prompt": [prompts[index] for index in batch], "return_tokens_as_token_ids": True}
            listed: list[dict[int, float]] = [{} for _ in batch]
            for ids in id_groups(self._chat, request):
                which = {"top_logprobs": NEXT_TOKEN_COUNT if ids is None else 0, "logprob_token_ids": ids}
                choices = self._complete(served, request, settings, fields | which, stop)["choices"]
                if len(choices) != len(batch):
                    raise RowFailure("broken answer: it lacks a choice for each prompt", retryable=True)
                for choice in choices:
                    top = choice["logprobs"]["top_logprobs"][0]
                    listed[choice["index"]] |= {
                        int(name.removeprefix("token_id:")): top[name] for name in top
                    }
            return [
                self._chat.next_tokens_answer(request, prompts[index], logprobs)
                for index, logprobs in zip(batch, listed, strict=True)
            ]

        batches = []
        for _, group in groupby(prompts, key=lambda i: (requests[i].wanted, requests[i].temperature)):
            alike = list(group)
            batches += [alike[i : i + _SLOTS_IN_A_REQUEST] for i in range(0, len(alike), _SLOTS_IN_A_REQUEST)]
        yield from self._run_batches(ask, batches)

    def sample_with_logprobs(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.logprobs]

    def _served(self) -> ServedModel:
        if self._server.base().engine != "vllm":
            raise MartingaleError(f"{self._client.base_url} is no vLLM server. Use the openai backend.")
        return super()._served()

    def _require_adapters_template(self, adapter: str) -> None:
        """The server's own template plays no part."""

    def _logprobs_to_compare(self, served: ServedModel, temperature: float = 1) -> list[float]:
        fields = {
            "prompt": self._chat.encode(CHECK_MESSAGES),
            "top_logprobs": 10,
            "return_tokens_as_token_ids": True,
            "cache_salt": secrets.token_hex(16),
        }
        settings = replace(ONE_TOKEN, temperature=temperature)
        reply = self._complete(served, Request(CHECK_MESSAGES), settings, fields, threading.Event())
        return sorted(first_logprobs(reply), reverse=True)[:10]

    def _require_tempered_logprobs(self, served: ServedModel) -> None:
        """By default vLLM takes them before the temperature, and no route says which way it was started."""
        if self._known_to_temper.is_set():
            return
        try:
            hot, plain = self._logprobs_to_compare(served, 2), self._logprobs_to_compare(served, 1)
        except RowFailure as failure:
            raise self._unanswered(failure) from None
        # Twice the temperature halves the gaps between log-probs.
        if hot[0] - hot[-1] > 0.75 * (plain[0] - plain[-1]):
            raise MartingaleError(
                f"{self._client.base_url} gives log-probs from before the temperature. Start vLLM with "
                "--logprobs-mode processed_logprobs."
            )
        self._known_to_temper.set()


def _save_adapter_of_no_layer(folder: Path, rank: int) -> None:
    """vLLM takes it without our knowing the model's shapes."""
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.none.o_proj.lora_{x}.weight": np.zeros((rank, rank), "float32") for x in "AB"
    }
    save_file(weights, folder / "adapter_model.safetensors")
    share_with_server(folder)


BACKEND = VllmServerBackend
