"""Loading the policy and the reference, what their adapters allow, and using them between steps."""

import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from peft import LoraConfig, PeftConfig, PeftModel
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
)
from transformers.utils import has_file

from martingale_trl.backends.adapters import adapter_base
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.errors import MartingaleError
from martingale_trl.hub_errors import is_adapter, loading
from martingale_trl.training import _private, sharding
from martingale_trl.training.config import PolicyConfig

Model: TypeAlias = PreTrainedModel | PeftModel


def compute_dtype(args: PolicyConfig) -> str:
    return "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"


def without_adapter(model: Model) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def hub_kwargs(args: PolicyConfig) -> dict[str, Any]:
    revision = (args.model_init_kwargs or {}).get("revision")
    return {"revision": revision} if revision else {}


def saved_adapter(name: str, **hub: Any) -> PeftConfig | None:
    """Its config, if `name` is a saved adapter."""
    with loading("the model", name):
        return PeftConfig.from_pretrained(name, **hub) if is_adapter(name, **hub) else None


def base_of(name: str, **hub: Any) -> tuple[str, dict[str, Any]]:
    """The name and Hub arguments of the model itself: `name`'s own, or those of a saved adapter's base."""
    if (adapter := saved_adapter(name, **hub)) is None:
        return name, hub
    base = adapter_base(name) if Path(name).is_dir() else adapter.base_model_name_or_path
    return base, hub | {"revision": adapter.revision}


def config_of(model: str | Model, args: PolicyConfig) -> PreTrainedConfig:
    if not isinstance(model, str):
        return model.config
    base, hub = base_of(model, **hub_kwargs(args))
    try:
        with loading("the model", base):
            return AutoConfig.from_pretrained(base, trust_remote_code=args.trust_remote_code, **hub)
    except MartingaleError as error:
        if base == model:
            raise
        raise MartingaleError(
            f"{error} It is the base of the adapter {model}: if it has moved, give its place as "
            "base_model_name_or_path in the adapter's adapter_config.json."
        ) from None


def name_of(model: str | Model, args: PolicyConfig) -> str:
    """The last part of its name or its base's, which stays the same when a project moves."""
    return Path(config_of(model, args).name_or_path).name


def identity(model: Model, args: PolicyConfig, was_loaded: bool) -> dict[str, str]:
    """What tells these starting weights from others. `was_loaded` says that the trainer loaded them."""
    found, is_wrapped = {"model": name_of(model, args)}, isinstance(model, PeftModel)
    if sharding.shards_weights(args):  # No rank holds them, so their files stand for them.
        if Path(source := model.config.name_or_path).is_dir():
            found["model's files"] = source_fingerprint(source)
        return found
    found["model's weights"] = _checksum(
        w for w in model.parameters() if not (is_wrapped and w.requires_grad)
    )
    if (
        is_wrapped and was_loaded
    ):  # One that a script has just made is random, and its checkpoint replaces it.
        found["starting adapter"] = _checksum(w.float() for w in model.parameters() if w.requires_grad)
    return found


def _checksum(weights: Iterable[torch.Tensor]) -> str:
    total = 0
    for weight in weights:
        total = zlib.crc32(weight.data.cpu().flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def vocab_size(model: str | Model, args: PolicyConfig) -> int | None:
    return getattr(config_of(model, args).get_text_config(), "vocab_size", None)


def load_tokenizer(model: str | Model, args: PolicyConfig) -> PreTrainedTokenizerBase:
    name, hub = (model, hub_kwargs(args)) if isinstance(model, str) else (model.config.name_or_path, {})
    if not name:
        raise MartingaleError("this model has no name to load a tokenizer by. Pass processing_class.")
    with loading("the tokenizer of", name):
        if saved_adapter(name, **hub) and not has_file(name, "tokenizer_config.json", **hub):
            name, hub = base_of(name, **hub)
        return AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code, **hub)


def load_model(
    name: str, args: PolicyConfig, quantization: BitsAndBytesConfig | None, *, frozen: bool
) -> Model:
    """A model, or a saved adapter on its base. `frozen` says that its own weights will not be trained."""
    base, hub = base_of(name, **hub_kwargs(args))
    kwargs = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {}) | hub
    if kwargs.get("dtype") is None:
        # Steps of 1e-6 cannot add up in a half-precision weight, only in fp32.
        kwargs["dtype"] = compute_dtype(args) if frozen or sharding.keeps_fp32_copy(args) else "float32"
    if quantization is not None:
        kwargs["quantization_config"] = quantization
    if args.world_size > 1 or sharding.keeps_fp32_copy(args) or sharding.shards_weights(args):
        kwargs["device_map"] = None
    with loading("the model", base):
        model = _private.create_model_from_path(base, **kwargs)
    if base == name:
        return model
    with loading("the adapter", name):
        adapted = PeftModel.from_pretrained(
            model,
            name,
            is_trainable=True,
            autocast_adapter_dtype=not sharding.needs_one_dtype(args),
            torch_device="cpu",  # PEFT would read the file onto "cuda", with no rank's number.
            **hub_kwargs(args),
        )
    adapted.active_peft_config.base_model_name_or_path = base  # Where it was found, for the next save.
    return adapted


