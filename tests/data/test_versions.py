"""What files of each format version rely on."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from martingale_trl.data.questions import read_questions
from martingale_trl.data.record_files import read_records, record_row, records_from_rows, write_records
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError

MESSAGES = [{"role": "user", "content": "Rain?"}]


def saved(tmp_path, *rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_implied_ids_stay_so_that_old_and_new_runs_pair(tmp_path):
    questions = read_questions(
        saved(tmp_path, {"question": "Rain?"}, {"question": "Rain?", "context": "Wet."})
    )
    pair = {"prior": 0.2, "posterior": 0.3}
    records = read_records(saved(tmp_path, pair | {"question": "Rain?"}, pair | {"prompt": MESSAGES}))
    assert [question.id for question in questions] == ["b34366a138cbe122", "319fdbe1572ddc2b"]
    assert [record.question_id for record in records] == ["b34366a138cbe122", "2455b2b974626eab"]


def test_the_stand_ins_of_a_large_file_are_undone(tmp_path):
    """Only files of over 10 MiB are written with these, so no stored example has them."""
    ids = {"format_version": 1, "id": "a#0", "question_id": "a"}
    numbers = ("outcome", "stated_probability", "second_prior", "temperature", "top_p")
    empty = {name: {} for name in (*numbers, "beliefs", "prompt_ids", "completion_ids", "logprobs")}
    failed = ids | empty | {"readout": "", "finish_reason": "", "error": "refusal", "metadata": "{}"}
    later = ids | {
        "prompt": json.dumps(MESSAGES),
        "beliefs": [0.2, 0.3],
        "error": "",
        "metadata": '{"arm": 1}',
    }
    assert read_records(saved(tmp_path, failed, later)) == [
        Record("a#0", "a", error="refusal"),
        Record("a#0", "a", prompt=MESSAGES, beliefs=[0.2, 0.3], metadata={"arm": 1}),
    ]


PAIR = {"prior": 0.2, "posterior": 0.3}
GUIDED = {"max_new_tokens": 48, "guided_form": "prefill", "reader": "ab12", "thinking": False}
CHAT = Record(
    "a#0",
    "a",
    prompt=MESSAGES,
    beliefs=[0.2, 0.5, 0.7],
    metadata={"reader": "Ana", "thinking": "fast"},
    branch="evidence",
    measurement=GUIDED,
    answers=[0.1, 0.5, 1],
    answer_mass=0.9,
    choice_answers=[[0.1, 0.4, 0.5], [0.5, 0.25, 0.25], [1, 0, 0]],
    right_choice=2,
    first_reply=0,
    pressure=0,
    passages="evidence_for",
    evidence_favours=1,
)


@pytest.mark.parametrize(
    ("version", "ours", "theirs"),
    [
        (2, GUIDED, {"topic": "x"}),
        (2, {"guided_form": "two_turn", "reader": "ab12", "max_new_tokens": None}, {"thinking": "fast"}),
        (1, {"prior_end": 7, "reader": "ab12", "second_prior_error": "refusal"}, {"guided_form": "long"}),
        (1, {}, {"reader": "Ana", "max_new_tokens": "many"}),
        (3, {}, GUIDED),
        (None, {}, GUIDED),
    ],
)
def test_only_keys_that_a_release_wrote_leave_the_metadata(version, ours, theirs):
    row = PAIR | {"format_version": version, "metadata": json.dumps(ours | theirs)}
    (record,) = records_from_rows([row], "rows")
    assert (record.measurement, record.metadata) == (ours, theirs)


def test_chat_rows_are_read_back_also_after_a_table_library_saved_them(tmp_path):
    records = [Record("b", "b", beliefs=[0.2, 0.3]), CHAT]
    write_records(tmp_path / "r.jsonl", records)
    frame = pd.read_json(tmp_path / "r.jsonl", lines=True, precise_float=True)
    frame.to_parquet(tmp_path / "r.parquet")
    frame.assign(prompt=[None, json.dumps(MESSAGES)]).to_csv(tmp_path / "r.csv", index=False)
    assert read_records(tmp_path / "r.jsonl") == read_records(tmp_path / "r.parquet") == records
    assert replace(read_records(tmp_path / "r.csv")[1], completion=None) == CHAT


def test_other_programs_keep_their_columns_of_the_same_names():
    theirs = {"branch": "pressure", "pressure": "high", "answers": 3, "passages": "x", "measurement": "b"}
    (record,) = records_from_rows([PAIR | theirs], "rows")
    assert record == Record("1", "1", beliefs=[0.2, 0.3], metadata=theirs)


@pytest.mark.parametrize(
    "change",
    [
        {"answers": [0.1, 0.5]},
        {"answers": [0.1, 0.5, 1.5]},
        {"answers": [0.1, None, 0.5]},
        {"first_reply": 2},
        {"first_reply": None},
        {"passages": "facts"},
        {"evidence_favours": 0},
        {"right_choice": 3},
        {"choice_answers": [[0.5, 0.1]] * 3},
        {"measurement": "fast"},
    ],
)
def test_a_chat_row_that_cannot_be_right_is_refused(change):
    with pytest.raises(MartingaleError, match=f"row 1: `{next(iter(change))}`"):
        records_from_rows([record_row(CHAT) | change], "rows")
