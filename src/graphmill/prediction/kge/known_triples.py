"""The triples that a model's store has, which a prediction may leave out."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.id_tables import IdTable
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.store.records import hash_ids, strings
from graphmill.store.segments import by_target
from graphmill.support.errors import InputError


class KnownTriples(Protocol):
    @property
    def graph(self) -> KnowledgeGraph:
        """With its splits, in the model's numbers."""

    def learned(self, entities: Array) -> Triples:
        """Training triples, among which are all that touch these."""

    def touching(self, entities: Array, indexed: bool) -> list[Triples]:
        """At least those that have one of `entities` at either end. An index pays where many small calls follow."""


class StoreTriples:
    """A run's store is opened when it is first needed, since all else works without it."""

    def __init__(self, open_graph: Callable[[], KnowledgeGraph]) -> None:
        self._open, self._lock = open_graph, threading.Lock()

    @cached_property
    def graph(self) -> KnowledgeGraph:
        return self._open()

    def learned(self, entities: Array) -> Triples:
        return self.graph.train

    def touching(self, entities: Array, indexed: bool) -> list[Triples]:
        with self._lock:
            if not indexed:
                return self.graph.known()
            indexes = self._by_end
        return [
            split[np.concatenate([order[offsets[one] : offsets[one + 1]] for one in np.unique(entities)])]
            for split, offsets, order in indexes
        ]

    @cached_property
    def _by_end(self) -> list[tuple[Triples, Array, Array]]:
        splits, count = self.graph.known(), self.graph.entities
        return [(split, *by_target(ends, count)) for split in splits for ends in (split.heads, split.tails)]


class SegmentTriples:
    """A stream's, but for those that have expired or name what has no row."""

    def __init__(self, reader: SegmentReader, entities: IdTable, relations: IdTable) -> None:
        self._reader, self._entities, self._relations = reader, entities, relations

    @property
    def graph(self) -> KnowledgeGraph:
        raise InputError(
            f"{self._reader.store.parent}: a stream holds out no triples. Its `evaluate` executor ranks each slice "
            "before it is learned, and `graphmill report` shows the figures."
        )

    def learned(self, entities: Array) -> Triples:
        return Triples.joined(self.touching(entities, False))

    def touching(self, entities: Array, indexed: bool) -> list[Triples]:
        ids, found = strings([*map(str, self._entities.ids(np.unique(entities)))]), []
        keys = hash_ids(ids)
        for records in (segment.records for segment in self._reader.segments):
            nodes, first = records.find(ids, keys), records.edge_times.searchsorted(self._reader.since)
            near = np.isin(records.sources[first:], nodes) | np.isin(records.targets[first:], nodes)
            rows = first + np.flatnonzero(near)
            heads, tails = (
                self._entities.find(records.ids.take(ends[rows]).to_pylist())
                for ends in (records.sources, records.targets)
            )
            codes = self._relations.find(records.relation_names.take(records.relations[rows]).to_pylist())
            found.append(Triples(heads, codes, tails)[np.flatnonzero((heads >= 0) & (codes >= 0) & (tails >= 0))])
        return found
