"""Any store as tables that refer to each other, which is all that graph features know of it.

A database's tables are as the user had them. In another graph each node type is a table, and so is each edge type,
whose rows refer to a `source` and a `target`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.dates import DATE_PREFIX, TIME_COLUMNS
from graphmill.ingest.edges import ROW
from graphmill.ingest.encoding import Category, Encoding, Number, Scales, category_key, store_encodings
from graphmill.ingest.recoding import uncoded_values
from graphmill.ingest.spelling import positions
from graphmill.kernels.cpu.adjacency import build_adjacency
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import expand
from graphmill.sources.examples import KnownLabels
from graphmill.store import (
    ENTITY_TYPE,
    FEATURES,
    RELATION,
    TIME,
    WEIGHT,
    Categories,
    EdgeSet,
    Graph,
    NodeSet,
    SparseMatrix,
    Text,
    id_dtype,
)
from graphmill.store.arrays import gather_mapped, release_pages
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import EMBEDDING, REFERENCE, TERMS, VALUES, TableSchema, database_of, reference_edges
from graphmill.store.edge_types import REVERSE, relation_of, reverse_type
from graphmill.store.times import check_comparable, time_columns, times_of
from graphmill.support.errors import InputError
from graphmill.support.memory import resident_memory
from graphmill.support.threads import thread_count

SOURCE, TARGET = "source", "target"
LABELS, LABELLED = ":labels", "of"  # The table of known labels, and its reference. No user's type has a colon there.
MAX_NAMED_COLUMNS = 64  # Features of more columns than this are taken as one matrix.

Take = Callable[[Array, Array], Array]


class Cells(NamedTuple):
    """One column. `read(rows)` gives float64 with NaN for a gap: a number, a date's microseconds or a category's code.

    Of a matrix it gives the rows, dense or as SciPy's CSR.
    """

    kind: Literal["number", "date", "category", "matrix", "terms"]
    read: Callable[[Array], Any]
    levels: Callable[[], list[str]] = list  # of a category, by code; of a matrix, its columns' names if they have any
    recode: Callable[[Sequence[str]], Callable[[Array], Array]] | None = None  # a reader of positions among levels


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

    def times(self, rows: Array) -> Array:
        """A row without one has always been there."""
        return (
            np.full(len(rows), -np.inf) if self.raw_times is None else _floats(self.take(self.raw_times, rows), -np.inf)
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
        self._graph, self._converted = graph, dict[tuple[str, str], Cells | None]()
        if schema:
            self.references, self.columns = References(name, schema.references), _database_columns(nodes, schema, take)
            self.has_own_times = schema.time is not None
            return
        self.columns = _feature_columns(graph, "nodes", name, nodes, take)
        for key, column in nodes.columns.items():
            if key.startswith(DATE_PREFIX) or (key == ENTITY_TYPE and isinstance(column, Categories)):
                self.columns.setdefault(key.removeprefix(DATE_PREFIX), _plain_column(column, take))

    def column(self, name: str, *kinds: str) -> Cells:
        """Import guesses a column's kind from its values, so a newer store may have another than the run's had."""
        found, own = self.columns.get(name), self._nodes.columns.get(VALUES + name)
        if own is not None and (found is None or found.kind not in kinds):
            if (name, kinds[0]) not in self._converted:
                self._converted[name, kinds[0]] = _converted(own, kinds[0], self.take)
            if cells := self._converted[name, kinds[0]]:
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
        self.columns = _feature_columns(graph, "edges", name, edges, take)
        for key in edges.columns.keys() & {WEIGHT, RELATION}:
            self.columns.setdefault(key, _plain_column(edges.columns[key], take))

    def times(self, rows: Array) -> Array:
        """An edge whose time is missing may be from the future."""
        return super().times(rows) if self.raw_times is None else _floats(self.take(self.raw_times, rows), np.inf)

    def referred(self, reference: str, rows: Array) -> Array:
        return self.take(self.edges.sources if reference == SOURCE else self._targets, rows).astype(np.int64)

    def referring(self, reference: str) -> tuple[Array, Array | None]:
        return (self.edges.offsets, None) if reference == TARGET else self._by_source

    def followed(self) -> list[str]:
        return [TARGET] if self.edges.undirected else [TARGET, SOURCE]

    def both_ways(self, rows: Array) -> tuple[Array, Array]:
        """These edges and their mirrored copies, and for each the position in `rows` of its original."""
        order = np.arange(len(rows))
        if not isinstance(listed := self.edges.columns.get(ROW), np.ndarray) or not len(
            copies := np.flatnonzero(listed < 0)
        ):
            return rows, order
        place = np.full(int(listed.max()) + 1, -1)
        place[listed[rows]] = order
        originals = place[-1 - listed[copies]]
        return np.concatenate([rows, copies[originals >= 0]]), np.concatenate([order, originals[originals >= 0]])

    @cached_property
    def _targets(self) -> Array:
        degrees = np.diff(self.edges.offsets)
        return np.repeat(np.arange(len(degrees), dtype=id_dtype(len(degrees))), degrees)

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
            self.columns[name] = _plain_column(np.ascontiguousarray(labels.values[:, at]), np.take)

    def referred(self, reference: str, rows: Array) -> Array:
        return np.asarray(self._rows[rows], np.int64)

    def referring(self, reference: str) -> tuple[Array, Array | None]:
        return self._index


class Tables(dict[str, Table]):
    """By name. With `memory`, what was read of the store does not stay resident."""

    def __init__(self, graph: Graph, memory: int | None = None) -> None:
        check_comparable(graph)
        schemas, take = database_of(graph), _bounded_take(memory) if memory else np.take
        self.graph, self.memory, self.is_database = graph, memory, bool(schemas)
        self.dated = any(times.dtype.kind == "M" for times in time_columns(graph))
        self.update({name: _NodeTable(graph, name, schemas.get(name), take) for name in graph.node_sets})
        for name in () if schemas else graph.edge_sets:
            if not (relation_of(name).startswith(REVERSE) and reverse_type(graph, name) not in (None, name)):
                self[name] = EdgeTable(graph, name, take)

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
            ends.append(_floats(np.array([np.fmin.reduce(times), np.fmax.reduce(times)]), np.nan))
            if self.memory:
                release_pages(times)
        known = [pair for pair in ends if not np.isnan(pair).any()]
        return (float(np.min(known)), float(np.max(known))) if known else None


def _floats(values: Array, gap: float) -> Array:
    """`values` is a copy, and may be overwritten."""
    if values.dtype.kind == "M":
        ticks = values.astype("datetime64[us]", copy=False).view(np.int64)
        out = ticks.astype(np.float64)
        if len(ticks) and ticks.min() == -(2**63):
            out[ticks == -(2**63)] = gap
        return out
    out = values.astype(np.float64, copy=False)
    if values.dtype.kind == "f" and gap == gap:
        out[np.isnan(out)] = gap
    return out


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


def _plain_column(column: Any, take: Take) -> Cells:
    if not isinstance(column, Categories):
        return Cells("date" if column.dtype.kind == "M" else "number", lambda rows: _floats(take(column, rows), np.nan))

    def levels() -> list[str]:
        return [*map(str, column.names.tolist())]

    def recode(wanted: Sequence[str]) -> Callable[[Array], Array]:
        lookup = np.full(len(column.names) + 1, -1.0)  # Another level is -1, and a gap NaN.
        codes = np.array(positions(list(wanted), levels()), np.int64)
        lookup[codes[codes >= 0]], lookup[-1] = np.flatnonzero(codes >= 0), np.nan
        return lambda rows: lookup[take(column.codes, rows)]

    return Cells(
        "category", lambda rows: np.where((codes := take(column.codes, rows)) < 0, np.nan, codes), levels, recode
    )


def _converted(column: Any, kind: str, take: Take) -> Cells | None:
    """None unless the cells mean the same in that kind, as blank ones do in any."""
    if kind not in ("number", "date", "category") or (isinstance(column, np.ndarray) and column.ndim > 1):
        return None
    if not isinstance(column, Text) and (plain := _plain_column(column, take)).kind == kind:
        return plain
    if isinstance(column, Categories):
        values = names_to_arrow(column.names).take(pa.array(column.codes, mask=column.codes < 0))
    else:
        values = names_to_arrow(column) if isinstance(column, Text) else pa.array(column, from_pandas=True)
    texts = values.cast(pa.large_string())
    encoded = pc.if_else(pc.equal(texts, ""), None, texts).dictionary_encode()
    if kind == "category" and isinstance(column, Text | np.ndarray) and not pa.types.is_temporal(values.type):
        return _plain_column(
            Categories(encoded.indices.fill_null(-1).to_numpy(), Text.of(encoded.dictionary.to_pylist())), take
        )
    return None if len(encoded.dictionary) else Cells(cast(Any, kind), lambda rows: np.full(len(rows), np.nan))


def _matrix(table: Any, columns: slice = slice(None), names: Sequence[str] = (), terms: bool = False) -> Cells:
    def read(rows: Array) -> Any:
        if not isinstance(table, SparseMatrix):
            return np.asarray(table[rows]).reshape(len(rows), int(np.prod(table.shape[1:])))[:, columns]
        from scipy.sparse import csr_matrix

        places, starts = expand(table.offsets, rows)
        picked = csr_matrix((table.values[places], table.indices[places], starts), (len(rows), table.width))
        return picked if columns == slice(None) else picked[:, columns]

    return Cells("terms" if terms else "matrix", read, lambda: list(names))


def _database_columns(nodes: NodeSet, schema: TableSchema, take: Take) -> dict[str, Cells]:
    columns = {}
    for name, kind in schema.columns.items():
        if name in schema.unused:
            continue
        if kind != "text":
            own = nodes.columns[VALUES + name]
            columns[name] = _matrix(own) if kind == "vector" else _plain_column(own, take)
            continue
        columns[name] = _matrix(nodes.columns[TERMS + name], terms=True)
        if EMBEDDING + name in nodes.columns:
            columns[f"{name} (embedding)"] = _matrix(nodes.columns[EMBEDDING + name])
    return columns


def is_wide(encoding: Encoding) -> bool:
    return len(encoding.fields) > MAX_NAMED_COLUMNS


def _feature_columns(graph: Graph, side: str, name: str, part: NodeSet | EdgeSet, take: Take) -> dict[str, Cells]:
    """The user's columns, as they were before import encoded them."""
    table, encoding = part.columns.get(FEATURES), getattr(store_encodings(graph), side).get(name)
    if table is None:
        return {}
    if encoding is None:
        return {FEATURES: _matrix(table)}
    if is_wide(encoding):
        return {FEATURES: _matrix(table, names=[label for one in encoding.fields for label in _entry_names(one)])}
    uncoded, columns = uncoded_values(graph, side, name, part), {}
    for start, field in encoding.places():
        own = _matrix(table, slice(start, start + field.width))
        if isinstance(field, Number):
            columns[field.name] = _encoded_number(field, own, uncoded.get(field.name))
        elif isinstance(field, Category):
            columns[field.name] = _encoded_category(field, own, uncoded.get(field.name))
        else:
            columns[field.name] = own
    return columns


