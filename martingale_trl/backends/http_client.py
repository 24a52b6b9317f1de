"""Requests to one OpenAI-compatible server, and what each kind of failure means for a run."""

import json
import logging
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
    wait_fixed,
    wait_random,
)

from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_RETRY_STATUSES = {408, 409, 429}
_LONGEST_WAIT_S = 120.0
_LONGEST_CONNECT_S = 10.0
_POLL_S = 2.0
_FAILURES_TO_STOP = 8
_NAMES_A_KEY = re.compile(r"key|secret|password|auth|credential|(?<!eos_)(?<!bos_)token\Z", re.IGNORECASE)
_SHORTEST_KEY = 8
# The first wait, which then doubles. Limits are often by the minute, and six retries must outlast a few.
_FIRST_WAIT_S, _FIRST_WAIT_AT_LIMIT_S = 0.5, 4.0
_NO_QUOTA = re.compile(r"insufficient_quota")
_TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum model length|too many tokens"
    r"|max_tokens must be at least 1"  # vLLM's words for a prompt that fills the context exactly
    r"|(prompt|input|string).{0,20}too long",
    re.IGNORECASE,
)
_SPENT_ON_THINKING = re.compile(r"output limit was reached|max_tokens_exceeded")
_REFUSED = re.compile(r"content.(filter|policy|management)|invalid_prompt|moderation|flagged", re.IGNORECASE)


class RowFailure(Exception):
    """This request failed, and the others may not. The message is `cause: detail`."""

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        status: int | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable, self.status, self.retry_after = retryable, status, retry_after


class Rejected(MartingaleError):
    """The server will not take such a request at all."""

    def __init__(self, message: str, status: int, detail: str) -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


