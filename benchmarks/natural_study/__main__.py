"""Which objective removes an untouched model's own anchoring: python -m benchmarks.natural_study DATA

A cell whose file is in results/ is not run again. To run one, remove its file.
Adapters and rollouts in --output_dir are reused, so give an empty one.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.natural_study.cell import EXACT, MORE_EVIDENCE, PROMPTED, UNTOUCHED, Cell, Result
from martingale_trl.hardware import keep_freed_memory, use_one_gpu

LEARNING_RATES = (1.5e-4, 5e-4)
TUNED = ("default", "brier", "published", "projection")
SEEDS = {
    "135M": {"default": 3, "no-outcomes": 1, "brier": 1, "published": 1, "projection": 1, "shuffled": 1},
    "360M": {
        "default": 2,
        "brier": 1,
        "published": 1,
        "projection": 1,
        MORE_EVIDENCE: 1,
        EXACT: 1,
        "critic": 1,
    },
}


def run_study(work: Path, data: Path) -> list[Result]:
    tuning = [
        Cell("135M", arm, 0, rate, "validation").result(work, data)
        for arm in TUNED
        for rate in LEARNING_RATES
    ]
    rates = {r["cell"]["arm"]: r["cell"]["learning_rate"] for r in sorted(tuning, key=_badness, reverse=True)}
    cells = [Cell("135M", UNTOUCHED), Cell("135M", PROMPTED)]
    cells += [
        Cell("135M", arm, seed, rates.get(arm, rates["default"]))
        for arm, seeds in SEEDS["135M"].items()
        for seed in range(seeds)
    ]
    cells.append(Cell("360M", UNTOUCHED))
    cells += [Cell("360M", arm, s, LEARNING_RATES[0]) for arm, n in SEEDS["360M"].items() for s in range(n)]
    return tuning + [cell.result(work, data) for cell in cells]


def _badness(result: Result) -> float:
    """What tuning minimises."""
    score = result["scores"]["validation"]
    return abs(score["anchoring"]) + score["violation"] + score["brier_posterior_mean"]


def _figure(name: str, questions: str = "{}", *, interval: bool = False) -> Callable[[Result], str]:
    def text(result: Result) -> str:
        score = result["scores"].get(questions.format(result["cell"]["split"]), {})
        if name not in score:
            return "-"
        ends = f" [{score[f'{name}_ci_low']:z.2f}, {score[f'{name}_ci_high']:z.2f}]" if interval else ""
        return f"{score[name]:z.3f}{ends}"

    return text


def _arm(result: Result) -> str:
    cell = result["cell"]
    if not cell["learning_rate"]:
        return cell["arm"]
    return f"{cell['arm']}, {cell['learning_rate']:g}, seed {cell['seed']}"


_MAIN = {
    "Arm": _arm,
    "Anchoring": _figure("anchoring", interval=True),
    "On hard questions": _figure("anchoring", "hard"),
    "Violation": _figure("violation"),
    "Drift": _figure("drift"),
    "Slope": _figure("slope"),
    "Sd of mean prior": _figure("prior_mean_sd"),
    "Brier": _figure("brier_posterior_mean"),
    "Stated Brier": _figure("brier_posterior"),
    "AUC": _figure("auc_posterior_mean"),
    "Use of evidence": _figure("evidence_use", "{}_evidence"),
    "Verdict": lambda result: result.get("verdict", "-"),
}
_TRANSFER = {
    "Arm": _arm,
    **{
        name: _figure("anchoring", name, interval=True)
        for name in ("forecastbench", "strategyqa", "reworded")
    },
    "Perplexity": lambda result: f"{result['text']['value']:.2f}",
}


def table(results: list[Result], columns: dict[str, Callable[[Result], str]]) -> str:
    rows = [list(columns), ["---"] * len(columns), *([text(r) for text in columns.values()] for r in results)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="has forecastbench/questions.jsonl and strategyqa/questions.json"
    )
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/natural_study"))
    options = parser.parse_args()
    use_one_gpu()
    keep_freed_memory()
    with redirect_stdout(sys.stderr):
        results = run_study(options.output_dir, options.data)
    for size, split in (("135M", "validation"), ("135M", "test"), ("360M", "test")):
        cells = [r for r in results if (r["cell"]["size"], r["cell"]["split"]) == (size, split)]
        print(f"{size}, {split}\n\n{table(cells, _MAIN)}\n")
    print(table(cells, _TRANSFER))


if __name__ == "__main__":
    main()
