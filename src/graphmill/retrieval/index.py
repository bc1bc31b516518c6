"""All that is counted on the links known at one time. It is built from those alone, so no other link can reach it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, weighted_rows
from graphmill.retrieval import similarities
from graphmill.retrieval.content import Content, unit_rows
from graphmill.retrieval.neighbors import (
    AGE,
    COUNT,
    HEAT,
    MEAN_WEIGHT,
    Clock,
    float_times,
    hop_pairs,
    neighbors_of,
)
from graphmill.retrieval.plan import Hop, Path, SignalPlan, read_by_trees, turned
from graphmill.retrieval.sharded import all_rows, entries_of
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.shards import NodeShard
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.sharding import ALONE, anywhere, extreme, in_turn, share_of, summed
from graphmill.store import Graph
from graphmill.store.tensors import Arrays, prefixed, under
from graphmill.store.times import times_of
from graphmill.support.threads import thread_count

LOW_RANK, CONTENT, SMOOTHED = "low rank", "content", "smoothed content"  # tables of the targets' vectors

_HALF_LIVES = 0.25, 1, 4, 16  # in windows


@dataclass(frozen=True, eq=False)
class LinkIndex:
    """It never changes, so any number of threads may read it.

    With a `shard`, it has the histories of those sources alone. All that is counted of targets is whole on every rank.
    """

    plan: SignalPlan
    arrays: Arrays
    shard: NodeShard | None = field(default=None, kw_only=True)

    @classmethod
    def build(cls, known: Graph, plan: SignalPlan, content: Content, ranks: Ranks = ALONE) -> LinkIndex:
        import scipy.linalg  # noqa: F401  It brings a BLAS of its own, which the limit must find.
        from threadpoolctl import threadpool_limits

        with threadpool_limits(thread_count(), "blas"):
            arrays = IndexBuilder(known, plan, content, ranks).arrays()
        return cls(plan, arrays, shard=share_of(known, plan.link.start, ranks))

    @property
    def ranks(self) -> Ranks:
        return self.shard.ranks if self.shard else ALONE

    def own(self, sources: Array) -> Array:
        """The positions of those that this rank answers for. A new one, -1, has some rank too."""
        return np.flatnonzero(self.shard.holder(sources) == self.ranks.rank) if self.shard else np.arange(len(sources))

    def of_all_ranks(self) -> Arrays:
        """With all the histories, of which the ranks read a range together."""
        arrays = dict(self.arrays)
        for hop in self.plan.first_hops if self.shard else ():
            offsets, entries = entries_of(own := self.csr(hop.key), self.ranks)
            arrays |= prefixed(f"{hop.key}/", Csr(offsets, *map(entries.array, own[1:]))._asdict())
        return arrays

    def csr(self, name: str) -> Csr:
        return Csr(*(self.arrays[f"{name}/{part}"] for part in Csr._fields))

    def histories(self, hop: Hop, sources: Array) -> Csr:
        """Their neighbours along a path's first hop."""
        return self.csr(hop.key).take(sources)

    def vectors(self, name: str) -> Array | None:
        return self.arrays.get(f"vectors/{name}")

    @cached_property
    def statistics(self) -> Arrays:
        """Of each target, by name."""
        return dict(sorted(under("target/", self.arrays).items()))

    @property
    def popularity(self) -> Array:
        """Of late, where links have times."""
        return self.arrays["popularity"]

    @property
    def targets(self) -> int:
        return len(self.popularity)

    @cached_property
    def by_popularity(self) -> Array:
        return np.argsort(-self.popularity, kind="stable")

    @cached_property
    def log_popularity(self) -> Array:
        """Of each target's share."""
        smoothed = self.popularity.astype(np.float64) + 1e-3
        return np.asarray(np.log(smoothed / smoothed.sum()), np.float32)

    @cached_property
    def content(self) -> Content:
        vectors = self.arrays.get(f"vectors/{CONTENT}", np.zeros((self.targets, 0), np.float32))
        return Content(self.arrays["source values"], self.arrays["target values"], vectors)


