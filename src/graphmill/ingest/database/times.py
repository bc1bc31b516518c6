"""The times of rows that have none of their own."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphmill.ingest.database.references import Reference
from graphmill.ingest.workspace import Array, Workspace, log

_DATE = np.dtype("datetime64[us]")


def inherit_times(
    own: Mapping[str, Array], counts: Mapping[str, int], references: Sequence[Reference], workspace: Workspace
) -> dict[str, Array]:
    """By table, for those in which any row has one. A row without a time takes the latest of those that it refers to.

    An event that is left without one must not count as having always been there, or every example would see it. It
    takes the time by which it is known to have existed: that of the first row that refers to it, else the data's end.
    """
    if not own:
        return {}
    whole = all(times.dtype.kind == "i" for times in own.values())
    dtype = np.dtype(np.float64) if any(times.dtype.kind == "f" for times in own.values()) else _DATE
    # Whole numbers pass for dates meanwhile, which have a value for a gap and lose no digits.
    given = {name: times.view(_DATE) if whole else times.astype(dtype, copy=False) for name, times in own.items()}
    timeline = _Timeline(given, counts, references, dtype, workspace)
    for group in _parents_first(list(counts), references):
        timeline.settle(group)
    times = timeline.times
    return {name: workspace.stored(_as_numbers(one)) for name, one in times.items()} if whole else times


class _Timeline:
    def __init__(
        self,
        own: Mapping[str, Array],
        counts: Mapping[str, int],
        references: Sequence[Reference],
        dtype: np.dtype[np.generic],
        workspace: Workspace,
    ) -> None:
        self.times: dict[str, Array] = {}
        self._own, self._counts, self._references, self._workspace = own, counts, references, workspace
        self._gap = np.array("NaT" if dtype.kind == "M" else np.nan, dtype)
        self._end = np.fmax.reduce([np.fmax.reduce(times) for times in own.values()])
        workspace.release(*own.values())

    def settle(self, group: list[str]) -> None:
        """Tables that refer to each other, or one table. Those that they refer to besides are settled."""
        outgoing = [one for one in self._references if one.table in group]
        if not any(name in self._own for name in group) and not any(one.parent in self.times for one in outgoing):
            return
        times = {name: self._from_parents(name, outgoing) for name in group}
        inner = [one for one in outgoing if one.parent in group]
        self._spread(times, inner)
        unknown = [self._date_events(name, times, outgoing) for name in group]
        if any(unknown):
            self._spread(times, inner)
        for name, found in times.items():
            if name in self._own or (found == found).any():
                self.times[name] = found if found is self._own.get(name) else self._workspace.stored(found)
        self._workspace.release(*self.times.values(), *(one.rows for one in outgoing))

    def _undated(self, table: str, rows: slice = slice(None)) -> Array | np.bool_:
        return self._own[table][rows] != self._own[table][rows] if table in self._own else np.True_

    def _from_parents(self, table: str, outgoing: list[Reference]) -> Array:
        if table in self._own:
            blank = int(np.count_nonzero(self._undated(table)))
            with self._workspace.about(table):
                self._workspace.count("blank_times", blank, "rows whose time is blank")
            if not blank:
                return self._own[table]
        times = np.array(self._own[table]) if table in self._own else np.full(self._counts[table], self._gap)
        for one in (one for one in outgoing if one.table == table and one.parent in self.times):
            for start, rows in self._workspace.pieces(one.rows):
                span = slice(start, start + len(rows))
                wanted = (rows >= 0) & self._undated(table, span)
                np.fmax(times[span], self.times[one.parent][rows], out=times[span], where=wanted)
            self._workspace.release(self.times[one.parent])
        return times

    def _spread(self, times: dict[str, Array], inner: list[Reference]) -> None:
        """Along chains and cycles of any length: the latest time that reaches a row is a shortest path's."""
        firsts = dict(zip(times, np.cumsum([0, *map(len, times.values())]).tolist(), strict=False))
        heirs = [np.flatnonzero((one.rows >= 0) & self._undated(one.table)) for one in inner]
        if not sum(map(len, heirs)):
            return
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        joined = np.concatenate(list(times.values()))
        dated, origin = np.flatnonzero(joined == joined), len(joined)
        distinct, ranks = np.unique(joined[dated], return_inverse=True)
        sources = [firsts[one.parent] + one.rows[rows].astype(np.int64) for one, rows in zip(inner, heirs, strict=True)]
        targets = [firsts[one.table] + rows for one, rows in zip(inner, heirs, strict=True)]
        # From one origin, the way to a dated row is the shorter the later it is. A reference costs nothing.
        costs = np.concatenate([np.zeros(sum(map(len, heirs))), len(distinct) - ranks])
        ends = np.concatenate([*sources, np.full(len(dated), origin)]), np.concatenate([*targets, dated])
        paths = csr_array((costs, tuple(end.astype(np.int32) for end in ends)), shape=(origin + 1, origin + 1))
        distances = dijkstra(paths, indices=origin)[:-1]
        reached = np.isfinite(distances)
        joined[reached] = distinct[len(distinct) - distances[reached].astype(np.int64)]
        times.update({name: joined[first : first + len(times[name])] for name, first in firsts.items()})

    def _date_events(self, table: str, group: dict[str, Array], outgoing: list[Reference]) -> int:
        """Those with a blank time in a table that refers to others, and those whose dated parent is missing."""
        times, events = group[table], np.zeros(self._counts[table], bool)
        for one in (one for one in outgoing if one.table == table):
            if table in self._own and one.parent != table:
                events[:] = True
            elif one.parent in self.times or (one.parent in self._own and one.parent != table):
                events[one.dangling] = True
        events &= times != times
        if not (count := int(np.count_nonzero(events))):
            return 0
        times[events] = self._end
        for one in (one for one in self._references if one.parent == table and one.table in self._own):
            children = np.flatnonzero((one.rows >= 0) & events[one.rows])
            np.fmin.at(times, one.rows[children], self._own[one.table][children])
        with self._workspace.about(table):
            self._workspace.report["unknown_times"] = count
            log.warning(
                f"rows that have no time and get none by their references: {count:,}. So that no earlier example sees "
                "them, they count from the first row that refers to them, or else from the data's end"
            )
        return count


def _parents_first(tables: list[str], references: Sequence[Reference]) -> list[list[str]]:
    """Groups of tables that refer to each other, each after those that it refers to."""
    import networkx as nx

    graph = nx.DiGraph([(one.parent, one.table) for one in references])
    graph.add_nodes_from(tables)
    groups = nx.condensation(graph)
    return [sorted(groups.nodes[group]["members"]) for group in nx.topological_sort(groups)]


def _as_numbers(times: Array) -> Array:
    gaps = np.isnat(times)
    return np.where(gaps, np.nan, times.view(np.int64)) if gaps.any() else times.view(np.int64)
