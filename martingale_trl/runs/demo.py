"""The whole story on a CPU: plant entrenchment, measure it, train it away, measure again."""

import json
import logging
import random
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig

from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Question, Record
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.data.text_files import write_lines
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import cpu_gflops, fastest_dtype
from martingale_trl.runs.folder import RECORDS, RunFolder
from martingale_trl.sampling.backend import SamplingSettings
from martingale_trl.sampling.fingerprints import fingerprint
from martingale_trl.sampling.prompts import PromptTemplate
from martingale_trl.sampling.rollout import rollout
from martingale_trl.sampling.transformers_backend import TransformersBackend
from martingale_trl.stats.score import Score, score_records
from martingale_trl.studies.plant import plant_bias
from martingale_trl.studies.templated import PLANTED_SLOPE, templated_trace
from martingale_trl.training.config import MartingaleConfig
from martingale_trl.training.progress import use_quiet_progress
from martingale_trl.training.trainer import MartingaleTrainer

logger = logging.getLogger(__name__)

# Every prompt token costs CPU time, and the planting teaches the format, so the prompt need not.
_TEMPLATE = PromptTemplate(user="{question}", system="Forecast.")
_FEWEST_QUESTIONS = 30
# A whole default run's seconds times `cpu_gflops()`, measured on one core without bf16.
_WORK_GFLOP = 80_000


@dataclass(frozen=True)
class DemoSettings:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seed: int = 0
    planting_rows: int = 512
    training_questions: int = 192
    held_out_questions: int = 128
    samples_per_question: int = 4


def run_demo(
    folder: RunFolder, settings: DemoSettings, questions_file: str | None = None
) -> tuple[list[Record], list[Record]]:
    """The held-out rollouts before and after training. Run again, it goes on from its last whole stage."""
    training, held_out = _split_questions(settings, questions_file)
    _claim(folder, asdict(settings) | {"questions": fingerprint([asdict(q) for q in training + held_out])})
    if not folder.after.exists() and not torch.cuda.is_available():
        minutes = _WORK_GFLOP / cpu_gflops() / 60
        logger.info(f"Expect about {minutes:.0f} minutes in all on this CPU, in {fastest_dtype()}.")

    logger.info(f"1/5 Planting a bias: fine-tuning on templated traces with a slope of {PLANTED_SLOPE:+}")
    if not folder.planted_model.exists():
        rng = random.Random(settings.seed)
        asked = islice(cycle(training), settings.planting_rows)
        examples = [(_TEMPLATE.messages(q), templated_trace(q, rng)) for q in asked]
        plant_bias(settings.model, examples, folder.planted_model, settings.seed)

    backend = TransformersBackend(folder.planted_model, batch_size=128)

    def sample(
        questions: list[Question], path: Path, how: SamplingSettings, adapter: Path | None
    ) -> list[Record]:
        return rollout(
            questions,
            backend.with_adapter(adapter),
            path,
            template=_TEMPLATE,
            settings=how,
            samples_per_question=settings.samples_per_question,
        )

    evaluation = SamplingSettings(max_new_tokens=48, seed=settings.seed)
    logger.info(f"2/5 Measuring the planted model on {len(held_out)} held-out questions")
    before = sample(held_out, folder.before, evaluation, None)
    last, kept = None, None
    for number, adapter in enumerate((folder.of_round(1, "training"), folder.adapter), start=1):
        questions = training[number - 1 :: 2]
        logger.info(
            f"{number + 2}/5 Round {number}: sampling {len(questions)} questions, and training on them"
        )
        path = folder.of_round(number, "rollouts") / RECORDS
        rollouts = sample(questions, path, replace(evaluation, top_p=1.0), last)
        kept = kept or score_records(rollouts)
        if not adapter.exists():
            _train(folder, last, adapter, rollouts, kept, settings.seed + number)
        last = adapter
    logger.info("5/5 Measuring the trained model on the held-out questions")
    return before, sample(held_out, folder.after, evaluation, last)


def _split_questions(settings: DemoSettings, file: str | None) -> tuple[list[Question], list[Question]]:
    wanted = settings.training_questions + settings.held_out_questions
    if file is None:
        questions = synthetic_questions(wanted, settings.seed)
    else:
        read = read_questions(file)
        # The prompt holds only the text, so a repeated text would put one question on both sides.
        questions = list({question.text: question for question in read}.values())
        if len(questions) < _FEWEST_QUESTIONS:
            raise MartingaleError(
                f"{file} has {len(questions)} distinct questions. The demo needs {_FEWEST_QUESTIONS} or more."
            )
        questions = random.Random(settings.seed).sample(questions, min(wanted, len(questions)))
        logger.info(f"Using {len(questions)} distinct questions of the {len(read)} in {file}.")
    held_out = len(questions) * settings.held_out_questions // wanted
    return questions[held_out:], questions[:held_out]


def _claim(folder: RunFolder, settings: dict[str, object]) -> None:
    """Refuse a folder that holds anything but this same demo."""
    text = json.dumps({"format_version": 1, "command": "demo", **settings}, indent=2)
    if folder.settings.exists() and folder.settings.read_text(encoding="utf-8").strip() == text:
        return
    if folder.path.exists() and any(folder.path.iterdir()):
        raise MartingaleError(
            f"{folder.path} holds other files, or a demo with another model, seed or questions. "
            "Choose an empty --output_dir."
        )
    folder.path.mkdir(parents=True, exist_ok=True)
    write_lines(folder.settings, [text])


def _train(
    folder: RunFolder, last: Path | None, adapter: Path, rollouts: list[Record], kept: Score, seed: int
) -> None:
    """One round, from the adapter `last` if there is one. `kept` has the guard figures to hold."""
    with TemporaryDirectory(dir=folder.path) as scratch:
        draft = Path(scratch) / "adapter"
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = MartingaleTrainer(
            model=str((last or folder.planted_model).resolve()),
            args=MartingaleConfig(
                output_dir=str(draft),
                use_cpu=not torch.cuda.is_available(),
                bf16=fastest_dtype() == "bfloat16",
                reward_mode="projection",
                projection_mean_abs_update=kept.mean_abs_update,
                projection_zero_update_share=kept.zero_update_share,
                learning_rate=3e-4,
                lr_scheduler_type="linear",
                per_device_train_batch_size=16,
                share_prompts=True,
                activation_checkpointing=False,
                logging_steps=1,
                save_strategy="no",
                seed=seed,
            ),
            train_dataset=rollouts,
            peft_config=None if last else lora,
        )
        use_quiet_progress(trainer)
        trainer.train()
        trainer.save_model()
        trainer.save_state()
        draft.rename(adapter)
