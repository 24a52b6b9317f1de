import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from martingale_trl.errors import MartingaleError
from martingale_trl.runs.storage.folder import RunFolder, folder_name, read_json
from martingale_trl.runs.storage.inputs import rows_hash
from martingale_trl.runs.storage.stages import run_stage, stage_facts


def append(text, fails=False):
    def work(draft):
        with (draft / "log").open("a") as log:
            log.write(text)
        if fails:
            raise KeyboardInterrupt
        return {"wrote": text}

    return work


def test_a_stage_appears_only_when_whole_and_goes_on_from_its_draft(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_stage(tmp_path / "s", {"n": 1}, append("a", fails=True))
    assert not (tmp_path / "s").exists()
    for text in "bc":
        stage = run_stage(tmp_path / "s", {"n": 1}, append(text))
    assert ((stage / "log").read_text(), stage_facts(stage)) == ("ab", {"wrote": "b"})


def test_other_inputs_are_refused_by_name_and_a_redo_loses_nothing(tmp_path):
    stage = run_stage(tmp_path / "s", {"a": {"b": 1, "c": 2}}, append("old"))
    with pytest.raises(MartingaleError, match=r"`a\.b` was 1 and is now 3\. Restore"):
        run_stage(stage, {"a": {"b": 3, "c": 2}}, append("new"))
    run_stage(stage, {"a": {"b": 3, "c": 2}}, append("new"), redo=True)
    assert (stage / "log").read_text() == "new"
    run_stage(stage, {"a": {"b": 1, "c": 2}}, append("again"), redo=True)
    assert (stage / "log").read_text() == "old"


def test_a_draft_is_never_finished_under_other_inputs(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_stage(tmp_path / "s", {"n": 1}, append("a", fails=True))
    assert (run_stage(tmp_path / "s", {"n": 2}, append("b")) / "log").read_text() == "b"
    assert (run_stage(tmp_path / "s", {"n": 1}, append("c"), redo=True) / "log").read_text() == "ac"


def test_a_key_among_the_inputs_is_not_stored(tmp_path):
    stage = run_stage(tmp_path / "s", {"options": {"extra_body": {"k": "sk-SECRET"}}}, append(""))
    assert "SECRET" not in (stage / "stage.json").read_text()


def test_a_stage_whose_inputs_may_hold_a_key_resumes(tmp_path):
    inputs = {"judge": {"extra_body": {"k": "sk-SECRET"}}}
    with pytest.raises(KeyboardInterrupt):
        run_stage(tmp_path / "s", inputs, append("a", fails=True))
    for text in "bc":
        stage = run_stage(tmp_path / "s", inputs, append(text))
    assert (stage / "log").read_text() == "ab"
    with pytest.raises(MartingaleError, match=r"`judge\.extra_body` was"):
        run_stage(stage, {"judge": {"extra_body": {"k": "other"}}}, append("d"))


@dataclass
class Section:
    setting: object


@dataclass
class LaterSection(Section):
    added: object = None


def test_a_stage_stores_every_setting_also_at_its_default(tmp_path):
    stage = run_stage(tmp_path / "s", {"section": LaterSection(1)}, append("a"))
    assert read_json(stage / "stage.json")["inputs"] == {"section": {"setting": 1, "added": None}}


def test_a_field_that_a_later_release_adds_changes_nothing_until_it_is_set(tmp_path):
    def inputs(section):
        return {"section": section, "rows": rows_hash([section])}

    stage = run_stage(tmp_path / "s", inputs(Section(1)), append("a"))
    assert (run_stage(stage, inputs(LaterSection(1)), append("b")) / "log").read_text() == "a"
    with pytest.raises(MartingaleError, match=r"`section\.added` was None and is now 0; `rows` was"):
        run_stage(stage, inputs(LaterSection(1, 0)), append("c"))


_INPUTS = st.recursive(
    st.none() | st.integers() | st.floats(0, 1) | st.text(max_size=3),
    lambda inner: (
        st.tuples(inner, inner)
        | st.builds(Section, inner)
        | st.dictionaries(st.sampled_from(["n", 1]), inner)
        | st.dictionaries(st.sampled_from(["extra_body", "hf_token"]), st.text(max_size=3))
        | st.just(Path("a/b"))
    ),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None)
@given(_INPUTS)
def test_any_inputs_are_known_again(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("stage") / "s"
    for text in "ab":
        run_stage(path, {"value": value}, append(text))
    assert (path / "log").read_text() == "a"


@given(st.lists(st.text() | st.sampled_from(["..", "a", "A", "a/b", "a.partial", "é"]), unique=True))
def test_any_names_give_distinct_plain_folders(names):
    folders = [folder_name(name) for name in names]
    assert len({folder.lower() for folder in folders}) == len(names)
    assert all(
        0 < len(folder) <= 40 and folder.isascii() and not {"/", "."} & set(folder) for folder in folders
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("notes.txt", {}, "holds other files"),
        ("manifest.json", {"format_version": 1, "command": "sweep"}, "the work of `martingale sweep`"),
        ("manifest.json", {"format_version": 3, "command": "run"}, "newer martingale-trl"),
        ("manifest.json", [], "another program's"),
    ],
)
def test_a_foreign_folder_is_refused_untouched(tmp_path, file, content, message):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(MartingaleError, match=message), RunFolder(tmp_path).claim("run"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [file]
