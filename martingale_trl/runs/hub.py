"""Send a trained adapter or model to the Hugging Face Hub, with its tokenizer and a model card."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from io import BytesIO
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.model_card import PLOT_NAME, model_card
from martingale_trl.reporting.plots import update_figure
from martingale_trl.stats.compare import Comparison, compare_records, on_shared_questions
from martingale_trl.stats.sample import sample_from_records

logger = logging.getLogger(__name__)

# Only these leave a model's folder. It also holds logs, checkpoints and `training_args.bin`.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors",)
_MODEL_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_ADAPTER_FILES = (*_ADAPTER_WEIGHTS, "adapter_config.json")
_MODEL_FILES = (
    *_MODEL_WEIGHTS,
    "config.json",
    "generation_config.json",
    "configuration_*.py",
    "modeling_*.py",
)
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "tekken.json", "*.tiktoken",
    "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.jinja", "additional_chat_templates/*.jinja", "tokenization_*.py",
)  # fmt: skip
_LOCAL_SETTING = re.compile(r"_?name_or_path|.*_file|cache_dir|token|use_auth_token")
_CACHED_MODEL = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")


@dataclass(frozen=True)
class HubSettings:
    hub_model_id: str
    hub_private_repo: bool = True
    push_rollouts: bool = False
    """Also send the rollouts, and so the prompts and questions in them."""

    def __post_init__(self) -> None:
        if not _is_repo_id(self.hub_model_id):
            raise MartingaleError(
                f"hub_model_id is {self.hub_model_id!r}. Give OWNER/NAME, such as me/calm-qwen3."
            )


def check_hub(settings: HubSettings, *, endpoint: str | None = None) -> None:
    """Fail before any work if there is no token, or the Hub refuses it. It creates nothing."""
    if get_token() is None:
        raise MartingaleError("Pushing to the Hub needs a token. Set HF_TOKEN, or run `hf auth login`.")
    with _explained(f"Cannot sign in to the Hub to push {settings.hub_model_id}", "Check HF_TOKEN."):
        account = HfApi(endpoint=endpoint).whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise MartingaleError("The Hub token may only read. Set HF_TOKEN to one that may write.")


def push_model(
    settings: HubSettings,
    folder: Path,
    *,
    base_model: str,
    before_and_after: tuple[Sequence[Record], Sequence[Record]] | None = None,
    method: Mapping[str, Any] | None = None,
    rollouts: Mapping[str, Path] | None = None,
    endpoint: str | None = None,
) -> str:
    """Push in one commit, and return the repository's address. Nothing is written locally.

    A failure raises `MartingaleError` and leaves the repository's files as they were. Pushing again is safe.

    Args:
        folder: Where the trainer saved the adapter or model, and the tokenizer.
        base_model: The name or folder of the model that the run began with. A folder's path is not sent.
        before_and_after: Held-out rollouts of the start and of this model, for the card's figures and plot.
        method: Flat settings for the card, which shows only those on its own list.
        rollouts: Files by their names under `rollouts/`. They go only with `settings.push_rollouts`.
        endpoint: By default the client's own, which `HF_ENDPOINT` sets.
    """
    is_adapter = (folder / "adapter_config.json").is_file()
    files = _model_files(folder, is_adapter)
    if is_adapter:  # It knows its own base, even where the run began with another adapter.
        base_model = _read_json(folder / "adapter_config.json").get("base_model_name_or_path") or base_model
    base_name, base_revision = _hub_name(base_model)
    if base_name is None and is_adapter:
        logger.warning(
            "The base model is a local folder. Others can use the adapter only if you share it too."
        )
    for name in [name for name in files if name.endswith("config.json")]:
        config = _without_local_settings(_read_json(folder / name))
        if name == "adapter_config.json":
            config |= {
                "base_model_name_or_path": base_name,
                "revision": base_revision or config.get("revision"),
            }
        files[name] = json.dumps(config, indent=2).encode()
    comparison = None
    if before_and_after is not None:
        comparison = compare_records(*before_and_after)
        files[PLOT_NAME] = _plot(comparison, *before_and_after)
    if settings.push_rollouts:
        if not rollouts:
            raise MartingaleError("push_rollouts is set, but there are no rollouts to send. Leave it out.")
        files |= {f"rollouts/{name}": path for name, path in rollouts.items()}

    api = HfApi(endpoint=endpoint, library_name="martingale-trl")
    fix = f"The result is whole in {folder}. Mend the cause, then run the same command to push again."
    with _explained(f"Could not push to {settings.hub_model_id}", fix):
        url = api.create_repo(settings.hub_model_id, private=settings.hub_private_repo, exist_ok=True)
        stale = _stale_weights(api, url.repo_id, settings, files, is_adapter)
        files["README.md"] = model_card(
            url.repo_id,
            base_model=base_name,
            is_adapter=is_adapter,
            comparison=comparison,
            settings=method or {},
        ).encode()
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        deletions = [CommitOperationDelete(name) for name in stale]
        api.create_commit(url.repo_id, [*deletions, *additions], commit_message="Train with martingale-trl")
    return str(url)


def _model_files(folder: Path, is_adapter: bool) -> dict[str, Path | bytes]:
    patterns = (*(_ADAPTER_FILES if is_adapter else _MODEL_FILES), *_TOKENIZER_FILES)
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path
        for pattern in patterns
        for path in sorted(folder.glob(pattern))
    }
    needed = list(_ADAPTER_FILES) if is_adapter else ["config.json", "model.safetensors"]
    if (index := folder / "model.safetensors.index.json").name in files:
        needed = ["config.json", *_read_json(index).get("weight_map", {}).values()]
    if missing := [name for name in (*needed, "tokenizer_config.json") if name not in files]:
        raise MartingaleError(
            f"{folder} has no {missing[0]}, so it is not a whole model. Nothing was pushed."
        )
    return files


def _stale_weights(
    api: HfApi, repo_id: str, settings: HubSettings, files: Mapping[str, object], is_adapter: bool
) -> list[str]:
    """An earlier push's weights that this one does not replace. They could load in place of the new ones."""
    repo = api.model_info(repo_id)
    if settings.hub_private_repo and not repo.private:
        raise MartingaleError(
            f"{repo_id} exists and is public, so nothing was pushed. Set hub_private_repo to false, or "
            "choose another hub_model_id."
        )
    present = [file.rfilename for file in repo.siblings or ()]
    own, other = (_ADAPTER_WEIGHTS, _MODEL_WEIGHTS) if is_adapter else (_MODEL_WEIGHTS, _ADAPTER_WEIGHTS)
    if _matching(present, other):
        raise MartingaleError(
            f"{repo_id} holds {'a full model' if is_adapter else 'an adapter'}, and a repository cannot hold "
            "both kinds, so nothing was pushed. Choose another hub_model_id."
        )
    return [name for name in _matching(present, own) if name not in files]


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _hub_name(model: str) -> tuple[str | None, str | None]:
    """The name on the Hub, and the revision if the model is a folder of the Hub's cache."""
    if cached := _CACHED_MODEL.search(model):
        return cached[1].replace("--", "/"), cached[2]
    return model if _is_repo_id(model) and not Path(model).exists() else None, None


def _is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _without_local_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_local_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and _LOCAL_SETTING.fullmatch(key))
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise MartingaleError(f"{path} is damaged ({error}). Restore it. Nothing was pushed.") from None


def _plot(comparison: Comparison, before: Sequence[Record], after: Sequence[Record]) -> bytes:
    shared = map(sample_from_records, on_shared_questions(before, after))
    samples = dict(zip(("before", "after"), shared, strict=True))
    picture = BytesIO()
    update_figure(samples, {"before": comparison.before, "after": comparison.after}).savefig(picture, dpi=130)
    return picture.getvalue()


@contextmanager
def _explained(failure: str, fix: str) -> Iterator[None]:
    try:
        yield
    except MartingaleError:
        raise
    except Exception as error:  # The client and its transports raise many kinds, with no common base.
        cause = " ".join(str(error).split())
        if token := get_token():
            cause = cause.replace(token, "***")
        raise MartingaleError(f"{failure}: {type(error).__name__}: {cause[:400]} {fix}") from None
