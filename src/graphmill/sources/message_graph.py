"""The graph that a `Network` reads, made alike for training, evaluation and prediction."""

from dataclasses import dataclass, field, replace

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.settings.gnn import Settings
from graphmill.sources.edge_lists import EdgePairs, by_relation, edge_features, edge_set
from graphmill.sources.times import end_of_time, graph_until, in_time_order, times_of
from graphmill.store import FEATURES, TIME, EdgeSet, Graph
from graphmill.store.edge_types import reverse_name
from graphmill.support.errors import InputError
from graphmill.tasks.examples.as_of import example_times, fixed_time, is_column


@dataclass(frozen=True, eq=False, repr=False)
class MessageGraph(Graph):
    """Its edges carry the messages."""

    featured: Graph | None = field(default=None, kw_only=True)  # the edges that have features, in both directions
    times: dict[str, Array] = field(default_factory=dict, kw_only=True)  # by type: when each node is an example

    @classmethod
    def of(cls, messages: Graph, known: Graph, settings: Settings, but_for: str | None = None) -> "MessageGraph":
        """`known` has the edges whose features may be read, `but_for` one type. `messages` is made of those."""
        featured = _featured(known, but_for) if settings.edge_features else None
        if settings.as_of is not None and settings.infers_on_samples:
            messages, featured = in_time_order(messages), featured and in_time_order(featured)
        return cls(messages.node_sets, messages.edge_sets, messages.path, featured=featured)


def known_graph(graph: Graph, settings: Settings) -> Graph:
    """Where the labels hold at one time, what was there by then."""
    time = fixed_time(graph, settings.as_of)
    return graph if time is None else graph_until(graph, time)


def node_messages(graph: Graph, kind: str, settings: Settings) -> MessageGraph:
    known = known_graph(graph, settings)
    messages = MessageGraph.of(by_relation(known) if settings.model == "rgcn" else known, known, settings)
    if not settings.temporal:
        return messages
    if settings.as_of is None:
        times = times_of(graph.node_sets[kind])
    else:
        times = example_times(graph, kind, settings.as_of) if is_column(settings.as_of) else None
    end = end_of_time(graph)  # A node without a time is asked about now.
    times = np.full(graph.node_sets[kind].count, end) if times is None else np.where(times == times, times, end)
    return replace(messages, times={kind: times})


def times_of_nodes(graph: Graph, kind: str, nodes: Array) -> Array | None:
    """When they are examples, in a temporal node task."""
    return graph.times[kind][nodes] if isinstance(graph, MessageGraph) and kind in graph.times else None


def featured_graph(graph: Graph) -> Graph:
    if not (isinstance(graph, MessageGraph) and graph.featured):
        raise InputError(f"{graph.name}: this model reads the features of edges. Use gm.predict.")
    return graph.featured


def featured_types(graph: Graph, but_for: str | None = None) -> list[str]:
    return [name for name, edges in graph.edge_sets.items() if FEATURES in edges.columns and name != but_for]


def _featured(graph: Graph, but_for: str | None) -> Graph | None:
    edge_sets: dict[str, EdgeSet] = {}
    for name in featured_types(graph, but_for):
        edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
        columns = {FEATURES: edge_features(graph, name)} | ({} if pairs.times is None else {TIME: pairs.times})
        edge_sets[name] = replace(edges, columns=dict(columns))
        if not edges.undirected:
            turned = [EdgePairs(pairs.targets, pairs.sources, columns)]
            reverse = reverse_name(name, edges.source_type, edges.target_type)
            edge_sets.setdefault(reverse, edge_set(graph, turned, edges.target_type, edges.source_type))
    return Graph(graph.node_sets, dict(sorted(edge_sets.items())), graph.path) if edge_sets else None
