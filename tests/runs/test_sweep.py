import json
import statistics
from pathlib import Path

import pytest

from martingale_trl.cli.main import main
from martingale_trl.data.config_file import read_config
from martingale_trl.data.record_files import read_records
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.jobs import training_job
from martingale_trl.runs.run_config import RunConfig, TrainingJob
from martingale_trl.runs.setup.dry_run import dry_run
from martingale_trl.runs.setup.preflight import prepare
from martingale_trl.runs.storage.folder import read_json
from martingale_trl.runs.sweep import prepare_sweep, read_sweep
from tests.runs.tiny_run import ROOT, refusal, run, stages_made, write_questions

ODD = "../<b>B</b>"
SMALL = {
    "rounds": 1,
    "select_by": "last",
    "rollouts": {"samples_per_question": 3},
    "evaluation": {"samples_per_question": 4},
}
SWEEP = SMALL | {"seeds": [0, 1], "arms": {"A": None, ODD: {"training": {"reward_mode": "brier"}}}}


def test_arms_share_the_start_and_a_failed_run_is_shown_and_retried_alone(settings, tmp_path, calls, capsys):
    folder, train = tmp_path / "sweep", training_job.train

    def fail_once(job: TrainingJob, draft: Path):
        if (job.recipe.get("reward_mode"), job.recipe["seed"]) == ("brier", 0):
            raise MartingaleError("out of memory")
        return train(job, draft)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_job, "train", fail_once)
        assert "1 of 4 runs failed" in refusal(capsys, folder, settings, command="sweep", **SWEEP)
    assert read_json(folder / "result.json")["arms"][ODD]["failures"] == {"0": "out of memory"}
    page = (folder / "report/report.html").read_text()
    assert ("out of memory" in page, "&lt;b&gt;B" in page, ODD in page) == (True, True, False)
    assert sum(call[0] == "sample" and call[2].adapter is None for call in calls) == 3
    assert len({path.read_bytes() for path in folder.glob("arms/*/*/round-1/rollouts/records.jsonl")}) == 1

    calls.clear()
    result = run(folder, settings, command="sweep", **SWEEP)
    assert stages_made(calls) == ["round-1/training", "round-1/validation", "round-1/test"]
    of_arm = [
        read_json(folder / each["folder"] / "result.json") for each in result["runs"] if each["arm"] == ODD
    ]
    slopes = [each["test"]["after"]["slope"] for each in of_arm]
    expected = {"mean": statistics.mean(slopes), "sd": statistics.stdev(slopes), "n": 2}
    assert result["arms"][ODD]["after"]["slope"] == pytest.approx(expected)
    assert {path.name for path in tmp_path.iterdir()} == {"sweep", "sweep.yaml"}

    capsys.readouterr()
    run(folder, settings, "--dry-run", "--json", command="sweep", **SWEEP)
    receipt = read_json(folder / "receipt.json")
    made = receipt["start"]["policy_calls"] + sum(
        r["totals"]["policy_calls"] for r in receipt["runs"].values()
    )
    assert json.loads(capsys.readouterr().out)["policy_calls"] == made

    line = refusal(capsys, folder, settings, "--set", "training.beta=1", command="sweep", **SWEEP)
    assert ("`training.beta`" in line, read_json(folder / "result.json")) == (True, result)

    page = (folder / "report/report.html").read_text()
    moved = folder.rename(tmp_path / "moved")
    main(["report", str(moved), "--output_dir", str(tmp_path / "page")])
    assert (tmp_path / "page/report.html").read_text() == page
    moved.rename(folder)

    def interrupt(job, draft):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_job, "train", interrupt)
        with pytest.raises(SystemExit, match="130"):
            run(folder, settings, "--set", "rounds=2", command="sweep", **SWEEP)
    assert not (folder / "result.json").exists()


def test_a_staged_curriculum_trains_on_its_buckets_in_order(settings, tmp_path, calls):
    batch = {"per_device_train_batch_size": 16, "share_prompts": False}
    curriculum = {"schedule": "easy:1,hard:2", "steps_per_round": 3}
    run(tmp_path / "run", settings, **SMALL, curriculum=curriculum, training=batch)
    errors = {}
    for record in read_records(tmp_path / "run/round-0/difficulty/records.jsonl"):
        if record.beliefs:
            errors.setdefault(record.question_id, []).append((record.beliefs[-1] - record.outcome) ** 2)
    trained = read_records(tmp_path / "run/round-1/training/records.jsonl")
    brier = [statistics.mean(errors[record.question_id]) for record in trained]
    assert (len(brier), max(brier[:16]) < min(brier[16:])) == (48, True)
    assert read_json(tmp_path / "run/receipt.json")["totals"]["steps"] == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seedz": [1]}, "Did you mean `seed"),
        ({"seeds": [1, 1]}, "each once"),
        ({"control": "Z"}, "Choose an arm"),
        ({"arms": {"C": {"output_dir": "x"}}}, "which all arms share"),
        ({"arms": {"C": {"training": {"bta": 1}}}}, "arm 'C': in `training`: `bta` is not a setting"),
    ],
)
def test_a_mistake_in_any_arm_shows_before_any_work(settings, tmp_path, calls, capsys, changes, message):
    assert message in refusal(capsys, tmp_path / "sweep", settings | SWEEP, command="sweep", **changes)
    assert stages_made(calls) == []


SHIPPED = sorted(
    path for name in ("run", "published", "sweep") for path in ROOT.glob(f"recipes/*/{name}*.yaml")
)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_shipped_file_passes_a_dry_run(path, settings, tmp_path, calls, monkeypatch):
    monkeypatch.chdir(ROOT)
    if "qwen" in str(path):  # It needs vLLM, and a paid judge.
        monkeypatch.setattr("martingale_trl.runs.setup.checks.check_backends", lambda *_: None)
    questions = write_questions(tmp_path / "q.jsonl", 150)
    overrides = [
        f"model={settings['model']}",
        f"questions.file={questions}",
        f"output_dir={tmp_path / 'out'}",
    ]
    if not path.name.startswith("sweep"):
        runs = [prepare(read_config(path, RunConfig, overrides))]
    else:
        runs = list(prepare_sweep(read_sweep(str(path), overrides)).values())
    assert dry_run(runs)["policy_calls"] > 0
