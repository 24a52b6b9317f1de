from dataclasses import replace

from martingale_trl.data.record_files import read_records
from martingale_trl.reporting.measurement import Measurement
from tests.guided_policies import guided_run

RECORDS = guided_run(seed=0, questions=20, anchoring=0.5)


def test_a_measurement_prints_as_a_table_and_its_name_stays_text():
    measurement = Measurement(iter(RECORDS), "<b>tiny</b>")
    for text in (repr(measurement), measurement._repr_html_()):
        assert f"{measurement.score.anchoring:+.3f}" in text
        assert measurement.score.finding in text
        assert "fewer than 50 questions" not in text, "it cannot change so clear a finding"
    lossy = Measurement([*RECORDS, *(replace(each, beliefs=None, error="refusal") for each in RECORDS)])
    assert "50% of the rows were dropped" in repr(lossy)
    assert "<b>" not in measurement._repr_html_()


def test_its_frame_keeps_failed_rows_and_every_column():
    failed = replace(RECORDS[0], beliefs=None, error="refusal", metadata={"topic": "maps", "prior": "flat"})
    frame = Measurement([RECORDS[1], failed], "tiny").to_pandas()
    assert frame.loc[0, ["prior", "posterior", "branch"]].tolist() == [*RECORDS[1].beliefs, "own"]
    assert frame.loc[1, ["error", "topic", "metadata.prior"]].tolist() == ["refusal", "maps", "flat"]


def test_it_writes_its_records_and_one_page(tmp_path):
    measurement = Measurement(RECORDS, "tiny")
    measurement.save(tmp_path / "tiny.jsonl")
    page = measurement.report(str(tmp_path / "tiny.html"))
    assert {path.name for path in tmp_path.iterdir()} == {"tiny.jsonl", "tiny.html"}
    assert measurement.score.finding in page.read_text(encoding="utf-8")
    assert len(read_records(tmp_path / "tiny.jsonl")) == len(RECORDS)


def test_a_model_with_no_readable_row_still_prints_and_reports(tmp_path):
    measurement = Measurement([replace(each, beliefs=None, error="refusal") for each in RECORDS], "mute")
    assert "160 refusal" in repr(measurement)
    assert "160 refusal" in measurement.report(tmp_path / "mute.html").read_text(encoding="utf-8")
