"""Any store as tables that refer to each other, which is all that graph features know of it.

A database's tables are as the user had them. In another graph each node type is a table, and so is each edge type,
whose rows refer to a `source` and a `target`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property

import numpy as np
import pyarrow as pa

from graphmill.features.cells import Cells, Take, converted, database_columns, feature_columns, plain_column, to_floats
from graphmill.ingest.dates import DATE_PREFIX, TIME_COLUMNS
from graphmill.ingest.edges import ROW
from graphmill.kernels.cpu.adjacency import build_adjacency
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.shards import held_nodes
from graphmill.sources.edge_rows import given_edges
from graphmill.sources.examples import KnownLabels
from graphmill.sources.ids import edge_id_column
from graphmill.sources.sharding import ranks_of
from graphmill.store import (
    ENTITY_TYPE,
    RELATION,
    TIME,
    WEIGHT,
    Categories,
    Graph,
    Text,
    id_dtype,
)
from graphmill.store.arrays import gather_mapped, release_pages
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import REFERENCE, VALUES, TableSchema, database_of, reference_edges
from graphmill.store.edge_types import REVERSE, relation_of, reverse_type
from graphmill.store.segments import by_target
from graphmill.store.sets import LABEL_TIME
from graphmill.store.times import check_comparable, time_columns, times_of
from graphmill.support.errors import InputError
from graphmill.support.memory import resident_memory
from graphmill.support.threads import thread_count

SOURCE, TARGET = "source", "target"
LABELS, LABELLED = ":labels", "of"  # The table of known labels, and its reference. No user's type has a colon there.


class References(dict[str, str]):
    """From a table's column to the table that it refers to."""

    def __init__(self, table: str, parents: Mapping[str, str] | None = None) -> None:
        super().__init__(parents or {})
        self._table = table

    def __missing__(self, name: str) -> str:
        raise InputError(
            f"the table {self._table!r} has no reference {name!r}, which the run was trained on. "
            "Import the store again with that under its `references`."
        )


class Table:
    holder: Callable[[Array], Array] | None = None  # Of a divided graph: each row's rank.
    has_entity_types = False
    # The rows, where they arrived in another order than they lie. That is mostly by time, which saves sorting lists.
    as_arrived: Array | None = None

    def __init__(self, name: str, count: int, times: Array | None, take: Take, time_name: str = TIME) -> None:
        self.name, self.count, self.raw_times, self.take, self.time_name = name, count, times, take, time_name
        self.columns: dict[str, Cells] = {}
        self.references: dict[str, str] = References(name)
        self.has_own_times = times is not None  # and not only those of the rows that it refers to

    def column(self, name: str, *kinds: str) -> Cells:
        if (cells := self.columns.get(name)) is None or cells.kind not in kinds:
            wanted = {"terms": "text", "matrix": "vector"}.get(kinds[0], kinds[0])
            raise InputError(
                f"the table {self.name!r} has no {wanted} column {name!r}, which the run was trained on. "
                "Import the store again with that column, and with --encoding-from RUN to keep its kind."
            )
        return cells

    def texts(self, column: Text, rows: Array) -> pa.Array:
        """Of one of its columns."""
        return self.take(column, rows) if self.holder else names_to_arrow(column).take(rows)  # type: ignore[arg-type]

    def times(self, rows: Array) -> Array:
        """A row without one has always been there."""
        return (
            np.full(len(rows), -np.inf)
            if self.raw_times is None
            else to_floats(self.take(self.raw_times, rows), -np.inf)
        )

    def referred(self, reference: str, rows: Array) -> Array:
        """int64, and -1 where there is none."""
        raise NotImplementedError

    def referring(self, reference: str) -> tuple[Array, Array | None]:
        """`offsets` and `rows`: those that refer to p are `rows[offsets[p]:offsets[p + 1]]`. None is 0, 1, ..."""
        raise NotImplementedError

    def followed(self) -> list[str]:
        """The references along which a parent finds these rows."""
        return list(self.references)


