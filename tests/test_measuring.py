"""`measure` and `martingale measure`."""

import json
import zipfile
from pathlib import Path

import pandas
import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from martingale_trl import MartingaleError, measure
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.measuring import model_folders
from tests.backends.fake_server import completion
from tests.elicitation.test_guided import numerate_model
from tests.promises.store import MODEL, working_in
from tests.promises.store_guided import GUIDED
from tests.tiny import tiny_tokenizer

TEXTS = ["Rain?", "Snow?", "Hail?"]
QUICK = {"max_new_tokens": 2, "branches": ["own"], "swap_options": False}


def beliefs(measurement):
    return [record.prior_mean for record in measurement.records]


def test_every_form_of_model_and_of_questions_gives_the_same_beliefs_and_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = tiny_tokenizer()
    model, rows = numerate_model(tokenizer), [{"question": text} for text in TEXTS]
    expected = beliefs(measure(model, TEXTS, tokenizer=tokenizer, **QUICK))
    assert (len(set(expected)), list(tmp_path.iterdir())) == (3, [])
    pandas.DataFrame(rows).to_csv("q.csv", index=False)
    backend = TransformersBackend(model, tokenizer=tokenizer)
    for questions in (rows, Dataset.from_list(rows), pandas.DataFrame(rows), "q.csv", Path("q.csv")):
        assert beliefs(measure(backend, questions, **QUICK)) == expected


def test_an_adapters_folder_is_measured_as_the_model_in_memory(tmp_path):
    tokenizer = tiny_tokenizer()
    model = numerate_model(tokenizer, {"x": 0})
    model.lm_head._forward_hooks.clear()
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(list("0123456789"))] *= 0.1
    for token in set(range(len(tokenizer))) - set(tokenizer.convert_tokens_to_ids(list("0123456789"))):
        model.lm_head.weight.data[token] = 0
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    options = QUICK | {"temperature": 0.02}
    live = beliefs(measure(tuned.train(), TEXTS, **options))
    options["backend_options"] = {"dtype": "float32"}
    assert beliefs(measure(tmp_path / "adapter", TEXTS, **options)) == pytest.approx(live, abs=1e-4)
    assert beliefs(measure(tmp_path / "base", TEXTS, **options)) != pytest.approx(live, abs=1e-2)
    assert tuned.training


def test_by_default_it_asks_built_in_questions_with_room_to_finish():
    tokenizer = tiny_tokenizer()
    model = numerate_model(tokenizer, {"5": 4, "<|end|>": 3})
    [record] = measure(
        model, tokenizer=tokenizer, max_questions=1, branches=["own"], swap_options=False
    ).records
    assert (record.measurement["max_new_tokens"], record.top_p, "kind" in record.metadata) == (512, 1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"temprature": 1}, "Did you mean `temperature`"),
        ({"max_questions": 0}, "1 or more"),
        ({"model": 7}, "the model is a int"),
        ({"readout": len}, "object with a `name`"),
        ({"questions": []}, "empty"),
    ],
)
def test_a_wrong_argument_is_named(server, arguments, cause):
    with pytest.raises(MartingaleError, match=cause):
        measure(**{"model": "m", "questions": TEXTS, "base_url": server.url} | arguments)


def test_the_command_writes_records_and_a_page_resumes_and_prints_what_score_does(
    server, tmp_path, capsys, undrawn
):
    def copier(body):
        said = body["messages"][1]["content"] if len(body["messages"]) == 3 else f"0.{body['seed'] % 9 + 1}"
        return completion(f"Final answer: P = {said.split()[-1]}")

    server.respond = copier
    command = [
        "measure",
        "m",
        "--base_url",
        server.url,
        *("--max_questions", "6", "--branches", "own", "forced", "hidden"),
        "--output_dir",
        str(tmp_path),
    ]
    main([*command, "--json"])
    printed, calls = json.loads(capsys.readouterr().out), len(server.bodies)
    main(["score", str(tmp_path / "records.jsonl"), "--json"])
    assert printed == json.loads(capsys.readouterr().out)
    assert (printed["anchoring"], printed["n_questions"]) == (pytest.approx(1), 6)
    main(command)
    assert str(tmp_path / "report.html") in capsys.readouterr().out
    assert (len(server.bodies), (tmp_path / "report.html").is_file()) == (calls, True)

    main(["measure", "m", "../other", *command[2:-1], str(tmp_path / "both"), "--json"])
    assert list(json.loads(capsys.readouterr().out)) == ["m", "../other"]
    assert "Side by side" in (tmp_path / "both/report.html").read_text(encoding="utf-8")
    assert [len(read_records(path)) for path in (tmp_path / "both").glob("*/records.jsonl")] == [48, 48]


@pytest.mark.parametrize("limit", [3, None])
def test_a_half_finished_folder_of_0_2_0_resumes_under_its_own_defaults(tmp_path, undrawn, limit):
    with zipfile.ZipFile(GUIDED / "0.2.0.zip") as archive:
        archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith(("hub/", "measured/"))])
    output, log = tmp_path / "measured/records.jsonl", tmp_path / "measured/records.jsonl.calls"
    then, (began, *calls) = read_records(output)[:8], log.read_text().splitlines(keepends=True)
    if limit is None:  # As that release noted its default limit of 48.
        began = began.replace('tokens": 3', 'tokens": 2500').replace('"brief": false', '"brief": true')
    log.write_text("".join([began, *calls[::2]]))
    output.unlink()
    how = {"max_questions": 1, "max_new_tokens": limit, "backend_options": {"dtype": "float32"}}
    with working_in(tmp_path):
        records = measure(MODEL, output_dir="measured", **how).records
        resumed = log.read_text()
        assert measure(MODEL, output_dir="measured", **how).records == records
    assert log.read_text() == resumed
    assert [(r.id, r.prompt, r.beliefs[0]) for r in records if r.branch != "hidden"] == [
        (r.id, r.prompt, r.beliefs[0]) for r in then if r.branch != "hidden"
    ]
    assert {(r.top_p, r.measurement["max_new_tokens"]) for r in records} == {(0.95, limit or 48)}
    assert limit is None or [r.completion for r in records] == [r.completion for r in then]


def test_a_users_own_page_is_refused_before_any_call(server, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(MartingaleError, match=r"report\.html"):
        measure("m", TEXTS, base_url=server.url, output_dir=tmp_path)
    assert ((tmp_path / "report.html").read_text(), server.bodies) == ("mine", [])


def test_each_model_has_a_folder_of_its_own_within_the_output():
    names = ["a/b", "a--b", "a b", "../a/b", "/a/b", ".", "..", "x" * 300, "y" + "x" * 300]
    folders = model_folders(names, Path("out")).values()
    assert ({folder.parent for folder in folders}, len(set(folders))) == ({Path("out")}, len(names))
    assert all(0 < len(folder.name) < 100 and folder.name != ".." for folder in folders)
