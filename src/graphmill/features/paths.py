"""Following a path of references from some rows to lists of others, each in order of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill.features.spec import EVERY, Step
from graphmill.features.tables import SOURCE, TARGET, EdgeTable, Table, Tables
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import expand, ranges, time_order


class Lists(NamedTuple):
    """List i has the places `starts[i]` to `starts[i + 1]`. A row's time is the latest on the way to it."""

    table: Table
    starts: Array  # [lists + 1]
    rows: Array  # [places]
    times: Array  # [places]

    def kept(self, mask: Array) -> Lists:
        if mask.all():
            return self
        places = np.flatnonzero(mask)
        return Lists(self.table, places.searchsorted(self.starts), self.rows[places], self.times[places])


def split_path(path: Sequence[Step]) -> tuple[Sequence[Step], Sequence[Step]]:
    """The steps that lead to one row, and those from the first that leads to many."""
    first = next((at for at, step in enumerate(path) if step.down), len(path))
    return path[:first], path[first:]


def ascend(tables: Tables, table: Table, rows: Array, now: Array, steps: Sequence[Step]) -> tuple[Table, Array]:
    """The rows that these refer to, with -1 for one that is missing or was not there at the time `now`."""
    for step in steps:
        there, reached = np.flatnonzero(rows >= 0), np.full(len(rows), -1)
        reached[there] = 0 if step.reference == EVERY else table.referred(step.reference, rows[there])
        table = table if step.reference == EVERY else tables[table.references[step.reference]]
        rows = reached if step.reference == EVERY else visible(table, reached, now)
    return table, rows


def visible(table: Table, rows: Array, now: Array) -> Array:
    if table.raw_times is None or not table.count:
        return rows
    return np.where(table.times(np.maximum(rows, 0)) <= now, rows, -1)


def descend(tables: Tables, parents: Array, keys: Array | None, steps: Sequence[Step], clock: str | None) -> Lists:
    """A list for each of `parents`, which ascend. With `keys`, each pair of parent and key is there once."""
    lists = _first_step(tables, parents, keys, steps[0])
    for step in steps[1:]:
        if step.down:
            table, rows, starts = _children(tables[step.table], step, lists.rows)
            times = np.maximum(np.repeat(lists.times, np.diff(starts)), _arrival(tables, table, step, rows))
            lists = Lists(table, starts[lists.starts], rows, times)
        else:
            table = tables[lists.table.references[step.reference]]
            lists = lists._replace(table=table, rows=lists.table.referred(step.reference, lists.rows))
            lists = lists.kept(lists.rows >= 0)
            if table.raw_times is not None:
                lists = lists._replace(times=np.maximum(lists.times, table.times(lists.rows)))
    if clock is not None:
        dates = lists.table.column(clock, "date").read(lists.rows)
        lists = lists._replace(times=np.maximum(lists.times, dates)).kept(~np.isnan(dates))
    order = time_order(lists.starts, lists.times)
    return lists if order is None else lists._replace(rows=lists.rows[order], times=lists.times[order])


def referring(table: Table, step: Step) -> tuple[Array, Array | None]:
    if step.reference == EVERY:
        return np.array([0, table.count]), table.as_arrived
    return table.referring(step.reference)


def _children(table: Table, step: Step, parents: Array) -> tuple[Table, Array, Array]:
    offsets, index = referring(table, step)
    places, starts = expand(offsets, parents)
    return table, places if index is None else table.take(index, places).astype(np.int64), starts


def _arrival(tables: Tables, table: Table, step: Step, rows: Array) -> Array:
    """An edge is no earlier than the node at its far end."""
    times = table.times(rows)
    if isinstance(table, EdgeTable):
        for far in {SOURCE, TARGET} - {step.reference}:
            if (nodes := tables[table.references[far]]).raw_times is not None:
                times = np.maximum(times, nodes.times(table.referred(far, rows)))
    return times


def _first_step(tables: Tables, parents: Array, keys: Array | None, step: Step) -> Lists:
    if keys is None or step.same is None:
        table, rows, starts = _children(tables[step.table], step, parents)
        return Lists(table, starts, rows, _arrival(tables, table, step, rows))
    if step.linked:
        return _to_common_neighbors(tables, parents, keys, step, step.same[0])
    distinct, numbers = np.unique(parents, return_inverse=True)
    table, rows, starts = _children(tables[step.table], step, distinct)
    size = tables[table.references[step.same[0]]].count + 1
    found = np.repeat(np.arange(len(distinct)), np.diff(starts)) * size + table.referred(step.same[0], rows) + 1
    order, wanted = np.argsort(found, kind="stable"), numbers * size + keys + 1
    first, stop = (found[order].searchsorted(wanted, side) for side in ("left", "right"))
    starts = np.concatenate([[0], np.cumsum(stop - first)])
    rows = rows[order[ranges(first, starts)]]
    return Lists(table, starts, rows, _arrival(tables, table, step, rows))


def _to_common_neighbors(tables: Tables, parents: Array, keys: Array, step: Step, far: str) -> Lists:
    """A row counts from when its far end was first linked to the key too."""
    table, distinct = tables[step.table], np.unique(keys)
    size, links, since = tables[table.references[far]].count + 1, [np.array([2**62])], [np.array([np.inf])]
    for own, other in (far, step.reference), (step.reference, far):
        _, rows, starts = _children(table, side := Step(step.table, own, ""), distinct)
        links.append(np.repeat(distinct, np.diff(starts)) * size + table.referred(other, rows) + 1)
        since.append(_arrival(tables, table, side, rows))
    pairs, times = np.concatenate(links), np.concatenate(since)
    order = np.lexsort((times, pairs))
    _, rows, starts = _children(table, step, parents)
    ends = table.referred(far, rows)
    wanted = np.repeat(keys, np.diff(starts)) * size + ends + 1
    first = order[pairs[order].searchsorted(wanted)]
    lists = Lists(table, starts, rows, times[first]).kept((pairs[first] == wanted) & (ends >= 0))
    return lists._replace(times=np.maximum(lists.times, _arrival(tables, table, step, lists.rows)))


def list_sizes(tables: Tables, parents: Array, steps: Sequence[Step]) -> Array:
    """About how many places each parent's list takes on the way: the first step's exactly, and then on average."""
    offsets, _ = referring(tables[steps[0].table], steps[0])
    sizes = (offsets[parents + 1] - offsets[parents]).astype(np.float64)
    for step in steps[1:]:
        if step.down:
            table = tables[step.table]
            sizes *= max(1.0, table.count / max(1, tables[table.references[step.reference]].count))
    return np.asarray(sizes)
