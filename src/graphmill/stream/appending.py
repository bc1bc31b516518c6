"""The next version of a stream's store: a slice is appended, old edges expire, and segments are merged."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash
from msgspec.structs import replace as changed

from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import EDGE, NODE
from graphmill.store.manifest import EdgeType, Manifest, SegmentFile, StreamSegments, lineage_after, write_manifest
from graphmill.store.records import ALL, UNDATED, Array, Records, join
from graphmill.store.segments import Segment, write_segment

_FEWEST_MERGED = 4
_SMALLEST_BYTES = 1 << 16  # Any smaller segment counts as this large, so that tiny ones do not pile up.
_LARGEST_BYTES = 1 << 28  # of a merge's result. It bounds the memory that a merge takes.
_MOST_UNMERGED = 24  # slices that may be appended during one merge, before the trainer waits for it


def append(
    store: Path, appended: StreamSegments, records: Records, since: int | None
) -> tuple[StreamSegments, str | None]:
    """The store with one more slice, and the name of its segment. No manifest names that yet."""
    appended = appended if since is None else changed(appended, since=max(since, appended.since))
    if not (len(records.ids) or records.tables):
        return appended, None
    file = _write(store, records)
    return changed(appended, files=(*appended.files, file), lineage=lineage_after(appended.lineage, file)), file.name


def truncated(store: Path, appended: StreamSegments, stop: int) -> StreamSegments:
    """The store without what came at the time `stop` or later. Only the segments that hold both are written again."""
    files = []
    for file in appended.files:
        records = Segment.open(store, file).records
        kept = records.before(stop)
        all_later = len(records.sources) + len(records.labels) and not len(kept.sources) + len(kept.labels)
        if all_later and appended.since == UNDATED:  # Then so are any features that have no time.
            kept = kept.select(features=np.flatnonzero(kept.feature_times != UNDATED))
        if kept.row_bytes:
            files.append(file if kept.row_bytes == records.row_bytes else _write(store, join([kept])))
    if tuple(files) == appended.files:
        return appended
    lineage = xxhash.xxh3_128_hexdigest(f"{appended.lineage} before {stop}".encode())
    return changed(appended, files=tuple(files), lineage=lineage)


def show_to_readers(store: Path, appended: StreamSegments) -> None:
    write_manifest(store, Manifest([NODE], {EDGE: EdgeType(NODE, NODE, appended.undirected)}, [], {}, appended))


def with_catalogue(records: Records, catalogue: Records, history: SegmentReader) -> Records:
    """With the catalogue's rows for the nodes that the store does not know yet. The slice's own rows prevail."""
    nodes = catalogue.find(records.ids, records.keys)
    unlabelled = np.equal(history.labels_of(records.ids, records.keys), None)  # type: ignore[call-overload]
    new = nodes[(nodes >= 0) & unlabelled & ~history.has_features(records.ids, records.keys)]
    features, labels = (_rows_of(new, own) for own in (catalogue.feature_nodes, catalogue.label_nodes))
    return join([catalogue.select(features=features, labels=labels), records])


def as_catalogue(records: Records) -> Records:
    """With its labels in the order of its nodes, as its features are, so that both can be searched."""
    joined = join([records])
    return joined.select(features=ALL, labels=np.argsort(joined.label_nodes))


class Compactor:
    """Merges on a thread of its own, so that no slice waits for work that is as large as the graph."""

    def __init__(self, store: Path) -> None:
        self._store, self._pool = store, ThreadPoolExecutor(1, "graphmill-compact")
        self._merged: list[SegmentFile] = []
        self._job: Future[SegmentFile] | None = None
        self._files_at_start = 0

    def start(self, history: SegmentReader, horizon: int = UNDATED) -> None:
        """No example and no rollback looks further back than `horizon`."""
        if self._job is None and (chosen := plan_merge(history.segments, history.since)):
            parts = [segment.records.live(history.since) for segment in chosen]
            self._merged, self._files_at_start = [segment.file for segment in chosen], len(history.segments)
            self._job = self._pool.submit(lambda: _write(self._store, join(parts, horizon)))

    def apply(self, appended: StreamSegments, history: SegmentReader, wait: bool = False) -> StreamSegments:
        """The store with a merge that has finished, and without segments in which everything has expired."""
        files = list(appended.files)
        if self._job and (wait or self._job.done() or len(files) > self._files_at_start + _MOST_UNMERGED):
            first = files.index(self._merged[0])
            files[first : first + len(self._merged)] = [self._job.result()]
            self._job, self._merged = None, []
        spent = {part.file for part in history.segments if not part.records.live(appended.since).row_bytes}
        return changed(appended, files=tuple(file for file in files if file not in spent or file in self._merged))

    def cancel(self) -> None:
        """For when the store is about to become another than the one that is being merged."""
        job, self._job, self._merged = self._job, None, []
        if job:
            (self._store / job.result().name).unlink()

    def close(self) -> None:
        self._pool.shutdown()


def plan_merge(segments: Sequence[Segment], since: int) -> Sequence[Segment]:
    """Neighbours that together are thrice their largest, so that a row is rewritten only a logarithmic number of
    times; or else one that has mostly expired."""
    live = [segment.records.live(since).row_bytes for segment in segments]
    sizes = [max(size, _SMALLEST_BYTES) for size in live]
    for first in range(len(sizes)):
        count = int(np.cumsum(sizes[first:]).searchsorted(_LARGEST_BYTES, "right"))
        if count >= _FEWEST_MERGED and sum(sizes[first : first + count]) >= 3 * max(sizes[first : first + count]):
            return segments[first : first + count]
    stale = (part for part, size in zip(segments, live, strict=True) if 0 < 2 * size < part.records.row_bytes)
    return [part for part in stale if part.records.live(since).row_bytes <= _LARGEST_BYTES][:1]


def _write(store: Path, records: Records) -> SegmentFile:
    return write_segment(store / f"segment-{secrets.token_hex(6)}.safetensors", records)


def _rows_of(nodes: Array, ascending: Array) -> Array:
    rows = ascending.searchsorted(nodes)
    return rows[ascending.take(rows, mode="clip") == nodes] if len(ascending) else rows[:0]
