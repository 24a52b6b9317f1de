"""The reward functions, inside the real `GRPOTrainer` and `RLOOTrainer`."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from martingale_trl import BrierReward, MartingaleError, MartingaleReward
from tests.training.expected_rewards import check_rewards, line_through
from tests.training.forecaster import PRIORS, forecaster, logged, prompts, rl_trainer, watch_rewards
from tests.training.helpers import largest_gap, trained_weights

WINDOW = 40
EOS = 2


def both():
    return [MartingaleReward(window_size=WINDOW, min_questions=3), BrierReward(window_size=WINDOW)]


@pytest.mark.parametrize(("kind", "chat"), [("grpo", True), ("rloo", False)])
def test_rewards_and_logs_follow_the_window_and_evaluation_stays_out_of_it(tmp_path, kind, chat):
    trainer = rl_trainer(
        kind,
        tmp_path,
        both(),
        rows=prompts(chat=chat),
        eval_rows=prompts(4, chat),
        eval_strategy="steps",
        eval_steps=2,
        per_device_eval_batch_size=16,
        max_steps=5,
    )
    batches = watch_rewards(trainer)
    trainer.train()
    assert [batch["training"] for batch in batches].count(False) == 3
    window = check_rewards(batches, WINDOW)[-WINDOW:]

    log = trainer.state.log_history
    readable = np.array([numbers for numbers in window if len(numbers) == 2])
    for name in ("martingale", "brier"):
        assert logged(log, f"{name}/slope")[5] == pytest.approx(line_through(window)[0], abs=1e-6)
        assert logged(log, f"{name}/prior_sd")[5] == pytest.approx(readable[:, 0].std(ddof=1))
        assert logged(log, f"{name}/mean_abs_update")[5] == pytest.approx(0.1)
        assert logged(log, f"{name}/n_trajectories")[5] == len(readable)
        assert list(logged(log, f"rewards/{name}/mean")) == [1, 2, 3, 4, 5]
    assert list(logged(log, "martingale/has_fit").values()) == [0, 1, 1, 1, 1]
    assert logged(log, "martingale/dropped_share")[1] == np.mean([len(n) < 2 for n in batches[0]["stated"]])
    assert logged(log, "brier/no_outcome_share")[1] == batches[0]["outcome"].count(None) / 16
    assert list(logged(log, "eval_martingale/dropped_share")) == [2, 4, 5]
    # TRL would average the slopes of small batches.
    assert not logged(log, "eval_martingale/slope")


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_resumed_run_has_its_window_and_ends_as_the_unbroken_one(tmp_path, kind, caplog):
    unbroken = rl_trainer(kind, tmp_path, both(), save_strategy="steps", save_steps=2)
    unbroken.train()
    resumed = rl_trainer(kind, tmp_path / "again", pickle.loads(pickle.dumps(both())))
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert largest_gap(trained_weights(resumed.model), trained_weights(unbroken.model)) == 0
    for name in ("martingale/slope", "martingale/has_fit", "brier/slope"):
        assert logged(resumed.state.log_history, name) == logged(unbroken.state.log_history, name)
    assert "empty window" not in caplog.text


def test_a_window_that_is_missing_or_unknown_is_not_passed_over(tmp_path, caplog):
    rl_trainer("grpo", tmp_path, both(), save_strategy="steps", max_steps=2).train()
    path = tmp_path / "checkpoint-2" / "trainer_state.json"
    state = json.loads(path.read_text())
    assert "Q1?" not in path.read_text()

    state["stateful_callbacks"]["martingale_reward_window"]["format_version"] = 2
    path.write_text(json.dumps(state))
    with pytest.raises(MartingaleError, match="format_version is 2"):
        rl_trainer("grpo", tmp_path, both()).train(True)

    del state["stateful_callbacks"]["martingale_reward_window"]
    path.write_text(json.dumps(state))
    rl_trainer("grpo", tmp_path, both()).train(True)
    assert caplog.text.count("empty window at step 2") == 1


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_training_lowers_a_planted_slope(tmp_path, kind):
    trainer = rl_trainer(
        kind,
        tmp_path,
        MartingaleReward(window_size=256, min_questions=8),
        rows=prompts(chat=False),
        per_device_train_batch_size=64,
        num_generations=8,
        max_steps=30,
        optim="adamw_torch",
        learning_rate=5e-4,
        lr_scheduler_type="linear",
        activation_checkpointing=False,
    )
    before = exact_figures(trainer)
    trainer.train()
    after = exact_figures(trainer)
    assert before["slope"] > 0.15
    assert abs(after["slope"]) < before["slope"] / 2
    assert after["prior_sd"] > 0.8 * before["prior_sd"]
    assert after["readable"] > before["readable"]


def exact_figures(trainer):
    """On a new prompt, from the chance of every trace, so with no sampling error."""
    tokenizer, model = trainer.processing_class, trainer.model
    steps = [(prior, round(prior + step, 1)) for prior in PRIORS for step in (-0.1, 0.1)]
    ids = torch.tensor([tokenizer.encode(f"Q77?P = {p}\nFinal answer: P = {q}") for p, q in steps])
    chances = model(ids).logits[:, -3:-1].softmax(-1).gather(2, ids[:, -2:, None]).prod(1).flatten().tolist()
    prior, posterior = np.array(steps).T
    (variance, covariance), _ = np.cov(prior, posterior - prior, aweights=chances, ddof=0)
    return {"slope": covariance / variance, "prior_sd": variance**0.5, "readable": sum(chances)}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Calls a reward as a real trainer would, on completions of the test's choosing."""
    trainer = rl_trainer("grpo", tmp_path_factory.mktemp("out"), both())
    trainer.model.train()
    trainer.state.max_steps = 100

    def call(reward, completions, *, fresh=False, end=EOS, **columns):
        if fresh:
            trainer.state.stateful_callbacks = {}
        trainer._pending_metrics.clear()
        rewards = reward(
            prompts=[f"Q{row}" for row in range(len(completions))],
            completions=completions,
            completion_ids=[[9, end]] * len(completions),
            log_metric=trainer._log_metric,
            log_extra=trainer._log_completion_extra,
            **columns,
        )
        call.logs = {name: values[0] for name, values in trainer._pending_metrics.items()}
        return rewards

    return call


