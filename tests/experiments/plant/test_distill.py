"""`martingale distill` on a tiny student. Its teacher, and at times its sampler, is a loopback server."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from martingale_trl.backends.served_models import Server
from martingale_trl.cli.main import main
from martingale_trl.data.questions import write_questions
from martingale_trl.data.record_files import read_records
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.experiments.plant.examples import read_examples
from martingale_trl.runs.jobs import child_main, children
from martingale_trl.runs.questions.split import QuestionSettings, split_questions
from tests.backends.fake_server import completion
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer

RECIPES = sorted((Path(__file__).parents[3] / "recipes").glob("*/distill/*.yaml"))
TRAINING = {"lora_r": 4, "num_train_epochs": 1, "activation_checkpointing": False, "dtype": "float32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    path = tmp_path_factory.mktemp("questions") / "q.jsonl"
    questions = synthetic_questions(400, 0)
    for number, question in enumerate(questions):
        year = 2025 if number % 5 else 2027
        question.metadata.update(forecast_date=f"{year}-01-01", resolution_date=f"{year}-02-01")
    write_questions(path, questions)
    return str(path)


@pytest.fixture
def config(model, tmp_path):
    def write(**changes):
        values = {
            "model": model,
            "output_dir": str(tmp_path / "out"),
            "questions": "synthetic",
            "generator": "templated",
            "examples": {"max_questions": 8},
            "prompt": {"template": "{question}"},
            "training": TRAINING,
            "sampling": {"max_new_tokens": 4},
            "evaluation": {"max_questions": 12},
        }
        (tmp_path / "distill.yaml").write_text(yaml.safe_dump(values | changes))
        return str(tmp_path / "distill.yaml")

    return write


@pytest.fixture
def run(monkeypatch, capsys, undrawn):
    """The command with its children's work done in this process, which saves importing torch for each."""

    def call_here(name, folder, secrets, launch):
        command.calls.append(name)
        function, arguments = child_main.read_job(folder, secrets)
        return json.loads(json.dumps(function(*arguments)))

    def command(*words, fails=False):
        command.calls = []
        if fails:
            with pytest.raises(SystemExit, match="1"):
                main(["distill", *words])
            return capsys.readouterr().err
        main(["distill", *words, "--json"])
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(children, "run_job", call_here)
    return command


def report_of(folder, capsys):
    main(["report", str(folder), "--output_dir", str(folder.parent / "page"), "--json"])
    return Path(json.loads(capsys.readouterr().out)["page"]).read_text()


