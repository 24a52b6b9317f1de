"""Rollouts a second when a vLLM server and the trainer take turns, and when the server samples ahead.

    python -m benchmarks.sampling_ahead

It needs `vllm` on PATH and an idle machine. The server gets one CPU core, and the trainer another. A short
first training warms both up, and sets `num_iterations` so that they take about as long. Each timing runs from
the first step's start to the last one's end, so it includes the first batch, which overlaps nothing.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from martingale_trl import OnlineMartingaleConfig, OnlineMartingaleTrainer
from martingale_trl.hardware import keep_freed_memory
from tests.backends.real_server import VLLM_SHAPE, serving_vllm
from tests.training.guided_model import PROMPT, save_chatty_model


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.starts[0]


def train(
    args: argparse.Namespace, model: str, url: str, batches: int, iterations: int, ahead: bool
) -> dict[str, float]:
    """Gives the last step's log, and the rate."""
    with TemporaryDirectory() as folder:
        config = OnlineMartingaleConfig(
            folder,
            use_vllm=True,
            vllm_mode="server",
            vllm_server_base_url=url,
            sampler={"model": "m"},
            sample_ahead=ahead,
            objectives={"consistency": 1.0},
            prompt_settings=PROMPT,
            max_completion_length=args.tokens,
            per_device_train_batch_size=args.questions,
            num_iterations=iterations,
            logging_steps=iterations,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        questions = [f"Is {n} a prime number?" for n in range(batches * args.questions)]
        lora, timer = LoraConfig(r=16, target_modules="all-linear"), Timer()
        trainer = OnlineMartingaleTrainer(
            model, config, train_dataset=questions, peft_config=lora, callbacks=[timer]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    log = trainer.state.log_history[-2]
    return log | {"seconds": timer.seconds, "rate": log["rollouts"] / timer.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--questions", type=int, default=2, help="in a generation batch")
    parser.add_argument("--tokens", type=int, default=128, help="in a trace")
    args = parser.parse_args()
    servers_core, trainers_core, *_ = sorted(os.sched_getaffinity(0))
    os.environ |= {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    torch.set_num_threads(1)
    keep_freed_memory()
    with TemporaryDirectory() as folder:
        never_ends = {"<|end|>": -50}
        model = save_chatty_model(Path(folder, "model"), never_ends, **VLLM_SHAPE, initializer_range=0.05)
        os.sched_setaffinity(0, {servers_core})  # The server inherits it.
        with serving_vllm(model, Path(folder, "server.log")) as url:
            os.sched_setaffinity(0, {trainers_core})
            train(args, model, url, batches=2, iterations=1, ahead=False)
            trial = train(args, model, url, batches=3, iterations=8, ahead=False)
            iterations = max(round(8 * trial["idle/trainer"] / trial["idle/sampler"]), 1)
            turns, ahead = (train(args, model, url, args.batches, iterations, each) for each in (False, True))
    print(f"{args.batches} generation batches, each trained on {iterations} times")
    for name, log in {"taking turns": turns, "sampling ahead": ahead}.items():
        print(
            f"{name}: {log['rate']:.2f} rollouts a second ({log['seconds']:.0f} s); the server is idle "
            f"{log['idle/sampler']:.0%} of the time, and the trainer {log['idle/trainer']:.0%}"
        )
    print(f"{ahead['rate'] / turns['rate']:.2f} times as many")


if __name__ == "__main__":
    main()
