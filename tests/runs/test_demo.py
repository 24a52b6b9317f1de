"""The demo from end to end, on a tiny model that has been taught the trace format."""

import json
import random
from functools import partial

import pytest
import torch

from martingale_trl import parse_probability
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.runs import demo
from martingale_trl.studies.templated import templated_trace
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
def run_demo(fluent_model, tmp_path, monkeypatch, capsys):
    sizes = {"planting_rows": 64, "training_questions": 48, "held_out_questions": 32}
    monkeypatch.setattr(demo, "DemoSettings", partial(demo.DemoSettings, model=fluent_model, **sizes))
    monkeypatch.setattr("martingale_trl.hardware.keep_freed_memory", lambda: None)
    monkeypatch.setattr("martingale_trl.hardware.use_one_gpu", lambda: None)

    def run(*flags):
        main(["demo", "--output_dir", str(tmp_path / "demo"), *flags])
        return capsys.readouterr().out

    return run


def test_the_demo_reports_what_the_model_wrote_and_resumes(run_demo, tmp_path):
    folder = tmp_path / "demo"
    result = json.loads(run_demo("--json"))
    assert result["before"]["ci_low"] > 0
    assert (folder / "prior_against_update.png").read_bytes().startswith(b"\x89PNG")
    before, after = (read_records(folder / f"{name}.jsonl") for name in ("before", "after"))
    training = [row for n in (1, 2) for row in read_records(folder / f"round-{n}/rollouts/records.jsonl")]
    assert {r.question_id for r in before} == {r.question_id for r in after}
    assert not {r.question_id for r in before} & {r.question_id for r in training}
    assert all(r.beliefs[-1] == parse_probability(r.completion) for r in before + after if r.beliefs)
    assert [r.logprobs for r in before] != [r.logprobs for r in after]
    assert {r.top_p for r in training} == {1.0}

    trained_at = (folder / "adapter" / "adapter_model.safetensors").stat().st_mtime_ns
    table = run_demo()
    assert "bias was planted" in table
    assert f"{result['after']['slope']:+.3f}" in table
    assert (folder / "adapter" / "adapter_model.safetensors").stat().st_mtime_ns == trained_at
    with pytest.raises(SystemExit, match="1"):
        run_demo("--seed", "1")


def test_the_demo_takes_a_file_of_questions_and_says_when_it_has_too_few(run_demo, tmp_path, capsys):
    def questions(distinct):
        rows = [{"id": f"a/{i}", "question": f"Will {i % distinct} win?"} for i in range(60)]
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return "--questions", str(tmp_path / "q.jsonl"), "--json"

    with pytest.raises(SystemExit, match="1"):
        run_demo(*questions(10))
    assert "q.jsonl has 10 distinct questions" in capsys.readouterr().err
    result = json.loads(run_demo(*questions(50)))
    assert (result["n_questions"], result["before"]["brier_prior"]) == (20, None)
