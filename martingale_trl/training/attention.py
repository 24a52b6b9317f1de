"""Attention over rows laid end to end, so that no padding is computed.

Each row attends within itself by one SDPA call. Transformers' own packing builds one mask over all
rows, whose cost grows with the square of their total length.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_IMPLEMENTATION = "martingale_sdpa"
# Tokens meet only in plain causal attention here. Each is tested against its own forward pass.
PACKABLE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# cuDNN is left out: it compiles a graph for every new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_sdpa = AttentionInterface()["sdpa"]


@dataclass(frozen=True)
class Segments:
    lengths: list[int]
    prefixes: list[int | None]
    """For each segment, the earlier segment that holds its shared prompt, if any."""


def enable_packing(model: PreTrainedModel) -> bool:
    """Let the model take `segments=` if that is safe. Calls without it run ordinary SDPA, as before."""
    config = model.config
    packable = (
        config.model_type in PACKABLE_MODEL_TYPES
        and type(model).__module__.startswith("transformers.models.")
        and getattr(config, "sliding_window", None) is None
        and config._attn_implementation in ("sdpa", _IMPLEMENTATION)
    )
    if packable:
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
        config._attn_implementation = _IMPLEMENTATION
    return packable


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Segments | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if segments is None:
        return _sdpa(module, query, key, value, attention_mask, **kwargs)
    queries, keys, values = (states.split(segments.lengths, dim=2) for states in (query, key, value))
    outputs = []
    with sdpa_kernel(_BACKENDS):
        for q, k, v, prefix in zip(queries, keys, values, segments.prefixes, strict=True):
            mask = None
            if prefix is not None:
                k, v = torch.cat([keys[prefix], k], dim=2), torch.cat([values[prefix], v], dim=2)
                mask = q.new_ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool).tril(
                    segments.lengths[prefix]
                )
            outputs.append(_sdpa(module, q, k, v, mask, **kwargs)[0])
    return torch.cat(outputs, dim=1), None
