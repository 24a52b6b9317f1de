"""What we rely on in TRL and transformers beyond their exported names."""

import inspect
import re
from pathlib import Path

from trl import SFTTrainer

import martingale_trl
from martingale_trl.training import _trl


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_unexported_functions_take_what_we_pass():
    assert parameters(_trl.ChunkedLogProbFunction.forward)[1:] == [
        "hidden", "weight", "bias", "targets", "temperature", "chunk_size",
        "final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids",
    ]  # fmt: skip
    assert parameters(_trl.create_model_from_path) == ["model_id", "architecture", "kwargs"]
    assert parameters(_trl.maybe_gather_lm_head_ctx) == ["params"]
    assert parameters(_trl.prepare_deepspeed) == ["model", "accelerator"]


def test_the_private_hooks_that_the_trainer_uses_exist():
    assert parameters(SFTTrainer._save_checkpoint) == ["self", "model", "trial"]
    assert parameters(SFTTrainer._get_output_dir) == ["self", "trial"]
    assert "loss_is_scaled_for_ga" in dir(SFTTrainer)


def test_no_other_module_reaches_into_trl():
    reaching = re.compile(r"^\s*(from|import) trl\.(?!trainer import)", re.MULTILINE)
    sources = Path(martingale_trl.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if reaching.search(path.read_text())] == ["_trl.py"]
