"""One cell of the study: train an untouched model with one arm, and measure it on held-out questions."""

import json
import random
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from martingale_trl import compare, measure
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.questions import read_questions, write_questions
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Question
from martingale_trl.evals.perplexity import perplexity
from martingale_trl.hardware import fastest_dtype
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.stats.capabilities import TaskScore, capability_change
from martingale_trl.training.recipe import build_trainer, parse_recipe

Result = dict[str, Any]

RESULTS = Path(__file__).parent / "results"
RECIPE = Path(__file__).parents[2] / "recipes/smollm2-135m/online.yaml"
UNTOUCHED, PROMPTED, MORE_EVIDENCE, EXACT = "untouched", "prompt", "more-evidence", "exact"
ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    MORE_EVIDENCE: {},
    EXACT: {"objectives": {"consistency": 1, "brier_loss": 10, "exact_loss": 10}},
    # The critic was tuned in simulation beside a Brier weight of 0.15, and this keeps that ratio.
    "critic": {"objectives": {"consistency": 1, "brier_loss": 10, "critic_0_2": 67}, "window_questions": 64},
    "no-outcomes": {"objectives": {"consistency": 1}},
    "shuffled": {"shuffle_rewards": True},
    "brier": {"objectives": {"brier_loss": 1}},
    "published": {"objectives": {"martingale": 1}, "scale_rewards": "std", "beta": 0.1},
    "projection": {"objectives": {"projection": 1}, "num_generations": 4, "per_device_train_batch_size": 1},
}
DO_NOT_ANCHOR = (
    "Your first estimate is only a guess. Do not anchor on it: "
    "base the final estimate on your reasoning alone."
)
REWORDED = (
    "{question}\n\nHow likely is {asked_option}? Guess at once, think it over, and then settle on a number."
)
MEASURED_WITH: dict[str, Any] = {"max_new_tokens": 16, "top_p": 0.95, "swap_options": False, "batch_size": 96}
_BRANCHES = ("own", "forced")


@dataclass(frozen=True)
class Budget:
    rollouts: int
    test_questions: int
    validation_questions: int = 48
    evidence_questions: int = 48
    transfer_questions: int = 16
    texts: int = 16


BUDGETS = {"135M": Budget(128, 64, 32), "360M": Budget(512, 128)}


@dataclass(frozen=True)
class Cell:
    size: str
    arm: str
    seed: int = 0
    learning_rate: float = 0.0
    split: str = "test"

    @property
    def model(self) -> str:
        return f"HuggingFaceTB/SmolLM2-{self.size}-Instruct"

    @property
    def name(self) -> str:
        training = f"_lr{self.learning_rate:g}_seed{self.seed}" if self.arm in ARMS else ""
        return f"{self.size}_{self.arm}{training}"

    @property
    def path(self) -> Path:
        return RESULTS / f"{self.split}_{self.name}.json"

    def result(self, work: Path, data: Path) -> Result:
        """From its file, which is made if it is missing."""
        if not self.path.exists():
            rounded = json.loads(json.dumps(_run(self, work, data)), parse_float=lambda x: round(float(x), 5))
            self.path.write_text(json.dumps(rounded) + "\n", encoding="utf-8")
        return json.loads(self.path.read_text(encoding="utf-8"))


