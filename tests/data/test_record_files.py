import gzip
import json
import os
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from martingale_trl.data import sources, text_files, text_rows
from martingale_trl.data.cells import MAX_NESTING
from martingale_trl.data.columns import MAX_COLUMNS
from martingale_trl.data.record_files import iter_records, read_records, records_from_rows, write_records
from martingale_trl.data.records import Record
from martingale_trl.data.text_rows import MAX_ROW_CHARS
from martingale_trl.errors import MartingaleError
from tests.refusing_hub import refusing_hub

ROWS = [
    {"id": "café", "prior": 0.25, "posterior": 0.07, "outcome": 0},
    {"id": "b", "prior": 0.5, "posterior": 1, "outcome": 1},
]
CLEAN = [
    Record("café", "café", beliefs=[0.25, 0.07], outcome=0),
    Record("b", "b", beliefs=[0.5, 1.0], outcome=1),
]
CSV = "id,prior,posterior,outcome\ncafé,0.25,0.07,0\nb,0.5,1,1\n"
JSONL = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
FULL = Record(
    id="a:0",
    question_id="a",
    prompt=[{"role": "user", "content": "Rain?"}],
    completion=" P = 0.3\u2028👩‍🔬\r\n",
    beliefs=[0.1 + 0.2, 1 / 3],
    outcome=1,
    stated_probability=0.3,
    second_prior=0.2,
    readout="judge",
    finish_reason="stop",
    temperature=0.6,
    top_p=0.95,
    prompt_ids=[1, 2],
    completion_ids=[3],
    logprobs=[-0.5],
    metadata={"date": "2026-01-01", "options": ["Yes", "No"]},
)


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAME_AS_CLEAN = {
    "plain.csv": CSV,
    "tabs.tsv": CSV.replace(",", "\t"),
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "utf16.txt": CSV.replace(",", "\t").encode("utf-16"),
    "utf32.csv": CSV.encode("utf-32"),
    "windows.csv": CSV.encode("cp1252"),
    "decimal-commas.csv": "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
    "percent.csv": 'ID, Prior, POSTERIOR , Outcome\ncafé, 25%, "7,0 %", no\nb, 50 %, 100%, TRUE\n',
    "title.csv": "Beliefs, prior to review\n\n" + CSV.replace("\nb", "\n,,,\n\nb"),
    "index.csv": ",id,prior,posterior,outcome\n0,café,0.25,0.07,0.0\n1,b,0.5,1.0,1.0,\n",
    "joined.csv": CSV.replace("\nb", "\nid,prior,posterior,outcome\nb"),
    "plain.jsonl": JSONL,
    "bom-crlf.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "windows.jsonl": JSONL.encode("cp1252"),
    "keyed.json": json.dumps({row["id"]: {k: v for k, v in row.items() if k != "id"} for row in ROWS}),
    "pandas.json": json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]}),
    "named.json": json.dumps({"model": "m", "results": ROWS}, indent=2),
    "no-suffix": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.csv.gz": gzip.compress(CSV.encode("cp1252")),
    "array.json": json.dumps(ROWS, indent=2),
    "saved.json": json.dumps({"metadata": {"model": "m"}, "saved_content": ROWS}),
    "data.json": json.dumps({"_metadata": {}, "data": ROWS}, indent=1),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_every_spelling_gives_the_clean_result(tmp_path, name):
    assert read_records(save(tmp_path, name, SAME_AS_CLEAN[name])) == CLEAN


