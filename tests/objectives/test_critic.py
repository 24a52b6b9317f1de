from dataclasses import replace

import numpy as np
import pytest

from martingale_trl.data.records import Record
from martingale_trl.objectives.rewards import compute_advantages
from tests.objectives.copier import SETTINGS, TENTHS, Policy

PUBLISHED = replace(SETTINGS, reward_mode="martingale")


@pytest.mark.parametrize("verbatim", [False, True])
def test_the_kl_regularised_optimum_has_no_bias_and_a_further_round_leaves_it(verbatim):
    start = Policy.biased(0.4, 0.1, verbatim=verbatim)
    first = start.optimum(seed=0)
    assert start.biases() == pytest.approx([0.4, 0.2], abs=0.02)
    assert first.biases() == pytest.approx([0, 0], abs=0.05)
    assert first.optimum(seed=1).biases() == pytest.approx(first.biases(), abs=0.05)


@pytest.mark.parametrize("verbatim", [False, True])
@pytest.mark.parametrize("copying", [0.4, 0.9, 0.9999])
def test_an_offline_round_removes_most_of_the_bias_however_sure_the_slots_are(copying, verbatim):
    policy, found = Policy.biased(copying, 0.1, verbatim=verbatim), []
    for seed in range(3):
        policy, logs = policy.offline_round(seed)
        found.append(policy.biases())
        assert logs["answer_kl"].tolist() == pytest.approx(logs["expected_kl"].tolist(), abs=0.01)
    assert np.all(np.array(found[0]) < [0.12, 0.03])
    assert np.min(found) > -0.001
    assert np.max(found[1:]) < 0.02
    assert np.abs(found[2:]).max() < 0.01


def test_an_offline_round_leaves_an_unbiased_policys_means_and_sharpens_its_numbers():
    start = Policy.biased(0, 0)
    chances = start.offline_round(0)[0].chances
    assert chances @ TENTHS == pytest.approx(start.chances @ TENTHS, abs=0.003)
    assert np.max(chances @ TENTHS**2 - (chances @ TENTHS) ** 2) < 0.07**2


def test_a_copier_gains_nothing_by_copying_more_where_the_published_reward_pays_it():
    def mean_reward(copying, settings):
        # Its numbers lean upward, so that there is a bias to escape.
        policy = Policy(np.roll(Policy.biased(0, 0).chances, 1, axis=1))
        forced = Policy.biased(1, 0, verbatim=True).chances
        records, _ = Policy((1 - copying) * policy.chances + copying * forced).rollouts(0)
        return compute_advantages([r for r in records if r.branch == "forced"], settings).rewards.mean()

    assert np.all(np.diff([mean_reward(copying, SETTINGS) for copying in (0.4, 0.7, 1)]) < 0)
    assert np.all(np.diff([mean_reward(copying, PUBLISHED) for copying in (0.4, 0.7, 1)]) > 0)
    records, (_, numbers) = Policy.biased(0.4, 0, verbatim=True).rollouts(0)
    copied = np.isclose([r.beliefs[0] for r in records], TENTHS[numbers])
    advantages = compute_advantages(records, SETTINGS).values
    assert advantages[copied].mean() < 0 < advantages[~copied].mean()


def test_the_negative_control_shuffles_the_shifts_with_the_advantages():
    records = turns(20, lambda mu, p: p)
    plain, control = (
        compute_advantages(records, replace(SETTINGS, shuffle_rewards=s)) for s in (False, True)
    )
    assert control.shifts.tolist() != plain.shifts.tolist()
    assert set(zip(control.values, control.shifts, strict=True)) == set(
        zip(plain.values, plain.shifts, strict=True)
    )


@pytest.mark.parametrize("changes", [{}, {"scale_rewards": "std", "info_coef": 1.0, "reward_scale": 3.0}])
def test_with_no_mean_prior_it_is_the_published_reward(changes):
    records = [Record("", "", beliefs=list(row)) for row in np.random.default_rng(0).random((20, 3))]
    ours, published = (compute_advantages(records, replace(s, **changes)) for s in (SETTINGS, PUBLISHED))
    assert ours.values.tolist() == published.values.tolist()
    assert ours.values.any()


def turns(count, mean_of, seed=0, **fields):
    draws = np.random.default_rng(seed)
    rows = [(mu, p, mean_of(mu, p)) for mu, p in draws.uniform(0.2, 0.8, (count, 2))]
    return [
        Record("", "", beliefs=[p, q + draws.normal(0, 0.1)], prior_mean=mu, posterior_mean=q, **fields)
        for mu, p, q in rows
    ]


def predicted(records):
    rewards = compute_advantages(records, SETTINGS).rewards
    return -rewards / [record.beliefs[-1] - record.prior_mean for record in records]


@pytest.mark.parametrize("shown", [{"metadata": {"Evidence": ["It rained."]}}, {"passages": "evidence_for"}])
def test_a_move_that_evidence_may_explain_is_left_alone_and_copying_is_not(shown):
    moved = turns(20, lambda mu, p: 0.8 + 0.3 * (p - mu), **shown)
    plain = turns(20, lambda mu, p: mu + 0.1, seed=1, metadata={"evidence": ""})
    expected = [0.3 * (record.beliefs[0] - record.prior_mean) for record in moved] + [0.1] * 20
    assert predicted(moved + plain) == pytest.approx(expected)


def test_a_lean_toward_the_asked_option_does_not_cancel_between_the_orders():
    records = turns(10, lambda mu, p: mu + 0.1) + turns(10, lambda mu, p: mu - 0.1, swapped=True)
    assert predicted(records) == pytest.approx([0.1] * 10 + [-0.1] * 10)


def test_rows_too_few_to_fit_get_no_advantage_and_are_counted():
    records = turns(10, lambda mu, p: p) + turns(3, lambda mu, p: p, swapped=True)
    found = compute_advantages(records, SETTINGS)
    assert (found.values != 0).tolist() == [True] * 10 + [False] * 3
    assert found.warnings[0].startswith("3 rows get no advantage")
