"""Finding the events whose times the profiler lost.

CUPTI gives 0 for a start or an end that it could not take, and profilers write what follows from that: a kernel at
time 0, or one that lasts since 1970. One such event would outweigh all others.
"""

import numpy as np

from graphmill.profile.numerics import covered_until
from graphmill.profile.tables import Ints, Mask

MAX_GAP_NS = 3600 * 10**9  # in which no event starts or ends, outside any step
MAX_EVENT_NS = 24 * MAX_GAP_NS
# Time 0 is no start of the capture if the rest begins this many times its own length later, and at least so long.
_ZERO_FACTOR, _ZERO_GAP_NS = 10, 10**8


def have_valid_times(start: Ints, end: Ints, steps: tuple[Ints, Ints] | None = None) -> Mask:
    """Which events lie within the capture. `steps` are the host's starts and ends: a stall inside one is real."""
    timed = start > 0
    if not timed.any():
        return np.ones(len(start), bool)
    first, last = int(start[timed].min()), int(end[timed].max())
    if last - first > MAX_GAP_NS:
        first, last = _main_cluster(start[timed], end[timed], steps)
    if first <= max(_ZERO_FACTOR * (last - first), _ZERO_GAP_NS):  # The capture's clock may start with it.
        first, last = min(first, -MAX_GAP_NS), last + MAX_GAP_NS
    return (first <= start) & (start <= last) & (start - MAX_GAP_NS <= end) & (end <= last)


def describe_lost(count: int, example: str) -> str:
    which = "1 event has" if count == 1 else f"{count:,} events have"
    return f"{which} impossible times, such as a start at 0: {example[:80]!r}{'' if count == 1 else ' is the first'}"


def _main_cluster(start: Ints, end: Ints, steps: tuple[Ints, Ints] | None) -> tuple[int, int]:
    """Of the stretches between long gaps, the one in which the most events start."""
    times = np.sort(np.concatenate([start, np.maximum(end, start)]))
    outside_steps = times
    if steps:
        real = (steps[0] > 0) & (steps[1] - steps[0] < MAX_EVENT_NS)
        outside_steps = times - covered_until(steps[0][real], steps[1][real], times)
    cuts = np.flatnonzero(np.diff(outside_steps) > MAX_GAP_NS)
    firsts, lasts = times[np.append(0, cuts + 1)], times[np.append(cuts, -1)]
    busiest = np.bincount(firsts.searchsorted(start, "right") - 1).argmax()
    return int(firsts[busiest]), int(lasts[busiest])
