"""Writing the stores that make up a partition: `common`, and one for each part."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.partition.manifest import (
    BLANK,
    COMMON,
    LAYOUT,
    OWN,
    RELATIONS,
    TARGET,
    WHOLE_COLUMNS,
    PartEntry,
    part_folder,
    set_name,
)
from graphmill.partition.splitting import Splitter
from graphmill.partition.sweeps import sweep
from graphmill.partition.triples import RelationShares
from graphmill.store import NODE, EdgeSet, Graph, NodeSet, StoreWriter, id_dtype, open_store
from graphmill.store.arrays import ArrayWriter, map_array
from graphmill.store.columns import Categories, Column, SparseMatrix, Text
from graphmill.store.summary import store_bytes
from graphmill.support.progress import progress

_PARTS_AT_ONCE = 48  # Each has a few files open, and some systems allow only 256.


@dataclass
class MemberWriter:
    graph: Graph
    owners: dict[str, Array]  # by type, each node's part
    shares: RelationShares | None  # of a knowledge graph
    piece: int
    folder: Path

    def write(self, parts: int) -> float:
        """Returns the share of the nodes read along edges that another part owns."""
        scratch = {name: self.folder / f"edge-parts-{at}.npy" for at, name in enumerate(self.graph.edge_sets)}
        assigned = {name: self._assign_edges(edges, scratch[name]) for name, edges in self.graph.edge_sets.items()}
        self._write_common()
        with progress("writing", parts) as advance:
            for first in range(0, parts, _PARTS_AT_ONCE):
                some = range(first, min(first + _PARTS_AT_ONCE, parts))
                self._write_parts({name: edge_parts for name, (edge_parts, _) in assigned.items()}, some)
                advance(len(some))
        for path in scratch.values():
            path.unlink(missing_ok=True)
        return sum(remote for _, remote in assigned.values()) / max(1, self.graph.num_edges * (2 if self.shares else 1))

    def describe(self, number: int) -> PartEntry:
        store = open_store(path := self.folder / part_folder(number))
        nodes = sum(store.node_sets[self._name(OWN, kind)].count for kind in self.owners)
        return PartEntry(str(store.digest), nodes, store.num_edges, store_bytes(path))

    def _name(self, role: str, kind: str) -> str:
        return set_name(role, kind, self.owners)

    def _assign_edges(self, edges: EdgeSet, scratch: Path) -> tuple[Array | None, int]:
        """Each edge's part, on disk, and how many ends another part owns.

        A graph's edges go with their targets, so their parts are not needed unless they have columns.
        """
        of_sources, remote = self.owners[edges.source_type], 0
        assigned = ArrayWriter(scratch, np.uint16) if edges.columns else None
        pieces = self.shares.assigned() if self.shares else ((*some, None) for some in sweep(edges, self.piece))
        try:
            for start, stop, span, parts in pieces:
                degrees = np.diff(edges.offsets[start : stop + 1])
                of_targets = np.repeat(self.owners[edges.target_type][start:stop], degrees)
                parts = of_targets if parts is None else parts
                ends = of_sources[edges.sources[span]], of_targets
                remote += sum(int(np.count_nonzero(owners != parts)) for owners in ends)
                if assigned:
                    assigned.append(parts)
            return map_array(scratch.parent, assigned.finish()) if assigned else None, remote
        finally:
            if assigned:
                assigned.close()

    def _write_common(self) -> None:
        graph, sets = self.graph, dict[str, NodeSet]()
        with StoreWriter.create(self.folder / COMMON) as writer:
            for kind, nodes in graph.node_sets.items():
                divided = _divided_columns(nodes)
                sets[kind] = replace(nodes, columns={k: one for k, one in nodes.columns.items() if k not in divided})
                sets[self._name(LAYOUT, kind)] = NodeSet(nodes.count, columns={"owner": self.owners[kind]})
                sets[self._name(BLANK, kind)] = NodeSet(0, columns=_without_rows(divided))
            if shares := self.shares:
                facts: dict[str, Column] = {"owner": shares.owner, "split": shares.is_split, "triples": shares.triples}
                sets[RELATIONS] = NodeSet(len(shares.owner), columns=facts)
            outlines = {
                name: replace(edges, sources=edges.sources[:0], columns=_without_rows(edges.columns))
                for name, edges in graph.edge_sets.items()
            }
            writer.commit(Graph(sets, outlines), graph._report)

    def _write_parts(self, edge_parts: dict[str, Array | None], some: range) -> None:
        with ExitStack() as stack:
            writers = [stack.enter_context(StoreWriter.create(self.folder / part_folder(number))) for number in some]
            split, parts = Splitter(writers, some.start, self.piece), [Graph({}, {}) for _ in some]
            for kind, nodes in self.graph.node_sets.items():
                own = split.members(self.owners[kind], id_dtype(nodes.count))
                columns = split.columns(_divided_columns(nodes), self.owners[kind])
                for part, members, theirs in zip(parts, own, columns, strict=True):
                    part.node_sets[kind] = NodeSet(nodes.count)
                    part.node_sets[self._name(OWN, kind)] = NodeSet(len(members), members, theirs)
            for name in self.graph.edge_sets:
                self._split_edges(split, name, edge_parts[name], parts)
            for writer, part in zip(writers, parts, strict=True):
                writer.commit(part)

    def _split_edges(self, split: Splitter, name: str, edge_parts: Array | None, parts: list[Graph]) -> None:
        edges = self.graph.edge_sets[name]
        columns = [{} for _ in parts] if edge_parts is None else split.columns(edges.columns, edge_parts)
        if self.shares and edge_parts is not None:
            tails = split.tails(edges.offsets, edge_parts, edges.sources.dtype)
            heads = split.rows(edges.sources, edge_parts)
            for part, (targets, offsets), sources, own in zip(parts, tails, heads, columns, strict=True):
                part.node_sets[TARGET] = NodeSet(len(targets), targets)
                part.edge_sets[name] = EdgeSet(offsets, sources, own, NODE, TARGET)
            return
        adjacency = split.ragged(edges.offsets, [edges.sources], self.owners[edges.target_type])
        ends = edges.source_type, self._name(OWN, edges.target_type)
        for part, (offsets, sources), own in zip(parts, adjacency, columns, strict=True):
            part.edge_sets[name] = EdgeSet(offsets, sources, own, *ends)


def _divided_columns(nodes: NodeSet) -> dict[str, Column]:
    return {key: column for key, column in nodes.columns.items() if key not in WHOLE_COLUMNS}


def _without_rows(columns: dict[str, Column]) -> dict[str, Column]:
    def blank(column: Column) -> Column:
        if isinstance(column, Text):
            return Text.of([])
        if isinstance(column, SparseMatrix):
            return SparseMatrix(np.zeros(1, np.int64), column.indices[:0], column.values[:0], column.width)
        return Categories(column.codes[:0], column.names) if isinstance(column, Categories) else column[:0]

    return {key: blank(column) for key, column in columns.items()}
