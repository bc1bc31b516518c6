"""What a user would try first: the popular targets, a source's latest contacts, and the neighbours of its targets."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, top_products
from graphmill.ranking.candidates import Candidates, Tile
from graphmill.ranking.decoder import BuildBlock, Decoder, even_blocks
from graphmill.ranking.scratch import Scratch
from graphmill.retrieval.sharded import all_rows
from graphmill.retrieval.similarities import pairs_as_csr, together
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.sharding import kth_least, summed
from graphmill.store import TIME
from graphmill.tasks.examples.links import LinkExamples

MAX_NEIGHBOR_LINKS = 20_000_000  # Beyond these, item neighbours would cost more than a baseline may.

_NEIGHBORS, _LISTED, _RECENT_SHARE = 100, 200, 0.05


def baselines(
    links: LinkExamples, ranked: Array, scored: Array, repeats: bool, history: EdgePairs | None = None
) -> dict[str, Decoder]:
    """From the links of `history`, by default those that train. Only the sources `ranked` will get lists, and only
    the pairs with the keys `scored` a score."""
    history, count = links.train if history is None else history, links.whole.node_sets[links.edges.source_type].count
    counts = summed(history.ranks, np.bincount(history.targets, minlength=links.candidates))
    found: dict[str, Decoder] = {"most_popular": ListsThenPopular(counts)}
    if history.times is not None:
        # Between nodes of one type, a contact in either direction counts.
        contacts = EdgePairs.joined([history, *[history.turned()] * (links.one_type and not links.edges.undirected)])
        if history.shards:
            contacts = contacts.take(np.isin(contacts.sources, ranked) | np.isin(contacts.keys(), scored)).gathered()
        recency = np.unique(contacts.columns[TIME], return_inverse=True)[1]
        found["most_recent"] = ListsThenPopular(counts, contacts.keys(), recency + 1)
        if links.manner == "time" and (size := history.total()):
            since = kth_least(history.of_all_ranks().columns[TIME], int(size * (1 - _RECENT_SHARE)))
            recent = np.bincount(history.targets[history.times >= since], minlength=len(counts))
            found["recently_popular"] = ListsThenPopular(summed(history.ranks, recent) * (counts.max() + 1) + counts)
    if history.total() <= MAX_NEIGHBOR_LINKS:
        ranks, moved = history.ranks, history.at_sources()
        by_source = pairs_as_csr(moved.sources, moved.targets, count)
        by_target = pairs_as_csr(history.targets, history.sources, len(counts))
        similar = together(by_target, by_source, _NEIGHBORS, 0.0, ranks)
        own = by_source.take(sources := np.union1d(ranked, scored >> 32))
        lists = top_products(own, similar, _LISTED, np.ones(len(counts), np.float32), None if repeats else own)
        lists = all_rows(lists, ranks)
        found["item_neighbors"] = ListsThenPopular.of(counts, sources, lists, lists.values)
    return found


class _Block(NamedTuple):
    """Its scores are each target's popularity, but for these pairs, which are in the order of their targets."""

    queries: Array
    targets: Array
    values: Array

    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        out[:, : len(tile.ids)] = tile.rows[:, 0]
        if len(self.targets):
            near = slice(*self.targets.searchsorted([tile.ids[0], tile.ids[-1] + 1]))
            columns = tile.ids.searchsorted(self.targets[near])
            inside = tile.ids[columns] == self.targets[near]
            out[self.queries[near][inside], columns[inside]] = self.values[near][inside]


class ListsThenPopular:
    """A decoder that ranks the pairs `keys` by their highest positive value, and all other targets after them."""

    bias, threaded = 0.0, True

    def __init__(self, popularity: Array, keys: Array | None = None, values: Array | None = None) -> None:
        places = np.unique(popularity, return_inverse=True)[1]
        self._popularity = (places / (len(popularity) + 1) - 1).astype(np.float32)  # < 0
        self.candidates = Candidates.of(EmbeddingTable(self._popularity.reshape(-1, 1)))
        if keys is None or values is None:
            keys = values = np.empty(0, np.int64)
        order = np.lexsort((values, keys))
        order = order[np.diff(keys[order], append=-1) != 0]
        self._keys, self._values = (
            np.append(keys[order], np.iinfo(np.int64).max),
            np.append(values[order], 0).astype(np.float32),
        )

    @classmethod
    def of(cls, popularity: Array, sources: Array, lists: Csr, values: Array) -> "ListsThenPopular":
        return cls(popularity, sources.astype(np.int64)[lists.rows()] << 32 | lists.columns, values)

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        places = self._keys.searchsorted(keys := queries.astype(np.int64) << 32 | candidates)
        return np.where(self._keys[places] == keys, self._values[places], self._popularity[candidates])

    def blocks(self, queries: Array) -> Iterator[tuple[slice, BuildBlock]]:
        return ((span, partial(self._block, queries[span])) for span in even_blocks(0, len(queries)))

    def _block(self, queries: Array, scratch: Scratch) -> _Block:
        firsts, stops = (self._keys.searchsorted(queries.astype(np.int64) + step << 32) for step in (0, 1))
        whose = np.repeat(np.arange(len(queries)), sizes := stops - firsts)
        entries = np.arange(len(whose)) + (stops - np.cumsum(sizes))[whose]
        order = np.argsort(targets := self._keys[entries] & 0xFFFFFFFF)
        return _Block(whose[order], targets[order], self._values[entries[order]])
