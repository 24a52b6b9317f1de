"""Real DDP, ZeRO and FSDP2 on two ranks against one process. With two GPUs at hand, they run there."""

import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from martingale_trl.training import memory
from tests.backends.fake_server import FakeServer
from tests.distributed.scenarios import (
    ONLINE_SCENARIOS,
    RANKS,
    SCENARIOS,
    TWISTS,
    save_models,
    scenario_trainer,
)
from tests.training.helpers import largest_gap, saved_weights, trained_weights
from tests.training.vllm_stand_in import serve_as_vllm

ROOT = Path(__file__).parents[2]
SHARDED = ("zero3", "fsdp2")
EXACT_RUNS = [*SCENARIOS, "capped:resume", "second-round:resume", "full:resume", "second-round:like-gpu"]
EXACT_RUNS += [*ONLINE_SCENARIOS, "online:resume", "online-ahead:resume"]
EXACT_RUNS += [
    "lora:like-gpu",
    "online:like-gpu",
]  # As at 32B: the head is frozen and has weights of its own.
RUNS = [*EXACT_RUNS, "full:memory", "second-round:bf16", "lora:4bit", "lora:nan"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_models(folder)
    with FakeServer() as server:
        (folder / "url").write_text(serve_as_vllm(server, str(folder / "numerate"))["vllm_server_base_url"])
        yield folder


@pytest.fixture(scope="module")
def one_process(models, tmp_path_factory):
    @cache
    def run(name, twist=None):
        trainer = scenario_trainer(
            name, models, tmp_path_factory.mktemp("one"), ranks=1, **TWISTS.get(twist, {})
        )
        start = trained_weights(trainer.model)
        trainer.train()
        assert largest_gap(start, trained_weights(trainer.model)) > 1e-3
        return trainer

    return run


@pytest.fixture(
    scope="module",
    params=[*(pytest.param(kind, marks=pytest.mark.extended) for kind in ("ddp", "zero2", "fsdp2")), "zero3"],
)
def launched(request, models, tmp_path_factory):
    return request.param, launch(request.param, models, tmp_path_factory.mktemp(request.param), RUNS)


def launch(kind, models, output, runs):
    """One launch does all the runs, as starting costs more than they do."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if kind == "ddp":
        launcher = ["torch.distributed.run", f"--nproc_per_node={RANKS}", "--master_port", port]
        launcher += ["--master_addr", "127.0.0.1"]
    else:
        if kind != "fsdp2":
            pytest.importorskip("deepspeed")
        launcher = ["accelerate.commands.launch", "--config_file", f"accelerate_configs/{kind}.yaml"]
        launcher += [f"--num_processes={RANKS}", "--mixed_precision=no", "--main_process_port", port]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"  # DeepSpeed runs ninja
    if torch.cuda.device_count() < RANKS:
        env |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *launcher, "tests/distributed/worker.py", models, output, *runs]
    with subprocess.Popen(command, cwd=ROOT, env=env) as process:
        try:
            assert process.wait(timeout=900) == 0
        finally:
            process.terminate()  # The launcher passes it on to its ranks.
    return output


def reports(output, run):
    return [json.loads((output / f"{run}.rank{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("run", EXACT_RUNS)
def test_the_saved_weights_are_those_of_one_process(launched, one_process, run):
    _, output = launched
    expected = trained_weights(one_process(run.partition(":")[0]).model)
    assert largest_gap(saved_weights(output / run), expected) < 1e-5
    steps = 8 if run == "cued" else 6  # The critic adds rows of its own.
    assert len(reports(output, run)[0]["held"]) == (4 if "resume" in run else steps)


@pytest.mark.parametrize("run", SCENARIOS)
@pytest.mark.parametrize("metric", ["loss", "kl", "ratio", "num_tokens", "eval_loss", "eval_kl"])
def test_the_logs_are_those_of_one_process(launched, one_process, run, metric):
    if metric == "ratio":  # Only PPO has one.
        metric = {"projection": "start_kl", "cued": "bias_left"}.get(run, metric)
    ours, expected = (
        [entry[metric] for entry in log if metric in entry]
        for log in (reports(launched[1], run)[0]["log"], one_process(run).state.log_history)
    )
    assert len(ours) >= 2
    assert ours == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("run", SCENARIOS)
def test_weights_are_sharded_under_zero3_and_fsdp2(launched, run):
    kind, output = launched
    for report in reports(output, run):
        assert (report["wrapper"], report["stage"]) == {
            "ddp": ("DistributedDataParallel", None),
            "zero2": ("DeepSpeedEngine", 2),
            "zero3": ("DeepSpeedEngine", 3),
            "fsdp2": ("FSDPModule", None),
        }[kind]
        # Until training begins, a new adapter is whole on each rank.
        assert (report["held_at_load"] < 0.6) == (kind == "zero3")
        assert max(report["held"]) == pytest.approx(0.5 if kind in SHARDED else 1, abs=0.01)
    if kind in SHARDED and run.startswith("full"):
        sizes = [sum(map(torch.numel, load_file(f).values())) for f in (output / run).glob("*.safetensors")]
        assert max(sizes) < 0.4 * sum(sizes)


def test_a_non_finite_loss_on_one_rank_stops_both(launched):
    for report in reports(launched[1], "lora:nan"):
        assert "not finite after 1 steps" in report["error"]


def test_bf16_moves_the_adapter_as_fp32_does(launched, models, one_process):
    _, output = launched
    assert reports(output, "second-round:bf16")[0]["dtype"] == "torch.bfloat16"
    start = saved_weights(models / "adapter")
    ours, exact = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start])
        for weights in (saved_weights(output / "second-round:bf16"), saved_weights(output / "second-round"))
    )
    # DeepSpeed saves bf16 weights, whose rounding is near the size of these updates. The gradient's is not.
    assert torch.cosine_similarity(ours, exact, dim=0) > 0.9
    norms = [reports(output, run)[0]["log"][0]["grad_norm"] for run in ("second-round:bf16", "second-round")]
    assert norms[0] == pytest.approx(norms[1], rel=0.03)


def test_qlora_matches_one_process_or_is_refused_where_weights_are_sharded(launched, one_process):
    kind, output = launched
    if kind in SHARDED:
        assert "Use ZeRO-2 or plain DDP" in reports(output, "lora:4bit")[0]["error"]
    else:
        expected = trained_weights(one_process("lora", "4bit").model)
        assert largest_gap(saved_weights(output / "lora:4bit"), expected) < 1e-5


@pytest.mark.extended
def test_offload_matches_one_process_under_adamw(models, one_process, tmp_path):
    """The first time, DeepSpeed compiles its CPU optimiser."""
    scenarios = ("projection", "full")
    launch("zero3_offload", models, tmp_path, [f"{name}:adamw" for name in scenarios])
    for name in scenarios:
        expected = trained_weights(one_process(name, "adamw").model)
        assert largest_gap(saved_weights(tmp_path / f"{name}:adamw"), expected) < 1e-5
        assert reports(tmp_path, f"{name}:adamw")[0]["optimizer"] == "DeepSpeedCPUAdam"


def test_the_memory_plan_is_within_a_fifth_of_each_ranks_tensors(launched, models, monkeypatch):
    kind, output = launched
    if kind == "fsdp2":
        pytest.skip("TensorMemory does not see a storage shrink, which is how FSDP2 frees gathered weights")
    monkeypatch.setattr(memory, "_REDUCE_BUCKET", 5000)
    shape = memory.ModelShape.of(AutoConfig.from_pretrained(models / "wide"), None)
    parts = memory.memory_by_part(memory.Setup(shape, kind, RANKS, 2, 40, False, vocab_chunk_size=100))
    for report in reports(output, "full:memory"):
        print("memory", parts, sum(parts.values()) / report["peak_bytes"])
        assert sum(parts.values()) == pytest.approx(report["peak_bytes"], rel=0.2)
