"""One of two CPU ranks. Usage: worker.py MODELS OUTPUT SCENARIO..."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, training_args

from benchmarks.tensor_memory import TensorMemory
from martingale_trl import MartingaleError
from martingale_trl.training import head, sharding
from martingale_trl.training.config import PolicyConfig
from tests.distributed.scenarios import RANKS, TWISTS, scenario_trainer

DEEPSPEED = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
FSDP = os.environ.get("ACCELERATE_USE_FSDP") == "true"
ON_CPU = not torch.cuda.is_available()


def shard_even_a_tiny_model():
    finish_config = PolicyConfig.__post_init__

    def and_shard(args):
        finish_config(args)
        zero = args.deepspeed_plugin.deepspeed_config["zero_optimization"]
        # At full size the small adapter weights stay gathered, and the rest do not.
        zero["stage3_param_persistence_threshold"] = 100 if args.output_dir.endswith(":like-gpu") else 0
        zero |= {"reduce_bucket_size": 5000, "sub_group_size": 10**6}

    PolicyConfig.__post_init__ = and_shard


def held_share(model):
    """The share of the model's weights that this rank has in memory."""
    weights = list(model.parameters())
    held = sum(w.to_local().numel() if isinstance(w, DTensor) else w.numel() for w in weights)
    held += sum(w.ds_tensor.numel() for w in weights if hasattr(w, "ds_tensor"))
    return held / sum(getattr(w, "ds_numel", w.numel()) for w in weights)


class Watch(TrainerCallback):
    def __init__(self):
        self.held = []

    def on_step_end(self, args, state, control, model, **_):
        self.held.append(held_share(model))


class BreakRankOne(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        if args.process_index == 1 and state.global_step == 1:
            embedding = model.get_input_embeddings()
            embedding.register_forward_hook(lambda _module, _inputs, output: output * torch.nan)


def run(name, models, output):
    scenario, _, twist = name.partition(":")
    watch = Watch()
    head._ONE_PASS_DEVICES = () if twist == "like-gpu" else ("cpu",)
    trainer = scenario_trainer(
        scenario,
        models,
        output / name,
        RANKS,
        use_cpu=ON_CPU and not (DEEPSPEED or FSDP),
        save_strategy="no" if twist else "steps",
        save_steps=2,
        callbacks=[watch, BreakRankOne()] if twist == "nan" else [watch],
        **{"bf16": False} | TWISTS.get(twist, {}),
    )
    held_at_load = held_share(trainer.model)
    trainer.train(output / scenario / "checkpoint-2" if twist == "resume" else None)
    trainer.save_model()
    return {
        "held_at_load": held_at_load,
        "held": watch.held,
        "log": trainer.state.log_history,
        "wrapper": "FSDPModule"
        if isinstance(trainer.model, FSDPModule)
        else type(trainer.model_wrapped).__name__,
        "stage": trainer.model_wrapped.zero_optimization_stage() if DEEPSPEED else None,
        "optimizer": type(trainer.model_wrapped.basic_optimizer).__name__ if DEEPSPEED else None,
        "dtype": str(trainer.model.dtype),
    }


def main(models, output, *names):
    sharding.FILE_BYTES = 40_000
    if FSDP and ON_CPU:
        # Accelerate chooses FSDP only for GPUs, so it is told that the CPUs are some.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
        PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
        training_args.is_torch_bf16_gpu_available = lambda: True
    if DEEPSPEED:
        shard_even_a_tiny_model()
    if DEEPSPEED and ON_CPU:
        # Accelerate offers DeepSpeed no CPU backend of its own.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
        training_args.is_torch_bf16_gpu_available = lambda: True
    for name in names:
        with TensorMemory() if name.endswith(":memory") else nullcontext() as memory:
            try:
                report = run(name, Path(models), Path(output))
            except MartingaleError as error:
                report = {"error": str(error)}
        report["peak_bytes"] = memory and memory.peak
        (Path(output) / f"{name}.rank{os.environ['RANK']}.json").write_text(json.dumps(report))
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
