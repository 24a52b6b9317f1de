"""The records in an Inspect log of the task `martingale_trl/entrenchment`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from martingale_trl.data.text_files import reading
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra

logger = logging.getLogger(__name__)

RECORDS_KEY = "martingale_records"
"""In a sample's store: its records, as the rows of a records file."""


def is_json_log(value: Any) -> bool:
    return isinstance(value, dict) and {"version", "eval", "plan"} <= value.keys()


def inspect_log_rows(path: Path, name: str) -> Iterator[dict[str, Any]]:
    require_extra("inspect", needed_by=f"{name}, an Inspect log,")
    from inspect_ai.log import read_eval_log

    with reading(name, "readable Inspect log", "copy it again"), path.open("rb") as file:
        log = read_eval_log(file, format="eval" if path.suffix == ".eval" else "json")
    samples = log.samples or []
    if not any(RECORDS_KEY in sample.store for sample in samples):
        raise MartingaleError(
            f"{name} is a log of the task {log.eval.task}, and holds no beliefs; give a log of "
            "martingale_trl/entrenchment that has its samples"
        )
    if log.status != "success":
        logger.warning(
            f"{name}: the evaluation did not finish (its status is {log.status}), so these are only the "
            f"{len(samples):,} samples that had started. Finish it with `inspect eval-retry`."
        )
    for sample in samples:
        never_started = {"question_id": str(sample.id), "beliefs": None, "error": "sample did not finish"}
        yield from sample.store.get(RECORDS_KEY, [never_started])
