"""Loading the policy and the reference, and what their adapters allow."""

import logging
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from transformers import AutoTokenizer, BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, has_file

from martingale_trl.errors import MartingaleError
from martingale_trl.training import _trl
from martingale_trl.training.config import MartingaleConfig

logger = logging.getLogger(__name__)

Model = PreTrainedModel | PeftModel


def zero_stage(args: MartingaleConfig) -> int | None:
    """The ZeRO stage, or None without DeepSpeed."""
    return None if args.deepspeed_plugin is None else args.deepspeed_plugin.zero_stage


def adapter_base(name: str, **hub_kwargs: Any) -> str | None:
    """The base model's name, if `name` is a saved adapter."""
    if find_adapter_config_file(name, **hub_kwargs) is None:
        return None
    return PeftConfig.from_pretrained(name, **hub_kwargs).base_model_name_or_path


def hub_kwargs(args: MartingaleConfig) -> dict[str, Any]:
    return {k: v for k, v in (args.model_init_kwargs or {}).items() if k in ("revision", "token") and v}


def load_tokenizer(model: str | Model, args: MartingaleConfig) -> PreTrainedTokenizerBase:
    name, kwargs = (model, hub_kwargs(args)) if isinstance(model, str) else (model.config.name_or_path, {})
    if not name:
        raise MartingaleError("this model has no name to load a tokenizer by. Pass processing_class.")
    if (base := adapter_base(name, **kwargs)) and not has_file(name, "tokenizer_config.json", **kwargs):
        name, kwargs = base, {}
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code, **kwargs)
    except (OSError, ValueError) as error:
        raise MartingaleError(
            f"cannot load a tokenizer from {name!r}. Check the model's name or folder. ({error})"
        ) from None


def load_model(
    name: str, args: MartingaleConfig, quantization: BitsAndBytesConfig | None, *, frozen: bool
) -> Model:
    """A model, or a saved adapter on its base. `frozen` says that its own weights will not be trained."""
    kwargs = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
    base = adapter_base(name, **hub_kwargs(args))
    if kwargs.get("dtype") is None:
        # A bf16 weight cannot hold a step of 1e-6, so trained weights need fp32 or DeepSpeed's master copy.
        half_is_safe = frozen or base is not None or zero_stage(args) is not None
        kwargs["dtype"] = "bfloat16" if args.bf16 and half_is_safe else "float32"
    if quantization is not None:
        kwargs["quantization_config"] = quantization
    if args.world_size > 1 or zero_stage(args) is not None:
        kwargs["device_map"] = None
    if base is None:
        return _trl.create_model_from_path(name, **kwargs)
    kwargs.pop("revision", None)  # It names a version of the adapter.
    return PeftModel.from_pretrained(
        _trl.create_model_from_path(base, **kwargs),
        name,
        is_trainable=True,
        autocast_adapter_dtype=zero_stage(args) != 3,
        **hub_kwargs(args),
    )


def adapter_config_of(
    model: str | Model, peft_config: PeftConfig | None, args: MartingaleConfig
) -> PeftConfig | None:
    """The config of the adapter that will be trained, new or existing, without loading any weights."""
    existing = None
    if isinstance(model, PeftModel):
        existing = model.active_peft_config
    elif isinstance(model, str) and adapter_base(model, **hub_kwargs(args)):
        existing = PeftConfig.from_pretrained(model, **hub_kwargs(args))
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


def refuse_unworkable(
    model: str | Model,
    adapter: PeftConfig | None,
    quantization: BitsAndBytesConfig | None,
    args: MartingaleConfig,
) -> None:
    quantized = (
        quantization is not None
        or (args.model_init_kwargs or {}).get("quantization_config") is not None
        or getattr(model, "is_quantized", False)
    )
    if quantized and adapter is None:
        raise MartingaleError("quantized weights cannot be trained. Add LoRA (peft_config, or --use_peft).")
    if quantized and zero_stage(args) == 3:
        raise MartingaleError(
            "ZeRO-3 does not shard quantized weights here. Use ZeRO-2 or plain DDP with the quantized model, "
            "or ZeRO-3 with LoRA on bf16 weights."
        )
    if adapter is not None and adapter.is_prompt_learning:
        raise MartingaleError("prompt-learning adapters are not supported. Use LoRA.")
    if isinstance(model, PeftModel) and not any(weight.requires_grad for weight in model.parameters()):
        raise MartingaleError("the adapter is frozen. Load it with is_trainable=True.")


def protect_small_updates(model: Model, args: MartingaleConfig) -> None:
    """Keep adapters in fp32 (TRL makes QLoRA's bf16), and warn of other trained half-precision weights."""
    halves = [w for w in model.parameters() if w.requires_grad and w.dtype in (torch.bfloat16, torch.float16)]
    if not halves or zero_stage(args) is not None:
        return
    if isinstance(model, PeftModel) and (args.bf16 or args.fp16):
        for weight in halves:
            weight.data = weight.data.float()
    else:
        logger.warning(
            f"Weights are trained in {halves[0].dtype}, which rounds away most steps of "
            f"{args.learning_rate:g}. Load the model in float32 with bf16=True, or use DeepSpeed."
        )
