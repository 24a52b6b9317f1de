"""The reward functions and the callback on two CPU ranks, under real DDP and real ZeRO-3."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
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
pytestmark = pytest.mark.extended


def runs(*names):
    """The test's `run` parameter: LAUNCH-TRAINER[-TWIST], as the worker reads it."""
    needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="no DeepSpeed")
    params = [pytest.param(run, marks=needs_deepspeed if "zero3" in run else ()) for run in names]
    return pytest.mark.parametrize("run", params)


def baseline_of(run):
    launch, kind, *twist = run.split("-", 2)
    return f"{launch}-{kind}" if twist in ([], ["resumed"], ["bad-outcome"]) else f"{launch}-{kind}-plain"


@pytest.fixture(scope="module")
def output(request, tmp_path_factory):
    """One pair of processes does all the selected tests' runs, as starting costs more than they do."""
    tests = [item for item in request.session.items if item.path == request.path]
    names = {
        test.callspec.params["run"] for test in tests if find_spec("deepspeed") or "zero3" not in test.name
    }
    names |= set(map(baseline_of, names))
    output = tmp_path_factory.mktemp("ranks")
    save_forecaster(output / "model")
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
    command = [sys.executable, "-m", "tests.distributed.other_trainers_worker", output, *names]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            process = subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": rank, "LOCAL_RANK": rank})
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(timeout=900) for process in ranks] == [0, 0]
    return output


def reports(output, run):
    return [json.loads((output / f"{run}.rank{rank}.json").read_text()) for rank in "01"]


def saved_weights(folder):
    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


@runs("ddp-grpo", "ddp-rloo", "zero3-grpo", "zero3-rloo")
def test_rewards_come_from_one_fit_on_both_ranks_completions(output, run):
    first, second = reports(output, run)
    batches = [
        ours | {name: ours[name] + theirs[name] for name in ("stated", "outcome")}
        for ours, theirs in zip(first["batches"], second["batches"], strict=True)
    ]
    assert first["batches"][0]["stated"] != second["batches"][0]["stated"]
    slope, _ = line_through(check_rewards(batches, WINDOW)[-WINDOW:])
    assert logged(first["log"], "martingale/slope")[4] == pytest.approx(slope, abs=1e-6)


@runs("ddp-grpo-resumed", "zero3-grpo-resumed")
def test_both_ranks_resume_with_the_window(output, run):
    for resumed, unbroken in zip(reports(output, run), reports(output, baseline_of(run)), strict=True):
        assert json.dumps(resumed["batches"]) == json.dumps(unbroken["batches"][2:])  # NaN equals itself here


SAMPLED = [
    f"{launch}-{kind}"
    for launch in ("ddp", "zero3")
    for kind in ("sft-evaluated", "packed-evaluated", "sft-adapter")
]


@runs(
    *SAMPLED, "ddp-sft-one-question", "zero3-sft-one-question", "ddp-grpo-evaluated", "zero3-grpo-evaluated"
)
def test_evaluation_changes_no_weight_and_leaves_the_model_sharded(output, run):
    plain, is_zero3 = baseline_of(run), run.startswith("zero3")
    assert largest_gap(saved_weights(output / run), saved_weights(output / plain)) == 0
    for report, without in zip(reports(output, run), reports(output, plain), strict=True):
        assert list(logged(report["log"], "eval_on_policy/dropped_share")) == [0, 2, 4]
        assert logged(report["log"], "grad_norm") == logged(without["log"], "grad_norm")
        assert min(logged(report["log"], "grad_norm").values()) > 0
        assert report["wrapper"] == ("DeepSpeedEngine" if is_zero3 else "DistributedDataParallel")
        assert max(report["held"]) == pytest.approx(0.5 if is_zero3 else 1, abs=0.02)


@runs(*SAMPLED)
def test_two_ranks_sample_what_one_process_does_from_the_saved_model(output, run, tmp_path):
    folder = output / run
    model, adapter = (output / "model", folder) if "sft" in run else (folder, None)
    expected = sampled_afresh(model, tmp_path / "afresh.jsonl", adapter)
    first, last = (read_records(folder / "kept" / f"step-{step}.jsonl") for step in (0, 4))
    assert [(r.id, r.beliefs) for r in last] == [(r.id, r.beliefs) for r in expected]
    assert logprobs(last) == pytest.approx(logprobs(expected), abs=1e-5)
    assert logprobs(last).sum() != pytest.approx(logprobs(first).sum(), abs=1e-3)
    slope, _ = line_through([record.beliefs or () for record in expected])
    for report in reports(output, run):
        assert logged(report["log"], "eval_on_policy/slope")[4] == pytest.approx(slope)


@runs("ddp-sft-wrong-base", "ddp-grpo-bad-outcome", "zero3-sft-wrong-base", "zero3-grpo-bad-outcome")
def test_a_fault_on_one_rank_stops_both(output, run):
    error = "does not load" if "wrong-base" in run else "not an outcome"
    assert [error in report["error"] for report in reports(output, run)] == [True, True]
