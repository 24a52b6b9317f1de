"""Half-finished folders of releases 0.1.0 and 0.2.0 go on under the defaults that they began with."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml

from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Choices, Question
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.storage.folder import write_json
from martingale_trl.runs.storage.inputs import rows_hash
from martingale_trl.runs.storage.migration import read_folder_config
from martingale_trl.runs.storage.stages import SettingsChanged, is_finished
from tests.promises.store import ARCHIVES, printed_by, working_in
from tests.runs.tiny_run import stages_made


@pytest.fixture
def unpacked(tmp_path, undrawn):
    def unpack(name):
        with zipfile.ZipFile(ARCHIVES / f"{name}.zip") as archive:
            archive.extractall(tmp_path)
        return calls

    with working_in(tmp_path) as calls:
        yield unpack


def refused(command, capsys):
    with pytest.raises(SystemExit, match="1"):
        printed_by(command)
    return capsys.readouterr().err


def traces(path):
    return [(r.id, r.completion, r.beliefs, r.top_p, r.readout) for r in read_records(path)]


def up_to_round_off(traces):
    """A belief that is a slot's mean differs in its last bits between CPUs."""
    return [(id, text, pytest.approx(beliefs, abs=1e-5), *rest) for id, text, beliefs, *rest in traces]


def old_stage(path, inputs):
    path.mkdir()
    (path / "stage.json").write_text(json.dumps({"format_version": 1, "inputs": inputs, "facts": {}}))
    return path


def test_a_stage_stored_under_an_old_default_is_not_taken_for_one_under_the_new(unpacked, capsys):
    calls = unpacked("0.2.0")
    write_json(Path("run/manifest.json"), {"command": "run"})  # As if this release had begun the folder.
    message = refused("run run.yaml", capsys)
    assert "`readout` was 'self_report' and is now 'guided'" in message
    assert "`evaluation.top_p` was 0.95 and is now 1.0" in message
    assert stages_made(calls) == []


def test_three_branches_that_a_stage_left_unsaid_are_not_taken_for_five(unpacked, capsys):
    unpacked("guided/0.2.0")
    write_json(Path("run/manifest.json"), {"command": "run"})
    message = refused("run run.yaml --set evaluation.top_p=0.95", capsys)
    assert "`branches` was ['own', 'forced', 'hidden'] and is now" in message


@pytest.mark.parametrize(("online", "rate"), [(False, 1e-6), (True, 1.5e-4)])
def test_what_the_yaml_leaves_unset_takes_the_default_of_the_folders_release(tmp_path, online, rate):
    values = {"model": "m", "output_dir": str(tmp_path / "run"), "questions": {"file": "q.csv"}}
    values |= {"readout": "guided", "online": online, "policy": {"backend": "vllm"}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(values | {"training": {"use_peft": True}}))

    def read():
        config = read_folder_config(str(tmp_path / "run.yaml"), RunConfig, [], "run")
        flat, recipe = config.evaluation_settings().flat(), config.recipe(1)
        measured = flat["top_p"], flat["max_new_tokens"], len(flat["branches"])
        return *measured, recipe.get("learning_rate"), recipe.get("use_vllm", False)

    assert read() == (1, None, 5, None, online)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/manifest.json").write_text('{"format_version": 1, "command": "run"}')
    assert read() == (0.95, 2500, 3, rate, False)


def in_old_folder(folder, **values):
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_text('{"format_version": 1, "command": "run"}')
    values |= {"model": "m", "output_dir": str(folder), "questions": {"file": "q.csv"}, "readout": "guided"}
    (folder / "run.yaml").write_text(yaml.safe_dump(values))
    return read_folder_config(str(folder / "run.yaml"), RunConfig, [], "run")


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({}, {"consistency": 1, "brier_loss": 10}),
        ({"objectives": {"exact_loss": 2}}, {"exact_loss": 2}),
        ({"objectives": {"critic": 3}}, {"critic_0_2": 3}),
    ],
)
def test_an_old_online_run_keeps_its_objectives_and_is_not_taken_for_a_new_one(tmp_path, given, kept):
    assert in_old_folder(tmp_path, online=True, training=given).recipe(1)["objectives"] == kept
    stage = old_stage(tmp_path / "training", {"training": given, "online": True, "readout_settings": {}})
    reading = {"swap_options": True, "two_turn": False, "thinking": "auto", "judge_max_new_tokens": 2048}
    now, rate = {"online": True, "readout_settings": reading}, {"learning_rate": 1.5e-4}
    assert is_finished(stage, now | {"training": rate | {"objectives": kept}})
    if given.get("objectives") != kept:
        with pytest.raises(SettingsChanged, match=r"`training\.objectives"):
            is_finished(stage, now | {"training": rate | given})


