import json
from collections import Counter

import datasets
import pandas as pd
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.questions import read_questions, write_questions
from martingale_trl.data.records import Choices, Question
from martingale_trl.data.text_files import open_text
from martingale_trl.elicitation.prompts import passages_of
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
        ({"resolution": 0, "resolved": 0.0}, None),
        ({"resolution": 0, "resolved": "N"}, None),
        ({"resolution": 0, "resolved": "pending"}, None),
        ({"resolution": 0, "resolved": 1.0}, 0),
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
    assert "names none of its options, 1 not a two-option question, 1 a repeat" in caplog.text
    with pytest.raises(MartingaleError, match="no usable question"):
        read_questions(save(rows[2:]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"id": 2, "name": "Rain?"}, "no `question` column"),
        (market(title=" "), "`title` is empty"),
        (market(title="Snow?"), "the same id"),
        (market(resolution="Partly"), "not an outcome"),
        (market(outcomes=["Yes"]), "two different options"),
        (market(correct_option=1), "name different options"),
        (market(correct_option=2), "0 for the first option"),
        (market(format_version=3), "upgrade"),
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


CITIES = ["Oslo", "Lima", "Cairo", "Hanoi"]


def read(rows, **settings):
    return read_questions(rows, file_format=QuestionFormat(**settings))


def numbered(rows):
    return [{"question": f"Which is number {number}?"} | row for number, row in enumerate(rows)]


def labelled(*labels):
    return [{"question": f"Is {number} odd?", "label": label} for number, label in enumerate(labels)]


def test_rows_in_memory_give_what_their_file_gives(save):
    rows = [
        {"id": 1, "question": "Rain?", "outcome": 1, "options": ["Wet", "Dry"], "evidence": "Clouds."},
        {"id": 2, "question": "Snow?", "outcome": None, "options": ["Yes", "No"], "evidence": None},
    ]
    expected = read_questions(save(rows))
    assert expected[0] == Question("1", "Rain?", None, ("Wet", "Dry"), 1, {"evidence": "Clouds."})
    dataset = datasets.Dataset.from_list(rows)
    frames = [dataset.to_pandas(), pd.DataFrame(rows).set_index("id").convert_dtypes()]
    for source in (rows, iter(rows), expected, dataset, dataset.with_format("numpy"), *frames):
        assert read_questions(source) == expected
    assert (
        read_questions(datasets.DatasetDict(train=dataset.select([0]), test=dataset), split="test")
        == expected
    )
    assert read_questions(["Rain?"]) == read_questions(save("question\nRain?\n", "a.csv"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "is empty"),
        (["Rain?", " "], "row 2: `question` is empty"),
        ([Question("a", "Rain?"), Question("a", "Snow?")], "the same id"),
        ([Question("a", "Rain?", outcome=3)], "not an outcome"),
        ({"question": "Rain?"}, "a list of rows"),
        (7, "a list of rows"),
        ([{"query": "Will it rain?", "topic": "the weather in May"}], "`question_column: query`"),
    ],
)
def test_rows_in_memory_are_checked(source, cause):
    with pytest.raises(MartingaleError, match=f"^questions.*{cause}"):
        read_questions(source)


@pytest.mark.parametrize("column", ["answer", "label"])
@pytest.mark.parametrize(
    "answers", [(0, 1), ("0", "1.0"), ("0E+00", "1E+00"), (1, 2), ("A", "(b)"), ("oslo", "Lima")]
)
def test_an_answer_names_an_option(column, answers):
    rows = numbered({"options": CITIES[:2], column: answer} for answer in answers)
    assert [question.outcome for question in read_questions(rows)] == [1, 0]


def test_our_own_outcome_column_is_no_index():
    rows = numbered({"options": CITIES[:2], "outcome": outcome} for outcome in (0, 1))
    assert [question.outcome for question in read_questions(rows)] == [0, 1]


