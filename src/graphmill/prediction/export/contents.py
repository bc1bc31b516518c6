"""What each kind of run exports, before any of it is a file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from graphmill.inference.base import InferenceOptions
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import common
from graphmill.layers.gcn import GCNConv
from graphmill.layers.gin import GINConv
from graphmill.layers.scaling import Scaler
from graphmill.layers.stack import Stack, TypedStack, evaluating
from graphmill.layers.typed import TypedLayer
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.stack_model import StackModel
from graphmill.models.graphs.encoder import Encoded
from graphmill.prediction.export.layers import Weights, convert_layers, dense_weights, within
from graphmill.prediction.gnn.published import PublishedPredictor
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.prediction.graphs.predictor import GraphsPredictor
from graphmill.sampling import Block, Neighborhoods
from graphmill.sampling.edge_columns import edge_weights
from graphmill.sampling.rows import Table, dense_rows
from graphmill.settings.gnn import MODEL_NAMES
from graphmill.sources.base import SnapshotSource
from graphmill.sources.message_graph import MessageGraph
from graphmill.store import EDGE, NODE, WEIGHT, Graph, SparseMatrix
from graphmill.store.manifest import ENCODING
from graphmill.store.tensors import Arrays
from graphmill.store.whole_graphs import GRAPH

_PREPARED = "graphmill has made `x` from learned rows, edges' features or encoded columns, so it is this graph's own."
_Edges = tuple[Array, Array | None]  # [2, edges] of node numbers, and their weights
_Inputs = dict[str, tuple[Table, Scaler | None]]  # by node type


@dataclass
class Contents:
    model: str
    embeddings: dict[str, tuple[pa.Array, Array]]  # by type: ids and rows
    weights: Arrays = field(default_factory=dict)
    network: dict[str, Any] | None = None  # as `network.py` reads it; None where the weights are the model's own
    inputs: Callable[[], Arrays] | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def of_network(predictor: RunPredictor) -> Contents:
    """Where examples have times, it is as after all the data."""
    model, source, settings = predictor.model, predictor.source, predictor.settings
    if settings.temporal and isinstance(source.graph, MessageGraph):
        source = replace(source, graph=replace(source.graph, times={}))
    found = (
        predictor.outputs() if source is predictor.source else model.infer(source, InferenceOptions(predictor.memory))
    )
    embeddings = {kind: (predictor.ids(kind, np.arange(len(rows))), rows) for kind, rows in found.embeddings.items()}
    contents = Contents(settings.model, embeddings, facts=_facts(predictor.record.model))
    contents.notes += ["It is as after all the data, where `predict` may take each at its own time."] * bool(
        settings.temporal
    )
    if settings.model not in MODEL_NAMES:
        contents.weights = model.weights()
        contents.notes.append(
            f"{settings.model} is a model of your own, so the weights have the names that it gives them."
        )
        return contents
    inputs: _Inputs = {kind: (rows, None) for kind, rows in found.embeddings.items()}
    layers: Stack | TypedStack | None
    if isinstance(model, StackModel):
        features, layers, head, weights = source.features(kind := predictor.node_type), model.module, None, Weights()
        assert features
        inputs = {kind: (features.local, model.module.scaler)}
    else:
        assert isinstance(model, EncoderModel)
        body, (head, weights) = model.module.body, _head(model)
        layers = body if isinstance(body, Stack | TypedStack) else None
        inputs = _inputs_of(model, source, contents) if layers else inputs
        contents.notes += ["It has no graph layers here: `x` is its embeddings, which score a link."] * (not layers)
        contents.notes += ["Its pair decoder, which ranks the best links again, is left out."] * bool(model.module.pair)
    sampled = bool(layers) and settings.infers_on_samples
    if sampled and settings.temporal != "recent":
        contents.notes.append(
            "It reads a random sample of neighbours. The exported edges are one, and not the embeddings' own."
        )

    def edges() -> list[dict[str, _Edges]]:
        if layers and sampled:
            return _sampled_edges(_blocks_of_all(source), list(layers.layers))
        return [
            {name: _all_edges(source.graph, name, settings.edge_weights) for name in source.graph.edge_sets}
            if layers
            else {}
        ]

    _add_network(contents, inputs, layers, sampled, edges, head, weights)
    return contents


def of_version(predictor: PublishedPredictor) -> Contents:
    """A stream's model reads the same sample of a node's neighbours each time."""
    nodes, ids = predictor.nodes, predictor.nodes.everyone()
    numbers, model = nodes.find(ids.to_pylist()), nodes.model
    facts: dict[str, Any] = _facts(predictor.target.describe()) | {"stream_version": predictor.version}
    if model.classes:  # The outputs are in the order in which the classes arrived.
        facts["target"]["classes"] = list(model.classes)
    contents = Contents(model.settings.model, {NODE: (ids, nodes.rows[numbers])}, facts=facts, notes=[_PREPARED])
    with nodes.lock:
        blocks, _ = nodes.inputs(ids)
    places = np.zeros(1 + int(blocks[-1].host.targets.max()), np.int64)
    places[blocks[-1].host.targets] = np.arange(len(ids))

    def edges() -> list[dict[str, _Edges]]:
        found = _sampled_edges([(NODE, blocks)], list(model.module.layers))
        return [{name: (places[ends], weights) for name, (ends, weights) in layer.items()} for layer in found]

    _add_network(contents, {NODE: (nodes.tables[0][numbers], None)}, model.module, True, edges, None, {})
    return contents


def of_whole_graphs(predictor: GraphsPredictor) -> Contents:
    network, name, count = predictor.model.best_network, str(predictor.search.best_network), predictor.count
    embeddings = {GRAPH: (predictor.index.ids, predictor.table().rows)}
    contents = Contents(name, embeddings, facts=_facts(predictor.record.model), notes=[_PREPARED])
    (features, width), outputs = network.input.weight.shape, len(network.out.bias)
    args = {"width": width, "outputs": outputs, "context": len(network.hidden.weight) - 3 * width}
    own = dense_weights(network)
    weights = {key if key.startswith("input") else f"head.{key}": own[key] for key in own if not key.startswith("body")}
    nothing, head = np.zeros((0, features), np.float32), {"kind": "graph", "args": args, "types": [NODE]}
    _add_network(contents, {NODE: (nothing, None)}, network.body, False, list, head, weights)
    assert contents.network
    contents.network["input"], contents.network["inputs"][NODE]["rows"] = (
        [features, width],
        int(predictor.whole.sizes.sum()),
    )

    def inputs() -> Arrays:
        union, x, context, _ = Encoded.joined([*map(predictor.model.encoder.encode, predictor.data(np.arange(count)))])
        edges = np.stack([union.sources, union.targets]).astype(np.int64)
        return {"x.0": x, "edge_index.0.0": edges, "batch": union.owners, "context": context}

    contents.inputs = inputs
    return contents


def _facts(model: Mapping[str, Any]) -> dict[str, Any]:
    """A search's threshold is that of its blend."""
    target = {key: model[key] for key in ("kind", "classes", "positive", "centre", "spread") if key in model}
    return {"target": target} | ({ENCODING: model[ENCODING]} if ENCODING in model else {})


