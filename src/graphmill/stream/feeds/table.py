"""Slices that are replayed from one table with a time column. The table may grow between starts."""

from __future__ import annotations

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from graphmill.store.records import Array, Records, join
from graphmill.store.row_tables import ARRIVAL, numbers
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.feeds import gaps
from graphmill.stream.feeds.arrivals import HISTORY, Arrival, Rewind, Waiting
from graphmill.stream.feeds.growing import new_rows, prefix_of, row_hashes, table_hashes, until_written
from graphmill.stream.feeds.reading import SliceReader
from graphmill.stream.feeds.remote import Location
from graphmill.stream.ledger import Cursor, FilePrefix
from graphmill.support.errors import InputError

log = logging.getLogger("graphmill")


def replay(
    config: Config, location: Location, reader: SliceReader, nodes: Records | None, cursor: Cursor, until: int | None
) -> Iterator[Arrival | Rewind | Waiting]:
    """It ends with the table, or after a `Rewind`. A slice without rows is missing. `nodes` come at their own times."""
    edges = Records()
    if not config.by_table:  # Otherwise it is among the `nodes`.
        yield from until_written(location, config.settle, location.poll(config.poll))
        with location.local([""]) as [path]:
            edges = reader.read_edges(path, timed=True)
    if not (len(edges.sources) or (nodes and nodes.tables)):
        raise InputError(f"{location.url}: has no rows. Give a table of edges with their times, or a folder of slices.")
    table, interval = _Table(config, location.url, edges, nodes), config.interval
    if rewind := gaps.rewind_for(config, cursor, table.indices, until):
        yield rewind
        return
    first = cursor.index + 1 if cursor.index is not None else config.start if table.history is None else table.history
    late, left_out = table.late_rows(cursor)
    for at, index in enumerate(table.indices):
        if first is not None and index < first:
            continue
        if until is not None and index > until:
            break
        later, substantial = table.indices[at + 1 : at + gaps.LEAP], table.is_substantial(at)
        if index != table.history and (reason := gaps.why_it_waits(config, cursor, index, later, until, substantial)):
            log.warning(gaps.notice(config, location.url, index, reason))
            break
        missing = 0 if cursor.index is None else index - cursor.index - 1
        if missing and cursor.index is not None:
            ends = dict.fromkeys(interval.label(at) for at in (cursor.index + 1, index - 1))
            log.info(f"{location.url}: has no rows for {' to '.join(ends)}")
        cursor = reader.noted_in(table.taken(gaps.advance(config, cursor, index)))
        parts = [cut.of(cut.rows(index)) for cut in table.cuts]
        arrival = Arrival(
            index, HISTORY if index == table.history else interval.label(index), cursor, join(late + parts)
        )
        arrival.examples, arrival.late_examples = _count(parts), _count(late)
        arrival.missing, arrival.left_out, late, left_out = missing, left_out, [], []
        yield arrival


def _count(parts: list[Records]) -> int:
    """The tables' rows."""
    if any(part.tables for part in parts):
        return sum(part.table_rows for part in parts)
    return sum(len(part.sources) for part in parts) + len(join([part for part in parts if not len(part.sources)]).ids)


class _Cut:
    """One kind of row, by slice."""

    def __init__(self, records: Records, kind: str, numbers: Array, hashes: Array) -> None:
        self._records, self.kind, self._order = records, kind, np.argsort(numbers, kind="stable")
        self.numbers, self.hashes = numbers[self._order], hashes

    def rows(self, index: int) -> Array:
        return self._order[slice(*self.numbers.searchsorted([index, index + 1]))]

    def of(self, rows: Array) -> Records:
        if self._records.tables:
            return Records(tables={self.kind: self._records.tables[self.kind].take(rows)})
        return self._records.select(**{self.kind: rows})


class _Table:
    def __init__(self, config: Config, url: str, edges: Records, nodes: Records | None) -> None:
        self._config, self._url = config, url
        self.history = config.start - 1 if config.start is not None and config.data.history == EARLIER else None
        groups = [(edges, "edges", edges.edge_times, row_hashes(edges))]
        if nodes and nodes.tables:
            groups = [(nodes, name, numbers(own, ARRIVAL), table_hashes(own)) for name, own in nodes.tables.items()]
        elif nodes:
            groups += [(nodes, "features", nodes.feature_times, row_hashes(nodes)[nodes.feature_nodes])]
            groups += [(nodes, "labels", nodes.label_times, row_hashes(nodes)[nodes.label_nodes])]
        least = gaps.EVER if self.history is None else self.history
        self.cuts = [
            _Cut(records, kind, np.maximum(config.interval.indices(times), least), hashes)
            for records, kind, times, hashes in groups
        ]
        indices, self._sizes = np.unique(np.concatenate([cut.numbers for cut in self.cuts]), return_counts=True)
        self.indices: list[int] = indices.tolist()
        self._usual, self._prefixes = np.median(self._sizes), dict[int, dict[str, FilePrefix]]()

    def is_substantial(self, at: int) -> bool:
        return bool(self._sizes[at] > 1 and 2 * self._sizes[at] >= self._usual)

    def taken(self, cursor: Cursor) -> Cursor:
        """With all rows up to its slice counted as read."""
        assert cursor.index is not None
        first, recent = self._window(cursor)
        self._prefixes = {
            index: self._prefixes.get(index) or {cut.kind: prefix_of(cut.hashes[cut.rows(index)]) for cut in self.cuts}
            for index in recent
        }
        skipped = cursor.skipped or []
        for index in recent:
            skipped = gaps.without(skipped, index) if gaps.was_skipped(cursor, index) else skipped
        return replace(cursor, prefixes=self._prefixes, skipped=skipped, older_rows=(first, self._rows_before(first)))

    def late_rows(self, cursor: Cursor) -> tuple[list[Records], list[str]]:
        """What the table has gained in the slices that are done: the rows to learn, and why any others are not."""
        if cursor.index is None or cursor.older_rows is None:
            return [], []
        (first, older), late, left_out = cursor.older_rows, [], []
        for index in self.indices[bisect_left(self.indices, first) : bisect_right(self.indices, cursor.index)]:
            for cut in self.cuts:
                rows = cut.rows(index)
                new = new_rows(cut.hashes[rows], cursor.prefixes.get(index, {}).get(cut.kind))
                if new is None:
                    label = self._config.interval.label(index)
                    left_out.append(
                        f"its {cut.kind} of {label} were rewritten after they were learned, and are not read again"
                    )
                elif len(new):
                    late.append(cut.of(rows[new]))
        if (count := self._rows_before(first) - older) > 0:
            left_out.append(f"{count:,} new rows came over {self._config.late:,} slices late, and are not learned")
        left_out = [f"{self._url}: {why}. Add rows at the end, within `data.late`." for why in left_out]
        for message in left_out:
            log.warning(message)
        if late:
            log.warning(f"{self._url}: {_count(late):,} rows came late, and are learned with the next slice")
        return late, left_out

    def _window(self, cursor: Cursor) -> tuple[int, list[int]]:
        """The first slice whose late rows would still be learned, and those from there on that are done."""
        assert cursor.index is not None
        start = self._config.start if self.history is None else self.history
        first = max(cursor.index + 1 - self._config.late, gaps.EVER if start is None else start)
        return first, self.indices[bisect_left(self.indices, first) : bisect_right(self.indices, cursor.index)]

    def _rows_before(self, index: int) -> int:
        start = gaps.EVER if self._config.start is None or self.history is not None else self._config.start
        return sum(int(np.diff(cut.numbers.searchsorted([start, index]))[0]) for cut in self.cuts)
