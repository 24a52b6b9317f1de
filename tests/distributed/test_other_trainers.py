"""The reward functions and the callback on two CPU ranks, under real DDP and real ZeRO-3."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.torch import load_file

from martingale_trl.data.record_files import read_records
from tests.distributed.other_trainers_worker import WINDOW
from tests.tiny import save_tiny_model
from tests.training.expected_rewards import check_rewards, line_through
from tests.training.forecaster import logged, logprobs, sampled_afresh, save_forecaster
from tests.training.helpers import largest_gap

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """One pair of processes does all the runs, as starting costs more than they do."""
    output = tmp_path_factory.mktemp("ranks")
    model = save_forecaster(output / "model")
    save_tiny_model(output / "other", hidden_size=16)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    env |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    env |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"  # DeepSpeed runs ninja
    command = [sys.executable, "-m", "tests.distributed.other_trainers_worker", model, output]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            process = subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": rank, "LOCAL_RANK": rank})
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(timeout=900) for process in ranks] == [0, 0]
    return output


@pytest.fixture(params=["ddp", "zero3"])
def launch(request):
    if request.param == "zero3":
        pytest.importorskip("deepspeed")
    return request.param


@pytest.fixture
def reports(output, launch):
    return lambda run: [json.loads((output / f"{launch}-{run}.rank{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_rewards_come_from_one_fit_on_both_ranks_completions(reports, kind):
    first, second = reports(kind)
    batches = [
        ours | {name: ours[name] + theirs[name] for name in ("stated", "outcome")}
        for ours, theirs in zip(first["batches"], second["batches"], strict=True)
    ]
    assert first["batches"][0]["stated"] != second["batches"][0]["stated"]
    slope, _ = line_through(check_rewards(batches, WINDOW)[-WINDOW:])
    assert logged(first["log"], "martingale/slope")[4] == pytest.approx(slope, abs=1e-6)


def test_both_ranks_resume_with_the_window(reports):
    for resumed, unbroken in zip(reports("resumed"), reports("grpo"), strict=True):
        assert json.dumps(resumed["batches"]) == json.dumps(unbroken["batches"][2:])  # NaN equals itself here


@pytest.mark.parametrize(
    "run", ["sft-evaluated", "sft-adapter", "sft-one-question", "packed-evaluated", "grpo-evaluated"]
)
def test_evaluation_changes_no_weight_and_leaves_the_model_sharded(output, launch, reports, run):
    plain = f"{run.partition('-')[0]}-plain"
    ours, expected = (
        {
            k: v
            for file in (output / f"{launch}-{name}").glob("*.safetensors")
            for k, v in load_file(file).items()
        }
        for name in (run, plain)
    )
    assert largest_gap(ours, expected) == 0
    for report, without in zip(reports(run), reports(plain), strict=True):
        assert list(logged(report["log"], "eval_on_policy/dropped_share")) == [0, 2, 4]
        assert logged(report["log"], "grad_norm") == logged(without["log"], "grad_norm")
        assert min(logged(report["log"], "grad_norm").values()) > 0
        assert report["wrapper"] == {"ddp": "DistributedDataParallel", "zero3": "DeepSpeedEngine"}[launch]
        assert max(report["held"]) == pytest.approx(0.5 if launch == "zero3" else 1, abs=0.02)


@pytest.mark.parametrize("run", ["sft-evaluated", "sft-adapter", "packed-evaluated"])
def test_two_ranks_sample_what_one_process_does_from_the_saved_model(output, launch, reports, run, tmp_path):
    folder = output / f"{launch}-{run}"
    model, adapter = (output / "model", folder) if run.startswith("sft") else (folder, None)
    expected = sampled_afresh(model, tmp_path / "afresh.jsonl", adapter)
    first, last = (read_records(folder / "kept" / f"step-{step}.jsonl") for step in (0, 4))
    assert [(r.id, r.beliefs) for r in last] == [(r.id, r.beliefs) for r in expected]
    assert logprobs(last) == pytest.approx(logprobs(expected), abs=1e-5)
    assert logprobs(last).sum() != pytest.approx(logprobs(first).sum(), abs=1e-3)
    slope, _ = line_through([record.beliefs or () for record in expected])
    for report in reports(run):
        assert logged(report["log"], "eval_on_policy/slope")[4] == pytest.approx(slope)


@pytest.mark.parametrize(
    ("run", "error"), [("wrong-base", "does not load"), ("bad-outcome", "not an outcome")]
)
def test_a_fault_on_one_rank_stops_both(reports, run, error):
    assert [error in report["error"] for report in reports(run)] == [True, True]
