"""The labelled nodes of one type."""

from dataclasses import dataclass, replace

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batches, batches
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.sources.edge_lists import by_relation
from graphmill.sources.message_graph import MessageGraph, extended_graph
from graphmill.sources.times import end_of_time
from graphmill.store import Graph
from graphmill.store.times import time_columns, times_of
from graphmill.tasks.examples.as_of import example_times, is_column, known_graph


@dataclass(frozen=True)
class NodeExamples:
    source: GraphSource  # It knows their times.
    node_type: str

    @property
    def splits(self) -> dict[str, Array]:
        return self.source.graph.node_sets[self.node_type].splits

    def batches(self, rows: Array, size: int, *, shuffle: bool = False, times: Array | None = None) -> Batches:
        """`times` are those at which they are judged, if not their own."""
        if times is None:
            return self.source.seeds(rows, self.node_type, size, shuffle=shuffle)
        seed = self.source.sampling.seed
        return batches(rows, size, shuffle=shuffle, seed=seed, node_type=self.node_type, times=times)


def node_messages(graph: Graph, kind: str, settings: GnnSettings) -> MessageGraph:
    """What the nodes of that type may see, and when each is an example."""
    known = known_graph(graph, settings)
    wider = known if (extended := extended_graph(graph, settings)) is graph else known_graph(extended, settings)
    messages = MessageGraph.of(by_relation(wider) if settings.model == "rgcn" else wider, known, settings)
    if not settings.temporal:
        return messages
    if settings.as_of is None:
        times = times_of(graph.node_sets[kind])
    else:
        times = example_times(graph, kind, settings.as_of) if is_column(settings.as_of) else None
    end = end_of_time(graph if time_columns(graph) else messages)  # A node without a time is asked about now.
    times = np.full(graph.node_sets[kind].count, end) if times is None else np.where(times == times, times, end)
    return replace(messages, times={kind: times})
