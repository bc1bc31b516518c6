"""What matters to a run on whole graphs: how far an answer moves without a column, a node or the edges."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.features.planning import sample_of
from graphmill.ingest.whole_graphs import own_node_id
from graphmill.kernels.cpu.jit import Array
from graphmill.models.graphs.data import GraphData
from graphmill.prediction.ablation import MAX_ABLATIONS, feature_blocks
from graphmill.prediction.effects import EXAMPLES, largest, mean_effects, output_weights, own_effects, unit_of
from graphmill.prediction.graphs.predictor import GraphsPredictor
from graphmill.sources.ids import ids_of
from graphmill.store import NODE
from graphmill.store.whole_graphs import GRAPH
from graphmill.training.graphs.model import KINDS

_NODES = 50_000  # in all the graphs that one question runs the model on
_PARTS = {"of_nodes": "nodes.", "of_edges": "edges.", "of_graphs": ""}
_DRAWS = 8


def explain_overall(predictor: GraphsPredictor, top: int) -> dict[str, Any]:
    data = _sample(predictor, EXAMPLES)
    return {
        "run": str(predictor.folder.path),
        "model": predictor.record.results["model"],
        "effect_on": unit_of(predictor.target),
        "examples": data.union.graphs,
        "columns": mean_effects(_of_columns(predictor, data, data), top),
        "features": [],
        "left_out": {},
    }


def explain_one(predictor: GraphsPredictor, number: int, top: int) -> dict[str, Any]:
    """Of a large graph, only the nodes with the most edges are tried."""
    graphs, target = np.array([number]), predictor.target
    data, (answer,) = GraphData.of(predictor.whole, graphs), next(predictor.pieces(graphs)).to_pylist()
    size, union = data.union.nodes, data.union
    degrees = np.diff(union.offsets) + np.bincount(union.sources, minlength=size)
    tried = np.argsort(-degrees, kind="stable")[: max(2, _NODES // max(1, size))]
    kept = np.ones((len(tried) + 1, size), bool)
    kept[np.arange(1, len(kept)), tried] = False
    logits = predictor.model.logits(data.take(np.zeros(len(kept), np.int64)).with_only(kept.reshape(-1)))
    effects = (logits[0] - logits[1:]) @ output_weights(target, logits[:1])[0]
    ids, nodes, rows = ids_of(predictor.graph.node_sets[NODE]), predictor.whole.take(graphs).nodes, []
    for at, effect in zip(tried.tolist(), effects.tolist(), strict=True):
        neighbors = np.setdiff1d(np.append(union.sources[union.targets == at], union.targets[union.sources == at]), at)
        cells = {"neighbours": len(neighbors)}
        rows.append({"table": NODE, "id": own_node_id(ids[nodes[at]], answer["id"]), "effect": effect, "cells": cells})
    copies = data.take(np.zeros(int(np.clip(_NODES // 16 // max(1, size), 1, _DRAWS)), np.int64))
    columns = _of_columns(predictor, copies, _sample(predictor, 100))
    return {
        "run": str(predictor.folder.path),
        "model": predictor.record.results["model"],
        **answer,
        "time": None,
        "effect_on": unit_of(target),
        "features": [],
        "columns": own_effects({name: own.mean(keepdims=True) for name, own in columns.items()}, top),
        "rows": largest(rows, top),
    }


def _sample(predictor: GraphsPredictor, most: int) -> GraphData:
    tested = predictor.graph.node_sets[GRAPH].splits.get("test", ())
    graphs = np.asarray(tested) if len(tested) else np.arange(predictor.count)
    most = int(np.clip(_NODES / max(1, predictor.whole.sizes[graphs].mean()), 1, most))
    return GraphData.of(predictor.whole, graphs[sample_of(len(graphs), most)])


def _of_columns(predictor: GraphsPredictor, data: GraphData, others: GraphData) -> dict[str, Array]:
    logits = predictor.model.logits(data)
    weights, changed = output_weights(predictor.target, logits), _without_each(predictor, data, others)
    return {name: ((logits - predictor.model.logits(one)) * weights).sum(1) for name, one in changed}


def _without_each(predictor: GraphsPredictor, data: GraphData, others: GraphData) -> Iterator[tuple[str, GraphData]]:
    """A column gets the values of random rows of the `others`, since a mean is no atom or category at all."""
    yield "edges", data.with_only(np.ones(data.union.nodes, bool), False)
    encodings, random = predictor.encodings.nodes | predictor.encodings.edges, np.random.default_rng(0)
    for kind, (part, prefix) in zip(KINDS, _PARTS.items(), strict=True):
        rows, pool = getattr(data, part), getattr(others, part)
        for name, block in feature_blocks(rows, encodings.get(kind))[: MAX_ABLATIONS // 3] if pool.size else ():
            mixed = rows.copy()
            mixed[:, block] = pool[random.integers(len(pool), size=len(rows)), block]
            yield prefix + name, data._replace(**{part: mixed})
