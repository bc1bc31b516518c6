"""A file's columns as a store holds them. The first file of a table settles how, and later ones follow it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import scipy.sparse
from msgspec.structs import replace as changed

from graphmill.ingest.database.table import DatabaseTable
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.fields import TextEmbedding, category_text
from graphmill.ingest.spelling import whole_numbers
from graphmill.ingest.table_encoder import FeatureColumns
from graphmill.ingest.table_features import FeatureReader, choose_columns, column_list, numbers_with_gaps
from graphmill.ingest.tables import TableReader, values
from graphmill.ingest.tables.table import TELLING_NAMES, plain
from graphmill.ingest.workspace import Workspace
from graphmill.store import FEATURES, SparseMatrix
from graphmill.store.manifest import TableFormat
from graphmill.store.records import Array, strings
from graphmill.store.row_columns import to_arrow
from graphmill.store.sets import LEVELS, UNCODED
from graphmill.stream.feeds.history import level_fields, uncoded_fields
from graphmill.stream.feeds.nodes import MAX_FEATURES, as_dense, coded
from graphmill.stream.feeds.schemas import TableSource
from graphmill.support.errors import InputError


class Cells(NamedTuple):
    format: TableFormat
    columns: dict[str, pa.Array]
    used: Collection[int]  # of the file's columns
    times: Array | None = None


def graph_cells(
    table: TableReader, format: TableFormat, source: TableSource, taken: set[int | None], labelled: bool
) -> Cells:
    """As for import, edges have features only where they have labels, or where those are named."""
    of_edges, options, fixed = format.kind == "edges", source.options, _encoding(format)
    named = options.edge_features if of_edges else options.feature_columns
    taken = taken | {at for at, name in enumerate(table.names) if plain(name) in TELLING_NAMES}
    if format.settled and not format.width:
        return Cells(format, {}, ())
    if fixed and not table.named and not all(one.name.isdigit() for one in fixed.fields):
        raise InputError(f"{table.path}: has no header, and the stream's features go by name. Add one.")
    if fixed:
        column_list(table, [one.name for one in fixed.fields], "a feature of the stream's first rows")
    named = "" if of_edges and named is None and not labelled else named
    flag = "--edge-features" if of_edges else "--feature-columns"
    chosen = choose_columns(table, named, flag, None if format.settled else options.categorical, taken, fixed)
    if taken.intersection(chosen.used) - {None} and named and not fixed:
        raise InputError(f"{table.path}: {flag} names the label, an id or the time. Leave that out.")
    if not chosen.used and not format.width:
        return Cells(changed(format, settled=True), {}, ())
    matrix, encoding = _encoded(table, chosen, of_edges)
    if not format.settled:
        described = {"encoding": msgspec.to_builtins(encoding), "uncoded": uncoded_fields(encoding, not of_edges)}
        format = changed(format, **described, guessed=named is None)
    format, columns = with_features(format, matrix, str(table.path))
    columns |= {LEVELS + name: _levels(table, table.require(name, flag)) for name in level_fields(encoding)}
    if format.uncoded:
        places = [table.find(name) if name else None for name in format.uncoded]

        def numbers(batch: Any) -> Array:
            return np.column_stack(
                [np.zeros(len(batch)) if at is None else numbers_with_gaps(batch, at) for at in places]
            )

        read = table.read([at for at in places if at is not None] or [0], numbers)
        columns[UNCODED] = to_arrow(np.concatenate(list(read)).astype(np.float64))
    return Cells(format, columns, chosen.used)


def with_features(format: TableFormat, matrix: Array | SparseMatrix, where: str) -> tuple[TableFormat, dict[str, Any]]:
    if (width := matrix.shape[1]) > MAX_FEATURES:
        raise InputError(f"{where}: has {width:,} features, and a stream's limit is {MAX_FEATURES:,}. Give fewer.")
    if not format.settled:
        format = changed(format, settled=True, width=width, sparse=isinstance(matrix, SparseMatrix))
    if width != format.width:
        raise InputError(f"{where}: has {width:,} features a row, and the stream has {format.width:,}. Give the same.")
    if not format.sparse:
        matrix = as_dense(matrix)
    elif isinstance(matrix, np.ndarray):
        rows = scipy.sparse.csr_array(matrix)
        matrix = SparseMatrix(rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data, width)
    return format, {FEATURES: to_arrow(matrix)}


def database_cells(
    name: str, table: TableReader, format: TableFormat, source: TableSource, taken: set[int | None], labelled: bool
) -> Cells:
    """`taken` are the columns of its id, its references and its label, which the caller reads."""
    entry, schema, fixed = source.entry, format.schema or {}, _encoding(format)
    assert entry
    telling = {at for at, one in enumerate(table.names) if labelled and plain(one) in TELLING_NAMES}
    ignored = {*column_list(table, entry.ignore or [], "the schema's 'ignore'"), *telling, *taken} - {None}
    entry = changed(entry, id=None, label=None, split=None, as_of=None, references={})
    if format.settled:
        kinds, unused = schema["columns"], schema.get("unused", ())
        kept = column_list(table, [*kinds, *filter(None, [entry.time])], "a column of the stream's first rows")
        named = [column for column in kinds if column not in unused]
        ignored, entry = {*range(len(table.names))} - {*kept}, changed(entry, columns=kinds, feature_columns=named)
        entry = changed(entry, categorical=None)
    entry = changed(entry, ignore=[table.unique_name(at) for at in ignored if at is not None])
    models = (one.model for one in (fixed.fields if fixed else ()) if isinstance(one, TextEmbedding))
    options = replace(source.options, split=None, as_of=None, text_model=next(models, source.options.text_model))
    with Workspace() as workspace:
        own = DatabaseTable(name, entry, table, options, fixed, workspace)
        own.scan(None)
        own.store({})
        columns = {key: to_arrow(column) for key, column in own.columns.items()}
        features = None if format.settled and not fixed else own.features(None)
        found = features and features.encoder().encode(None, None, None)
    if not format.settled:
        described = msgspec.to_builtins(own.schema())
        format = changed(format, schema=schema | {key: described.get(key, []) for key in ("columns", "unused")})
        format = changed(format, encoding=found and msgspec.to_builtins(found[1]), guessed=not entry.feature_columns)
    format, more = with_features(format, found[0], str(table.path)) if found else (changed(format, settled=True), {})
    listed = (table.find(column) for column in (format.schema or {})["columns"])
    used = {at for at in (*listed, *column_list(table, (source.entry or entry).ignore or [], "")) if at is not None}
    return Cells(format, columns | more, used, own.own_times)


def _levels(table: TableReader, column: int) -> pa.Array:
    written, codes = coded(list(table.read([column], lambda batch: values.texts(batch, column))))
    return strings(whole_numbers([*map(category_text, written.to_pylist())])).take(codes)


def _encoding(format: TableFormat) -> Encoding | None:
    return msgspec.convert(format.encoding, Encoding) if format.encoding else None


def _encoded(table: TableReader, chosen: FeatureColumns, of_edges: bool) -> tuple[Array | SparseMatrix, Encoding]:
    reader = FeatureReader(table, chosen, Workspace(), of_edges=of_edges)
    for converted in table.read(chosen.used, reader.convert) if chosen.used else ():
        reader.add(converted)
    if (found := reader.finish()) is None:
        raise InputError(f"{table.path}: has no columns of features, and the stream's first rows had. Give the same.")
    return found
