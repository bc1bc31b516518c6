"""A stream's tables, read from its segments at a cost that follows what is asked for.

No answer depends on how the slices are divided among the segments.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import between
from graphmill.kernels.cpu.windows.running import search
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import TIME, Graph
from graphmill.store.manifest import SegmentFile, TableFormats
from graphmill.store.records import Records, hash_ids, strings
from graphmill.store.row_graph import LabelTimes, rows_as_graph
from graphmill.store.row_tables import (
    ARRIVAL,
    ID,
    KEY,
    KNOWN,
    LABELS_OF,
    LATEST,
    SOURCE,
    TARGET,
    UNDATED,
    expires,
    numbers,
    stacked,
    with_column,
)
from graphmill.store.segments import Segment

Chosen = dict[str, Array]  # by table: positions of rows, ascending

POSITION = "position"  # a column in a graph of chosen rows
_ODD = 0x2545F4914F6CDD1D
_BLANK = hash_ids(strings([""]))[0]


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

    def has_ids(self, name: str) -> bool:
        return any(ID in piece.table.column_names for piece in self._pieces.get(name, ())) or (
            LABELS_OF + name in self._pieces
        )

    def reads_as(self, other: SegmentRows) -> bool:
        """Whether the same row means the same in both."""
        mine, theirs = (
            replace(one, tables={name: replace(own, labels=None) for name, own in one.tables.items()})
            for one in (self.formats, other.formats)
        )
        return mine == theirs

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

    def latest(self, name: str, column: str, keys: Array, since: int, stop: int, count: int) -> Array:
        """Of the rows that `find` gives: those that arrived from `since` up to `stop`, and each key's last `count`
        before them, with all that arrived together with those."""
        found, wanted = [np.empty(0, np.int64)], np.full(len(keys), count)
        for piece in reversed(self._pieces.get(name, ())):
            arrivals = self._column(piece, ARRIVAL)
            first, last = np.clip(arrivals.searchsorted([since, stop]), piece.first, piece.last)
            if last == piece.first or (order := piece.orders.get(f"{name}/{KEY}{column}")) is None:
                continue
            if first == last:  # Only those that still want rows are looked for.
                keys, wanted = keys[wanted > 0], wanted[wanted > 0]
            values = self._column(piece, KEY + column)
            lows, highs = (values.searchsorted(keys, side, order) for side in ("left", "right"))
            lows, middles, highs = (
                search(order, lows, highs, np.full(len(keys), row - 1)) for row in (piece.first, first, last)
            )
            starts = np.maximum(lows, middles - wanted)
            wanted, some = wanted - (middles - starts), np.flatnonzero((lows < starts) & (starts < middles))
            together = arrivals.searchsorted(arrivals[order[starts[some]]])
            starts[some] = search(order, lows[some], starts[some], together - 1)
            found.append(np.sort(order[between(starts, highs)[0]]) - piece.first + piece.start)
        return np.concatenate(found[::-1])

    def labels(self, name: str, since: int) -> Chosen:
        """Those that became known at that time or later: on the table's rows, and apart."""
        bounds = np.array([max(since, UNDATED + 1)]), np.array([self.stop - 1])
        return {own: self._in_ranges(own, KNOWN, *bounds) for own in (name, LABELS_OF + name)}

    def labelled(self, name: str, since: int) -> Array:
        """Every copy of those labels' rows."""
        labels = self.labels(name, since)
        keys = _union(*(self.keys(own, ID, positions) for own, positions in labels.items()))
        return _union(labels[name], self.find(name, ID, keys))

    def count_labels(self, name: str, since: int = UNDATED) -> int:
        """Without those that have expired, which a segment has until it is merged."""
        total, bounds = 0, [max(since, UNDATED + 1), self.stop]
        for own in name, LABELS_OF + name:
            for piece in self._pieces.get(own, ()):
                if (order := piece.orders.get(f"{own}/{KNOWN}")) is not None:
                    expired = (known := self._column(piece, KNOWN))[: piece.first]
                    total += int(np.diff(known.searchsorted(bounds, sorter=order))[0])
                    total -= int(np.count_nonzero((bounds[0] <= expired) & (expired < bounds[1])))
        return total

    def known_since(self, name: str, stop: int, count: int) -> int:
        """The time from which the last `count` labels before `stop` became known."""
        times = [np.empty(0, np.int64)]
        for own in name, LABELS_OF + name:
            for piece in self._pieces.get(own, ()):
                if (order := piece.orders.get(f"{own}/{KNOWN}")) is not None:
                    last = int((known := self._column(piece, KNOWN)).searchsorted(stop, sorter=order))
                    rows = order[max(0, last - count - piece.first) : last]
                    times.append(known[rows[rows >= piece.first][-count:]])
        latest = np.sort(np.concatenate(times))
        return int(latest[-count]) if len(latest) >= count else UNDATED

    def column(self, name: str, column: str, positions: Array) -> Array:
        """One of numbers or times. Rows that lack it are passed over."""
        parts = [
            self._column(piece, column)[rows]
            for piece, rows in self._split(name, positions)
            if column in piece.table.column_names
        ]
        return np.concatenate(parts or [np.empty(0, np.int64)])

    def keys(self, name: str, column: str, positions: Array) -> Array:
        """The different hashes of their ids in that column. A blank is no id."""
        keys = _union(self.column(name, KEY + column, positions))
        return np.asarray(keys[(keys != UNDATED) & (keys != _BLANK)])

    def table(self, name: str, positions: Array | None = None) -> pa.Table | None:
        """By default all its rows. Even without any it has the table's columns; None if no row has ever come."""
        if name not in self._pieces:
            return None
        if positions is None or len(positions) == self.count(name):
            return stacked([one.table.slice(one.first, one.last - one.first) for one in self._pieces[name]])
        return stacked([piece.table.take(rows) for piece, rows in self._split(name, positions)])

    def closure(self, chosen: Chosen) -> Chosen:
        """With all that makes those rows what they are in the whole graph: their other copies, their labels that came
        apart, and the rows that they refer to, directly or not. Of labels, also their rows."""
        none = np.empty(0, np.int64)
        found = {prefix + name: none for name in self.formats.tables for prefix in ("", LABELS_OF)}
        waiting = [
            (name, chosen.get(name, none), self.keys(LABELS_OF + name, ID, chosen.get(LABELS_OF + name, none)))
            for name in self.formats.tables
        ]
        while waiting:
            name, positions, keys = waiting.pop()
            keys, apart = _union(keys, self.keys(name, ID, positions)), LABELS_OF + name
            labels, copies = self.find(apart, ID, keys), _union(positions, self.find(name, ID, keys))
            if self.formats.tables[name].kind == "edges" and len(copies) > len(positions):
                named = self.find(name, ID, self.keys(apart, ID, labels))  # Such a label is of the first with its id.
                copies = _union(self._same_edges(name, positions, copies), named)
            new = np.setdiff1d(copies, found[name], True)
            found[name], found[apart] = _union(found[name], new), _union(found[apart], labels)
            for column, parent in self.formats.tables[name].references.items() if len(new) else ():
                waiting += [(parent, none, self.keys(name, column, new))] if parent in found else []
        return found

    def descendants(self, name: str, keys: Array) -> Chosen:
        """The rows that refer to those with these hashes of ids, directly or not."""
        found, waiting = {child: np.empty(0, np.int64) for child in self.formats.tables}, [(name, keys)]
        while waiting:
            name, keys = waiting.pop()
            for child, format in self.formats.tables.items() if len(keys) else ():
                for column in (column for column, parent in format.references.items() if parent == name):
                    new = np.setdiff1d(self.find(child, column, keys), found[child], True)
                    found[child] = _union(found[child], new)
                    waiting.append((child, self.keys(child, ID, new)))
        return found

    def graph(self, chosen: Chosen | None = None, settled: int = UNDATED, **options: Any) -> Graph:
        """Of those rows' `closure`; by default, of all. A row that had a label before `settled` keeps that one, unless
        a file that was added gives another."""
        taken = dict.fromkeys(self._pieces) if chosen is None else self.closure(chosen)
        tables = {name: table for name, rows in taken.items() if (table := self.table(name, rows)) is not None}
        for name in () if chosen is None else tables.keys() & self.formats.tables.keys():
            tables[name] = with_column(tables[name], POSITION, np.asarray(taken[name]))
        until = options.pop("labels_until", self.stop)
        labels = LabelTimes(until, settled if self._added == LATEST else UNDATED, self._added)
        return rows_as_graph(tables, self.formats, labels=labels, **options)

    def _same_edges(self, name: str, positions: Array, among: Array) -> Array:
        """By their id, ends and time, since ids may start again in each file, or be those of orders or sessions."""
        marks = np.zeros(len(among), np.int64)
        for column in KEY + ID, KEY + SOURCE, KEY + TARGET, TIME:
            if len(values := self.column(name, column, among)) == len(among):
                marks = marks * _ODD + values.view(f"i{values.itemsize}")
        return np.asarray(among[np.isin(marks, marks[among.searchsorted(positions)])])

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
                bounds = values.searchsorted(lows, "left", order), values.searchsorted(highs, "right", order)
                rows = np.sort(order[between(*bounds)[0]])
                found.append(rows[slice(*rows.searchsorted([piece.first, piece.last]))] - piece.first + piece.start)
        return np.concatenate(found)


def together(*parts: Chosen) -> Chosen:
    names = sorted({name for part in parts for name in part})
    return {name: _union(*(part[name] for part in parts if name in part)) for name in names}


def _union(*parts: Array) -> Array:
    """By sorting, which is several times as fast as `np.unique`."""
    ascending = np.sort(np.concatenate(parts))
    return np.asarray(ascending[np.append(True, ascending[1:] != ascending[:-1])[: len(ascending)]])
