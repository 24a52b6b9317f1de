"""A stage: a folder that appears whole, and remembers what it was made from.

    traces = run_stage(folder.stage("traces"), {"model": source_fingerprint(model), "sampling": how}, sample)
    run_stage(folder.stage("model"), {"traces": file_hash(traces / "rows.jsonl"), "training": args}, train)

The work goes on in `NAME.partial`, which survives a crash. To make a stage depend on another, put a hash of
that one's output among its inputs. Leave out settings that change only speed, so that they may change freely.

Stages are the one record of what is finished. Inside a draft, sampling goes on from its call log and training
from its checkpoints, since `martingale rollout` and the trainers resume in those ways without a run folder.
"""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.vllm_backend import CAPACITY_ARGS
from martingale_trl.data.fingerprints import fingerprint, source_fingerprint
from martingale_trl.elicitation.readouts import ReadoutSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.storage.folder import RunFolder, read_json, write_json

logger = logging.getLogger(__name__)

STAGE_FILE = "stage.json"
_MAY_HOLD_A_KEY = {"extra_body", "hf_token", "hub_token", "token", "api_key"}

_SPEED_ONLY = {"api_key_env", "batch_size", "hf_token", "max_retries", "timeout", *CAPACITY_ARGS}


Work = Callable[[Path], Mapping[str, Any] | None]
"""Fills a stage's draft folder, and returns the facts to keep."""


class SettingsChanged(MartingaleError):
    """A finished stage was made from other inputs."""


class Stages:
    """The stages of one command, made in turn.

    Before the first work it calls `check`, so a finished command starts no child and reaches no server. It
    also removes the result.json of each of `folders` then, which is about to be out of date.
    """

    def __init__(
        self, *folders: RunFolder, redo: bool, check: Callable[[Path], object] | None = None
    ) -> None:
        self._folders, self._redo, self._check = folders, redo, check
        self.used: list[Path] = []

    def make(self, path: Path, inputs: Mapping[str, Any], work: Work) -> Path:
        """As `run_stage`, with the `seconds` that the work took among its facts."""

        def timed(draft: Path) -> dict[str, Any]:
            logger.info(f"== {path}")
            began = time.monotonic()
            return {**(work(draft) or {}), "seconds": round(time.monotonic() - began, 1)}

        if not is_finished(path, inputs, redo=self._redo):
            if self._check:
                self._check(path)
                self._check = None
            for folder in self._folders:
                folder.result.unlink(missing_ok=True)
        self.used.append(path)
        return run_stage(path, inputs, timed, redo=self._redo)


def run_stage(path: Path, inputs: Mapping[str, Any], work: Work, *, redo: bool = False) -> Path:
    """Return `path`, first calling `work(draft_folder)` unless the stage is already there.

    `inputs` are JSON values or dataclasses, best named as in the user's YAML. `work` finds whatever an
    interrupted call left in the draft. What it returns is stored, for `stage_facts`.

    A finished stage with other inputs is refused, naming them, unless `redo` (the `--redo` flag) is set.
    Work with other inputs is never deleted: it moves to `NAME.old-HASH`, and back if those inputs return.
    """
    if is_finished(path, inputs, redo=redo):
        return path
    inputs = recordable(inputs)
    draft = path.with_name(f"{path.name}.partial")
    for place in (path, draft):
        if (place / STAGE_FILE).exists() and (stored := read_json(place / STAGE_FILE)["inputs"]) != inputs:
            aside = _place_aside(path, stored)
            logger.warning(f"Moving {place} to {aside.name}: {_differences(stored, inputs)}.")
            shutil.rmtree(aside, ignore_errors=True)
            place.rename(aside)
    if (earlier := _place_aside(path, inputs)).exists() and not draft.exists():
        earlier.rename(draft)
    if not (draft / STAGE_FILE).exists():
        write_json(draft / STAGE_FILE, {"inputs": inputs})
    if "facts" not in read_json(draft / STAGE_FILE):
        facts = work(draft)
        _flush(draft)
        write_json(draft / STAGE_FILE, {"inputs": inputs, "facts": recordable(facts or {})})
    draft.rename(path)
    return path


