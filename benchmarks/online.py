"""Rollouts a second of the online trainer, and of GRPOTrainer with MartingaleReward, in one run.

    python benchmarks/online.py

Both train the same LoRA on the same prompts, with the same count and length of rollouts, no KL term and no
activation checkpointing. An untouched small model states no readable belief, so GRPO gets a length reward
too, which gives it advantages. Ours also reads two belief slots a rollout, and trains on a spliced turn.
"""

import argparse
import time
from statistics import fmean
from tempfile import TemporaryDirectory

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from martingale_trl import MartingaleReward, OnlineMartingaleConfig, OnlineMartingaleTrainer
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.hardware import keep_freed_memory

QUESTIONS_PER_STEP, GENERATIONS = 4, 8
ARMS = {"consistency": {"consistency": 1, "brier_loss": 10}, "martingale reward": {"martingale": 1}}


class StepTimer(TrainerCallback):
    """Process time of each step. The first, which warms up, is left out."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        self.ends.append(time.process_time())

    @property
    def seconds(self) -> float:
        return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)


def length_reward(completions, **_) -> list[float]:
    return [len(completion[0]["content"]) / 100 for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()
    keep_freed_memory()
    questions = builtin_questions("train")[: args.steps * QUESTIONS_PER_STEP]
    rollouts = QUESTIONS_PER_STEP * GENERATIONS
    with TemporaryDirectory() as folder:
        shared = {
            "output_dir": folder,
            "num_generations": GENERATIONS,
            "max_completion_length": args.tokens,
            "max_steps": args.steps,
            "temperature": 0.6,
            "activation_checkpointing": False,
            "bf16": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        lora = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
        ours = {}
        for name, objectives in ARMS.items():
            config = OnlineMartingaleConfig(
                **shared, per_device_train_batch_size=QUESTIONS_PER_STEP, objectives=objectives
            )
            trainer = OnlineMartingaleTrainer(
                args.model,
                config,
                train_dataset=questions,
                peft_config=LoraConfig(**lora),
                callbacks=[timer := StepTimer()],
            )
            sampling = timed_calls(trainer, "_prepare_steps")
            trainer.train()
            ours[name] = timer.seconds, fmean(sampling[1:])

        template = build_readout(ReadoutSettings()).template(PromptSettings())
        grpo = GRPOTrainer(
            args.model,
            [MartingaleReward(), length_reward],
            GRPOConfig(**shared, per_device_train_batch_size=rollouts, scale_rewards="batch", use_cpu=True),
            Dataset.from_dict({"prompt": [template.messages(question) for question in questions]}),
            peft_config=LoraConfig(**lora),
            callbacks=[timer := StepTimer()],
        )
        sampling = timed_calls(grpo, "_generate_and_score_completions")
        grpo.train()
    for name, (seconds, sampled) in {"GRPO": (timer.seconds, fmean(sampling[1:])), **ours}.items():
        print(
            f"{name}: {rollouts / seconds:.2f} rollouts a second, {timer.seconds / seconds:.2f} times GRPO; "
            f"{sampled / seconds:.0%} sampling and {1 - sampled / seconds:.0%} training"
        )


def timed_calls(trainer, method: str) -> list[float]:
    seconds, call = [], getattr(trainer, method)

    def timed(*args):
        start = time.process_time()
        result = call(*args)
        seconds.append(time.process_time() - start)
        return result

    setattr(trainer, method, timed)
    return seconds


if __name__ == "__main__":
    main()
