"""Time and peak memory of `martingale score`, start-up included. Needs Linux or macOS.

python benchmarks/score_speed.py [--repeats 3]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = [(1_000, "jsonl"), (1_000_000, "jsonl"), (1_000_000, "csv")]


def write_pairs(path, n_rows):
    """One pair and one question a row, which is the most work that a number of pairs can be."""
    generator = random.Random(0)
    with path.open("w") as file:
        if path.suffix == ".csv":
            print("id,prior,posterior,outcome", file=file)
        for number in range(n_rows):
            prior = generator.uniform(0.1, 0.9)
            row = {
                "id": f"q{number}",
                "prior": round(prior, 4),
                "posterior": round(prior + generator.uniform(-0.1, 0.1), 4),
                "outcome": int(generator.random() < prior),
            }
            print(",".join(map(str, row.values())) if path.suffix == ".csv" else json.dumps(row), file=file)


def measure(path, n_rows):
    """Wall seconds, user + system CPU seconds, and peak MB of one run."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "martingale_trl", "score", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["n_pairs"] != n_rows:
        raise SystemExit(f"martingale score failed on {path}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        for n_rows, suffix in CASES:
            path = Path(folder) / f"{n_rows}.{suffix}"
            write_pairs(path, n_rows)
            runs = [measure(path, n_rows) for _ in range(repeats)]
            wall, cpu, memory = map(statistics.median, zip(*runs, strict=True))
            print(f"{n_rows:>9,} rows, {suffix:<5}  {wall:5.2f} s wall  {cpu:5.2f} s CPU  {memory:4.0f} MB")


if __name__ == "__main__":
    main()
