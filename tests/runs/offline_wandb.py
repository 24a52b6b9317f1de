"""Keep the real W&B client on this machine, and read back the log that it writes."""

import json
import os
import struct
from contextlib import contextmanager

_BLOCK, _HEADER = 32768, 7


@contextmanager
def offline_wandb(monkeypatch, folder):
    """With no error reports, and no system monitor, which would ask a cloud's metadata address."""
    import wandb

    wandb.teardown()
    nowhere = "http://127.0.0.1:1"
    for name, value in {
        "MODE": "offline",
        "BASE_URL": nowhere,
        "ERROR_REPORTING": "false",
        "X_DISABLE_STATS": "true",
        "X_DISABLE_META": "true",
        "X_DISABLE_MACHINE_INFO": "true",
        "X_SAVE_REQUIREMENTS": "false",
        "X_STATS_COREWEAVE_METADATA_BASE_URL": nowhere,
        "CONSOLE": "off",
        "DISABLE_GIT": "true",
        **dict.fromkeys(("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR", "ARTIFACT_DIR"), str(folder)),
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    settings = wandb.Settings()
    settings.update_from_env_vars(dict(os.environ))
    assert (settings.x_disable_stats, settings.x_stats_coreweave_metadata_base_url) == (True, nowhere)
    try:
        yield
    finally:
        wandb.teardown()


def read_log(run_folder):
    """The records of a run's `.wandb` file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = run_folder.glob("*.wandb")
    data, place, parts, records = path.read_bytes(), _HEADER, b"", []
    while place + _HEADER <= len(data):
        if _BLOCK - place % _BLOCK < _HEADER:
            place += _BLOCK - place % _BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + _HEADER : place + _HEADER + size]
        place += _HEADER + size
        if kind in (1, 4):  # a whole record, or its last part
            records.append(Record.FromString(parts))
            parts = b""
    return records


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_folder):
    rows = [record.history for record in read_log(run_folder) if record.HasField("history")]
    return [as_dict(row.item) | {"_step": row.step.num} for row in rows]
