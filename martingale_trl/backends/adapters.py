"""Checks on a PEFT adapter, made before its base model loads."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from martingale_trl.data.fingerprints import fingerprint, source_fingerprint
from martingale_trl.errors import MartingaleError


def read_adapter_config(folder: str) -> dict[str, Any]:
    try:
        return json.loads((Path(folder) / "adapter_config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise MartingaleError(
            f"{folder}: no readable adapter_config.json. Give the folder that the trainer saved the adapter "
            "in; fetch one from the Hub with `hf download NAME --local-dir FOLDER`."
        ) from error


def adapter_version(folder: str) -> str:
    """A name for vLLM's and SGLang's caches.

    It changes with the weights, or the old ones would answer. It also changes with the path, from which an
    evicted adapter is read again: a copy must not lead back to a folder that has been overwritten.
    """
    return fingerprint([os.path.abspath(folder), source_fingerprint(folder)])[:16]


def adapter_base(adapter: str) -> str:
    """The name or place that its base model had when the adapter was saved."""
    return str(read_adapter_config(adapter).get("base_model_name_or_path"))


def holds_adapter_alone(folder: str) -> bool:
    return (Path(folder) / "adapter_config.json").exists() and not (Path(folder) / "config.json").exists()


def refuse_adapter_as_model(model: str) -> None:
    """Loaders differ on an adapter's folder given as a model, so the two are always named apart."""
    if holds_adapter_alone(model):
        base = adapter_base(model)
        raise MartingaleError(
            f"{model} holds an adapter, not a model. Give it as the adapter, and {base} as the model."
        )


def refuse_what_vllm_ignores(folder: str) -> None:
    """A folder that only the server can see is not checked."""
    if (weights := Path(folder) / "adapter_model.safetensors").is_file():
        try:
            with safe_open(weights, framework="numpy") as tensors:
                refuse_embedding_lora(tensors.keys(), folder)
        except SafetensorError as error:
            raise MartingaleError(f"{weights} is damaged ({error}). Save or fetch it again.") from None
    elif (Path(folder) / "adapter_config.json").is_file():
        refuse_embedding_lora(read_adapter_config(folder).get("target_modules"), folder)


def refuse_embedding_lora(modules: object, place: str) -> None:
    """vLLM drops such weights with only a line in its log. `modules` are names, or a pattern of them."""
    if names := sorted(set(re.findall("embed_tokens|lm_head", str(modules)))):
        raise MartingaleError(
            f"{place} adapts {' and '.join(names)}, which vLLM ignores, so it would not sample the trained "
            "policy. Leave that out of the LoRA targets, or use the transformers backend."
        )
