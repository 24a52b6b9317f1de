"""The questions that ship with the package. `scripts/build_questions.py` writes them."""

import json
from pathlib import Path

from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError

PREFIX = "builtin:"
CHAT_PARTS = ("chat_train", "chat_validation", "chat_test")
PARTS = ("train", "validation", "test", "evidence_train", "evidence_test", *CHAT_PARTS)


def builtin_questions(part: str = "test") -> list[Question]:
    """One part, in its fixed order. Its first N questions are a fair sample of it, for any N."""
    rows = map(json.loads, part_file(part).read_text(encoding="utf-8").splitlines())
    return [Question(text=row.pop("question"), **row) for row in rows]


def part_file(part: str, split: str | None = None) -> Path:
    if split is not None:  # A plain file passes for a `train` split, and `test` must not.
        raise MartingaleError(f"{PREFIX}{part} already names a part, so leave out the split {split!r}")
    if part not in PARTS:
        raise MartingaleError(
            f"the built-in questions have no part {part!r}; choose one of {', '.join(PARTS)}, "
            f"as in {PREFIX}test"
        )
    return Path(__file__).with_name("builtin_questions") / f"{part}.jsonl"
