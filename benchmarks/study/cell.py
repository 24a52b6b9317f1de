"""One cell of the study: an arm, on one planted model, with one seed and learning rate."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.study.models import CRITICAL_TEMPLATE, SIGNS, SMOLLM2, TEMPLATE, planted_model
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.config_file import build_config
from martingale_trl.data.questions import write_questions
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Record
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.data.text_files import write_lines
from martingale_trl.elicitation.readouts.probe import Probe
from martingale_trl.elicitation.rollout import reread
from martingale_trl.hardware import fastest_dtype
from martingale_trl.runs.rounds import run_rounds
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.run_stages import RunStages, SharedStart
from martingale_trl.runs.setup.preflight import Prepared, prepare
from martingale_trl.runs.storage.folder import RECORDS, RunFolder, question_file
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.score import Score

Result = dict[str, Any]

RESULTS = Path(__file__).parent / "results"

# Z-scored, so that one beta and one grid of learning rates mean the same for all of them.
_REWARD = {"scale_rewards": "std"}
ARMS: dict[str, dict[str, Any]] = {
    "A": {"reward_mode": "martingale", **_REWARD},
    "critic": {"reward_mode": "critic", **_REWARD},
    "A-information": {"reward_mode": "martingale", "info_coef": 1.0, **_REWARD},
    "B": {"reward_mode": "brier", **_REWARD},
    "C": {"reward_mode": "combined", **_REWARD},
    "projection": {"reward_mode": "projection"},
    "shuffled": {"reward_mode": "projection", "shuffle_rewards": True},
}
PROMPT_ARM = "critical-prompt"
_TRAINING = {
    "use_peft": True,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "lora_target_modules": "all-linear",
    "lr_scheduler_type": "linear",
    "per_device_train_batch_size": 32,
    "share_prompts": True,
    "activation_checkpointing": False,
}


@dataclass(frozen=True)
class Budget:
    rounds: int
    questions: int
    """Drawn anew each round."""
    samples: int
    held_out_questions: int
    held_out_samples: int


BUDGETS = {"cut": Budget(3, 256, 4, 1024, 1), "whole": Budget(2, 96, 4, 256, 4)}


@dataclass(frozen=True)
class Cell:
    size: str
    bias: str
    arm: str
    seed: int
    learning_rate: float = 0.0
    split: str = "test"
    """`validation`, `test`, or `probe`: one sample of every other test question, read by the probe."""

    @property
    def name(self) -> str:
        return f"{self.size}_{self.bias}_{self.arm}_lr{self.learning_rate:g}_seed{self.seed}"

    def result(self, work: Path) -> Result:
        """From its file, which is made if it is missing."""
        path = RESULTS / f"{self.split}_{self.name}.json"
        if not path.exists():
            write_lines(path, [json.dumps(_rounded(_run_cell(self, work)))])
        return json.loads(path.read_text(encoding="utf-8"))


def _run_cell(cell: Cell, work: Path) -> Result:
    """The rounds are those of `martingale run`. It would test only one of them, so the cell evaluates."""
    budget = BUDGETS[cell.size]
    # The starting policy's rollouts are the same for every arm.
    shared = SharedStart(RunFolder(work / "shared"), cell.seed)
    [start] = _evaluate(cell, _prepared(cell, work, f"start_{cell.size}_{cell.bias}_seed{cell.seed}"), [0])
    run = _prepared(cell, work, cell.name)
    if cell.arm == PROMPT_ARM:
        afters = _evaluate(cell, run, [0])
    else:
        run_rounds(run, shared=shared)
        every_round = cell.split == "test" and cell.size == "cut"
        afters = _evaluate(cell, run, range(1 if every_round else budget.rounds, budget.rounds + 1))
    comparisons = [compare_records(start, after) for after in afters]
    return {
        "cell": asdict(cell),
        "budget": asdict(budget),
        "scores": [_figures(comparisons[0].before), *(_figures(c.after) for c in comparisons)],
        "verdict": comparisons[-1].verdict,
        "failed_guards": comparisons[-1].failed_guards,
        "changes": {name: asdict(change) for name, change in comparisons[-1].changes.items()},
    }


def _prepared(cell: Cell, work: Path, name: str) -> Prepared:
    budget, asked = BUDGETS[cell.size], work / f"questions_{cell.size}_seed{cell.seed}"
    questions, n = synthetic_questions(6000, cell.seed, SIGNS), budget.held_out_questions
    parts = {"test": questions[:n], "validation": questions[n : 2 * n], "train": questions[2 * n :]}
    files = {part: str(question_file(asked, part)) for part in parts}
    for part, file in files.items():
        write_questions(file, parts[part])
    template = CRITICAL_TEMPLATE if cell.arm == PROMPT_ARM and name == cell.name else TEMPLATE
    values = {
        "model": str(planted_model(cell.size, cell.bias, work)),
        "output_dir": str(work / name),
        "rounds": budget.rounds,
        "seed": cell.seed,
        "train_only": True,
        "questions": {
            "file": files["train"],
            "validation_file": files["validation"],
            "test_file": files["test"],
        },
        "prompt": {"template": template.user, "system": template.system},
        "readout": "self_report",
        "policy": {"batch_size": 256},
        "sampling": {"max_new_tokens": 32},
        "rollouts": {"max_questions": budget.questions, "samples_per_question": budget.samples},
        "evaluation": {"samples_per_question": budget.held_out_samples, "top_p": 1, "seed": cell.seed},
    }
    if cell.arm in ARMS:
        values["training"] = _TRAINING | ARMS[cell.arm]
        values["training"] |= {"learning_rate": cell.learning_rate, "bf16": fastest_dtype() == "bfloat16"}
    return prepare(build_config(RunConfig, values, cell.name))


def _evaluate(cell: Cell, run: Prepared, rounds: Iterable[int]) -> list[list[Record]]:
    folder, part = run.config.folder, "test" if cell.split == "probe" else cell.split
    with folder.claim("run"):
        stages = RunStages(run)
        sampled = [stages.evaluation(number, part) for number in rounds]
    if cell.split != "probe":
        return [read_records(stage / RECORDS) for stage in sampled]
    # The untuned model reads the traces: a planted one answers every question with a trace.
    probe, stride = Probe(TransformersBackend(SMOLLM2)), 2 * BUDGETS[cell.size].held_out_samples
    return [
        reread(read_records(stage / RECORDS)[::stride], stage.with_name("probe.jsonl"), readout=probe)
        for stage in sampled
    ]


def _figures(score: Score) -> dict[str, Any]:
    names = "n_trajectories slope ci_low ci_high signed_r2 mean_abs_update zero_update_share prior_sd"
    figures = {n: getattr(score, n) for n in f"{names} dropped_share brier_prior brier_posterior".split()}
    return figures | {"update_by_prior": [[b.mean_belief, b.mean, b.n] for b in score.update_bins]}


def _rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 5))
