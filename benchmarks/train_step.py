"""Training speed and memory, side by side: python benchmarks/train_step.py [--json]

Each way of `train_step_ways.py` runs in a process of its own, on a GPU if there is one.
"""

import argparse
import json
import math
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from statistics import NormalDist
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tensor_memory import TensorMemory
from train_step_ways import WAYS, Task
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from martingale_trl import MartingaleConfig
from martingale_trl.data.records import Record
from martingale_trl.hardware import fastest_dtype, keep_freed_memory, use_one_gpu
from martingale_trl.reporting.tables import align

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4
ON_GPU = torch.cuda.is_available()
CREDITS = {"whole": {}, "last12": {"answer_credit_tokens": 12, "kl_scope": "credited"}}


def long_tailed_records(count: int, median: int) -> list[Record]:
    """Completions at even quantiles of a log-normal, capped as a token limit would; prompts half as long."""
    rng = random.Random(0)
    scores = [NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)]
    rng.shuffle(scores)

    def tokens(length: float) -> list[int]:
        return [rng.randrange(100, 49_000) for _ in range(round(length))]

    return [
        Record(
            str(i),
            str(i),
            beliefs=[rng.random(), rng.random()],
            prompt_ids=tokens(median / 2 * rng.uniform(0.7, 1.3)),
            completion_ids=tokens(median * min(math.exp(0.8 * score), 4)),
        )
        for i, score in enumerate(scores)
    ]


def load_model(name: str) -> Any:
    torch.manual_seed(0)
    if name == "smollm2":
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=fastest_dtype())
    else:
        config = Qwen3Config(
            vocab_size=151_936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=2,
            num_attention_heads=16, num_key_value_heads=8, head_dim=128,
        )  # fmt: skip
        model = AutoModelForCausalLM.from_config(config, dtype=fastest_dtype())
    model = get_peft_model(model, LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"))
    for weight_name, weight in model.named_parameters():
        if "lora_B" in weight_name:  # as in a later round, so that the KL term is not 0
            torch.nn.init.normal_(weight, std=0.005)
    return model.to("cuda" if ON_GPU else "cpu")


def measure(model: str, credit: str, way: str, options: argparse.Namespace) -> dict[str, Any]:
    sys.stdout = sys.stderr
    keep_freed_memory()
    records = long_tailed_records(options.rows, options.median_length)
    lengths = [len(record.prompt_ids) + len(record.completion_ids) for record in records]
    with tempfile.TemporaryDirectory() as folder:
        args = MartingaleConfig(
            output_dir=folder,
            use_cpu=not ON_GPU,
            bf16=fastest_dtype() == "bfloat16",
            reward_mode="martingale",
            scale_rewards="std",
            learning_rate=0.0,  # Every way and its warm-up then see the same weights.
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            activation_checkpointing=options.checkpointing,
            max_length=None,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **CREDITS[credit],
        )
        task = Task(load_model(model), AutoTokenizer.from_pretrained(SMOLLM2), records, args)

        # The batch with the longest row is the warm-up, and gives the memory figure.
        first = lengths.index(max(lengths)) // BATCH * BATCH
        warm_up = WAYS[way](replace(task, records=records[first : first + BATCH]))
        weights = list(task.model.parameters())
        with TensorMemory(ignoring=weights) as memory:
            warm_up()

        job = WAYS[way](task)
        start = time.perf_counter()
        steps = job()  # It reads each loss, which waits for the GPU.
        seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if ON_GPU else memory.peak + sum(w.nbytes for w in weights)
    speed = {"tokens_per_second": sum(lengths) / seconds, "peak_mib": peak / 2**20}
    return {"model": model, "credit": credit, "way": way, "tokens": sum(lengths), **speed, "steps": steps}


def disagreement(result: dict[str, Any], ours: dict[str, Any]) -> float | None:
    """The largest difference in a step's loss or gradient norm, relative to the largest of those values."""
    if result["way"] == "floor":
        return None
    found, expected = torch.tensor(result["steps"]), torch.tensor(ours["steps"])
    return ((found - expected).abs().amax(0) / expected.abs().amax(0)).max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["smollm2", "qwen3"], default=["smollm2", "qwen3"])
    parser.add_argument("--credits", nargs="+", choices=CREDITS, default=list(CREDITS))
    parser.add_argument(
        "--rows", type=int, default=64 if ON_GPU else 16, choices=range(8, 1025, BATCH), metavar="N"
    )
    parser.add_argument("--median_length", type=int, default=600 if ON_GPU else 60, help="of a completion")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    ways = [way for way in WAYS if "liger" not in way or (ON_GPU and find_spec("liger_kernel"))]

    use_one_gpu()
    results = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for model, credit in product(options.models, options.credits):
            group = {way: pool.submit(measure, model, credit, way, options).result() for way in ways}
            for result in group.values():
                result["time_over_ours"] = group["ours"]["tokens_per_second"] / result["tokens_per_second"]
                result["disagreement"] = disagreement(result, group["ours"])
                results.append(result)

    device = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} thread(s)"
    if options.json:
        print(json.dumps({"device": device, "dtype": fastest_dtype(), "results": results}, indent=2))
    else:
        formats = {"model": "", "credit": "", "way": "", "tokens_per_second": ".1f", "time_over_ours": ".2f"}
        formats |= {"peak_mib": ",.0f", "disagreement": ".1e"}
        cells = [
            ["-" if r[k] is None else format(r[k], spec) for k, spec in formats.items()] for r in results
        ]
        print(f"{device}, {fastest_dtype()}\n{align([list(formats), *cells])}")
    tolerance = 1e-3 if fastest_dtype() == "float32" else 5e-2
    if not all((result["disagreement"] or 0) <= tolerance for result in results):
        sys.exit(f"error: the ways' losses or gradients differ by more than {tolerance}")


if __name__ == "__main__":
    main()
