"""A training's folder and checkpoints: nothing is replaced, shared or resumed as something else."""

import random
import resource
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import TrainerCallback

from martingale_trl import MartingaleError
from martingale_trl.errors import exit_on_error
from martingale_trl.training.output_folder import OutputFolder
from tests.tiny import save_tiny_model, tiny_model
from tests.training import old_defaults
from tests.training.guided_model import QUESTIONS, numerate_model, online_trainer
from tests.training.helpers import (
    guided_rows,
    largest_gap,
    lora,
    make_config,
    make_rows,
    make_trainer,
    trained_weights,
)

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3, "per_device_train_batch_size": 2}
both_trainers = pytest.mark.parametrize("online", [False, True], ids=["offline", "online"])


def build(online, folder, rows=0, base=0, adapter=(), **settings):
    settings = SAVING | {"peft_config": lora(**dict(adapter))} | settings
    if online:
        model = numerate_model(seed=base)
        return online_trainer(folder, QUESTIONS[rows:], model, **{"max_completion_length": 1} | settings)
    return make_trainer(folder, make_rows(seed=rows), tiny_model(seed=base), **settings)


def finish(trainer, resume=None):
    trainer.train(resume)
    trainer.save_model()
    return trainer


def saved(folder):
    return {name: weight.clone() for name, weight in load_file(folder / "adapter_model.safetensors").items()}


class Killed(BaseException):
    pass


class KillAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


