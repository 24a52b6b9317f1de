"""On-policy evaluation inside real trainers."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import TrainerCallback, set_seed
from transformers.integrations import rewrite_logs
from trl import SFTConfig, SFTTrainer

from martingale_trl import BrierReward, MartingaleError, MartingaleEvalCallback, measure
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.questions import write_questions
from martingale_trl.data.record_files import read_records
from tests.backends.fake_server import FakeServer, Reply, completion, failure
from tests.chatty import chatty_model, chatty_tokenizer
from tests.training.forecaster import (
    QUESTIONS,
    SAMPLING,
    Listener,
    forecaster,
    logged,
    logprobs,
    rl_trainer,
    sampled_afresh,
    save_forecaster,
    sft_trainer,
)
from tests.training.helpers import largest_gap, lora, make_trainer, trained_weights

SLOPE = "eval_on_policy/slope"


def evaluating(trainer, questions=QUESTIONS, **settings):
    defaults = SAMPLING | {"eval_steps": 2, "samples_per_question": 4, "readout": "self_report"}
    trainer.add_callback(MartingaleEvalCallback(trainer, questions, **defaults | settings))
    return trainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_forecaster(tmp_path_factory.mktemp("forecaster"))


@pytest.fixture
def server():
    with FakeServer() as fake:
        yield fake


@pytest.mark.parametrize(
    "policy", [None, {"backend": "transformers", "backend_options": {"dtype": "float32"}}]
)
def test_each_evaluation_is_a_rollout_of_that_steps_weights(tmp_path, base, policy):
    write_questions(tmp_path / "questions.jsonl", QUESTIONS)
    trainer = sft_trainer(
        tmp_path / "out",
        model=base,
        peft_config=lora(),
        max_steps=3,
        save_strategy="steps",
        save_steps=2,
        learning_rate=0.2,
    )
    trainer.add_callback(listener := Listener())
    evaluating(trainer, tmp_path / "questions.jsonl", policy=policy, records_dir=tmp_path / "kept").train()

    slopes = logged(trainer.state.log_history, SLOPE)
    assert list(slopes) == [0, 2, 3]
    assert logged(map(rewrite_logs_but_step, listener.heard), "eval/on_policy/slope") == slopes
    sums = set()
    for step in slopes:
        adapter = tmp_path / "out" / f"checkpoint-{step}" if step else None
        expected = sampled_afresh(base, tmp_path / f"{step}.jsonl", adapter)
        kept = read_records(tmp_path / "kept" / f"step-{step}.jsonl")
        assert logprobs(kept) == pytest.approx(logprobs(expected), abs=1e-5)
        prior, posterior = np.array([record.beliefs for record in expected if record.beliefs]).T
        assert slopes[step] == pytest.approx(np.polyfit(prior, posterior - prior, 1)[0])
        assert logged(trainer.state.log_history, "eval_on_policy/n_dropped")[step] == 36 - len(prior)
        sums.add(logprobs(kept).sum().round(2))
    assert len(sums) == 3
    assert not list((tmp_path / "out").glob("_*"))


def test_by_default_it_holds_conversations_and_logs_their_figures(tmp_path):
    tokenizer = chatty_tokenizer()
    model, texts = chatty_model(tokenizer), Dataset.from_dict({"text": ["Some rain."] * 2})
    args = SFTConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, save_strategy="no", report_to="none")
    trainer = SFTTrainer(model, args, train_dataset=texts, processing_class=tokenizer)
    passages = {"evidence_for": "Clouds.", "evidence_against": "Sun."}
    questions = [{"question": f"Rain {n}?", "outcome": n % 2, **passages} for n in range(4)]
    settings = {"max_new_tokens": 1, "swap_options": False}
    expected = measure(model, questions, tokenizer=tokenizer, **settings).score
    trainer.add_callback(MartingaleEvalCallback(trainer, questions, eval_steps=1, **settings))
    trainer.train()
    for name in ("anchoring", "sway", "chat_anchoring", "evidence_gap", "hold_rate", "update_rate"):
        found = logged(trainer.state.log_history, f"eval_on_policy/{name}")[0]
        assert found == pytest.approx(getattr(expected, name), abs=1e-4)


def rewrite_logs_but_step(entry):
    """The names that W&B and TensorBoard show."""
    return rewrite_logs(entry) | {"step": entry["step"]}


def with_dropout():
    return forecaster(attention_dropout=0.3)


TRAINERS = {
    "sft": lambda folder: sft_trainer(
        folder,
        model=with_dropout(),
        peft_config=lora(lora_dropout=0.3),
        activation_checkpointing_kwargs={"every_n_layers": 2, "use_reentrant": False},
    ),
    "grpo": lambda folder: rl_trainer("grpo", folder, BrierReward(), model=with_dropout(), logging_steps=4),
    "packed": lambda folder: make_trainer(
        folder,
        model=with_dropout()[0],
        activation_checkpointing=True,
        disable_dropout=False,
        per_device_train_batch_size=2,
    ),
}


def left_behind(trainer):
    return {
        "random": (random.random(), np.random.random(), torch.rand(1).item()),
        "modules": [
            (m.training, getattr(m, "gradient_checkpointing", None)) for m in trainer.model.modules()
        ],
        "attention": trainer.model.config._attn_implementation,
        "log": [
            {name: value for name, value in entry.items() if "time" not in name and "second" not in name}
            for entry in trainer.state.log_history
            if "eval_on_policy/runtime" not in entry
        ],
    }


@pytest.mark.parametrize("kind", TRAINERS)
def test_training_is_the_same_with_it_and_without(tmp_path, kind, monkeypatch):
    generate = TransformersBackend.generate

    def and_reseed(*args):
        set_seed(1)  # as vLLM does when it starts
        return generate(*args)

    monkeypatch.setattr(TransformersBackend, "generate", and_reseed)
    results = []
    for attach in (lambda trainer: trainer, evaluating):
        trainer = attach(TRAINERS[kind](tmp_path))
        start = trained_weights(trainer.model)
        trainer.train()
        results.append((trained_weights(trainer.model), left_behind(trainer)))
    (plain, expected), (evaluated, found) = results
    assert list(logged(trainer.state.log_history, "eval_on_policy/dropped_share")) == [0, 2, 4]
    assert largest_gap(plain, start) > 1e-4
    assert largest_gap(plain, evaluated) == 0
    assert found == expected


def test_a_policy_that_turns_unreadable_has_no_slope(tmp_path, caplog):
    trainer = sft_trainer(tmp_path, reply="Who knows.", optim="adamw_torch", learning_rate=0.05, max_steps=20)
    evaluating(trainer, eval_steps=20, records_dir=tmp_path / "kept").train()
    first, last = (entry for entry in trainer.state.log_history if "eval_on_policy/runtime" in entry)
    assert first[SLOPE] > 0.1
    assert {
        name.partition("/")[2]: value for name, value in last.items() if name.endswith(("ed", "share", "ies"))
    } == {
        "n_trajectories": 0,
        "n_dropped": 36,
        "dropped_share": 1,
    }
    assert SLOPE not in last
    assert "step 20: of 36 rollouts, 36 rows dropped" in caplog.text
    assert len(read_records(tmp_path / "kept" / "step-20.jsonl")) == 36


def test_a_server_is_handed_each_new_adapter(tmp_path, base, server):
    loaded = {}

    def respond(body):
        if "lora_path" in body:
            loaded[body["lora_name"]] = load_file(Path(body["lora_path"]) / "adapter_model.safetensors")
            return Reply("Success")
        assert body["model"] == list(loaded)[-1]
        prior = 0.2 + len(body["messages"][0]["content"]) % 3 / 5
        return completion(f"P = {prior:.2f}\nP = {prior * (1 + len(loaded) / 10):.3f}")

    server.owner, server.respond = "vllm", respond
    trainer = sft_trainer(tmp_path, model=base, peft_config=lora())
    evaluating(trainer, policy={"base_url": server.url, "model": "m"}, samples_per_question=1).train()
    assert logged(trainer.state.log_history, SLOPE) == pytest.approx({0: 0.1, 2: 0.2, 4: 0.3})
    assert largest_gap(list(loaded.values())[-1], get_peft_model_state_dict(trainer.model)) == 0


def judge_by_last_digit(body):
    digit = body["messages"][0]["content"].split("Rain on day ")[1][0]
    is_half = "cut here" in body["messages"][0]["content"]
    return completion(f"Final answer: P = {int(digit) / (10 if is_half else 20)}")


def test_callbacks_with_other_readouts_log_side_by_side(tmp_path, server):
    server.respond = judge_by_last_digit
    rows = Dataset.from_list([{"question": question.text} for question in QUESTIONS])
    trainer = sft_trainer(tmp_path, max_steps=1)
    once = {"eval_on_start": False, "samples_per_question": 1}
    evaluating(
        trainer, rows, name="judged", readout="judge", judge={"model": "m", "base_url": server.url}, **once
    )
    evaluating(trainer, name="probed", readout="probe", records_dir=tmp_path / "probed", **once).train()
    assert logged(trainer.state.log_history, "eval_judged/slope") == pytest.approx({1: -0.5})
    # This model answers the probe with a probability, and never with yes or no.
    assert {r.drop_cause for r in read_records(tmp_path / "probed" / "step-1.jsonl")} == {
        "probe not answered"
    }


def test_a_failure_saves_a_checkpoint_from_which_the_run_goes_on(tmp_path, server):
    def trainer():
        judge = {"model": "m", "base_url": server.url}
        return evaluating(sft_trainer(tmp_path), readout="judge", judge=judge, samples_per_question=1)

    class Revoke(TrainerCallback):
        def on_step_begin(self, *_, **__):
            server.respond = lambda _: failure(401, "bad key")

    server.respond = judge_by_last_digit
    broken = trainer()
    broken.add_callback(Revoke())
    with pytest.raises(MartingaleError, match=r"step 2 failed.*resume from checkpoint-2"):
        broken.train()
    server.respond = judge_by_last_digit
    resumed = trainer()
    resumed.train(True)
    assert [entry["step"] for entry in resumed.state.log_history if SLOPE in entry] == [0, 2, 4]


def test_a_resumed_run_repeats_no_evaluation(tmp_path):
    evaluating(sft_trainer(tmp_path, max_steps=2, save_strategy="steps")).train()
    resumed = evaluating(sft_trainer(tmp_path))
    resumed.train(True)
    assert [entry["step"] for entry in resumed.state.log_history if SLOPE in entry] == [0, 2, 4]


def test_weights_that_diverged_are_not_saved(tmp_path):
    class Diverge(TrainerCallback):
        def on_optimizer_step(self, *_, model, **__):
            model.lm_head.weight.data.fill_(torch.nan)

    trainer = evaluating(sft_trainer(tmp_path), eval_steps=1)
    trainer.add_callback(Diverge())
    with pytest.raises(MartingaleError, match=r"step 1 failed.*NaN"):
        trainer.train()
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_run_that_is_stopped_early_is_evaluated_where_it_stops(tmp_path):
    class Stop(TrainerCallback):
        def on_log(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    trainer = evaluating(sft_trainer(tmp_path, max_steps=10))
    trainer.add_callback(Stop())
    trainer.train()
    assert [entry["step"] for entry in trainer.state.log_history if SLOPE in entry] == [0, 2, 3]


def test_prompts_that_the_policy_cannot_take_fail_before_training(tmp_path):
    trainer = evaluating(sft_trainer(tmp_path), template="{question}" + "?" * 5000)
    with pytest.raises(MartingaleError, match=r"wrote no trace.*context too long"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_records_are_kept_from_the_hub_and_from_each_other(tmp_path):
    with pytest.raises(MartingaleError, match="its own name"):
        evaluating(evaluating(sft_trainer(tmp_path))).train()
    trainer = evaluating(sft_trainer(tmp_path), records_dir=tmp_path / "kept")
    trainer.args.push_to_hub = True
    with pytest.raises(MartingaleError, match="push_to_hub would upload"):
        trainer.train()


@pytest.fixture(scope="module")
def full_fine_tuning(tmp_path_factory):
    return sft_trainer(tmp_path_factory.mktemp("out"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_steps": 0.5}, "eval_steps is 0.5"),
        ({"readout": "judge"}, "needs a judge"),
        ({"readout": "judge", "judge": {"batch_size": 2}}, "judge needs a `model`"),
        ({"policy": {"backend": "transformers"}}, "only one adapter"),
        ({"policy": {"adapter": "old"}}, "may not name an adapter"),
        ({"policy": {"url": "x"}}, "no setting 'url'"),
        ({"template": "{question} {source}"}, "no value for the template's"),
        ({"questions": []}, "questions is empty"),
        ({"questions": [QUESTIONS[0], replace(QUESTIONS[0], text="Snow?")]}, "same id"),
        ({"questions": Dataset.from_dict({"question": ["Rain?"], "outcome": [7]})}, "^questions, row 1"),
    ],
)
def test_bad_settings_are_refused_when_the_callback_is_made(full_fine_tuning, settings, message):
    with pytest.raises(MartingaleError, match=message):
        evaluating(full_fine_tuning, **settings)
