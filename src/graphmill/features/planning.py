"""Choosing features from the schema and a sample of the training examples, within a cost."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from graphmill.features.cells import is_wide
from graphmill.features.computing import GraphFeatures
from graphmill.features.paths import referring, split_path
from graphmill.features.routes import Route, inner_routes, routes_from
from graphmill.features.screening import Sample, Screener, cycles
from graphmill.features.spec import ALL, EVERY, OWN_TIME, FeaturePlan, Group, Step, Value
from graphmill.features.tables import LABELS, Table, Tables
from graphmill.ingest.encoding import Encodings, store_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import ranges
from graphmill.sources.durations import DAY
from graphmill.sources.examples import ExampleRows, KnownLabels, Subject

MAX_FEATURES = 1000

_SAMPLE_EXAMPLES, _SAMPLE_ROWS = 8000, 12  # and of each example's latest rows
_MAX_VALUES = 64  # of one table, where they are aggregated
_PLACE_SECONDS, _FEATURE_SECONDS = 8e-9, 4e-9  # on two cores: a row of a list for one value, and a feature written
_USUAL_DAYS = np.array([1 / 1440, 1 / 288, 1 / 96, 1 / 24, 1 / 4, 1, 3, 7, 14, 30, 90, 180, 365, 730, 1825, 3650])

# The statistics of a value, by how near its rows are and by whether it is a share. A window that holds all that any
# sampled example has is left out.
_NEAR = "mean n1,mean n3,mean n10,mean n30,mean t0,mean t1,mean t2,mean all,sum t0,sum t1,sum t2,sum all"
_STATS = {
    ("near", False): f"{_NEAR},min t1,max t1,min all,max all,trend n3 n30,trend t0 t2",
    ("near", True): "mean n1,mean n3,mean n10,mean n30,mean t1,mean t2,mean all,sum t0,sum all",
    ("labels", False): f"{_NEAR},trend n3 n30",
    ("whole", False): "mean n10,mean n100,mean n1000",
    ("far", False): "mean n1,mean n10,mean all,sum t1,min all,max all",
    ("far", True): "mean n1,mean n10,mean all,sum t1",
    ("inner", False): "mean n1,mean n10,mean all",
    ("static", False): "mean all,min all,max all,sum all",
    ("static", True): "mean all,sum all",
}
_COUNTS = {
    "near": "count t0,count t1,count t2,count all,rate t0 t2,rate t1 all,since_last,since_first,gap",
    "far": "count t0,count t1,count all,since_last",
    "inner": "count t1,count all,since_first",
}


@dataclass(frozen=True)
class FeatureRequest:
    subject: Subject
    train: ExampleRows
    outputs: Callable[[Array], Array] | None = None  # [examples, outputs]: the labels of some of those, for screening
    labels: KnownLabels | None = None  # those that training may read
    label_names: Mapping[str, int] = field(default_factory=dict)
    window: float | None = None  # of a question about the future, whose examples read only their own entity's labels
    left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    held_out: Array | None = None  # rows of the subject that no projection is fitted on
    examples: int = 0  # for how many the features will be computed
    seconds: float = np.inf
    most: int = MAX_FEATURES


class PlannedFeatures(NamedTuple):
    plan: FeaturePlan
    projections: dict[str, Array]
    seconds: float  # expected


def plan_features(tables: Tables, request: FeatureRequest) -> PlannedFeatures:
    return _Planner(tables, request).plan()


def sample_of(count: int, most: int) -> Array:
    """The same positions for any seed, in order."""
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def usual_spans(length: float, dated: bool) -> list[float]:
    """Three windows for a history of that length, each a round number."""
    wanted = length / np.array([64, 16, 4])
    if not dated:
        return [float(f"{span:.1g}") for span in wanted]
    return [float(round(_USUAL_DAYS[np.abs(np.log(_USUAL_DAYS * DAY / span)).argmin()] * DAY)) for span in wanted]


def _calendar_step(examples: ExampleRows) -> float:
    """Examples that are made at regular dates mostly look that far ahead. 0 for others."""
    if examples.times is None:
        return 0.0
    steps = np.diff(np.unique(examples.times if examples.lags is None else examples.times + examples.lags))
    is_regular = 2 < len(steps) < len(examples) / 4 and np.mean(np.abs(steps / np.median(steps) - 1) < 0.12) > 0.6
    return float(np.median(steps)) if is_regular else 0.0


class _Planner:
    def __init__(self, tables: Tables, request: FeatureRequest) -> None:
        self.request, self.subject = request, request.subject.name
        chosen = sample_of(len(request.train), _SAMPLE_EXAMPLES)
        self.sample, self.outputs = (
            request.train.take(chosen),
            None if request.outputs is None else request.outputs(chosen),
        )
        times = request.train.times
        self.until = (
            float(times.max()) if times is not None and len(times) else tables.span[1] if tables.span else np.inf
        )
        spans: list[float] = []
        if tables.span:
            window = request.window or (0 if request.subject.strict else _calendar_step(request.train))
            history = max(self.until - tables.span[0], 1e-9)
            spans = [window * times for times in (1, 3, 12)] if window else usual_spans(history, tables.dated)
        self.repeats = len(request.train) / max(1, int(np.count_nonzero(np.bincount(request.train.rows))))
        self.draft = FeaturePlan(request.subject, [], spans, tables.dated)
        self.tables = tables.without(request.left_out)
        if request.labels is not None and request.label_names:
            self.tables = self.tables.with_labels(request.labels, request.label_names, self.subject)
        self.screener = Screener(self.tables, self._fitting_rows, 32 if request.examples < 200_000 else 16)
        self.features = GraphFeatures(self.draft, self.screener.projections, self.tables)

    def plan(self) -> PlannedFeatures:
        request, groups, seconds, width = self.request, list[Group](), 0.0, 0
        own_past = request.labels is not None and len(np.unique(request.labels.rows)) < len(request.labels.rows)
        for route in routes_from(self.tables, self.subject, request.subject.strict, own_past):
            if request.window and route.table.name == LABELS and len(route.path) > 1:
                continue
            if route.path and seconds + self._seconds(Group(route.path, counts=[ALL])) > request.seconds:
                continue
            for group in self._groups(route):
                cost = self._seconds(group)
                if not route.path or (
                    group.width and width + group.width <= request.most and seconds + cost <= request.seconds
                ):
                    groups.append(group)
                    seconds, width = seconds + cost, width + group.width
        plan, train = replace(self.draft, groups=groups), request.train
        if train.times is not None and self.tables.dated and not request.subject.strict:
            dates = train.times + (0 if train.lags is None else train.lags)
            seasons = ("month",) * bool(np.ptp(dates) > 730 * DAY)  # Within a year or two, a month would name a date.
            days = ("weekday", "hour") * (not request.window or request.window < 7 * DAY)
            plan.calendar = [str(one.argument) for one in cycles(OWN_TIME, dates, seasons + days)]
        plan.lagged = train.lags is not None and bool(train.lags.any())
        plan.labels = dict(request.label_names) if any(group.reads_labels for group in groups) else {}
        plan.timed = [name for name, table in self.tables.items() if table.has_own_times and name != LABELS]
        encodings = store_encodings(self.tables.graph)
        wide = [
            {name: one for name, one in side.items() if is_wide(one)} for side in (encodings.nodes, encodings.edges)
        ]
        plan.encodings = Encodings(*wide) if any(wide) and not self.tables.is_database else None
        return PlannedFeatures(plan, self.screener.projections, seconds)

    def _fitting_rows(self, table: Table) -> Array:
        rows = sample_of(table.count, 20_000) if table.raw_times is None else np.arange(table.count)
        if table.raw_times is not None:
            rows = np.flatnonzero(table.times(rows) <= self.until)
            rows = rows[sample_of(len(rows), 20_000)]
        held_out = self.request.held_out
        return rows if held_out is None or table.name != self.subject else rows[~np.isin(rows, held_out)]

    def _groups(self, route: Route) -> list[Group]:
        bare, table = Group(route.path), route.table
        if bare.is_single:
            rows = self.features.seeds(bare, self.sample)
            seen = np.flatnonzero(rows >= 0)
            values = self.screener.values(table, Sample(rows[seen], seen, self.outputs, True)) if len(seen) else []
            return [Group(route.path, [one for one in values if self._tells(one, table, route)])]
        sample, sizes = self._sample(self.features, bare, self.sample, self.outputs)
        if not len(sample.rows):
            return []
        timed = self._is_timed(route.path)
        if route.nested:
            inner = self._inner_groups(table, sample)
            static = ["mean all", "max all"] if sum(one.width for one in inner) < 40 else ["mean all"]
            over = (["mean n1"] if self.tables.is_database else ["mean n1", "mean n10"]) if timed else static
            return [Group(route.path, inner=inner, over=over)]
        if route.path[0].reference == EVERY:
            labels = (
                self._with_stats(self.screener.values(table, sample), "whole", 10**6) if table.name == LABELS else []
            )
            return [Group(route.path, labels, [] if table.name == LABELS else ["count t0", "rate t0 t1"])]
        downs = sum(step.down for step in route.path if step.table != LABELS)
        near = downs <= 1 and route.path[-1].down and route.rank < 1.5
        level = "static" if not timed else "far" if not near else "labels" if table.name == LABELS else "near"
        values = self._with_stats(self.screener.values(table, sample)[:_MAX_VALUES], level, sizes)
        counts = _COUNTS["near" if near and table.name != LABELS else "far"].split(",") if timed else ["count all"]
        if not route.path[-1].down or (table.name == LABELS and not timed):  # A fold's labels are fewer than all.
            counts, values = [], values if timed or table.name != LABELS else self._with_stats(values, "inner", 0)
        groups = [Group(route.path, values, counts)]
        for name in sorted(name for name, cells in table.columns.items() if cells.kind == "date"):
            lag = [Value(name, "lag", stats=tuple(_STATS["far", False].split(",")))] * (table.raw_times is not None)
            groups += [Group(route.path, lag, [*_COUNTS["far"].split(","), "since_first"], name)] * self.tables.dated
        return groups

    def _tells(self, value: Value, table: Table, route: Route) -> bool:
        """At its own time a row has no age, and a month would name a date within a year or two."""
        if value.column != OWN_TIME or route.path or not self.request.subject.strict:
            return True
        history = self.until - (self.tables.span or (0, 0))[0]
        return value.kind != "age" and (value.argument != "month" or history > 730 * DAY)

    def _sample(
        self, features: GraphFeatures, group: Group, examples: ExampleRows, outputs: Array | None
    ) -> tuple[Sample, int]:
        """And the length that few lists pass."""
        windows, positions = features.windows(group, examples, [])
        asked = np.flatnonzero(positions >= 0)
        highs, sizes = windows.highs[positions[asked]], (windows.highs - windows.lows[0])[positions[asked]]
        taken = np.minimum(sizes, _SAMPLE_ROWS)
        rows = windows.lists.rows[ranges(highs - taken, np.concatenate([[0], np.cumsum(taken)]))]
        longest = int(np.quantile(sizes[sizes > 0], 0.9)) if sizes.any() else 0
        return Sample(rows, np.repeat(asked, taken), outputs, False), longest

    def _is_timed(self, path: Sequence[Step]) -> bool:
        steps = split_path(path)[1]
        tables = [self.tables[step.table] for step in steps]
        tables += [
            self.tables[name]
            for table in tables
            if table.name in self.tables.graph.edge_sets
            for name in table.references.values()
        ]
        tables += [self.tables[self.tables[step.table].references[step.reference]] for step in steps if not step.down]
        return any(table.raw_times is not None for table in tables)

    def _with_stats(self, values: list[Value], level: str, longest: int) -> list[Value]:
        def stats(value: Value) -> tuple[str, ...]:
            is_share = value.kind in ("blank", "equals", "level", "cycle") or value.label.startswith("has ")
            listed = _STATS.get((level, is_share), _STATS[level, False]).split(",")
            if value.kind == "component" or value.kind == "cycle":
                listed = ["mean all"] if level in ("static", "inner") else ["mean n3", "mean all"]
            last = {stat: max(int(one[1:]) if one[0] == "n" else 0 for one in stat.split()[1:]) for stat in listed}
            return tuple(stat for stat in listed if last[stat] < max(longest, 2 * bool(longest)))

        return [replace(value, stats=stats(value) or ("mean all",)) for value in values]

    def _inner_groups(self, table: Table, outer: Sample) -> list[Group]:
        rows = np.unique(outer.rows)
        examples = ExampleRows(rows[sample_of(len(rows), 500)], None)
        examples = ExampleRows(examples.rows, np.full(len(examples), self.until) if self.tables.span else None)
        features, groups = GraphFeatures(replace(self.draft, subject=Subject("node", table.name)), {}, self.tables), []
        for route in inner_routes(self.tables, table, self.subject):
            sample, longest = self._sample(features, Group(route.path), examples, None)
            if not len(sample.rows) or (self.request.window and route.table.name == LABELS):
                continue
            timed = self._is_timed(route.path)
            values = self.screener.values(route.table, sample, plain=True)[: _MAX_VALUES // 2]
            counts = _COUNTS["inner"].split(",") if timed else ["count all"]
            counted = route.path[-1].down and route.table.name != LABELS
            groups.append(Group(route.path, self._with_stats(values, "inner", longest * timed), counts * counted))
        return [group for group in groups if group.width]

    def _seconds(self, group: Group) -> float:
        count = self.request.examples or len(self.request.train)
        repeats = self.repeats
        return self._cost(group, self.tables[self.subject], count, count / max(1.0, repeats), False)

    def _cost(self, group: Group, table: Table, examples: float, distinct: float, biased: bool) -> float:
        """From the tables' sizes. A row that was reached from another is `biased`: more refer to it than on average."""
        ups, downs = split_path(group.path)
        seconds = examples * (group.width + 8) * _FEATURE_SECONDS
        if not downs:
            return seconds
        child = self.tables[downs[0].table]
        degrees = np.diff(referring(child, downs[0])[0]).astype(np.float64)
        degree = (
            np.square(degrees).sum() / max(1.0, degrees.sum())
            if ups or biased
            else degrees.sum() / max(1, len(degrees))
        )
        passes = 1 + examples // 100_000 if ups or biased else 1  # Each chunk of examples reads a shared list again.
        places = distinct * degree if downs[0].linked else min(distinct * degree, child.count * passes)
        for step in (step for step in downs[1:] if step.down):
            table = self.tables[step.table]
            places *= max(1.0, table.count / max(1, self.tables[table.references[step.reference]].count))
        seconds += places * (len(group.values) + 3 * len(downs)) * _PLACE_SECONDS
        if group.inner:
            timed = self._is_timed(group.path)
            pairs = examples * min(degree, 10) if timed else places
            last = self.tables[self.tables[group.path[-1].table].references[group.path[-1].reference]]
            seeds = pairs if timed else min(pairs, last.count * (1 + pairs // 2e6))
            seconds += pairs * (group.width + 20) * _PLACE_SECONDS
            folds = (
                5
                if self.request.labels is not None and self.request.labels.known_at is None and group.reads_labels
                else 1
            )
            seconds += folds * sum(
                self._cost(one, last, seeds, min(seeds, last.count * (1 + pairs // 2e6)), True) for one in group.inner
            )
        return float(seconds)
