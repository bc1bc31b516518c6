"""Questions about a whole graph, of which each rank may hold only a share.

All of it is collective on a divided graph, and costs nothing on a whole one. So the code that splits, turns and sorts
edges is written once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.shards import NodeShard, ShardedNodeSet, is_whole, shard_of
from graphmill.store import Graph, id_dtype

ALONE = Ranks()

_PIECE_ROWS = 1 << 20  # that travel in one exchange
_SPLITTER_SAMPLE = 64  # values for each rank


def ranks_of(graph: Graph) -> Ranks:
    """Those among which it is divided."""
    return next((one.shard.ranks for one in graph.node_sets.values() if isinstance(one, ShardedNodeSet)), ALONE)


def summed(ranks: Ranks, counts: Array) -> Array:
    if ranks.size > 1:
        ranks.all_reduce(counts := counts.copy())
    return counts


def total(ranks: Ranks, count: Any) -> int:
    return int(summed(ranks, np.array([count], np.int64))[0])


def anywhere(ranks: Ranks, mask: Array) -> Array:
    """Where any rank's is true."""
    if ranks.size == 1:
        return mask
    either = np.bitwise_or.reduce(ranks.all_gather_equal(np.packbits(mask)))
    return np.unpackbits(either, count=mask.size).view(bool).reshape(mask.shape)


def gathered(ranks: Ranks, rows: Array) -> Array:
    """One rank's after another's."""
    return rows if ranks.size == 1 else np.concatenate(ranks.all_gather(rows))


def extreme(ranks: Ranks, reduce: Callable[[Array], Any], values: Array) -> Any:
    """Such as the least or the greatest of all ranks' values; None if there is none."""
    own = gathered(ranks, np.array([reduce(values)]) if len(values) else values[:0])
    return reduce(own) if len(own) else None


def edge_total(graph: Graph) -> int:
    return total(ranks_of(graph), graph.num_edges)


def routed(ranks: Ranks, to: Callable[[slice], Array], columns: Sequence[Array]) -> list[Array]:
    """Each row goes to the rank that `to` gives for it, a piece at a time. Those of one sender keep their order."""
    count, received = len(columns[0]), [[column[:0]] for column in columns]
    for start in range(0, int(ranks.all_gather_equal(np.array([count])).max()), _PIECE_ROWS):
        peers = to(piece := slice(start, start + _PIECE_ROWS))
        order, counts, coming = np.argsort(peers, kind="stable"), np.bincount(peers, minlength=ranks.size), None
        for column, pieces in zip(columns, received, strict=True):
            rows, coming = ranks.all_to_all(column[piece][order], counts, coming)
            pieces.append(rows)
    return [np.concatenate(received.pop(0)) for _ in columns]


def answered(ranks: Ranks, peers: Array, values: Array, answer: Callable[[Array], Array]) -> Array:
    """A row for each of the `values`: what `answer` makes of it on the rank that `peers` names."""
    if ranks.size == 1:
        return answer(values)
    order, counts = np.argsort(peers, kind="stable"), np.bincount(peers, minlength=ranks.size)
    asked, coming = ranks.all_to_all(values[order], counts)
    came = ranks.all_to_all(answer(asked), coming, counts)[0]
    (out := np.empty_like(came))[order] = came
    return out


def is_anywhere(ranks: Ranks, wanted: Array, keys: Array) -> Array:
    """`np.isin` of integers, among the `keys` of all ranks."""
    if ranks.size > 1:
        (keys,) = routed(ranks, lambda piece: keys[piece] % ranks.size, [keys])
    return answered(ranks, wanted % ranks.size, wanted, lambda asked: np.isin(asked, keys))


def share_of(graph: Graph, kind: str, ranks: Ranks) -> NodeShard | None:
    """The nodes that a rank answers for: those that it holds, or of a whole graph every so many."""
    return shard_of(graph, kind) or in_turn(graph.name, graph.node_sets[kind].count, ranks)


def in_turn(name: str, count: int, ranks: Ranks) -> NodeShard | None:
    """None for a lone rank."""
    own = partial(np.arange, ranks.rank, count, ranks.size, dtype=id_dtype(count))
    shard = NodeShard(name, ranks, count, own, lambda nodes: (nodes % ranks.size).astype(np.uint16))
    return shard if ranks.size > 1 else None


