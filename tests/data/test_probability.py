import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from martingale_trl.data.probability import parse_probability, probability_statements
from martingale_trl.data.thinking import KNOWN_MARKS, ThinkingMarks
from martingale_trl.errors import MartingaleError

READABLE = [
    ("P = 7%", 0.07),
    ("P = 7,5 %", 0.075),
    ("P = 0,125", 0.125),
    ("P = 1 in 1,000", 0.001),
    ("P = 3 out of 4", 0.75),
    (r"\(P = \frac{1}{8}\)", 0.125),
    (r"$P(\text{Yes}) \approx 15\%$", 0.15),
    (r"\boxed{0.7}", 0.7),
    ("P = 1 - 0.3 = 0.7", 0.7),
    ("P = 1/3 ≈ 0.33", 0.33),
    ("P = 1/3. So I lean 33%.", 1 / 3),
    ("P = 0.3 ± 0.1", 0.3),
    ("P = 0.3 +/- 0.1", 0.3),
    ("P = 0.3 - a low figure", 0.3),
    ("P = 0.3, from 2 polls", 0.3),
    ("*P = 0.3*", 0.3),
    ("P(yes) = 0.7, P(no) = 0.3", 0.7),
    ("P(no) = 0.9", 0.1),
    ("P(yes | the evidence) = 0.8", 0.8),
    ('{"reason": "polls", "probability": 0.35}', 0.35),
    ("Final probability:\n0.7", 0.7),
    ("The probability is about 0.7.", 0.7),
    ("P = 0.4. So my final probability is 0.6", 0.6),
    ("P = 0.4. It is likely.P = 0.6", 0.6),
    ("P = 0.4\nFinal answer: 65%", 0.65),
    ("P = 0.4\nFinal answer: no", 0.4),
    ("P = 0.4\nWhat moves the probability: polls.", 0.4),
    ("P = 0.4\nThe S&P = 0.9, top_p = 0.95, see x.org/?p=1", 0.4),
    ("P = 0.9</think>\n0.6", 0.6),
    ("P = 0.9<|end|>", 0.9),
    (
        "<|channel|>analysis<|message|>P = 0.9<|end|><|channel|>final<|message|>0.6<|return|>",
        0.6,
    ),
    ("analysisTry P = 0.9.assistantfinal60%", 0.6),
    ("<probability>0.6</probability><reasoning>Polls agree.</reasoning>", 0.6),
    ('{"answer": "yes", "probability": 0.7, "confidence": 0.9}', 0.7),
    ("Probability: 30%\nConfidence: 80%", 0.3),
    ("Final probability: 60% (initial estimate: 40%)", 0.6),
    ("Prior: 0.3\nLikelihood: 0.8\nPosterior: 0.63", 0.63),
]
ANSWERS = [
    ("My final forecast: 35%", 0.35),
    ("That makes my best guess: 0.35", 0.35),
    ("My prediction is now 35%.", 0.35),
    ("### Revised estimate\n\n**35%**", 0.35),
    ("| Overall likelihood | 35% |", 0.35),
    ("🎯 Forecast — 35% (low)", 0.35),
    ("Inside view prediction: 35% chance of YES", 0.35),
    ("Chance of NO: 65%", 0.35),
    ("My forecast: 35% (range 20-50%)", 0.35),
    ("So I'd say 35%.", 0.35),
    ("Chance of YES: 35%, NO: 65%", 0.35),
    ("No probability: 65%", 0.35),
    ('{"prob_yes": 0.35}', 0.35),
    ("Pr(yes) = 0.35", 0.35),
    (r"So $\boxed{35\%}$.", 0.35),
    ("<forecast>\n0.35\n</forecast>", 0.35),
    ("[ANSWER]35%[/ANSWER]", 0.35),
    ("<answer>Yes</answer> <confidence>65</confidence>", 0.65),
    ("<answer>No</answer> <confidence>65</confidence>", 0.35),
    ("Confidence: 0.65\nAnswer: **No**", 0.35),
    ("All told, I'd put the probability at about 35%.", 0.35),
    ("Probability (0-100): 35", 0.35),
    ("Bottom line: 35%", 0.35),
    ("Final forecast -> 35%", 0.35),
    ("<result>0.35</result>", 0.35),
    ("I assign a probability of 0.35.", 0.35),
    ("I'll go with 35%.", 0.35),
    ("I give it a 65% chance that the question resolves No.", 0.35),
]
MIGHT_BE_THE_ANSWER = [
    "Make that 0.6.",
    "Actually, make it 60.",
    "That brings it down to 12% in the end",
    "So I raise it by 10%.",
    "I move it up ten points.",
    "I lower my estimate by 5 percentage points",
    "I move it down twenty-five points from there.",
    "So I add a few points.",
    "Revising down 10pp.",
    "I was wrong. 12% fits better.",
    "On reflection it is 1.0",
    "最终概率为0.6。",
    "Final forecast: sixty-three",
    "Final forecast: a coin flip",
    "Probability (%): 0.6",
    "**60%**",
    "My estimate fell to 12%.",
    "Final forecast: less than 1%",
    "Final forecast: twelve percent",
    "On balance 12% it is",
    "<scratchpad>Try P = 0.6.</scratchpad>",
    "60% feels right",
    "Wahrscheinlichkeit: 60 %",
    "I now lean to 60-70%, given the polls.",
    "I move from 45% to 60% after the news",
    "It has a sixty percent chance",
    "There is a one in five chance",
    "I would say 60.",
    "Forecast: 60",
    "Forecast: 4% growth",
    "Prediction: 80% No",
    "Prediction: 80%, no",
    "Inflation forecast: 3%",
    "Final answer: Yes (70%)",
    "I estimate a 30% chance of rain.",
    "If the strike ends, I would put the chance at 60%.",
    r"\boxed{60}",
    r"\boxed{0.2 \times 0.5}",
    "<answer>1</answer>",
    "<answer>Rome</answer><confidence>80</confidence>",
    "<answer>Yes</answer><confidence>7</confidence>",
    "<answer>No</answer><confidence>20%</confidence>",
    "<answer>No</answer><probability>0.9</probability>",
]
NO_ANSWERS = [
    "Turnout was 61%.",
    "I note that prices rose 3.1% in March.",
    "This reflects my doubts and the 20% base rate.",
    "That is up from my initial 30%.",
    "The polls moved up ten points.",
    "I see two points of doubt.",
    "I went up ten points from my prior.",
    "(90% CI: 0.3-0.6)",
    "So there is a 55% chance that it does not.",
    "In short, I say 45%.",
    "Prediction: the bill fails on 12 May.",
    "Forecast\n1. Polls may move.",
    r"\boxed{\text{No}}",
]
UNREADABLE = [
    "P = 0.3 to 0.5",
    "P = 30-50%",
    "P = 30% – 50%",
    "P = 0.3 or 0.4",
    "P = 0.3, 0.4",
    "P = 0.4 -> 0.6",
    "P = 0.3-",
    "P = 0.3 * 0.5",
    "P = 0.5 * prior",
    "P = 1 - P(no)",
    "P = 1 - x",
    "P = 1 × 10^-3",
    "P = 1e",
    "P = 1/",
    "P = 1/0",
    "P = 5/4",
    "P = 1:4",
    "P = 1,000",
    "P = 1 million",
    "P = 1e999",
    "P = 0.3.5",
    "P = −0.2",
    "P < 0.1",
    "P =",
    "P =\n1. The polls",
    "P: 1 source says so",
    "P(recession) = 0.2",
    "P(polls | yes) = 0.9",
    "Final probability: unknown",
    "Final answer: 1",
]


