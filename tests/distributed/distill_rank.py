"""`fine_tune` on one of two CPU ranks, which Accelerate would otherwise not give to DeepSpeed."""

import os
from functools import wraps

from accelerate import DistributedType, PartialState
from transformers import training_args
from trl import SFTTrainer

from martingale_trl.experiments.plant import fine_tuning as plant


@wraps(plant.fine_tune)  # A job reads its arguments by their declared types.
def fine_tune(*args):
    seen = {}
    build_config, save = plant._sft_config, SFTTrainer.save_model

    def sharding_even_a_tiny_model(*settings):
        config = build_config(*settings)
        zero = config.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero |= {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000, "sub_group_size": 10**6}
        return config

    def noting_shards(trainer, *args, **kwargs):
        seen["sharded"] = all(hasattr(weight, "ds_tensor") for weight in trainer.model.parameters())
        seen["ranks"] = trainer.args.world_size
        save(trainer, *args, **kwargs)

    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
        training_args.is_torch_bf16_gpu_available = lambda: True
        plant._sft_config = sharding_even_a_tiny_model
    SFTTrainer.save_model = noting_shards
    counts = plant.fine_tune(*args)
    return counts and counts | seen
