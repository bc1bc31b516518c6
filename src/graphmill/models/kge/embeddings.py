"""A score function with its tables: the decoder of triples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS, EncodedQueries, QueryRows, ScoreFunction
from graphmill.ranking.candidates import Candidates
from graphmill.ranking.decoder import even_blocks, finite, slabs
from graphmill.ranking.measures import DOT, EUCLIDEAN
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.vectors import QueryVectors
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.store.tensors import Arrays
from graphmill.tasks.triples import DeviceRanker

_INITIAL = -13  # A stream of draws


@dataclass(frozen=True, eq=False)
class Embeddings:
    model: ScoreFunction
    tables: dict[str, EmbeddingTable]  # With reciprocal relations, row 2r asks for tails and 2r + 1 for heads.
    on_device: DeviceRanker | None = None  # If it is set, they are ranked there.

    @classmethod
    def create(cls, model: ScoreFunction, entities: int, relations: int, folder: Path | None = None) -> Embeddings:
        """Ready to train, once they are randomised or loaded."""
        tables = {
            name: EmbeddingTable.create(count, width, learning_rate(model, name), folder)
            for name, (count, width) in table_shapes(model, entities, relations).items()
        }
        return cls(model, tables | parameter_tables(model))

    @classmethod
    def of(cls, model: ScoreFunction, weights: Arrays) -> Embeddings:
        """Only to be read."""
        for name, parameter in model.parameters().items():
            parameter[...] = weights[name]
        return cls(model, {name: EmbeddingTable(weights[name]) for name in model.widths()})

    @property
    def entities(self) -> EmbeddingTable:
        return self.tables[ENTITIES]

    @property
    def candidates(self) -> Candidates:
        return Candidates.of(self.entities)

    @property
    def bias(self) -> float:
        return self.model.gamma

    @property
    def threaded(self) -> bool:
        return self.model.threaded

    @property
    def similarity(self) -> str | None:
        """If a score is "dot" or "l2" of a query's vector and an entity's row, so that an index can search those."""
        compares_rows = self.model.settings.model not in ("custom", "transr")
        return {DOT: "dot", EUCLIDEAN: "l2"}.get(self.model.measure) if compares_rows else None

    def randomize(self) -> None:
        for number, name in enumerate(self.model.widths()):
            key = derive_key(self.model.settings.seed, _INITIAL, number)
            self.tables[name].randomize(key, self.model.initial_scale(name))

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        out, scratch, order = np.empty(len(queries), np.float32), Scratch(), np.argsort(queries)
        for slab in (order[some] for some in slabs(len(order), self.entities.width)):
            for span, build in self.blocks(queries[slab]):
                out[slab[span]] = build(scratch).pair_scores(self.entities.gather(candidates[slab[span]]), scratch)
        return finite(out) + np.float32(self.bias)

    def query_vectors(self, queries: Array) -> Array:
        """Where there is a `similarity`."""
        different, places = np.unique(queries, return_inverse=True)
        vectors, scratch = np.empty((len(different), self.entities.width), np.float32), Scratch()
        for span, build in self.blocks(different):
            block = build(scratch)
            assert isinstance(block, QueryVectors)
            vectors[span] = block.vectors
        return vectors[places]

    def blocks(self, queries: Array) -> Iterator[tuple[slice, Callable[[Scratch], EncodedQueries]]]:
        directed, anchors = np.divmod(queries, self.entities.count)
        reciprocal = self.model.settings.reciprocal
        relations, slots = np.unique(directed if reciprocal else directed >> 1, return_inverse=True)
        asks_head = (directed & 1).astype(bool) & (not reciprocal)
        rows = {
            name: self.tables[name].gather(anchors if name == ENTITIES else relations) for name in self.model.widths()
        }
        changes = (np.flatnonzero(np.diff(directed)) + 1).tolist() if self.model.one_relation else []
        for block in (block for group in pairwise([0, *changes, len(queries)]) for block in even_blocks(*group)):
            used = slice(slots[block.start], slots[block.stop - 1] + 1)
            parts = {name: array[block if name == ENTITIES else used] for name, array in rows.items()}
            inputs = QueryRows(parts, np.arange(block.stop - block.start), slots[block] - used.start, asks_head[block])
            yield block, partial(self.model.encode, inputs)


def table_shapes(model: ScoreFunction, entities: int, relations: int) -> dict[str, tuple[int, int]]:
    rows = relations * (2 if model.settings.reciprocal else 1)
    return {name: (entities if name == ENTITIES else rows, width) for name, width in model.widths().items()}


def learning_rate(model: ScoreFunction, table: str) -> float:
    settings = model.settings
    rate = settings.lr if table == ENTITIES else settings.relation_lr or settings.lr
    return rate if table in (ENTITIES, RELATIONS) else rate * model.initial_scale(table)


def parameter_tables(model: ScoreFunction) -> dict[str, EmbeddingTable]:
    rate = model.settings.relation_lr or model.settings.lr
    return {
        name: EmbeddingTable(rows, np.zeros(len(rows), np.float32), rate) for name, rows in model.parameters().items()
    }
