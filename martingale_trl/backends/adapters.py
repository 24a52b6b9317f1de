"""Checks on a stored model or PEFT adapter, and on what an engine makes of the adapter."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from martingale_trl.data.fingerprints import fingerprint, model_fingerprint, source_fingerprint
from martingale_trl.errors import MartingaleError
from martingale_trl.hub_errors import loading

# An adapter with no larger weight may leave a model's rounded log-probs as they were.
_NEGLIGIBLE_WEIGHT = 1e-4


class StoredModel:
    """A folder or a Hub model, held to the version that it had when first asked."""

    def __init__(self, source: str, revision: str | None = None, token: str | None = None) -> None:
        refuse_adapter_as_model(source)
        self.source, self._revision, self._token = source, revision, token

    @cached_property
    def commit(self) -> str | None:
        with loading("the model", self.source):
            return hub_commit(self.source, self._revision, self._token)

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.source, self.commit)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Load it within this, so that answers are never stored under another model's fingerprint."""
        known = self.fingerprint
        yield
        if model_fingerprint(self.source, self.commit) != known:
            raise MartingaleError(f"{self.source} was saved again while in use. Run again once it is whole.")


def hub_commit(source: str, revision: str | None = None, token: str | None = None) -> str | None:
    """The commit that a Hub model's name stands for now. None for a folder."""
    if Path(source).is_dir():
        return None
    from transformers.utils import cached_file

    return Path(str(cached_file(source, "config.json", revision=revision, token=token))).parent.name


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
    """Its base model's folder if that is still in place, or else the name that the adapter has for it."""
    if (note := Path(adapter, "_base_model")).is_file():
        folder = os.path.normpath(Path(adapter).resolve() / note.read_text(encoding="utf-8").strip())
        if Path(folder).is_dir():
            return folder
    return str(read_adapter_config(adapter).get("base_model_name_or_path"))


def saved_template(adapter: str) -> Any:
    """The chat template that it was trained with, if that was saved with it."""
    if not Path(adapter).is_dir():  # Only a server can see it.
        return None
    file, config = Path(adapter, "chat_template.jinja"), Path(adapter, "tokenizer_config.json")
    with loading("the chat template of", adapter):
        if file.is_file():
            return file.read_text(encoding="utf-8")
        template = json.loads(config.read_bytes()).get("chat_template") if config.is_file() else None
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template


def has_tokenizer(adapter: str) -> bool:
    vocabularies = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
    has_vocabulary = any(any(Path(adapter).glob(name)) for name in vocabularies)
    return has_vocabulary and Path(adapter, "tokenizer_config.json").is_file()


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


def refuse_if_ignored(adapter: str, with_it: Sequence[float], without: Sequence[float], place: str) -> None:
    """By the log-probs of one prompt. An engine may take an adapter that fits none of its layers."""
    if not with_it or sorted(with_it) != sorted(without) or _is_negligible(adapter):
        return
    raise MartingaleError(
        f"{place} ignores the adapter {adapter}: it answers exactly as the base model does. Check that the "
        "adapter was trained on this model, or use the transformers backend."
    )


def _is_negligible(adapter: str) -> bool:
    """As at the start of training, when each B matrix is zero."""
    if not (weights := Path(adapter, "adapter_model.safetensors")).is_file():
        return False
    with safe_open(weights, framework="pt") as tensors:
        names = [name for name in tensors.keys() if "lora_A" not in name]  # noqa: SIM118
        return all(tensors.get_tensor(name).abs().max() <= _NEGLIGIBLE_WEIGHT for name in names)


def share_with_server(folder: str | os.PathLike[str]) -> None:
    """Let a server under another user read an adapter that we saved for it. Both are private by default."""
    Path(folder).chmod(0o755)
    for file in Path(folder).glob("adapter_*"):
        file.chmod(0o644)


def refuse_embedding_lora(modules: object, place: str) -> None:
    """vLLM drops such weights with only a line in its log. `modules` are names, or a pattern of them."""
    if names := sorted(set(re.findall("embed_tokens|lm_head", str(modules)))):
        raise MartingaleError(
            f"{place} adapts {' and '.join(names)}, which vLLM ignores, so it would not sample the trained "
            "policy. Leave that out of the LoRA targets, or use the transformers backend."
        )
