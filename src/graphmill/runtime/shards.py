"""Embedding tables whose rows are spread over the ranks of a job. All ranks call every method, in the same order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.embedding import EmbeddingTable, allocate_rows, sum_by_id
from graphmill.runtime.ranks import Ranks
from graphmill.store.tensors import ArraySource


class ShardedTable(EmbeddingTable):
    def __init__(self, ranks: Ranks, owners: Array, width: int, lr: float, folder: Path | None) -> None:
        """`owners` has the rank that holds each row."""
        self.ranks, self.owners = ranks, owners
        self.ids = np.flatnonzero(owners == ranks.rank)
        super().__init__(allocate_rows(len(self.ids), width, folder), np.zeros(len(self.ids), np.float32), lr)
        self.count = len(owners)

    def ids_at(self, start: int, stop: int) -> Array:
        return self.ids[start:stop]

    def places(self, ids: Array) -> tuple[Array, Array]:
        own = np.flatnonzero(self.owners[ids] == self.ranks.rank)
        return own, self.ids.searchsorted(ids[own])

    def gather(self, ids: Array, out: Array | None = None) -> Array:
        """A row that is named many times travels once."""
        wanted, uses = np.unique(ids, return_inverse=True)
        order, counts = self._by_owner(wanted)
        asked, incoming = self.ranks.all_to_all(wanted[order], counts)
        rows, _ = self.ranks.all_to_all(super().gather(self.ids.searchsorted(asked)), incoming, counts)
        return EmbeddingTable(rows).gather(order.argsort()[uses], out)

    def update(self, ids: Array, gradients: Array, lr_scale: float = 1.0) -> None:
        """An owner adds up rank 0's gradients, then rank 1's: the order of one process that had them all."""
        order, counts = self._by_owner(ids)
        own, incoming = self.ranks.all_to_all(ids[order], counts)
        arrived, _ = self.ranks.all_to_all(EmbeddingTable(gradients).gather(order), counts, incoming)
        super().update(*sum_by_id([self.ids.searchsorted(own)], [arrived]), lr_scale)

    def whole(self, local: Array) -> ArraySource:
        return _Gathered(self, local)

    def fill(self, local: Array, parts: Iterable[tuple[Array, Array]]) -> None:
        for ids, values in _from_first_rank(self.ranks, parts):
            own, places = self.places(ids)
            local[places] = values[own]

    def _by_owner(self, ids: Array) -> tuple[Array, Array]:
        owners = self.owners[ids]
        return owners.argsort(kind="stable"), np.bincount(owners, minlength=self.ranks.size)


class ReplicatedTable(EmbeddingTable):
    """For the few weights that every example needs."""

    def __init__(self, ranks: Ranks, table: EmbeddingTable) -> None:
        super().__init__(table.rows, table.accumulators, table.lr)
        self.ranks = ranks

    def update(self, ids: Array, gradients: Array, lr_scale: float = 1.0) -> None:
        super().update(*sum_by_id(self.ranks.all_gather(ids), self.ranks.all_gather(gradients)), lr_scale)

    def fill(self, local: Array, parts: Iterable[tuple[Array, Array]]) -> None:
        super().fill(local, _from_first_rank(self.ranks, parts))


def _from_first_rank(ranks: Ranks, parts: Iterable[tuple[Array, Array]]) -> Iterator[tuple[Array, Array]]:
    remaining = ({"ids": ids, "values": values} for ids, values in parts)
    while sent := ranks.broadcast_arrays(next(remaining, {})):
        yield sent["ids"], sent["values"]


@dataclass(frozen=True)
class _Gathered:
    """A range of rows is put together on rank 0. The other ranks get none."""

    table: ShardedTable
    local: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.count, *self.local.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.local.dtype

    def __getitem__(self, rows: slice) -> Array:
        start, stop = self.table.ids.searchsorted([rows.start, rows.stop])
        arrived = np.concatenate(self.table.ranks.gather(self.local[start:stop]))
        if self.table.ranks.rank:
            return arrived[:0]
        out = np.empty_like(arrived)
        out[self.table.owners[rows].argsort(kind="stable")] = arrived
        return out
