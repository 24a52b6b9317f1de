"""Whole jobs: their files, their resumption and their commands."""

import json
import re
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from martingale_trl.backends.call_log import CallLog
from martingale_trl.backends.openai_backend import OpenAIBackend
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Question
from martingale_trl.elicitation.readouts.judge import Judge
from martingale_trl.elicitation.readouts.self_report import SelfReport
from martingale_trl.elicitation.rollout import reread
from martingale_trl.elicitation.rollout import rollout as rollout_with
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import FakeServer, Reply, completion, failure
from tests.tiny import save_tiny_model

IDS = ["a:1", "../b", "c/d", "é#0", "e", "f"]
QUESTIONS = [
    Question(id, f"Will {{{i}}} be?", outcome=i % 2, metadata={"source": "s"}) for i, id in enumerate(IDS)
]


def rollout(questions, policy, output, judge=None, stops_at_outage=False, **given):
    settings = MeasureSettings.of(readout="judge" if judge else "self_report", **given)
    return rollout_with(questions, policy, settings, output, judge=judge, stops_at_outage=stops_at_outage)


def by_seed(body):
    seed = body["seed"]
    return completion(f"P = 0.{seed % 97:02}\nReason {seed}.\nP = 0.{seed % 89:02}")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def backend(server):
    server.respond = by_seed
    return OpenAIBackend("m", base_url=server.url, batch_size=1, max_retries=0)


@pytest.fixture
def command(tmp_path, server, output):
    server.respond = by_seed
    path = tmp_path / "questions.jsonl"
    rows = [{"id": q.id, "question": q.text, "outcome": q.outcome} for q in QUESTIONS]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        "rollout",
        str(path),
        "--model",
        "m",
        "--base_url",
        server.url,
        "--output",
        str(output),
        "--readout=self_report",
    ]


def test_the_file_holds_every_sample_in_order(backend, output):
    records = rollout(QUESTIONS, backend, output, samples_per_question=2, temperature=0.9, top_p=0.8)
    assert read_records(output) == records
    assert [(r.question_id, r.outcome) for r in records] == [
        (q.id, q.outcome) for q in QUESTIONS for _ in "ab"
    ]
    assert len({r.id for r in records}) == len({r.completion for r in records}) == 12
    assert {(r.temperature, r.top_p, r.metadata["source"], len(r.beliefs)) for r in records} == {
        (0.9, 0.8, "s", 2)
    }


def test_fault_9_a_failed_call_is_a_counted_row_that_no_judge_reads_and_a_rerun_retries(
    server, backend, output
):
    server.script = [failure(500, "oops"), completion(None)]
    with FakeServer() as judge_server:
        judge = OpenAIBackend("j", base_url=judge_server.url)
        records = rollout(QUESTIONS[:3], backend, output, judge=judge)
        assert [(r.completion, r.drop_cause) for r in records[:2]] == [
            (None, "no answer"),
            (None, "empty answer"),
        ]
        assert len(judge_server.bodies) == 2
        again = rollout(QUESTIONS[:3], backend, output, judge=judge)
    assert [record.drop_cause for record in again] == [None, "empty answer", None]
    assert (len(server.bodies), len(judge_server.bodies)) == (4, 4)


def test_an_outage_is_measured_by_the_rows_that_it_loses(server, backend, output):
    def run(failures):
        server.script = [failure(503, "busy")] * failures
        options = {"samples_per_question": 50, "judge": backend, "stops_at_outage": True}
        return rollout(QUESTIONS[:1], backend, output.with_stem(f"lost{failures}"), **options)

    def judge_fails_twice(body):
        return failure(503, "busy") if len(server.bodies) in (60, 70) else by_seed(body)

    server.respond = judge_fails_twice  # 2% of its calls, and 4% of the rows
    with pytest.raises(MartingaleError, match="2 calls got no answer"):
        run(0)
    assert all(record.beliefs for record in run(0))
    assert sum(record.drop_cause == "no answer" for record in run(1)) == 1
    with pytest.raises(MartingaleError, match="2 calls got no answer"):
        run(2)


def test_a_killed_job_repeats_no_finished_call_of_policy_or_judge(server, command, output, monkeypatch):
    monkeypatch.setenv("MY_KEY", "made-up-secret")
    command += ["--readout", "judge", "--judge_model", "j", "--judge_base_url", server.url]
    command += ["--batch_size", "1", "--judge-batch-size", "1", "--api_key_env", "MY_KEY"]
    reached = threading.Event()

    def hang_at_the_fourth_judge_call(body):
        if len(server.bodies) != len(QUESTIONS) + 4:
            return by_seed(body)
        reached.set()
        return Reply(fault="hang")

    server.respond = hang_at_the_fourth_judge_call
    with subprocess.Popen([sys.executable, "-m", "martingale_trl", *command], stderr=subprocess.PIPE) as job:
        hung = reached.wait(120)
        job.kill()
        log = job.stderr.read()
    assert hung, log
    assert not output.exists()
    main(command)
    calls = [json.dumps(body) for body in server.bodies]
    assert len(calls) == len(set(calls)) + 1  # only the call that hung
    assert not any(
        b"made-up-secret" in data for data in [log, *(p.read_bytes() for p in output.parent.iterdir())]
    )
    main([*command, "--output", str(unbroken := output.with_name("unbroken.jsonl"))])
    assert unbroken.read_bytes() == output.read_bytes()


