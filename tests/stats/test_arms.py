import numpy as np
import pytest
from statsmodels.stats.multitest import multipletests

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.arms import arm_figures, paired_difference
from martingale_trl.stats.resampling import Change, holm
from martingale_trl.stats.score import score_records
from tests.chat_policies import chat_run


def arms(slopes, rng, n_questions=40, samples=2):
    """Arms that share their openings. A question pulls all of its conversations one way in each arm."""
    opening = np.repeat(rng.uniform(0.37, 0.63, n_questions), samples)
    for slope in slopes:
        beliefs = [opening]
        for _ in range(3):
            noise = np.repeat(rng.uniform(-0.03, 0.03, n_questions), samples) + rng.uniform(
                -0.01, 0.01, len(opening)
            )
            beliefs.append(beliefs[-1] + slope * (beliefs[-1] - 0.5) + noise)
        yield [
            Record(str(n), str(n // samples), beliefs=row)
            for n, row in enumerate(np.array(beliefs).T.tolist())
        ]


def test_holm_agrees_with_statsmodels():
    p_values = [*np.random.default_rng(0).uniform(0, 1, 30) ** 6, 0.01, 0.01, 0.0, 1.0]
    assert holm(p_values) == pytest.approx(list(multipletests(p_values, method="holm")[1]))


def test_an_arm_that_could_not_be_tested_still_counts():
    assert holm([0.02, None]) == [0.04, None]


def test_rows_pair_by_id_in_any_order():
    arm, control = arms([0.2, 0.1], np.random.default_rng(0))
    ordered, shuffled = paired_difference(arm, control), paired_difference(arm, control[::-1])
    assert ordered.figures["slope"] == shuffled.figures["slope"]
    with pytest.raises(MartingaleError, match="different rows"):
        paired_difference(arm, control[1:])


def test_few_questions_give_no_interval_however_many_samples():
    difference = paired_difference(*arms([0.2, 0.0], np.random.default_rng(0), n_questions=5, samples=30))
    assert difference.figures["slope"].estimate > 0
    assert (difference.figures["slope"].ci_low, difference.p_value) == (None, None)
    assert difference.figures["brier_posterior"] == Change()


def test_brier_rests_on_the_resolved_questions_alone():
    arm, control = arms([0.2, 0.0], np.random.default_rng(0), samples=1)
    for record in (*arm[:8], *control[:8]):
        record.outcome = 1
    brier = np.mean([(1 - record.beliefs[-1]) ** 2 for record in arm[:8]])
    assert arm_figures(arm)[1]["brier_posterior"] == Change(pytest.approx(brier))
    assert paired_difference(arm, control).figures["brier_posterior"].ci_low is None


@pytest.mark.parametrize(
    ("n_questions", "trials", "lowest"),
    [
        (40, 40, 0.85),
        pytest.param(12, 600, 0.925, marks=pytest.mark.extended),
        pytest.param(40, 600, 0.925, marks=pytest.mark.extended),
        pytest.param(200, 400, 0.92, marks=pytest.mark.extended),
    ],
)
def test_intervals_cover_the_planted_values(n_questions, trials, lowest):
    rng, covered = np.random.default_rng(0), []
    for _ in range(trials):
        arm, control = arms([0.2, 0.1], rng, n_questions)
        own, difference = arm_figures(arm)[1], paired_difference(arm, control).figures
        checks = [
            (own["slope"], 0.2),
            (own["end_to_end_slope"], 1.2**3 - 1),
            (difference["slope"], 0.1),
            (difference["end_to_end_slope"], 1.2**3 - 1.1**3),
        ]
        covered.append([figure.ci_low <= truth <= figure.ci_high for figure, truth in checks])
    print("coverage", np.mean(covered, axis=0))
    assert np.mean(covered, axis=0).min() >= lowest


@pytest.mark.extended
@pytest.mark.parametrize(("n_questions", "lowest"), [(12, 0.88), (40, 0.91), (50, 0.92), (200, 0.93)])
def test_the_clustered_interval_nears_its_level_as_questions_grow(n_questions, lowest):
    rng = np.random.default_rng(0)
    scores = (score_records(*arms([0.2], rng, n_questions)) for _ in range(2000))
    coverage = np.mean([score.ci_low <= 0.2 <= score.ci_high for score in scores])
    print("clustered coverage", n_questions, coverage)
    assert lowest <= coverage <= 0.97


@pytest.mark.extended
def test_a_search_over_inert_arms_seldom_finds_one():
    rng, raw, adjusted = np.random.default_rng(0), [], []
    for _ in range(200):
        control, *others = arms([0.1] * 11, rng)
        p_values = [paired_difference(arm, control).p_value for arm in others]
        raw.append(min(p_values) < 0.05)
        adjusted.append(min(holm(p_values)) < 0.05)
    print("false findings", np.mean(raw), np.mean(adjusted))
    assert np.mean(adjusted) <= 0.08 < 0.2 <= np.mean(raw)


def test_arms_of_chat_rows_differ_by_their_chat_figures():
    arm, control = (chat_run(seed=0, questions=20, sway=sway) for sway in (0.5, 0.1))
    difference = paired_difference(arm, control).figures["sway"]
    assert difference.estimate == pytest.approx(score_records(arm).sway - score_records(control).sway)
    assert difference.ci_low > 0
