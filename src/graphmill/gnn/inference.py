"""`infer`: exact outputs, a layer at a time, over every neighbour of every node."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.gnn.layers import GraphLayer
from graphmill.gnn.layerwise import infer_in_chunks
from graphmill.gnn.models import Stack, evaluating
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.rows import feature_table
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.memory import parse_size


def infer(model: nn.Module, graph: Graph, *, layers: int | None = None, memory: int | str | None = None) -> Tensor:
    """The model's output for every node, in evaluation mode and over all neighbours: [nodes, outputs].

    Any module with `forward(blocks, x)` will do. It gets a block of the whole graph for each of its graph layers, or
    `layers` of them. `memory`, such as "2G", bounds the hidden layers of a built-in model, which then go to disk.
    """
    if isinstance(model, Stack) and _is_plain(model):
        budget = parse_size(memory) if isinstance(memory, str) else memory
        out = np.empty((graph.nodes.count, list(model.graph_layers())[-1].out_features), np.float32)
        for chunk in infer_in_chunks(model, graph, memory=budget):
            out[chunk.start : chunk.stop] = chunk.logits
        return torch.from_numpy(out)
    if memory is not None:
        raise InputError("memory= works with the built-in models, in float32 on the CPU. Leave it out for this model.")
    count = layers or sum(isinstance(module, GraphLayer) for module in model.modules())
    if not count:
        raise InputError("the model has none of graphmill's layers. Say with layers= how many blocks it takes.")
    whole = Neighborhoods.of_range(graph, 0, graph.nodes.count)
    block = Block(whole, next(model.parameters(), torch.empty(0)).device)
    x = Rows(feature_table(graph), whole)
    with evaluating(model):
        logits: Tensor = model([block] * count, x if block.device.type == "cpu" else x.to(block.device))
    return logits


def _is_plain(model: Stack) -> bool:
    """Whether the model is just its layers' formulas. The layer-wise engine calls no `forward` and no hook."""
    layers = list(model.graph_layers())
    return (
        all(type(module).forward.__module__.startswith("graphmill.") for module in [model, *layers])
        and all(layer.has_kernels() for layer in layers)
        and all(first.out_features == second.in_features for first, second in pairwise(layers))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    )