def test_an_old_guided_run_keeps_the_published_reward_on_its_own_rows(tmp_path):
    config = in_old_folder(tmp_path)
    assert (config.recipe(2)["reward_mode"], config.recipe(2)["kl_reference"]) == ("martingale", "base")
    reading = config.rollout_settings(2).reading
    assert (reading.branches, reading.pressure) == (("own",), None)


def test_a_learning_rate_and_a_reward_that_a_stage_left_unsaid_are_the_old_ones(tmp_path):
    stage = old_stage(tmp_path / "training", {"training": {}, "rollouts": "a hash"})
    now = {"rollouts": "a hash", "max_length": 4096}
    assert is_finished(stage, now | {"training": {"learning_rate": 1e-6, "reward_mode": "martingale"}})
    with pytest.raises(SettingsChanged, match="reward_mode` was 'martingale' and is now 'critic'"):
        is_finished(stage, now | {"training": {"learning_rate": 1e-6, "reward_mode": "critic"}})
    with pytest.raises(SettingsChanged, match=r"`training\.learning_rate` was 1e-06 and is now None"):
        is_finished(stage, now | {"training": {}})


# What each release's own `rows_hash` gives for the records.jsonl of the first archive.
@pytest.mark.parametrize("released", ["120 with hash bd2b5a9c3c09d7ed", "120 with hash a3f4e6f7d12437ff"])
def test_stored_rollouts_are_known_by_either_releases_hash(unpacked, tmp_path, released):
    unpacked("0.1.0")
    records, stage = (
        read_records("records.jsonl"),
        old_stage(tmp_path / "s", {"rollouts": {"file": released}}),
    )
    assert is_finished(stage, {"rollouts": {"file": rows_hash(records)}})
    records[7].measurement["prior_end"] = 99
    assert not is_finished(stage, {"rollouts": {"file": rows_hash(records)}}, redo=True)


def test_a_question_that_gained_its_choices_is_the_same_to_an_old_stage(tmp_path):
    stage = old_stage(tmp_path / "s", {"questions": rows_hash([Question("1", "Is it a?")])})
    choices = Choices("Which?", ("a", "b", "c"), 0)
    assert is_finished(stage, {"questions": rows_hash([Question("1", "Is it a?", choices=choices)])})
    assert not is_finished(stage, {"questions": rows_hash([Question("1", "Is it b?")])}, redo=True)


@pytest.mark.parametrize(
    ("archive", "command", "stage"),
    [
        ("0.1.0", "run run.yaml", "run/round-2/test"),
        ("0.1.0", "distill distill.yaml", "distill/after"),
        ("guided/0.2.0", "run run.yaml", "run/round-1/test"),
    ],
)
def test_a_stage_that_was_stopped_halfway_ends_as_it_would_have(unpacked, archive, command, stage):
    unpacked(archive)
    expected, draft = traces(f"{stage}/records.jsonl"), Path(stage).rename(f"{stage}.partial")
    stored = json.loads((draft / "stage.json").read_text())
    (draft / "stage.json").write_text(json.dumps({"format_version": 1, "inputs": stored["inputs"]}))
    (draft / "records.jsonl").unlink()
    lines = (draft / "records.jsonl.calls").read_bytes().splitlines(keepends=True)
    (draft / "records.jsonl.calls").write_bytes(half := b"".join(lines[: len(lines) // 2]))
    printed = printed_by(command)
    assert traces(f"{stage}/records.jsonl") == up_to_round_off(expected)
    if "test" in printed:  # Today's records must still compare with the start's old ones.
        assert printed["test"]["differences"] == {}
    assert Path(stage, "records.jsonl.calls").read_bytes().startswith(half)
    assert not list(Path(stage).parent.glob("*.old-*"))


def test_a_sweeps_missing_run_takes_the_start_that_was_already_sampled(unpacked):
    unpacked("0.2.0")
    logs = {path: path.read_bytes() for path in Path("sweep/start").rglob("*.calls")}
    [arm] = Path("sweep/arms").glob("projection*")
    expected = traces(arm / "seed-0/round-1/test/records.jsonl")
    shutil.rmtree(arm)
    printed_by("sweep sweep.yaml")
    assert {path: path.read_bytes() for path in Path("sweep/start").rglob("*.calls")} == logs
    assert traces(arm / "seed-0/round-1/test/records.jsonl") == up_to_round_off(expected)
