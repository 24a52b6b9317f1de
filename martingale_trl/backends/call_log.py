"""Every answer on disk as it arrives, so that a job run again repeats no finished call."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from martingale_trl.backends.backend import Answer, Backend, Request, SamplingSettings, check_backend
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.errors import MartingaleError, refuse_newer_format

logger = logging.getLogger(__name__)

_Ask = Callable[[Sequence[Request]], Iterator[tuple[int, Answer]]]

_FORMAT_VERSION = 1
_OPTIONAL = ("next_token_ids", "unlisted")
# A few prompts may fail every time. More than that is an outage, and asking again would mend it.
_MOST_UNANSWERED_SHARE = 0.02


class CallLog:
    """An append-only JSON Lines file of answers, open in one process at a time. Use it in a `with`.

    `stops_at_outage` is for work that is never asked again, in which an outage would stay as dropped rows.
    """

    def __init__(self, path: str | os.PathLike[str], *, stops_at_outage: bool = False) -> None:
        self.path, self.stops_at_outage = Path(path), stops_at_outage
        self._answers: dict[str, Answer] = {}
        self._settings: dict[str, dict[str, Any]] = {}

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
        self._close()

    @property
    def roles(self) -> list[str]:
        """Those that have answered."""
        return list(self._settings)

    def caller(self, role: str, settings: dict[str, Any]) -> "Caller":
        """The calls of one role, such as the policy or the judge. Refuses settings that have changed."""
        settings = json.loads(json.dumps(settings))
        before = self._settings.get(role, settings)
        changed = [
            f"{name} was {_short(before.get(name))} and is now {_short(settings.get(name))}"
            for name in before | settings
            if before.get(name) != settings.get(name)
        ]
        if changed:
            keep = " To keep the traces and change their reader, use `martingale reread`." * (
                role != "policy"
            )
            raise MartingaleError(
                f"{self.path} holds answers from other {role} settings: {'; '.join(changed)}. "
                "Restore them, choose another output, or delete that file and its output to start again."
                f"{keep}"
            )
        return Caller(self, role, settings)

    def find(self, key: str) -> Answer | None:
        return self._answers.get(key)

    def add(self, key: str, answer: Answer, role: str, settings: dict[str, Any]) -> None:
        # Settings bind from a role's first answer on, so a mistyped judge can be put right at no cost.
        if role not in self._settings:
            self._append({"role": role, "settings": settings})
            self._settings[role] = settings
        stored = {name: value for name, value in asdict(answer).items() if value or name not in _OPTIONAL}
        self._append({"key": key, "role": role, "answer": stored})
        self._answers[key] = answer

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
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # the write that a kill or a full disk interrupted
                self._file.truncate(self._file.tell() - len(line))
                break
            try:
                entry = json.loads(line)
                refuse_newer_format(self.path, entry["format_version"], _FORMAT_VERSION)
                if "settings" in entry:
                    self._settings[entry["role"]] = entry["settings"]
                else:
                    self._answers[entry["key"]] = Answer(**entry["answer"])
            except MartingaleError:
                raise
            except (ValueError, KeyError, TypeError):
                raise MartingaleError(
                    f"{self.path}, line {number}: not a stored call. Delete the line to have it made again."
                ) from None


@dataclass(frozen=True)
class Caller:
    """Gives answers in the requests' order. With a log, it asks the backend only for what that lacks."""

    log: CallLog | None = None
    role: str = "policy"
    settings: dict[str, Any] = field(default_factory=dict)
    rows: int | None = None
    """How many rows the requests serve, where a row needs several and one failure loses it."""
    shows_progress: bool = True

    def generate(
        self, backend: Backend, requests: Sequence[Request], settings: SamplingSettings
    ) -> list[Answer]:
        how = asdict(settings) | {"max_new_tokens": settings.token_limit}
        return self._answer(backend, requests, how, lambda missing: backend.generate(missing, settings))

    def next_tokens(self, backend: Backend, requests: Sequence[Request]) -> list[Answer]:
        return self._answer(backend, requests, "next_tokens", backend.next_tokens)

    def _answer(self, backend: Backend, requests: Sequence[Request], how: Any, ask: _Ask) -> list[Answer]:
        log = self.log
        kind = [backend.identity(), how] if log and requests else None
        keys = [fingerprint([kind, *request.content()]) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        answers = {key: answer for key in distinct if log and (answer := log.find(key))}
        missing = [key for key in distinct if key not in answers]
        tokens_in = tokens_out = 0
        if missing:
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
                    answers[missing[index]] = answer
                    # Asking again with too long a prompt is free, and the context may have grown by then.
                    if log and not (answer.retryable or (answer.error or "").startswith("context too long")):
                        log.add(missing[index], answer, self.role, self.settings)
                    tokens_in += answer.prompt_tokens or 0
                    tokens_out += answer.completion_tokens or 0
                    progress.set_postfix_str(f"tokens in {tokens_in:,}, out {tokens_out:,}", refresh=False)
                    progress.update()
        logger.log(
            logging.INFO if log and requests and self.shows_progress else logging.DEBUG,
            f"{self.role}: {len(missing):,} calls made ({tokens_in:,} tokens in, {tokens_out:,} out), "
            f"{len(distinct) - len(missing):,} found on disk",
        )
        in_order = [answers[key] for key in keys]
        if log and log.stops_at_outage:
            _refuse_outage(backend, in_order, self.rows or len(requests))
        return in_order


def _refuse_outage(backend: Backend, answers: Sequence[Answer], rows: int) -> None:
    errors = [answer.error for answer in answers if answer.retryable]
    if errors:
        check_backend(backend)  # A server that died at the last few calls.
    if len(errors) > _MOST_UNANSWERED_SHARE * rows:
        raise MartingaleError(
            f"{len(errors)} calls got no answer ({errors[-1]}). Check the server, then run again: "
            "finished calls are kept."
        )


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:67]}..."