def test_a_table_keeps_text_as_written(tmp_path):
    path = save(tmp_path, "a.csv", 'prior,posterior,prompt,completion,arm\n0.1,0.2,"a,\n""b""", so,x \n')
    [record] = read_records(path)
    assert (record.prompt, record.completion, record.metadata) == ('a,\n"b"', " so", {"arm": "x"})


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("first")
    for cells in (["Beliefs"], [], list(ROWS[0]), list(ROWS[0].values()), [], list(ROWS[1].values())):
        sheet.append(cells)
    book.save(tmp_path / "a.xlsx")
    assert read_records(tmp_path / "a.xlsx") == CLEAN

    sheet = book.create_sheet("second")
    for cells in (["prior", "posterior", "day", "outcome"], [0.1, 0.2, datetime(2026, 1, 2)]):
        sheet.append(cells)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(MartingaleError, match="first, second; choose one with `--split`"):
        read_records(tmp_path / "a.xlsx")
    (record,) = read_records(tmp_path / "a.xlsx", split="second")
    assert (record.beliefs, record.outcome, record.metadata) == ([0.1, 0.2], None, {"day": "2026-01-02"})


def test_the_limit_on_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(MartingaleError, match="holds over 10 bytes"):
        read_records(save(tmp_path, "a.csv.gz", gzip.compress(CSV.encode())))


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, CSV.encode())
    os.close(writer)
    with os.fdopen(reader):
        assert read_records(f"/dev/fd/{reader}") == CLEAN


