"""Which links train and which are held out, and who already has which."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphmill.gnn.settings import Settings
from graphmill.gnn.tasks.catalogue import Lists
from graphmill.gnn.tasks.edge_lists import (
    TRAIN,
    EdgePairs,
    edge_set,
    find_edges,
    given_split,
    message_graph,
    split_in_order,
    times_to_split,
)
from graphmill.ingest.splits import SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.remote.holdings import reorder
from graphmill.store import TIME, EdgeSet, Graph

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class Links:
    """The links of one edge type. An undirected one stands both ways round, in the same split."""

    whole: Graph
    name: str
    graph: Graph  # that carries the messages: it has no held-out link
    train: EdgePairs
    held_out: dict[str, EdgePairs]

    @classmethod
    def unsplit(cls, graph: Graph, name: str, settings: Settings) -> Links:
        pairs = EdgePairs.of(graph, name)
        return cls(graph, name, message_graph(graph, name, pairs, apart=settings.model == "rgcn"), pairs, {})

    @classmethod
    def split(cls, graph: Graph, name: str, settings: Settings) -> Links:
        edges, pairs, before = graph.edge_sets[name], EdgePairs.of(graph, name), None
        one_type = edges.source_type == edges.target_type
        if settings.split == "given" and edges.held_out:
            train = pairs
            held_out = {key: EdgePairs.listed(held) for key, held in edges.held_out.items()}
        else:
            if settings.split == "given":
                codes = given_split(graph, name)
            elif settings.split == "time":
                codes = split_in_order(times := times_to_split(graph, pairs), settings.split_fractions)
                before = times[codes > TRAIN].min() if codes.any() else None
            else:  # A link's repeats and its reverse would give it away, so they go with it.
                codes = split_in_order(pairs.hashes(settings.seed, either_way=one_type), settings.split_fractions)
            train, *later = (pairs.take(np.flatnonzero(codes == code)) for code in range(len(SPLITS)))
            held_out = dict(zip(SPLITS[1:], later, strict=True))
        if settings.split == "given":
            train = _without_giveaways(train, list(held_out.values()), either_way=one_type)
        messages = message_graph(graph, name, train, apart=settings.model == "rgcn", before=before)
        return cls(graph, name, messages, train, held_out)

    @property
    def edges(self) -> EdgeSet:
        return self.whole.edge_sets[self.name]

    @property
    def one_type(self) -> bool:
        return self.edges.source_type == self.edges.target_type

    @property
    def candidates(self) -> int:
        return self.whole.node_sets[self.edges.target_type].count

    @cached_property
    def by_source(self) -> EdgeSet:
        """The training links turned round, so that a source's targets stand together."""
        if self.edges.undirected:
            return self.graph.edge_sets[self.name]
        turned = EdgePairs(self.train.targets, self.train.sources, {})
        return edge_set(self.whole, [turned], self.edges.target_type, self.edges.source_type)

    def repeat_share(self) -> float:
        """Of the training links, the share that repeat another."""
        targets, firsts = self.by_source.sources, self.by_source.offsets[:-1]
        repeats = np.append(False, targets[1:] == targets[:-1])
        repeats[firsts[firsts < len(targets)]] = False
        return float(repeats.mean())

    def trains_on(self, sources: Array, targets: Array) -> Array:
        return np.asarray(find_edges(self.by_source, targets, sources) >= 0)

    def left_out(self, sources: Array, *, known: bool) -> Lists:
        """What is not offered to each source: itself, and with `known` the targets of its training links."""
        queries, members = (np.arange(len(sources)), sources) if self.one_type else (sources[:0], sources[:0])
        if known:
            offsets, targets = reorder(self.by_source.offsets, self.by_source.sources, sources.astype(np.int32))
            queries = np.concatenate([queries, np.repeat(np.arange(len(sources)), np.diff(offsets))])
            members = np.concatenate([members, targets])
        return Lists.of(queries, members, len(sources))


def _without_giveaways(train: EdgePairs, held_out: list[EdgePairs], *, either_way: bool) -> EdgePairs:
    """A user's own split may train on a held-out pair or its reverse. Only an earlier link of that pair stays."""
    if not (held_out := [pairs for pairs in held_out if len(pairs)]):
        return train
    keys, own = np.concatenate([pairs.keys(either_way) for pairs in held_out]), train.keys(either_way)
    timed = train.times is not None and all(pairs.times is not None for pairs in held_out)
    times = np.concatenate([pairs.columns[TIME] for pairs in held_out]) if timed else keys
    order = np.lexsort((times, keys))
    first = order[np.searchsorted(keys[order], own).clip(max=len(keys) - 1)]  # the pair's earliest held-out link
    gives_away = keys[first] == own
    if timed:
        gives_away &= train.columns[TIME] >= times[first]
    if not gives_away.any():
        return train
    log.warning(f"training links that would give a held-out one away (left out): {np.count_nonzero(gives_away):,}")
    return train.take(np.flatnonzero(~gives_away))
