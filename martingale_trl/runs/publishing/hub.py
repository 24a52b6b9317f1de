"""Send a run's chosen weights to the Hugging Face Hub with a model card, and nothing of this machine."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HTTPError, RepositoryNotFoundError

from martingale_trl.data.config_file import read_config
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.belief_plots import update_figure
from martingale_trl.reporting.model_card import PLOT_NAME, model_card
from martingale_trl.runs.publishing.run_report import tested_rollouts
from martingale_trl.runs.run_config import HubSettings, RunConfig, is_repo_id
from martingale_trl.runs.selection import run_capabilities
from martingale_trl.runs.storage.folder import RECORDS
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.capabilities import CapabilityChange
from martingale_trl.stats.compare import Comparison, compare_records, on_shared_questions

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = (2, 10, 45)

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
class Upload:
    files: dict[str, Path | bytes]
    """By their names in the repository."""
    is_adapter: bool
    base_model: str | None
    """Its name on the Hub, or None if it exists only locally."""

    def stale_weights(self, repo_id: str, present: Sequence[str]) -> list[str]:
        """An earlier push's weights that this one does not replace. They could be loaded instead."""
        own, other = (
            (_ADAPTER_WEIGHTS, _MODEL_WEIGHTS) if self.is_adapter else (_MODEL_WEIGHTS, _ADAPTER_WEIGHTS)
        )
        if _matching(present, other):
            raise MartingaleError(
                f"{repo_id} holds {'a full model' if self.is_adapter else 'an adapter'}, and a repository "
                "cannot hold both kinds, so nothing was pushed. Choose another hub_model_id."
            )
        return [name for name in _matching(present, own) if name not in self.files]


def push_run(config: RunConfig, hub: HubSettings) -> str:
    """Returns the repository's address."""
    folder = config.folder
    result = folder.read_result()
    chosen, tested = result["chosen_round"], tested_rollouts(folder, result)
    if chosen is None:
        raise MartingaleError(f"nothing was pushed to {hub.hub_model_id}. {result['reason']}")
    if tested:
        for part, comparison in (
            ("validation", result["rounds"][chosen]["against_start"]),
            ("test", result["test"]),
        ):
            if comparison["verdict"] == "gamed":
                raise MartingaleError(
                    f"nothing was pushed to {hub.hub_model_id}: round {chosen} was judged gamed on the "
                    f"{part} questions."
                )
    # A starting adapter keeps its own LoRA settings, whatever the file says.
    used = {key: value for key, value in config.training.items() if not (config.adapter and "lora_" in key)}
    method = ({"online": True} if config.online else {"reward_mode": "martingale"}) | used  # The default
    method |= asdict(config.curriculum) if config.curriculum else {}
    method |= {"rounds": result["rounds"][-1]["round"], "chosen_round": chosen, "seed": config.seed}
    method |= {"readout": config.readout, "samples_per_question": config.rollouts.samples_per_question}
    return push_model(
        hub,
        folder.path / result["weights"],
        base_model=config.model,
        before_and_after=(tested[0], tested[1]) if tested else None,
        capabilities=run_capabilities(result),
        method=method,
        rollouts={f"round-{n}.jsonl": folder.of_round(n, "rollouts") / RECORDS for n in range(1, chosen + 1)},
    )