@pytest.mark.parametrize(
    ("options", "column", "answers", "coding", "outcomes"),
    [
        (CITIES[:2], "answer", [1, 1], "index_from_1", [1, 1]),
        (["Yes", "No"], "label", [0, 1], "outcome", [0, 1]),
        (["Yes", "No"], "answer", [0, 1], "index_from_0", [1, 0]),
        (["1", "0"], "answer", [0, 1], "name", [0, 1]),
        (["B", "A"], "answer", ["A", "B"], "letter", [1, 0]),
        (CITIES[:2], "won", [0, 1], "outcome", [0, 1]),
    ],
)
def test_an_ambiguous_answer_is_refused_until_it_is_settled(options, column, answers, coding, outcomes):
    rows = numbered({"options": options, column: answer} for answer in answers)
    named = {"outcome_column": column} if column == "won" else {}
    with pytest.raises(MartingaleError, match=f"row 1: `{column}` could mean.*{coding}.*--answer_coding"):
        read(rows, **named)
    assert [question.outcome for question in read(rows, answer_coding=coding, **named)] == outcomes


@pytest.mark.parametrize(
    ("answers", "cause"), [((0, 1, 4), "no one coding"), ((0, 5), "there are 4 options")]
)
def test_positions_that_fit_no_count_are_refused(answers, cause):
    with pytest.raises(MartingaleError, match=cause):
        read_questions(numbered({"choices": CITIES, "answer": answer} for answer in answers))


FOUR_WAY = {
    "list": lambda at: {"choices": CITIES, "answer": at},
    "from 1": lambda at: {"endings": CITIES, "label": str(at + 1)},
    "printed": lambda at: {"choices": "['Oslo' 'Lima'\n 'Cairo' 'Hanoi']", "answer": "ABCD"[at]},
    "keyed": lambda at: {"options": dict(zip("FGHJ", CITIES, strict=True)), "answer": "FGHJ"[at]},
    "labelled": lambda at: {"choices": {"text": CITIES, "label": list("1234")}, "answerKey": str(at + 1)},
    "columns": lambda at: dict(zip("ABCD", CITIES, strict=True)) | {"answer": "ABCD"[at]},
    "numbered": lambda at: {f"option_{n}": city for n, city in enumerate(CITIES, 1)} | {"answer": at},
    "short": lambda at: {f"ans{n}": city for n, city in enumerate(CITIES)} | {"label": at},
    "prefixed": lambda at: {"num_options": 4, "mc_options": CITIES, "label": at},
    "possible": lambda at: {"possible_answers": CITIES, "answer": at},
    "market": lambda at: {"outcomes": CITIES, "resolution": CITIES[at]},
    "correct": lambda at: {"options": CITIES, "correct_option": at},
}


@pytest.mark.parametrize("layout", FOUR_WAY)
def test_multiple_choice_asks_about_one_option(layout):
    questions = read_questions(numbered(FOUR_WAY[layout](number % 4) for number in range(40)))
    assert {question.outcome for question in questions} == {0, 1}
    for number, question in enumerate(questions):
        asked = question.metadata["asked_option"]
        assert question.outcome == (asked == CITIES[number % 4])
        assert question.text.endswith(f'{asked}"?')
        assert "A. Oslo\nB. Lima\nC. Cairo\nD. Hanoi" in question.text


def test_the_draw_is_even_stable_and_blind_to_the_answer():
    def asked(answer, step=1):
        rows = numbered([{"choices": CITIES, "answer": answer}] * 800)[::step]
        return [question.metadata["asked_option"] for question in read_questions(rows)][::step]

    assert asked("Oslo") == asked("Hanoi") == asked(None, step=-1)
    assert all(160 < count < 240 for count in Counter(asked(0)).values())
    assert asked(0)[:4] == ["Cairo", "Oslo", "Hanoi", "Hanoi"]


@given(
    st.lists(
        st.text("ab ,'\"", min_size=1).map(lambda text: f"x{text}x"), min_size=2, max_size=2, unique=True
    )
)
def test_options_that_python_printed_into_a_cell_stay_whole(options):
    assert read_questions([{"question": "Which?", "options": str(options)}])[0].options == tuple(options)


