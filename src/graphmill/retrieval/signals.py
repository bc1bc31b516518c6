"""For some sources: each retriever's list of candidates, their fusion, and the signals of any pair."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, sampled_dots, sampled_products, top_products, weighted_rows
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.neighbors import Similarity
from graphmill.ranking.sweep import top_k
from graphmill.retrieval.content import unit_rows
from graphmill.retrieval.index import CONTENT, LOW_RANK, SMOOTHED, LinkIndex
from graphmill.retrieval.neighbors import AGE, COUNT, ELAPSED, FIELDS, HEAT, MEAN_WEIGHT, with_new_links
from graphmill.retrieval.plan import Hop, NodeColumn, Path, SignalPlan, read_by_trees
from graphmill.retrieval.similarities import pairs_as_csr
from graphmill.runtime.embedding import EmbeddingTable

POPULAR, LOOKALIKES = "popular", "links of lookalikes"
LIST_LENGTH = 100
HISTORY = 512  # Paths begin at a source's latest so many neighbours.
SEARCHED = 1 << 16  # Vectors retrieve among so many targets, so that the cost follows the sources alone.

_RANK_OFFSET = 8.0  # of reciprocal rank fusion
_LOOKALIKES = 30


class Retriever(NamedTuple):
    source: Path | str  # or a table of vectors, or POPULAR
    weight: str = ""  # of the history's targets


class NewLinks(NamedTuple):
    """That the index does not have, the earliest first."""

    queries: Array
    targets: Array


def path_name(path: Path, link: Hop) -> str:
    def spelled(hop: Hop) -> str:
        name = "links" if hop.name == link.name and hop.way != "column" else hop.name
        return {"backward": f"{name} reversed", "either": "neighbors"}.get(hop.way, name)

    step = {"itself": "", "hop": ""}.get(path.step, path.step)
    parts = spelled(path.first), step, spelled(path.along) if path.along and path.step != "group" else ""
    return " > ".join(filter(None, parts))


def category_signals(plan: SignalPlan, names: list[str]) -> list[int]:
    """Their positions."""
    ends = {"source": plan.source_columns, "target": plan.target_columns}
    own = {_column_signal(plan, one, end) for end, columns in ends.items() for one in columns if one.kind == "category"}
    return [at for at, name in enumerate(names) if name in own]


def _column_signal(plan: SignalPlan, column: NodeColumn, end: str) -> str:
    return f"{plan.link.start if end == 'source' else plan.link.end}.{column.name} of the {end}"


class Signals:
    """A source of -1 is one that the index does not know. Only the targets that are `offered` are retrieved."""

    def __init__(
        self,
        index: LinkIndex,
        sources: Array,
        offered: Array | None = None,
        new_links: NewLinks | None = None,
        keep_known: bool = False,
    ) -> None:
        self.index, self.plan, self.sources, self.offered = index, index.plan, sources, offered
        self._lists, self._weights = dict[Retriever, Csr](), dict[Hop, dict[str, Array]]()
        self._keeps_known, self.is_as_indexed = keep_known, sources >= 0
        self.neighbors = {hop: index.histories(hop, sources) for hop in index.plan.first_hops}
        for hop in {index.plan.link, index.plan.history} if new_links else ():
            assert new_links
            self.is_as_indexed[new_links.queries] = False
            usual = float(np.mean(weights)) if len(weights := index.csr(hop.key).values[:4096, MEAN_WEIGHT]) else 1.0
            self.neighbors[hop] = with_new_links(self.neighbors[hop], *new_links, usual)
        self._latest = {hop: own.head(HISTORY) for hop, own in self.neighbors.items()}

    @cached_property
    def is_cold(self) -> Array:
        """Whether nothing is known of each source."""
        told = [own.sizes > 0 for own in self.neighbors.values()]
        return np.asarray(~np.any([*told, self._own_vectors(CONTENT).any(1)], 0))

    @cached_property
    def left_out(self) -> Csr:
        """A source itself, and unless links repeat the targets that it has."""
        own, itself = self.neighbors[self.plan.link], np.flatnonzero((self.sources >= 0) & self.plan.one_type)
        known = slice(0) if self._keeps_known else slice(None)
        rows, ids = np.append(own.rows()[known], itself), np.append(own.columns[known], self.sources[itself])
        return pairs_as_csr(rows, ids, len(self.sources))

    def retrievers(self) -> dict[str, Retriever]:
        plan, found = self.plan, {POPULAR: Retriever(POPULAR)}
        usual = ["all"] if plan.order == "random" else ["few", "many"]
        for path in plan.paths:
            weights = usual if path.first.name == plan.link.name else ["all"]
            weights = ["many" if plan.order != "random" else "all"] if path.step == "itself" else weights
            found |= {f"{path_name(path, plan.link)} ({one})": Retriever(path, one) for one in weights}
        for table in (one for one in (LOW_RANK, CONTENT, SMOOTHED) if self.index.vectors(one) is not None):
            weights = ["own"] if table != LOW_RANK and plan.one_type else usual
            found |= {f"{table} ({one})": Retriever(table, one) for one in weights}
        return found | ({LOOKALIKES: Retriever(LOOKALIKES)} if f"{CONTENT} (own)" in found else {})

    def retrieved(self, retriever: Retriever) -> Csr:
        """The best first, with positive scores."""
        if retriever not in self._lists:
            self._lists[retriever] = self._retrieve(retriever)
        return self._lists[retriever]

    def fused(self, weights: Mapping[str, float], most: int) -> Csr:
        """The candidates, by the weighted sum of their reciprocal ranks."""
        lists, left = self._stacked(list(weights))
        left = left.having(np.tile([*weights.values()], len(self.sources)))
        return top_products(left, lists.having(1 / (_RANK_OFFSET + lists.places())), most, self.retrievable)

    def reciprocal_ranks(self, names: list[str], pairs: Csr) -> Array:
        """[pairs, names], and 0 where a list lacks the target."""
        own = self.retrievers()
        lists = (self.retrieved(own[name]) for name in names)
        found = [self._looked_up(one, 1 / (_RANK_OFFSET + one.places()[:, None]), pairs) for one in lists]
        return np.concatenate(found, 1)

    def signals(self, weights: Mapping[str, float], pairs: Csr) -> Iterator[tuple[str, Array]]:
        """Each with its name, and a value for each pair. None depends on which other pairs are asked for."""
        plan, rows, targets, retrievers = self.plan, pairs.rows(), pairs.columns, self.retrievers()
        fused, found_by = np.zeros(len(targets), np.float32), np.zeros(len(targets), np.float32)
        for name, weight in weights.items():
            own = self.retrieved(retrievers[name])
            both = 1 / (_RANK_OFFSET + own.places()), own.values / own.values[own.offsets[own.rows()]]
            reciprocal, share = self._looked_up(own, np.column_stack(both), pairs).T
            fused, found_by = fused + np.float32(weight) * reciprocal, found_by + (share > 0)
            yield f"{name}, of the best", share
        yield from (("fused", fused), ("retrievers", found_by))
        for path in plan.paths:
            yield from self._of_path(path, pairs)
        for table in LOW_RANK, CONTENT, SMOOTHED:
            yield from self._of_vectors(table, pairs)
        if LOOKALIKES in weights:
            left = self._lookalikes.having(self._lookalikes.values[:, None])
            yield LOOKALIKES, sampled_products(left, self._one_hop, self.index.targets, pairs).sums[:, 0]
        yield from ((f"target: {name}", values[targets]) for name, values in self.index.statistics.items())
        yield from ((f"source: {name}", values[rows]) for name, values in self._of_sources())
        content = self.index.content
        for at, column in enumerate(read_by_trees(plan.target_columns)):
            yield _column_signal(plan, column, "target"), content.target_values[targets, at]
        for at, column in enumerate(read_by_trees(plan.source_columns)):
            values = np.where(self.sources < 0, np.nan, content.source_values[self.sources, at])
            yield _column_signal(plan, column, "source"), values[rows]

    def through(self, retriever: Retriever, pairs: Csr) -> Array:
        """For each pair, the neighbour of the source that a path's strongest term leads through, or -1."""
        path = retriever.source
        assert isinstance(path, Path)
        left = self._latest[path.first].having(self._history_weights(path.first)[retriever.weight][:, None])
        return sampled_products(left, self._matrix(path), self.index.targets, pairs).middles

    def nearest(self, vectors: Array, table: Array, k: int, among: Array | None = None, positive: bool = True) -> Csr:
        """The offered targets with the largest products."""
        among = self._searched if among is None else among
        asked, left_out = np.flatnonzero(vectors.any(1)), self.left_out
        sizes, exclude = np.zeros(len(vectors), np.int64), as_lists(left_out)[asked]
        if not (len(asked) and len(among)):
            return Csr.of(sizes, among[:0], among[:0])
        if len(asked) == 1:
            among = _shortlist(vectors[asked[0]], table, among, k + int(exclude.sizes[0]))
        best = top_k(Similarity(EmbeddingTable(table), "dot", np.ascontiguousarray(vectors)), asked, k, exclude, among)
        sizes[asked] = (found := (best.numbers >= 0) & ((best.scores > 0) | (not positive))).sum(1)
        return Csr.of(sizes, best.numbers[found], best.scores[found])

    def most_popular(self, k: int, left_out: Csr, unknown_too: bool = False) -> Csr:
        """Of equally popular ones, the first. The values are their places from the end of the order."""
        order, scale = self.index.by_popularity, self.retrievable
        if unknown_too:
            scale = np.ones_like(scale) if self.offered is None else self.offered.astype(np.float32)
        order = order[: k + left_out.sizes.max(initial=0)] if self.offered is None else order[scale[order] > 0]
        order = order[: k + left_out.sizes.max(initial=0)]
        one_row = Csr.of(np.array([len(order)]), order, np.arange(len(order), 0, -1))
        each = Csr.of(np.ones(left_out.count, np.int64), np.zeros(left_out.count), np.ones(left_out.count))
        return top_products(each, one_row, k, scale, left_out)

    @cached_property
    def retrievable(self) -> Array:
        """1 for each target that is offered, and of which anything is known; else 0."""
        known = self.index.arrays["known"]
        return np.asarray(known if self.offered is None else known & self.offered, np.float32)

    @cached_property
    def _searched(self) -> Array:
        """Past the limit, the popular ones; and of those without a link, the last."""
        if len(offered := np.flatnonzero(self.retrievable)) <= SEARCHED:
            return offered
        order = self.index.by_popularity[self.retrievable[self.index.by_popularity] > 0]
        new = order[self.index.popularity[order] == 0][-SEARCHED // 4 :]
        return np.union1d(order[: SEARCHED - len(new)], new)

    def _retrieve(self, retriever: Retriever) -> Csr:
        source, weight = retriever
        if source == POPULAR:
            found = self.most_popular(LIST_LENGTH, self.left_out)
            return found.having(self.index.popularity[found.columns] + 1e-6)
        if source == LOOKALIKES:
            return top_products(self._lookalikes, self._one_hop, LIST_LENGTH, self.retrievable, self.left_out)
        if isinstance(source, str):
            table = self.index.vectors(source)
            assert table is not None
            vectors = self._own_vectors(source) if weight == "own" else self._profiles(source, [weight])[:, 0]
            return self.nearest(vectors, table, LIST_LENGTH)
        weights = self._history_weights(source.first)[weight]
        left, matrix = self._latest[source.first].having(weights).where(weights > 0), self._matrix(source)
        if matrix is None:  # Each neighbour is a row of its own, with itself in it.
            matrix = Csr.of(np.ones(len(left.columns), np.int64), left.columns, np.ones(len(left.columns)))
            left = left._replace(columns=np.arange(len(left.columns), dtype=np.int32))
        return top_products(left, matrix, LIST_LENGTH, self.retrievable, self.left_out)

    def _stacked(self, names: list[str]) -> tuple[Csr, Csr]:
        """The lists as rows of one matrix, and for each source its own rows of that."""
        own, count = self.retrievers(), len(self.sources)
        rows = np.arange(len(names) * count).reshape(len(names), count).T.ravel()
        lists = Csr.stacked([self.retrieved(own[name]) for name in names])
        return lists, Csr.of(np.full(count, len(names)), rows, np.ones(len(rows)))

    def _looked_up(self, lists: Csr, values: Array, pairs: Csr) -> Array:
        return sampled_products(lists.having(values), None, self.index.targets, pairs).sums

    def _matrix(self, path: Path) -> Csr | None:
        return None if path.step == "itself" else self.index.csr(path.matrix)

    def _history_weights(self, hop: Hop) -> dict[str, Array]:
        """Ways to weigh a source's neighbours."""
        if hop not in self._weights:
            plan, own = self.plan, self._latest[hop]
            found: dict[str, Array] = {"all": np.ones(len(own.columns))}
            if plan.order != "random":
                places = own.places()
                found = {"few": 0.6**places * (places < 12), "last": places == 0, "many": 0.95**places} | found
                found |= {"hot": own.values[:, HEAT]} if plan.order == "time" else {}
            if hop.end == plan.link.end and (plan.order == "random" or plan.one_type):
                root = np.sqrt(np.maximum(self.index.arrays["degrees"][own.columns], 1))
                found |= {"rare": 1 / root, "common": root}
            if plan.weighted and hop == plan.link:
                weights = own.values[:, MEAN_WEIGHT]
                found["liked"] = weights - (own.sums(weights) / np.maximum(own.sizes, 1))[own.rows()]
            self._weights[hop] = found
        return self._weights[hop]

    def _of_path(self, path: Path, pairs: Csr) -> Iterator[tuple[str, Array]]:
        name, own = path_name(path, self.plan.link), self._latest[path.first]
        if path.step == "itself":
            own = self.neighbors[path.first]
            found = self._looked_up(own, np.column_stack([own.values, own.places()]), pairs)
            fields = [COUNT, len(FIELDS), *[MEAN_WEIGHT] * self.plan.weighted]
            for at in fields + [AGE, ELAPSED, HEAT] * (self.plan.order == "time"):
                yield f"{name}: {(*FIELDS, 'place')[at]}", np.where(found[:, COUNT] > 0, found[:, at], np.nan)
            return
        weights = self._history_weights(path.first)
        if path.first.name != self.plan.link.name:
            weights = {key: one for key, one in weights.items() if key in ("all", "hot")}
        left = own.having(np.column_stack([*weights.values()]))
        sums, strongest, _ = sampled_products(left, self._matrix(path), self.index.targets, pairs)
        yield from ((f"{name} ({weight})", values) for weight, values in zip(weights, sums.T, strict=True))
        yield f"{name}, strongest", strongest

    def _profiles(self, name: str, weights: list[str]) -> Array:
        """[sources, weights, width] of length 1"""
        own, table, ways = (
            self._latest[self.plan.history],
            self.index.vectors(name),
            self._history_weights(self.plan.history),
        )
        assert table is not None
        values = np.column_stack([ways[one] for one in weights])
        if name == LOW_RANK:
            values = values / np.maximum(self.index.arrays["degrees"][own.columns, None], 1)
        return unit_rows(weighted_rows(own.having(values), table))

    def _own_vectors(self, name: str) -> Array:
        if not self.plan.one_type or (table := self.index.vectors(name)) is None:
            return np.zeros((len(self.sources), 0), np.float32)
        return np.asarray(table[self.sources] * (self.sources >= 0)[:, None])

    def _of_vectors(self, name: str, pairs: Csr) -> Iterator[tuple[str, Array]]:
        if (table := self.index.vectors(name)) is None:
            return
        weights = ["all"] if self.plan.order == "random" else ["many", "few", "last"]
        vectors = dict(zip(weights, self._profiles(name, weights).swapaxes(0, 1), strict=True))
        if name == LOW_RANK:  # Fewer singular vectors tell of broader tastes.
            for part in 4, 16:
                kept = np.arange(table.shape[1]) <= table.shape[1] // part
                vectors[f"{weights[0]}, 1/{part} of the rank"] = unit_rows(vectors[weights[0]] * kept)
        vectors |= {"own": unit_rows(self._own_vectors(name))} if self.plan.one_type else {}
        dots = sampled_dots(np.stack([*vectors.values()], 1), table, pairs)
        yield from ((f"{name} ({weight})", values) for weight, values in zip(vectors, dots.T, strict=True))
        if name == LOW_RANK:
            norms = np.maximum(self.index.arrays["low rank norms"][pairs.columns], 1e-9)
            yield from (
                (f"{name} ({weight}), cosine", one / norms) for weight, one in zip(vectors, dots.T, strict=True)
            )

    @cached_property
    def _lookalikes(self) -> Csr:
        """The nodes with links whose features are most like the source's own."""
        table, searched = self.index.vectors(CONTENT), self._searched
        assert table is not None
        linked = searched[self.index.arrays["degrees"][searched] > 0]
        found = self.nearest(self._own_vectors(CONTENT), table, _LOOKALIKES, linked)
        return found.having(found.values**4)

    @property
    def _one_hop(self) -> Csr:
        return self.index.csr(Path(self.plan.history, "hop", self.plan.history).matrix)

    def _of_sources(self) -> Iterator[tuple[str, Array]]:
        plan, own = self.plan, self.neighbors[self.plan.link]
        yield "targets", own.sizes
        degrees = np.log1p(self.index.arrays["degrees"][own.columns])
        yield "targets' degree", own.sums(degrees) / np.where(own.sizes, own.sizes, np.nan)
        if plan.repeats:
            yield "links for each target", own.sums(own.values[:, COUNT]) / np.maximum(own.sizes, 1)
        if plan.history != plan.link:
            yield "neighbors", self.neighbors[plan.history].sizes
        if plan.order == "time":
            yield "heat", own.sums(own.values[:, HEAT])
            yield "since last", np.append(own.values[:, AGE], np.nan)[np.where(own.sizes, own.offsets[:-1], -1)]


def _shortlist(vector: Array, table: Array, among: Array, k: int) -> Array:
    """All that rounding could bring among the `k` best. For a lone query, one plain pass is quicker than tiles."""
    if len(among) <= k:
        return among
    scores = sampled_dots(vector[None, None], table, Csr.of(np.array([len(among)]), among, among[:0]))[:, 0]
    return np.asarray(among[scores >= np.partition(scores, -k)[-k] - 1e-4 * np.abs(scores).max()])


def as_lists(ascending: Csr) -> CandidateLists:
    return CandidateLists(ascending.offsets[:-1], ascending.offsets[1:], ascending.columns.astype(np.int64))
