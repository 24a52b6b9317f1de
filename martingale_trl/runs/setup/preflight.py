"""Every check of a run that loads no weights.

Those that need torch run in a child process. Nothing here writes a file.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from martingale_trl.backends.adapters import adapter_base, refuse_adapter_as_model, refuse_embedding_lora
from martingale_trl.backends.backend import check_backend
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Question, Record
from martingale_trl.elicitation.prompts import PromptTemplate
from martingale_trl.elicitation.readouts import build_readout
from martingale_trl.errors import MartingaleError, naming
from martingale_trl.extras import require_extra
from martingale_trl.hub_errors import is_meant_as_folder
from martingale_trl.objectives.rewards import RewardSettings, missing_input
from martingale_trl.runs.jobs.children import Child
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.jobs.sampling_job import load_backend
from martingale_trl.runs.publishing.hub import check_hub
from martingale_trl.runs.questions.curriculum import Curriculum, in_order, steps_per_round
from martingale_trl.runs.questions.split import (
    Split,
    draw_questions,
    refuse_held_out_rollouts,
    split_questions,
)
from martingale_trl.runs.run_config import RunConfig, rows_per_step, with_defaults
from martingale_trl.runs.storage.stages import has_stage_with, weight_hashes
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
    training: dict[str, Any]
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


def prepare(config: RunConfig) -> Prepared:
    """The checks that need no child process."""
    config.folder.check("run")
    if config.wandb:
        require_extra("wandb", needed_by="the `wandb` section")
    model, adapter = starting_weights(config)
    stand_in: Any = object()  # The read-out is only asked what it needs of a prompt.
    readout = build_readout(
        config.readout, config.readout_settings(), stand_in if config.judge else None, stand_in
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
    training = with_defaults(in_order(config.training) if config.curriculum else config.training)
    if config.chat_template_kwargs:  # A server's rollouts have no token ids.
        training["chat_template_kwargs"] = config.chat_template_kwargs
    batch = rows_per_step(training, config.accelerate_config)
    texts = config.capabilities.checked_texts() if config.capabilities else []
    prepared = Prepared(config, model, adapter, split, template, stored, training, batch, texts)
    if not config.train_only:
        _check_held_out(prepared)
    _warn_of_lengths(config)
    if config.curriculum and config.curriculum.needs_starting_rollouts:
        curriculum_rows(prepared)
    else:
        prepared.curriculum([])
    return prepared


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
    is_settled = has_stage_with(config.folder, weight_hashes(model, adapter))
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
    if config.select_by == "brier_posterior" and all(question.outcome is None for question in validation):
        raise MartingaleError("no validation question has an outcome. Add some, or change select_by.")


def _warn_of_lengths(config: RunConfig) -> None:
    """Long traces are not a random part of all, so losing them biases what is left."""
    most, engine = config.sampling.max_new_tokens, config.policy.backend_options.get("engine_args")
    limits = {
        "training.max_length": (config.max_length, "not be trained on"),
        "max_model_len": (isinstance(engine, dict) and engine.get("max_model_len"), "be cut off early"),
    }
    for name, (limit, fate) in limits.items():
        if config.samples_anything and type(limit) is int and 0 < limit <= most:
            logger.warning(
                f"sampling.max_new_tokens is {most} and {name} is {limit}: long traces will {fate}."
            )


def check_in_child(prepared: Prepared, child: Child, *, is_dry_run: bool = False) -> RewardSettings:
    """The trainer's settings, the tokenizers, keys and endpoints."""
    config = prepared.config
    if config.hub:
        check_hub(config.hub)
    reward, has_gpu = child.call(
        f"{__package__}.training_job:check_training", prepared.training, config.online
    )
    if config.accelerate_config is not None:
        _check_launch(Launch.read(config.accelerate_config), child, is_dry_run)
    if has_gpu:
        child.stop()  # TRL has touched the GPU, where vLLM expects to be first.
    if config.samples_anything:
        child.call(f"{__name__}:check_backends", config, prepared.model, prepared.adapter)
    questions = prepared.questions("train")
    rows = [
        Record(q.id, q.id, beliefs=[0.5, 0.5], outcome=q.outcome, stated_probability=0.5) for q in questions
    ]
    stored = [record for record in prepared.stored_rollouts or () if record.drop_cause is None]
    for source, records in (("training question", rows), ("stored rollout", stored)):
        if records and all(missing_input(record, reward) for record in records):
            raise MartingaleError(
                f"every {source} has {missing_input(records[0], reward)}, which reward_mode "
                f"{reward.reward_mode!r} needs. Add it, or choose another training.reward_mode."
            )
    return reward


def check_all(runs: Sequence[Prepared], child: Child, *, is_dry_run: bool = False) -> list[RewardSettings]:
    """`check_in_child` for each run, once for each arm."""
    rewards: dict[str | None, RewardSettings] = {}
    for run in runs:
        with naming(run.arm_label):
            rewards[run.arm_label] = rewards.get(run.arm_label) or check_in_child(
                run, child, is_dry_run=is_dry_run
            )
    return [rewards[run.arm_label] for run in runs]


def check_backends(config: RunConfig, model: str, adapter: str | None) -> None:
    served = check_backend(load_backend(config.serving(model, adapter)))
    if served and not served.is_self_hosted and config.samples_trained_weights:
        raise MartingaleError(
            f"{config.policy.base_url} is no vLLM or SGLang server, so it cannot load each round's adapter. "
            "Serve the model with one of those, or drop policy.base_url."
        )
    if config.policy.backend == "vllm" or (served and served.engine == "vllm"):
        refuse_embedding_lora(config.training.get("lora_target_modules"), "training.lora_target_modules")
    if config.judge:
        check_backend(load_backend(config.judge))


def _check_launch(launch: Launch, child: Child, is_dry_run: bool) -> None:
    """Or too few machines or GPUs would show only after the first hours of sampling."""
    child.call(f"{Launch.__module__}:Launch.check", launch)
    if not is_dry_run:
        launch.nodes()
    found = child.call("martingale_trl.hardware:count_gpus")
    if found < launch.gpus_per_machine:
        shortage = f"{launch.path} asks for {launch.gpus_per_machine} GPU(s), and this machine shows {found}."
        # A dry run may be on a login node, and DeepSpeed can run its ranks on CPUs.
        if found and not is_dry_run:
            raise MartingaleError(f"{shortage} Lower its num_processes, or check CUDA_VISIBLE_DEVICES.")
        logger.warning(shortage)
