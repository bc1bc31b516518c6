"""Reading a request's new nodes and edges, as import would have stored them."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphmill.ingest.encoding import Encoding
from graphmill.ingest.fields import Category, Field, Number
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.gnn.base import GraphPredictor
from graphmill.prediction.gnn.inductive import InductiveInference, NewEdges
from graphmill.serve.limits import MAX_FLOATS, MAX_LISTED, Refused, check_at_most
from graphmill.serve.messages import Features, Neighbor, NewNode
from graphmill.serve.services.base import IdResolver, QueryNodes
from graphmill.store.edge_types import relation_of
from graphmill.support.errors import InputError, suggest


def infer_new_nodes(
    predictor: GraphPredictor, inductive: InductiveInference, nodes: list[NewNode], kind: str, resolver: IdResolver
) -> QueryNodes:
    count, ends = sum(len(node.neighbors) for node in nodes), predictor.edge_types
    check_at_most(count, MAX_LISTED, "neighbours")
    check_at_most((count + len(nodes)) * inductive.width, MAX_FLOATS, "features of nodes and neighbours")
    edges = _edges(predictor, nodes, kind, resolver, inductive.drops_weightless)
    embeddings, logits = inductive.infer(kind, _node_features(nodes, *predictor.node_features(kind)), edges)
    # A search squares them, so that must be finite too.
    if not all(rows is None or (np.abs(rows) < 1e15).all() for rows in (embeddings, logits)):
        raise Refused("the model's output for a new node is too large to be a number. Check its features' size.")
    neighbors = {}
    for source in {source for source, _ in ends.values()}:
        own = [one for name, one in edges.items() if ends[name][0] == source]
        neighbors[source] = np.concatenate([e.owners for e in own]), np.concatenate([e.sources for e in own])
    ids = [at if node.id is None else node.id for at, node in enumerate(nodes)]
    return QueryNodes(ids, embeddings, None, logits, neighbors)


def _edges(
    predictor: GraphPredictor, nodes: list[NewNode], kind: str, resolver: IdResolver, drops_weightless: bool
) -> dict[str, NewEdges]:
    into = [name for name, (_, target) in predictor.edge_types.items() if target == kind]
    listed: dict[str, list[tuple[int, Neighbor]]] = {name: [] for name in predictor.edge_types}
    names: dict[str | None, str] = {}
    for at, node in enumerate(nodes):
        for given in node.neighbors:
            one = given if isinstance(given, Neighbor) else Neighbor(given)
            if one.edge_type not in names:
                names[one.edge_type] = _edge_type(one.edge_type, into, kind, at)
            if one.weight or not drops_weightless:
                listed[names[one.edge_type]].append((at, one))
    edges = {}
    for name, rows in listed.items():
        sources = resolver.numbers(predictor.tables[predictor.edge_types[name][0]], [one.id for _, one in rows])
        known, (width, encoding) = [rows[at] for at in np.flatnonzero(sources >= 0)], predictor.edge_features(name)
        features = np.empty((len(known), width), np.float32)
        for row, (at, one) in enumerate(known if width else ()):
            features[row] = feature_row(one.features, width, encoding, f"nodes[{at}], the edge from a neighbour")
        owners, weights = np.array([at for at, _ in known], np.int64), [one.weight for _, one in known]
        edges[name] = NewEdges(owners, sources[sources >= 0], np.array(weights, np.float32), features)
    return edges


def _edge_type(given: str | None, into: list[str], kind: str, at: int) -> str:
    found = into if given is None else [name for name in into if given in (name, relation_of(name))]
    if len(found) != 1:
        cause = "needs an `edge_type`" if given is None else f"has the edge type {given[:80]!r}, which is not one"
        raise Refused(f"nodes[{at}]: a neighbour {cause} into {kind!r}. {suggest((given or '')[:80], into)}")
    return found[0]


def _node_features(nodes: list[NewNode], width: int, encoding: Encoding | None) -> Array:
    """float32 [nodes, width], as import would have stored them."""
    rows = np.zeros((len(nodes), width), np.float32)
    for at, node in enumerate(nodes):
        if node.active is None:
            rows[at] = feature_row(node.features, width, encoding, f"nodes[{at}]")
        elif node.features is not None or max(node.active, default=-1) >= width or (encoding and encoding.prepared):
            raise Refused(f"nodes[{at}]: `active` stands in place of a vector of {width:,} features, counted from 0.")
        else:
            rows[at, node.active] = 1
            rows[at] = _in_stored_order(rows[at], encoding)
    return rows


def feature_row(features: Features, width: int, encoding: Encoding | None, where: str) -> Array:
    columns = ", ".join(field.name for field in encoding.fields[:20]) if encoding else ""
    if isinstance(features, dict) and encoding:
        try:
            return np.asarray(encoding.encode([features])[0])
        except InputError as error:
            raise Refused(where + str(error).removeprefix("row 0")) from None
    if encoding and encoding.prepared:  # A vector of the table's own values would be taken for the encoded one.
        raise Refused(f"{where}: the features were encoded from a table. Give them by column name: {columns}.")
    if isinstance(features, dict) or len(features or ()) != width:
        has = "features by name" if isinstance(features, dict) else f"{len(features or ()):,} features"
        wanted = f"Give a list of {width:,} numbers" if width else "Leave them out: the model takes none here"
        raise Refused(f"{where}: has {has}. {wanted}{columns and f', or the values by column name: {columns}'}.")
    row = np.array(features or (), np.float64)
    if (np.abs(row) > np.finfo(np.float32).max).any():
        raise Refused(f"{where}: a feature is too large for float32. Correct it.")
    return _in_stored_order(row.astype(np.float32), encoding)


def _in_stored_order(row: Array, encoding: Encoding | None) -> Array:
    """A vector is given in the order of the table's columns."""
    return row[encoding.order] if encoding and encoding.order else row


def example_features(width: int, encoding: Encoding | None) -> dict[str, Any]:
    """The fields of a new node or edge, for an example."""
    if not encoding:
        return {"features": [0] * width} if width else {}
    return {"features": {field.name: _usual_value(field) for field in encoding.fields}}


def _usual_value(field: Field) -> Any:
    if isinstance(field, Number):
        return float(f"{field.fill:.4g}")
    return field.values[0] if isinstance(field, Category) else [0] * field.width
