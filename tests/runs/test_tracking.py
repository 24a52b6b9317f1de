import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from martingale_trl.errors import MartingaleError
from martingale_trl.runs.publishing.tracking import Tracker
from martingale_trl.runs.run_config import WandbSettings
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.score import score_records
from tests.beliefs import simulated_run
from tests.runs.fake_wandb import FakeWandb
from tests.runs.offline_wandb import as_dict, history, offline_wandb, read_log
from tests.runs.tiny_run import refusal

EVALUATIONS = [simulated_run(slope, seed=n, questions=40) for n, slope in enumerate((0.5, 0.3, 0.1))]
SETTINGS = WandbSettings(project="beliefs", mode="offline", traces=3)


def log_history(first_loss):
    steps = [{"step": step, "loss": first_loss / step, "kl": float("nan")} for step in (1, 2)]
    return [*steps, {"step": 2, "train_runtime": 3.5}]


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, offline_wandb(patch, tmp_path_factory.mktemp("wandb")):
        yield


def only_run(folder):
    [run] = folder.glob("wandb/offline-run-*")
    return run


def losses(run):
    return [(row["_step"], row["train/global_step"], row["train/loss"]) for row in history(run)]


def train(folder, *first_losses):
    with Tracker(SETTINGS, folder, {}) as tracker:
        for number, loss in enumerate(first_losses, 1):
            tracker.log_training(number, log_history(loss))
    return tracker


