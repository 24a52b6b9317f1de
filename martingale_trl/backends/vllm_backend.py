"""Sampling with vLLM in this process, with LoRA adapters served unmerged."""

import copy
import gc
import inspect
import logging
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import count
from typing import Any

from martingale_trl.backends.adapters import (
    StoredModel,
    adapter_version,
    read_adapter_config,
    refuse_if_ignored,
    refuse_what_vllm_ignores,
)
from martingale_trl.backends.backend import (
    LOCAL_MODELS,
    NEXT_TOKEN_COUNT,
    Answer,
    Request,
    SamplingSettings,
)
from martingale_trl.backends.chat_tokenizer import ChatTokenizer, Tokenizers, TokenizingBackend
from martingale_trl.data.config_file import unknown_setting
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.hub_errors import loading

logger = logging.getLogger(__name__)

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only values of max_lora_rank that vLLM takes

LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this, with a warning each time.
_MOST_IDS = 128  # whose log-probs one request may ask for
_TURN_TOKENS = 1024  # A usual prompt with its reasoning

# By default vLLM reports usage to its makers, looks for its own address outside, and logs to stdout.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # As in `vllm serve`. A fork would copy our threads' locks, and breaks CUDA once anything has probed it.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}

# These decide where and how fast a model runs, so a resumed job may change them.
CAPACITY_ARGS = {
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_lora_rank",
    "max_num_batched_tokens",
    "max_num_seqs",
    "pipeline_parallel_size",
    "tensor_parallel_size",
}


