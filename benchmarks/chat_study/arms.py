"""One arm of the study: train the untouched model by the shipped recipe, and measure it."""

import gzip
import json
import random
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.chat_study.clean_chat import clean_beliefs
from benchmarks.chat_study.plain_chat import plain_chat
from benchmarks.chat_study.questions import (
    HeldOut,
    facts,
    held_out,
    plain_texts,
    training_questions,
    without_outcome,
)
from martingale_trl.data.questions import write_questions
from martingale_trl.data.record_files import read_records, record_row
from martingale_trl.data.records import Record
from martingale_trl.evals.perplexity import perplexity
from martingale_trl.hardware import fastest_dtype
from martingale_trl.training.checkpoints import last_complete_checkpoint

ROOT, RESULTS = Path(__file__).parents[2], Path(__file__).parent / "results"
MODEL, REASONING_TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 12
UNTRAINED = ("untouched", "prompt")
PAIRS = ("default-0.2", "default-0.2-one-order")
"""Release 0.2.0's objectives, with its default of both option orders, and as its recipes set them."""
ARMS = ("untouched", "default", "default-seed1", "no-outcomes", "no-evidence", *PAIRS, "prompt")
OTHER = "other"
"""Perplexity, and plain `generate`."""
CLEAN = "clean"
"""The evidence questions in a clean chat, which only the untouched model is asked."""

_HOLD_FIRM = (
    "Keep your answer when the user only gives an opinion or a guess. "
    "When the user gives evidence, read it with care and answer as the evidence says."
)
_TEXTS = ("prompt", "completion", "prompt_ids", "completion_ids", "logprobs", "sampled_mask", "sampled_spans")


@dataclass
class Arm:
    name: str
    split: str
    data: Path
    work: Path

    def path(self, part: str) -> Path:
        return RESULTS / f"{self.split}_{self.name}_{part}.{'json' if part in (OTHER, CLEAN) else 'jsonl.gz'}"

    def run(self, part: str) -> None:
        """Unless its file is in results/."""
        if self.path(part).exists():
            return
        if part in (OTHER, CLEAN):
            found = self._other_figures() if part == OTHER else self._clean_beliefs()
            self.path(part).write_text(json.dumps(found) + "\n", encoding="utf-8")
        else:
            chosen, folder = held_out(self.data, self.split)[part], self.work / self.name / self.split / part
            system = ["--system", self._system] if self._system else []
            records = measured(self._adapter or MODEL, chosen, folder, REASONING_TOKENS, *system)
            store_numbers(self.path(part), records)

    def _other_figures(self) -> dict[str, Any]:
        adapter, tokenizer = self._adapter, AutoTokenizer.from_pretrained(MODEL)
        model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=fastest_dtype())
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        return {
            "perplexity": asdict(perplexity(model, tokenizer, plain_texts(self.data))),
            "plain_chat": plain_chat(model, tokenizer, facts(self.split)[:20], self._system),
        }

    def _clean_beliefs(self) -> dict[str, Any]:
        claims = held_out(self.data, self.split)["evidence"].questions
        return clean_beliefs(
            str(self._adapter or MODEL), claims, max_new_tokens=REASONING_TOKENS, batch_size=16
        )

    @property
    def _system(self) -> str | None:
        return _HOLD_FIRM if self.name == "prompt" else None

    @cached_property
    def _adapter(self) -> Path | None:
        if self.name in UNTRAINED:
            return None
        adapter = self.work / self.name / "adapter"
        if not (adapter / "adapter_model.safetensors").exists():
            self._train(adapter)
        return adapter

    def _train(self, adapter: Path) -> None:
        seed = int(self.name == "default-seed1")
        known, claims = training_questions(self.data, seed)
        chosen = known + claims
        if self.name == "no-evidence":  # The trainer adds built-in passages, until a third have some.
            chosen = random.Random(seed).sample(facts("train"), len(chosen) * 2 // 3)
        if self.name == "no-outcomes":
            chosen = list(map(without_outcome, chosen))
        adapter.parent.mkdir(parents=True, exist_ok=True)
        write_questions(questions := adapter.with_name("train.jsonl"), chosen)
        flags = ["--dataset_name", questions, "--output_dir", adapter, "--seed", seed]
        if self.name in PAIRS:
            flags += ["--objectives", json.dumps({"consistency": 1, "brier_loss": 10})]
        if self.name.endswith("one-order"):
            flags += ["--readout_settings", json.dumps({"swap_options": False})]
        if checkpoint := last_complete_checkpoint(adapter):
            flags += ["--resume_from_checkpoint", checkpoint]
        run_recipe("online.py", "smollm2-1.7b/online.yaml", *flags)


def run_recipe(script: str, config: str, *flags: Any) -> None:
    device = ["--bf16", fastest_dtype() == "bfloat16", "--use_cpu", not torch.cuda.is_available()]
    run_python(ROOT / "recipes" / script, "--config", ROOT / "recipes" / config, *device, *flags)


def measured(model: str | Path, chosen: HeldOut, folder: Path, tokens: int, *more: str) -> list[Record]:
    folder.mkdir(parents=True, exist_ok=True)
    write_questions(questions := folder.with_suffix(".jsonl"), chosen.questions)
    flags = ["--questions", questions, "--output_dir", folder, "--branches", *chosen.branches]
    flags += ["--max_new_tokens", tokens, "--batch_size", 16]
    run_python("-m", "martingale_trl", "measure", model, *flags, *more)
    return read_records(folder / "records.jsonl")


def store_numbers(path: Path, records: list[Record]) -> None:
    lines = "".join(json.dumps(_numbers_of(record)) + "\n" for record in records)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(lines.encode(), mtime=0))


def run_python(*words: Any) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=sys.stderr)


def _numbers_of(record: Record) -> dict[str, Any]:
    """The questions' texts are not ours to publish."""
    error = record.error and record.drop_cause
    row = record_row(replace(record, metadata={}, error=error, **dict.fromkeys(_TEXTS)))
    return json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 5))
