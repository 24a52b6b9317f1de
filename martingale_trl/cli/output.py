"""What a command prints: a table for people, or JSON with `--json`."""

import json
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any


def show(args: Namespace, table: str, data: Any) -> None:
    # NaN is not JSON: a figure that cannot be computed must be None.
    print(json.dumps(data, indent=2, allow_nan=False) if args.json else table)


def libraries_to_stderr() -> AbstractContextManager[object]:
    """DeepSpeed prints to standard output when imported, which would break the JSON there."""
    return redirect_stdout(sys.stderr)