def is_finished(path: Path, inputs: Mapping[str, Any], *, redo: bool = False) -> bool:
    """Whether the stage exists with these inputs. It refuses as `run_stage` does, and writes nothing."""
    if not path.exists():
        return False
    if not (path / STAGE_FILE).is_file():
        raise MartingaleError(f"{path} has lost its {STAGE_FILE}. Remove the folder to have it made again.")
    changed = _differences(read_json(path / STAGE_FILE)["inputs"], recordable(inputs))
    if changed and not redo:
        raise SettingsChanged(
            f"{path} was made with other settings: {changed}. Restore them, choose another output_dir, "
            "or add --redo to make again what depends on them."
        )
    return not changed


def stage_facts(path: Path) -> dict[str, Any]:
    """What the work of a finished stage returned."""
    return read_json(path / STAGE_FILE)["facts"]


def has_stage_with(folder: RunFolder, inputs: Mapping[str, Any]) -> bool:
    """Whether any round's stage, finished or not, has these among its inputs."""
    return any(
        inputs.items() <= read_json(file)["inputs"].items() for file in folder.path.glob(f"*/*/{STAGE_FILE}")
    )


def file_hash(path: Path) -> str:
    """SHA-256, as `sha256sum` gives it. For a model's folder, `source_fingerprint` is far quicker."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def rows_hash(rows: Sequence[Any]) -> str:
    """Of questions or records, by their values."""
    hashes = [fingerprint(json.dumps(_set_fields(row), sort_keys=True, default=str)) for row in rows]
    return f"{len(rows)} with hash {fingerprint(hashes)[:16]}"


def recordable(value: Any) -> Any:
    """As JSON values, with a hash in place of anything that may hold a key."""
    if is_dataclass(value) and not isinstance(value, type):
        value = _set_fields(value)
    if isinstance(value, Mapping):
        return {
            str(key): f"hash {fingerprint(item)[:16]}"
            if item and key in _MAY_HOLD_A_KEY
            else recordable(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [recordable(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _set_fields(value: Any) -> dict[str, Any]:
    """So that a later release can add an optional field, and still know the stages that this one stored."""
    return {each.name: item for each in fields(value) if (item := getattr(value, each.name)) is not None}


def _place_aside(path: Path, inputs: Mapping[str, Any]) -> Path:
    return path.with_name(f"{path.name}.old-{fingerprint(inputs)[:8]}")


def _differences(old: Any, new: Any) -> str:
    return "; ".join(_changes(old, new, ""))


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key, ...), new.get(key, ...), f"{name}.{key}" if name else key)
    elif old != new:
        was, now = ("unset" if value is ... else json.dumps(value)[:60] for value in (old, new))
        yield f"`{name}` was {was} and is now {now}"


def _flush(folder: Path) -> None:
    """Or a power cut could leave a finished stage with empty files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def model_inputs(config: BackendConfig) -> dict[str, Any]:
    return _without_speed(asdict(config) | weight_hashes(config.model, config.adapter))


def policy_inputs(policy: Any) -> dict[str, Any]:
    """Of a `policy` section. Its server may come back at another address."""
    return _without_speed(asdict(policy) | {"base_url": bool(policy.base_url) or None})


def readout_inputs(readout: str, settings: ReadoutSettings, judge: BackendConfig | None) -> dict[str, Any]:
    """Without settings at their defaults, which a stored stage may be older than."""
    defaults = asdict(ReadoutSettings())
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]} | {
        "readout": readout,
        "judge": judge and model_inputs(judge),
        "judge_max_new_tokens": judge and settings.judge_max_new_tokens,
    }


def weight_hashes(model: str, adapter: str | None) -> dict[str, str | None]:
    return {"model": source_fingerprint(model), "adapter": adapter and source_fingerprint(adapter)}


def _without_speed(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        key: _without_speed(value) if key in ("backend_options", "engine_args") else value
        for key, value in settings.items()
        if key not in _SPEED_ONLY
    }
    return {key: value for key, value in kept.items() if value not in (None, {})}
