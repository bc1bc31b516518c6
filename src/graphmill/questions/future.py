"""Examples of a question about the future: at each of some dates, an aggregate of what each entity did next."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from graphmill.features.paths import Lists, descend, list_sizes
from graphmill.features.planning import sample_of
from graphmill.features.routes import list_routes
from graphmill.features.spec import Step
from graphmill.features.tables import Table, Tables
from graphmill.ingest.labels import Labels, labels_from_texts
from graphmill.ingest.options import Options
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import locate, ranges
from graphmill.questions.base import MAX_DATES, Aggregate, Labelled, log, split_by_time
from graphmill.questions.sql import SqlAggregate
from graphmill.questions.staleness import last_time
from graphmill.sources.durations import DAY, format_duration
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import gathered_cells, id_hashes, subject_ids
from graphmill.sources.sharding import ALONE, gathered
from graphmill.store import LABEL, Categories, Text
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import VALUES, database_of
from graphmill.support.errors import InputError, suggest

_WANTED_DATES = 16  # With fewer whole windows in the data, windows overlap.
_MAX_CANDIDATES = 8_000_000  # pairs of an entity and a date
_PIECE_PLACES = 1 << 21


def path_to(tables: Tables, entity: str, over: str) -> list[Step]:
    """`over` is a table that refers to the entity's, directly or through another, or TABLE.COLUMN."""
    routes = list_routes(tables, tables[entity])
    names = [{one.table.name, one.path[-1].name, f"{one.table.name}.{one.path[-1].reference}"} for one in routes]
    found = [one for one, own in zip(routes, names, strict=True) if over.casefold() in map(str.casefold, own)]
    found = [one for one in found if len(one.path) == min(len(other.path) for other in found)]
    if not found:
        choices = suggest(over, sorted({one.table.name for one in routes})) if routes else "No table does."
        raise InputError(f"--over {over}: is no table that refers to {entity}. {choices}")
    if len(found) > 1:
        ways = " or ".join(dict.fromkeys(f"{one.table.name}.{one.path[-1].reference}" for one in found))
        raise InputError(f"--over {over}: refers to {entity} in {len(found)} ways. Give {ways}.")
    if found[0].table.raw_times is None:
        raise InputError(f"--over {over}: its rows have no times, so none lies in a window. Import it with its time.")
    return found[0].path


