"""All that depends on how ranks share a model: DDP, DeepSpeed's ZeRO, or FSDP2.

Under ZeRO-3 and FSDP2 a weight is whole only while its module runs, and every rank must make the same calls
in the same order. That goes for each function here that takes a model or a trainer.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_prepare_model, gather_object, parse_flag_from_env
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from martingale_trl.errors import MartingaleError
from martingale_trl.training import _private

FILE_BYTES = 4 * 2**30
_LONGEST_WAIT = timedelta(days=1)  # A rank that dies ends the wait at once.
Item = TypeVar("Item")


# What the set-up is


def zero_stage(args: TrainingArguments) -> int | None:
    return None if args.deepspeed_plugin is None else args.deepspeed_plugin.zero_stage


def shards_weights(args: TrainingArguments) -> bool:
    return zero_stage(args) == 3 or bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def keeps_fp32_copy(args: TrainingArguments) -> bool:
    """DeepSpeed adds up steps in a copy of its own, so the model's weights may be in half precision."""
    return zero_stage(args) is not None


def needs_one_dtype(args: TrainingArguments) -> bool:
    """ZeRO-3 cannot gather an fp32 adapter together with a bf16 base."""
    return zero_stage(args) == 3


def refuse_other_parallelism(trainer: Trainer) -> None:
    parallelism = trainer.accelerator.parallelism_config
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        raise MartingaleError("tensor and sequence parallelism are not supported. Use ZeRO-3.")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise MartingaleError("FSDP1 is not supported. Set fsdp_version: 2, or use ZeRO-3.")


def keep_gradients_sharded(trainer: Trainer) -> None:
    """Or FSDP2 would hold whole gradients on every rank while it accumulates."""
    if trainer.is_fsdp_enabled:
        trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True


def require_started(trainer: Trainer) -> None:
    if (trainer.is_deepspeed_enabled and trainer.deepspeed is None) or (
        trainer.is_fsdp_enabled and not isinstance(trainer.model, FSDPModule)
    ):
        raise MartingaleError(
            "under DeepSpeed or FSDP, evaluate() must follow train(). Use eval_on_start=True."
        )


# Working together


def from_each_rank(work: Callable[[], list[Item]], group: Any = None) -> list[list[Item]]:
    """Every rank's result, in rank order. One rank's error is raised on all, or the rest would wait."""
    result: list[Item] | str
    try:
        result = work()
    except (MartingaleError, OSError) as error:
        result = str(error)
    if group is None:
        results = gather_object([result])
    else:
        results = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(results, result, group)
    for result in results:
        if isinstance(result, str):
            raise MartingaleError(result)
    return results


def on_every_rank(is_true: bool) -> bool:
    """For a choice that all must make alike, from numbers whose rounding may differ between them."""
    return all(gather_object([is_true]))


def waiting_group() -> Any:
    """All ranks, on gloo. Waiting in NCCL would spin on the GPUs, and give up after `ddp_timeout`."""
    return _gloo_group(distributed.group.WORLD) if distributed.is_initialized() else None


@cache
def _gloo_group(world: Any) -> Any:
    return distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)


def weights_are_finite(model: nn.Module, accelerator: Accelerator) -> bool:
    """Of the trained weights."""
    broken = torch.zeros((), device=accelerator.device)
    for weight in model.parameters():
        if weight.requires_grad:
            broken += (~local_part(weight).isfinite()).any().to(broken.device)
    if any(local_part(weight) is not weight for weight in model.parameters()):
        broken = accelerator.reduce(broken, "sum")
    return not broken.item()


def local_part(weight: Tensor) -> Tensor:
    """What this rank holds of a weight."""
    if isinstance(weight, DTensor):
        return weight.to_local()
    return weight if (shard := _private.zero3_shard(weight)) is None else shard


@contextmanager
def sharded_like_the_policy(model: nn.Module, accelerator: Accelerator) -> Iterator[nn.Module]:
    """A second, frozen model, for forward passes only."""
    if accelerator.is_fsdp2:
        yield fsdp2_prepare_model(accelerator, model.requires_grad_(False)).eval()
    else:
        yield (engine := _private.prepare_deepspeed(model, accelerator))
        engine.destroy()


# Whole weights


@contextmanager
def loading_whole_models() -> Iterator[None]:
    """Or a model that one rank loads, such as a judge, would be sharded, and wait for the other ranks."""
    with ExitStack() as stack:
        if is_deepspeed_zero3_enabled():
            stack.callback(_private.set_hf_deepspeed_config, _private.hf_deepspeed_config())
            _private.unset_hf_deepspeed_config()
        yield


