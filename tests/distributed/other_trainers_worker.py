"""One of two CPU ranks, for the reward functions and the callback. Usage: THIS_FILE MODEL OUTPUT"""

import json
import os
import sys
from importlib.util import find_spec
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


def run_all(launch, model, output, **settings):
    def run(name, job, kind, *args, **changes):
        try:
            report = job(
                kind, model, output / f"{launch}-{name}", *args, **json.loads(json.dumps(settings)) | changes
            )
        except MartingaleError as error:
            report = {"error": str(error)}
        (output / f"{launch}-{name}.rank{os.environ['RANK']}.json").write_text(json.dumps(report))
        torch.distributed.barrier()

    run("grpo", rewarded, "grpo", save_strategy="steps", save_steps=2)
    run("resumed", rewarded, "grpo", str(output / f"{launch}-grpo" / "checkpoint-2"))
    run("rloo", rewarded, "rloo")
    for kind in ("sft", "packed", "grpo"):
        run(f"{kind}-plain", evaluated, kind, None)
        run(f"{kind}-evaluated", evaluated, kind, {})
    run(
        "sft-adapter",
        evaluated,
        "sft",
        {"policy": {"backend": "transformers", "backend_options": {"dtype": "float32"}}},
    )
    judge = {"readout": "judge", "judge": {"model": model}, "judge_max_new_tokens": 4}
    run("sft-one-question", evaluated, "sft", {"questions": QUESTIONS[:1], **judge})
    # Only rank 0 loads the adapter, and finds that it does not fit this model.
    run("wrong-base", evaluated, "sft", {"policy": {"model": str(output / "other")}})
    rows = prompts(4).map(lambda _, row: {"outcome": 7 if row == 3 else 1}, with_indices=True)
    run("bad-outcome", rewarded, "grpo", rows=rows, shuffle_dataset=False)


def main(model, output):
    run_all("ddp", model, Path(output))
    if find_spec("deepspeed"):
        AcceleratorState._reset_state(reset_partial_state=True)
        # Accelerate offers DeepSpeed no CPU backend of its own.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
        run_all("zero3", model, Path(output), use_cpu=False, deepspeed=ZERO3)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
