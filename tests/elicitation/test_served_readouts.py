"""Read-outs against stand-ins for hosted services and for servers that continue a turn."""

import math
import re

import pytest

from martingale_trl.backends.openai_backend import OpenAIBackend
from martingale_trl.data.records import GUIDED_BRANCHES, Question, Record
from martingale_trl.elicitation.elicit import elicit, read_beliefs
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import Reply, completion, failure

QUESTIONS = [Question("a", "Rain?", metadata={"evidence": "It is cloudy."})]
GUIDED = MeasureSettings.of(branches=GUIDED_BRANCHES)
TRACE = Record("t", "q", completion="One sign.\n\nA {second} sign.", metadata={"question": "Rain?"})


def served(server):
    return OpenAIBackend("m", base_url=server.url, batch_size=1, max_retries=0)


def test_a_hosted_service_gets_the_forced_prior_as_an_earlier_turn(server):
    def half_copier(body):
        messages = body["messages"]
        if "For now" in messages[-1]["content"]:
            assert "cloudy" not in str(messages)
            return completion("First estimate: P = 0.8")
        assert "It is cloudy." in messages[-1]["content"]
        prior = float(messages[1]["content"].split()[-1]) if len(messages) == 3 else 0.0
        return completion(f"Because.\nFinal answer: P = {prior / 2 + 0.1:.2f}")

    server.respond = half_copier
    records = elicit(QUESTIONS, served(server), GUIDED)
    own, low, high, hidden, swapped, *_ = records
    assert (own.beliefs, hidden.beliefs, swapped.beliefs) == ([0.8, 0.5], [0.8, 0.1], [0.2, 0.5])
    assert (high.beliefs[1] - low.beliefs[1]) / (high.beliefs[0] - low.beliefs[0]) == pytest.approx(0.5)
    assert {(r.measurement["guided_form"], r.prior_mean) for r in records} == {("two_turn", None)}
    assert len(server.bodies) == 2 + 8


def test_two_turns_name_the_option_even_if_the_users_template_does_not(server):
    server.respond = lambda body: completion(
        "P = 0.05" if "is yes" in body["messages"][-1]["content"] else "P = 0.95"
    )
    records = elicit(QUESTIONS, served(server), GUIDED.changed(template="Forecast: {question}"))
    assert {record.beliefs[1] for record in records} == {0.05}


def test_a_reply_with_no_estimate_loses_only_the_rows_that_need_it(server):
    server.script = [completion("I cannot say."), completion("P = 0.3", "length")]
    records = elicit(QUESTIONS, served(server), GUIDED.changed(swap_options=False))
    assert [r.drop_cause for r in records] == [
        "no first estimate, no probability stated",
        "cut off",
        None,
        "no first estimate, no probability stated",
    ]


def engine_reply(server, body):
    """As vLLM 0.35 and SGLang answer, for a model whose template opens its thinking."""
    path = server.paths[-1]
    if path == "/tokenize":
        return Reply({"tokens": [ord(c) for c in f"<s>{body['messages'][-1]['content']}<think>\n"]})
    if path == "/detokenize":
        return Reply({"prompt": "".join(map(chr, body["tokens"]))})
    is_chat = path.endswith("chat/completions")
    if is_chat and not body.get("continue_final_message"):
        return completion("", "length", reasoning_content="Hmm")
    text = body["messages"][-1]["content"] if is_chat else body["prompt"]
    count = body.get("top_logprobs" if is_chat else "logprobs")
    if not count:
        return (
            completion(" Clouds.")
            if is_chat
            else Reply({"choices": [{"text": " Clouds.", "finish_reason": "stop"}]})
        )
    if count > 20:
        return failure(400, "Requested sample logprobs of 1200, which is greater than max allowed: 20")
    chances = {"6": 0.6, "7": 0.3, "x": 0.09, "y": 1e-4} if text.endswith("0.") else {"5": 0.5, "\n": 0.5}
    top = {token: math.log(chance) for token, chance in chances.items()}
    if is_chat:
        listed = [{"token": token, "logprob": value} for token, value in top.items()]
        return completion("6", "length", {"content": [{"top_logprobs": listed}]})
    return Reply({"choices": [{"text": "6", "finish_reason": "length", "logprobs": {"top_logprobs": [top]}}]})


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_that_can_continue_a_turn_gives_exact_moments(server, engine):
    server.owner, server.respond = engine, lambda body: engine_reply(server, body)
    settings = MeasureSettings.of(branches=["own"], swap_options=False)
    [record] = elicit(QUESTIONS, served(server), settings.changed(temperature=0.5))
    assert record.prior_mean == pytest.approx((0.36 * 0.6 + 0.09 * 0.7) / 0.45 + 0.025, abs=1e-4)
    assert record.number_mass == pytest.approx(0.45 / 0.4581, abs=1e-3)
    opening = "<think>\n" * (engine == "sglang")
    assert re.fullmatch(
        rf"{opening}First estimate: P\(yes\) = 0\.\d+\nNew evidence: It is cloudy\.\nReasoning: Clouds\.\n"
        r"</think>\n\nFinal estimate: P\(yes\) = 0\.\d+",
        record.completion,
    )
    assert (record.measurement["guided_form"], record.completion_ids) == ("prefill", None)
    # At temperature 1 the unlisted tokens matter, so a longer list is asked for, until it is refused.
    [record] = elicit(QUESTIONS, served(server), settings.changed(temperature=1))
    assert record.prior_mean == pytest.approx((0.6 * 0.6 + 0.3 * 0.7) / 0.9 + 0.025, abs=1e-4)
    assert sum(1200 in (body.get("logprobs"), body.get("top_logprobs")) for body in server.bodies) == 1


