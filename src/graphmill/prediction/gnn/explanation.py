"""`graphmill explain` for one network: how far its answer moves without a column, a type of edge or a neighbour."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from graphmill.features.planning import sample_of
from graphmill.features.tables import Tables
from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.ablation import ablations, as_encoded, edges_gone, without_edges
from graphmill.prediction.effects import (
    EXAMPLES,
    largest,
    mean_effects,
    output_weights,
    own_effects,
    plain_cells,
    unit_of,
)
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.ranking.neighbors import most_similar
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.ids import IdIndex
from graphmill.store import Graph, Text
from graphmill.store.edge_types import reverse_type
from graphmill.store.times import times_of
from graphmill.support.errors import InputError
from graphmill.support.progress import quietly

_NEIGHBOURS = 24  # that are taken away in turn, the latest first
_EDGE_READS = 100_000_000  # Each ablation reads the graph again, so on a larger one there are fewer.
_ROUNDING = 1e-5  # A smaller change may come from adding in another order.

log = logging.getLogger("graphmill")


class _Ablated:
    """Some nodes or edges of a run, or in a link run some pairs, on copies of the graph that lack something."""

    def __init__(self, predictor: RunPredictor, rows: Array, targets: Array | None = None) -> None:
        """With `targets`, `rows` are the sources of pairs."""
        self.predictor, self.rows, self.targets, self.graph = predictor, rows, targets, as_encoded(predictor.graph)
        self.logits = self._logits(predictor, rows)
        self.weights = np.ones((len(rows), 1)) if targets is not None else output_weights(predictor.target, self.logits)
        self.unit = "the logit of the link" if targets is not None else unit_of(predictor.target)
        self.most = max(2, _EDGE_READS // max(1, self.graph.num_edges))

    def effects(self, graph: Graph, rows: Array | None = None) -> Array:
        """`rows` are the examples' numbers in that graph, if those have changed."""
        with quietly():
            logits = self._logits(self.predictor.with_graph(graph), self.rows if rows is None else rows)
        change = self.logits - logits
        return np.asarray((np.where(np.abs(change) < _ROUNDING, 0, change) * self.weights).sum(1))

    def of_columns(self) -> dict[str, Array]:
        predictor = self.predictor
        copies = ablations(
            self.graph, predictor.model.spec.subject if predictor.task == "edge" else predictor.node_type
        )
        found = {name: self.effects(graph) for name, graph in islice(copies, self.most)}
        if next(copies, None):
            log.warning(f"{self.graph.name}: is large, so only its first {self.most} columns are tried")
        return found

    def of_neighbours(self, ends: list[tuple[str, int]], until: float = np.inf) -> list[dict[str, Any]]:
        """Of the nodes `ends`, which are types and numbers."""
        predictor, subject, tables, lines = self.predictor, self.predictor.model.spec.subject, Tables(self.graph), []
        for name, kind, node, places in islice(self._neighbours(ends, until), min(self.most, _NEIGHBOURS)):
            rows = self.rows
            if predictor.task == "edge" and (gone := edges_gone(self.graph, name, places).get(subject)) is not None:
                if (
                    gone[rows[0]] or predictor.model.spec.labelled
                ):  # The labels that it reads go by their edges' places.
                    continue
                rows = rows - np.count_nonzero(gone[: rows[0]])
            effect, own = self.effects(without_edges(self.graph, name, places), rows), np.array([node])
            line = {"table": kind, "id": predictor.ids(kind, own)[0].as_py(), "edge_type": name}
            lines.append(line | {"cells": plain_cells(tables, tables[kind], own), "effect": float(effect[0])})
        return lines

    def _neighbours(self, ends: list[tuple[str, int]], until: float) -> Iterator[tuple[str, str, int, Array]]:
        """The edges' type, the neighbour's type and number, and the places of the edges between the two."""
        graph, lists = self.graph, []
        for name, edges in graph.edge_sets.items():
            pairs = EdgePairs.of(graph, name)
            sides = [(pairs, edges.source_type, edges.target_type)]
            if reverse_type(graph, name) is None and (
                self.predictor.task != "node" or self.predictor.settings.reverse_edges
            ):
                sides.append((pairs.turned(), edges.target_type, edges.source_type))  # Both ends hear of such an edge.
            for side, other, own in sides:
                for node in (node for kind, node in ends if kind == own):
                    places, born = np.flatnonzero(side.targets == node), times_of(graph.node_sets[other])
                    dated = side.times[places] if side.times is not None else None
                    dated = born[side.sources[places]] if dated is None and born is not None else dated
                    times = np.zeros(len(places)) - np.inf if dated is None else as_floats(dated)
                    places = places[order := np.argsort(-times, kind="stable")][~(times[order] > until)]
                    nodes = side.sources[places]
                    first = list(dict.fromkeys(nodes.tolist()))[:_NEIGHBOURS]
                    lists.append([(name, other, one, places[nodes == one]) for one in first])
        return (own[at] for at in range(_NEIGHBOURS) for own in lists if at < len(own))  # from each list in turn

    def _logits(self, predictor: RunPredictor, rows: Array) -> Array:
        if self.targets is not None:
            return np.asarray(predictor.decoder.pair_scores(rows, self.targets))[:, None]
        return predictor.logits(rows) if predictor.task == "node" else predictor.edge_logits(rows)


