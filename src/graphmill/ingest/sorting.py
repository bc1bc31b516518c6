"""Sorting edges by target and source, in bounded memory.

Edges that fit are sorted at once. Otherwise each memoryful is written as a sorted run, and the runs are read back
one range of keys at a time. The work is linear in the edges either way, and the result is the same.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from graphmill.ingest.spool import EdgeBatch, Spilled
from graphmill.ingest.workspace import Array, Workspace
from graphmill.kernels.cpu.adjacency import build_adjacency, mark_edges

_SORTING_BYTES = 30  # An edge's cost while it is sorted, at the worst: input, result, and one bucket holding them all.
_MAX_PART_EDGES = 1 << 24
_MIN_READ_EDGES = 1024


@dataclass
class SortedEdges:
    """The edges in one range of keys. A target may go on in the next range; repeats of one edge never do."""

    first_target: int
    offsets: Array
    sources: Array
    columns: dict[str, Array]


def sort_edges(batches: Iterable[EdgeBatch], num_nodes: int, workspace: Workspace) -> Iterator[SortedEdges]:
    held: list[EdgeBatch] = []
    runs: list[_Run] = []
    capacity = size = 0
    path = None
    for batch in batches:
        capacity = capacity or _capacity(batch, num_nodes, workspace)
        held.append(batch)
        size += len(batch)
        if size > capacity:
            path = path or workspace.scratch_file()
            runs.append(_Run(held, path, capacity))
            # Under a limit too small for the job, runs grow, or merging would read ever more and smaller pieces.
            capacity, size = max(capacity, _MIN_READ_EDGES * len(runs)), 0
    if path is None:
        yield _sort(held, num_nodes, 0, num_nodes)
        return
    if size:
        runs.append(_Run(held, path, capacity))
    yield from _merge(runs, num_nodes, min(capacity // 2, _MAX_PART_EDGES))
    path.unlink()


def _capacity(batch: EdgeBatch, num_nodes: int, workspace: Workspace) -> int:
    """How many edges like those of `batch` can be sorted at once."""
    if workspace.writer:  # Loading or compiling the kernels takes memory too, so it comes before the measurement.
        sample = build_adjacency([(batch.src[:1], batch.dst[:1])], num_nodes, int(batch.dst[:1].sum()) + 1)
        mark_edges(sample.offsets, sample.sources, 0)
    column_bytes = sum(column[:1].nbytes for column in batch.columns.values())
    edge_bytes = _SORTING_BYTES + (40 + 4 * column_bytes if batch.columns else 0)
    spare = workspace.spare()
    return max(max(spare - 16 * num_nodes, spare // 4) // edge_bytes, _MIN_READ_EDGES)


def _sort(batches: list[EdgeBatch], num_nodes: int, first_target: int, targets: int) -> SortedEdges:
    """Empties `batches`, to free their memory."""
    columns = _join_columns(batches)
    pieces = [(batch.src, batch.dst) for batch in batches]
    batches.clear()
    offsets, sources, order = build_adjacency(pieces, num_nodes, targets, with_order=bool(columns))
    return SortedEdges(first_target, offsets, sources, {name: column[order] for name, column in columns.items()})


def _join_columns(batches: list[EdgeBatch]) -> dict[str, Array]:
    names = batches[0].columns if batches else ()
    return {name: np.concatenate([batch.columns[name] for batch in batches]) for name in names}


class _Run:
    """Edges on disk in the order of their keys, `target << 32 | source`, with every `stride`-th key in memory."""

    def __init__(self, batches: list[EdgeBatch], path: Path, capacity: int) -> None:
        columns = _join_columns(batches)
        keys = np.empty(sum(map(len, batches)), np.int64)
        filled = 0
        for batch in batches:
            keys[filled : filled + len(batch)] = batch.dst.astype(np.int64) << 32 | batch.src
            filled += len(batch)
        batches.clear()
        order = np.argsort(keys) if columns else None
        keys.sort()
        self.stride = max(capacity >> 12, 16)
        self.fences = keys[:: self.stride].copy()
        self._keys = Spilled.write(path, keys)
        self._columns = {name: Spilled.write(path, column[order]) for name, column in columns.items()}

    def read(self, low: int, high: int) -> EdgeBatch:
        """The edges whose keys are in `range(low, high)`."""
        before, after = (int(fence) for fence in np.searchsorted(self.fences, [low, high]))
        first = max(before - 1, 0) * self.stride
        keys = self._keys.read(first, after * self.stride)
        start, stop = (int(row) for row in np.searchsorted(keys, [low, high]))
        columns = {name: column.read(first + start, first + stop) for name, column in self._columns.items()}
        return EdgeBatch(keys[start:stop].astype(np.int32), (keys[start:stop] >> 32).astype(np.int32), columns)


def _merge(runs: list[_Run], num_nodes: int, part_edges: int) -> Iterator[SortedEdges]:
    fences = np.concatenate([run.fences for run in runs])
    order = np.argsort(fences)
    strides = np.repeat([run.stride for run in runs], [len(run.fences) for run in runs])[order]
    starts_part = np.diff(np.cumsum(strides) // part_edges, prepend=-1) > 0
    cuts = np.unique(fences[order[starts_part]]).tolist()
    for low, high in pairwise([*cuts, num_nodes << 32]):
        first_target = low >> 32
        batches = [run.read(low, high) for run in runs]
        for batch in batches:
            batch.dst -= first_target
        yield _sort(batches, num_nodes, first_target, ((high - 1) >> 32) - first_target + 1)