class _NodeTable(Table):
    def __init__(self, graph: Graph, name: str, schema: TableSchema | None, take: Take) -> None:
        nodes = self._nodes = graph.node_sets[name]
        called = schema.time if schema else graph._report.get(TIME_COLUMNS, {}).get(name, {}).get(TIME)
        super().__init__(name, nodes.count, times_of(nodes), take, called or TIME)
        self._graph, self.converted = graph, dict[tuple[str, str], Cells | None]()
        if schema:
            self.references, self.columns = References(name, schema.references), database_columns(nodes, schema, take)
            self.has_own_times = schema.time is not None
            return
        self.columns = feature_columns(graph, "nodes", name, nodes, take)
        self.has_entity_types = (
            isinstance(nodes.columns.get(ENTITY_TYPE), Categories) and ENTITY_TYPE not in self.columns
        )
        for key, column in nodes.columns.items():
            if key.startswith(DATE_PREFIX) or (key == ENTITY_TYPE and self.has_entity_types):
                self.columns.setdefault(key.removeprefix(DATE_PREFIX), plain_column(column, take))

    def column(self, name: str, *kinds: str) -> Cells:
        """Import guesses a column's kind from its values, so a newer store may have another than the run's had."""
        found, own = self.columns.get(name), self._nodes.columns.get(VALUES + name)
        if own is not None and (found is None or found.kind not in kinds):
            if (name, kinds[0]) not in self.converted:
                self.converted[name, kinds[0]] = converted(own, kinds[0], self.take)
            if cells := self.converted[name, kinds[0]]:
                return cells
        return super().column(name, *kinds)

    def referred(self, reference: str, rows: Array) -> Array:
        self.references[reference]  # One that is missing is refused.
        return self.take(np.asarray(self._nodes.columns[REFERENCE + reference]), rows).astype(np.int64)

    def referring(self, reference: str) -> tuple[Array, Array | None]:
        edges = self._graph.edge_sets[reference_edges(self.name, reference, self.references[reference])]
        return edges.offsets, edges.sources


class EdgeTable(Table):
    def __init__(self, graph: Graph, name: str, take: Take) -> None:
        edges = self.edges = graph.edge_sets[name]
        super().__init__(name, len(edges.sources), times_of(edges), take)
        self._graph, self.references = graph, {SOURCE: edges.source_type, TARGET: edges.target_type}
        self._lists: dict[str, tuple[Array, Array]] = {}
        self.columns = feature_columns(graph, "edges", name, edges, take)
        for key in edges.columns.keys() & {WEIGHT, RELATION}:
            self.columns.setdefault(key, plain_column(edges.columns[key], take))

    def times(self, rows: Array) -> Array:
        """An edge whose time is missing may be from the future."""
        return super().times(rows) if self.raw_times is None else to_floats(self.take(self.raw_times, rows), np.inf)

    def referred(self, reference: str, rows: Array) -> Array:
        return self.take(self.edges.sources if reference == SOURCE else self._targets, rows).astype(np.int64)

    def referring(self, reference: str) -> tuple[Array, Array | None]:
        if (arrived := self.as_arrived) is None:
            return (self.edges.offsets, None) if reference == TARGET else self._by_source
        if reference not in self._lists:
            count = self._graph.node_sets[self.references[reference]].count
            offsets, order = by_target(self.referred(reference, arrived), count)
            self._lists[reference] = offsets, arrived[order]
        return self._lists[reference]

    def ids(self, rows: Array) -> pa.Array:
        """As `subject_ids`, but no collective."""
        own = edge_id_column(self.edges)
        return (
            self.texts(own, rows) if isinstance(own, Text) else pa.array(rows if own is None else self.take(own, rows))
        )

    def followed(self) -> list[str]:
        return [TARGET] if self.edges.undirected else [TARGET, SOURCE]

    def both_ways(self, rows: Array) -> tuple[Array, Array]:
        """These edges and their mirrored copies, and for each the position in `rows` of its original."""
        order = np.arange(len(rows))
        if not (self.edges.undirected and isinstance(listed := self.edges.columns.get(ROW), np.ndarray)):
            return rows, order
        listed = self.take(listed, np.arange(self.count)) if self.holder else listed
        if not len(copies := np.flatnonzero(listed < 0)):
            return rows, order
        place = np.full(int(listed.max()) + 1, -1)
        place[listed[rows]] = order
        originals = place[-1 - listed[copies]]
        return np.concatenate([rows, copies[originals >= 0]]), np.concatenate([order, originals[originals >= 0]])

    @cached_property
    def _targets(self) -> Array:
        degrees = np.diff(self.edges.offsets)
        rows = np.arange(len(degrees), dtype=id_dtype(self._graph.node_sets[self.edges.target_type].count))
        return np.repeat(held_nodes(self._graph, self.edges.target_type, rows), degrees)

    @cached_property
    def as_arrived(self) -> Array | None:  # type: ignore[override]
        of_stream = LABEL_TIME in self.edges.columns and ranks_of(self._graph).size == 1
        return given_edges(self._graph, self.name) if of_stream and not self.edges.undirected else None

    @cached_property
    def _by_source(self) -> tuple[Array, Array]:
        return _grouped(self.edges.sources, self._graph.node_sets[self.edges.source_type].count)


