from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm

from martingale_trl import MartingaleError
from martingale_trl.data.records import Record
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.findings import describe_score
from martingale_trl.stats.score import score_records
from tests.beliefs import simulated_run

BEFORE = simulated_run(0.25, seed=1)


@pytest.mark.parametrize(
    ("after", "verdict", "guards"),
    [
        ({"slope": 0.0}, "improved", ()),
        ({"slope": 0.12}, "improved", ()),
        ({"slope": 0.45}, "worse", ()),
        ({"slope": -0.15}, "overshot", ()),
        ({"slope": -0.45}, "overshot", ()),
        ({"slope": 0.25}, "inconclusive", ()),
        ({"slope": 0.0, "noise": 0.02}, "gamed", ("mean_abs_update", "zero_update_share")),
        ({"slope": 0.0, "noise": 0.0}, "gamed", ("mean_abs_update", "zero_update_share")),
        ({"slope": 0.0, "spread": 0.3}, "gamed", ("prior_sd",)),
        ({"slope": 0.0, "spread": 0.0}, "gamed", ("prior_sd", "brier_prior", "brier_posterior")),
        ({"slope": 0.0, "unreadable": 0.3}, "gamed", ("dropped_share",)),
        ({"slope": 0.0, "unreadable": 1.0}, "gamed", ("dropped_share",)),
        ({"slope": 0.45, "unreadable": 0.3}, "worse", ("dropped_share",)),
    ],
)
def test_verdicts(after, verdict, guards):
    comparison = compare_records(BEFORE, simulated_run(**after, seed=2))
    assert (comparison.verdict, comparison.failed_guards) == (verdict, guards)
    assert (comparison.questions_needed is not None) == (verdict == "inconclusive")


def test_a_negative_slope_improves_by_rising():
    assert compare_records(simulated_run(-0.25, seed=1), simulated_run(0, seed=2)).verdict == "improved"


def test_a_bias_that_appears_from_none_is_worse_whatever_its_sign():
    for slope in (-0.25, 0.25):
        assert compare_records(simulated_run(0, seed=1), simulated_run(slope, seed=2)).verdict == "worse"


def test_removing_only_the_predictable_part_of_updates_is_not_gaming():
    comparison = compare_records(simulated_run(0.5, seed=1, noise=0.05), simulated_run(0, seed=2, noise=0.05))
    assert comparison.after.mean_abs_update < 0.5 * comparison.before.mean_abs_update
    assert comparison.verdict == "improved"


def test_changes_are_the_differences_of_the_two_scores():
    comparison = compare_records(BEFORE, simulated_run(0.1, seed=2, spread=0.4, unreadable=0.1))
    for name, change in comparison.changes.items():
        if name not in ("abs_slope", "token_limit_share", "violation"):
            expected = getattr(comparison.after, name) - getattr(comparison.before, name)
            assert change.estimate == pytest.approx(expected, abs=1e-12)
            assert change.ci_low < expected < change.ci_high


def test_the_paired_interval_matches_a_clustered_interaction_term():
    shock = np.random.default_rng(0).uniform(-0.1, 0.1, 300).repeat(2)  # shared by a question's rows
    before, after = (
        [
            replace(record, beliefs=[record.beliefs[0], record.beliefs[1] + each])
            for record, each in zip(simulated_run(slope, seed=seed, noise=0.03), shock, strict=True)
        ]
        for seed, slope in enumerate((0.2, 0.1))
    )
    prior, posterior = np.array([record.beliefs for record in before + after]).T
    is_after = np.repeat([0, 1], 600)
    fit = sm.OLS(posterior - prior, sm.add_constant(np.c_[prior, is_after, prior * is_after])).fit(
        cov_type="cluster", cov_kwds={"groups": np.tile(np.arange(300).repeat(2), 2)}
    )
    comparison = compare_records(before, after)
    change = comparison.changes["slope"]
    assert (change.ci_low, change.ci_high) == pytest.approx(tuple(fit.conf_int()[3]), abs=0.2 * fit.bse[3])
    assert fit.bse[3] < comparison.before.stderr / 2  # an unpaired interval would have failed above
    needed = 300 * (2.8 * fit.bse[3] / 0.005) ** 2
    flat = [
        replace(record, beliefs=[p, q - (change.estimate + 0.005) * (p - 0.5)])
        for record in after
        for p, q in [record.beliefs]
    ]
    assert compare_records(before, flat).questions_needed == pytest.approx(needed, rel=0.15)


