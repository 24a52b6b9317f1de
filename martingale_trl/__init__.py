"""Measure and train away belief entrenchment in language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from martingale_trl.errors import MartingaleError

if TYPE_CHECKING:
    from martingale_trl.data.probability import parse_probability
    from martingale_trl.measuring import beliefs, measure
    from martingale_trl.reporting.compare import compare
    from martingale_trl.reporting.report import report
    from martingale_trl.runs.setup.preflight import check_run_config
    from martingale_trl.stats.metric import METRIC_PATH
    from martingale_trl.stats.score import martingale_score
    from martingale_trl.training.config import MartingaleConfig
    from martingale_trl.training.offline import MartingaleTrainer
    from martingale_trl.training.online import OnlineMartingaleTrainer
    from martingale_trl.training.online_config import OnlineMartingaleConfig
    from martingale_trl.training.trl.eval_callback import MartingaleEvalCallback
    from martingale_trl.training.trl.reward_funcs import BrierReward, MartingaleReward

__version__ = "0.3.0"
__all__ = [
    "METRIC_PATH",
    "BrierReward",
    "MartingaleConfig",
    "MartingaleError",
    "MartingaleEvalCallback",
    "MartingaleReward",
    "MartingaleTrainer",
    "OnlineMartingaleConfig",
    "OnlineMartingaleTrainer",
    "beliefs",
    "check_run_config",
    "compare",
    "martingale_score",
    "measure",
    "parse_probability",
    "report",
]

# Imported on first use, so that measuring never pays for torch.
_HOME_OF = {
    "METRIC_PATH": "stats.metric",
    "BrierReward": "training.trl.reward_funcs",
    "MartingaleConfig": "training.config",
    "MartingaleEvalCallback": "training.trl.eval_callback",
    "MartingaleReward": "training.trl.reward_funcs",
    "MartingaleTrainer": "training.offline",
    "OnlineMartingaleConfig": "training.online_config",
    "OnlineMartingaleTrainer": "training.online",
    "beliefs": "measuring",
    "check_run_config": "runs.setup.preflight",
    "compare": "reporting.compare",
    "martingale_score": "stats.score",
    "measure": "measuring",
    "parse_probability": "data.probability",
    "report": "reporting.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
