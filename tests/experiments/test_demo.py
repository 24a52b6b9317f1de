"""The demo from end to end, on a tiny model that has been taught the trace format."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from martingale_trl import parse_probability
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.experiments import demo
from martingale_trl.experiments.plant.templated import templated_trace
from tests.runs.tiny_run import without_children
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def fluent_model(tmp_path_factory):
    folder, rng, tokenizer = tmp_path_factory.mktemp("fluent"), random.Random(0), tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role == 'assistant' %}>{{ m.content }}<|end|>{% endfor %}"
        "{{ '>' if add_generation_prompt }}"
    )
    tokenizer.add_tokens(["P = 0.", "\nI lean ", ". Gut says ", "yes", "no", "nothing"])
    model = tiny_model(vocab_size=len(tokenizer))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(200):
        texts = [f">{templated_trace(q, rng)}<|end|>" for q in synthetic_questions(32, rng.random())]
        ids = tokenizer(texts, return_tensors="pt").input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run_demo(fluent_model, tmp_path, monkeypatch, capsys, undrawn):
    without_children(monkeypatch)
    sizes = {"planting_rows": 64, "training_questions": 48, "validation_questions": 10, "test_questions": 32}
    small = partial(demo.DemoSettings, model=fluent_model, **sizes)
    monkeypatch.setattr("martingale_trl.cli.demo.DemoSettings", small)

    def run(*flags):
        main(["demo", "--output_dir", str(tmp_path / "demo"), *flags])
        return capsys.readouterr().out

    return run


def test_the_demo_reports_what_the_model_wrote_and_resumes(run_demo, tmp_path, capsys):
    folder = tmp_path / "demo"
    result = json.loads(run_demo("--planted", "--json"))
    assert result["before"]["ci_low"] > 0
    assert result["bias_was_planted"] is True
    assert Path(result["plot"]).read_bytes() == b"undrawn"
    before, after = (read_records(folder / f"run/round-{n}/test/records.jsonl") for n in (0, 2))
    training = [row for n in (1, 2) for row in read_records(folder / f"run/round-{n}/rollouts/records.jsonl")]
    assert {r.question_id for r in before} == {r.question_id for r in after}
    assert not {r.question_id for r in before} & {r.question_id for r in training}
    assert all(r.beliefs[-1] == parse_probability(r.completion) for r in before + after if r.beliefs)
    assert [r.logprobs for r in before] != [r.logprobs for r in after]
    assert {r.top_p for r in training} == {1.0}

    adapter = folder / "run/round-2/training/model/adapter_model.safetensors"
    trained_at, slope = adapter.stat().st_mtime_ns, f"{result['after']['slope']:+.3f}"
    table = run_demo()  # The folder says which demo it holds.
    assert "bias was planted" in table
    assert slope in table
    main(["run", str(folder / "run.yaml"), "--json"])
    assert json.loads(capsys.readouterr().out)["test"]["after"] == result["after"]
    main(["distill", str(folder / "distill.yaml"), "--json"])
    assert json.loads(capsys.readouterr().out)["merged"] == "merged"
    assert adapter.stat().st_mtime_ns == trained_at
    main(["report", str(folder), "--output_dir", str(tmp_path / "page")])
    assert all(text in (tmp_path / "page/report.html").read_text() for text in (slope, "with a planted bias"))
    with pytest.raises(SystemExit, match="1"):
        run_demo("--seed", "1")
    assert "`demo.seed` was 0" in capsys.readouterr().err
    shutil.rmtree(folder / "run")
    with pytest.raises(SystemExit, match="1"):
        main(["report", str(folder)])
    assert "Run `martingale demo` again" in capsys.readouterr().err


def test_the_demo_takes_a_file_of_questions_and_says_when_it_has_too_few(run_demo, tmp_path, capsys):
    def questions(distinct):
        rows = [{"id": f"a/{i}", "question": f"Will {i % distinct} win?"} for i in range(60)]
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return "--planted", "--questions", str(tmp_path / "q.jsonl"), "--json"

    with pytest.raises(SystemExit, match="1"):
        run_demo(*questions(10))
    assert "q.jsonl has 10 distinct questions" in capsys.readouterr().err
    result = json.loads(run_demo(*questions(50)))
    assert (result["n_questions"], result["before"]["brier_prior"]) == (17, None)
