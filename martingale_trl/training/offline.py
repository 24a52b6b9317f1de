"""`MartingaleTrainer`: ties the rows, the schedule, the log-probs and the loss into TRL's loop."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftConfig
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput
from trl.trainer import disable_dropout_in_model

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.critic import CRITIC, PUBLISHED, has_mean_priors
from martingale_trl.training import checkpoints, migration, models, refusals, sharding
from martingale_trl.training.batches import MicroBatch, Schedule, ScheduleLoader
from martingale_trl.training.config import (
    MartingaleConfig,
    check_config,
    fill_defaults,
    loss_settings,
    round_settings,
)
from martingale_trl.training.dataset import PreparedDataset, Rollouts, as_records, prepare_dataset
from martingale_trl.training.kl_stop import WATCHED, KlStop
from martingale_trl.training.logprobs import TokenScorer
from martingale_trl.training.logs import RunningMeans
from martingale_trl.training.loss import LossInputs, row_losses
from martingale_trl.training.reference import FILE_NAME, RoundReferences
from martingale_trl.training.slot_loss import Slots
from martingale_trl.training.tokenization import TOO_LONG, RecordTokenizer
from martingale_trl.training.trainer import PolicyTrainer


class MartingaleTrainer(PolicyTrainer):
    """One round of training on stored rollouts, toward updates that the prior cannot predict.

    Args:
        model: A model's name or folder, a saved adapter's, or a model object.
        args: The settings.
        train_dataset: The round's rows, as `martingale rollout` stores them. Others need `prompt`,
            `completion`, and `prior` and `posterior` or `beliefs`, and for a Brier reward `outcome`.
        eval_dataset: Rows like those, or a dict of such sets. Each gets its own reward fit.
        processing_class: The tokenizer. By default the model's.
        peft_config: A new adapter to train. Without one, the model's adapter is trained, or else all of it.
        ref_model: The KL reference, where that is not the model with its adapter off: the original
            model, say, in a later round of full fine-tuning.

    The other arguments are those of `SFTTrainer`.
    """

    _state_file, _old_defaults = FILE_NAME, migration.OFFLINE_DEFAULTS

    def __init__(
        self,
        model: str | models.Model,
        args: MartingaleConfig | None = None,
        *,
        train_dataset: Rollouts,
        eval_dataset: Rollouts | Mapping[str, Rollouts] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        ref_model: str | models.Model | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
    ) -> None:
        args = MartingaleConfig() if args is None else args
        if not isinstance(args, MartingaleConfig):
            raise MartingaleError(f"args must be a MartingaleConfig, not a {type(args).__name__}.")
        self.args = args

        # All that can be wrong with the settings or the rows shows here, before any weights load.
        check_config(args)
        records = as_records(train_dataset, "train_dataset")
        self._default_reward = CRITIC if has_mean_priors(records) else PUBLISHED
        fill_defaults(args, {"reward_mode": self._default_reward})
        adapter = models.adapter_config_of(model, peft_config, args)
        refusals.refuse_unworkable(model, adapter, quantization_config, ref_model, args)
        self._new_reference = partial(
            RoundReferences, model, args, adapter, peft_config is not None, ref_model, quantization_config
        )
        tokenizer = models.load_tokenizer(model, args) if processing_class is None else processing_class
        self._new_tokenizer = partial(RecordTokenizer, tokenizer, args, models.vocab_size(model, args))
        self._set_up_round()
        train_data = self._prepare(train_dataset, "train_dataset", records)
        Schedule.for_training(train_data, args, args.per_device_train_batch_size, 0).check_batch_fits()
        self._eval_schedules(eval_dataset)

        super().__init__(
            model, args, tokenizer, adapter, peft_config, quantization_config, train_dataset, eval_dataset,
            callbacks=callbacks, optimizers=optimizers, optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
        )  # fmt: skip
        self._numbers = self._record_tokenizer.numbers if loss_settings(args).shifts_slot else {}
        self._scorer = TokenScorer(self.model, args, list(self._numbers))
        self._eval_means = RunningMeans()
        self._built_from["ref_model"] = None if ref_model is None else models.name_of(ref_model, args)
        self._kl_stop = KlStop()
        self.add_callback(self._kl_stop)

    def _set_up_round(self) -> None:
        """All that follows from the reward's mode."""
        self._built_with = round_settings(self.args)
        self._reference, self._record_tokenizer = self._new_reference(), self._new_tokenizer()
        self._prepared: dict[tuple[int, bool], tuple[Rollouts, PreparedDataset]] = {}

    # The loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Tensor | tuple[Tensor, None]:
        args, batch = self.args, inputs["micro_batch"]
        self._reference.score_requested(model, self._scorer, self.accelerator)
        loss_B, metrics = row_losses(self._loss_inputs(model, batch), loss_settings(args))
        means = self._train_means if model.training else self._eval_means
        loss = self._step_share(loss_B, metrics, batch, means)
        if model.training and "answer_kl" in metrics:
            sums = torch.stack([metrics[name].sum() for name in WATCHED]) * (1 if batch.weight else 0)
            self._kl_stop.add(self.accelerator.reduce(sums, "sum").tolist())
        return (loss, None) if return_outputs else loss

    def _loss_inputs(self, model: nn.Module, batch: MicroBatch) -> LossInputs:
        def stack(per_row: Sequence[Tensor]) -> Tensor:
            return pad_sequence(list(per_row), batch_first=True).to(self.args.device)

        logps, slot_logps = self._scorer.with_slots(model, batch.rows)
        old, reference = self._reference.lookup(batch)
        return LossInputs(
            logps_BT=stack(logps),
            old_logps_BT=None if old is None else stack(old),
            ref_logps_BT=None if reference is None else stack(reference),
            scored_BT=stack([torch.ones(row.scored.sum(), dtype=torch.bool) for row in batch.rows]),
            loss_mask_BT=stack([torch.from_numpy(row.loss_mask[row.scored]) for row in batch.rows]),
            advantages_B=torch.tensor(batch.advantages, dtype=torch.float32, device=self.args.device),
            slots=self._slots(batch, slot_logps) if batch.rows[0].slots else None,
        )

    def _slots(self, batch: MicroBatch, logps: Sequence[Tensor]) -> Slots | None:
        def first_and_last(per_row: Sequence[Tensor]) -> Tensor:
            return torch.stack([each[[0, -1]] for each in per_row])

        old, reference = self._reference.lookup(batch, of_slots=True)
        if old is None:  # Rows that came too late for the starting policy have no loss.
            return None
        return Slots(
            values_K=logps[0].new_tensor(list(self._numbers.values())),
            draws_prior_B=logps[0].new_tensor([len(row.slots) > 1 for row in batch.rows]),
            is_held_B=logps[0].new_tensor([row.is_held for row in batch.rows]),
            logps_BSK=first_and_last(logps),
            old_logps_BSK=first_and_last(old),
            ref_logps_BSK=None if reference is None else first_and_last(reference),
        )

    # Training

    def _todays_defaults(self, has_adapter: bool) -> dict[str, Any]:
        return {"learning_rate": 3e-5 if has_adapter else 1e-6, "reward_mode": self._default_reward}

    def _use_defaults(self, defaults: Mapping[str, Any]) -> None:
        mode = self.args.reward_mode
        super()._use_defaults(defaults)
        has_other_mode = self.args.reward_mode != mode
        if has_other_mode:
            self._set_up_round()
        has_long_rows = any(data.drops[TOO_LONG] for _, data in self._prepared.values())
        if defaults.get("cuts_prompts") and (has_other_mode or has_long_rows):
            self._record_tokenizer.cuts_prompts = True
            self._prepared.clear()

    def _settings(self) -> dict[str, Any]:
        loss = asdict(loss_settings(self.args))  # With the defaults of the reward's mode.
        return super()._settings() | loss | {"rows": self._schedule(0).data.fingerprint}

    def _require_same_as_old(self, checkpoint: Path) -> None:
        built = self._built_from
        frozen = [built["model"] if built["has an adapter"] else None, built["ref_model"]]
        names = [name for name in frozen if name is not None]
        migration.require_same_round(checkpoint / FILE_NAME, self._schedule(0), names)

    @property
    def _steps_per_epoch(self) -> int:
        return len(self._schedule(0).steps)

    def _begin(self, checkpoint: Path | None) -> int:
        args, loss = self.args, loss_settings(self.args)
        # Not before now, since an older checkpoint brings its own reward.
        if loss.kl_reference == "start" and self._built_from["ref_model"] is not None:
            raise MartingaleError(
                "the critic keeps near the round's starting policy, and ref_model would pull the bias of "
                "earlier rounds back. Leave it out, or set kl_reference='base'."
            )
        if loss.disable_dropout:
            disable_dropout_in_model(self.model)
        ratio = args.max_kl_ratio if loss.shifts_slot else None
        self._kl_stop.begin(ratio, self._global_batch, checkpoint)
        self._is_finished |= bool(self._kl_stop.excess)
        if checkpoint is None:
            return 0
        self._reference.load(checkpoint)
        epochs, rest = divmod(checkpoints.steps_in(checkpoint), self._steps_per_epoch)
        return epochs * self._schedule(0).tokens() + self._schedule(epochs).tokens(rest)

    def _store(self, checkpoint: Path) -> None:
        self._reference.save(checkpoint)
        self._kl_stop.save(checkpoint)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs and self._kl_stop.excess:
            logs["stopped_by_kl"] = 1
        super().log(logs, start_time)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self._reference.policy_has_moved = True
        return loss

    def get_train_dataloader(self) -> DataLoader:
        first_epoch = self._schedule(0)
        self._reference.request_for_training(first_epoch, self._eval_schedules(self.eval_dataset))
        self._unlogged = first_epoch.data.metrics()
        return ScheduleLoader(self._schedule, lambda: self.state.global_step // len(first_epoch.steps))

    def _schedule(self, epoch: int) -> Schedule:
        data = self._prepare(self.train_dataset, "train_dataset")
        return Schedule.for_training(data, self.args, self._rows_per_pass, epoch)

    def num_examples(self, dataloader: ScheduleLoader) -> int:
        return len(dataloader.data.rows)

    # Evaluation

    def _metric_names(self) -> list[str]:
        loss = loss_settings(self.args)
        names = ["loss", "policy_loss", "logps", *(["kl"] if loss.beta else [])]
        if loss.reweights:
            names.append("start_kl")
        if loss.shifts_slot:
            names += ["bias_left", "prior_kl", "evidence_kl", *(WATCHED if loss.beta else ())]
        return [*names, "ratio", "clip_ratio"] if loss.clip_epsilon else names

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        sharding.require_started(self)
        return Trainer.evaluate(self, *args, **kwargs)  # SFTTrainer's would look for SFT labels.

    def get_eval_dataloader(self, eval_dataset: str | Rollouts | None = None) -> DataLoader:
        rows = (
            cast(Mapping, self.eval_dataset)[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        )
        schedules = self._eval_schedules(self.eval_dataset if rows is None else rows)
        if len(schedules) != 1:
            raise MartingaleError("evaluation needs an eval_dataset.")
        self._reference.request(schedules[0])
        return ScheduleLoader(lambda _: schedules[0], lambda: 0)

    def evaluation_loop(
        self, dataloader: ScheduleLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        self._eval_means = RunningMeans()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = self._eval_means.take()
        del output.metrics[f"{metric_key_prefix}_loss"]  # A mean over passes; ours is over rows.
        if not self._reference.cover(dataloader.data):
            means = {"logps": means["logps"]}
        for name, value in (means | dataloader.data.metrics()).items():
            output.metrics[f"{metric_key_prefix}_{name}"] = value
        return output._replace(num_samples=self.num_examples(dataloader))  # It had counted passes.

    def _prepare(self, dataset: Rollouts, name: str, records: Sequence[Record] = ()) -> PreparedDataset:
        if changed := [key for key, now in round_settings(self.args).items() if now != self._built_with[key]]:
            raise MartingaleError(
                f"{', '.join(changed)} changed after the trainer had prepared its rows and its reference. "
                "Change the config first, and build a new trainer."
            )
        trains = name == "train_dataset"
        if (key := (id(dataset), trains)) not in self._prepared:
            records = records or as_records(dataset, name)
            prepared = prepare_dataset(records, name, self._record_tokenizer, self.args, trains)
            self._prepared[key] = (dataset, prepared)  # The data set is kept, so that its id is never reused.
        return self._prepared[key][1]

    def _eval_schedules(self, datasets: Rollouts | Mapping[str, Rollouts] | None) -> list[Schedule]:
        if isinstance(datasets, Mapping):
            prepared = [self._prepare(rows, f"eval_dataset[{name!r}]") for name, rows in datasets.items()]
        else:
            prepared = [] if datasets is None else [self._prepare(datasets, "eval_dataset")]
        return [Schedule.for_evaluation(data, self.args) for data in prepared]