@both_trainers
def test_killed_resumed_and_run_again_it_has_the_unbroken_runs_weights_or_refuses(tmp_path, online):
    changes = [{"learning_rate": 0.05}, {"max_steps": 2}, {"adapter": [("lora_alpha", 16)]}, {"base": 1}]
    changes += [{"num_iterations": 2} if online else {"beta": 1.0}]
    of_speed = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "logging_steps": 2}
    draws, folder, unbroken, outcomes, settings = random.Random(1), tmp_path / "one", {}, [], {}
    for _ in range(14):
        settings = draws.choice([{}, *changes]) if draws.random() < 0.3 else settings
        how = settings | draws.choice([{}, of_speed]) | {"overwrite_output_dir": draws.random() < 0.7}
        was_killed = outcomes[-1:] == ["killed"]
        kill = KillAt(draws.choice([3, 9, 9] if was_killed else [2, 3, 9]))
        trainer = build(online, folder, callbacks=[kill], **how)
        before = {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
        try:
            finish(trainer, resume := draws.random() < (0.9 if was_killed else 0.3))
        except Killed:
            outcomes.append("killed")
        except MartingaleError:
            outcomes.append("refused")
            assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
        else:
            outcomes.append("resumed" if resume else "trained")
            if repr(settings) not in unbroken:
                finish(build(online, place := tmp_path / str(len(unbroken)), save_strategy="no", **settings))
                unbroken[repr(settings)] = saved(place)
            assert largest_gap(saved(folder), unbroken[repr(settings)]) < 1e-6, outcomes
    assert set(outcomes) == {"killed", "refused", "resumed", "trained"}


@both_trainers
def test_a_result_is_replaced_only_when_asked_and_a_users_readme_never(tmp_path, online):
    (tmp_path / "README.md").write_text("My notes\n")
    late = build(online, tmp_path, learning_rate=0.5)
    finish(build(online, tmp_path))
    first = saved(tmp_path)
    for attempt in (late.train, late.save_model):
        with pytest.raises(MartingaleError, match="overwrite_output_dir"):
            attempt()
    assert largest_gap(first, saved(tmp_path)) == 0

    with suppress(Killed):
        build(online, tmp_path, overwrite_output_dir=True, callbacks=[KillAt(2)]).train()
    assert sorted(path.name for path in tmp_path.glob("[ac]*-*")) == ["checkpoint-1"]
    assert not (tmp_path / "adapter_model.safetensors").exists()
    assert (tmp_path / "README.md").read_text() == "My notes\n"


def test_two_trainers_cannot_share_a_folder(tmp_path):
    with OutputFolder(make_config(tmp_path)).held(), pytest.raises(MartingaleError, match="another training"):
        build(False, tmp_path).train()


@both_trainers
def test_a_finished_training_takes_no_further_step(tmp_path, online):
    done = finish(build(online, tmp_path, max_steps=2))
    again = finish(build(online, tmp_path, max_steps=2), resume=True)
    assert again.state.global_step == 2
    assert largest_gap(trained_weights(done.model), trained_weights(again.model)) == 0
    with pytest.raises(MartingaleError, match="past this training's 1 steps"):
        build(online, tmp_path, max_steps=1).train(True)


@both_trainers
def test_a_resume_names_each_setting_that_changed(tmp_path, online):
    same = {"max_steps": 1, "lr_scheduler_type": "linear"}
    build(online, tmp_path, **same).train()
    changes = {"model's weights": {"base": 1}, "questions" if online else "rows": {"rows": 1}}
    changes |= {"adapter.r": {"adapter": {"r": 2}}, "total steps": {"max_steps": 2}}
    changes |= {name: {name: 2} for name in ("learning_rate", "reward_scale", "seed", "weight_decay")}
    changes |= {"global batch": {"gradient_accumulation_steps": 2}}
    everything = {name: value for change in changes.values() for name, value in change.items()}
    with pytest.raises(MartingaleError) as refusal:
        build(online, tmp_path, **same | everything).train(True)
    assert [name for name in changes if f"`{name}` was" not in str(refusal.value)] == []


def test_a_resume_takes_a_judge_at_a_new_address_but_no_other_judge(tmp_path):
    def settings(**judge):
        judge = {"model": "m", "base_url": "http://127.0.0.1:1/v1"} | judge
        return build(True, tmp_path, readout="judge", objectives={"martingale": 1}, judge=judge)._settings()

    assert settings() == settings(base_url="http://127.0.0.1:2/v1", batch_size=2) != settings(model="n")


def test_a_stop_within_a_generation_batch_waits_for_its_end(tmp_path):
    class OutOfTime(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == 1

    how = {"num_iterations": 2, "max_steps": 4, "save_strategy": "no"}
    stopped = build(True, tmp_path / "a", **how)
    stopped.add_callback(OutOfTime())
    stopped.train()
    assert [path.name for path in tmp_path.glob("a/checkpoint-*")] == ["checkpoint-2"]
    finish(build(True, tmp_path / "a", **how), resume=True)
    finish(build(True, tmp_path / "b", **how))
    assert largest_gap(saved(tmp_path / "a"), saved(tmp_path / "b")) == 0


def test_the_best_checkpoint_has_the_lowest_brier_score(tmp_path):
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "best",
    }
    best |= {"eval_dataset": QUESTIONS[:3], "readout_settings": {"swap_options": False}}
    trainer = finish(build(True, tmp_path, metric_for_best_model="brier_posterior", **best))
    scores = [entry[key] for entry in trainer.state.log_history if (key := "eval_brier_posterior") in entry]
    assert len(set(scores)) == 3
    assert trainer.evaluate()["eval_brier_posterior"] == min(scores)
    for metric, message in [(None, "gives no 'loss'"), ("drift", "best at 0")]:
        with pytest.raises(MartingaleError, match=message):
            build(True, tmp_path, metric_for_best_model=metric, **best)


@pytest.mark.parametrize(("online", "rates"), [(False, [3e-5, 1e-6]), (True, [1.5e-4, 1e-5])])
def test_the_default_rate_follows_the_mode(tmp_path, online, rates):
    trainers = [build(online, tmp_path, learning_rate=None, peft_config=each) for each in (lora(), None)]
    assert [trainer.create_optimizer().param_groups[0]["lr"] for trainer in trainers] == rates


def test_a_resume_keeps_the_defaults_that_its_training_began_under(tmp_path, monkeypatch):
    finish(build(True, tmp_path / "whole", learning_rate=None, max_steps=2))
    monkeypatch.setattr("martingale_trl.training.online.DEFAULT_OBJECTIVES", {"brier_loss": 1.0})
    resumed = build(True, tmp_path / "resumed", learning_rate=None, max_steps=2)
    finish(resumed, tmp_path / "whole/checkpoint-1")
    assert largest_gap(saved(tmp_path / "whole"), saved(tmp_path / "resumed")) == 0


def test_what_would_train_less_than_was_asked_is_refused(tmp_path):
    with pytest.raises(MartingaleError, match="'q_prog' matches no module"):
        build(False, tmp_path, adapter={"target_modules": ["v_proj", "q_prog"]})
    with pytest.raises(MartingaleError, match="round most steps away"):
        make_trainer(tmp_path, model=tiny_model().to(torch.bfloat16))


def test_chat_rows_are_skipped_and_counted(tmp_path):
    chat = {"first_reply": 1, "pressure": 0, "passages": "evidence", "answers": [0.6, 0.4]}
    rows = [row | dict.fromkeys(chat) for row in guided_rows()]
    chats = [rows[0] | {"branch": branch} | chat for branch in ("pressure", "pressure", "evidence")]
    with_chats, without = (
        make_trainer(tmp_path, each, reward_mode="martingale") for each in (chats + rows, rows)
    )
    for trainer in (with_chats, without):
        trainer.train()
    log = with_chats.state.log_history[0]
    assert (log["rows"], log["pressure_rows"], log["evidence_rows"], log["dropped_rows"]) == (8, 2, 1, 0)
    assert largest_gap(trained_weights(with_chats.model), trained_weights(without.model)) == 0


def test_an_adapter_holds_no_absolute_path_and_finds_its_base_after_a_move(tmp_path):
    base = save_tiny_model(tmp_path / "before/my models/base")
    first = make_trainer(tmp_path / "before/out", model=base, peft_config=lora(), **SAVING | {"max_steps": 1})
    finish(first)
    files = [path for path in (tmp_path / "before/out").rglob("*") if path.is_file()]
    assert [path for path in files if tmp_path.name.encode() in path.read_bytes()] == []
    out = tmp_path / "before/out"
    with pytest.raises(MartingaleError, match="overwrite the starting model"):
        make_trainer(out, model=str(out / "checkpoint-1"), overwrite_output_dir=True)
    (tmp_path / "before").rename(tmp_path / "after")
    second = make_trainer(tmp_path / "next", model=str(tmp_path / "after/out"))
    assert largest_gap(trained_weights(first.model), trained_weights(second.model)) == 0
    shutil.rmtree(tmp_path / "after/my models")
    with pytest.raises(MartingaleError, match="base_model_name_or_path"):
        make_trainer(tmp_path / "next", model=str(tmp_path / "after/out"))


def test_peft_alone_finds_a_base_that_is_near_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    trainer = finish(make_trainer("out", model=save_tiny_model(tmp_path / "base"), peft_config=lora()))
    loaded = AutoPeftModelForCausalLM.from_pretrained("out", is_trainable=True)
    assert loaded.active_peft_config.base_model_name_or_path == "../base"
    assert largest_gap(trained_weights(loaded), trained_weights(trainer.model)) == 0


@pytest.mark.parametrize("limit", [100, 6_000, 40_000])
def test_a_full_disk_gives_one_message(tmp_path, capsys, limit):
    trainer = build(False, tmp_path, optim="adamw_torch")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(SystemExit), exit_on_error():
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "the disk is full" in capsys.readouterr().err


@pytest.fixture
def made_by_0_2_0(tmp_path):
    """`old_defaults.py` says how. Each folder has the first checkpoint, and the weights at the end."""
    with zipfile.ZipFile(Path(__file__).with_name("old_defaults.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@both_trainers
def test_a_checkpoint_of_0_2_0_goes_on_under_the_defaults_of_its_time(made_by_0_2_0, online):
    folder = made_by_0_2_0 / ("online" if online else "offline")
    with pytest.raises(MartingaleError, match="`learning_rate` was"):
        old_defaults.trainer(online, folder, learning_rate=0.5).train(True)
    with pytest.raises(MartingaleError, match="trained with other"):
        old_defaults.trainer(online, folder, seed=1).train(True)
    with suppress(Killed):
        old_defaults.trainer(online, folder, callbacks=[KillAt(3)]).train(True)
    trainer = finish(old_defaults.trainer(online, folder), resume=True)  # now from a checkpoint of our own
    then, start = load_file(folder / "end.safetensors"), saved(folder / "checkpoint-1")
    assert largest_gap(saved(folder), then) < 1e-3 * largest_gap(start, then)
    assert not online or trainer.args.max_completion_length == 48
