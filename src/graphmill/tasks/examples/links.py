"""Which links train and which are held out, and who already has which."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.lists import CandidateLists
from graphmill.sampling.edge_columns import sources_ascend
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import (
    EdgePairs,
    edge_set,
    find_edges,
    kept_edges,
    message_graph,
    times_to_split,
    without_copies,
)
from graphmill.sources.message_graph import MessageGraph
from graphmill.sources.shard import reorder
from graphmill.sources.sharding import anywhere, extreme, gathered, ranks_of, summed, total
from graphmill.sources.times import edges_among, nodes_before
from graphmill.store import TIME, EdgeSet, Graph, NodeSet
from graphmill.store.arrays import release_pages
from graphmill.store.times import check_comparable
from graphmill.support.errors import InputError
from graphmill.tasks.examples.known_edges import known_graph
from graphmill.tasks.examples.link_splits import MANNERS, Manner, divide, not_empty
from graphmill.tasks.examples.visibility import Visibility

USUAL_REPEATS = 0.1  # of the training links

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class LinkExamples:
    """The links of one edge type. An undirected one stands both ways round, in the same split.

    Of a divided graph a rank has the links into its own nodes, held-out ones too, and the methods are collectives.
    """

    whole: Graph
    name: str
    graph: MessageGraph  # It has no held-out link, and nothing that gives one away.
    train: EdgePairs
    held_out: dict[str, EdgePairs]
    packed_trains: Array  # `trains`, eight to a byte
    cutoff: Any = None  # Where the split is in time order: the first held-out time. `graph` has nothing from then on.
    manner: Manner = "random"

    @classmethod
    def unsplit(cls, graph: Graph, name: str, settings: GnnSettings) -> LinkExamples:
        known, every = without_copies(graph, name), np.full(len(graph.edge_sets[name].sources) // 8 + 1, 255, np.uint8)
        return cls(graph, name, _messages(graph, known, name, settings), EdgePairs.of(graph, name), {}, every)

    @classmethod
    def split(cls, graph: Graph, name: str, settings: GnnSettings) -> LinkExamples:
        trains, held_out, manner = divide(graph, name, settings)
        later, cutoff = not_empty(held_out), None
        if later and manner == "time":
            check_comparable(graph)
            cutoff = min(extreme(some.ranks, np.min, times_to_split(graph, some)) for some in later)
            trains = _between_earlier_nodes(graph, name, trains, cutoff)
        known = known_graph(graph, name, kept_edges(graph.edge_sets[name], trains), later, cutoff, manner)
        messages = _messages(graph, known, name, settings)
        if known.edge_sets[name] is not (stored := graph.edge_sets[name]):  # Training reads the copy alone.
            for array in stored.offsets, stored.sources, *stored.columns.values():
                if isinstance(array, np.ndarray):
                    release_pages(array)
        return cls(graph, name, messages, EdgePairs.of(known, name), held_out, np.packbits(trains), cutoff, manner)

    @property
    def trains(self) -> Array:
        """A mask of the stored edges."""
        return np.unpackbits(self.packed_trains, count=len(self.edges.sources)).view(bool)

    @property
    def visible(self) -> Visibility:
        """Of `graph`, whose edges all may be."""
        return Visibility(self.cutoff, strict=True)

    @property
    def edges(self) -> EdgeSet:
        return self.whole.edge_sets[self.name]

    @property
    def one_type(self) -> bool:
        return self.edges.source_type == self.edges.target_type

    @property
    def candidates(self) -> int:
        return self.whole.node_sets[self.edges.target_type].count

    def targets_for(self, split: str) -> Array:
        """Those that a split's links choose among: the ones that are there by the time of its last link."""
        nodes, pairs = self.whole.node_sets[self.edges.target_type], self.held_out.get(split, self.train)
        if split not in self.held_out:
            return np.flatnonzero(nodes_before(nodes, self.cutoff, strict=True))
        last = None if self.cutoff is None else extreme(pairs.ranks, np.max, pairs.columns[TIME])
        there = nodes_before(nodes, last, strict=False)
        there[pairs.targets] = True
        return np.flatnonzero(anywhere(pairs.ranks, there))

    @cached_property
    def by_source(self) -> EdgeSet:
        """This rank's training links turned round, so that a source's targets stand together."""
        train, edges = self.train, self.edges
        if edges.undirected and not train.shards and sources_ascend(self.graph, self.graph.edge_sets[self.name]):
            return self.graph.edge_sets[self.name]
        counts = Graph({kind: NodeSet(nodes.count) for kind, nodes in self.whole.node_sets.items()}, {})
        return edge_set(counts, [EdgePairs(train.targets, train.sources, {})], edges.target_type, edges.source_type)

    def release_index(self) -> None:
        """`by_source` is as large as the links, and is made again if it is needed again."""
        vars(self).pop("by_source", None)

    def usually_repeat(self, settings: GnnSettings) -> bool:
        """Whether repeats are worth predicting."""
        return settings.split != "random" and self.train.total() > 0 and self.repeat_share() > USUAL_REPEATS

    def sizes(self) -> dict[str, int]:
        return {name: pairs.total() for name, pairs in {"train": self.train, **self.held_out}.items()}

    def announce(self, settings: GnnSettings) -> None:
        sizes = ", ".join(f"{count:,} {key}" for key, count in self.sizes().items())
        both = " (each counted both ways)" * self.edges.undirected
        log.info(f"the links are split {MANNERS[str(settings.split)]}: {sizes}{both}")

    def whole_degrees(self, kind: str) -> list[Array]:
        """The nodes' links in all splits, at each end that is of this type."""
        pairs, count = EdgePairs.joined([self.train, *self.held_out.values()]), self.whole.node_sets[kind].count
        ends = (self.edges.source_type, pairs.sources), (self.edges.target_type, pairs.targets)
        found = [summed(pairs.ranks, np.bincount(nodes, minlength=count)) for own, nodes in ends if own == kind]
        return [*found, found[0] + found[1]] if self.one_type else found

    def linked(self, pairs: EdgePairs) -> tuple[int, int]:
        """How many sources these have, and how many targets."""
        ends = (self.edges.source_type, pairs.sources), (self.edges.target_type, pairs.targets)
        masks = (np.bincount(nodes, minlength=self.whole.node_sets[kind].count) > 0 for kind, nodes in ends)
        sources, targets = (int(np.count_nonzero(anywhere(pairs.ranks, mask))) for mask in masks)
        return sources, targets

    def repeat_share(self) -> float:
        """Of the training links, the share that repeat another."""
        targets, firsts = self.by_source.sources, self.by_source.offsets[:-1]
        repeats = np.append(False, targets[1:] == targets[:-1])[: len(targets)]
        repeats[firsts[firsts < len(targets)]] = False
        return total(self.train.ranks, np.count_nonzero(repeats)) / self.train.total()

    def trains_on(self, sources: Array, targets: Array) -> Array:
        """As far as this rank knows, which is of the targets that it holds. It is no collective."""
        return np.asarray(find_edges(self.by_source, targets, sources) >= 0)

    def left_out(self, sources: Array, *, known: bool) -> CandidateLists:
        """What is not offered to each source: itself, and with `known` the targets of its training links."""
        queries, members = (np.arange(len(sources)), sources) if self.one_type else (sources[:0], sources[:0])
        if known:
            offsets, targets = reorder(self.by_source.offsets, self.by_source.sources, sources.astype(np.int32))
            whose, ranks = np.repeat(np.arange(len(sources)), np.diff(offsets)), self.train.ranks
            queries, members = np.append(queries, gathered(ranks, whose)), np.append(members, gathered(ranks, targets))
        return CandidateLists.of(queries, members, len(sources))


def _messages(whole: Graph, known: Graph, name: str, settings: GnnSettings) -> MessageGraph:
    apart = settings.model in ("rgcn", "sasrec") or len(whole.edge_sets) > 1
    return MessageGraph.of(message_graph(known, name, apart=apart), known, settings)


def _between_earlier_nodes(graph: Graph, name: str, trains: Array, cutoff: Any) -> Array:
    there = {kind: nodes_before(nodes, cutoff, strict=True) for kind, nodes in graph.node_sets.items()}
    kept = trains & edges_among(graph, name, there)
    left, before = (total(ranks_of(graph), np.count_nonzero(mask)) for mask in (kept, trains))
    if 2 * left < before:
        raise InputError(
            f"{graph.name}: {before - left:,} of the {before:,} training links have an end that is dated after the "
            "split, whose features may tell the future. Date each node by when it appeared, or import it without times "
            "for the nodes."
        )
    if left < before:
        log.info(f"training links with an end that is dated after the split (left out): {before - left:,}")
    return np.asarray(kept)
