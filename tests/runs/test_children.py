"""Real processes and real signals. None of these children loads torch."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from martingale_trl.errors import MartingaleError
from martingale_trl.runs.jobs.children import Child, call_once
from martingale_trl.runs.storage import folder

# Its child starts a worker in another session and leaves it an orphan, as a launcher that died would.
PARENT = """
import signal, sys
from pathlib import Path
from martingale_trl.errors import exit_on_error
from martingale_trl.runs.jobs.children import Child
from martingale_trl.runs.storage.folder import RunFolder

signal.signal(signal.SIGINT, signal.default_int_handler)
with exit_on_error(), RunFolder(Path(sys.argv[1])).claim("run"), Child("work") as child:
    child.call("os:system", "setsid sleep 600 &")
    print("ready", flush=True)
    child.call("time:sleep", 600)
"""


@pytest.fixture
def parent(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, tmp_path], start_new_session=True, **pipes
    ) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.kill()


def running(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps orphans in sight")
@pytest.mark.parametrize(
    ("sign", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_process_outlives_a_signal(parent, tmp_path, sign, code):
    descendants = psutil.Process(parent.pid).children(recursive=True)
    assert len(descendants) == 3
    os.killpg(parent.pid, sign)
    assert parent.wait() == code
    if sign == signal.SIGKILL:
        with folder.RunFolder(tmp_path).claim("run"):  # The lock lasts as long as any worker.
            assert not running(descendants[1:])
    else:
        assert not running(descendants)
    assert "Traceback" not in parent.stderr.read()


def test_a_second_process_is_refused(parent, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_WAIT_SECONDS", 0)
    with pytest.raises(MartingaleError, match="another process"), folder.RunFolder(tmp_path).claim("run"):
        pass


def test_one_process_serves_many_calls_and_keeps_off_standard_output(capfd):
    with Child("work") as child:
        first = child.call("os:getpid")
        child.call("builtins:print", "noise")
        assert child.call("os:getpid") == first != os.getpid()
        child.stop()
        assert not psutil.pid_exists(first)
        assert child.call("os:getpid") != first
    assert capfd.readouterr() == ("", "noise\n")


@pytest.mark.parametrize(
    ("call", "message", "has_traceback"),
    [
        (("martingale_trl.backends.adapters:read_adapter_config", "x"), "work failed: x: no readable", False),
        (("builtins:exec", "open('/dev/full', 'wb', 0).write(b'x')"), "the disk is full", False),
        (("operator:truediv", 1, 0), "work failed: ZeroDivisionError", True),
        (("os:_exit", 3), "ended with exit code 3", False),
        (("signal:raise_signal", 9), "memory ran out", False),
    ],
)
def test_a_failure_comes_back_as_one_error(capfd, call, message, has_traceback):
    with pytest.raises(MartingaleError, match=message):
        call_once("work", *call)
    assert ("Traceback" in capfd.readouterr().err) == has_traceback


def test_several_machines_are_refused_outside_slurm(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    with pytest.raises(MartingaleError, match="2 machines, and this is no Slurm job"):
        call_once("work", "os:getpid", accelerate_config="accelerate_configs/zero3_multinode.yaml")


def test_a_caller_without_the_key_gets_no_job_and_disturbs_nothing():
    with Child("work") as child:
        first = child.call("os:getpid")
        with socket.create_connection(child._door.getsockname()) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert child.call("time:sleep", 0.2) is None
            assert b"sleep" not in stranger.recv(1000)
        assert child.call("os:getpid") == first
