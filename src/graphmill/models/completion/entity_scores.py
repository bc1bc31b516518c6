"""Embeddings' scores of every entity as a query's answer: from a whole table, or from one that ranks divide."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES
from graphmill.ranking.candidates import Tile
from graphmill.ranking.decoder import QueryBlock, finite
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.runtime.ranks import Ranks
from graphmill.support.threads import parallel_ranges, run_serially, thread_count

_TILE, _LARGE_TILE = 1024, 4096  # entities

_threads = threading.local()


def entity_scores(model: Embeddings, relations: Array, anchors: Array) -> Array:
    """float32 [queries, entities], without the bias. `relations` have their direction, and ascend."""
    if isinstance(table := model.entities, _RemoteTable):
        return finite(table.scores(relations, anchors))
    return finite(_scores(model, relations * table.count + anchors, table.rows))


def divided(model: Embeddings, ranks: Ranks) -> Embeddings:
    """A collective, inside `serving`. Each rank keeps a range of the entities' rows, and any thread can read all."""
    if ranks.size == 1:
        return model
    table = _RemoteTable(model, ranks)
    ranks.barrier()
    return replace(model, tables=model.tables | {ENTITIES: table})


class _RemoteTable(EmbeddingTable):
    """A query's own row travels to every rank, and its scores come back."""

    def __init__(self, model: Embeddings, ranks: Ranks) -> None:
        assert ranks.service is not None
        own = ranks.local_slice(count := model.entities.count)
        super().__init__(np.array(model.entities.rows[own]))
        self.count, self._service, self._everyone = count, ranks.service, range(ranks.size)
        self._ends = count * np.arange(1, ranks.size + 1) // ranks.size
        self._model = replace(model, tables={name: one for name, one in model.tables.items() if name != ENTITIES})
        self._pool = ThreadPoolExecutor(thread_count(), initializer=run_serially)  # The usual ones wait for answers.
        self._read = self._service.offer(lambda _, ids: [self.rows[ids - own.start]])
        self._score = self._service.offer(self._own_scores)

    def gather(self, ids: Array, out: Array | None = None) -> Array:
        wanted, uses = np.unique(ids, return_inverse=True)
        asked = dict(enumerate(np.split(wanted, wanted.searchsorted(self._ends[:-1]))))
        answers = self._service.call(self._read, None, asked)
        return EmbeddingTable(np.concatenate([answers[rank][0] for rank in asked])).gather(uses, out)

    def scores(self, relations: Array, anchors: Array) -> Array:
        asked = dict.fromkeys(self._everyone, self.gather(anchors))
        answers = self._service.call(self._score, relations.tolist(), asked)
        return np.hstack([piece for rank in asked for piece in answers[rank]])

    def _own_scores(self, relations: list[int], anchor_rows: Array) -> list[Array]:
        model = replace(self._model, tables=self._model.tables | {ENTITIES: EmbeddingTable(np.array(anchor_rows))})
        keys = np.array(relations) * len(relations) + np.arange(len(relations))
        pieces = np.array_split(self.rows, min(thread_count(), 1 + len(self.rows) // _TILE))
        return [*self._pool.map(partial(_scores, model, keys), pieces)]


def _scores(model: Embeddings, keys: Array, table: Array) -> Array:
    """A lone query has the threads to itself, and takes the table in large tiles."""
    rows = np.empty((len(keys), len(table)), np.float32)

    def score(block: QueryBlock, span: slice, start: int, stop: int) -> None:
        scratch, tile = _scratch(), Tile(np.arange(start, stop), table[start:stop])
        block.scores(tile, out := scratch.scores("scores", span.stop - span.start, stop - start), scratch)
        rows[span, start:stop] = out[:, : stop - start]

    for span, build in model.blocks(keys):
        size = _TILE if span.stop - span.start > 4 else _LARGE_TILE
        parallel_ranges(partial(score, build(_scratch()), span), len(table), size)
    return rows


def _scratch() -> Scratch:
    if not hasattr(_threads, "scratch"):
        _threads.scratch = Scratch()
    scratch: Scratch = _threads.scratch
    return scratch
