"""Setting vLLM up for the online trainer, and telling whether a sampler runs the weights that it should."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch import nn

from martingale_trl.backends.adapters import refuse_embedding_lora
from martingale_trl.backends.vllm_backend import allowed_rank
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import gpu_gib
from martingale_trl.training import _private, models, sharding
from martingale_trl.training.live_rollout import backend_config
from martingale_trl.training.logprob_gap import FP32_NOISE, measure_gap, rows_with_logprobs
from martingale_trl.training.logprobs import TokenScorer
from martingale_trl.training.memory import ModelShape, colocated_sampler, plan_sampler
from martingale_trl.training.online_config import OnlineMartingaleConfig, sampler_backend
from martingale_trl.training.sampling_ahead import Weights

_FEW_ROWS = 4
# vLLM sets aside room for a step of this many tokens, and its default would leave little for the cache.
_STEP_TOKENS = 4096


def checked_sampler(
    model: str | models.Model, adapter: PeftConfig | None, tokenizer: Any, args: OnlineMartingaleConfig
) -> tuple[dict[str, Any], int | None]:
    """The sampler's settings, and the ranks that share each colocated vLLM. It loads no weights."""
    sampler = sampler_backend(args)
    if sampler.get("backend") not in ("vllm", "vllm_server"):
        return sampler, None
    if adapter is None or not models.adapter_off_is_base(adapter):
        raise MartingaleError(
            "vLLM can be handed only an adapter that leaves its base model unchanged. Use plain LoRA, or "
            "sample with the model itself."
        )
    refuse_embedding_lora(getattr(adapter, "target_modules", None), "the adapter")
    rank = max([getattr(adapter, "r", 1), *(getattr(adapter, "rank_pattern", None) or {}).values()])
    name = sampler.get("model") or models.config_of(model, args).name_or_path
    if sampler["backend"] == "vllm":
        return _colocated(sampler, name, rank, args)
    options = {"tokenizer": tokenizer} | sampler.get("backend_options", {})
    server: Any = backend_config("sampler", sampler | {"model": name, "backend_options": options}).build()

    def check() -> list[None]:
        if args.process_index == 0:
            folder, wait = Path(args.output_dir), args.vllm_server_timeout
            server.check_for_training(temperature=args.temperature, lora_rank=rank, folder=folder, wait=wait)
        return []

    sharding.from_each_rank(check, sharding.waiting_group())
    return sampler, None


def _colocated(
    sampler: dict[str, Any], name: str, lora_rank: int, args: OnlineMartingaleConfig
) -> tuple[dict[str, Any], int]:
    """As in `GRPOTrainer`, each rank is a worker of an engine. One process starts workers of its own."""
    with sharding.loading_whole_models():
        trust = {"trust_remote_code": args.trust_remote_code}
        shape = ModelShape.of(models.config_of(name, args), None, **trust)
    planned = colocated_sampler(shape, args, args.world_size)
    on_gpu = args.device.type == "cuda"
    if on_gpu and (room := plan_sampler(shape, planned, gpu_gib() or 0)).sequences < 1:
        raise MartingaleError(
            f"on each of its {planned.gpus} GPU(s), vLLM needs {room.weights_gib:.1f} GiB for weights and "
            f"{room.cache_gib_per_sequence:.1f} GiB for one rollout, more than its share of {planned.share}. "
            "Raise vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or use a server."
        )
    ours: dict[str, Any] = {
        "tensor_parallel_size": planned.gpus,
        "max_lora_rank": allowed_rank(lora_rank),  # The teacher starts it before any adapter is handed over.
        "max_model_len": -1,  # The model's, or as much as fits.
        "enable_sleep_mode": args.vllm_enable_sleep_mode and on_gpu,
        "trust_remote_code": args.trust_remote_code,
    }
    if args.world_size > 1:
        ours |= {"distributed_executor_backend": "external_launcher", "max_num_batched_tokens": _STEP_TOKENS}
        ours["seed"] = args.process_index // planned.gpus
        if _private.is_vllm_available(min_version="0.34.0"):  # It would cap the trainer's memory too.
            ours["enable_extensible_kv_cache"] = False
    options = sampler.get("backend_options", {})
    options = options | {"engine_args": ours | options.get("engine_args", {})}
    return sampler | {"backend_options": options}, min(planned.gpus, args.world_size)


class GapCheck:
    """Compares a sampler's log-probs with those of the weights that it was handed, for each batch.

    A few rows give the gap. Many rows, and the base model as a rival, judge the first one and any that has
    doubled since.
    """

    def __init__(self, model: models.Model, scorer: TokenScorer, args: OnlineMartingaleConfig) -> None:
        self._model, self._scorer, self._args = model, scorer, args
        self._judged: float | None = None

    def __call__(self, wrapped: nn.Module, records: Sequence[Record], writer: Weights | None) -> float | None:
        """Every rank must call it. `writer` is the adapter that sampled, if that is not the current one."""
        limit, per_pass = self._args.max_logprob_gap, self._args.per_device_train_batch_size
        usable = [record for record in records if record.drop_cause is None]
        if not (rows := rows_with_logprobs(usable, self._args.max_length)):
            return None
        if self._judged is not None:
            few = rows[:: math.ceil(len(rows) / _FEW_ROWS)]
            gap = measure_gap(self._model, wrapped, self._scorer, few, None, per_pass, writer).gap
            usual = min(max(2 * self._judged, FP32_NOISE), limit or math.inf)
            if sharding.on_every_rank(gap <= usual):
                return gap
        found = measure_gap(self._model, wrapped, self._scorer, rows, {}, per_pass, writer)
        self._judged = found.gap

        def judge() -> list[None]:
            if limit is not None and (fault := found.fault(limit)):
                raise MartingaleError(
                    f"{fault} Check the sampler's model, its quantization, and that it applies the adapter. "
                    "To train on such rollouts anyway, set max_logprob_gap to null."
                )
            return []

        sharding.from_each_rank(judge)
        return found.gap
