from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from martingale_trl.data.config_file import build_config
from martingale_trl.data.records import Question, Record
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.questions.curriculum import Curriculum, CurriculumSettings, in_order
from martingale_trl.runs.questions.difficulty import BUCKETS, buckets_by_brier, buckets_by_column

# Question n has the posterior 1 - n/40 and came true, so its bucket is n // 10.
QUESTIONS = [Question(f"é:/{n}", f"Q{n}?", outcome=1, metadata={"level": n}) for n in range(40)]


def number_of(row):
    return int(row.question_id.rpartition("/")[2])


def bucket_of(row):
    return BUCKETS[number_of(row) // 10]


def sample(questions, samples=1, fails=lambda n, k: False):
    records = []
    for question in questions:
        n = question.metadata["level"]
        for k in range(samples):
            record = Record(f"{question.id}#{k}", question.id, question.text, f"So {k}.", outcome=1)
            record.beliefs = None if fails(n, k) else [0.3 + (n * 7 + k) % 10 / 25, 1 - n / 40]
            records.append(record)
    return records


def curriculum(schedule, steps_per_round=None, rounds=3, rows_per_step=4, **others):
    chosen = CurriculumSettings(schedule, steps_per_round)
    return Curriculum(
        chosen, QUESTIONS, sample(QUESTIONS), rounds=rounds, rows_per_step=rows_per_step, **others
    )


def arranged(plan, **options):
    return plan.arrange(sample(plan.questions, plan.samples_per_question, **options))


def test_brier_buckets_are_quarters_or_follow_the_edges():
    by_rank = buckets_by_brier(QUESTIONS, sample(QUESTIONS), None).bucket_of
    assert [by_rank[q.id] for q in QUESTIONS] == [name for name in BUCKETS for _ in range(10)]
    by_edge = buckets_by_brier(QUESTIONS, sample(QUESTIONS), (0.01, 0.25, 0.81)).bucket_of
    assert Counter(by_edge.values()) == {"easy": 5, "medium": 16, "hard": 16, "too_hard": 3}


def test_questions_without_an_outcome_or_a_reading_are_counted(caplog):
    questions = [replace(q, outcome=None) for q in QUESTIONS[:3]] + QUESTIONS[3:]
    start = sample(questions, fails=lambda n, k: n == 5)
    made = Curriculum(CurriculumSettings("easy"), questions, start, rounds=1, rows_per_step=4)
    assert sorted(made.to_dict()["questions_in_no_bucket"].values()) == [1, 3]
    assert sum(made.to_dict()["questions_by_bucket"].values()) == 36
    assert "4 questions are in no bucket" in caplog.text


def test_a_column_holds_names_or_numbers():
    def buckets(*cells):
        questions = [Question(str(n), "Q?", metadata={"level": cell}) for n, cell in enumerate(cells)]
        return buckets_by_column(questions, "level", None)

    named = buckets("Easy", "too-hard", "", "Too hard")
    assert (named.bucket_of, named.drops) == (
        {"0": "easy", "1": "too_hard", "3": "too_hard"},
        {"no level": 1},
    )
    assert buckets("10", 9, 0, 2.5).bucket_of == {"2": "easy", "3": "medium", "1": "hard", "0": "too_hard"}
    for cells, message in [
        (["easy", "tough"], "question '1'.*tough"),
        ([1, True], "question '1'"),
        ([1, "nan"], "question '1'"),
        (["easy", 3], "mixes names"),
        ([2, 2], "the same `level`"),
        ([None], "no question has a value"),
    ]:
        with pytest.raises(MartingaleError, match=message):
            buckets(*cells)


def test_only_brier_buckets_need_the_start():
    assert CurriculumSettings("easy").needs_starting_rollouts
    for chosen in (CurriculumSettings(), CurriculumSettings("hard", bucket_column="level")):
        assert not chosen.needs_starting_rollouts
        assert len(arranged(Curriculum(chosen, QUESTIONS, rounds=1, rows_per_step=4).plan(1)).records) == 40


@settings(max_examples=40)
@given(
    stages=st.lists(st.tuples(st.sampled_from(BUCKETS), st.integers(1, 5)), min_size=1, max_size=4),
    steps=st.integers(1, 6),
    rows_per_step=st.integers(1, 5),
    failing=st.integers(3, 9),
)
def test_stages_change_on_their_steps_across_rounds_despite_failed_rows(
    stages, steps, rows_per_step, failing
):
    expected = [name for name, length in stages for _ in range(length)]
    rounds = len(expected) // steps + 1
    expected += [stages[-1][0]] * (rounds * steps - len(expected))
    made = curriculum(",".join(f"{name}:{length}" for name, length in stages), steps, rounds, rows_per_step)
    stored = sample(QUESTIONS, 2, fails=lambda n, k: (n + k) % failing == 0)
    rows = [row for n in range(1, rounds + 1) for row in made.plan(n).arrange(stored).records]
    assert [bucket_of(row) for row in rows] == [name for name in expected for _ in range(rows_per_step)]
    assert all(row.beliefs for row in rows)


@pytest.mark.parametrize(
    "schedule", ["unfiltered", "too_hard", "easy=3,hard=1", "easy:7, medium:11, hard:12"]
)
def test_every_schedule_gets_the_same_budget_of_fresh_rows(schedule):
    for number in (1, 2, 3):
        rows = arranged(curriculum(schedule).plan(number))
        assert len({row.id for row in rows.records}) == len(rows.records) == 40
        assert rows.repeated == 0


def test_a_mix_holds_within_each_step():
    rows = arranged(curriculum("easy=3,hard=1").plan(1)).records
    for step in range(10):
        assert Counter(map(bucket_of, rows[4 * step : 4 * step + 4])) == {"easy": 3, "hard": 1}


def test_a_small_budget_samples_few_questions_and_others_each_round_and_seed():
    def asked(round_number, seed):
        return [
            question.id for question in curriculum("unfiltered", 2, seed=seed).plan(round_number).questions
        ]

    assert len(asked(1, 0)) == 9
    assert asked(1, 0) == asked(1, 0)
    assert set(asked(1, 0)) not in (set(asked(2, 0)), set(asked(1, 1)))


def test_rows_spread_over_questions_whatever_their_order_in_the_file():
    plan, stored = curriculum("easy", 5).plan(1), sample(QUESTIONS, 5)
    rows = plan.arrange(stored)
    assert set(Counter(map(number_of, rows.records)).values()) == {2}
    assert (rows.unused, rows.records) == (180, plan.arrange(stored[::-1]).records)


def test_a_short_bucket_repeats_rows_and_says_so(caplog):
    plan = curriculum("easy", 5).plan(1)
    rows = plan.arrange(
        sample(QUESTIONS, fails=lambda n, k: n == 0), lambda r: "no" if number_of(r) == 1 else None
    )
    assert (rows.repeated, rows.drops, rows.unused) == (12, {"unreadable belief": 1, "no": 1}, 30)
    assert len({row.id for row in rows.records}) == 20
    assert "needs 20 rows of 'easy' and has 8" in caplog.text
    with pytest.raises(MartingaleError, match=r"no usable rollout.*'easy'.*10 unreadable"):
        plan.arrange(sample(QUESTIONS, fails=lambda n, k: n < 10))


@pytest.mark.parametrize(
    "schedule",
    [
        "",
        "tough",
        "easy,hard",
        "easy:",
        "easy:0",
        "easy:1.5",
        "easy:2,hard",
        "easy=nan",
        "easy=1,easy=2",
        "easy=1,hard:2",
        "unfiltered=1,hard=1",
    ],
)
def test_a_bad_schedule_is_refused(schedule):
    with pytest.raises(MartingaleError, match="schedule is"):
        CurriculumSettings(schedule)


def test_a_curriculum_that_cannot_hold_is_refused():
    with pytest.raises(MartingaleError, match=r"takes 600 steps.*make 30.*steps_per_round to 200"):
        curriculum("easy:200,medium:200,hard:200")
    with pytest.raises(MartingaleError, match="do not fill one step"):
        curriculum("easy", rows_per_step=64)
    unresolved = [replace(question, outcome=None) for question in QUESTIONS]
    with pytest.raises(MartingaleError, match=r"needs 'hard'.*40 no outcome"):
        Curriculum(CurriculumSettings("hard"), unresolved, [], rounds=1, rows_per_step=4)
    with pytest.raises(MartingaleError, match="share_prompts"):
        in_order({"share_prompts": True})
    with pytest.raises(MartingaleError, match="took 39 rows"):
        curriculum("easy").plan(1).check_trained(rows=39, steps=10)


def test_unfiltered_shares_no_round_with_a_bucket():
    """Both would take the same rows, and no count would show it."""
    for schedule in ("easy:2,unfiltered:2", "unfiltered:6,hard:2"):
        with pytest.raises(MartingaleError, match="multiple of steps_per_round"):
            curriculum(schedule, 4)
    made = curriculum("easy:1,hard:3,unfiltered:4", 4)
    assert [set(made.plan(number).slots) for number in (1, 2)] == [{"easy", "hard"}, {"unfiltered"}]


def test_settings_come_from_yaml_values():
    values = {"schedule": "hard", "bucket_edges": [0, 0.2, 0.5]}
    assert build_config(CurriculumSettings, values, "run.yaml").bucket_edges == (0, 0.2, 0.5)
    with pytest.raises(MartingaleError, match="three rising"):
        build_config(CurriculumSettings, {"bucket_edges": [0.3, 0.2, 0.5]}, "run.yaml")


def test_the_real_trainer_meets_each_bucket_on_its_steps(tmp_path):
    from martingale_trl import MartingaleTrainer
    from tests.tiny import tiny_model, tiny_tokenizer
    from tests.training.helpers import make_config

    seen = {}

    class Watched(MartingaleTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            rows = inputs["micro_batch"].rows
            seen.setdefault(self.state.global_step, []).extend(bucket_of(row.record) for row in rows)
            return super().compute_loss(model, inputs, *args, **kwargs)

    plan = curriculum("easy:5,medium:2,hard:1", steps_per_round=4, rounds=2).plan(2)
    rows = arranged(plan, fails=lambda n, k: n % 3 == 0).records
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    args = make_config(tmp_path, **in_order(batch))
    trainer = Watched(tiny_model(), args, train_dataset=rows, processing_class=tiny_tokenizer())
    trainer.train()
    assert seen == {step: [name] * 4 for step, name in enumerate(["easy", "medium", "medium", "hard"])}
    plan.check_trained(rows=trainer.state.log_history[0]["rows"], steps=trainer.state.global_step)
