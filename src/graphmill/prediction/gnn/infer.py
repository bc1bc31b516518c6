"""`infer`: a module's exact outputs, over every neighbour of every node."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.inference.base import InferenceOptions, in_memory
from graphmill.inference.exact import exact_inference, is_plain
from graphmill.inference.layerwise import room_for_layers
from graphmill.inference.whole_graph import device_of
from graphmill.layers.graph_layer import GraphLayer
from graphmill.layers.stack import Stack
from graphmill.layers.typed import TypedLayer
from graphmill.models.gnn.network import Network
from graphmill.sampling.checks import is_typed
from graphmill.sampling.rows import Table
from graphmill.sources.store import StoreSource
from graphmill.store import FEATURES, Graph, PackedMatrix, SparseMatrix
from graphmill.store.on_disk import budget_of
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes


def infer(
    model: nn.Module,
    graph: Graph,
    *,
    layers: int | None = None,
    memory: int | str | None = None,
    inputs: Table | Tensor | None = None,
) -> Tensor:
    """The model's output for every node, in evaluation mode and over all neighbours: [nodes, outputs].

    Any module with `forward(blocks, x)` will do. It gets a block of the whole graph for each of its graph layers, or
    `layers` of them. `memory`, such as "2G", bounds the hidden layers of a built-in model, which then go to disk.
    A graph that was opened with `memory` sets that bound itself.
    `inputs`, such as learned rows, stands in for the graph's features.
    A model of `load_model` is run as `predict` runs it, and gives a node task's logits, or else embeddings.
    """
    outputs = _outputs_of_run(model, graph, memory, layers, inputs is not None)
    if outputs and len(outputs) == 1:
        return next(iter(outputs.values()))
    if is_typed(graph) or any(isinstance(module, TypedLayer) for module in model.modules()):
        raise InputError("infer gives one tensor, for a graph and a model without types. Call infer_by_type.")
    source = _source(graph, {} if inputs is None else {graph.node_type(None): inputs})
    own, room = [module for module in model.modules() if isinstance(module, GraphLayer)], as_bytes(memory)
    if isinstance(model, Stack) and is_plain(model) and device_of(model).type == "cpu":
        if room is None and (limit := budget_of(source.graph)):
            room = room_for_layers(source.graph, limit.memory, results=4 * graph.num_nodes * own[-1].out_features)
    elif memory is not None:
        raise InputError("memory= works with the built-in models, in float32 on the CPU. Leave it out for this model.")
    if not (layers or own):
        raise InputError("the model has none of graphmill's layers. Say with layers= how many blocks it takes.")
    (out,) = exact_inference(model, source, InferenceOptions(room), layers=layers or len(own)).tensors().values()
    return out


def infer_by_type(
    model: nn.Module,
    graph: Graph,
    inputs: Mapping[str, Table | Tensor] | None = None,
    *,
    layers: int | None = None,
    hidden: bool = False,
) -> dict[str, Tensor]:
    """`infer` for a module of typed layers: by node type, every node's output. It holds two whole layers in memory.

    `inputs` gives a table for the types that have no features, or in place of theirs. With `hidden`, the result is
    what the last typed layer was given.
    """
    if outputs := _outputs_of_run(model, graph, None, inputs, layers, hidden):
        return outputs
    typed = [module for module in model.modules() if isinstance(module, TypedLayer)]
    if not typed and (hidden or not layers):
        raise InputError("the model has none of graphmill's typed layers. Say with layers= how many blocks it takes.")
    own: dict[str, Any] = {
        kind: one.columns[FEATURES] for kind, one in graph.node_sets.items() if FEATURES in one.columns
    }
    source, seen = _source(graph, own | dict(inputs or {})), dict[str, Any]()
    with ExitStack() as hooks:
        if hidden:
            hooks.enter_context(typed[-1].register_forward_pre_hook(lambda _, arguments: seen.update(arguments[1])))
        out = exact_inference(model, source, InferenceOptions(), layers=layers or len(typed), typed=True).tensors()
    return {kind: rows[:] for kind, rows in seen.items()} if hidden else out


def _outputs_of_run(
    model: nn.Module, graph: Graph, memory: int | str | None, *others: object
) -> dict[str, Tensor] | None:
    """For a loaded model that reads more than features: the labelled type's logits, or else every type's embeddings."""
    if not isinstance(model, nn.Module):
        raise InputError(f"a {type(model).__name__} is no torch.nn.Module. For an estimator's run, use gm.predict.")
    if not (isinstance(model, Network) and model.run):
        return None
    if any(others):
        raise InputError("this model's run decides its layers and inputs. Give only the model and the graph.")
    from graphmill.prediction.gnn.run_predictor import RunPredictor  # It loads Arrow.

    predictor = RunPredictor.of_module(model, graph, memory)
    embeddings, logits = predictor.outputs()
    outputs = embeddings if logits is None else {predictor.node_type: logits}
    return {kind: torch.from_numpy(in_memory(rows)) for kind, rows in outputs.items()}


def _source(graph: Graph, inputs: Mapping[str, Table | Tensor]) -> StoreSource:
    tables = {graph.node_type(kind): rows for kind, rows in inputs.items()}
    tables = {kind: _table(rows, kind, graph.node_sets[kind].count) for kind, rows in tables.items()}
    return StoreSource(graph).with_features(tables) if tables else StoreSource(graph)  # type: ignore[arg-type]


def _table(rows: Table | Tensor, node_type: str, count: int) -> Table:
    if not isinstance(rows, SparseMatrix | PackedMatrix):
        rows = np.ascontiguousarray(rows.detach().cpu().float() if isinstance(rows, Tensor) else rows, np.float32)
    if len(rows.shape) != 2 or len(rows) != count:
        raise InputError(f"the inputs of {node_type!r} have the shape {rows.shape}. Give a row for each of {count:,}.")
    return rows
