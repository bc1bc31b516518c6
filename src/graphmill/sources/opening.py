"""Which graph a command works on: a store, a partition of one, or one that is shared."""

import logging
from pathlib import Path
from typing import NamedTuple

from graphmill.partition import PartitionedGraph, is_partition, open_partition
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord, open_verified
from graphmill.sampling.shards import is_sharded
from graphmill.sources.base import SnapshotSource
from graphmill.sources.holding import as_whole, held_graph
from graphmill.sources.partition import PartitionSource
from graphmill.sources.store import StoreSource
from graphmill.store import Graph
from graphmill.store.on_disk import budget_of, under_budget
from graphmill.store.sharing import SharedGraph, attach, is_shared
from graphmill.store.summary import store_bytes
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, resident_memory

OWNER_START_SECONDS = 3  # For scripts that start `graphmill share ... &` and go straight on.

log = logging.getLogger("graphmill")


class MemoryLimit(NamedTuple):
    """--memory, and the flags that say how features are read under it."""

    memory: int | None = None
    cache: int | None = None
    direct_io: bool | None = None

    def apply(self, graph: Graph, ranks: Ranks) -> Graph:
        """A partition and a shared graph stay as they are. The ranks of a machine divide the limit."""
        if self.direct_io and not self.memory:
            raise InputError("--direct-io: applies only together with --memory. Give that too, such as 2G.")
        if not self.memory or isinstance(graph, SharedGraph) or (graph.path and is_partition(graph.path)):
            return graph
        graph = under_budget(graph, self.memory // ranks.local_size, self.cache, self.direct_io)
        if budget := budget_of(graph):
            log.info(f"{format_size(budget.size)} of features stay on disk under --memory {format_size(self.memory)}")
        return graph

    def warn_if_passed(self, peak_before: int) -> None:
        if self.memory and (peak := resident_memory().peak) > max(self.memory, peak_before):
            log.warning(
                f"this took {format_size(peak)}, more than --memory {format_size(self.memory)}. Features and layers go "
                "through the disk, but the program, the edges and one batch stay in memory. A smaller --batch-size or "
                "--fanout takes less."
            )


def open_graph(store: str | Path | None, graph_name: str | None, dataset: str | None = None) -> Graph:
    """A shared graph is not compared with its checksums again: its owner has done that."""
    if isinstance(store, SharedGraph):
        raise InputError(f"{store.name}: is given by its name. Give None, and graph_name={store.notice.name!r}.")
    if store is not None and graph_name:
        raise InputError(f"both the store {store} and --graph-name {graph_name} are given. Leave one out.")
    if store is not None or graph_name:
        graph = _open_path(store) if store is not None else attach(str(graph_name), wait=OWNER_START_SECONDS)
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
    return _open_path(dataset)


def _open_path(path: str | Path) -> Graph:
    if not isinstance(path, Graph) and is_partition(path):
        return open_partition(path, verify=True).graph
    return open_verified(path)


def hold(graph: Graph, ranks: Ranks) -> Graph:
    """Once it is certain that all ranks have the same graph: that, or of a partition this rank's share."""
    if is_sharded(graph):
        return graph
    partition = open_partition(graph.path) if isinstance(graph, PartitionedGraph) and graph.path else None
    parts = f"{partition.parts} parts with the digest {partition.digest[:12]}" if partition else "none"
    ranks.require_equal({"their data": describe_data(graph), "its partition": parts})
    return held_graph(partition, ranks) if partition else graph


def hold_to_read(graph: Graph, ranks: Ranks | None = None) -> Graph:
    """The same, but a lone process joins a partition into an ordinary graph, which all that reads a store takes."""
    graph = hold(graph, ranks := ranks or Ranks())
    return as_whole(graph) if ranks.size == 1 and is_sharded(graph) else graph


def open_source(graph: Graph, ranks: Ranks) -> SnapshotSource:
    return source_of(hold(graph, ranks), ranks)


def source_of(graph: Graph, ranks: Ranks) -> SnapshotSource:
    """For a graph that is held already."""
    return (PartitionSource if is_sharded(graph) else StoreSource)(graph, ranks)


def describe_data(graph: Graph) -> str:
    return f"{graph.num_nodes:,} nodes and {graph.num_edges:,} edges with the digest {graph.digest}"


def check_same_graph(folder: RunFolder, record: RunRecord, graph: Graph) -> None:
    if not isinstance(graph, SharedGraph):
        folder.open_store(record.store, graph.path)
    elif graph.digest != record.store.digest:
        raise InputError(
            f"{folder.path}: was trained on version {record.store.digest[:12]} of {record.store.path}, and "
            f"{graph.name} holds other data. Share that version, or train anew."
        )


def check_feature_count(graph: Graph, width: int, expected: int | None) -> None:
    if expected not in (None, width):
        raise InputError(
            f"{graph.name}: has {width} features, and --num-feats says {expected}. Check the graph, or leave the "
            "flag out."
        )


def size_of(graph: Graph) -> int:
    """In bytes. The store that a shared graph came from may be gone."""
    assert graph.path
    if not isinstance(graph, SharedGraph) and is_partition(graph.path):
        return sum(part.bytes for part in open_partition(graph.path).manifest.parts)
    return graph.notice.bytes if isinstance(graph, SharedGraph) else store_bytes(graph.path)
