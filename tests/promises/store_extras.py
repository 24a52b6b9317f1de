"""What the archive of 0.1.0 lacks: a demo folder, the W&B journal and a teacher's calls.

Release 0.1.0 made them: this file was copied into a checkout of commit b87e36f, and run there as
`python -m tests.promises.store_extras`. Never make the archive again.
"""

import json
import shutil
import sys
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import yaml

from martingale_trl import __version__
from martingale_trl.cli import demo
from tests.promises import store
from tests.runs.offline_wandb import offline_wandb
from tests.runs.tiny_run import write_questions
from tests.training.forecaster import save_forecaster

EXTRAS = store.ARCHIVES / "extras"
COMMANDS = {"demo": "demo --output_dir demo", "tracked": "run tracked.yaml", "taught": "distill taught.yaml"}

_DEMO_SIZES = {"planting_rows": 8, "training_questions": 24, "validation_questions": 10, "test_questions": 12}
_FILES = {
    "tracked": store._RUN | {"rounds": 1, "wandb": {"mode": "offline", "traces": 2}},
    "taught": store._FILES["distill"]
    | {"generator": "biased_teacher", "teacher": store._AGENT, "examples": {"max_questions": 12}},
}


@contextmanager
def working_in(folder):
    """As `store.working_in`, with a tiny demo and with W&B kept on this machine."""
    with (
        store.working_in(folder) as calls,
        pytest.MonkeyPatch.context() as patch,
        TemporaryDirectory() as own,
    ):
        patch.setattr(demo, "DemoSettings", partial(demo.DemoSettings, model=store.MODEL, **_DEMO_SIZES))
        with offline_wandb(patch, own):
            yield calls


def _fill_this_folder():
    torch.manual_seed(0)
    save_forecaster(store._SNAPSHOT, shrugs=0.05)
    (store._SNAPSHOT.parents[1] / "refs").mkdir()
    (store._SNAPSHOT.parents[1] / "refs/main").write_text(store._SNAPSHOT.name)
    write_questions("questions.jsonl", 60)
    for name, values in _FILES.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(values | {"output_dir": name}, sort_keys=False))
    printed = {name: store.printed_by(command) for name, command in COMMANDS.items()}
    Path("printed.json").write_text(json.dumps(printed))
    for large in [*Path().glob("**/report"), *Path().glob("tracked/*/wandb")]:  # Made again on demand.
        shutil.rmtree(large)


if __name__ == "__main__":
    if (archive := EXTRAS / f"{__version__}.zip").exists():
        sys.exit(f"{archive} is already kept.")
    with TemporaryDirectory() as scratch, working_in(scratch):
        _fill_this_folder()
        EXTRAS.mkdir(exist_ok=True)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as kept:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and path.suffix != ".png":
                    kept.write(path)
