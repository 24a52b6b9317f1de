"""What the processes of a `Child` run: one watches over the others, which answer calls."""

import ctypes
import logging
import os
import pkgutil
import select
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Client

import psutil

from martingale_trl.errors import message_for
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.runs.jobs.launch import SRUN
from martingale_trl.runs.storage.folder import explained

KEY_VARIABLE = "MARTINGALE_CHILD_KEY"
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


def answer_calls(host: str, port: int, *, is_launched: bool) -> None:
    """Until the parent hangs up."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("martingale_trl").setLevel(logging.INFO)
    keep_freed_memory()
    # A scheduler's variables can reach a plain child too, which is no rank of anything.
    place = (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))) if is_launched else (0, 1)
    # After a failure too it waits to be ended: were it to exit, the launcher would print a traceback.
    key = os.environ.pop(KEY_VARIABLE).encode()
    with Client((host, port), authkey=key) as parent, suppress(EOFError, ConnectionError):
        while True:
            function, args = parent.recv()
            try:
                parent.send((*place, pkgutil.resolve_name(function)(*args), None))
            except Exception as error:
                parent.send((*place, None, _describe(explained(error))))


def _describe(error: Exception) -> str:
    if (message := message_for(error)) is not None:
        return message
    traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error)[:500]}"


if __name__ == "__main__":
    if sys.argv[1] == "watch":
        sys.exit(watch(*sys.argv[2:]))
    answer_calls(sys.argv[-2], int(sys.argv[-1]), is_launched=sys.argv[1] == "launched")
