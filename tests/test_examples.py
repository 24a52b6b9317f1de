import runpy
from pathlib import Path

from safetensors.torch import load_file

from martingale_trl.data.record_files import records_from_rows, write_records
from tests.tiny import save_tiny_model
from tests.training.helpers import make_rows

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_training_example_trains_on_a_records_file(tmp_path, monkeypatch):
    write_records(tmp_path / "rollouts.jsonl", records_from_rows(make_rows(), "rows"))
    arguments = [save_tiny_model(tmp_path / "model"), tmp_path / "rollouts.jsonl", tmp_path / "out"]
    monkeypatch.setattr("sys.argv", ["train.py", *map(str, arguments)])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
    adapter = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert all(weight.abs().max() > 0 for weight in adapter.values())
