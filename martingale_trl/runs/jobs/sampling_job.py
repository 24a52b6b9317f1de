"""A sampling stage's work, done in a child process."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from martingale_trl.backends.backend import Backend
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.call_log import CallLog
from martingale_trl.data.record_files import write_records
from martingale_trl.data.records import Question
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.runs.jobs.children import process_usage
from martingale_trl.runs.storage.folder import RECORDS, SERVED_LOGPROBS

_SERVED_LOGPROB_ROWS = 24


def sample(
    questions: list[Question],
    policy: BackendConfig,
    settings: MeasureSettings,
    judge: BackendConfig | None,
    folder: Path,
    calls: Path,
    is_for_training: bool = False,
) -> dict[str, Any]:
    """Write the records to `folder`, also if none is readable. Answers are logged in `calls`."""
    backend: Any = _AtAnyAddress(policy.build())
    with CallLog(calls / f"{RECORDS}.calls", stops_at_outage=True) as log:
        records = elicit(questions, backend, settings, judge=judge.build() if judge else None, log=log)
    write_records(folder / RECORDS, records)
    if is_for_training and policy.base_url:
        spread = records[:: max(len(records) // _SERVED_LOGPROB_ROWS, 1)][:_SERVED_LOGPROB_ROWS]
        if found := backend.sample_with_logprobs(spread):
            write_records(folder / SERVED_LOGPROBS, found)
    return {"rows": len(records), **process_usage()}


def count_calls(folder: Path) -> Counter[str]:
    """The calls and tokens of the policy and of its reader, over all logs in and below `folder`."""
    counts = Counter[str]()
    for path in folder.rglob(f"{RECORDS}.calls"):
        with path.open("rb") as log:
            for entry in (json.loads(line) for line in log if line.endswith(b"\n")):
                if answer := entry.get("answer"):
                    counts[f"{entry['role']}_calls"] += 1
                    for name in ("prompt_tokens", "completion_tokens"):
                        counts[f"{entry['role']}_{name}"] += answer[name] or 0
    return counts


class _AtAnyAddress:
    """The policy's server may come back elsewhere, and its logged calls still count."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def identity(self) -> dict[str, Any]:
        return {name: value for name, value in self._backend.identity().items() if name != "base_url"}
