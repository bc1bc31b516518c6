"""Edges that the store does not have, judged by the model that a search kept, as it would judge them once stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphmill.features.cells import feature_columns, plain_column
from graphmill.features.spec import OWN_TIME
from graphmill.features.tables import SOURCE, TARGET, Table
from graphmill.ingest.encoding import Encoding, store_encodings
from graphmill.ingest.fields import Category, Number, category_text, cell_number
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.examples import ExampleRows
from graphmill.store import FEATURES, RELATION, WEIGHT, Categories, Graph, NodeSet, Text
from graphmill.training.auto.model import RunModel


class NewEdges(NamedTuple):
    sources: Array
    targets: Array
    times: Array
    cells: Sequence[Any]  # each one's features, as they were given
    encoded: Callable[[int, Encoding | None], Array]  # float32 [edges, width], as that encoding makes them


def takes_new_edges(model: RunModel) -> bool:
    """Without times an edge is among its own ends' edges, and a request has neither a weight nor a relation."""
    own = {value.column for group in model.plan.groups if not group.path for value in group.values} - {OWN_TIME}
    subject = model.question.subject
    if subject.kind != "edge" or not subject.strict:
        return False
    return not own & {WEIGHT, RELATION} & model.graph.edge_sets[subject.name].columns.keys()


def new_edge_logits(model: RunModel, edges: NewEdges) -> Array:
    """float32 [edges, outputs], calibrated. They do not see each other."""
    search, name, logits = model.search, model.question.subject.name, dict[str, Array]()
    assert search.blend
    examples, table = ExampleRows(np.arange(len(edges.times)), edges.times), _NewEdgeTable(model, edges)
    kinds = {member: search.trial(member).kind for member in search.blend.weights}
    matrix = model.features(examples).of_new_rows(table, examples) if "trees" in kinds.values() else np.empty(0)
    for member, kind in kinds.items():
        if kind == "network":
            network = model.network(member)
            features = _encoded(network.graph, name, edges)
            logits[member] = network.new_edge_logits(edges.sources, edges.targets, features, edges.times)
        else:
            logits[member] = np.zeros((len(examples), model.target.classes), np.float32)
            logits[member][:] = model.trees(member).logits(matrix) if kind == "trees" else search.constant
    return search.blend.logits(logits, model.target)


def _encoded(graph: Graph, name: str, edges: NewEdges) -> Array | None:
    stored: Any = graph.edge_sets[name].columns.get(FEATURES)
    rows = edges.encoded(0 if stored is None else stored.shape[1], store_encodings(graph).edges.get(name))
    return None if stored is None else rows


class _NewEdgeTable(Table):
    def __init__(self, model: RunModel, edges: NewEdges) -> None:
        graph, name = model.tables.graph, model.question.subject.name
        super().__init__(name, len(edges.times), edges.times, np.take)
        self.references, self._ends = model.tables[name].references, {SOURCE: edges.sources, TARGET: edges.targets}
        if (features := _encoded(graph, name, edges)) is not None:
            self.columns = feature_columns(
                graph, "edges", name, NodeSet(self.count, None, {FEATURES: features}), np.take
            )
        encoding = store_encodings(graph).edges.get(name)
        if encoding and all(isinstance(row, Mapping) for row in edges.cells):
            self._read_as_written(encoding, edges.cells)

    def referred(self, reference: str, rows: Array) -> Array:
        return np.asarray(self._ends[reference][rows], np.int64)

    def _read_as_written(self, encoding: Encoding, rows: Sequence[Mapping[str, Any]]) -> None:
        """The trees may know numbers and categories that lie outside the encoding."""
        for field in (field for field in encoding.fields if field.name in self.columns):
            cells = [row.get(field.name) for row in rows]
            if isinstance(field, Number):
                self.columns[field.name] = plain_column(np.array([*map(cell_number, cells)], np.float64), np.take)
            elif isinstance(field, Category):
                names, codes = np.unique([*map(category_text, cells)], return_inverse=True)
                self.columns[field.name] = plain_column(Categories(codes, Text.of(names.tolist())), np.take)
