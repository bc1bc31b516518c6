"""A segment of a stream's store: records in one file, with indexes to find a node's edges, features and label."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.store.columns import Text, names_to_arrow
from graphmill.store.manifest import SegmentFile
from graphmill.store.records import Array, Records, as_text, join, last_rows
from graphmill.store.row_tables import pack_tables, sort_orders, unpack_table
from graphmill.store.tensors import Arrays, read_tensors, under, write_tensors
from graphmill.support.errors import InputError
from graphmill.support.files import is_plain_name

FORMAT = "graphmill-segment"
MAX_ROWS = 2**31 - 1
_REMEDY = "Restore the stream's folder from a copy."


@dataclass(frozen=True, eq=False)
class Segment:
    file: SegmentFile
    records: Records  # as `join` returns them
    offsets: Array  # [nodes + 1]: the edges into node v are the rows `order[offsets[v]:offsets[v + 1]]`
    order: Array  # [edges], ascending within a node, so that those which expired come first
    feature_rows: Array  # [nodes]: the last of a node's, which follow one another; or -1
    label_rows: Array  # [nodes], or -1
    orders: Arrays  # by "table/column": the rows in the order of that column

    @classmethod
    def open(cls, store: Path, file: SegmentFile, verify: bool = False) -> Segment:
        if not is_plain_name(file.name):
            raise InputError(f"{store}: its manifest names {file.name!r}, outside the store. {_REMEDY}")
        arrays, _ = read_tensors(
            store / file.name, FORMAT, remedy=_REMEDY, mapped=True, checksum=file.checksum, verify=verify
        )
        columns: dict[str, Any] = {
            column.name: arrays[column.name] if column.name in arrays else unpack_strings(arrays, column.name)
            for column in fields(Records)[:-1]
            if column.name in arrays or column.name != "feature_times"  # Version 1 of a stream did not date them.
        }
        tables = {name: unpack_table(packed) for name, packed in sorted(under("rows/", arrays).items())}
        indexes = {index.name: arrays[index.name] for index in fields(cls)[2:-1]}
        return cls(file, Records(**columns, tables=tables), **indexes, orders=under("order/", arrays))

    @classmethod
    def in_memory(cls, file: SegmentFile, records: Records) -> Segment:
        joined = join([records])
        return cls(file, joined, **_indexes(joined), orders=sort_orders(joined.tables))

    def before(self, stop: int) -> Segment:
        """Without the rows from that time on. If it has any, the rest are copied into memory."""
        if (kept := self.records.before(stop)).row_bytes == self.records.row_bytes:
            return self
        return Segment.in_memory(self.file, kept)


def _indexes(records: Records) -> Arrays:
    offsets, order = by_target(records.targets, nodes := len(records.ids))
    rows = {
        "feature_rows": last_rows(records.feature_nodes, nodes),
        "label_rows": last_rows(records.label_nodes, nodes),
    }
    return {"offsets": offsets, "order": order, **rows}


def write_segment(path: Path, records: Records) -> SegmentFile:
    nodes = len(records.ids)
    if max(nodes, len(records.sources), len(records.labels)) > MAX_ROWS:
        raise InputError(f"{path.parent}: a slice has over {MAX_ROWS:,} rows, which is the limit. Use shorter slices.")
    arrays = pack_tables(records.tables)
    for name, column in ((one.name, getattr(records, one.name)) for one in fields(Records)[:-1]):
        arrays |= {name: column} if isinstance(column, np.ndarray) else pack_strings(column, name)
    checksum = write_tensors(path, FORMAT, arrays | _indexes(records))
    return SegmentFile(path.name, path.stat().st_size, checksum)


def by_target(targets: Array, nodes: int) -> tuple[Array, Array]:
    """(offsets, order) of the edges by target, which keep their order within each."""
    offsets = np.concatenate([[0], np.cumsum(np.bincount(targets, minlength=nodes))]).astype(np.int64)
    packed = targets.astype(np.int64) << 32 | np.arange(len(targets))  # A plain sort is many times faster than argsort.
    packed.sort()
    return offsets, packed.astype(np.int32)


def pack_strings(values: pa.Array, name: str) -> Arrays:
    text = as_text(values)
    return {f"{name}.offsets": text.offsets, f"{name}.utf8": text.utf8}


def unpack_strings(arrays: Arrays, name: str) -> pa.Array:
    return names_to_arrow(Text(arrays[f"{name}.offsets"], arrays[f"{name}.utf8"]))
