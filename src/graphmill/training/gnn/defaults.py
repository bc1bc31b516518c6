"""Choosing the settings that the user left open, from the size and the kind of the data."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import asdict

from graphmill.ingest.encoding import store_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.scaling import Scaling
from graphmill.models.registry import is_estimator
from graphmill.settings.gnn import MEAN_MODELS, GnnSettings, as_flags, make_settings, with_fanout
from graphmill.settings.gnn_presets import SPARSE_INPUT_DROPOUT, mean_model_values, model_values, preset_values
from graphmill.sources.base import SnapshotSource
from graphmill.sources.features import FeatureTable
from graphmill.sources.sharding import edge_total
from graphmill.store import Graph, SparseMatrix
from graphmill.support.errors import InputError, suggest
from graphmill.tasks.examples.visibility import visible_nodes
from graphmill.tasks.targets import Binary, Target
from graphmill.training.gnn.smoothing import smoothing_helps

LARGE_NODES, LARGE_EDGES = 100_000, 10_000_000
FEW_LABELS = 1000

_WILD = 1e4  # among features that are otherwise at most some tens

STEP_SETTINGS = {"hidden", "dropout", "lr", "weight_decay", "patience"}  # which an estimator has no use for

log = logging.getLogger("graphmill")


def is_large(graph: Graph) -> bool:
    return graph.num_nodes > LARGE_NODES or edge_total(graph) > LARGE_EDGES


def choose_preset(graph: Graph, labelled: int) -> str:
    return "large" if is_large(graph) else "few-labels" if labelled < FEW_LABELS else "small"


def choose_settings(
    source: SnapshotSource,
    table: FeatureTable,
    target: Target,
    preset: str | None,
    given: dict[str, Any],
    memory: int | None,
) -> GnnSettings:
    """For a headless stack on the features `table`. `memory` is the room for the layers of inference."""
    graph, features = source.graph, table.local
    labelled = len(graph.splits["train"])
    why, model = "as asked", given.get("model")
    own_defaults = preset is None and model in MEAN_MODELS
    if preset is None:
        preset = choose_preset(graph, labelled)
        why = f"for {graph.num_nodes:,} nodes, {edge_total(graph):,} edges and {labelled:,} training labels"
    values = {"model": model, **mean_model_values(str(model))} if own_defaults else preset_values(preset)
    values |= (
        model_values(model, preset, isinstance(features, SparseMatrix))
        | usual_model(given, values)
        | target_values(target, graph.splits["train"])
    )
    if model is None and values["model"] == "gcn" and not smoothing_helps(source, target, visible_nodes(graph), memory):
        log.info("the nodes' own features tell more than their averages over neighbours, so the model is sage, not gcn")
        values["model"] = "sage"
    values = {**values, **with_fanout(given, values)}
    # Categories and standardised numbers are no bag of words, however sparse they are.
    prepared = any(encoding.prepared for encoding in store_encodings(graph).nodes.values())
    if "scaling" not in values and not prepared:
        values["scaling"] = choose_scaling(table, preset, model, lambda: visible_nodes(graph))
    if model in MEAN_MODELS:
        values.setdefault("input_dropout", values["dropout"])
    elif isinstance(features, SparseMatrix) and not prepared:
        values.setdefault("input_dropout", SPARSE_INPUT_DROPOUT[preset])
    settings = make_settings(values)
    check_metric(settings, target.kind, target.metrics)
    if settings.self_loop and model not in MEAN_MODELS:
        log.warning(f"--self-loop changes nothing in {settings.model}, which always reads a node's own features")
    origin = f"the defaults of {model}" if own_defaults else f"preset {preset}, {why}"
    announce(settings, f"{target.kind} task; {origin}")
    return settings


def usual_model(given: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A preset's gcn gives way to sage where a flag needs that."""
    return {"model": "sage"} if values["model"] == "gcn" and given.get("aggregation") else {}


def target_values(target: Target, train: Array) -> dict[str, Any]:
    values: dict[str, Any] = {"metric": target.metrics[0]}
    if isinstance(target, Binary):
        values["positive"] = target.usual_positive(train)
    # Dropout blurs a number far more than a class, and a gcn cannot tell a node from its neighbours.
    return values | ({"model": "sage", "dropout": 0.1} if target.kind == "regression" else {})


def check_metric(settings: GnnSettings, kind: str, metrics: tuple[str, ...]) -> None:
    if settings.metric not in metrics:
        raise InputError(f"{settings.metric!r} is no metric of a {kind} task. {suggest(settings.metric, metrics)}")


def announce(settings: GnnSettings, what: str) -> None:
    log.info(what)
    unused = STEP_SETTINGS if is_estimator(settings.model) else ()
    log.info("settings: " + as_flags({name: value for name, value in asdict(settings).items() if name not in unused}))


def choose_scaling(
    features: FeatureTable, preset: str, model: str | None, visible: Callable[[], Array], reads_all: bool = True
) -> Scaling:
    """`visible` gives the rows that training may see. With `reads_all`, the others reach it too, as neighbours."""
    table = features.local
    # Ahead of graphsage_cv's layer norm, rows that sum to 1 are so small that the bias drowns them.
    if isinstance(table, SparseMatrix) and preset == "few-labels" and model != "graphsage_cv":
        return "rows"
    if preset != "large" and not isinstance(table, SparseMatrix):
        return "standard"
    # On a large graph scaling costs a copy of the table, so only columns in unwieldy units get it.
    _, _, centre, spread = features.moments(visible())
    magnitude = np.hypot(centre, np.where(spread == 1, 0, spread)).max() or 1
    # One wild value would swamp the gradients, unless it is clipped.
    return "none" if 0.01 <= magnitude <= 30 and not (reads_all and features.exceeds(_WILD)) else "standard"
