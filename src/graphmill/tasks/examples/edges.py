"""The labelled edges of one type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from graphmill.ingest.edges import ROW
from graphmill.ingest.labels import Labels, known, read_labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS, scramble, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Batches, batches, pair_batches
from graphmill.sampling.batch import Pairs
from graphmill.sampling.edge_columns import seed_times
from graphmill.sampling.shards import is_sharded
from graphmill.settings.gnn import TYPED_MODELS, GnnSettings
from graphmill.sources.base import items_of
from graphmill.sources.edge_lists import (
    EdgePairs,
    edge_features,
    edge_listing,
    given_split,
    message_graph,
    times_to_split,
    without_copies,
)
from graphmill.sources.edge_rows import given_edges
from graphmill.sources.message_graph import MessageGraph, extended_graph
from graphmill.sources.sharding import readable
from graphmill.store import FEATURES, LABEL, Categories, Graph
from graphmill.tasks.examples.as_of import known_graph

EDGES = "edge examples"  # in a batch: the rows that its items count in, and all edges' features


@dataclass(frozen=True)
class EdgeExamples:
    whole: Graph
    name: str
    settings: GnnSettings

    @cached_property
    def graph(self) -> MessageGraph:
        """Every edge is known to exist, whatever its label's split."""
        settings, name = self.settings, self.name
        known = known_graph(own := without_copies(self.whole, name), settings)
        wider = known if (extended := extended_graph(own, settings, name)) is own else known_graph(extended, settings)
        messages = message_graph(wider, name, apart=settings.model in TYPED_MODELS or len(self.whole.edge_sets) > 1)
        return MessageGraph.of(messages, known, settings, but_for=name)

    @cached_property
    def pairs(self) -> EdgePairs:
        """By position in the store. On a divided graph the ranks index them alike, as they do `features`."""
        return EdgePairs.of(self.whole, self.name).of_all_ranks()

    @cached_property
    def features(self) -> Array | None:
        if FEATURES not in self.whole.edge_sets[self.name].columns:
            return None
        return edge_listing(self.whole, self.name).array(edge_features(self.whole, self.name))

    @cached_property
    def given(self) -> Array:
        return given_edges(self.whole, self.name)

    @cached_property
    def splits(self) -> dict[str, Array]:
        """Of those that have a label."""
        graph, settings, labels = self.whole, self.settings, edge_labels(self.whole, self.name)
        edges = self.given[:0] if labels is None else self.given[known(labels)[self.given]]
        if settings.split == "given":
            codes = edge_listing(graph, self.name).array(given_split(graph, self.name))[edges]
        elif settings.split == "time":
            codes = split_in_order(times_to_split(graph, self.pairs)[edges], settings.split_fractions)
        else:
            draws = np.arange(len(edges))
            if graph.edge_sets[self.name].undirected:  # One that is listed each way would tell its own label.
                _, firsts, pairs = np.unique(self.pairs.take(edges).keys(either_way=True), True, True)
                draws = firsts[pairs]
            codes = split_in_order(scramble(draws, settings.seed), settings.split_fractions)
        return {name: edges[codes == code] for code, name in enumerate(SPLITS)}

    def batches(self, rows: Array, size: int, *, shuffle: bool = False, times: Array | None = None) -> Batches:
        """`times` are those at which they are judged, if not their own."""

        def note(batch: Batch) -> None:
            batch[EDGES] = rows, None if self.features is None else readable(self.features, rows[items_of(batch)])

        seed = self.settings.seed
        if is_sharded(self.whole):  # Only a batch's ends are fetched, as it is made.
            seeds = batches(rows, size, shuffle=shuffle, seed=seed, times=times)
            return seeds.map(self._fetch_ends).map(note)
        pairs = self.pairs.take(rows)
        ends = pairs.sources, pairs.targets
        times = times_to_split(self.graph, pairs) if times is None and self.settings.temporal else times
        seeds = pair_batches(self.graph, *ends, size, edge_type=self.name, times=times, shuffle=shuffle, seed=seed)
        return seeds.map(note)

    def new_batches(self, sources: Array, targets: Array, features: Array | None, times: Array, size: int) -> Batches:
        """Of edges that the graph does not have."""

        def note(batch: Batch) -> None:
            batch[EDGES] = np.arange(len(times)), features

        return pair_batches(self.graph, sources, targets, size, edge_type=self.name, times=times).map(note)

    def _fetch_ends(self, batch: Batch) -> None:
        pairs, edges = self.pairs.take(batch.seeds.numpy()), self.whole.edge_sets[self.name]
        if batch.times is None and self.settings.temporal:
            batch.times = torch.from_numpy(seed_times(times_to_split(self.graph, pairs), len(pairs)))
        ends = (torch.from_numpy(nodes.astype(np.int64)) for nodes in (pairs.sources, pairs.targets))
        batch.pairs = Pairs(self.name, edges.source_type, edges.target_type, next(ends), next(ends), batch.times)
        batch.seeds, batch.node_type = batch.pairs.sources, edges.source_type


def edge_labels(graph: Graph, name: str, kind: Any = None) -> Labels | None:
    """`kind` is that of import's --label-kind, for labels that it stored as they were."""
    labels = graph.edge_sets[name].columns.get(LABEL)
    if is_sharded(graph) and isinstance(labels, np.ndarray | Categories):  # Every rank scores them, as those of nodes.
        whole = edge_listing(graph, name).array(labels.codes if isinstance(labels, Categories) else labels)[:]
        labels = replace(labels, codes=whole) if isinstance(labels, Categories) else whole
    if isinstance(labels, np.ndarray) and ROW not in graph.edge_sets[name].columns:  # from another tool's layout
        return read_labels(labels, f"{graph.name}, the edges' labels", Options(label_kind=kind))
    return labels if isinstance(labels, np.ndarray | Categories) else None
