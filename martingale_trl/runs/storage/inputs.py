"""How a stage knows its inputs again: settings by their values, and files, rows and weights by hashes."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.vllm_backend import CAPACITY_ARGS
from martingale_trl.data.fingerprints import fingerprint, source_fingerprint
from martingale_trl.elicitation.readouts import ReadoutSettings
from martingale_trl.runs.storage.folder import MAY_HOLD_A_KEY

_SPEED_ONLY = {"api_key_env", "batch_size", "hf_token", "max_retries", "timeout", *CAPACITY_ARGS}


def recordable(value: Any) -> Any:
    """Whole settings as JSON values, with a hash in place of anything that may hold a key."""
    if is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {
            str(key): f"hash {fingerprint(item)[:16]}" if item and key in MAY_HOLD_A_KEY else recordable(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [recordable(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def file_hash(path: Path) -> str:
    """SHA-256, as `sha256sum` gives it. For a model's folder, `source_fingerprint` is far quicker."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class RowsHash(str):
    """It keeps its rows, so that the migration can hash them as an earlier release did."""

    rows: Sequence[Any]


def rows_hash(rows: Sequence[Any]) -> str:
    """Of questions, records or examples, by their values."""
    text = RowsHash(hash_of([filled_fields(row) for row in rows]))
    text.rows = rows
    return text


def hash_of(rows: Sequence[Mapping[str, Any]]) -> str:
    hashes = [fingerprint(json.dumps(row, sort_keys=True, default=str)) for row in rows]
    return f"{len(rows)} with hash {fingerprint(hashes)[:16]}"


def filled_fields(row: Any) -> dict[str, Any]:
    """A column that a later release adds leaves a row's hash alone until it has a value."""
    return {each.name: item for each in fields(row) if (item := getattr(row, each.name)) is not None}


def weight_hashes(model: str, adapter: str | None) -> dict[str, str | None]:
    return {"model": source_fingerprint(model), "adapter": adapter and source_fingerprint(adapter)}


def model_inputs(config: BackendConfig) -> dict[str, Any]:
    return _without_speed(asdict(config) | weight_hashes(config.model, config.adapter))


def policy_inputs(policy: BackendConfig) -> dict[str, Any]:
    """Of a `policy` section, which names no weights. Its server may come back at another address."""
    return _without_speed(asdict(policy) | {"model": None, "base_url": bool(policy.base_url) or None})


def readout_inputs(reading: ReadoutSettings, judge: BackendConfig | None) -> dict[str, Any]:
    of_judge = judge and reading.judge_max_new_tokens
    return asdict(reading) | {"judge": judge and model_inputs(judge), "judge_max_new_tokens": of_judge}


def _without_speed(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        key: _without_speed(value) if key in ("backend_options", "engine_args") else value
        for key, value in settings.items()
        if key not in _SPEED_ONLY
    }
    return {key: value for key, value in kept.items() if value not in (None, {})}