def test_the_papers_judge_reads_all_steps_in_one_call_and_the_first_is_blank(server):
    server.script = [
        completion("Step 1: P = 0.5\n**Step 2:** P = 0.6\nStep 3: P = 75%"),
        completion("Step 1: P = 0.5"),
    ]
    other = Record("u", "q", completion="Just one.", metadata={"question": "Snow?"})
    read, short = read_beliefs(
        [TRACE, other], build_readout(ReadoutSettings(readout="judge_paper"), served(server))
    )
    assert (read.beliefs, short.drop_cause) == ([0.5, 0.6, 0.75], "judge did not give one belief a step")
    assert (len(server.bodies), server.bodies[0]["temperature"]) == (2, 0.3)
    assert (
        "Step 1: (blank)\n\nStep 2: One sign.\n\nStep 3: A {second} sign."
        in server.bodies[0]["messages"][0]["content"]
    )


@pytest.mark.parametrize("name", ["judge", "probe"])
def test_the_users_own_prompt_is_sent_and_makes_another_reader(server, name):
    top = [{"token": word, "logprob": math.log(0.5)} for word in ("Yes", "No")]
    server.respond = lambda _: completion("P = 0.5", logprobs={"content": [{"top_logprobs": top}]})
    own = "Mine: {question} {first_option}" + " {reasoning}" * (name == "judge")
    readers = [
        read_beliefs(
            [TRACE],
            build_readout(ReadoutSettings(readout=name, **{f"{name}_prompt": prompt}), served(server)),
        )[0].measurement["reader"]
        for prompt in (None, own + "!", own)
    ]
    assert len(set(readers)) == 3
    assert server.bodies[-1]["messages"][-1]["content"] == "Mine: Rain? Yes" + f" {TRACE.completion}" * (
        name == "judge"
    )


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("judge", {"judge_prompt": "{question}"}, "has no {reasoning}"),
        ("judge", {"judge_prompt": "{reasoning} {typo}"}, "typo"),
        ("judge", {"judge_prompt": "{reasoning} {outcome}"}, "give the outcome away"),
        ("judge", {"probe_prompt": "Well?"}, "does nothing under judge"),
        ("probe", {"branches": ["own"]}, "does nothing under probe"),
        ("guided", {}, "uses no judge"),
        ("guided", {"branches": "own"}, "give a list"),
        ("guided", {"thinking": "yes"}, "auto, off"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_any_call(server, name, settings, cause):
    with pytest.raises(MartingaleError, match=cause):
        build_readout(ReadoutSettings(readout=name, **settings), served(server))


def test_the_users_object_reads_half_of_a_trace_and_then_all():
    class Counting:
        name = "counting"

        def read(self, question, options, text):
            return {("Rain?", 1): 0.25, ("Rain?", 2): 0.5, ("Hail?", 2): 50}.get(
                (question, text.count("sign"))
            )

    def read(question):
        record = Record("t", "q", completion=TRACE.completion, metadata={"question": question})
        return read_beliefs([record], build_readout(ReadoutSettings(readout=Counting())))[0]

    assert (read("Rain?").beliefs, read("Rain?").readout) == ([0.25, 0.5], "counting")
    assert read("Snow?").drop_cause == "unreadable belief"
    with pytest.raises(MartingaleError, match="gave 50"):
        read("Hail?")
