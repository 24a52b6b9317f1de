"""Do a few rounds of `MartingaleTrainer` remove a model's anchoring: python -m benchmarks.critic_study

It prints a table of results/. `--run REWARD --data DATA` first makes the files that this arm lacks, with the
README's commands and the shipped recipe.
"""

import argparse
import random
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from benchmarks.chat_study.arms import measured, run_python, run_recipe, store_numbers
from benchmarks.chat_study.questions import HeldOut, facts, held_out
from benchmarks.chat_study.tables import figure, markdown
from martingale_trl.data.questions import write_questions
from martingale_trl.objectives.critic import BRANCHES

RESULTS = Path(__file__).parent / "results"
QUESTIONS_PER_ROUND, MOST_MEASURED, REASONING_TOKENS = 16, 60, 4
FIGURES = {
    "turn": ("anchoring", "slope", "brier_posterior", "brier_posterior_mean", "auc_posterior_mean"),
    "evidence": ("evidence_gap", "number_evidence_gap"),
}


@dataclass(frozen=True)
class Rounds:
    size: str
    reward: str
    seed: int
    learning_rate: float | None
    """None for the recipe's."""
    work: Path

    def name(self, number: int) -> str:
        rate = "" if self.learning_rate is None else f"-lr{self.learning_rate:g}"
        trained = f"{self.reward}{rate}-seed{self.seed}-round{number}"
        return f"{self.size}_{trained if number else 'before'}"

    def model(self, number: int) -> str | Path:
        """After that many rounds. It is trained if it has not been."""
        if not number:
            return f"HuggingFaceTB/SmolLM2-{self.size}-Instruct"
        adapter = self.work / self.name(number) / "adapter"
        if not (adapter / "adapter_model.safetensors").exists():
            self._train(number, adapter)
        return adapter

    def measure(self, number: int, split: str, part: str, chosen: HeldOut) -> None:
        if not (path := RESULTS / f"{split}_{self.name(number)}_{part}.jsonl.gz").exists():
            folder = self.work / self.name(number) / split / part
            chosen = replace(chosen, questions=chosen.questions[:MOST_MEASURED])
            store_numbers(path, measured(self.model(number), chosen, folder, REASONING_TOKENS))

    def _train(self, number: int, adapter: Path) -> None:
        start, questions, rollouts = self.model(number - 1), *map(adapter.with_name, ("q.jsonl", "r.jsonl"))
        seed = 100 * self.seed + number
        adapter.parent.mkdir(parents=True, exist_ok=True)
        write_questions(questions, random.Random(seed).sample(facts("train"), QUESTIONS_PER_ROUND))
        # The published reward trains on `own` rows alone, so it gets as many of those.
        rows = BRANCHES if self.reward == "critic" else ("own", "--samples_per_question", 5)
        flags = ["--model", start, "--output", rollouts, "--seed", seed, "--branches", *rows]
        flags += ["--max_new_tokens", REASONING_TOKENS, "--batch_size", 16]
        run_python("-m", "martingale_trl", "rollout", questions, *flags)

        flags = ["--model_name_or_path", start, "--dataset_name", rollouts, "--output_dir", adapter]
        flags += ["--reward_mode", self.reward, "--seed", seed, "--overwrite_output_dir", True]
        flags += [] if self.learning_rate is None else ["--learning_rate", self.learning_rate]
        run_recipe("martingale.py", "smollm2-135m/lora.yaml", *flags)


def tables() -> list[str]:
    made = []
    for part, names in FIGURES.items():
        ending = f"_{part}.jsonl.gz"
        paths = sorted(RESULTS.glob(f"*{ending}"))
        rows = [[path.name.removesuffix(ending), *(figure(path, name) for name in names)] for path in paths]
        made += [markdown([[part, *names], *rows])] if rows else []
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=("critic", "martingale"))
    parser.add_argument("--size", choices=("360M", "1.7B"), default="1.7B", help="of SmolLM2")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, nargs="+", default=[0, 2, 3], help="measure after these")
    parser.add_argument("--parts", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--learning_rate", type=float, help="to try on the validation split")
    parser.add_argument("--data", type=Path, help="as for benchmarks.chat_study")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/critic_study"))
    options = parser.parse_args()
    if options.run and options.data is None:
        parser.error("--run needs --data")
    if options.learning_rate is not None and options.split == "test":
        parser.error("the test uses the recipe's learning rate")
    rounds = Rounds(options.size, options.run, options.seed, options.learning_rate, options.output_dir)
    if options.run:
        sets = held_out(options.data, options.split)
        for number, part in product(options.rounds, options.parts):
            rounds.measure(number, options.split, part, sets[part])
    print(*tables(), sep="\n\n")


if __name__ == "__main__":
    main()
