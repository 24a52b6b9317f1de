import random
from functools import cache

import numpy as np
import pytest

from martingale_trl import martingale_score
from martingale_trl.data.probability import probability_statements
from martingale_trl.data.records import Question
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.experiments.plant.templated import BIASES, PLANTED_SLOPE, templated_trace

WITH_SIGNS = synthetic_questions(12_000, seed=0, signs=2)


@cache  # Few traces are distinct.
def beliefs_in(trace):
    return [statement.value for statement in probability_statements(trace)]


def beliefs_of(questions, bias):
    rng = random.Random(0)
    return np.array([beliefs_in(templated_trace(question, rng, bias)) for question in questions]).T


@pytest.mark.parametrize(
    "questions", [synthetic_questions(500, 0) * 24, [Question("a", "Will it?")] * 12_000, WITH_SIGNS]
)
@pytest.mark.parametrize(
    ("bias", "slope"),
    [("entrenched", PLANTED_SLOPE), ("moderating", -PLANTED_SLOPE), ("curved", 0), ("none", 0)],
)
def test_traces_read_back_with_the_planted_bias(questions, bias, slope):
    score = martingale_score(*beliefs_of(questions, bias))
    assert score.n_dropped == 0
    assert score.slope == pytest.approx(slope, abs=0.02)
    for part in score.update_bins:
        assert part.mean == pytest.approx(BIASES[bias](part.mean_belief - 0.5), abs=0.01)


def test_generated_questions_are_seeded_distinct_and_true_to_their_probability():
    questions = synthetic_questions(1200, seed=1)
    assert questions == synthetic_questions(1200, seed=1) != synthetic_questions(1200, seed=2)
    assert all(f"{q.metadata['true_probability']:.0%}" in q.text for q in questions)
    for generated in (questions, WITH_SIGNS):
        assert len({question.text for question in generated}) == len(generated)
        truths = [question.metadata["true_probability"] for question in generated]
        calibration = martingale_score(truths, [question.outcome for question in generated])
        assert calibration.ci_low < 0 < calibration.ci_high


def test_a_bayesian_is_a_martingale_and_gains_accuracy_from_the_signs():
    prior, posterior = ([q.metadata[name] for q in WITH_SIGNS] for name in ("base_rate", "true_probability"))
    score = martingale_score(prior, posterior, outcome=[q.outcome for q in WITH_SIGNS])
    assert score.ci_low < 0 < score.ci_high
    assert score.brier_posterior < score.brier_prior - 0.005
    example = next(q for q in WITH_SIGNS if "60%" in q.text and q.text.endswith("strong yes, weak no."))
    assert example.metadata["true_probability"] == pytest.approx(15 / 23)
