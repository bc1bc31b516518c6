"""Leaving a graph's large feature tables on disk, under a `MemoryBudget`."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.arrays import release_pages
from graphmill.store.budget import BudgetedFile, MemoryBudget
from graphmill.store.graph import Graph
from graphmill.store.manifest import read_manifest
from graphmill.store.packed import PackedMatrix
from graphmill.store.sets import FEATURES
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory, resident_memory

SMALL_TABLE = 32 << 20  # Its buffers would take as much.
_EDGES_A_PIECE = 1 << 22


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
    manifest, node_sets = read_manifest(graph.path), dict(graph.node_sets)
    if manifest.appended:
        return graph
    if manifest.digest() != graph.digest:
        raise InputError(f"{graph.name}: was replaced while it was being opened. Try again.")
    (segment,), past_cache = manifest.segments, size > machine_memory() // 2 if direct is None else direct
    budget = MemoryBudget(_structure(graph), memory, cache)
    for kind, table in tables.items():
        path = Path(graph.path, segment.folder, segment.nodes[kind].columns[FEATURES].arrays["values"].file)
        file = BudgetedFile(path, table.values, past_cache, budget, partial(_out_degrees, graph, kind))
        node_sets[kind] = replace(
            node_sets[kind], columns=node_sets[kind].columns | {FEATURES: replace(table, file=file)}
        )
    return replace(graph, node_sets=node_sets)


def budget_of(graph: Graph) -> MemoryBudget | None:
    tables = (nodes.columns.get(FEATURES) for nodes in graph.node_sets.values())
    return next((table.file.budget for table in tables if isinstance(table, PackedMatrix) and table.file), None)


def release_structure(graph: Graph) -> None:
    for array in _structure(graph):
        release_pages(array)


def _structure(graph: Graph) -> list[NDArray[Any]]:
    return [array for edges in graph.edge_sets.values() for array in (edges.offsets, edges.sources)]


def _out_degrees(graph: Graph, kind: str) -> NDArray[np.float32]:
    degrees = np.zeros(graph.node_sets[kind].count, np.float32)
    for edges in graph.edge_sets.values():
        if len(graph.node_sets) > 1 and edges.source_type != kind:
            continue
        if edges.undirected and len(edges.offsets) == len(degrees) + 1:
            degrees += np.diff(edges.offsets)
            continue
        for start in range(0, len(edges.sources), _EDGES_A_PIECE):
            np.add.at(degrees, edges.sources[start : start + _EDGES_A_PIECE].clip(0, len(degrees) - 1), np.float32(1))
    return degrees
