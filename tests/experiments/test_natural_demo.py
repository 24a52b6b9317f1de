import json
from functools import partial

import pytest

from martingale_trl.cli import demo
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.experiments.natural_demo import NaturalDemoSettings
from tests.training.guided_model import save_numerate_model


@pytest.mark.slow
def test_it_measures_trains_measures_again_and_then_only_reports(tmp_path, monkeypatch, capsys, undrawn):
    model, folder = save_numerate_model(tmp_path / "model"), tmp_path / "demo"
    small = partial(NaturalDemoSettings, model, training_questions=8, test_questions=12, reasoning_tokens=2)
    monkeypatch.setattr(demo, "NaturalDemoSettings", small)
    capsys.readouterr()
    command = ["demo", "--output_dir", str(folder), "--json"]
    main(command)
    result = json.loads(capsys.readouterr().out)
    before, after = (read_records(folder / name / "records.jsonl") for name in ("before", "after"))
    assert [record.id for record in before] == [record.id for record in after]
    assert before[0].prior_mean != after[0].prior_mean
    assert result["verdict"] in (folder / "report.html").read_text().lower()

    monkeypatch.setattr("martingale_trl.experiments.natural_demo.measure", None)
    monkeypatch.setattr("martingale_trl.experiments.natural_demo._train", None)
    main([*command, "--natural"])
    assert json.loads(capsys.readouterr().out) == result

    main(["report", str(folder), "--output_dir", str(tmp_path / "page"), "--json"])
    assert json.loads(capsys.readouterr().out)["verdict"] == result["verdict"]
