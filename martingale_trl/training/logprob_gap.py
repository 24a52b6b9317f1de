"""Did the policy that is about to be trained write these rollouts?

The gap is the mean |sampler's log-prob - trainer's log-prob| over sampled tokens. No limit on it can tell a
small adapter from bf16 noise. So the same tokens are also scored by the models that could have been served by
mistake. Noise widens every gap alike, and only a wrong model makes a rival's gap far narrower than
the policy's.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor, nn

from martingale_trl.data.records import Record
from martingale_trl.stats.regression import Floats
from martingale_trl.training.logprobs import TokenScorer
from martingale_trl.training.models import Model, adapter_off, evaluating
from martingale_trl.training.tokenization import TokenizedRecord, sampled_mask

ROWS = 24
_TOKENS_PER_ROW = 512
FP32_NOISE = 1e-4
_NARROWER = 0.5
_STDERRS = 4


@dataclass(frozen=True)
class LogprobGap:
    gap: float
    rival_gaps: dict[str, float]
    tokens: int
    served_instead: str | None
    """The rival that fits the sampler's log-probs clearly better than the policy does."""

    def fault(self, limit: float | None) -> str | None:
        if self.served_instead is not None:
            return (
                f"The rollouts came from {self.served_instead}, not from the policy: the log-prob gap is "
                f"{self.rival_gaps[self.served_instead]:.2g} a token to that one, and {self.gap:.2g} to the "
                "policy."
            )
        if limit is not None and self.gap > limit:
            return f"The rollouts did not come from the policy: the log-prob gap is {self.gap:.2g} a token."
        return None


def rows_with_logprobs(records: Sequence[Record], max_length: int | None) -> list[TokenizedRecord]:
    """The starts of a few records, spread over the file."""
    rows = []
    for record in records:
        prompt, completion = record.prompt_ids or [], record.completion_ids or []
        if not (
            prompt and completion and record.temperature and len(record.logprobs or ()) == len(completion)
        ):
            continue
        kept = max(min(_TOKENS_PER_ROW, max_length - len(prompt)), 0) if max_length else _TOKENS_PER_ROW
        if (
            sampled := sampled_mask(record)[:kept]
        ).any():  # A written token has no log-prob of the sampler's.
            ids = np.array(prompt, dtype=np.int32), np.array(completion[:kept], dtype=np.int32)
            rows.append(TokenizedRecord(record, *ids, sampled, sampled, record.temperature))
    return rows[:: max(len(rows) // ROWS, 1)][:ROWS]


def measure_gap(
    model: Model,
    wrapped: nn.Module,
    scorer: TokenScorer,
    rows: Sequence[TokenizedRecord],
    earlier_adapters: Mapping[str, str] | None,
    rows_per_pass: int,
    lagging: Mapping[str, Tensor] | None = None,
) -> LogprobGap:
    """Every rank must call it with the same rows. No weight and no random state changes.

    `wrapped` is `model` as the ranks share it. `earlier_adapters` has folders by a name for each, and is
    None where the policy is still the base model. `lagging` are the adapter's weights when it sampled, if
    they have changed since.
    """
    rivals: dict[str, AbstractContextManager[None]] = {}
    if earlier_adapters is not None and isinstance(model, PeftModel):
        rivals["the base model"] = adapter_off(model)
        for name, folder in earlier_adapters.items():
            if weights := _plain_lora_weights(model, folder):
                rivals[name] = _answering_with(weights)

    def gaps(as_model: AbstractContextManager[None]) -> Floats:
        with evaluating(wrapped), as_model:
            passes = [
                scorer(wrapped, rows[i : i + rows_per_pass]) for i in range(0, len(rows), rows_per_pass)
            ]
        scored = [logps.double().cpu().numpy() for batch in passes for logps in batch]
        sampled = [np.array(row.record.logprobs)[np.flatnonzero(row.scored)] for row in rows]
        return np.array([np.abs(ours - theirs).sum() for ours, theirs in zip(scored, sampled, strict=True)])

    factors = {
        model.get_submodule(key.removesuffix(".weight")): weight
        for key, weight in (lagging or {}).items()
        if re.search(r"\.lora_[AB]\.[^.]+\.weight\Z", key)
    }
    own, others = gaps(_answering_with(factors)), {name: gaps(rival) for name, rival in rivals.items()}
    return judge_gaps(own, others, sum(int(row.scored.sum()) for row in rows))


def judge_gaps(own: Floats, rivals: Mapping[str, Floats], tokens: int) -> LogprobGap:
    """From each row's summed gap under the policy, and under each rival."""
    means = {name: float(gaps.sum() / tokens) for name, gaps in rivals.items()}
    gap, nearest = float(own.sum() / tokens), min(means, key=means.__getitem__, default=None)
    if nearest is None or len(own) < 2 or gap < FP32_NOISE or means[nearest] > _NARROWER * gap:
        return LogprobGap(gap, means, tokens, None)
    # As shares, since a few rows hold most of the gap.
    lead = (own - rivals[nearest]) / np.maximum(own + rivals[nearest], 1e-12)
    is_clear = lead.mean() > _STDERRS * lead.std(ddof=1) / np.sqrt(len(lead))
    return LogprobGap(gap, means, tokens, nearest if is_clear else None)


def _plain_lora_weights(model: PeftModel, folder: str) -> dict[nn.Module, Tensor] | None:
    """By the layer that each belongs in. None for an adapter with anything but linear LoRA factors."""
    file = Path(folder) / "adapter_model.safetensors"
    modules = dict(model.named_modules())
    weights: dict[nn.Module, Tensor] = {}
    for key, weight in (load_file(file) if file.is_file() else {}).items():
        layer = modules.get(f"{key.removesuffix('.weight')}.{model.active_adapter}")
        if not key.endswith((".lora_A.weight", ".lora_B.weight")) or not isinstance(layer, nn.Linear):
            return None
        weights[layer] = weight
    return weights


@contextmanager
def _answering_with(weights: Mapping[nn.Module, Tensor]) -> Iterator[None]:
    """By hooks: swapping the weights themselves would have to undo their sharding, and redo it exactly."""

    def answer(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return nn.functional.linear(inputs[0].to(output), weights[layer].to(output))

    with ExitStack() as hooks:
        for layer in weights:
            hooks.enter_context(layer.register_forward_hook(answer))
        yield
