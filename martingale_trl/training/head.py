"""log p(target) = target logit - logsumexp(logits), one tile of logits at a time.

Axes: N tokens, H hidden size, V vocabulary, C a chunk of it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_ONE_PASS_DEVICES = ("cpu",)
_TOKEN_CHUNK = 1024
_EXCLUDED = -1e30  # Finite, so that a tile holding only the target cannot give inf - inf.
_LOWEST_EXPONENT = -60.0  # Lower adds nothing to an fp32 sum, and makes denormals, which are slow on a CPU.


@dataclass(frozen=True)
class LogitTransform:
    """What an architecture does to its logits after the head: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = self.scale * logits
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


def head_logps(
    hidden_NH: Tensor,
    head: nn.Linear,
    targets_N: Tensor,
    temperatures_N: NDArray[np.float64],
    transform: LogitTransform,
    vocab_chunk_size: int,
) -> Tensor:
    """The targets' log-probs, in fp32. No [N, V] tensor exists, forward or backward."""
    weight_VH, bias_V = head.weight, head.bias
    hidden_NH, targets_N = hidden_NH.to(weight_VH.device), targets_N.to(weight_VH.device)
    is_linear = bias_V is None and transform.softcap is None
    temperature = float(temperatures_N[0])
    if (temperatures_N != temperature).any():
        # Scaling the input gives each token its temperature in one call.
        if not is_linear:
            logps_N = hidden_NH.new_zeros(len(targets_N), dtype=torch.float32)
            for rows in (np.flatnonzero(temperatures_N == each) for each in np.unique(temperatures_N)):
                logps_N[rows] = head_logps(
                    hidden_NH[rows], head, targets_N[rows], temperatures_N[rows], transform, vocab_chunk_size
                ).float()
            return logps_N
        factors_N = torch.tensor(temperature / temperatures_N, dtype=torch.float32, device=hidden_NH.device)
        hidden_NH = (hidden_NH * factors_N[:, None]).to(hidden_NH.dtype)
    # Triton launches on the current GPU, and a `device_map` may have put the head on another.
    with torch.cuda.device_of(hidden_NH):
        if is_linear and not weight_VH.requires_grad and hidden_NH.device.type in _ONE_PASS_DEVICES:
            scale = transform.scale / temperature
            return _FrozenHead.apply(hidden_NH, weight_VH, targets_N, scale, vocab_chunk_size)
        from martingale_trl.training import _private  # scripts/gpu_check.py runs the rest without TRL.

        # Fused with Triton on a GPU. It builds each tile again in the backward pass.
        return _private.ChunkedLogProbFunction.apply(
            hidden_NH, weight_VH, bias_V, targets_N, temperature, vocab_chunk_size,
            transform.softcap, transform.scale, ("log_probs",), None, None,
        )[0]  # fmt: skip


class _FrozenHead(torch.autograd.Function):
    """Forms d logp / d hidden while each tile is at hand, so the backward pass needs no logits or weights."""

    @staticmethod
    def forward(
        ctx: Any, hidden_NH: Tensor, weight_VH: Tensor, targets_N: Tensor, scale: float, chunk_size: int
    ) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden_NH.dtype
        logps_N = torch.empty(len(hidden_NH))
        jacobian_NH = torch.empty(hidden_NH.shape) if ctx.needs_input_grad[0] else None
        for start in range(0, len(hidden_NH), _TOKEN_CHUNK):
            part = slice(start, start + _TOKEN_CHUNK)
            logps_N[part] = _sweep_vocabulary(
                hidden_NH[part].to(dtype),
                weight_VH,
                targets_N[part],
                scale,
                chunk_size,
                None if jacobian_NH is None else jacobian_NH[part],
            )
        ctx.save_for_backward(jacobian_NH)
        return logps_N

    @staticmethod
    def backward(ctx: Any, grad_N: Tensor) -> tuple[Tensor | None, ...]:
        (jacobian_NH,) = ctx.saved_tensors
        return grad_N[:, None] * jacobian_NH, None, None, None, None


def _sweep_vocabulary(
    hidden_NH: Tensor,
    weight_VH: Tensor,
    targets_N: Tensor,
    scale: float,
    chunk_size: int,
    jacobian_NH: Tensor | None,
) -> Tensor:
    """Log-probs by a running softmax; and into `jacobian_NH`, (1 - p) * (W[target] - E[W[rival]]) * scale.

    The sums run over the target's rivals only. Where p is near 1, subtracting two nearly equal sums
    would leave a bf16 gradient that is all round-off.
    """
    target_logit_N = torch.full(targets_N.shape, torch.nan)
    peak_N = torch.full(targets_N.shape, _EXCLUDED)
    mass_N = torch.zeros(targets_N.shape)
    rivals_NH = torch.zeros(hidden_NH.shape)
    for start in range(0, len(weight_VH), chunk_size):
        weight_CH = weight_VH[start : start + chunk_size].to(hidden_NH.dtype)
        tile_NC = (hidden_NH @ weight_CH.T).float()
        if scale != 1:
            tile_NC *= scale
        (here,) = torch.where((targets_N >= start) & (targets_N < start + chunk_size))
        target_logit_N[here] = tile_NC[here, targets_N[here] - start]
        tile_NC[here, targets_N[here] - start] = _EXCLUDED

        new_peak_N = torch.maximum(peak_N, tile_NC.amax(-1))
        decay_N, peak_N = (peak_N - new_peak_N).exp(), new_peak_N
        tile_NC.sub_(peak_N[:, None]).clamp_(min=_LOWEST_EXPONENT).exp_()
        mass_N = mass_N * decay_N + tile_NC.sum(-1)
        if jacobian_NH is not None:
            rivals_NH.mul_(decay_N[:, None]).add_(tile_NC.to(weight_CH.dtype) @ weight_CH)

    log_odds_N = target_logit_N - peak_N - mass_N.log()
    if jacobian_NH is not None:
        pull_NH = weight_VH[targets_N] - rivals_NH / mass_N[:, None]
        torch.mul(pull_NH, scale * torch.sigmoid(-log_odds_N)[:, None], out=jacobian_NH)
    return nn.functional.logsigmoid(log_odds_N)
