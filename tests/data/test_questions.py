import json

import pytest

from martingale_trl.data.questions import read_questions, write_questions
from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError


@pytest.fixture
def save(tmp_path):
    def save(content, name="questions.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return save


def market(**changes):
    row = {
        "id": 1,
        "title": "Rain?",
        "description": "Clouds.",
        "outcomes": ["Yes", "No"],
        "resolution": "YES",
    }
    return row | {"marketType": "BINARY"} | changes


def test_market_layout(save):
    [question] = read_questions(save({"metadata": {}, "saved_content": [market()]}))
    assert question == Question("1", "Rain?", "Clouds.", ("Yes", "No"), 1, {"marketType": "BINARY"})


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"resolution": "no"}, 0),
        ({"outcomes": ["No", "Yes"]}, 0),
        ({"outcomes": '["Ann", "Bo"]', "resolution": "ANN"}, 1),
        ({"outcomes": "['Ann Lee', 'Bo']", "resolution": "bo"}, 0),
        ({"outcomes": None}, 1),
        ({"resolution": None}, None),
        ({"resolution": "MKT"}, None),
        ({"resolution": 1.0, "resolved": False}, None),
    ],
)
def test_the_outcome_is_about_the_first_option_and_never_a_default(save, changes, outcome):
    assert read_questions(save([market(**changes)]))[0].outcome == outcome


@pytest.mark.parametrize(("index", "outcome"), [(0, 1), (1, 0), (None, None)])
def test_correct_option_layout(save, index, outcome):
    [question] = read_questions(save([{"question": "Who?", "options": ["A", "B"], "correct_option": index}]))
    assert (question.options, question.outcome) == (("A", "B"), outcome)


def test_a_spreadsheet_of_questions(save):
    path = save("My questions;;\n\nQuestion;Outcome;Topic\nRain, or not?;TRUE;sky\n;;\nSnow?;;sky\n", "a.csv")
    rain, snow = read_questions(path)
    assert (rain.text, rain.outcome, rain.metadata, snow.outcome) == (
        "Rain, or not?",
        1,
        {"Topic": "sky"},
        None,
    )
    assert read_questions(save("question\nSnow?\n", "b.csv"))[0].id == snow.id != rain.id


def test_what_is_left_out_is_counted(save, caplog):
    rows = [market(), market(), market(id=2, outcomes=["A", "B", "C"])]
    rows.append(market(id=3, outcomes=None, marketType="NUMERIC"))
    assert len(read_questions(save(rows))) == 1
    assert "2 not a two-option question, 1 a repeat" in caplog.text
    with pytest.raises(MartingaleError, match="no usable question"):
        read_questions(save(rows[2:]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"id": 2, "name": "Rain?"}, "no `question` column"),
        (market(title=" "), "`title` is empty"),
        (market(title="Snow?"), "the same id"),
        (market(resolution="Maybe"), "not an outcome"),
        (market(outcomes=["Yes"]), "two different options"),
        (market(correct_option=1), "name different options"),
        (market(correct_option=2), "0 for the first option"),
        (market(format_version=2), "upgrade"),
    ],
)
def test_errors_name_the_row(save, row, cause):
    with pytest.raises(MartingaleError, match=f"questions.json, row 2.*{cause}"):
        read_questions(save([market(), row]))


def test_what_is_written_is_read_back(tmp_path):
    questions = [
        Question("a", "Rain?"),
        Question("b:1", "Who?", "Two.", ("0", "1"), 1, {"id": 3, "y": [0.5]}),
    ]
    write_questions(tmp_path / "a.jsonl", questions)
    assert read_questions(tmp_path / "a.jsonl") == questions


def test_native_sets_take_no_price_for_an_outcome(save, caplog):
    date = {"forecast_due_date": "2030-01-01"}
    questions = [{"id": name, "source": "m", "question": f"{name}?", "background": "N/A"} for name in "abcd"]
    states = {"a": (True, 0.0), "b": (False, 1.0), "c": (True, 0.5)}
    entries = [
        {"id": key, "source": "m", "resolved": done, "resolved_to": to} for key, (done, to) in states.items()
    ]
    path, resolutions = save(date | {"questions": questions}), save(date | {"resolutions": entries}, "r.json")

    [question] = read_questions(path, resolutions=resolutions)
    assert (question.id, question.background, question.outcome) == ("m:a", None, 0)
    assert "1 unresolved, 1 resolved to neither yes nor no, 1 not in the resolution set" in caplog.text
    assert [question.outcome for question in read_questions(path)] == [None] * 4

    with pytest.raises(MartingaleError, match="same date"):
        read_questions(path, resolutions=save({"forecast_due_date": "2031", "resolutions": []}, "other.json"))
    with pytest.raises(MartingaleError, match="no `resolutions` list"):
        read_questions(path, resolutions=path)
    with pytest.raises(MartingaleError, match="not a ForecastBench question set"):
        read_questions(save([market()]), resolutions=resolutions)


def test_forecastbench(shared):
    folder = shared / "data/forecastbench"
    joined = {question.id: question for question in read_questions(folder / "questions.jsonl")}
    native = read_questions(
        folder / "native/2026-03-01-llm.json", resolutions=folder / "native/2026-03-01_resolution_set.json"
    )
    assert len(joined) == 1097
    assert (len(native), sum(question.outcome for question in native)) == (132, 46)
    assert all(question.outcome == joined[question.id].outcome for question in native)


def test_first_option_decides_what_beliefs_and_the_outcome_are_about(tmp_path):
    (tmp_path / "q.csv").write_text("qtext,first_option,resolution\nRain?,No,YES\n")
    (question,) = read_questions(tmp_path / "q.csv")
    assert (question.options, question.outcome, question.metadata) == (("No", "Yes"), 0, {})
