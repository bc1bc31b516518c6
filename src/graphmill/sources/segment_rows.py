"""A stream's tables, read from its segments at a cost that follows what is asked for.

No answer depends on how the slices are divided among the segments.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import Graph
from graphmill.store.manifest import SegmentFile, TableFormats
from graphmill.store.records import Records
from graphmill.store.row_graph import LabelTimes, rows_as_graph
from graphmill.store.row_tables import ARRIVAL, ID, KEY, KNOWN, LABELS_OF, LATEST, UNDATED, expires, numbers, stacked
from graphmill.store.segments import Segment

Chosen = dict[str, Array]  # by table: positions of rows, ascending


class _Piece(NamedTuple):
    table: pa.Table
    orders: Mapping[str, Array]
    first: int  # of its rows that count
    last: int
    start: int  # the position of that first one


class SegmentRows:
    """The rows that arrived before `stop`. A row's position is its number among those of its table."""

    def __init__(self, segments: list[Segment], formats: TableFormats, since: int, stop: int) -> None:
        self._segments, self.formats, self.since, self.stop = segments, formats, since, stop
        self._added = LATEST  # when the rows of a file arrive
        self._pieces: dict[str, list[_Piece]] = {}
        self._columns: dict[tuple[int, str], Array] = {}
        for segment in segments:
            for name, table in segment.records.tables.items():
                bounds = since if expires(name, table) else UNDATED, stop
                first, last = numbers(table, ARRIVAL).searchsorted(bounds).tolist()
                piece = _Piece(table, segment.orders, first, max(first, last), self.count(name))
                self._pieces.setdefault(name, []).append(piece)

    @classmethod
    def of(cls, history: SegmentReader, stop: int = LATEST) -> SegmentRows:
        return cls(history.segments, history.formats or TableFormats(), history.since, stop)

    def until(self, stop: int) -> SegmentRows:
        return SegmentRows(self._segments, self.formats, self.since, stop)

    def followed_by(self, records: Records, formats: TableFormats) -> SegmentRows:
        """With rows that the stream does not have, which arrive at `stop`."""
        own = [segment.before(self.stop) for segment in self._segments]
        added = Segment.in_memory(SegmentFile("", 0, ""), records.within(self.stop, self.stop + 1))
        rows = SegmentRows([*own, added], formats, self.since, self.stop + 1)
        rows._added = self.stop
        return rows

    def count(self, name: str) -> int:
        return sum(piece.last - piece.first for piece in self._pieces.get(name, ()))

    def arrived(self, name: str, since: int) -> Array:
        """The positions of those that came at that time or later."""
        earlier = (
            np.clip(self._column(piece, ARRIVAL).searchsorted(since), piece.first, piece.last) - piece.first
            for piece in self._pieces.get(name, ())
        )
        return np.arange(sum(earlier), self.count(name))

    def find(self, name: str, column: str, keys: Array) -> Array:
        """The rows whose id in that column has one of these hashes, which are different."""
        return self._in_ranges(name, KEY + column, keys, keys)

    def labelled(self, name: str, since: int) -> Array:
        """Every copy of the rows whose label became known at that time or later, in whichever table it came."""
        bounds = np.array([max(since, UNDATED + 1)]), np.array([self.stop - 1])
        apart = self.column(LABELS_OF + name, KEY + ID, self._in_ranges(LABELS_OF + name, KNOWN, *bounds))
        own = self._in_ranges(name, KNOWN, *bounds)
        return np.union1d(own, self.find(name, ID, np.union1d(apart, self.column(name, KEY + ID, own))))

    def count_labels(self, name: str, since: int = UNDATED) -> int:
        total, bounds = 0, [max(since, UNDATED + 1), self.stop]
        for own in name, LABELS_OF + name:
            for piece in self._pieces.get(own, ()):
                if (order := piece.orders.get(f"{own}/{KNOWN}")) is not None:
                    total += int(np.diff(self._column(piece, KNOWN).searchsorted(bounds, sorter=order))[0])
        return total

    def known_since(self, name: str, stop: int, count: int) -> int:
        """The time from which the last `count` labels before `stop` became known."""
        times = [np.empty(0, np.int64)]
        for own in name, LABELS_OF + name:
            for piece in self._pieces.get(own, ()):
                if (order := piece.orders.get(f"{own}/{KNOWN}")) is not None:
                    last = int((known := self._column(piece, KNOWN)).searchsorted(stop, sorter=order))
                    times.append(known[order[max(0, last - count) : last]])
        latest = np.sort(np.concatenate(times))
        return int(latest[-count]) if len(latest) >= count else UNDATED

    def column(self, name: str, column: str, positions: Array) -> Array:
        """One of the int64 columns. Rows that lack it are passed over."""
        parts = (
            self._column(piece, column)[rows]
            for piece, rows in self._split(name, positions)
            if column in piece.table.column_names
        )
        return np.concatenate([np.empty(0, np.int64), *parts])

    def keys(self, name: str, column: str, positions: Array) -> Array:
        """The different hashes of their ids in that column."""
        keys = np.sort(self.column(name, KEY + column, positions))
        return np.asarray(keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]])

    def table(self, name: str, positions: Array | None = None) -> pa.Table | None:
        """By default all its rows. Even without any it has the table's columns; None if no row has ever come."""
        if name not in self._pieces:
            return None
        if positions is None or len(positions) == self.count(name):
            return stacked([one.table.slice(one.first, one.last - one.first) for one in self._pieces[name]])
        return stacked([piece.table.take(rows) for piece, rows in self._split(name, positions)])

    def with_parents(self, chosen: Chosen) -> Chosen:
        """With all the rows that they refer to, directly or not."""
        chosen, waiting = dict(chosen), list(chosen.items())
        while waiting:
            name, positions = waiting.pop()
            for column, parent in self.formats.tables[name].references.items() if len(positions) else ():
                if parent in self._pieces:
                    before = chosen.get(parent, positions[:0])
                    new = np.setdiff1d(self.find(parent, ID, self.keys(name, column, positions)), before, True)
                    chosen[parent] = np.sort(np.append(before, new))
                    waiting.append((parent, new))
        return chosen

    def graph(self, chosen: Chosen | None = None, settled: int = UNDATED, **options: Any) -> Graph:
        """Of those rows, with their labels and the rows that they refer to; by default, of all. A row that had a label
        before `settled` keeps that one, unless a file that was added gives another."""
        names = [*self.formats.tables, *(LABELS_OF + name for name in self.formats.tables)]
        taken: dict[str, Array | None] = dict.fromkeys(names)
        if chosen is not None:
            chosen = self.with_parents(chosen)
            for name in self.formats.tables:
                taken[name] = own = chosen.get(name, np.empty(0, np.int64))
                if (apart := LABELS_OF + name) in self._pieces and self.formats.tables[name].kind != "nodes":
                    taken[apart] = self.find(apart, ID, self.keys(name, ID, own))
        tables = {name: table for name, rows in taken.items() if (table := self.table(name, rows)) is not None}
        until = options.pop("labels_until", self.stop)
        labels = LabelTimes(until, settled if self._added == LATEST else UNDATED, self._added)
        return rows_as_graph(tables, self.formats, labels=labels, **options)

    def _column(self, piece: _Piece, column: str) -> Array:
        if (key := (id(piece.table), column)) not in self._columns:
            self._columns[key] = numbers(piece.table, column)
        return self._columns[key]

    def _split(self, name: str, positions: Array) -> Iterator[tuple[_Piece, Array]]:
        for piece in self._pieces.get(name, ()):
            own = positions[slice(*positions.searchsorted([piece.start, piece.start + piece.last - piece.first]))]
            yield piece, own - piece.start + piece.first

    def _in_ranges(self, name: str, column: str, lows: Array, highs: Array) -> Array:
        found = [np.empty(0, np.int64)]
        for piece in self._pieces.get(name, ()):
            if (order := piece.orders.get(f"{name}/{column}")) is not None:
                values = self._column(piece, column)
                firsts = values.searchsorted(lows, "left", order)
                sizes = values.searchsorted(highs, "right", order) - firsts
                rows = np.sort(order[np.arange(sizes.sum()) + np.repeat(firsts - np.cumsum(sizes) + sizes, sizes)])
                found.append(rows[slice(*rows.searchsorted([piece.first, piece.last]))] - piece.first + piece.start)
        return np.concatenate(found)
