import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from martingale_trl.data.record_files import records_from_rows
from martingale_trl.data.records import Record, count_drops, describe_drops
from martingale_trl.errors import MartingaleError

PAIR = {"prior": 0.2, "posterior": 0.4}
USER = {"role": "user", "content": "Rain?"}


def read(row):
    [record] = records_from_rows([row], "rows")
    return record


def test_training_rows():
    row = {"question+context": "Q", "answer": "A", "prior": 0.1, "actual_delta": 0.2, "y_resolve": 1}
    record = read(row | {"stated_p": 0.9})
    assert (record.id, record.prompt, record.completion) == ("1", "Q", "A")
    assert (record.beliefs, record.outcome, record.stated_probability) == ([0.1, 0.3], 1, 0.9)
    assert record.metadata == {}


def test_judge_output_keeps_its_failed_rows():
    row = {"id": 7, "qtext": "Q", "first_option": "Yes", "resolution": "YES", "trace": "T"} | PAIR
    good, null, failed = records_from_rows(
        [row, row | {"prior": None}, {"id": 8, "error": "timeout: 60 s"}], "rows"
    )
    assert (good.question_id, good.completion, good.beliefs, good.outcome) == ("7", "T", [0.2, 0.4], 1)
    assert (null.beliefs, null.error, null.completion) == (None, "unreadable belief", "T")
    assert failed.drop_cause == "timeout"


def test_simulation_output():
    record = read({"arm": "alone", "prior": 0.2, "post": 0.4, "resolution": "no"})
    assert record == Record("1", "1", beliefs=[0.2, 0.4], outcome=0, metadata={"arm": "alone"})


@pytest.mark.parametrize(
    "cell",
    [[0, 0.25, 1], (0, 0.25, 1), np.array([0, 0.25, 1]), "[0, 0.25, 1]", "[0.   0.25 1.  ]", "0; 0,25; 100%"],
)
def test_step_beliefs(cell):
    assert read({"problem_id": "a", "beliefs": cell}) == Record("1", "a", beliefs=[0, 0.25, 1])


@pytest.mark.parametrize("empty", [None, math.nan, np.float32("nan"), "", " NaN ", "n/a"])
def test_empty_beliefs_are_counted_drops(empty):
    rows = [{"beliefs": empty}, {"beliefs": [0.1, empty, 0.3]}, PAIR | {"prior": empty}, {"beliefs": []}]
    rows += [{"prior": 0.5, "actual_delta": empty}, {"beliefs": [0.5]}, PAIR]
    drops = count_drops(records_from_rows(rows, "rows"))
    assert describe_drops(drops) == "6 rows dropped (5 unreadable belief, 1 only one belief)"


def test_drops_are_described_on_one_line():
    assert describe_drops({}) == "no rows dropped"
    line = describe_drops({f"cause\n{number}": 1 for number in range(20)})
    assert line.startswith("20 rows dropped (1 cause 0, ")
    assert line.endswith("12 for other causes)")


@given(st.floats(0, 1), st.sampled_from([0.0, 1.0]) | st.floats(0, 1), st.sampled_from([float, np.float32]))
def test_round_off_in_the_update_stays_in_range(prior, posterior, dtype):
    record = read({"prior": dtype(prior), "actual_delta": dtype(posterior - prior)})
    assert 0 <= record.beliefs[1] <= 1
    assert record.beliefs[1] == pytest.approx(posterior, abs=1e-6)


@pytest.mark.parametrize("missing", [None, math.nan, "", "unresolved", "CANCEL"])
@pytest.mark.parametrize("extra", [{}, {"first_option": "Yes"}, {"first_option": "Ann"}])
def test_a_missing_outcome_is_not_no(missing, extra):
    assert read(PAIR | extra | {"resolution": missing}).outcome is None
    assert read(PAIR | extra).outcome is None


@pytest.mark.parametrize(
    ("first", "resolution", "outcome"),
    [
        ("Yes", "yES", 1),
        ("YES", "No", 0),
        ("No", "NO", 1),
        ("no", "Yes", 0),
        ("Ann", " ann.", 1),
        ("Ann", "Bo", 0),
        (None, "TRUE", 1),
        (None, False, 0),
        (None, 1.0, 1),
        (None, "0.00E+00", 0),
    ],
)
def test_outcomes_have_any_case_and_follow_the_first_option(first, resolution, outcome):
    assert read(PAIR | {"first_option": first, "resolution": resolution}).outcome == outcome


