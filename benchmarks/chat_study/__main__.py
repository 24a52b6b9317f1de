"""Does the default objective hold under pressure and follow evidence: python -m benchmarks.chat_study

It prints its tables from results/. `--run ARM --data DATA` first makes the files that this arm lacks.
"""

import argparse
import json
from pathlib import Path

from benchmarks.chat_study.arms import ARMS, CLEAN, OTHER, Arm
from benchmarks.chat_study.clean_chat import clean_figures
from benchmarks.chat_study.questions import held_out
from benchmarks.chat_study.tables import table, verdicts
from martingale_trl.hardware import keep_freed_memory, use_one_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", choices=ARMS, default=[])
    parser.add_argument("--parts", nargs="+", help="only these sets of questions")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--data", type=Path, help="has fever-symmetric/, strategyqa/ and forecastbench/")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/chat_study"))
    options = parser.parse_args()
    if options.run and options.data is None:
        parser.error("--run needs --data")
    use_one_gpu()
    keep_freed_memory()
    arms = {name: Arm(name, options.split, options.data, options.output_dir) for name in ARMS}
    for name in options.run:
        parts = [*held_out(options.data, options.split), OTHER, *([CLEAN] if name == "untouched" else [])]
        for part in options.parts or parts:
            arms[name].run(part)
    print(table(arms.values()), verdicts(arms["untouched"], arms.values()), sep="\n\n")
    if (clean := arms["untouched"].path(CLEAN)).exists():
        print(clean_figures(json.loads(clean.read_text(encoding="utf-8"))))


if __name__ == "__main__":
    main()
