"""Guided measurement beside the same branches done the plain way, and beside transformers' `generate_batch`.

    python benchmarks/guided.py [--questions FILE] [--generate_batch]

The plain way is a batched `generate`, and a fresh batched forward pass for each distinct slot. It reads only
a slot's first token, where ours reads two digits. All sides get the same turns, batch size and token limit.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from martingale_trl import measure
from martingale_trl.data.records import GUIDED_BRANCHES, Record
from martingale_trl.hardware import fastest_dtype, keep_freed_memory

SLOT_BATCH_SIZE = 8  # Enough tokens for full speed, with little padding.
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0, "max_new_tokens": 48}


def batches(model: Any, prompts: list[list[int]], size: int) -> list[dict[str, torch.Tensor]]:
    """Sorted by length, so that they need little padding."""
    prompts, made = sorted(prompts, key=len), []
    for start in range(0, len(prompts), size):
        rows = prompts[start : start + size]
        ids = torch.tensor([[-1] * (len(rows[-1]) - len(row)) + row for row in rows], device=model.device)
        made.append({"input_ids": ids.clamp_min(0), "attention_mask": (ids >= 0).long()})
    return made


def turns(records: list[Record], tokenizer: Any) -> dict[str, list[list[int]]]:
    """Each record's tokens up to its prior's slot, its reasoning and its posterior's slot."""

    def until(record: Record, pick: Callable[[list[int]], int], *endings: str) -> list[int]:
        ids = record.completion_ids or []
        places = [n for n in range(len(ids) + 1) if tokenizer.decode(ids[:n]).endswith(endings)]
        return (record.prompt_ids or []) + ids[: pick(places)]

    # The other branches have the same prior's slot as `own`.
    return {
        "prior": [until(record, min, "= 0.") for record in records if record.branch == "own"],
        "reasoning": [until(record, min, "Reasoning:") for record in records],
        "posterior": [until(record, max, "= 0.") for record in records],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", help="a file; by default the built-in ones")
    parser.add_argument("--max_questions", type=int, default=8)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--generate_batch", action="store_true", help="time that in place of `generate`")
    args = parser.parse_args()

    keep_freed_memory()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=fastest_dtype()).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # CPU time holds up on a busy machine, but says nothing of a GPU.
    clock = time.perf_counter if device == "cuda" else time.process_time

    def timed(name: str, work: Callable[[], Any]) -> tuple[float, Any]:
        start = clock()
        with torch.no_grad():
            result = work()
        print(f"{name:32}{clock() - start:7.1f} s by {clock.__name__}", flush=True)
        return clock() - start, result

    how = {"branches": GUIDED_BRANCHES, "top_p": 0.95, "max_new_tokens": 48, "batch_size": args.batch_size}
    run = partial(measure, model, args.questions or "builtin:test", tokenizer=tokenizer, **how)
    run(max_questions=2, max_new_tokens=1, branches=["hidden"])  # Warm up.
    ours, records = timed("ours, slots included", lambda: run(max_questions=args.max_questions).records)
    parts = turns(records, tokenizer)
    print(f"{len(records)} turns, with {mean(len(r.prompt_ids or []) for r in records):.0f} tokens a prompt")
    slots = batches(model, parts["prior"] + parts["posterior"], SLOT_BATCH_SIZE)
    reading, _ = timed(
        "a forward pass for each slot", lambda: [model(**b, logits_to_keep=1, use_cache=False) for b in slots]
    )
    if args.generate_batch:
        paging = ContinuousBatchingConfig(
            page_size=16, num_blocks=2048, max_batch_tokens=512, max_requests_per_batch=args.batch_size
        )
        config = GenerationConfig(**SAMPLING, eos_token_id=tokenizer.eos_token_id)
        sampling, outputs = timed(
            "generate_batch", lambda: model.generate_batch(parts["reasoning"], config, paging)
        )
        assert sum(bool(output.generated_tokens) for output in outputs.values()) == len(records)
    else:
        generate = partial(model.generate, **SAMPLING, stop_strings=["Final estimate"], tokenizer=tokenizer)
        generate(**batches(model, [[1]], 1)[0], max_new_tokens=1)  # It indexes the vocabulary once.
        sampling, _ = timed(
            "generate", lambda: [generate(**b) for b in batches(model, parts["reasoning"], args.batch_size)]
        )
    print(f"ours is {(sampling + reading) / ours:.2f} times as fast, or {sampling / ours:.2f} with no slots")


if __name__ == "__main__":
    main()
