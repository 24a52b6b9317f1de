"""Short hashes that tell a resumed job whether it still has the same model."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MODEL_FILES = {".safetensors", ".bin", ".json", ".jinja"}
_PIECES, _PIECE_BYTES = 64, 4096


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any], within: str = "") -> list[str]:
    """One clause for each difference between stored settings and today's. Nested names are joined by dots.

    They are compared as JSON would store them, and a name that is missing counts as None.
    """
    changes = []
    for name in {**before, **now}:
        old, new = (json.loads(json.dumps(each.get(name), default=str)) for each in (before, now))
        if isinstance(old, dict) and isinstance(new, dict):
            changes += changed_settings(old, new, f"{within}{name}.")
        elif old != new:
            changes.append(f"`{within}{name}` was {_short(old)} and is now {_short(new)}")
    return changes


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:67]}..."


def source_fingerprint(source: str) -> str:
    """A Hub name as it is, or a hash of a folder: the same path may hold new weights, and folders move."""
    if not Path(source).is_dir():
        return source
    digest = hashlib.sha256()
    for path in sorted(Path(source).iterdir()):
        if path.suffix in _MODEL_FILES and path.is_file():
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            # Training changes weights throughout, so evenly spaced pieces do, and 60 GB take no time.
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_PIECE_BYTES))
    return f"files {digest.hexdigest()[:16]}"


def weights_fingerprint(model: Any) -> str:
    """A hash of a model in memory, which training may have changed since the last call."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if not parameter.is_meta:
            flat = parameter.detach().flatten()
            digest.update(flat[:: max(len(flat) // 251, 1)].float().cpu().numpy().tobytes())
    for module in model.modules():
        if isinstance(getattr(module, "disable_adapters", None), bool):
            digest.update(f"{module.disable_adapters} {module.active_adapters}".encode())
    return f"weights {digest.hexdigest()[:16]}"
