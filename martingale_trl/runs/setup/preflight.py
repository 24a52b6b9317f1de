"""What follows from a run's settings and files, checked with no child process. Nothing here writes a file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from martingale_trl.backends.adapters import adapter_base, refuse_adapter_as_model
from martingale_trl.data.config_file import read_config
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Question, Record
from martingale_trl.elicitation.prompts import PromptTemplate
from martingale_trl.elicitation.readouts import build_readout
from martingale_trl.elicitation.readouts.guided import Guided
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.hub_errors import is_meant_as_folder
from martingale_trl.runs.publishing.hub import check_hub
from martingale_trl.runs.questions.curriculum import Curriculum, steps_per_round
from martingale_trl.runs.questions.split import (
    Split,
    draw_questions,
    refuse_held_out_rollouts,
    split_questions,
)
from martingale_trl.runs.run_config import RunConfig, rows_per_step
from martingale_trl.runs.storage.inputs import weight_hashes
from martingale_trl.runs.storage.stages import find_stage
from martingale_trl.stats.resampling import MIN_QUESTIONS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A run's settings, and what follows from them and its files."""

    config: RunConfig
    model: str
    adapter: str | None
    split: Split | None
    template: PromptTemplate
    stored_rollouts: list[Record] | None
    rows_per_step: int
    held_out_texts: list[str]
    arm_label: str | None = None
    """In a sweep, the words that its errors begin with."""

    def questions(self, part: str) -> list[Question]:
        """Of a held-out part, only those that are evaluated."""
        questions = self.split.parts[part] if self.split else []
        evaluation = self.config.evaluation
        return questions if part == "train" else draw_questions(questions, evaluation.max_questions, 0)

    def curriculum(self, start: list[Record]) -> Curriculum | None:
        config = self.config
        if config.curriculum is None:
            return None
        return Curriculum(
            config.curriculum,
            self.questions("train"),
            start,
            rounds=config.rounds,
            rows_per_step=self.rows_per_step,
            samples_per_question=config.rollouts.counts(1)[1],
            seed=config.seed,
        )


def check_run_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a YAML file for `martingale run`, with every default filled in.

    For a run that will start on another machine. It checks the keys and values, and that the Hub would take
    the result, but opens no model and no questions. A fault raises `MartingaleError`.
    """
    config = read_config(path, RunConfig)
    if config.hub:
        check_hub(config.hub)
    return asdict(config)


def prepare(config: RunConfig) -> Prepared:
    """The checks that need no child process."""
    config.folder.check("run")
    if config.wandb:
        require_extra("wandb", needed_by="the `wandb` section")
    model, adapter = starting_weights(config)
    stand_in: Any = object()  # The read-out is only asked what it needs of a prompt.
    readout = build_readout(
        config.evaluation_settings().reading, stand_in if config.judge else None, stand_in
    )
    template = readout.template(config.prompt)
    split = (
        split_questions(config.questions, needs_held_out=not config.train_only) if config.questions else None
    )
    for part in split.parts.values() if split else ():
        for question in part:
            template.messages(question)
    stored = read_records(config.rollouts.file) if config.rollouts.file else None
    if stored and split and not config.train_only:
        refuse_held_out_rollouts(stored, split, str(config.rollouts.file))
    batch = rows_per_step(config.trainer_settings, config.accelerate_config)
    texts = config.capabilities.checked_texts() if config.capabilities else []
    prepared = Prepared(config, model, adapter, split, template, stored, batch, texts)
    if not config.train_only:
        _check_held_out(prepared)
    if config.curriculum and config.curriculum.needs_starting_rollouts:
        curriculum_rows(prepared)
    else:
        prepared.curriculum([])
    return prepared


def count_rows(questions: Sequence[Question], settings: MeasureSettings) -> int:
    """The records that measuring these questions gives."""
    if settings.reading.readout != "guided":
        return len(questions) * settings.samples_per_question
    guided = Guided(settings.reading)
    return sum(len(guided.plan(question, settings)) for question in questions)


def curriculum_rows(prepared: Prepared, round_number: int = 1) -> int:
    """Where the buckets are not known yet, the rows that are trained on; a few more are sampled."""
    config = prepared.config
    assert config.curriculum is not None
    if not config.curriculum.needs_starting_rollouts and (curriculum := prepared.curriculum([])):
        plan = curriculum.plan(round_number)
        return len(plan.questions) * plan.samples_per_question
    rows = len(prepared.questions("train")) * config.rollouts.counts(1)[1]
    batch = prepared.rows_per_step
    return steps_per_round(config.curriculum, rounds=config.rounds, rows=rows, rows_per_step=batch) * batch


def starting_weights(config: RunConfig) -> tuple[str, str | None]:
    """Folders by their full paths, since an adapter remembers its base by name."""
    folder = Path(config.model).expanduser()
    if not folder.is_dir() and is_meant_as_folder(config.model):
        raise MartingaleError(
            f"there is no model folder {config.model}. Paths start from the working directory."
        )
    model = str(folder.resolve()) if folder.is_dir() else config.model
    refuse_adapter_as_model(model)
    if config.adapter is None:
        return model, None
    adapter = str(Path(config.adapter).expanduser().resolve())
    base = adapter_base(adapter)
    # Once the run has used the two together, it is no matter what lies at the base's old place.
    is_settled = find_stage(config.folder.path, weight_hashes(model, adapter))
    if not is_settled and source_fingerprint(base) != source_fingerprint(model):
        if not is_meant_as_folder(base) or Path(base).is_dir():
            raise MartingaleError(
                f"{config.adapter} was trained on {base}, not on {config.model}. Give that as `model`, or "
                "mend base_model_name_or_path in its adapter_config.json."
            )
        logger.warning(f"{config.adapter} was trained on {base}, which is gone. It is put on {config.model}.")
    return model, adapter


def _check_held_out(prepared: Prepared) -> None:
    config, validation = prepared.config, prepared.questions("validation")
    if len(validation) < MIN_QUESTIONS:
        raise MartingaleError(f"a verdict needs evaluation.max_questions of {MIN_QUESTIONS} or more.")
    # A passage that cannot be shown would otherwise stop the test, after all the training.
    count_rows(validation + prepared.questions("test"), config.evaluation_settings())
    if config.select_by == "brier_posterior" and all(question.outcome is None for question in validation):
        raise MartingaleError("no validation question has an outcome. Add some, or change select_by.")
