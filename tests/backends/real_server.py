"""Runs a real server on loopback for the length of a test."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

# The smallest shapes that vLLM's kernels take, and an engine that starts fast.
VLLM_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
ENGINE_ARGS = {
    "dtype": "float32",
    "max_model_len": 256,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.1,
}


def serving_vllm(model, log_path, *flags, port=None, kills=False):
    """As `m`, and able to load adapters. `vllm` is beside this Python, or on PATH."""
    program = shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")
    assert program, "put vllm on PATH"
    command = [program, "serve", model, "--served-model-name=m", "--logprobs-mode=processed_logprobs"]
    command += ["--enable-lora", "--max-lora-rank=32", "--max-num-seqs=32", "--no-enable-chunked-prefill"]
    command += [f"--{k}" if v is True else f"--{k}={v}" for k, v in ENGINE_ARGS.items()]
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return serving([*command, *flags], log_path, port, kills, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", **private)


@contextmanager
def serving(command, log_path, port=None, kills=False, **environment):
    """Yields the base URL, once the server is healthy. `kills` gives it no time to end by itself."""
    with socket.create_server(("127.0.0.1", port or 0)) as free:
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log_path.open("w") as log:
        server = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while not _is_healthy(port):
            assert server.poll() is None, log_path.read_text()[-4000:]
            assert time.monotonic() < deadline, log_path.read_text()[-4000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.send_signal(signal.SIGKILL if kills else signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # any worker that outlived it


def _is_healthy(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False