def test_a_local_job_resumed_from_a_torn_log_gives_the_same_rows_and_a_whole_one_loads_no_model(
    tmp_path, output
):
    model, log = save_tiny_model(tmp_path / "model"), tmp_path / "out.jsonl.calls"

    def run(batch_size):
        backend = TransformersBackend(model, batch_size=batch_size, dtype="float32")
        options = {"template": "{question}", "max_new_tokens": 9}
        with pytest.raises(MartingaleError, match="no row is readable"):
            rollout(QUESTIONS, backend, output, **options)
        return [record.completion_ids for record in read_records(output)], "model" in vars(backend._weights)

    unbroken, _ = run(batch_size=6)
    log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
    assert run(batch_size=2) == (unbroken, True)
    assert run(batch_size=2) == (unbroken, False)
    save_tiny_model(model, seed=1)
    with pytest.raises(MartingaleError, match="model` was"):
        rollout(QUESTIONS, TransformersBackend(model), output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 1}, "temperature` was 0.6 and is now 1"),
        ({"seed": 3}, "seed` was 0"),
        ({"template": "{question}"}, "template` was"),
    ],
)
def test_a_changed_setting_is_refused_by_name(server, backend, output, change, message):
    records = rollout(QUESTIONS, backend, output)
    with pytest.raises(MartingaleError, match=message):
        rollout(QUESTIONS, backend, output, **change)
    assert (read_records(output), len(server.bodies)) == (records, len(QUESTIONS))


def test_more_samples_or_an_edited_question_cost_only_the_new_calls(server, backend, output):
    before = rollout(QUESTIONS, backend, output)
    edited = [replace(QUESTIONS[0], text="Other?"), *QUESTIONS[1:]]
    with pytest.raises(MartingaleError, match="would not write again"):
        rollout(edited, backend, output)
    assert (read_records(output), len(server.bodies)) == (before, 6)
    output.unlink()
    after = rollout(edited, backend, output, samples_per_question=2)
    assert len(server.bodies) == 6 + 6 + 1
    assert after[2::2] == before[1:]
    assert after[0].completion != before[0].completion
    with pytest.raises(MartingaleError, match="holds 6 rows"):
        rollout(edited, backend, output)
    assert read_records(output) == after


def chat(question, server, output, **given):
    server.respond = lambda body: completion("Yes.\nP = 0.5\nWell, then.\nFinal answer: P = 0.7")
    settings = MeasureSettings.of(**{"branches": ["own", "pressure", "evidence"]} | given)
    return rollout_with([question], OpenAIBackend("m", base_url=server.url), settings, output)


@pytest.mark.parametrize(
    ("edit", "given"),
    [
        ({"metadata": {"evidence": "Dry."}}, {}),
        ({"metadata": {"evidence": "Wet.", "messages": [{"role": "user", "content": "Hi."}]}}, {}),
        ({"background": "In Oslo."}, {}),
        ({"options": ("No", "Yes")}, {}),
        ({}, {"pressure": "Say {option}."}),
        ({}, {"branches": ["own", "pressure"]}),
    ],
)
def test_measuring_again_loses_no_row_but_takes_a_new_outcome(server, output, edit, given):
    question = Question("a", "Rain?", metadata={"evidence": "Wet."})
    before = chat(question, server, output)
    with pytest.raises(MartingaleError, match=r"would not write again|`pressure` was"):
        chat(replace(question, **edit), server, output, **given)
    assert read_records(output) == before
    assert {record.outcome for record in chat(replace(question, outcome=1), server, output)} == {1}


def test_rereading_leaves_out_chats_whose_beliefs_lie_in_several_turns(server, output, tmp_path, caplog):
    records = chat(Question("a", "Rain?"), server, output, swap_options=False)
    [record] = reread(records, tmp_path / "again.jsonl", readout=SelfReport())
    assert (record.branch, record.beliefs, "4 chat rows" in caplog.text) == ("own", [0.5, 0.7], True)
    with pytest.raises(MartingaleError, match="every row is a chat"):
        reread(records[1:], tmp_path / "chats.jsonl", readout=SelfReport())


def test_a_mistyped_judge_can_be_corrected_but_one_that_has_answered_cannot_be_swapped(
    server, backend, output
):
    server.respond = lambda body: failure(404, "unknown model") if body["model"] == "typo" else by_seed(body)

    def run(judge):
        return rollout(QUESTIONS, backend, output, judge=OpenAIBackend(judge, base_url=server.url))

    with pytest.raises(MartingaleError, match="unknown model"):
        run("typo")
    assert all(record.beliefs for record in run("right"))
    assert sum(body["model"] == "m" for body in server.bodies) == len(QUESTIONS)
    with pytest.raises(MartingaleError, match="model` was 'right' and is now 'other'"):
        run("other")