@dataclass(frozen=True, eq=False)
class Listing:
    """Where this rank's items stand in a list of all ranks' items, such as a type's nodes or a store's edges."""

    ranks: Ranks
    count: int  # of the whole list
    starts: Array | None = None  # ascending, of each item or each run of items; None where this rank has all
    runs: Array | None = None  # If the items lie in runs: the offsets of those among this rank's items.

    @classmethod
    def of_nodes(cls, graph: Graph, kind: str) -> Listing:
        shard = shard_of(graph, kind)
        return cls(shard.ranks, shard.count, shard.nodes) if shard else cls(ALONE, graph.node_sets[kind].count)

    @classmethod
    def by_node(cls, shard: NodeShard, offsets: Array) -> Listing:
        """Of lists that lie one after another in the order of their nodes. `offsets` are those of the held ones."""
        whole = whole_offsets(shard, offsets)
        return cls(shard.ranks, int(whole[-1]), whole[shard.nodes].astype(id_dtype(int(whole[-1]))), offsets)

    @cached_property
    def positions(self) -> Array | None:
        """Of each of this rank's items."""
        if self.starts is None or self.runs is None:
            return self.starts
        positions = np.repeat((self.starts - self.runs[:-1]).astype(self.starts.dtype), np.diff(self.runs))
        positions += np.arange(len(positions), dtype=positions.dtype)
        return positions

    def positions_of(self, items: Array) -> Array:
        """`positions[items]`, without the others."""
        if self.starts is None or self.runs is None:
            return items if self.starts is None else self.starts[items]
        runs = self.runs.searchsorted(items, "right") - 1
        return np.asarray(self.starts[runs] + (items - self.runs[runs]))

    def array(self, own: Array) -> Array:
        """The whole list's values, from those of this rank's items."""
        return own if self.starts is None else ShardedArray(self, own)  # type: ignore[return-value]

    def find(self, positions: Array) -> tuple[Array | slice, Array]:
        """Which of these are this rank's, and which of its items they are."""
        if self.starts is None:
            return slice(None), positions
        if not len(self.starts):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        order, at = np.argsort(positions), np.empty(len(positions), np.int64)  # A search in order stays in the cache.
        at[order] = self.starts.searchsorted(positions[order].astype(self.starts.dtype), "right").clip(1) - 1
        first, end = (at, at + 1) if self.runs is None else (self.runs[at], self.runs[at + 1])
        items = first + (positions - self.starts[at])
        own = np.flatnonzero((first <= items) & (items < end))
        return own, items[own]

    def subset(self, items: Array) -> Listing:
        """The list of those that the ranks choose among their own, ascending."""
        if self.positions is None:
            return Listing(self.ranks, len(items))
        index = NodeIndex(self.count, chosen := self.positions[items])
        index.merge(self.ranks.all_reduce)
        return Listing(self.ranks, index.size, index.find(chosen))

    def joined(self, own: Array | slice, rows: Array, count: int) -> Array:
        """`count` rows, of which each rank gives its `own`."""
        if self.starts is None:
            return rows
        out = np.zeros((count, *rows.shape[1:]), rows.dtype)
        out[own] = rows
        if out.size:  # Each byte is one rank's, so their sum is that.
            self.ranks.all_reduce(out.reshape(-1).view(np.uint8 if out.itemsize % 4 else np.int32))
        return out

    def computed(self, positions: Array, compute: Callable[[Array], Array]) -> Array:
        """A row for each of the same `positions` on every rank. `compute` is given those items that the rank has."""
        own, items = self.find(positions)
        return self.joined(own, compute(items), len(positions))

    def anywhere(self, mask: Array) -> Array:
        return anywhere(self.ranks, mask)


@dataclass(frozen=True, eq=False)
class ShardedArray:
    """An array of which each rank has some rows. All ranks index it alike, and each gets all the rows that it names."""

    listing: Listing
    local: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.listing.count, *self.local.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.local.dtype

    @property
    def flags(self) -> Any:
        """Those of an array in memory, for what asks whether it is a mapped file."""
        return np.empty(0).flags

    def __len__(self) -> int:
        return self.listing.count

    def __getitem__(self, rows: Array | slice) -> Array:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return self.listing.computed(rows, self.local.__getitem__)

    def __setitem__(self, rows: Array, values: Array) -> None:
        own, items = self.listing.find(rows)
        self.local[items] = values[own]

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("the rows of this array are divided among ranks, and are read by an index")


