"""Small functions for real child processes. None of them loads torch."""

import os
import subprocess
import time
from pathlib import Path

from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.records import Question


def leave_an_orphan_and_wait(ready: Path):
    subprocess.run("setsid sleep 600 &", shell=True, check=True)
    ready.touch()
    time.sleep(600)


def run_code(code: str):
    exec(code)
    return os.getpid()


def describe(config: BackendConfig, questions: list[Question], folder: Path):
    on_disk = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    return repr((config, questions)), on_disk, "".join(os.environ.values())
