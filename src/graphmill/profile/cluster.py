"""A collection of ranks: their captures, and the tables that span them."""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from graphmill.profile.readers.capture import MAX_RANK, Capture, FaultLog, parallel_map
from graphmill.profile.readers.discover import discover
from graphmill.profile.tables import Overview
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    from graphmill.profile.topology import Topology
    from graphmill.profile.waiting import WaitAnalysis

_Table = TypeVar("_Table")


class Cluster:
    """Each table is read when first asked for, so that a summary pays only for its own."""

    def __init__(self, path: Path, strict: bool = False, concurrent: bool = True) -> None:
        self.path, self.faults, self.concurrent = path, FaultLog(strict), concurrent
        self.captures = discover(path, self.faults, concurrent)
        self.source = next(iter(self.captures.values())).source
        self._operation_times: dict[bool, dict[int, dict[str, float]]] = {True: {}, False: {}}

    def map(self, read: Callable[[Capture], _Table], ranks: Iterable[int] | None = None) -> dict[int, _Table]:
        """`read` of each rank, or of some. A rank whose file turns out unreadable is left out."""

        def attempt(rank: int) -> list[tuple[int, _Table]]:
            with self.faults.skipping():
                return [(rank, read(self.captures[rank]))]
            return []

        attempts = parallel_map(attempt, self.captures if ranks is None else ranks, self.concurrent)
        return dict(pair for found in attempts for pair in found)

    def operation_times(self, ranks: list[int], compute: bool) -> dict[int, dict[str, float]]:
        """For some ranks, the us in each type of kernel, or else in each kind of span on the host."""

        def read(capture: Capture) -> dict[str, float]:
            if not compute:
                return capture.host_work().total_us()
            kernels = capture.kernels()
            kernels.labels = [(name if kind in ("N/A", "") else kind,) for kind, _, name, _ in kernels.labels]
            return kernels.total_us()

        known = self._operation_times[compute]
        known |= self.map(read, [rank for rank in ranks if rank not in known])
        return {rank: known[rank] for rank in ranks if rank in known}

    @cached_property
    def overviews(self) -> dict[int, Overview]:
        """Of the ranks that have step times."""
        found = {rank: view for rank, view in self.map(lambda capture: capture.overview()).items() if view.steps.label}
        if not found:
            raise InputError(f"{self.path}: no rank has readable step times. Collect the profiles again.")
        return found

    @cached_property
    def topology(self) -> "Topology":
        from graphmill.profile.topology import Topology

        return Topology(self.overviews)

    @cached_property
    def waiting(self) -> "WaitAnalysis":
        from graphmill.profile.waiting import WaitAnalysis

        return WaitAnalysis(self.overviews)

    @cached_property
    def world_size(self) -> int:
        """How many ranks the job had at least, by the profiles' own word. 0 if they do not say."""
        sizes = [view.world_size for view in self.overviews.values()]
        sizes += [group.ranks[-1] + 1 for group in self.topology.declared.values() if group.ranks]
        return max(*sizes, self.topology.highest_local_rank and self.topology.highest_local_rank + 1)

    @cached_property
    def missing_ranks(self) -> list[int]:
        """Ranks that the job had and the collection lacks. Asking for them warns of them."""
        return self.warn_of_missing(self.overviews, self.world_size)

    def warn_of_missing(self, present: Iterable[int], world_size: int = 0) -> list[int]:
        size = min(max(world_size, max(self.captures) + 1), MAX_RANK + 1)
        missing = sorted(set(range(size)).difference(present))
        if missing:
            logging.getLogger("graphmill").warning(
                "%s: %d of %d ranks are missing: %s.", self.path, len(missing), size, rank_ranges(missing)
            )
        return missing


def rank_ranges(ranks: Iterable[int], most: int = 20) -> str:
    """Sorted ranks as text, such as "0-3, 6"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    return ", ".join(parts + ["..."] * (len(runs) > most))
