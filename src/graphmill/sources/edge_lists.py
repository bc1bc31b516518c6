"""Edges as lists of pairs: splitting them, and making of some the graph that carries the messages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from graphmill.ingest.edges import EDGE_SPLIT
from graphmill.ingest.splits import SPLITS, scramble, split_sample, usual_split
from graphmill.ingest.typed import MAX_TYPES
from graphmill.kernels.cpu.adjacency import build_adjacency
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.checks import damaged, in_range
from graphmill.sampling.edge_columns import edge_array, sources_ascend
from graphmill.sampling.shards import NodeShard, held_count, held_nodes, held_rows, shard_of
from graphmill.sources.sharding import ALONE, Listing, extreme, gathered, ranks_of, routed, total
from graphmill.store import FEATURES, RELATION, TIME, WEIGHT, Categories, Column, EdgeList, EdgeSet, Graph
from graphmill.store.edge_types import REVERSE, edge_type_name, find_edge_type, relation_of, reverse_name, reverse_type
from graphmill.store.times import times_of
from graphmill.support.errors import InputError

TRAIN = SPLITS.index("train")

_PIECE_EDGES = 1 << 20


@dataclass(frozen=True, eq=False)
class _CompressedTargets:
    """Those of stored edges, which the offsets tell without a number for each edge."""

    offsets: Array
    nodes: Array  # of each row of `offsets`

    @property
    def shape(self) -> tuple[int]:
        return (int(self.offsets[-1]),)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.nodes.dtype

    def __getitem__(self, rows: Array | slice) -> Array:
        if isinstance(rows, slice) and rows.step is None:
            start, stop, _ = rows.indices(self.shape[0])
            first, end = self.offsets.searchsorted([start + 1, max(start + 1, stop)])
            return self.nodes[first - 1 : end].repeat(np.diff(self.offsets[first - 1 : end + 1].clip(start, stop)))
        if isinstance(rows, slice) or rows.dtype == bool or 4 * len(rows) > self.shape[0] or rows.min(initial=0) < 0:
            return np.asarray(self[:][rows])
        return np.asarray(self.nodes[self.offsets.searchsorted(rows, "right") - 1])


class _ExpandedOnUse:
    """The field `targets`. It may be given compressed, and `_targets` reads some of them without expanding all."""

    def __get__(self, pairs: EdgePairs | None, _: object) -> Array:
        if pairs is None:
            raise AttributeError("targets")  # So the field has no default.
        if isinstance(targets := pairs._targets, _CompressedTargets):
            self.__set__(pairs, targets := targets[:])
        return targets  # type: ignore[no-any-return]

    def __set__(self, pairs: EdgePairs, targets: Array | _CompressedTargets) -> None:
        vars(pairs)["_targets"] = targets


@dataclass(frozen=True)
class EdgePairs:
    """Of a divided graph they are those into this rank's nodes, and `shards` are those of their two ends."""

    sources: Array
    targets: _ExpandedOnUse = _ExpandedOnUse()
    columns: dict[str, Array] = field(default_factory=dict)  # those that messages use: times and weights
    shards: tuple[NodeShard, NodeShard] | None = None
    _targets: ClassVar[Any]

    @classmethod
    def of(cls, graph: Graph, name: str) -> EdgePairs:
        """In the order in which they are stored."""
        edges, degrees = graph.edge_sets[name], np.diff(graph.edge_sets[name].offsets)
        sound = edges.offsets[0] == 0 and edges.offsets[-1] == len(edges.sources) and degrees.min(initial=0) >= 0
        if not (sound and in_range(edges.sources, graph.node_sets[edges.source_type].count)):
            raise damaged(graph, "its edges name nodes that do not exist")
        columns = {key: np.asarray(edges.columns[key]) for key in (TIME, WEIGHT) if key in edges.columns}
        targets = held_nodes(graph, edges.target_type, np.arange(len(degrees), dtype=edges.sources.dtype))
        return cls(edges.sources, _CompressedTargets(edges.offsets, targets), columns, end_shards(graph, edges))

    @classmethod
    def listed(cls, edges: EdgeList, shards: tuple[NodeShard, NodeShard] | None = None) -> EdgePairs:
        times = {TIME: np.asarray(edges.columns[TIME])} if TIME in edges.columns else {}
        return cls(edges.sources, edges.targets, times, shards)

    @classmethod
    def joined(cls, parts: list[EdgePairs]) -> EdgePairs:
        """With the columns that all of them have."""
        names = [name for name in parts[0].columns if all(name in one.columns for one in parts)]
        ends = np.concatenate([one.sources for one in parts]), np.concatenate([one.targets for one in parts])
        columns = {name: np.concatenate([one.columns[name] for one in parts]) for name in names}
        return cls(*ends, columns, parts[0].shards)

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def times(self) -> Array | None:
        return self.columns.get(TIME)

    def take(self, rows: Array | slice) -> EdgePairs:
        return self._mapped(lambda values: values[rows], self.shards)

    def pieces(self) -> Iterator[tuple[slice, EdgePairs]]:
        """For a pass over all that takes little memory."""
        for start in range(0, len(self), _PIECE_EDGES):
            yield (rows := slice(start, start + _PIECE_EDGES)), self.take(rows)

    def loops(self) -> Array:
        """The positions of those from a node to itself."""
        found = [rows.start + np.flatnonzero(some.sources == some.targets) for rows, some in self.pieces()]
        return np.concatenate([np.empty(0, np.int64), *found])

    def turned(self) -> EdgePairs:
        """They stay on their rank, until they are `routed`."""
        return EdgePairs(self.targets, self.sources, self.columns, self.shards and self.shards[::-1])

    @property
    def ranks(self) -> Ranks:
        return self.shards[1].ranks if self.shards else ALONE

    def total(self) -> int:
        """Over all ranks. This, and what follows up to `keys`, is collective."""
        return total(self.ranks, len(self))

    def gathered(self) -> EdgePairs:
        """Those of all ranks, in no particular order."""
        return self._mapped(lambda values: gathered(self.ranks, values[:]), None)

    def routed(self, shard: NodeShard | None = None) -> EdgePairs:
        """Each on the rank of its target, whose `shard` is by default their own."""
        shard = shard or (self.shards[1] if self.shards else None)
        if shard is None or not total(shard.ranks, np.count_nonzero(~shard.holds(self.targets))):
            return self
        arrays = self.sources, self.targets, *self.columns.values()
        sources, targets, *columns = routed(shard.ranks, lambda piece: shard.holder(self.targets[piece]), arrays)
        return EdgePairs(sources, targets, dict(zip(self.columns, columns, strict=True)), self.shards)

    def at_sources(self) -> EdgePairs:
        """Each on the rank of its source."""
        return self.turned().routed().turned()

    def of_sources(self, shard: NodeShard | None) -> EdgePairs:
        """Those of the `shard`'s sources: from all ranks, or if each has all the pairs, from among these."""
        return self.at_sources() if self.shards or not shard else self.take(shard.holds(self.sources))

    def listing(self) -> Listing:
        """Of pairs in the store's order: where they stand among those of all ranks."""
        if self.shards is None:
            return Listing(ALONE, len(self))
        shard = self.shards[1]
        if isinstance(self._targets, _CompressedTargets):
            return Listing.by_node(shard, self._targets.offsets)
        return Listing.by_node(shard, np.append(self.targets.searchsorted(shard.nodes), len(self)))

    def of_all_ranks(self) -> EdgePairs:
        """Of pairs in the store's order: all of them, as arrays that every rank indexes alike."""
        return self._mapped(self.listing().array, None)

    def split_sample(self, values: Array) -> Array:
        """Of a value for each of the pairs, which are in the store's order: enough to place the cuts of a split."""
        return split_sample(self.listing().array(values))

    def _mapped(self, apply: Callable[[Array], Array], shards: tuple[NodeShard, NodeShard] | None) -> EdgePairs:
        ends = apply(self.sources), apply(self._targets)
        return EdgePairs(*ends, {key: apply(column) for key, column in self.columns.items()}, shards)

    def keys(self, either_way: bool = False) -> Array:
        """Each pair as one int64, which with `either_way` is that of its reverse too."""
        first, second = self.sources.astype(np.int64), self._targets[:].astype(np.int64)
        if either_way:
            first, second = np.minimum(first, second), np.maximum(first, second)
        return np.asarray(first << 32 | second)

    def hashes(self, seed: int, *, either_way: bool) -> Array:
        """uint32 for each of `keys`."""
        out = np.empty(len(self), np.uint32)
        for rows, some in self.pieces():
            out[rows] = scramble(some.keys(either_way), seed)
        return out


