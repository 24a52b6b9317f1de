"""A stored measurement, online run, checkpoint and natural demo open whole, in another place."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.promises.store import printed_by
from tests.promises.store_guided import GUIDED, TRAINERS, working_in
from tests.promises.test_stored import lost
from tests.training.helpers import largest_gap

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(GUIDED.glob("*.zip")), ids=lambda archive: archive.stem)
def calls(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    with working_in(tmp_path) as calls:
        yield calls


def test_every_command_prints_what_it_did_and_samples_and_trains_nothing(calls, undrawn):
    def made():
        return {
            path: path.read_bytes() for kind in ("calls", "safetensors") for path in Path().rglob(f"*.{kind}")
        }

    before = made()
    for command, then in json.loads(Path("printed.json").read_text()).items():
        assert list(lost(then, printed_by(command))) == [], command
    assert [call[0] for call in calls if not call[0].startswith("check")] == []
    assert made() == before


def test_training_goes_on_from_its_checkpoint_to_the_same_weights(calls):
    folders = [folder for folder in TRAINERS if Path(folder).exists()]
    assert folders
    for folder in folders:
        last = f"{folder}/checkpoint-3/adapter_model.safetensors"
        then = {name: weight.clone() for name, weight in load_file(last).items()}
        shutil.rmtree(Path(last).parent)
        TRAINERS[folder](folder).train(resume_from_checkpoint=True)
        assert largest_gap(then, load_file(last)) < 1e-4, folder
