"""The error that users can act on, and how programs show it."""

import logging
import os
import re
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# By the words, since torch raises a plain RuntimeError for all but the CUDA allocator.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(not|'t) allocate memory|not enough memory|bad_alloc|STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
# Likewise: safetensors, tokenizers and torch each report a failed write with an error of their own.
_DISK_IS_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|File too large|unexpected pos \d+ vs|file write failed"
)


class MartingaleError(ValueError):
    """Bad input or a failed run. The message names the place, the cause and the fix."""


def refuse_newer_format(place: object, version: int, newest: int) -> None:
    if version > newest:
        raise MartingaleError(f"{place} is from a newer martingale-trl. Upgrade to use it.")


@contextmanager
def naming(place: str | None) -> Iterator[None]:
    """Put `place`, if there is one, before the message of a `MartingaleError` from the block."""
    try:
        yield
    except MartingaleError as error:
        raise MartingaleError(f"{place}: {error}" if place else error) from None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def message_for(error: BaseException) -> str | None:
    """What to tell a user, or None for a bug of ours, which needs its traceback."""
    if isinstance(error, MartingaleError):
        return str(error)
    if _DISK_IS_FULL.search(str(error)):
        detail = " ".join(str(error).split())[:300]
        return (
            f"a file could not be written, as the disk is full or a limit is reached ({detail}). Free some "
            "space and run again; a training goes on with --resume_from_checkpoint true."
        )
    if is_out_of_memory(error):
        detail = " ".join(str(error).split())[:300] or type(error).__name__
        return (
            f"memory ran out ({detail}). Use a smaller batch (batch_size, per_device_train_batch_size), "
            "fewer tokens (max_new_tokens, max_length), or a smaller or quantized model. For training, "
            "`martingale plan` says what fits."
        )
    return str(error) if isinstance(error, OSError) else None


def show_our_messages() -> None:
    """For our own programs. The library leaves logging to its caller."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("martingale_trl").setLevel(logging.INFO)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End a program with one message and no traceback when the fault is not a bug of ours."""
    try:
        yield
        sys.stdout.flush()  # Or a closed pipe would show only as Python exits, with a traceback.
    except Exception as error:
        if (message := message_for(error)) is None:
            raise
        if _output_has_no_reader():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
            if isinstance(error, BrokenPipeError):
                raise SystemExit(128 + signal.SIGPIPE) from None
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None


def _output_has_no_reader() -> bool:
    """As after `| head`. Any other broken pipe, such as a server's, is a fault to report."""
    if not hasattr(select, "poll"):  # Windows
        return False
    output = select.poll()
    output.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in output.poll(0))