def adapter_config_of(
    model: str | Model, peft_config: PeftConfig | None, args: PolicyConfig
) -> PeftConfig | None:
    """The config of the adapter that will be trained, new or existing, without loading any weights."""
    if isinstance(model, str):
        existing = saved_adapter(model, **hub_kwargs(args))
    else:
        existing = model.active_peft_config if isinstance(model, PeftModel) else None
    if existing and peft_config:
        raise MartingaleError(
            "the model already has an adapter. Leave out peft_config to go on training it, "
            "or merge it into the base first to train a new one."
        )
    return existing or peft_config


def adapter_off_is_base(adapter: PeftConfig | None) -> bool:
    """False where the adapter's set-up or training changes the base weights, as PiSSA's does."""
    if isinstance(adapter, LoraConfig) and adapter.init_lora_weights not in (True, False, "gaussian"):
        return False
    return adapter is not None and getattr(adapter, "bias", "none") == "none"


@contextmanager
def adapter_off(model: PeftModel) -> Iterator[None]:
    """PEFT's switch also freezes and unfreezes weights: the user's choice would be lost, and FSDP2, which
    looks once, would give the adapter no gradient."""
    trained = {name: weight.requires_grad for name, weight in model.named_parameters()}

    def restore() -> None:
        for name, weight in model.named_parameters():
            weight.requires_grad = trained.get(name, weight.requires_grad)

    try:
        with model.disable_adapter():
            restore()
            yield
    finally:
        restore()


@contextmanager
def temporarily(target: object, **attributes: Any) -> Iterator[None]:
    own = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(own)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, no checkpointing and no gradient. Each module's mode comes back afterwards."""
    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(temporarily(module, training=False))
        yield


@contextmanager
def training_paused(trainer: Trainer) -> Iterator[None]:
    """Use a model in the middle of its training, and leave no trace in any random state."""
    args = trainer.args
    # One rank must not touch the others' GPUs; one process may spread its model over them all.
    gpus = [args.device] if args.world_size > 1 else range(torch.accelerator.device_count())
    on_cpu = args.device.type == "cpu"
    with ExitStack() as stack, evaluating(trainer.model), sharding.loading_whole_models():
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(
            torch.random.fork_rng([]) if on_cpu else torch.random.fork_rng(gpus, device_type=args.device.type)
        )
        yield


def save_adapter(model: PeftModel, folder: Path, weights: dict[str, torch.Tensor]) -> Path:
    """Returns the adapter's own folder, which PEFT names after it unless it is the default."""
    name = model.active_adapter
    model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False, state_dict=weights)
    return folder if name == "default" else folder / name


@contextmanager
def adapter_left_exact(model: Model) -> Iterator[None]:
    """Undo `SFTTrainer`'s cast of a quantized model's adapter to bf16, which rounds earlier rounds' work."""
    exact = {w: w.data for w in model.parameters() if w.requires_grad and isinstance(model, PeftModel)}
    yield
    for weight, data in exact.items():
        if weight.dtype != data.dtype:
            weight.data = data.to(weight.device)


def protect_small_updates(model: Model, args: PolicyConfig) -> None:
    """Keep adapters in fp32 (TRL makes QLoRA's bf16), and refuse other trained half-precision weights."""
    halves = _trained_half_weights(model)
    has_adapter, has_master_copy = isinstance(model, PeftModel), sharding.keeps_fp32_copy(args)
    if not halves or has_master_copy:
        return
    if has_adapter and (args.bf16 or args.fp16):
        for weight in halves:
            weight.data = weight.data.float()
    else:
        raise MartingaleError(
            f"the trained weights are in {halves[0].dtype}, which would round most steps away. Leave dtype "
            "unset or load them in float32, or train a LoRA adapter with bf16=True."
        )


def refuse_rounded_saves(model: Model, args: PolicyConfig) -> None:
    """DeepSpeed adds up steps in fp32, but what it saves are the model's own weights."""
    halves = _trained_half_weights(model)
    if halves and not isinstance(model, PeftModel) and not args.save_rounded_weights:
        raise MartingaleError(
            f"DeepSpeed would save all weights in {halves[0].dtype}, which rounds most of a short training's "
            "steps away. Train a LoRA adapter, or use FSDP2, or set bf16 and fp16 to false. For a long "
            "training, set save_rounded_weights."
        )


def _trained_half_weights(model: Model) -> list[torch.Tensor]:
    return [w for w in model.parameters() if w.requires_grad and w.dtype in (torch.bfloat16, torch.float16)]


def keep_four_bit_differentiable(model: Model) -> None:
    """On a CPU with bf16, bitsandbytes repacks a layer in eval mode for a kernel that has no gradient."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
                raise MartingaleError(
                    "this 4-bit model has run in eval mode on a CPU, after which bitsandbytes gives it wrong "
                    "gradients. Load it again, and train that copy."
                )
            layer.support_avx512bf16_for_cpu = False


def unmatched_targets(model: Model) -> list[str]:
    """PEFT passes over a misspelt module's name, so long as another matches."""
    if not isinstance(model, PeftModel):
        return []
    targets = getattr(model.active_peft_config, "target_modules", None) or ()
    names = [f".{name}" for name, _ in model.get_base_model().named_modules()]
    listed = () if isinstance(targets, str) else sorted(targets)
    return [target for target in listed if not any(name.endswith(f".{target}") for name in names)]


def refuse_unmatched_targets(model: Model) -> None:
    if unmatched := unmatched_targets(model):
        raise MartingaleError(
            f"the adapter's target {unmatched[0]!r} matches no module of this model. Check its spelling in "
            "target_modules (lora_target_modules in a recipe), or remove it."
        )