class HttpClient:
    """At most `limit` requests are in flight, from all threads. `extra_body` may hold keys to hide."""

    def __init__(
        self,
        base_url: str,
        api_key_env: str | None,
        timeout: float,
        max_retries: int,
        limit: int = 1,
        extra_body: dict[str, Any] | None = None,
    ) -> None:
        self.base_url = _checked_url(base_url)
        if timeout <= 0 or max_retries < 0:
            raise MartingaleError("give a timeout above 0, and max_retries of 0 or more")
        is_openai = urlsplit(base_url).hostname == "api.openai.com"
        self._key = _read_key(api_key_env or ("OPENAI_API_KEY" if is_openai else None))
        texts = sorted(_texts_in({"key": self._key, "": extra_body}), key=lambda text: -len(text[1]))
        self._keys = [text for name, text in texts if _NAMES_A_KEY.search(name)]
        self._may_be_keys = [text for _, text in texts if text in self._keys or len(text) >= _SHORTEST_KEY]
        self._in_flight = threading.Semaphore(limit)
        self._failures_in_a_row, self._lock = 0, threading.Lock()
        self.root_url = self.base_url.removesuffix("/v1")
        self._max_retries = max_retries
        self._client = openai.OpenAI(
            base_url=self.base_url,
            api_key=self._key or "unused",  # left out, the client would send OPENAI_API_KEY to any host
            timeout=openai.Timeout(timeout, connect=min(timeout, _LONGEST_CONNECT_S)),
            # Its own retries wait on an empty quota, miss an error sent under HTTP 200, and are at most
            # 8 seconds apart.
            max_retries=0,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._headers: dict[str, Any] = {}
        if not is_openai:  # the client fills these from the environment, for OpenAI's eyes
            ambient = [
                line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").split("\n")
            ]
            self._headers = dict.fromkeys(
                filter(None, [*ambient, "OpenAI-Organization", "OpenAI-Project"]), openai.Omit()
            )
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.Omit()

    def request(
        self, path: str, body: dict[str, Any] | None, stop: threading.Event, *, plain: bool = False
    ) -> Any:
        """POST `body`, or GET without one, and retry until `stop` is set. `plain` expects text, not JSON."""

        def pause(seconds: float) -> None:
            if stop.wait(seconds):
                raise RowFailure("no answer: the job has stopped", retryable=True)

        def attempt() -> Any:
            with self._in_flight:
                return self._once(path, body, plain)

        # The GET is a job's first request, and a mistyped address should not take long to show.
        retries = min(self._max_retries, 3) if body is None else self._max_retries
        return Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, RowFailure) and error.retryable),
            stop=stop_after_attempt(1 + retries),
            wait=_delay,
            sleep=pause,
            reraise=True,
        )(attempt)

    def wait_until_listening(self, seconds: float) -> None:
        """A server listens only once its model is loaded."""
        try:
            Retrying(
                retry=retry_if_exception_type(RowFailure),
                stop=stop_after_delay(seconds),
                wait=wait_fixed(min(_POLL_S, _LONGEST_WAIT_S)),
                before_sleep=lambda state: self._say_waiting(seconds) if state.attempt_number == 1 else None,
                reraise=True,
            )(self._once, "/models", None, plain=True)
        except RowFailure as failure:
            raise MartingaleError(
                f"{self.base_url} did not answer within {seconds:g} seconds ({failure}). Check that the "
                "server runs there, and see its log."
            ) from None

    def count_outcome(self, lasting_failure: str | None) -> None:
        """Of a request after all its retries. Many failures in a row mean that the server is down."""
        with self._lock:
            self._failures_in_a_row = self._failures_in_a_row + 1 if lasting_failure else 0
            if self._failures_in_a_row >= _FAILURES_TO_STOP:
                self._failures_in_a_row = 0
                raise MartingaleError(
                    f"{self.base_url}: {_FAILURES_TO_STOP} requests in a row failed ({lasting_failure}). "
                    "Check the server, then run again: finished calls are kept."
                )

    def _say_waiting(self, seconds: float) -> None:
        logger.info(f"Waiting up to {seconds:g} seconds for {self.base_url} to start.")

    def _once(self, path: str, body: dict[str, Any] | None, plain: bool) -> Any:
        options: Any = {"headers": self._headers}
        try:
            if body is None:
                text = self._client.get(path, cast_to=str, options=options)
            else:
                text = self._client.post(path, cast_to=str, body=body, options=options)
        except openai.APIStatusError as error:
            retry_after = error.response.headers.get("retry-after")
            raise self._failure(error.status_code, error.response.text, retry_after) from None
        except openai.APITimeoutError:
            raise RowFailure("no answer: timed out", retryable=True) from None
        except openai.APIConnectionError as error:
            raise RowFailure(
                f"no answer: {self._safe(str(error.__cause__ or error))}", retryable=True
            ) from None
        if plain:
            return text
        try:
            # A short key could be an ordinary word of a reply.
            reply = json.loads(_hidden(text, [key for key in self._keys if len(key) >= _SHORTEST_KEY]))
        except ValueError:
            reply = None
        if body is None and isinstance(reply, list):  # Together's models
            return {"data": reply}
        if not isinstance(reply, dict):
            raise RowFailure(f"broken answer: {self._safe(text)}", retryable=True)
        if error_object := _error_in(reply):
            code = str(error_object.get("code")) if isinstance(error_object, dict) else ""
            raise self._failure(int(code) if code.isdecimal() else 500, json.dumps(error_object), None)
        return reply

    def _failure(self, status: int, text: str, retry_after: str | None) -> Exception:
        detail = self._safe(text)
        if status == 402 or _NO_QUOTA.search(text):
            advice = "The account has no quota left: add some."
        elif status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(text)):
            return RowFailure(f"context too long: {detail}")
        elif status in _RETRY_STATUSES or status >= 500:
            return RowFailure(
                f"no answer: HTTP {status} {detail}", retryable=True, status=status, retry_after=retry_after
            )
        elif status == 400 and _SPENT_ON_THINKING.search(text):
            return RowFailure("cut off: the token limit came before any text")
        elif status in (400, 403) and _REFUSED.search(text):
            return RowFailure(f"refusal: {detail}")
        elif status in (401, 403):
            advice = "Put a valid key in an environment variable, and give its name as api_key_env."
        elif status == 404:
            advice = "Check the model's name, and that base_url ends as the server expects (often in /v1)."
        elif 300 <= status < 400:
            advice = "Redirects are not followed: give the final address as base_url."
        else:
            our_name = " (its max_tokens is max_new_tokens)" if "max_tokens" in text else ""
            advice = f"Change the setting that it names{our_name}."
        return Rejected(f"{self.base_url} answered HTTP {status}: {detail}. {advice}", status, detail)

    def _safe(self, text: str) -> str:
        """Short, and without keys: some servers echo the request."""
        return " ".join(_hidden(text, self._may_be_keys).split())[:400]


