"""Seeds that are pairs: their negatives, the rows that their ends need, and the edges that must stay out of sight."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.candidates import Exclusions
from graphmill.kernels.cpu.neighbors.walks import draw_negatives
from graphmill.kernels.cpu.random import derive_key
from graphmill.sampling.batch import Batch, Pairs
from graphmill.sampling.checks import check_nodes, end_types, node_numbers
from graphmill.sampling.edge_columns import seed_times
from graphmill.sampling.neighborhoods import Frontier
from graphmill.sampling.sampler import Sampler
from graphmill.store import Graph
from graphmill.store.edge_types import reverse_type
from graphmill.support.errors import InputError

MAX_NEGATIVES = 1 << 20
_NEGATIVES = -2  # Stands where a hop's number would, so that negatives have a stream of their own.


def reverse_types(graph: Graph, edge_type: str) -> list[str]:
    """The edge types in which an edge of this one may stand reversed.

    They are the type itself, if both its ends are of one type, and the one that is named as its reverse. Where none is
    so named, a type with the ends swapped and as many edges is taken for it.
    """
    edges, named = graph.edge_sets[edge_type], reverse_type(graph, edge_type)
    source_type, target_type = end_types(graph, edges)
    mirrors = [
        name
        for name, other in graph.edge_sets.items()
        if end_types(graph, other) == (target_type, source_type)
        and len(other.sources) == len(edges.sources)
        and reverse_type(graph, name) is None
    ]
    return list(dict.fromkeys([edge_type] * (source_type == target_type) + ([named] if named else mirrors)))


def negative_stage(
    graph: Graph, count: int, *, shared: bool = False, among: ArrayLike | None = None
) -> Callable[[Batch], None]:
    if not 1 <= operator.index(count) <= MAX_NEGATIVES:
        raise InputError(f"{count} negatives cannot be drawn. Give a number from 1 to {MAX_NEGATIVES:,}.")
    pool = None if among is None else np.unique(node_numbers(among, "among"))

    def draw(batch: Batch) -> None:
        pairs = batch.pairs
        if pairs is None or batch.blocks:
            raise InputError("negatives are drawn for pair_batches, and before sample_neighbors.")
        if shared and pairs.times is not None:
            raise InputError("pairs of different times cannot share negatives. Leave shared= out.")
        size = graph.node_sets[pairs.target_type].count if pool is None else len(pool)
        if size < 2 - shared:
            raise InputError(f"{graph.name}: has {size} nodes to draw negatives from. It takes at least {2 - shared}.")
        avoided = np.array([-1]) if shared else _nodes(pairs.targets, graph, pairs.target_type)
        if pool is not None and not shared:
            at = np.searchsorted(pool, avoided).clip(max=size - 1)
            avoided = np.where(pool[at] == avoided, at, -1)
        drawn = draw_negatives(derive_key(batch.seed, batch.step, _NEGATIVES), size, avoided, count)
        pairs.negatives = torch.from_numpy(
            drawn if pool is None else check_nodes(pool[drawn], graph, pairs.target_type)
        )

    return draw


def rows_of_pairs(pairs: Pairs, graph: Graph) -> tuple[dict[str, Frontier], Array | None]:
    """The distinct rows that the pairs need of each type, and their times. It sets the pairs' `*_rows`."""
    size = len(pairs.sources)
    if pairs.sources.ndim != 1 or pairs.targets.shape != pairs.sources.shape:
        raise InputError("the pairs' sources and targets differ in shape. Give a target for each source.")
    ends = {"source_rows": (pairs.source_type, pairs.sources), "target_rows": (pairs.target_type, pairs.targets)}
    if pairs.negatives is not None:
        if pairs.negatives.ndim != 2 or len(pairs.negatives) not in ((size, 1) if pairs.times is None else (size,)):
            raise InputError(f"negatives of shape {tuple(pairs.negatives.shape)} do not fit {size} pairs.")
        ends["negative_rows"] = pairs.target_type, pairs.negatives
    moments, tags = (None, None) if pairs.times is None else tag_times(pairs.times, size)
    rows = {}
    for node_type in dict.fromkeys([pairs.source_type, pairs.target_type]):
        count = max(1, graph.node_sets[node_type].count)
        keys = {name: _nodes(nodes, graph, node_type) for name, (own, nodes) in ends.items() if own == node_type}
        if tags is not None:
            keys = {name: (nodes.T + count * tags.astype(np.int64)).T for name, nodes in keys.items()}
        distinct, places = np.unique(np.concatenate([part.ravel() for part in keys.values()]), return_inverse=True)
        rows[node_type] = Frontier(distinct % count, None if tags is None else (distinct // count).astype(np.int32))
        for name, part in keys.items():
            setattr(pairs, name, torch.from_numpy(places[: part.size].reshape(part.shape)).to(pairs.sources.device))
            places = places[part.size :]
    return rows, moments


def tag_times(times: torch.Tensor, count: int) -> tuple[Array, Array]:
    """The distinct times, and which of them each seed has."""
    moments, tags = np.unique(seed_times(times.cpu().numpy(), count), return_inverse=True)
    return moments, tags.astype(np.int32)


def excluded_edges(
    pairs: Pairs, sampler: Sampler, reverse: Sequence[str] | None, parallel: bool = False
) -> dict[str, Exclusions]:
    """By edge type, the pairs' own edges and their reverses. With `parallel`, their edges of every type."""
    graph, pairs = sampler.graph, pairs.whole or pairs
    ends = _nodes(pairs.sources, graph, pairs.source_type), _nodes(pairs.targets, graph, pairs.target_type)
    times = None if pairs.times is None else seed_times(pairs.times.cpu().numpy(), len(ends[0]))
    kinds, types = (pairs.source_type, pairs.target_type), graph.edge_sets.items()
    if parallel:
        directions = {name: [ends] for name, edges in types if end_types(graph, edges) == kinds}
        reverse = [name for name, edges in types if end_types(graph, edges) == kinds[::-1]]
    elif end_types(graph, graph.edge_sets[pairs.edge_type]) == kinds:
        directions = {pairs.edge_type: [ends]}
    else:
        raise InputError(f"{graph.name}: {pairs.edge_type!r} does not join the node types of the pairs.")
    for name in reverse_types(graph, pairs.edge_type) if reverse is None else reverse:
        if end_types(graph, graph.edge_sets[name]) != (pairs.target_type, pairs.source_type):
            raise InputError(f"{graph.name}: {name!r} cannot be the reverse of {pairs.edge_type!r}: its ends differ.")
        directions.setdefault(name, []).append(ends[::-1])
    exclusions = {}
    for name, lists in directions.items():
        sources, targets = np.concatenate(lists, axis=1)
        exclusions[name] = sampler.exclusions(
            name, sources, targets, None if times is None else np.tile(times, len(lists))
        )
    return exclusions


def _nodes(nodes: torch.Tensor, graph: Graph, node_type: str) -> Array:
    # Checked at every use, and copied, because a user's stage may change them.
    return check_nodes(nodes.cpu().numpy().astype(np.int64), graph, node_type)
