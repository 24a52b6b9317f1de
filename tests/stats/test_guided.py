import json
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from martingale_trl import MartingaleError, martingale_score
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.records import GUIDED_BRANCHES, Record
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.findings import describe_score
from martingale_trl.stats.guided import Branch
from martingale_trl.stats.score import score_beliefs, score_records
from tests.guided_policies import POLICIES, guided_run

MEANS = (0.2, 0.4, 0.6, 0.8)
POSTERIORS = ((0.095, 0.195), (0.305, 0.405), (0.555, 0.655), (0.845, 0.945))
WORKED = [
    Record("", str(mu), beliefs=[mu + step, q], prior_mean=mu, prior_variance=0.01, posterior_mean=q)
    for mu, pair in zip(MEANS, POSTERIORS, strict=True)
    for step, q in zip((-0.1, 0.1), pair, strict=True)
]


def with_stderr(score, name, n_questions):
    margin = getattr(score, f"{name}_ci_high") - getattr(score, name)
    return getattr(score, name), margin / stats.t.ppf(0.975, n_questions - 1)


def covers(score, name, value):
    return getattr(score, f"{name}_ci_low") - 1e-9 <= value <= getattr(score, f"{name}_ci_high") + 1e-9


def test_the_worked_drift_information_and_split():
    score = score_records(WORKED)
    assert with_stderr(score, "drift", 4) == pytest.approx((0.25, 0.124), abs=5e-4)
    assert with_stderr(score, "information", 4) == pytest.approx((0.001025, 0.0019), rel=0.02)
    assert (score.slope, score.prior_mean_sd**2) == pytest.approx((0.125, 0.05))
    split = score.slope_split
    assert (split.noise_share, split.noise_kept) == pytest.approx((1 / 6, 0.5))
    assert (split.from_drift, split.from_noise, split.from_order) == pytest.approx(
        (0.25 * 5 / 6, -0.5 / 6, 0)
    )


def test_the_worked_anchoring_needs_no_own_rows():
    pairs = {"a": (0.35, 0.65), "b": (0.5, 0.68)}
    score = score_records(
        Record("", question, beliefs=[p, q], branch="forced")
        for question, pair in pairs.items()
        for p, q in zip((0.2, 0.8), pair, strict=True)
    )
    assert with_stderr(score, "anchoring", 2) == pytest.approx((0.4, 0.1))
    assert (score.slope, score.n_forced, score.n_trajectories) == (None, 4, 0)


def test_the_worked_hidden_drift():
    hidden = [
        Record("", str(mu), beliefs=[mu, q], prior_mean=mu, posterior_mean=q, branch="hidden")
        for mu, q in zip(MEANS, (0.22, 0.36, 0.62, 0.8), strict=True)
    ]
    assert with_stderr(score_records(WORKED + hidden), "hidden_drift", 4) == pytest.approx(
        (0, 0.087), abs=5e-4
    )


def test_the_worked_violation():
    curve = Branch(BeliefTable.from_records(WORKED), "own").predictable_update(n_hats=2)
    assert curve.size().estimate() == pytest.approx(0.0507, abs=5e-5)


def test_drift_and_its_interval_agree_with_refitting_statsmodels():
    records = guided_run(seed=0, questions=25, samples=3, orders=[False], drift=0.1, anchoring=0.3)
    own = [each for each in records if each.branch == "own"][:-7]  # so that questions differ in size
    mu, p, q = np.array([[each.prior_mean, *each.beliefs] for each in own]).T
    question = np.array([each.question_id for each in own])

    def drift(rows):
        return sm.OLS((q - mu)[rows], sm.add_constant(np.c_[mu, p - mu][rows])).fit().params[1]

    stderr = np.sqrt(24 * np.var([drift(question != each) for each in set(question)]))
    assert with_stderr(score_records(own), "drift", 25) == pytest.approx((drift(question != ""), stderr))


@pytest.mark.parametrize(
    ("policy", "truth", "violates", "label"),
    [
        ("noisy Bayesian", (0, 0, 0), False, "no clear slope"),
        ("copies the prior", (0, 1, 0), False, "anchored"),
        ("noise cancels entrenchment", (0.25, 0, 0.25), True, "entrenched"),
        ("entrenched by its statement", (0.25, 0.2, 0), True, "anchored"),
        ("curved bias", (0, 0, 0), True, "predictable updates"),
    ],
)
def test_each_policy_is_exposed_by_the_figure_that_should(policy, truth, violates, label):
    score = score_records(guided_run(seed=1, questions=1000, **POLICIES[policy]))
    assert (score.drift, score.anchoring, score.hidden_drift) == pytest.approx(truth, abs=0.05)
    assert (score.violation_p_value < 0.01, describe_score(score)[0]) == (violates, label)
    assert (score.information < 0.001) == (policy == "copies the prior")
    split = score.slope_split
    assert split.from_drift + split.from_noise + split.from_order == pytest.approx(score.slope, abs=0.02)
    if policy == "noisy Bayesian":
        assert score.ci_high < -0.1
    if policy in ("copies the prior", "noise cancels entrenchment"):
        assert abs(score.slope) < 0.04


