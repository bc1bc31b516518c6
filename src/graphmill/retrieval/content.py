"""What the nodes' own columns tell: vectors whose cosines are their likeness, and the values that trees read."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from graphmill.features.cells import dense
from graphmill.features.planning import sample_of
from graphmill.features.tables import Table, Tables
from graphmill.kernels.cpu.jit import Array
from graphmill.retrieval.plan import NodeColumn, SignalPlan, read_by_trees

MAX_LEVELS, WIDTH = 255, 192  # of a category; of the vectors

_SAMPLE_ROWS, _PIECE_ROWS = 30_000, 1 << 15


class Content(NamedTuple):
    source_values: Array  # float32 [sources, columns], with a category as its place among the planned levels
    target_values: Array
    vectors: Array  # float32 [targets, width], of length 1 or 0


def plan_columns(table: Table, seen: Array, left_out: Collection[str]) -> list[NodeColumn]:
    """`seen` are the nodes that training may look at. Dates are not read, since a later one would tell the future."""
    columns, some = list[NodeColumn](), seen[sample_of(len(seen), _SAMPLE_ROWS)]
    for name, cells in sorted(table.columns.items()):
        if name in left_out or cells.kind == "date":
            continue
        if cells.kind == "category":
            codes, counts = np.unique((own := cells.read(some))[own >= 0].astype(np.int64), return_counts=True)
            usual, levels = codes[np.argsort(-counts, kind="stable")[:MAX_LEVELS]], cells.levels()
            columns += [NodeColumn(name, "category", tuple(sorted(levels[at] for at in usual)))] * (len(usual) > 1)
        else:
            columns.append(NodeColumn(name, "number" if cells.kind == "number" else "matrix"))
    return columns


def read_content(tables: Tables, plan: SignalPlan, seen: Array) -> Content:
    """The vectors' scales and axes are those of the targets `seen`."""
    ends = (tables[plan.link.start], plan.source_columns), (tables[plan.link.end], plan.target_columns)
    values = [_values(table, read_by_trees(columns), np.arange(table.count)) for table, columns in ends]
    return Content(values[0], values[1], _vectors(*ends[1], seen[sample_of(len(seen), _SAMPLE_ROWS)]))


def _values(table: Table, columns: list[NodeColumn], rows: Array) -> Array:
    out = np.empty((len(rows), len(columns)), np.float32)
    for at, column in enumerate(columns):
        cells = table.column(column.name, column.kind)
        read = cells.recode(column.levels) if cells.recode else cells.read
        out[:, at] = (
            np.where((own := read(rows)) < 0, np.nan, own) if column.levels else np.clip(read(rows), -1e30, 1e30)
        )
    return out


def _vectors(table: Table, columns: list[NodeColumn], sample: Array) -> Array:
    """Each column weighs alike, and a rare level or word more than a common one."""
    if not (columns and len(sample)):
        return np.zeros((table.count, 0), np.float32)
    readers, axes = [_Block(table, column, sample) for column in columns], None

    def joined(rows: Array) -> Any:
        return scipy.sparse.hstack([scipy.sparse.csr_array(one.read(rows)) for one in readers], "csr", np.float32)

    if (fitted := joined(sample)).shape[1] > WIDTH:
        from sklearn.utils.extmath import randomized_svd

        axes = randomized_svd(fitted, WIDTH, n_iter=3, random_state=0)[2].T
    centre = np.asarray(fitted.mean(0)) if axes is None else fitted.mean(0) @ axes
    out = np.empty((table.count, len(centre)), np.float32)
    for start in range(0, table.count, _PIECE_ROWS):
        rows = joined(np.arange(start, min(table.count, start + _PIECE_ROWS)))
        has_any = (abs(rows).sum(1) > 0)[:, None]
        out[start : start + _PIECE_ROWS] = unit_rows(
            ((dense(rows) if axes is None else rows @ axes) - centre) * has_any
        )
    return out


def unit_rows(rows: Array) -> Array:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-9), np.float32)


class _Block:
    def __init__(self, table: Table, column: NodeColumn, sample: Array) -> None:
        self._table, self._column, fitted = table, column, self._raw(table, column, sample)
        self._centre: Array | None = None
        if column.kind == "number":
            self._sorted = np.sort(fitted[np.isfinite(fitted)])
        elif fitted.min() >= 0 and (present := np.asarray((fitted > 0).mean(0)).ravel()).mean() < 0.5:
            self._scale = np.log((1 + 1e-3) / (present + 1e-3))  # inverse document frequency
        else:
            self._centre, self._scale = dense(fitted).mean(0), 1 / (dense(fitted).std(0) + 1e-9)

    @staticmethod
    def _raw(table: Table, column: NodeColumn, rows: Array) -> Any:
        if column.kind == "matrix":
            own = table.column(column.name, "matrix", "terms").read(rows)
            return np.nan_to_num(own.astype(np.float32)) if isinstance(own, np.ndarray) else scipy.sparse.csr_array(own)
        values = _values(table, [column], rows)[:, 0]
        if column.kind == "number":
            return values
        known = np.flatnonzero(values >= 0)
        return scipy.sparse.csr_array(
            (np.ones(len(known)), (known, values[known].astype(int))), (len(rows), len(column.levels))
        )

    def read(self, rows: Array) -> Any:
        raw = self._raw(self._table, self._column, rows)
        if self._column.kind == "number":  # Its quantile, as an angle: near values have a cosine near 1.
            places = self._sorted.searchsorted(raw) + self._sorted.searchsorted(raw, "right")
            angles = np.pi * places / max(1, 2 * len(self._sorted))
            return np.column_stack([np.cos(angles), np.sin(angles)]) * np.isfinite(raw)[:, None]
        if self._centre is not None:
            return unit_rows(np.clip((dense(raw) - self._centre) * self._scale, -10, 10))
        scaled = scipy.sparse.csr_array(raw) * self._scale
        return scaled * (1 / np.maximum(np.sqrt((scaled * scaled).sum(1)), 1e-9))[:, None]