def test_one_run_holds_curves_figures_plots_and_traces(tmp_path):
    config = {
        "training": {"beta": 0.1, "hub_token": "SECRET", "max_new_tokens": 9},
        "judge": {"base_url": "https://me:SECRET@judge.invalid/v1?key=SECRET", "api_key": "SECRET"},
    }
    odd = [replace(record, completion="\ud83d <b>") for record in EVALUATIONS[1]]
    for _ in range(2):  # The second start logs the finished stages again.
        with Tracker(SETTINGS, tmp_path, config) as tracker:
            tracker.log_evaluation(0, EVALUATIONS[0])
            tracker.log_training(1, log_history(1.0))
            tracker.log_evaluation(1, odd, compare_records(EVALUATIONS[0], odd))
        assert tracker.fault is None

    run = only_run(tmp_path)
    start, first, second, end = rows = history(run)
    assert [row["_step"] for row in rows] == [0, 1, 2, 3]
    assert (first["train/loss"], second["train/loss"], second["train/train_runtime"]) == (1.0, 0.5, 3.5)
    assert (start["round"], end["round"], end["eval/verdict"]) == (0, 1, "improved")
    assert end["eval/slope"] == pytest.approx(score_records(odd).slope)
    assert end["eval/slope_change"] == pytest.approx(end["eval/slope"] - start["eval/slope"])
    assert (run / "files" / end["eval/updates.path"]).read_bytes().startswith(b"\x89PNG")
    tables = [
        json.loads((run / "files" / row["eval/traces.path"]).read_bytes())["data"] for row in (start, end)
    ]
    assert [row[0] for row in tables[0]] == [row[0] for row in tables[1]]
    assert [row[2] for row in tables[1]] == ["? <b>"] * 3

    records = read_log(run)
    axes = {each.metric.glob_name: each.metric.step_metric for each in records if each.metric.glob_name}
    assert axes == {"train/*": "train/global_step", "eval/*": "round", "test/*": "round"}
    sent = as_dict(item for each in records for item in each.config.update)
    assert sent["training"] == {"beta": 0.1, "max_new_tokens": 9}
    assert sent["judge"] == {"base_url": "https://judge.invalid/v1"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize("traces", [{}, {"traces": 1}], ids=["default", "asked"])
def test_text_goes_only_when_asked_for_and_folders_never(tmp_path, traces):
    config = {
        "model": "/home/FOLDER/base",
        "prompt": {"template": "TEXT:{question}", "system": "TEXT", "system_prompt": "critical"},
        "judge_prompt": "TEXT{reasoning}",
        "training": {"notes": ["some TEXT"], "beta": 0.1},
    }
    records = [replace(record, prompt="TEXT", completion="TEXT") for record in EVALUATIONS[0]]
    with Tracker(WandbSettings(mode="offline", **traces), tmp_path, config) as tracker:
        tracker.log_evaluation(0, records)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (tracker.fault, b"TEXT" in written, b"FOLDER" in written) == (None, bool(traces), False)
    sent = as_dict(item for each in read_log(only_run(tmp_path)) for item in each.config.update)
    assert (sent["model"], sent["prompt"]["system_prompt"]) == ("base", "critical")


def test_a_killed_process_resumes_with_no_gap_and_no_duplicate(tmp_path):
    script = f"""
import os, pathlib
from martingale_trl.runs.run_config import WandbSettings
from martingale_trl.runs.publishing.tracking import Tracker
with Tracker(WandbSettings(mode="offline"), pathlib.Path({str(tmp_path)!r}), {{}}) as tracker:
    tracker.log_training(1, [{{"step": 1, "loss": 1.0}}, {{"step": 2, "loss": 0.5}}])
    os.killpg(0, 9)
"""
    own_service = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    killed = subprocess.run([sys.executable, "-c", script], env=own_service, start_new_session=True)
    assert killed.returncode == -signal.SIGKILL
    run_id = json.loads((tmp_path / "journal.json").read_text())["run_id"]
    train(tmp_path, 1.0, 4.0)
    assert losses(only_run(tmp_path)) == [(0, 1, 1.0), (1, 2, 0.5), (2, 3, 4.0), (3, 4, 2.0)]
    assert {each.run.run_id for each in read_log(only_run(tmp_path)) if each.HasField("run")} == {run_id}


def test_a_redone_round_begins_a_new_run_with_the_rounds_before_it(tmp_path):
    train(tmp_path, 1.0, 2.0, 3.0)
    old = only_run(tmp_path).name.rpartition("-")[2]
    train(tmp_path, 1.0, 8.0)
    [new] = [run for run in tmp_path.glob("wandb/offline-run-*") if old not in run.name]
    assert losses(new) == [(0, 1, 1.0), (1, 2, 0.5), (2, 3, 8.0), (3, 4, 4.0)]


def test_results_keep_the_settings_that_made_them(tmp_path):
    def start(beta, *first_losses, is_refused=False):
        with suppress(MartingaleError), Tracker(SETTINGS, tmp_path, {"beta": beta}) as tracker:
            for number, loss in enumerate(first_losses, 1):
                tracker.log_training(number, log_history(loss))
            if is_refused:
                raise MartingaleError("made with other settings")
        assert tracker.fault is None
        return {
            history(run)[0]["train/loss"]: as_dict(i for each in read_log(run) for i in each.config.update)[
                "beta"
            ]
            for run in tmp_path.glob("wandb/offline-run-*")
        }

    assert start(0.1, 1.0) == {1.0: 0.1}
    assert start(0.2, 1.0, is_refused=True) == {1.0: 0.1}
    assert start(0.3, 8.0) == {1.0: 0.1, 8.0: 0.3}
    assert start(0.4, 8.0) == {1.0: 0.1, 8.0: 0.4}  # A setting that changes no result


def test_new_test_results_keep_the_rounds_that_extended_the_run(tmp_path):
    for rounds, results in [(1, EVALUATIONS[0]), (2, EVALUATIONS[0]), (2, EVALUATIONS[1])]:
        with Tracker(replace(SETTINGS, traces=0), tmp_path, {}) as tracker:
            for number in range(1, rounds + 1):
                tracker.log_training(number, log_history(1.0))
            tracker.log_evaluation(1, results, prefix="test")
    [run] = tmp_path.glob(
        f"wandb/offline-run-*{json.loads((tmp_path / 'journal.json').read_text())['run_id']}*"
    )
    *training, test = history(run)
    assert [row["train/global_step"] for row in training] == [1, 2, 3, 4]
    assert test["test/slope"] == pytest.approx(score_records(EVALUATIONS[1]).slope)
    assert not any("traces" in name for name in test)


def test_online_it_goes_on_from_the_last_stage_that_the_server_has(tmp_path, monkeypatch, capfd):
    import wandb

    def start(*first_losses):
        with Tracker(replace(SETTINGS, mode="online"), tmp_path, {}) as tracker:
            for number, loss in enumerate(first_losses, 1):
                tracker.log_training(number, log_history(loss))
        return tracker

    with FakeWandb() as server, monkeypatch.context() as patch:
        wandb.teardown()
        patch.setenv("WANDB_BASE_URL", server.url)
        patch.setenv("WANDB_API_KEY", "a" * 40)
        patch.setenv("NETRC", str(tmp_path / "netrc"))
        try:
            assert start(1.0).fault is None
            assert start(1.0, 4.0).fault is None
            del server.rows[2:]  # A crash kept this round from arriving.
            assert start(1.0, 4.0).fault is None
            server.refuses = True
            assert start(1.0, 4.0, 6.0).fault is not None
            server.refuses = False
            # Release 0.1.0 kept whole rows in its file.
            stored = json.loads((tmp_path / "journal.json").read_text())
            del stored["marks"]
            rows = [{"train/loss": row["train/loss"], "train/kl": float("nan")} for row in server.rows]
            stored |= {"config": {}, "stages": {"train 1": rows[:2], "train 2": rows[2:]}}
            (tmp_path / "journal.json").write_text(json.dumps(stored))
            assert start(1.0, 4.0, 6.0).fault is None
        finally:
            wandb.teardown()
    sent = [(row["_step"], row["train/loss"]) for row in server.rows]
    assert sent == list(enumerate([1.0, 0.5, 4.0, 2.0, 6.0, 3.0]))
    assert len(server.run_ids) == 1
    assert "Tried to log to step" not in capfd.readouterr().err


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log"])
def test_a_fault_stops_nothing_and_the_next_start_sends_what_was_missed(
    tmp_path, monkeypatch, caplog, broken
):
    def fail(*args, **kwargs):
        raise ConnectionError("no route")

    with monkeypatch.context() as patch:
        patch.setattr(broken, fail)
        assert train(tmp_path, 1.0, 2.0).fault == "ConnectionError: no route"
    assert caplog.text.count("W&B logging stopped") == 1
    train(tmp_path, 1.0, 2.0)
    assert losses(only_run(tmp_path)) == [(0, 1, 1.0), (1, 2, 0.5), (2, 3, 2.0), (3, 4, 1.0)]


def test_the_runs_own_error_passes_through_and_marks_the_run_failed(tmp_path):
    with pytest.raises(KeyboardInterrupt), Tracker(SETTINGS, tmp_path, {}):
        raise KeyboardInterrupt
    assert [each.exit.exit_code for each in read_log(only_run(tmp_path)) if each.HasField("exit")] == [1]


def test_a_newer_journal_is_refused_and_kept(tmp_path):
    (tmp_path / "journal.json").write_text('{"format_version": 99}')
    with pytest.raises(MartingaleError, match="newer martingale-trl"):
        train(tmp_path, 1.0)
    assert (tmp_path / "journal.json").read_text() == '{"format_version": 99}'


def test_the_clients_own_settings_count_and_a_login_prompt_has_a_limit(tmp_path, monkeypatch):
    import wandb

    def start(folder, **variables):
        with monkeypatch.context() as patch:
            wandb.teardown()
            for name, value in variables.items():
                patch.setenv(name, value)
            with Tracker(WandbSettings(), tmp_path / folder, {}) as tracker:
                tracker.log_training(1, log_history(1.0))
            wandb.teardown()
        assert tracker.fault is None

    start("named", WANDB_PROJECT="theirs")
    records = read_log(only_run(tmp_path / "named"))
    assert {each.run.project for each in records if each.HasField("run")} == {"theirs"}

    def nobody_answers(*, input_timeout, **_):
        limits.append(input_timeout)
        raise TimeoutError

    limits = []
    monkeypatch.setattr("wandb.sdk.lib.wbauth.authenticate_session", nobody_answers)
    start("no_key", WANDB_MODE="online")
    assert limits == [60]


def test_without_settings_nothing_is_needed_or_written(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with Tracker(None, tmp_path / "tracking", {}) as tracker:
        tracker.log_training(1, log_history(1.0))
        tracker.log_evaluation(1, EVALUATIONS[0])
    assert (tracker.fault, list(Path(tmp_path).iterdir())) == (None, [])
    assert "`wandb` extra" in refusal(capsys, tmp_path / "run", settings, wandb={"mode": "offline"})


def test_the_trainer_reports_to_wandb_by_itself(tmp_path, monkeypatch):
    import wandb

    from tests.training.helpers import lora, make_trainer

    trainer = make_trainer(tmp_path, peft_config=lora(), report_to="wandb", per_device_train_batch_size=4)
    trainer.train()
    run = Path(wandb.run.dir).parent
    wandb.finish()
    rows = [row for row in history(run) if "train/loss" in row]
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(rows) == 2
    for name in ("loss", "kl"):
        assert [row[f"train/{name}"] for row in rows] == [entry[name] for entry in logged]
    assert rows[0]["train/rows"] == 8
    assert (
        as_dict(item for each in read_log(run) for item in each.config.update)["reward_mode"] == "martingale"
    )