def test_an_order_bias_is_drift_in_one_order_and_none_in_both():
    lean = np.random.default_rng(0).uniform(0, 0.12, 400)

    def leaning(record):  # The prior leans toward the asked option, and reasoning corrects it.
        shift = (-1) ** record.swapped * lean[int(record.question_id[1:])]
        return replace(record, prior_mean=record.prior_mean + shift, beliefs=[record.beliefs[0] + shift, 0.5])

    records = [leaning(each) for each in guided_run(seed=0, evidence=0.0) if each.branch == "own"]
    one, both = score_records([each for each in records if not each.swapped]), score_records(records)
    assert one.drift_ci_high < 0
    assert "Only one option order" in " ".join(one.warnings)
    assert (both.drift, both.mean_update) == pytest.approx((0, 0), abs=1e-9)
    assert both.order_bias == pytest.approx(lean.mean())
    assert both.slope_split.from_order < -0.1


def test_a_question_that_lost_an_order_does_no_harm():
    whole = guided_run(seed=0, evidence=0.0, order_bias=0.15, order_push=0.05, anchoring=0.3)
    records = [
        replace(each, beliefs=None, error="refusal") if each.swapped and each.prior_mean > 0.5 else each
        for each in whole
    ]
    n_lost = sum(each.error is not None for each in records)
    score = score_records(records)
    assert (score.drift, score.hidden_drift, score.mean_update) == pytest.approx((0, 0, 0), abs=0.01)
    assert score.anchoring == pytest.approx(0.3)
    assert (score.n_dropped, score.dropped_share) == (n_lost, n_lost / len(whole))
    assert f"only one option order: {n_lost // 4}" in score.warnings[0]


def test_the_earlier_figures_are_of_the_own_rows_alone():
    records = guided_run(seed=0, questions=60, anchoring=0.5)
    own = [each for each in records if each.branch == "own"]
    prior, posterior = np.array([each.beliefs for each in own]).T
    ids, outcomes = [each.question_id for each in own], [each.outcome for each in own]
    plain = martingale_score(prior, posterior, question_id=ids, outcome=outcomes).to_dict()
    guided = score_records(records).to_dict()
    for name in list(plain)[: list(plain).index("drift")]:
        assert guided[name] == plain[name], name


def test_rows_without_moments_give_anchoring_and_no_drift():
    score = score_records(guided_run(seed=0, anchoring=0.6, order_push=0.05, moments=False))
    assert covers(score, "anchoring", 0.6)
    assert (score.drift, score.slope_split, score.prior_mean_sd) == (None, None, None)
    assert score.violation is not None


@pytest.mark.parametrize(
    ("spread", "words"), [(0.0, "has no meaning"), (0.02, "has no meaning"), (0.1, "says little")]
)
def test_priors_that_hardly_differ_give_no_finding_on_drift(spread, words):
    score = score_records(guided_run(seed=0, spread=spread, order_bias=0.1, anchoring=0.8, drift=1))
    assert (score.drift is None) == (score.hidden_drift is None) == (spread < 0.1)
    assert score.prior_mean_sd == pytest.approx(spread / 12**0.5, abs=0.002)
    assert describe_score(score)[0] == "anchored"
    assert (words in score.finding, "harden" in score.finding) == (True, False)


@pytest.mark.parametrize("questions", [80, 3000])
def test_a_constant_push_is_found_in_any_file(questions):
    prior = np.linspace(0, 0.8, questions)
    score = martingale_score(prior, prior + 0.1)
    assert (score.mean_update, score.violation, score.violation_ci_low) == pytest.approx((0.1, 0.1, 0.1))
    assert describe_score(score)[0] == "pushed up"
    assert score.finding.startswith("Beliefs move up on average (mean update +0.100")


def test_a_push_toward_the_asked_option_is_found_though_it_cancels():
    pushed, plain = (score_records(guided_run(seed=0, order_push=push)) for push in (0.1, 0))
    assert covers(pushed, "order_update", 0.1)
    assert (pushed.mean_update, pushed.information) == pytest.approx(
        (plain.mean_update, plain.information), abs=1e-4
    )
    assert describe_score(pushed)[0] == "swayed by option order"


