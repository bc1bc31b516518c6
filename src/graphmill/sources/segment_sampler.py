"""Sampling neighbours straight from the store's segments.

A node is looked up by its id when a sample first reaches it, and from then on has a number here. So the cost follows
what is sampled, and the ordinary blocks and layers serve.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.segments.draws import copy_features, degrees_before, draw_edges, live_ranges
from graphmill.sampling import Block, Neighborhoods
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import EDGE, NODE, EdgeSet, Graph, NodeSet
from graphmill.store.records import UNDATED, distinct, strings

_MOST_BYTES = 1 << 30  # Past this the numbering starts anew, at the next batch.


class SegmentSample(NamedTuple):
    """A batch with a numbering of its own, in which a node appears once for each time at which it is seen."""

    blocks: list[Block]
    features: Array
    numbers: Array | None  # each row's node in the sampler; None where the rows are the sampler's own
    isolated: Array | None = None  # [seeds]: whether it has edges, but had none at its time


class SegmentSampler:
    _ids: Array
    _unspelled: list[tuple[int, pa.Array]]

    def __init__(self, reader: SegmentReader, width: int, scale: Callable[[Array, Array], object]) -> None:
        """`width` is that of the features. `scale` changes them in place, once, given which nodes have any."""
        self._reader = reader
        self._segments, self._since, self._width, self.scale = reader.segments, reader.since, width, scale
        self._forget()

    @property
    def ids(self) -> Array:
        """As Python's strings, which are made only for a model that has a table."""
        for first, ids in self._unspelled:
            self._ids = _with_room(self._ids, first + len(ids))
            self._ids[first : first + len(ids)] = ids.to_numpy(zero_copy_only=False)
        self._unspelled.clear()
        return self._ids[: self.count]

    @property
    def features(self) -> Array:
        return self._columns["features"][: self.count]

    def input_ids(self, sample: SegmentSample) -> Array:
        sources = sample.blocks[0].host.sources
        return np.asarray(self.ids[sources if sample.numbers is None else sample.numbers[sources]])

    def blocks(self, ids: pa.Array, keys: Array, fanout: Sequence[int], seed: int, step: int) -> list[Block]:
        """The input layer's first. The seeds need not be in the store, nor different."""
        if self.count * (4 * self._width + 100) > _MOST_BYTES:
            self._forget()
        targets, blocks = self._number_seeds(ids, keys), list[Block]()
        for hop, count in enumerate(reversed(fanout)):
            targets = blocks[0].host.sources if blocks else targets
            degrees = self._columns["degrees"][targets]
            offsets, neighbors = self._draw(targets, degrees, count, derive_key(seed, step, hop, 0))
            outline = _outline(self._columns["offsets"][: self.count + 1])
            blocks.insert(0, Block(Neighborhoods(outline, targets, offsets, neighbors)))
        return blocks

    def sample(
        self, ids: pa.Array, keys: Array, times: Array | None, fanout: Sequence[int], seed: int, step: int
    ) -> SegmentSample:
        """Each seed, and all that it reaches, has the edges and the features that it had at its time."""
        if times is None or not len(times):
            return SegmentSample(self.blocks(ids, keys, fanout, seed, step), self.features, None)
        if self.count * (4 * self._width + 100) > _MOST_BYTES:
            self._forget()
        (moments, tags), seeds = np.unique(times, return_inverse=True), self._number_seeds(ids, keys)
        stops = [segment.records.edge_times.searchsorted(moments, "right") for segment in self._segments]
        pairs, degrees = np.empty(0, np.int64), np.empty((0, len(stops)), np.int32)  # node * moments + moment

        def rows_of(numbers: Array, tags: Array) -> Array:
            nonlocal pairs, degrees
            known = len(pairs)  # They keep their rows: Arrow numbers values as they first appear.
            coded = pa.array(np.concatenate([pairs, numbers * np.int64(len(moments)) + tags])).dictionary_encode()
            pairs = coded.dictionary.to_numpy()
            new, own = np.divmod(pairs[known:], len(moments))
            degrees = np.concatenate([degrees, self._degrees_at(new, own, stops)])
            return np.array(coded.indices.to_numpy()[known:])

        targets, blocks = rows_of(seeds, tags), list[Block]()
        isolated = ~degrees[targets].any(1) & self._columns["degrees"][seeds].any(1)
        for hop, count in enumerate(reversed(fanout)):
            targets = blocks[0].host.sources if blocks else targets
            numbers, tags = np.divmod(pairs[targets], len(moments))
            offsets, drawn = self._draw(numbers, degrees[targets], count, derive_key(seed, step, hop, 0))
            neighbors = rows_of(drawn, np.repeat(tags, np.diff(offsets)))
            outline = _outline(np.concatenate([[0], np.cumsum(degrees.sum(1, np.int64))]))
            blocks.insert(0, Block(Neighborhoods(outline, targets, offsets, neighbors)))
        numbers, tags = np.divmod(pairs, len(moments))
        return SegmentSample(blocks, self._features_at(numbers, moments[tags]), numbers, np.asarray(isolated))

    def _degrees_at(self, numbers: Array, tags: Array, stops: list[Array]) -> Array:
        """[nodes, segments]. `stops` has for each segment and tag the first edge that is too late."""
        firsts, degrees = (self._columns[name].take(numbers, 0).T.copy() for name in ("firsts", "degrees"))
        for at, segment in enumerate(self._segments):
            if stops[at][0] < len(segment.order):
                degrees_before(frozen(segment.order), firsts[at], degrees[at], stops[at][tags])
        return degrees.T

    def _features_at(self, numbers: Array, times: Array) -> Array:
        features = self._columns["features"].take(numbers, 0)
        if len(stale := np.flatnonzero(self._columns["changed"][numbers] > times)):
            own = numbers[stale]
            earlier, filled = self._reader.features_at(strings(self.ids[own]), self._columns["keys"][own], times[stale])
            self.scale(earlier, filled)
            features[stale] = earlier
        return features

    def _forget(self) -> None:
        count = len(self._segments)
        self.count, self._seeds = 0, dict[str, int]()
        # For each segment's node, its number plus one. Pages that stay zero are never resident.
        self._numbers = [np.zeros(len(segment.records.keys), np.int32) for segment in self._segments]
        self._ids, self._unspelled = np.empty(0, object), []
        room = min(sum(map(len, self._numbers)), _MOST_BYTES // (4 * self._width + 100))  # resident as it is used
        self._columns: dict[str, Array] = {
            "keys": np.empty(room, np.int64),
            "firsts": np.empty((room, count), np.int32),
            "degrees": np.empty((room, count), np.int32),
            "features": np.empty((room, self._width), np.float32),
            "changed": np.empty(room, np.int64),  # when the features last did
            "offsets": np.zeros(room + 1, np.int64),  # the sums of the degrees
        }

    def _number_seeds(self, ids: pa.Array, keys: Array) -> Array:
        names = ids.to_pylist()
        if new := [at for at, name in enumerate(names) if name not in self._seeds]:
            ids, keys, _ = distinct([ids.take(new)], [keys[new]])
            self._seeds.update(zip(ids.to_pylist(), self._number(ids, keys).tolist(), strict=True))
        return np.array([self._seeds[name] for name in names], np.int32)

    def _number(self, ids: pa.Array, keys: Array) -> Array:
        """For different ids, of which those without a number get one."""
        found = [segment.records.find(ids, keys) for segment in self._segments]
        numbers = np.full(len(keys), -1, np.int32)
        for own, nodes in zip(self._numbers, found, strict=True):
            numbers[nodes >= 0] = own[nodes[nodes >= 0]] - 1
        new = np.flatnonzero(numbers < 0)
        numbers[new] = self._add(ids.take(new), keys[new], [nodes[new] for nodes in found])
        return numbers

    def _add(self, ids: pa.Array, keys: Array, found: list[Array]) -> Array:
        """`found` has each segment's node for each id, or -1."""
        rows = slice(self.count, self.count + len(keys))
        columns = self._columns = {name: _with_room(column, rows.stop + 1) for name, column in self._columns.items()}
        numbers, features = np.arange(rows.start, rows.stop), columns["features"][rows]
        filled, changed = np.zeros(len(keys), bool), columns["changed"][rows]
        changed[:] = UNDATED
        firsts, degrees = np.empty((2, len(found), len(keys)), np.int32)
        for at, (segment, nodes) in enumerate(zip(self._segments, found, strict=True)):
            present, expired = np.flatnonzero(nodes >= 0), int(segment.records.edge_times.searchsorted(self._since))
            self._numbers[at][nodes[present]] = numbers[present] + 1
            live_ranges(frozen(segment.offsets), frozen(segment.order), nodes, expired, firsts[at], degrees[at])
            if self._width and len(segment.records.features):
                copy_features(frozen(segment.records.features), frozen(segment.feature_rows), nodes, features, filled)
                own = segment.feature_rows[nodes[present]]
                changed[present[own >= 0]] = segment.records.feature_times[own[own >= 0]]
        features[~filled] = 0
        self.scale(features, filled)
        self._unspelled.append((rows.start, ids))
        columns["keys"][rows], columns["firsts"][rows], columns["degrees"][rows] = keys, firsts.T, degrees.T
        columns["offsets"][1:][rows] = columns["offsets"][rows.start] + np.cumsum(degrees.sum(0, np.int64))
        self.count = rows.stop
        return numbers

    def _draw(self, targets: Array, degrees: Array, fanout: int, key: np.uint64) -> tuple[Array, Array]:
        firsts, names = (self._columns[name][targets] for name in ("firsts", "keys"))
        counts = degrees.sum(1, np.int64)
        offsets = np.concatenate([[0], np.cumsum(counts if fanout < 0 else np.minimum(counts, fanout))])
        segments, places = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int64)
        draw_edges(firsts, degrees, names, offsets, key, segments, places)
        edges = [np.flatnonzero(segments == at) for at in range(len(self._segments))]
        nodes = [part.records.sources[part.order[places[own]]] for part, own in zip(self._segments, edges, strict=True)]
        new = [_different(own[numbers[own] == 0]) for own, numbers in zip(nodes, self._numbers, strict=True)]
        if any(map(len, new)):
            self._add_reached(new)
        neighbors = np.empty(len(places), np.int32)
        for own, sources, numbers in zip(edges, nodes, self._numbers, strict=True):
            neighbors[own] = numbers[sources] - 1
        return offsets, neighbors

    def _add_reached(self, new: list[Array]) -> None:
        """Number each segment's `new` nodes. An id is searched for only in the segments that did not reach it."""
        records = [segment.records for segment in self._segments]
        parts = [(part.ids.take(own), part.keys[own]) for part, own in zip(records, new, strict=True)]
        ids, keys, places = distinct(*zip(*parts, strict=True))
        found = []
        for part, own, at in zip(records, new, places, strict=True):
            found.append(nodes := np.full(len(keys), -1, np.int32))
            nodes[at] = own
            sought = np.flatnonzero(nodes < 0)
            nodes[sought] = part.find(ids, keys, sought)[sought]
        self._add(ids, keys, found)


def _outline(offsets: Array) -> Graph:
    """Nodes with their degrees, by which some layers normalise. It has no edges."""
    edges = EdgeSet(offsets, np.broadcast_to(np.int32(0), offsets[-1:]))
    return Graph({NODE: NodeSet(len(offsets) - 1)}, {EDGE: edges})


def _with_room(column: Array, count: int) -> Array:
    if len(column) >= count:
        return column
    larger = np.empty((2 * count, *column.shape[1:]), column.dtype)
    larger[: len(column)] = column
    return larger


def _different(nodes: Array) -> Array:
    """`np.unique`, without the hash table that makes it several times slower in NumPy 2.3."""
    nodes = np.sort(nodes)
    return np.asarray(nodes[np.diff(nodes, prepend=-1) != 0])
