"""The online trainer with a server that samples ahead, and its set-up of a colocated vLLM."""

import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock, PropertyMock, call, patch

import pytest
import torch
from transformers import AutoConfig, TrainerCallback

from martingale_trl import MartingaleError, OnlineMartingaleConfig
from martingale_trl.backends.vllm_backend import VLLMBackend
from martingale_trl.training import sampler_checks
from martingale_trl.training.sampling_ahead import IdleClock
from tests.backends.fake_server import failure
from tests.training import old_defaults
from tests.training.forecaster import logged
from tests.training.guided_model import QUESTIONS, online_trainer, save_chatty_model, save_numerate_model
from tests.training.helpers import largest_gap, lora, trained_weights
from tests.training.test_resuming import made_by_0_2_0  # noqa: F401
from tests.training.vllm_stand_in import serve_as_vllm


@pytest.fixture
def served(tmp_path, server):
    """Generation batches of 2 questions and 1, in 2 steps and 1."""
    model = save_numerate_model(tmp_path / "model")
    small = {"questions": QUESTIONS[:3], "per_device_train_batch_size": 1, "steps_per_generation": 2}
    return serve_as_vllm(server, model) | small | {"model": model, "max_steps": 6, "learning_rate": 0.02}


def trained(folder, resume=None, **settings):
    trainer = online_trainer(folder, **settings)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(("sample_ahead", "writers"), [(None, [0, 0, 2, 3]), (False, [0, 2, 3, 5])])
