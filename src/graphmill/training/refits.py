"""A search's clock, and what sets a search inside a stream apart from one of `graphmill train`."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sources.durations import budget_seconds

_ON_RANKS = 3  # times the budget


class StreamRefit(NamedTuple):
    network: dict[str, Any]  # settings that every network takes in place of the planned ones
    slice_of: Callable[[Array], Array]  # the number of the slice in which each of the store's times lies


def start_of(refit: StreamRefit | None) -> float:
    """The time from which the budget counts. A stream's search follows its plan however slow the machine is, since a
    restart must give the same model."""
    return math.inf if refit else time.monotonic()


def allowed_seconds(budget: str, ranks: Ranks) -> float:
    """A slow search is cut short by them. The plan counts no exchanges, and ranks should not try less for those."""
    return budget_seconds(budget) * (_ON_RANKS if ranks.size > 1 else 1)
