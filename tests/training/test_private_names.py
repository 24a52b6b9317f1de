"""What we rely on in TRL, transformers and DeepSpeed beyond their exported names."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import Trainer
from trl import SFTTrainer

from martingale_trl import MartingaleConfig
from martingale_trl.backends.engine.cache import attention_of
from martingale_trl.training import _private
from tests.tiny import tiny_model
from tests.training.helpers import make_trainer


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_unexported_functions_take_what_we_pass():
    assert parameters(_private.ChunkedLogProbFunction.forward)[1:] == [
        "hidden", "weight", "bias", "targets", "temperature", "chunk_size",
        "final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids",
    ]  # fmt: skip
    assert parameters(_private.create_model_from_path) == ["model_id", "architecture", "kwargs"]
    assert parameters(_private.is_vllm_available) == ["min_version"]
    assert parameters(_private.prepare_deepspeed) == ["model", "accelerator"]
    assert parameters(_private.set_hf_deepspeed_config) == ["hf_deepspeed_config_obj"]
    assert parameters(_private.unset_hf_deepspeed_config) == []


def test_the_trainers_private_names_do_what_we_use_them_for(tmp_path):
    assert parameters(Trainer.save_model) == ["self", "output_dir", "_internal_call"]
    assert "loss_is_scaled_for_ga" in dir(SFTTrainer)
    trainer, folders = make_trainer(tmp_path, save_strategy="epoch"), []
    trainer._before_checkpoint = folders.append
    trainer.train()
    assert (folders, trainer._rows_per_pass) == (list(tmp_path.glob("checkpoint-*")), 8)
    card = (tmp_path / "README.md").read_text()
    assert "- martingale" in card
    assert "trained with Martingale" in card


def test_the_configs_private_names_do_what_we_use_them_for():
    assert attention_of(tiny_model().config) == "sdpa"
    assert MartingaleConfig(use_cpu=True, chat_template_kwargs='{"a": 1}').chat_template_kwargs == {"a": 1}


def test_deepspeed_still_has_the_attributes_that_we_read():
    """tests/distributed shows that they work. This names the one that is gone, without a launch."""
    spec = find_spec("deepspeed") or pytest.skip("no deepspeed")
    zero = Path(spec.origin).parent / "runtime/zero"
    for file, names in {
        "partition_parameters.py": ("ds_tensor", "ds_numel"),
        "stage3.py": ("parameter_offload",),
        "parameter_offload.py": ("fwd_pre_hook", "forward_hooks", "backward_hooks"),
    }.items():
        for name in names:
            assert f".{name} = " in (zero / file).read_text(encoding="utf-8"), name


def defined_by(node):
    if isinstance(node, ast.FunctionDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return ast.unparse(node).removeprefix("self.")
    return None


def test_no_other_file_of_training_has_a_private_name():
    home = Path(_private.__file__)
    files = [path for path in home.parent.rglob("*.py") if path != home]
    nodes = [(path.name, node) for path in files for node in ast.walk(ast.parse(path.read_bytes()))]
    overridden = {name for name, _ in inspect.getmembers(SFTTrainer, callable)}
    wrappers = {name for name in vars(_private.BaseTrainer) if not hasattr(SFTTrainer, name)}
    ours = wrappers | {defined_by(node) for _, node in nodes} - overridden | {"_replace"}
    inner_module = re.compile(r"trl\.(?!trainer$)|deepspeed\.|transformers\.\w+\.")
    for file, node in nodes:
        if isinstance(node, ast.ImportFrom):
            assert not inner_module.match(node.module), file
        elif isinstance(node, ast.Attribute) and re.match(r"_[a-zA-Z]|ds_|parameter_offload", node.attr):
            assert node.attr in ours, (file, node.attr)
