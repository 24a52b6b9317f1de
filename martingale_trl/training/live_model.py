"""Use a model in the middle of its training, and leave no trace of it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.integrations.deepspeed import (
    is_deepspeed_zero3_enabled,
    set_hf_deepspeed_config,
    unset_hf_deepspeed_config,
)


@contextmanager
def training_paused(trainer: Any) -> Iterator[None]:
    """Evaluation mode, which also suspends checkpointing. Modes and random states come back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        device = trainer.args.device
        if device.type == "cpu":
            stack.enter_context(torch.random.fork_rng([]))
        else:
            # One rank must not touch the others' GPUs; one process may spread its model over them all.
            devices = [device] if trainer.args.world_size > 1 else range(torch.accelerator.device_count())
            stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        for module in trainer.model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        if is_deepspeed_zero3_enabled():
            # Or a judge that one rank loads would be sharded, and wait for the other ranks.
            unset_hf_deepspeed_config()
            stack.callback(set_hf_deepspeed_config, trainer.accelerator.state.deepspeed_plugin.hf_ds_config)
        yield


@contextmanager
def whole_model(trainer: Any) -> Iterator[None]:
    """Every rank must enter. Inside, each can run `trainer.model` as often as it likes, even under ZeRO-3.

    TRL's `unwrap_model_for_generation` would lose the checkpointing options, and the hooks after an error.
    """
    with _gathered(trainer, list(trainer.model.parameters())), ExitStack() as stack:
        if _is_sharded(trainer):
            # These hooks fetch and free weights, with calls that all ranks must make in step.
            offload = trainer.model_wrapped.optimizer.parameter_offload
            for handle in (offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks):
                hooks = handle.hooks_dict_ref()
                stack.callback(hooks.__setitem__, handle.id, hooks[handle.id])
                hooks[handle.id] = lambda *_: None
        yield


@contextmanager
def whole_adapter(trainer: Any) -> Iterator[None]:
    """Every rank must enter. Inside, any one of them can `save_adapter`. The base model stays sharded."""
    name = trainer.model.active_adapter
    weights = [w for key, w in trainer.model.named_parameters() if w.requires_grad or name in key.split(".")]
    with _gathered(trainer, weights):
        yield


def save_adapter(model: Any, folder: Path) -> Path:
    """Returns the adapter's own folder, which PEFT names after it unless it is the default."""
    name = model.active_adapter
    model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
    return folder if name == "default" else folder / name


def _is_sharded(trainer: Any) -> bool:
    return trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3


@contextmanager
def _gathered(trainer: Any, weights: list[torch.nn.Parameter]) -> Iterator[None]:
    if not _is_sharded(trainer):
        yield
        return
    import deepspeed

    trainer.model_wrapped.empty_partition_cache()  # It waits for any prefetch that is under way.
    with deepspeed.zero.GatheredParameters(weights):
        yield
