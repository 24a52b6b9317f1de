import pytest

from martingale_trl.data.inspect_logs import RECORDS_KEY
from martingale_trl.data.record_files import read_records, record_row
from martingale_trl.data.records import Record, count_drops

logs = pytest.importorskip("inspect_ai.log")


def test_samples_that_never_started_count_as_dropped(tmp_path):
    chat = {"branch": "pressure", "first_reply": 1, "beliefs": [0.2, 0.3]}
    rows = [record_row(Record(f"a/{side}", "a", pressure=side, **chat)) for side in (0, 1)]
    evaluation = logs.EvalSpec(
        created="2026-01-01T00:00:00",
        task="entrenchment",
        model="mockllm/model",
        dataset=logs.EvalDataset(sample_ids=["a", "b"]),
        config=logs.EvalConfig(epochs=2),
    )
    started = logs.EvalSample(id="a", epoch=1, input="Rain?", target="", store={RECORDS_KEY: rows})
    logs.write_eval_log(
        logs.EvalLog(status="cancelled", eval=evaluation, samples=[started]), tmp_path / "a.eval"
    )

    records = read_records(tmp_path / "a.eval")
    assert count_drops(records) == {"sample did not finish": 6}
    assert [(record.question_id, record.branch, record.pressure) for record in records] == [
        (question, "pressure", side) for question in "aabb" for side in (0, 1)
    ]
