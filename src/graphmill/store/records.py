"""Edges, features and labels of some slices of a stream, with the ids that they name.

Records number their own nodes, so a slice is built and stored without a look at the graph before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from graphmill.store import row_tables
from graphmill.store.columns import Text
from graphmill.store.row_tables import LATEST as LATEST
from graphmill.store.row_tables import UNDATED as UNDATED

Array: TypeAlias = NDArray[Any]
Selection: TypeAlias = slice | Array

NONE, ALL = slice(0, 0), slice(None)
_EDGE_COLUMNS = ("sources", "targets", "relations", "weights", "edge_times")
_FEATURE_COLUMNS = ("feature_nodes", "features", "feature_times")
_LABEL_COLUMNS = ("label_nodes", "labels", "label_times")
NODE_COLUMNS = ("sources", "targets", "feature_nodes", "label_nodes")


def strings(values: Sequence[str] | Array = ()) -> pa.Array:
    return pa.array(values, pa.large_string())


def as_text(values: pa.Array) -> Text:
    _, offsets, utf8 = values.buffers()
    bounds = np.frombuffer(offsets, np.int64, values.offset + len(values) + 1)[values.offset :]
    return Text(bounds - bounds[0], np.frombuffer(utf8 or b"", np.uint8)[bounds[0] : bounds[-1]])


def hash_ids(ids: pa.Array) -> Array:
    """An id's key orders it in a segment and seeds its draws. Two ids with one key are still two ids."""
    digests = map(xxhash.xxh3_64_intdigest, ids.cast(pa.large_binary()).to_pylist())
    return np.fromiter(digests, np.uint64, len(ids)).view(np.int64)


def _no_rows(dtype: type, *shape: int) -> Callable[[], Array]:
    return partial(np.empty, (0, *shape), dtype)


