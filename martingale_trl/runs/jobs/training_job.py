"""A training stage's work, done by every rank of a child process: a recipe, and a check of the sampler."""

import json
import logging
import math
import os
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import gather_object
from huggingface_hub import try_to_load_from_cache
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback, TrainerState
from trl import get_peft_config

from martingale_trl.backends.adapters import adapter_base, read_adapter_config
from martingale_trl.data.record_files import read_records
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.hardware import use_one_gpu
from martingale_trl.hub_errors import loading
from martingale_trl.runs.jobs.children import highest_peaks, process_usage
from martingale_trl.runs.run_config import SamplerCheck, TrainingJob
from martingale_trl.runs.setup.checks import Checked
from martingale_trl.runs.setup.preflight import Prepared
from martingale_trl.runs.storage.folder import TrainingFolder, read_json, write_json
from martingale_trl.runs.storage.inputs import recordable
from martingale_trl.training.batches import Schedule
from martingale_trl.training.checkpoints import config_settings, last_complete_checkpoint, store_settings
from martingale_trl.training.config import MartingaleConfig, loss_settings, reward_settings
from martingale_trl.training.dataset import PreparedDataset
from martingale_trl.training.logprob_gap import measure_gap, rows_with_logprobs
from martingale_trl.training.logprobs import TokenScorer
from martingale_trl.training.logs import use_quiet_progress
from martingale_trl.training.models import refuse_unmatched_targets
from martingale_trl.training.online_config import OnlineMartingaleConfig
from martingale_trl.training.plan import turns_per_generation
from martingale_trl.training.recipe import (
    Recipe,
    blaming,
    build_trainer,
    recipe_from,
)
from martingale_trl.training.refusals import require_extras
from martingale_trl.training.sharding import zero_stage
from martingale_trl.training.trainer import PolicyTrainer

logger = logging.getLogger(__name__)

_ANY_HARDWARE = {"use_cpu": True, "fp16": False, "tf32": None, "deepspeed": None}
_PLACE = "in `training`"


def check_recipe(run: Prepared) -> Checked:
    """Refuse, on any hardware and before any sampling, what the trainer would."""
    config = run.config
    recipe = recipe_from(
        config.recipe(1) | _ANY_HARDWARE | {"model_name_or_path": run.model}, _PLACE, config.online
    )
    model, args = recipe.model, recipe.training
    require_extras(args, quantizes=model.load_in_4bit or model.load_in_8bit)
    if config.training.get("deepspeed"):
        require_extra("deepspeed", needed_by="`training.deepspeed`")
    if args.learning_rate is not None and not args.learning_rate > 0:
        raise MartingaleError(f"training.learning_rate is {args.learning_rate}. Give a number above 0.")
    if run.adapter is None:  # A starting adapter keeps its own targets.
        _check_lora_targets(recipe)
    sampled, trained = turns_per_generation(args) if isinstance(args, OnlineMartingaleConfig) else (1, 1)
    return Checked(reward_settings(args), sampled_turns=sampled, trained_turns=trained)


def _check_lora_targets(recipe: Recipe) -> None:
    name, trusts = str(recipe.model.model_name_or_path), recipe.training.trust_remote_code
    if (adapter := get_peft_config(recipe.model)) is None:
        return
    with loading("the model", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trusts)
    with blaming(_PLACE), torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, trust_remote_code=trusts)
        refuse_unmatched_targets(get_peft_model(empty, adapter))


def train(job: TrainingJob, draft: Path) -> dict[str, Any]:
    """Go on from the draft's last checkpoint, save the weights in it, and return what the receipt needs."""
    with _starting_point(job) as start:
        return _train(job, start, TrainingFolder(draft))


