"""`martingale demo --planted`: `distill` plants entrenchment, and `run` trains it away, on a CPU."""

import logging
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from martingale_trl.data.config_file import read_config
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.questions import read_questions, write_questions
from martingale_trl.data.records import Question
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.data.text_files import write_lines
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.plant.config import DistillConfig
from martingale_trl.experiments.plant.stages import distill
from martingale_trl.reporting.pages import Report
from martingale_trl.reporting.plots import save_update_plot
from martingale_trl.runs.publishing.run_report import tested_rollouts, write_run_report
from martingale_trl.runs.questions.split import wording
from martingale_trl.runs.rounds import run_rounds
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.setup.preflight import prepare
from martingale_trl.runs.storage.folder import NamedPath, RunFolder, question_file, read_json
from martingale_trl.runs.storage.inputs import rows_hash
from martingale_trl.runs.storage.stages import STAGE_FILE, run_stage, stage_facts
from martingale_trl.stats.resampling import MIN_QUESTIONS

logger = logging.getLogger(__name__)

Config = TypeVar("Config")

QUICK_TRAINING: dict[str, Any] = {
    "lora_r": 16,
    "lora_alpha": 32,
    "learning_rate": 1e-3,
    "warmup_steps": 4,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 8,
    "max_length": None,
    "activation_checkpointing": False,
    "sft_options": {"train_sampling_strategy": "group_by_length"},
}
"""Enough to plant templated traces in a small model."""


@dataclass(frozen=True)
class DemoFolder(RunFolder):
    planted = NamedPath("planted")  # The stage of the questions. The biased model is made in it.
    distill_file = NamedPath("distill.yaml")
    run_file = NamedPath("run.yaml")
    update_plot = NamedPath("prior_against_update.png")

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.stage("run"))


@dataclass(frozen=True)
class DemoSettings:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seed: int = 0
    planting_rows: int = 512
    training_questions: int = 192
    validation_questions: int = 50
    test_questions: int = 128


def run_demo(
    folder: DemoFolder, settings: DemoSettings, parts: Mapping[str, list[Question]], *, redo: bool = False
) -> dict[str, Any]:
    """The result.json of its run. Run again, it goes on where it stopped."""

    def write_parts(draft: Path) -> None:
        for name, part in parts.items():
            write_questions(question_file(draft, name), part)

    with folder.claim("demo"):
        asked = {f"{name} questions": rows_hash(part) for name, part in parts.items()}
        planted = run_stage(folder.planted, {"demo": settings, **asked}, write_parts, redo=redo).resolve()
        if (model := planted / "model").exists():  # Where releases 0.1.0 and 0.2.0 planted it.
            dtype = stage_facts(planted)["dtype"]
        else:
            logger.info(f"Planting a bias, as `martingale distill {folder.distill_file}` does")
            values = _distill_settings(planted, settings, len(parts["train"]))
            planting = _written(folder.distill_file, DistillConfig, values)
            _, distilled = distill(planting, redo=redo)
            model, dtype = planting.folder.merged, distilled["training"]["dtype"]
        logger.info(f"Training it away, as `martingale run {folder.run_file}` does")
        values = _run_settings(planted, model, dtype, settings.seed, len(parts["train"]))
        config = _written(folder.run_file, RunConfig, values | {"output_dir": str(folder.run.path.resolve())})
        result = run_rounds(prepare(config), redo=redo)
        write_demo_report(folder, folder.run.report)
        before, after = tested_rollouts(folder.run, result)
        save_update_plot({"Planted bias": before, "After training": after}, folder.update_plot)
    return result


def write_demo_report(output: RunFolder, output_dir: Path) -> Report:
    folder = DemoFolder(output.path)
    if not folder.run.result.exists():
        raise MartingaleError(f"{folder.path} is not finished. Run `martingale demo` again.")
    model = read_json(folder.planted / STAGE_FILE)["inputs"]["demo"]["model"]
    return write_run_report(folder.run, output_dir, model=f"{model} with a planted bias")


def _written(path: Path, schema: type[Config], values: dict[str, Any]) -> Config:
    write_lines(path, [yaml.safe_dump(values, sort_keys=False).rstrip()])
    return read_config(path, schema)


def _shared_settings(planted: Path, seed: int) -> dict[str, Any]:
    return {
        "seed": seed,
        "questions": {
            "file": str(question_file(planted, "train")),
            "validation_file": str(question_file(planted, "validation")),
            "test_file": str(question_file(planted, "test")),
        },
        # Every prompt token costs CPU time, and the planting teaches the format, so the prompt need not.
        "prompt": {"template": "{question}", "system": "Forecast."},
        "readout": "self_report",
        "policy": {"batch_size": 128},
        "sampling": {"max_new_tokens": 48},
    }


def _distill_settings(planted: Path, settings: DemoSettings, training_questions: int) -> dict[str, Any]:
    return {
        "model": settings.model,
        "output_dir": str(planted / "distill"),
        **_shared_settings(planted, settings.seed),
        "generator": "templated",
        "examples": {"samples_per_question": math.ceil(settings.planting_rows / training_questions)},
        "evaluation": {"samples_per_question": 4, "baseline": False},  # The base model states no probability.
        "training": QUICK_TRAINING,
    }


def _run_settings(
    planted: Path, model: Path, dtype: str, seed: int, training_questions: int
) -> dict[str, Any]:
    return {
        "model": str(model),
        "rounds": 2,
        **_shared_settings(planted, seed),
        "rollouts": {"max_questions": training_questions // 2, "samples_per_question": 4},
        "evaluation": {"samples_per_question": 4, "top_p": 0.95, "seed": seed},
        "select_by": "last",  # The validation questions are too few to choose by.
        "training": {
            "use_peft": True,
            "lora_r": 16,
            "lora_alpha": 32,
            "lora_dropout": 0.0,
            "lora_target_modules": "all-linear",
            "reward_mode": "projection",
            "learning_rate": 3e-4,
            "lr_scheduler_type": "linear",
            "per_device_train_batch_size": 16,
            "share_prompts": True,
            "activation_checkpointing": False,
            "bf16": dtype == "bfloat16",
        },
    }


def split_questions(
    settings: DemoSettings, file: str | None, file_format: QuestionFormat
) -> dict[str, list[Question]]:
    wanted = settings.training_questions + settings.validation_questions + settings.test_questions
    if file is None:
        questions = synthetic_questions(wanted, settings.seed)
    else:
        distinct = _distinct_questions(file, file_format)
        questions = random.Random(settings.seed).sample(distinct, min(wanted, len(distinct)))
    test, validation = (
        max(len(questions) * count // wanted, MIN_QUESTIONS)
        for count in (settings.test_questions, settings.validation_questions)
    )
    return {
        "train": questions[test:-validation],
        "validation": questions[-validation:],
        "test": questions[:test],
    }


def _distinct_questions(file: str, file_format: QuestionFormat) -> list[Question]:
    """The prompt holds only the text, so a repeated text would put one question on both sides."""
    read = read_questions(file, file_format=file_format)
    questions = list({wording(question.text): question for question in read}.values())
    if len(questions) < (fewest := 3 * MIN_QUESTIONS):
        raise MartingaleError(
            f"{file} has {len(questions)} distinct questions. The demo needs {fewest} or more."
        )
    logger.info(f"{file} has {len(questions)} distinct questions in {len(read)} rows.")
    return questions