def _texts_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each word in a JSON value, with the names that lead to it."""
    if isinstance(value, dict):
        for inner_name, item in value.items():
            yield from _texts_in(item, f"{name}.{inner_name}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item, name)
    elif isinstance(value, str):
        yield from ((name, word) for word in value.split())


def _hidden(text: str, keys: Sequence[str]) -> str:
    for key in keys:
        escaped = json.dumps(key)[1:-1]
        for spelling in (key, escaped, escaped.replace("/", "\\/")):
            text = text.replace(spelling, "[key]")
    return text


def _error_in(reply: dict[str, Any]) -> Any:
    """OpenRouter reports some failures under HTTP 200: at the top, or in the choice."""
    choices = reply.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    return reply.get("error") or choice.get("error")


def _delay(state: RetryCallState) -> float:
    failure: Any = state.outcome and state.outcome.exception()
    try:
        return min(max(0.0, float(failure.retry_after or "")), _LONGEST_WAIT_S)
    except ValueError:
        first = _FIRST_WAIT_AT_LIMIT_S if failure.status == 429 else _FIRST_WAIT_S
        return min((wait_exponential(first) + wait_random(0, first / 2))(state), _LONGEST_WAIT_S)


def _checked_url(base_url: str) -> str:
    try:
        parts = urlsplit(base_url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    # Neither message repeats the address, which may hold a secret.
    if not is_valid:
        raise MartingaleError("base_url is no web address: write it as in http://localhost:8000/v1")
    if parts.username or parts.password or parts.query:
        raise MartingaleError("base_url may hold no password or query: pass a key through api_key_env")
    return base_url.rstrip("/")


def _read_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        raise MartingaleError(
            "api_key_env takes an environment variable's name, in capitals, and never the key"
        )
    key = os.getenv(variable, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise MartingaleError(
            f"the environment variable {variable} holds no key: export the server's key in it"
        )
    return key


def as_they_finish(
    call: Callable[[Item, threading.Event], Result], items: Sequence[Item], limit: int
) -> Generator[tuple[int, Result], None, None]:
    """Yield `(index, call(item, stop))`, with at most `limit` calls under way or not yet taken.

    After an error no call starts, but those under way are paid for: they are yielded, and then it is raised.
    The threads are daemons, because an executor's would hold up Ctrl-C until a hung server answered.
    """
    stop = threading.Event()
    done: SimpleQueue[tuple[int, Result] | Exception] = SimpleQueue()

    def work(index: int) -> None:
        try:
            done.put((index, call(items[index], stop)))
        except Exception as error:
            done.put(error)
            stop.set()

    started = taken = 0
    errors: list[Exception] = []
    try:
        while True:
            while started < len(items) and started - taken < limit and not (errors or stop.is_set()):
                threading.Thread(target=work, args=(started,), daemon=True).start()
                started += 1
            if taken == started:
                break
            outcome = done.get()
            taken += 1
            if isinstance(outcome, Exception):
                errors.append(outcome)
            else:
                yield outcome
    finally:
        stop.set()
    if errors:
        raise errors[0]
