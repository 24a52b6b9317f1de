"""Every private or unexported name of TRL, transformers, torch and DeepSpeed that training uses.

`tests/training/test_private_names.py` holds each in place, and checks that no other file here has one.
The name of a model's attention is in `backends/engine/cache.py`, which samples without TRL.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.integrations import deepspeed as _hf_deepspeed
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config
from trl import SFTConfig, SFTTrainer
from trl.import_utils import is_vllm_available
from trl.kernels import ChunkedLogProbFunction
from trl.models.utils import prepare_deepspeed
from trl.trainer.utils import create_model_from_path

__all__ = [
    "ChunkedLogProbFunction",
    "create_model_from_path",
    "is_vllm_available",
    "prepare_deepspeed",
    "set_hf_deepspeed_config",
    "unset_hf_deepspeed_config",
]


class BaseConfig(SFTConfig):
    _VALID_DICT_FIELDS = (*SFTConfig._VALID_DICT_FIELDS, "chat_template_kwargs")  # A flag gives them as JSON.


class BaseTrainer(SFTTrainer):
    _name = "Martingale"
    _tag_names = ("trl", "martingale")

    @property
    def _rows_per_pass(self) -> int:
        """`auto_find_batch_size` may have lowered it."""
        return self._train_batch_size

    def _before_checkpoint(self, folder: Path) -> None:
        """Every rank calls it, before anything is written there."""

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        """A figure can be missing from one evaluation. Its KeyError would cost the checkpoint."""
        name = f"eval_{(self.args.metric_for_best_model or '').removeprefix('eval_')}"
        return name in metrics and super()._determine_best_metric(metrics, trial)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._before_checkpoint(Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}")
        super()._save_checkpoint(model, trial)


def zero3_shard(weight: Tensor) -> Tensor | None:
    return getattr(weight, "ds_tensor", None)


def whole_numel(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())


def fsdp_hooks(module: Any) -> list[RemovableHandle]:
    """Like `zero3_hooks`, of one module that FSDP2 shards."""
    state = module._get_fsdp_state()
    ours = (state._pre_forward_hook_handle, state._post_forward_hook_handle)
    return [handle for each in ours for handle in getattr(each, "handles", [each])]


def zero3_hooks(engine: Any) -> list[RemovableHandle]:
    """They fetch and free weights, with calls that all ranks must make in step."""
    offload = engine.optimizer.parameter_offload
    return [offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks]


def hf_deepspeed_config() -> Any:
    """The object by which transformers knows to shard a model as it is built. Only while one is set."""
    return _hf_deepspeed._hf_deepspeed_config_weak_ref()
