"""Write rows as JSON Lines."""

import json
from collections.abc import Iterable
from typing import Any

from martingale_trl.data.sources import Source
from martingale_trl.data.text_files import write_lines


def write_rows(path: Source, rows: Iterable[dict[str, Any]]) -> None:
    write_lines(path, (json.dumps(row, default=_plain) for row in rows))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
