#!/usr/bin/env bash
# The GPU tests and the training benchmarks. Flags go to benchmarks/train_step.py.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! nvidia-smi -L 2>/dev/null; then
    echo "error: no NVIDIA GPU was found, and this check needs one." >&2
    exit 1
fi
scripts/install.sh dev
python=${VENV:-.venv}/bin/python
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
if [ "$gpus" = 0 ]; then
    echo "error: this environment's torch has no CUDA. Delete ${VENV:-.venv} and run this again." >&2
    exit 1
fi
if [ "$gpus" -ge 2 ]; then "$python" -m pytest tests/distributed; fi

visible=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*}
"$python" -m pytest -m gpu
"$python" benchmarks/head_memory.py
"$python" benchmarks/train_step.py "$@"
