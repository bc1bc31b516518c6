"""`RunningLists`: lists in order of time, whose entries come and go at a cost that follows the change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows import running
from graphmill.kernels.cpu.windows.aggregates import between
from graphmill.runtime.keyed_columns import KeyedColumns
from graphmill.sources.ids import ids_of
from graphmill.store import Graph
from graphmill.store.records import hash_ids
from graphmill.store.row_columns import texts_of

_ODD = np.uint64(0x9E3779B97F4A7C15)


class NoSuchEntry(LookupError):
    """One that was to go is in no list. The lists are of no use after it."""


class Entries(NamedTuple):
    times: Array
    marks: Array  # uint64: a hash of the rest, which orders those of one time however they arrived
    ends: Array  # int32: the number of a node that it leads to, or -1
    values: Array  # float64 [entries, columns]

    @classmethod
    def of(cls, times: Array, ends: Array, end_hashes: Array, values: Array) -> Entries:
        marks = end_hashes.astype(np.uint64)
        for column in np.where(np.isnan(values), np.nan, values).T:  # There are many NaNs.
            marks = (marks ^ marks >> np.uint64(29) ^ column.view(np.uint64)) * _ODD
            marks = (marks ^ marks >> np.uint64(32)) * _ODD
        return cls(times, marks, ends.astype(np.int32), values)

    @classmethod
    def empty(cls, count: int, columns: int) -> Entries:
        return cls(np.empty(count), np.empty(count, np.uint64), np.empty(count, np.int32), np.empty((count, columns)))

    def take(self, places: Array) -> Entries:
        return Entries(*(part.take(places, 0) for part in self))


class Changes(NamedTuple):
    owners: Array  # int64 [entries]: whose list each is of
    entries: Entries
    counts: Array  # [entries] how many of it come, or below 0 go

    @classmethod
    def net(cls, parts: Sequence[Changes]) -> Changes:
        """By owner, time and mark, and without those that cancel."""
        owners, counts = (np.concatenate([part[at] for part in parts]) for at in (0, 2))
        entries = Entries(*map(np.concatenate, zip(*(part.entries for part in parts), strict=True)))
        keys = entries.marks, entries.times, owners
        is_sorted = ((steps := np.diff(owners)) > 0) | ((steps == 0) & (entries.times[1:] > entries.times[:-1]))
        order = np.arange(len(owners)) if is_sorted.all() else np.lexsort(keys)
        differs = np.ones(len(order), bool)
        differs[1:] = np.any([(own := key[order])[1:] != own[:-1] for key in keys], 0)
        counts = np.add.reduceat(counts[order], firsts := np.flatnonzero(differs))
        kept = order[firsts[counts != 0]]
        return cls(owners[kept], entries.take(kept), counts[counts != 0])


class RunningLists:
    """A list's entries and checkpoints depend only on which entries it has, so a restart reads the same bits."""

    def __init__(self, columns: int) -> None:
        self.pool, self.checkpoints = Entries.empty(1, columns), np.empty((1, running.FIELDS, columns))
        self._slots, self._used = _Slots(), 0
        self._lists = np.zeros((1, 3), np.int64)  # [1 + slots]: first place, length and room. Slot 0 stays empty.
        self.count = self.removed = 0

    @staticmethod
    def entry_bytes(columns: int) -> float:
        """With the room that lists have to grow, and that those which moved have left."""
        return 2 * (20 + 8 * columns * (1 + running.FIELDS / running.BLOCK))

    def find(self, owners: Array) -> tuple[Array, Array]:
        """Where their lists begin and end in the `pool`."""
        firsts, sizes, _ = self._lists[self._slots.find(owners)].T
        return np.ascontiguousarray(firsts), firsts + sizes

    def places(self, owners: Array) -> tuple[Array, Array]:
        """Of all their entries, and where each owner's begin among them."""
        return between(*self.find(owners))

    def change(self, parts: Sequence[Changes]) -> None:
        """A list is written again from the earliest time that changes."""
        if not len((changes := Changes.net(parts)).owners):
            return
        begins = np.flatnonzero(np.diff(changes.owners, prepend=-1))
        slots = self._slots.ensure(owners := changes.owners[begins])
        self._lists = _with_room(self._lists, self._slots.count + 1, len(self._lists))
        firsts, stops = self.find(owners)
        sizes = stops - firsts + np.add.reduceat(changes.counts, begins)
        self.count += int(changes.counts.sum())
        self.removed -= int(changes.counts[changes.counts < 0].sum())
        changed = running.search(self.pool.times, firsts, stops, np.nextafter(changes.entries.times[begins], -np.inf))
        changed = np.where(np.isneginf(changes.entries.times[begins]), firsts, changed)
        later, starts = between(changed, stops)
        if len(later):
            tails = Changes(np.repeat(owners, np.diff(starts)), self.pool.take(later), np.ones(len(later), np.int64))
            changes = Changes.net([changes, tails])
        if (changes.counts < 0).any():
            raise NoSuchEntry
        moved, new_firsts = self._make_room(slots, sizes, changed - firsts)
        changed += new_firsts - firsts
        listed = changes.entries.take(np.repeat(np.arange(len(changes.counts)), changes.counts))
        self._write(between(changed, new_firsts + sizes)[0], listed)
        self._lists[slots, 1], changed[moved] = sizes, new_firsts[moved]
        running.summarise(self.pool.values, new_firsts, changed, new_firsts + sizes, self.checkpoints)

    def _make_room(self, slots: Array, sizes: Array, kept: Array) -> tuple[Array, Array]:
        """Lists that outgrow their room move to the pool's end, with their first `kept` entries. Returns which did,
        and where all of them begin."""
        firsts = self._lists[slots, 0]
        moved = np.flatnonzero(sizes > self._lists[slots, 2])
        rooms, used = sizes[moved] + sizes[moved] // 2, self._used
        self._used += int(rooms.sum())
        self.pool = Entries(*(_with_room(part, self._used, used) for part in self.pool))
        blocks = [count // running.BLOCK + 1 for count in (self._used, used)]
        self.checkpoints = _with_room(self.checkpoints, *blocks)
        entries = self.pool.take(between(firsts[moved], firsts[moved] + kept[moved])[0])
        firsts[moved] = used + np.cumsum(rooms) - rooms
        self._write(between(firsts[moved], firsts[moved] + kept[moved])[0], entries)
        self._lists[slots[moved], 0], self._lists[slots[moved], 2] = firsts[moved], rooms
        return moved, firsts

    def _write(self, places: Array, entries: Entries) -> None:
        for part, new in zip(self.pool, entries, strict=True):
            part[places] = new


class NodeNumbers:
    """Numbers that last from graph to graph, by type and id."""

    def __init__(self) -> None:
        self._nodes: dict[str, KeyedColumns] = {}
        self._found: WeakKeyDictionary[Graph, dict[str, tuple[Array, Array]]] = WeakKeyDictionary()

    def of(self, graph: Graph, kind: str, nodes: Array) -> tuple[Array, Array]:
        """With the hashes of their ids. The node -1 gives -1."""
        if kind not in (found := self._found.setdefault(graph, {})):
            known = self._nodes.setdefault(kind, KeyedColumns({"hashes": np.empty(0, np.int64)}))
            ids, count = texts_of(ids_of(graph.node_sets[kind])), known.count
            numbers = known.ensure(ids.to_numpy(zero_copy_only=False))
            known["hashes"][count:] = hash_ids(ids.filter(numbers >= count))
            found[kind] = np.append(numbers, -1), np.append(known["hashes"][numbers], -1)
        return found[kind][0][nodes], found[kind][1][nodes]


class _Slots:
    """Numbers for int64 keys, from 1 on, in sorted runs that each have under half of the one before."""

    def __init__(self) -> None:
        self.count, self._runs = 0, list[tuple[Array, Array]]()

    def find(self, keys: Array) -> Array:
        """0 for a key that has none."""
        found = np.zeros(len(keys), np.int64)
        for own, slots in self._runs:
            places = np.minimum(own.searchsorted(keys), len(own) - 1)
            found = np.where(own[places] == keys, slots[places], found)
        return found

    def ensure(self, ascending: Array) -> Array:
        found = self.find(ascending)
        if len(keys := ascending[found == 0]):
            found[found == 0] = slots = np.arange(self.count + 1, self.count + 1 + len(keys))
            self.count += len(keys)
            while self._runs and len(self._runs[-1][0]) <= 2 * len(keys):
                keys, slots = map(np.append, self._runs.pop(), (keys, slots))
                keys, slots = keys[order := np.argsort(keys, kind="stable")], slots[order]
            self._runs.append((keys, slots))
        return found


def _with_room(array: Array, count: int, used: int) -> Array:
    if count <= len(array):
        return array
    larger = np.zeros((2 * count, *array.shape[1:]), array.dtype)  # Spare room is not resident until it is used.
    larger[:used] = array[:used]
    return larger
