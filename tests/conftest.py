import gc
import os
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import settings

from tests.backends.fake_server import FakeServer

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
# Tiny models gain nothing from threads, and lose much when the cores are busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real inputs beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("no ../shared folder")
    return SHARED


@pytest.fixture
def server():
    with FakeServer() as fake:
        yield fake


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are built, but a page's are not rendered, which takes longer than a tiny run.

    tests/reporting and tests/promises render every kind of page.
    """
    from matplotlib.figure import Figure

    def savefig(figure, target, real=Figure.savefig, **options):
        return target.write(b"undrawn") if isinstance(target, BytesIO) else real(figure, target, **options)

    monkeypatch.setattr(Figure, "savefig", savefig)


FAST = ("backends/", "cli/", "data/", "elicitation/", "objectives/", "reporting/", "stats/", "test_docs")
FAST += (
    "training/test_head",
    "training/test_online_loss",
    "training/test_tokenization",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if item.nodeid.removeprefix("tests/").startswith(FAST) and not marks & {
            "slow",
            "extended",
            "vllm",
            "llama_server",
        }:
            item.add_marker("fast")


def pytest_collection_finish():
    # Every trainer calls `gc.collect`, which would take half a second to walk the imported libraries.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
