"""Sampling with a transformers model in this process, on a CPU or on GPUs."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from martingale_trl.backends.adapters import read_adapter_config
from martingale_trl.backends.backend import NEXT_TOKEN_COUNT, Answer, Request, SamplingSettings
from martingale_trl.backends.chat_tokenizer import Tokenizers, TokenizingBackend
from martingale_trl.backends.engine.cache import PaddedCache, SharingCache, new_cache
from martingale_trl.backends.engine.decode import Decoding, decode, next_logits
from martingale_trl.backends.engine.weights import Weights
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.errors import MartingaleError


class TransformersBackend(TokenizingBackend):
    """`model` is a name, a folder or a model object. Weights load at the first call.

    Of the model's generation config, only the end tokens are used. `batch_size` replies are sampled at
    once, or twice as many guided turns, which share their prompts.
    """

    def __init__(
        self,
        model: Any,
        *,
        adapter: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        batch_size: int = 32,
        dtype: str | None = None,
        load_in_4bit: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        if batch_size < 1:
            raise MartingaleError(f"batch_size is {batch_size}: give 1 or more")
        model, tokenizer = (os.fspath(x) if isinstance(x, os.PathLike) else x for x in (model, tokenizer))
        self._weights = Weights(model, dtype, load_in_4bit, revision)
        self.adapter = self._checked(adapter)
        at_revision = {"revision": revision} if tokenizer is None and revision else {}
        name = model if isinstance(model, str) else model.name_or_path
        if tokenizer is None and not name:
            raise MartingaleError("this model object has no name to load a tokenizer by: pass tokenizer=")
        self._tokenizers = Tokenizers(tokenizer, name, chat_template_kwargs, **at_revision)
        self._chat = self._tokenizers.for_adapter(self.adapter)
        self._batch_size, self.prefix_room = batch_size, 2 * batch_size
        self._is_keeping = False
        self._kept: SharingCache | PaddedCache | None = None

    def with_adapter(self, adapter: str | os.PathLike[str] | None) -> "TransformersBackend":
        """A backend with another adapter, or none, on the same loaded model."""
        sibling = copy.copy(self)
        sibling.adapter, sibling._is_keeping, sibling._kept = self._checked(adapter), False, None
        sibling._chat = self._tokenizers.for_adapter(sibling.adapter)
        return sibling

    def identity(self) -> dict[str, Any]:
        return {
            "backend": "transformers",
            **self._weights.identity(),
            "adapter": self.adapter and source_fingerprint(self.adapter),
            **self._chat.identity(),
        }

    @contextmanager
    def keeping_prefixes(self) -> Iterator[None]:
        self._is_keeping = True
        try:
            yield
        finally:
            self._is_keeping, self._kept = False, None

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        prompts = self._chat.prompts(requests)
        context, end_ids = self._context(), self._end_ids()
        yield from self._remove_too_long(requests, prompts, context)
        ends: dict[int, int | None] = {}

        def finish_reason(row: Decoding) -> str | None:
            request, ids = requests[row.index], row.completion_ids
            if ids[-1] in end_ids:
                return "stop"
            ends[row.index] = self._chat.early_end(request, settings, row.prompt_ids, ids, len(ids) - 1)
            if ends[row.index] is not None:
                return "answer"
            limit = min(settings.token_limit, self._chat.reply_limit(request, row.prompt_ids, context))
            return "length" if len(ids) >= limit else None

        rows = [
            Decoding(i, ids, np.random.default_rng(requests[i].seed(settings))) for i, ids in prompts.items()
        ]
        steps = partial(decode, rows=rows, settings=settings, finish_reason=finish_reason)
        for row in self._run(steps):
            ids = row.completion_ids[: ends.get(row.index)]
            request, logprobs = requests[row.index], row.logprobs or None
            yield row.index, self._chat.answer(request, row.prompt_ids, ids, logprobs, row.finish_reason)

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        prompts = self._chat.prompts(requests, at_next_token=True)
        yield from self._remove_too_long(requests, prompts, self._context())
        for index, logits in self._run(partial(next_logits, prompts=prompts), is_exact=True):
            request = requests[index]
            logprobs = (logits.float() / request.temperature).log_softmax(-1)
            if request.wanted:
                ids = list(self._chat.tokens_matching(request.wanted))
            else:
                ids = logprobs.topk(NEXT_TOKEN_COUNT).indices.tolist()
            by_token = dict(zip(ids, logprobs[ids].tolist(), strict=True))
            yield index, self._chat.next_tokens_answer(request, prompts[index], by_token)

    def _run(self, work: Callable[..., Iterator[list[Any]]], is_exact: bool = False) -> Iterator[Any]:
        adapter_name = self.adapter and self._weights.load_adapter(self.adapter)
        if self._is_keeping and self._kept is None:
            self._kept = new_cache(self._weights.model, self.prefix_room)
        steps = work(self._kept or new_cache(self._weights.model, self._batch_size))
        while True:
            # Left at each yield: the caller may use the model, or another adapter, between answers.
            with self._weights.running(adapter_name, is_exact):
                finished = next(steps, None)
            if finished is None:
                return
            yield from finished

    def _checked(self, adapter: str | os.PathLike[str] | None) -> str | None:
        if adapter is None:
            return None
        if self._weights.is_callers:
            raise MartingaleError(
                "an adapter would change your model object: pass the model's name or folder, or a PeftModel"
            )
        read_adapter_config(os.fspath(adapter))
        return os.fspath(adapter)

    def _context(self) -> float:
        config = self._weights.model.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) or math.inf

    def _end_ids(self) -> set[int | None]:
        configured = self._weights.model.generation_config.eos_token_id
        listed = configured if isinstance(configured, list) else [configured]
        return {*listed, *self._chat.end_ids}


BACKEND = TransformersBackend
