"""graphmill's layers and heads as those of `network.py`: their arguments, and their weights under PyG's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphmill.layers.base import HostLayer
from graphmill.layers.common import Normaliser
from graphmill.layers.gat import GATConv, GATv2Conv
from graphmill.layers.gcn import GCNConv
from graphmill.layers.gin import GINConv
from graphmill.layers.means import MeanLayer, NormedSAGELayer
from graphmill.layers.sage import SAGEConv
from graphmill.layers.typed import TypedLayer
from graphmill.layers.typed_attention import TypedGATConv
from graphmill.models.gnn.heads import Dense

Weights = dict[str, Tensor]


class Converted(NamedTuple):
    config: dict[str, Any]
    weights: Weights


def within(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def convert_layers(layers: Iterable[nn.Module], sampled: bool) -> tuple[list[dict[str, Any]], Weights]:
    """If the edges are `sampled`, they come with the weights that scale a sample up to all neighbours."""
    configs, weights = [], Weights()
    for at, layer in enumerate(layers):
        assert isinstance(layer, HostLayer | TypedLayer)
        own = _typed(layer, sampled) if isinstance(layer, TypedLayer) else _of_one_type(layer, sampled)
        shared = {"width": layer.out_features, "relu": layer.activation == "relu", "residual": layer.residual}
        configs.append(own.config | shared | {"norm": layer._norm})
        weights |= within(f"layers.{at}", own.weights)
    return configs, weights


def dense_weights(module: nn.Module) -> Weights:
    """Of a head or an input. PyTorch keeps a weight as [outputs, inputs]."""
    turned = {f"{name}.weight".removeprefix(".") for name, one in module.named_modules() if isinstance(one, Dense)}
    return {name: tensor.T if name in turned else tensor for name, tensor in module.state_dict().items()}


def _linear(name: str, weight: Tensor, bias: Tensor | None = None) -> Weights:
    return {f"{name}.weight": weight.T} | ({} if bias is None else {f"{name}.bias": bias})


def _norm(name: str, norm: nn.Module | None) -> Weights:
    counter = {"num_batches_tracked": torch.tensor(0)} if isinstance(norm, Normaliser) and norm.kind == "batch" else {}
    return {} if norm is None else within(name, norm.state_dict() | counter)


def _of_one_type(layer: HostLayer, sampled: bool) -> Converted:
    args: dict[str, Any] = {"in_channels": layer.in_features, "out_channels": layer.out_features}
    weight, own, bias, name = layer.weight, layer.weight_self, layer.bias, type(layer).__name__
    widths, weighted = [layer.in_features, layer.projected_features, layer.out_features], layer.edge_weight is not None
    assert bias is not None
    if isinstance(layer, SAGEConv):
        args |= {"aggr": layer.aggregation, "weighted": weighted or (sampled and layer.aggregation == "sum")}
        weights = _linear("lin_l", weight, bias) | _linear("lin_r", own)  # type: ignore[arg-type]
    elif isinstance(layer, GCNConv):
        args, weights = (
            args | {"normalize": not sampled, "add_self_loops": False},
            _linear("lin", weight) | {"bias": bias},
        )
    elif isinstance(layer, GINConv):
        args, weights = {"widths": widths, "weighted": weighted or sampled}, {"eps": torch.tensor([layer.eps])}
        weights |= _linear("nn.0", weight, bias) | _linear("nn.2", layer.second_weight, layer.second_bias)
    elif isinstance(layer, GATConv):
        args |= {"out_channels": layer.attention.shape[2], "heads": layer.heads, "concat": layer.concat}
        args |= {"negative_slope": layer.negative_slope, "add_self_loops": layer.self_loops}
        weights, zeros = {"bias": bias}, torch.zeros(layer.projected_features)
        if isinstance(layer, GATv2Conv):
            weights |= _linear("lin_l", weight, zeros) | _linear("lin_r", own, zeros) | {"att": layer.attention}  # type: ignore[arg-type]
        else:
            weights |= _linear("lin", weight) | {"att_src": layer.attention[:1], "att_dst": layer.attention[1:]}
    else:
        assert isinstance(layer, MeanLayer)
        name, weights = "MeanConv", _linear("lin_l", weight, bias) | ({} if own is None else _linear("lin_r", own))
        args = {"widths": widths, "root_weight": own is not None, "last": getattr(layer, "second_norm", None) is None}
        args |= {"self_loop": layer.self_loop, "without_own": layer.without_own, "skip": layer.skip}
        if isinstance(layer, NormedSAGELayer):
            weights |= _norm("more.0", layer.norm) | _norm("more.3", layer.second_norm)
            weights |= _linear("more.2", layer.second_weight, layer.second_bias)
    config = {"conv": name, "args": args, "add_self_loops": isinstance(layer, GCNConv) and not sampled}
    return Converted(config, within("conv", weights) | _norm("norm", layer.normaliser))


def _typed(layer: TypedLayer, sampled: bool) -> Converted:
    """A relation's weight is the one that it multiplies by: rgcn's bases are mixed, and sage's mean is taken."""
    weights: Weights = {}
    for at, (weight, bias) in enumerate(zip(layer.weight_self, layer.bias, strict=True)):
        weights |= _linear(f"roots.{at}", weight, bias) | _norm(
            f"norms.{at}", layer.normalisers[at] if layer.normalisers else None
        )
    for at, name in enumerate(layer.edge_types):
        if isinstance(layer, TypedGATConv):
            weights |= _linear(f"convs.{at}.lin", layer.relation_weight(name)) | {
                f"convs.{at}.att": layer.attention[at]
            }
        else:
            weights |= _linear(f"convs.{at}.lin_l", layer.relation_weight(name))
    args: dict[str, Any]
    if isinstance(layer, TypedGATConv):
        name, args = (
            "RelationAttention",
            {"out_channels": layer.out_features // layer.heads, "heads": layer.heads, "v2": layer.v2},
        )
    else:
        weighted = layer.edge_weight is not None or (sampled and layer.aggregation == "sum")
        name, args = (
            "SAGEConv",
            {"out_channels": layer.out_features, "root_weight": False, "bias": False, "weighted": weighted},
        )
        args["aggr"] = layer.aggregation
    widths = {kind: layer.in_features[kind] for kind in layer.node_types}
    return Converted({"conv": name, "args": args, "in_widths": widths, "mean": name != "SAGEConv"}, weights)
