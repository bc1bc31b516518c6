"""A limit on the process's resident memory, under which large feature tables stay on disk.

What a training step needs is not worked out but watched, so any model will do. The first step is served alone, and
what it leaves of the limit goes to the rows of later batches and to a cache of hot rows.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.arrays import release_pages
from graphmill.store.graph import FEATURES, EdgeSet, Graph
from graphmill.store.manifest import read_manifest
from graphmill.store.packed import PackedMatrix
from graphmill.store.row_file import RowFile
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory, own_pages, resident_memory

MOST_BATCHES = 32  # that one pass through a file serves
SMALL_TABLE = 32 << 20  # Its buffers would take as much.
_USABLE = 0.93  # Steps differ in size.
_EDGES_A_PIECE = 1 << 22
_HOT_ROW_BYTES = 8  # its number


def under_budget(graph: Graph, memory: int, cache: int | None = None, direct: bool | None = None) -> Graph:
    """A graph that was just opened, with the feature tables that do not fit left on disk.

    By default reads go through the page cache if that can hold the tables, and past it if not.
    """
    found = {kind: nodes.columns.get(FEATURES) for kind, nodes in graph.node_sets.items()}
    tables = {
        kind: table if isinstance(table, PackedMatrix) else PackedMatrix(table, "float32")
        for kind, table in found.items()
        if isinstance(table, PackedMatrix)
        or (isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype == "f4")
    }
    tables = {kind: table for kind, table in tables.items() if table.values.nbytes > SMALL_TABLE}
    size = sum(table.values.nbytes for table in tables.values())
    if not (size and graph.path and hasattr(os, "preadv")):
        return graph
    if resident_memory().now + sum(array.nbytes for array in _structure(graph)) + 2 * size <= memory // 2:
        return graph  # With room for a scaled copy, and half of the limit for the steps.
    manifest, budget, node_sets = read_manifest(graph.path), MemoryBudget(graph, memory, cache), dict(graph.node_sets)
    if manifest.appended:
        return graph
    if manifest.digest() != graph.digest:
        raise InputError(f"{graph.name}: was replaced while it was being opened. Try again.")
    (segment,), past_cache = manifest.segments, size > machine_memory() // 2 if direct is None else direct
    for kind, table in tables.items():
        path = Path(graph.path, segment.folder, segment.nodes[kind].columns[FEATURES].arrays["values"].file)
        file = RowFile(path, table.values, past_cache, budget)
        budget.files[file], budget.size = kind, size
        node_sets[kind] = replace(
            node_sets[kind], columns=node_sets[kind].columns | {FEATURES: replace(table, file=file)}
        )
    return replace(graph, node_sets=node_sets)


def budget_of(graph: Graph) -> MemoryBudget | None:
    tables = (nodes.columns.get(FEATURES) for nodes in graph.node_sets.values())
    return next((table.file.budget for table in tables if isinstance(table, PackedMatrix) and table.file), None)


class MemoryBudget:
    """Each file has a share of what is spare, by its size."""

    def __init__(self, graph: Graph, memory: int, cache: int | None) -> None:
        self.memory, self.size = memory, 0
        self.files: weakref.WeakKeyDictionary[RowFile, str] = weakref.WeakKeyDictionary()  # with their node types
        self._graph, self._cache, self._lock = graph, cache, threading.RLock()
        self._planned: weakref.WeakSet[RowFile] = weakref.WeakSet()
        self._lent = self._most_lent = 0  # to batches
        self._others = 0  # the most that all else has been seen to take during a step
        self._peak_before = 0

    def zeros(self, shape: tuple[int, int]) -> NDArray[np.float32]:
        """For a batch's rows. The memory goes back to the system with its last reference."""
        pages = own_pages(4 * shape[0] * shape[1])
        self._lend(pages.nbytes)
        weakref.finalize(pages, self._lend, -pages.nbytes).atexit = False
        return pages.view(np.float32).reshape(shape)

    def before_step(self) -> None:
        if not self._others:  # The edges become resident as they are sampled, so they count from the start.
            arrays = _structure(self._graph)
            for array in arrays if sum(array.nbytes for array in arrays) < self.memory else ():
                array[:: mmap.PAGESIZE // array.itemsize].sum()
        self._peak_before, self._most_lent = resident_memory().peak, self._lent

    def after_step(self) -> None:
        """A peak that is older than the step only bounds what the step took, and is no use above the limit."""
        resident, hot = resident_memory(), sum(map(_hot_bytes, self.files))
        tells = resident.peak > self._peak_before or (not self._others and resident.peak <= self.memory)
        at_peak = resident.peak - self._most_lent if tells else 0
        self._others = max(1, self._others, resident.now - self._lent - hot, at_peak - hot)

    def room(self, file: RowFile, batch_bytes: int, batch_rows: int) -> int:
        """Bytes for the batches of the next pass through `file`. The first answer also fills its cache."""
        with self._lock:
            if not self._others:
                return 0
            share = max(0, int((_USABLE * self.memory - self._others) * file.size / self.size))
            if file not in self._planned:
                self._planned.add(file)
                file.keep(self._hottest(file, self._cache_bytes(file, share, batch_bytes, batch_rows)))
            return share - _hot_bytes(file)

    def release(self) -> None:
        """Empty the caches, for work that has better use for the memory. The next batch fills them again."""
        with self._lock:
            for file in self.files:
                file.keep(np.empty(0, np.int64))
            self._planned.clear()

    def _lend(self, size: int) -> None:
        with self._lock:
            self._lent += size
            self._most_lent = max(self._most_lent, self._lent)

    def _cache_bytes(self, file: RowFile, share: int, batch_bytes: int, batch_rows: int) -> int:
        """Reading ahead comes first: a batch more to a pass saves far more than the hot rows that would fit there."""
        spare = max(0, share - batch_bytes)
        if self._cache is not None:
            return min(spare, self._cache * file.size // self.size)
        if spare >= file.size + _HOT_ROW_BYTES * file.rows:
            return spare
        batches = share // max(1, batch_bytes)
        saves_reads = batches >= 8 and not file.reads_through(min(batches, MOST_BATCHES) * batch_rows)
        return max(share - MOST_BATCHES * batch_bytes, share // 8 if saves_reads else 0)

    def _hottest(self, file: RowFile, size: int) -> NDArray[np.int64]:
        """A node is sampled about as often as it has outgoing edges."""
        count = min(file.rows, size // (file.row_bytes + _HOT_ROW_BYTES))
        if count in (0, file.rows):
            return np.arange(count)
        graph, degrees = self._graph, np.zeros(file.rows, np.float32)
        for edges in graph.edge_sets.values():
            if len(graph.node_sets) == 1 or edges.source_type == self.files[file]:
                _count_outgoing(edges, degrees)
        return np.sort(np.argpartition(degrees, -count)[-count:])


def release_structure(graph: Graph) -> None:
    for array in _structure(graph):
        release_pages(array)


def _structure(graph: Graph) -> list[NDArray[Any]]:
    return [array for edges in graph.edge_sets.values() for array in (edges.offsets, edges.sources)]


def _hot_bytes(file: RowFile) -> int:
    return len(file.hot) * int(file.row_bytes + _HOT_ROW_BYTES)


def _count_outgoing(edges: EdgeSet, degrees: NDArray[np.float32]) -> None:
    if edges.undirected and len(edges.offsets) == len(degrees) + 1:
        degrees += np.diff(edges.offsets)
        return
    for start in range(0, len(edges.sources), _EDGES_A_PIECE):
        np.add.at(degrees, edges.sources[start : start + _EDGES_A_PIECE].clip(0, len(degrees) - 1), np.float32(1))
