"""A score function with its tables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.kge.scores import ENTITIES, RELATIONS, Given, Model
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.store.tensors import Arrays

if TYPE_CHECKING:
    from graphmill.models.kge.device.tables import DeviceTables

_BLOCK = 240  # Queries whose vectors stay in the second-level cache.
_INITIAL = -13  # A stream of draws


@dataclass(frozen=True, eq=False)
class Embeddings:
    model: Model
    tables: dict[str, EmbeddingTable]  # With reciprocal relations, row 2r asks for tails and 2r + 1 for heads.
    on_device: DeviceTables | None = None  # If it is set, they are ranked there.

    @classmethod
    def create(cls, model: Model, entities: int, relations: int, folder: Path | None = None) -> Embeddings:
        """Ready to train, once they are randomised or loaded."""
        tables = {
            name: EmbeddingTable.create(count, width, learning_rate(model, name), folder)
            for name, (count, width) in table_shapes(model, entities, relations).items()
        }
        return cls(model, tables | parameter_tables(model))

    @classmethod
    def of(cls, model: Model, weights: Arrays) -> Embeddings:
        """Only to be read."""
        for name, parameter in model.parameters().items():
            parameter[...] = weights[name]
        return cls(model, {name: EmbeddingTable(weights[name]) for name in model.widths()})

    @property
    def entities(self) -> EmbeddingTable:
        return self.tables[ENTITIES]

    def randomize(self) -> None:
        for number, name in enumerate(self.model.widths()):
            key = derive_key(self.model.settings.seed, _INITIAL, number)
            self.tables[name].randomize(key, self.model.initial_scale(name))

    def blocks(self, keys: Array) -> Iterator[tuple[slice, Given]]:
        """Fetch the rows for queries with these ascending keys, and cut them into blocks that the model can ask."""
        directed, given = np.divmod(keys, self.entities.count)
        reciprocal = self.model.settings.reciprocal
        relations, slots = np.unique(directed if reciprocal else directed >> 1, return_inverse=True)
        asks_head = (directed & 1).astype(bool) & (not reciprocal)
        rows = {
            name: self.tables[name].gather(given if name == ENTITIES else relations) for name in self.model.widths()
        }
        changes = (np.flatnonzero(np.diff(directed)) + 1).tolist() if self.model.one_relation else []
        for block in (block for group in pairwise([0, *changes, len(keys)]) for block in even_blocks(*group)):
            used = slice(slots[block.start], slots[block.stop - 1] + 1)
            parts = {name: array[block if name == ENTITIES else used] for name, array in rows.items()}
            yield block, Given(parts, np.arange(block.stop - block.start), slots[block] - used.start, asks_head[block])


def even_blocks(start: int, stop: int) -> list[slice]:
    count = -(-(stop - start) // _BLOCK)
    return [slice(*ends) for ends in pairwise(start + (stop - start) * at // max(1, count) for at in range(count + 1))]


def table_shapes(model: Model, entities: int, relations: int) -> dict[str, tuple[int, int]]:
    rows = relations * (2 if model.settings.reciprocal else 1)
    return {name: (entities if name == ENTITIES else rows, width) for name, width in model.widths().items()}


def learning_rate(model: Model, table: str) -> float:
    settings = model.settings
    rate = settings.lr if table == ENTITIES else settings.relation_lr or settings.lr
    return rate if table in (ENTITIES, RELATIONS) else rate * model.initial_scale(table)


def parameter_tables(model: Model) -> dict[str, EmbeddingTable]:
    rate = model.settings.relation_lr or model.settings.lr
    return {
        name: EmbeddingTable(rows, np.zeros(len(rows), np.float32), rate) for name, rows in model.parameters().items()
    }
