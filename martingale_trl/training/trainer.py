"""What both trainers share: building TRL's trainer, resuming, stopping when it diverges, and saving."""

import math
import re
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, set_seed
from transformers.trainer_utils import TrainOutput

from martingale_trl.errors import MartingaleError
from martingale_trl.training import checkpoints, migration, models, refusals, sharding
from martingale_trl.training._private import BaseTrainer
from martingale_trl.training.card_usage import usage
from martingale_trl.training.config import PolicyConfig, fill_defaults
from martingale_trl.training.logs import RunningMeans
from martingale_trl.training.output_folder import OutputFolder, hide_local_base

_NO_BASE = "[None](https://huggingface.co/None)"
_QUICK_START = re.compile(r"^## Quick start\n.*?(?=^## )", re.DOTALL | re.MULTILINE)


class PolicyTrainer(BaseTrainer):
    loss_is_scaled_for_ga = True
    _is_finished = False

    def __init__(
        self,
        model: str | models.Model,
        args: PolicyConfig,
        tokenizer: PreTrainedTokenizerBase,
        adapter: PeftConfig | None,
        peft_config: PeftConfig | None,
        quantization_config: BitsAndBytesConfig | None,
        train_dataset: Any,
        eval_dataset: Any,
        **for_sft: Any,
    ) -> None:
        """`adapter` is the one that will be trained, and `peft_config` is set if that one is new."""
        self._use_defaults(self._todays_defaults(has_adapter=adapter is not None))
        self._check_best_metric(eval_dataset)
        was_loaded = isinstance(model, str)
        # TRL gets a loaded model, and a stand-in for the rows, which we prepare.
        for_trl: dict[str, Any] = {
            "dataset_kwargs": {"skip_prepare_dataset": True},
            "assistant_only_loss": False,
        }
        if isinstance(model, str):
            set_seed(args.seed)
            model = models.load_model(model, args, quantization_config, frozen=adapter is not None)
            for_trl["model_init_kwargs"] = quantization_config = None
            if peft_config is not None and (revision := models.hub_kwargs(args).get("revision")):
                peft_config = copy(peft_config)
                peft_config.revision = revision  # The next round then loads the same version of the base.
        refusals.refuse_offloaded(model)
        self._built_from: dict[str, Any] = {**models.identity(model, args, was_loaded)}
        stand_in = Dataset.from_dict({"text": [""]})
        # TRL patches in a head that we do not use. With it, a deep copy would run the original's weights.
        bare = models.without_adapter(model)
        own_forward = models.temporarily(bare, forward=bare.forward)
        with models.temporarily(args, **for_trl), own_forward, models.adapter_left_exact(model):
            super().__init__(
                model=model,
                args=args,
                train_dataset=stand_in,
                eval_dataset=None if eval_dataset is None else stand_in,
                processing_class=tokenizer,
                peft_config=peft_config,
                quantization_config=quantization_config,
                **for_sft,
            )
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        sharding.refuse_other_parallelism(self)
        sharding.keep_gradients_sharded(self)

        models.protect_small_updates(self.model, args)
        models.keep_four_bit_differentiable(self.model)
        if not (was_loaded and peft_config is None):  # A saved adapter's targets are past changing.
            models.refuse_unmatched_targets(self.model)
        self._built_from["has an adapter"] = adapter is not None
        if adapter is not None:
            self._built_from |= checkpoints.adapter_settings(self.model.active_peft_config)
        self._built_from["optimizer object"] = self.optimizer and self.optimizer.defaults
        self.output_folder = OutputFolder(args)
        self._train_means = RunningMeans()
        self._unlogged: dict[str, float] = {}

    # What each trainer says of itself

    _state_file: str
    """The file that it adds to a checkpoint."""
    _old_defaults: Mapping[str, Any]

    def _todays_defaults(self, has_adapter: bool) -> dict[str, Any]:
        """For settings whose default is None. A checkpoint keeps them, so that they may change."""
        raise NotImplementedError

    def _metric_names(self) -> Collection[str]:
        """Those that an evaluation can give, without their prefix."""
        raise NotImplementedError

    @property
    def _steps_per_epoch(self) -> int:
        raise NotImplementedError

    def _can_go_on_after(self, steps: int) -> bool:
        return True

    def _require_same_as_old(self, checkpoint: Path) -> None:
        """Check the hashes in a checkpoint of version 1."""
        raise NotImplementedError

    def _begin(self, checkpoint: Path | None) -> int:
        """Take up what `_store` left in the checkpoint. Returns the count of tokens trained on so far."""
        raise NotImplementedError

    def _store(self, checkpoint: Path) -> None:
        raise NotImplementedError

    # Starting and resuming

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        with self.output_folder.held():
            checkpoint = self._checkpoint_for(as_requested(resume_from_checkpoint))
            models.refuse_rounded_saves(self.model, self.args)
            self._is_finished = (
                checkpoint is not None and checkpoints.steps_in(checkpoint) == self._total_steps
            )
            self._train_means = RunningMeans(self._begin(checkpoint))
            with self.output_folder.claimed(checkpoint):
                output = super().train(resume_from_checkpoint=checkpoint and str(checkpoint), **kwargs)
        self._require_finite_weights()
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint is None:
            raise MartingaleError(
                f"no checkpoint has a value of {self.args.metric_for_best_model}, so none is the best. Check "
                "that the evaluation's rows have what it needs, such as outcomes."
            )
        return output

    def _checkpoint_for(self, requested: str | Path | bool | None) -> Path | None:
        """One from which this training reaches the weights of an unbroken one."""
        if not requested:
            return None

        def fits(steps: int) -> bool:
            return steps >= self._total_steps or self._can_go_on_after(steps)

        checkpoint = checkpoints.checkpoint_to_resume(requested, self.output_folder.path, fits)
        if not (checkpoint / self._state_file).exists():
            raise MartingaleError(
                f"{checkpoint} has no {self._state_file}, so it is no checkpoint of this kind of trainer. To "
                "start from its weights, pass it as the model."
            )
        if stored := checkpoints.stored_settings(checkpoint):
            self._use_defaults(stored["defaults"])
            before = stored["settings"]
        else:
            self._use_defaults(self._old_defaults)
            self._require_same_as_old(checkpoint)
            before = migration.settings_left_in(checkpoint)
            if self._built_from["optimizer object"]:
                before.pop("learning_rate", None)
        if before.get("save_only_model"):
            raise MartingaleError(
                f"{checkpoint} was saved with save_only_model, so it has no optimiser to go on with. To "
                "start from its weights, pass it as the model."
            )
        checkpoints.require_same_settings(checkpoint, before, self._settings())
        if (steps := checkpoints.steps_in(checkpoint)) > self._total_steps:
            raise MartingaleError(
                f"{checkpoint} is past this training's {self._total_steps} steps. Raise max_steps or "
                "num_train_epochs, or resume from an earlier checkpoint."
            )
        if not fits(steps):
            raise MartingaleError(
                f"{checkpoint} was saved within a generation batch, whose rollouts are gone. Resume from an "
                "earlier checkpoint, or begin a new training with its weights as the model."
            )
        return checkpoint

    def _use_defaults(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = dict(defaults)
        fill_defaults(self.args, defaults)
        migration.rename_objectives(self.args, defaults)

    def _settings(self) -> dict[str, Any]:
        """All that decides the weights. How a step is split over ranks and forward passes does not."""
        args = self.args
        settings = checkpoints.config_settings(args) | self._built_from
        settings["global batch"] = self._global_batch
        is_constant = args.lr_scheduler_type in ("constant", "constant_with_warmup")
        if not is_constant or 0 < args.warmup_steps < 1:  # Otherwise a longer training starts as this one.
            settings["total steps"] = self._total_steps
        return settings

    @property
    def _global_batch(self) -> int:
        return self._rows_per_pass * self.args.gradient_accumulation_steps * self.args.world_size

    @property
    def _total_steps(self) -> int:
        args = self.args
        return (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._steps_per_epoch)
        )

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A finished training gets no epoch, since `Trainer` takes a step before it looks at max_steps."""
        epochs, *others = super().set_initial_training_values(*args, **kwargs)
        return (0 if self._is_finished else epochs, *others)

    def _check_best_metric(self, eval_dataset: Any) -> None:
        if (metric := self.args.metric_for_best_model) is None:
            return
        sets = [f"{name}_" for name in eval_dataset] if isinstance(eval_dataset, Mapping) else [""]
        known = [each + name for each in sets for name in self._metric_names()]
        if metric.removeprefix("eval_") not in known:
            raise MartingaleError(
                f"this trainer's evaluation gives no {metric!r}. Set metric_for_best_model to one of "
                f"{', '.join(known)}."
            )

    # Training

    def _step_share(
        self, loss_B: Tensor, metrics: Mapping[str, Tensor], batch: Any, means: RunningMeans
    ) -> Tensor:
        """This forward pass's part of the global batch's mean loss."""
        # Checked over all ranks, so that they stop together, and before the gradient reaches a weight.
        if not means.add({"loss": loss_B.detach(), **metrics}, batch, self.accelerator):
            raise checkpoints.divergence_error("the loss is not finite", self.state.global_step, self.args)
        # Gradients are averaged over ranks, where the global mean needs their sum.
        return loss_B.sum() * (batch.weight * self.args.world_size)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            means = self._train_means.take()
            means.pop("loss", None)
            logs |= means | self._unlogged
            self._unlogged = {}
        super().log(logs, start_time)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        raise MartingaleError("there are no logits to predict. Use evaluate(), or `martingale rollout`.")

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A folder that is named here is written to, whatever it holds."""
        self._require_finite_weights()
        folder = Path(output_dir or self.args.output_dir)
        is_result = folder == self.output_folder.path
        if self.args.push_to_hub and is_result and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)  # It saves first.
            return
        with (
            self.output_folder.replacing_result() if output_dir is None else nullcontext(),
            self.output_folder.writing_card(folder),
        ):
            if sharding.shards_weights(self.args):
                sharding.save_sharded_model(self.model, folder, writes=self.args.should_save)
                if self.args.should_save:
                    self.processing_class.save_pretrained(folder)
            else:
                super().save_model(str(folder), _internal_call=True)
            if self.args.should_save:
                (folder / "training_args.bin").unlink(missing_ok=True)  # A pickle, with local paths in it.
                hide_local_base(folder)

    def create_model_card(self, model_name: str | None = None, *args: Any, **kwargs: Any) -> None:
        """TRL's card, with our own example, and without its "None" for a local base."""
        if not self.is_world_process_zero():
            return
        folder = self.output_folder.path
        name = folder.resolve().name.removesuffix(".partial")
        folder.mkdir(parents=True, exist_ok=True)
        with self.output_folder.writing_card(folder):
            super().create_model_card((model_name or name).removesuffix(".partial"), *args, **kwargs)
            card, base = folder / "README.md", Path(self.model.config.name_or_path).name
            text = card.read_text(encoding="utf-8")
            has_local_base = _NO_BASE in text
            text = text.replace(_NO_BASE, f"the local model {base}".strip())
            ours = usage(self.hub_model_id or name, isinstance(self.model, PeftModel), has_local_base)
            card.write_text(_QUICK_START.sub(lambda _: f"{ours}\n", text), encoding="utf-8")

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        refusals.refuse_to_upload_rows(Path(self.args.output_dir))
        return super().push_to_hub(*args, **kwargs)

    def _before_checkpoint(self, folder: Path) -> None:
        self._require_finite_weights()
        if self.args.should_save:
            checkpoints.mark_incomplete(folder)
            folder.mkdir(parents=True, exist_ok=True)
            checkpoints.store_settings(folder, self._settings(), self._defaults)
            self._store(folder)

    def _require_finite_weights(self) -> None:
        """A finite loss can still have a broken gradient, and its checkpoint would displace a good one."""
        if not sharding.weights_are_finite(self.model, self.accelerator):
            raise checkpoints.divergence_error("a weight is not finite", self.state.global_step, self.args)


def as_requested(resume_from_checkpoint: str | Path | bool | None) -> str | Path | bool | None:
    """A flag gives true and false as text."""
    if resume_from_checkpoint in ("true", "True", "false", "False"):
        return resume_from_checkpoint in ("true", "True")
    return resume_from_checkpoint
