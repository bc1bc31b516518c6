"""Opening a partition. A machine needs partition.json, `common`, and the parts of its own ranks alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from graphmill.partition.manifest import (
    BLANK,
    COMMON,
    LAYOUT,
    MANIFEST,
    OWN,
    REDO,
    RELATIONS,
    TARGET,
    PartitionManifest,
    part_folder,
    read_manifest,
    set_name,
)
from graphmill.store import Column, Graph, NodeSet, open_store, verify_store
from graphmill.store import manifest as stores
from graphmill.store.whole_graphs import are_whole_graphs
from graphmill.support.errors import InputError

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class PartitionedGraph(Graph):
    """The outline of a partitioned graph: ids, labels, times, splits, held-out edges and the edges' `offsets`.

    It has no edge's source, and its other columns have no rows, so whatever reads them fails. Its digest is the whole
    store's.
    """

    total_edges: int = 0

    @property
    def num_edges(self) -> int:
        return self.total_edges


@dataclass(frozen=True, eq=False, repr=False)
class GraphPart:
    """All node numbers are the whole graph's. The edges into `targets[i]` come from `sources[offsets[i]:offsets[i+1]]`,
    in the store's order. In a graph the targets are the part's own nodes; in a knowledge graph they are its tails."""

    nodes: Array  # those that it owns, ascending
    columns: dict[str, Column]  # a row for each of `nodes`
    targets: Array  # ascending
    offsets: Array  # int64 [targets + 1]
    sources: Array  # [edges]
    edge_columns: dict[str, Column]  # a row for each of `sources`

    def edge_targets(self) -> Array:
        """The target of each edge, in a new array."""
        return np.repeat(self.targets, np.diff(self.offsets))


class Partition:
    def __init__(self, path: Path, manifest: PartitionManifest, common: Graph) -> None:
        self.path, self.manifest, self.parts = path, manifest, len(manifest.parts)
        sets: Any = {name: nodes.columns for name, nodes in common.node_sets.items()}
        types = manifest.node_types
        self.blank: dict[str, dict[str, Column]] = {kind: sets[set_name(BLANK, kind, types)] for kind in types}
        nodes = {kind: replace(common.node_sets[kind], columns=sets[kind] | self.blank[kind]) for kind in types}
        self.graph = PartitionedGraph(
            nodes, common.edge_sets, path, manifest.store_digest, manifest.edges, _report=common._report
        )
        # By type, uint16 [nodes]: each node's part.
        self.owners: dict[str, Array] = {kind: sets[set_name(LAYOUT, kind, types)]["owner"] for kind in types}
        relations = sets.get(RELATIONS, {})  # Each of these is [relations], or None unless this is a knowledge graph.
        self.relation_owner: Array | None = relations.get("owner")  # the part with all, or the most, of its triples
        self.relation_is_split: Array | None = relations.get("split")  # whether other parts have some too
        self.relation_triples: Array | None = relations.get("triples")

    @property
    def digest(self) -> str:
        """Equal for partitions of the same store into the same parts."""
        digests = [self.manifest.common_digest, *(part.digest for part in self.manifest.parts)]
        return xxhash.xxh3_128_hexdigest("".join(digests).encode())

    def holders(self, ranks: int) -> Array:
        """The rank of each part, ascending. With fewer ranks than parts a rank holds several; with more, some none."""
        return np.arange(self.parts) * ranks // self.parts

    def part(self, number: int, *, verify: bool = False) -> GraphPart:
        """Of a graph with one type of node and one of edge."""
        store = self._store(number, verify)
        own, edges = store.node_sets[set_name(OWN, self.graph.node_type(None), self.owners)], store.edges
        targets = store.node_sets.get(TARGET, own)
        assert isinstance(own.ids, np.ndarray) and isinstance(targets.ids, np.ndarray)
        return GraphPart(own.ids, own.columns, targets.ids, edges.offsets, edges.sources, edges.columns)

    def share(self, number: int, *, verify: bool = False) -> Graph:
        """A part's own nodes of each type, whose `ids` are the whole graph's numbers, and the edges into them."""
        store = self._store(number, verify)
        nodes: dict[str, NodeSet] = {kind: store.node_sets[set_name(OWN, kind, self.owners)] for kind in self.owners}
        return Graph(nodes, store.edge_sets, store.path)

    def _store(self, number: int, verify: bool) -> Graph:
        return _open_member(self.path, part_folder(number), self.manifest.parts[number].digest, verify)


def is_partition(path: str | Path) -> bool:
    return Path(path, MANIFEST).is_file()


def holds_whole_graphs(path: object) -> bool:
    """False for anything that is not the path of a store of those, or of a partition of one."""
    if not isinstance(path, str | Path):
        return False
    store = Path(path, COMMON) if is_partition(path) else Path(path)
    return (store / stores.MANIFEST).is_file() and are_whole_graphs(stores.read_manifest(store).edge_types)


def open_partition(path: str | Path, *, verify: bool = False) -> Partition:
    """Map what all ranks share. With `verify` it is compared with its checksums first."""
    manifest = read_manifest(Path(path))
    return Partition(Path(path), manifest, _open_member(Path(path), COMMON, manifest.common_digest, verify))


def _open_member(path: Path, name: str, digest: str, verify: bool) -> Graph:
    if not (path / name).is_dir():
        raise InputError(f"{path / name}: is missing, and this process needs it. {REDO}")
    store = open_store(path / name)
    if store.digest != digest:
        raise InputError(f"{path / name}: belongs to another partition than {path / MANIFEST}. {REDO}")
    if verify:
        verify_store(path / name)
    return store