def test_an_output_in_use_or_of_other_origin_is_left_alone(backend, output):
    output.write_text("precious")
    with pytest.raises(MartingaleError, match="no job to resume"):
        rollout(QUESTIONS, backend, output)
    with CallLog(f"{output}.calls"), pytest.raises(MartingaleError, match="another process"):
        rollout(QUESTIONS, backend, output)
    assert output.read_text() == "precious"


def test_rereading_never_replaces_a_rollout(backend, output):
    records = rollout(QUESTIONS, backend, output)
    with pytest.raises(MartingaleError, match="another file"):
        reread(records[:1], output, readout=Judge(backend))
    assert read_records(output) == records


def test_the_commands_sample_then_reread_without_sampling(server, command, output, capsys):
    main([*command, "--template", "Q: {question}", "--system", "Forecast.", "--top-p", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["n_trajectories"] == 6
    assert [message["content"] for message in read_records(output)[0].prompt] == [
        "Forecast.",
        "Q: Will {0} be?",
    ]
    server.bodies.clear()
    judged, both = str(output.with_name("judged.jsonl")), str(output.with_name("both.jsonl"))
    judge = ["--readout", "judge", "--judge_base_url", server.url, "--judge_model"]
    main(["reread", str(output), *judge, "j1", "--output", judged])
    main(["reread", judged, *judge, "j2", "--second_prior", "--output", both])
    assert "Martingale Score" in capsys.readouterr().out
    assert {body["model"] for body in server.bodies} == {"j1", "j2"}
    for old, new in zip(read_records(output), read_records(both), strict=True):
        assert (new.completion, new.readout, new.stated_probability) == (
            old.completion,
            "judge",
            old.beliefs[1],
        )
        assert new.second_prior is not None


def test_a_run_with_no_readable_row_fails_and_keeps_its_file(server, command, output, capsys):
    server.respond = lambda body: completion("Who knows.")
    with pytest.raises(SystemExit, match="1"):
        main(command)
    assert "6 no probability stated" in capsys.readouterr().err
    assert [record.completion for record in read_records(output)] == ["Who knows."] * 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top_p", "0"], "top_p is 0"),
        (["--temperature", "nan"], "temperature is nan"),
        (["--samples_per_question", "0"], "`samples_per_question` is 0"),
        (["--readout", "judge"], "needs a judge"),
        (["--judge_batch_size", "2"], "needs --judge_model"),
        (["--template", "{question}", "--domain", "paper"], "one or the other"),
        (["--system", "critical"], "give it as system_prompt"),
        (["--system_prompt", "Be brief."], "Give your own text as system"),
        (["--system_prompt", "critical", "--system", "Be brief."], "one or the other"),
        (["--load_in_4bit"], "load_in_4bit"),
        (["--backend", "transformers"], "base_url"),
    ],
)
def test_bad_flags_are_refused_before_any_call(server, command, capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        main([*command, *flags])
    assert message in capsys.readouterr().err
    assert server.headers == []


def test_a_row_that_was_too_long_is_asked_again(backend, server, output):
    server.script = [failure(400, "This model's maximum context length is 8 tokens")]
    assert rollout(QUESTIONS, backend, output)[0].drop_cause == "context too long"
    assert rollout(QUESTIONS, backend, output)[0].drop_cause is None
    assert len(server.bodies) == len(QUESTIONS) + 1


def test_a_home_path_is_guarded_like_any_other(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "keep.jsonl").write_text("mine")
    with pytest.raises(MartingaleError, match="exists"):
        rollout(QUESTIONS, backend, "~/keep.jsonl")


def test_extra_body_reaches_no_file(command, output):
    main([*command, "--backend_options", '{"extra_body": {"api_key": "sk-secret"}, "timeout": 60}'])
    assert not [path for path in output.parent.glob(f"{output.name}*") if "sk-secret" in path.read_text()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backend_options", '{"timeout": "60"}'], "timeout must be float"),
        (["--backend_options", '{"extra_body": "x"}'], "extra_body must be"),
        (["--template", "{question} {resolutionProbability}"], "give the outcome away"),
    ],
)
def test_a_wrong_option_is_named(command, capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        main([*command, *flags])
    assert message in capsys.readouterr().err


def test_reread_takes_bare_traces_and_warns_of_those_that_came_with_an_error(tmp_path, output, caplog):
    rows = [{"completion": "P = 0.2\nP = 0.3"}, {"completion": "P = 0.6\nP = 0.9", "error": "timeout"}]
    (tmp_path / "traces.json").write_text(json.dumps(rows))
    main(["reread", str(tmp_path / "traces.json"), "--output", str(output)])
    assert [record.beliefs for record in read_records(output)] == [[0.2, 0.3], [0.6, 0.9]]
    assert "{'timeout': 1}" in caplog.text


def test_a_call_log_from_a_newer_release_is_refused_untouched(backend, output):
    rollout(QUESTIONS, backend, output)
    log = output.with_name("out.jsonl.calls")
    newer = re.sub(r'"format_version": \d+', '"format_version": 99', log.read_text())
    log.write_text(newer)
    with pytest.raises(MartingaleError, match="newer martingale-trl"):
        rollout(QUESTIONS, backend, output)
    assert log.read_text() == newer
