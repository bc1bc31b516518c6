"""Dividing each layer of a batch among the ranks, so that no row is computed twice.

A rank computes the rows that are assigned to it, for whichever ranks read them. So its block of a layer has other
targets than the block above has sources, and a `Route` says how those come together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.sampling import relabel
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Block, Neighborhoods
from graphmill.sources.shard import LocalShard

ROUTES = "routes"  # in a batch: one for each block whose inputs are computed, the lowest first


@dataclass(frozen=True)
class Route:
    """Where a block's input rows are computed. Those of its targets are the first that this rank computes."""

    nodes: Array  # whose rows this rank computes
    places: Array  # for each of the block's sources, its row in [computed | received]
    sent: Array  # the computed rows that go to others, rank by rank
    sent_counts: Array
    received_counts: Array

    @classmethod
    def of(cls, ranks: Ranks, hoods: Neighborhoods, computers: Array) -> Route:
        """`computers` has the rank that computes each source's row. A collective."""
        sources, here = hoods.sources, computers == ranks.rank
        kept, away = np.flatnonzero(here), np.flatnonzero(~here)
        away = away[computers[away].argsort(kind="stable")]
        counts = np.bincount(computers[away], minlength=ranks.size)
        asked, asked_counts = ranks.all_to_all(sources[away], counts)
        nodes, sent = relabel(sources[kept], asked, hoods.graph.nodes.count)
        places = np.empty_like(sources)
        places[kept], places[away] = np.arange(len(kept)), len(nodes) + np.arange(len(away))
        return cls(nodes, places, sent, asked_counts, counts)


def split_sample_stage(
    shard: LocalShard, ranks: Ranks, fanout: Sequence[int], inputs_computed: bool = False
) -> Callable[[Batch], None]:
    """Over all ranks, it gives each target of `sample_stage`'s blocks once, with the same neighbours.

    On a partition a node's row is computed by its owner, which has its edges, and the seeds must be this rank's own.
    With `inputs_computed` the first block has a route too.
    """
    graph = shard.graph

    def sample(batch: Batch) -> None:
        targets, batch[ROUTES] = batch.seeds.numpy().astype(graph.edges.sources.dtype), []
        for hop, count in enumerate(reversed(fanout)):
            key = derive_key(batch.seed, batch.step, hop, 0)
            if shard.is_partition:
                hoods = shard.sample_own(targets, count, key)
            else:
                hoods = Neighborhoods.sample(graph, targets, count, key)
            batch.blocks.insert(0, Block(hoods))
            if inputs_computed or hop < len(fanout) - 1:
                computers = shard.holder(hoods.sources) if shard.is_partition else _one_reader(ranks, hoods)
                batch[ROUTES].insert(0, Route.of(ranks, hoods, computers))
                targets = batch[ROUTES][0].nodes

    return sample


def _one_reader(ranks: Ranks, hoods: Neighborhoods) -> Array:
    """For each source, one of the ranks that read it, so that only rows which several read travel. It is the rank that
    has the node as a target, or else one that the node's number chooses."""
    sources, size = hoods.sources, ranks.size
    targets = ranks.all_gather_equal(np.array([len(hoods.targets)]))[:, 0]
    computers, best = np.full(len(sources), ranks.rank, np.uint16), (ranks.rank - sources) % size
    best[: len(hoods.targets)] = 2 * size
    for rank, theirs in enumerate(ranks.all_gather(sources)):
        if rank != ranks.rank:
            places = relabel(sources, theirs, hoods.graph.nodes.count)[1]
            shared = np.flatnonzero(places < len(sources))
            claims, places = (rank - theirs[shared]) % size + size * (shared < targets[rank]), places[shared]
            won = claims > best[places]
            computers[places[won]], best[places[won]] = rank, claims[won]
    return computers
