"""`OnlineMartingaleTrainer`: sample, read beliefs and step, in TRL's loop."""

import json
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput
from trl.trainer import disable_dropout_in_model

from martingale_trl.backends.vllm_backend import leave_process_groups
from martingale_trl.data.fingerprints import fingerprint, source_fingerprint
from martingale_trl.data.questions import QuestionSource, read_questions
from martingale_trl.data.records import EXACT_COLUMNS, Question, Record, describe_drops, exact_beliefs
from martingale_trl.elicitation.readouts import ReadoutSettings
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.rewards import all_objectives
from martingale_trl.stats.score import score_quietly
from martingale_trl.training import checkpoints, migration, models, refusals, sharding, teacher
from martingale_trl.training.config import check_config
from martingale_trl.training.live_rollout import LiveRollout
from martingale_trl.training.logprobs import TokenScorer
from martingale_trl.training.logs import LOGGED, score_logs
from martingale_trl.training.online_config import (
    DEFAULT_OBJECTIVES,
    OnlineMartingaleConfig,
    has_vllm_server,
    measure_settings,
    needs_teacher,
    objective_weights,
    sampled_branches,
)
from martingale_trl.training.online_loss import PolicyOutputs, question_losses
from martingale_trl.training.online_rows import QuestionBatch, RolloutBuffer
from martingale_trl.training.reference import ReferenceLogprobs
from martingale_trl.training.sampler_checks import GapCheck, checked_sampler
from martingale_trl.training.sampling_ahead import Batch, SamplingAhead, Weights
from martingale_trl.training.tokenization import RecordTokenizer
from martingale_trl.training.trainer import PolicyTrainer

logger = logging.getLogger(__name__)

_STATE_FILE = "online_state.json"
_JUDGES_SPEED = {"api_key_env", "base_url", "batch_size", "max_retries", "timeout"}