@dataclass(frozen=True, eq=False)
class Records:
    """Rows are in the order of their arrival. Of a node's several features or labels, the last counts."""

    ids: pa.Array = field(default_factory=strings)  # [nodes]
    keys: Array = field(default_factory=_no_rows(np.int64))  # [nodes]

    sources: Array = field(default_factory=_no_rows(np.int32))  # [edges] places in `ids`
    targets: Array = field(default_factory=_no_rows(np.int32))
    relations: Array = field(default_factory=_no_rows(np.int32))  # places in `relation_names`
    weights: Array = field(default_factory=_no_rows(np.float32))
    edge_times: Array = field(default_factory=_no_rows(np.int64))  # ascending, in a segment
    relation_names: pa.Array = field(default_factory=strings)

    feature_nodes: Array = field(default_factory=_no_rows(np.int32))
    features: Array = field(default_factory=_no_rows(np.float32, 0))  # [len(feature_nodes), width]

    label_nodes: Array = field(default_factory=_no_rows(np.int32))
    labels: Array = field(default_factory=_no_rows(np.int32))  # places in `label_names`
    label_times: Array = field(default_factory=_no_rows(np.int64))
    label_names: pa.Array = field(default_factory=strings)

    feature_times: Array = field(default_factory=_no_rows(np.int64))

    tables: row_tables.RowTables = field(default_factory=dict)  # A stream has these, or all of the above.

    def __post_init__(self) -> None:
        if len(self.feature_times) != len(self.feature_nodes):
            object.__setattr__(self, "feature_times", np.broadcast_to(np.int64(UNDATED), len(self.feature_nodes)))

    def select(self, *, edges: Selection = NONE, features: Selection = NONE, labels: Selection = NONE) -> Records:
        """Some of the rows, still with all of the ids. `join` drops those that no row names."""
        groups = (_EDGE_COLUMNS, edges), (_FEATURE_COLUMNS, features), (_LABEL_COLUMNS, labels)
        return replace(self, **{name: getattr(self, name)[rows] for names, rows in groups for name in names})

    def live(self, since: int) -> Records:
        """Without what has expired. Features do not: a later edge may name their node."""
        edges, labels = (slice(times.searchsorted(since), None) for times in (self.edge_times, self.label_times))
        tables = {
            name: row_tables.between(table, since, LATEST) if row_tables.expires(name, table) else table
            for name, table in self.tables.items()
        }
        return replace(self.select(edges=edges, features=ALL, labels=labels), tables=tables)

    def before(self, stop: int) -> Records:
        if self.tables:
            return Records(tables=row_tables.each_table(self.tables, lambda t: row_tables.between(t, UNDATED, stop)))
        edges, labels = (slice(times.searchsorted(stop)) for times in (self.edge_times, self.label_times))
        return self.select(edges=edges, features=np.flatnonzero(self.feature_times < stop), labels=labels)

    def at(self, time: int) -> Records:
        rows = {"edge_times": self.sources, "label_times": self.labels, "feature_times": self.feature_nodes}
        times: dict[str, Any] = {name: np.full(len(own), time, np.int64) for name, own in rows.items()}
        return replace(self, **times)

    def within(self, start: int, stop: int) -> Records:
        """As a slice of those times, with its rows in order of time. A label without one sees all of the slice."""
        if self.tables:
            return Records(
                tables=row_tables.each_table(self.tables, lambda t: row_tables.arrived_within(t, start, stop))
            )
        edges, labels, features = (
            np.clip(times, start, stop - 1)
            for times in (
                self.edge_times,
                np.where(self.label_times == UNDATED, stop, self.label_times),
                self.feature_times,
            )
        )
        dated = replace(self, edge_times=edges, label_times=labels, feature_times=features)
        return dated.select(edges=_ascending(edges), features=ALL, labels=_ascending(labels))

    def mirrored(self) -> Records:
        """With each edge, unless it is a loop, in the other direction too."""
        back = self.select(edges=np.flatnonzero(self.sources != self.targets))
        return join([self, replace(back, sources=back.targets, targets=back.sources)])

    def find(self, ids: pa.Array, keys: Array, among: Array | None = None) -> Array:
        """Each id's node here, or -1; with `among`, only of those places. These records must have come from `join`."""
        nodes, sought = np.full(len(keys), -1, np.int32), np.arange(len(keys)) if among is None else among
        places = self.keys.searchsorted(keys[sought])
        while len(sought) and len(self.keys):
            near = (places < len(self.keys)) & (self.keys.take(places, mode="clip") == keys[sought])
            if not near.any():
                break
            sought, places = sought[near], places[near]
            same = same_text(self.ids.take(places), ids.take(sought))
            nodes[sought[same]] = places[same]
            sought, places = sought[~same], places[~same] + 1
        return nodes

    @property
    def row_bytes(self) -> int:
        own = sum(getattr(self, name).nbytes for name in (*_EDGE_COLUMNS, *_FEATURE_COLUMNS, *_LABEL_COLUMNS))
        return int(own + sum(table.nbytes for table in self.tables.values() if len(table)))

    @property
    def table_rows(self) -> int:
        return sum(map(len, self.tables.values()))


def join(parts: Sequence[Records], horizon: int = UNDATED) -> Records:
    """The rows of all `parts`, in order. Ids ascend by key and names by text, so how the rows were divided among the
    parts leaves no trace.

    Features are by node. Those that later ones replaced stay, for earlier examples and for rollbacks, unless that was
    by the time `horizon`.
    """
    if any(part.tables for part in parts):
        return Records(tables=row_tables.join_tables([part.tables for part in parts]))
    parts = [_without_unused_ids(part) for part in parts] or [Records()]
    ids, keys, numbers = distinct([part.ids for part in parts], [part.keys for part in parts])
    columns: dict[str, Any] = {
        name: np.concatenate([own[getattr(part, name)] for part, own in zip(parts, numbers, strict=True)])
        for name in NODE_COLUMNS
    }
    for name in "weights", "edge_times", "label_times":
        columns[name] = np.concatenate([getattr(part, name) for part in parts])
    for codes, names in ("relations", "relation_names"), ("labels", "label_names"):
        columns[codes], columns[names] = _join_codes([(getattr(part, codes), getattr(part, names)) for part in parts])
    features = np.concatenate([part.features for part in parts if len(part.features)] or [Records().features])
    times = np.concatenate([part.feature_times for part in parts])
    kept = _feature_history(columns["feature_nodes"], times, features, horizon)
    columns["feature_nodes"] = columns["feature_nodes"][kept]
    return Records(ids, keys, features=features[kept], feature_times=times[kept], **columns)