def test_multiple_choice_can_be_left_out_and_a_label_left_unread():
    rows = [{"question": "Rain?", "label": 1}, {"question": "Where?", "options": CITIES, "label": 0}]
    plain = Question("b34366a138cbe122", "Rain?", metadata={"label": 1})
    assert read(rows, multiple_choice="skip", outcome_column="") == [plain]


def test_the_options_behind_a_question_are_kept_and_stored(tmp_path):
    questions = read_questions(numbered([{"choices": CITIES, "answer": "Lima"}, {"choices": CITIES}]))
    assert [question.choices for question in questions] == [
        Choices("Which is number 0?", tuple(CITIES), asked=2, right=1),
        Choices("Which is number 1?", tuple(CITIES), asked=0),
    ]
    write_questions(tmp_path / "q.jsonl", questions)
    assert read_questions(tmp_path / "q.jsonl") == read_questions(questions) == questions


@pytest.mark.parametrize(
    ("labels", "outcomes"),
    [
        ([1, -1, 0], [1, None, 0]),
        ([-1, -1], [None, None]),
        (["sport", "music"], [None, None]),
        (["SUPPORTS", "REFUTES", "NOT ENOUGH INFO"], [1, 0, None]),
    ],
)
def test_labels(labels, outcomes):
    questions = read_questions(labelled(*labels))
    assert [question.outcome for question in questions] == outcomes
    assert [question.metadata["label"] for question in questions] == labels


@pytest.mark.parametrize("labels", [["yes", "yse", "no"], [1, 3], [1, "-1", 1]])
def test_one_unreadable_label_does_not_erase_the_others(labels):
    with pytest.raises(MartingaleError, match=r"row 2: `label` is.*--outcome_column ''"):
        read_questions(labelled(*labels))


def test_a_class_label_is_read_by_its_name():
    dataset = datasets.Dataset.from_list(labelled(0, 1))
    for names, outcomes in ((["True", "False"], [1, 0]), (["entailment", "neutral"], [None, None])):
        with_names = dataset.cast_column("label", datasets.ClassLabel(names=names))
        assert [question.outcome for question in read_questions(with_names)] == outcomes


def test_claims_and_an_object_keyed_by_id(save):
    claims = [{"sentence": "Cats purr.", "label": "true"}, {"sentence": "Cats bark.", "label": "false"}]
    assert [(q.text, q.outcome) for q in read_questions(save(claims))] == [
        ("Cats purr.", 1),
        ("Cats bark.", 0),
    ]
    keyed = {str(n): {"QUESTION": f"{n}?", "final_decision": word} for n, word in enumerate(["no", "maybe"])}
    assert [(q.id, q.outcome) for q in read_questions(save(keyed))] == [("0", 0), ("1", None)]
    assert read_questions(save({"version": 2, "questions": keyed})) == read_questions(save(keyed))
    texts = {"a": "Rain?", "b": "Snow?"}
    assert {question.id: question.text for question in read_questions(save(texts))} == texts


def test_one_question_with_different_evidence_is_several(save):
    path = save("question,Evidence\nRain?,Clouds.\nRain?,Sun.\nSnow?,Frost.\n", "a.csv")
    clouds, sun, frost = read_questions(path)
    assert [passages_of(each, "evidence") for each in (clouds, sun, frost)] == [
        ["Clouds."],
        ["Sun."],
        ["Frost."],
    ]
    assert (clouds.id != sun.id, frost.id) == (True, read_questions(["Snow?"])[0].id)


