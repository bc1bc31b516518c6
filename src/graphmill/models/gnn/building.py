"""From settings to the graph layers that they ask for."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from graphmill.layers.scaling import Scaling
from graphmill.layers.stack import Stack, TypedStack
from graphmill.models.registry import find_model
from graphmill.settings.gnn import ATTENTION_MODELS, MEAN_MODELS, MODEL_NAMES, GnnSettings
from graphmill.store import WEIGHT
from graphmill.support.errors import InputError

MAX_WEIGHTS = 1 << 30


@contextmanager
def seeded(settings: GnnSettings) -> Iterator[None]:
    """What is built inside has the weights that the seed decides. PyTorch's generator is left as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        yield


def check_weight_count(settings: GnnSettings, features: int, outputs: int, edge_types: int = 1) -> None:
    each = settings.hidden * (features + outputs + max(0, settings.layers - 2) * settings.hidden)
    if (weights := (1 + edge_types) * each) > MAX_WEIGHTS:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_WEIGHTS:,}. Lower --hidden.")


def build_stack(settings: GnnSettings, features: int, outputs: int, scaling: Scaling) -> Stack:
    """A built-in model whose last layer gives the logits."""
    check_weight_count(settings, features, outputs)
    with seeded(settings):
        stack: Stack = find_model(settings.model)[0](
            features, settings.hidden, outputs, scaling=scaling, **_options(settings)
        )
    return stack


def build_encoder(
    settings: GnnSettings, edges: dict[str, tuple[str, str]], widths: dict[str, int]
) -> tuple[nn.Module, bool]:
    """For inputs that are already scaled: the layers, and whether they take and give dicts by node type."""
    (single, typed), hidden, options = find_model(settings.model), settings.hidden, _options(settings)
    is_typed = single is None or len(edges) > 1 or len(widths) > 1
    kind = typed if is_typed else single
    if settings.encode_columns:  # The encoder has the inputs' dropout.
        options |= {"input_dropout": 0.0} | ({"all_hidden": True} if issubclass(kind, Stack | TypedStack) else {})
    if settings.model not in MODEL_NAMES:
        options = {name: value for name, value in options.items() if takes_option(kind, name)}
    elif is_typed and settings.model in ("rgcn", *ATTENTION_MODELS):
        options |= {"bases": settings.bases} if settings.model == "rgcn" else {"v2": settings.model == "gatv2"}
    inputs = (edges, widths) if is_typed else widths.values()
    try:
        inspect.signature(kind).bind(*inputs, hidden, hidden, **options)
    except TypeError as error:
        wanted = "edge_types, widths" if is_typed else "in_features"
        raise InputError(
            f"--model {settings.model}: cannot be built ({error}). Let its class take ({wanted}, hidden, out_features)."
        ) from None
    return kind(*inputs, hidden, hidden, **options), is_typed


def takes_option(kind: type, name: str) -> bool:
    parameters = inspect.signature(kind).parameters
    return name in parameters or any(one.kind == one.VAR_KEYWORD for one in parameters.values())


def _options(settings: GnnSettings) -> dict[str, Any]:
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
