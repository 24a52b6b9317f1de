"""scripts/gpu_check.py on a CPU, with every package hidden that torch and transformers do not bring."""

import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def brought_by(*names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_it_runs_without_trl_says_so_and_fails_a_part_that_is_wrong():
    kept = brought_by("torch", "transformers") | {"martingale-trl"}
    owners = packages_distributions().items()
    hidden = [name for name, each in owners if kept.isdisjoint(map(canonicalize_name, each))]
    assert {"trl", "peft", "scipy"} <= set(hidden)
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(set({hidden}) - sys.stdlib_module_names - {{"tests"}}))
import martingale_trl.training.loss as loss
loss.k3 = abs
runpy.run_path("scripts/gpu_check.py", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "--tiny"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "failed: loss"), done.stderr
    assert (done.stdout.count("passed"), done.stdout.count("FAILED")) == (5, 2)
    assert "skipped: TRL's kernel" in done.stdout
    assert done.stdout.count("skipped: trl is not installed") == 2