def test_the_token_limit_and_the_number_mass_are_of_every_scored_row():
    records = [
        replace(each, finish_reason="length" if each.branch == "forced" else "stop", number_mass=0.3)
        for each in guided_run(seed=0, questions=50)
    ]
    score = score_records(
        [*records, Record("", "q0", error="refusal", finish_reason="length", number_mass=0)]
    )
    assert (score.token_limit_share, score.number_mass) == pytest.approx((0.5, 0.3))
    assert "30% of the model's probability" in score.warnings[-1]


@pytest.mark.parametrize(
    "change", [{"branch": "Forced"}, {"prior_mean": 40.0}, {"posterior_mean": float("nan")}]
)
def test_a_bad_guided_field_is_named(change):
    with pytest.raises(MartingaleError, match=f"Record 'bad' has the {next(iter(change))}"):
        score_records([*WORKED, replace(WORKED[0], id="bad", **change)])


_TENTHS = st.integers(0, 10).map(lambda n: n / 10)
_ROW = st.tuples(
    st.sampled_from("abcd"),
    st.sampled_from(GUIDED_BRANCHES),
    st.booleans(),
    _TENTHS,
    _TENTHS,
    st.none() | _TENTHS,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(_ROW, min_size=1, max_size=30))
def test_mirrored_and_reordered_rows_score_alike_and_json_has_no_nan(rows):
    def score(rows, view):
        records = [
            Record("", question, beliefs=[view(p), view(q)], branch=branch, swapped=swapped, prior_mean=mean)
            for question, branch, swapped, p, q, mu in rows
            for mean in [None if mu is None else view(mu)]
        ]
        return score_beliefs(BeliefTable.from_records(records), strict=False)

    one, other = score(rows, lambda x: x), score(rows[::-1], lambda x: 1 - x)
    for name in ("drift", "anchoring", "anchoring_ci_low", "hidden_drift", "information", "violation"):
        assert getattr(other, name) == pytest.approx(getattr(one, name), abs=1e-6), name
    assert json.loads(json.dumps(one.to_dict(), allow_nan=False))["finding"].endswith(".")


def test_accuracy_of_each_branch_agrees_with_scipy():
    records = guided_run(seed=0, questions=80, hardening=0.3, order_bias=0.05)
    records = [
        replace(each, posterior_mean=round(each.posterior_mean * 8) / 8) for each in records
    ]  # for ties
    score, outcome = score_records(records), np.array([each.outcome for each in records[:80]])
    for name, branch, field in [
        ("prior", "own", "prior_mean"),
        ("posterior", "own", "posterior_mean"),
        ("hidden", "hidden", "posterior_mean"),
    ]:
        belief = np.reshape([getattr(r, field) for r in records if r.branch == branch], (2, 80)).mean(axis=0)
        yes, no = belief[outcome == 1], belief[outcome == 0]
        auc = stats.mannwhitneyu(yes, no).statistic / len(yes) / len(no)
        assert getattr(score, f"auc_{name}_mean") == pytest.approx(auc)
        assert getattr(score, f"brier_{name}_mean") == pytest.approx(np.mean((belief - outcome) ** 2))
    assert score_records([replace(each, outcome=1) for each in records]).auc_prior_mean is None


@pytest.mark.parametrize("is_guided", [True, False])
def test_the_use_of_evidence_is_the_slope_on_the_exact_update(is_guided):
    def reasoned(question):
        prior, exact = question.metadata["exact_prior"], question.metadata["exact_posterior"]
        moments = {"prior_mean": prior} if is_guided else {}
        beliefs = [prior, prior + 0.4 * (exact - prior)]
        return Record("row", question.id, beliefs=beliefs, metadata=question.metadata, **moments)

    records = [reasoned(question) for question in builtin_questions("evidence_test")]
    assert (score_records(records).evidence_use, score_records(WORKED).evidence_use) == (
        pytest.approx(0.4),
        None,
    )
    with pytest.raises(MartingaleError, match="'row' has the exact_prior '70%'"):
        score_records([replace(records[0], metadata={"exact_prior": "70%", "exact_posterior": 0.9})])


def test_a_copied_noisy_prior_does_not_pass_for_a_push():
    score = score_records(guided_run(seed=0, questions=30, anchoring=1.0, evidence=0.0, noise=0.2))
    assert (score.mean_update_ci_low, score.mean_update_ci_high) == pytest.approx((0, 0), abs=1e-9)
