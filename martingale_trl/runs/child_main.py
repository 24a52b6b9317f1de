"""What each process of a `Child` runs: it answers calls until the parent hangs up."""

import logging
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Client

from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.runs.folder import explained


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("martingale_trl").setLevel(logging.INFO)
    keep_freed_memory()
    # A scheduler's variables can reach a plain child too, which is no rank of anything.
    is_launched = sys.argv[1] == "launched"
    place = (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))) if is_launched else (0, 1)
    # After a failure too it waits to be ended: were it to exit, the launcher would print a traceback.
    with Client(sys.argv[-1]) as parent, suppress(EOFError, ConnectionError):
        while True:
            function, args = parent.recv()
            try:
                parent.send((*place, pkgutil.resolve_name(function)(*args), None))
            except Exception as error:
                parent.send((*place, None, _describe(explained(error))))


def _describe(error: Exception) -> str:
    if isinstance(error, MartingaleError | OSError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error)[:500]}"


if __name__ == "__main__":
    main()
