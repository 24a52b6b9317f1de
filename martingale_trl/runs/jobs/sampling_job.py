"""A sampling stage's work, done in a child process that keeps its models from one job to the next."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from martingale_trl.backends.backend import Backend, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.call_log import CallLog
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.record_files import write_records
from martingale_trl.data.records import Question, Record
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.prompts import PromptTemplate
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.runs.jobs.children import process_usage
from martingale_trl.runs.run_config import ModelRunConfig
from martingale_trl.runs.storage.folder import RECORDS, SERVED_LOGPROBS

_SERVED_LOGPROB_ROWS = 24
_loaded: dict[str, Any] = {}


@dataclass(frozen=True)
class SamplingJob:
    questions: list[Question]
    samples_per_question: int
    settings: SamplingSettings
    template: PromptTemplate
    policy: BackendConfig
    readout: str
    reading: ReadoutSettings
    judge: BackendConfig | None
    is_for_training: bool = False

    @classmethod
    def evaluating(
        cls,
        config: ModelRunConfig,
        questions: Sequence[Question],
        template: PromptTemplate,
        policy: BackendConfig,
    ) -> Self:
        samples, settings = config.evaluation.samples_per_question, config.evaluation_settings()
        reading = config.readout, config.readout_settings(), config.judge
        return cls(list(questions), samples, settings, template, policy, *reading)


def sample(job: SamplingJob, folder: Path, calls: Path) -> dict[str, Any]:
    """Write the records to `folder`, also if none is readable. Answers are logged in `calls`."""
    policy = _AtAnyAddress(load_backend(job.policy))
    judge = load_backend(job.judge) if job.judge else None
    with CallLog(calls / f"{RECORDS}.calls", stops_at_outage=True) as log:
        records = elicit(
            job.questions,
            policy,
            build_readout(job.readout, job.reading, judge, policy),
            template=job.template,
            settings=job.settings,
            samples_per_question=job.samples_per_question,
            log=log,
        )
    write_records(folder / RECORDS, records)
    if job.is_for_training and job.policy.base_url:
        _write_served_logprobs(job.policy, records, folder)
    return {"rows": len(records), **process_usage()}


def load_backend(config: BackendConfig, loaded: dict[str, Any] = _loaded) -> Any:
    """Backends that differ only in their adapter share one model, which `loaded` keeps."""
    key = fingerprint(asdict(replace(config, adapter=None)))
    if hasattr(loaded.get(key), "with_adapter"):
        return loaded[key].with_adapter(config.adapter)
    loaded[key] = config.build()
    return loaded[key]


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


def _write_served_logprobs(config: BackendConfig, records: Sequence[Record], folder: Path) -> None:
    spread = records[:: max(len(records) // _SERVED_LOGPROB_ROWS, 1)][:_SERVED_LOGPROB_ROWS]
    if found := load_backend(config).sample_with_logprobs(spread):
        write_records(folder / SERVED_LOGPROBS, found)


class _AtAnyAddress:
    """The policy's server may come back elsewhere, and its logged calls still count."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def identity(self) -> dict[str, Any]:
        return {name: value for name, value in self._backend.identity().items() if name != "base_url"}
