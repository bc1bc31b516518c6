"""An embedding table whose rows come and go with the ids of a stream."""

from __future__ import annotations

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from graphmill.kernels.cpu.embedding.rows import fill_uniform
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.runtime.keyed_columns import Ids, KeyedColumns
from graphmill.store.records import hash_ids, strings
from graphmill.store.segments import pack_strings, unpack_strings
from graphmill.store.tensors import Arrays, prefixed, under


class AdmissionPolicy(Struct, frozen=True, kw_only=True):
    """Which ids have a row. Time counts in slices."""

    admit_after: Annotated[float, Meta(gt=0)] = 1.0  # An id gets a row when its count reaches this.
    decay: Annotated[float, Meta(gt=0, le=1)] = 1.0  # of the counts, in each slice
    min_count: Annotated[float, Meta(ge=0)] = 0.0
    max_age: int | None = None
    max_rows: int | None = None


class KeyedTable:
    """Rows by id. It counts ids, admits and evicts them, and tracks what a delta and a checkpoint must hold.

    Change rows only through `write` and `update`, or the change is neither published nor saved.
    """

    def __init__(self, width: int, scale: float, key: int, limits: AdmissionPolicy) -> None:
        """A new row is uniform in (-scale, scale), by its id and `key` alone."""
        self.width, self.scale, self.key, self.limits = width, scale, key, limits
        counters: Arrays = {"counts": np.empty(0, np.float32), "seen": np.empty(0, np.int64)}
        weights: Arrays = {"rows": np.empty((0, width), np.float32), "accumulators": np.empty(0, np.float32)}
        flags = {"unpublished": np.empty(0, bool), "new": np.empty(0, bool)}  # changed, and added, since the last delta
        self._admitted = KeyedColumns(weights | counters | flags)
        self._waiting = KeyedColumns(counters)
        self._deleted: set[str] = set()  # since the last delta

    def __len__(self) -> int:
        return self._admitted.count

    @property
    def waiting(self) -> int:
        """How many ids are counted, but not yet admitted."""
        return self._waiting.count

    @property
    def has_unpublished(self) -> bool:
        return bool(self._deleted) or bool(self._admitted["unpublished"].any())

    @property
    def ids(self) -> Array:
        """By slot. Slots hold until the next id is admitted or evicted."""
        return _read_only(self._admitted["ids"])

    @property
    def rows(self) -> Array:
        return _read_only(self._admitted["rows"])

    @property
    def accumulators(self) -> Array:
        return _read_only(self._admitted["accumulators"])

    def find(self, ids: Ids) -> Array:
        """Each id's slot, or -1."""
        return self._admitted.find(ids)

    def gather(self, slots: Array) -> Array:
        """The slot -1 reads as zeros."""
        rows = np.zeros((len(slots), self.width), np.float32)
        rows[slots >= 0] = self.rows[slots[slots >= 0]]
        return rows

    def write(self, slots: Array, rows: Array, accumulators: Array | None = None) -> None:
        self._touch(slots)
        self._admitted["rows"][slots] = rows
        if accumulators is not None:
            self._admitted["accumulators"][slots] = accumulators

    def update(self, slots: Array, gradients: Array, lr: float) -> None:
        """One Adagrad step for each gradient."""
        self._touch(slots)
        if gradients.shape != (len(slots), self.width):
            raise ValueError(f"gradients of shape {gradients.shape} do not fit {len(slots)} rows of {self.width}")
        table = EmbeddingTable(self._admitted["rows"], self._admitted["accumulators"], lr)
        table.update(slots.astype(np.int64), np.ascontiguousarray(gradients, np.float32))

    def observe(self, ids: Ids, counts: Array, now: int) -> int:
        """Count different ids, and give a row to those that have earned one. Returns how many did."""
        ids = np.asarray(ids, object)
        slots = self.find(ids)
        known = slots >= 0
        self._count(self._admitted, slots[known], counts[known], now)
        waiting = self._waiting.ensure(ids[~known])
        self._count(self._waiting, waiting, counts[~known], now)
        earned = waiting[self._waiting["counts"][waiting] >= self.limits.admit_after]
        new = self.admit(self._waiting["ids"][earned], now)
        self._admitted["counts"][new] = self._waiting["counts"][earned]
        self._waiting.remove(earned)
        return len(new)

    def admit(self, ids: Ids, now: int) -> Array:
        """Rows for ids that have none, whatever their counts. Returns their slots."""
        slots, rows = self._admitted.add(ids), np.empty((len(ids), self.width), np.float32)
        fill_uniform(rows, hash_ids(strings(ids)), np.uint64(self.key), self.scale)
        self.write(slots, rows)
        self._admitted["seen"][slots], self._admitted["counts"][slots] = now, self.limits.admit_after
        self._admitted["new"][slots] = True
        return slots

    def evict(self, now: int) -> int:
        """Returns how many rows went. Ids that wait are forgotten by the same rules."""
        self._waiting.remove(self._stale(self._waiting, now))
        return self.remove(self._stale(self._admitted, now))

    def remove(self, stale: Array) -> int:
        """The rows in those slots."""
        # No subscriber has a new one. Listed too, those would pile up for as long as a gate holds the model back.
        self._deleted.update(self.ids[stale[~self._admitted["new"][stale]]])
        self._admitted.remove(stale)
        return len(stale)

    def restart_clock(self, now: int) -> None:
        """Take every id as seen now."""
        for slots in self._admitted, self._waiting:
            slots["seen"][:], slots["unsaved"][:] = now, True

    def take_unpublished(self, everything: bool) -> Arrays:
        """What makes the last published table this one: `deleted` ids go, and then `ids` get `rows`."""
        changed = np.flatnonzero(self._admitted["unpublished"])
        self._admitted["unpublished"][changed] = self._admitted["new"][changed] = False
        self._admitted["unsaved"][changed] = True
        deleted, self._deleted = sorted(() if everything else self._deleted), set()
        chosen = slice(None) if everything else changed
        names = pack_strings(strings(self.ids[chosen]), "ids") | pack_strings(strings(deleted), "deleted")
        return names | {"rows": self.rows[chosen]}

    def take_unsaved(self, everything: bool) -> Arrays:
        saved = pack_strings(strings(sorted(self._deleted)), "deleted")
        for prefix, slots in ("admitted/", self._admitted), ("waiting/", self._waiting):
            saved |= prefixed(prefix, slots.take_unsaved(everything))
        return saved

    def restore(self, saved: Arrays) -> None:
        self._deleted = set(unpack_strings(saved, "deleted").to_pylist())
        self._admitted.restore(under("admitted/", saved))
        self._waiting.restore(under("waiting/", saved))

    def _touch(self, slots: Array) -> None:
        if len(slots) and not 0 <= slots.min() <= slots.max() < len(self):
            raise IndexError("a slot has no row. Leave out the -1 of ids that are not admitted")
        self._admitted["unpublished"][slots] = self._admitted["unsaved"][slots] = True

    def _count(self, table: KeyedColumns, slots: Array, counts: Array, now: int) -> None:
        table["counts"][slots] = self._decayed(table, slots, now) + counts
        table["seen"][slots], table["unsaved"][slots] = now, True

    def _decayed(self, table: KeyedColumns, slots: Array | slice, now: int) -> Array:
        ages = np.maximum(now - table["seen"][slots], 0).astype(np.float32)
        counts: Array = table["counts"][slots] * np.exp(ages * np.float32(math.log(self.limits.decay)))
        return counts

    def _stale(self, table: KeyedColumns, now: int) -> Array:
        limits, stale = self.limits, np.zeros(table.count, bool)
        if limits.max_age is not None:
            stale |= table["seen"] <= now - limits.max_age
        if limits.min_count:
            stale |= self._decayed(table, slice(None), now) < limits.min_count
        if limits.max_rows is not None and (excess := table.count - int(stale.sum()) - limits.max_rows) > 0:
            counts = np.where(stale, np.inf, self._decayed(table, slice(None), now))
            rare = np.flatnonzero(counts <= np.partition(counts, excess - 1)[excess - 1])
            stale[rare[np.lexsort([table["seen"][rare], counts[rare]])[:excess]]] = True
        return np.flatnonzero(stale)


def _read_only(array: Array) -> Array:
    array.flags.writeable = False  # It is a view of its own.
    return array