def traces(priors, posteriors):
    return [f"P = {p:.4f}\nSo.\nP = {q:.4f}" for p, q in zip(priors, posteriors, strict=True)]


def test_the_worked_example(call):
    batch = traces([0.2, 0.4, 0.5, 0.7, 0.9], [0.1, 0.45, 0.5, 0.85, 0.95])
    reward = MartingaleReward(min_questions=5, residual=False)
    assert call(reward, batch, fresh=True) == [0] * 5
    expected = np.array([-0.005034, 0.000154, 0, -0.010171, -0.005753])
    assert call(reward, batch) == pytest.approx(expected, abs=1e-6)
    informed = call(MartingaleReward(min_questions=5, residual=False, info_coef=1), batch)
    assert informed == pytest.approx(expected - [0, 0, 0.02, 0, 0], abs=1e-6)
    predicted = -0.097603 + 0.236301 * np.array([0.2, 0.4, 0.5, 0.7, 0.9])
    assert call(MartingaleReward(min_questions=5), batch) == pytest.approx(expected + predicted**2, abs=1e-6)
    assert call(MartingaleReward(min_questions=6), batch) == [0] * 5
    brier = call(BrierReward(), batch, outcome=[0, 1, 0, 1, 1])
    assert brier == pytest.approx([-0.01, -0.3025, -0.25, -0.0225, -0.0025])


CHANCE = st.integers(0, 100).map(lambda percent: percent / 100)


@settings(max_examples=25)
@given(st.lists(st.tuples(CHANCE, CHANCE), min_size=2, max_size=6), st.sampled_from([0, 5]), st.booleans())
def test_no_readable_completion_scores_as_low_as_an_unreadable_one(call, earlier, info_coef, residual):
    grid = np.mgrid[0:1:11j, 0:1:3j].reshape(2, -1)
    batch = [*traces(*grid), "I cannot say.", ""]
    for reward in (MartingaleReward(min_questions=2, info_coef=info_coef, residual=residual), BrierReward()):
        call(reward, traces(*zip(*earlier, strict=True)), fresh=True, outcome=[1] * len(earlier))
        rewards = call(reward, batch, outcome=[1] * len(batch))
        assert max(np.float32(rewards[-2:])) < min(np.float32(rewards[:-2]))


def test_a_completion_that_was_cut_off_is_unreadable_whatever_it_ends_with(call):
    for reward in both():
        whole, cut = (
            call(reward, ["P = 0.5\nP = 0.6"], fresh=True, end=end, outcome=[1]) for end in (EOS, 9)
        )
        assert cut < whole
        assert call.logs[f"{reward.name}/dropped_share"] == 1
        assert f"{reward.name}/slope" not in call.logs


def test_a_policy_that_turns_unreadable_loses_its_slope_and_its_fit(call):
    reward = MartingaleReward(window_size=8, min_questions=2)
    call(reward, traces([0.2, 0.8], [0.1, 0.9]), fresh=True)
    assert call.logs["martingale/slope"] == pytest.approx(1 / 3)
    for _ in range(2):
        call(reward, ["Hm."] * 8)
    assert call.logs == {
        "martingale/has_fit": 0,
        "martingale/dropped_share": 1,
        "martingale/n_trajectories": 0,
    }


