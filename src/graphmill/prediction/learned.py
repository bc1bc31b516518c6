"""What a run has learned from, found again in another store, so that `eval` leaves it out."""

import logging
from dataclasses import replace

import msgspec
import numpy as np

from graphmill.ingest.dates import as_floats
from graphmill.ingest.edges import EDGE_SPLIT
from graphmill.ingest.splits import SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import EdgePairs, end_shards
from graphmill.sources.ids import IdIndex, ids_of
from graphmill.sources.opening import hold_to_read
from graphmill.sources.sharding import ALONE, ranks_of, total
from graphmill.store import Graph
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError
from graphmill.tasks.examples.links import LinkExamples

log = logging.getLogger("graphmill")


def own_graph(folder: RunFolder, record: RunRecord, graph: Graph, ranks: Ranks = ALONE) -> Graph:
    """The run's store, which may be `graph`. Only that says what the run has learned from."""
    if graph.digest == record.store.digest:
        return graph
    try:
        return hold_to_read(folder.open_store(record.store), ranks)
    except InputError as error:
        raise InputError(f"{error} Without that store, what the run learned from cannot be left out.") from None


def check_some_left(learned: Array, where: object, ranks: Ranks = ALONE) -> None:
    """`ranks` are those that each give a share of the mask."""
    if (count := total(ranks, learned.sum())) == total(ranks, len(learned)):
        raise InputError(f"{where}: the run has learned from all of these examples. Give newer ones.")
    if count:
        log.info(f"{count:,} examples are not scored, since the run has learned from them")


def renumbered(graph: Graph, own: Graph, kind: str, nodes: Array) -> Array:
    """From the run's store to the one that it is asked on; -1 for those that this lacks."""
    theirs, ours = (ids_of(one.node_sets.get(kind) or one.nodes) for one in (graph, own))
    return IdIndex(theirs, kind).find(names_to_arrow(ours))[nodes]


def among(graph: Graph, own: Graph, name: str, asked: EdgePairs, learned: list[EdgePairs]) -> Array:
    """Which of `asked` are among those of the run's store, by their ends' ids and their times."""
    edges, parts = own.edge_sets[name], [asked]
    for pairs in learned:
        sources = renumbered(graph, own, edges.source_type, pairs.sources)
        targets = renumbered(graph, own, edges.target_type, pairs.targets)
        there = EdgePairs(sources, targets, pairs.columns, asked.shards).take((sources >= 0) & (targets >= 0))
        if not asked.shards:
            parts.append(replace(there, shards=pairs.shards).gathered())
        elif pairs.shards:
            parts += [there.routed(), *([there.turned().routed()] if edges.undirected else [])]
        else:
            parts.append(there)
    keys = np.concatenate([pairs.keys(edges.undirected) for pairs in parts])
    if all(pairs.times is not None for pairs in parts):
        times = np.concatenate([as_floats(np.asarray(pairs.times)) for pairs in parts])
        keys = np.unique(keys, return_inverse=True)[1] * len(keys) + np.unique(times, return_inverse=True)[1]
    return np.asarray(np.isin(keys[: len(asked)], keys[len(asked) :]))


def later_links(graph: Graph, trained: LinkExamples, settings: GnnSettings) -> LinkExamples:
    """In another store, the links that the run has learned from are known, and all others are held out."""
    own, name = trained.whole, trained.name
    edges, learned = (
        graph.edge_sets[name],
        [trained.train, *(one for key, one in trained.held_out.items() if key == "valid" and one.total())],
    )
    if edges.held_out:  # They were imported apart, and those that the store trains on stay known.
        test = edges.held_out.get("test")
        if test is None:
            raise InputError(f"{graph.name}: has no test links. Import some.")
        pairs = EdgePairs.listed(test, end_shards(graph, edges))
        check_some_left(seen := among(graph, own, name, pairs, learned), graph.name, pairs.ranks)
        pairs = pairs.take(np.flatnonzero(~seen))
        test = replace(test, sources=pairs.sources, targets=pairs.targets, columns=dict(pairs.columns))
        edges = replace(edges, held_out=edges.held_out | {"test": test})
    else:
        check_some_left(
            seen := among(graph, own, name, EdgePairs.of(graph, name), learned), graph.name, ranks_of(graph)
        )
        codes = np.where(seen, 0, SPLITS.index("test")).astype(np.int8)
        edges = replace(edges, columns=edges.columns | {EDGE_SPLIT: codes})
    graph = Graph(graph.node_sets, graph.edge_sets | {name: edges}, graph.path)
    return LinkExamples.split(graph, name, msgspec.structs.replace(settings, split="given", evaluate=False))
