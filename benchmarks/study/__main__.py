"""Which objective removes a planted bias without side effects: python -m benchmarks.study

A cell whose file is in results/ is not run again. To repeat the study, remove those files and
--output_dir.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.study.cell import ARMS, PROMPT_ARM, Cell, Result
from benchmarks.study.summary import missed_targets, save_plot, tables
from martingale_trl.hardware import keep_freed_memory, use_one_gpu

LEARNING_RATES = (1e-4, 3e-4, 1e-3)
SEEDS = {
    "A": 3,
    "A-information": 3,
    "B": 1,
    "C": 3,
    "projection": 3,
    "shuffled": 1,
    PROMPT_ARM: 3,
    "critic": 3,
}
OTHER_BIASES = {"none": 1, "moderating": 1, "curved": 1}


def run_study(work: Path) -> list[Result]:
    tuning = [
        Cell("cut", "entrenched", arm, 0, rate, "validation").result(work)
        for arm in ARMS
        if arm not in ("shuffled", "critic")
        for rate in LEARNING_RATES
    ]
    # Fewest missed targets, then the slope nearest 0.
    ranked = sorted(tuning, key=lambda r: (len(missed_targets([r])), abs(r["scores"][-1]["slope"])))
    rates = {result["cell"]["arm"]: result["cell"]["learning_rate"] for result in reversed(ranked)}
    winner = ranked[0]["cell"]["arm"]
    # These traces have no mean prior, so the critic is reward A, and needs no tuning of its own.
    rates |= {"shuffled": rates["projection"], "critic": rates["A"], PROMPT_ARM: 0.0}

    cells = [Cell("cut", "entrenched", arm, s, rates[arm]) for arm, n in SEEDS.items() for s in range(n)]
    cells += [Cell("cut", b, winner, s, rates[winner]) for b, n in OTHER_BIASES.items() for s in range(n)]
    # A rate that tuning did not choose. Its test results have been seen, so they are shown.
    cells += [Cell("cut", "entrenched", "projection", seed, 1e-3) for seed in range(3)]
    cells += [
        Cell("whole", "entrenched", arm, 0, rates[arm]) for arm in dict.fromkeys((winner, "A", PROMPT_ARM))
    ]
    cells.append(Cell("whole", "entrenched", winner, 0, rates[winner], "probe"))
    return tuning + [cell.result(work) for cell in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output_dir", type=Path, default=Path("outputs/study"), help="for models and rollouts"
    )
    options = parser.parse_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    use_one_gpu()
    keep_freed_memory()
    with redirect_stdout(sys.stderr):
        results = run_study(options.output_dir)
    save_plot(results, options.output_dir / "study.png")
    print(tables(results))


if __name__ == "__main__":
    main()
