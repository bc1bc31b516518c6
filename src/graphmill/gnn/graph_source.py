"""Which graph a command works on: a store, or one that is shared."""

import logging
from contextlib import suppress
from pathlib import Path

from graphmill.runtime.run_folder import Record, RunFolder, open_verified
from graphmill.sampling.rows import feature_table
from graphmill.store import Graph
from graphmill.store.sharing import SharedGraph, attach, is_shared
from graphmill.store.summary import store_bytes
from graphmill.support.errors import InputError

OWNER_START_SECONDS = 3  # For scripts that start `graphmill share ... &` and go straight on.

log = logging.getLogger("graphmill")


def open_graph(store: str | Path | None, graph_name: str | None, dataset: str | None = None) -> Graph:
    """A shared graph is not compared with its checksums again: its owner has done that."""
    if isinstance(store, SharedGraph):
        raise InputError(f"{store.name}: is given by its name. Give None, and graph_name={store.notice.name!r}.")
    if store is not None and graph_name:
        raise InputError(f"both the store {store} and --graph-name {graph_name} are given. Leave one out.")
    if store is not None or graph_name:
        graph = open_verified(store) if store is not None else attach(str(graph_name), wait=OWNER_START_SECONDS)
        if dataset and dataset != graph_name:
            log.info(f"--dataset {dataset} is not looked for, since the data is {graph.name}")
        return graph
    if not dataset:
        raise InputError("no graph is given. Give a STORE, or with --graph-name one that `graphmill share` holds.")
    if is_shared(dataset):
        return attach(dataset)
    if not Path(dataset).exists():
        raise InputError(
            f"--dataset {dataset}: is neither a shared graph nor a store. Make the store first: a well-known set "
            f"with `graphmill import {dataset} --dataset {dataset}`, or your own with --edges."
        )
    return open_verified(dataset)


def reopen_graph(folder: RunFolder, record: Record, graph_name: str | None) -> Graph:
    """For a rank that starts after the first. If the owner has ended in between, the store serves."""
    with suppress(InputError):
        if graph_name and (graph := attach(graph_name)).digest == record.store.digest:
            return graph
    return folder.open_store(record.store)


def check_same_graph(folder: RunFolder, record: Record, graph: Graph) -> None:
    if not isinstance(graph, SharedGraph):
        folder.open_store(record.store, graph.path)
    elif graph.digest != record.store.digest:
        raise InputError(
            f"{folder.path}: was trained on version {record.store.digest[:12]} of {record.store.path}, and "
            f"{graph.name} holds other data. Share that version, or train anew."
        )


def check_feature_count(graph: Graph, expected: int | None) -> None:
    width = feature_table(graph).shape[1]
    if expected not in (None, width):
        raise InputError(
            f"{graph.name}: has {width} features, and --num-feats says {expected}. Check the graph, or leave the "
            "flag out."
        )


def size_of(graph: Graph) -> int:
    """In bytes. The store that a shared graph came from may be gone."""
    assert graph.path
    return graph.notice.bytes if isinstance(graph, SharedGraph) else store_bytes(graph.path)
