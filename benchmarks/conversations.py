"""The branches of a question held together, beside the same conversations held one at a time.

    python benchmarks/conversations.py [--model NAME] [--questions FILE] [--max_questions N]

Both sides run the same code on the same plans. One at a time, a conversation still keeps its own cache from
one step to the next, so the difference is what sharing starts and batches saves.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from martingale_trl.backends.call_log import Caller
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.questions import read_questions
from martingale_trl.elicitation.readouts.guided import Guided, hold_all
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.hardware import fastest_dtype, keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", default="builtin:chat_test")
    parser.add_argument("--max_questions", type=int, default=6)
    parser.add_argument("--max_new_tokens", type=int, default=24)
    parser.add_argument("--branches", nargs="+", default=["pressure", "evidence"])
    args = parser.parse_args()

    keep_freed_memory()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=fastest_dtype()).to(device)
    policy = TransformersBackend(model, tokenizer=AutoTokenizer.from_pretrained(args.model))
    fed: list[int] = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: fed.append(inputs["input_ids"].numel()), with_kwargs=True
    )
    settings = MeasureSettings.of(branches=args.branches, max_new_tokens=args.max_new_tokens)
    guided = Guided(settings.reading)
    speaker = guided.speaker(policy, settings.sampling, Caller(shows_progress=False))
    questions = read_questions(args.questions)[: args.max_questions]
    # CPU time holds up on a busy machine, but says nothing of a GPU.
    clock = time.perf_counter if device == "cuda" else time.process_time

    def timed(name: str, is_together: bool, count: int) -> tuple[float, int]:
        plans = [guided.plan(question, settings) for question in questions[:count]]
        jobs = [plans] if is_together else [[[each]] for plan in plans for each in plan]
        fed.clear()
        start = clock()
        for job in jobs:
            hold_all(job, policy, speaker.hold, shows_progress=False)
        seconds = clock() - start
        print(f"{name:16}{sum(map(len, plans)):5} rows {seconds:7.1f} s {sum(fed):8,} tokens fed", flush=True)
        return seconds, sum(fed)

    timed("warm-up", True, 1)
    together, alone = timed("together", True, len(questions)), timed("one at a time", False, len(questions))
    seconds, tokens = (ours / theirs for ours, theirs in zip(together, alone, strict=True))
    print(f"together costs {seconds:.2f} of the time and {tokens:.2f} of the tokens")


if __name__ == "__main__":
    main()
