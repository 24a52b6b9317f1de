"""`martingale init`"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from transformers import Qwen2Config, Qwen3Config

from martingale_trl.cli.main import main
from martingale_trl.data.config_file import read_config, read_yaml
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.setup.starter import StarterSettings, write_starter
from tests.runs.tiny_run import ROOT
from tests.training.forecaster import save_forecaster


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize(
    ("flags", "shipped", "extras"),
    [
        ("--gpus 0", "cpu", []),
        ("--gpus 1", "single_gpu", ["vllm"]),
        ("--gpus 8 --strategy ddp", "multi_gpu", ["vllm"]),
        ("--gpus 8 --strategy zero2", "zero2", ["vllm", "deepspeed"]),
        ("--gpus 8", "zero3", ["vllm", "deepspeed"]),
        ("--gpus 8 --strategy fsdp2", "fsdp2", ["vllm"]),
        ("--gpus 8 --strategy zero3_offload", "zero3_offload", ["vllm", "deepspeed"]),
    ],
)
def test_the_accelerate_config_is_the_shipped_one(capsys, flags, shipped, extras):
    main(["init", *flags.split(), "--model", "./m", "--json"])
    files = ["run.yaml", "accelerate.yaml", "example_questions.jsonl"]
    assert json.loads(capsys.readouterr().out) == {"files": files, "extras": extras, "fits": None}
    assert read_yaml("accelerate.yaml") == read_yaml(ROOT / f"accelerate_configs/{shipped}.yaml")


@pytest.mark.parametrize(
    ("flags", "online"),
    [("--gpus 8", True), ("--gpus 8 --offline", False), ("--gpus 0", False), ("--gpus 0 --online", True)],
)
def test_a_real_run_is_online_unless_told_otherwise(flags, online):
    main(["init", *flags.split(), "--model", "./m"])
    assert read_config("run.yaml", RunConfig).online is online


def test_the_strategy_is_read_from_deepspeeds_own_file_too(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert Launch.read("accelerate_configs/zero3_lora.yaml").strategy == "zero3"


@pytest.mark.parametrize(
    ("heads", "gpus", "sampling_gpus"),
    [(32, 1, 1), (32, 3, 2), (64, 8, 8), (28, 8, 4), (9, 8, 1), (None, 16, 8)],
)
def test_vllm_gets_a_number_of_gpus_that_divides_the_heads(caplog, heads, gpus, sampling_gpus):
    if heads:
        widths = {"hidden_size": heads * 8, "num_hidden_layers": 1, "num_key_value_heads": 1}
        Qwen2Config(num_attention_heads=heads, **widths).save_pretrained("m")
    main(["init", "--gpus", str(gpus), "--nodes", "1", "--model", "./m"])
    engine = read_config("run.yaml", RunConfig).policy.backend_options["engine_args"]
    assert engine["tensor_parallel_size"] == sampling_gpus
    assert read_yaml("accelerate.yaml")["num_processes"] == gpus
    assert ("is a guess" in caplog.text) == (heads is None)


def test_a_dry_run_refuses_a_number_that_does_not(tmp_path, capsys, calls, monkeypatch):
    monkeypatch.setattr("martingale_trl.backends.vllm_backend.require_extra", lambda *_, **__: None)
    main(["init", "--gpus", "8", "--model", save_forecaster(tmp_path / "model")])
    uneven = "policy.backend_options.engine_args.tensor_parallel_size=3"
    with pytest.raises(SystemExit, match="1"):
        main(["run", "run.yaml", "--dry_run", "--set", uneven])
    assert "does not divide the 4 attention heads" in capsys.readouterr().err


@pytest.mark.parametrize(("gpus", "flags"), [(0, []), (8, ["--offline"]), (24, ["--thinking"])])
def test_the_commands_that_it_suggests_pass(tmp_path, capsys, calls, gpus, flags):
    main(["init", "--gpus", str(gpus), *flags, "--model", save_forecaster(tmp_path / "model")])
    *checks, _ = [line.split()[1:] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    without_vllm = ["--set", "policy=null", "--set", "policy={}"]  # It has no build for a CPU.
    for command in checks:
        main(command + without_vllm * (command[0] == "run"))
    printed = capsys.readouterr().out
    assert "All checks passed" in printed
    assert ("zero3" in printed) == bool(gpus)


@pytest.mark.parametrize(("gpus", "memory", "fits"), [(16, 80, True), (2, 24, False)])
def test_it_says_whether_qwen3_32b_fits(capsys, caplog, gpus, memory, fits):
    widths = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
    Qwen3Config(**widths, num_attention_heads=64, num_key_value_heads=8).save_pretrained("m")
    hardware = ["--gpus", str(gpus), "--gpu_memory", str(memory)]
    main(["init", *hardware, "--model", "./m", "--thinking", "--online", "--json"])
    assert json.loads(capsys.readouterr().out)["fits"] is fits
    assert ("The sampler needs more GPUs" in caplog.text) is not fits


@pytest.fixture
def submit(tmp_path):
    """Runs job.slurm for three nodes, among stand-ins that log their arguments."""
    main(["init", "--gpus", "24", "--model", "./my $model's"])

    def submit(**changed):
        log = f'printf "%s|" "$(basename "$0")" "$@" >> {tmp_path}/log; echo >> {tmp_path}/log'
        stand_ins = {
            "scontrol": "printf '%s\\n' a b c",
            "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
            "vllm": "touch ready",
            "curl": "sleep 0.2; test -e ready",
            "martingale": 'test -n "$VLLM_API_KEY"',
            "python": f'exec {sys.executable} "$@"',
        }
        for name, body in (stand_ins | changed).items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{log}\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "[a-c]", "SLURM_JOB_ID": "7"}
        code = subprocess.run(["bash", "job.slurm", "--set", "rounds=9"], env=env, timeout=30).returncode
        lines = [line.split("|")[:-1] for line in (tmp_path / "log").read_text().splitlines()]
        return code, {words[0]: words[1:] for words in lines if words}

    return submit


@pytest.mark.slow
def test_the_last_node_serves_and_the_others_train(submit):
    code, called = submit()
    launch = read_yaml("accelerate.yaml")
    assert (code, launch["num_machines"], launch["num_processes"]) == (0, 2, 16)
    assert ("--nodelist=c" in called["srun"], called["vllm"][1]) == (True, "./my $model's")
    config = read_config("run.yaml", RunConfig, called["martingale"][3::2])
    assert (config.policy.base_url, config.rounds) == ("http://c:20007/v1", 9)
    assert (config.policy.backend, config.vllm_mode) == ("vllm_server", "server")


@pytest.mark.slow
def test_the_job_fails_with_its_server_and_is_requeued_at_its_time_limit(submit):
    code, called = submit(vllm="exit 1")
    assert (code, "martingale" in called) == (1, False)
    _, called = submit(martingale=f"sleep 0.2; kill -{signal.SIGUSR1} $PPID")
    assert called["scontrol"] == ["requeue", "7"]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(min_size=1))
@example('a: "b" # {{ gpus }}\nrounds: 9 \\ 😀')
def test_any_name_stays_text(monkeypatch, name):
    monkeypatch.setattr(
        "martingale_trl.runs.setup.starter._warn_of_unusable", lambda *_: None
    )  # It may ask the Hub.
    files = write_starter(StarterSettings(gpus=0, model=name, questions=name)).files
    config = read_config("run.yaml", RunConfig)
    assert (config.model, config.questions.file) == (name, name)
    for file in files:
        Path(file).unlink()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 0", "already has accelerate.yaml"),
        ("--gpus -1", "0 for a CPU"),
        ("--gpus 12 --nodes 5", "spread evenly"),
        ("--gpus 0 --nodes 2", "spread evenly"),
        ("--gpus 0 --strategy zero3", "needs GPUs"),
        ("--gpus 0 --online --offline", "not both"),
    ],
)
def test_a_refusal_writes_nothing(capsys, flags, message):
    Path("accelerate.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        main(["init", *flags.split()])
    assert message in capsys.readouterr().err
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("accelerate.yaml", "mine")]


@pytest.mark.parametrize(("rows", "message"), [(None, "q.csv"), (20, "a run needs 10 or more")])
def test_questions_that_a_run_would_refuse_get_a_warning(caplog, rows, message):
    if rows:
        Path("q.csv").write_text("question\n" + "".join(f"Q{number}?\n" for number in range(rows)))
    main(["init", "--gpus", "0", "--questions", "q.csv"])
    assert message in caplog.text
