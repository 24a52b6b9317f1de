"""Every answer on disk as it arrives, so that a job run again repeats no finished call."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from martingale_trl.backends.backend import Answer, Backend, Request, SamplingSettings, check_backend
from martingale_trl.data.fingerprints import (
    as_first_released,
    changed_settings,
    fingerprint,
    source_fingerprint,
)
from martingale_trl.errors import MartingaleError, refuse_newer_format

logger = logging.getLogger(__name__)

_Ask = Callable[[Sequence[Request]], Iterator[tuple[int, Answer]]]

# Version 1, of releases 0.1.0 and 0.2.0, has shorter fingerprints of models in its settings and keys.
_FORMAT_VERSION = 2
_OPTIONAL = ("next_token_ids", "unlisted")
# A few prompts may fail every time. More than that is an outage, and asking again would mend it.
_MOST_UNANSWERED_SHARE = 0.02


class StoredSettings(NamedTuple):
    format_version: int
    settings: dict[str, Any]


def first_settings(path: str | os.PathLike[str], role: str = "policy") -> StoredSettings | None:
    """What a role's calls in this log began with, if it has made any. It only reads the file."""
    if not Path(path).is_file():
        return None
    with Path(path).open("rb") as file:
        entries = _entries(file, Path(path))
        return next(
            (each for name, _, each in entries if name == role and isinstance(each, StoredSettings)), None
        )


class CallLog:
    """An append-only JSON Lines file of answers, open in one process at a time. Use it in a `with`.

    `stops_at_outage` is for work that is never asked again, in which an outage would stay as dropped rows.
    """

    def __init__(self, path: str | os.PathLike[str], *, stops_at_outage: bool = False) -> None:
        self.path, self.stops_at_outage = Path(path), stops_at_outage
        self._answers: dict[str, Answer] = {}
        self._settings: dict[str, StoredSettings] = {}
        self._has_first_format = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(f"{self.path}.lock", timeout=0))
            except Timeout:
                raise MartingaleError(
                    f"{self.path}: another process is writing it. Wait for it, or choose another output."
                ) from None
            self._file = stack.enter_context(self.path.open("a+b"))
            self._load()
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._close()

    @property
    def roles(self) -> list[str]:
        """Those that have answered."""
        return list(self._settings)

    def caller(self, role: str, settings: dict[str, Any]) -> "Caller":
        """The calls of one role, such as the policy or the judge. Refuses settings that have changed."""
        settings = json.loads(json.dumps(settings))
        changed = (
            changed_settings(_upgraded(self._settings[role], settings), settings)
            if role in self.roles
            else []
        )
        if changed:
            advice = "Restore them, choose another output, or delete that file and its output to start again."
            if role != "policy":
                advice += " To keep the traces and change their reader, use `martingale reread`."
            raise MartingaleError(
                f"{self.path} holds answers from other {role} settings: {'; '.join(changed)}. {advice}"
            )
        return Caller(self, role, settings)

    def find(self, kind: Any, request: Request) -> Answer | None:
        """`kind` is the backend's identity and how it was asked."""
        answer = self._answers.get(_key(kind, request))
        if answer is None and self._has_first_format:
            return self._answers.get(_key(as_first_released(kind), request))
        return answer

    def add(self, key: str, answer: Answer, role: str, settings: dict[str, Any]) -> Answer:
        """Returns the answer that counts, which is another thread's if that came first."""
        with self._lock:
            # Settings bind from a role's first answer on, so a mistyped judge can be put right at no cost.
            if self._settings.get(role) != (current := StoredSettings(_FORMAT_VERSION, settings)):
                self._append({"role": role, "settings": settings})
                self._settings[role] = current
            if key not in self._answers:
                stored = {name: x for name, x in asdict(answer).items() if x or name not in _OPTIONAL}
                self._append({"key": key, "role": role, "answer": stored})
                self._answers[key] = answer
            return self._answers[key]

    def _append(self, entry: dict[str, Any]) -> None:
        line = json.dumps({"format_version": _FORMAT_VERSION, **entry}).encode() + b"\n"
        try:
            while line:
                line = line[os.write(self._file.fileno(), line) :]
        except OSError as error:
            raise MartingaleError(
                f"cannot write {self.path}: {error.strerror}. Make room, then run again: "
                "finished calls are kept."
            ) from None

    def _load(self) -> None:
        self._file.seek(0)
        whole_bytes = 0
        for role_or_key, size, stored in _entries(self._file, self.path):
            whole_bytes += size
            if isinstance(stored, StoredSettings):
                self._settings[role_or_key] = stored
                self._has_first_format |= stored.format_version == 1
            else:
                self._answers[role_or_key] = stored
        if self._file.tell() > whole_bytes:
            self._file.truncate(whole_bytes)


def _entries(lines: Iterable[bytes], path: Path) -> Iterator[tuple[str, int, StoredSettings | Answer]]:
    """For each line, its role or key, its length, and the role's settings or the key's answer."""
    for number, line in enumerate(lines, 1):
        if not line.endswith(b"\n"):  # the write that a kill or a full disk interrupted
            return
        try:
            entry = json.loads(line)
            refuse_newer_format(path, entry["format_version"], _FORMAT_VERSION)
            if "settings" in entry:
                yield entry["role"], len(line), StoredSettings(entry["format_version"], entry["settings"])
            else:
                yield entry["key"], len(line), Answer(**entry["answer"])
        except MartingaleError:
            raise
        except (ValueError, KeyError, TypeError):
            raise MartingaleError(
                f"{path}, line {number}: not a stored call. Delete the line to have it made again."
            ) from None


