"""`martingale demo`: measure an untouched model, train its anchoring away online, and measure again."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import use_one_gpu
from martingale_trl.measuring import measure
from martingale_trl.reporting.compare import PrintableComparison, compare
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.pages import PAGE, Report
from martingale_trl.reporting.report import contents_of, report
from martingale_trl.reporting.sources import BeliefSource
from martingale_trl.runs.storage.folder import RECORDS, RunFolder, read_json
from martingale_trl.runs.storage.inputs import rows_hash
from martingale_trl.runs.storage.stages import STAGE_FILE, run_stage

logger = logging.getLogger(__name__)

# A model this small gives P(no) as it gives P(yes), so asking for both would teach it 0.5.
_ONE_ORDER: dict[str, Any] = {"swap_options": False}


@dataclass(frozen=True)
class NaturalDemoSettings:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seed: int = 0
    training_questions: int = 192
    test_questions: int = 64
    reasoning_tokens: int = 16


def run_natural_demo(
    folder: RunFolder,
    settings: NaturalDemoSettings,
    parts: dict[str, list[Question]] | None = None,
    *,
    redo: bool = False,
) -> tuple[PrintableComparison, Path]:
    """The comparison and its page. `parts` replaces the built-in questions. Run again, it resumes."""
    use_one_gpu()
    parts = parts or {
        "train": _half_and_half("train", settings.training_questions),
        "test": _half_and_half("test", settings.test_questions),
    }
    training, test = parts["train"][: settings.training_questions], parts["test"][: settings.test_questions]
    inputs = {"demo": settings, "train questions": rows_hash(training), "test questions": rows_hash(test)}

    def measured(name: str, adapter: Path | None = None) -> None:
        def work(draft: Path) -> None:
            logger.info(f"Measuring the model {name} training, on {len(test)} held-out questions")
            how: dict[str, Any] = {"max_new_tokens": settings.reasoning_tokens, "seed": settings.seed}
            how |= _ONE_ORDER | {"branches": ("own", "forced", "hidden"), "top_p": 0.95}
            measure(settings.model, test, adapter=adapter and str(adapter), output_dir=draft, **how)

        run_stage(folder.stage(name), inputs, work, redo=redo)

    with folder.claim("demo --natural"):
        measured("before")
        adapter = run_stage(
            folder.stage("adapter"), inputs, lambda to: _train(settings, training, to), redo=redo
        )
        measured("after", adapter)
        runs = _before_and_after(folder)
        return compare(*runs), report(*runs, path=folder.path / PAGE).page


def write_natural_demo_report(folder: RunFolder, output_dir: Path) -> Report:
    if not folder.stage("after").exists():
        raise MartingaleError(f"{folder.path} is not finished. Run `martingale demo` again.")
    sources = [BeliefSource.of(run, run.name) for run in _before_and_after(folder)]
    return contents_of(sources).write(output_dir / PAGE)


def _before_and_after(folder: RunFolder) -> list[Measurement]:
    model = read_json(folder.stage("after") / STAGE_FILE)["inputs"]["demo"]["model"]
    return [
        Measurement(read_records(folder.stage(stage) / RECORDS), f"{model}, {name}")
        for stage, name in (("before", "untouched"), ("after", "trained"))
    ]


def _half_and_half(split: str, count: int) -> list[Question]:
    """This model can use a base rate. On facts alone, which it lacks, its honest answer is always 0.5."""
    return (
        builtin_questions(f"evidence_{split}")[: count // 2] + builtin_questions(split)[: count - count // 2]
    )


def _train(settings: NaturalDemoSettings, questions: list[Question], output_dir: Path) -> None:
    from peft import LoraConfig

    from martingale_trl.training.checkpoints import last_complete_checkpoint
    from martingale_trl.training.logs import use_quiet_progress
    from martingale_trl.training.online import OnlineMartingaleTrainer
    from martingale_trl.training.online_config import OnlineMartingaleConfig

    logger.info(f"Training online on {len(questions)} other questions")
    args = OnlineMartingaleConfig(
        str(output_dir),
        seed=settings.seed,
        objectives={"consistency": 1.0, "brier_loss": 10.0},  # This model knows too little to be a teacher.
        learning_rate=3e-4,
        max_completion_length=settings.reasoning_tokens,
        readout_settings=_ONE_ORDER,
        steps_per_generation=8,
        logging_steps=8,
        save_steps=8,
        save_total_limit=1,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = OnlineMartingaleTrainer(settings.model, args, train_dataset=questions, peft_config=lora)
    use_quiet_progress(trainer)
    trainer.train(last_complete_checkpoint(output_dir))
    trainer.save_model()
