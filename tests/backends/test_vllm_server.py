"""What the backend sends. tests/training/test_online.py checks its numbers against a real model."""

import pytest

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.backends.vllm_server_backend import VllmServerBackend
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import Reply, failure
from tests.tiny import tiny_tokenizer

REQUEST = Request([{"role": "user", "content": "Rain?"}], stop=("END",))


@pytest.fixture
def backend(server):
    def respond(body):
        ids = tiny_tokenizer().encode("Wet.END")
        top = {f"t{rank}": -rank / body["temperature"] for rank in range(body["logprobs"])}
        logprobs = {"token_logprobs": [-1.0] * len(ids), "top_logprobs": [top]}
        choice = {"text": "Wet.", "finish_reason": "stop", "token_ids": ids, "logprobs": logprobs}
        return Reply({"choices": [choice]})

    server.owner, server.respond = "vllm", respond
    return VllmServerBackend("m", base_url=server.url, tokenizer=tiny_tokenizer())


def test_the_mode_of_log_probs_is_probed_once(backend, server):
    for _ in range(3):
        [(_, answer)] = backend.generate([REQUEST], SamplingSettings(temperature=0.6, top_p=1))
    assert [body["temperature"] for body in server.bodies] == [2, 1, 0.6, 0.6, 0.6]
    assert (answer.text, answer.finish_reason) == ("Wet.", "answer")
    assert answer.logprobs == [-1.0] * len(tiny_tokenizer().encode("Wet."))
    assert answer.prompt_ids == server.bodies[-1]["prompt"]


def test_the_likeliest_tokens_are_asked_for_by_token_ids(backend, server):
    [(_, answer)] = backend.next_tokens([REQUEST])
    assert answer.next_tokens[:2] == [("t0", 0), ("t1", -1)]
    assert "Rain?" in tiny_tokenizer().decode(server.bodies[0]["prompt"])


def test_a_failed_call_is_an_answer_with_its_cause(backend, server):
    server.script.append(failure(400, "the prompt is too long"))
    [(_, answer)] = backend.generate([REQUEST], SamplingSettings(temperature=1))
    assert answer.error.startswith("context too long")


def test_another_server_is_refused(backend, server):
    server.owner = "llamacpp"
    with pytest.raises(MartingaleError, match="is no vLLM server"):
        backend.check()
