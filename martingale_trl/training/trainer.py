"""What both trainers share: building TRL's trainer, stopping when it diverges, and saving."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftConfig
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, set_seed
from transformers.trainer_utils import TrainOutput

from martingale_trl.errors import MartingaleError
from martingale_trl.training import checkpoints, models, refusals, sharding
from martingale_trl.training._private import BaseTrainer
from martingale_trl.training.config import PolicyConfig
from martingale_trl.training.logs import RunningMeans


class PolicyTrainer(BaseTrainer):
    loss_is_scaled_for_ga = True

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
        if args.should_log:
            models.warn_of_unmatched_targets(self.model)
        self._train_means = RunningMeans()
        self._unlogged: dict[str, float] = {}

    # Training

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        if resume_from_checkpoint in ("true", "True", "false", "False"):  # as a flag gives it
            resume_from_checkpoint = resume_from_checkpoint in ("true", "True")
        checkpoint = None
        if resume_from_checkpoint:
            checkpoint = checkpoints.checkpoint_to_resume(resume_from_checkpoint, Path(self.args.output_dir))
        self._train_means = RunningMeans(self._begin(checkpoint))
        output = super().train(resume_from_checkpoint=checkpoint and str(checkpoint), **kwargs)
        self._require_finite_weights()
        return output

    def _begin(self, checkpoint: Path | None) -> int:
        """Take up what `_store` left in the checkpoint. Returns the count of tokens trained on so far."""
        raise NotImplementedError

    def _store(self, checkpoint: Path) -> None:
        raise NotImplementedError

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
        self._require_finite_weights()
        if not sharding.shards_weights(self.args):
            super().save_model(output_dir, _internal_call)
        elif self.args.push_to_hub and not _internal_call and output_dir in (None, self.args.output_dir):
            self.push_to_hub(commit_message="Model save")  # It saves first, by the branch below.
        else:
            folder = Path(output_dir or self.args.output_dir)
            sharding.save_sharded_model(self.model, folder, writes=self.args.should_save)
            if self.args.should_save:
                self.processing_class.save_pretrained(folder)

    def create_model_card(self, model_name: str | None = None, *args: Any, **kwargs: Any) -> None:
        """TRL's card, which would print "None" for a local base and for a model that is not on the Hub."""
        folder = Path(self.args.output_dir)
        super().create_model_card(model_name or folder.resolve().name, *args, **kwargs)
        if self.is_world_process_zero():
            card, base = folder / "README.md", Path(self.model.config.name_or_path).name
            text = card.read_text(encoding="utf-8")
            text = text.replace("[None](https://huggingface.co/None)", f"the local model {base}".strip())
            text = text.replace('model="None"', f"model={folder.resolve().name!r}")
            card.write_text(text, encoding="utf-8")

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        refusals.refuse_to_upload_rows(Path(self.args.output_dir))
        return super().push_to_hub(*args, **kwargs)

    def _before_checkpoint(self, folder: Path) -> None:
        self._require_finite_weights()
        if self.args.should_save:
            checkpoints.mark_incomplete(folder)
            self._store(folder)

    def _require_finite_weights(self) -> None:
        """A finite loss can still have a broken gradient, and its checkpoint would displace a good one."""
        if not sharding.weights_are_finite(self.model, self.accelerator):
            raise checkpoints.divergence_error("a weight is not finite", self.state.global_step, self.args)
