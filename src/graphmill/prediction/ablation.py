"""Copies of a graph that lack one thing each. What a network then answers differently is what that thing did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from graphmill.features.cells import is_wide
from graphmill.features.screening import NARROW
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.recoding import derived
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.edge_lists import EdgePairs
from graphmill.store import FEATURES, Categories, EdgeSet, Graph, SparseMatrix
from graphmill.store.database import VALUES, database_of
from graphmill.store.edge_types import REVERSE, relation_of, reverse_type
from graphmill.store.sets import UNCODED

MAX_ABLATIONS = 60


def as_encoded(graph: Graph) -> Graph:
    """With nothing beside its features from which a blanked column could be restored."""
    report = {key: value for key, value in graph._report.items() if key != UNCODED}
    return derived(graph, graph.node_sets, graph.edge_sets, report)


def ablations(graph: Graph, subject: str) -> Iterator[tuple[str, Graph]]:
    """Each with the name of what it lacks: a column, or a type of edge. The subject's own columns come first."""
    return islice(_ablations(graph, subject), MAX_ABLATIONS)


def _ablations(graph: Graph, subject: str) -> Iterator[tuple[str, Graph]]:
    encodings, schemas = store_encodings(graph), database_of(graph)
    parts: dict[str, Any] = {**graph.node_sets, **graph.edge_sets}
    for name in sorted(parts, key=lambda name: (name != subject, name in graph.edge_sets)):
        part, prefix = parts[name], "" if name == subject else f"{_called(graph, name)}."
        for column, block in feature_blocks(part.columns.get(FEATURES), (encodings.nodes | encodings.edges).get(name)):
            yield prefix + column, _with(graph, name, {FEATURES: _blanked(part.columns[FEATURES], block)})
        for column in (key for key, kind in schemas[name].columns.items() if kind == "date") if name in schemas else ():
            yield prefix + column, _with(graph, name, {VALUES + column: np.full(part.count, "NaT", "datetime64[us]")})
        if name == subject:
            for other in (
                one for one in graph.edge_sets if one != subject and not relation_of(one).startswith(REVERSE)
            ):
                yield _called(graph, other), without_edges(graph, other, np.arange(len(graph.edge_sets[other].sources)))


def _called(graph: Graph, name: str) -> str:
    """A database's reference goes by the table that holds it."""
    if name in graph.node_sets:
        return name
    return graph.edge_sets[name].source_type if database_of(graph) else relation_of(name) if ":" in name else "edges"


def feature_blocks(table: Any, encoding: Any) -> list[tuple[str, slice]]:
    if table is None:
        return []
    if encoding is not None and not is_wide(encoding):
        return [(field.name, slice(start, start + field.width)) for start, field in encoding.places()]
    if len(table.shape) != 2 or table.shape[1] > NARROW:
        return [(FEATURES, slice(None))]
    return [(f"{FEATURES}[{at}]", slice(at, at + 1)) for at in range(table.shape[1])]


def _blanked(table: Any, block: slice) -> Any:
    if isinstance(table, SparseMatrix):
        first, stop, _ = block.indices(table.width)
        return replace(table, values=np.where((table.indices >= first) & (table.indices < stop), 0, table.values))
    copy = np.array(table, np.float32)
    copy.reshape(len(copy), -1)[:, block] = copy.reshape(len(copy), -1)[:, block].mean(0)
    return copy


def _with(graph: Graph, name: str, columns: dict[str, Any]) -> Graph:
    sets: list[dict[str, Any]] = [dict(graph.node_sets), dict(graph.edge_sets)]
    own = sets[name not in graph.node_sets]
    own[name] = replace(own[name], columns=own[name].columns | columns)
    return derived(graph, sets[0], sets[1], graph._report)


def without_edges(graph: Graph, name: str, places: Array) -> Graph:
    """Without those of that type, and without their reverses."""
    kept = {key: _kept(graph.edge_sets[key], ~mask) for key, mask in edges_gone(graph, name, places).items()}
    return derived(graph, graph.node_sets, graph.edge_sets | kept, graph._report)


def edges_gone(graph: Graph, name: str, places: Array) -> dict[str, Array]:
    """By type, the masks of what `without_edges` removes."""
    pairs = EdgePairs.of(graph, name)
    gone = {name: np.isin(np.arange(len(pairs)), places)}
    if back := reverse_type(graph, name):
        gone[back] = gone.get(back, False) | np.isin(
            EdgePairs.of(graph, back).turned().keys(), pairs.take(places).keys()
        )
    return gone


def _kept(edges: EdgeSet, mask: Array) -> EdgeSet:
    places = np.flatnonzero(mask)
    columns: dict[str, Any] = {key: one[places] for key, one in edges.columns.items() if isinstance(one, np.ndarray)}
    columns |= {
        key: replace(one, codes=one.codes[places]) for key, one in edges.columns.items() if isinstance(one, Categories)
    }
    return replace(edges, offsets=places.searchsorted(edges.offsets), sources=edges.sources[places], columns=columns)
