"""What this machine computes fastest."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Literal, get_args

Strategy = Literal["ddp", "zero2", "zero3", "zero3_offload", "fsdp2"]
STRATEGIES = get_args(Strategy)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's mallopt parameters


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bf16 natively. Emulated, it is far slower than fp32."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpuinfo.read_text().split())


def fastest_dtype(use_cpu: bool = False) -> Literal["bfloat16", "float32"]:
    """bf16 where the device has it in hardware, else fp32."""
    import torch

    if torch.cuda.is_available() and not use_cpu:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = cpu_has_bf16()
    return "bfloat16" if native else "float32"


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def gpu_gib() -> float | None:
    import torch

    return round(torch.cuda.get_device_properties(0).total_memory / 2**30) if count_gpus() else None


def use_one_gpu() -> None:
    """Hide all GPUs but the first, before CUDA starts. Without a launcher, TRL refuses to run on several."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks, so that a model on a CPU does not page-fault on every large tensor.

    It affects the whole process, so only our own programs call it, never the library.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
