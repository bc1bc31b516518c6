"""Which features are computed, as data that a run records, and what each is called in the user's own names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from graphmill.features.tables import LABELS
from graphmill.ingest.encoding import Encodings
from graphmill.sources.durations import format_duration
from graphmill.sources.examples import Subject

ALL = "all"  # A window. The others are "t0", "t1", ... for the plan's spans of time, and "n3" for the last three rows.
EVERY = ":all"  # A reference that all of a table's rows share: up and down it lies the whole table.
OWN_TIME = ""  # in place of a column's name


class Step(Struct, frozen=True, omit_defaults=True):
    """Along one of `table`'s references: up to the row that is referred to, or down to all the rows that refer."""

    table: str
    reference: str
    name: str  # in the features' names; it may be empty
    down: bool = False
    same: tuple[str, str] | None = None  # Only rows whose first reference is to where the example's second is.
    linked: bool = False  # With `same`: to a row that is linked to that one, either way. So they are common neighbours.


class Value(Struct, frozen=True, omit_defaults=True):
    """A number for each row, from one of its columns."""

    column: str
    kind: Literal["number", "blank", "equals", "level", "category", "entry", "component", "age", "cycle", "lag"]
    argument: float | str | None = None  # the number that it equals, the level, the position, or the calendar's unit
    label: str = ""  # of an entry, or of the row's own time
    levels: tuple[str, ...] = ()  # of a category
    stats: tuple[str, ...] = ()  # such as "mean t0", "max all" or "trend n3 n30"; none where there is only one row


class Group(Struct, omit_defaults=True):
    """The features of the rows at the end of one path from the example."""

    path: list[Step]
    values: list[Value] = []
    counts: list[str] = []  # "count WINDOW", "rate WINDOW WINDOW", "since_last", "since_first" and "gap"
    clock: str | None = None  # A date column, from whose time on a row counts.
    inner: list[Group] = []  # Features of those rows in turn, at the example's time, to which `over` is applied.
    over: list[str] = []

    @property
    def is_single(self) -> bool:
        return not any(step.down for step in self.path)

    @property
    def reads_labels(self) -> bool:
        return any(step.table == LABELS for step in self.path) or any(one.reads_labels for one in self.inner)

    @property
    def width(self) -> int:
        own = sum(len(value.stats) or 1 for value in self.values)
        return len(self.counts) + own + len(self.over) * sum(one.width for one in self.inner)


class Feature(NamedTuple):
    name: str
    source: str  # the column that it is made of, or the rows that it counts, as in `orders.price`
    group: int
    levels: tuple[str, ...] = ()  # Of a category. Its value is a position among them, or after them for any other.

    @property
    def grows(self) -> bool:
        """Whether it moves with time alone, as an age does, or a total since the beginning."""
        return bool(
            re.search(
                r"\b(since_first|age|month|weekday|day)\(|\b(count|sum|min|max)\([^(),]*\)|against all", self.name
            )
        )


class FeaturePlan(Struct, omit_defaults=True):
    subject: Subject
    groups: list[Group]
    spans: list[float] = []  # of the windows of time
    dated: bool = False  # Times are dates, and lengths of time are given in days.
    calendar: list[str] = []  # units of the example's own date
    lagged: bool = False  # `ExampleRows.lags` is a feature.
    labels: dict[str, int] = {}  # The columns of the table of known labels, with their positions among the outputs.
    encodings: Encodings | None = None  # of the features that are read as one matrix
    timed: list[str] = []  # the tables that had times of their own

    def features(self) -> list[Feature]:
        """In the order of the matrix's columns."""
        listed = [
            Feature(name, source, number, levels)
            for number, group in enumerate(self.groups)
            for name, source, levels in self._named(group, "")
        ]
        listed += [Feature(f"{unit}(now)", "the date", -1) for unit in self.calendar]
        listed += [Feature("age(the data)", "the age of the data", -1)] * self.lagged
        seen: dict[str, int] = {}
        for at, one in enumerate(listed):  # A user's column may be called as one of ours is.
            seen[one.name] = count = seen.get(one.name, 0) + 1
            listed[at] = one._replace(name=f"{one.name} #{count}") if count > 1 else one
        return listed

    def _named(self, group: Group, outer: str) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        path = ".".join(step.name for step in group.path if step.name)
        whole, counted = _joined(outer, path), _joined(path, group.clock or "")
        labels = ""
        if group.path and group.path[-1].table == LABELS:
            counted, labels = _joined(path, "labels"), _joined(whole, "earlier labels" if self.spans else "labels")
        for stat in group.counts:
            yield self._call(stat, counted), labels or _joined(outer, counted), ()
        for value in group.values:
            text, source = _value_name(value, path), labels or _joined(whole, value.column or value.label)
            if value.kind == "entry" and value.label and not value.label.startswith("has "):
                source = _joined(whole, value.label)
            elif value.kind == "entry" and not value.label:
                source += f"[{value.argument:.0f}]" * all(one.kind != "component" for one in group.values)
            for stat in value.stats or ("",):
                yield self._call(stat, text) if stat else text, source, value.levels * (value.kind == "category")
        for inner in group.inner:
            for name, source, _ in self._named(inner, whole):
                yield from ((self._call(stat, f"{path}: {name}"), source, ()) for stat in group.over)

    def _call(self, stat: str, text: str) -> str:
        function, *windows = stat.split()
        if stat == "mean n1":
            return f"last({text})"
        spelled = " against ".join(map(self._window, windows))
        return f"{function}({text}, {spelled})" if windows not in ([], [ALL]) else f"{function}({text})"

    def _window(self, window: str) -> str:
        if window == ALL:
            return window
        return f"last {window[1:]}" if window[0] == "n" else format_duration(self.spans[int(window[1:])], self.dated)


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _value_name(value: Value, path: str) -> str:
    column = _joined(path, value.column or value.label)
    if value.kind == "entry":
        if value.label.startswith("has "):
            return f"{column} {value.label}"
        return _joined(path, value.label) if value.label else f"{column}[{value.argument:.0f}]"
    forms = {
        "blank": f"{column} is blank",
        "level": f"{column} = {value.argument}",
        "age": f"age({column})",
        "lag": f"delay({column})",
        "cycle": f"{value.argument}({column})",
    }
    if value.kind in ("equals", "component"):
        return (
            f"{column} = {value.argument:.0f}"
            if value.kind == "equals"
            else f"component({column}, {value.argument:.0f})"
        )
    return forms.get(value.kind, column)
