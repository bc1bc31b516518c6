"""From a partition to the graph that a rank holds: its parts' rows and edges, under the whole graph's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.partition import Partition
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.checks import damaged, in_range
from graphmill.sampling.shards import NodeShard, ShardedNodeSet, is_sharded, is_whole
from graphmill.sources.histories import offsets_of, spans
from graphmill.sources.shard import join_offsets, join_sparse
from graphmill.sources.sharding import Listing, ranks_of, total
from graphmill.store import Categories, Column, EdgeList, EdgeSet, Graph, NodeSet, SparseMatrix, Text, id_dtype
from graphmill.store.graph import imported
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory


def held_graph(partition: Partition, ranks: Ranks) -> Graph:
    """A collective. One part stays mapped, and several are copied into one."""
    outline, holders = partition.graph, partition.holders(ranks.size).astype(np.uint16)
    if partition.manifest.kind != "graph":
        raise InputError(
            f"{outline.name}: is a knowledge graph, divided by relations for `kge train`. For a network, partition its "
            "store again with --by nodes."
        )
    numbers = np.flatnonzero(holders == ranks.rank).tolist()
    size, memory = sum(partition.manifest.parts[number].bytes for number in numbers), machine_memory()
    if len(numbers) > 1 and 2 * size * ranks.local_size > memory:
        raise InputError(
            f"{outline.name}: has {partition.parts} parts for {ranks.size} ranks. A rank joins its parts in memory, "
            f"and {len(numbers)} of {format_size(size)} in all do not fit. Start a rank for each part."
        )
    parts = [partition.share(number, verify=size * ranks.local_size <= memory // 2) for number in numbers]
    node_sets, orders = dict[str, ShardedNodeSet](), dict[str, Array | None]()
    try:
        for kind in outline.node_sets:
            node_sets[kind], orders[kind] = _nodes(partition, kind, [one.node_sets[kind] for one in parts], ranks)
        edge_sets = {
            name: _edges(
                edges,
                [one.edge_sets[name] for one in parts],
                orders[edges.target_type],
                node_sets[edges.target_type].shard,
            )
            for name, edges in outline.edge_sets.items()
        }
    except IndexError:
        raise damaged(outline, "a node's edges or features lie outside their array") from None
    return imported(Graph(dict(node_sets), edge_sets, outline.path, outline.digest), outline._report)


def as_whole(graph: Graph) -> Graph:
    """What a lone rank holds, as an ordinary graph."""
    nodes = {kind: NodeSet(one.count, one.ids, one.columns, one.splits) for kind, one in graph.node_sets.items()}
    return imported(Graph(nodes, graph.edge_sets, graph.path, graph.digest), graph._report)


def with_whole_sizes(graph: Graph) -> Graph:
    """For what only counts: each type has as many edges as on all ranks together, though none can be read."""
    if not is_sharded(graph):
        return graph
    edge_sets = {
        name: replace(one, sources=np.broadcast_to(-1, total(ranks_of(graph), len(one.sources))))
        for name, one in graph.edge_sets.items()
    }
    return replace(as_whole(graph), edge_sets=edge_sets)


def _nodes(partition: Partition, kind: str, parts: list[NodeSet], ranks: Ranks) -> tuple[ShardedNodeSet, Array | None]:
    """And the order in which the parts' rows were joined, if they were."""
    outline, owner, blank = partition.graph.node_sets[kind], partition.owners[kind], partition.blank[kind]
    if not in_range(owner, partition.parts):
        raise damaged(partition.graph, "a node belongs to a part that does not exist")
    members, order = [np.asarray(one.ids) for one in parts], None
    if len(parts) == 1:
        (nodes,) = members
    else:
        nodes = np.concatenate([np.empty(0, id_dtype(outline.count)), *members])
        nodes = nodes[order := np.argsort(nodes)]
    holders = partition.holders(ranks.size).astype(np.uint16)
    shard = NodeShard(
        partition.graph.name, ranks, outline.count, lambda: nodes, lambda wanted: holders.take(owner.take(wanted))
    )
    columns = dict(outline.columns)
    for key, column in outline.columns.items():
        if key in blank:
            columns[key] = column = joined_rows([column, *(one.columns[key] for one in parts)], order)
        if key in blank and is_whole(key):  # Version 1 drew the line elsewhere.
            columns[key] = Listing(ranks, outline.count, nodes).array(np.asarray(column))[:]
        elif key not in blank and not is_whole(key):
            columns[key] = joined_rows([column], nodes)
    return ShardedNodeSet(outline.count, outline.ids, columns, outline.splits, shard=shard), order


def _edges(outline: EdgeSet, parts: list[EdgeSet], order: Array | None, shard: NodeShard) -> EdgeSet:
    if order is None:
        offsets, places = parts[0].offsets, None
    else:
        joined = join_offsets([one.offsets for one in parts])
        places, offsets = spans(joined[order], joined[order + 1])[0], offsets_of(np.diff(joined)[order])
    sources: Any = joined_rows([outline.sources, *(one.sources for one in parts)], places)
    columns = {
        key: joined_rows([blank, *(one.columns[key] for one in parts)], places)
        for key, blank in outline.columns.items()
    }
    shard.remembered(offsets, lambda: outline.offsets)
    held_out = {}
    for split, edges in outline.held_out.items():
        own = np.flatnonzero(shard.holds(edges.targets))
        theirs = {key: joined_rows([column], own) for key, column in edges.columns.items()}
        held_out[split] = EdgeList(edges.sources[own], edges.targets[own], theirs)
    return replace(outline, offsets=offsets, sources=sources, columns=columns, held_out=held_out)


def joined_rows(pieces: Sequence[Any], rows: Array | None) -> Column:
    """The `rows` of columns that stand one under another. With None, the last of them as it is."""
    first = pieces[0]
    if rows is None:
        return pieces[-1]  # type: ignore[no-any-return]
    if isinstance(first, SparseMatrix):
        return join_sparse(list(pieces), rows)
    if isinstance(first, Categories):
        return replace(first, codes=np.asarray(joined_rows([one.codes for one in pieces], rows)))
    if isinstance(first, Text):
        offsets = join_offsets([one.offsets for one in pieces])
        places, ends = spans(offsets[rows], offsets[rows + 1])
        return Text(ends, np.asarray(joined_rows([one.utf8 for one in pieces], places)))
    if len(pieces) == 1:
        return np.asarray(first[rows])
    out, start = np.empty((len(rows), *first.shape[1:]), first.dtype), 0
    for piece in pieces:  # Not joined first, which would take as much again.
        own = np.flatnonzero((rows >= start) & (rows < start + len(piece)))
        out[own], start = piece[rows[own] - start], start + len(piece)
    return out
