"""Call a function in a child process, which frees its GPUs by ending and never outlives this one.

    with Child("sampling") as child:                       # one process, for as many calls as you like
        child.call("martingale_trl.x:sample", job)
    call_once("training", "martingale_trl.x:train", job, accelerate_config="zero3.yaml")

Functions are named as `module:name`, so that this process need not import torch. Arguments and results are
pickled, and never touch the disk. A child's output goes to standard error. Any failure, of any rank, ends all
of the child's processes and is raised here as one `MartingaleError`.

Calls travel by `multiprocessing.connection`, under a key that only the child's environment holds. But
`ProcessPoolExecutor` cannot own the processes. On Python 3.11 its worker outlived a SIGKILL of the parent,
what a worker had started outlived `shutdown`, and a worker killed for memory gave the same error as one that
exited. The first two would leave GPUs taken. Nor are the ranks of `accelerate launch` its workers.
"""

import os
import platform
import resource
import secrets
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, Self

from martingale_trl import __version__
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.jobs.child_main import KEY_VARIABLE
from martingale_trl.runs.jobs.launch import Launch

_SECONDS_TO_PROVE = 20
_SECONDS_TO_END = 20

_PACKAGES = (
    "accelerate", "bitsandbytes", "deepspeed", "numpy", "peft", "torch", "transformers", "trl", "vllm",
)  # fmt: skip


class Child:
    """It starts at the first call, and again after `stop`. Use it in a `with`. `name` is for errors."""

    def __init__(self, name: str, accelerate_config: str | None = None) -> None:
        self._name, self._accelerate_config = name, accelerate_config
        self._key = secrets.token_hex()
        self._running = ExitStack()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._ranks: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.stop(at_once=error_type is not None)

    def call(self, function: str, *args: Any) -> Any:
        """The function's result. Under `accelerate launch` every rank calls it, and this is rank 0's."""
        job = function, args
        results: list[tuple[int, int, Any]] = []  # rank, number of ranks, result
        try:
            for rank in self._ranks:
                with suppress(OSError):  # A child that has died is reported below.
                    rank.send(job)
            watchdog = self._watchdog or self._start()
            listening = list(self._ranks)
            while not results or len(results) < results[0][1]:
                has_ended = watchdog.poll() is not None
                ready = wait([self._door, *listening], timeout=0 if has_ended else 0.1)
                if has_ended and not ready:
                    raise self._died(watchdog.returncode)
                for source in ready:
                    if isinstance(source, Connection):
                        listening.remove(source)
                        with suppress(EOFError, OSError):
                            results.append(self._checked(*source.recv()))
                    else:
                        listening += self._admit(job)
        except BaseException:
            self.stop(at_once=True)
            print(file=sys.stderr)  # Its progress bar may have left a line open.
            raise
        return min(results, key=lambda result: result[0])[2]

    def stop(self, at_once: bool = False) -> None:
        """Returns when all of its processes are gone."""
        with self._running:
            if self._watchdog and not at_once:
                for rank in self._ranks:
                    rank.close()
                with suppress(subprocess.TimeoutExpired):
                    self._watchdog.wait(_SECONDS_TO_END)

    def _start(self) -> "subprocess.Popen[bytes]":
        launch, main = Launch.read(self._accelerate_config), f"{__package__}.child_main"
        self._door = self._running.enter_context(socket.create_server((launch.own_address or "", 0)))
        door = launch.own_address or socket.gethostname(), str(self._door.getsockname()[1])
        command = [*launch.command(main), "launched" if launch.path else "plain", *door]
        if threading.current_thread() is threading.main_thread():
            self._running.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit))
        # In its own session, the watchdog survives whatever kills our process group. Its standard input
        # closes when we end, however that happens. It inherits the run folder's lock.
        self._watchdog = subprocess.Popen(
            [*Launch().command(main), "watch", *command],
            env=os.environ | {KEY_VARIABLE: self._key},
            stdin=subprocess.PIPE,
            stdout=2,
            close_fds=False,
            start_new_session=True,
        )
        self._running.callback(self._end, self._watchdog)
        return self._watchdog

    def _end(self, watchdog: "subprocess.Popen[bytes]") -> None:
        watchdog.communicate()
        if watchdog.returncode < 0:  # It was killed itself, and could not clear up.
            with suppress(OSError):
                os.killpg(watchdog.pid, signal.SIGKILL)
        for rank in self._ranks:
            rank.close()
        self._watchdog, self._ranks = None, []

    def _admit(self, job: object) -> list[Connection]:
        """Nobody, if the caller lacks the key. `Listener.accept` would wait for a silent one for ever."""
        with self._door.accept()[0] as caller:
            rank, timeout = Connection(os.dup(caller.fileno())), (socket.SOL_SOCKET, socket.SO_RCVTIMEO)
            try:
                caller.setsockopt(*timeout, struct.pack("ll", _SECONDS_TO_PROVE, 0))
                deliver_challenge(rank, self._key.encode())
                answer_challenge(rank, self._key.encode())
                caller.setsockopt(*timeout, struct.pack("ll", 0, 0))
                rank.send(job)
            except (AuthenticationError, EOFError, OSError):
                rank.close()
                return []
        self._ranks.append(rank)
        return [rank]

    def _checked(self, rank: int, world_size: int, result: Any, error: str | None) -> tuple[int, int, Any]:
        if error is not None:
            raise MartingaleError(f"{self._name} failed: {error}")
        return rank, world_size, result

    def _died(self, code: int) -> MartingaleError:
        how = f"ended with exit code {code}. Its output above may say why"
        if code in (128 + signal.SIGKILL, -signal.SIGKILL):
            how = "was killed, which most often means that memory ran out"
        return MartingaleError(f"the {self._name} process {how}. Run the same command again to go on.")


def call_once(name: str, function: str, *args: Any, accelerate_config: str | None = None) -> Any:
    """One call in a new process: a plain one, or those that `accelerate launch` starts with that config."""
    with Child(name, accelerate_config) as child:
        return child.call(function, *args)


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