def test_shared_cases(shared):
    cases = [json.loads(line) for line in (shared / "probability_cases.jsonl").read_text().splitlines()]
    assert len(cases) > 30
    assert [parse_probability(case["text"]) for case in cases] == [case["probability"] for case in cases]
    cases = [json.loads(line) for line in (shared / "failing/probabilities.jsonl").read_text().splitlines()]
    assert [parse_probability(case["text"]) for case in cases] == [case["expected"] for case in cases]


@pytest.mark.parametrize(("text", "expected"), READABLE)
def test_readable(text, expected):
    assert parse_probability(text) == expected


@pytest.mark.parametrize(("text", "expected"), ANSWERS)
def test_a_label_a_tag_a_box_or_the_first_person_replaces_an_earlier_number(text, expected):
    assert parse_probability(text) == parse_probability(f"P = 0.45\nThe polls moved.\n{text}") == expected


@pytest.mark.parametrize("text", MIGHT_BE_THE_ANSWER)
def test_a_later_number_that_might_be_the_answer_gives_none(text):
    assert parse_probability(text + "\nThat is all.") is None
    assert parse_probability(f"P = 0.45\nThe polls moved.\n{text}") is None


@pytest.mark.parametrize("text", NO_ANSWERS)
def test_a_later_number_about_something_else_changes_nothing(text):
    assert parse_probability(f"P = 0.45\n{text}") == 0.45


