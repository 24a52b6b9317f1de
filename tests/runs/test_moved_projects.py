"""A project whose YAML names its model by a relative path, after it has been copied or moved."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from martingale_trl.backends.adapters import adapter_base
from martingale_trl.runs.storage.folder import read_json
from tests.runs.tiny_run import (
    adapter_gap,
    copy_of_start,
    findings,
    refusal,
    run,
    stages_made,
    without_children,
)

FOLDER, FROM_ADAPTER = Path("run"), Path("from_adapter")
QUICK = {"train_only": True, "rounds": 1, "adapter": "run/round-1/training/model"}
QUICK |= {"rollouts": {"samples_per_question": 2}}


@pytest.fixture(scope="module")
def project(settings):
    return settings | {"model": "./model", "select_by": "last"}


@pytest.fixture(scope="module")
def original(project, settings, finished, tmp_path_factory):
    """The place where a first round ran, and a run from its adapter. Its files are now in `kept`."""
    place = tmp_path_factory.mktemp("project") / "original"
    shutil.copytree(settings["model"], place / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(place)
        without_children(patch)
        # As releases 0.1.0 and 0.2.0 saved adapters: with the full path of their base.
        patch.setattr("martingale_trl.training.trainer.hide_local_base", lambda _: None)
        run(copy_of_start(finished, FOLDER), project, rounds=1)
        run(FROM_ADAPTER, project | QUICK)
    place.rename(place.with_name("kept"))
    return place


@pytest.fixture(params=["copied", "moved"])
def how(request, original, tmp_path, monkeypatch):
    """Works in another place. In the old one, a copied project's model has other weights by now."""
    monkeypatch.chdir(shutil.copytree(original.with_name("kept"), tmp_path / "other"))
    shutil.rmtree(original, ignore_errors=True)
    if request.param == "copied":
        file = shutil.copytree(original.with_name("kept"), original) / "model/model.safetensors"
        save_file({name: weight * 0.9 for name, weight in load_file(file).items()}, file, {"format": "pt"})
    return request.param


def test_later_rounds_train_on_the_configured_model(project, finished, calls, how):
    [warning] = run(FOLDER, project, rounds=1)["warnings"]
    assert f"Load it on {Path('model').resolve()}" in warning

    calls.clear()
    result = run(FOLDER, project)
    assert {stage.partition("/")[0] for stage in stages_made(calls)} == {"round-2"}
    assert findings(result)["test"] == findings(read_json(finished / "result.json"))["test"]
    assert adapter_gap(FOLDER, finished, 2) < 1e-6
    assert adapter_base(str(FOLDER / result["weights"])) == str(Path("model").resolve())
    assert "original" not in (FOLDER / "receipt.json").read_text()


def test_a_starting_adapter_goes_with_its_project(project, calls, capsys, caplog, how):
    quick = project | QUICK
    assert run(FROM_ADAPTER, quick, rounds=2)["rounds"][1]["training"]["logprob_gap"]["gap"] < 1e-5

    # A new run has only the adapter's word for its base.
    if how == "copied":
        assert "was trained on" in refusal(capsys, Path("new"), quick)
    else:
        assert run(Path("new"), quick)["rounds"][0]["training"]["logprob_gap"]["gap"] < 1e-5
        assert "which is gone" in caplog.text
