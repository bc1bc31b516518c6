"""Slices that are replayed from one table with a time column."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np

from graphmill.store.records import Array, Records, join
from graphmill.stream.clock import SECOND, Interval
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.ledger import Cursor
from graphmill.stream.sources.arrivals import HISTORY, Arrival
from graphmill.stream.sources.nodes import TimedNodes
from graphmill.stream.sources.reading import Reader
from graphmill.stream.sources.remote import Location
from graphmill.support.errors import InputError

_FIRST_TIME, _LAST_TIME = (int(np.datetime64(year, "us").view(np.int64)) for year in ("1000", "9999"))

log = logging.getLogger("graphmill")


def replay(
    config: Config, location: Location, reader: Reader, nodes: TimedNodes | None, cursor: Cursor, until: int | None
) -> Iterator[Arrival]:
    """It ends with the table. A slice without rows is missing. `nodes` come at their own times."""
    interval = config.interval
    with location.local([""]) as [path]:
        edges, times = reader.read_edges(path, timed=True)
    assert times is not None
    if not len(times):
        raise InputError(f"{location.url}: has no rows. Give a table of edges with their times, or a folder of slices.")
    groups = [(edges, "edges", _slice_numbers(times, interval, location.url))]
    if nodes and nodes.times is not None:
        own = _slice_numbers(nodes.times, interval, str(config.data.nodes))
        groups += [(nodes.records, "features", own[nodes.records.feature_nodes])]
        groups += [(nodes.records, "labels", own[nodes.records.label_nodes])]
    history = config.start - 1 if config.start is not None and config.data.history == EARLIER else None
    cuts = [_Cut(records, rows, numbers, history) for records, rows, numbers in groups]
    first = cursor.index + 1 if cursor.index is not None else config.start if history is None else history
    for index in np.unique(np.concatenate([cut.numbers for cut in cuts])).tolist():
        if (first is not None and index < first) or (until is not None and index > until):
            continue
        parts = [cut.of(index) for cut in cuts]
        missing = 0 if cursor.index is None else index - cursor.index - 1
        if missing and cursor.index is not None:
            ends = dict.fromkeys(interval.label(at) for at in (cursor.index + 1, index - 1))
            log.info(f"{location.url}: has no rows for {' to '.join(ends)}")
        cursor = Cursor(index, index if cursor.first is None else cursor.first, {}, reader.schema, reader.headings)
        examples = len(parts[0].sources) + (len(join(parts[1:]).ids) if nodes else 0)
        label = HISTORY if index == history else interval.label(index)
        yield Arrival(index, label, cursor, join(parts), examples, missing=missing)


class _Cut:
    """One kind of row, by slice."""

    def __init__(self, records: Records, rows: str, numbers: Array, least: int | None) -> None:
        numbers = numbers if least is None else np.maximum(numbers, least)
        self._records, self._rows, self._order = records, rows, np.argsort(numbers, kind="stable")
        self.numbers = numbers[self._order]

    def of(self, index: int) -> Records:
        start, stop = self.numbers.searchsorted([index, index + 1])
        return self._records.select(**{self._rows: self._order[start:stop]})


def _slice_numbers(times: Array, interval: Interval, where: str) -> Array:
    if times.dtype.kind == "M":
        if not interval.dated:
            raise InputError(f"{where}: its times are dates, and the interval is a bare number. Give it a unit: 1d.")
        moments = times.astype("datetime64[us]").view(np.int64)
    elif np.abs(times.astype(np.float64)).max(initial=0) >= 2.0**62:
        raise InputError(f"{where}: has a time of {np.abs(times).max():g}, which is too large. Check the column.")
    else:
        moments = _as_dates(times, interval, where) if interval.dated else np.floor(times).astype(np.int64)
    if interval.dated and len(moments) and not _FIRST_TIME <= moments.min() <= moments.max() <= _LAST_TIME:
        raise InputError(f"{where}: has a time outside the years 1000 to 9999. Check the column of times.")
    return interval.indices(moments)


def _as_dates(numbers: Array, interval: Interval, where: str) -> Array:
    """Numbers are digits of dates, such as 2014 or 20141101, if all can be; else a count since 1970."""
    different, places = np.unique(numbers, return_inverse=True)
    if (different == np.floor(different)).all() and len(different):
        digits = {len(str(int(different[end]))) for end in (0, -1)}
        if digits <= {4, 6, 8, 12, 14} and len(digits) == 1 and 10 <= int(str(int(different[0]))[:2]) <= 29:
            spans = [interval.span(str(int(number))) for number in different]
            if all(spans):
                return np.array([span.start for span in spans if span], np.int64)[places]
    largest = float(different.max(initial=0))
    if largest < 1e8:  # before 1973, as seconds
        raise InputError(
            f"{where}: its times, such as {largest:g}, are neither dates nor seconds since 1970. "
            "If they are plain numbers, give the interval as one, without a unit."
        )
    scale = next(scale for scale in (SECOND, 1000, 1, 0.001) if largest * scale < 1e17 or scale < 1)
    if scale < 1:
        return (numbers // 1000).astype(np.int64)
    return np.floor(numbers * scale).astype(np.int64) if numbers.dtype.kind == "f" else numbers * int(scale)
