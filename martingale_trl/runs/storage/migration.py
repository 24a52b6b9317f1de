"""Folders of format 1, which releases 0.1.0 and 0.2.0 wrote, resume as what they were.

Their YAML files and their stages both leave out what had its default then. This module fills those defaults
into each. No stored file is rewritten.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from martingale_trl.data.config_file import build_config, merged, read_yaml, with_overrides
from martingale_trl.data.records import Record
from martingale_trl.runs.storage.folder import RunFolder
from martingale_trl.runs.storage.inputs import RowsHash, filled_fields, hash_of

T = TypeVar("T")

_SAMPLING: dict[str, Any] = {
    "readout": "self_report",
    "sampling": {"max_new_tokens": 2500},
    "evaluation": {"top_p": 0.95},
}
_BRANCHES = ["own", "forced", "hidden"]
_READING: dict[str, Any] = {"swap_options": True, "two_turn": False, "thinking": "auto"}
_MAX_LENGTH = 4096
_OBJECTIVES = {"consistency": 1.0, "brier_loss": 10.0}


def read_folder_config(path: str, schema: type[T], overrides: Sequence[str], command: str) -> T:
    """As `read_config`, with the defaults of the release that began the file's `output_dir`."""
    values = with_folder_defaults(with_overrides(read_yaml(path), overrides), command)
    return build_config(schema, values, f"{path} or --set" if overrides else path)


def with_folder_defaults(values: Mapping[str, Any], command: str) -> dict[str, Any]:
    """The unchecked settings of a `run`, an arm of a `sweep`, or `distill`."""
    output_dir = values.get("output_dir")
    if not isinstance(output_dir, str) or not RunFolder(Path(output_dir).expanduser()).has_old_defaults:
        return dict(values)
    defaults: dict[str, Any] = dict(_SAMPLING)
    if values.get("readout") == "guided":
        defaults["branches"] = _BRANCHES
    if command == "distill":
        defaults["merge"] = False
    elif isinstance(values.get("training", {}), Mapping):
        values = {**values, "training": {"save_rounded_weights": True} | _old_training(values)}
    return merged(defaults, values)


def _old_training(run: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's settings, or its training stage's inputs: both have `training`, `online` and `policy`."""
    given = dict(run.get("training", {}))
    if not run.get("online"):
        return {"learning_rate": 1e-6, "reward_mode": "martingale"} | given
    defaults: dict[str, Any] = {"learning_rate": 1.5e-4}
    if isinstance(policy := run.get("policy"), Mapping) and policy.get("backend") == "vllm":
        defaults["use_vllm"] = False  # The online trainer sampled by itself.
    if isinstance(policy, Mapping) and policy.get("base_url"):
        defaults["sample_ahead"] = False
    if isinstance(weights := given.get("objectives") or _OBJECTIVES, Mapping):  # They replace the default.
        given["objectives"] = {"critic_0_2" if name == "critic" else name: w for name, w in weights.items()}
    return defaults | given


def upgraded_inputs(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A format 1 stage's inputs, as they would be stored today.

    `now` are those that they will be compared with. It supplies only what the stage cannot have depended on,
    or has recorded under another name.
    """
    inputs = _with_new_hashes(stored, now)
    if "training" in inputs and ("rollouts" in inputs or "online" in inputs):  # Not `distill`'s.
        inputs["training"] = _old_training(inputs)
    if "online" in inputs:
        inputs["readout_settings"] = _READING | {"judge_max_new_tokens": 2048} | inputs["readout_settings"]
        inputs.pop("use_vllm", None)  # `vllm_mode` says as much.
    elif "training" in inputs and "rollouts" in inputs:
        inputs["max_length"] = inputs["training"].get("max_length", _MAX_LENGTH)
    elif "readout" in inputs:
        branches = {"branches": _BRANCHES} if inputs["readout"] == "guided" else _only(now, "branches")
        inputs = _READING | branches | _only(now, "samples_per_question") | inputs
        # `distill` kept these two under `evaluation` alone.
        inputs["sampling"] = _only(now.get("sampling", {}), "top_p", "seed") | inputs["sampling"]
    return inputs


def _only(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _with_new_hashes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    inputs = dict(stored)
    for name in stored.keys() & now.keys():
        old, new = stored[name], now[name]
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            inputs[name] = _with_new_hashes(old, new)
        elif isinstance(new, RowsHash) and old != new and old in _old_hashes(new.rows):
            inputs[name] = new
    return inputs


def _old_hashes(rows: Sequence[Any]) -> tuple[str, str]:
    """Those that 0.1.0 and 0.2.0 would give these rows."""
    second = [_fields_in_second_release(row) for row in rows]
    first = [{name: row[name] for name in row.keys() - {"branch", "swapped"}} for row in second]
    return hash_of(first), hash_of(second)


def _fields_in_second_release(row: Any) -> dict[str, Any]:
    values = filled_fields(row)
    values.pop("choices", None)
    if isinstance(row, Record):
        values["metadata"] = row.metadata | values.pop("measurement")
    return values
