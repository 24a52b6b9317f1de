import json
from dataclasses import replace

import pytest

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.questions.split import QuestionSettings, refuse_held_out_rollouts, split_questions
from tests.runs.tiny_run import write_questions


def texts(split):
    return {name: {question.text for question in part} for name, part in split.parts.items()}


def add_row(path, **row):
    with open(path, "a") as file:
        file.write(json.dumps(row) + "\n")


def test_a_question_keeps_its_side_whatever_its_id_and_its_neighbours(tmp_path):
    few = split_questions(QuestionSettings(write_questions(tmp_path / "a.jsonl", 200)))
    many = split_questions(
        QuestionSettings(write_questions(tmp_path / "b.jsonl", 2000, lambda n: f"../é:{-n}"))
    )
    assert all(part <= texts(many)[name] for name, part in texts(few).items())
    assert [len(part) / 2000 for part in many.parts.values()] == pytest.approx([0.64, 0.16, 0.2], abs=0.03)


def test_by_time_nothing_that_was_open_at_the_date_is_trained_on(tmp_path):
    file = write_questions(tmp_path / "q.jsonl", 120)
    add_row(file, id="copy", question=" q110? ", forecast_date="2026-01-01", resolution_date="2026-01-02")
    add_row(file, id="undated", question="Soon?")
    add_row(file, id="leak", question="Known?", forecast_date="2026-05-01", resolution_date="2026-01-02")
    split = split_questions(QuestionSettings(file, test_from="2026-04-01"))
    assert texts(split)["test"] == {f"Q{day}?" for day in range(90, 120)}
    assert texts(split)["train"] | texts(split)["validation"] == {f"Q{day}?" for day in range(85)}
    assert split.left_out == {
        "open at test_from": 5,
        "same text as a test question": 1,
        "no date": 1,
        "resolved before it was asked": 1,
    }


def test_forecastbench_splits_as_its_source_says(shared):
    file = shared / "data/forecastbench/questions.jsonl"
    split = split_questions(QuestionSettings(str(file), test_from="2026-04-12"))
    sizes = split.to_dict()
    assert sizes["test"] == 322
    assert sizes["train"] + sizes["validation"] + split.left_out["same text as a test question"] == 565


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_from": "April"}, "Give a date"),
        ({"test_from": "2026-03-01", "test_share": 0.1}, "both set"),
        ({"test_from": "2026-03-01", "forecast_date_column": "asked"}, "has no `asked`"),
        ({"test_from": "2030-01-01"}, "gives 0 test questions"),
        ({"test_file": "other.jsonl"}, "have the id or the text of a test question"),
    ],
)
def test_a_split_that_cannot_hold_is_refused(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    write_questions("other.jsonl", 20, name=lambda number: f"other{number}")
    with pytest.raises(MartingaleError, match=message):
        split_questions(QuestionSettings(write_questions("q.jsonl"), **settings))


def test_stored_rollouts_of_held_out_questions_are_found_by_id_text_or_prompt(tmp_path):
    split = split_questions(QuestionSettings(write_questions(tmp_path / "q.jsonl")))
    held = split.parts["test"][0] = replace(split.parts["test"][0], text="Will the bridge open by June?")
    refuse_held_out_rollouts([Record("1", "1", prompt="Will it rain?")], split, "f")
    for record in (
        Record("1", held.id),
        Record("1", "1", metadata={"question": held.text.upper()}),
        Record("1", "1", prompt=f"Forecast: {held.text} Think."),
    ):
        with pytest.raises(MartingaleError, match=f"test question '{held.id}'"):
            refuse_held_out_rollouts([record], split, "f")
