"""`infer`: exact outputs, a layer at a time, over every neighbour of every node."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.inference.device import infer_on_device, inference_placement
from graphmill.inference.layerwise import infer_in_chunks, room_for_layers
from graphmill.kernels import gpu
from graphmill.layers import GraphLayer
from graphmill.layers.stack import Stack, evaluating
from graphmill.layers.typed import TypedLayer
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import RESIDENT
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.block import CPU
from graphmill.sampling.checks import is_typed
from graphmill.sampling.device.block import DeviceRows, RangeBlock
from graphmill.sampling.device.placement import can_place
from graphmill.sampling.device.stages import choose_placement
from graphmill.sampling.neighborhoods import Hop
from graphmill.sampling.rows import Table, feature_table
from graphmill.store import FEATURES, Graph, PackedMatrix, SparseMatrix
from graphmill.store.arrays import gather_mapped
from graphmill.store.on_disk import budget_of
from graphmill.support.errors import InputError
from graphmill.support.memory import parse_size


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
    if inputs is not None:
        ((kind, nodes),) = graph.node_sets.items()
        columns = nodes.columns | {FEATURES: _table(inputs, kind, nodes.count)}
        graph = replace(graph, node_sets={kind: replace(nodes, columns=columns)})
    device = next(model.parameters(), torch.empty(0)).device
    if gpu.runs_on(device) and memory is None and isinstance(model, Stack) and _is_plain(model, device):
        if placement := inference_placement(model, graph, Hardware(RESIDENT, device)):
            return infer_on_device(model, graph, placement)[0].to(device)
    elif isinstance(model, Stack) and _is_plain(model, CPU):
        budget = parse_size(memory) if isinstance(memory, str) else memory
        out = np.empty((graph.nodes.count, list(model.graph_layers())[-1].out_features), np.float32)
        if budget is None and (limit := budget_of(graph)):
            budget = room_for_layers(graph, limit.memory, results=out.nbytes)
        for chunk in infer_in_chunks(model, graph, memory=budget):
            out[chunk.start : chunk.stop] = chunk.logits
        return torch.from_numpy(out)
    if memory is not None:
        raise InputError("memory= works with the built-in models, in float32 on the CPU. Leave it out for this model.")
    count = layers or sum(isinstance(module, GraphLayer) for module in model.modules())
    if not count:
        raise InputError("the model has none of graphmill's layers. Say with layers= how many blocks it takes.")
    block, x = _whole_block(graph, device)
    with evaluating(model):
        logits: Tensor = model([block] * count, x)
    return logits


def _outputs_of_run(
    model: nn.Module, graph: Graph, memory: int | str | None, *others: object
) -> dict[str, Tensor] | None:
    """For a loaded model that reads more than features: the labelled type's logits, or else every type's embeddings."""
    from graphmill.models.gnn.network import Network  # It is built on this module.

    if not (isinstance(model, Network) and model.run):
        return None
    if any(others):
        raise InputError("this model's run decides its layers and inputs. Give only the model and the graph.")
    from graphmill.prediction.gnn.predictor import Predictor

    predictor = Predictor.of_model(model, graph, memory)
    embeddings, logits = predictor.outputs()
    outputs = embeddings if logits is None else {predictor.node_type: logits}
    return {kind: torch.from_numpy(gather_mapped(rows, np.arange(len(rows)))) for kind, rows in outputs.items()}


def _whole_block(graph: Graph, device: torch.device) -> tuple[Block, Tensor | Rows]:
    if gpu.runs_on(device) and can_place(graph):
        block = RangeBlock(graph, choose_placement(graph, device, None), 0, graph.nodes.count)
        return block, DeviceRows(feature_table(graph), block)
    whole = Neighborhoods.of_range(graph, 0, graph.nodes.count)
    x = Rows(feature_table(graph), whole)
    return Block(whole, device), x if device.type == "cpu" else x.to(device)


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
    tables: dict[str, Any] = {kind: n.columns[FEATURES] for kind, n in graph.node_sets.items() if FEATURES in n.columns}
    tables |= {graph.node_type(kind): table for kind, table in (inputs or {}).items()}
    block = Block(Hop.of_whole(graph), next(model.parameters(), torch.empty(0)).device)
    x: dict[str, Any] = {
        kind: Rows(_table(table, kind, graph.node_sets[kind].count), block.hop.numberings[kind])
        for kind, table in tables.items()
    }
    seen: dict[str, Any] = {}
    with evaluating(model), ExitStack() as hooks:
        if hidden:
            hooks.enter_context(typed[-1].register_forward_pre_hook(lambda _, arguments: seen.update(arguments[1])))
        x = x if block.device.type == "cpu" else {kind: rows.to(block.device) for kind, rows in x.items()}
        out: dict[str, Tensor] = model([block] * (layers or len(typed)), x)
    return {kind: rows[:] for kind, rows in seen.items()} if hidden else out


def _table(rows: Table | Tensor, node_type: str, count: int) -> Table:
    if not isinstance(rows, SparseMatrix | PackedMatrix):
        rows = np.ascontiguousarray(rows.detach().cpu().float() if isinstance(rows, Tensor) else rows, np.float32)
    if len(rows.shape) != 2 or len(rows) != count:
        raise InputError(f"the inputs of {node_type!r} have the shape {rows.shape}. Give a row for each of {count:,}.")
    return rows


def _is_plain(model: Stack, device: torch.device) -> bool:
    """Whether the model is just its layers' formulas. The layer-wise engine calls no `forward` and no hook."""
    layers = list(model.graph_layers())
    return (
        all(type(module).forward.__module__.startswith("graphmill.") for module in [model, *layers])
        and all((layer.weight.device, layer.weight.dtype) == (device, torch.float32) for layer in layers)
        and all(first.out_features == second.in_features for first, second in pairwise(layers))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    )
