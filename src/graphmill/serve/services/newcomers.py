"""Nodes that the graph does not have.

An edge into a new node changes no other node's output. So each layer is run on the new nodes alone, in a small graph
of them and their neighbours, whose rows were kept from inference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.ingest.encoding import Category, Encoding, Field, Number
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.typed import TypedLayer
from graphmill.prediction.id_tables import IdTable
from graphmill.sampling import Block, Neighborhoods
from graphmill.sampling.neighborhoods import Frontier, Hop
from graphmill.serve.limits import MAX_FLOATS, MAX_LISTED, Refused, check_at_most
from graphmill.serve.messages import Features, Neighbor, NewNode
from graphmill.serve.services.base import Finder, Subjects
from graphmill.store import WEIGHT, EdgeSet, Graph, NodeSet
from graphmill.store.edge_types import relation_of
from graphmill.support.errors import InputError, suggest


@dataclass(frozen=True)
class NewEdges:
    """Of one type, by new node."""

    owners: Array
    sources: Array  # rows of their type's catalogue
    weights: Array
    features: list[Features]


@dataclass(frozen=True)
class Newcomers:
    layers: Sequence[Any]
    edge_types: Mapping[str, tuple[str, str]]  # source type and target type
    catalogues: Mapping[str, IdTable]
    first_rows: Callable[[str, list[NewNode], dict[str, NewEdges]], Tensor]  # what the first layer reads of new nodes
    kept_rows: Callable[[int, str, Array], Tensor]  # and what layer l reads of known nodes of a type
    degrees: Callable[[Array], Array]  # of known nodes, in a graph of one type; with edge weights, their sums
    head: Callable[[list[Tensor]], tuple[Tensor, Tensor | None]]  # from each layer's output: embeddings and logits
    width: int  # of the widest row that a layer reads
    drops_weightless: bool = False  # The model's sampler never draws an edge of weight 0.

    @torch.no_grad()
    def infer(self, nodes: list[NewNode], kind: str, finder: Finder) -> Subjects:
        count = sum(len(node.neighbors) for node in nodes)
        check_at_most(count, MAX_LISTED, "neighbours")
        check_at_most((count + len(nodes)) * self.width, MAX_FLOATS, "features of nodes and neighbours")
        edges = self._edges(nodes, kind, finder)
        outputs = self._through_layers(kind, self.first_rows(kind, nodes, edges), edges)
        embeddings, logits = (None if rows is None else np.array(rows.numpy()) for rows in self.head(outputs))
        assert embeddings is not None
        # A search squares them, so that must be finite too.
        if not all(rows is None or (np.abs(rows) < 1e15).all() for rows in (embeddings, logits)):
            raise Refused("the model's output for a new node is too large to be a number. Check its features' size.")
        neighbors = {}
        for source in {source for source, _ in self.edge_types.values()}:
            own = [one for name, one in edges.items() if self.edge_types[name][0] == source]
            neighbors[source] = np.concatenate([e.owners for e in own]), np.concatenate([e.sources for e in own])
        ids = [at if node.id is None else node.id for at, node in enumerate(nodes)]
        return Subjects(ids, embeddings, None, logits, neighbors)

    def _edges(self, nodes: list[NewNode], kind: str, finder: Finder) -> dict[str, NewEdges]:
        into = [name for name, (_, target) in self.edge_types.items() if target == kind]
        listed: dict[str, list[tuple[int, Any, float, Features]]] = {name: [] for name in self.edge_types}
        names: dict[str | None, str] = {}
        for at, node in enumerate(nodes):
            for given in node.neighbors:
                one = given if isinstance(given, Neighbor) else Neighbor(given)
                if one.edge_type not in names:
                    names[one.edge_type] = _edge_type(one.edge_type, into, kind, at)
                if one.weight or not self.drops_weightless:
                    listed[names[one.edge_type]].append((at, one.id, one.weight, one.features))
        edges = {}
        for name, rows in listed.items():
            owners, ids, weights, features = zip(*rows, strict=True) if rows else ((), (), (), ())
            sources = finder.numbers(self.catalogues[self.edge_types[name][0]], ids)
            known = sources >= 0
            edges[name] = NewEdges(
                np.array(owners, np.int64)[known],
                sources[known],
                np.array(weights, np.float32)[known],
                [*compress(features, known)],
            )
        return edges

    def _through_layers(self, kind: str, x: Tensor, edges: dict[str, NewEdges]) -> list[Tensor]:
        count, outputs = len(x), []
        if not count:
            return [torch.empty(0, layer.out_features) for layer in self.layers]
        graph, known = self._small_graph(kind, count, edges)
        fresh = {name: np.arange(count if name == kind else 0, dtype=np.int32) for name in graph.node_sets}
        relations = [
            Neighborhoods.of_range(graph, 0, len(fresh[target]), name) for name, (_, target) in self.edge_types.items()
        ]
        hop = Hop.join(graph, {name: Frontier(nodes) for name, nodes in fresh.items()}, relations)
        read = {name: nodes[hop.sources(name)[len(fresh[name]) :] - len(fresh[name])] for name, nodes in known.items()}
        for at, layer in enumerate(self.layers):
            rows = {name: self.kept_rows(at, name, nodes) for name, nodes in read.items()}
            rows[kind] = torch.cat([x, rows[kind]])
            x = layer(Block(hop), rows)[kind] if isinstance(layer, TypedLayer) else layer(Block(hop), rows[kind])
            outputs.append(x)
        return outputs

    def _small_graph(self, kind: str, count: int, edges: dict[str, NewEdges]) -> tuple[Graph, dict[str, Array]]:
        """Of each type, the new nodes come first and then the known ones, which it returns too."""
        known, node_sets, edge_sets = {}, {}, {}
        for name in self.catalogues:
            own = [one.sources for edge_type, one in edges.items() if self.edge_types[edge_type][0] == name]
            known[name] = np.unique(np.concatenate([np.empty(0, np.int64), *own]))
            node_sets[name] = NodeSet(len(known[name]) + count * (name == kind))
        for name, one in edges.items():
            source, target = self.edge_types[name]
            sources = (known[source].searchsorted(one.sources) + count * (source == kind)).astype(np.int32)
            degrees, weights = np.bincount(one.owners, minlength=node_sets[target].count), one.weights
            if not isinstance(self.layers[0], TypedLayer):  # GCN reads the neighbours' own degrees.
                if getattr(self.layers[0], "edge_weight", None):  # So each gets one edge, with all of its weight.
                    degrees[count:], weights = 1, np.append(weights, self.degrees(known[kind]).astype(np.float32))
                    sources = np.pad(sources, (0, len(known[kind])))
                else:
                    degrees[count:] = self.degrees(known[kind])
            edge_sets[name] = EdgeSet(np.append(0, np.cumsum(degrees)), sources, {WEIGHT: weights}, source, target)
        return Graph(node_sets, edge_sets), known


def _edge_type(given: str | None, into: list[str], kind: str, at: int) -> str:
    found = into if given is None else [name for name in into if given in (name, relation_of(name))]
    if len(found) != 1:
        cause = "needs an `edge_type`" if given is None else f"has the edge type {given[:80]!r}, which is not one"
        raise Refused(f"nodes[{at}]: a neighbour {cause} into {kind!r}. {suggest((given or '')[:80], into)}")
    return found[0]


def node_features(nodes: list[NewNode], width: int, encoding: Encoding | None) -> Array:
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
