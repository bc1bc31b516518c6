"""Choosing the settings that the user left open, from the size and the kind of the data."""

import logging
from typing import Any

import numpy as np
from msgspec.structs import asdict

from graphmill.gnn.scaling import feature_moments
from graphmill.gnn.settings import (
    MEAN_MODELS,
    SPARSE_INPUT_DROPOUT,
    Settings,
    as_flags,
    make_settings,
    mean_model_values,
    preset_values,
    with_fanout,
)
from graphmill.gnn.targets import Target
from graphmill.runtime.remote.holdings import Holdings
from graphmill.store import Graph, SparseMatrix
from graphmill.support.errors import InputError, suggest

LARGE_NODES, LARGE_EDGES = 100_000, 10_000_000
FEW_LABELS = 1000

log = logging.getLogger("graphmill")


def is_large(graph: Graph) -> bool:
    return graph.num_nodes > LARGE_NODES or graph.num_edges > LARGE_EDGES


def choose_settings(holdings: Holdings, target: Target, preset: str | None, given: dict[str, Any]) -> Settings:
    graph, features = holdings.graph, holdings.features
    labelled = len(graph.splits["train"])
    why, model = "as asked", given.get("model")
    own_defaults = preset is None and model in MEAN_MODELS
    if preset is None:
        preset = "large" if is_large(graph) else "few-labels" if labelled < FEW_LABELS else "small"
        why = f"for {graph.num_nodes:,} nodes, {graph.num_edges:,} edges and {labelled:,} training labels"
    values = {"model": model, **mean_model_values(str(model))} if own_defaults else preset_values(preset)
    values = {"metric": target.metrics[0], **values, **with_fanout(given, values)}
    if "scaling" not in values:
        values["scaling"] = _choose_scaling(holdings, preset, model)
    if model in MEAN_MODELS:
        values.setdefault("input_dropout", values["dropout"])
    elif isinstance(features, SparseMatrix):
        values.setdefault("input_dropout", SPARSE_INPUT_DROPOUT[preset])
    settings = make_settings(values)
    if settings.metric not in target.metrics:
        raise InputError(
            f"{settings.metric!r} is no metric of a {target.kind} task. {suggest(settings.metric, target.metrics)}"
        )
    if settings.self_loop and model not in MEAN_MODELS:
        log.warning(f"--self-loop changes nothing in {settings.model}, which always reads a node's own features")
    log.info(f"{target.kind} task; " + (f"the defaults of {model}" if own_defaults else f"preset {preset}, {why}"))
    log.info("settings: " + as_flags(asdict(settings)))
    return settings


def _choose_scaling(holdings: Holdings, preset: str, model: str | None) -> str:
    features = holdings.features
    # Ahead of graphsage_cv's layer norm, rows that sum to 1 are so small that the bias drowns them.
    if isinstance(features, SparseMatrix) and preset == "few-labels" and model != "graphsage_cv":
        return "rows"
    if preset != "large" and not isinstance(features, SparseMatrix):
        return "standard"
    # On a large graph scaling costs a copy of the table, so only columns in unwieldy units get it.
    magnitude = np.hypot(*feature_moments(holdings)).max()
    return "none" if 0.01 <= magnitude <= 30 else "standard"
