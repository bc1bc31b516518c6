"""The nodes of a graph that is divided among ranks.

In such a graph all nodes have the whole graph's numbers, but a rank has only the edges into those that it holds. So an
edge set's `offsets` have a row for each held node, and so have the columns that are not `whole`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.store import ENTITY_TYPE, LABEL, TIME, Graph, NodeSet
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    from graphmill.runtime.ranks import Ranks

_MOST_REMEMBERED = 8


@dataclass(eq=False)
class NodeShard:
    """Those of one type that this rank answers for."""

    name: str  # what messages call the graph
    ranks: Ranks
    count: int  # over all ranks
    list_nodes: Callable[[], Array]
    holder: Callable[[Array], Array]  # each node's rank: uint16
    _remembered: list[tuple[object, Any]] = field(default_factory=list, kw_only=True)

    @cached_property
    def nodes(self) -> Array:
        """The whole graph's number for each held row, ascending."""
        return self.list_nodes()

    @cached_property
    def index(self) -> NodeIndex:
        """Of `nodes`."""
        try:
            return NodeIndex(self.count, self.nodes)
        except IndexError:
            raise self.damaged("a part has a node that does not exist") from None

    def rows_of(self, nodes: Array) -> Array:
        """For nodes that this rank holds."""
        rows = self.index.find(nodes)
        if rows.min(initial=0) < 0:
            raise self.damaged("a part lacks a node that belongs to it")
        return rows

    def holds(self, nodes: Array) -> Array:
        return np.asarray(self.index.find(nodes) >= 0)

    def gather_range(self, rows: Array, start: int, stop: int) -> Array:
        """Each rank gives the rows of its nodes among `start:stop`. Rank 0 gets all in order, and the others none."""
        received = np.concatenate(self.ranks.gather(rows))
        if self.ranks.rank:
            return received
        out = np.empty_like(received)
        out[np.argsort(self.holder(np.arange(start, stop)), kind="stable")] = received
        return out

    def remembered(self, own: object, build: Callable[[], Array]) -> Array:
        """What the collective `build` makes of the ranks' `own` objects. It runs again only if any of those is new."""
        hits = [at for at, (known, _) in enumerate(self._remembered) if known is own]
        agreed = self.ranks.all_gather_equal(np.array(hits[-1:] or [-1]))
        if hits and (agreed == hits[-1]).all():
            return self._remembered[hits[-1]][1]  # type: ignore[no-any-return]
        self._remembered = [*self._remembered[1 - _MOST_REMEMBERED :], (own, built := build())]
        return built

    def damaged(self, what: str) -> InputError:
        return InputError(
            f"{self.name}: is corrupt: {what}. `graphmill info --verify` names the file; import it again."
        )


@dataclass(frozen=True, eq=False)
class ShardedNodeSet(NodeSet):
    shard: NodeShard = field(kw_only=True)


def is_whole(column: str) -> bool:
    """Whether every rank has all rows of a node column. Those that are made on the way have names that no user can."""
    return column in (LABEL, TIME, ENTITY_TYPE) or column.startswith("\0")


def shard_of(graph: Graph, kind: str) -> NodeShard | None:
    """None where the graph is whole."""
    nodes = graph.node_sets[kind] if len(graph.node_sets) > 1 else graph.nodes
    return nodes.shard if isinstance(nodes, ShardedNodeSet) else None


def is_sharded(graph: Graph) -> bool:
    return any(isinstance(nodes, ShardedNodeSet) for nodes in graph.node_sets.values())


def held_count(graph: Graph, kind: str) -> int:
    shard = shard_of(graph, kind)
    return len(shard.nodes) if shard else graph.node_sets[kind].count


def held_counts(graph: Graph) -> dict[str, int] | None:
    return {kind: held_count(graph, kind) for kind in graph.node_sets} if is_sharded(graph) else None


def held_rows(graph: Graph, kind: str, nodes: Array) -> Array:
    """Where the `offsets` and the divided columns have these nodes, which this rank holds."""
    shard = shard_of(graph, kind)
    return shard.rows_of(nodes) if shard else nodes


def held_nodes(graph: Graph, kind: str, rows: Array) -> Array:
    """The reverse of `held_rows`."""
    shard = shard_of(graph, kind)
    return shard.nodes[rows].astype(rows.dtype, copy=False) if shard else rows
