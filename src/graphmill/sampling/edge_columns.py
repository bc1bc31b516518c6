"""Edges' weights and times as the kernels take them, and the indexes that are kept for as long as their edge set."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import date, datetime, timezone
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.neighbors import indexes
from graphmill.kernels.cpu.neighbors.candidates import FIRST, NO_EXCLUSIONS, STOP, find_spans
from graphmill.sampling.checks import check_offsets, damaged, end_types, in_range
from graphmill.sampling.shards import held_rows
from graphmill.store import TIME, Categories, EdgeSet, Graph
from graphmill.support.errors import InputError, suggest

WEIGHTED_DEGREES = "\0weighted degrees"  # A node column that no user names, of a graph that lacks some of its edges.
ID_HASHES = "\0id hashes"  # Another, by which draws are keyed in place of the nodes' numbers.
_Index = TypeVar("_Index")
_LATEST = np.iinfo(np.int64).max
_indexes: WeakKeyDictionary[EdgeSet, dict[object, tuple[object, Any]]] = WeakKeyDictionary()
_building = threading.RLock()


def kept(edges: EdgeSet, name: object, column: object, build: Callable[[], _Index]) -> _Index:
    """`build()` once, and again if `column` is another array than it was."""
    with _building:
        known = _indexes.setdefault(edges, {})
        if name not in known or known[name][0] is not column:
            known[name] = column, build()
        return cast(_Index, known[name][1])


def edge_array(graph: Graph, edge_type: str, name: str) -> Array:
    edges = graph.edge_sets[edge_type]
    if name not in edges.columns:
        raise InputError(f"{graph.name}: {edge_type!r} has no edge column {name!r}. {suggest(name, edges.columns)}")
    column = edges.columns[name]
    array = column.codes if isinstance(column, Categories) else column
    if not isinstance(array, np.ndarray) or len(array) != len(edges.sources):
        raise InputError(f"{graph.name}: the edge column {name!r} is not an array with a row for each edge.")
    return array


def edge_weights(graph: Graph, edge_type: str, name: str) -> Array:
    """float32 [edges], each finite and at least zero."""
    column = edge_array(graph, edge_type, name)

    def check() -> Array:
        if column.ndim != 1 or column.dtype.kind not in "biuf":
            raise InputError(f"{graph.name}: the edge column {name!r} cannot be a weight. Give a number for each edge.")
        with np.errstate(over="ignore"):
            weights = np.ascontiguousarray(column, np.float32)
        if not (weights.min(initial=0) >= 0 and np.isfinite(weights.max(initial=0))):
            at = int(np.argmin((weights >= 0) & np.isfinite(weights)))
            raise InputError(
                f"{graph.name}: edge {at} of {edge_type!r} has the {name} {column[at]}. "
                "A weight is a finite number of at least 0."
            )
        return weights

    return kept(graph.edge_sets[edge_type], ("weights", name), column, check)


def weighted_degrees(graph: Graph, edge_type: str, name: str) -> Array:
    """float32 [targets]: the sum of each one's incoming weights."""
    edges = graph.edge_sets[edge_type]
    if (given := graph.node_sets[end_types(graph, edges)[1]].columns.get(WEIGHTED_DEGREES)) is not None:
        return np.asarray(given)
    weights = edge_weights(graph, edge_type, name)

    def build() -> Array:
        check_offsets(graph, edges)
        return row_sums(edges.offsets, weights).astype(np.float32)

    return kept(edges, ("degrees", name), weights, build)


def row_sums(offsets: Array, values: Array) -> Array:
    sums, filled = np.zeros(len(offsets) - 1), offsets[1:] > offsets[:-1]
    sums[filled] = np.add.reduceat(values, offsets[:-1][filled], dtype=np.float64)
    return sums


def alias_tables(graph: Graph, edge_type: str, name: str) -> indexes.AliasTables:
    edges, weights = graph.edge_sets[edge_type], edge_weights(graph, edge_type, name)

    def build() -> indexes.AliasTables:
        check_offsets(graph, edges)
        return indexes.alias_tables(edges.offsets, weights)

    return kept(edges, ("alias", name), weights, build)


def sources_ascend(graph: Graph, edges: EdgeSet) -> bool:
    """Whether each node's edges are sorted by source, as an import leaves them."""

    def check() -> bool:
        check_offsets(graph, edges)
        return indexes.ascends_in_rows(edges.offsets, edges.sources)

    return kept(edges, "ascending", edges.sources, check)


def time_column(graph: Graph, edge_type: str) -> Array | None:
    """The edges' own times; or else those of the source type's nodes; or None, for edges that are always there."""
    edges = graph.edge_sets[edge_type]
    nodes = graph.node_sets[end_types(graph, edges)[0]]
    column = edge_array(graph, edge_type, TIME) if TIME in edges.columns else nodes.columns.get(TIME)
    if column is None:
        return None
    rows = len(edges.sources) if TIME in edges.columns else nodes.count
    if not isinstance(column, np.ndarray) or column.shape != (rows,) or column.dtype.kind not in "iufM":
        raise InputError(
            f"{graph.name}: the times of {edge_type!r} are not one number or date each. Import them again."
        )
    return column


