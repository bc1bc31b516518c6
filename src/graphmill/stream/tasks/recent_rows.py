"""The rows that a temporal network samples for some examples: hop by hop, each node's latest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.segment_rows import POSITION, Chosen, SegmentRows, together
from graphmill.store import TIME, Graph
from graphmill.store.records import hash_ids
from graphmill.store.row_columns import texts_of
from graphmill.store.row_tables import ARRIVAL, ID

_PERIODS = 8
_FOR_MISPLACED_ROWS = 4


def reads_latest(settings: GnnSettings) -> bool:
    """Whether a network reads no more than these rows and its `RunningHistories`."""
    is_plain = settings.encode_columns and settings.learn_rows == "none" and not settings.reads_degrees
    return is_plain and settings.temporal == "recent" and not settings.type_fanout and -1 not in settings.fanout


def recent_rows(
    rows: SegmentRows, graph: Graph, subject: Subject, examples: ExampleRows, fanout: Sequence[int]
) -> Chosen:
    """`graph` is of chosen rows, and has the examples."""
    assert examples.times is not None
    times = np.floor(np.minimum(examples.times * rows.formats.ticks, rows.stop - 1)).astype(np.int64)
    parts, known = [], _identities(graph, subject)
    for some in _periods(times):
        own, until = known.take(examples.rows[some]), int(times[some].max())
        if pa.types.is_integer(own.type):
            positions, keys = np.unique(np.asarray(own)), np.empty(0, np.int64)
        else:
            positions = rows.find(subject.name, ID, keys := np.unique(hash_ids(own)))
        if subject.strict:  # What came with a late example may be earlier than it.
            until = int(rows.column(subject.name, ARRIVAL, positions).max(initial=until))
        frontier = together({subject.name: keys}, _named(rows, {subject.name: positions}))
        for hop in range(len(fanout)):
            found = _hop(rows, frontier, int(times[some].min()), until + 1, max(fanout[: len(fanout) - hop]))
            parts.append(found)
            frontier = _named(rows, found) if hop + 1 < len(fanout) else {}
    return together(*parts)


def same_rows(graph: Graph, other: Graph, subject: Subject, rows: Array, among: Array) -> Array:
    """For the subject's `rows` in one graph of chosen rows, their places `among` those of another."""
    return np.asarray(pc.index_in(_identities(graph, subject).take(rows), _identities(other, subject).take(among)))


def _identities(graph: Graph, subject: Subject) -> pa.Array:
    if subject.kind == "edge":
        return pa.array(graph.edge_sets[subject.name].columns[POSITION])
    nodes = graph.node_sets[subject.name]
    return pa.array(nodes.columns[POSITION]) if nodes.ids is None else texts_of(nodes.ids)


def _periods(times: Array) -> list[Array]:
    """The examples, divided at the longest gaps. All that a node does within a period is read."""
    gaps = np.diff(times[order := np.argsort(times, kind="stable")])
    longest = np.argsort(-gaps, kind="stable")[: _PERIODS - 1]
    return np.split(order, np.sort(longest[gaps[longest] > gaps.sum() / (8 * _PERIODS)]) + 1)


def _named(rows: SegmentRows, found: Chosen) -> dict[str, Array]:
    """By node type, the hashes of those rows' ids and of the ids that they refer to."""
    parts = []
    for name, positions in found.items():
        if (format := rows.formats.tables.get(name)) is not None:
            named = format.references | ({} if format.kind == "edges" else {ID: name})
            parts += [{kind: rows.keys(name, column, positions)} for column, kind in named.items()]
    return together(*parts)


def _hop(rows: SegmentRows, frontier: dict[str, Array], since: int, stop: int, count: int) -> Chosen:
    parts = []
    for name, format in rows.formats.tables.items():
        if format.kind == "rows" and name in frontier:  # Their references lead on.
            parts.append({name: rows.find(name, ID, frontier[name])})
        for column, kind in ((column, kind) for column, kind in format.references.items() if kind in frontier):
            if not format.timed:
                parts.append({name: rows.find(name, column, frontier[kind])})
                continue
            parts.append({name: (found := rows.latest(name, column, frontier[kind], since, stop, count))})
            # Rows are found by their arrival and sampled by their time, so one that came late or early is misplaced.
            if len(wider := rows.keys(name, column, found[_came_out_of_time(rows, name, found)])):
                parts.append({name: rows.latest(name, column, wider, since, stop, _FOR_MISPLACED_ROWS * count)})
    return together(*parts)


def _came_out_of_time(rows: SegmentRows, name: str, positions: Array) -> Array:
    if len(times := rows.column(name, TIME, positions)) < len(positions):
        return np.zeros(len(positions), bool)
    return np.asarray(np.abs(as_floats(times) * rows.formats.ticks - rows.column(name, ARRIVAL, positions)) > 1)
