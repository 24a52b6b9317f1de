"""Call a function in a child process, which frees its GPUs by ending and never outlives this one.

    call_once("training", "martingale_trl.x:train", job, draft, folder=draft, accelerate_config="zero3.yaml")

Functions are named as `module:name`, so that this process need not import torch. The call is written to a job
file as JSON, and each rank answers with a result file or a failure file. Settings that may hold a key travel
in the environment instead. A child's output goes to standard error. Any failure, of any rank, ends all of the
job's processes and is raised here as one `MartingaleError`.

`ProcessPoolExecutor` cannot own these processes: its workers outlive a SIGKILL of the parent and keep their
GPUs, and the ranks of `accelerate launch` are not its workers.
"""

import json
import os
import platform
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from martingale_trl import __version__
from martingale_trl.data.text_files import write_lines
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.jobs.child_main import JOB_FILE, SECRETS_VARIABLE
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.storage.folder import JOB_PREFIX, MAY_HOLD_A_KEY

_SECONDS_TO_END = 20

_PACKAGES = (
    "accelerate", "bitsandbytes", "deepspeed", "numpy", "peft", "torch", "transformers", "trl", "vllm",
)  # fmt: skip


def call_once(
    name: str, function: str, *args: Any, folder: Path | None = None, accelerate_config: str | None = None
) -> Any:
    """The function's result, which must be JSON values. Under `accelerate launch` it is rank 0's.

    `name` is for errors. The job's files lie in `folder` while it runs, by default among the temporary
    files. Ranks on several machines need a folder that they all see.
    """
    secrets: list[Any] = []
    job = {"function": function, "arguments": _as_json(args, secrets)}
    with TemporaryDirectory(prefix=JOB_PREFIX, dir=folder, ignore_cleanup_errors=True) as place:
        write_lines(Path(place, JOB_FILE), [json.dumps(job, default=str)])
        return run_job(name, Path(place).resolve(), json.dumps(secrets), Launch.read(accelerate_config))


def _as_json(value: Any, secrets: list[Any]) -> Any:
    """Whatever may hold a key is moved to `secrets`."""
    if is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in fields(value) if each.init}
    if isinstance(value, list | tuple):
        return [_as_json(item, secrets) for item in value]
    if not isinstance(value, Mapping):
        return value
    section = {}
    for key, item in value.items():
        if key in MAY_HOLD_A_KEY and item:
            section[key] = {SECRETS_VARIABLE: len(secrets)}
            secrets.append(item)
        else:  # A row's metadata is the user's columns, and one of those may well be called `token`.
            section[key] = item if key == "metadata" else _as_json(item, secrets)
    return section


def run_job(name: str, folder: Path, secrets: str, launch: Launch) -> Any:
    """Of the job file in `folder`. It returns only when all of the job's processes are gone."""
    main = f"{__package__}.child_main"
    command = [*launch.command(main), "launched" if launch.path else "plain", str(folder)]
    with _watched([*Launch().command(main), "watch", *command], secrets) as watchdog:
        while True:
            code = watchdog.poll()  # First, since a process writes its files before it ends.
            if failures := sorted(folder.glob("failure-*.txt")):
                raise MartingaleError(f"{name} failed: {failures[0].read_text(encoding='utf-8').strip()}")
            results = [json.loads(path.read_bytes()) for path in sorted(folder.glob("result-*.json"))]
            # A shared disk may be slow to show the files of other machines. Rank 0 is on this one.
            if results and (len(results) == results[0]["ranks"] or code == 0):
                with suppress(subprocess.TimeoutExpired):
                    watchdog.wait(_SECONDS_TO_END)
                return results[0]["result"]
            if code is not None:
                raise _died(name, code)
            time.sleep(0.05)


@contextmanager
def _watched(command: list[str], secrets: str) -> Iterator["subprocess.Popen[bytes]"]:
    handles_signals = threading.current_thread() is threading.main_thread()
    earlier_handler = signal.signal(signal.SIGTERM, _exit) if handles_signals else None
    # In its own session, the watchdog survives whatever kills our process group. Its standard input closes
    # when we end, however that happens. It inherits the run folder's lock.
    watchdog = subprocess.Popen(
        command,
        env=os.environ | {SECRETS_VARIABLE: secrets},
        stdin=subprocess.PIPE,
        stdout=2,
        close_fds=False,
        start_new_session=True,
    )
    try:
        yield watchdog
    except BaseException:
        print(file=sys.stderr)  # The job's progress bar may have left a line open.
        raise
    finally:
        watchdog.communicate()
        if watchdog.returncode < 0:  # It was killed itself, and could not clear up.
            with suppress(OSError):
                os.killpg(watchdog.pid, signal.SIGKILL)
        if handles_signals:
            signal.signal(signal.SIGTERM, earlier_handler)


def _died(name: str, code: int) -> MartingaleError:
    how = f"ended with exit code {code}. Its output above may say why"
    if code in (128 + signal.SIGKILL, -signal.SIGKILL):
        how = "was killed, which most often means that memory ran out"
    return MartingaleError(f"the {name} process {how}. Run the same command again to go on.")


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def process_usage() -> dict[str, Any]:
    """Peaks are this process's since it began. GPU memory is that of torch's tensors, on the fullest GPU."""
    versions = {"python": platform.python_version(), "martingale-trl": __version__}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions |= {package: version(package)} if package in sys.modules else {}
    torch = sys.modules.get("torch")
    gpus = range(torch.cuda.device_count()) if torch and torch.cuda.is_initialized() else ()
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        "peak_gpu_memory_bytes": torch
        and (max(map(torch.cuda.max_memory_allocated, gpus), default=0) or None),
        "versions": versions,
    }


def highest_peaks(usages: Collection[Mapping[str, Any]]) -> dict[str, int | None]:
    """Over several processes or stages."""
    peaks = "peak_memory_bytes", "peak_gpu_memory_bytes"
    return {name: max((usage.get(name) or 0 for usage in usages), default=0) or None for name in peaks}