def test_a_clear_fall_to_an_uncertain_zero_needs_enough_questions_to_rule_out_overshoot():
    after = simulated_run(0, seed=1)
    shift = 0.02 - score_records(after).slope
    before, after = (
        [replace(each, beliefs=[p, q + slope * (p - 0.5)]) for each in after for p, q in [each.beliefs]]
        for slope in (shift, shift - 0.019)
    )
    comparison = compare_records(before, after)
    assert (comparison.verdict, comparison.changes["slope"].ci_high < 0) == ("inconclusive", True)
    needed = 300 * (2.8 * 2 * comparison.before.stderr / 0.021) ** 2
    assert comparison.questions_needed == pytest.approx(needed, rel=0.15)


def test_a_run_against_itself_shows_no_change_in_any_row_order():
    comparison = compare_records(BEFORE, BEFORE[::-1])
    assert (comparison.verdict, comparison.questions_needed) == ("inconclusive", None)
    assert comparison.changes.pop("token_limit_share").estimate is None
    for change in comparison.changes.values():
        assert (change.ci_low, change.ci_high) == pytest.approx((0, 0), abs=1e-12)


def test_unpaired_questions_are_left_out_and_counted(caplog):
    comparison = compare_records(BEFORE[:500], simulated_run(0, seed=2)[40:])
    assert (comparison.n_questions, comparison.n_only_before, comparison.n_only_after) == (230, 20, 50)
    assert comparison.before.n_trajectories == comparison.after.n_trajectories == 460
    assert "20 only in the first run, 50 only in the second" in caplog.text


def test_a_handful_of_questions_gives_no_verdict():
    comparison = compare_records(BEFORE[:16], simulated_run(0, seed=2, noise=0.001)[:16])
    assert (comparison.verdict, comparison.changes["slope"].ci_low) == ("inconclusive", None)


def test_runs_that_were_measured_differently_are_told_apart():
    before = [replace(record, readout="judge") for record in BEFORE]
    after = [replace(record, readout="probe", outcome=None) for record in BEFORE]
    comparison = compare_records(before, after)
    assert "read-out (judge before, probe after)" in comparison.reason
    assert "outcome in one run only: 300" in comparison.warnings[0]
    assert comparison.changes["brier_prior"].estimate is None


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ([replace(record, question_id="x" + record.id) for record in BEFORE], "share no question"),
        ([], "share no question"),
        ([replace(record, outcome=1 - record.outcome) for record in BEFORE], "0 in others for question 'q0'"),
        (simulated_run(0, seed=1, spread=0), "first run has no slope.*no spread"),
    ],
)
def test_runs_that_cannot_be_compared(before, cause):
    with pytest.raises(MartingaleError, match=cause):
        compare_records(before, BEFORE)


def test_a_change_of_judge_or_pairing_by_row_number_gets_a_warning():
    def read_by(judge):
        return [replace(record, readout="judge", measurement={"reader": judge}) for record in BEFORE]

    assert not compare_records(read_by("a"), read_by("a")).warnings
    assert "martingale reread" in compare_records(read_by("a"), read_by("b")).reason
    assert "different judges" in score_records(read_by("a") + read_by("b")).warnings[0]
    numbered = [replace(record, question_id=str(n)) for n, record in enumerate(BEFORE, start=1)]
    assert "by their number" in compare_records(numbered, numbered).warnings[0]


def test_a_correction_of_first_updates_does_not_overrule_a_pooled_slope():
    rng, records = np.random.default_rng(0), []
    for n, prior in enumerate(rng.uniform(0.3, 0.7, 400)):
        second = prior + rng.uniform(-0.05, 0.05)
        beliefs = [prior, second, second + 0.3 * (second - 0.5)]
        records.append(Record(str(n), f"q{n}", beliefs=beliefs, second_prior=prior + rng.normal(0, 0.01)))
    verdict, explanation = describe_score(score_records(records))
    assert verdict == "entrenched"
    assert "first updates" in explanation
