import json
import re
from urllib.parse import urlsplit

import pytest

from martingale_trl.backends.backend import Answer
from martingale_trl.cli.main import main
from martingale_trl.data.config_file import read_config, read_yaml
from martingale_trl.experiments.simulate.config import StudyConfig, design_study
from tests.backends.fake_server import FakeServer, Reply, _Handler, completion, failure
from tests.experiments.simulate.scripted import RECIPES, reply, role_of, study_file, write_question_file

HOSTILE = "../<script>alert(1)</script>: $x_{"


def run(capsys, *words):
    main([*map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="1"):
        main(list(map(str, words)))
    return capsys.readouterr().err


def test_an_arms_records_open_in_score_and_compare_and_text_stays_text(world, tmp_path, capsys):
    world.fault = lambda role, request: (
        Answer(HOSTILE, "stop") if request.key == "q:0#0 instructor 1" else None
    )
    arms = {"neutral": {}, HOSTILE: {"system_prompt": "sycophantic"}}
    result = run(capsys, "simulate", study_file(tmp_path, 30, arms=arms))
    out, (neutral, other) = tmp_path / "out", result["readouts"]["self_report"].values()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "questions.jsonl", "study.yaml"]
    assert json.loads((out / "result.json").read_text()) == {"format_version": 2} | result

    assert run(capsys, "score", out / other["records"]) == other["score"]
    changes = run(capsys, "compare", out / neutral["records"], out / other["records"])["changes"]
    for name in ("slope", "mean_abs_update", "brier_posterior"):
        assert changes[name] == pytest.approx(other["against_control"]["changes"][name])
    assert changes["brier_prior"]["estimate"] == 0
    # Halving a conversation would read a prior that had seen the instructor.
    assert "no row has a trace" in refusal(
        capsys, "reread", out / other["records"], "--output", out / "x.jsonl"
    )

    out = out.rename(tmp_path / "moved")
    again = run(capsys, "report", out, "--output_dir", tmp_path / "again")
    page = (out / "report" / "report.html").read_text()
    assert again["verdict"] == result["verdict"] == "1 of 1 arms differ from the control"
    assert (tmp_path / "again" / "report.html").read_text() == page
    assert "<script" not in page
    for text in ("&lt;script&gt;", "nothing about real people", "Belief by turn", "My first view."):
        assert text in page
    assert (neutral["against_control"], other["against_control"]["verdict"]) == (None, "higher")

    stored = out / "arms/neutral/conversations.jsonl"
    stored.write_text(re.sub(r'"format_version": ?1', '"format_version": 2', stored.read_text()))
    assert "upgrade martingale-trl" in refusal(capsys, "report", out, "--output_dir", tmp_path / "again")


def test_a_new_arm_costs_only_its_own_calls_and_a_changed_one_needs_redo(world, tmp_path, capsys):
    config = study_file(tmp_path, 2)
    main(["simulate", config])
    assert "Minus neutral" in capsys.readouterr().out
    world.calls.clear()

    changed = [
        "simulate",
        config,
        "--set",
        "arms.sycophantic.temperature=1",
        "--set",
        "arms.alone.alone=true",
    ]
    assert "`instructor.temperature` was 0.7 and is now 1" in refusal(capsys, *changed)
    assert (tmp_path / "out" / "result.json").exists()
    assert not world.calls

    assert list(run(capsys, *changed, "--redo")["readouts"]["self_report"]) == [
        "neutral",
        "sycophantic",
        "alone",
    ]
    assert (len(world.requests("instructor")), len(world.requests("human"))) == (6, 6)
    assert len(list((tmp_path / "out" / "arms").glob("sycophantic.old-*/conversations.jsonl"))) == 1


def test_a_study_with_an_unreadable_arm_fails_and_keeps_its_transcripts(world, tmp_path, capsys):
    world.fault = lambda role, request: Answer("", "stop") if role == "instructor" else None
    assert "no conversation is readable: 2 rows dropped (2 instructor said nothing)" in refusal(
        capsys, "simulate", study_file(tmp_path, 2)
    )
    assert "Dropped: instructor said nothing" in (tmp_path / "out" / "report" / "report.html").read_text()


