"""CPU time from text rows to scheduled batches, at two sizes: python benchmarks/prepare_rows.py"""

import random
import time

from datasets import Dataset
from transformers import AutoTokenizer

from martingale_trl import MartingaleConfig
from martingale_trl.training.batches import Schedule
from martingale_trl.training.dataset import as_records, prepare_dataset
from martingale_trl.training.tokenization import RecordTokenizer


def seconds_to_prepare(count: int) -> float:
    rng = random.Random(0)
    words = ["the", "polls", "moved", "little", "since", "June", "so", "evidence", "is", "weak"]
    dataset = Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": " ".join(rng.choices(words, k=60))}],
                "completion": " ".join(rng.choices(words, k=rng.randint(50, 600))),
                "prior": rng.random(),
                "posterior": rng.random(),
            }
            for _ in range(count)
        ]
    )
    args = MartingaleConfig(use_cpu=True, reward_mode="martingale")
    encoder = RecordTokenizer(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), args)
    start = time.process_time()
    data = prepare_dataset(as_records(dataset, "rows"), "rows", encoder, args)
    _ = Schedule.for_training(data, args, 4, epoch=0).micro_batches(), data.fingerprint
    return time.process_time() - start


if __name__ == "__main__":
    seconds_to_prepare(100)  # warm-up
    small, large = seconds_to_prepare(2_000), seconds_to_prepare(20_000)
    print(f"2,000 rows: {small:.2f} s. 20,000 rows: {large:.2f} s. Ratio: {large / small:.1f}")
