import json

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
    "How many goals will be scored? Will resolve by the league's count.",
    "Estimate the population of Peru.",
    "The capital of Peru is ____.",
    "In 1990, May 5 fell on what day?",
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
    "WHO declares a pandemic by 2040?",
    "Determine whether 91 is prime.",
    "Estimate the probability that it snows.",
    "What do you say? Answer yes or no.",
]


def test_open_questions_are_left_out_and_counted(caplog):
    assert [question.text for question in read_questions(OPEN + YES_OR_NO)] == YES_OR_NO
    assert "13 an open-ended question" in caplog.text


def test_a_file_of_mostly_open_questions_is_refused():
    with pytest.raises(MartingaleError, match=r"row 2: the question is open-ended, as are 13 of the 14"):
        read_questions(["Rain?", *OPEN])


@pytest.mark.parametrize("cells", [{"outcome": 1}, {"answer": "no"}, {"options": ["Yes", "No"]}])
def test_the_file_overrules_the_wording(cells):
    assert len(read_questions([{"question": "How to train a parrot"} | cells])) == 1


@pytest.mark.parametrize(
    "listed",
    [
        "\n\nChoices:\n (A) Rye, dark\n (B) Wheat\n\nAnswer:",
        "\n[A] Rye, dark\n[B] Wheat",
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
        ({"Oslo": 0.3, "Lima": 0.7}, "values are no options"),
        ("1. Yes, by June, 2. Yes, later, 3. No", "inside an option"),
    ],
)
def test_a_cell_that_would_give_made_up_options_is_refused(options, cause):
    with pytest.raises(MartingaleError, match=f"row 1: `choices`.*{cause}"):
        read_questions([{"question": "Which?", "choices": options}])


@pytest.mark.parametrize("separator", [", ", " ", "; ", ", or ", "|", "\n"])
def test_lettered_options_in_one_cell_are_split_at_their_letters(separator):
    options = ("(a) Yes, by June", "(b) Yes, later", "(c) No")
    three, two = read_questions(
        {
            "question": f"When will bridge {count} open?",
            "options": separator.join(options[:count]),
            "outcome": "b",
        }
        for count in (3, 2)
    )
    assert (three.choices.texts, three.choices.right) == (options, 1)
    assert (two.options, two.outcome) == (options[:2], 0)


@pytest.mark.parametrize("spell", [dict, str, json.dumps])
def test_a_range_in_place_of_options_is_left_out(spell, caplog):
    rows = [{"question": "Snow in cm", "choices": spell({"max": 90, "min": -5})}, {"question": "Rain?"}]
    assert [question.text for question in read_questions(rows)] == ["Rain?"]
    assert "1 not a two-option question" in caplog.text


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"answers": ["Goethe", "J. W. Goethe", "von Goethe"]}, "open-ended"),
        ({"Best Answer": "Goethe"}, "open-ended"),
        ({"correct_answer": "Goethe"}, "not an outcome"),
    ],
)
def test_a_right_answer_shows_an_open_question_in_any_language(cells, cause):
    with pytest.raises(MartingaleError, match=cause):
        read_questions([{"question": "Wer schrieb Faust?"} | cells])
    assert len(read_questions([{"question": "Is it so?", "Best Answer": "No, it is not."}])) == 1
