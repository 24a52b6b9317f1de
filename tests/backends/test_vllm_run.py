"""Two rounds of `martingale run` with a real vLLM, in a child process and as a server. Run with `-m vllm`."""

import json
import os
import subprocess
from urllib.request import urlopen

import pytest
import torch

from martingale_trl.runs.storage.folder import read_json
from tests.backends.real_server import ENGINE_ARGS, VLLM_SHAPE, serving_vllm
from tests.runs.tiny_run import MARTINGALE, tiny_settings, write_config
from tests.training.forecaster import save_forecaster

pytestmark = pytest.mark.vllm


@pytest.fixture
def settings(tmp_path):
    settings = tiny_settings(tmp_path)
    save_forecaster(settings["model"], shrugs=0.02, **VLLM_SHAPE)
    settings["training"]["lora_r"] = 32  # above vLLM's default limit
    few = {"rollouts": {"samples_per_question": 4}, "evaluation": {"samples_per_question": 2}}
    return settings | few | {"select_by": "last"}


def assert_each_round_samples_its_own_weights(folder, settings):
    subprocess.run([*MARTINGALE, "run", write_config(folder / "run.yaml", settings)], check=True)
    first, second = (read_json(folder / f"run/round-{n}/training/logprob_gap.json") for n in (1, 2))
    assert max(first["gap"], second["gap"]) < 1e-3
    assert second["rival_gaps"]["the base model"] > 10 * second["gap"]
    assert read_json(folder / "run/round-2/test/stage.json")["facts"]["policy_calls"] > 0


def test_a_run_with_vllm_in_its_own_child(settings, tmp_path):
    policy = {"backend": "vllm", "batch_size": 32, "backend_options": {"engine_args": ENGINE_ARGS}}
    assert_each_round_samples_its_own_weights(tmp_path, settings | {"policy": policy})


def test_two_tensor_parallel_workers_start_from_the_child_and_give_the_trainers_logprobs(settings, tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    policy = {
        "backend": "vllm",
        "backend_options": {"engine_args": ENGINE_ARGS | {"tensor_parallel_size": 2}},
    }
    one_round = settings | {"policy": policy, "rounds": 1, "train_only": True}
    # On a CPU, vLLM would want a NUMA node for each worker.
    unbound = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    subprocess.run(
        [*MARTINGALE, "run", write_config(tmp_path / "run.yaml", one_round)], check=True, env=unbound
    )
    assert read_json(tmp_path / "run/round-1/training/logprob_gap.json")["gap"] < 1e-3


def test_a_run_against_a_server_loads_each_rounds_adapter(settings, tmp_path):
    with serving_vllm(settings["model"], tmp_path / "server.log") as url:
        policy = {"base_url": url, "served_model_name": "m", "batch_size": 32}
        assert_each_round_samples_its_own_weights(tmp_path, settings | {"policy": policy})
        with urlopen(f"{url}/models") as listing:
            adapters = [model["root"] for model in json.load(listing)["data"] if model["parent"]]
    assert adapters == [str(tmp_path.resolve() / f"run/round-{n}/training/model") for n in (1, 2)]
