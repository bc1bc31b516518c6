"""From settings to the layers and the sampler that they ask for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphmill.layers.scaling import Scaling
from graphmill.layers.stack import Stack
from graphmill.models.gnn.control_variates import ControlVariateGCN, ControlVariateSAGE, SampledGCN
from graphmill.models.gnn.stacks import GAT, GCN, GIN, GATv2, GraphSAGE
from graphmill.models.gnn.typed_stacks import RGCN, TypedGAT, TypedGraphSAGE
from graphmill.sampling import Batch
from graphmill.sampling.stages import sample_stage
from graphmill.settings.gnn import ATTENTION_MODELS, MEAN_MODELS, Settings
from graphmill.store import WEIGHT, Graph
from graphmill.store.edge_types import find_edge_type
from graphmill.support.errors import InputError

MAX_WEIGHTS = 1 << 30
MODELS: dict[str, type[Stack]] = {
    "sage": GraphSAGE,
    "gcn": GCN,
    "gin": GIN,
    "gat": GAT,
    "gatv2": GATv2,
    "gcn_ns": SampledGCN,
    "gcn_cv": ControlVariateGCN,
    "graphsage_cv": ControlVariateSAGE,
}


def check_weight_count(settings: Settings, features: int, outputs: int, edge_types: int = 1) -> None:
    each = settings.hidden * (features + outputs + max(0, settings.layers - 2) * settings.hidden)
    if (weights := (1 + edge_types) * each) > MAX_WEIGHTS:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_WEIGHTS:,}. Lower --hidden.")


def build_model(settings: Settings, features: int, classes: int) -> Stack:
    """With the weights that the seed decides, and PyTorch's generator left as it was."""
    check_weight_count(settings, features, classes)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        return _stack(settings, features, classes, settings.scaling)


def build_layers(
    settings: Settings, edges: dict[str, tuple[str, str]], widths: dict[str, int], outputs: int
) -> nn.Module:
    """For inputs that are already scaled: a `Stack` where there is one type of node and of edge, else a typed model."""
    if settings.model != "rgcn" and len(edges) == len(widths) == 1:
        return _stack(settings, next(iter(widths.values())), outputs, "none")
    if settings.model == "rgcn":
        return RGCN(edges, widths, settings.hidden, outputs, bases=settings.bases, **_options(settings))
    if settings.model in ATTENTION_MODELS:
        return TypedGAT(edges, widths, settings.hidden, outputs, v2=settings.model == "gatv2", **_options(settings))
    return TypedGraphSAGE(edges, widths, settings.hidden, outputs, **_options(settings))


def sampling_stage(graph: Graph, settings: Settings, *, exclude: bool = True) -> Callable[[Batch], None]:
    """With `exclude`, no edge of any type joins one of a batch's pairs."""
    fanout: Any = settings.fanout
    if settings.type_fanout:
        own = {find_edge_type(graph, name): counts for name, counts in settings.type_fanout.items()}
        fanout = dict.fromkeys(graph.edge_sets, fanout) | own
    return sample_stage(
        graph, fanout, exclude=exclude, parallel=True, strict=settings.is_strict, **sampler_options(settings)
    )


def sampler_options(settings: Settings) -> dict[str, Any]:
    """Those that are not the sampler's defaults."""
    options = {"replace": settings.replace, "temporal": settings.temporal, "labor": settings.sampler == "labor"}
    return {name: value for name, value in (options | {"weight": settings.weighted and WEIGHT}).items() if value}


def _stack(settings: Settings, features: int, outputs: int, scaling: Scaling) -> Stack:
    return MODELS[settings.model](features, settings.hidden, outputs, scaling=scaling, **_options(settings))


def _options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "norm": settings.norm,
        "residual": settings.residual,
        "aggregation": settings.aggregation != "mean" and settings.aggregation,
        "edge_weight": settings.edge_weights and WEIGHT,
        "self_loop": settings.model in MEAN_MODELS and settings.self_loop,
    }
    options = {name: value for name, value in options.items() if value}
    if settings.model in ATTENTION_MODELS:
        options |= {"heads": settings.heads, "attention_dropout": settings.attention_dropout}
    return options | {"layers": settings.layers, "dropout": settings.dropout, "input_dropout": settings.input_dropout}
