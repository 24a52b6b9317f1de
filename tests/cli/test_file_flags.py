"""Every way in takes the settings for a file's columns and encoding."""

from pathlib import Path

import pytest

from martingale_trl import measure
from martingale_trl.cli.main import main
from martingale_trl.data.config_file import read_config
from martingale_trl.data.record_files import read_records
from martingale_trl.runs.questions.split import split_questions
from martingale_trl.runs.run_config import RunConfig

# A code page that detection never chooses, so only the setting can give this text.
SETTINGS = {"question_column": "ask", "outcome_column": "truth", "encoding": "cp866"}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]
OUTCOMES = {f"Снег {day} мая?": day % 2 for day in range(90)}


@pytest.fixture(autouse=True)
def questions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{text},{outcome}\n" for text, outcome in OUTCOMES.items())
    Path("q.csv").write_text(f"ask,truth\n{rows}", encoding="cp866")


def outcomes(records):
    return {record.metadata["question"]: record.outcome for record in records}


@pytest.mark.slow
def test_rollout_and_measure(server, undrawn):
    served = [f"--base_url={server.url}", "--readout=self_report", *FLAGS]
    main(["rollout", "q.csv", "--model=m", "--output=out.jsonl", *served])
    main(["measure", "m", "--questions=q.csv", "--output_dir=out", *served])
    records = measure("m", "q.csv", base_url=server.url, readout="self_report", **SETTINGS).records
    for each in (read_records("out.jsonl"), read_records("out/records.jsonl"), records):
        assert outcomes(each) == OUTCOMES


def test_init_hands_them_on_to_a_runs_yaml():
    main(["init", "--gpus=1", "--model=./m", "--questions=q.csv", *FLAGS])
    parts = split_questions(read_config("run.yaml", RunConfig).questions).parts
    assert {question.text: question.outcome for part in parts.values() for question in part} == OUTCOMES


def test_reread():
    Path("t.csv").write_text('completion\n"Снег. P = 0.2\nFinal answer: P = 0.3"\n', encoding="cp866")
    main(["reread", "t.csv", "--encoding=cp866", "--output=out.jsonl"])
    [record] = read_records("out.jsonl")
    assert (record.completion[:4], record.beliefs) == ("Снег", [0.2, 0.3])
