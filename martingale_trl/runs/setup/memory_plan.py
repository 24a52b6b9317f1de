"""`martingale plan`: the memory that a recipe needs, or the training stages of a run."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from martingale_trl.data.config_file import read_yaml, with_overrides
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import Strategy
from martingale_trl.objectives.projection import PROJECTION
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.run_config import DEFAULT_MAX_LENGTH, RunConfig
from martingale_trl.runs.setup.preflight import starting_weights
from martingale_trl.runs.storage.migration import read_folder_config
from martingale_trl.training.memory import Sampler
from martingale_trl.training.plan import Plan, is_online_recipe, plan_memory

logger = logging.getLogger(__name__)

_RUN_KEYS = {"model", "training"}


def plan_file(
    path: str, gpus: int | None, gpu_gib: float, strategy: Strategy | None, overrides: Sequence[str] = ()
) -> Plan:
    """What is given wins over the file."""
    values = with_overrides(read_yaml(path), overrides)
    if not _RUN_KEYS & values.keys():
        if gpus is None:
            raise MartingaleError(f"{path} is a recipe, which names no number of GPUs. Add --gpus.")
        return plan_memory(values, path, gpus, gpu_gib, strategy, online=is_online_recipe(values))
    config = read_folder_config(path, RunConfig, overrides, "run")
    starting_weights(config)  # An adapter of another model would be planned in its place.
    launch = Launch.read(config.accelerate_config)
    processes = launch.processes
    if gpus is not None and gpus != processes:
        logger.warning(f"{path} trains on {processes} GPU(s). For {gpus}, change its accelerate_config.")
    if strategy is None and config.accelerate_config is not None:
        strategy = launch.strategy
    gpus = processes if gpus is None else gpus
    return plan_memory(_largest_round(config), path, gpus, gpu_gib, strategy, _sampler(config), config.online)


def _sampler(config: RunConfig) -> Sampler | None:
    """None for a server, whose GPUs the file does not name."""
    policy, options = config.policy, config.policy.backend_options
    if policy.base_url or not config.samples_anything:
        return None
    engine = options.get("engine_args") or {}
    return Sampler(
        gpus=engine.get("tensor_parallel_size", 1) * engine.get("pipeline_parallel_size", 1),
        max_length=engine.get("max_model_len") or config.max_length or DEFAULT_MAX_LENGTH,
        share=engine.get("gpu_memory_utilization") or options.get("gpu_memory_utilization"),
        quantized_bits=4 if policy.load_in_4bit else None,
    )


def _largest_round(config: RunConfig) -> dict[str, Any]:
    """As a recipe. Later rounds of full fine-tuning load the first model too, as their KL reference."""
    largest = max(range(1, config.rounds + 1), key=lambda number: config.rollouts.counts(number)[1])
    values, model = config.recipe(largest), str(Path(config.model).expanduser())
    has_kl = not config.online and (
        values.get("reward_mode") != PROJECTION if values.get("beta") is None else values["beta"] != 0
    )
    if config.rounds > 1 and not config.trains_adapter and has_kl and values.get("kl_reference") != "start":
        values["ref_model_name_or_path"] = values.get("ref_model_name_or_path") or model
    return values | {"model_name_or_path": str(Path(config.adapter or model).expanduser())}
