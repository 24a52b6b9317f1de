"""The real command with its real children: killed in each kind of stage, and under ZeRO-3."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from martingale_trl.runs.storage.folder import read_json
from tests.runs.tiny_run import MARTINGALE, ROOT, adapter_gap, copy_of, findings, run, write_config

SMALL = {
    "rounds": 1,
    "select_by": "last",
    "rollouts": {"samples_per_question": 3},
    "evaluation": {"samples_per_question": 8},
    "training": {"per_device_train_batch_size": 16},
}
CHECKPOINT = "checkpoints/checkpoint-4/trainer_state.json"
# Each stage is struck when this file of its draft has passed this size.
STRIKES = {
    "round-0/validation": ("records.jsonl.calls", 5000),
    "round-1/rollouts": ("records.jsonl.calls", 5000),
    "round-1/training": (CHECKPOINT, 0),
    "round-1/test": ("records.jsonl.calls", 5000),
}
# Accelerate offers DeepSpeed no CPU backend of its own.
CPU_RANKS = """
import os
if "LOCAL_RANK" in os.environ and os.environ.get("DS_ACCELERATOR") == "cpu":
    from accelerate import DistributedType, PartialState
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
"""


def frozen_descendants(command):
    descendants = psutil.Process(command.pid).children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                time.sleep(0.001)
    return descendants


def struck_folders(config, folder):
    """What a SIGKILL leaves in each stage, from one launch, since each would import torch anew.

    It leaves the files of that instant. So the earlier ones are copied while the children stand still.
    """
    *earlier, last = STRIKES
    copies = {stage: folder.with_name(stage.replace("/", "-")) for stage in earlier}
    with subprocess.Popen([*MARTINGALE, "run", config]) as command:
        for stage, (name, size) in STRIKES.items():
            file = folder / f"{stage}.partial" / name
            while not (file.exists() and file.stat().st_size > size):
                assert command.poll() is None
                time.sleep(0.005)
            descendants = frozen_descendants(command)
            try:
                if stage == last:
                    command.kill()
                else:
                    shutil.copytree(folder, copies[stage])
            finally:
                for process in descendants:
                    with suppress(psutil.NoSuchProcess):
                        process.resume()
    assert (len(descendants), psutil.wait_procs(descendants[1:], timeout=60)[1]) == (2, [])
    return copies | {last: folder}


def test_sigkill_in_each_kind_of_stage_ends_with_the_unbroken_runs_results(settings, tmp_path, calls, caplog):
    def first_steps(training, state):
        """The gap is checked only at step 0, so its file tells a resumed training from a repeated one."""
        history = json.loads((training / state).read_text())["log_history"]
        return history[:4], (training / "logprob_gap.json").stat().st_mtime_ns

    unbroken = tmp_path / "unbroken"
    expected, totals = run(unbroken, settings, **SMALL), read_json(unbroken / "receipt.json")["totals"]
    # Small batches leave time to strike in the middle of a stage.
    config = write_config(tmp_path / "killed.yaml", settings, **SMALL, policy={"batch_size": 2})
    for stage, folder in struck_folders(config, tmp_path / "killed").items():
        assert ((folder / stage).exists(), (folder / "result.json").exists()) == (False, False)
        saved = stage.endswith("training") and first_steps(folder / f"{stage}.partial", CHECKPOINT)
        caplog.clear()
        assert findings(run(folder, settings, **SMALL)) == findings(expected)
        assert adapter_gap(folder, unbroken, 1) < 1e-6
        assert read_json(folder / "receipt.json")["totals"] == totals
        if saved:
            assert first_steps(folder / stage, "trainer_state.json") == saved
        else:
            resumed = next(line for line in caplog.messages if "found on disk" in line)
            assert not resumed.endswith(" 0 found on disk")


@pytest.mark.extended
def test_a_zero3_round_matches_one_process(settings, tmp_path, calls, monkeypatch):
    pytest.importorskip("deepspeed")
    exact = {"optim": "sgd", "learning_rate": 0.02, "lora_dropout": 0.0, "bf16": False}
    common = {
        "select_by": "last",
        "rollouts": {"samples_per_question": 2},
        "evaluation": {"samples_per_question": 2},
    }
    run(tmp_path / "one", settings, **common, training=exact, train_only=True)
    folder = copy_of(tmp_path / "one", tmp_path)
    expected = run(tmp_path / "one", settings, **common, training=exact, rounds=3)

    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 5000,
        "sub_group_size": 10**6,
    }
    auto = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero} | dict.fromkeys(auto, "auto")))
    launch = yaml.safe_load((ROOT / "accelerate_configs/zero3.yaml").read_text()) | {"num_processes": 2}
    launch["deepspeed_config"] = {"deepspeed_config_file": str(tmp_path / "ds.json"), "zero3_init_flag": True}
    del launch["mixed_precision"]
    (tmp_path / "zero3.yaml").write_text(yaml.safe_dump(launch))
    (tmp_path / "sitecustomize.py").write_text(CPU_RANKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # DeepSpeed runs ninja
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    sharded = exact | {"per_device_train_batch_size": 32, "use_cpu": False}
    result = run(
        folder, settings, **common, training=sharded, rounds=3, accelerate_config=str(tmp_path / "zero3.yaml")
    )

    facts = read_json(folder / "receipt.json")["stages"]["round-3/training"]
    assert (facts["zero_stage"], facts["processes"], result["chosen_round"]) == (3, 2, 3)
    assert adapter_gap(folder, tmp_path / "one", 3) < 1e-5
    assert result["test"]["after"]["slope"] == pytest.approx(expected["test"]["after"]["slope"])
    rivals = expected["rounds"][3]["training"]["logprob_gap"]["rival_gaps"]
    assert (len(rivals), min(rivals.values()) > 1e-3, facts["logprob_gap"]["gap"] < 1e-5) == (2, True, True)
    assert facts["logprob_gap"]["rival_gaps"] == pytest.approx(rivals, abs=1e-5)
