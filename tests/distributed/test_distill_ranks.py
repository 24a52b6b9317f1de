"""`martingale distill` under our accelerate configs, with real DDP and DeepSpeed on two CPU ranks."""

import os
import pkgutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from martingale_trl.data.config_file import build_config
from martingale_trl.experiments.plant import stages as distill
from martingale_trl.experiments.plant.config import DistillConfig
from martingale_trl.runs.jobs.children import call_once
from tests.tiny import save_tiny_model
from tests.training.helpers import largest_gap

ROOT = Path(__file__).parents[2]


def call(name, function, *args, **options):
    if options.get("accelerate_config") is None:
        return pkgutil.resolve_name(function)(*args)
    return call_once(name, "tests.distributed.distill_rank:fine_tune", *args, **options)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["multi_gpu", "zero2", "zero3"])
def test_the_merged_student_is_that_of_one_process(kind, tmp_path, monkeypatch):
    pytest.importorskip("deepspeed")
    monkeypatch.setattr(distill, "call_once", call)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # DeepSpeed runs ninja
    on_cpu = {
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    for name, value in (on_cpu | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    shipped = yaml.safe_load((ROOT / "accelerate_configs" / f"{kind}.yaml").read_text())
    (tmp_path / "ranks.yaml").write_text(
        yaml.safe_dump(shipped | {"num_processes": 2, "mixed_precision": "no"})
    )
    # SGD with no clipping, since Adam would hide a wrong scale of the gradient.
    options = {"optim": "sgd", "max_grad_norm": 1e6, "train_sampling_strategy": "sequential", "save_steps": 2}
    values = {
        "model": save_tiny_model(tmp_path / "base", model_type="llama", tied=True),
        "output_dir": str(tmp_path / "one"),
        "questions": "synthetic",
        "generator": "templated",
        "examples": {"max_questions": 16},
        "prompt": {"template": "{question}"},
        "conversation": {"turns": 1, "reply_template": "{message}", "cue": "Again."},
        "training": {
            "lora_r": 4,
            "lora_alpha": 8,
            "learning_rate": 0.1,
            "dtype": "float32",
            "sft_options": options,
        },
        "merge": True,
        "sampling": {"max_new_tokens": 2},
        "evaluation": {"max_questions": 2, "baseline": False},
    }
    config = build_config(DistillConfig, values, "test")
    _, one = distill.distill(config)
    halved = replace(config.training, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    _, two = distill.distill(
        replace(
            config,
            output_dir=str(tmp_path / "two"),
            accelerate_config=str(tmp_path / "ranks.yaml"),
            training=halved,
        )
    )
    assert two["training"] == one["training"] | {"ranks": 2, "sharded": kind == "zero3"}
    base, expected, merged = (
        load_file(f"{path}/model.safetensors")
        for path in (config.model, config.folder.merged, tmp_path / "two/merged")
    )
    assert largest_gap(merged, expected) < 1e-5 < 1e-3 < largest_gap(base, expected)
