"""A store's knowledge graph, as arrays that have been checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.partition import Partition, is_partition, open_partition
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import open_verified
from graphmill.store import ENTITY_TYPE, NODE, RELATION, TIME, WEIGHT, Categories, Column, Graph
from graphmill.support.errors import InputError, suggest

PIECE = 1 << 20  # Triples that a pass over them all takes at a time.


@dataclass(frozen=True, eq=False)
class Triples:
    heads: Array
    relations: Array
    tails: Array
    weights: Array | None = None
    times: Array | None = None  # dates or numbers, as the store has them

    @classmethod
    def joined(cls, parts: Sequence[Triples]) -> Triples:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        whole: Any = [None if any(one is None for one in own) else frozen(np.concatenate(own)) for own in columns]
        return cls(*whole)

    def __len__(self) -> int:
        return len(self.heads)

    def __getitem__(self, rows: slice | Array) -> Triples:
        weights, times = (None if column is None else column[rows] for column in (self.weights, self.times))
        return Triples(self.heads[rows], self.relations[rows], self.tails[rows], weights, times)

    def pieces(self) -> Iterator[Triples]:
        return (self[start : start + PIECE] for start in range(0, len(self), PIECE))

    def queries(self, entities: int) -> tuple[Array, Array]:
        """The key of each triple's two queries, and their answers. Both are [triples, 2]: the tail is asked first."""
        ends = np.stack([self.heads, self.tails], 1).astype(np.int64)
        return query_keys(ends, self.relations[:, None], np.arange(2), entities), ends[:, ::-1]


def query_keys(anchors: Array, relations: Array, asks_head: Array | bool, entities: int) -> Array:
    """One number for a query. In order, they are grouped by relation and side."""
    keys: Array = (2 * relations.astype(np.int64) + asks_head) * entities + anchors
    return keys


class KnowledgeGraph:
    owners: tuple[Array, Array] | None = None  # On a partition, the rank of each entity and of each relation.
    multiplicity: Array | None = None  # Where the entities are a sample of a larger graph's: how many each represents.
    inherited: Triples | None = None  # On rank 0: what a warm start has learned besides the training triples.

    def __init__(self, graph: Graph, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.graph, self.name, self.entities = graph, graph.name, graph.nodes.count
        relations, types = graph.edges.columns.get(RELATION), graph.columns.get(ENTITY_TYPE)
        if not isinstance(relations, Categories):
            raise InputError(f"{self.name}: its edges have no relations. Import the file again with --triples.")
        self.relation_names, self.relations = relations.names, len(relations.names)
        self.types = types if isinstance(types, Categories) and types.codes.ndim == 1 else None
        if not graph.num_edges:
            raise InputError(f"{self.name}: has no training triples. Import some.")
        if 2 * self.relations * self.entities >= 2**63:
            raise InputError(f"{self.name}: entities times relations exceeds the limit of 2^62.")
        self.held_out = {
            name: self._checked(edges.sources, edges.targets, edges.columns)
            for name, edges in graph.edges.held_out.items()
            if len(edges)
        }

    @cached_property
    def train(self) -> Triples:
        edges = self.graph.edges
        offsets, tails = edges.offsets, np.empty(len(edges.sources), edges.sources.dtype)
        if len(offsets) != self.entities + 1 or offsets[0] or offsets[-1] != len(tails):
            raise self._damaged()
        for start in range(0, self.entities, PIECE):
            bounds = offsets[start : start + PIECE + 1]
            if (degrees := np.diff(bounds)).min() < 0 or bounds[-1] > len(tails):
                raise self._damaged()
            tails[bounds[0] : bounds[-1]] = np.arange(start, start + len(degrees), dtype=tails.dtype).repeat(degrees)
        return self._checked(edges.sources, tails, edges.columns)

    @property
    def is_divided(self) -> bool:
        """Whether each rank has only some of the training triples."""
        return bool(self.owners) and self.ranks.size > 1

    @property
    def has_times(self) -> bool:
        return TIME in self.graph.edges.columns

    def split(self, name: str) -> Triples:
        if name == "train" and self.is_divided:
            raise InputError(f"{self.name}: no rank has all the training triples. Rank them on the whole store.")
        if name != "train" and name not in self.held_out:
            remedy = suggest(name, ["train", *self.held_out])
            raise InputError(f"{self.name}: has no {name} triples. {remedy}")
        return self.train if name == "train" else self.held_out[name]

    def known(self, with_test: bool = True) -> list[Triples]:
        return [self.train, *(triples for name, triples in self.held_out.items() if with_test or name != "test")]

    def regrouped(self, train: Triples, **held_out: Triples) -> KnowledgeGraph:
        """The same store under another split."""
        other = copy(self)
        other.train, other.held_out = train, held_out
        return other

    def _held(self, partition: Partition) -> Triples:
        """Those of this rank's parts, if it has any."""
        numbers, blank = np.flatnonzero(partition.holders(self.ranks.size) == self.ranks.rank), self.graph.edges
        parts = (partition.part(number, verify=True) for number in numbers.tolist())
        own = [self._checked(one.sources, one.edge_targets(), one.edge_columns) for one in parts]
        return Triples.joined(own or [self._checked(blank.sources, blank.sources, blank.columns)])

    def _checked(self, heads: Array, tails: Array, columns: dict[str, Column]) -> Triples:
        """Kernels take every number for a row of a table."""
        relations = columns[RELATION]
        assert isinstance(relations, Categories)
        for numbers, bound in (heads, self.entities), (tails, self.entities), (relations.codes, self.relations):
            if len(numbers) != len(heads) or (len(numbers) and not 0 <= numbers.min() <= numbers.max() < bound):
                raise self._damaged()
        weights, times = (own if isinstance(own := columns.get(name), np.ndarray) else None for name in (WEIGHT, TIME))
        return Triples(frozen(heads), frozen(relations.codes), frozen(tails), weights, times)

    def _damaged(self) -> InputError:
        return InputError(f"{self.name}: is damaged: a triple names what does not exist. Import it again.")


class PartitionedKnowledgeGraph(KnowledgeGraph):
    """`train` is only what this rank holds."""

    def __init__(self, partition: Partition, ranks: Ranks) -> None:
        super().__init__(partition.graph, ranks)
        if ranks.size > partition.parts:
            raise InputError(
                f"{self.name}: has {partition.parts} parts, too few for {ranks.size} ranks. Partition again."
            )
        if partition.relation_owner is None:
            raise InputError(f"{self.name}: is divided by its nodes. Partition its store again with --by relations.")
        holders = partition.holders(ranks.size).astype(np.uint16)
        self.owners = holders[partition.owners[NODE]], holders[partition.relation_owner]
        self.train = self._held(partition)


def open_graph(path: Path, ranks: Ranks) -> KnowledgeGraph:
    if is_partition(path):
        return PartitionedKnowledgeGraph(open_partition(path, verify=True), ranks)
    return KnowledgeGraph(open_verified(path), ranks)


def open_whole(path: Path, ranks: Ranks) -> KnowledgeGraph:
    """Every rank gets all the training triples, though of a partition it reads only its own parts."""
    partition = open_partition(path, verify=True) if is_partition(path) else None
    graph = KnowledgeGraph(partition.graph if partition else open_verified(path), ranks)
    ranks.require_equal({"their data": graph.graph.digest, "its partition": partition and partition.digest})
    if partition:
        own = vars(graph._held(partition)).values()
        whole: Any = [None if one is None else frozen(np.concatenate(ranks.all_gather(one))) for one in own]
        graph.train = Triples(*whole)
    return graph
