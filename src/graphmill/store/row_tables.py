"""A stream's rows, table by table: edges with their own columns, nodes of several types, or a database's tables.

Each is an Arrow table in the order of arrival. Its columns are a store's, and those named here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
RowTables: TypeAlias = Mapping[str, pa.Table]

UNDATED = -(2**63)  # The time of a row that has none yet.
LATEST = 2**63 - 1
# Text. A database's references have the user's names after `database.REFERENCE`.
ID, SOURCE, TARGET, LABEL_TEXT = ":id", ":source", ":target", ":label"
# In the stream's time: when the row arrived, and when its label was known. The second is UNDATED without a label.
ARRIVAL, KNOWN = ":arrival", ":known"
KEY = ":key "  # ahead of the name of a column of ids, for their hashes
LABELS_OF = ":labels "  # ahead of a table's name, for the labels that came apart from its rows
SEPARATOR = "\x1f"  # between the classes of one label


def numbers(table: pa.Table, column: str) -> Array:
    """Without a copy, where the table is in one piece."""
    return np.asarray(table[column].to_numpy())


def with_column(table: pa.Table, name: str, values: Array | pa.Array) -> pa.Table:
    column = pa.array(values) if isinstance(values, np.ndarray) else values
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def stacked(parts: Sequence[pa.Table]) -> pa.Table:
    """A column that some lack is null there, and whole numbers beside others become floats."""
    table = pa.concat_tables(parts, promote_options="permissive")
    for name in searched_columns(table):
        if table[name].null_count:
            table = with_column(table, name, table[name].fill_null(UNDATED))
    return table.select(sorted(table.column_names)).combine_chunks()


def join_tables(parts: Sequence[RowTables]) -> RowTables:
    names = sorted({name for part in parts for name, table in part.items() if len(table)})
    return {name: stacked([part[name] for part in parts if len(part.get(name, ()))]) for name in names}


def between(table: pa.Table, start: int, stop: int) -> pa.Table:
    """By arrival, which ascends."""
    first, last = numbers(table, ARRIVAL).searchsorted([start, stop]).tolist()
    return table.slice(first, max(0, last - first))


def each_table(tables: RowTables, change: Callable[[pa.Table], pa.Table]) -> RowTables:
    return {name: change(table) for name, table in tables.items()}


def expires(name: str, table: pa.Table) -> bool:
    """Nodes stay, since a later edge may name them."""
    return SOURCE in table.column_names or name.startswith(LABELS_OF)


def arrived_within(table: pa.Table, start: int, stop: int) -> pa.Table:
    """As rows of a slice of those times. A label without a time is known at its end."""
    arrival = numbers(table, ARRIVAL)
    clipped = np.clip(arrival, start, stop - 1)
    if LABEL_TEXT in table.column_names:
        known, labelled = numbers(table, KNOWN), np.asarray(table[LABEL_TEXT].is_valid())
        known = np.maximum(np.where((known == UNDATED) & (arrival == UNDATED), stop - 1, known), clipped)
        table = with_column(table, KNOWN, np.where(labelled, known, UNDATED))
    return with_column(table, ARRIVAL, clipped).take(np.argsort(clipped, kind="stable"))


def searched_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name.startswith(KEY) or name == KNOWN]


def pack_tables(tables: RowTables) -> dict[str, Array]:
    """Each in Arrow's IPC format, and for each column that is searched, the order that sorts it."""
    arrays: dict[str, Array] = {}
    for name, table in tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        arrays[f"rows/{name}"] = np.frombuffer(sink.getvalue(), np.int64)  # So that it is aligned in the file.
    return arrays | {f"order/{name}": order for name, order in sort_orders(tables).items()}


def sort_orders(tables: RowTables) -> dict[str, Array]:
    return {
        f"{name}/{column}": np.argsort(numbers(table, column), kind="stable")
        for name, table in tables.items()
        for column in searched_columns(table)
    }


def unpack_table(packed: Array) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(packed)).read_all()
