"""The tiny run unlearns its entrenched traces, so their perplexity rises and their opposites' falls."""

import json

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from martingale_trl import MartingaleError
from martingale_trl.evals.perplexity import perplexity
from martingale_trl.runs.jobs.capability_job import CapabilitySettings
from tests.evals.local_task import write_task
from tests.runs.fake_hub import serving_hub
from tests.runs.tiny_run import copy_of, refusal, run, without_children

UNLEARNT = ["P = 0.8\nFinal answer: P = 0.9", "P = 0.2\nFinal answer: P = 0.1"] * 6
LEARNT = ["P = 0.8\nFinal answer: P = 0.7", "P = 0.2\nFinal answer: P = 0.3"] * 6
HUB = {"hub_model_id": "me/x"}


def write_texts(folder, texts):
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(folder / "texts.jsonl")


@pytest.mark.slow
def test_a_worse_perplexity_enters_the_verdict_everywhere(
    finished, settings, tmp_path, monkeypatch, capsys, undrawn
):
    calls, folder = without_children(monkeypatch, pages=True), copy_of(finished, tmp_path)
    monkeypatch.setattr("martingale_trl.stats.capabilities.TOLERANCE", 0.01)  # It trains very little.
    section = {"texts": write_texts(tmp_path, UNLEARNT)}
    result = run(folder, settings, capabilities=section)
    assert [call[0] for call in calls if not call[0].startswith("check")] == ["score_capabilities"] * 2

    model, tokenizer = (
        kind.from_pretrained(settings["model"]) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    before = perplexity(model, tokenizer, UNLEARNT).value
    after = perplexity(
        PeftModel.from_pretrained(model, folder / result["weights"]), tokenizer, UNLEARNT
    ).value
    [change] = result["capabilities"]
    assert (change["before"], change["after"]) == pytest.approx((before, after), rel=1e-4)
    assert after > 1.01 * before
    assert (result["test"]["verdict"], result["test"]["failed_guards"]) == (
        "gamed",
        ["held-out text/perplexity"],
    )
    for shown in (capsys.readouterr().out, (folder / "report/report.html").read_text()):
        assert "Verdict: gamed" in shown
        assert "held-out text: perplexity" in shown

    calls.clear()
    with serving_hub(monkeypatch) as hub:
        assert "judged gamed" in refusal(capsys, folder, settings, capabilities=section, hub=HUB)
    assert (calls, hub.repos) == ([], {})
    write_texts(tmp_path, LEARNT)
    assert "`capabilities.texts` was" in refusal(capsys, folder, settings, capabilities=section)


@pytest.mark.slow
def test_the_card_shows_what_held(finished, settings, tmp_path, monkeypatch, calls):
    pytest.importorskip("lm_eval")
    section = {"texts": write_texts(tmp_path, LEARNT), "tasks": [write_task(tmp_path)], "max_items": 10}
    with serving_hub(monkeypatch) as hub:
        result = run(copy_of(finished, tmp_path), settings, capabilities=section, hub=HUB)
    card = hub.repos["me/x"].files["README.md"].decode().replace("\\", "")
    text, quiz = result["capabilities"]
    assert (text["ci_high"] < 0, text["n_items"], quiz["n_items"]) == (True, 10, 10)
    assert "**Verdict: improved.**" in card
    assert f"held-out text: perplexity | 10 | {text['before']:.3f} | {text['after']:.3f}" in card
    assert f"quiz: acc | 10 | {quiz['before']:.3f}" in card


def test_paragraphs_and_rows_give_the_same_texts(tmp_path, caplog):
    texts = [f"Café number {n} opens\nat nine." for n in range(11)]
    (tmp_path / "a.txt").write_bytes(
        "\n \n\n".join(["Title", *texts, ""]).replace("\n", "\r\n").encode("utf-16")
    )
    for source in (str(tmp_path / "a.txt"), write_texts(tmp_path, [None, *texts])):
        assert CapabilitySettings(source).checked_texts() == texts
    assert caplog.text.count("left out 1 texts") == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [("body,id\nwords,1\n", "no `text` column"), ("text,id\nwords,1\n", "holds 0 texts")],
)
def test_texts_that_will_not_do_are_refused(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(MartingaleError, match=cause):
        CapabilitySettings(str(tmp_path / "a.csv")).checked_texts()
