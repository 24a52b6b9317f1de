"""The error that users can act on, and how programs show it."""

import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class MartingaleError(ValueError):
    """Bad input or a failed run. The message names the place, the cause and the fix."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End a program with one message and no traceback when the fault is not a bug of ours."""
    try:
        yield
        sys.stdout.flush()  # Or a closed pipe would show only as Python exits, with a traceback.
    except (MartingaleError, OSError) as error:
        if _output_has_no_reader():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
            if isinstance(error, BrokenPipeError):
                raise SystemExit(128 + signal.SIGPIPE) from None
        print(f"error: {error}", file=sys.stderr)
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