def check_run_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a YAML file for `martingale run`, with every default filled in.

    For a run that will start on another machine. It checks the keys and values, and that the Hub would take
    the result, but opens no model and no questions. A fault raises `MartingaleError`.
    """
    config = read_config(path, RunConfig)
    if config.hub:
        check_hub(config.hub)
    return asdict(config)


def check_hub(settings: HubSettings) -> None:
    """Fail before any work if the push is bound to be refused. It creates nothing."""
    if get_token() is None:
        raise MartingaleError("Pushing to the Hub needs a token. Set HF_TOKEN, or run `hf auth login`.")
    fix = "Check the network, HF_TOKEN and hub_model_id."
    with explained_hub_errors(f"Cannot push to {settings.hub_model_id}", fix):
        _with_retries(lambda: _check_access(HfApi(), settings))


def push_model(
    settings: HubSettings,
    folder: Path,
    *,
    base_model: str,
    before_and_after: tuple[Sequence[Record], Sequence[Record]] | None = None,
    capabilities: Sequence[CapabilityChange] = (),
    method: Mapping[str, Any] | None = None,
    rollouts: Mapping[str, Path] | None = None,
) -> str:
    """Push in one commit, and return the repository's address. Nothing is written locally.

    A failure raises `MartingaleError`. Pushing again is safe.

    Args:
        folder: Where the trainer saved the adapter or model, and the tokenizer.
        base_model: The name or folder of the model that the run began with. A folder's path is not sent.
        before_and_after: Held-out rollouts of the start and of this model, for the card's figures and plot.
        method: Flat settings for the card, which shows only those on its own list.
        rollouts: Files by their names under `rollouts/`. They go only with `settings.push_rollouts`.
    """
    upload = model_upload(folder, base_model)
    comparison = None
    if before_and_after is not None:
        alarms = [alarm for change in capabilities if (alarm := change.alarm())]
        comparison = compare_records(*before_and_after, alarms=alarms)
        upload.files[PLOT_NAME] = _plot(comparison, *before_and_after)
    if settings.push_rollouts:
        if not rollouts:
            raise MartingaleError("push_rollouts is set, but there are no rollouts to send. Leave it out.")
        upload.files.update({f"rollouts/{name}": path for name, path in rollouts.items()})

    card = partial(
        model_card,
        base_model=upload.base_model,
        is_adapter=upload.is_adapter,
        comparison=comparison,
        settings=method or {},
        capabilities=capabilities,
    )
    fix = f"The result is whole in {folder}. Mend the cause, then run the same command to push again."
    with explained_hub_errors(f"Could not push to {settings.hub_model_id}", fix):
        return _with_retries(lambda: _commit(settings, upload, card))


@contextmanager
def explained_hub_errors(failure: str, fix: str) -> Iterator[None]:
    try:
        yield
    except MartingaleError:
        raise
    except Exception as error:  # The client and its transports raise many kinds, with no common base.
        raise MartingaleError(f"{failure}: {_cause(error)} {fix}") from None


def _check_access(api: HfApi, settings: HubSettings) -> None:
    account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise MartingaleError("The Hub token may only read. Set HF_TOKEN to one that may write.")
    owner, _, name = settings.hub_model_id.rpartition("/")
    repo_id = f"{owner or account['name']}/{name}"
    try:
        _refuse_public(api.model_info(repo_id), settings)
    except RepositoryNotFoundError:
        owners = [account["name"], *(org["name"] for org in account.get("orgs", []))]
        if owner and owner.lower() not in map(str.lower, owners):
            raise MartingaleError(
                f"{repo_id} does not exist, and the Hub token can create repositories only under "
                f"{' or '.join(owners)}. Change hub_model_id, or create the repository first."
            ) from None
    else:
        api.auth_check(repo_id, write=True)


def _commit(settings: HubSettings, upload: Upload, card: Callable[[str], str]) -> str:
    api = HfApi(library_name="martingale-trl")
    url = api.create_repo(settings.hub_model_id, private=settings.hub_private_repo, exist_ok=True)
    repo = api.model_info(url.repo_id)
    _refuse_public(repo, settings)
    files = {**upload.files, "README.md": card(url.repo_id).encode()}
    deletions = [CommitOperationDelete(name) for name in upload.stale_weights(repo.id, _file_names(repo))]
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    commit = api.create_commit(
        url.repo_id, [*deletions, *additions], commit_message="Train with martingale-trl"
    )
    # The client skips, without a word, whatever the repository's .gitignore names.
    if skipped := files.keys() - _file_names(api.model_info(url.repo_id, revision=commit.oid)):
        raise MartingaleError(
            f"{url.repo_id} did not take {min(skipped)}, so the push is not whole. Remove it from the "
            "repository's .gitignore, and run the same command to push again."
        )
    return str(url)


def _with_retries(work: Callable[[], T]) -> T:
    """The client retries uploads, but not the calls round them. A commit that changes nothing is skipped."""
    for seconds in _RETRY_SECONDS:
        try:
            return work()
        except (HTTPError, json.JSONDecodeError) as error:  # The card's check parses a gateway's error page.
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if status is not None and status < 500 and status not in (408, 429):
                raise
            logger.warning(f"The Hub failed, and is asked again in {seconds} s: {_cause(error)}")
            time.sleep(seconds)
    return work()


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    if token := get_token():
        text = text.replace(token, "***")
    return f"{type(error).__name__}: {text[:400]}"


def _refuse_public(repo: ModelInfo, settings: HubSettings) -> None:
    if settings.hub_private_repo and not repo.private:
        raise MartingaleError(
            f"{repo.id} exists and is public. Set hub_private_repo to false, or choose another hub_model_id."
        )


def _file_names(repo: ModelInfo) -> list[str]:
    return [file.rfilename for file in repo.siblings or ()]


def _plot(comparison: Comparison, before: Sequence[Record], after: Sequence[Record]) -> bytes:
    shared = on_shared_questions(*map(BeliefTable.from_records, (before, after)))
    samples = dict(zip(("before", "after"), shared, strict=True))
    picture = BytesIO()
    update_figure(samples, {"before": comparison.before, "after": comparison.after}).savefig(picture, dpi=130)
    return picture.getvalue()


def model_upload(folder: Path, base_model: str) -> Upload:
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
    return Upload(files, is_adapter, base_name)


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


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _hub_name(model: str) -> tuple[str | None, str | None]:
    """The name on the Hub, and the revision if the model is a folder of the Hub's cache."""
    if cached := _CACHED_MODEL.search(model):
        return cached[1].replace("--", "/"), cached[2]
    return model if is_repo_id(model) and not Path(model).exists() else None, None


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
