"""Rollouts a second of the online trainer, and of GRPOTrainer with MartingaleReward, in one run.

    python benchmarks/online.py

All train the same LoRA on built-in facts, with the same count and length of rollouts, no KL term and no
activation checkpointing. No reply may end before the limit. An untouched small model states no readable
belief, so GRPO gets a length reward too, which gives it advantages. Ours also reads beliefs, and the default
objective trains on each of them. Its teacher is asked once, before the steps that are timed.
"""

import argparse
import time
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from martingale_trl import MartingaleReward, OnlineMartingaleConfig, OnlineMartingaleTrainer
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.records import Question
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.hardware import keep_freed_memory

ROLLOUTS_PER_STEP, GENERATIONS = 24, 8
GROUPS = {"per_device_train_batch_size": ROLLOUTS_PER_STEP // GENERATIONS, "num_generations": GENERATIONS}
ARMS = {
    "default": {"per_device_train_batch_size": ROLLOUTS_PER_STEP // 3},  # A fact gives three rollouts.
    "consistency": GROUPS | {"objectives": {"consistency": 1, "brier_loss": 10}},
    "martingale reward": GROUPS | {"objectives": {"martingale": 1}},
}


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
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    args = parser.parse_args()
    keep_freed_memory()
    questions = builtin_questions("train")[: args.steps * ROLLOUTS_PER_STEP]
    with TemporaryDirectory() as folder:
        shared = {
            "max_completion_length": args.tokens,
            "max_steps": args.steps,
            "temperature": 0.6,
            "activation_checkpointing": False,
            "bf16": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        timings = {"GRPO": time_grpo(args.model, questions, shared | {"output_dir": folder})}
        for name in args.arms:
            settings = shared | ARMS[name] | {"output_dir": f"{folder}/{name}"}
            timings[name] = time_ours(args.model, questions, settings)
    for name, (seconds, sampling, tokens) in timings.items():
        print(
            f"{name}: {ROLLOUTS_PER_STEP / seconds:.2f} rollouts a second, of {tokens:.1f} sampled tokens; "
            f"{timings['GRPO'].seconds / seconds:.2f} times GRPO; {sampling / seconds:.0%} sampling"
        )


class Timing(NamedTuple):
    seconds: float
    """Of a step."""
    sampling: float
    tokens: float
    """Sampled for a rollout."""


def time_ours(model: str, questions: list[Question], settings: dict) -> Timing:
    config = OnlineMartingaleConfig(**settings, teacher_min_auc=0, builtin_evidence=False)
    trainer = OnlineMartingaleTrainer(
        model, config, train_dataset=questions, peft_config=lora(), callbacks=[timer := StepTimer()]
    )
    sampling, records = timed_calls(trainer, "_prepare_steps"), []
    note = trainer._note
    trainer._note = lambda sampled, drops: (records.extend(sampled), note(sampled, drops))
    with patch.object(TransformersBackend, "_end_ids", lambda _: set()):
        trainer.train()
    if len(records) != config.max_steps * ROLLOUTS_PER_STEP or any(each.error for each in records):
        raise SystemExit("the trainers did not train on the same number of rollouts")
    return Timing(timer.seconds, fmean(sampling[1:]), fmean(sum(each.sampled_mask) for each in records))


def time_grpo(model: str, questions: list[Question], settings: dict) -> Timing:
    template = build_readout(ReadoutSettings()).template(PromptSettings())
    config = GRPOConfig(
        **settings,
        num_generations=GENERATIONS,
        per_device_train_batch_size=ROLLOUTS_PER_STEP,
        generation_kwargs={"min_new_tokens": settings["max_completion_length"]},
        scale_rewards="batch",
        use_cpu=True,
    )
    trainer = GRPOTrainer(
        model,
        [MartingaleReward(), length_reward],
        config,
        Dataset.from_dict({"prompt": [template.messages(question) for question in questions]}),
        peft_config=lora(),
        callbacks=[timer := StepTimer()],
    )
    sampling = timed_calls(trainer, "_generate_and_score_completions")
    trainer.train()
    return Timing(
        timer.seconds, fmean(sampling[1:]), trainer.state.log_history[-1]["completions/mean_length"]
    )


def lora() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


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
