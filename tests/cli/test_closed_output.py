"""`martingale score F | head -1`"""

import os
import subprocess
import sys

import pytest

from martingale_trl.data.record_files import write_records
from tests.beliefs import simulated_run


def with_no_reader(*arguments):
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open(writer, "wb") as output:
        done = subprocess.run(
            [sys.executable, *arguments], stdout=output, stderr=subprocess.PIPE, text=True, env=buffered
        )
    return done.returncode, done.stderr


def script(body):
    return f"from martingale_trl.errors import *\nwith exit_on_error(): {body}"


@pytest.mark.parametrize("flags", [[], ["-u"]], ids=["buffered", "unbuffered"])
def test_a_command_whose_reader_has_left_ends_quietly(tmp_path, flags):
    write_records(file := tmp_path / "records.jsonl", simulated_run(0.3, seed=0, questions=200))
    assert with_no_reader(*flags, "-m", "martingale_trl", "score", str(file)) == (141, "")


def test_a_real_error_is_still_shown():
    assert with_no_reader("-c", script("print(1); raise MartingaleError('bad')")) == (1, "error: bad\n")


def test_another_broken_pipe_is_an_error():
    command = [sys.executable, "-c", script("raise BrokenPipeError('a server hung up')")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: a server hung up\n")
