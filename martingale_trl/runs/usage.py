"""What a child process used, for the receipt."""

import platform
import resource
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from martingale_trl import __version__

_PACKAGES = (
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "numpy",
    "peft",
    "torch",
    "transformers",
    "trl",
    "vllm",
)


def cached_revision(model: str) -> str | None:
    """The commit of a Hub model that has just been loaded. None for a folder."""
    config = None if Path(model).is_dir() else try_to_load_from_cache(model, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def process_usage() -> dict[str, Any]:
    """Peaks are this process's since it began. GPU memory is that of torch's tensors, on the fullest GPU."""
    versions = {"python": platform.python_version(), "martingale-trl": __version__}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions |= {package: version(package)} if package in sys.modules else {}
    torch = sys.modules.get("torch")
    gpus = range(torch.cuda.device_count()) if torch and torch.cuda.is_initialized() else ()
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        "peak_gpu_memory_bytes": torch
        and (max(map(torch.cuda.max_memory_allocated, gpus), default=0) or None),
        "versions": versions,
    }