def end_shards(graph: Graph, edges: EdgeSet) -> tuple[NodeShard, NodeShard] | None:
    sources, targets = shard_of(graph, edges.source_type), shard_of(graph, edges.target_type)
    return (sources, targets) if sources and targets else None


def edge_listing(graph: Graph, name: str) -> Listing:
    """Where the edges that this rank holds stand in the whole graph."""
    edges = graph.edge_sets[name]
    shard = shard_of(graph, edges.target_type)
    return Listing.by_node(shard, edges.offsets) if shard else Listing(ALONE, len(edges.sources))


def usual_split_of(graph: Graph, name: str) -> str:
    edges = graph.edge_sets[name]
    if (times := times_of(edges)) is not None:
        edges = replace(edges, columns=edges.columns | {TIME: split_sample(edge_listing(graph, name).array(times))})
    return usual_split(edges)


def choose_edge_type(
    graph: Graph, named: str | None, candidates: list[str] | None = None, flag: str = "--edge-type"
) -> str:
    """The one that is named, else the only one of `candidates`, which by default are all but the reverses."""
    if named is not None:
        return find_edge_type(graph, named)
    if candidates is None:
        names = graph.edge_sets
        candidates = [one for one in names if not (relation_of(one).startswith(REVERSE) and reverse_type(graph, one))]
    if len(candidates) != 1:
        raise InputError(f"{graph.name}: has the edge types {', '.join(candidates)}. Name one with {flag}.")
    return candidates[0]