REFUSED = {
    "empty.jsonl": ("", "is empty"),
    "empty.json": ("[]", "is empty"),
    "empty.csv": ("", "is empty"),
    "header.csv": ("prior,posterior\n", "is empty"),
    "range.csv": ("Title\nprior,posterior\n\n0.1,0.2\n0.1,20\n", r"row 2 \(line 5\): `posterior` is '20'"),
    "names.csv": ("before;after\n0,1;0,2\n", r"no belief column \(found: 'before', 'after'\)"),
    "twice.csv": ("prior,prior,posterior\n0.1,0.2,0.3\n", "2 columns are named `prior`"),
    "commas.csv": ("prior,posterior\n0,1,0,2\n", "line 2: the header has 2 cells, but this row has 4"),
    "short.csv": (CSV + "c,0.5,0.", "line 4: the header has 4 cells"),
    "quote.csv": ('prior,posterior,note\n0.1,0.2,"open\n0.3,0.4,x\n', "line 2: the quoting is broken"),
    "summary.csv": (CSV + "Average,0.375,0.535,\n", "line 4: .*looks like a summary"),
    "cut.jsonl": (JSONL + '{"prior": 0.', "line 3: not valid JSON"),
    "two.jsonl": (JSONL.replace("\n", " ", 1), "line 1: not valid JSON"),
    "unmarked.csv": (CSV.replace("é", "e").encode("utf-16-le"), "--encoding"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "not a whole gzip file"),
    "cut.xlsx": (b"PK\x03\x04", "not a readable .xlsx workbook"),
    "cut.parquet": (b"PAR1\0\0", "not a readable Parquet file"),
    "deep.json": ("[" * 100_000, "nested deeper"),
    "deep.jsonl": (JSONL + '{"a":' * 100_000, "line 3: .*nested deeper"),
    "wide.jsonl": (json.dumps(dict.fromkeys(range(MAX_COLUMNS + 1))), "limit of 10,000 columns"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(MartingaleError, match=f"{name}.*{cause}"):
        read_records(save(tmp_path, name, content))


@pytest.mark.parametrize(("name", "start"), [("a.csv", CSV), ("a.jsonl", JSONL), ("first.jsonl", "{")])
def test_the_row_limit(tmp_path, name, start):
    with pytest.raises(MartingaleError, match="longer than the limit"):
        read_records(save(tmp_path, name, start + "x" * (MAX_ROW_CHARS + 1)))


def test_the_document_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_rows, "MAX_DOCUMENT_BYTES", 10)
    with pytest.raises(MartingaleError, match="save it as JSON Lines"):
        read_records(save(tmp_path, "a.json", json.dumps(ROWS)))


def test_the_nesting_limit():
    value = json.loads("[" * MAX_NESTING + "]" * MAX_NESTING)
    assert records_from_rows([ROWS[0] | {"tree": value}], "rows")[0].metadata == {"tree": value}
    with pytest.raises(MartingaleError, match="nested deeper"):
        records_from_rows([ROWS[0] | {"tree": [value]}], "rows")


def test_streaming_gives_rows_before_it_meets_a_bad_one(tmp_path):
    records = iter_records(save(tmp_path, "a.jsonl", JSONL + "oops"))
    assert [next(records), next(records)] == CLEAN
    with pytest.raises(MartingaleError, match="line 3"):
        next(records)


def test_parquet_and_saved_data_sets(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.with_format("numpy").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "two")
    assert read_records(tmp_path / "a.parquet") == read_records(tmp_path / "one") == CLEAN
    assert records_from_rows(dataset, "dataset") == CLEAN
    assert read_records(tmp_path / "two", split="test") == CLEAN[1:]
    for split in (None, "validation"):
        with pytest.raises(MartingaleError, match="has the splits train, test"):
            read_records(tmp_path / "two", split=split)
    with pytest.raises(MartingaleError, match="name a file in it"):
        read_records(tmp_path)


def test_a_file_is_never_served_as_a_test_split(tmp_path):
    path = save(tmp_path, "a.csv", CSV)
    assert read_records(path, split="train") == CLEAN
    with pytest.raises(MartingaleError, match="no split 'test'"):
        read_records(path, split="test")


@pytest.fixture
def hub_calls(monkeypatch, tmp_path):
    calls = []

    def load_dataset(name, split):
        calls.append((name, split))
        if name.endswith("broken"):
            raise datasets.exceptions.DatasetGenerationError("no rows") from ValueError("a column changed")
        return datasets.Dataset.from_list(ROWS) if split else {"train": datasets.Dataset.from_list(ROWS)}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").mkdir()
    return calls


def test_hub_names(hub_calls):
    assert read_records("lab/beliefs-v1.5") == read_records("hf://datasets/results/a", split="test") == CLEAN
    assert hub_calls == [("hf://datasets/lab/beliefs-v1.5", None), ("hf://datasets/results/a", "test")]
    with pytest.raises(MartingaleError, match=r"lab/broken.*a column changed"):
        read_records("lab/broken")
    for name in ("json", "lab/beliefs/train.csv", "lab/beliefs@v2"):
        with pytest.raises(MartingaleError, match="hf://datasets/owner/name"):
            read_records(f"hf://datasets/{name}")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with refusing_hub() as address:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        yield


@pytest.mark.parametrize(("name", "cause"), [("lab/gated", "ask for access"), ("lab/missing", "the Hub")])
def test_a_refusal_of_the_hub_is_explained(hub, name, cause):
    with pytest.raises(MartingaleError, match=f"the data set '{name}'.*{cause}"):
        read_records(name)


def test_a_hub_name_with_no_network_is_explained(hub, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(MartingaleError, match=r"not in the cache.*Go online"):
        read_records("lab/beliefs")


def test_a_local_folder_never_stands_in_for_a_hub_address(hub, tmp_path):
    (tmp_path / "lab/missing").mkdir(parents=True)
    (tmp_path / "lab/missing/train.csv").write_text(CSV, encoding="utf-8")
    with pytest.raises(MartingaleError, match="cannot load the data set"):
        read_records("hf://datasets/lab/missing")


@pytest.mark.parametrize(
    "name",
    ["beliefs", "a/b.jsonl", "a/b.jsnol", "a/b/c", "./a", "/a/b", "results/a", "reslts/a", Path("a/b"), ""],
)
def test_a_mistyped_path_does_not_reach_the_hub(hub_calls, name):
    with pytest.raises(MartingaleError, match="no such file"):
        read_records(name)
    assert hub_calls == []


@given(
    st.text(), st.lists(st.floats(0, 1), min_size=2), st.dictionaries(st.text(), st.text() | st.integers())
)
def test_what_is_written_is_read_back(tmp_path_factory, completion, beliefs, metadata):
    path = tmp_path_factory.getbasetemp() / "new folder" / "records.jsonl"
    records = [FULL, replace(FULL, completion=completion, beliefs=beliefs, metadata=metadata)]
    records.append(Record("x", "y", error="refusal: no"))
    write_records(path, records)
    assert read_records(path) == records


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("disk full")

    write_records(tmp_path / "a.jsonl", CLEAN)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        write_records(tmp_path / "a.jsonl", [FULL])
    assert read_records(tmp_path / "a.jsonl") == CLEAN
    assert os.listdir(tmp_path) == ["a.jsonl"]


def load(path):
    return datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "cache"))


