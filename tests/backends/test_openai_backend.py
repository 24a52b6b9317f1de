"""Faults and dialects of OpenAI-compatible services, from a loopback fake."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from martingale_trl.backends import http_client
from martingale_trl.backends.backend import JudgeSettings, Request, SamplingSettings
from martingale_trl.backends.openai_backend import OpenAIBackend
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import TRACE, FakeServer, Reply, completion, failure


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(http_client, "_LONGEST_WAIT_S", 0.001)


def requests(count=1):
    return [Request([{"role": "user", "content": f"q{i}"}]) for i in range(count)]


def ask(server, settings=None, **options):
    backend = OpenAIBackend("m", base_url=server.url, **options)
    [(_, answer)] = backend.generate(requests(), settings or SamplingSettings())
    return answer


PASSING_FAULTS = {
    "408": failure(408, "slow"),
    "429": failure(429, "rate limit"),
    "500": failure(500, "oops"),
    "slow upstream": failure(500, "Upstream took too long to respond"),
    "dropped connection": Reply(fault="drop"),
    "half a body": Reply(completion().body, fault="half"),
    "not JSON": Reply("<html>Gateway</html>"),
    "error under 200": Reply({"error": {"code": 502, "message": "provider down"}}),
    "error in the choice": Reply({"choices": [{"message": {"content": "P ="}, "error": {"code": 502}}]}),
}


@pytest.mark.parametrize("fault", PASSING_FAULTS.values(), ids=PASSING_FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_loses_the_row(server, fault):
    server.script = [fault, fault]
    answer = ask(server)
    assert (answer.text, answer.prompt_tokens, answer.completion_tokens) == (TRACE, 11, 7)
    assert server.bodies == [server.bodies[0]] * 3
    server.script = [fault, fault]
    answer = ask(server, max_retries=1)
    assert answer.text is None
    assert answer.retryable


def test_a_hang_times_out_and_is_retried(server):
    server.script = [Reply(fault="hang")]
    assert ask(server, timeout=0.5).text == TRACE
    assert len(server.bodies) >= 2


def test_waits_follow_retry_after_and_otherwise_grow(server, monkeypatch):
    class Waits(list):
        wait = list.append

    monkeypatch.setattr(http_client, "_LONGEST_WAIT_S", 120)
    server.script = [failure(429, "later", **{"Retry-After": "17"}), Reply("", 503), Reply("", 503)]
    waits = Waits()
    http_client.HttpClient(server.url, None, 60, 5).request("/chat/completions", {}, waits)
    assert waits[0] == 17
    assert 0 < waits[1] < waits[2] < 3

    server.script = [Reply("Too many requests", 429)] * 6
    waits.clear()
    http_client.HttpClient(server.url, None, 60, 6).request("/chat/completions", {}, waits)
    assert sum(waits) > 180  # A limit by the minute passes.


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion(None), "empty answer"),
        (completion(" \n"), "empty answer"),
        (completion(None, "length"), "cut off"),
        (failure(400, "Could not finish because max_tokens or model output limit was reached."), "cut off"),
        (completion(None, refusal="No."), "refusal"),
        (completion("P = 0.2 and", "content_filter"), "refusal"),
        (failure(400, "This model's maximum context length is 8 tokens"), "context too long"),
        (failure(400, "max_tokens must be at least 1, got 0."), "context too long"),
        (Reply({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}), "refusal"),
        (failure(403, "Your input was flagged by moderation"), "refusal"),
    ],
)
def test_fault_9_a_failed_call_is_never_empty_text(server, reply, cause):
    server.script = [reply]
    answer = ask(server)
    assert (answer.text, answer.error.partition(":")[0], answer.retryable) == (None, cause, False)
    assert len(server.bodies) == 1
    with pytest.raises(MartingaleError, match=cause):
        answer.require_text()


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (failure(401, "bad key"), "valid key"),
        (failure(403, "forbidden"), "valid key"),
        (failure(404, "no such model"), "model's name"),
        (failure(429, "You exceeded your quota", "insufficient_quota"), "no quota"),
        (Reply({"error": {"code": 402, "message": "credits"}}), "no quota"),
    ],
)
def test_a_fatal_fault_stops_the_run_after_what_is_done(server, reply, advice):
    server.script = [completion(), completion(), reply]
    arrived = []
    with pytest.raises(MartingaleError, match=advice):
        arrived.extend(
            OpenAIBackend("m", base_url=server.url, batch_size=1).generate(requests(9), SamplingSettings())
        )
    assert (len(arrived), len(server.bodies)) == (2, 3)


def test_a_server_that_stays_down_stops_the_run(server):
    server.respond = lambda body: failure(503, "down")
    backend = OpenAIBackend("m", base_url=server.url, batch_size=1, max_retries=0)
    with pytest.raises(MartingaleError, match="in a row"):
        list(backend.generate(requests(100), SamplingSettings()))
    assert len(server.bodies) == 8


def test_requests_run_together_up_to_the_limit_and_keep_their_index(server):
    barrier, under_way, peaks = threading.Barrier(3, timeout=60), [], []

    def respond(body):
        under_way.append(1)
        barrier.wait()
        peaks.append(len(under_way))
        barrier.wait()
        under_way.pop()
        return completion(body["messages"][0]["content"])

    server.respond = respond
    arrived = dict(
        OpenAIBackend("m", base_url=server.url, batch_size=3).generate(requests(9), SamplingSettings())
    )
    assert {index: answer.text for index, answer in arrived.items()} == {i: f"q{i}" for i in range(9)}
    assert max(peaks) == 3


def test_threads_and_adapters_share_one_limit(server):
    barrier, limit, over = threading.Barrier(2, timeout=60), threading.Semaphore(2), []

    def respond(body):
        over.append(not limit.acquire(blocking=False))
        barrier.wait()
        limit.release()
        return completion()

    server.respond, backend = respond, OpenAIBackend("m", base_url=server.url, batch_size=2)
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda _: list(backend.with_adapter(None).generate(requests(), JudgeSettings())), range(8)
            )
        )
    assert over == [False] * 8


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_part_of_the_trace(server, field):
    server.script = [completion("P = 0.7", **{field: "P = 0.6"}), completion(None, "length", **{field: "Hm"})]
    assert ask(server).text == "<think>\nP = 0.6\n</think>\n\nP = 0.7"
    assert ask(server).text == "<think>\nHm"


def test_a_trace_ends_at_its_final_answer_as_it_does_locally(server):
    server.respond = lambda body: completion("P = 0.2\nFinal answer: P = 0.3\nOr P = 0.9")
    answer = ask(server)
    assert (answer.text, answer.finish_reason) == ("P = 0.2\nFinal answer: P = 0.3\n", "answer")
    assert ask(server, SamplingSettings(stop_at_answer=False)).text.endswith("0.9")


@pytest.mark.parametrize("refusal", ["Unsupported value: 'temperature'", "`temperature` is deprecated"])
def test_a_model_with_fixed_sampling_may_judge_but_never_falsifies_a_record(server, caplog, refusal):
    def respond(body):
        if "max_tokens" in body:
            return failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return failure(400, refusal) if "temperature" in body else completion()

    server.respond = respond
    assert ask(server, JudgeSettings(max_new_tokens=99)).text == TRACE
    assert server.bodies[-1]["max_completion_tokens"] == 99
    assert "not deterministic" in caplog.text
    assert ask(server, SamplingSettings(temperature=1, top_p=1)).text == TRACE
    with pytest.raises(MartingaleError, match="Set temperature and top_p to 1"):
        ask(server, SamplingSettings(temperature=0.6))


def test_a_judge_stays_greedy_where_temperature_and_top_p_may_not_come_together(server):
    both = failure(400, "`temperature` and `top_p` cannot both be specified for this model.")
    server.respond = lambda body: both if {"temperature", "top_p"} <= body.keys() else completion()
    assert ask(server, JudgeSettings()).text == TRACE
    assert [body["temperature"] for body in server.bodies] == [0]
    assert ask(server, SamplingSettings(temperature=0.6)).text == TRACE
    assert server.bodies[-1]["temperature"] == 0.6
    with pytest.raises(MartingaleError, match="refuses the sampling settings"):
        ask(server, SamplingSettings(top_p=0.9))


@pytest.mark.parametrize(
    "models",
    [Reply([{"id": "m", "type": "chat"}]), failure(401, "x-api-key header is required"), failure(404, "")],
    ids=["Together", "Anthropic", "no list"],
)
def test_a_services_list_of_models_stops_nothing(server, models):
    server.list_reply = models
    assert not OpenAIBackend("m", base_url=server.url).check().is_self_hosted
    assert ask(server).text == TRACE


def test_a_check_makes_one_short_request_of_a_hosted_service_and_none_of_your_own_server(server):
    backend = OpenAIBackend("m", base_url=server.url, max_retries=0)
    for reply, advice in [(failure(401, "No auth"), "valid key"), (failure(503, "down"), "Check the server")]:
        server.check_reply = reply
        with pytest.raises(MartingaleError, match=advice):
            backend.check()
    server.check_reply = failure(400, "Could not finish because max_tokens or model output limit was reached")
    backend.check()
    server.owner = "vllm"
    backend.check()
    assert [body["max_tokens"] for body in server.checks] == [16] * 3


def test_a_service_that_rejects_the_seed_is_asked_without_it(server, caplog):
    gemini = Reply([{"error": {"message": 'Invalid JSON payload received. Unknown name "seed"'}}], 400)
    server.respond = lambda body: gemini if "seed" in body else completion()
    backend = OpenAIBackend("m", base_url=server.url, batch_size=1)
    assert [answer.text for _, answer in backend.generate(requests(3), SamplingSettings())] == [TRACE] * 3
    assert (len(server.bodies), caplog.text.count("takes no seed")) == (4, 1)


def test_ollama_is_asked_through_its_own_api_with_no_cut_or_penalty(server):
    def respond(body):
        if server.paths[-1] != "/api/chat":
            return Reply(completion("From a prompt that was cut").body | {"system_fingerprint": "fp_ollama"})
        if body["messages"][0]["content"] == "q1" and body["truncate"] is False:
            return Reply({"error": "the input length exceeds the context length"}, 400)
        return Reply({"message": {"content": "P = 0.7", "thinking": "P = 0.6"}, "done_reason": "stop"})

    server.respond = respond
    got = dict(OpenAIBackend("m", base_url=server.url).generate(requests(2), SamplingSettings(0.7, 0.9, 50)))
    assert got[0].text == "<think>\nP = 0.6\n</think>\n\nP = 0.7"
    assert got[1].error.startswith("context too long")
    wanted = {"temperature": 0.7, "top_p": 0.9, "num_predict": 50, "top_k": 0, "repeat_penalty": 1}
    assert server.bodies[-1]["options"].items() >= wanted.items()


@pytest.mark.parametrize(
    ("detail", "is_summary"),
    [
        ({"type": "reasoning.summary", "format": "openai-responses-v1"}, True),
        ({"type": "reasoning.text", "format": "anthropic-claude-v1"}, True),
        ({"type": "reasoning.text", "format": "unknown"}, False),
    ],
)
def test_a_summary_of_the_reasoning_is_no_trace(server, caplog, detail, is_summary):
    server.respond = lambda body: completion("P = 0.7", reasoning="P = 0.1", reasoning_details=[detail])
    assert ("0.1" not in ask(server).text, "hides its reasoning" in caplog.text) == (is_summary, is_summary)


def test_content_in_parts_and_counts_as_strings_are_read(server, caplog):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "So"},
    ]
    usage = {"prompt_tokens": "11", "completion_tokens_details": {"reasoning_tokens": 5}}
    server.script = [Reply(completion(content).body | {"usage": usage}) for content in (parts, "So")]
    answer = ask(server)
    assert (answer.text, answer.prompt_tokens, caplog.text) == ("<think>\nHm\n</think>\n\nSo", 11, "")
    assert ask(server).text == "So"
    assert "hides its reasoning" in caplog.text


@pytest.mark.parametrize(
    ("owner", "top", "in_choice"),
    [
        ("vllm", {"prompt_token_ids": [1, 2]}, {"token_ids": [3]}),
        ("sglang", {}, {"prompt_token_ids": [1, 2], "response_token_ids": [3]}),
    ],
)
def test_token_ids_are_read_under_each_servers_names_and_their_lack_is_told(
    server, caplog, owner, top, in_choice
):
    reply = completion(logprobs={"content": [{"logprob": -0.5}]}).body
    server.owner = owner
    server.script = [Reply(top | {"choices": [reply["choices"][0] | in_choice]}), Reply(reply)]
    backend, asked = (
        OpenAIBackend("m", base_url=server.url),
        [Record("r", "q", prompt=requests()[0].messages, error="x")],
    )
    [record] = backend.sample_with_logprobs(asked)
    assert (record.prompt_ids, record.completion_ids, record.logprobs) == ([1, 2], [3], [-0.5])
    assert backend.sample_with_logprobs(asked) == []
    assert "lacks token ids" in caplog.text


def test_a_redirect_is_not_followed(server):
    with FakeServer() as other:
        server.script = [Reply("", 307, {"Location": f"{other.url}/chat/completions"})]
        with pytest.raises(MartingaleError, match="Redirects"):
            ask(server)
        assert other.headers == []


def test_the_clients_own_variables_choose_no_host_and_send_no_secret(server, monkeypatch):
    with FakeServer() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "made-up-secret")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: made-up-secret\nauthorization: made-up-secret")
        assert ask(server).text == TRACE
        assert other.headers == []
    assert "made-up-secret" not in str(server.headers)


def test_a_named_key_is_sent_and_never_shown(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "made-up-secret")
    server.script = [failure(401, "Incorrect key: made-up-secret")]
    with pytest.raises(MartingaleError, match="Incorrect key") as raised:
        ask(server, api_key_env="MY_KEY")
    assert server.headers[-1]["authorization"] == "Bearer made-up-secret"
    assert "made-up-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key_env": "sk-made-up-secret"}, "never the key"),
        ({"api_key_env": "NOT_SET_ANYWHERE"}, "NOT_SET_ANYWHERE holds no key"),
        ({"base_url": "127.0.0.1:8000"}, "no web address"),
        ({"base_url": "http://me:made-up-secret@127.0.0.1/v1"}, "no password"),
        ({"extra_body": {"temperature": 2}}, "may not set temperature"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_settings_are_refused_before_any_request(server, options, message):
    with pytest.raises(MartingaleError, match=message) as raised:
        OpenAIBackend("m", **{"base_url": server.url} | options)
    assert "made-up-secret" not in str(raised.value)
    assert server.headers == []


@pytest.mark.parametrize(
    ("owner", "path", "prefix"),
    [("vllm", "/v1/load_lora_adapter", ""), ("sglang", "/load_lora_adapter", "m:")],
)
def test_new_weights_at_an_old_path_are_loaded_under_a_new_name(server, tmp_path, owner, path, prefix):
    server.owner, names = owner, set()
    for weights in (np.zeros(1), np.ones(1)):
        save_file({"q_proj.lora_A.weight": weights}, tmp_path / "adapter_model.safetensors")
        server.script = [Reply("Success: LoRA adapter added")]
        ask(server, adapter=str(tmp_path))
        load, chat = server.bodies[-2:]
        assert (server.paths[-2], load["lora_path"]) == (path, str(tmp_path))
        assert chat["model"] == prefix + load["lora_name"]
        names.add(load["lora_name"])
    assert len(names) == 2


@pytest.mark.parametrize(
    ("owner", "message"), [("vllm", "RUNTIME_LORA_UPDATING"), ("someone", "cannot load")]
)
def test_an_adapter_that_does_not_load_is_never_replaced_by_the_base_model(server, tmp_path, owner, message):
    server.owner, server.script = owner, [failure(404, "Not Found")]
    with pytest.raises(MartingaleError, match=message):
        ask(server, adapter=str(tmp_path))
    assert "/v1/chat/completions" not in server.paths


def test_a_server_without_logprobs_stops_the_probe(server):
    with pytest.raises(MartingaleError, match="top_logprobs"):
        list(OpenAIBackend("m", base_url=server.url).next_tokens(requests()))


def listing(chances, form="chat"):
    logprobs = [(token, math.log(chance) if chance else -9999.0) for token, chance in chances]
    if form == "chat":
        top = [{"token": token, "logprob": logprob} for token, logprob in logprobs]
        return completion("x", "length", {"content": [{"top_logprobs": top}]})
    listed = {"token_logprobs": [logprobs[0][1]], "top_logprobs": [dict(logprobs)]}
    return Reply({"choices": [{"text": "x", "finish_reason": "length", "logprobs": listed}]})


def next_chances(server, **fields):
    request = Request(requests()[0].messages, **fields)
    [(_, answer)] = OpenAIBackend("m", base_url=server.url).next_tokens([request])
    return answer.error or pytest.approx({text: math.exp(logprob) for text, logprob in answer.next_tokens})


def test_tokens_spelt_with_a_vocabularys_marks_are_read_as_their_text(server):
    server.respond = lambda _: listing([("ĠYes", 0.5), ("▁No", 0.3), ("The", 0.2)])
    assert next_chances(server, wanted=" ?(Yes|No)") == {" Yes": 0.5, " No": 0.3}


@pytest.mark.parametrize("chances", [[1, 0, 0], [1, 1, 1]])
def test_placeholders_are_not_taken_for_log_probs(server, chances):
    server.respond = lambda _: listing(zip(["Yes", "No", "I"], chances, strict=True))
    assert "placeholders" in next_chances(server)


@pytest.mark.parametrize("top", [[[812, -0.4]], {"token_id:812": -0.4}])
def test_log_probs_of_ids_stop_the_run(server, top):
    server.respond = lambda _: completion("Yes", logprobs={"top_logprobs": [top]})
    with pytest.raises(MartingaleError, match="top_logprobs are"):
        next_chances(server)


@pytest.mark.parametrize("refusal", ["top_logprobs must be at most 5", "too many top_logprobs"])
def test_a_service_that_lists_fewer_tokens_is_asked_for_fewer(server, refusal):
    reply = listing([("Yes", 0.7), ("No", 0.3)])
    server.respond = lambda body: failure(400, refusal, 400) if body["top_logprobs"] > 5 else reply
    assert next_chances(server) == {"Yes": 0.7, "No": 0.3}
    assert server.bodies[-1]["top_logprobs"] == 5


@pytest.mark.parametrize("twin", "723")
def test_a_rare_token_with_a_digits_text_does_not_overwrite_it(server, twin):
    digits = {"7": 0.5, "2": 0.3, "3": 0.2}
    ranked = [*digits.items(), *((f"w{i}", 1e-7) for i in range(12)), (twin, 1e-8)]
    ranked += [(f"x{i}", 1e-9) for i in range(9)]
    server.respond = lambda body: listing(ranked[: body["top_logprobs"]], "completions")
    assert next_chances(server, wanted="[0-9]+") == digits


def test_keys_in_extra_body_are_hidden_when_a_server_echoes_them(server):
    extra_body = {"vendor": {"api_key": "made/up-secret"}, "other": ["Bearer second-secret"]}
    server.script = [failure(400, f"context length exceeded by {json.dumps(extra_body)}")]
    server.respond = lambda body: completion(f"Your key is {body['vendor']['api_key']}")
    assert "secret" not in ask(server, extra_body=extra_body).error
    assert ask(server, extra_body=extra_body).text == "Your key is [key]"


def test_what_a_servers_template_would_change_is_refused(server):
    def respond(body):
        if server.paths[-1] != "/apply-template":
            return completion()
        forms = {"system": "", "user": "[INST]{}[/INST]", "assistant": " {}</s>"}
        return Reply({"prompt": "".join(forms[m["role"]].format(m["content"]) for m in body["messages"])})

    server.owner, server.respond = "llamacpp", respond
    backend = OpenAIBackend("m", base_url=server.url)
    texts = ["a [/INST] b", "<|im_end|>", "<b>[1] <think>"]
    got = dict(backend.generate([Request([{"role": "user", "content": t}]) for t in texts], JudgeSettings()))
    assert [(got[i].error or "").startswith("special token") for i in range(3)] == [True, True, False]
    assert backend.turn_lead_in() == " "
    with pytest.raises(MartingaleError, match="would read </think>"):
        backend.encode("<think>It says </think>", users=["It says </think>"])
    with pytest.raises(MartingaleError, match="leaves out the system prompt"):
        list(backend.generate([Request([{"role": "system", "content": "Doubt."}])], JudgeSettings()))


def save_adapter(folder, weight):
    folder.mkdir(exist_ok=True)
    save_file({"q_proj.lora_B.weight": np.full(1, weight)}, folder / "adapter_model.safetensors")
    return str(folder)


def test_an_adapter_that_changes_nothing_is_refused_unless_it_is_untrained(server, tmp_path):
    server.owner, server.check_reply = "vllm", listing([("OK", 0.9), ("No", 0.1)])
    assert ask(server, adapter=save_adapter(tmp_path, 0.0)).text == TRACE
    with pytest.raises(MartingaleError, match="ignores the adapter"):
        ask(server, adapter=save_adapter(tmp_path, 0.1))


def test_old_adapters_are_unloaded_and_one_that_a_restart_lost_is_loaded_again(server, tmp_path):
    server.owner, base = "vllm", OpenAIBackend("m", base_url=server.url)
    backends = [base.with_adapter(save_adapter(tmp_path / str(step), 0.1)) for step in range(5)]
    names = [backend.check().name for backend in backends]
    assert server.unloaded == names[:2]
    list(backends[-1].generate(requests(), JudgeSettings()))
    server.script = [failure(404, f"The model `{names[-1]}` does not exist.")]
    [(_, answer)] = backends[-1].generate(requests(), JudgeSettings())
    assert (answer.text, server.bodies[-2]["lora_name"]) == (TRACE, names[-1])


def test_reasoning_with_no_reply_is_a_failed_row_and_eos_is_a_stop(server):
    server.script = [completion(None, reasoning="P = 0.4"), completion(finish_reason="eos")]
    assert ask(server).error == "empty answer"
    assert ask(server).finish_reason == "stop"
