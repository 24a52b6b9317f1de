"""Work that ranks share, such that they also fail together."""

from collections.abc import Callable
from typing import TypeVar

from accelerate.utils import gather_object

from martingale_trl.errors import MartingaleError

Item = TypeVar("Item")


def from_each_rank(work: Callable[[], list[Item]]) -> list[list[Item]]:
    """Every rank's result, in rank order. One rank's error is raised on all, or the rest would wait."""
    result: list[Item] | str
    try:
        result = work()
    except (MartingaleError, OSError) as error:
        result = str(error)
    results = gather_object([result])
    for result in results:
        if isinstance(result, str):
            raise MartingaleError(result)
    return results
