"""Graph features from lists that are kept as rows arrive, so that an example costs the same after any history.

The lists are a materialised view of the plan's paths. A change is given as two small graphs with the rows that it
touches, before and after. What the paths find in both cancels, and the rest goes out of the lists or into them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from graphmill.features.computing import GraphFeatures, Questions, Windows, program_of
from graphmill.features.paths import Lists, descend, list_sizes, referring, split_path
from graphmill.features.running_lists import Changes, Entries, NodeNumbers, RunningLists
from graphmill.features.spec import EVERY, FeaturePlan, Group, Step, Value
from graphmill.features.tables import LABELLED, LABELS, Table, Tables
from graphmill.features.values import Projections, RowValues
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows import running
from graphmill.sources.durations import DAY

_PIECE_PLACES = 1 << 19


class _View(NamedTuple):
    """The lists of all the groups that go down the same way."""

    steps: tuple[Step, ...]
    clock: str | None = None
    far: str | None = None  # A reference of the first step's rows, which gives the entries their ends.
    by_pair: bool = False  # There is a list for each owner and end.

    @classmethod
    def of(cls, group: Group) -> _View:
        first = (downs := split_path(group.path)[1])[0]
        steps = tuple(Step(step.table, step.reference, "", step.down) for step in downs)
        return cls(steps, group.clock, first.same and first.same[0], bool(first.same) and not first.linked)

    def links(self) -> tuple[_View, _View]:
        """For common neighbours: a node's own rows, in either direction."""
        table, own, far = self.steps[0].table, self.steps[0].reference, str(self.far)
        return _View((Step(table, far, "", True),), far=own), _View((Step(table, own, "", True),), far=far)


class RunningAggregates:
    """Of one plan."""

    def __init__(self, plan: FeaturePlan, projections: Projections) -> None:
        self.plan, self.projections = plan, projections
        self.columns: dict[_View, list[Value]] = {}
        self._nested: set[_View] = set()  # Their entries' ends are the rows that the path leads to.
        for group in _list_groups(plan.groups):
            own = self.columns.setdefault(view := _View.of(group), [])
            own += [one for one in dict.fromkeys(map(_bare, group.values)) if one not in own]
            self._nested |= {view} if group.inner else set()
            for links in view.links() if _is_linked(group) else ():
                self.columns.setdefault(links, [])
        self.lists = {view: RunningLists(len(values)) for view, values in self.columns.items()}
        self.numbers = NodeNumbers()

    @property
    def reads_neighbors_labels(self) -> bool:
        """Then a label changes the lists of all that refer to its row."""
        return any(last.table == LABELS and not up.down for view in self.lists for up, last in pairwise(view.steps))

    @property
    def is_mostly_removed(self) -> bool:
        """The room of entries and nodes that went is not used again."""
        return sum(own.removed - own.count for own in self.lists.values()) > 0

    def expected_bytes(self, counts: dict[str, int]) -> float:
        """From the tables' rows."""
        return sum(
            max(counts.get(step.table, 0) for step in view.steps if step.down) * RunningLists.entry_bytes(len(values))
            for view, values in self.columns.items()
        )

    def change(self, before: Tables | None, after: Tables) -> None:
        """Both have their known labels. Every path through a row that differs is whole in each."""
        for view, lists in self.lists.items():
            if before is None:
                for piece in self._entries(view, after, 1):
                    lists.change([piece])
            elif parts := [*self._entries(view, after, 1), *self._entries(view, before, -1)]:
                lists.change(parts)

    def owners(self, tables: Tables, step: Step, parents: Array) -> Array:
        """The lasting numbers of the rows that a step goes down from."""
        if step.reference == EVERY:
            return parents
        return self.numbers.of(tables.graph, tables[step.table].references[step.reference], parents)[0]

    def _entries(self, view: _View, tables: Tables, count: int) -> Iterator[Changes]:
        """Whole lists at a time."""
        first, numbered, readers = view.steps[0], partial(self.numbers.of, tables.graph), dict[object, object]()
        table, unit = tables[first.table], DAY if self.plan.dated else 1.0
        parents = np.flatnonzero(np.diff(referring(table, first)[0]))
        work = np.cumsum(list_sizes(tables, parents, view.steps)) // _PIECE_PLACES
        for some in np.split(parents, np.flatnonzero(np.diff(work)) + 1) if len(parents) else ():
            lists = descend(tables, some, None, view.steps, view.clock)
            # Nodes that only edges name are no rows of the whole table, and a small graph may lack them.
            lists = lists.kept(np.isfinite(lists.times) if first.reference == EVERY else lists.times < np.inf)
            if not len(lists.rows):
                continue
            owners = np.repeat(self.owners(tables, first, some), np.diff(lists.starts))
            ends = hashes = np.full(len(owners), -1)
            if view.far:
                rows = lists.table.referred(LABELLED, lists.rows) if lists.table.name == LABELS else lists.rows
                ends, hashes = numbered(table.references[view.far], table.referred(view.far, rows))
            elif view in self._nested:
                ends, hashes = numbered(lists.table.name, lists.rows)
            cells = RowValues(lists.table, lists.rows, self.projections, unit, readers)
            values = np.empty((len(owners), len(self.columns[view])))
            for at, value in enumerate(self.columns[view]):
                values[:, at] = cells.read(value)
            entries = Entries.of(lists.times, ends, hashes, values)
            if view.by_pair:
                owners, entries = (owners << 32 | ends)[ends >= 0], entries.take(np.flatnonzero(ends >= 0))
            yield Changes(owners, entries, np.full(len(owners), count))


