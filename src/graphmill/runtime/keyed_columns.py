"""Columns with a row for each id of a stream, which a trainer's tables and a subscriber's are made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import repeat

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.store.records import strings
from graphmill.store.segments import pack_strings, unpack_strings
from graphmill.store.tensors import Arrays

Ids = Sequence[str] | Array


class KeyedColumns:
    """Columns with a row for each id. The rows have no gaps: a removed one is replaced by one from the end."""

    def __init__(self, empty: Mapping[str, Array]) -> None:
        self.count = 0
        self._columns = {"ids": np.empty(0, object), "unsaved": np.empty(0, bool), **empty}
        self._slot_of: dict[str, int] = {}

    def __getitem__(self, column: str) -> Array:
        """A view, which holds until the next `add` or `remove`."""
        return self._columns[column][: self.count]

    def find(self, ids: Ids) -> Array:
        """-1 for an id that has no row."""
        return np.fromiter(map(self._slot_of.get, ids, repeat(-1)), np.int64, len(ids))

    def add(self, ids: Ids) -> Array:
        """Rows of zeros for ids that are new and different. Returns their slots."""
        first = self.count
        self._resize(first + len(ids))
        for column in self._columns.values():
            column[first : self.count] = 0
        self["ids"][first:], self["unsaved"][first:] = ids, True
        self._slot_of.update(zip(ids, range(first, self.count), strict=True))
        return np.arange(first, self.count)

    def ensure(self, ids: Ids) -> Array:
        """The slots of different ids, of which the new ones are added."""
        slots = self.find(ids)
        slots[slots < 0] = self.add(np.asarray(ids, object)[slots < 0])
        return slots

    def remove(self, slots: Array) -> None:
        """`slots` are different."""
        for name in self["ids"][slots]:
            del self._slot_of[name]
        kept = self.count - len(slots)
        holes, movers = np.sort(slots[slots < kept]), np.setdiff1d(np.arange(kept, self.count), slots)
        for column in self._columns.values():
            column[holes] = column[movers]
        self["ids"][kept:], self.count = None, kept
        self["unsaved"][holes] = True
        self._slot_of.update(zip(self["ids"][holes], holes.tolist(), strict=True))

    def take_unsaved(self, everything: bool) -> Arrays:
        """The rows that changed since the last call. They keep their slots, on which later draws depend."""
        slots = np.arange(self.count) if everything else np.flatnonzero(self["unsaved"])
        self["unsaved"][slots] = False
        saved = {name: self[name] if everything else self[name][slots] for name in list(self._columns)[2:]}
        return (
            saved | pack_strings(strings(self["ids"][slots]), "ids") | {"slots": slots, "count": np.array(self.count)}
        )

    def restore(self, saved: Arrays) -> None:
        slots, count = saved["slots"], int(saved["count"])
        for name in (*self["ids"][slots[slots < self.count]], *self["ids"][count:]):
            del self._slot_of[name]
        self._resize(count)
        ids = unpack_strings(saved, "ids").to_numpy(zero_copy_only=False)
        for name in self._columns:
            self[name][slots] = ids if name == "ids" else saved.get(name, 0)
        self._slot_of.update(zip(ids, slots.tolist(), strict=True))

    def _resize(self, count: int) -> None:
        if count > len(self._columns["ids"]):
            for name, column in self._columns.items():  # Spare room is not resident until it is used.
                self._columns[name] = np.empty((2 * count, *column.shape[1:]), column.dtype)
                self._columns[name][: self.count] = column[: self.count]
        self.count = count
