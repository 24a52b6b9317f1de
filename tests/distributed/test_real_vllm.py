"""Online training with the default objective against a real vLLM. Run with `-m vllm`."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
import torch
from transformers import TrainerCallback

from martingale_trl import MartingaleError
from martingale_trl.runs.storage.folder import read_json
from martingale_trl.training.checkpoints import is_complete
from martingale_trl.training.recipe import build_trainer, recipe_from
from tests.backends.real_server import ENGINE_ARGS, VLLM_SHAPE, serving_vllm
from tests.runs.test_machines import two_machines  # noqa: F401
from tests.runs.tiny_run import run, without_children, write_questions
from tests.training.forecaster import logged
from tests.training.guided_model import PROMPT, save_chatty_model
from tests.training.helpers import largest_gap, saved_weights, trained_weights

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).parents[2]
SHAPE = VLLM_SHAPE | {"initializer_range": 0.05}
CONTEXT = 1024
TRAINING = {"use_peft": True, "lora_r": 32, "lora_target_modules": "all-linear", "lora_dropout": 0.0}
TRAINING |= {"optim": "sgd", "learning_rate": 0.05, "bf16": False, "teacher_min_auc": 0}
TRAINING |= {"per_device_train_batch_size": 1, "logging_steps": 1, "save_steps": 1, "disable_tqdm": True}


class Server:
    def __init__(self, folder):
        self.folder, self.url, self._running = folder, None, ExitStack()

    def start(self):
        port = self.url and urlsplit(self.url).port
        serving = serving_vllm(
            self.folder / "model",
            self.folder / "server.log",
            f"--max-model-len={CONTEXT}",
            port=port,
            kills=True,
        )
        self.url = self._running.enter_context(serving)

    def kill(self):
        self._running.close()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A recipe that names no sampler."""
    folder = tmp_path_factory.mktemp("vllm")
    questions = write_questions(folder / "questions.jsonl", 4, evidence_for="Wet.")
    recipe = {"model_name_or_path": save_chatty_model(folder / "model", **SHAPE), "dataset_name": questions}
    recipe |= {"max_completion_length": 4, "prompt_settings": PROMPT, "max_steps": 6, "use_cpu": True}
    return TRAINING | recipe


@pytest.fixture(scope="module")
def vllm(alone):
    (server := Server(Path(alone["model_name_or_path"]).parent)).start()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def recipe(alone, vllm):
    served = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": vllm.url}
    return alone | served | {"sampler": {"model": "m", "backend_options": {"max_retries": 1}}}


def trained(recipe, folder, resume=None, callback=None):
    trainer = build_trainer(recipe_from(recipe | {"output_dir": str(folder)}, "the test", online=True))
    if callback:
        trainer.add_callback(callback)
    trainer.train(resume)
    return trainer


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    return trained(recipe, tmp_path_factory.mktemp("whole"))


def training_log(folder):
    return json.loads((folder / "trainer_state.json").read_text())["log_history"]


def assert_agrees(log, steps):
    gaps = logged(log, "logprob_gap")
    print("log-prob gaps", gaps)
    assert len(gaps) == steps
    assert max(gaps.values()) < 1e-3


def test_adapters_are_handed_over_and_unloaded_and_log_probs_agree(whole, vllm):
    assert_agrees(whole.state.log_history, 6)
    # The trainer has moved on from the weights that sampled, by far more than that gap.
    assert max(abs(x - 1) for x in logged(whole.state.log_history, "importance").values()) > 5e-3
    with urlopen(f"{vllm.url}/models") as listing:
        assert sum(bool(model["parent"]) for model in json.load(listing)["data"]) == 3


def test_a_wrong_base_model_is_caught(recipe, tmp_path):
    other = save_chatty_model(tmp_path / "other", seed=1, **SHAPE)
    with pytest.raises(MartingaleError, match=r"did not come from the policy.*after 0 steps"):
        trained(recipe | {"model_name_or_path": other}, tmp_path / "out")


def test_a_killed_trainer_resumes_to_the_same_weights(recipe, whole, tmp_path):
    (tmp_path / "online.yaml").write_text(json.dumps(recipe | {"output_dir": str(tmp_path / "out")}))
    with subprocess.Popen(
        [sys.executable, "recipes/online.py", "--config", tmp_path / "online.yaml"], cwd=ROOT
    ) as process:
        while not is_complete(tmp_path / "out/checkpoint-3"):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "out/checkpoint-6").exists()
    resumed = trained(recipe, tmp_path / "out", resume=True)
    assert largest_gap(trained_weights(resumed.model), trained_weights(whole.model)) < 1e-5


def test_a_killed_server_stops_the_trainer_which_resumes_to_the_same_weights(recipe, whole, vllm, tmp_path):
    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                vllm.kill()

    with pytest.raises(MartingaleError, match="The last good checkpoint is"):
        trained(recipe, tmp_path, callback=Kill())
    with ThreadPoolExecutor() as pool:  # The trainer waits for it.
        starting = pool.submit(vllm.start)
        resumed = trained(recipe, tmp_path, resume=True)
        starting.result()
    assert largest_gap(trained_weights(resumed.model), trained_weights(whole.model)) < 1e-5


def test_an_online_run_finishes_on_two_launchers(recipe, vllm, two_machines, tmp_path, monkeypatch):  # noqa: F811
    without_children(monkeypatch)
    questions = write_questions(tmp_path / "questions.jsonl", 60, evidence_for="Wet.")
    settings = {
        "model": recipe["model_name_or_path"],
        "online": True,
        "rounds": 2,
        "select_by": "last",
        "questions": {"file": questions},
        "prompt": PROMPT,
        "policy": {"backend": "vllm_server", "base_url": vllm.url, "served_model_name": "m"},
        "sampling": {"max_new_tokens": 4},
        "rollouts": {"max_questions": 6},
        "branches": ["own"],
        "accelerate_config": two_machines["accelerate_config"],
        "training": TRAINING | {"use_cpu": True},
    }
    run(tmp_path / "run", settings)
    for stage in ("round-1/training", "round-2/training"):
        assert_agrees(log := training_log(tmp_path / "run" / stage), 3)
        assert abs(logged(log, "importance")[3] - 1) > 1e-4  # It sampled ahead.
        assert read_json(tmp_path / "run/receipt.json")["stages"][stage]["processes"] == 2


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM in the trainer's own environment")
def test_two_ranks_share_one_colocated_engine(alone, tmp_path):
    engine = {"backend_options": {"engine_args": ENGINE_ARGS | {"max_model_len": CONTEXT}}}
    recipe = alone | {
        "use_vllm": True,
        "sampler": engine,
        "max_steps": 3,
        "output_dir": str(tmp_path / "out"),
    }
    (tmp_path / "online.yaml").write_text(json.dumps(recipe | {"use_cpu": torch.cuda.device_count() < 2}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    command = [sys.executable, "-m", *launcher, "recipes/online.py", "--config", tmp_path / "online.yaml"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert_agrees(training_log(tmp_path / "out/checkpoint-3"), 3)
    assert (
        max(w.abs().max() for name, w in saved_weights(tmp_path / "out").items() if "lora_B" in name) > 1e-3
    )
