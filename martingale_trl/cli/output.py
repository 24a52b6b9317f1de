"""What a command prints: a table for people, or JSON with `--json`."""

import json
from argparse import Namespace
from typing import Any


def show(args: Namespace, table: str, data: Any) -> None:
    """The one way to standard output: `main` sends whatever else is printed to standard error."""
    # NaN is not JSON: a figure that cannot be computed must be None.
    print(json.dumps(data, indent=2, allow_nan=False) if args.json else table, file=args.stdout)