def _entry_names(field: Any) -> list[str]:
    if isinstance(field, Category):
        return [f"{field.name} = {value}" for value in field.values]
    if isinstance(field, Number):
        return [field.name, f"{field.name} is blank"][: field.width]
    return [f"{field.name}[{at}]" for at in range(field.width)]


def dense(rows: Any) -> Array:
    return rows if isinstance(rows, np.ndarray) else np.asarray(rows.toarray())


def _encoded_number(field: Number, own: Cells, uncoded: Array | None) -> Cells:
    def read(rows: Array) -> Array:
        if uncoded is not None:
            return np.where(np.isinf(values := uncoded[rows]), np.nan, values)
        values = Scales([(0, field)]).decode(dense(own.read(rows)), {}, rows)[:, 0]
        # To the digits that float32 kept, so that another store's encoding gives the same number back.
        step = 10.0 ** np.ceil(np.log10(field.spread * 1e-5))
        return np.asarray(np.round(values / step) * step) if field.centre or field.spread != 1 else values

    return Cells("number", read)


def _encoded_category(field: Category, own: Cells, uncoded: Array | None) -> Cells:
    def keys(rows: Array) -> Array:
        if uncoded is not None:
            return np.asarray(uncoded[rows])
        hot, known = dense(own.read(rows)), np.array([*map(category_key, field.values), np.nan])
        return np.asarray(
            known[np.where(hot.any(1), hot.argmax(1), -1)] if field.values else np.full(len(rows), np.nan)
        )

    def recode(wanted: Sequence[str]) -> Callable[[Array], Array]:
        order = np.argsort(listed := np.array([*map(category_key, wanted), np.inf]))

        def read(rows: Array) -> Array:
            found = order[listed[order].searchsorted(np.nan_to_num(own_keys := keys(rows), nan=-1, posinf=-1))]
            return np.where(listed[found] == own_keys, found, np.where(np.isfinite(own_keys), -1, np.nan))

        return read

    return Cells("category", recode(field.values), lambda: list(field.values), recode)
