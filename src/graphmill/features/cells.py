"""Readers of a table's columns, whether a database kept them as they were or import encoded them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.encoding import Encoding, store_encodings
from graphmill.ingest.fields import Category, Number, Scales, category_key
from graphmill.ingest.recoding import uncoded_values
from graphmill.ingest.spelling import positions
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import expand
from graphmill.store import (
    FEATURES,
    Categories,
    EdgeSet,
    Graph,
    NodeSet,
    SparseMatrix,
    Text,
)
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import EMBEDDING, TERMS, VALUES, TableSchema
from graphmill.store.sets import LEVELS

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
    as_written: Callable[[Array], Array] | None = None  # of an encoded number: with all the digits that are sure


def to_floats(values: Array, gap: float) -> Array:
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


def plain_column(column: Any, take: Take) -> Cells:
    if not isinstance(column, Categories):
        return Cells(
            "date" if column.dtype.kind == "M" else "number", lambda rows: to_floats(take(column, rows), np.nan)
        )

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


def converted(column: Any, kind: str, take: Take) -> Cells | None:
    """None unless the cells mean the same in that kind, as blank ones do in any."""
    if kind not in ("number", "date", "category") or (isinstance(column, np.ndarray) and column.ndim > 1):
        return None
    if not isinstance(column, Text) and (plain := plain_column(column, take)).kind == kind:
        return plain
    if isinstance(column, Categories):
        values = names_to_arrow(column.names).take(pa.array(column.codes, mask=column.codes < 0))
    else:
        values = names_to_arrow(column) if isinstance(column, Text) else pa.array(column, from_pandas=True)
    texts = values.cast(pa.large_string())
    encoded = pc.if_else(pc.equal(texts, ""), None, texts).dictionary_encode()
    if kind == "category" and isinstance(column, Text | np.ndarray) and not pa.types.is_temporal(values.type):
        return plain_column(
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


def database_columns(nodes: NodeSet, schema: TableSchema, take: Take) -> dict[str, Cells]:
    columns = {}
    for name, kind in schema.columns.items():
        if name in schema.unused:
            continue
        if kind != "text":
            own = nodes.columns[VALUES + name]
            columns[name] = _matrix(own) if kind == "vector" else plain_column(own, take)
            continue
        columns[name] = _matrix(nodes.columns[TERMS + name], terms=True)
        if EMBEDDING + name in nodes.columns:
            columns[f"{name} (embedding)"] = _matrix(nodes.columns[EMBEDDING + name])
    return columns


def is_wide(encoding: Encoding) -> bool:
    return len(encoding.fields) > MAX_NAMED_COLUMNS


def feature_columns(graph: Graph, side: str, name: str, part: NodeSet | EdgeSet, take: Take) -> dict[str, Cells]:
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
        elif LEVELS + field.name in part.columns:
            columns[field.name] = plain_column(part.columns[LEVELS + field.name], take)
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
    def decoded(rows: Array) -> Array:
        if uncoded is not None:
            return np.where(np.isinf(values := uncoded[rows]), np.nan, values)
        return Scales([(0, field)]).decode(dense(own.read(rows)), {}, rows)[:, 0]

    def as_written(rows: Array) -> Array:
        values = decoded(rows)
        steps = 10.0 ** np.ceil(np.log10(1e-6 * (np.abs(values) + abs(field.centre)) + 1e-30))
        return np.where(values % 1 == 0, values, np.round(values / steps) * steps)

    def read(rows: Array) -> Array:
        values = decoded(rows)
        if uncoded is not None:
            return values
        # To the digits that float32 kept, so that another store's encoding gives the same number back.
        step = 10.0 ** np.ceil(np.log10(field.spread * 1e-5))
        return np.asarray(np.round(values / step) * step) if field.centre or field.spread != 1 else values

    return Cells("number", read, as_written=as_written)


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