OTHER_MARKS = [
    ThinkingMarks("[THINKING]", "[/THINKING]"),
    ThinkingMarks("<acme:think>", "</acme:think>"),
    ThinkingMarks("<|thinking|>", "<|/thinking|>"),
    ThinkingMarks("<|channel>thought\n", "<channel|>"),
    ThinkingMarks("&lt;think&gt;", "&lt;/think&gt;"),
    ThinkingMarks("Thinking...\n", "\n...done thinking.\n"),
    ThinkingMarks("<reasoning>", "</reasoning>"),
    ThinkingMarks('<details type="reasoning">', "</details>"),
]


@pytest.mark.parametrize("marks", [*KNOWN_MARKS, *OTHER_MARKS], ids=lambda marks: marks.open)
def test_no_kind_of_thinking_is_the_answer(marks):
    draft, close = f"{marks.open}Say P = 0.9.", marks.close + marks.lead_in
    replies = [draft, f"{draft}{close}Hard to say.", f"{draft}{close}0.2", f"P = 0.9{close}Hard to say."]
    assert [parse_probability(reply) for reply in replies] == [None, None, 0.2, None]


def test_a_box_that_repeats_a_statement_is_not_a_second_belief():
    assert len(probability_statements("P = 0.3\n\n$\\boxed{0.3}$")) == 1


FORMS = [
    "P = {decimal}",
    "Final forecast: {percent}%",
    "**Likelihood:** {percent} percent",
    "<probability>{decimal}</probability>",
    "\\boxed{{{decimal}}}",
    "I now put the chance at {percent}%.",
    "Perhaps {percent}%.",
    "Let us go with {decimal} here",
    "Meine Prognose: {percent}%",
]


@seed(0)
@given(st.lists(st.tuples(st.sampled_from(FORMS), st.integers(1, 99)), min_size=1, max_size=5))
def test_a_belief_that_was_left_behind_is_never_returned(beliefs):
    lines = [form.format(decimal=percent / 100, percent=percent) for form, percent in beliefs]
    form, percent = beliefs[-1]
    allowed = [percent / 100] if form in FORMS[:5] else [percent / 100, None]
    assert parse_probability("\nThe polls moved.\n".join(lines)) in allowed


@pytest.mark.parametrize("text", UNREADABLE)
def test_an_unreadable_last_statement_does_not_fall_back(text):
    assert parse_probability(text) is None
    assert parse_probability(f"P = 0.45\nOn reflection:\n{text}") is None


@pytest.mark.parametrize("tail", ["This rests on 1 source.", "Step 1", "0 doubts remain", "(from 0 to 1)"])
def test_a_later_zero_or_one_is_not_the_probability(tail):
    assert parse_probability(f"P = 0.25\n{tail}") == 0.25
    assert parse_probability(f"No number yet. {tail}") is None


def test_thinking_is_never_the_answer():
    assert parse_probability("<think>P = 0.9</think> Hard to say.") is None
    assert parse_probability("P = 0.4 <think>P = 0.9") is None


def test_prose_that_contradicts_the_statement_is_ambiguous():
    assert parse_probability("P = 0.4\nAll told, the probability is 0.7.") is None
    assert parse_probability("P = 0.4\nSo the probability is 40%.") == 0.4


def test_statements_come_in_order_with_their_places():
    text = (
        "<think>P = 0.9, or P = X</think> The market's probability is 20%.\nFinal probability:\n**P = 60%**"
    )
    found = [(text[item.start : item.end], item.value) for item in probability_statements(text)]
    assert found == [("P = 0.9", 0.9), ("P =", None), ("P = 60%", 0.6)]


FRAGMENTS = [
    *"Pp=:01.,%/-*( )\n{}e",
    "P = ",
    "0.5",
    "probability",
    r"\frac{",
    "<think>",
    "</think>",
    "٣",
    "İ",
    *("forecast", "\\boxed{", "<answer>", "<confidence>", "yes", "No", "I put it at ", "[THINK]", "final "),
]


