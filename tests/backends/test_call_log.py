"""Stored answers are found for the same weights, and never for others."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from peft.helpers import rescale_adapter_scale

from martingale_trl.backends.backend import Answer, Request, SamplingSettings
from martingale_trl.backends.call_log import Caller, CallLog, first_settings
from martingale_trl.backends.engine.weights import weights_fingerprint
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data import fingerprints
from martingale_trl.data.fingerprints import as_first_released, source_fingerprint
from martingale_trl.errors import MartingaleError
from tests.tiny import save_tiny_model, tiny_model

SETTINGS = SamplingSettings(max_new_tokens=2)


def requests(count=1):
    return [Request([{"role": "user", "content": f"q{i}"}]) for i in range(count)]


class Numbering:
    """Each answer is the number of its call."""

    def __init__(self, model="m", before_answer=lambda: None):
        self.model, self.before_answer, self.calls = model, before_answer, iter(range(99))

    def identity(self):
        return {"model": self.model}

    def generate(self, asked, settings):
        for index in range(len(asked)):
            self.before_answer()
            yield index, Answer(str(next(self.calls)))


def test_one_byte_changes_a_folders_fingerprint_and_a_large_file_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "_LARGE_FILE_BYTES", 2**20)
    (file := tmp_path / "model.safetensors").write_bytes(bytes(2**20))
    before, status = source_fingerprint(str(tmp_path)), file.stat()
    with monkeypatch.context() as unread:
        unread.delattr("hashlib.file_digest")
        fingerprints._remembered_folder_hash.cache_clear()
        assert source_fingerprint(str(tmp_path)) == before
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # No large file is saved within one tick.
        file.write_bytes(bytes(5000) + b"\1" + bytes(2**20 - 5001))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = source_fingerprint(str(tmp_path))
    assert after != before
    assert as_first_released(after) == as_first_released(before)


def test_one_weight_or_an_adapters_scale_changes_a_models_fingerprint():
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig(target_modules=["q_proj"]))
    before = weights_fingerprint(model)
    with rescale_adapter_scale(model, 0.5):
        assert weights_fingerprint(model) != before
    assert weights_fingerprint(model) == before
    with torch.no_grad():
        model.lm_head.weight[0, 1] += 1
    assert weights_fingerprint(model) != before


def test_a_hub_model_is_known_by_its_commit_and_an_older_one_can_be_named(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, backends = tmp_path / "models--lab--model", []
    (repository / "refs").mkdir(parents=True)
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        save_tiny_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs/main").write_text(commit)
        backends.append(TransformersBackend("lab/model"))
        assert backends[-1].identity()["model"] == f"lab/model version {commit}"
    backends.append(TransformersBackend("lab/model", revision="a" * 40))
    old, new, named = (Caller().next_tokens(backend, requests()) for backend in backends)
    assert old == named != new


def test_a_model_that_is_saved_again_before_it_loads_is_refused(tmp_path):
    backend = TransformersBackend(save_tiny_model(tmp_path))
    backend.identity()
    save_tiny_model(tmp_path, seed=1)
    with pytest.raises(MartingaleError, match="saved again"):
        Caller().generate(backend, requests(), SETTINGS)


def test_no_answer_is_kept_from_after_an_adapter_was_saved_again(tmp_path):
    saves = iter([b"old", b"old", b"new"])
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(b"old")
    backend = Numbering(before_answer=lambda: weights.write_bytes(next(saves)))
    backend.adapter = str(tmp_path)
    with CallLog(tmp_path / "calls") as log, pytest.raises(MartingaleError, match="mix two models"):
        log.caller("policy", {}).generate(backend, requests(3), SETTINGS)
    assert (tmp_path / "calls").read_text().count('"answer"') == 2


def test_a_first_format_log_gives_its_calls_and_then_binds_the_full_fingerprint(tmp_path):
    def texts(model, count, **settings):
        with CallLog(path) as log:
            caller = log.caller("policy", {"model": model, **settings})
            return [answer.text for answer in caller.generate(Numbering(model), requests(count), SETTINGS)]

    path, old = tmp_path / "calls", {"brief": True, "max_new_tokens": 2500}
    texts("lab/model", 2, **old)
    entries = [json.loads(line) | {"format_version": 1} for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert texts(f"lab/model version {'a' * 40}", 3, max_new_tokens=48) == ["0", "1", "0"]
    assert first_settings(path) == (1, {"model": "lab/model", **old})
    with pytest.raises(MartingaleError, match="`model` was 'lab/model version aaa"):
        texts(f"lab/model version {'b' * 40}", 3, max_new_tokens=48)


def test_threads_that_make_the_same_call_get_the_one_answer_that_is_stored(tmp_path):
    backend = Numbering(before_answer=threading.Barrier(4, timeout=60).wait)
    with CallLog(tmp_path / "calls") as log, ThreadPoolExecutor(4) as pool:
        caller = log.caller("policy", {})
        got = list(pool.map(lambda _: caller.generate(backend, requests(), SETTINGS), range(4)))
    with CallLog(tmp_path / "calls") as log:
        assert got == [log.caller("policy", {}).generate(Numbering(), requests(), SETTINGS)] * 4
