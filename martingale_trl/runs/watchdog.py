"""Run a command. When it ends or standard input closes, kill all that it started and remove a scratch folder.

Launchers put their workers in sessions of their own, where no signal to a process group finds them, and a
parent that got SIGKILL cannot look for them. So this small process stands in between.
"""

import ctypes
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(scratch: str, *command: str) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while (code := child.poll()) is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                return 1
        return code if code >= 0 else 128 - code
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(descendants, timeout=0.2)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
