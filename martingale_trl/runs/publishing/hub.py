"""Send a run's chosen weights to the Hugging Face Hub with a model card, and nothing of this machine."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HTTPError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.model_card import PLOT_NAME, model_card
from martingale_trl.reporting.plots import save_figure, update_figure
from martingale_trl.runs.publishing.run_report import tested_rollouts
from martingale_trl.runs.run_config import HubSettings, RunConfig, is_repo_id
from martingale_trl.runs.selection import run_capabilities
from martingale_trl.runs.storage.folder import RECORDS
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.capabilities import CapabilityChange
from martingale_trl.stats.compare import Comparison, compare_records, on_shared_questions

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_WAIT = wait_exponential(multiplier=2, exp_base=5)  # 2, 10 and 50 seconds

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ["adapter_model.safetensors"]
_SHARD_INDEX = "model.safetensors.index.json"
_MODEL_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", _SHARD_INDEX]
# Only these leave a model's folder. It also holds logs, checkpoints and `training_args.bin`.
_ADAPTER_FILES = [*_ADAPTER_WEIGHTS, _ADAPTER_CONFIG]
_MODEL_FILES = [
    *_MODEL_WEIGHTS,
    "config.json",
    "generation_config.json",
    "configuration_*.py",
    "modeling_*.py",
]
_TOKENIZER_FILES = [
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "tekken.json", "*.tiktoken",
    "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.jinja", "additional_chat_templates/*.jinja", "tokenization_*.py",
]  # fmt: skip
_LOCAL_SETTING = re.compile(r"_?name_or_path|.*_file|cache_dir|token|use_auth_token")
_ABSOLUTE_PATH = re.compile(r"/[\w.-]+/.*")  # Two levels, since a token may be "/" or "/think".
_CACHED_MODEL = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")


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
    method: dict[str, Any] = {"online": True} if config.online else {"reward_mode": config.reward_mode}
    method |= used
    if config.curriculum:
        method |= asdict(config.curriculum)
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


def check_hub(settings: HubSettings) -> None:
    """Fail before any work if the push is bound to be refused. It creates nothing."""
    if get_token() is None:
        raise MartingaleError("Pushing to the Hub needs a token. Set HF_TOKEN, or run `hf auth login`.")
    fix = "Check the network, HF_TOKEN and hub_model_id."
    _ask_hub(lambda: _check_access(HfApi(), settings), f"Cannot push to {settings.hub_model_id}", fix)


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
    """Returns the repository's address. `folder` is left as it is, and pushing again is safe.

    Args:
        folder: Where the trainer saved the adapter or model, and the tokenizer.
        base_model: The name or folder of the model that the run began with. A folder's path is not sent.
        before_and_after: Held-out rollouts of the start and of this model, for the card's figures and plot.
        method: Flat settings for the card, which shows only those on its own list.
        rollouts: Files by their names under `rollouts/`. They go only with `settings.push_rollouts`.
    """
    if settings.push_rollouts and not rollouts:
        raise MartingaleError("push_rollouts is set, but there are no rollouts to send. Leave it out.")
    is_adapter = (folder / _ADAPTER_CONFIG).is_file()
    if is_adapter:  # It knows its own base, even where the run began with another adapter.
        base_model = _base_of_adapter(folder) or base_model
    base_name, base_revision = _hub_name(base_model)
    if is_adapter and base_name is None:
        logger.warning(
            "The base model is a local folder. Others can use the adapter only if you share it too."
        )
    files = _model_files(folder, is_adapter)
    if rollouts and settings.push_rollouts:
        files |= {f"rollouts/{name}": path for name, path in rollouts.items()}

    with TemporaryDirectory() as scratch:
        upload = Path(scratch)
        _link_without_paths(files, upload, base_name, base_revision)
        comparison = None
        if before_and_after is not None:
            alarms = [alarm for change in capabilities if (alarm := change.alarm())]
            comparison = compare_records(*before_and_after, alarms=alarms)
            _save_plot(comparison, *before_and_after, upload / PLOT_NAME)

        def push() -> str:
            api = HfApi(library_name="martingale-trl")
            url = api.create_repo(settings.hub_model_id, private=settings.hub_private_repo, exist_ok=True)
            card = model_card(
                url.repo_id,
                base_model=base_name,
                is_adapter=is_adapter,
                comparison=comparison,
                settings=method or {},
                capabilities=capabilities,
            )
            (upload / "README.md").write_text(card, encoding="utf-8")
            _upload(api, api.model_info(url.repo_id), settings, upload, is_adapter)
            return str(url)

        fix = f"The result is whole in {folder}. Mend the cause, then run the same command to push again."
        return _ask_hub(push, f"Could not push to {settings.hub_model_id}", fix)


def _ask_hub(work: Callable[[], T], failure: str, fix: str) -> T:
    """The client retries uploads, but not the calls around them."""
    retrying = Retrying(
        retry=retry_if_exception(_is_outage),
        wait=_RETRY_WAIT,
        stop=stop_after_attempt(4),
        before_sleep=lambda state: logger.warning(f"The Hub failed. Next try in {state.upcoming_sleep:g} s."),
        reraise=True,
    )
    try:
        return retrying(work)
    except MartingaleError:
        raise
    except Exception as error:  # The client and its transports raise many kinds, with no common base.
        cause = " ".join(str(error).split()).replace(get_token() or "***", "***")
        raise MartingaleError(f"{failure}: {type(error).__name__}: {cause[:400]} {fix}") from None


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code >= 500 or error.response.status_code in (408, 429)
    return isinstance(error, HTTPError | json.JSONDecodeError)  # The card's check parses a gateway's page.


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


def _upload(api: HfApi, repo: ModelInfo, settings: HubSettings, folder: Path, is_adapter: bool) -> None:
    _refuse_public(repo, settings)
    own, other = (_ADAPTER_WEIGHTS, _MODEL_WEIGHTS) if is_adapter else (_MODEL_WEIGHTS, _ADAPTER_WEIGHTS)
    if any(filter_repo_objects(api.list_repo_files(repo.id), allow_patterns=other)):
        raise MartingaleError(
            f"{repo.id} holds {'a full model' if is_adapter else 'an adapter'}, and a repository "
            "cannot hold both kinds, so nothing was pushed. Choose another hub_model_id."
        )
    # An earlier push's weights are deleted, since they could be loaded in place of these.
    commit = api.upload_folder(
        repo_id=repo.id, folder_path=folder, delete_patterns=own, commit_message="Train with martingale-trl"
    )
    # The client skips, without a word, whatever the repository's .gitignore names.
    sent = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    if skipped := sent - set(api.list_repo_files(repo.id, revision=commit.oid)):
        raise MartingaleError(
            f"{repo.id} did not take {min(skipped)}, so the push is not whole. Remove it from the "
            "repository's .gitignore, and run the same command to push again."
        )


def _refuse_public(repo: ModelInfo, settings: HubSettings) -> None:
    if settings.hub_private_repo and not repo.private:
        raise MartingaleError(
            f"{repo.id} exists and is public. Set hub_private_repo to false, or choose another hub_model_id."
        )


def _save_plot(comparison: Comparison, before: Sequence[Record], after: Sequence[Record], path: Path) -> None:
    shared = on_shared_questions(*map(BeliefTable.from_records, (before, after)))
    samples = dict(zip(("before", "after"), shared, strict=True))
    save_figure(update_figure(samples, {"before": comparison.before, "after": comparison.after}), path)


def _model_files(folder: Path, is_adapter: bool) -> dict[str, Path]:
    """By their names in the repository."""
    patterns = (_ADAPTER_FILES if is_adapter else _MODEL_FILES) + _TOKENIZER_FILES
    files = {path.relative_to(folder).as_posix(): path for each in patterns for path in folder.glob(each)}
    needed = _ADAPTER_FILES if is_adapter else ["config.json", "model.safetensors"]
    if _SHARD_INDEX in files:
        needed = ["config.json", *_read_json(files[_SHARD_INDEX]).get("weight_map", {}).values()]
    if missing := [name for name in (*needed, "tokenizer_config.json") if name not in files]:
        raise MartingaleError(
            f"{folder} has no {missing[0]}, so it is not a whole model. Nothing was pushed."
        )
    return files


def _link_without_paths(
    files: Mapping[str, Path], upload: Path, base: str | None, revision: str | None
) -> None:
    """Fill `upload` with links to the files, and with copies of the configs that name nothing local."""
    for name, path in files.items():
        (upload / name).parent.mkdir(exist_ok=True)
        if not name.endswith("config.json"):
            (upload / name).symlink_to(path.resolve())
            continue
        config = _without_local_settings(_read_json(path))
        if name == _ADAPTER_CONFIG:
            config |= {"base_model_name_or_path": base, "revision": revision or config.get("revision")}
        (upload / name).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _base_of_adapter(folder: Path) -> str | None:
    """A local base is given by its whole path, since a short one could pass for a name on the Hub."""
    if (note := folder / "_base_model").is_file():
        return os.path.normpath(folder.resolve() / note.read_text(encoding="utf-8").strip())
    return _read_json(folder / _ADAPTER_CONFIG).get("base_model_name_or_path")


def _hub_name(model: str) -> tuple[str | None, str | None]:
    """The name on the Hub, and the revision if the model is a folder of the Hub's cache."""
    if cached := _CACHED_MODEL.search(model):
        return cached[1].replace("--", "/"), cached[2]
    return model if is_repo_id(model) and not Path(model).exists() else None, None


def _without_local_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_local_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and (_LOCAL_SETTING.fullmatch(key) or _ABSOLUTE_PATH.fullmatch(value)))
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise MartingaleError(f"{path} is damaged ({error}). Restore it. Nothing was pushed.") from None
