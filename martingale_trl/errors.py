"""The error that users can act on, and how programs show it."""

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
    except (MartingaleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
