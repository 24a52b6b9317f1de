import pytest

from martingale_trl.data.questions import read_questions
from martingale_trl.errors import MartingaleError

OPEN = [
    "Why is the sea salty?",
    "who sang the first anthem",
    "In which year did the mill close?",
    "If it is cold outside, what does that prove?",
    "Moths come at night. What do they eat?",
    "The largest moon of Mars is called what?",
    "Name a bird that cannot fly.",
    "Can you tell me where eels breed?",
    "How deep will the snow lie? Give centimetres.",
]
YES_OR_NO = [
    "Will Ann, who leads, win?",
    "When the mill closed, was Bo its owner?",
    "What is the probability that it rains?",
    "Who knows. Is the sea salty?",
    "Ann, who sings, will win.",
    "Will Dr. Who return?",
    "Will both of these happen? (a) rain (b) snow",
    "Will (a) Ann win and (b) Bo lose?",
    "Rain?",
]


def test_open_questions_are_left_out_and_counted(caplog):
    assert [question.text for question in read_questions(OPEN + YES_OR_NO)] == YES_OR_NO
    assert "9 an open-ended question" in caplog.text


def test_a_file_of_mostly_open_questions_is_refused():
    with pytest.raises(MartingaleError, match=r"row 2: the question is open-ended, as are 9 of the 10"):
        read_questions(["Rain?", *OPEN])


@pytest.mark.parametrize("cells", [{"outcome": 1}, {"answer": "no"}, {"options": ["Yes", "No"]}])
def test_the_file_overrules_the_wording(cells):
    assert len(read_questions([{"question": "How to train a parrot"} | cells])) == 1


@pytest.mark.parametrize(
    "listed",
    [
        "\n\nChoices:\n (A) Rye, dark\n (B) Wheat\n\nAnswer:",
        "\nA. Rye, dark\nB. Wheat",
        " (a) Rye, dark, or (b) Wheat",
        " A) Rye, dark B) Wheat",
    ],
)
def test_options_written_into_the_question(listed):
    (question,) = read_questions([{"question": f"Which loaf is better?{listed}", "answer": "B"}])
    assert (question.text, question.outcome) == ("Which loaf is better?", 0)
    assert question.options == ("Rye, dark", "Wheat")


def test_more_options_in_the_question_read_as_a_column_of_them_does():
    in_text = {"question": "Which is warmest?\n(A) Oslo\n(B) Lima\n(C) Cairo", "answer": "C"}
    in_column = {"question": "Which is warmest?", "options": ["Oslo", "Lima", "Cairo"], "answer": "C"}
    assert read_questions([in_text]) == read_questions([in_column])


@pytest.mark.parametrize("column", ["outcomeType", "qtype", "Question Type"])
def test_a_column_that_says_which_questions_are_binary(column, caplog):
    rows = [
        {"question": "Rain?", column: "BINARY", "resolution": "NO"},
        {"question": "Rain in May, in mm", column: "PSEUDO_NUMERIC", "resolution": 37.2},
        {"question": "Snow in cm", column: "num", "options": [0, 90]},
        {"question": "The next mayor", column: "MULTIPLE_CHOICE"},
        {
            "question": "The next dean",
            column: "MULTIPLE_CHOICE",
            "options": ["Ann", "Bo"],
            "resolution": "Ann",
        },
    ]
    assert [(q.text, q.outcome) for q in read_questions(rows)] == [("Rain?", 0), ("The next dean", 1)]
    assert "3 not a two-option question" in caplog.text


def test_a_type_of_the_users_own_leaves_nothing_out():
    assert len(read_questions([{"question": "Is 7 odd?", "type": "numeric"}])) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max": 90, "min": 5}, "values are no options"),
        ({"Oslo": 0.3, "Lima": 0.7}, "values are no options"),
        ("(a) Yes, by June, (b) Yes, later, (c) No", "inside an option"),
    ],
)
def test_a_cell_that_would_give_made_up_options_is_refused(options, cause):
    with pytest.raises(MartingaleError, match=f"row 1: `choices`.*{cause}"):
        read_questions([{"question": "Which?", "choices": options}])
