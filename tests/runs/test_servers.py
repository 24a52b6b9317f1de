"""A run whose sampler and judge are servers. The stand-in answers in vLLM's words, from the tiny model."""

import json
import re
import threading

import pytest

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.runs.storage.folder import read_json
from tests.backends.fake_server import FakeServer, Reply, completion, failure
from tests.runs.tiny_run import refusal, run


class TinyServer(FakeServer):
    def __init__(self, model):
        super().__init__()
        self.owner, self.respond, self.lock = "vllm", self.answer, threading.Lock()
        self.models = {"m": TransformersBackend(model, dtype="float32")}
        self.ignores_adapters, self.answers_left = False, float("inf")

    def answer(self, body):
        with self.lock:
            if "lora_path" in body:
                adapter = None if self.ignores_adapters else body["lora_path"]
                self.models[body["lora_name"]] = self.models["m"].with_adapter(adapter)
                return Reply("Success")
            if self.answers_left <= 0:
                return Reply(fault="drop")
            self.answers_left -= 1
            how = SamplingSettings(body["temperature"], body["top_p"], body["max_tokens"], body["seed"])
            [(_, answer)] = self.models[body["model"]].generate([Request(body["messages"])], how)
        reply = completion(answer.text, logprobs={"content": [{"logprob": each} for each in answer.logprobs]})
        if body.get("return_token_ids"):
            reply.body["prompt_token_ids"] = answer.prompt_ids
            reply.body["choices"][0]["token_ids"] = answer.completion_ids
        return reply


def served(settings, server, **changes):
    policy = {"base_url": server.url, "served_model_name": "m", "backend_options": {"max_retries": 0}}
    small = {"evaluation": {"samples_per_question": 2}, "rollouts": {"samples_per_question": 2}}
    return settings | small | {"policy": policy, "rounds": 1, "select_by": "last"} | changes


@pytest.mark.parametrize("answers", [20, 35], ids=["midway", "at the last few calls"])
def test_a_dead_server_stops_the_stage_and_no_call_is_lost_or_repeated(
    settings, tmp_path, calls, capsys, answers
):
    with TinyServer(settings["model"]) as server:
        server.answers_left = answers
        assert "finished calls are kept" in refusal(capsys, tmp_path / "run", served(settings, server))
    assert not (tmp_path / "run/round-0/validation").exists()
    with TinyServer(settings["model"]) as restarted:
        restarted.answers_left = 38 - answers  # 19 validation questions, twice each
        refusal(capsys, tmp_path / "run", served(settings, restarted))
    assert read_json(tmp_path / "run/round-0/validation/stage.json")["facts"]["policy_calls"] == 38


def test_a_server_that_ignores_the_adapter_is_caught(settings, tmp_path, calls, capsys):
    with TinyServer(settings["model"]) as server:
        server.ignores_adapters = True
        line = refusal(
            capsys,
            tmp_path / "run",
            served(settings, server, rounds=2, train_only=True, rollouts={"max_questions": 32}),
        )
    assert "The rollouts came from the base model" in line
    assert read_json(tmp_path / "run/round-1/training/logprob_gap.json")["gap"] < 1e-5


def test_the_server_and_the_trainer_get_the_same_chat_template_settings(settings, tmp_path, calls, capsys):
    kwargs = {"enable_thinking": False}
    with TinyServer(settings["model"]) as server:
        short = {"train_only": True, "rollouts": {"max_questions": 8}}
        run(tmp_path / "run", served(settings, server, chat_template_kwargs=kwargs, **short))
        rollouts = [body for body in server.bodies if "return_token_ids" not in body]
        assert {str(body["chat_template_kwargs"]) for body in rollouts} == {str(kwargs)}
        for one_side in ("training", "policy.backend_options.extra_body"):
            alone = ("--set", f"{one_side}.chat_template_kwargs.enable_thinking=false")
            assert "the top level" in refusal(capsys, tmp_path / "other", served(settings, server), *alone)
    assert [call[1].recipe["chat_template_kwargs"] for call in calls if call[0] == "train"] == [kwargs]


def judge_of_the_last_number(body):
    reasoning = body["messages"][0]["content"].partition("<reasoning>")[2]
    return completion(f"Final answer: P = {[0.5, *re.findall(r'0[.][0-9]', reasoning)][-1]}")


def test_a_dry_run_counts_the_calls_and_no_key_reaches_a_file(settings, tmp_path, calls, capsys, monkeypatch):
    with TinyServer(settings["model"]) as server, FakeServer() as judge:
        judge.respond = judge_of_the_last_number
        reader = {"model": "m", "base_url": judge.url, "api_key_env": "JUDGE_KEY"}
        few = {
            "rollouts": {"max_questions": 12},
            "evaluation": {"max_questions": 10, "samples_per_question": 2},
        }
        judged = served(settings, server, readout="judge", judge=reader, **few)
        assert "JUDGE_KEY" in refusal(capsys, tmp_path / "run", judged, "--dry-run")
        monkeypatch.setenv("JUDGE_KEY", "sk-SECRET")
        run(tmp_path / "run", judged, "--dry-run", "--json")
        planned = json.loads(capsys.readouterr().out)
        assert (server.bodies, judge.bodies) == ([], [])
        judge.script = [failure(401, "bad key sk-SECRET")]
        assert "SECRET" not in refusal(capsys, tmp_path / "run", judged)
        run(tmp_path / "run", judged)
    totals = read_json(tmp_path / "run/receipt.json")["totals"]
    assert planned["policy_calls"] == totals["policy_calls"] == 12 + 4 * 20
    # Equal excerpts are read once.
    assert (
        planned["judge_calls"] / 2 < totals["judge_calls"] == len(judge.bodies) - 1 <= planned["judge_calls"]
    )
    assert any("lora_path" in body for body in server.bodies)
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_service_that_cannot_load_adapters_is_refused_before_sampling(settings, tmp_path, calls, capsys):
    with FakeServer() as hosted:
        assert "cannot load each round's adapter" in refusal(
            capsys, tmp_path / "run", served(settings, hosted)
        )
    assert hosted.bodies == []