def test_thinking_counts_and_a_tools_numbers_do_not(call):
    reward = MartingaleReward(min_questions=2, residual=False)
    call(reward, traces([0.2, 0.8], [0.1, 0.9]), fresh=True)
    rewards = call(
        reward,
        [
            "P = 0.8\nP = 0.9",
            [{"role": "assistant", "reasoning_content": "P = 0.8", "content": "P = 0.9"}],
            [
                {"role": "assistant", "tool_calls": [{"type": "function"}]},
                {"role": "tool", "content": "P = 0.1"},
                {"role": "assistant", "content": "P = 0.8\nP = 0.9"},
            ],
        ],
    )
    assert rewards == pytest.approx([-0.01] * 3)


def test_outcomes_are_read_in_any_spelling_and_a_missing_one_is_not_no(call):
    outcomes = [1, True, "YES", 0.0, "no", None, math.nan, "", "unresolved"]
    rewards = call(BrierReward(), ["P = 0.75"] * 9, fresh=True, outcome=outcomes)
    assert rewards == [-0.0625] * 3 + [-0.5625] * 2 + [None] * 4
    assert call(BrierReward(), ["P = 0.75"], outcome=["No"], options=[["No", "Yes"]]) == [-0.0625]
    with pytest.raises(MartingaleError, match=r"Q0.*0\.4.*not an outcome"):
        call(BrierReward(), ["P = 0.75"], outcome=[0.4])
    with pytest.raises(MartingaleError, match="needs an `outcome` column"):
        call(BrierReward(), ["P = 0.75"])


def test_a_long_run_stops_early_if_nothing_is_readable(call):
    call(MartingaleReward(), ["Hm."] * 1000, fresh=True)
    with pytest.raises(MartingaleError, match=r"0 of 1,024 were readable.*no probability stated"):
        call(MartingaleReward(), ["Hm."] * 24)


def test_a_run_that_rewarded_nothing_fails_unless_another_reward_taught_it(tmp_path, caplog):
    with pytest.raises(MartingaleError, match="16 cut off"):
        rl_trainer("grpo", tmp_path, both(), max_completion_length=2, max_steps=2).train()
    unresolved = prompts().map(lambda _: {"outcome": None})
    with pytest.raises(MartingaleError, match="rows that have an outcome"):
        rl_trainer("rloo", tmp_path, BrierReward(), rows=unresolved, max_steps=1).train()
    with pytest.raises(MartingaleError, match="min_questions"):
        rl_trainer("grpo", tmp_path, MartingaleReward(), max_steps=2).train()
    rl_trainer("grpo", tmp_path, [MartingaleReward(), BrierReward()], max_steps=2).train()
    assert "MartingaleReward: no completion has been rewarded" in caplog.text


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"multi_objective_aggregation": "normalize_then_sum"}, "normalize_then_sum divides"),
        ({"mask_truncated_completions": True}, "hides the penalty"),
    ],
)
def test_settings_that_distort_the_reward_are_named_once(tmp_path, caplog, changes, warning):
    rl_trainer("grpo", tmp_path, BrierReward(), max_steps=2, **changes).train()
    ours = [record.message for record in caplog.records if record.name.startswith("martingale_trl")]
    assert [warning in message for message in ours] == ([True] if warning else [])


def test_grpos_default_scaling_is_refused_before_a_step(tmp_path):
    trainer = rl_trainer("grpo", tmp_path, BrierReward(), max_steps=2, scale_rewards="group")
    with pytest.raises(MartingaleError, match='Set it to "batch" or "none"'):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_wrapper_works_if_it_passes_the_arguments_on(tmp_path):
    reward, model = BrierReward(), forecaster()
    trainer = rl_trainer("grpo", tmp_path, lambda **arguments: reward(**arguments), model=model, max_steps=1)
    trainer.train()
    assert logged(trainer.state.log_history, "brier/n_trajectories")[1] > 8
    with pytest.raises(MartingaleError, match="pass on every keyword argument"):
        reward(completions=["P = 0.5"], outcome=[1])


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (lambda: MartingaleReward(window_size=0), "window_size is 0"),
        (lambda: MartingaleReward(min_questions=1), "min_questions is 1"),
        (lambda: MartingaleReward(info_coef=math.nan), "info_coef is nan"),
        (lambda: MartingaleReward(window_size=32), "never holds"),
        (lambda: [BrierReward(), BrierReward()], "more than one BrierReward"),
    ],
)
def test_unworkable_settings_are_refused(tmp_path, rewards, message):
    with pytest.raises(MartingaleError, match=message):
        rl_trainer("grpo", tmp_path, rewards()).train()
