"""The rows that some examples' graph features read, found by following the plan's paths through the segments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill.features import tables as of_features
from graphmill.features.spec import ALL, EVERY, FeaturePlan, Group, Step
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.lists import different
from graphmill.sources.segment_rows import Chosen, SegmentRows
from graphmill.store.database import REFERENCE
from graphmill.store.row_tables import ARRIVAL, ID, SOURCE, TARGET, UNDATED

_ENDS = {of_features.SOURCE: SOURCE, of_features.TARGET: TARGET}


class _Reached(NamedTuple):
    table: str
    positions: Array
    keys: Array | None = None  # of nodes, which may have no row


def neighborhood(rows: SegmentRows, plan: FeaturePlan, examples: Array) -> Chosen:
    """For rows that are judged at their own times. It may hold more than they read, and never less."""
    walk = _Walk(rows, plan, _Reached(plan.subject.name, examples))
    for group in plan.groups:
        walk.follow(group, ())
    return {name: different(np.concatenate(own)) for name, own in walk.found.items()}


class _Walk:
    def __init__(self, rows: SegmentRows, plan: FeaturePlan, start: _Reached) -> None:
        self.rows, self.plan, self.start = rows, plan, start
        self.found = {start.table: [start.positions]}
        self._reached: dict[tuple[tuple[str, str, bool], ...], _Reached] = {(): start}

    def follow(self, group: Group, outer: Sequence[Step]) -> None:
        if group.path and group.path[0].reference == EVERY:
            return self._note(_Reached(self.start.table, self._latest(group)))
        path = [step for step in (*outer, *group.path) if step.table != of_features.LABELS]
        self._walk(path)
        for step in (step for step in path if step.linked and step.same):  # The other end's edges, either way.
            assert step.same
            for reference in step.reference, step.same[0]:
                self._walk([Step(step.table, step.same[1], ""), Step(step.table, reference, "", True)])
        for inner in group.inner:
            self.follow(inner, path)
        return None

    def _walk(self, path: Sequence[Step]) -> None:
        key: tuple[tuple[str, str, bool], ...] = ()
        for step in path:
            here, key = self._reached[key], (*key, (step.table, step.reference, step.down))
            if key not in self._reached:
                self._reached[key] = self._step(here, step)
                self._note(self._reached[key])

    def _step(self, here: _Reached, step: Step) -> _Reached:
        rows, format = self.rows, self.rows.formats.tables[step.table]
        column = REFERENCE + step.reference if format.kind == "rows" else _ENDS[step.reference]
        columns = [SOURCE, TARGET] if format.undirected else [column]
        if step.down:
            keys = rows.keys(here.table, ID, here.positions) if here.keys is None else here.keys
            found = [rows.find(step.table, one, keys) for one in columns]
            return _Reached(step.table, np.union1d(*found) if format.undirected else found[0])
        keys = np.unique(np.concatenate([rows.keys(step.table, one, here.positions) for one in columns]))
        return _Reached(parent := format.references[column], rows.find(parent, ID, keys), keys)

    def _note(self, reached: _Reached) -> None:
        if reached.table in self.rows.formats.tables:
            self.found.setdefault(reached.table, []).append(reached.positions)

    def _latest(self, group: Group) -> Array:
        """The rows of the whole table that lie in the group's windows."""
        rows, name = self.rows, self.start.table
        stats = [*group.counts, *(stat for value in group.values for stat in value.stats)]
        windows = {window for stat in stats for window in stat.split()[1:] or [ALL]}
        first = int(rows.column(name, ARRIVAL, self.start.positions[:1])[0])
        if ALL in windows:
            return rows.arrived(name, UNDATED)
        span = max((self.plan.spans[int(one[1:])] for one in windows if one[0] == "t"), default=0)
        latest = rows.arrived(name, first - int(span * rows.formats.ticks) - 1)
        if most := max((int(one[1:]) for one in windows if one[0] == "n"), default=0):
            return np.union1d(latest, rows.labelled(name, rows.known_since(name, first, most)))
        return latest
