"""Peak memory of the output head, forward and backward: python benchmarks/head_memory.py"""

import numpy as np
import torch
from tensor_memory import TensorMemory

from martingale_trl.hardware import fastest_dtype
from martingale_trl.reporting.tables import align
from martingale_trl.training.head import LogitTransform, head_logps

HIDDEN = 1024
QWEN3_VOCABULARY = 151_936


def peak_mib(tokens: int, vocabulary: int, full_logits: bool) -> str:
    where = {
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "dtype": getattr(torch, fastest_dtype()),
    }
    head = torch.nn.Linear(HIDDEN, vocabulary, bias=False, **where).requires_grad_(False)
    hidden = torch.randn(tokens, HIDDEN, requires_grad=True, **where)
    targets = torch.randint(vocabulary, (tokens,), device=hidden.device)
    with TensorMemory(ignoring=[head.weight, hidden, targets]) as memory:
        if full_logits:
            logits = head(hidden).float()
            logps = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
        else:
            logps = head_logps(hidden, head, targets, np.ones(tokens), LogitTransform(), 8192)
        logps.sum().backward()
    return f"{memory.peak / 2**20:,.0f}"


if __name__ == "__main__":
    sizes = [(1024, QWEN3_VOCABULARY // 4), (4096, QWEN3_VOCABULARY // 4), (4096, QWEN3_VOCABULARY)]
    rows = [[f"{n:,} x {v:,}", peak_mib(n, v, True), peak_mib(n, v, False)] for n, v in sizes]
    print(align([["tokens x vocabulary", "full logits, MiB", "ours, MiB"], *rows]))
