"""Batches of numbered edges to an `EdgeSet`, with the rules for reverses, repeats and self-loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from graphmill.ingest.options import Options
from graphmill.ingest.sorting import SortedEdges, sort_edges
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Array, GrowingArray, Workspace
from graphmill.kernels.cpu.adjacency import LOOP, REPEAT, UPWARD, mark_edges
from graphmill.store import RELATION, TIME, WEIGHT, Column, EdgeSet
from graphmill.store.sets import EDGE_ID as EDGE_ID
from graphmill.store.sets import ROW as ROW
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory

MAX_NODES = 2**31 - 1
EDGE_SPLIT = "split"  # A column of edges that are examples in their own right.
MIRRORED = "mirrored"  # In a store's report: the edge types to which import added reverses.

_NODE_BYTES = 24
_SLICE_EDGES = 1 << 22


@dataclass(frozen=True)
class EdgeRules:
    mirror: bool = False  # Add each edge's reverse.
    merge: bool | None = None  # Store repeats once. None: where edges are mirrored and carry no columns.
    drop_loops: bool = False
    mirror_loops: bool = False  # A mirrored self-loop is stored twice, as OGB's loader has it.
    triples: bool = False  # Edges repeat only if their relations and times, the first columns, are the same too.
    two_sided: bool = False  # Sources and targets are of different types, so equal numbers are no loop.

    @classmethod
    def of(cls, options: Options, mirrored_by_layout: bool = False) -> EdgeRules:
        merge = None if options.duplicates is None else options.duplicates == "merge"
        drop_loops = options.self_loops == "drop"
        if mirrored_by_layout and options.undirected is not False:
            return cls(True, bool(merge), drop_loops, mirror_loops=True)
        return cls(bool(options.undirected), merge, drop_loops)


def check_node_count(count: int, where: str) -> None:
    """Asked before anything is allocated for each node, because one stray number can stand for billions of them."""
    limit = min(MAX_NODES, machine_memory() // _NODE_BYTES)
    if count > limit:
        raise InputError(
            f"{where}: has {count:,} nodes, and this machine can import {limit:,}. "
            "If the numbers are ids with gaps, import the edges as a table with --edges."
        )


def build_edges(batches: Iterable[EdgeBatch], num_nodes: int, rules: EdgeRules, workspace: Workspace) -> EdgeSet:
    """The result depends on the edges alone: not on their order, the memory at hand or the thread count."""
    collector = _Collector(num_nodes, rules, workspace)
    for part in sort_edges(_directed(batches, rules.mirror), num_nodes, workspace):
        collector.add(part)
        del part  # before the next one is sorted
    return collector.finish()


def _directed(batches: Iterable[EdgeBatch], mirror: bool) -> Iterator[EdgeBatch]:
    for batch in batches:
        yield batch
        if mirror:
            yield EdgeBatch(batch.dst, batch.src, _mirrored_columns(batch))


def _mirrored_columns(batch: EdgeBatch) -> dict[str, Array]:
    """The copy of row r is row ~r, so that it can be told from the edge that the user gave."""
    if ROW not in batch.columns:
        return batch.columns
    return batch.columns | {ROW: np.where(batch.src == batch.dst, batch.columns[ROW], ~batch.columns[ROW])}


class _Collector:
    def __init__(self, num_nodes: int, rules: EdgeRules, workspace: Workspace) -> None:
        self._rules, self._workspace = rules, workspace
        self._offsets = np.zeros(num_nodes + 1, np.int64)  # Degrees, until the end.
        self._sources = workspace.new_array(np.int32)
        self._columns: dict[str, GrowingArray] = {}
        self._duplicates = self._loops = self._balance = 0

    @property
    def _merge(self) -> bool:
        return self._rules.mirror and not self._columns if self._rules.merge is None else self._rules.merge

    def add(self, part: SortedEdges) -> None:
        for name, column in part.columns.items():
            if name not in self._columns:
                self._columns[name] = self._workspace.new_array(column.dtype, column.shape[1:])
        # In slices, so that what is computed for each edge stays small. Edges close up within `part` as they go.
        cuts = np.searchsorted(part.offsets, np.arange(0, len(part.sources), _SLICE_EDGES), "right") - 1
        kept = 0
        for first, last in pairwise([*np.unique(cuts).tolist(), len(part.offsets) - 1]):
            span = slice(part.offsets[first], part.offsets[last])
            columns = {name: column[span] for name, column in part.columns.items()}
            offsets = part.offsets[first : last + 1] - span.start
            keep = self._choose(SortedEdges(part.first_target + first, offsets, part.sources[span], columns))
            size = span.stop - span.start if keep is None else int(np.count_nonzero(keep))
            if keep is not None or kept != span.start:
                for array in (part.sources, *part.columns.values()):
                    array[kept : kept + size] = array[span] if keep is None else array[span][keep]
            kept += size
        self._sources.append(part.sources[:kept])
        for name, column in part.columns.items():
            self._columns[name].append(column[:kept])

    def _choose(self, edges: SortedEdges) -> Array | None:
        """Count what is there, and return the mask of the edges to keep, or None for all."""
        rules = self._rules
        marks, balance = mark_edges(edges.offsets, edges.sources, edges.first_target)
        self._balance += balance
        if rules.two_sided:
            marks &= ~np.uint8(LOOP)
        degrees = self._offsets[edges.first_target + 1 :][: len(edges.offsets) - 1]
        degrees += np.diff(edges.offsets)
        if not (marks & (REPEAT | LOOP)).any():
            return None
        repeats, loops = (marks & REPEAT) != 0, np.flatnonzero(marks & LOOP)
        _order_repeats(list(edges.columns.values()), repeats)
        for name in edges.columns.keys() & {RELATION, TIME} if rules.triples else ():
            repeats[1:] &= edges.columns[name][1:] == edges.columns[name][:-1]
        keep = np.ones(len(marks), bool)
        if rules.mirror:  # Count the user's rows, not their reverses. Each self-loop now stands beside its twin.
            loops, twins = loops[::2], loops[1::2]
            keep[twins] = rules.mirror_loops and not (self._merge or rules.drop_loops)
            self._duplicates += int(np.count_nonzero(marks == REPEAT | UPWARD) + np.count_nonzero(repeats[loops]))
        else:
            self._duplicates += int(np.count_nonzero(repeats))
        self._loops += len(loops)
        if self._merge:
            if (weights := edges.columns.get(WEIGHT)) is not None:
                weights[~keep] = 0
                weights[~repeats] = np.add.reduceat(weights, np.flatnonzero(~repeats))
            keep &= ~repeats
        if rules.drop_loops:
            keep[loops] = False
        degrees -= np.diff(np.searchsorted(np.flatnonzero(~keep), edges.offsets))
        return keep

    def finish(self) -> EdgeSet:
        rules, count = self._rules, self._workspace.count
        fate = "stored once" if self._merge else "kept; --duplicates merge stores them once"
        direction = ", in either direction" if rules.mirror else ""
        what = "training triples" if rules.triples else "edges"
        count("duplicates", self._duplicates, f"duplicate {what}{direction} ({fate})")
        count("self_loops", self._loops, f"self-loops ({'dropped' if rules.drop_loops else 'kept'})")
        distinct = self._merge or not self._duplicates
        undirected = rules.mirror or (distinct and not self._columns and self._balance % 2**64 == 0)
        columns: dict[str, Column] = {name: column.finish() for name, column in self._columns.items()}
        offsets = np.cumsum(self._offsets, out=self._offsets)
        return EdgeSet(offsets, self._sources.finish(), columns, undirected=undirected and not rules.two_sided)


def _order_repeats(columns: list[Array], repeats: Array) -> None:
    """Sort the repeats of each edge by their columns, in place, so that the order of the user's rows is forgotten."""
    if not columns:
        return
    rows = np.flatnonzero(repeats | np.append(repeats[1:], False))
    if len(rows):
        keys = [key for column in columns for key in column[rows].reshape(len(rows), -1).T]
        order = rows[np.lexsort([*reversed(keys), np.cumsum(~repeats[rows])])]
        for column in columns:
            column[rows] = column[order]
