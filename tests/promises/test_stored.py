"""What a release stored opens whole in this version. Each archive also holds what that release printed."""

import json
import zipfile
from pathlib import Path

import datasets
import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from martingale_trl.data.record_files import read_records
from tests.promises.store import ARCHIVES, MODEL, UNFINISHED, printed_by, working_in
from tests.runs.tiny_run import adapter_gap, stages_made

# Wording may improve, and a page may gain pictures.
_FREE = {"reason", "finding", "warnings", "notes", "pictures", "format_version"}
# A receipt lists this setting also under self_report, where it does nothing and has today's default.
_FREE.add("branches")
_RESULTS = ("result.json", "receipt.json")


@pytest.fixture(params=sorted(ARCHIVES.glob("*.zip")), ids=lambda archive: archive.stem)
def calls(request, tmp_path):
    """Works in the unpacked archive."""
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    with working_in(tmp_path) as calls:
        yield calls


def lost(then, now, place="", same_values=True):
    """The places where `now` lacks what `then` had. It may have more."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key not in now:
                yield f"{place}.{key} is gone"
            elif key not in _FREE:
                yield from lost(value, now[key], f"{place}.{key}", same_values)
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from lost(*pair, f"{place}[{index}]", same_values)
    elif same_values and now != (pytest.approx(then, abs=1e-9) if isinstance(then, float) else then):
        yield f"{place} was {then!r} and is now {now!r}"


def test_a_lost_key_or_a_changed_figure_is_noticed():
    then = {"a": [{"b": 0.5, "c": 1}], "reason": "old words"}
    assert list(lost(then, then | {"reason": "new words", "added": 1})) == []
    assert list(lost(then, then | {"a": [{"b": 0.6}]})) == [
        ".a[0].b was 0.5 and is now 0.6",
        ".a[0].c is gone",
    ]


def test_the_released_archives_are_still_here():
    kept = {str(path.relative_to(ARCHIVES)) for path in ARCHIVES.rglob("*.zip")}
    assert kept >= {"0.1.0.zip", "extras/0.1.0.zip", "0.2.0.zip", "guided/0.2.0.zip"}
    assert kept >= {"0.3.0.zip", "guided/0.3.0.zip", "documented/0.2.0.zip", "documented/0.3.0.zip"}


def test_every_command_prints_what_it_did_and_samples_and_trains_nothing(calls):
    logs = {path: path.read_bytes() for path in Path().rglob("*.calls")}
    results = {path: json.loads(path.read_text()) for name in _RESULTS for path in Path().rglob(name)}
    printed = json.loads(Path("printed.json").read_text())
    # Readers first, since the others write their files anew.
    for command in sorted(
        printed, key=lambda command: not command.startswith(("report", "score", "compare"))
    ):
        then = printed[command]
        same_values = not command.startswith("plan")  # Its estimates may improve.
        assert list(lost(then, printed_by(command), same_values=same_values)) == [], command
    assert [call[0] for call in calls if not call[0].startswith("check")] == []
    for path, then in results.items():
        assert list(lost(then, json.loads(path.read_text()))) == [], path
    assert logs == {path: path.read_bytes() for path in Path().rglob("*.calls")}


def test_every_field_of_every_record_is_read(calls, tmp_path):
    files = sorted(Path().rglob("records.jsonl"))
    for path in files:
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        for row, record in zip(rows, read_records(path), strict=True):
            row |= {name: json.loads(row[name] or "{}") for name in row.keys() & {"metadata", "measurement"}}
            version = row.pop("format_version")
            read = {name: getattr(record, name) for name in row}
            if version < 3:  # The measurement's settings then stood among the metadata.
                read["metadata"] = record.metadata | record.measurement
            assert row == read
    loaded = datasets.Dataset.from_json("records.jsonl", cache_dir=tmp_path / "cache")
    assert loaded["beliefs"] == [record.beliefs for record in read_records("records.jsonl")]
    assert (len(files) > 10, None in loaded["beliefs"]) == (True, True)


def test_the_adapter_loads_in_peft_and_its_run_takes_another_round(calls):
    folder = "run/round-2/training/model"
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), folder).state_dict()
    for name, weight in load_file(f"{folder}/adapter_model.safetensors").items():
        assert loaded[name.replace(".weight", ".default.weight")].equal(weight)
    result = printed_by("run run.yaml --set rounds=3")
    assert {stage.partition("/")[0] for stage in stages_made(calls)} == {"round-3"}
    assert result["rounds"][3]["training"]["logprob_gap"]["gap"] < 1e-4


def test_a_run_that_was_stopped_inside_training_goes_on_from_its_checkpoint(calls):
    def first_step(stage):
        return json.loads(Path(stage, "trainer_state.json").read_text())["log_history"][0]

    before = first_step("unfinished/round-1/training.partial/checkpoints/checkpoint-1")
    printed_by(f"{UNFINISHED} --set rounds=1")
    assert stages_made(calls)[0] == "round-1/training"
    assert first_step("unfinished/round-1/training") == before
    assert adapter_gap(Path("unfinished"), Path("run"), 1) < 1e-4
