"""Set-ups that cannot work, or would work wrongly, refused before any weights load where that can be."""

import re
from pathlib import Path

from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import BitsAndBytesConfig
from transformers.integrations import get_available_reporting_integrations

from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.training.checkpoints import all_checkpoints
from martingale_trl.training.config import MartingaleConfig, PolicyConfig, loss_settings
from martingale_trl.training.models import Model, vocab_size
from martingale_trl.training.sharding import shards_weights

_ROW_SUFFIXES = (".jsonl", ".calls", ".csv", ".tsv", ".parquet", ".arrow")
_BITSANDBYTES_OPTIMIZER = re.compile(r"bnb|paged|^ademamix|^(adamw|lion)_(8|32)bit")


def refuse_unworkable(
    model: str | Model,
    adapter: PeftConfig | None,
    quantization: BitsAndBytesConfig | None,
    ref_model: str | Model | None,
    args: PolicyConfig,
) -> None:
    require_extras(args, quantizes=isinstance(quantization, BitsAndBytesConfig))
    _check_quantization(model, adapter, quantization, args)
    _check_trainable(model, adapter)
    _check_output_dir(model, adapter, Path(args.output_dir), args.overwrite_output_dir)
    if args.push_to_hub:
        refuse_to_upload_rows(Path(args.output_dir))
    if ref_model is not None and isinstance(args, MartingaleConfig):
        _check_reference(model, ref_model, args)
    if missing := sorted(set(args.report_to) - set(get_available_reporting_integrations())):
        raise MartingaleError(f"report_to names {', '.join(missing)}. Install that, or check the spelling.")


def require_extras(args: PolicyConfig, *, quantizes: bool) -> None:
    if quantizes:
        require_extra("quantization", needed_by="loading in 4 or 8 bits")
    if _BITSANDBYTES_OPTIMIZER.search(args.optim):
        require_extra("quantization", needed_by="this `optim`")
    if "wandb" in args.report_to:
        require_extra("wandb", needed_by="`report_to`")


def refuse_offloaded(model: Model) -> None:
    """Without a launcher, TRL loads with device_map="auto", which offloads whatever does not fit."""
    places = set(map(str, (getattr(model, "hf_device_map", None) or {}).values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise MartingaleError(
            "part of the model was offloaded to the CPU or the disk as it loaded, and gradients cannot pass "
            "through that part. If it does not fit, use 4 bits or ZeRO-3: `martingale plan` says which fits."
        )


def refuse_to_upload_rows(output_dir: Path) -> None:
    for path in output_dir.rglob("*"):
        if path.suffix in _ROW_SUFFIXES:
            raise MartingaleError(
                f"a push uploads all of output_dir, and {path} may hold prompts or rollouts. Move it."
            )


def _check_quantization(
    model: str | Model,
    adapter: PeftConfig | None,
    quantization: BitsAndBytesConfig | None,
    args: PolicyConfig,
) -> None:
    quantized = (
        quantization is not None
        or (args.model_init_kwargs or {}).get("quantization_config") is not None
        or getattr(model, "is_quantized", False)
    )
    if quantized and adapter is None:
        raise MartingaleError("quantized weights cannot be trained. Add LoRA (peft_config, or --use_peft).")
    if quantized and shards_weights(args):
        raise MartingaleError(
            "quantized weights cannot be sharded here. Use ZeRO-2 or plain DDP with the quantized model, "
            "or ZeRO-3 or FSDP2 with LoRA on bf16 weights."
        )


def _check_trainable(model: str | Model, adapter: PeftConfig | None) -> None:
    if adapter and (adapter.is_prompt_learning or getattr(adapter, "trainable_token_indices", None)):
        raise MartingaleError(
            "prompt learning and trainable_token_indices are not supported. Use plain LoRA."
        )
    if isinstance(model, str):
        return
    is_wrapped = isinstance(model, PeftModel)
    if not is_wrapped and any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise MartingaleError(
            "this model holds an adapter but is no PeftModel, so its base cannot serve as the KL reference. "
            "Pass the adapter's folder, or PeftModel.from_pretrained(base, folder, is_trainable=True)."
        )
    if (is_wrapped or adapter is None) and not any(weight.requires_grad for weight in model.parameters()):
        raise MartingaleError(
            "every weight is frozen. Load an adapter with is_trainable=True, pass a peft_config, "
            "or call model.requires_grad_()."
        )


def _check_output_dir(
    model: str | Model, adapter: PeftConfig | None, output_dir: Path, overwrites: bool
) -> None:
    replaced = [output_dir, *(all_checkpoints(output_dir) if overwrites else [])]
    if isinstance(model, str) and Path(model).resolve() in [folder.resolve() for folder in replaced]:
        raise MartingaleError(f"saving would overwrite the starting model in {model}. Set a new output_dir.")
    # With both kinds in one folder, loaders would pick the adapter, however old.
    other_kind = "adapter_config.json" if adapter is None else "config.json"
    if (output_dir / other_kind).exists():
        held = "an adapter" if adapter is None else "a whole model"
        raise MartingaleError(f"{output_dir} already holds {held}. Set a new output_dir.")


def _check_reference(model: str | Model, ref_model: str | Model, args: MartingaleConfig) -> None:
    if loss_settings(args).beta == 0 or args.kl_reference == "start":
        raise MartingaleError("ref_model would go unused. It needs beta > 0 and kl_reference='base'.")
    ours, theirs = (vocab_size(m, args) for m in (model, ref_model))
    if ours != theirs:
        raise MartingaleError(
            f"ref_model has {theirs} tokens and the model {ours}. The reference must share its vocabulary."
        )