class FutureLabels:
    """Any number of threads may ask at once."""

    def __init__(self, tables: Tables, subject: Subject, aggregate: Aggregate) -> None:
        self.tables, self.subject, self.aggregate = tables, subject, aggregate
        self._entities, self._over = tables[subject.name], tables[aggregate.path[-1].table]
        self._sql = SqlAggregate(aggregate.sql, self._over.name, tables.memory)
        self._sql.evaluate(
            self._columns(np.empty(0, np.int64), every=True), np.zeros(1, np.int64)
        )  # It finds faults now.

    def with_dates(self) -> FutureLabels:
        """Dates that count back from the last whose window the data covers."""
        asked, dated = self.aggregate, self.tables.dated
        times = self._over.times(sample_of(self._over.count, 1_000_000))
        first, window = float(times[np.isfinite(times)].min(initial=np.inf)), asked.window
        last = last_time(self._over, dated, announce=True)
        last = last // DAY * DAY if dated and window >= DAY else last
        if not last - first > 3 * window:
            raise InputError(
                f"--window {format_duration(window, dated)}: {self._over.name} covers "
                f"{format_duration(max(last - first, 0), dated)}, and training, validation and test each need a window "
                "of their own, after some history. Give a shorter window."
            )
        room = last - window - first - min(asked.active or window, (last - first - 3 * window) / 2)
        parts = int(np.clip(np.ceil(_WANTED_DATES * window / room), 1, 6))
        unit = DAY if dated and not window % DAY else 1 if not window % 1 else 0
        parts = next(count for count in range(parts, 0, -1) if not unit or not window % (unit * count))
        count = min(int(room // (window / parts)) + 1, MAX_DATES)
        self.aggregate = replace(asked, anchor=last - window, step=window / parts, dates=count)
        return self

    def examples(self, dates: Array, most: int, fractions: tuple[float, float, float] | None) -> Labelled:
        """Of about `most` at most, by a sample of the entities. Without `fractions` they are in no split."""
        rows = np.arange(self._entities.count)
        tried = rows[sample_of(len(rows), 1000)]
        each = (
            len(self.labels(tried, dates, together=True)) / max(1, len(tried)) if len(rows) * len(dates) > most else 0
        )
        share = min(most / max(1.0, each * len(rows)), 4 * _MAX_CANDIDATES / max(1, len(rows) * len(dates)))
        if share < 1:
            rows = rows[id_hashes(self.tables.graph, self.subject, rows) % 2**20 < share * 2**20]
            log.info(
                f"the examples are of a sample of {len(rows):,} of the {self._entities.count:,} {self.subject.name}"
            )
        made = self.labels(rows, dates, together=True)
        if fractions is None or made.examples.times is None:
            return made
        made = Labelled(
            made.examples, made.labels, split_by_time(made.examples.times, self.aggregate.window, fractions)
        )
        return made.take(np.flatnonzero(made.split >= 0))

    def labels(self, rows: Array, dates: Array, *, active: bool = True, together: bool = False) -> Labelled:
        """For the entities `rows`, which ascend, at each date. Where the aggregate is NULL there is no example.

        If all ranks ask `together`, each makes those of its own entities.
        """
        parts, ranks = [], self.tables.ranks if together else ALONE
        rows = rows[self.tables.own(self.subject.name, rows)] if ranks.size > 1 else rows
        for own, lists, firsts in self._pieces(rows, len(dates)):
            times, entities = np.tile(dates, len(own)), np.repeat(own, len(dates))
            limits = times + np.array([[0], [self.aggregate.window], [-(self.aggregate.active or 0)]])
            now, end, before = locate(lists.starts, lists.times, firsts, limits)
            there = self._entities.times(entities) <= times
            kept = np.flatnonzero(there & (before < now) if active and self.aggregate.active else there)
            sizes = (end - now)[kept]
            places = ranges(now[kept], np.concatenate([[0], np.cumsum(sizes)]))
            values = self._sql.evaluate(self._columns(lists.rows[places]), sizes)
            kept = kept[values.is_valid().to_numpy(zero_copy_only=False)]
            parts.append((entities[kept], times[kept], values.drop_null()))
        *columns, answers = zip(*parts, strict=True)
        examples, values = (
            ExampleRows(*(gathered(ranks, np.concatenate(one)) for one in columns)),
            pa.concat_arrays(answers),
        )
        if ranks.size > 1:
            order = np.argsort(examples.rows, kind="stable")
            examples, values = examples.take(order), gathered_cells(ranks, values).take(order)
        return Labelled(examples, self._as_labels(values), np.full(len(examples), -1, np.int8))

    def eligible(self, time: float) -> Array:
        """The entities that would be examples at that time. It is a collective."""
        rows = np.arange(self._entities.count)
        rows = rows[self._entities.times(rows) <= time]
        if not self.aggregate.active:
            return rows
        found = []
        for own, lists, firsts in self._pieces(rows[self.tables.own(self.subject.name, rows)], 1):
            before, now = locate(
                lists.starts, lists.times, firsts, np.repeat([[time - self.aggregate.active], [time]], len(own), 1)
            )
            found.append(own[before < now])
        return np.sort(gathered(self.tables.ranks, np.concatenate(found)))

    def _pieces(self, rows: Array, dates: int) -> Iterator[tuple[Array, Lists, Array]]:
        """There is at least one."""
        overlap = self.aggregate.window / (self.aggregate.step or self.aggregate.window)
        size = min(_PIECE_PLACES, (self.tables.memory or 1 << 40) >> 10)
        work = np.cumsum(list_sizes(self.tables, rows, self.aggregate.path) * overlap + dates) // size
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(work)) + 1), len(rows)]):
            own = rows[start:stop]
            yield own, descend(self.tables, own, None, self.aggregate.path, None), np.arange(len(own) + 1) * dates

    def _columns(self, rows: Array, every: bool = False) -> dict[str, pa.Array]:
        graph, over = self.tables.graph, self._over
        columns = cells_of(self.tables, over, rows, None if every else self._sql.names)
        name = schema.label if (schema := database_of(graph).get(over.name)) else LABEL
        if name and name.lower() in self._sql.names - {*map(str.lower, columns)}:
            labels = (graph.node_sets.get(over.name) or graph.edge_sets[over.name]).columns.get(LABEL)
            cells = labels.codes if isinstance(labels, Categories) else labels
            if isinstance(cells, np.ndarray) and cells.ndim == 1:
                columns[name] = _as_arrow(labels, False, over, rows)
        return columns

    def _as_labels(self, values: pa.Array) -> Labels:
        if self._sql.picked in {*map(str.lower, self._over.references)}:  # An id is a class, even a number.
            values = values.cast(pa.large_string())
        kind, where = values.type, f"--target {self.aggregate.sql[:200]!r}"
        if pa.types.is_boolean(kind):
            return Categories(values.to_numpy(zero_copy_only=False).astype(np.int32), np.array([False, True]))
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            numbers = values.to_numpy().astype(np.float64)
            if pa.types.is_integer(kind) and np.isin(numbers, (0, 1)).all():
                return Categories(numbers.astype(np.int32), np.array([0, 1]))
            return np.asarray(numbers.clip(-3e38, 3e38), np.float32)
        if not (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
            raise InputError(f"{where}: gives {kind} values. Give one that is true or false, a number or a class.")
        encoded, options = values.dictionary_encode(), Options(label_kind="classes", unlabelled="")
        return labels_from_texts(encoded.indices.to_numpy(), encoded.dictionary.to_pylist(), where, options)


def cells_of(tables: Tables, table: Table, rows: Array, wanted: set[str] | None = None) -> dict[str, pa.Array]:
    """Some rows as the user's table had them. `wanted` are names in lower case."""
    graph, schema = tables.graph, database_of(tables.graph).get(table.name)
    columns: dict[str, pa.Array] = {}

    def is_wanted(name: str | None) -> bool:
        return (
            name is not None
            and (wanted is None or name.lower() in wanted)
            and name.lower() not in map(str.lower, columns)
        )

    if schema and is_wanted(schema.id):
        columns[str(schema.id)] = subject_ids(graph, Subject("node", table.name), rows)
    for name, parent in table.references.items():
        if is_wanted(name):
            referred = table.referred(name, rows)
            ids = subject_ids(graph, Subject("node", parent), referred[referred >= 0])
            columns[name] = ids.take(pa.array(np.cumsum(referred >= 0) - 1, mask=referred < 0))
    for name, kind in schema.columns.items() if schema else ():
        if is_wanted(name) and kind != "vector":
            columns[name] = _as_arrow(
                graph.node_sets[table.name].columns[VALUES + name], kind == "boolean", table, rows
            )
    for name, cells in () if schema else table.columns.items():
        if is_wanted(name) and cells.kind in ("number", "category"):
            numbers = pa.array(cells.read(rows), from_pandas=True)
            if cells.kind == "category":
                codes = cells.read(rows)
                numbers = pa.array(cells.levels(), pa.string()).take(
                    pa.array(np.nan_to_num(codes).astype(int), mask=~(codes >= 0))
                )
            columns[name] = numbers
    if table.raw_times is not None and is_wanted(table.time_name):
        columns[table.time_name] = pa.array(table.take(table.raw_times, rows), from_pandas=True)
    return columns


def _as_arrow(column: object, boolean: bool, table: Table, rows: Array) -> pa.Array:
    import pyarrow.compute as pc

    if isinstance(column, Categories):
        codes = table.take(column.codes, rows)
        return names_to_arrow(column.names).take(pa.array(codes, mask=codes < 0))
    if isinstance(column, Text):
        texts = table.texts(column, rows)
        return pc.if_else(pc.equal(texts, ""), None, texts)
    values = pa.array(table.take(np.asarray(column), rows), from_pandas=True)
    return values.cast(pa.bool_()) if boolean else values
