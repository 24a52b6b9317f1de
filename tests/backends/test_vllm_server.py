"""What the backend sends. test_vllm.py checks its numbers against a real server."""

import pytest

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.vllm_server_backend import VllmServerBackend
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import Reply, failure
from tests.tiny import tiny_tokenizer

REQUEST = Request([{"role": "user", "content": "Rain?"}], stop=("END",))


@pytest.fixture
def backend(server):
    def respond(body):
        ids = tiny_tokenizer().encode("Wet.END")
        top = {f"token_id:{rank + 35}": -rank / body["temperature"] for rank in range(20)}
        logprobs = {"token_logprobs": [-1.0] * len(ids), "top_logprobs": [top]}
        choice = {"text": "Wet.", "finish_reason": "stop", "token_ids": ids, "logprobs": logprobs}
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        return Reply({"choices": [choice | {"index": index} for index in range(len(prompts))]})

    server.owner, server.respond = "vllm", respond
    return VllmServerBackend("m", base_url=server.url, tokenizer=tiny_tokenizer())


def test_the_mode_of_log_probs_is_probed_once(backend, server):
    for _ in range(3):
        [(_, answer)] = backend.generate([REQUEST], SamplingSettings(temperature=0.6, top_p=1))
    assert [body["temperature"] for body in server.bodies] == [2, 1, 0.6, 0.6, 0.6]
    assert (answer.text, answer.finish_reason) == ("Wet.", "answer")
    assert answer.logprobs == [-1.0] * len(tiny_tokenizer().encode("Wet."))
    assert answer.prompt_ids == server.bodies[-1]["prompt"]


def test_slots_go_many_to_a_request_that_names_only_their_tokens(backend, server):
    got = dict(
        backend.next_tokens([Request(REQUEST.messages, prefill=str(i), wanted="[AB]") for i in range(20)])
    )
    assert [answer.next_tokens for answer in got.values()] == [[("A", 0), ("B", -1)]] * 20
    assert sorted(len(body["prompt"]) for body in server.bodies) == [4, 16]
    assert server.bodies[0]["logprob_token_ids"] == tiny_tokenizer().encode("AB")


@pytest.mark.parametrize("name", ["vllm_server", "openai"])
def test_chat_template_kwargs_are_one_setting_on_either_backend(backend, server, name):
    (tokenizer := tiny_tokenizer()).chat_template += "{{ mood }}"
    options = {"tokenizer": tokenizer} if name == "vllm_server" else {}
    config = BackendConfig(
        "m", name, None, server.url, chat_template_kwargs={"mood": "!"}, backend_options=options
    )
    server.script = [failure(413, "")]
    list(config.build().generate([REQUEST], SamplingSettings(temperature=1)))
    [body] = server.bodies
    assert (
        tokenizer.decode(body["prompt"][-1]) == "!"
        if options
        else body["chat_template_kwargs"] == {"mood": "!"}
    )


def test_a_server_that_is_starting_is_waited_for_and_one_that_never_does_is_named(
    backend, server, tmp_path, monkeypatch
):
    def start_on_the_ninth_look(_):
        server.list_reply = None if len(server.headers) >= 9 else server.list_reply

    monkeypatch.setattr("time.sleep", start_on_the_ninth_look)
    server.list_reply, server.script = Reply(fault="drop"), [Reply("Success")]
    with pytest.raises(MartingaleError, match="did not answer within 0 seconds"):
        backend.check_for_training(temperature=1, lora_rank=8, folder=tmp_path, wait=0)
    backend.check_for_training(temperature=1, lora_rank=8, folder=tmp_path)
    assert server.unloaded == [server.bodies[0]["lora_name"]]
    assert list(tmp_path.iterdir()) == []


def test_a_failed_call_is_an_answer_with_its_cause(backend, server):
    server.script.append(failure(400, "the prompt is too long"))
    [(_, answer)] = backend.generate([REQUEST], SamplingSettings(temperature=1))
    assert answer.error.startswith("context too long")


def test_another_server_is_refused(backend, server):
    server.owner = "llamacpp"
    with pytest.raises(MartingaleError, match="is no vLLM server"):
        backend.check()