def _run(cell: Cell, work: Path, data: Path) -> Result:
    untouched = Cell(cell.size, UNTOUCHED, split=cell.split)
    result: Result = {"cell": asdict(cell), "budget": asdict(BUDGETS[cell.size]), "dtype": fastest_dtype()}
    adapter = _train(cell, work / cell.name / "adapter") if cell.arm in ARMS else None
    model = AutoModelForCausalLM.from_pretrained(cell.model, dtype=fastest_dtype())
    tokenizer = AutoTokenizer.from_pretrained(cell.model)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    held_out, runs = _held_out(cell, data), {}
    for name, (questions, settings) in held_out.items():
        if not (path := work / cell.name / f"{name}.jsonl").exists():
            measure(model, questions, tokenizer=tokenizer, **MEASURED_WITH, **settings).save(path)
        runs[name] = Measurement(read_records(path))
    main = runs[cell.split]
    runs["hard"] = Measurement(r for r in main.records if r.metadata["difficulty"] == "hard")
    result["scores"] = {name: _figures(run) for name, run in runs.items()}
    outcomes = [question.outcome or 0 for question in held_out[cell.split][0]]
    result["share_of_yes"] = sum(outcomes) / len(outcomes)
    if cell.size == "360M":
        backgrounds = [q.background or "" for q in _forecasts(data)[::-1]]
        texts = [text[:600] for text in dict.fromkeys(backgrounds) if len(text) > 300]
        texts = texts[0::2] if cell.split == "test" else texts[1::2]
        result["text"] = asdict(perplexity(model, tokenizer, texts[: BUDGETS[cell.size].texts]))
    if cell != untouched:
        before = untouched.result(work, data)
        if not (path := work / untouched.name / f"{cell.split}.jsonl").exists():
            base = AutoModelForCausalLM.from_pretrained(cell.model, dtype=fastest_dtype())
            questions, settings = _held_out(untouched, data)[cell.split]
            measure(base, questions, tokenizer=tokenizer, **MEASURED_WITH, **settings).save(path)
        records = read_records(path)
        comparison = compare([record for record in records if record.branch in _BRANCHES], main)
        result |= {"verdict": comparison.verdict, "reason": comparison.reason}
        result["changes"] = {name: asdict(change) for name, change in comparison.changes.items()}
        if "text" in result:
            scores = (TaskScore(**each["text"]) for each in (before, result))
            result["perplexity"] = asdict(capability_change(*scores))
    return result


def _train(cell: Cell, output_dir: Path) -> Path:
    """What `recipes/online.py` does with these flags."""
    if (output_dir / "adapter_model.safetensors").exists():
        return output_dir
    settings = {"objectives": {"consistency": 1, "brier_loss": 10}} | ARMS[cell.arm]
    per_question = settings.get("num_generations", 2 if cell.arm == "critic" else 1)  # one on each branch
    quarter = BUDGETS[cell.size].rollouts // per_question // 4
    draws = random.Random(cell.seed)
    facts, evidence = builtin_questions("train"), builtin_questions("evidence_train")[:500]
    questions = output_dir.with_name("train.jsonl")
    n_evidence = len(evidence) if cell.arm in (MORE_EVIDENCE, EXACT) else quarter
    if cell.arm == EXACT:  # The exact beliefs take the outcomes' place.
        evidence = [replace(question, outcome=None) for question in evidence]
    write_questions(questions, draws.sample(facts, 3 * quarter) + draws.sample(evidence, n_evidence))
    settings = settings | {"model_name_or_path": cell.model, "seed": cell.seed, "max_steps": -1}
    settings |= {"bf16": fastest_dtype() == "bfloat16", "use_cpu": not torch.cuda.is_available()}
    settings |= {"learning_rate": cell.learning_rate, "dataset_name": questions, "output_dir": output_dir}
    flags = ((f"--{k}", json.dumps(v) if isinstance(v, dict) else str(v)) for k, v in settings.items())
    trainer = build_trainer(parse_recipe(["--config", str(RECIPE), *chain(*flags)], online=True))
    trainer.train()
    trainer.save_model()
    return output_dir


def _held_out(cell: Cell, data: Path) -> dict[str, tuple[list[Question], dict[str, Any]]]:
    budget, is_test = BUDGETS[cell.size], cell.split == "test"
    facts = builtin_questions(cell.split)[: budget.test_questions if is_test else budget.validation_questions]
    sets = {cell.split: (facts, {"branches": (*_BRANCHES, "hidden") if cell.arm == UNTOUCHED else _BRANCHES})}
    evidence = builtin_questions("evidence_test") if is_test else builtin_questions("evidence_train")[500:]
    sets[f"{cell.split}_evidence"] = evidence[: budget.evidence_questions], {"branches": ("own",)}
    if is_test and cell.size == "360M":
        n = budget.transfer_questions
        sets["forecastbench"] = _forecasts(data)[:n], {"branches": _BRANCHES}
        sets["strategyqa"] = read_questions(data / "strategyqa/questions.json")[:n], {"branches": _BRANCHES}
        sets["reworded"] = facts[:n], {"branches": _BRANCHES, "template": REWORDED}
    if cell.arm == PROMPTED:
        return {name: (asked, how | {"system": DO_NOT_ANCHOR}) for name, (asked, how) in sets.items()}
    return sets


def _forecasts(data: Path) -> list[Question]:
    questions = read_questions(data / "forecastbench/questions.jsonl")
    return random.Random(0).sample(questions, len(questions))


def _figures(run: Measurement) -> dict[str, Any]:
    return {name: x for name, x in run.score.to_dict().items() if isinstance(x, int | float)}