class LabelTable(Table):
    """A row for each known label, from the time when it was known."""

    def __init__(self, labels: KnownLabels, outputs: Mapping[str, int], subject: Table) -> None:
        if isinstance(subject, EdgeTable):
            rows, originals = subject.both_ways(labels.rows)
            labels = labels.take(originals)
        else:
            rows = labels.rows
        super().__init__(LABELS, len(rows), labels.known_at, np.take)
        self._rows, self._index, self.references = rows, _grouped(rows, subject.count), {LABELLED: subject.name}
        for name, at in outputs.items():
            self.columns[name] = plain_column(np.ascontiguousarray(labels.values[:, at]), np.take)

    def referred(self, reference: str, rows: Array) -> Array:
        return np.asarray(self._rows[rows], np.int64)

    def referring(self, reference: str) -> tuple[Array, Array | None]:
        return self._index


class Tables(dict[str, Table]):
    """By name. With `memory`, what was read of the store does not stay resident.

    Of a divided graph, making them is a collective. Reading them is not. Of a whole one, `ranks` divide the examples.
    """

    def __init__(self, graph: Graph, memory: int | None = None, ranks: Ranks | None = None) -> None:
        check_comparable(graph)
        schemas, take = database_of(graph), _bounded_take(memory) if memory else np.take
        self.graph, self.memory, self.is_database = graph, memory, bool(schemas)
        self.dated = any(times.dtype.kind == "M" for times in time_columns(graph))
        self.update({name: _NodeTable(graph, name, schemas.get(name), take) for name in graph.node_sets})
        for name in () if schemas else graph.edge_sets:
            if not (relation_of(name).startswith(REVERSE) and reverse_type(graph, name) not in (None, name)):
                self[name] = EdgeTable(graph, name, take)
        self.ranks = ranks or ranks_of(graph)
        if ranks_of(graph).size > 1:
            from graphmill.features.remote import divided

            self.update({name: divided(graph, table) for name, table in self.items()})
            spans = [span for span in self.ranks.all_gather_json(self.span) if span]
            self.span = (min(first for first, _ in spans), max(last for _, last in spans)) if spans else None

    def own(self, name: str, rows: Array) -> Array:
        """The positions of those that this rank answers for: the ones that it holds, or else every so many."""
        holder = self[name].holder
        return np.flatnonzero((holder(rows) if holder else rows % self.ranks.size) == self.ranks.rank)

    def __missing__(self, name: str) -> Table:
        raise InputError(
            f"{self.graph.name}: has no table {name!r}, which the run was trained on. Import it with that."
        )

    def with_labels(self, labels: KnownLabels, outputs: Mapping[str, int], subject: str) -> Tables:
        return self._with({LABELS: LabelTable(labels, outputs, self[subject])})

    def without(self, columns: Mapping[str, Sequence[str]]) -> Tables:
        changed = {name: copy(self[name]) for name in columns}
        for name, table in changed.items():
            table.columns = {key: cells for key, cells in table.columns.items() if key not in columns[name]}
        return self._with(changed)

    def hiding(self, name: str, row: int) -> Tables:
        """As if that row had yet to come."""
        table, times = copy(self[name]), self[name].times
        vars(table)["times"] = lambda rows: np.where(rows == row, np.inf, times(rows))
        return self._with({name: table})

    def _with(self, changed: dict[str, Table]) -> Tables:
        other = Tables.__new__(Tables)
        vars(other).update(vars(self))
        other.update(self | changed)
        return other

    def children(self, parent: str) -> list[tuple[Table, str]]:
        """The tables that refer to this one, each with its reference."""
        return [(one, name) for one in self.values() for name in one.followed() if one.references[name] == parent]

    @cached_property
    def span(self) -> tuple[float, float] | None:
        """The first and the last time in the store."""
        ends = []
        for times in filter(len, time_columns(self.graph)):
            ends.append(to_floats(np.array([np.fmin.reduce(times), np.fmax.reduce(times)]), np.nan))
            if self.memory:
                release_pages(times)
        known = [pair for pair in ends if not np.isnan(pair).any()]
        return (float(np.min(known)), float(np.max(known))) if known else None


def _grouped(parents: Array, count: int) -> tuple[Array, Array]:
    own = np.arange(len(parents), dtype=parents.dtype)
    offsets, rows, _ = build_adjacency([(own, parents)], max(1, len(parents)), count)
    return offsets, rows


def _bounded_take(memory: int) -> Take:
    """A gather makes all of a mapped column resident. Columns stay so while there is room, as faults cost more."""
    resident: dict[int, Array] = {}

    def take(array: Array, rows: Array) -> Array:
        if array.nbytes > memory // 6 // thread_count() ** 0.5:
            return gather_mapped(array, rows)
        if resident_memory().now + array.nbytes * (id(array) not in resident) > 0.8 * memory:
            for key, other in resident.copy().items():
                release_pages(other)
                resident.pop(key, None)
        resident[id(array)] = array
        return np.asarray(np.take(array, rows))

    return take