def times_to_split(graph: Graph, pairs: EdgePairs) -> Array:
    if pairs.times is None:
        raise InputError(f"{graph.name}: its edges have no times to split by. Import it again with --time.")
    return pairs.times


def given_split(graph: Graph, name: str) -> Array:
    if EDGE_SPLIT not in graph.edge_sets[name].columns:
        raise InputError(f"{graph.name}: its edges have no split of their own. Import it again with --edge-split.")
    return np.asarray(graph.edge_sets[name].columns[EDGE_SPLIT])


def message_graph(graph: Graph, name: str, *, apart: bool) -> Graph:
    """`graph`, with the reverses of the edge type `name`, so that both ends hear of an edge.

    Between nodes of one type the reverses join the same edge type, unless they are to stay `apart`.
    """
    edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
    source, target = edges.source_type, edges.target_type
    if total(pairs.ranks, not sources_ascend(graph, edges)):
        forward = partial(edge_set, graph, [pairs], source, target, edges.undirected)
    else:  # They need no second copy.
        forward = partial(EdgeSet, edges.offsets, edges.sources, dict(pairs.columns), source, target, edges.undirected)
    if edges.undirected:
        own = {name: forward()}
    elif source == target and not apart and len(graph.edge_sets) == 1:
        own = {name: edge_set(graph, [pairs, pairs.turned()], source, target, True)}
    else:
        own = {name: forward()}
        own[reverse_name(name, source, target)] = edge_set(graph, [pairs.turned()], target, source)
    return Graph(graph.node_sets, dict(sorted((graph.edge_sets | own).items())), graph.path)


def without_copies(graph: Graph, name: str) -> Graph:
    """Without the other edge types that are this one turned round, by their name or their pairs."""
    edges = graph.edge_sets[name]
    copies, ranks = {reverse_type(graph, name) or name}, ranks_of(graph)
    for other, one in graph.edge_sets.items():
        facing = (one.source_type, one.target_type) == (edges.target_type, edges.source_type)
        is_open = facing and other != name and other not in copies
        if is_open and total(ranks, len(one.sources)) == total(ranks, len(edges.sources)) > 0:
            lists = EdgePairs.of(graph, name), EdgePairs.of(graph, other).turned()
            if len({total(ranks, pairs.hashes(0, either_way=False).sum(dtype=np.int64)) for pairs in lists}) == 1:
                copies.add(other)
    kept = {other: one for other, one in graph.edge_sets.items() if other == name or other not in copies}
    return Graph(graph.node_sets, kept, graph.path)


