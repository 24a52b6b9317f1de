"""Every name of TRL's that TRL does not export. `tests/training/test_trl_contract.py` holds them in place."""

from trl.kernels import ChunkedLogProbFunction
from trl.models.utils import prepare_deepspeed
from trl.trainer.utils import create_model_from_path, maybe_gather_lm_head_ctx

__all__ = [
    "ChunkedLogProbFunction",
    "create_model_from_path",
    "maybe_gather_lm_head_ctx",
    "prepare_deepspeed",
]