def _upgraded(stored: StoredSettings, now: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored `brief` in place of a brief trace's real limit. That limit is still in the keys."""
    settings = dict(stored.settings)
    if stored.format_version == 1 and "brief" not in now and settings.pop("brief", False):
        settings["max_new_tokens"] = now.get("max_new_tokens")
    return settings


def _key(kind: Any, request: Request) -> str:
    return fingerprint([kind, *request.content()])


class _ModelInUse:
    """A backend as a job first met it."""

    def __init__(self, backend: Backend, is_logged: bool) -> None:
        self._backend = backend  # Held, so that no other object takes its id.
        self._adapter = getattr(backend, "adapter", None)
        self._adapter_version = self._adapter and source_fingerprint(self._adapter)
        self.identity = backend.identity() if is_logged else None

    def require_same_adapter(self) -> None:
        if self._adapter and source_fingerprint(self._adapter) != self._adapter_version:
            raise MartingaleError(
                f"{self._adapter} was saved again during the measurement, whose rows would mix two models. "
                "Measure a checkpoint or a copy that nothing writes to."
            )


@dataclass
class _Job:
    """What a caller shares with its copies, on any thread."""

    models: dict[int, _ModelInUse] = field(default_factory=dict)
    unanswered: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Caller:
    """The calls of one job, in which no model may change. Any number of threads may use it.

    It gives answers in the requests' order. With a log, it asks the backend only for what that lacks.
    """

    log: CallLog | None = None
    role: str = "policy"
    settings: dict[str, Any] = field(default_factory=dict)
    rows: int | None = None
    """How many rows the job has, where a row needs several requests and one failure loses it."""
    shows_progress: bool = True
    job: _Job = field(default_factory=_Job, repr=False, compare=False)

    def generate(
        self, backend: Backend, requests: Sequence[Request], settings: SamplingSettings
    ) -> list[Answer]:
        how = asdict(settings) | {"max_new_tokens": settings.token_limit}
        return self._answer(backend, requests, how, lambda missing: backend.generate(missing, settings))

    def next_tokens(self, backend: Backend, requests: Sequence[Request]) -> list[Answer]:
        return self._answer(backend, requests, "next_tokens", backend.next_tokens)

    def _answer(self, backend: Backend, requests: Sequence[Request], how: Any, ask: _Ask) -> list[Answer]:
        if not requests:
            return []
        log, model = self.log, self._model(backend)
        kind = [model.identity, how]
        keys = [_key(kind, request) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        answers = {key: answer for key, each in distinct.items() if log and (answer := log.find(kind, each))}
        missing = [key for key in distinct if key not in answers]
        tokens_in = tokens_out = 0
        if missing:
            model.require_same_adapter()
            with (
                tqdm(
                    desc=self.role,
                    total=len(distinct),
                    initial=len(answers),
                    unit="call",
                    disable=not self.shows_progress,
                ) as progress,
                closing(ask([distinct[key] for key in missing])) as arriving,  # type: ignore[type-var]
            ):
                for index, answer in arriving:
                    model.require_same_adapter()
                    answers[missing[index]] = self._stored(missing[index], answer)
                    tokens_in += answer.prompt_tokens or 0
                    tokens_out += answer.completion_tokens or 0
                    progress.set_postfix_str(f"tokens in {tokens_in:,}, out {tokens_out:,}", refresh=False)
                    progress.update()
        logger.log(
            logging.INFO if log and self.shows_progress else logging.DEBUG,
            f"{self.role}: {len(missing):,} calls made ({tokens_in:,} tokens in, {tokens_out:,} out), "
            f"{len(distinct) - len(missing):,} found on disk",
        )
        in_order = [answers[key] for key in keys]
        if log and log.stops_at_outage:
            self._refuse_outage(backend, in_order)
        return in_order

    def _model(self, backend: Backend) -> _ModelInUse:
        with self.job.lock:
            if id(backend) not in self.job.models:
                self.job.models[id(backend)] = _ModelInUse(backend, is_logged=self.log is not None)
            return self.job.models[id(backend)]

    def _stored(self, key: str, answer: Answer) -> Answer:
        # Asking again with too long a prompt is free, and the context may have grown by then.
        if self.log is None or answer.retryable or (answer.error or "").startswith("context too long"):
            return answer
        return self.log.add(key, answer, self.role, self.settings)

    def _refuse_outage(self, backend: Backend, answers: Sequence[Answer]) -> None:
        if not (errors := [answer.error for answer in answers if answer.retryable]):
            return
        check_backend(backend)  # A server that died at the last few calls.
        with self.job.lock:
            self.job.unanswered += len(errors)
        unanswered, rows = (self.job.unanswered, self.rows) if self.rows else (len(errors), len(answers))
        if unanswered > _MOST_UNANSWERED_SHARE * rows:
            raise MartingaleError(
                f"{unanswered} calls got no answer ({errors[-1]}). Check the server, then run again: "
                "finished calls are kept."
            )
