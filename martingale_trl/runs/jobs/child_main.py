"""What a job's processes run: one watches over the others, which do the job and write its result."""

import ctypes
import inspect
import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter

from martingale_trl.data.text_files import write_lines
from martingale_trl.errors import message_for, show_our_messages
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.runs.jobs.launch import SRUN
from martingale_trl.runs.storage.folder import explained

JOB_FILE = "job.json"
SECRETS_VARIABLE = "MARTINGALE_JOB_SECRETS"
"""A JSON list. In place of each of its items, the job file has `{SECRETS_VARIABLE: position}`."""
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_FOR_SRUN = 10


def watch(*command: str) -> int:
    """Run the command. When it ends or standard input closes, kill all that it started.

    Launchers put their workers in sessions of their own, where no signal to a process group finds them, and a
    parent that got SIGKILL cannot look for them. So this small process stands in between.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while (code := child.poll()) is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                return 1
        return code if code >= 0 else 128 - code
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if command[0] == SRUN:  # Only it can end the ranks on other machines.
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_FOR_SRUN)
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(descendants, timeout=0.2)


def read_job(folder: Path, secrets: str) -> tuple[Callable[..., Any], list[Any]]:
    """The function and its arguments, each rebuilt as the type that its parameter declares."""
    hidden = json.loads(secrets)

    def revealed(section: dict[str, Any]) -> Any:
        return hidden[section[SECRETS_VARIABLE]] if SECRETS_VARIABLE in section else section

    job = json.loads((folder / JOB_FILE).read_bytes(), object_hook=revealed)
    function = pkgutil.resolve_name(job["function"])
    parameters = inspect.signature(function).parameters.values()
    arguments = [
        value if each.annotation is each.empty else TypeAdapter(each.annotation).validate_python(value)
        for each, value in zip(parameters, job["arguments"], strict=False)
    ]
    return function, arguments


def _work(folder: Path, *, is_launched: bool) -> None:
    show_our_messages()
    keep_freed_memory()
    # A scheduler's variables can reach a plain child too, which is no rank of anything.
    rank = int(os.environ.get("RANK", 0)) if is_launched else 0
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if is_launched else 1
    # Made now, and only renamed later, so that a full disk cannot keep a failure from being told.
    failure = folder / f"failure-{rank}.partial"
    failure.write_bytes(b" " * 4096)
    try:
        function, arguments = read_job(folder, os.environ.pop(SECRETS_VARIABLE))
        result = function(*arguments)
        write_lines(folder / f"result-{rank}.json", [json.dumps({"ranks": ranks, "result": result})])
    except Exception as error:
        with failure.open("r+", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_describe(explained(error)))
        failure.rename(failure.with_suffix(".txt"))
        signal.pause()  # The parent ends it. Were it to exit, the launcher would print a traceback.


def _describe(error: Exception) -> str:
    if (message := message_for(error)) is not None:
        return message
    traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error)[:500]}"


if __name__ == "__main__":
    if sys.argv[1] == "watch":
        sys.exit(watch(*sys.argv[2:]))
    _work(Path(sys.argv[-1]), is_launched=sys.argv[1] == "launched")
