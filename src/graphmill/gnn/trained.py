"""The model that a run kept, and the graph that it predicts on: its own, or another of the same schema."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.gnn.graph_source import open_graph
from graphmill.gnn.models import Stack
from graphmill.gnn.models.building import build_model
from graphmill.gnn.settings import make_settings
from graphmill.gnn.targets import Target
from graphmill.gnn.tasks.network import BLUEPRINT, Blueprint, Network, NodeKind
from graphmill.ingest.encoding import Encoding, Encodings, store_encodings
from graphmill.partition import Outline
from graphmill.runtime.gradient_steps import load_weights
from graphmill.runtime.run_folder import Record, RunFolder
from graphmill.store import FEATURES, Graph, SparseMatrix
from graphmill.store.tensors import Arrays
from graphmill.support.errors import InputError

UNDIRECTED = "undirected"  # In a run's model: the edge types that were so in training.

log = logging.getLogger("graphmill")


def load_model(run: str | Path) -> Stack | Network:
    """A run's best model, in evaluation mode. It scales its input as training did, and needs no store."""
    folder = RunFolder(Path(run))
    return restore_model(read_gnn_record(folder), folder.read_model())


def read_gnn_record(folder: RunFolder) -> Record:
    record = folder.read_record()
    return folder.read_record("node") if record.task == "kge" else record  # It says which command to use instead.


def blueprint_of(record: Record) -> Blueprint | None:
    return msgspec.convert(record.model[BLUEPRINT], Blueprint) if BLUEPRINT in record.model else None


def restore_model(record: Record, weights: Arrays) -> Stack | Network:
    settings, blueprint = make_settings(record.settings), blueprint_of(record)
    if blueprint:
        model: Stack | Network = Network(blueprint, settings)
    else:
        model = build_model(settings, record.model["features"], Target.described(record.model).classes)
    load_weights(model, weights)
    return model.eval()


def open_for_prediction(
    folder: RunFolder,
    record: Record,
    store: Path | None,
    graph_name: str | None,
    place: Callable[[Graph], Graph] | None = None,
) -> Graph:
    """Unless another is named, the very graph that the run was trained on. Another's features are encoded as those."""
    if store is None and graph_name is None:
        store = folder.open_store(record.store).path
    graph = open_graph(store, graph_name)
    graph = place(graph) if place else graph
    return graph if graph.digest == record.store.digest else _as_trained(record, graph, folder)


def _as_trained(record: Record, graph: Graph, folder: RunFolder) -> Graph:
    blueprint, ours, theirs = blueprint_of(record), Encodings.of(record.model), store_encodings(graph)
    if blueprint:
        kinds = blueprint.nodes
    else:  # A graph of one type may call it what it likes.
        only = NodeKind(record.model["features"], record.settings["scaling"], 0, record.model.get("sparse", False))
        kinds = {next(iter(graph.node_sets)): only}
        ours.nodes = dict(zip(kinds, ours.nodes.values(), strict=False))
    if kinds.keys() != graph.node_sets.keys():
        raise other_schema(
            folder, graph, f"has the node types {', '.join(graph.node_sets)}", ", ".join(kinds) if blueprint else "one"
        )
    log.info(
        f"{graph.name}: is not the store that {folder.path} was trained on, and is taken as one of the same schema"
    )
    for name in record.model.get(UNDIRECTED, ()):
        if name in graph.edge_sets and not graph.edge_sets[name].undirected:
            log.warning(f"{graph.name}: the edges {name!r} are directed, and in training were not. See --undirected")
    if isinstance(graph, Outline):
        both = [*ours.nodes.values(), *theirs.nodes.values()]
        if any(one.prepared for one in both) and list(ours.nodes.values()) != list(theirs.nodes.values()):
            raise InputError(
                f"{graph.name}: is a partition of other data, whose features are encoded otherwise than the run's. "
                f"Give its store, or import that with --encoding-from {folder.path} and partition it again."
            )
        return graph
    node_sets, edge_sets = dict(graph.node_sets), dict(graph.edge_sets)
    for name, kind in kinds.items():
        if kind.features:
            encodings = ours.nodes.get(name), theirs.nodes.get(name)
            nodes = _with_features(node_sets[name], kind.features, *encodings, f"{graph.name}, {name!r}")
            # A model that centres its columns can do so only in a dense table.
            if kind.scaling == "standard" and not kind.sparse and isinstance(nodes.columns[FEATURES], SparseMatrix):
                nodes.columns[FEATURES] = nodes.columns[FEATURES].dense()
            node_sets[name] = nodes
    if blueprint and blueprint.head != "node":
        if (name := blueprint.subject) not in edge_sets:
            raise other_schema(folder, graph, f"has the edge types {', '.join(edge_sets)}", name)
        if width := blueprint.edge_features:
            encodings = ours.edges.get(name), theirs.edges.get(name)
            edge_sets[name] = _with_features(edge_sets[name], width, *encodings, f"{graph.name}, {name!r}")
    adapted = Graph(node_sets, edge_sets, graph.path, graph.digest)
    vars(adapted)["_source"] = graph  # A shared graph stays attached for as long as its arrays are used.
    return adapted


def other_schema(folder: RunFolder, graph: Graph, has: str, trained: str) -> InputError:
    return InputError(
        f"{graph.name}: {has}, and {folder.path} was trained on {trained}. Import it as that run's store was."
    )


def _with_features(part: Any, width: int, ours: Encoding | None, theirs: Encoding | None, where: str) -> Any:
    """`part` is a set of nodes or of edges."""
    table = part.columns.get(FEATURES)
    if ours and theirs and table is not None:
        table = ours.translate(table, theirs, where)
    elif (ours and ours.prepared) or (theirs and theirs.prepared):
        raise InputError(
            f"{where}: its features and the run's were not both made from a table's columns, so they cannot be "
            "matched. Import it as the run's store was, adding --encoding-from RUN if that had a table."
        )
    found = 0 if table is None else table.shape[1] if isinstance(table, SparseMatrix) else int(np.prod(table.shape[1:]))
    if found != width:
        raise InputError(f"{where}: has {found} features, and the run was trained on {width}. Import the same ones.")
    return replace(part, columns=part.columns | {FEATURES: table})