@contextmanager
def _starting_point(job: TrainingJob) -> Iterator[str]:
    """The name to give the trainer, which loads an adapter on the base that the adapter's config names.

    In a moved project, an old adapter names the old place. The stored adapter must stay as it is, since
    stages know it by its hash, so the trainer gets links to its files beside a corrected config.
    """
    if job.adapter is None or adapter_base(job.adapter) == job.model:
        yield job.adapter or job.model
        return
    with TemporaryDirectory() as links:
        for file in Path(job.adapter).iterdir():
            if file.name not in ("adapter_config.json", "_base_model"):
                Path(links, file.name).symlink_to(file)
        config = read_adapter_config(job.adapter) | {"base_model_name_or_path": job.model}
        Path(links, "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
        yield links


def _train(job: TrainingJob, start: str, folder: TrainingFolder) -> dict[str, Any]:
    if not (job.is_launched and "LOCAL_RANK" in os.environ):  # A launch of one process sees every GPU too.
        use_one_gpu()
    on_cpu = not (job.is_launched or torch.accelerator.is_available())
    own = {"model_name_or_path": start, "output_dir": str(folder.checkpoints)}
    recipe = recipe_from({"use_cpu": on_cpu} | job.recipe | own, _PLACE, online=job.check is None)
    model, args = recipe.model, recipe.training
    rows_per_rank = args.per_device_train_batch_size * args.gradient_accumulation_steps
    if rows_per_rank * args.world_size != job.rows_per_step:
        raise MartingaleError(
            f"{args.world_size} processes are training, which is not the accelerate config's num_processes. "
            "Make its distributed_type and num_processes agree."
        )
    # With no adapter to turn off, "base" would silently mean the start of this round.
    if (
        job.check
        and job.model != job.first_model
        and loss_settings(args).beta > 0
        and args.kl_reference == "base"
    ):
        model.ref_model_name_or_path = model.ref_model_name_or_path or job.first_model
    trainer = build_trainer(recipe)
    use_quiet_progress(trainer)
    if watch := job.check and _Watch(trainer, job, job.check, folder):
        trainer.add_callback(watch)
    trainer.train(last_complete_checkpoint(folder.checkpoints))
    facts = _updates(watch.data, args, trainer.state.global_step) if watch else _online_counts(trainer.state)
    trainer.save_model(str(folder.model))
    if args.should_save:
        trainer.state.save_to_json(str(folder.trainer_state))
        # Whole, with the defaults that the trainer chose, since the checkpoints are about to be removed.
        store_settings(folder.path, recordable(config_settings(args)), defaults={})
    usages = gather_object([process_usage()])
    facts |= usages[0] | highest_peaks(usages)
    facts["logprob_gap"] = read_json(folder.logprob_gap) if folder.logprob_gap.exists() else None
    facts["model_revision"] = cached_revision(trainer.model.config.name_or_path)
    facts |= {"processes": args.world_size, "kl_reference_model": model.ref_model_name_or_path}
    facts["zero_stage"] = zero_stage(args)
    trainer.end()
    return facts


def cached_revision(model: str) -> str | None:
    """The commit of a Hub model that has just been loaded. None for a folder."""
    config = None if Path(model).is_dir() else try_to_load_from_cache(model, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def _updates(data: PreparedDataset, args: MartingaleConfig, steps: int) -> dict[str, Any]:
    """Counted from the schedule, so that the figures are the same after a resume."""
    epochs = (Schedule.for_training(data, args, args.per_device_train_batch_size, n) for n in count())
    taken = list(islice((step for epoch in epochs for step in epoch.advantages), steps))
    if not (updates := sum(any(step.values()) for step in taken)):
        raise MartingaleError(
            f"all {steps} steps had only zero advantages, so nothing was learnt. Check the rollouts."
        )
    return {
        "rows": len(data.rows) - data.held_count,
        "held_rows": data.held_count,
        "dropped_by_cause": dict(data.drops),
        "steps": steps,
        "updates": updates,
        "zero_advantage_steps": steps - updates,
        "zero_advantage_rows": sum(
            not advantage and not data.rows[index].is_held
            for step in taken
            for index, advantage in step.items()
        ),
        "tokens": sum(len(data.rows[index]) for step in taken for index in step),
    }


def _online_counts(state: TrainerState) -> dict[str, Any]:
    """The trainer logs running totals, which go on after a resume."""
    last = ChainMap(*reversed(state.log_history))
    dropped = int(last["dropped_rollouts"])
    return {
        "rows": int(last["rollouts"]) - dropped,
        "dropped_by_cause": {"see the trainer's warnings": dropped} if dropped else {},
        "steps": state.global_step,
        "tokens": int(last["num_tokens"]),
    }


class _Watch(TrainerCallback):
    """Checks the log-prob gap once DeepSpeed's engine exists, and before any weight moves."""

    def __init__(
        self, trainer: PolicyTrainer, job: TrainingJob, check: SamplerCheck, folder: TrainingFolder
    ) -> None:
        self._trainer, self._job, self._check, self._folder = trainer, job, check, folder
        self._scorer = TokenScorer(trainer.model, trainer.args)

    def on_train_begin(self, args: MartingaleConfig, state: TrainerState, *_: Any, **objects: Any) -> None:
        self.data: PreparedDataset = objects["train_dataloader"].data
        job, check, trainer = self._job, self._check, self._trainer
        if state.global_step:
            return
        if not (rows := rows_with_logprobs(read_records(check.logprobs), args.max_length)):
            if args.should_log:
                logger.warning(
                    "The sampler gave no log-probs, so nothing shows which weights it was running."
                )
            return
        batch = args.per_device_train_batch_size
        gap = measure_gap(
            trainer.model, trainer.model_wrapped, self._scorer, rows, check.earlier_adapters, batch
        )
        if not math.isfinite(gap.gap):
            raise MartingaleError(
                f"{job.adapter or job.model} gives log-probs that are not finite. Use bf16 or fp32."
            )
        fault = gap.fault(check.max_logprob_gap)
        if fault and check.is_on_policy and check.max_logprob_gap is not None:
            raise MartingaleError(
                f"{fault} Check the sampler's model, adapter and quantization. Then remove "
                f"{check.logprobs.parent} and the last validation folder, and run again. "
                "To train on them anyway, set max_logprob_gap to null."
            )
        if args.should_save:
            logger.info(fault or f"Log-prob gap between sampler and trainer: {gap.gap:.2g} a token")
            write_json(self._folder.logprob_gap, asdict(gap) | {"fault": fault})