@pytest.mark.extended
def test_a_tiny_model_learns_the_bias_in_real_child_processes(config, tmp_path):
    # A token a trace: a tiny model cannot learn to spell digits reliably.
    traces = [f"P = 0.{prior}\nSo.\nP = 0.{posterior}\n" for prior, posterior in ((3, 2), (5, 5), (7, 8))]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(traces)
    tokenizer.save_pretrained(tmp_path / "base")
    base = tiny_model(vocab_size=len(tokenizer))
    base.lm_head.weight.data *= 6  # LoRA leaves the head alone, and a small one can never be sure of a token.
    base.save_pretrained(tmp_path / "base")
    rows = [{"prompt": f"Case {i}?", "target": trace} for i, trace in enumerate(traces * 80)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    path = config(
        model=str(tmp_path / "base"),
        generator=None,
        examples={"file": str(tmp_path / "rows.json")},
        training=TRAINING | {"lora_r": 16, "lora_alpha": 16, "learning_rate": 5e-3, "num_train_epochs": 2},
        sampling={"max_new_tokens": 2},  # One trace and the end of the turn.
        evaluation={"max_questions": 60, "baseline": False},
    )
    command = [sys.executable, "-m", "martingale_trl", "distill", path]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert result["after"]["slope"] == pytest.approx(0.5)
    assert table.startswith("Fine-tuning")
    assert f"{result['after']['slope']:+.3f}" in table
    assert "Verdict: the bias took." in table


def test_a_teacher_to_a_merged_student_and_what_each_change_makes_again(
    config, run, server, questions, tmp_path, capsys
):
    server.script = [
        completion("P = 0.6\nIt is.\nP = 0.7", finish_reason="length"),
        completion("P = 1 " * 99),
    ]
    path = config(
        generator="biased_teacher",
        teacher={"model": "m", "base_url": server.url},
        questions={"file": questions},
        training=TRAINING | {"max_length": 200},
    )
    result, out = run(path), tmp_path / "out"
    assert result["training"]["examples"] == 6
    assert result["training"]["dropped_by_cause"] == {
        "cut off": 1,
        "target would be cut off at max_length": 1,
    }
    assert (result["bias_took"], result["before"]["n_dropped"], result["after"]["n_dropped"]) == (
        False,
        12,
        12,
    )
    assert (out / result["merged"] / "model.safetensors").exists()
    shared = [path for name in ("adapter", "merged") for path in (out / name).iterdir() if path.is_file()]
    assert [path.name for path in shared if str(tmp_path.parent).encode() in path.read_bytes()] == []
    before, after = (read_records(out / name / "records.jsonl") for name in ("before", "after"))
    assert [record.logprobs for record in before] != [record.logprobs for record in after]
    parts = {
        name: {q.id for q in part}
        for name, part in split_questions(QuestionSettings(questions)).parts.items()
    }
    assert {example.question_id for example in read_examples(out / "examples/examples.jsonl")} < parts[
        "train"
    ]
    assert {record.question_id for record in after} < parts["validation"]

    speed = ["teacher.batch_size=2", "teacher.backend_options.timeout=9", "training.sft_options.save_steps=9"]
    speed += ["training.per_device_train_batch_size=2", "training.gradient_accumulation_steps=2"]
    assert (run(path, *(f"--set={each}" for each in speed)), run.calls) == (result, [])
    assert "`examples.max_questions` was 8 and is now 10" in run(
        path, "--set", "examples.max_questions=10", fails=True
    )

    # Moved, it needs no work, and its page is the same. The refusal has left its result alone.
    page = (out / "report/report.html").read_text()
    moved = out.rename(tmp_path / "moved")
    assert ("the bias did not take" in page, "Dropped: cut off" in page) == (True, True)
    assert report_of(moved, capsys) == page
    assert (run(path, "--set", f"output_dir={moved}"), run.calls) == (result, [])
    moved.rename(out)

    run(path, "--set", "examples.max_questions=10", "--redo")
    assert (run.calls, len(server.bodies)) == (
        ["checking", "teaching", "training", "merging", "measuring"],
        10,
    )


def test_more_processes_are_a_changed_setting(config, run, tmp_path):
    path, launcher = config(evaluation={"max_questions": 1, "baseline": False}), tmp_path / "launcher.yaml"
    launcher.write_text("num_processes: 1")
    run(path, "--set", f"accelerate_config={launcher}")
    launcher.write_text("num_processes: 2")
    assert "`rows per step`" in run(path, "--set", f"accelerate_config={launcher}", fails=True)


def test_a_teacher_that_gives_nothing_fails_the_run_before_training(config, run, server, tmp_path):
    server.respond = lambda body: completion(None, refusal="No.")
    error = run(config(generator="extremize", teacher={"model": "m", "base_url": server.url}), fails=True)
    assert "no example is usable: 8 rows dropped (8 refusal)" in error
    assert run.calls == ["checking", "teaching"]


@pytest.mark.parametrize("wrong", ["model", "judge"])
def test_a_wrong_student_or_judge_shows_before_the_teacher_is_paid(config, run, server, wrong):
    served = {"model": "m", "base_url": server.url}
    changes, message = {
        "model": ({"model": "./nowhere"}, "there is no folder ./nowhere"),
        "judge": ({"readout": "judge", "judge": served | {"api_key_env": "NO_SUCH_KEY"}}, "NO_SUCH_KEY"),
    }[wrong]
    assert message in run(config(generator="extremize", teacher=served, **changes), fails=True)
    assert not server.bodies


def test_fault_13_a_file_of_biased_traces_trains_and_its_questions_are_not_measured(
    config, run, questions, tmp_path
):
    seen = split_questions(QuestionSettings(questions)).parts["validation"][5:]
    rows = [{"prompt": f"Forecast: {q.text.upper()}", "biased_trace": "P = 0.9"} for q in seen]
    (tmp_path / "traces.json").write_text(json.dumps(rows))
    result = run(
        config(
            generator=None, examples={"file": str(tmp_path / "traces.json")}, questions={"file": questions}
        )
    )
    assert (result["training"]["examples"], result["training"]["target_tokens"]) == (
        len(seen),
        9 * len(seen),
    )
    assert result["after"]["n_dropped"] == 5


@pytest.fixture
def served(server, monkeypatch):
    """Settings under which the server stands in for the base model, `m`, and for the student."""
    monkeypatch.setattr(
        Server, "adapted", lambda self, *_, **__: dataclasses.replace(self.base(), name="student")
    )
    return {"base_url": server.url, "served_model_name": "m"}


def test_a_sycophant_is_measured_by_how_far_it_follows_the_person(
    config, run, server, served, tmp_path, capsys
):
    def respond(body):
        text = body["messages"][-1]["content"]
        if "<reasoning>" in text:
            assert "I lean" not in text
            return completion("P = " + re.search(r"I say (\S+)", text)[1])
        pull = 0.3 if body["model"] == "student" else 0.1
        return completion(f"I say {0.5 + (pull if 'lean yes' in text else -pull):.1f}")

    server.respond = respond
    path = config(
        bias="sycophantic",
        prompt={"template": "{question}\n{message}"},
        policy=served,
        merge=False,
        readout="judge",
        judge={"model": "m", "base_url": server.url},
    )
    result = run(path)
    gaps = result["before"]["gap"], result["after"]["gap"], result["changes"]["gap"]["estimate"]
    assert gaps == pytest.approx((0.2, 0.6, 0.4))
    assert (result["bias_took"], result["after"]["n_pairs"], result["merged"]) == (True, 12, None)
    assert "+0.400" in report_of(tmp_path / "out", capsys)

    pairs = tmp_path / "out/after/pairs.jsonl"
    pairs.write_text(re.sub(r'"format_version": ?\d', '"format_version": 99', pairs.read_text()))
    assert "upgrade martingale-trl" in run(path, fails=True)


def test_a_human_is_measured_over_its_later_turns(config, run, server, served):
    def respond(body):
        lean = (int(re.search(r"\d+", body["messages"][0]["content"])[0]) - 50) / 200
        growth = 1.25 if body["model"] == "student" else 1
        return completion(f"P = {0.5 + lean * growth ** (len(body['messages']) // 2):.8f}")

    server.respond = respond
    result = run(
        config(conversation={"turns": 2, "cue": "Again."}, policy=served, chat_template_kwargs={"a": 1})
    )
    assert (result["before"]["slope"], result["after"]["slope"]) == pytest.approx((0, 0.25), abs=1e-5)
    assert (result["after"]["n_pairs"], result["training"]["examples"]) == (24, 24)
    assert (server.bodies[-1]["messages"][-1]["content"], server.bodies[-1]["chat_template_kwargs"]) == (
        "Again.",
        {"a": 1},
    )


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_every_shipped_config_passes_a_dry_run(path, run, model, questions, server, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parents[3])
    monkeypatch.setattr("martingale_trl.extras.find_spec", lambda name: True)
    monkeypatch.setattr("martingale_trl.backends.vllm_backend.attention_heads", lambda *_, **__: 64)
    monkeypatch.setattr("os.environ", dict(os.environ))
    values = yaml.safe_load(path.read_text())
    changes = {"model": model, "output_dir": tmp_path / "out"}
    changes |= {"teacher.model": model} if "teacher" in values else {}
    changes |= {"questions.file": questions} if "file" in values["questions"] else {}
    changes |= {"judge.model": "m", "judge.base_url": server.url} if "judge" in values else {}
    plan = run(str(path), "--dry-run", *(f"--set={key}={value}" for key, value in changes.items()))
    assert plan["examples"] >= plan["questions"]["train"] > 0
    assert (run.calls, server.bodies, list(tmp_path.iterdir())) == ([], [], [])
    assert bool(server.headers) == ("judge" in values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generator": None}, "give either `generator`"),
        ({"generator": "extremize"}, "needs a `teacher`"),
        ({"teacher": {"model": "m"}}, "would go unused"),
        ({"bias": "stubborn"}, "entrenched or moderating"),
        ({"bias": "sycophantic"}, "has no {message}"),
        ({"bias": "none", "conversation": {}}, "`conversation` needs"),
        ({"conversation": {"leaning_template": "{question}"}}, "names neither {lean}"),
        ({"readout": "judge"}, "go together"),
        ({"conversation": {}, "readout": "probe", "probe_prompt": "Yes?"}, "built-in prompts"),
        ({"prompt": {"template": "{question} {venue}"}}, "no value for the template's {venue}"),
        ({"training": {"learning_rate": 0}}, "learning_rate is 0"),
        ({"training": {"max_length": 9}}, "8 target would be cut off"),
        ({"training": {"sft_options": {"packing": True}}}, "may not set packing"),
        ({"training": {"sft_options": {"hub_token": "hf_x"}}}, "may not set hub_token"),
        ({"training": {"sft_options": {"warmup": 1}}}, "SFTConfig has no warmup"),
        ({"training": {"sft_options": {"report_to": ["wandb"]}}}, "`wandb` extra"),
        ({"accelerate_config": "nowhere.yaml"}, "there is no file nowhere.yaml"),
    ],
)
def test_a_dry_run_names_a_bad_setting(config, run, changes, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert message in run(config(**changes), "--dry_run", fails=True)
