"""The graph whose edges carry a model's messages, made alike for training, evaluation and prediction."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.neighborhoods import Frontier
from graphmill.settings.gnn import TYPED_MODELS, GnnSettings
from graphmill.sources.edge_lists import EdgePairs, edge_features, edge_set, message_graph
from graphmill.sources.edge_rows import with_edge_rows
from graphmill.sources.times import always_there, in_time_order
from graphmill.store import FEATURES, TIME, EdgeSet, Graph
from graphmill.store.edge_types import REVERSE, relation_of, reverse_name, reverse_type
from graphmill.store.times import time_columns
from graphmill.support.errors import InputError

DEGREES, END_LABELS, EDGE_FEATURES = "degrees", "labels", "features"  # what a network sums up of a node's history


class HistorySummary(NamedTuple):
    """Of each node's entries up to a time. Only the count and the time mean anything where there are none."""

    counts: Array  # [nodes]
    latest: Array  # [nodes] the last one's time, or NaN
    sums: Array  # [nodes, columns]
    maxima: Array
    last: Array


# From what is summed up, its edge type or side, a graph, a node type, some nodes and the latest times that count.
Histories = Callable[[tuple[str, str | int], Graph, str, Array, Array], HistorySummary]


@dataclass(frozen=True, eq=False, repr=False)
class MessageGraph(Graph):
    featured: Graph | None = field(default=None, kw_only=True)  # the edges that have features, in both directions
    times: dict[str, Array] = field(default_factory=dict, kw_only=True)  # by type: when each node is an example
    histories: Histories | None = field(default=None, kw_only=True)  # where it has only the nodes' latest edges

    def with_histories(self, histories: Histories | None) -> "MessageGraph":
        if histories is None:
            return self
        own = self.featured
        featured = own and MessageGraph(own.node_sets, own.edge_sets, own.path, histories=histories)
        return replace(self, featured=featured, histories=histories)

    @classmethod
    def of(cls, messages: Graph, known: Graph, settings: GnnSettings, but_for: str | None = None) -> "MessageGraph":
        """`known` has the edges whose features may be read, `but_for` one type. `messages` is made of those."""
        featured = _featured(known, but_for) if settings.edge_features else None
        if settings.encode_columns and settings.temporal and not time_columns(messages):
            messages = always_there(messages)  # Only the examples, their labels and dates in cells have times.
        if settings.as_of is not None and settings.infers_on_samples:
            messages, featured = in_time_order(messages), featured and in_time_order(featured)
        return cls(messages.node_sets, messages.edge_sets, messages.path, featured=featured)


def whole_history(
    graph: Graph, what: tuple[str, str | int], kind: str, nodes: Array, cutoffs: Array | None
) -> HistorySummary | None:
    """None where the graph itself has it all, as it has of rows that nothing can name."""
    if cutoffs is None or not isinstance(graph, MessageGraph) or not graph.histories:
        return None
    return None if graph.node_sets[kind].ids is None else graph.histories(what, graph, kind, nodes, cutoffs)


def latest_seen(rows: Frontier, moments: Array | None, strict: bool) -> Array | None:
    """float64 [rows]: the latest time that counts for each."""
    if moments is None:
        return None
    return np.asarray((np.nextafter(moments.astype(np.float64), -np.inf) if strict else moments * 1.0)[rows.tags])


def extended_graph(graph: Graph, settings: GnnSettings, subject: str | None = None) -> Graph:
    """With the edges' rows and the reverses that the settings ask for. `subject` is the type of labelled edges."""
    if settings.edge_rows:
        graph = with_edge_rows(
            graph, telling_types(graph, bool(settings.temporal), subject if settings.known_labels else None)
        )
    for name in list(graph.edge_sets) if settings.reverse_edges else ():
        if name != subject and reverse_type(graph, name) is None:
            graph = message_graph(graph, name, apart=settings.model in TYPED_MODELS)
    return graph


def telling_types(graph: Graph, timed: bool, labelled: str | None) -> list[str]:
    """The edge types that have more to tell than their ends. A reverse type tells what its own reverse does."""
    return [
        name
        for name, edges in graph.edge_sets.items()
        if name == labelled
        or (
            (FEATURES in edges.columns or (timed and TIME in edges.columns))
            and not (relation_of(name).startswith(REVERSE) and not edges.undirected and reverse_type(graph, name))
        )
    ]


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
