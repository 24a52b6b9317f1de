"""The projection in the real trainer: where it comes to rest, and what it refuses."""

import random
from dataclasses import replace

import pytest
import torch
from peft import get_peft_model
from trl import TrlParser

from martingale_trl import MartingaleConfig, MartingaleError, MartingaleTrainer
from martingale_trl.data.record_files import records_from_rows
from martingale_trl.stats.score import score_records
from martingale_trl.training.config import loss_settings
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.helpers import (
    largest_gap,
    lora,
    make_config,
    make_rows,
    make_trainer,
    nudge,
    trained_weights,
    weights_after,
)

# A question's last letter is its evidence. A completion is two letters: the prior, and a step.
PRIORS = {"a": 0.2, "b": 0.4, "c": 0.6, "d": 0.8}
STEPS = {"+": 0.1, "-": -0.1, "=": 0.0}
EVIDENCE = {"y": 0.08, "n": -0.08}
TOKENIZER = tiny_tokenizer()


def entrenched_policy():
    rng, model = random.Random(0), tiny_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 100)
    for _ in range(100):
        texts = []
        for letter in rng.choices(list(PRIORS), k=128):
            up = 0.45 + (PRIORS[letter] - 0.5)
            texts.append(rng.choice("yn") + letter + rng.choices(list(STEPS), [up, 0.9 - up, 0.1])[0])
        ids = TOKENIZER(texts, return_tensors="pt").input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def sample(model, count):
    """Rows drawn with plain `forward`, 4 to a question. An unreadable one has no beliefs."""
    prompts = ["yn"[number // 4 % 2] for number in range(count)]
    ids = TOKENIZER(prompts, return_tensors="pt").input_ids
    for _ in range(2):
        ids = torch.cat([ids, model(ids).logits[:, -1].softmax(-1).multinomial(1)], dim=1)
    rows = []
    for number, (prompt, text) in enumerate(zip(prompts, TOKENIZER.batch_decode(ids[:, 1:]), strict=True)):
        row = {"question_id": str(number // 4), "prompt": prompt, "completion": text}
        if text[:1] in PRIORS and text[1:] in STEPS:
            prior = PRIORS[text[0]]
            rows.append(row | {"prior": prior, "posterior": prior + EVIDENCE[prompt] + STEPS[text[1]]})
        else:
            rows.append(row | {"prior": None, "posterior": None})
    return rows


def measure(model):
    return score_records(records_from_rows(sample(model, 8000), "sample"))


def test_the_projection_removes_a_planted_slope_and_keeps_the_guard_figures(tmp_path):
    model = entrenched_policy()
    scores = [measure(model)]
    for _ in range(3):
        trainer = make_trainer(
            tmp_path,
            sample(model, 2048),
            model,
            reward_mode="projection",
            optim="adamw_torch",
            learning_rate=1e-3,
            lr_scheduler_type="linear",
            per_device_train_batch_size=64,
        )
        trainer.train()
        scores.append(measure(model))
    before, after = scores[0], scores[-1]
    assert before.slope > 0.15
    assert abs(after.slope) < 0.04
    assert min(score.slope for score in scores) > -0.05
    assert after.mean_abs_update > 0.9 * before.mean_abs_update
    assert after.prior_sd > 0.9 * before.prior_sd
    assert after.zero_update_share < before.zero_update_share + 0.03
    assert after.dropped_share < 0.01
    assert 0 < trainer.state.log_history[0]["projection/effective_rows"] < 2048


def test_on_a_martingale_nothing_moves(tmp_path, caplog):
    beliefs = [(prior, prior + step) for prior in (0.2, 0.4, 0.6, 0.8) for step in (-0.1, 0.1)]
    rows = [row | {"prior": p, "posterior": q} for row, (p, q) in zip(make_rows(), beliefs, strict=True)]
    after = weights_after(tmp_path, rows, reward_mode="projection", optim="adamw_torch", num_train_epochs=3)
    assert largest_gap(after, trained_weights(tiny_model())) == 0
    assert "already a martingale" in caplog.text


def test_a_bounded_step_is_logged_and_said(tmp_path, caplog):
    rows = [row | {"posterior": row["prior"] + 0.01 * (1 + i)} for i, row in enumerate(make_rows())]
    trainer = make_trainer(tmp_path, rows, reward_mode="projection")
    trainer.train()
    assert trainer.state.log_history[0]["projection/bounded"] == 1
    assert "bounded step" in caplog.text


def test_a_guard_figure_that_would_add_bias_is_given_up_and_said(tmp_path, caplog):
    trainer = make_trainer(tmp_path, make_rows(80), reward_mode="projection", projection_mean_abs_update=0.5)
    metrics = trainer.get_train_dataloader().data.metrics()
    assert metrics["projection/step"] > 0
    assert metrics["projection/bounded"] == 1
    assert "keeps the rows' own" in caplog.text


def in_questions(count):
    """24 rows of 6 prompts, under this many ids."""
    return [row | {"question_id": str(i % count)} for i, row in enumerate(make_rows(24, prompts=6))]


@pytest.mark.parametrize("samples", [1, 4])
def test_the_two_option_orders_are_two_prompts_and_no_weight_moves_between_them(tmp_path, caplog, samples):
    rows = [
        row | {"question_id": str(i % (40 // samples) // 2), "swapped": i % 2 == 1, "prior_mean": 0.5}
        for i, row in enumerate(make_rows(40, prompts=40 // samples))
    ]
    weights = (
        make_trainer(tmp_path, rows, reward_mode="projection").get_train_dataloader().data.advantages.rewards
    )
    assert "does not follow the prompt" not in caplog.text
    assert ("only sample of their prompt" in caplog.text) == (samples == 1)
    assert weights.std() > 0.05
    if samples > 1:
        assert weights.reshape(samples, -1).mean(0) == pytest.approx(1)


@pytest.mark.parametrize(("ids", "warns"), [(6, False), (24, True), (3, True)])
def test_question_ids_that_do_not_follow_the_prompts_get_a_warning(tmp_path, caplog, ids, warns):
    make_trainer(tmp_path, in_questions(ids), reward_mode="projection")
    assert (f"({ids} ids, 6 prompts)" in caplog.text) == warns


@pytest.mark.parametrize(
    ("reward_mode", "ids", "changes"),
    [
        ("projection", 3, {}),
        ("martingale", 6, {"answer_credit_tokens": 2}),
        ("martingale", 6, {"credit_content_only": True}),
    ],
)
def test_a_round_does_not_resume_with_other_questions_or_credit(tmp_path, reward_mode, ids, changes):
    make_trainer(
        tmp_path, in_questions(6), reward_mode=reward_mode, save_strategy="steps", max_steps=1
    ).train()
    with pytest.raises(MartingaleError, match="settings differ"):
        make_trainer(tmp_path, in_questions(ids), reward_mode=reward_mode, **changes).train(True)


def test_accumulation_and_resuming_change_nothing_and_dropout_is_off(tmp_path):
    def run(folder, batch, resume=None):
        model = get_peft_model(tiny_model(), lora(lora_dropout=0.5))
        nudge(model, seed=1)
        trainer = make_trainer(
            tmp_path / folder,
            make_rows(19),
            model,
            reward_mode="projection",
            learning_rate=0.01,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=8 // batch,
            save_strategy="steps",
            save_steps=1,
        )
        start = trained_weights(model)
        trainer.train(resume)
        assert largest_gap(start, trained_weights(model)) > 1e-3
        assert trainer.state.log_history[0]["start_kl"] == pytest.approx(0, abs=1e-9)
        return trained_weights(model)

    whole = run("whole", 8)
    assert largest_gap(whole, run("split", 2)) < 1e-6
    assert largest_gap(whole, run("resumed", 8, tmp_path / "whole" / "checkpoint-1")) < 1e-6


def test_each_mode_has_its_own_defaults():
    def defaults(**settings):
        args = MartingaleConfig(use_cpu=True, **settings)
        loss = loss_settings(args)
        return args.reward_mode, loss.beta, loss.logprob_reduction, loss.disable_dropout

    assert defaults() == ("critic", 0.1, "sum", True)
    assert defaults(reward_mode="martingale") == ("martingale", 0.1, "mean", False)
    assert defaults(reward_mode="projection") == ("projection", 0, "sum", True)
    assert defaults(reward_mode="projection", beta=0.2)[1] == 0.2


def test_the_defaults_follow_a_mode_from_yaml_or_a_flag(tmp_path):
    def parsed(text, *flags):
        (tmp_path / "config.yaml").write_text(f"use_cpu: true\n{text}")
        argv = ["--config", str(tmp_path / "config.yaml"), *flags]
        (args,) = TrlParser(MartingaleConfig).parse_args_and_config(argv)
        loss = loss_settings(args)
        return loss.beta, loss.logprob_reduction, loss.disable_dropout, args.projection_guards

    assert parsed("reward_mode: projection\nprojection_guards: false") == (0, "sum", True, False)
    assert parsed("reward_mode: projection", "--reward_mode", "brier") == (0.1, "mean", False, True)
    assert parsed("disable_dropout: false", "--reward_mode", "projection") == (0, "sum", False, True)
    with pytest.raises(MartingaleError, match="projection_degree=None"):
        parsed("projection_degree: null")


@pytest.mark.parametrize(("old", "new"), [("projection", "brier"), ("brier", "projection")])
def test_a_config_that_changes_mode_trains_as_a_new_one(tmp_path, old, new):
    def weights(args):
        how = {"processing_class": TOKENIZER, "peft_config": lora(lora_dropout=0.5)}
        trainer = MartingaleTrainer(tiny_model(), args, train_dataset=make_rows(), **how)
        trainer.train()
        return trained_weights(trainer.model)

    used, fresh = (make_config(tmp_path, reward_mode=mode, num_train_epochs=2) for mode in (old, new))
    expected = weights(fresh)
    assert largest_gap(weights(used), expected) > 1e-3
    assert largest_gap(weights(replace(used, reward_mode=new)), expected) == 0
    used.reward_mode = new
    assert largest_gap(weights(used), expected) == 0


@pytest.mark.parametrize(
    ("name", "value"), [("reward_mode", "projection"), ("beta", 0.0), ("max_length", 30)]
)
def test_a_setting_that_changes_after_the_trainer_is_built_is_refused(tmp_path, name, value):
    trainer = make_trainer(tmp_path)
    setattr(trainer.args, name, value)
    with pytest.raises(MartingaleError, match=f"{name} changed after"):
        trainer.train()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("answer_credit_tokens", 12),
        ("credit_content_only", True),
        ("clip_epsilon", 0.2),
        ("ols_scope", "batch"),
        ("logprob_reduction", "mean"),
        ("scale_rewards", "std"),
        ("info_coef", 1.0),
        ("reward_scale", 2.0),
    ],
)
def test_settings_that_would_move_the_resting_point_are_refused(name, value):
    with pytest.raises(MartingaleError, match=f"does not take {name}"):
        MartingaleConfig(use_cpu=True, reward_mode="projection", **{name: value})


@pytest.mark.parametrize("reward_mode", ["martingale", "projection"])
def test_shuffled_rewards_are_the_same_values_on_other_rows(tmp_path, reward_mode):
    def advantages(**settings):
        trainer = make_trainer(tmp_path, make_rows(40), reward_mode=reward_mode, **settings)
        return list(trainer.get_train_dataloader().data.advantages.values)

    shuffled = advantages(shuffle_rewards=True)
    assert advantages() != shuffled == advantages(shuffle_rewards=True)
    assert sorted(shuffled) == sorted(advantages())
    assert shuffled != advantages(shuffle_rewards=True, seed=1)
