"""The whole story on a CPU: plant entrenchment, then remove it with an ordinary run."""

import logging
import random
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import yaml

from martingale_trl.data.config_file import build_config
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.questions import read_questions, write_questions
from martingale_trl.data.records import Question
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.data.text_files import write_lines
from martingale_trl.elicitation.prompts import PromptTemplate
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.plant.templated import PLANTED_SLOPE, templated_trace
from martingale_trl.hardware import cpu_gflops, fastest_dtype, use_one_gpu
from martingale_trl.reporting.belief_plots import save_update_plot
from martingale_trl.reporting.pages import Report
from martingale_trl.runs.jobs.children import call_once
from martingale_trl.runs.publishing.run_report import tested_rollouts, write_run_report
from martingale_trl.runs.questions.split import wording
from martingale_trl.runs.rounds import run_rounds
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.setup.preflight import prepare
from martingale_trl.runs.storage.folder import NamedPath, RunFolder, question_file, read_json
from martingale_trl.runs.storage.stages import STAGE_FILE, rows_hash, run_stage, stage_facts
from martingale_trl.stats.resampling import MIN_QUESTIONS

logger = logging.getLogger(__name__)

# Every prompt token costs CPU time, and the planting teaches the format, so the prompt need not.
_TEMPLATE = PromptTemplate(user="{question}", system="Forecast.")
# A whole default run's seconds times `cpu_gflops()`, measured on one core without bf16.
_WORK_GFLOP = 89_000
_PLANTED_MODEL = "model"


@dataclass(frozen=True)
class DemoFolder(RunFolder):
    planted = NamedPath("planted")  # The stage with the biased model, and the questions that it was made for.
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
    folder: DemoFolder,
    settings: DemoSettings,
    questions_file: str | None = None,
    *,
    redo: bool = False,
    file_format: QuestionFormat = QuestionFormat(),
) -> dict[str, Any]:
    """The result.json of its run. Run again, it goes on where it stopped."""
    parts = split_questions(settings, questions_file, file_format)

    def plant(draft: Path) -> dict[str, Any]:
        for name, part in parts.items():
            write_questions(question_file(draft, name), part)
        return call_once("planting", f"{__name__}:plant_model", settings, parts["train"], draft)

    with folder.claim("demo"):
        logger.info(f"Planting a bias: fine-tuning on templated traces with a slope of {PLANTED_SLOPE:+}")
        asked = {f"{name} questions": rows_hash(part) for name, part in parts.items()}
        run_stage(folder.planted, {"demo": settings, **asked}, plant, redo=redo)
        values = _run_settings(folder, settings.seed, len(parts["train"]))
        write_lines(folder.run_file, [yaml.safe_dump(values, sort_keys=False).rstrip()])
        logger.info(f"Training it away, as `martingale run {folder.run_file}` does")
        result = run_rounds(prepare(build_config(RunConfig, values, "the demo")), redo=redo)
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


def plant_model(settings: DemoSettings, questions: list[Question], draft: Path) -> dict[str, Any]:
    """In a child process."""
    use_one_gpu()
    import torch

    from martingale_trl.experiments.plant.fine_tuning import plant_bias

    if not torch.cuda.is_available():
        minutes = _WORK_GFLOP / cpu_gflops() / 60
        logger.info(f"Expect about {minutes:.0f} minutes in all on this CPU, in {fastest_dtype()}.")
    rng = random.Random(settings.seed)
    asked = islice(cycle(questions), settings.planting_rows)
    examples = [(_TEMPLATE.messages(q), templated_trace(q, rng)) for q in asked]
    plant_bias(settings.model, examples, draft / _PLANTED_MODEL, settings.seed)
    return {"dtype": fastest_dtype()}


def _run_settings(folder: DemoFolder, seed: int, training_questions: int) -> dict[str, Any]:
    planted = folder.planted.resolve()
    return {
        "model": str(planted / _PLANTED_MODEL),
        "output_dir": str(folder.run.path.resolve()),
        "rounds": 2,
        "seed": seed,
        "questions": {
            "file": str(question_file(planted, "train")),
            "validation_file": str(question_file(planted, "validation")),
            "test_file": str(question_file(planted, "test")),
        },
        "prompt": {"template": _TEMPLATE.user, "system": _TEMPLATE.system},
        "policy": {"batch_size": 128},
        "sampling": {"max_new_tokens": 48},
        "rollouts": {"max_questions": training_questions // 2, "samples_per_question": 4},
        "evaluation": {"samples_per_question": 4, "seed": seed},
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
            "bf16": stage_facts(planted)["dtype"] == "bfloat16",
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
