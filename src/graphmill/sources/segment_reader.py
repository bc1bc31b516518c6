"""The store as a stream reads it: segment by segment, at a cost that follows what is asked for.

No answer depends on how the slices are divided among the segments, so compaction may run at any moment.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.store.manifest import StreamSegments, TableFormats, lineage_after
from graphmill.store.records import LATEST, Array, Records, distinct, join
from graphmill.store.row_tables import SOURCE
from graphmill.store.segments import Segment


class SegmentReader:
    def __init__(self, store: Path) -> None:
        self.store, self.since = store, 0
        self.segments: list[Segment] = []
        self.formats: TableFormats | None = None
        self.dated, self._lineage = False, ""
        # What was worked out from the rows so far, and can follow later ones. It is dropped if earlier rows change.
        self.derived: dict[str, Any] = {}

    def show(self, appended: StreamSegments, verify: bool = False) -> None:
        """Become that version of the store."""
        appends = [lineage_after(self._lineage, file) for file in appended.files[-1:]]
        if appended.lineage not in (self._lineage, *appends):
            self.derived = {}
        self._lineage = appended.lineage
        opened = {segment.file: segment for segment in self.segments}
        self.segments = [opened.get(file) or Segment.open(self.store, file, verify) for file in appended.files]
        self.since, self.formats, self.dated = appended.since, appended.formats, appended.dated

    @property
    def edges(self) -> int:
        live = [segment.records.live(self.since) for segment in self.segments]
        tables = (table for records in live for table in records.tables.values() if SOURCE in table.column_names)
        return sum(len(records.sources) for records in live) + sum(map(len, tables))

    def sample(self, rows: Literal["edges", "labels"], count: int, key: np.uint64, before: int) -> Records:
        """Uniformly and without replacement, among those of an earlier time than `before`."""
        times = (part.records.edge_times if rows == "edges" else part.records.label_times for part in self.segments)
        bounds = np.array([own.searchsorted([self.since, max(before, self.since)]) for own in times], np.int64)
        firsts, stops = bounds.reshape(-1, 2).T
        starts = np.concatenate([[0], np.cumsum(stops - firsts)])
        drawn = np.sort(shuffled_range(key, 0, min(count, int(starts[-1])), int(starts[-1])))
        groups = zip(
            self.segments, np.split(drawn, drawn.searchsorted(starts[1:-1])), firsts - starts[:-1], strict=False
        )
        return join([segment.records.select(**{rows: own + shift}) for segment, own, shift in groups if len(own)])

    def labels_of(self, ids: pa.Array, keys: Array) -> Array:
        """Each node's last label that has not expired, as text, or None."""
        return self.dated_labels(ids, keys)[0]

    def dated_labels(self, ids: pa.Array, keys: Array) -> tuple[Array, Array]:
        """The same, and their times."""
        labels, times = np.full(len(keys), None, object), np.zeros(len(keys), np.int64)
        for segment, found, nodes in self._find(ids, keys, "labels"):
            records, rows = segment.records, segment.label_rows[nodes]
            live = (rows >= 0) & (records.label_times[rows] >= self.since)
            labels[found[live]] = records.label_names.take(records.labels[rows[live]]).to_numpy(zero_copy_only=False)
            times[found[live]] = records.label_times[rows[live]]
        return labels, times

    @property
    def feature_width(self) -> int:
        return max((segment.records.features.shape[1] for segment in self.segments), default=0)

    def features_at(self, ids: pa.Array, keys: Array, times: Array) -> tuple[Array, Array]:
        """Each node's features as they were at its time, and the mask of those that had any."""
        features, filled = np.zeros((len(keys), self.feature_width), np.float32), np.zeros(len(keys), bool)
        for segment, found, nodes in self._find(ids, keys, "features"):
            records, rows = segment.records, segment.feature_rows[nodes]
            while len(rows):
                there = (rows >= 0) & (records.feature_nodes[rows] == nodes)
                known = there & (records.feature_times[rows] <= times[found])
                features[found[known]], filled[found[known]] = records.features[rows[known]], True
                found, nodes, rows = (column[there & ~known] for column in (found, nodes, rows - 1))
        return features, filled

    def sample_features(self, count: int) -> Array:
        """The present rows of at most `count` nodes: those with the least keys, which are random."""
        parts = [segment.records for segment in self.segments]
        firsts = [np.flatnonzero(segment.feature_rows >= 0)[:count] for segment in self.segments]
        ids, keys, _ = distinct(
            *zip(*((one.ids.take(own), one.keys[own]) for one, own in zip(parts, firsts, strict=True)), strict=True)
        )
        return self.features_at(ids[:count], keys[:count], np.full(min(count, len(keys)), LATEST))[0]

    def has_features(self, ids: pa.Array, keys: Array) -> Array:
        has = np.zeros(len(keys), bool)
        for segment, found, nodes in self._find(ids, keys, "features"):
            has[found] |= segment.feature_rows[nodes] >= 0
        return has

    def _find(self, ids: pa.Array, keys: Array, content: str) -> Iterator[tuple[Segment, Array, Array]]:
        """In each segment that has any `content`: which of the ids it has, and their numbers there."""
        for segment in self.segments:
            if len(getattr(segment.records, content)):
                nodes = segment.records.find(ids, keys)
                yield segment, np.flatnonzero(nodes >= 0), nodes[nodes >= 0]
