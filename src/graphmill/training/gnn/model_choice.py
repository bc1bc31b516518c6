"""Whether a model suits a graph, and what it reads of each type of node and edge."""

import logging
from functools import partial
from typing import Any

from graphmill.ingest.encoding import Encodings
from graphmill.layers.scaling import Scaling
from graphmill.models.gnn.building import takes_option
from graphmill.models.gnn.edge_pooling import encoding_of_edges
from graphmill.models.registry import find_model, is_estimator
from graphmill.models.spec import EdgeInputSpec, NodeInputSpec
from graphmill.settings.gnn import MEAN_MODELS, MODEL_NAMES, GnnSettings, as_flags
from graphmill.sources.base import SnapshotSource
from graphmill.sources.edge_lists import edge_features
from graphmill.store import TIME, WEIGHT, Graph, SparseMatrix
from graphmill.support.errors import InputError
from graphmill.tasks.examples.visibility import Visibility
from graphmill.training.gnn.defaults import STEP_SETTINGS, choose_scaling

_LAYER_OPTIONS = {"input_dropout": 0.0, "norm": None, "residual": False}  # and their values where a module has none

log = logging.getLogger("graphmill")


def own_model_values(given: dict[str, Any]) -> dict[str, Any]:
    """What a model of the user's own fixes of the settings. A flag that it would ignore is refused."""
    if (name := given.get("model", "sage")) in MODEL_NAMES:
        return {}
    kind, estimates = next(filter(None, find_model(name))), is_estimator(name)
    fixed: dict[str, Any] = {
        key: value for key, value in _LAYER_OPTIONS.items() if estimates or not takes_option(kind, key)
    }
    if estimates:
        if unused := sorted(given.keys() & STEP_SETTINGS):
            raise InputError(f"{as_flags({unused[0]: given[unused[0]]})}: --model {name} takes no steps. Leave it out.")
        fixed |= {"epochs": 1, "scaling": "none", "learn_rows": "featureless", "class_weights": "none"}
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise InputError(f"{as_flags({key: given[key]})}: --model {name} has no such option. Leave it out.")
    return fixed


def check_suits(graph: Graph, settings: GnnSettings) -> None:
    model, typed = settings.model, len(graph.edge_sets) > 1 or len(graph.node_sets) > 1
    if model in MEAN_MODELS:
        raise InputError(
            f"--model {model}: classifies nodes of one type, with features and uniform samples. Try gcn or sage."
        )
    if typed and model != "node2vec" and find_model(model)[1] is None:
        cause = f"has several types of node or edge, and --model {model} takes one"
        nearest = "--model sage --aggregation sum" if model == "gin" else "--model rgcn"
        raise InputError(f"{graph.name}: {cause}. The nearest to it is {nearest}; sage, rgcn, gat and gatv2 all do.")
    check_edge_columns(graph, settings)


def check_edge_columns(graph: Graph, settings: GnnSettings) -> None:
    columns = {name for edges in graph.edge_sets.values() for name in edges.columns}
    timed = TIME in columns or any(TIME in nodes.columns for nodes in graph.node_sets.values())
    if (settings.weighted or settings.edge_weights) and WEIGHT not in columns:
        raise InputError(f"{graph.name}: its edges have no weights. Import it again with --weight.")
    if settings.temporal and not timed:
        raise InputError(f"{graph.name}: has no times, which --temporal needs. Import it again with --time.")


def node_inputs(
    source: SnapshotSource, settings: GnnSettings, preset: str | None, visible: Visibility, encodings: Encodings
) -> dict[str, NodeInputSpec]:
    """With a `preset`, each type's scaling is chosen here."""
    graph, inputs, walks = source.graph, {}, settings.model == "node2vec"
    if is_estimator(settings.model):  # It reads the features as they are stored, and learns no rows.
        tables = {name: source.features(name) for name in graph.node_sets}
        return {name: NodeInputSpec(one.local.shape[1] if one else 0, "none", 0) for name, one in tables.items()}
    for name, nodes in graph.node_sets.items():
        table, encoding = None if walks else source.features(name), encodings.nodes.get(name)
        learns, sparse = (
            table is None or settings.learn_rows == "all",
            bool(table and isinstance(table.local, SparseMatrix)),
        )
        scaling: Scaling = settings.scaling if table else "none"
        if table and preset and not (encoding and encoding.prepared):
            if sparse and (learns or len(graph.node_sets) > 1):
                scaling = "standard"  # Rows that sum to 1 are so small that other inputs would drown them.
            else:
                rows = partial(visible.node_rows, graph, name)
                scaling = choose_scaling(table, preset, None, rows, not settings.temporal)
        inputs[name] = NodeInputSpec(table.local.shape[1] if table else 0, scaling, nodes.count * learns, sparse)
    if not walks and (featureless := [name for name, one in inputs.items() if not one.features]):
        log.info(f"without features, so each gets a row of an embedding table: {', '.join(featureless)}")
    return inputs


def edge_inputs(featured: Graph, encodings: Encodings) -> dict[str, EdgeInputSpec]:
    inputs = {}
    for name, edges in featured.edge_sets.items():
        encoding, width = encoding_of_edges(encodings, name), edge_features(featured, name).shape[1]
        inputs[name] = EdgeInputSpec(edges.target_type, width, "none" if encoding and encoding.prepared else "standard")
    return inputs