class IndexBuilder:
    """Each of the `ranks` lists the neighbours of its own nodes, and counts on those. Its methods are collectives."""

    def __init__(self, known: Graph, plan: SignalPlan, content: Content, ranks: Ranks = ALONE) -> None:
        self.known, self.plan, self.content, self.ranks = known, plan, content, ranks
        links = EdgePairs.of(known, plan.link.name).turned()
        self.links = links.of_sources(share_of(known, plan.link.end, ranks)).turned()  # into this rank's targets
        self.clock, self.width = Clock(self.links, plan.window, ranks), known.node_sets[plan.link.end].count
        self._neighbors: dict[Hop, Csr] = {}

    def arrays(self) -> Arrays:
        plan, content, ranks = self.plan, self.content, self.ranks
        matrices = {hop.key: self.neighbors(hop) for hop in plan.first_hops}
        for path in plan.paths:
            if path.step != "itself" and path.matrix not in matrices:
                matrices[path.matrix] = self._step(path)
        arrays = {f"{name}/{part}": one for name, csr in matrices.items() for part, one in csr._asdict().items()}
        arrays |= prefixed("vectors/", vectors := self._vectors())
        arrays |= {"low rank norms": np.linalg.norm(vectors[LOW_RANK], axis=1)} if plan.rank else {}
        arrays |= prefixed("target/", {name: one.astype(np.float32) for name, one in self.statistics().items()})
        arrays["degrees"] = similarities.degrees(self.neighbors(plan.history), self.width, ranks)
        # A target that nothing known tells of is in the store only because of a link that is yet to come.
        told = [arrays["degrees"] > 0, content.vectors.any(1)]
        told += [similarities.degrees(matrices[one.matrix], self.width) > 0 for one in plan.paths if one.along]
        told += [
            similarities.degrees(matrices[one.first.key], self.width) > 0 for one in plan.paths if one.step == "itself"
        ]
        arrays |= {"known": anywhere(ranks, np.any(told, 0)), "popularity": self.popularity.astype(np.float32)}
        arrays["links"] = self._by_target(self.links.targets).astype(np.float32)
        return arrays | {"source values": content.source_values, "target values": content.target_values}

    def neighbors(self, hop: Hop) -> Csr:
        if hop not in self._neighbors:
            shard, count = share_of(self.known, hop.start, self.ranks), self.known.node_sets[hop.start].count
            self._neighbors[hop] = neighbors_of(self._pairs(hop).of_sources(shard), count, self.plan, self.clock)
        return self._neighbors[hop]

    def _pairs(self, hop: Hop) -> EdgePairs:
        if hop.way != "column":
            return hop_pairs(self.known, hop)
        names = [one.name for one in read_by_trees(self.plan.source_columns)]
        levels = self.content.source_values[:, names.index(hop.name)]
        return EdgePairs(rows := np.flatnonzero(levels >= 0), levels[rows].astype(np.int64), {})

    def _by_target(self, targets: Array, weights: Array | None = None) -> Array:
        sums = np.bincount(targets, weights, self.width)
        return summed(self.ranks, sums if weights is None else sums.astype(np.float64))  # Of none, they are integers.

    def _sizes(self, lists: Csr) -> Array:
        return summed(self.ranks, lists.sizes)

    def _back(self, hop: Hop) -> Csr:
        if hop.way == "either" or (hop == self.plan.link and self.plan.undirected):
            return self.neighbors(hop)
        if hop.way != "column":
            return self.neighbors(turned(hop))
        levels = next(len(one.levels) for one in self.plan.source_columns if one.name == hop.name)
        pairs = self._pairs(hop).turned().of_sources(in_turn(self.known.name, levels, self.ranks))
        return neighbors_of(pairs, levels, self.plan, self.clock)

    def _step(self, path: Path) -> Csr:
        plan, k, along, ranks = self.plan, self.plan.neighbors, path.along, self.ranks
        if path.step in ("together", "alike"):
            value = _lasting if path.step == "alike" else _ones
            sides = value(self._back(plan.history)), value(self.neighbors(plan.history))
            return similarities.together(*sides, k, 0.5 if path.step == "alike" else 1.0, ranks)
        if path.step == "ease":
            return similarities.ease(self.neighbors(plan.link), self.width, 2 * k, ranks)
        if along is None:
            return self._sequences[("follows", "precedes", "near").index(path.step)]
        if path.step == "hop":
            own = self.neighbors(along)
            return all_rows(own.having(1 / np.sqrt(own.sizes[own.rows()])).head(similarities.SECOND_HOP), ranks)
        if path.step == "group":  # What the members of a group link to.
            first, second, scale = self._back(along), self.neighbors(plan.link), np.ones(self.width, np.float32)
            return similarities.two_hops(_ones(first), _lasting(second), 2 * k, scale, 0.5, ranks, loops=True)
        first, second = self.neighbors(along), self._back(along)  # Of targets that share as much, the popular first.
        scale = (1 + 0.1 * np.log1p(self.popularity)) / np.sqrt(self._sizes(first) + 1)
        order = np.lexsort((-self.popularity.astype(np.float32)[second.columns], second.rows()))
        second = second._replace(columns=second.columns[order])
        return similarities.two_hops(_ones(first), _ones(second), k, scale.astype(np.float32), 0.5, ranks, loops=False)

    @cached_property
    def _sequences(self) -> tuple[Csr, Csr, Csr]:
        return similarities.sequences(self.neighbors(self.plan.link), self.width, self.plan.neighbors, self.ranks)

    def _vectors(self) -> Arrays:
        plan, own, history = self.plan, self.content.vectors, self.neighbors(self.plan.history)
        found = {LOW_RANK: similarities.low_rank(history, self.width, plan.rank, self.ranks)} if plan.rank else {}
        if own.shape[1] and plan.one_type:
            sizes = self._sizes(history) + 1.0
            mean = history.having(1 / np.sqrt(sizes[history.rows()] * sizes[history.columns])[:, None])
            once = summed(self.ranks, weighted_rows(mean, own)[:, 0]) + (own / sizes[:, None]).astype(np.float32)
            found[SMOOTHED] = unit_rows(summed(self.ranks, weighted_rows(mean, once)[:, 0]) + once / sizes[:, None])
        return found | ({CONTENT: own} if own.shape[1] else {})

    @cached_property
    def popularity(self) -> Array:
        """Positions in each source's history are no clock, and tell nothing of what is popular now."""
        links, own = self.links, self.neighbors(self.plan.link)
        counts = self._by_target(links.targets)
        if links.times is None or self.plan.order == "random" or not counts.any():
            return counts
        if self.plan.order == "last":
            longest = extreme(self.ranks, np.max, own.sums(own.values[:, COUNT]).astype(np.float64))
            if self.clock.moments() <= longest + 2:
                return np.asarray(self._by_target(own.columns, 0.7 ** own.places()) + 1e-3 * counts)
        return np.asarray(self._heat(1) + 1e-3 * counts)

    @cached_property
    def _ages(self) -> Array:
        assert self.links.times is not None
        return self.clock.ages(float_times(self.links.times))

    def _heat(self, half_life: float) -> Array:
        return self._by_target(self.links.targets, 0.5 ** (self._ages / half_life))

    def statistics(self) -> Arrays:
        plan, own, back = self.plan, self.neighbors(self.plan.link), self._back(self.plan.link)
        total, found = partial(self._by_target, own.columns), {"sources": self._sizes(back)}
        sources = np.maximum(found["sources"], 1)
        found["sources' degree"] = total(np.log(own.sizes[own.rows()])) / sources
        found |= {"links": total(own.values[:, COUNT])} if plan.repeats else {}
        found |= {"mean weight": total(own.values[:, MEAN_WEIGHT]) / sources} if plan.weighted else {}
        found |= {"own links": self._sizes(own)} if plan.history != plan.link else {}
        if plan.order != "random":
            found["share of latest"] = total(0.5 ** own.places()) / (sources + 2)
        if plan.order == "time":
            found |= {f"links, half-life {life}": self._heat(life) for life in _HALF_LIVES}
            found["trend"] = found["links, half-life 1"] / (found["links, half-life 16"] + 1)
            linked = np.flatnonzero(back.sizes)
            for name, places in ("since last", back.offsets[linked]), ("since first", back.offsets[linked + 1] - 1):
                found[name] = np.where(found["sources"], self._by_target(linked, back.values[places, AGE]), np.nan)
            found |= {"own heat": self._by_target(own.rows(), own.values[:, HEAT])} if plan.history != plan.link else {}
            if (born := times_of(self.known.node_sets[plan.link.end])) is not None:
                found["age"] = self.clock.ages(float_times(born))
        return found


def _ones(neighbors: Csr) -> Csr:
    return neighbors.having(np.ones(len(neighbors.columns)))


def _lasting(neighbors: Csr) -> Csr:
    """Old links count for less."""
    return neighbors.having(0.5 ** (neighbors.values[:, AGE] / _HALF_LIVES[-1]))