@seed(0)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join))
def test_any_text_gives_a_probability_or_none(text):
    statements = probability_statements(text)
    for value in [parse_probability(text), *(statement.value for statement in statements)]:
        assert value is None or 0 <= value <= 1
    places = [place for statement in statements for place in (statement.start, statement.end)]
    assert places == sorted(places)


@given(st.text().filter(lambda text: "<think>" not in text), st.floats(0, 1).map(abs))
def test_a_final_line_is_read_exactly_after_any_text(text, probability):
    assert parse_probability(f"{text}\nP = {probability!r}") == probability


@pytest.mark.parametrize("unit", ["P = ", "P(", "1", " ", "*", "( = ", "1 = ", "P=1/", "<think>", "0."])
def test_long_runs_finish(unit):
    """A pattern that backtracked over these would hang the suite."""
    assert parse_probability(f"P = {unit * 20_000}x") is None


@pytest.mark.parametrize(
    "statement",
    ["P = 50/50", "P = 0.9 for No", "P = 0.9 (No)", "P = 0.8 that it won't rain", "P(yes | recession) = 0.9"],
)
def test_a_split_the_other_option_or_a_supposition_is_no_belief(statement):
    assert parse_probability(f"P = 0.4\n{statement}") is None


def test_a_reply_with_no_content_has_no_belief_and_messages_are_refused():
    assert parse_probability(None) is None
    with pytest.raises(MartingaleError, match="one text, not a list"):
        parse_probability([{"role": "assistant", "content": "P = 0.3"}])


@pytest.mark.parametrize(
    "later",
    [
        "I estimate 63% based on the polls.",
        "So the probability is 0.63 based on the polls.",
        "I'm going with 63% based on the above.",
        "I would say 63% considering the polls.",
        "Revised to 63% following the news.",
        "On reflection the chance is more like 63% today.",
        "After this, the probability fell to 63%.",
        "I guess 63% weighing everything.",
    ],
)
def test_the_words_after_a_revision_do_not_bring_back_the_earlier_number(later):
    assert parse_probability(f"P = 0.69\n{later}") in (0.63, None)


@pytest.mark.parametrize(
    "text",
    ["Final answer: 70% NO", "Probability: 70% chance of No", "Probability: 70% chance it does not happen"],
)
def test_a_probability_of_no_is_never_read_as_one_of_yes(text):
    assert parse_probability(text) in (0.3, None)


BESIDE_A_VERDICT = [
    "Guess: {}\nProbability: 0.7",
    "My call - **{}**\nLikelihood: 70%",
    "{}.\nThe polls have been steady for many months, and little time is left.\nProbability: 0.7",
    '{{"probability": 0.7, "pick": "{}"}}',
    "The answer is {}. The probability is 70%.",
    "{}, I'd say 70%.",
    "Best guess: {} with probability: 0.7\n<probability>0.7</probability>",
    "G1: {}\nP1: 0.7",
]


@pytest.mark.parametrize("form", BESIDE_A_VERDICT)
def test_a_probability_beside_a_verdict_is_read_only_beside_yes(form):
    assert [parse_probability(form.format(word)) for word in ("Yes", "No")] == [0.7, None]


@pytest.mark.parametrize("yes", [0.2, 0.8])
@pytest.mark.parametrize(
    "line",
    [
        "{}: P = {}",
        "Option: {}\nChance: {}",
        '{{"probability": {1}, "side": "{0}"}},',
        "{} (probability: {})",
    ],
)
def test_one_line_for_each_option_never_gives_the_probability_of_no(line, yes):
    lines = [line.format("Yes", yes), line.format("No", round(1 - yes, 1))]
    for text in ("\n".join(lines), "\n".join(reversed(lines))):
        assert parse_probability(text) in (yes, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Answer: No\nProbability: 0.1", 0.1),
        ("Yes. P = 0.7\nFinal answer: No, P = 0.3", 0.3),
        ("Is there time? No.\nP = 0.7", 0.7),
        ("Risks: no major ones.\nProbability: 0.7", 0.7),
        ("Answer: No\nProbability of yes: 0.6", 0.6),
    ],
)
def test_a_no_that_leaves_the_number_clear_changes_nothing(text, expected):
    assert parse_probability(text) == expected


@pytest.mark.parametrize(
    "text", ["Final answer: P = 0.9 (for No)", "False. Probability: 0.9", "Probability: 0.9 that it is false"]
)
def test_other_ways_to_give_the_probability_of_no(text):
    assert parse_probability(text) is None
