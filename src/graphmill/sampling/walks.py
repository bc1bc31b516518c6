"""Random walks along the edges, plain or with node2vec's bias (Grover and Leskovec, 2016)."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphmill.kernels.cpu.adjacency import build_adjacency
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.indexes import NO_TABLES, AliasTables, alias_tables
from graphmill.kernels.cpu.neighbors.walks import walk
from graphmill.kernels.cpu.random import derive_key
from graphmill.sampling.batch import Batch
from graphmill.sampling.checks import check_nodes, damaged, edge_type_of, end_types, in_range, node_numbers
from graphmill.sampling.edge_columns import edge_weights, kept, sources_ascend
from graphmill.store import Graph
from graphmill.support.errors import InputError

MAX_LENGTH = 1 << 16
_WALKS = -3  # Stands where a hop's number would, so that walks have a stream of their own.


def random_walks(
    graph: Graph,
    starts: ArrayLike,
    length: int,
    *,
    p: float = 1.0,
    q: float = 1.0,
    weight: str | None = None,
    edge_type: str | None = None,
    seed: int = 0,
    step: int = 0,
) -> torch.Tensor:
    """A walk of `length` steps from each of `starts`: int64 [starts, length + 1]. At a dead end it stays where it is.

    A step follows an edge from its source to its target, in proportion to the column `weight` if one is named. That
    chance is divided by `p` for going back, and by `q` for a node that the previous one has no edge to.
    """
    name = _check(graph, length, p, q, edge_type)
    nodes = check_nodes(node_numbers(starts, "starts"), graph, end_types(graph, graph.edge_sets[name])[0])
    key = walk_key(seed, step)
    return torch.from_numpy(walk(*_outgoing(graph, name, weight), nodes, length, float(p), float(q), key))


def walk_key(seed: int, step: int) -> np.uint64:
    return derive_key(seed, step, _WALKS)


def walk_stage(
    graph: Graph, length: int, p: float, q: float, weight: str | None, edge_type: str | None
) -> Callable[[Batch], None]:
    name = _check(graph, length, p, q, edge_type)
    _outgoing(graph, name, weight)

    def add_walks(batch: Batch) -> None:
        starts = batch.seeds.cpu().numpy()
        batch["walks"] = random_walks(
            graph, starts, length, p=p, q=q, weight=weight, edge_type=name, seed=batch.seed, step=batch.step
        )

    return add_walks


def _check(graph: Graph, length: int, p: float, q: float, edge_type: str | None) -> str:
    name = edge_type_of(graph, edge_type)
    if len(set(end_types(graph, graph.edge_sets[name]))) > 1:
        raise InputError(f"{graph.name}: {name!r} joins two node types, so no walk can follow it twice.")
    if not 0 <= operator.index(length) <= MAX_LENGTH:
        raise InputError(f"a walk of {length} steps cannot be made. Give a number from 0 to {MAX_LENGTH:,}.")
    if not (1e-9 <= p <= 1e9 and 1e-9 <= q <= 1e9):
        raise InputError(f"p={p} and q={q} cannot be used. Give numbers from 1e-9 to 1e9.")
    return name


def _outgoing(graph: Graph, edge_type: str, weight: str | None) -> tuple[Array, Array, AliasTables]:
    """The edges by source, with ascending targets. An undirected graph's are so already, but for their weights."""
    edges = graph.edge_sets[edge_type]
    weights = None if weight is None else edge_weights(graph, edge_type, weight)

    def build() -> tuple[Array, Array, AliasTables]:
        ascending, count = sources_ascend(graph, edges), len(edges.offsets) - 1
        if not in_range(edges.sources, count):
            raise damaged(graph, "an edge comes from a node that does not exist")
        offsets, ends, order = edges.offsets, edges.sources, None
        if not (edges.undirected and ascending and weights is None):
            targets = np.repeat(np.arange(count, dtype=ends.dtype), np.diff(offsets))
            offsets, ends, order = build_adjacency([(targets, ends)], count, count, with_order=weights is not None)
        if weights is None:
            return offsets, ends, NO_TABLES
        return offsets, ends, alias_tables(offsets, weights if order is None else weights[order])

    return kept(edges, ("outgoing", weight), weights, build)