def test_a_batch_comes_from_the_weights_that_began_the_batch_before(tmp_path, served, sample_ahead, writers):
    weights, batches = [], []

    class Watch(TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            weights.append(trained_weights(model))

    trainer = online_trainer(tmp_path / "out", **served, sample_ahead=sample_ahead, callbacks=[Watch()])
    note = trainer._note
    trainer._note = lambda records, drops: batches.append(records) or note(records, drops)
    trainer.train()

    def gap(record, step):
        trainer.model.load_state_dict(weights[step], strict=False)
        ids = torch.tensor(record.prompt_ids + record.completion_ids)
        logits = trainer.model(ids[None, :-1]).logits[0, len(record.prompt_ids) - 1 :]
        logps = (logits / record.temperature).log_softmax(-1).gather(1, ids[-len(logits) :, None])[:, 0]
        return ((logps - torch.tensor(record.logprobs)) * torch.tensor(record.sampled_mask)).abs().max()

    assert [[step for step in range(6) if gap(each[0], step) < 1e-4] for each in batches] == [
        [w] for w in writers
    ]
    log = trainer.state.log_history
    assert list(logged(log, "logprob_gap").values()) == pytest.approx([0] * 4, abs=1e-4)
    assert (abs(logged(log, "importance")[3] - 1) < 1e-4) == (sample_ahead is False)
    assert all(0 < log[-1][f"idle/{side}"] < 1 for side in ("sampler", "trainer"))
    assert not list((tmp_path / "out").glob("_adapter-*"))


def test_the_weights_do_not_depend_on_which_side_is_faster_nor_on_a_resume(tmp_path, served, server):
    respond, first_step_ended, second_batch_began = server.respond, threading.Event(), threading.Event()

    class Meet(TrainerCallback):
        def on_step_end(self, *_, **__):
            assert second_batch_began.wait(60)
            first_step_ended.set()

    def hold_the_second_batch(body):
        if "lora_path" in body and len(server.models) == 2:
            second_batch_began.set()
            first_step_ended.wait(60)
        return respond(body)

    server.respond = hold_the_second_batch
    whole = trained_weights(trained(tmp_path / "whole", **served, callbacks=[Meet()]).model)
    # It ends where nothing is under way, so only the checkpoint can hold the next batch's adapter.
    trained(tmp_path / "out", **served | {"max_steps": 3, "save_strategy": "steps", "save_steps": 2})
    (left := tmp_path / "out/_adapter-of-a-killed-run").mkdir()
    for step in (2, 3):
        resumed = trained(tmp_path / "out", tmp_path / f"out/checkpoint-{step}", **served)
        assert largest_gap(whole, trained_weights(resumed.model)) == 0
    assert not left.exists()
    in_place = served | {"use_vllm": False, "vllm_mode": "colocate", "sampler": None}
    with pytest.raises(MartingaleError, match="needs a vLLM server"):
        trained(tmp_path / "out", True, **in_place)


def test_a_checkpoint_of_0_2_0_resumes_on_a_server_without_lag(made_by_0_2_0, tmp_path, server):  # noqa: F811
    served = serve_as_vllm(server, save_numerate_model(tmp_path / "model"))
    served["sampler"]["backend_options"] = {"max_retries": 0}
    trainer = old_defaults.trainer(True, made_by_0_2_0 / "online", **served)
    assert trainer.args.sample_ahead
    server.respond = lambda _: failure(503, "down")  # Its traces would be long.
    with pytest.raises(MartingaleError, match="down"):
        trainer.train(True)
    assert (trainer.args.sample_ahead, trainer.state.global_step) == (False, 1)


def test_a_served_teacher_is_the_model_without_its_adapter(tmp_path, server):
    model = save_chatty_model(tmp_path / "model")
    settings = {"model": model, "objectives": None, "teacher_min_auc": 0, "max_steps": 2}
    settings |= {"questions": [{"question": "Rain?", "evidence_for": "Wet."}]}
    own, served = (
        trained(
            tmp_path / "out", **settings, **sampler, peft_config=lora(init_lora_weights=False, lora_alpha=0.5)
        )
        for sampler in ({}, serve_as_vllm(server, model))
    )
    [ours], [theirs] = own._buffer.targets.values(), served._buffer.targets.values()
    assert [theirs[c].chances[0] for c in ours] == pytest.approx(
        [t.chances[0] for t in ours.values()], abs=1e-5
    )
    assert served.args.sample_ahead
    assert max(logged(served.state.log_history, "logprob_gap").values()) < 1e-4


def test_a_server_with_another_base_model_stops_the_first_step(tmp_path, served, server):
    serve_as_vllm(server, save_numerate_model(tmp_path / "other", seed=1))
    with pytest.raises(MartingaleError, match=r"did not come from the policy.*after 0 steps"):
        trained(tmp_path / "out", **served)


def test_a_server_that_applies_a_sliver_of_the_adapter_is_caught_far_below_the_limit(
    tmp_path, served, server
):
    def respond(body, usual=server.respond):
        reply = usual(body)
        if (adapted := server.models.get(body.get("lora_name"))) is not None:
            for weight, base in zip(adapted.parameters(), server.models["m"].parameters(), strict=True):
                weight.data = base.data.lerp(weight.data, 0.05)
        return reply

    server.respond = respond
    wide = {"questions": QUESTIONS, "per_device_train_batch_size": 4, "steps_per_generation": 1}
    with pytest.raises(MartingaleError, match=r"came from the base model.*after 2 steps"):
        trained(tmp_path / "out", **served | wide, max_logprob_gap=100)


def test_one_lost_call_stops_the_training_and_drops_no_row(tmp_path, served, server):
    respond, faults = server.respond, [failure(503, "down")]
    server.respond = lambda body: faults.pop() if faults and body.get("stop") else respond(body)
    served["sampler"] |= {"backend_options": {"max_retries": 0}}
    with pytest.raises(MartingaleError, match=r"the sampler failed .*down.*Training stopped"):
        trained(tmp_path / "out", **served)


def test_a_servers_flags_are_tested_before_any_weights_load(tmp_path, served, server):
    serve_as_vllm(server, served["model"], is_processed=False)
    (tmp_path / "model/model.safetensors").rename(tmp_path / "elsewhere")
    with pytest.raises(MartingaleError, match="--logprobs-mode processed_logprobs"):
        online_trainer(tmp_path / "out", **served)


def test_idle_shares_are_those_of_the_clock(monkeypatch):
    now = SimpleNamespace(time=5.0)
    monkeypatch.setattr(
        "martingale_trl.training.sampling_ahead.time", SimpleNamespace(perf_counter=lambda: now.time)
    )
    clock = IdleClock()
    with clock.sampling():
        now.time += 3
        with clock.waiting(), clock.sampling():  # An evaluation beside a batch
            now.time += 1
    now.time += 6
    assert clock.shares() == pytest.approx({"idle/sampler": 0.6, "idle/trainer": 0.1})


@pytest.fixture
def colocated(tmp_path, monkeypatch):
    """The engine's settings for Qwen3-32B, on the last of some ranks with 80 GiB each."""
    widths = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64, "head_dim": 128}
    config = AutoConfig.for_model("qwen3", **widths, num_key_value_heads=8, num_hidden_layers=64)
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(sampler_checks, "gpu_gib", lambda: 80)

    def check(ranks, **settings):
        args = OnlineMartingaleConfig(str(tmp_path / "out"), use_vllm=True, **settings)
        machine = {"world_size": ranks, "process_index": ranks - 1, "device": torch.device("cuda")}
        with patch.multiple(type(args), **{k: PropertyMock(return_value=v) for k, v in machine.items()}):
            sampler, ranks_per_engine = sampler_checks.checked_sampler(str(tmp_path), lora(r=24), None, args)
        return sampler["backend_options"]["engine_args"], ranks_per_engine

    return check


def test_a_colocated_vllm_is_sharded_over_the_ranks_or_refused(colocated):
    engine, ranks_per_engine = colocated(16)
    assert (engine["tensor_parallel_size"], ranks_per_engine, engine["seed"]) == (8, 8, 1)
    assert (engine["distributed_executor_backend"], engine["max_lora_rank"]) == ("external_launcher", 32)
    assert engine["enable_sleep_mode"]
    with pytest.raises(MartingaleError, match=r"needs 61\.0 GiB for weights"):
        colocated(1)
    with pytest.raises(MartingaleError, match="must divide both the 6 rank"):
        colocated(6, vllm_tensor_parallel_size=4)


def test_a_colocated_vllm_sleeps_between_batches_with_its_weights_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", vllm := MagicMock())
    monkeypatch.setattr("martingale_trl.backends.vllm_backend.require_extra", lambda *_, **__: None)
    monkeypatch.setattr("martingale_trl.backends.vllm_backend._ENVIRONMENT", {})
    backend = VLLMBackend(save_numerate_model(tmp_path), engine_args={"enable_sleep_mode": True})
    for _ in range(2):
        with backend.awake():
            pass
    assert vllm.LLM.return_value.method_calls == [call.sleep(level=1), call.wake_up(), call.sleep(level=1)]
