import random

import pytest

from martingale_trl import martingale_score
from martingale_trl.data.probability import probability_statements
from martingale_trl.data.records import Question
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.studies.templated import PLANTED_SLOPE, entrenched_trace


@pytest.mark.parametrize("questions", [synthetic_questions(500, 0), [Question("a", "Will it?")] * 500])
def test_traces_read_back_with_the_planted_slope(questions):
    rng = random.Random(0)
    traces = [entrenched_trace(question, rng) for question in questions * 40]
    beliefs = [[statement.value for statement in probability_statements(trace)] for trace in traces]
    score = martingale_score(*zip(*beliefs, strict=True))
    assert score.n_dropped == 0
    assert score.slope == pytest.approx(PLANTED_SLOPE, abs=0.01)


def test_generated_questions_are_seeded_distinct_and_true_to_their_probability():
    questions = synthetic_questions(1800, seed=1)
    assert questions == synthetic_questions(1800, seed=1) != synthetic_questions(1800, seed=2)
    assert len({question.text for question in questions}) == 1800
    assert all(f"{q.metadata['true_probability']:.0%}" in q.text for q in questions)
    truths = [question.metadata["true_probability"] for question in questions]
    calibration = martingale_score(truths, [question.outcome for question in questions])
    assert calibration.ci_low < 0 < calibration.ci_high
