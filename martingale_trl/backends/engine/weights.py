"""A model that loads on first use, and that backends with different adapters share."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from martingale_trl.backends.adapters import StoredModel
from martingale_trl.backends.backend import LOCAL_MODELS
from martingale_trl.data.fingerprints import (
    fingerprint,
    source_fingerprint,
)
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.hardware import fastest_dtype
from martingale_trl.hub_errors import loading

_EXACT_TOKENS = 32


class Weights:
    def __init__(
        self, source: Any, dtype: str | None, load_in_4bit: bool, revision: str | None = None
    ) -> None:
        self.source = source
        self.is_callers = not isinstance(source, str)
        if self.is_callers and (dtype or load_in_4bit or revision):
            raise MartingaleError("dtype, load_in_4bit and revision need a model's name, not a loaded model")
        if dtype not in (None, "float32", "bfloat16", "float16"):
            raise MartingaleError(f"dtype is {dtype!r}: give 'float32', 'bfloat16' or 'float16'")
        if load_in_4bit:
            require_extra("quantization", needed_by="load_in_4bit")
        self.stored = None if self.is_callers else StoredModel(source, revision)
        self._dtype = dtype or fastest_dtype()
        self._load_in_4bit = load_in_4bit
        self._with_adapters: Any = None
        self._adapter_names: set[str] = set()
        LOCAL_MODELS.add(self)

    def identity(self) -> dict[str, Any]:
        if self.stored is None:
            return {"model": weights_fingerprint(self.source), "dtype": str(self.source.dtype)}
        return {"model": self.stored.fingerprint, "dtype": self._dtype, "load_in_4bit": self._load_in_4bit}

    @cached_property
    def model(self) -> Any:
        if self.stored is None:
            return self.source
        options: dict[str, Any] = {"device_map": "auto"} if torch.cuda.is_available() else {}
        if self._load_in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self._dtype
            )
        with self.stored.unchanged(), loading("the model", self.source):
            return AutoModelForCausalLM.from_pretrained(
                self.source, dtype=self._dtype, revision=self.stored.commit, **options
            )

    def load_adapter(self, folder: str) -> str:
        """Load it unmerged, as the trainer holds it. Returns its name, which changes with its files."""
        from peft import PeftModel

        name = f"adapter_{fingerprint(source_fingerprint(folder))}"
        if name in self._adapter_names:
            return name
        # By default PEFT only warns of weights that do not fit, and the base model answers.
        options = {"adapter_name": name, "strict_adapter_check": "error"}
        model = self.model
        try:
            if self._with_adapters is None:
                self._with_adapters = PeftModel.from_pretrained(model, folder, **options)
            else:
                self._with_adapters.load_adapter(folder, **options)
        except (RuntimeError, ValueError, SafetensorError) as error:
            if self._with_adapters is None:
                del self.model  # it may hold half of the adapter
            raise MartingaleError(
                f"{folder}: the adapter does not load on {self.source}. "
                f"Give the model that it was trained on. ({str(error)[:300]})"
            ) from error
        self._adapter_names.add(name)
        return name

    @contextmanager
    def running(self, adapter_name: str | None, is_exact: bool = False) -> Iterator[None]:
        """Inference with this adapter or none. A model that is being trained is left as it was found.

        `is_exact` takes the likeliest tokens' logits in float32.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if is_exact and type(head := self.model.get_output_embeddings()) is torch.nn.Linear:
                stack.enter_context(head.register_forward_hook(_likeliest_in_float32))
            if adapter_name is None and self._with_adapters is not None:
                stack.enter_context(self._with_adapters.disable_adapter())
            elif adapter_name is not None and self._with_adapters.active_adapter != adapter_name:
                self._with_adapters.set_adapter(adapter_name, inference_mode=True)
            for module in self.model.modules():
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            try:
                yield
            except torch.OutOfMemoryError:
                raise MartingaleError(
                    "the GPU ran out of memory. Lower batch_size and run again: finished calls are kept."
                ) from None


def weights_fingerprint(model: Any) -> str:
    """A hash of a model in memory, which training may have changed since the last call."""
    # scripts/gpu_check.py runs the rest without these.
    from accelerate.utils import align_module_device
    from xxhash import xxh3_128

    sample, whole = hashlib.sha256(), xxh3_128()
    for parameter in model.parameters():
        if not parameter.is_meta:
            flat = parameter.detach().flatten()
            sample.update(flat[:: max(len(flat) // 251, 1)].float().cpu().numpy().tobytes())
    for module in model.modules():
        if isinstance(getattr(module, "disable_adapters", None), bool):
            sample.update(f"{module.disable_adapters} {module.active_adapters}".encode())
            whole.update(
                repr([getattr(module, name, None) for name in ("scaling", "merged_adapters")]).encode()
            )
        with align_module_device(module):  # An offloaded module holds its weights only within this.
            unsaved = module._non_persistent_buffers_set
            buffers = [each for name, each in module.named_buffers(recurse=False) if name not in unsaved]
            for tensor in (*module.parameters(recurse=False), *buffers):
                if not tensor.is_meta:
                    whole.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return f"weights {sample.hexdigest()[:16]} version {whole.hexdigest()[:16]}"


def _likeliest_in_float32(head: Any, inputs: tuple[torch.Tensor, ...], logits: torch.Tensor) -> torch.Tensor:
    """bfloat16 rounds a logit of 20 to an eighth, which moves a belief. A float32 head takes gigabytes."""
    if logits.dtype == torch.float32 or head.weight.is_meta or head.weight.shape[0] != logits.shape[-1]:
        return logits  # An offloaded or sharded head has left again by now.
    ids = logits.topk(min(_EXACT_TOKENS, logits.shape[-1])).indices.unique().to(head.weight.device)
    bias = None if head.bias is None else head.bias[ids].float()
    with torch.autocast(ids.device.type, enabled=False):
        exact = torch.nn.functional.linear(inputs[0].to(ids.device).float(), head.weight[ids].float(), bias)
    return logits.float().index_copy(-1, ids.to(logits.device), exact.to(logits.device))
