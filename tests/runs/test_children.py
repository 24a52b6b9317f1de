"""Real processes and real signals. None of these children loads torch."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.records import Choices, Question
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.jobs.children import call_once
from martingale_trl.runs.storage import folder
from tests.runs.tiny_run import ROOT

JOBS = "tests.runs.jobs_to_call"
# Its child starts a worker in another session and leaves it an orphan, as a launcher that died would.
PARENT = """
import signal, sys
from pathlib import Path
from martingale_trl.errors import exit_on_error
from martingale_trl.runs.jobs.children import call_once
from martingale_trl.runs.storage.folder import RunFolder

signal.signal(signal.SIGINT, signal.default_int_handler)
with exit_on_error(), RunFolder(Path(sys.argv[1])).claim("run"):
    call_once("work", "tests.runs.jobs_to_call:leave_an_orphan_and_wait", Path(sys.argv[1], "ready"))
"""


@pytest.fixture(autouse=True)
def jobs_can_be_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture
def parent(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, tmp_path], start_new_session=True, **pipes
    ) as process:
        while not (tmp_path / "ready").exists():
            assert process.poll() is None
            time.sleep(0.02)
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


def test_a_job_ends_with_its_process_and_keeps_off_standard_output(capfd):
    assert not psutil.pid_exists(call_once("work", f"{JOBS}:run_code", "print('noise')"))
    assert capfd.readouterr() == ("", "noise\n")


def test_arguments_arrive_whole_and_no_key_reaches_the_job_file(tmp_path):
    options = {"extra_body": {"key": "sk-SECRET"}, "engine_args": {"hf_token": "hf_SECRET"}}
    config = BackendConfig("m", backend_options=options)
    metadata = {"token": "a column", "evidence": ["é"], "score": float("nan")}
    questions = [Question("1", "Q?", None, ("A", "B"), 1, metadata, Choices("Q", ("a", "b", "c"), 0))]
    seen, on_disk, environment = call_once(
        "work", f"{JOBS}:describe", config, questions, tmp_path, folder=tmp_path
    )
    assert seen == repr((config, questions))
    assert ("a column" in on_disk, "_SECRET" in on_disk.replace("JOB_SECRETS", "")) == (True, False)
    assert ("sk-SECRET" in on_disk + environment, list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize(
    ("call", "message", "has_traceback"),
    [
        (("martingale_trl.backends.adapters:read_adapter_config", "x"), "work failed: x: no readable", False),
        ((f"{JOBS}:run_code", "open('/dev/full', 'wb', 0).write(b'x')"), "the disk is full", False),
        ((f"{JOBS}:run_code", "1 / 0"), "work failed: ZeroDivisionError", True),
        ((f"{JOBS}:run_code", "os._exit(3)"), "ended with exit code 3", False),
        ((f"{JOBS}:run_code", "os.kill(os.getpid(), 9)"), "memory ran out", False),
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
