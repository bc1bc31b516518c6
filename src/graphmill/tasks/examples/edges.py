"""The labelled edges of one type."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphmill.ingest.edges import ROW
from graphmill.ingest.labels import Labels, known, read_labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS, scramble, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Batches, pair_batches
from graphmill.settings.gnn import TYPED_MODELS, GnnSettings
from graphmill.sources.edge_lists import (
    EdgePairs,
    edge_features,
    given_split,
    message_graph,
    times_to_split,
    without_copies,
)
from graphmill.sources.edge_rows import given_edges
from graphmill.sources.message_graph import MessageGraph, extended_graph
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
        return EdgePairs.of(self.whole, self.name)

    @cached_property
    def features(self) -> Array | None:
        return edge_features(self.whole, self.name) if FEATURES in self.whole.edge_sets[self.name].columns else None

    @cached_property
    def given(self) -> Array:
        return given_edges(self.whole, self.name)

    @cached_property
    def splits(self) -> dict[str, Array]:
        """Of those that have a label."""
        graph, settings, labels = self.whole, self.settings, edge_labels(self.whole, self.name)
        edges = self.given[:0] if labels is None else self.given[known(labels)[self.given]]
        if settings.split == "given":
            codes = given_split(graph, self.name)[edges]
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
            batch[EDGES] = rows, self.features

        pairs, seed = self.pairs.take(rows), self.settings.seed
        ends = pairs.sources, pairs.targets
        times = times_to_split(self.graph, pairs) if times is None and self.settings.temporal else times
        seeds = pair_batches(self.graph, *ends, size, edge_type=self.name, times=times, shuffle=shuffle, seed=seed)
        return seeds.map(note)


def edge_labels(graph: Graph, name: str, kind: Any = None) -> Labels | None:
    """`kind` is that of import's --label-kind, for labels that it stored as they were."""
    labels = graph.edge_sets[name].columns.get(LABEL)
    if isinstance(labels, np.ndarray) and ROW not in graph.edge_sets[name].columns:  # from another tool's layout
        return read_labels(labels, f"{graph.name}, the edges' labels", Options(label_kind=kind))
    return labels if isinstance(labels, np.ndarray | Categories) else None
