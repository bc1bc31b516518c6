"""Computing a plan's features. An example's depend on nothing after its time, and on no other example."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from graphmill.features.paths import Lists, ascend, descend, list_sizes, split_path, visible
from graphmill.features.spec import ALL, FeaturePlan, Group, Step, Value
from graphmill.features.tables import SOURCE, TARGET, EdgeTable, Table, Tables
from graphmill.features.values import Projections, RowValues, calendar
from graphmill.ingest.recoding import with_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows import aggregates
from graphmill.sources.durations import DAY
from graphmill.sources.examples import ExampleRows, KnownLabels, Subject
from graphmill.sources.ids import hashes_of, id_hashes
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.memory import resident_memory
from graphmill.support.threads import parallel_ranges, thread_count

FOLDS = 10  # Without times, an example whose label is known reads those of the other folds.

_PIECE_PLACES = 1 << 18
_CHUNK_BYTES, _GATHERED_BYTES = 256 << 20, 128 << 20
_STATISTICS = {"mean": aggregates.MEAN, "sum": aggregates.SUM, "min": aggregates.MIN, "max": aggregates.MAX}
_STATISTICS |= {"trend": aggregates.TREND}


class Windows(NamedTuple):
    """Of some examples, over their lists."""

    lists: Lists
    firsts: Array  # [lists + 1] each list's examples
    now: Array  # [examples]
    highs: Array  # [examples]
    lows: Array  # [windows, examples]
    names: list[str]

    @classmethod
    def of(
        cls, lists: Lists, firsts: Array, now: Array, begins: Array, bounds: Sequence[Array], names: Sequence[str]
    ) -> Windows:
        """From where each example's list `begins`, and the `bounds` of its cutoff and of each span of time."""
        highs, spans = bounds[0], (name for name in names if name[0] == "t")
        found = {ALL: begins, **dict(zip(spans, bounds[1:], strict=True))}
        for name in (name for name in names if name[0] == "n"):
            found[name] = aggregates.latest(lists.times, begins, highs, int(name[1:]))
        lows = np.minimum(np.stack([found[name] for name in (ALL, *names)]), highs)
        return cls(lists, firsts, now, highs, lows, [ALL, *names])

    def low(self, name: str) -> Array:
        return np.asarray(self.lows[self.names.index(name)])

    def aggregate(self, values: Sequence[Value], columns: Iterable[Array], out: Array) -> None:
        """Each value's statistics, from its column [places]."""
        at = 0
        for value, column in zip(values, columns, strict=True):
            _aggregate(column, self, value.stats, out[at : (at := at + len(value.stats))])