def _feature_history(nodes: Array, times: Array, features: Array, horizon: int) -> Array:
    """The rows that still tell something, by node and then by arrival."""
    rows = np.argsort(nodes, kind="stable")
    again = np.flatnonzero(np.diff(nodes[rows]) == 0)
    rows = np.delete(rows, again[times[rows[again + 1]] <= np.maximum(times[rows[again]], horizon)])
    again = np.flatnonzero(np.diff(nodes[rows]) == 0)
    return np.delete(rows, 1 + again[(features[rows[again]] == features[rows[again + 1]]).all(1)])


def _ascending(times: Array) -> Selection:
    return ALL if (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")


def distinct(ids: Sequence[pa.Array], keys: Sequence[Array]) -> tuple[pa.Array, Array, list[Array]]:
    """The different ids by ascending key, their keys, and for each list the place of each of its ids among them."""
    all_ids, all_keys = pa.concat_arrays([*ids, strings()]), np.concatenate([*keys, np.empty(0, np.int64)])
    order = np.argsort(all_keys, kind="stable")
    repeats, alike = _repeats(all_ids, all_keys, order)
    if not alike.all():  # Different ids share a key, and their repeats may alternate.
        order = pc.sort_indices(pa.table({"key": all_keys, "id": all_ids}), [("key", "ascending"), ("id", "ascending")])
        order = order.to_numpy().astype(np.int64)
        repeats, alike = _repeats(all_ids, all_keys, order)
    is_new = np.ones(len(order), bool)
    is_new[repeats[alike]] = False
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.cumsum(is_new) - 1
    first = order[is_new]
    return all_ids.take(first), all_keys[first], np.split(numbers, np.cumsum([*map(len, keys)], dtype=int)[:-1])


def last_rows(nodes: Array, count: int) -> Array:
    """For each of `count` nodes, its last place in `nodes`, or -1."""
    last = np.full(count, -1, np.int32)
    np.maximum.at(last, nodes, np.arange(len(nodes), dtype=np.int32))
    return last


def same_text(left: pa.Array, right: pa.Array) -> Array:
    same: Array = pc.equal(left, right).to_numpy(zero_copy_only=False)
    return same


def _repeats(ids: pa.Array, keys: Array, order: Array) -> tuple[Array, Array]:
    """The places in `order` whose key is that of the place before, and whether the id is too."""
    ordered = keys[order]
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    return repeats, same_text(ids.take(order[repeats]), ids.take(order[repeats - 1]))


def _without_unused_ids(records: Records) -> Records:
    columns = [getattr(records, name) for name in NODE_COLUMNS]
    used, places = _used(np.concatenate(columns), len(records.ids))
    renumbered = np.split(places, np.cumsum([*map(len, columns)])[:-1])
    changes: dict[str, Any] = dict(zip(NODE_COLUMNS, renumbered, strict=True))
    return replace(records, ids=records.ids.take(used), keys=records.keys[used], **changes)


def _used(numbers: Array, count: int) -> tuple[Array, Array]:
    """`np.unique` with the inverse. A few rows of a large segment must not cost a pass over its nodes."""
    if 16 * len(numbers) < count:
        return np.unique(numbers, return_inverse=True)
    is_used = np.zeros(count, bool)
    is_used[numbers] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[numbers]


def _join_codes(parts: Sequence[tuple[Array, pa.Array]]) -> tuple[Array, pa.Array]:
    used = [(*_used(codes, len(names)), names) for codes, names in parts]
    lists = [names.take(places) for places, _, names in used]
    joined = pc.unique(pa.concat_arrays(lists)).sort()
    codes = [pc.index_in(own, joined).to_numpy()[inverse] for own, (_, inverse, _) in zip(lists, used, strict=True)]
    return np.concatenate(codes).astype(np.int32, copy=False), joined