def time_order(graph: Graph, edge_type: str, column: Array) -> indexes.TimeOrder:
    edges = graph.edge_sets[edge_type]

    def build() -> indexes.TimeOrder:
        check_offsets(graph, edges)
        times = _ranks(plain_times(column))
        if column.dtype.kind in "fM":  # An edge whose time is not known may be from the future.
            times = np.where(np.isnan(column), _LATEST, times) if np.isnan(column).any() else times
        if TIME not in edges.columns:
            if not in_range(edges.sources, len(times)):
                raise damaged(graph, "an edge comes from a node that does not exist")
            times = times[edges.sources]
        return indexes.order_by_time(edges.offsets, times)

    return kept(edges, "by time", column, build)


def degrees_before(graph: Graph, edge_type: str, nodes: Array, limits: Array, weight: str | None = None) -> Array:
    """For each node, the number or the summed weight of its edges before its limit, which `time_limits` made."""
    edges, column = graph.edge_sets[edge_type], time_column(graph, edge_type)
    assert column is not None
    rows = frozen(held_rows(graph, end_types(graph, edges)[1], nodes).astype(np.int64))
    by_time = time_order(graph, edge_type, column)
    unrestricted = frozen(edges.offsets), len(edges.sources), by_time, indexes.NO_TABLES, NO_EXCLUSIONS
    spans, _ = find_spans(*unrestricted, rows, frozen(limits), 0, False)
    if weight is None:
        return np.asarray(spans[:, STOP] - spans[:, FIRST])
    weights = edge_weights(graph, edge_type, weight)

    def running_sums() -> Array:
        firsts = np.repeat(edges.offsets[:-1], np.diff(edges.offsets))
        by_place = weights[firsts + by_time.order] if len(by_time.order) else weights
        return np.append(0, np.cumsum(by_place, dtype=np.float64))

    sums = kept(edges, ("running sums", weight), weights, running_sums)
    return np.asarray(sums[spans[:, STOP]] - sums[spans[:, FIRST]])


def plain_times(times: Array) -> Array:
    """int64 or float64. Dates become microseconds."""
    if times.dtype.kind == "M":
        return np.ascontiguousarray(times, "datetime64[us]").view(np.int64)
    return np.ascontiguousarray(times, np.float64 if times.dtype.kind == "f" else np.int64)


def as_times(times: ArrayLike) -> Array:
    """Python's and pandas' dates become NumPy's, in UTC."""
    array = np.asarray(times)
    if array.dtype.kind != "O" or array.ndim != 1 or not all(isinstance(time, date) for time in array):
        return array

    def in_utc(time: date) -> date | None:
        if time != time:  # pandas' NaT
            return None
        zoned = isinstance(time, datetime) and time.tzinfo
        return time.astimezone(timezone.utc).replace(tzinfo=None) if zoned else time  # type: ignore[attr-defined]

    return np.array([in_utc(time) for time in array], "datetime64[us]")


def check_dated(graph: Graph) -> None:
    """For seeds with dates. As microseconds, they would come after all of a graph's plain numbers."""
    for name in graph.edge_sets:
        if (column := time_column(graph, name)) is not None and column.dtype.kind != "M":
            raise InputError(
                f"{graph.name}: the times of {name!r} are numbers, and the seeds' are dates. Give numbers of that unit."
            )


def seed_times(times: ArrayLike, count: int) -> Array:
    array = as_times(times)
    if array.shape != (count,) or array.dtype.kind not in "iufM":
        raise InputError(
            f"times must be a number or a date for each of {count:,} seeds, not {array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind in "fM" and np.isnan(array).any():
        raise InputError(f"seed {int(np.isnan(array).argmax())} has no time. Give each seed one.")
    return plain_times(array).copy()


def time_limits(column: Array, times: Array, strict: bool) -> Array:
    """For each of `times`, the int64 that the times in `time_order` of the edges before it stay below."""
    if column.dtype.kind == "f":
        return _ranks(times.astype(np.float64)) + (not strict)
    if times.dtype.kind == "f":
        whole = np.ceil(times) if strict else np.floor(times)
        times = whole.clip(-(2.0**63), np.nextafter(2.0**63, 0)).astype(np.int64)
    return times if strict else np.minimum(times, _LATEST - 1) + 1


def _ranks(times: Array) -> Array:
    """int64 that ascend as the times do."""
    if times.dtype.kind != "f":
        return times
    bits = times.view(np.int64)
    return np.where(bits < 0, -(bits & _LATEST), bits)