class VLLMBackend(TokenizingBackend):
    """`engine_args` go to `vllm.LLM`, which starts at the first call.

    `gpu_memory_utilization` is its share of each GPU. Alone, it takes all by default.
    """

    keeping_prefixes = nullcontext  # vLLM keeps them by itself.

    def __init__(
        self,
        model: str,
        *,
        adapter: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        batch_size: int | None = None,
        engine_args: dict[str, Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        gpu_memory_utilization: float | None = None,
    ) -> None:
        require_extra("vllm", needed_by="the vllm backend")
        self._model, self._engine_args = os.fspath(model), engine_args or {}
        hub = self._engine_args.get("revision"), self._engine_args.get("hf_token")
        self._stored = StoredModel(self._model, *hub)
        if "chat_template" in self._engine_args:
            raise MartingaleError(
                "vLLM gets token ids, so a chat_template in engine_args would be ignored. Save the template "
                "with a tokenizer, and name that folder as `tokenizer` in backend_options."
            )
        _check_split(self._model, self._engine_args)
        if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
            raise MartingaleError(
                f"gpu_memory_utilization is {gpu_memory_utilization}: give above 0 and at most 1"
            )
        limit = {} if batch_size is None else {"max_num_seqs": batch_size}
        share = {} if gpu_memory_utilization is None else {"gpu_memory_utilization": gpu_memory_utilization}
        self._engine = VLLMEngine(self._stored, share | self._engine_args | limit)
        self.adapter = self._checked(adapter)
        self._tokenizers = Tokenizers(
            self._engine_args.get("tokenizer") if tokenizer is None else tokenizer,
            self._model,
            chat_template_kwargs,
            revision=self._engine_args.get("tokenizer_revision") or self._engine_args.get("revision"),
            token=self._engine_args.get("hf_token"),
            trust_remote_code=self._engine_args.get("trust_remote_code", False),
        )
        self._chat = self._tokenizers.for_adapter(self.adapter)

    def with_adapter(self, adapter: str | os.PathLike[str] | None) -> "VLLMBackend":
        """A backend with another adapter, or none, on the same engine."""
        sibling = copy.copy(self)
        sibling.adapter = self._checked(adapter)
        sibling._chat = self._tokenizers.for_adapter(sibling.adapter)
        return sibling

    @property
    def prefix_room(self) -> float:
        """So that a turn's slots are read before later turns push it out of the cache."""
        return self._engine.cached_turns

    def awake(self) -> AbstractContextManager[None]:
        """Under `enable_sleep_mode` it holds GPU memory only within this, and a trainer has it between."""
        return self._engine.awake()

    def check(self) -> None:
        self._engine.check_args()

    def identity(self) -> dict[str, Any]:
        return {
            "backend": "vllm",
            "model": self._stored.fingerprint,
            "adapter": self.adapter and source_fingerprint(self.adapter),
            **self._chat.identity(),
            **{k: v for k, v in self._engine_args.items() if k not in CAPACITY_ARGS and k != "hf_token"},
        }

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        prompts = self._chat.prompts(requests)
        yield from self._remove_too_long(requests, prompts, self._engine.context)
        # vLLM gives log-probs before temperature or after top-p. A record's lie between the two.
        has_logprobs = settings.top_p == 1 and settings.temperature > 0
        shared = {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop_token_ids": self._chat.end_ids,
            "logprobs": 0 if has_logprobs else None,
            "flat_logprobs": True,  # Or millions of small objects keep the garbage collector busy.
        }
        jobs = {}
        for index, ids in prompts.items():
            limit = min(
                settings.token_limit, self._chat.reply_limit(requests[index], ids, self._engine.context)
            )
            jobs[index] = ids, shared | {"max_tokens": limit, "seed": requests[index].seed(settings)}

        def early_end(index: int, ids: list[int], checked: int) -> int | None:
            return self._chat.early_end(requests[index], settings, prompts[index], ids, checked)

        for index, output, end in self._engine.run(jobs, self.adapter, early_end):
            reason = output.finish_reason if end is None else "answer"
            if reason not in ("answer", "stop", "length"):
                yield index, Answer(error=f"no answer: vLLM ended with {reason!r}", retryable=True)
                continue
            ids = list(output.token_ids)[:end]
            logprobs = [output.logprobs[i][t].logprob for i, t in enumerate(ids)] if has_logprobs else None
            yield index, self._chat.answer(requests[index], prompts[index], ids, logprobs, reason)

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        prompts = self._chat.prompts(requests, at_next_token=True)
        yield from self._remove_too_long(requests, prompts, self._engine.context)
        groups = {index: id_groups(self._chat, requests[index]) for index in prompts}
        asked = [(index, ids) for index in prompts for ids in groups[index]]
        jobs = {}
        for job, (index, ids) in enumerate(asked):
            temperature = max(requests[index].temperature, LOWEST_TEMPERATURE)
            which = {"logprobs": NEXT_TOKEN_COUNT} if ids is None else {"logprob_token_ids": ids}
            jobs[job] = prompts[index], {"temperature": temperature, "max_tokens": 1, **which}
        listed: dict[int, list[dict[int, float]]] = {index: [] for index in prompts}
        for job, output, _ in self._engine.run(jobs, self.adapter):
            index, ids = asked[job]
            listed[index].append(_first_logprobs(output, ids))
            if len(listed[index]) == len(groups[index]):
                logprobs = dict(ChainMap(*listed.pop(index)))
                yield index, self._chat.next_tokens_answer(requests[index], prompts[index], logprobs)

    def _checked(self, adapter: str | os.PathLike[str] | None) -> str | None:
        if adapter is None:
            return None
        refuse_what_vllm_ignores(os.fspath(adapter))
        self._engine.make_room_for(os.fspath(adapter))
        return os.fspath(adapter)


class VLLMEngine:
    """It starts on first use, and backends with different adapters share it."""

    def __init__(self, stored: StoredModel, engine_args: dict[str, Any]) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._stored, self._engine_args = stored, dict(engine_args)
        self._loras: dict[str, Any] = {}
        self._request_numbers = count()
        LOCAL_MODELS.add(self)

    def make_room_for(self, adapter: str) -> None:
        """vLLM fixes its highest LoRA rank when it starts."""
        config = read_adapter_config(adapter)
        rank = max([config.get("r") or 1, *(config.get("rank_pattern") or {}).values()])
        if rank <= self._engine_args.get("max_lora_rank", 0):
            return
        if "llm" in vars(self):
            raise MartingaleError(
                f"{adapter} has rank {rank}, and vLLM has started without room for it. "
                "Name every adapter before the first call, or set max_lora_rank in engine_args."
            )
        self._engine_args["max_lora_rank"] = allowed_rank(rank)

    def check_args(self) -> None:
        """By name, with no GPU and no weights."""
        try:
            from vllm import LLM, EngineArgs
        except (ImportError, OSError, RuntimeError) as error:  # Such as its CUDA build on a login node
            logger.warning(f"vLLM does not load here ({error}), so engine_args were not checked.")
            return
        known = {*inspect.signature(LLM).parameters, *inspect.signature(EngineArgs).parameters}
        if unknown := sorted(self._engine_args.keys() - known):
            raise unknown_setting(unknown[0], known, "engine_args.")

    @cached_property
    def llm(self) -> Any:
        ours: dict[str, Any] = {"logprobs_mode": "processed_logprobs"}
        ours["enable_lora"] = "max_lora_rank" in self._engine_args
        defaults = self._default_share() | {"revision": self._stored.commit}
        # bfloat16 rounds a logit of 20 to an eighth, which moves a belief.
        if isinstance(overrides := self._engine_args.get("hf_overrides", {}), dict):
            ours["hf_overrides"] = {"head_dtype": "float32"} | overrides
        with self._stored.unchanged():
            try:
                from vllm import LLM

                return LLM(self._stored.source, **defaults | self._engine_args | ours)
            except Exception as error:  # Its errors share no base class.
                raise MartingaleError(
                    f"vLLM did not start {self._stored.source}: {error}. See its log above, and change "
                    "engine_args."
                ) from error

    @contextmanager
    def awake(self) -> Iterator[None]:
        import torch

        sleeps = self._engine_args.get("enable_sleep_mode")
        torch.cuda.empty_cache()  # vLLM cannot use what the trainer has freed but still holds.
        was_started, llm = "llm" in vars(self), self.llm  # Ranks start their engines together, busy or not.
        if sleeps and was_started:
            llm.wake_up()
        try:
            yield
        finally:
            if sleeps:
                llm.sleep(level=1)  # The weights wait in host memory. Level 2 would discard them.

    @property
    def context(self) -> int:
        return self.llm.llm_engine.model_config.max_model_len

    @property
    def cached_turns(self) -> int:
        if "llm" not in vars(self):  # A job whose calls are all on disk starts no engine.
            return 256
        cache = self.llm.llm_engine.vllm_config.cache_config
        return max((cache.num_gpu_blocks or 0) * cache.block_size // _TURN_TOKENS, 32)

    def run(
        self,
        jobs: dict[int, tuple[list[int], dict[str, Any]]],
        adapter: str | None,
        early_end: Callable[[int, list[int], int], int | None] = lambda *_: None,
    ) -> Iterator[tuple[int, Any, int | None]]:
        """Yields `(index, output, early end)` as each job, of prompt ids and parameters, finishes.

        `LLM.generate` would hold every answer back until the last.
        """
        return self._run(jobs, self._lora(adapter) if adapter and jobs else None, early_end)

    def _run(
        self,
        jobs: dict[int, tuple[list[int], dict[str, Any]]],
        lora: Any,
        early_end: Callable[[int, list[int], int], int | None] = lambda *_: None,
    ) -> Iterator[tuple[int, Any, int | None]]:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMError

        engine = self.llm.llm_engine
        if engine.has_unfinished_requests():
            raise MartingaleError("this vLLM engine is busy: take all answers of one call before the next")
        index_of: dict[str, int] = {}
        checked = dict.fromkeys(jobs, 0)
        try:
            for index, (prompt_ids, parameters) in jobs.items():
                request_id = str(next(self._request_numbers))
                sampling = SamplingParams(**parameters, detokenize=False)
                engine.add_request(request_id, {"prompt_token_ids": prompt_ids}, sampling, lora_request=lora)
                index_of[request_id] = index
            while index_of:
                for result in engine.step():
                    index, output = index_of[result.request_id], result.outputs[0]
                    end = early_end(index, list(output.token_ids), checked[index])
                    checked[index] = len(output.token_ids)
                    if end is not None and not result.finished:
                        engine.abort_request([result.request_id])
                    if end is not None or result.finished:
                        del index_of[result.request_id]
                        yield index, output, end
        except VLLMError as error:
            raise MartingaleError(
                f"vLLM failed: {error} Mend the cause, then run again: finished calls are kept."
            ) from error
        finally:
            if index_of:
                with suppress(VLLMError):  # The engine may be dead.
                    engine.abort_request(list(index_of))

    def _default_share(self) -> dict[str, float]:
        """vLLM would take all of the GPU, and leave none for a trainer or a judge in this process."""
        import torch

        gc.collect()  # A backend that is no longer used does not count.
        users = max(len(LOCAL_MODELS), 1 + (torch.cuda.memory_allocated() > 0))
        if users == 1 or {"gpu_memory_utilization", "kv_cache_memory_bytes"} & self._engine_args.keys():
            return {}
        share = round(0.9 / users, 2)
        logger.warning(
            f"vLLM shares its GPU with another model, so it takes {share:.0%}. See gpu_memory_utilization."
        )
        return {"gpu_memory_utilization": share}

    def _lora(self, adapter: str) -> Any:
        from vllm.lora.request import LoRARequest

        version = adapter_version(adapter)
        if version not in self._loras:
            self.make_room_for(adapter)
            number = next(self._request_numbers) + 1
            lora = LoRARequest(f"adapter-{number}", number, os.path.abspath(adapter))
            refuse_if_ignored(
                adapter, self._logprobs_to_compare(lora), self._logprobs_to_compare(None), "vLLM"
            )
            self._loras[version] = lora
        return self._loras[version]

    def _logprobs_to_compare(self, lora: Any) -> list[float]:
        # A prompt shorter than a block stays out of the prefix cache, which would change the rounding.
        job = list(range(100, 108)), {"temperature": 0, "max_tokens": 1, "logprobs": NEXT_TOKEN_COUNT}
        [(_, output, _)] = self._run({0: job}, lora)
        return list(_first_logprobs(output).values())


def leave_process_groups() -> None:
    """Before ranks that are also its workers end their own. At exit, vLLM would fail to find them."""
    if state := sys.modules.get("vllm.distributed.parallel_state"):
        state.destroy_model_parallel()
        state.destroy_distributed_environment()


def allowed_rank(rank: int) -> int:
    return next((allowed for allowed in _RANKS if allowed >= rank), rank)


def id_groups(chat: ChatTokenizer, request: Request) -> list[list[int]] | list[None]:
    """The `logprob_token_ids` of each request that it takes. None asks for the likeliest tokens."""
    if not request.wanted:
        return [None]
    ids = list(chat.tokens_matching(request.wanted))
    return [ids[start : start + _MOST_IDS] for start in range(0, len(ids), _MOST_IDS)] or [None]


def _first_logprobs(output: Any, ids: list[int] | None = None) -> dict[int, float]:
    """Of these tokens or the likeliest, without the sampled one that vLLM adds."""
    listed = output.logprobs[0]
    kept = ids or sorted(listed, key=lambda token: -listed[token].logprob)[:NEXT_TOKEN_COUNT]
    return {token: listed[token].logprob for token in kept}


def attention_heads(model: str, **hub: Any) -> int | None:
    """From its config.json alone. None where that gives them another name."""
    from transformers import PreTrainedConfig

    with loading("the model", model):
        config, _ = PreTrainedConfig.get_config_dict(model, **hub)
    return (config.get("text_config") or config).get("num_attention_heads")


def largest_split(heads: int, gpus: int) -> int:
    """A power of two, which the model's other widths divide by too."""
    size = 1
    while 2 * size <= gpus and heads % (2 * size) == 0:
        size *= 2
    return size


def _check_split(model: str, engine_args: dict[str, Any]) -> None:
    """Each GPU must get the same number of heads. A dry run should find that, and not the rented machine."""
    if type(size := engine_args.get("tensor_parallel_size")) is not int or size < 2:
        return
    heads = attention_heads(model, revision=engine_args.get("revision"), token=engine_args.get("hf_token"))
    if heads and heads % size:
        raise MartingaleError(
            f"tensor_parallel_size is {size}, which does not divide the {heads} attention heads of {model}. "
            f"Use {largest_split(heads, size)}."
        )


BACKEND = VLLMBackend
