"""A call log for work that is never asked again, in which an outage would stay as dropped rows."""

from collections.abc import Sequence
from typing import Any

from martingale_trl.errors import MartingaleError
from martingale_trl.sampling.backend import Answer, Backend, Request, SamplingSettings
from martingale_trl.sampling.call_log import Caller, CallLog

_MOST_UNANSWERED_SHARE = 0.02


class StrictCallLog(CallLog):
    """Its callers stop the job when a service leaves much of a batch unanswered."""

    def caller(self, role: str, settings: dict[str, Any]) -> Caller:
        super().caller(role, settings)  # Refuses changed settings.
        return _StrictCaller(self, role, settings)


class _StrictCaller(Caller):
    def generate(
        self, backend: Backend, requests: Sequence[Request], settings: SamplingSettings
    ) -> list[Answer]:
        return _refuse_outage(super().generate(backend, requests, settings))

    def next_tokens(self, backend: Backend, requests: Sequence[Request]) -> list[Answer]:
        return _refuse_outage(super().next_tokens(backend, requests))


def _refuse_outage(answers: list[Answer]) -> list[Answer]:
    # A few prompts may fail every time. More than that is an outage, and asking again would mend it.
    errors = [answer.error for answer in answers if answer.retryable]
    if len(errors) > _MOST_UNANSWERED_SHARE * len(answers):
        raise MartingaleError(
            f"{len(errors)} calls got no answer ({errors[-1]}). Check the server, then run again: "
            "finished calls are kept."
        )
    return answers
