"""What is to be learned from a graph, what of it the model reads, and whether that takes an encoder with a head."""

import logging
from typing import Any

from graphmill.models.registry import is_estimator
from graphmill.settings.gnn import END, MEAN_MODELS, MODEL_NAMES, RECOMMENDERS, GnnSettings
from graphmill.sources.edge_lists import choose_edge_type
from graphmill.sources.message_graph import featured_types
from graphmill.store import FEATURES, LABEL, RELATION, WEIGHT, Graph
from graphmill.support.errors import InputError
from graphmill.tasks.examples.as_of import node_as_of

log = logging.getLogger("graphmill")


def with_usual_task(graph: Graph, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with the task, and for one on nodes the settings that decide whether it `needs_encoder`."""
    usual = "embed" if given.get("model") == "node2vec" else "edge" if labels_edges(graph, given) else "node"
    given = {"task": "link" if given.get("model") in RECOMMENDERS else usual} | given
    if not _labels_nodes(graph, given) or LABEL not in graph.node_sets[kind := labelled_type(graph, given)].columns:
        return given
    return given | {"as_of": node_as_of(graph, kind, given), "edge_features": reads_edge_features(graph, given)}


def labels_edges(graph: Graph, given: dict[str, Any]) -> bool:
    """Whether the labels that are meant sit on edges."""
    of_nodes = any(LABEL in nodes.columns for nodes in graph.node_sets.values())
    of_edges = any(LABEL in edges.columns for edges in graph.edge_sets.values())
    return of_edges and (not of_nodes or given.get("edge_type") is not None)


def labelled_type(graph: Graph, given: dict[str, Any]) -> str:
    if given.get("node_type") is not None:
        return graph.node_type(given["node_type"])
    labelled = [name for name, nodes in graph.node_sets.items() if LABEL in nodes.columns]
    if len(labelled) > 1:
        raise InputError(f"{graph.name}: {' and '.join(labelled)} have labels. Name one with --node-type.")
    return next(iter([*labelled, *graph.node_sets]))


def reads_edge_features(graph: Graph, given: dict[str, Any], but_for: str | None = None) -> bool | None:
    """None where there are none to read. Those of the edges that are themselves predicted go to the head."""
    asked, model = given.get("edge_features"), given.get("model")
    if not featured_types(graph, but_for):
        if asked and but_for is None:
            raise InputError(f"{graph.name}: its edges have no features. Import it again with --edge-features.")
        if asked is False and but_for and FEATURES in graph.edge_sets[but_for].columns:
            raise InputError("--no-edge-features: an edge is always judged by its own. Import it without them.")
        return None
    reads_none = model in (*MEAN_MODELS, *RECOMMENDERS, "node2vec") or (model and is_estimator(model))
    unable = model if reads_none else None
    if unable and asked is not False:
        message = f"{graph.name}: its edges have features, which {unable} cannot use. sage reads them"
        if asked:
            raise InputError(f"{message}.")
        log.warning(message)
    return not unable and asked is not False


def needs_encoder(graph: Graph, given: dict[str, Any]) -> bool:
    """Whether a headless stack will not do."""
    if given.get("model", "sage") not in MODEL_NAMES:
        return True
    if not _labels_nodes(graph, given) or len(graph.node_sets) > 1 or len(graph.edge_sets) > 1:
        return True
    return FEATURES not in graph.columns or given.get("learn_rows") == "all" or not _suits_stack(given)


def _suits_stack(given: dict[str, Any]) -> bool:
    """It takes the labels of nodes, where every edge may be drawn, whatever its time and type."""
    special = any(
        given.get(name) for name in ("temporal", "weighted", "type_fanout", "edge_features", "encode_columns")
    )
    counts = given.get("fanout") if isinstance(given.get("fanout"), list | tuple) else [given.get("num_neighbors")]
    special |= 0 in (counts or ()) and given.get("model") not in MEAN_MODELS
    plain = (
        given.get("model") not in ("rgcn", "node2vec", *RECOMMENDERS)
        and given.get("as_of") in (None, END)
        and not special
    )
    return plain and given["task"] in ("node", "regression")


def say_what_is_unused(graph: Graph, settings: GnnSettings) -> None:
    columns = {name for edges in graph.edge_sets.values() for name in edges.columns}
    if WEIGHT in columns and not (settings.weighted or settings.edge_weights):
        log.warning("the edges' weights are not used: --weighted draws by them, and --edge-weights weighs messages")
    by_relation = settings.model == "rgcn" and settings.task in ("node", "regression") and len(graph.edge_sets) == 1
    if RELATION in columns and not by_relation:
        log.warning("the edges' relations are not used: --model rgcn reads them for nodes, and `kge train` for links")
    if settings.model == "node2vec" and any(FEATURES in nodes.columns for nodes in graph.node_sets.values()):
        log.warning("the nodes' features are not used: node2vec learns from the edges alone. sage reads both")
    if settings.model == "sasrec":
        target = graph.edge_sets[choose_edge_type(graph, settings.edge_type)].target_type
        if others := [kind for kind, nodes in graph.node_sets.items() if kind != target and FEATURES in nodes.columns]:
            log.warning(f"the features of {', '.join(others)} are not used: sasrec reads those of the targets alone")


def _labels_nodes(graph: Graph, given: dict[str, Any]) -> bool:
    return given["task"] == "node" or (given["task"] == "regression" and not labels_edges(graph, given))