class GraphFeatures:
    """Any number of threads may ask at once."""

    def __init__(
        self,
        plan: FeaturePlan,
        projections: Projections,
        graph: Graph | Tables,
        labels: KnownLabels | None = None,
        memory: int | None = None,
    ) -> None:
        self.plan, self._projections, self._readers = plan, projections, dict[Any, Any]()
        if isinstance(graph, Graph):
            graph = Tables(with_encodings(graph, plan.encodings) if plan.encodings else graph, memory)
        self.tables, self._unit = graph, DAY if plan.dated else 1.0
        self._labels, self._by_fold = labels, dict[int, Tables]()
        self.starts = np.cumsum([0, *(group.width for group in plan.groups)])
        self.width = int(self.starts[-1]) + len(plan.calendar) + plan.lagged
        if plan.spans and (graph.span is None or graph.dated != plan.dated):
            kind = "dates" if plan.dated else "numbers"
            raise InputError(f"{graph.graph.name}: the run was trained on times that are {kind}. Import it with those.")
        if untimed := [name for name in plan.timed if name in graph and not graph[name].has_own_times]:
            raise InputError(
                f"{graph.graph.name}: {untimed[0]!r} has no times, and the run needs them. Import it with those."
            )

    def matrix(self, examples: ExampleRows) -> Array:
        """float32 [examples, features], in Fortran's order."""
        if len(examples) <= self._chunk_size():
            return self._chunk(examples).T
        out, order = np.empty((self.width, len(examples)), np.float32), np.argsort(examples.rows, kind="stable")
        for places, chunk in self.chunks(examples.take(order)):  # An entity's lists are then read once.
            out[:, order[places]] = chunk.T
        return out.T

    def of_new_rows(self, table: Table, examples: ExampleRows) -> Array:
        """As `matrix`, for rows with times of a `table` that is like the subject's, and that no path leads back to."""
        return self._chunk(examples, table).T

    def matrix_together(self, examples: ExampleRows) -> Array:
        """The same as a collective, in which an example's rank computes its features. Only rank 0 gets the rows."""
        if (ranks := self.tables.ranks).size == 1:
            return self.matrix(examples)
        out = np.empty((len(examples) * (ranks.rank == 0), self.width), np.float32, order="F")
        order, size = np.argsort(examples.rows, kind="stable"), max(256, _GATHERED_BYTES // (4 * max(1, self.width)))
        for places in np.split(order, range(size, len(order), size)):
            own = places[self.tables.own(self.plan.subject.name, examples.rows[places])]
            rows = np.ascontiguousarray(self.matrix(examples.take(own)))
            for theirs, matrix in zip(ranks.gather(own), ranks.gather(rows), strict=True):
                out[theirs] = matrix
        return out

    def chunks(self, examples: ExampleRows) -> Iterator[tuple[slice, Array]]:
        """There is at least one."""
        for start in range(0, max(1, len(examples)), size := self._chunk_size()):
            yield (places := slice(start, start + size)), self._chunk(examples.take(places)).T

    def rows_behind(self, group: Group, example: ExampleRows) -> tuple[Table, Array]:
        """Those at the end of a path that one example sees, the latest last."""
        tables, now = self.tables, self._now(example)
        table, rows, keys = self._seeds(tables, tables[self.plan.subject.name], example.rows, now, group)
        if group.is_single or rows[0] < 0:
            return table, rows[rows >= 0]
        lists = descend(tables, rows, keys, split_path(group.path)[1], group.clock)
        return lists.table, lists.rows[lists.times <= self._cutoffs(now)[0]]

    def without_row(self, table: str, row: int) -> GraphFeatures:
        return GraphFeatures(self.plan, self._projections, self.tables.hiding(table, row), self._labels)

    def seeds(self, group: Group, examples: ExampleRows) -> Array:
        """The row that the path's first steps lead to from each example, or -1."""
        return self._seeds(self.tables, self.tables[self.plan.subject.name], examples.rows, self._now(examples), group)[
            1
        ]

    def windows(self, group: Group, examples: ExampleRows, names: Sequence[str]) -> tuple[Windows, Array]:
        """For a planner: all in one piece, with each example's position in the result, or -1."""
        tables, now = self.tables, self._now(examples)
        _, rows, keys = self._seeds(tables, tables[self.plan.subject.name], examples.rows, now, group)
        distinct = Questions(rows, keys, now)
        return self._windows(tables, group, distinct, 0, len(distinct.firsts) - 1, names), distinct.positions()

    def _chunk_size(self) -> int:
        memory = self.tables.memory
        room = (
            _CHUNK_BYTES if memory is None else min(_CHUNK_BYTES, max((memory - resident_memory().now) // 12, 4 << 20))
        )
        return max(256, room // (4 * max(1, self.width)))

    def _now(self, examples: ExampleRows) -> Array:
        if examples.times is not None:
            return examples.times
        return np.full(len(examples), self.tables.span[1] if self.tables.span else 0.0)

    def _cutoffs(self, now: Array) -> Array:
        return np.asarray(np.nextafter(now, -np.inf)) if self.plan.subject.strict else now

    def _chunk(self, examples: ExampleRows, new: Table | None = None) -> Array:
        """[features, examples]"""
        plan, now = self.plan, self._now(examples)
        out, table = np.empty((self.width, len(examples)), np.float32), new or self.tables[plan.subject.name]
        rows, folds = np.asarray(examples.rows, np.int64), self._folds(examples)
        for group, (start, stop) in zip(plan.groups, pairwise(self.starts), strict=True):
            if not group.reads_labels or (folds < 0).all():
                self._group(
                    self._seen(-1) if group.reads_labels else self.tables, table, rows, now, group, out[start:stop]
                )
                continue
            for fold in np.unique(folds).tolist():
                some = np.flatnonzero(folds == fold)
                own = np.empty((stop - start, len(some)), np.float32)
                self._group(self._seen(fold), table, rows[some], now[some], group, own)
                out[start:stop, some] = own
        lags = np.zeros(len(now)) if examples.lags is None else examples.lags
        last = [*(calendar(now + lags, unit) for unit in plan.calendar), *[lags / self._unit] * plan.lagged]
        out[self.starts[-1] :] = np.reshape(last, (len(last), len(now)))
        return out

    def _folds(self, examples: ExampleRows) -> Array:
        """-1 for an example that may read all the labels."""
        folds, labels = np.full(len(examples), -1), self._labels
        if labels is not None and labels.known_at is None and self.plan.labels:
            known = np.isin(examples.rows, labels.rows)
            folds[known] = self._fold_of(examples.rows[known])
        return folds

    def _fold_of(self, rows: Array) -> Array:
        graph, table = self.tables.graph, self.tables[self.plan.subject.name]
        if isinstance(table, EdgeTable) and table.edges.undirected:  # It may be listed each way.
            nodes = Subject("node", table.references[SOURCE])
            first, second = (id_hashes(graph, nodes, table.referred(end, rows)) % FOLDS for end in (SOURCE, TARGET))
            return np.asarray((first + second) % FOLDS)
        hashes = (
            hashes_of(table.ids(rows)) if isinstance(table, EdgeTable) else id_hashes(graph, self.plan.subject, rows)
        )
        return np.asarray(hashes % FOLDS)

    def _seen(self, fold: int) -> Tables:
        """With the table of known labels."""
        if not self.plan.labels:
            return self.tables
        if fold not in self._by_fold:
            outputs = max(self.plan.labels.values()) + 1
            labels = self._labels or KnownLabels(np.empty(0, np.int64), np.empty((0, outputs), np.float32))
            labels = labels if fold < 0 else labels.take(np.flatnonzero(self._fold_of(labels.rows) != fold))
            self._by_fold[fold] = self.tables.with_labels(labels, self.plan.labels, self.plan.subject.name)
        return self._by_fold[fold]

    def _seeds(
        self, tables: Tables, table: Table, rows: Array, now: Array, group: Group
    ) -> tuple[Table, Array, Array | None]:
        """Where the path's first steps lead, and for a pair's history its other end."""
        ups, downs = split_path(group.path)
        keys = None
        if downs and downs[0].same:  # An end that has yet to come must look like a blank one.
            keys = ascend(tables, table, rows, now, [Step(table.name, downs[0].same[1], "")])[1]
        if not self.plan.subject.strict and (ups or not downs):
            rows = visible(table, rows, now)
        table, rows = ascend(tables, table, rows, now, ups)
        return table, rows if keys is None else np.where(keys < 0, -1, rows), keys

    def _group(self, tables: Tables, table: Table, rows: Array, now: Array, group: Group, out: Array) -> None:
        table, rows, keys = self._seeds(tables, table, rows, now, group)
        if group.is_single:
            there = np.flatnonzero(rows >= 0)
            readers = self._readers if table is tables[table.name] else {}
            cells, out[:] = RowValues(table, rows[there], self._projections, self._unit, readers), np.nan
            for own, value in zip(out, group.values, strict=True):
                own[there] = cells.read(value, now[there])
        else:
            self._of_lists(tables, group, Questions(rows, keys, now), out)

    def _of_lists(self, tables: Tables, group: Group, distinct: Questions, out: Array) -> None:
        own = out if distinct.inverse is None else np.empty((len(out), len(distinct.now) + 1), np.float32)
        cuts = self._cuts(tables, group, distinct)
        names = _window_names(group)

        def work(piece: int, _: int) -> None:
            windows = self._windows(tables, group, distinct, cuts[piece], cuts[piece + 1], names)
            first = distinct.firsts[cuts[piece]]
            own[:, first : first + len(windows.now)] = self._aggregated(tables, group, windows)

        # The inner features of all the lists are computed together, on every thread.
        parallel_ranges(work, len(cuts) - 1, 1, 1 if group.inner else thread_count())
        if distinct.inverse is not None:
            own[:, -1] = np.nan
            np.take(own, distinct.inverse, 1, out, "wrap")

    def _cuts(self, tables: Tables, group: Group, distinct: Questions) -> list[int]:
        """Pieces of whole lists, which mostly stay in the cache."""
        parents = distinct.parents
        sizes = self._sizes(tables, group, parents)
        if not any(step.linked for step in group.path):
            sizes[1:][parents[1:] == parents[:-1]] = 0  # The pairs of one parent share its list.
        work = np.cumsum(sizes + np.diff(distinct.firsts) * group.width / 8)
        piece = _PIECE_PLACES * (8 if group.inner else 1)
        return [*np.flatnonzero(np.diff(work // piece, prepend=-1)).tolist(), len(parents)]

    def _sizes(self, tables: Tables, group: Group, parents: Array) -> Array:
        return list_sizes(tables, parents, split_path(group.path)[1])

    def _lists(self, tables: Tables, group: Group, parents: Array, keys: Array | None) -> Lists:
        return descend(tables, parents, keys, split_path(group.path)[1], group.clock)

    def _limits(self, now: Array, names: Sequence[str]) -> Array:
        """[1 + spans, examples]: the latest time that each sees, and the latest before each window of time."""
        spans = (self.plan.spans[int(name[1:])] for name in names if name[0] == "t")
        return np.stack([self._cutoffs(now), *(now - span for span in spans)])

    def _windows(
        self, tables: Tables, group: Group, distinct: Questions, start: int, stop: int, names: Sequence[str]
    ) -> Windows:
        keys = None if distinct.keys is None else distinct.keys[start:stop]
        lists = self._lists(tables, group, distinct.parents[start:stop], keys)
        firsts = distinct.firsts[start : stop + 1] - distinct.firsts[start]
        now = distinct.now[distinct.firsts[start] : distinct.firsts[stop]]
        bounds = aggregates.locate(lists.starts, lists.times, firsts, self._limits(now, names))
        return Windows.of(lists, firsts, now, np.repeat(lists.starts[:-1], np.diff(firsts)), list(bounds), names)

    def _aggregated(self, tables: Tables, group: Group, windows: Windows) -> Array:
        out = np.empty((group.width, len(windows.now)), np.float32)
        for at, stat in enumerate(group.counts):
            out[at] = self._counted(stat, windows)
        stop = len(group.counts) + sum(len(value.stats) for value in group.values)
        if group.values:
            self._statistics(group, windows, out[len(group.counts) : stop])
        if group.inner:
            self._nested(tables, group, windows, out[stop:])
        return out

    def _statistics(self, group: Group, windows: Windows, out: Array) -> None:
        cells = RowValues(windows.lists.table, windows.lists.rows, self._projections, self._unit, self._readers)
        windows.aggregate(group.values, map(cells.read, group.values), out)

    def _counted(self, stat: str, windows: Windows) -> Array:
        function, *names = stat.split()
        highs, first = windows.highs, windows.lows[0]
        if function == "count":
            return np.asarray(highs - windows.low(names[0]))
        if function == "rate":  # the share of the longer window's rows that lie in the shorter
            short, long = (highs - windows.low(name) for name in names)
            return np.where(long > 0, short / np.maximum(long, 1), np.nan)

        def time(places: Array) -> Array:
            found, there = np.full(len(places), np.nan), (places >= first) & (places < highs)
            found[there] = windows.lists.times[places[there]]
            return np.where(np.isfinite(found), found, np.nan)

        if function == "gap":
            return np.asarray((time(highs - 1) - time(highs - 2)) / self._unit)
        return np.asarray((windows.now - time(highs - 1 if function == "since_last" else first)) / self._unit)

    def _nested(self, tables: Tables, group: Group, windows: Windows, out: Array) -> None:
        """Each example gets a list of its own, since the inner features change with its time."""
        lows, count = np.min([windows.low(stat.split()[1]) for stat in group.over], 0), len(windows.now)
        sizes = windows.highs - lows
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // (8 * _PIECE_PLACES), prepend=-1))
        for start, stop in pairwise([*cuts.tolist(), count]):
            starts = np.concatenate([[0], np.cumsum(sizes[start:stop])])
            rows = windows.lists.rows[aggregates.ranges(lows[start:stop], starts)].astype(np.int64, copy=False)
            distinct = Questions(rows, None, np.repeat(windows.now[start:stop], sizes[start:stop]))
            seeds, places = np.repeat(distinct.parents, np.diff(distinct.firsts)), distinct.positions()
            asked = Questions(seeds, None, distinct.now)
            own = np.maximum(windows.lows[:, start:stop] - lows[start:stop], 0) + starts[:-1]
            shifted = windows._replace(
                lists=windows.lists._replace(starts=starts), firsts=np.arange(len(starts)), highs=starts[1:], lows=own
            )
            piece, at = np.empty((len(out), stop - start), np.float32), 0
            for inner in group.inner:
                features = np.empty((inner.width, len(seeds)), np.float32)
                self._of_lists(tables, inner, asked, features)
                for values in features:
                    _aggregate(
                        values[places].astype(np.float64), shifted, group.over, piece[at : (at := at + len(group.over))]
                    )
            out[:, start:stop] = piece


class Questions:
    """The different questions among some examples: by parent, then by key, then by time."""

    def __init__(self, rows: Array, keys: Array | None, now: Array) -> None:
        owners = rows if keys is None else np.where(rows < 0, -1, rows << 32 | keys)
        self._count, steps = len(rows), np.diff(owners)
        self.inverse: Array | None = None  # each example's question, or -1; None if they are the examples themselves
        if not (((steps > 0) | ((steps == 0) & (np.diff(now) > 0))).all() and owners[:1].min(initial=0) >= 0):
            if keys is None and len(now) and now.min() == now.max() and 4 * len(rows) > rows.max():
                used = np.zeros(rows.max() + 2, bool)  # Without times, no sort is needed.
                used[rows], used[-1] = True, False
                self.inverse, owners = np.where(rows < 0, -1, np.cumsum(used)[rows] - 1), np.flatnonzero(used)
                now = now[: len(owners)]
            else:
                order = np.lexsort((now, owners))
                order = order[owners[order] >= 0]
                new = np.ones(len(order), bool)
                new[1:] = (np.diff(owners[order]) != 0) | (np.diff(now[order]) != 0)
                self.inverse = np.full(len(rows), -1)
                self.inverse[order] = np.cumsum(new) - 1
                owners, now = owners[order[new]], now[order[new]]
        begins = np.flatnonzero(np.diff(owners, prepend=-1))
        self.now, self.firsts = now, np.append(begins, len(owners))
        self.parents = owners[begins] if keys is None else owners[begins] >> 32
        self.keys = None if keys is None else owners[begins] & (2**32 - 1)

    def positions(self) -> Array:
        return np.arange(self._count) if self.inverse is None else self.inverse


def _window_names(group: Group) -> list[str]:
    stats = [*group.counts, *group.over, *(stat for value in group.values for stat in value.stats)]
    return sorted({name for stat in stats for name in stat.split()[1:]} - {ALL})


def program_of(stats: Sequence[str], windows: Sequence[str]) -> Array:
    """As the kernels take them."""
    program = np.zeros((len(stats), 3), np.int64)
    for row, (function, *names) in zip(program, map(str.split, stats), strict=True):
        row[: 1 + len(names)] = _STATISTICS[function], *map(windows.index, names)
    return program


def _aggregate(values: Array, windows: Windows, stats: Sequence[str], out: Array) -> None:
    program = program_of(stats, windows.names)
    aggregates.aggregate(values, windows.lists.starts, windows.firsts, windows.lows, windows.highs, program, out)
