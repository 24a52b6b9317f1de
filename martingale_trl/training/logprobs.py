"""The log-probs of rows' scored tokens under a model.

The model's own forward pass runs, and only its last linear layer is replaced, by head.py. So whatever an
architecture does before that layer is its own. What it does after is measured, not looked up.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from types import MethodType
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.training.config import PolicyConfig
from martingale_trl.training.head import LogitTransform, head_logps
from martingale_trl.training.models import Model, evaluating, temporarily, vocab_size, without_adapter
from martingale_trl.training.packing import Layout, enable_packing, packed_layout, padded_layout
from martingale_trl.training.tokenization import TokenizedRecord

logger = logging.getLogger(__name__)

# The most that the mean log-prob gap to the model's plain forward pass may be.
_FP32_GAP = 1e-3
_ROUNDED_GAP = 0.5  # In half precision, in TF32 or quantized, the shape of a batch alone moves log-probs.
_TINY, _HUGE = 2.0**-20, 2.0**40


class TokenScorer:
    """Runs the model's body on real tokens, and its head on scored tokens only."""

    def __init__(self, model: Model, args: PolicyConfig, number_ids: Sequence[int] = ()) -> None:
        """`number_ids` are the tokens that can fill a belief slot."""
        language_model = without_adapter(model)
        self.number_ids = list(number_ids)
        self._args, self._architecture = args, type(language_model).__name__
        self._packs = enable_packing(language_model)
        self._check_ids = np.arange(100, 184, 7, dtype=np.int32) % (vocab_size(model, args) or 2)
        self._is_checked = self._is_fp32 = False
        self._transform: LogitTransform | None = None  # None where the model must make its own logits
        _accept_replacement_forward(language_model)

    def __call__(self, model: nn.Module, rows: Sequence[TokenizedRecord]) -> tuple[Tensor, ...]:
        """One fp32 tensor a row. `model` is this scorer's, bare or as it is spread over the ranks."""
        return self.with_slots(model, rows)[0]

    def with_slots(
        self, model: nn.Module, rows: Sequence[TokenizedRecord]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Also, for each row, its slots' log-probs, renormalised over the numbers."""
        if not self._is_checked:  # Not earlier, since a sharded model cannot run before training begins.
            with evaluating(model):
                self._check(model)
            self._is_checked = True
        tokens, slots = [int(row.scored.sum()) for row in rows], [len(row.slots) for row in rows]
        logps_N, slot_logits = self._score(model, rows).tensor_split([sum(tokens)])
        slot_logps_SK = slot_logits.view(sum(slots), len(self.number_ids)).log_softmax(-1)
        return logps_N.split(tokens), slot_logps_SK.split(slots)

    def _score(self, model: nn.Module, rows: Sequence[TokenizedRecord]) -> Tensor:
        args = self._args
        if self._packs:
            layout = packed_layout(rows, args.share_prompts, args.device)
        else:
            layout = padded_layout(rows, args.pad_to_multiple_of or 1, args.device)
        work = partial(self._logps, layout=layout, rows=rows)
        return model(input_ids=layout.model_inputs["input_ids"], replacement_forward=work).to(args.device)

    def _logps(self, model: PreTrainedModel, layout: Layout, rows: Sequence[TokenizedRecord]) -> Tensor:
        """The scored tokens' log-probs and then the slots' logits, as one output for DeepSpeed to hook."""
        targets_N = torch.tensor(np.concatenate([row.completion_ids[row.scored] for row in rows])).long()
        temperatures_N = np.concatenate([np.full(row.scored.sum(), row.temperature) for row in rows])
        numbers = self.number_ids

        def joined(logps_N: Tensor, slot_logits_SK: Tensor) -> Tensor:
            temperatures_S = logps_N.new_tensor([row.temperature for row in rows for _ in row.slots])
            return torch.cat([logps_N, (slot_logits_SK.float() / temperatures_S[:, None]).flatten()])

        if (transform := self._transform) is None:
            logits = _logits(model, **layout.model_inputs).flatten(0, 1)
            logits_NV = logits[layout.positions].float()
            logps_N = _target_logps(logits_NV / logits_NV.new_tensor(temperatures_N)[:, None], targets_N)
            return joined(logps_N, logits[layout.slot_positions][:, numbers])

        def score(head: nn.Linear, hidden: Tensor) -> Tensor:
            hidden_NH, chunk_size = hidden.flatten(0, 1)[layout.positions], self._args.vocab_chunk_size
            with align_module_device(head):  # A head that `device_map` offloaded has no weights outside this.
                logps_N = head_logps(hidden_NH, head, targets_N, temperatures_N, transform, chunk_size)
                if not len(layout.slot_positions):
                    return logps_N
                hidden_SH = hidden.flatten(0, 1)[layout.slot_positions].to(logps_N.device)
                with torch.autocast(logps_N.device.type, enabled=False):
                    logits_SK = hidden_SH.float() @ head.weight[numbers].float().T
                    logits_SK = logits_SK if head.bias is None else logits_SK + head.bias[numbers]
                return joined(logps_N, transform.apply(logits_SK))

        def keep(head: nn.Linear, _: Any, logps_N: Tensor) -> Tensor:
            found.append(logps_N)
            return logps_N.new_zeros(1, 1, head.out_features)  # for the rest of the model's forward pass

        # As the layer's own call, so that a sharded weight is gathered for it, forward and backward.
        found: list[Tensor] = []
        with ExitStack() as stack:
            for head in _head_layers(model):
                stack.enter_context(temporarily(head, forward=partial(score, head)))
                stack.enter_context(head.register_forward_hook(keep))
            _logits(model, **layout.model_inputs)
        return found[0]

    def _check(self, model: nn.Module) -> None:
        """Two short rows, batched in our way, against the model's plain forward pass on each."""
        ids, rows, expected = self._check_ids, [], []
        inputs = torch.tensor(ids, dtype=torch.long, device=self._args.device)[None]
        model(input_ids=inputs, replacement_forward=partial(self._measure_head, input_ids=inputs))
        for end in (len(ids), len(ids) - 5):
            every = np.ones(end - 3, dtype=bool)
            rows.append(TokenizedRecord(Record("", ""), ids[:3], ids[3:end], every, every, 1.0))
            plain = partial(_logits, input_ids=inputs[:, :end])
            logits_TV = model(input_ids=inputs, replacement_forward=plain)[0].to(inputs.device)
            expected.append(_target_logps(logits_TV[2:-1].float(), inputs[0, 3:end]))
        gap = (self._score(model, rows) - torch.cat(expected)).abs().mean().item()
        if gap > (_FP32_GAP if self._is_fp32 else _ROUNDED_GAP):
            raise MartingaleError(
                f"the architecture {self._architecture} is not supported: its log-probs change by {gap:.2g} "
                "a token with the padding or the tokens that follow. Train a causal language model."
            )
        if self._transform is None and self._args.should_log:
            logger.warning(
                f"{self._architecture} makes its logits in a way of its own, so all of a batch's are held at "
                "once. If memory runs short, lower per_device_train_batch_size."
            )

    def _measure_head(self, model: PreTrainedModel, input_ids: Tensor) -> Tensor:
        """Give the model known numbers as its last layer's output, and see what logits it makes of them."""
        given = torch.empty(0)
        dtypes: list[torch.dtype] = []

        def give(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            nonlocal given
            dtypes.append(output.dtype)
            given = torch.linspace(-50, 50, output.shape[-1], device=output.device).expand_as(output).clone()
            given[..., 0], given[..., 1] = _TINY, _HUGE
            return given.clone()

        with ExitStack() as hooks:
            for head in _head_layers(model):
                hooks.enter_context(head.register_forward_hook(give))
            logits = _logits(model, input_ids=input_ids).float()
        is_exact = input_ids.device.type == "cpu" and not getattr(model, "is_quantized", False)
        self._is_fp32 = is_exact and set(dtypes or [model.dtype]) == {torch.float32}
        if len(dtypes) == 1 and given.shape == logits.shape and given.shape[:-1] == input_ids.shape:
            scale, limit = logits[0, 0, 0].item() / _TINY, logits[0, 0, 1].item()
            transform = LogitTransform(scale, limit if limit < scale * _HUGE / 2 else None)
            if scale > 0 and torch.allclose(transform.apply(given).to(logits), logits, atol=1e-5):
                self._transform = transform
        return logits


def _head_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """More than one where an adapter holds a trained copy of the head."""
    head = model.get_output_embeddings()
    return [] if head is None else [m for m in head.modules() if type(m).forward is nn.Linear.forward]


def _logits(model: PreTrainedModel, **inputs: Any) -> Tensor:
    return model.usual_forward(**inputs, use_cache=False, return_dict=True).logits


def _target_logps(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits_NV, targets_N.to(logits_NV.device), reduction="none")


def _accept_replacement_forward(model: PreTrainedModel) -> None:
    """Autocast and all that spreads a model over ranks act only around `forward`, so ours runs inside it."""
    if hasattr(model, "usual_forward"):
        return
    model.usual_forward = model.forward

    @wraps(type(model).forward)  # `generate` checks its arguments against this signature
    def forward(
        self: PreTrainedModel,
        *args: Any,
        replacement_forward: Callable[[PreTrainedModel], Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        return replacement_forward(self) if replacement_forward else self.usual_forward(*args, **kwargs)

    model.forward = MethodType(forward, model)