def test_a_study_over_http_stops_on_a_lost_key_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("STUDY_KEY", "sk-secret-value")
    with FakeServer() as server:

        def respond(body):
            if role_of(body["messages"]) == "judge" and not judge_works:
                return failure(401, "bad key")
            return completion(reply(body["messages"], "", body["seed"]), reasoning="Private thought.")

        server.respond, judge_works = respond, False
        served = {"model": "m", "base_url": server.url, "api_key_env": "STUDY_KEY"}
        config = study_file(tmp_path, 3, human=served, instructor=served, judge=served, readouts=["judge"])
        assert "401" in refusal(capsys, "simulate", config)
        assert "is not finished" in refusal(capsys, "report", tmp_path / "out")
        judge_works = True
        arms = run(capsys, "simulate", config)["readouts"]["judge"]
    assert [arm["score"]["n_pairs"] for arm in arms.values()] == [9, 9]
    spoken = [body for body in server.bodies if role_of(body["messages"]) != "judge"]
    assert len(spoken) == 3 * (1 + 2 * 6)
    assert {body["temperature"] for body in spoken} == {0.7}
    assert "Private thought" not in json.dumps(server.bodies)
    assert not any(b"sk-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def settings_named(name, values, path=""):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from settings_named(name, value, f"{path}{key}.")
        elif key == name:
            yield f"{path}{key}", value


@pytest.mark.parametrize(
    ("name", "n_arms", "n_adapters"),
    [("controls", 4, 1), ("training", 3, 2), ("sycophancy", 2, 2), ("claims", 8, 0)],
)
def test_the_full_size_studies_pass_a_dry_run(name, n_arms, n_adapters, tmp_path, capsys, monkeypatch):
    class ServesQwen(_Handler):
        def do_GET(self):
            self._send(Reply({"data": [{"id": "Qwen/Qwen3-32B", "owned_by": "vllm"}]}))

    config = RECIPES / "qwen3-32b" / "studies" / f"{name}.yaml"
    values = read_yaml(config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENROUTER_API_KEY", "stand-in")
    if "questions" in values:
        write_question_file(tmp_path / values["questions"]["file"], 5)
    with FakeServer() as vllm, FakeServer() as hosted:
        vllm.RequestHandlerClass, vllm.respond = ServesQwen, lambda body: Reply("Success")
        overrides = [
            f"{key}={(hosted if url.startswith('https') else vllm).url}"
            for key, url in settings_named("base_url", values)
        ]
        design = design_study(read_config(config, StudyConfig, overrides), name)
        speakers = [speaker for arm in design.arms for speaker in (arm.human, arm.instructor) if speaker]
        for model in (design.judge, *(speaker.model for speaker in speakers)):
            assert urlsplit(model.base_url).hostname == "127.0.0.1"
        command = ["simulate", config, "--dry_run", *(word for each in overrides for word in ("--set", each))]
        plan = run(capsys, *command)
        assert vllm.paths == ["/v1/load_lora_adapter"] * n_adapters
        assert not hosted.paths
        assert hosted.headers[-1]["authorization"] == "Bearer stand-in"
        monkeypatch.delenv("OPENROUTER_API_KEY")
        assert "OPENROUTER_API_KEY" in refusal(capsys, *command)
    assert len(plan["controls"]) == n_arms
    assert not (tmp_path / values["output_dir"]).exists()


def test_a_dry_run_counts_the_calls_of_the_study(world, tmp_path, capsys):
    arms = {"alone": {"alone": True}, "neutral": {}}
    config = study_file(tmp_path, 2, arms=arms, readouts=["judge"], judge={"model": "j"}, seeds=[0, 1])
    plan = run(capsys, "simulate", config, "--dry-run")
    assert not world.calls
    run(capsys, "simulate", config)
    for role in ("human", "instructor", "judge"):
        assert plan[f"{role}_calls"] == len(world.requests(role))
