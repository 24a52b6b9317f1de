"""Every path in a run folder, its manifest, and the lock that keeps a second process out."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from martingale_trl.data.text_files import write_lines
from martingale_trl.errors import MartingaleError, refuse_newer_format

FORMAT_VERSION = 2
"""Stages of format 1 left out settings that had their default. `migration.py` fills those in."""
RECORDS = "records.jsonl"
"""In the folder of a stage that samples."""
TASK_SCORES = "task_scores.json"
SERVED_LOGPROBS = "served_logprobs.jsonl"
JOB_PREFIX = ".job-"
"""Of the folder in a draft that holds a child process's job file and its result."""
MAY_HOLD_A_KEY = {"extra_body", "hf_token", "hub_token", "token", "api_key"}
"""The settings whose values never reach a file."""
# The children of a killed command hold its lock for the moment that they take to die.
_LOCK_WAIT_SECONDS = 3


class NamedPath:
    """A file or folder of a fixed name, as an attribute of the folder that holds it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: Any, _: type) -> Path:
        return folder.path / self._name


@dataclass(frozen=True)
class RunFolder:
    """The output of one command.

    with folder.claim("distill"):
        traces = run_stage(folder.stage("traces"), inputs, write_traces)
    """

    path: Path

    manifest = NamedPath("manifest.json")
    result = NamedPath("result.json")  # It exists only once the command has finished.
    receipt = NamedPath("receipt.json")
    report = NamedPath("report")  # The folder of the page and its pictures.
    questions = NamedPath("questions")
    tracking = NamedPath("tracking")
    shared_start = NamedPath("start")

    @contextmanager
    def claim(self, command: str) -> Iterator[None]:
        """Make the folder or return to it. Refuses other files, another command's work and a second process.

        A full disk inside the block becomes a `MartingaleError` that says how to go on.
        """
        self.check(command)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with _locked(self.path / ".lock"):
                if not self.manifest.exists():
                    write_json(self.manifest, {"command": command})
                self.check(command)
                yield
        except OSError as error:
            raise explained(error) from None

    def check(self, command: str) -> None:
        """`claim`'s refusals, without writing anything."""
        if self.path.exists() and not self.path.is_dir():
            raise MartingaleError(f"{self.path} is a file. Name a folder as output_dir.")
        if self.command is None:
            if self.path.exists() and any(not file.name.startswith(".") for file in self.path.iterdir()):
                raise MartingaleError(f"{self.path} holds other files. Choose a new or empty output_dir.")
        elif self.command != command:
            raise MartingaleError(
                f"{self.path} holds the work of `martingale {self.command}`. Choose another output_dir."
            )

    @property
    def command(self) -> str | None:
        """The command that owns the folder, or None without a manifest."""
        return read_json(self.manifest).get("command") if self.manifest.is_file() else None

    @property
    def has_old_defaults(self) -> bool:
        """Whether release 0.1.0 or 0.2.0 began it."""
        return self.manifest.is_file() and read_versioned(self.manifest)[0] == 1

    def read_result(self) -> dict[str, Any]:
        if not self.result.exists():
            raise MartingaleError(f"{self.path} is not finished. Run `martingale {self.command}` again.")
        return read_json(self.result)

    def stage(self, *names: str) -> Path:
        """The folder of a stage, such as `stage("arms", arm_name, "turns")`. Any text may be a name."""
        return self.path.joinpath(*map(folder_name, names))

    def of_round(self, number: int, stage: str) -> Path:
        """`rollouts`, `training`, `validation`, `test`, `capabilities`, or the start's (0) `difficulty`."""
        return self.stage(f"round-{number}", stage)

    def tested_rounds(self) -> list[str]:
        """One entry for each set of trained weights that has been sampled on the test questions."""
        tests = [path for name in ("test", "test.old-*") for path in self.path.glob(f"round-*/{name}")]
        return sorted(
            path.parent.name.removeprefix("round-") for path in tests if path.parent.name != "round-0"
        )

    def of_arm(self, arm: str, seed: int) -> "RunFolder":
        return RunFolder(self.stage("arms", arm, f"seed-{seed}"))


@dataclass(frozen=True)
class TrainingFolder:
    """A run's training stage."""

    path: Path

    model = NamedPath("model")  # The adapter, or the whole model.
    checkpoints = NamedPath("checkpoints")
    trainer_state = NamedPath("trainer_state.json")
    logprob_gap = NamedPath("logprob_gap.json")


def question_file(stage: Path, part: str) -> Path:
    """Of the `train`, `validation` or `test` questions."""
    return stage / f"{part}.jsonl"


def folder_name(name: str) -> str:
    """A plain lower-case name as it is. Any other keeps its letters and gains a hash, so no two collide."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        return name
    letters = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:30] or "x"
    return f"{letters}+{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """With a `format_version`. The file appears whole or not at all."""
    write_lines(path, [json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2, allow_nan=False)])


def read_json(path: Path) -> dict[str, Any]:
    """What `write_json` was given."""
    return read_versioned(path)[1]


def read_versioned(path: Path) -> tuple[int, dict[str, Any]]:
    """The file's format version, and its other values."""
    try:
        values = json.loads(path.read_bytes())
        version = int(values.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MartingaleError(f"{path} is damaged, or another program's. Restore or remove it.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    return version, values


def explained(error: Exception) -> Exception:
    """A full disk in plain words. By the message, since torch and safetensors raise errors of their own."""
    signs = "No space left on device|Disk quota exceeded|File too large|unexpected pos|file write failed"
    if isinstance(error, MartingaleError) or not re.search(signs, str(error)):
        return error
    return MartingaleError(
        f"the disk is full, or over a limit ({error}). Free some space and run the same command again: "
        "finished work is kept."
    )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # Not `filelock`: the watchdog of each child inherits this descriptor, and so holds the lock until no
    # process that could write to the folder is left.
    import fcntl

    with path.open("ab") as file:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise MartingaleError(
                        f"another process is working in {path.parent}. Wait, or choose another output_dir."
                    ) from None
                time.sleep(0.05)
        os.set_inheritable(file.fileno(), True)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
