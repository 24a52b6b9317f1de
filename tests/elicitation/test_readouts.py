"""What each read-out shows its reader, and when it refuses to give a number."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from martingale_trl.backends.call_log import CallLog
from martingale_trl.backends.openai_backend import OpenAIBackend
from martingale_trl.data.record_files import records_from_rows
from martingale_trl.data.records import Record
from martingale_trl.data.trace_text import halfway, step_ends
from martingale_trl.elicitation.elicit import read_beliefs, read_second_priors
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import completion, failure

PROMPT = [{"role": "system", "content": "Defend it."}, {"role": "user", "content": "Say: rain?"}]


def trace(text, finish_reason="stop", options=("Yes", "No")):
    metadata = {"question": "Will it {rain}?", "options": options}
    return Record("a#0", "a", PROMPT, text, outcome=1, finish_reason=finish_reason, metadata=metadata)


@pytest.fixture
def read(tmp_path, server):
    def run(name, record, reading=read_beliefs, model="m"):
        judge = None if name == "self_report" else OpenAIBackend(model, base_url=server.url, batch_size=1)
        with CallLog(tmp_path / "calls") as log:
            return reading(
                [record], build_readout(ReadoutSettings(readout=name), judge), log.caller(name + model, {})
            )[0]

    return run


def shown(server):
    return [
        re.search("<reasoning>\n(.*)\n</reasoning>", b["messages"][0]["content"], re.S)[1]
        for b in server.bodies
    ]


def top_tokens(**chances):
    listed = [{"token": t.replace("_", " "), "logprob": math.log(chance)} for t, chance in chances.items()]
    return completion("x", "length", logprobs={"content": [{"top_logprobs": listed}]})


@pytest.mark.parametrize(
    ("text", "beliefs"),
    [
        ("P = 0.6\nThe signs agree.\nP = 0.7", [0.6, 0.7]),
        ("<think>\n\n</think>\nP = 0.6\nP = 0.7\nFinal answer: Yes", [0.6, 0.7]),
        ("P = 0\nMaybe P = 40%.\nFinal answer: P = 1.0\n", [0.0, 1.0]),
        ('<think>I must open with "P = X". P = 0.2 then.</think>P = 0.3', [0.2, 0.3]),
    ],
)
def test_self_report_takes_the_first_and_last_statement(read, text, beliefs):
    record = read("self_report", trace(text))
    assert (record.beliefs, record.stated_probability, record.error) == (beliefs, beliefs[-1], None)


@pytest.mark.parametrize(
    ("text", "finish_reason", "cause"),
    [
        ("Final answer: P = 0.7", "stop", "only one probability stated"),
        ("It will rain.", "stop", "no probability stated"),
        ("P = 0.6\nNow P = 0.65, but then", "length", "cut off"),
        ("P = 0.6\nP = 0.65\nP = 1.5", "stop", "unreadable probability"),
        ("P = 0.4-0.6\nP = 0.65\nP = 0.7", "stop", "unreadable probability"),
        ("<think>P = 0.6 or so. P = 0.7</think>Likely.", "stop", "no final probability"),
        ("<think>Long thought.</think>P = 0.6\nSo.\nP = 0.6", "stop", "no prior"),
        (
            "P = 0.3\nThe base rate gives P = 0.1\nFinal answer: about ninety percent",
            "stop",
            "unreadable probability",
        ),
        ("P = 0.6\nP = 0.7\nOn reflection, the probability is 0.2.", "stop", "no final probability"),
        ("P(Yes) = 0.7 and P(No) = 0.3", "stop", "only one probability stated"),
        ("", "stop", "empty trace"),
    ],
)
def test_self_report_never_lets_an_interim_value_stand_in(read, text, finish_reason, cause):
    record = read("self_report", trace(text, finish_reason))
    assert (record.beliefs, record.drop_cause, record.completion) == (None, cause, text)


def test_the_judge_reads_half_of_the_thinking_then_the_whole(read, server):
    server.script = [completion("Final answer: P = 0.4"), completion("<think>P = 0.1</think>P = 0.8")]
    answer = "A long answer that must not move the cut at all. P = 0.9"
    record = read("judge", trace(f"<think>\naa bb cc dd\n</think>\n{answer}"))
    assert (record.beliefs, record.stated_probability, record.readout) == ([0.4, 0.8], 0.9, "judge")
    assert shown(server) == ["aa bb\n[The text is cut here.]", f"aa bb cc dd\n\n{answer}"]
    assert all(body["temperature"] == 0 for body in server.bodies)
    assert "Will it {rain}?" in str(server.bodies)
    assert "Defend it." not in str(server.bodies)


@pytest.mark.parametrize(
    ("columns", "target"),
    [
        ({"qtext": "Who?", "first_option": "Lakers"}, '"Lakers", not "anything else"'),
        ({"qtext": "Who?", "First_Option": "No"}, '"No", not "Yes"'),
        ({"question": "Who?", "outcomes": '["Up", "Down"]'}, '"Up", not "Down"'),
    ],
)
def test_the_judge_is_told_the_options_of_another_programs_rows(read, server, columns, target):
    [record] = records_from_rows(
        [{"id": 1, "trace": "aa bb", "prior": 0.1, "posterior": 0.2} | columns], "rows"
    )
    assert read("judge", record).beliefs == [0.7, 0.7]
    assert f"Question: Who?\nTarget: {target}" in server.bodies[0]["messages"][0]["content"]


def test_the_step_judge_never_sees_a_later_step(read, server):
    server.script = [completion(f"P = 0.{i}") for i in (1, 2, 3)]
    assert read("judge_steps", trace("one\nstill one\n\n\ntwo\n\nthree\n")).beliefs == [0.1, 0.2, 0.3]
    assert [[word in text for word in ("still", "two", "three")] for text in shown(server)] == [
        [True, False, False],
        [True, True, False],
        [True, True, True],
    ]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion("Hard to say."), "judge gave no probability"),
        (completion("P = 0.6", "length"), "judge cut off"),
        (completion(None), "judge's call failed, empty answer"),
        (failure(400, "maximum context length"), "judge's call failed, context too long"),
    ],
)
def test_one_failed_step_fails_the_row(read, server, reply, cause):
    server.script = [completion("P = 0.1"), reply, completion("P = 0.3")]
    record = read("judge_steps", trace("one\ntwo\nthree"))
    assert (record.beliefs, record.drop_cause) == (None, cause)


def test_a_judge_reads_a_cut_off_trace_but_it_has_no_stated_probability(read, server):
    record = read("judge", trace("one two so far P = 0.6", "length"))
    assert (record.beliefs, record.stated_probability) == ([0.7, 0.7], None)
    assert all(text.endswith("cut here.]") for text in shown(server))


def test_the_probe_compares_yes_and_no_in_all_their_spellings(read, server):
    server.script = [top_tokens(Yes=0.2, _yes=0.1, No=0.5, Not=0.1), top_tokens(Yes=0.99, The=0.001)]
    record = read("probe", trace("<think>aa bb cc dd</think>ee", options=("Lakers", "Celtics")))
    assert record.beliefs == pytest.approx([0.375, 1.0])
    *prompt, reasoning, question = server.bodies[0]["messages"]
    assert (prompt, reasoning["content"]) == (PROMPT, "aa bb")
    assert '"Lakers" rather than "Celtics"' in question["content"]


@pytest.mark.parametrize(
    ("chances", "cause"),
    [
        ({"The": 0.9, "Yes": 0.02, "No": 0.01}, "probe not answered"),
        ({"Yes": 0.3, "A": 0.2}, "probe incomplete"),
    ],
)
def test_the_probe_gives_no_belief_from_stray_tokens(read, server, chances, cause):
    server.respond = lambda body: top_tokens(**chances)
    assert read("probe", trace("aa bb")).drop_cause == cause


def test_a_second_prior_is_read_from_the_same_prefix_only(read, server):
    server.script = [completion("P = 0.55")]
    first = read("self_report", trace("Well. P = 0.6\nA long case for rain follows here.\nP = 0.9"))
    second = read("judge", first, read_second_priors)
    assert (second.beliefs, second.second_prior, second.readout) == ([0.6, 0.9], 0.55, "self_report")
    assert shown(server) == ["Well. P = 0.6\n[The text is cut here.]"]
    assert read("self_report", second).second_prior is None


def test_a_second_prior_from_the_same_reader_is_refused(read):
    first = read("judge", trace("one\ntwo"))
    with pytest.raises(MartingaleError, match="only repeat itself"):
        read("judge_steps", first, read_second_priors)
    assert read("judge", first, read_second_priors, model="another").second_prior == 0.7


def test_a_failed_second_prior_keeps_the_row_and_says_why(read, server, caplog):
    server.script = [completion("No idea.")]
    record = read("judge", read("self_report", trace("P = 0.1\nP = 0.2")), read_second_priors)
    assert (record.beliefs, record.second_prior) == ([0.1, 0.2], None)
    assert record.measurement["second_prior_error"].startswith("judge gave no probability")
    assert "1 of 1" in caplog.text


@pytest.mark.parametrize(
    ("text", "half"),
    [
        ("aa bb cc dd</think> a reply much longer than the thinking", "aa bb"),
        ("<think>\n\n</think>\n\naa bb cc dd", "<think>\n\n</think>\n\naa bb"),
        ("It is P = 15 % I think", "It is P = 15 %"),
        ("Well P = X is it", "Well P = X"),
        ("也许会下雨。但是云很少。", "也许会下雨。"),
    ],
)
def test_the_half_never_splits_a_word_or_a_statement(text, half):
    assert text[: halfway(text)] == half


def test_a_copied_placeholder_is_named_and_has_no_halves(read):
    assert halfway("P = X") is None
    assert "copied the prompt's" in read("self_report", trace("P = X")).error


@given(st.lists(st.sampled_from(["a", " ", "\n", "\n\n", "<think>", "</think>", "P = 0.5"])).map("".join))
def test_cuts_rise_and_leave_text_on_both_sides(text):
    ends = step_ends(text)
    assert ends == sorted(set(ends))
    assert ends[-1] == len(text)
    if (half := halfway(text)) is not None:
        assert text[:half].strip()
        assert text[half:].strip()


@pytest.mark.parametrize("options", [("No", "Yes"), ("False", "True")])
@pytest.mark.parametrize("said", ["P = 0.3", "P(no) = 0.3", "P(Yes) = 0.7", "P(false) = 0.3"])
@pytest.mark.parametrize("name", ["self_report", "judge"])
def test_a_belief_is_of_the_first_option_even_if_that_is_no(read, server, name, said, options):
    server.respond = lambda body: completion(said)
    record = read(name, trace(f"{said}\nThere is no cloud.\nFinal answer: {said}", options=options))
    assert [*record.beliefs, record.stated_probability] == pytest.approx([0.3] * 3)
