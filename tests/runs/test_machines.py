"""A run on two "machines": two real launchers on loopback, which a stand-in for Slurm starts."""

import os
import socket
import threading

import psutil
import pytest
import yaml

from martingale_trl.runs.storage.folder import read_json
from martingale_trl.training.checkpoints import is_complete
from tests.runs.tiny_run import adapter_gap, refusal, run, stages_made

pytestmark = pytest.mark.slow

# As with --kill-on-bad-exit, the step ends with its first failure.
SRUN = """
while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && tasks=${1#*=}; shift; done
for ((task = 0; task < tasks; task++)); do SLURM_PROCID=$task "$@" & done
for ((task = 0; task < tasks; task++)); do wait -n || exit $?; done
"""
EXACT = {"optim": "sgd", "learning_rate": 0.02, "lora_dropout": 0.0, "bf16": False, "save_steps": 1}
SMALL = {
    "select_by": "last",
    "rollouts": {"samples_per_question": 2},
    "evaluation": {"samples_per_question": 2},
}


@pytest.fixture
def two_machines(tmp_path, monkeypatch):
    for name, body in {"srun": SRUN, "scontrol": 'tr , "\\n" <<< "$3"'}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node-a,node-b,server")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch = {"distributed_type": "MULTI_GPU", "num_machines": 2, "num_processes": 2}
    launch |= {
        "compute_environment": "LOCAL_MACHINE",
        "main_process_ip": "127.0.0.1",
        "mixed_precision": "no",
    }
    (tmp_path / "two.yaml").write_text(yaml.safe_dump(launch))
    halves = EXACT | {"per_device_train_batch_size": 4}
    return SMALL | {"accelerate_config": str(tmp_path / "two.yaml"), "training": halves}


def kill_second_launcher(checkpoint, seen, given_up):
    while not is_complete(checkpoint):
        if given_up.wait(0.005):
            return
    for process in psutil.Process().children(recursive=True):
        words = process.cmdline()
        if "--machine_rank" in words and words[words.index("--machine_rank") + 1] == "1":
            seen += [process, *process.children()]
            process.kill()
            return


@pytest.mark.extended
def test_two_launchers_match_one_process_also_after_one_is_killed(
    settings, tmp_path, calls, capsys, two_machines
):
    expected = run(tmp_path / "one", settings, **SMALL, training=EXACT | {"per_device_train_batch_size": 8})
    folder, seen, given_up = tmp_path / "run", [], threading.Event()
    saved = folder / "round-2/training.partial/checkpoints/checkpoint-2"
    killer = threading.Thread(target=kill_second_launcher, args=(saved, seen, given_up))
    killer.start()
    try:
        assert "training process was killed" in refusal(capsys, folder, settings, **two_machines)
    finally:
        given_up.set()
        killer.join()
    assert (len(seen), psutil.wait_procs(seen, timeout=5)[1]) == (2, [])
    assert adapter_gap(folder, tmp_path / "one", 1) < 1e-6
    checked_at = (folder / "round-2/training.partial/logprob_gap.json").stat().st_mtime_ns

    calls.clear()
    result = run(folder, settings, **two_machines)
    assert stages_made(calls)[0] == "round-2/training"
    # The gap is checked only at step 0, so the round went on from a checkpoint.
    assert (folder / "round-2/training/logprob_gap.json").stat().st_mtime_ns == checked_at
    assert adapter_gap(folder, tmp_path / "one", 2) < 1e-6
    assert result["test"]["after"]["slope"] == pytest.approx(expected["test"]["after"]["slope"])
    assert read_json(folder / "receipt.json")["stages"]["round-2/training"]["processes"] == 2


def test_too_few_nodes_stop_a_run_before_it_samples_but_not_a_dry_run(
    settings, tmp_path, calls, capsys, two_machines, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node-a")
    run(tmp_path / "run", settings, "--dry-run", **two_machines)
    assert "this Slurm job has 1" in refusal(capsys, tmp_path / "run", settings, **two_machines)
    assert stages_made(calls) == []
