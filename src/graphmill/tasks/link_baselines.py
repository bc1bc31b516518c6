"""What the training links alone suggest: the most popular targets, and with times a source's latest contacts."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import Candidates, Tile
from graphmill.ranking.decoder import BuildBlock, Decoder, even_blocks
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.sources.edge_lists import EdgePairs, edge_set, find_edges
from graphmill.sources.shard import reorder
from graphmill.store import TIME
from graphmill.tasks.examples.links import LinkExamples


def baselines(links: LinkExamples) -> dict[str, Decoder]:
    found: dict[str, Decoder] = {"most_popular": MostPopular(links)}
    return found if links.train.times is None else found | {"most_recent": MostRecent(links)}


class _Contacts(NamedTuple):
    """A block's scores: each target's popularity, but for these pairs, which are in the order of their targets."""

    queries: Array
    targets: Array
    recency: Array

    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        out[:, : len(tile.ids)] = tile.rows[:, 0]
        if len(self.targets):
            near = slice(*self.targets.searchsorted([tile.ids[0], tile.ids[-1] + 1]))
            columns = tile.ids.searchsorted(self.targets[near])
            inside = tile.ids[columns] == self.targets[near]
            np.maximum.at(out, (self.queries[near][inside], columns[inside]), self.recency[near][inside])


class MostPopular:
    bias, threaded = 0.0, True

    def __init__(self, links: LinkExamples) -> None:
        counts = np.bincount(links.train.targets, minlength=links.candidates)
        self._popularity = (np.unique(counts, return_inverse=True)[1] / (len(counts) + 1) - 1).astype(np.float32)  # < 0
        self.candidates = Candidates.of(EmbeddingTable(self._popularity.reshape(-1, 1)))

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        return np.asarray(self._popularity[candidates])

    def blocks(self, queries: Array) -> Iterator[tuple[slice, BuildBlock]]:
        return ((span, partial(self._block, queries[span])) for span in even_blocks(0, len(queries)))

    def _block(self, queries: Array, scratch: Scratch) -> _Contacts:
        return _Contacts(*[queries[:0]] * 3)


class MostRecent(MostPopular):
    """Between nodes of one type, a contact in either direction counts. After the contacts come the popular targets."""

    def __init__(self, links: LinkExamples) -> None:
        super().__init__(links)
        assert links.train.times is not None
        sides = [links.train.turned(), *([links.train] if links.one_type and not links.edges.undirected else [])]
        ends = np.concatenate([one.sources for one in sides]), np.concatenate([one.targets for one in sides])
        recency = np.tile(np.unique(links.train.times, return_inverse=True)[1] + 1, len(sides)).astype(np.float32)
        in_order = EdgePairs(*ends, {TIME: recency}).take(np.argsort(recency, kind="stable"))
        self._contacts = edge_set(links.whole, [in_order], links.edges.target_type, links.edges.source_type)
        self._recency = np.asarray(self._contacts.columns[TIME])

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        last = find_edges(self._contacts, candidates, queries)
        return np.where(last < 0, self._popularity[candidates], self._recency[last])

    def _block(self, queries: Array, scratch: Scratch) -> _Contacts:
        (offsets, targets), (_, recency) = (
            reorder(self._contacts.offsets, values, queries.astype(np.int32))
            for values in (self._contacts.sources, self._recency)
        )
        order = np.argsort(targets)
        whose = np.repeat(np.arange(len(queries)), np.diff(offsets))
        return _Contacts(whose[order], targets[order].astype(np.int64), recency[order])