def test_datasets_reads_the_same_values(tmp_path):
    write_records(tmp_path / "a.jsonl", [FULL, *CLEAN, replace(FULL, completion="cut \ud83d")])
    expected = [FULL, *CLEAN, replace(FULL, completion="cut ?")]
    assert records_from_rows(load(tmp_path / "a.jsonl"), "dataset") == expected


@pytest.mark.parametrize(
    "first",
    [
        Record("x", "x", prompt="Rain?", error="refusal"),
        replace(FULL, beliefs=[0, 1], temperature=1, outcome=None, metadata={"date": 1}),
    ],
    ids=["nulls", "other types"],
)
def test_datasets_opens_a_large_file_whose_late_rows_differ(tmp_path, first):
    filler = replace(first, completion="x" * (text_files._TYPED_FROM_CHARS // 100))
    late = replace(
        FULL, beliefs=[0.25, 0.5], stated_probability=0.5, temperature=0.5, top_p=0.5, second_prior=0.5
    )
    records = [first, *[filler] * 101, late, Record("z", "z", prompt="Snow?", error="timeout")]
    write_records(tmp_path / "a.jsonl", records)
    assert read_records(tmp_path / "a.jsonl") == records
    dataset = load(tmp_path / "a.jsonl")
    assert dataset[-2]["beliefs"] == [0.25, 0.5]
    loaded = records_from_rows(dataset, "dataset")
    assert loaded[-2:] == records[-2:]
    assert [(row.error, row.outcome) for row in loaded] == [(row.error, row.outcome) for row in records]


def test_reading_text_files_loads_no_heavy_library(tmp_path):
    code = (
        "import sys; from martingale_trl.data.record_files import read_records; read_records(sys.argv[1]);"
        "print(sorted({'torch', 'datasets', 'pyarrow', 'pandas'} & set(sys.modules)))"
    )
    path = save(tmp_path, "a.csv", CSV)
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[]\n"


def test_real_trajectories(shared):
    records = read_records(shared / "data/fivethirtyeight/ncaa_men.jsonl")
    assert len({record.question_id for record in records}) == 401
    assert sum(len(record.beliefs) - 1 for record in records) == 2807


@pytest.mark.parametrize("names", [["Yes", "No"], ["1", "0"]])
def test_class_labels_are_read_by_name(tmp_path, names):
    dataset = datasets.Dataset.from_list([ROWS[0] | {"outcome": index} for index in (0, 1, -1)])
    dataset = dataset.cast_column("outcome", datasets.ClassLabel(names=names))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    files = [read_records(tmp_path / name) for name in ("saved", "a.parquet")]
    for records in (records_from_rows(dataset, "dataset"), *files):
        assert [record.outcome for record in records] == [1, 0, None]


@pytest.mark.parametrize("footer", [["Average "], ["Mean", "SD"], ["Median:", "Min", "Max"]])
def test_any_closing_block_of_statistics_is_refused(tmp_path, footer):
    path = tmp_path / "beliefs.csv"
    people = "id,prior,posterior\nAda,0.2,0.3\nMax,0.5,0.4\n"
    path.write_text(people)
    assert len(read_records(path)) == 2
    path.write_text(people + "".join(f"{label},0.35,0.35\n" for label in footer))
    with pytest.raises(MartingaleError, match=r"line 4.*summary"):
        read_records(path)