def _inputs_of(model: EncoderModel, source: SnapshotSource, contents: Contents) -> _Inputs:
    """Features that go straight into the first layer stay as they are stored."""
    inputs: _Inputs = {}
    for (kind, one), table in zip(model.module.named_inputs(), model.input_tables(source).values(), strict=True):
        features = source.features(kind) if one.is_plain else None
        inputs[kind] = (features.local, one.scaler) if features else (table, None)
    contents.notes += [_PREPARED] * any(scaler is None for _, scaler in inputs.values())
    if model.labels and not model.spec.timed_labels:
        contents.notes.append("`x` holds the known labels, which `predict` hides from those that have them.")
    return inputs


def _head(model: EncoderModel) -> tuple[dict[str, Any], Weights]:
    spec, head = model.spec, model.module.head
    args: dict[str, Any] = {"width": model.settings.hidden}
    if spec.head == "link":
        args["directed"] = getattr(head, "turn", None) is not None
    else:
        args |= {"outputs": spec.outputs, "norm": model.settings.encode_columns}
        args |= {"features": spec.edge_features} if spec.head == "edge" else {}
    types = [spec.subject] if spec.head == "node" else list(spec.edges[spec.subject])
    return {"kind": spec.head, "args": args, "types": types}, within("head", dense_weights(head))