class RunningFeatures(GraphFeatures):
    """Those of `GraphFeatures` on the whole graph, from `tables` that have only the examples and what they refer to."""

    def __init__(self, aggregates: RunningAggregates, tables: Tables) -> None:
        super().__init__(aggregates.plan, aggregates.projections, tables)
        self._aggregates = aggregates

    def _seeds(
        self, tables: Tables, table: Table, rows: Array, now: Array, group: Group
    ) -> tuple[Table, Array, Array | None]:
        reached, rows, keys = super()._seeds(tables, table, rows, now, group)
        if group.is_single:
            return reached, rows, keys
        first = split_path(group.path)[1][0]
        if keys is not None and first.same:
            keys = self._aggregates.numbers.of(tables.graph, table.references[first.same[1]], keys)[0]
        return reached, self._aggregates.owners(tables, first, rows), keys

    def _sizes(self, tables: Tables, group: Group, parents: Array) -> Array:
        if not _is_linked(group):
            return np.zeros(len(parents))
        firsts, stops = self._aggregates.lists[_View.of(group)].find(parents)
        return np.asarray(stops - firsts)

    def _lists(self, tables: Tables, group: Group, parents: Array, keys: Array | None) -> Lists:
        """To common neighbours, as places in the pool. No lists could be kept for all pairs, so these are made."""
        assert keys is not None
        own = self._aggregates.lists[view := _View.of(group)]
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        places, starts = own.places(parents[order])
        since = np.full(len(places), np.inf)
        for links in (self._aggregates.lists[one] for one in view.links()):
            theirs, their_starts = links.places(keys[order[firsts]])
            linked = links.pool.ends[theirs], links.pool.times[theirs], their_starts, np.append(firsts, len(keys))
            np.minimum(since, running.first_linked(*linked, own.pool.ends[places], starts), out=since)
        found = np.flatnonzero(since < np.inf)
        lists, places = order[starts.searchsorted(found, "right") - 1], places[found]
        by_time = np.lexsort((times := np.maximum(since[found], own.pool.times[places]), lists))
        starts = lists[by_time].searchsorted(np.arange(len(keys) + 1))
        return Lists(tables[view.steps[-1].table], starts, places[by_time], times[by_time])

    def _windows(
        self, tables: Tables, group: Group, asked: Questions, start: int, stop: int, names: Sequence[str]
    ) -> Windows:
        if _is_linked(group):
            return super()._windows(tables, group, asked, start, stop, names)
        own = self._aggregates.lists[view := _View.of(group)]
        owners = asked.parents[start:stop] if asked.keys is None else (asked.parents << 32 | asked.keys)[start:stop]
        firsts, stops = (np.repeat(one, np.diff(asked.firsts[start : stop + 1])) for one in own.find(owners))
        now, times = asked.now[asked.firsts[start] : asked.firsts[stop]], own.pool.times
        bounds = [running.search(times, firsts, stops, limits) for limits in self._limits(now, names)]
        lists = Lists(tables[view.steps[-1].table], firsts, own.pool.ends, times)  # Each example has its own.
        return Windows.of(lists, np.arange(len(now) + 1), now, firsts, bounds, names)

    def _statistics(self, group: Group, windows: Windows, out: Array) -> None:
        own = self._aggregates.lists[view := _View.of(group)]
        columns = [self._aggregates.columns[view].index(_bare(value)) for value in group.values]
        if _is_linked(group):
            return windows.aggregate(group.values, (own.pool.values[windows.lists.rows, at] for at in columns), out)
        stats = [stat for value in group.values for stat in value.stats]
        of_stats = np.repeat(columns, [len(value.stats) for value in group.values])
        program = np.column_stack([program_of(stats, windows.names), of_stats])
        return running.aggregate(own.pool.values, own.checkpoints, windows.lows, windows.highs, program, out)


def _list_groups(groups: Sequence[Group]) -> Iterator[Group]:
    for group in groups:
        yield from () if group.is_single else (group, *_list_groups(group.inner))


def _is_linked(group: Group) -> bool:
    return any(step.linked for step in group.path)


def _bare(value: Value) -> Value:
    return replace(value, stats=())
