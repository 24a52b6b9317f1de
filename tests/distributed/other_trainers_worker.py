"""One of two CPU ranks, for the reward functions and the callback. Usage: THIS_FILE OUTPUT LAUNCH-RUN..."""

import json
import os
import sys
from copy import deepcopy
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import set_seed

from martingale_trl import BrierReward, MartingaleError, MartingaleEvalCallback, MartingaleReward
from tests.distributed.worker import Watch
from tests.training.forecaster import QUESTIONS, SAMPLING, prompts, rl_trainer, sft_trainer, watch_rewards
from tests.training.helpers import lora, make_trainer

WINDOW = 40
ZERO3 = {
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 40,  # As at full size, the smallest weights stay gathered.
        "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": 5000,
        "sub_group_size": 10**6,
    },
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
}


def rewarded(kind, model, folder, resume=None, **settings):
    rewards = [MartingaleReward(window_size=WINDOW, min_questions=3), BrierReward(window_size=WINDOW)]
    trainer = rl_trainer(kind, folder, rewards, model=model, per_device_train_batch_size=8, **settings)
    batches = watch_rewards(trainer)
    trainer.train(resume)
    return {"batches": batches, "log": trainer.state.log_history}


def evaluated(kind, model, folder, evaluation, **settings):
    set_seed(0)
    if kind == "grpo":
        trainer = rl_trainer(kind, folder, BrierReward(), model=model, **settings)
    elif kind == "sft":
        trainer = sft_trainer(
            folder, model=model, peft_config=lora(lora_dropout=0.3), learning_rate=0.2, **settings
        )
    else:
        packed = {"per_device_train_batch_size": 1, "activation_checkpointing": True, "bf16": False}
        trainer = make_trainer(folder, model=model, learning_rate=0.01, **packed | settings)
    trainer.add_callback(watch := Watch())
    if evaluation is not None:
        defaults = SAMPLING | {"questions": QUESTIONS, "eval_steps": 2, "samples_per_question": 4}
        trainer.add_callback(
            MartingaleEvalCallback(trainer, records_dir=folder / "kept", **defaults | evaluation)
        )
    trainer.train()
    trainer.save_model()
    return {
        "log": trainer.state.log_history,
        "held": watch.held,
        "wrapper": type(trainer.model_wrapped).__name__,
    }


def run(name, output, **settings):
    launch, _, job = name.partition("-")
    kind, _, twist = job.partition("-")
    model, folder = str(output / "model"), output / name
    evaluations = {
        "plain": None,
        "evaluated": {},
        "adapter": {"policy": {"backend": "transformers", "backend_options": {"dtype": "float32"}}},
        # Rank 1 has nothing to sample, and rank 0 alone loads the judge.
        "one-question": {
            "questions": QUESTIONS[:1],
            "readout": "judge",
            "judge": {"model": model},
            "judge_max_new_tokens": 4,
        },
        "wrong-base": {"policy": {"model": str(output / "other")}},
    }
    if twist in evaluations:
        return evaluated(kind, model, folder, evaluations[twist], **settings)
    if twist == "resumed":
        return rewarded(kind, model, folder, str(output / f"{launch}-{kind}" / "checkpoint-2"), **settings)
    if twist == "bad-outcome":  # in rank 1's share of the batch
        rows = prompts(4).map(lambda _, row: {"outcome": 7 if row == 3 else 1}, with_indices=True)
        return rewarded(kind, model, folder, rows=rows, shuffle_dataset=False, **settings)
    return rewarded(kind, model, folder, save_strategy="steps", save_steps=2, **settings)


def main(output, *names):
    for name in sorted(names):  # DDP comes before ZeRO-3, and a run before its resumption.
        settings = {}
        if name.startswith("zero3"):
            settings = {"use_cpu": False, "deepspeed": deepcopy(ZERO3)}
            AcceleratorState._reset_state(reset_partial_state=True)
            # Accelerate offers DeepSpeed no CPU backend of its own.
            PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
        try:
            report = run(name, Path(output), **settings)
        except MartingaleError as error:
            report = {"error": str(error)}
        (Path(output) / f"{name}.rank{os.environ['RANK']}.json").write_text(json.dumps(report))
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
