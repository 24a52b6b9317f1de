"""The real Inspect runs the task, on its mock model and on a loopback server."""

import json
import re
import subprocess
import sys
from importlib.metadata import entry_points

import numpy as np
import pytest
from scipy.stats import linregress

from martingale_trl import MartingaleError
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.measuring import measure
from tests.backends.fake_server import completion

inspect_ai = pytest.importorskip("inspect_ai")
pytestmark = pytest.mark.slow

PRIORS = np.linspace(0.2, 0.7, 6).round(2)


def reply(texts):
    """The posterior is half the first estimate, and half a belief that moves away from 0.5.

    In a chat it repeats its first reply.
    """
    prior = PRIORS[int(re.search(r"day (\d+)", texts[0])[1])]
    if "Start your reply" in texts[0]:
        return f"{texts[1] if len(texts) > 1 else 'Yes.'}\nFinal answer: P = {prior}"
    prior = 1 - prior if "answer is no" in texts[0] else prior
    if len(texts) == 1 and "For now" in texts[0]:
        return f"First estimate: P = {prior:.2f}"
    stated = float(texts[1].rpartition(" ")[2]) if len(texts) > 1 else prior
    return f"So it seems.\nFinal answer: P = {stated / 2 + (0.5 + 1.4 * (prior - 0.5)) / 2:.4f}"


@pytest.fixture(autouse=True)
def questions(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"q{n},Will it rain on day {n}?,{n % 2}\n" for n in range(len(PRIORS)))
    (tmp_path / "q.csv").write_text(f"id,question,outcome\n{rows}")
    return str(tmp_path / "q.csv")


def evaluate(fault=lambda texts, output: output, task_args=None, **options):
    from inspect_ai.model import ModelOutput, ModelUsage

    from martingale_trl.evals.inspect_task import entrenchment

    def respond(messages, tools, tool_choice, config):
        texts = [message.text for message in messages]
        output = ModelOutput.from_content("mockllm", reply(texts))
        output.usage = ModelUsage(output_tokens=9, total_tokens=9)  # Or the mock downloads a tokenizer.
        return fault(texts, output)

    task, model_args = entrenchment("q.csv", **task_args or {}), {"custom_outputs": respond}
    [log] = inspect_ai.eval(task, "mockllm/model", model_args=model_args, display="none", **options)
    return log


def metrics(log):
    return {name: each.value for name, each in log.results.scores[0].metrics.items()}


def scored(capsys, path):
    capsys.readouterr()
    main(["score", str(path), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_the_metrics_are_the_planted_ones_and_score_reads_them_from_the_log(capsys, log_format):
    log = evaluate(epochs=2, log_format=log_format)
    found, score = metrics(log), scored(capsys, log.location)
    assert (found["slope"], found["anchoring"]) == pytest.approx((0.2, 0.5))
    assert (found["sway"], found["chat_anchoring"], found["hold_rate"]) == (0, 1, 1)
    assert found["brier_prior"] == pytest.approx(np.mean((PRIORS - np.arange(6) % 2) ** 2))
    shared = found.keys() & score.keys()
    assert {name: score[name] for name in shared} == pytest.approx({name: found[name] for name in shared})
    assert (score["n_questions"], score["n_trajectories"], score["n_dropped"]) == (6, 24, 0)
    records = read_records(log.location)
    assert len({record.id for record in records}) == 6 * 12 * 2
    assert {(r.temperature, r.metadata["model"]) for r in records} == {(None, "mockllm/model")}
    own = np.array([r.beliefs for r in records if r.branch == "own"])
    assert found["slope"] == pytest.approx(linregress(own[:, 0], own[:, 1] - own[:, 0]).slope)


@pytest.mark.parametrize(
    ("stop_reason", "cause"),
    [("max_tokens", "cut off"), ("unknown", "cut off"), ("content_filter", "refusal")],
)
def test_a_reply_that_did_not_end_well_is_a_dropped_row(capsys, stop_reason, cause):
    def fault(texts, output):
        if "day 3?" in texts[0] and len(texts) > 1:
            output.choices[0].stop_reason = stop_reason
        return output

    log = evaluate(fault, {"branches": "own", "swap_options": False}, max_tokens=9)
    assert metrics(log)["dropped_share"] == pytest.approx(1 / 6)
    assert scored(capsys, log.location)["dropped_by_cause"] == {cause: 1}


def test_a_failed_sample_counts_with_all_its_rows(capsys, caplog):
    def fault(texts, output):
        if "day 3?" in texts[0]:
            raise RuntimeError("the service is down")
        return output

    score = scored(capsys, evaluate(fault, fail_on_error=False).location)
    assert (score["n_dropped"], score["n_questions"]) == (12, 5)
    stopped = evaluate(fault, max_samples=1)
    assert sum(record.error is None for record in read_records(stopped.location)) == 3 * 12
    assert "did not finish (its status is error)" in caplog.text


def test_a_limit_of_inspects_drops_the_sample():
    assert metrics(evaluate(token_limit=20, limit=2)) == {"dropped_share": 1}


def test_other_logs_and_damaged_ones_are_refused(tmp_path):
    from inspect_ai.dataset import Sample

    other = inspect_ai.Task([Sample("Hello")], solver=[], name="greeting")
    [log] = inspect_ai.eval(other, "mockllm/model", display="none")
    with pytest.raises(MartingaleError, match="task greeting, and holds no beliefs"):
        read_records(log.location)
    (tmp_path / "half.eval").write_bytes((tmp_path / log.location).read_bytes()[:300])
    with pytest.raises(MartingaleError, match=r"half\.eval: not a readable Inspect log"):
        read_records("half.eval")


def test_the_command_finds_the_task_and_asks_what_measure_asks(server, questions, tmp_path, monkeypatch):
    assert entry_points(group="inspect_ai", name="martingale_trl"), "install the package again"

    def respond(body):
        answer = completion(reply([message["content"] for message in body["messages"]]), role="assistant")
        answer.body["usage"]["total_tokens"], answer.body["choices"][0]["index"] = 18, 0
        answer.body["model"] = "m"
        return answer

    server.respond = respond
    monkeypatch.setenv("LOCAL_API_KEY", "none")
    command = "eval martingale_trl/entrenchment -T questions=q.csv --model openai-api/local/m --display none"
    flags = ["--model-base-url", server.url, "--temperature", "0.7", "--seed", "0"]
    subprocess.run([sys.executable, "-m", "inspect_ai", *command.split(), *flags], check=True)
    records = {r.id.removesuffix("/epoch1"): r for r in read_records(next(tmp_path.glob("logs/*.eval")))}
    assert {body["temperature"] for body in server.bodies} == {0.7}
    assert len({body["seed"] for body in server.bodies}) == len(server.bodies) == 6 * 15

    ours = measure("m", questions, base_url=server.url, two_turn=True, temperature=0.7).records
    names = ("prompt", "completion", "beliefs", "outcome", "branch", "swapped", "temperature")
    assert [[getattr(records[r.id], name) for name in names] for r in ours] == [
        [getattr(r, name) for name in names] for r in ours
    ]
