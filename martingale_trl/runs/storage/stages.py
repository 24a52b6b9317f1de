"""A stage: a folder that appears whole, and remembers what it was made from.

    traces = run_stage(folder.stage("traces"), {"model": source_fingerprint(model), "sampling": how}, sample)
    run_stage(folder.stage("model"), {"traces": file_hash(traces / "rows.jsonl"), "training": args}, train)

The work goes on in `NAME.partial`, which survives a crash. To make a stage depend on another, put a hash of
that one's output among its inputs. Give whole settings, with their defaults, and leave out only those that
change nothing but speed. When a default changes, `migration.py` must learn the old one.

Stages are the one record of what is finished. Inside a draft, sampling goes on from its call log and training
from its checkpoints, since `martingale rollout` and the trainers resume in those ways without a run folder.
"""

import glob
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from martingale_trl.data.fingerprints import changed_settings, fingerprint
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.storage.folder import JOB_PREFIX, RunFolder, read_json, read_versioned, write_json
from martingale_trl.runs.storage.inputs import recordable
from martingale_trl.runs.storage.migration import upgraded_inputs

logger = logging.getLogger(__name__)

STAGE_FILE = "stage.json"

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
        if (place / STAGE_FILE).exists() and (changes := _changes(place, inputs)):
            stored = read_json(place / STAGE_FILE)["inputs"]
            aside = path.with_name(f"{path.name}.old-{fingerprint(stored)[:8]}")
            logger.warning(f"Moving {place} to {aside.name}: {changes}.")
            shutil.rmtree(aside, ignore_errors=True)
            place.rename(aside)
    for earlier in sorted(path.parent.glob(f"{glob.escape(path.name)}.old-*/{STAGE_FILE}")):
        if not draft.exists() and not _changes(earlier.parent, inputs):
            earlier.parent.rename(draft)
    if not (draft / STAGE_FILE).exists():
        write_json(draft / STAGE_FILE, {"inputs": inputs})
    if "facts" not in read_json(draft / STAGE_FILE):
        facts = work(draft)
        for job in draft.glob(f"{JOB_PREFIX}*"):  # A killed command leaves one behind.
            shutil.rmtree(job)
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
    changed = _changes(path, recordable(inputs))
    if changed and not redo:
        raise SettingsChanged(
            f"{path} was made with other settings: {changed}. Restore them, choose another output_dir, "
            "or add --redo to make again what depends on them."
        )
    return not changed


def stage_facts(path: Path) -> dict[str, Any]:
    """What the work of a finished stage returned."""
    return read_json(path / STAGE_FILE)["facts"]


def find_stage(folder: Path, inputs: Mapping[str, Any]) -> Path | None:
    """A stage two levels below `folder`, finished or not, that has these among its inputs."""
    wanted = recordable(inputs)
    for file in sorted(folder.glob(f"*/*/{STAGE_FILE}")):
        stored = _stored_inputs(file.parent, wanted)
        if not changed_settings({name: stored.get(name) for name in wanted}, wanted):
            return file.parent
    return None


def _changes(stage: Path, inputs: Mapping[str, Any]) -> str:
    return "; ".join(changed_settings(_stored_inputs(stage, inputs), inputs))


def _stored_inputs(stage: Path, now: Mapping[str, Any]) -> dict[str, Any]:
    version, values = read_versioned(stage / STAGE_FILE)
    return upgraded_inputs(values["inputs"], now) if version == 1 else values["inputs"]


def _flush(folder: Path) -> None:
    """Or a power cut could leave a finished stage with empty files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