def kept_edges(edges: EdgeSet, mask: Array) -> EdgeSet:
    if mask.all():
        return edges
    offsets = edges.offsets - np.flatnonzero(~mask).searchsorted(edges.offsets)  # Most are usually kept.
    return replace(edges, offsets=offsets, sources=edges.sources[mask], columns=taken_columns(edges, mask))


def taken_columns(edges: EdgeSet, places: Array) -> dict[str, Column]:
    """Of the columns that a network reads. `places` may be a mask."""
    read = {key: edges.columns[key] for key in (TIME, WEIGHT, FEATURES, RELATION) if key in edges.columns}
    return {
        key: replace(one, codes=one.codes[places]) if isinstance(one, Categories) else np.asarray(one)[places]
        for key, one in read.items()
    }


def edge_features(graph: Graph, name: str) -> Array:
    """float32 [edges, features]"""
    table = edge_array(graph, name, FEATURES)
    return np.ascontiguousarray(table.reshape(len(table), math.prod(table.shape[1:])), np.float32)


def by_relation(graph: Graph) -> Graph:
    """Where one set of edges has a column of relations: an edge type for each of them. Otherwise `graph` itself."""
    (name, edges), *others = graph.edge_sets.items()
    relations = edges.columns.get(RELATION)
    if others or not isinstance(relations, Categories):
        return graph
    if len(relations.names) > MAX_TYPES:
        count = f"{len(relations.names):,} relations, and rgcn takes {MAX_TYPES:,}"
        raise InputError(f"{graph.name}: has {count}. Use --model sage, or `graphmill kge train`.")
    pairs, ends, sets = EdgePairs.of(graph, name), (edges.source_type, edges.target_type), {}
    counts = np.bincount(relations.codes, minlength=1 + (extreme(pairs.ranks, np.max, relations.codes) or 0))
    rows = np.split(np.argsort(relations.codes, kind="stable"), np.cumsum(counts)[:-1])
    spelled = [str(one) for one in relations.names.tolist()]
    short = [relation_of(one) for one in spelled]  # GraphBolt's are whole names of edge types.
    for relation, own in zip(short if len(set(short)) == len(short) else spelled, rows, strict=False):
        sets[edge_type_name(ends[0], relation, ends[1])] = edge_set(graph, [pairs.take(own)], *ends, edges.undirected)
    return Graph(graph.node_sets, dict(sorted(sets.items())), graph.path)


def edge_set(graph: Graph, pieces: list[EdgePairs], source: str, target: str, undirected: bool = False) -> EdgeSet:
    """Of a divided graph it is a collective, in which each pair goes to the rank of its target."""
    counts, names = (graph.node_sets[source].count, held_count(graph, target)), pieces[0].columns
    pieces = [piece.routed(shard) for piece in pieces] if (shard := shard_of(graph, target)) else pieces
    ends = [(piece.sources, held_rows(graph, target, piece.targets)) for piece in pieces]
    offsets, sources, order = build_adjacency(ends, *counts, with_order=bool(names))
    edges = EdgeSet(offsets, sources, {}, source, target, undirected)
    return replace(edges, columns={key: np.concatenate([one.columns[key] for one in pieces])[order] for key in names})


def find_edges(edges: EdgeSet, sources: Array, targets: Array) -> Array:
    """The position of the last edge from each source to its target, or -1."""
    low, high = edges.offsets[targets], edges.offsets[targets + 1]
    first = low.copy()
    while len(open_ := np.flatnonzero(low < high)):
        middle = (low[open_] + high[open_]) // 2
        reached = edges.sources[middle] <= sources[open_]
        low[open_[reached]], high[open_[~reached]] = middle[reached] + 1, middle[~reached]
    found = np.flatnonzero(low > first)
    out = np.full(len(sources), -1)
    out[found] = np.where(edges.sources[low[found] - 1] == sources[found], low[found] - 1, -1)
    return out