def _add_network(
    contents: Contents,
    inputs: _Inputs,
    body: Stack | TypedStack | None,
    sampled: bool,
    edges: Callable[[], Sequence[Mapping[str, _Edges]]],
    head: dict[str, Any] | None,
    weights: Weights,
) -> None:
    """`edges` gives those of each layer if they are `sampled`, and else those of all."""
    with evaluating(body or nn.Module()):
        layers, own = convert_layers(body.layers if body else (), sampled)
    typed = isinstance(body, TypedStack) or len(inputs) > 1
    first = body.layers[0] if body else None
    edge_types: dict[str, Any] = (
        first.edge_types if isinstance(first, TypedLayer) else {EDGE: [*inputs] * 2} if body else {}
    )
    described = {}
    for at, (kind, (table, scaler)) in enumerate(inputs.items()):
        described[kind] = {"rows": len(table), "width": table.shape[1], "scaling": scaler.scaling if scaler else "none"}
        own |= within(f"scalers.{at}", scaler.state_dict() if scaler else {})
    contents.weights = {name: tensor.detach().numpy() for name, tensor in (weights | own).items()}
    contents.network = {"typed": typed, "sampled": sampled, "inputs": described, "edge_types": edge_types}
    contents.network |= {"input": None, "layers": layers, "head": head}

    def arrays() -> Arrays:
        found = Arrays()
        for at, (table, _) in enumerate(inputs.values()):
            if isinstance(table, SparseMatrix):
                found |= {
                    f"x.{at}.indices": _ends(Csr(table.offsets, table.indices))[::-1],
                    f"x.{at}.values": table.values,
                }
            else:
                found[f"x.{at}"] = dense_rows(Graph({}, {}), table, np.arange(len(table), dtype=np.int32)).numpy()
        for layer, by_type in enumerate(edges()):
            for name, (ends, factors) in by_type.items():
                key = f"{layer}.{list(edge_types).index(name) if typed else 0}"
                found |= {f"edge_index.{key}": ends} | ({} if factors is None else {f"edge_weight.{key}": factors})
        return found

    contents.inputs = arrays


def _ends(matrix: Csr, targets: Array | None = None) -> Array:
    """int64 [2, entries]: each entry's column, and its row or that row's target."""
    rows = np.arange(matrix.rows) if targets is None else targets
    return np.stack([matrix.indices[: matrix.offsets[-1]], np.repeat(rows, np.diff(matrix.offsets))]).astype(np.int64)


def _all_edges(graph: Graph, name: str, weighted: bool) -> _Edges:
    edges = graph.edge_sets[name]
    weights = edge_weights(graph, name, WEIGHT) if weighted and WEIGHT in edges.columns else None
    return _ends(Csr(edges.offsets, edges.sources)), weights


def _blocks_of_all(source: SnapshotSource) -> Iterator[tuple[str, list[Block]]]:
    stage = replace(source, sampling=source.sampling.for_evaluation()).sample_stage()
    for kind, nodes in source.graph.node_sets.items():
        for batch in source.seeds(np.arange(nodes.count), kind, source.sampling.batch_size).map(stage):
            yield kind, batch.blocks


def _sampled_edges(samples: Iterable[tuple[str, list[Block]]], layers: list[Any]) -> list[dict[str, _Edges]]:
    """For each layer, the edges into the samples' seeds, which are each block's first rows."""
    parts: list[dict[str, list[_Edges]]] = [{} for _ in layers]
    for kind, blocks in samples:
        count = blocks[-1].counts[kind]
        for layer, block, own in zip(layers, blocks, parts, strict=True):
            for name, hoods in block.hop.relations.items():
                if hoods.target_type == kind:
                    matrix = _matrix(layer, hoods)
                    ends = _ends(matrix._replace(offsets=matrix.offsets[: count + 1]), hoods.targets[:count])
                    own.setdefault(name, []).append(
                        (ends, None if matrix.weights is None else matrix.weights[: ends.shape[1]])
                    )

    def joined(pieces: list[_Edges]) -> _Edges:
        weights = [one for _, one in pieces if one is not None]
        return np.concatenate([ends for ends, _ in pieces], 1), np.concatenate(weights) if weights else None

    return [{name: joined(pieces) for name, pieces in own.items()} for own in parts]


def _matrix(layer: Any, hoods: Neighborhoods) -> Csr:
    if isinstance(layer, GCNConv):
        return layer.adjacency(hoods, True)
    aggregation: Any = "sum" if isinstance(layer, GINConv) else getattr(layer, "aggregation", "mean")
    return common.pooling_matrix(
        hoods, True, aggregation, layer.edge_weight if layer.edge_weight in hoods.edges.columns else None
    )