class OnlineMartingaleTrainer(PolicyTrainer):
    """Trains a model's entrenchment away on its own fresh rollouts.

    Args:
        model: A model's name or folder, a saved adapter's, or a model object.
        args: The settings.
        train_dataset: Questions, in any form that `measure` takes. Outcomes are optional.
        eval_dataset: Held-out questions, or a dict of such sets. `evaluate()` measures the model on them.
        processing_class: The tokenizer. By default the model's.
        peft_config: A new adapter to train. Without one, the model's adapter is trained, or else all of it.
        readout: Your own read-out object, in place of `args.readout`.

    The other arguments are those of `SFTTrainer`.
    """

    args: OnlineMartingaleConfig
    control: Any
    _state_file, _old_defaults = _STATE_FILE, migration.ONLINE_DEFAULTS
    _sampled: tuple[int, int] | None
    """The epoch and number of the generation batch in the buffer."""

    def __init__(
        self,
        model: str | models.Model,
        args: OnlineMartingaleConfig | None = None,
        *,
        train_dataset: QuestionSource,
        eval_dataset: QuestionSource | Mapping[str, QuestionSource] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        readout: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
    ) -> None:
        args = OnlineMartingaleConfig() if args is None else args
        if not isinstance(args, OnlineMartingaleConfig):
            raise MartingaleError(f"args must be an OnlineMartingaleConfig, not a {type(args).__name__}.")
        self.args, self._own_readout = args, readout

        # All that can be wrong with the settings or the questions shows here, before any weights load.
        check_config(args)
        adapter = models.adapter_config_of(model, peft_config, args)
        refusals.refuse_unworkable(model, adapter, quantization_config, None, args)
        if args.beta and not models.adapter_off_is_base(adapter):
            raise MartingaleError("the KL reference is the model with its adapter off. Use LoRA, or beta=0.")
        tokenizer = models.load_tokenizer(model, args) if processing_class is None else processing_class
        self._record_tokenizer = RecordTokenizer(tokenizer, args, models.vocab_size(model, args))
        self._given_questions = read_questions(train_dataset)
        self._held_out = _by_name(eval_dataset)
        self._check_objectives()
        self._check_sampling_ahead()
        sampler, ranks_per_engine = checked_sampler(model, adapter, tokenizer, args)

        super().__init__(
            model, args, tokenizer, adapter, peft_config, quantization_config, train_dataset, eval_dataset,
            callbacks=callbacks, optimizers=optimizers, optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
        )  # fmt: skip
        disable_dropout_in_model(self.model)  # Or the policy would be unlike the sampler.
        numbers = self._record_tokenizer.numbers
        self._values_K = torch.tensor(list(numbers.values()))
        self._scorer = TokenScorer(self.model, args, list(numbers))
        self._rollout = LiveRollout(self, sampler, cast(dict | None, args.judge), ranks_per_engine)
        for questions in (self._given_questions, *self._held_out.values()):
            self._rollout.check(questions, self._measuring)
        self._built_from["questions"] = fingerprint(repr([astuple(each) for each in self._given_questions]))

    @property
    def _measuring(self) -> MeasureSettings:
        settings = measure_settings(self.args)
        return settings if self._own_readout is None else settings.changed(readout=self._own_readout)

    @property
    def _questions(self) -> list[Question]:
        """An older checkpoint brings its own default objectives, so this is settled only in `train`."""
        adds_evidence = needs_teacher(self.args) and self.args.builtin_evidence
        return self._with_evidence if adds_evidence else self._given_questions

    @cached_property
    def _with_evidence(self) -> list[Question]:
        return teacher.with_evidence(self._given_questions, self._measuring)

    def _check_objectives(self) -> None:
        weights, reading = objective_weights(self.args), self._measuring.reading
        slots = [name for name in weights if all_objectives()[name].loss]
        if slots and (reading.readout != "guided" or reading.two_turn):
            raise MartingaleError(
                f"{min(slots)} needs the belief slots of a guided turn. With another read-out, train on a "
                'reward, as in objectives={"martingale": 1}.'
            )
        if slots and self.args.shuffle_rewards and self.args.per_device_train_batch_size < 2:
            raise MartingaleError(
                "shuffle_rewards swaps targets within a batch. Give it 2 questions or more."
            )
        if "projection" in weights and self.args.num_generations < 2:
            raise MartingaleError("the projection moves weight within a question. Set num_generations to 4.")
        if reading.branches != ReadoutSettings.branches:
            raise MartingaleError(
                "the objectives decide the branches. Take branches out of readout_settings."
            )
        exact = list(map(exact_beliefs, self._questions))  # A bad cell raises here, and not mid-run.
        for name in weights:
            if all_objectives()[name].needs_exact_beliefs and not any(exact):
                raise MartingaleError(
                    f"{name} needs an exact_prior and an exact_posterior, and no training question has both."
                )
        lacking = sum(question.outcome is None for question in self._questions)
        needy = [name for name in weights if all_objectives()[name].needs_outcome]
        if lacking == len(self._questions) and len(needy) == len(weights):
            raise MartingaleError(f"{min(weights)} needs outcomes, and no training question has one.")
        if lacking and self.args.should_log and needy:
            total = len(self._questions)
            logger.warning(f"{lacking} of {total} questions have no outcome, so {needy[0]} skips them.")

    def _check_sampling_ahead(self) -> None:
        if self.args.sample_ahead and not has_vllm_server(self.args):
            raise MartingaleError(
                "this training samples ahead, which needs a vLLM server. Set use_vllm and "
                "vllm_mode='server', or begin a new training without sample_ahead."
            )

    # The schedule: an epoch is cut into generation batches, and each of those into steps.

    @property
    def _steps_per_generation(self) -> int:
        """Optimiser steps, in one iteration over a generation batch."""
        return (self.args.steps_per_generation or 0) // self.args.gradient_accumulation_steps or 1

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self._questions) / self._global_batch) * self.args.num_iterations

    def _place_of(self, global_step: int) -> tuple[int, int, int]:
        """A step's epoch, its generation batch within the epoch, and its number within that batch."""
        epoch, step = divmod(global_step, self._steps_per_epoch)
        return epoch, *divmod(step, self._steps_per_generation * self.args.num_iterations)

    def _can_go_on_after(self, steps: int) -> bool:
        """A checkpoint holds no rollouts, so training can go on only from the end of a generation batch."""
        return self._place_of(steps)[2] == 0

    def get_train_dataloader(self) -> DataLoader:
        """It only counts forward passes. Accelerate must not prepare it: it would share them out."""
        passes = [{"forward_pass": n} for n in range(self.args.gradient_accumulation_steps)]
        dataset: Any = passes * self._steps_per_epoch
        return DataLoader(dataset, collate_fn=itemgetter(0), generator=torch.Generator())

    def num_examples(self, dataloader: DataLoader) -> int:
        return len(self._questions)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        epoch, generation, step = self._place_of(self.state.global_step)
        if self._sampled != (epoch, generation):
            self._find_old_token_limit()
            self._ask_teacher()
            if self._sampled is None:
                self._rollout.clock.reset()
            self._prepare_steps(model, *self._generation_batch(epoch, generation))
            self._sampled = (epoch, generation)
        batch = self._steps[step % len(self._steps)][inputs["forward_pass"]]
        return super().training_step(model, {"batch": batch}, *args, **kwargs)

    def _generation_batch(self, epoch: int, generation: int) -> Batch:
        """What to sample, and how. It depends on the seeds and the place alone, and not on any weights."""
        args, size = self.args, self._global_batch * self._steps_per_generation
        draws = np.random.default_rng([args.seed if args.data_seed is None else args.data_seed, epoch])
        order, coins = draws.permutation(len(self._questions)), draws.random(len(self._questions))
        seed = int(np.random.default_rng([args.seed, epoch, generation]).integers(2**31))
        settings = self._measuring.changed(seed=seed, samples_per_question=args.num_generations)
        swaps = False
        if settings.reading.readout == "guided":
            settings = settings.changed(branches=sampled_branches(args))
            # Each question is asked in one order, drawn at random. With a teacher, only its forced turn is.
            if not needs_teacher(args):
                swaps, settings = settings.reading.swap_options, settings.changed(swap_options=False)
        asked = [
            _swapped(self._questions[index]) if swaps and coins[index] < 0.5 else self._questions[index]
            for index in order[generation * size : (generation + 1) * size]
        ]
        return asked, settings

    @property
    def _reached_generations(self) -> int:
        """How many generation batches of the first epoch this training uses."""
        steps = min(self._total_steps, self._steps_per_epoch)
        return math.ceil(steps / (self._steps_per_generation * self.args.num_iterations))

    def _ask_teacher(self) -> None:
        """Once, before the first step. A checkpoint keeps its beliefs, so the teacher stays fixed."""
        if self._buffer.targets or not needs_teacher(self.args):
            return
        args, added = self.args, len(self._questions) - len(self._given_questions)
        if args.builtin_evidence:
            teacher.require_evidence(self._questions)
        reached = [q for n in range(self._reached_generations) for q in self._generation_batch(0, n)[0]]
        targets, finding = teacher.ask(
            self._rollout, reached, self._measuring, args.teacher_min_auc, args.shows_progress
        )
        self._buffer.targets = teacher.shuffled(targets, args.seed) if args.shuffle_rewards else targets
        if args.should_log:
            logger.info(f"The teacher: {finding}")
            if added:
                logger.warning(f"Too few questions have passages, so {added:,} built-in ones were added.")

    def _prepare_steps(self, model: nn.Module, asked: list[Question], settings: MeasureSettings) -> None:
        """Sample a generation batch, and make this rank's forward passes of each of its steps."""
        count = math.ceil(len(asked) / self._global_batch)
        try:
            records, writer = self._sample((asked, settings), count * self.args.num_iterations)
            drops = self._buffer.fill(records, settings.sampling.seed)
            gap = None if self._rollout.in_place else self._check_gap(model, records, writer)
        except MartingaleError as error:
            raise checkpoints.stopping_error(str(error), self.state.global_step, self.args) from None
        self._note(records, drops)
        self._unlogged |= {} if gap is None else {"logprob_gap": gap}
        self._steps = [self._buffer.batches(step, count, self._rows_per_pass) for step in range(count)]
        self._reference = ReferenceLogprobs(self.args)
        if self.args.beta:
            passes = [[each.row for each in batch.rollouts] for step in self._steps for batch in step]
            self._reference.score("adapter_off", passes, model, self._scorer, self.accelerator)

    def _sample(self, batch: Batch, steps: int) -> tuple[list[Record], Weights | None]:
        """For the next `steps` steps. Also the adapter that wrote the records, if not the current one."""
        if self._ahead is None:
            return self._rollout.run(*batch, is_for_training=True), None
        end = self.state.global_step + steps
        following = self._generation_batch(*self._place_of(end)[:2]) if end < self._total_steps else None
        return self._ahead.take(batch, following, sharding.whole_adapter(self, everywhere=True))

    def _note(self, records: Sequence[Record], drops: Counter[str]) -> None:
        read = [record for record in records if record.drop_cause is None]
        if self.args.should_log and drops:
            logger.warning(
                f"Step {self.state.global_step}: of {len(records)} rollouts, {describe_drops(drops)}."
            )
        if any(record.logprobs is None for record in read):
            if self._steps_per_generation * self.args.num_iterations > 1:
                raise MartingaleError(
                    "this sampler gives no log-probs, so a rollout cannot serve a later step. Leave "
                    "steps_per_generation and num_iterations unset."
                )
            if self.args.should_log and not self._counts["rollouts"]:
                logger.warning("This sampler gives no log-probs, so it is taken to be equal to the policy.")
        self._counts += Counter(rollouts=len(records), dropped_rollouts=drops.total())
        priors = [r.prior_mean if r.prior_mean is not None else (r.beliefs or [])[0] for r in read]
        self._unlogged = {
            **{name: self._counts[name] for name in ("rollouts", "dropped_rollouts")},
            "prior_sd": float(np.std(priors)),  # If it falls to 0, the model gives one answer to everything.
            "completions/clipped_ratio": fmean(record.finish_reason == "length" for record in records),
        }

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs |= self._rollout.clock.shares()
        super().log(logs, start_time)

    # The loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Tensor | tuple[Tensor, None]:
        batch: QuestionBatch = inputs["batch"]
        rows = [rollout.row for rollout in batch.rollouts]
        reference = {row: self._reference.of("adapter_off", row) for row in rows} if self.args.beta else {}
        turns = [turn for rollout in batch.rollouts for turn in rollout.rows]
        logps, slots = (dict(zip(turns, each, strict=True)) for each in self._scorer.with_slots(model, turns))
        outputs = PolicyOutputs(logps, slots, reference, self._values_K.to(self.args.device))
        loss_B, metrics = question_losses(batch, outputs, self.args)
        self._counts["with_a_loss"] += any(metrics[name].any() for name in objective_weights(self.args))
        loss = self._step_share(loss_B, metrics, batch, self._train_means)
        return (loss, None) if return_outputs else loss

    # Starting, resuming and ending

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        self.pop_callback(_SaveBetweenGenerationBatches)
        self.add_callback(_SaveBetweenGenerationBatches(self))  # Last, to see what the others ask for.
        with self._rollout.in_background():
            output = super().train(resume_from_checkpoint, **kwargs)
        if not any(any(each) for each in sharding.from_each_rank(lambda: [self._counts["with_a_loss"]])):
            raise MartingaleError(
                "every objective was 0 at every step, so nothing was trained. Check that the beliefs move "
                "and differ between rollouts."
            )
        return output

    def end(self) -> None:
        leave_process_groups()
        super().end()

    def _begin(self, checkpoint: Path | None) -> int:
        self._check_sampling_ahead()  # A checkpoint brings its own default.
        self._sampled = None
        self._ahead = SamplingAhead(self._rollout.start, checkpoint) if self.args.sample_ahead else None
        self._check_gap = GapCheck(self.model, self._scorer, self.args)
        self._rollout.remove_leftovers()
        state: dict[str, Any] = {"counts": {}, "window": [], "tokens": 0}
        if checkpoint is not None:
            state = json.loads((checkpoint / _STATE_FILE).read_text(encoding="utf-8"))
        self._counts: Counter[str] = Counter(state["counts"])
        self._buffer = RolloutBuffer(self.args, self._record_tokenizer)
        self._buffer.restore(state["window"])
        self._buffer.targets = teacher.from_stored_form(state.get("teacher", {}))
        return state["tokens"]

    def _store(self, checkpoint: Path) -> None:
        state = {"format_version": checkpoints.FORMAT_VERSION, "counts": self._counts}
        state |= {"window": self._buffer.window(), "tokens": self._train_means.tokens}
        state["teacher"] = teacher.stored_form(self._buffer.targets)
        (checkpoint / _STATE_FILE).write_text(json.dumps(state), encoding="utf-8")
        if self._ahead is not None:
            self._ahead.store(checkpoint)

    def _todays_defaults(self, has_adapter: bool) -> dict[str, Any]:
        return {
            "learning_rate": 1.5e-4 if has_adapter else 1e-5,
            "objectives": dict(DEFAULT_OBJECTIVES),
            "sample_ahead": has_vllm_server(self.args),
        }

    def _use_defaults(self, defaults: Mapping[str, Any]) -> None:
        is_brief = defaults.get("max_completion_length") == migration.BRIEF
        super()._use_defaults({**defaults, "max_completion_length": None} if is_brief else defaults)
        self._defaults = dict(defaults)

    def _find_old_token_limit(self) -> None:
        """In 0.2.0 it depended on whether the model thinks, which only a sample shows."""
        if self._defaults.get("max_completion_length") != migration.BRIEF or self.args.max_completion_length:
            return
        limit = migration.FULL_TOKENS
        if self._measuring.reading.readout == "guided":
            short = self._measuring.changed(max_new_tokens=1, branches=("hidden",), swap_options=False)
            [record] = self._rollout.run(self._questions[:1], short, is_for_training=True)
            if record.measurement.get("thinking") is False:
                limit = migration.BRIEF_TOKENS
        self._use_defaults(self._defaults | {"max_completion_length": limit})

    def _settings(self) -> dict[str, Any]:
        args, settings = self.args, super()._settings()
        for name in ("prompt_settings", "readout_settings", "share_prompts", "max_logprob_gap"):
            del settings[name]
        settings |= {name: value for name, value in self._measuring.flat().items() if name != "branches"}
        settings["objectives"] = objective_weights(args)
        settings["steps_per_generation"] = self._steps_per_generation
        settings["judge"] = _judge_identity(cast(dict, args.judge)) if args.judge else None
        if needs_teacher(args):  # It is asked only about these.
            settings["generation batches of the first epoch"] = self._reached_generations
        if args.shuffle_rewards:  # Targets are swapped within a forward pass.
            settings["per_device_train_batch_size"] = self._rows_per_pass
        return settings

    def _require_same_as_old(self, checkpoint: Path) -> None:
        readout, sizes = self._measuring.flat()["readout"], [self._global_batch, self._steps_per_generation]
        migration.require_same_online_run(
            checkpoint / _STATE_FILE, self.args, self._questions, readout, sizes
        )

    # Evaluation

    def _metric_names(self) -> list[str]:
        has_outcomes = any(q.outcome is not None for each in self._held_out.values() for q in each)
        return [
            name for name in (*LOGGED, "n_dropped") if has_outcomes or not name.startswith(("brier", "auc"))
        ]

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Measure the model on held-out questions, with every branch and both option orders."""
        sharding.require_started(self)
        if not (held_out := self._held_out if eval_dataset is None else _by_name(eval_dataset)):
            raise MartingaleError("evaluation needs an eval_dataset.")
        metrics: dict[str, float] = {}
        for name, questions in held_out.items():
            logs = score_logs(score_quietly(self._rollout.run(questions, self._measuring)), "n_dropped")
            metrics |= {"_".join(filter(None, [metric_key_prefix, name, key])): x for key, x in logs.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


class _SaveBetweenGenerationBatches(TrainerCallback):
    """A checkpoint holds no rollouts, so one that falls within a generation batch waits for its end.

    So does a stop that is asked for with it, and an evaluation that chooses the best checkpoint.
    """

    def __init__(self, trainer: OnlineMartingaleTrainer) -> None:
        self._trainer = trainer
        self._waiting: set[str] = set()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        requests = ["should_save", "should_training_stop"]
        if args.load_best_model_at_end or args.save_strategy == "best":
            requests.append("should_evaluate")
        self._waiting |= {name for name in requests if getattr(control, name)}
        is_due = (
            self._trainer._can_go_on_after(state.global_step)
            or state.global_step >= state.max_steps
            or self._waiting == {"should_training_stop"}
        )
        for name in self._waiting:
            setattr(control, name, is_due)
        if is_due:
            self._waiting.clear()


def _judge_identity(judge: Mapping[str, Any]) -> dict[str, str]:
    """Hashed, since its options may hold a key. A folder counts by its files, so that it may move."""
    given = {**judge, **judge.get("backend_options", {}), "backend_options": None}
    given |= {name: source_fingerprint(str(given[name])) for name in ("model", "adapter") if given.get(name)}
    kept = [name for name, value in given.items() if value is not None and name not in _JUDGES_SPEED]
    return {name: fingerprint(json.dumps(given[name], sort_keys=True, default=str)) for name in kept}


def _by_name(datasets: Any) -> dict[str, list[Question]]:
    named = datasets if isinstance(datasets, Mapping) else {} if datasets is None else {"": datasets}
    return {name: read_questions(questions) for name, questions in named.items()}


def _swapped(question: Question) -> Question:
    outcome = None if question.outcome is None else 1 - question.outcome
    metadata = dict(question.metadata)
    if exact := exact_beliefs(question):
        metadata |= {name: 1 - belief for name, belief in zip(EXACT_COLUMNS, exact, strict=True)}
    return replace(question, options=question.options[::-1], outcome=outcome, metadata=metadata)