def explain_overall(predictor: RunPredictor, top: int) -> dict[str, Any]:
    """On held-out examples where the store has any. In a link run, on links that the store has."""
    if predictor.task in ("link", "embed"):
        pairs = predictor.links.train
        pairs = pairs.take(sample_of(len(pairs), EXAMPLES))
        ablated = _Ablated(predictor, pairs.sources.astype(np.int64), pairs.targets.astype(np.int64))
    else:
        nodes = predictor.graph.node_sets[predictor.node_type]
        splits = nodes.splits if predictor.task == "node" else predictor.examples.splits
        rows = np.concatenate([splits.get(name, np.empty(0, np.int64)) for name in ("valid", "test")])
        rows = rows if len(rows) else np.arange(nodes.count) if predictor.task == "node" else predictor.examples.given
        ablated = _Ablated(predictor, np.sort(rows[sample_of(len(rows), EXAMPLES)]))
    columns = mean_effects(ablated.of_columns(), top)
    return {
        "effect_on": ablated.unit,
        "examples": len(ablated.rows),
        "columns": columns,
        "features": [],
        "left_out": {},
    }


def explain_one(predictor: RunPredictor, id: object, top: int, linked_to: int | None = None) -> dict[str, Any]:
    """In a link run, its link to the target whose number is `linked_to`, or else its best new link."""
    source, target = predictor.node_type, predictor.target_type
    until, more = np.inf, {}
    if predictor.task == "node":
        rows = predictor.index().numbers([id])
        answer, ablated, ends = predictor.node_table(rows), _Ablated(predictor, rows), [(source, int(rows[0]))]
        if (times := getattr(predictor.source.graph, "times", {}).get(source)) is not None:
            until = float(as_floats(times[rows])[0])
    elif predictor.task == "edge":
        rows = _edge_named(predictor, id)
        answer, ablated, pair = (
            predictor.edge_table(rows),
            _Ablated(predictor, rows),
            predictor.examples.pairs.take(rows),
        )
        ends = [(source, int(pair.sources[0])), (target, int(pair.targets[0]))]
        if predictor.settings.temporal and pair.times is not None:
            until = float(as_floats(pair.times)[0])
    else:
        rows = predictor.index().numbers([id])
        among = None if linked_to is None else np.array([linked_to])
        if not len(answer := predictor.top_table(rows, 1, among, keep_known=among is not None).drop_columns("rank")):
            raise InputError(f"{source} {str(id)[:80]}: is linked to every {target} already. Explain another id.")
        best = predictor.index(target).find(answer["prediction"].combine_chunks())
        ablated, ends = _Ablated(predictor, rows, best), [(source, int(rows[0]))]
        more = _alike(predictor, rows, int(best[0]), top)
    return {
        **answer.to_pylist()[0],
        "time": None,
        "effect_on": ablated.unit,
        "features": [],
        "columns": own_effects(ablated.of_columns(), top),
        "rows": largest(ablated.of_neighbours(ends, until), top),
        **more,
    }


def _edge_named(predictor: RunPredictor, id: object) -> Array:
    """The first with that id."""
    ids = predictor.edge_ids(given := predictor.examples.given)
    index = IdIndex(Text.of(map(str, ids.to_pylist())), "edge")
    return np.asarray(given[np.flatnonzero(index.find(index.ids) == index.numbers([id])[0])[:1]])


def _alike(predictor: RunPredictor, node: Array, best: int, top: int) -> dict[str, Any]:
    """The nodes that are most like one, and those of its links whose targets are most like its prediction."""
    embeddings, (source, target) = predictor.outputs().embeddings, (predictor.node_type, predictor.target_type)

    def nearest(kind: str, one: int, among: Array | None) -> Iterator[tuple[object, float]]:
        found = most_similar(EmbeddingTable(embeddings[kind]), np.array([one]), top, "cosine", among)
        kept = found.numbers >= 0
        return zip(predictor.ids(kind, found.numbers[kept]).to_pylist(), found.scores[kept].tolist(), strict=True)

    links, own = predictor.links.train, predictor.ids(source, node)[0].as_py()
    linked = np.unique(links.targets[links.sources == node[0]]).astype(np.int64)
    return {
        "similar": [{"id": id, "similarity": score} for id, score in nearest(source, int(node[0]), None)],
        "support": [
            {"source": own, "target": id, "similarity": score}
            for id, score in (nearest(target, best, linked) if len(linked) else ())
        ],
    }