@dataclass(frozen=True, eq=False)
class FetchedRows:
    """Some rows of a sharded array, which one rank can then read by their positions in the whole."""

    positions: Array  # ascending
    rows: Array

    def __getitem__(self, positions: Array) -> Array:
        return np.asarray(self.rows[self.positions.searchsorted(positions)])


def readable(values: Array, positions: Array) -> Array:
    """`values`, such that each rank can read any of the `positions`, which all give alike, without the others."""
    whole: Any = values
    return FetchedRows(own := np.unique(positions), whole[own]) if isinstance(whole, ShardedArray) else values  # type: ignore[return-value]


def joint_shard(graph: Graph) -> NodeShard | None:
    """Of the nodes of all types, numbered on from one type to the next."""
    shards = [one.shard for one in graph.node_sets.values() if isinstance(one, ShardedNodeSet)]
    if len(shards) < 2:
        return next(iter(shards), None)
    firsts = np.cumsum([0, *(shard.count for shard in shards)]).tolist()
    nodes = np.concatenate([shard.nodes + first for shard, first in zip(shards, firsts, strict=False)])

    def holder(wanted: Array) -> Array:
        holders = np.empty(len(wanted), np.uint16)
        for shard, first in zip(shards, firsts, strict=False):
            own = (wanted >= first) & (wanted < first + shard.count)
            holders[own] = shard.holder(wanted[own] - first)
        return holders

    return NodeShard(graph.name, shards[0].ranks, firsts[-1], lambda: nodes, holder)


def by_node(graph: Graph, kind: str, own: Array) -> Array:
    """A row for every node of the type, from those of the held ones."""
    return Listing.of_nodes(graph, kind).array(own)


def own_rows(values: Array) -> Array:
    """Those that this rank has."""
    whole: Any = values
    return whole.local if isinstance(whole, ShardedArray) else values


def held_at(values: Array, positions: Array) -> Array:
    """`values[positions]`, for rows that this rank has. It is no collective."""
    whole: Any = values
    return np.asarray(
        whole.local[whole.listing.find(positions)[1]] if isinstance(whole, ShardedArray) else values[positions]
    )


def whole_column(graph: Graph, kind: str, key: str) -> Array:
    column = np.asarray(graph.node_sets[kind].columns[key])
    return column if is_whole(key) else by_node(graph, kind, column)[:]


def whole_offsets(shard: NodeShard, offsets: Array) -> Array:
    """int64 [nodes + 1], from those of the held nodes."""
    whole = np.zeros(shard.count + 1, np.int64)
    whole[shard.nodes + 1] = np.diff(offsets)
    shard.ranks.all_reduce(whole)
    return np.cumsum(whole, out=whole)


def kth_least(values: Array, k: int) -> Any:
    if own_rows(values) is values:
        return np.partition(values, k)[k]
    return values[latest_first(values)[np.array([len(values) - 1 - k])]][0]


def latest_first(values: Array) -> Array:
    """`argsort(values, kind="stable")[::-1]`. Of a sharded array, each rank sorts and keeps a range of the values."""
    whole: Any = values
    if not isinstance(whole, ShardedArray):
        return np.argsort(values, kind="stable")[::-1]
    ranks, count, own, positions = whole.listing.ranks, len(whole), whole.local, whole.listing.positions
    assert positions is not None
    picks = np.unique(np.linspace(0, count - 1, _SPLITTER_SAMPLE * ranks.size).astype(np.int64))[:count]
    order = np.argsort(sample := whole[picks], kind="stable")
    cuts = order[len(order) * np.arange(1, ranks.size) // ranks.size] if count else order

    def to(piece: slice) -> Array:
        peers = np.zeros(len(own[piece]), np.uint16)
        for value, position in zip(sample[cuts], picks[cuts], strict=True):  # As a sort does, gaps go last.
            gap, gaps = value != value, own[piece] != own[piece]
            ties = gaps if gap else own[piece] == value
            peers += (~gaps if gap else own[piece] < value) | (ties & (positions[piece] < position))
        return peers

    received, origins = routed(ranks, to, [own, positions])
    first = int(ranks.all_gather_equal(np.array([len(origins)]))[: ranks.rank].sum())
    listing = Listing(ranks, count, np.arange(first, first + len(origins), dtype=positions.dtype))
    return listing.array(origins[np.lexsort((origins, received))[::-1]])
