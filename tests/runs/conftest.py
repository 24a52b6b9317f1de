import pytest

from tests.runs.tiny_run import run, tiny_settings, without_children


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return tiny_settings(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def finished(settings, tmp_path_factory):
    """The folder of an unbroken run of two rounds. Change only a copy."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as monkeypatch:
        without_children(monkeypatch, pages=True)
        run(folder, settings)
    return folder


@pytest.fixture
def calls(monkeypatch, undrawn):
    return without_children(monkeypatch)