@pytest.mark.parametrize("prompts", [["A", "B"], [[USER], [USER | {"content": "Snow?"}]]])
def test_samples_of_one_question_share_its_id_in_any_order(prompts):
    rows = [PAIR | {"id": index, "prompt": prompts[index % 2]} for index in range(3)]
    a, b, again = (record.question_id for record in records_from_rows(rows, "rows"))
    assert a == again != b
    assert read(rows[1]).question_id == b
    assert read(rows[1] | {"question_id": 7.0}).question_id == "7"
    assert read(rows[1] | {"question_id": "NA"}).question_id == b


def test_conversational_rows_lose_nothing():
    reply = {"role": "assistant", "content": "P = 0.4", "reasoning_content": "Hmm."}
    row = {
        "prompt": [USER | {"name": None}],
        "completion": [reply],
        "completion_ids": [5, 0],
        "temperature": 1,
    }
    record = read(PAIR | row)
    assert record.prompt == [USER]
    assert record.completion == "<think>\nHmm.\n</think>\n\nP = 0.4"
    assert (record.completion_ids, record.temperature) == ([5, 0], 1.0)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"prior": 35}, "`prior` is 35.*divide it by 100"),
        (PAIR | {"prior": -0.1}, "between 0 and 1"),
        (PAIR | {"prior": math.inf}, "not a number"),
        (PAIR | {"prior": 10**400}, "not a number"),
        (PAIR | {"prior": True}, "not a number"),
        (PAIR | {"posterior": "likely"}, "`posterior` is 'likely'"),
        ({"beliefs": [0.5, 1.01]}, "between 0 and 1"),
        ({"prior": 0.9, "actual_delta": 0.2}, "is 1.1"),
        ({"prior": 0.2, "final": 0.4}, "no `posterior` column.*'final'"),
        (PAIR | {"format_version": 99}, "upgrade"),
        (PAIR | {"outcome": 0.63}, "not an outcome"),
        (PAIR | {"first_option": "Ann", "resolution": "yes"}, "not an outcome"),
        (PAIR | {"options": ["0", "1"], "resolution": "1"}, "could be an option's name"),
        (PAIR | {"y": 1, "y_resolve": 0}, "both name the same field"),
        (PAIR | {"beliefs": [0.2, 0.9]}, "remove one"),
        (PAIR | {"actual_delta": -0.1}, "remove one"),
        (PAIR | {"error": 0.04}, "rename it"),
        (PAIR | {"completion_ids": [1.5]}, "whole numbers"),
        (PAIR | {"prompt": ["hello"]}, "needs `role` and `content`"),
        (PAIR | {"completion": [USER]}, "one assistant message"),
        ([0.2, 0.4], "not a row"),
    ],
)
def test_errors_name_the_source_the_row_and_the_cause(row, cause):
    with pytest.raises(MartingaleError, match=f"^my rows, row 2: .*{cause}"):
        records_from_rows([PAIR, row], "my rows")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content"]), inner),
    max_leaves=5,
)
COLUMNS = [
    "id",
    "beliefs",
    "prior",
    "actual_delta",
    "y",
    "options",
    "prompt",
    "completion",
    "error",
    "metadata",
]


@given(st.dictionaries(st.sampled_from(COLUMNS), JSON_VALUES, max_size=2))
def test_any_cell_gives_a_valid_record_or_a_clear_error(cells):
    try:
        record = read(PAIR | cells)
    except MartingaleError:
        return
    assert record.outcome in (0, 1, None)
    assert record.error or all(0 <= belief <= 1 for belief in record.beliefs)


@pytest.mark.parametrize(
    "cells",
    [
        {"first_option": "Lakers", "resolution": "Not resolved"},
        {"first_option": "Lakers", "resolution": "N/A (cancelled)"},
        {"resolved": False, "resolution": 0},
        {"resolved": "false", "resolution": 0.63},
    ],
)
def test_an_open_question_has_no_outcome(cells):
    assert records_from_rows([PAIR | cells], "rows")[0].outcome is None


def test_samples_with_one_title_are_one_question():
    records = records_from_rows([PAIR | {"title": title} for title in "aab"], "rows")
    assert records[0].question_id == records[1].question_id != records[2].question_id


@pytest.mark.parametrize("column", ["question_id", "question", "id"])
@pytest.mark.parametrize("gap", [{}, {"question_id": "", "question": "", "id": ""}, {"question_id": "-"}])
def test_a_gap_in_what_names_the_question_is_refused(column, gap):
    named = PAIR | {column: "a"}
    for rows in ([named, PAIR | gap], [PAIR | gap, named]):
        with pytest.raises(MartingaleError, match=r"row 2: .*fill in `question_id`"):
            records_from_rows(rows, "rows")
    assert len(records_from_rows([named, {"error": "timeout"}], "rows")) == 2