def test_named_columns_win_and_must_exist(save):
    path = save("Made in May\nquestion;ask;outcome;truth\n1;Rain?;1;no\n", "a.csv")
    [question] = read(path, question_column="Ask", outcome_column="truth")
    assert (question.text, question.outcome) == ("Rain?", 0)
    for setting in ("question_column", "outcome_column"):
        with pytest.raises(MartingaleError, match=r"typo.*'truth'"):
            read(path, **{setting: "typo"})


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Will São Paulo’s cafés close?"),
        ("cp1252", "Will Peña win?"),
        ("cp1252", "Will Liège’s café charge £5 – or €6?"),
        ("cp1251", "Откроют ли новый мост до мая?"),
        ("cp1250", "Czy jutro będzie padać w Łodzi i czy słońce świeci?"),
        ("cp1253", "Θα βρέξει αύριο στην Αθήνα"),
        ("cp932", "明日は雨が降りますか？"),
        ("gb18030", "明天北京会下雨吗？"),
        ("utf-8", "£?"),
        ("utf-8", "Is Ã© what a wrong code page makes of é?"),
        ("utf-8", "Is <meta charset=windows-1252> enough for é?"),
        ("utf-16", "Пойдёт ли снег?"),
    ],
)
def test_text_is_decoded_wherever_it_stands(tmp_path, encoding, text):
    plain = "".join(f"Is {number} odd?,{number % 2}\r\n" for number in range(500))
    (tmp_path / "a.csv").write_bytes(f"question,outcome\r\n{plain}{text},1\r\n".encode(encoding))
    assert read_questions(tmp_path / "a.csv")[-1].text == text


@pytest.mark.parametrize(
    "content",
    [
        "Снег?".encode("cp1251"),
        "Café?\n".encode() + "Peña?".encode("cp1252"),
        "Will Gdańsk flood?".encode("cp1250"),
        "Will Dvořák win?".encode("cp1250"),
        "Will Łódź win?".encode("cp1250"),
        "Will Plzeň win?\n".encode("cp1250") * 30,
        "Will Erdoğan win?".encode("cp1254"),
        "Will the café close?".encode("mac_roman"),
        "Откроют ли новый мост до мая?".encode("cp866"),
        "La città è più bella, però così?".encode("cp1252"),
    ],
)
def test_an_encoding_that_cannot_be_told_is_refused(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(b"question\n" + content)
    with pytest.raises(MartingaleError, match="--encoding"):
        read_questions(tmp_path / "a.csv")


@seed(0)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"])))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.txt"
    path.write_bytes(f"question\n{text}".encode())
    with open_text(path, "text.txt") as file:
        assert file.read() == f"question\n{text}"


def test_a_named_encoding_is_used_and_checked(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes("question\nСнег?\n".encode("koi8-r"))
    assert (read(tmp_path / "a.csv", encoding="koi8-r")[0].text, caplog.text) == ("Снег?", "")
    with pytest.raises(MartingaleError, match=r"not all utf-8.*--encoding"):
        read(tmp_path / "a.csv", encoding="utf-8")
    with pytest.raises(MartingaleError, match="give one such as"):
        QuestionFormat(encoding="russian")


@pytest.mark.parametrize("header", ["question", "question,outcome", "id;question;outcome"])
def test_stray_quotes_that_swallow_rows_are_refused(save, header):
    def table(texts):
        rows = (
            header.replace("id", str(n)).replace("outcome", "1").replace("question", t)
            for n, t in enumerate(texts)
        )
        return save("\n".join([header, *rows]), "a.csv")

    assert len(read_questions(table(['"Two lines, then.\nIs that fine?"', "Rain?"]))) == 2
    with pytest.raises(MartingaleError, match="lines 3 to 6: a quoted cell holds what look like rows"):
        read_questions(table(["Rain?", '"Snow?', "Hail?", "Fog?", 'Sleet?"', "Sun?"]))
    with pytest.raises(MartingaleError, match="lines 2 to 4"):
        read_questions(table(['"Snow?', "Cats purr.", 'Fog?"', "Sun?"]))
    with pytest.raises(MartingaleError, match="lines 2 to 3"):
        read_questions(table(['"Cats purr.', 'Dogs bark."', "Cows moo."]))


@pytest.mark.parametrize("about", [{"candidates": ["Ann", "Bo"]}, {"A": "Ann", "B": "Bo"}])
def test_a_column_that_may_hold_no_options_inverts_no_label(about):
    def rows(*answers):
        return [{"question": f"Will Ann win race {n}?", "answer": a} | about for n, a in enumerate(answers)]

    with pytest.raises(MartingaleError, match="answer_coding"):
        read_questions(rows(0, 1))
    assert [question.outcome for question in read_questions(rows("no", "yes"))] == [0, 1]
