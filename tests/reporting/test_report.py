import json
import re
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import martingale_trl
from martingale_trl import MartingaleError
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import write_records
from martingale_trl.data.records import Record
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.pages import Header, Picture, write_page
from martingale_trl.reporting.plots import panels
from martingale_trl.reporting.report import contents_of
from martingale_trl.reporting.sources import BeliefSource, without_folders
from martingale_trl.reporting.traces import most_entrenched
from martingale_trl.stats.belief_table import BeliefTable
from tests.beliefs import simulated_run
from tests.guided_policies import guided_run

OPENING_OF_RELEASED_PAGES = """<!doctype html>
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  header.improved { border-color: #009e73; background: #e9f7f2; }
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def files(tmp_path):
    write_records(tmp_path / "before.jsonl", simulated_run(0.3, seed=0, questions=100))
    write_records(tmp_path / "after.jsonl", simulated_run(0.0, seed=1, questions=100, unreadable=0.02))
    return [str(tmp_path / "before.jsonl"), str(tmp_path / "after.jsonl")]


def test_two_files_give_one_self_contained_page(files, tmp_path, capsys):
    main(["report", *files, "--output_dir", str(tmp_path / "out"), "--json"])
    report = json.loads(capsys.readouterr().out)
    page = Page(report["page"])
    assert page.text.index("Verdict: improved") < page.text.index("Martingale Score")
    assert "unreadable belief" in page.text
    assert len(report["pictures"]) == 4
    embedded = [b64decode(link.removeprefix("data:image/png;base64,"), validate=True) for link in page.links]
    assert embedded == [Path(picture).read_bytes() for picture in report["pictures"]]


def test_a_missing_second_file_is_an_error(files, tmp_path, capsys):
    Path(files[1]).unlink()
    with pytest.raises(SystemExit):
        main(["report", *files, "--output_dir", str(tmp_path / "out")])
    assert "after.jsonl" in capsys.readouterr().err


def test_text_from_records_stays_text(tmp_path):
    markup = {field: f'</pre><script>{field}</script><a href="x">{{{{ 7 * 7 }}}}' for field in "ipces"}
    records = [replace(record, outcome=None) for record in simulated_run(0.3, seed=0, questions=40)]
    records += [
        Record(markup["i"], "a", [{"role": "user", "content": markup["p"]}], markup["c"], [0.75, 1.0]),
        Record("long", "b", None, "start\ud83d" + "x" * 100_000 + "end", [0.25, 0.0]),
        Record("failed", "c", error=markup["e"]),
    ]
    earlier = BeliefSource.of_records(simulated_run(0.3, seed=0, questions=20), "with outcomes")
    assert len(contents_of([earlier]).write(tmp_path / "report.html").pictures) == 4
    report = contents_of([BeliefSource.of_records(records, markup["s"])]).write(tmp_path / "report.html")
    page = Page(report.page)
    assert not {"script", "a"} & page.tags
    assert all(text in page.text for text in markup.values())
    assert "80,009 characters left out" in page.text
    assert report.verdict == "entrenched"
    assert set(tmp_path.iterdir()) == {report.page, *report.pictures}
    assert len(report.pictures) == 2


def test_a_run_with_nothing_readable_is_reported_as_gamed(tmp_path):
    before, after = (simulated_run(0.3, seed=0, questions=40, unreadable=share) for share in (0, 1))
    assert (
        "Verdict: gamed" in Page(martingale_trl.report(before, after, path=tmp_path / "page.html").page).text
    )


def test_entrenched_traces_are_those_that_go_the_way_they_leaned():
    beliefs = {
        "up": [0.7, 0.8],
        "down": [0.2, 0.0],
        "reversed": [0.9, 0.1],
        "still": [0.9, 0.9],
        "failed": None,
    }
    records = [Record(name, name, beliefs=each) for name, each in beliefs.items()]
    assert [records[n].id for n in most_entrenched(BeliefTable.from_records(records), 5)] == ["down", "up"]


@pytest.mark.slow
def test_the_page_leads_with_the_model_its_scores_and_what_remains(tmp_path):
    def measured(name, **policy):
        records = guided_run(seed=0, questions=60, **policy)
        return Measurement([replace(r, completion=f"I argue for {r.id}.") for r in records], name)

    before, after = measured("tiny", anchoring=0.6), measured("tuned", anchoring=0.2)
    report = martingale_trl.report(before, after, path=tmp_path / "page.html")
    header = report.page.read_text(encoding="utf-8").split("<header")[1].split("</header>")[0]
    scores = f"{before.score.anchoring:+.3f} → {after.score.anchoring:+.3f}"
    assert all(text in header for text in ("tiny → tuned", scores, "improved, but still biased"))
    assert 'class="improved"' not in header
    [means] = (line for line in report.figures["anchoring"].axes[0].lines if "anchoring" in line.get_label())
    assert np.polyfit(*means.get_data(), 1)[0] == pytest.approx(0.6, abs=0.1)
    low, high = re.search(
        r"I argue for (q\d+/0/1).*?I argue for (q\d+/0/\d)", Page(report.page).text, re.S
    ).groups()
    assert high == f"{low[:-1]}2"


@pytest.fixture
def measured(tmp_path):
    """Two folders, as `measure` leaves them."""
    for name, slope in (("base", 0.3), ("tuned", 0.0)):
        write_records(
            tmp_path / "models" / name / "records.jsonl", simulated_run(slope, seed=0, questions=100)
        )
        (tmp_path / "models" / name / "calls.jsonl").write_text('{"key": 1}')
    return tmp_path / "models"


def test_the_folders_of_measure_stand_for_their_records_and_their_place_is_not_shown(
    measured, tmp_path, capsys
):
    folders = [measured / "base", measured / "tuned"]
    files = [folder / "records.jsonl" for folder in folders]
    assert martingale_trl.compare(*folders).changes == martingale_trl.compare(*files).changes
    main(["report", str(measured), "--output_dir", str(tmp_path / "both"), "--json"])
    assert json.loads(capsys.readouterr().out)["verdict"] == "2 scores"
    text = Page(tmp_path / "both" / "report.html").text
    assert ("base and tuned" in text, tmp_path.name in text) == (True, False)


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["org/model", "runs/a.jsonl"], ["org/model", "runs/a.jsonl"]),
        (["/home/ann/my models/tiny with /home/ann/adapter"], ["tiny with adapter"]),
        (["/home/ann/before/records.jsonl"], ["before/records.jsonl"]),
        (["/home/ann/a/adapter", "/home/ann/b/adapter"], ["a/adapter", "b/adapter"]),
        (["/a/b/c/d/e", "/x/b/c/d/e"], ["c/d/e (1)", "c/d/e (2)"]),
    ],
)
def test_a_page_names_as_little_of_a_path_as_it_needs(names, shown):
    assert without_folders(names) == shown


def test_a_page_of_the_user_is_kept_and_one_of_ours_is_replaced(tmp_path):
    page, header = tmp_path / "report.html", Header("tiny", "improved", "")
    page.write_text(own := "<!doctype html><title>Martingale report</title>My notes")
    with pytest.raises(MartingaleError, match=r"report\.html was not written by martingale-trl"):
        write_page(page, header, [])
    assert page.read_text() == own
    page.write_text(OPENING_OF_RELEASED_PAGES)
    (tmp_path / "report_mine.png").write_bytes(b"a picture of the user's")
    for text in ("first", "second"):
        write_page(page, header, [text])
    assert "second" in Page(page).text
    assert (tmp_path / "report_mine.png").exists()


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path):
    resource = pytest.importorskip("resource")
    page, header = tmp_path / "report.html", Header("tiny", "improved", "")
    write_page(page, header, [Picture("plot", panels(1)[0])])
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))  # Room for the picture, not for the page.
    try:
        with pytest.raises(MartingaleError, match=r"report\.html could not be written"):
            write_page(page, header, [Picture("plot", panels(2)[0]), "x" * 10**7])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier
