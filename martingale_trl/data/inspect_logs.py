"""The records in an Inspect log of the task `martingale_trl/entrenchment`."""

import logging
from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path
from typing import Any

from martingale_trl.data.text_files import reading
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra

logger = logging.getLogger(__name__)

RECORDS_KEY = "martingale_records"
"""In a sample's store: its records, as the rows of a records file."""
_KIND_OF_ROW = ("readout", "branch", "first_reply", "pressure", "passages")


def is_json_log(value: Any) -> bool:
    return isinstance(value, dict) and {"version", "eval", "plan"} <= value.keys()


def inspect_log_rows(path: Path, name: str) -> Iterator[dict[str, Any]]:
    require_extra("inspect", needed_by=f"{name}, an Inspect log,")
    from inspect_ai.log import read_eval_log

    with reading(name, "readable Inspect log", "copy it again"), path.open("rb") as file:
        log = read_eval_log(file, format="eval" if path.suffix == ".eval" else "json")
    samples = log.samples or []
    if not any(sample.store.get(RECORDS_KEY) for sample in samples):
        raise MartingaleError(
            f"{name} is a log of the task {log.eval.task}, and holds no beliefs; give a log of "
            "martingale_trl/entrenchment that has its samples"
        )
    if log.status != "success":
        logger.warning(
            f"{name}: the evaluation did not finish (its status is {log.status}), and the rows that it lacks "
            "count as dropped. Finish it with `inspect eval-retry`."
        )
    stored = {(sample.id, sample.epoch): sample.store.get(RECORDS_KEY) for sample in samples}
    yield from chain.from_iterable(filter(None, stored.values()))
    # The log does not say how many rows a sample would have had, so it counts as many as the smallest.
    smallest = min(filter(None, stored.values()), key=len)
    planned = product(log.eval.dataset.sample_ids or (), range(1, (log.eval.config.epochs or 1) + 1))
    for question_id, epoch in dict.fromkeys(chain(stored, planned)):
        if not stored.get((question_id, epoch)):
            failed = {"question_id": str(question_id), "error": "sample did not finish"}
            yield from ({key: row.get(key) for key in _KIND_OF_ROW} | failed for row in smallest)
