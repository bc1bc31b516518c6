"""The tables of a divided graph. Any rank reads any rows, and the ranks that hold them send the cells.

A rank keeps for every row its time, and for every reference where each parent's list begins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from graphmill.features.cells import Cells
from graphmill.features.tables import SOURCE, TARGET, EdgeTable, Table
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.shards import NodeShard, is_whole, shard_of
from graphmill.sources.edge_lists import EdgePairs, edge_listing, edge_set
from graphmill.sources.sharding import whole_offsets
from graphmill.store import ENTITY_TYPE, Categories, Graph, NodeSet, Text
from graphmill.store.columns import names_to_arrow


class Placement(NamedTuple):
    """Where the rows of a table, or the places of an index, lie."""

    shard: NodeShard
    holder: Callable[[Array], Array]  # each one's rank
    held: Callable[[Array], Array]  # On that rank, its position.

    @classmethod
    def of_nodes(cls, shard: NodeShard) -> Placement:
        return cls(shard, shard.holder, shard.rows_of)

    @classmethod
    def of_lists(cls, shard: NodeShard, whole: Array, own: Array) -> Placement:
        """Of the entries of a list for each node. `whole` are the offsets of all, and `own` of the held ones."""

        def held(places: Array) -> Array:
            nodes = whole.searchsorted(places, "right") - 1
            return np.asarray(places - whole[nodes] + own[shard.rows_of(nodes)])

        return cls(shard, lambda places: shard.holder(whole.searchsorted(places, "right") - 1), held)


class RemoteReader:
    """`read(argument, held positions)` on the ranks that hold some rows. It gives an array, a CSR matrix or `Text`."""

    def __init__(self, placement: Placement, read: Callable[[Any, Array], Any]) -> None:
        ranks = placement.shard.ranks
        assert ranks.service is not None, "a divided graph's tables are read inside `serving`"
        self._holder, self._rank, self._service = placement.holder, ranks.rank, ranks.service
        self._number = self._service.offer(lambda argument, rows: _as_arrays(read(argument, placement.held(rows))))

    def __call__(self, rows: Array, argument: Any = None) -> Any:
        holders = self._holder(rows := np.asarray(rows, np.int64))
        order, counts = np.argsort(holders, kind="stable"), np.bincount(holders)
        pieces = np.split(rows[order], np.cumsum(counts)[:-1])
        asked = {rank: some for rank, some in enumerate(pieces) if len(some)} or {self._rank: rows}
        answers = self._service.call(self._number, argument, asked)
        (inverse := np.empty_like(order))[order] = np.arange(len(order))
        return _joined([answers[rank] for rank in asked], inverse)


def _as_arrays(cells: Any) -> Sequence[Array]:
    if isinstance(cells, pa.Array):
        cells = cells.cast(pa.large_string())
        offsets = np.frombuffer(cells.buffers()[1], np.int64, len(cells) + 1)
        return offsets, np.frombuffer(cells.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    return (
        [cells] if isinstance(cells, np.ndarray) else [cells.data, cells.indices, cells.indptr, np.array(cells.shape)]
    )


def _joined(parts: list[list[Array]], rows: Array) -> Any:
    """The reverse of `_as_arrays`."""
    if len(parts[0]) == 1:
        return np.concatenate([cells for (cells,) in parts])[rows]
    if len(parts[0]) == 2:
        return pa.concat_arrays([names_to_arrow(Text(*part)) for part in parts]).take(rows)
    return sparse.vstack([sparse.csr_matrix(tuple(part[:3]), tuple(part[3])) for part in parts], "csr")[rows]


def divided(graph: Graph, local: Table) -> Table:
    """A collective. `local` reads the rows that this rank holds, by their positions among those."""
    table, readers = copy(local), dict[int, RemoteReader]()

    def register(placement: Placement, columns: Sequence[Any]) -> None:
        for column in (one.codes if isinstance(one, Categories) else one for one in columns):
            if isinstance(column, np.ndarray | Text):
                readers[id(column)] = RemoteReader(placement, partial(_taken, local, column))

    def take(column: Any, rows: Array) -> Any:
        return readers[id(column)](rows) if id(column) in readers else local.take(column, rows)

    if isinstance(local, EdgeTable):
        placement, indexes = _edge_indexes(graph, local)
        register(placement, list(local.edges.columns.values()))
        ends = RemoteReader(placement, lambda end, rows: local.referred(end, rows))
        table.count, vars(table)["referred"] = int(indexes[TARGET][0][-1]), lambda end, rows: ends(rows, end)
    else:
        placement, indexes = Placement.of_nodes(_shard(graph, local.name)), {}
        register(placement, [one for key, one in graph.node_sets[local.name].columns.items() if not is_whole(key)])
        for reference, parent in local.references.items():
            indexes[reference] = _index(_shard(graph, parent), *local.referring(reference))
    for _, index, places in indexes.values():
        register(places, [index])
    table.take, table.holder = take, placement.holder
    vars(table)["referring"] = lambda reference: indexes[reference][:2]
    _read_cells_remotely(table, local, placement)
    return table


def _taken(local: Table, column: Array | Text, _: None, rows: Array) -> Any:
    return local.texts(column, rows) if isinstance(column, Text) else local.take(column, rows)


def _shard(graph: Graph, kind: str) -> NodeShard:
    shard = shard_of(graph, kind)
    assert shard is not None
    return shard


def _index(shard: NodeShard, offsets: Array, rows: Array | None) -> tuple[Array, Array | None, Placement]:
    """What `Table.referring` gives, from that of the held parents; and where the places of those `rows` lie."""
    whole = shard.remembered(offsets, partial(whole_offsets, shard, offsets))
    return whole, rows, Placement.of_lists(shard, whole, offsets)


def _edge_indexes(graph: Graph, local: EdgeTable) -> tuple[Placement, dict[str, tuple[Array, Array | None, Placement]]]:
    edges, listing = local.edges, edge_listing(graph, local.name)
    ends = Graph({SOURCE: graph.node_sets[edges.source_type], "edge": NodeSet(listing.count)}, {})
    by_source = edge_set(ends, [EdgePairs(np.asarray(listing.positions), edges.sources, {})], "edge", SOURCE)
    indexes = {
        TARGET: _index(_shard(graph, edges.target_type), edges.offsets, None),
        SOURCE: _index(_shard(graph, edges.source_type), by_source.offsets, by_source.sources),
    }
    return indexes[TARGET][2], indexes


def _read_cells_remotely(table: Table, local: Table, placement: Placement) -> None:
    recoders: dict[object, Callable[[Array], Array]] = {}

    def read(asked: list[Any], rows: Array) -> Any:
        name, kind, levels = asked
        cells = local.column(name, kind)
        if levels is None:
            return cells.read(rows)
        if (key := (name, *levels)) not in recoders:
            assert cells.recode
            recoders[key] = cells.recode(levels)
        return recoders[key](rows)

    reader = RemoteReader(placement, read)

    def remote(name: str, cells: Cells) -> Cells:
        if name == ENTITY_TYPE and local.has_entity_types:
            return cells

        def recode(levels: Sequence[str]) -> Callable[[Array], Array]:
            return partial(reader, argument=[name, cells.kind, list(levels)])

        read = partial(reader, argument=[name, cells.kind, None])
        return Cells(cells.kind, read, cells.levels, recode if cells.recode else None)

    table.columns = {name: remote(name, cells) for name, cells in local.columns.items()}
    vars(table)["column"] = lambda name, *kinds: remote(name, local.column(name, *kinds))