@contextmanager
def whole_model(trainer: Trainer) -> Iterator[None]:
    """Inside, each rank can run `trainer.model` as often as it likes, even if it is sharded.

    TRL's `unwrap_model_for_generation` would lose the checkpointing options, and the hooks after an error.
    """
    with _gathered(trainer, list(trainer.model.parameters())), ExitStack() as stack:
        handles = _private.zero3_hooks(trainer.model_wrapped) if zero_stage(trainer.args) == 3 else []
        for module in (module for module in trainer.model.modules() if isinstance(module, FSDPModule)):
            module.unshard()
            stack.callback(module.reshard)
            handles += _private.fsdp_hooks(module)
        for handle in dict.fromkeys(handles):
            hooks: Any = handle.hooks_dict_ref()
            stack.callback(hooks.__setitem__, handle.id, hooks[handle.id])
            hooks[handle.id] = lambda *_: None
        yield


def whole_adapter(trainer: Trainer, everywhere: bool = False) -> dict[str, Tensor]:
    """Its weights, on rank 0 or on every rank. The base model stays sharded."""
    weights = _adapter_weights(trainer.model)
    with _gathered(trainer, list(weights.values())):
        return _whole_copies(weights, everywhere or trainer.args.process_index == 0, are_gathered=True)


@contextmanager
def _gathered(trainer: Trainer, weights: list[Tensor]) -> Iterator[None]:
    if zero_stage(trainer.args) != 3:
        yield
        return
    trainer.model_wrapped.empty_partition_cache()  # It waits for any prefetch that is under way.
    with _zero3_gathered(weights):
        yield


def _zero3_gathered(weights: list[Tensor]) -> Any:
    import deepspeed

    return deepspeed.zero.GatheredParameters(weights)


def _adapter_weights(model: PeftModel) -> dict[str, Tensor]:
    weights = model.state_dict(keep_vars=True).items()
    return {key: w for key, w in weights if w.requires_grad or model.active_adapter in key.split(".")}


def _whole_copies(weights: dict[str, Tensor], wanted: bool, are_gathered: bool = False) -> dict[str, Tensor]:
    """In host memory, on the ranks that want them."""
    copies = {}
    for name, weight in weights.items():
        with (
            nullcontext()
            if are_gathered or _private.zero3_shard(weight) is None
            else _zero3_gathered([weight])
        ):
            whole = (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()
            if wanted:
                copies[name] = whole.to("cpu", copy=True)
    return copies


def save_sharded_model(model: PreTrainedModel | PeftModel, folder: Path, writes: bool) -> None:
    """The adapter alone, or else one file at a time. `Trainer` would first gather all on one rank."""
    if isinstance(model, PeftModel):
        tensors = _whole_copies(_adapter_weights(model), writes)
        if writes:
            model.save_pretrained(folder, state_dict=tensors)
        return
    groups = list(_file_sized_groups(model))
    file_of: dict[str, str] = {}
    if writes:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier save's single file would be loaded in place of ours.
        for stale in (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME):
            (folder / stale).unlink(missing_ok=True)
    for number, group in enumerate(groups, start=1):
        tensors = _whole_copies(group, writes)
        if writes:
            file_name = f"model-{number:05}-of-{len(groups):05}.safetensors"
            file_of |= dict.fromkeys(_write_file(model, tensors, folder / file_name), file_name)
    if writes:
        index = {"metadata": {"total_size": sum(_bytes(w) for g in groups for w in g.values())}}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index | {"weight_map": file_of}, indent=2))


def _write_file(model: PreTrainedModel, tensors: dict[str, Tensor], path: Path) -> list[str]:
    """By way of `save_pretrained`, which gives the tensors their stored names and writes the configs."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        model.save_pretrained(scratch, state_dict=tensors, max_shard_size=2**62)
        for file in Path(scratch).iterdir():
            file.replace(path if file.name == SAFE_WEIGHTS_NAME else path.parent / file.name)
    with safe_open(path, "pt") as written:
        return list(written.keys())


def _file_sized_groups(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size, seen = 0, set()
    for name, weight in model.state_dict(keep_vars=True).items():
        if id(weight) in seen:  # a tied weight
            continue
        seen.add(id(weight))
        if group and size + _bytes(weight) > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = weight
        size += _bytes(weight)
    yield group


def _bytes(weight: Tensor) -> int:
    return _private.whole_numel(weight) * weight.element_size()
