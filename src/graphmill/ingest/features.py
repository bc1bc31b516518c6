"""Feature rows, in any order and form, to the column that training reads: float32, sparse where that pays."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError

SPARSE_DENSITY, SPARSE_WIDTH = 0.12, 64
MAX_WIDTH = 1 << 24


@dataclass(frozen=True)
class FeatureRows:
    matrix: Array | SparseMatrix  # Mapped or in memory. A sparse one may hold zeros, and repeated or unsorted indices.
    where: str
    nodes: Array | None = None  # [rows]: each row's node, or -1 for none. None: row i is node i.


def dense_rows(array: Array, where: str) -> FeatureRows:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where}: holds {array.dtype} values, and features are numbers. Save them as float32.")
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise InputError(f"{where}: has shape {array.shape}, and features are a row a node. Give [nodes, features].")
    return FeatureRows(array[:, None] if array.ndim == 1 else array, where)


def check_length(rows: int, where: str, expected: int, counted_in: str) -> None:
    if rows != expected:
        raise InputError(
            f"{where}: has {rows:,} rows, but there are {expected:,} nodes in {counted_in}. "
            "Give one row for each node, in the same order."
        )


def build_features(
    rows: FeatureRows, num_nodes: int, workspace: Workspace, seen: Array | None = None
) -> Array | SparseMatrix:
    """Nodes without a row get zeros. The nodes of the mask `seen`, by default all, decide whether it is sparse."""
    matrix, width = rows.matrix, rows.matrix.shape[1]
    if width > MAX_WIDTH:
        raise InputError(f"{rows.where}: has {width:,} features, and the limit is {MAX_WIDTH:,}. Number them from 0.")
    if seen is not None and rows.nodes is not None:
        seen = np.append(seen, False)[rows.nodes]
    counted = seen if seen is not None and width >= SPARSE_WIDTH and seen.any() else None
    nonzero = _check_values(rows, counted, workspace)
    among = len(matrix) if counted is None else np.count_nonzero(counted)
    sparse = width >= SPARSE_WIDTH and nonzero <= SPARSE_DENSITY * among * width
    nodes = np.arange(len(matrix), dtype=np.int32) if rows.nodes is None else rows.nodes
    row_of = np.full(num_nodes + 1, -1, np.int32)  # The spare last place takes the rows of no node.
    row_of[nodes] = np.arange(len(nodes), dtype=np.int32)
    row_of = row_of[:-1]
    workspace.count("nodes_without_features", np.count_nonzero(row_of < 0), "nodes without features (given zeros)")
    in_order = len(matrix) == num_nodes and bool((np.diff(row_of) == 1).all()) and row_of[0] == 0
    if isinstance(matrix, SparseMatrix):
        entries = _sparse_pieces(matrix, row_of, width if not sparse else 1, workspace)
        return _write_sparse(entries, width, workspace) if sparse else _densify(entries, width, workspace)
    if in_order and not sparse and matrix.dtype == np.float32 and matrix.flags.c_contiguous:
        return matrix
    pieces = (piece for _, piece in workspace.pieces(matrix)) if in_order else _gather(matrix, row_of, workspace)
    if sparse:
        return _write_sparse(map(_sparsify, pieces), width, workspace)
    result = workspace.new_array(np.float32, (width,))
    for piece in pieces:
        result.append(piece)
    return result.finish()


def take_dense(matrix: Array | SparseMatrix, rows: Array, workspace: Workspace) -> Array:
    """`matrix[rows]`, a piece at a time."""
    if isinstance(matrix, SparseMatrix):
        return _densify(_sparse_pieces(matrix, rows, matrix.width, workspace), matrix.width, workspace)
    result = workspace.new_array(np.float32, matrix.shape[1:])
    for piece in _gather(matrix, rows, workspace):
        result.append(piece)
    return result.finish()


def as_float32(values: Array, place: Callable[[int], str]) -> Array:
    """Refuse what is not finite in 32 bits. `place` names a position in the flattened values."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    finite = np.isfinite(narrow)
    if not finite.all():
        position = int(np.argmin(finite.reshape(-1)))
        value = values.flat[position]
        cause = "is NaN" if np.isnan(value) else "is infinite" if np.isinf(value) else f"{value} overflows float32"
        raise InputError(f"{place(position)}: the value {cause}. Replace it with a finite number, such as 0.")
    return narrow


def _check_values(rows: FeatureRows, counted: Array | None, workspace: Workspace) -> int:
    """Returns the number of values that are not zero, in the rows of the mask `counted`, or in all."""
    matrix, width = rows.matrix, rows.matrix.shape[1]
    first = nonzero = 0

    def place(position: int) -> str:
        if isinstance(matrix, SparseMatrix):
            row = int(np.searchsorted(matrix.offsets, first + position, "right")) - 1
            column = int(matrix.indices[first + position])
        else:
            row, column = divmod(first * width + position, width)
        return f"{rows.where}, row {row}, column {column} (counted from 0)"

    for first, piece in workspace.pieces(matrix.values if isinstance(matrix, SparseMatrix) else matrix):
        filled = as_float32(piece, place) != 0
        if counted is not None and isinstance(matrix, SparseMatrix):
            filled &= counted[np.searchsorted(matrix.offsets, np.arange(first, first + len(piece)), "right") - 1]
        elif counted is not None:
            filled = filled[counted[first : first + len(piece)]]
        nonzero += int(np.count_nonzero(filled))
    return nonzero


def _gather(matrix: Array, row_of: Array, workspace: Workspace) -> Iterator[Array]:
    step = max(1, min(workspace.spare() // 4, 256 << 20) // (matrix.shape[1] * max(matrix.itemsize, 4) + 32))
    for start in range(0, len(row_of), step):
        rows = row_of[start : start + step]
        piece = workspace.take(matrix, np.maximum(rows, 0))
        piece[rows < 0] = 0
        yield from (part for _, part in workspace.pieces(piece))


def _sparsify(piece: Array) -> SparseMatrix:
    piece = piece.astype(np.float32, copy=False)
    rows, columns = np.nonzero(piece != 0)
    offsets = np.searchsorted(rows, np.arange(len(piece) + 1))
    return SparseMatrix(offsets, columns.astype(np.int32), piece[rows, columns], piece.shape[1])


def _sparse_pieces(matrix: SparseMatrix, row_of: Array, row_cost: int, workspace: Workspace) -> Iterator[SparseMatrix]:
    """The nodes' rows, with indices ascending, repeats summed and zeros left out."""
    lengths = np.append(np.diff(matrix.offsets), 0)[row_of]
    cost = np.cumsum(lengths + row_cost) // max(min(workspace.spare() // 128, 1 << 22), 1)
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(cost)) + 1).tolist(), len(row_of)]):
        counts = lengths[start:stop]
        shifts = matrix.offsets[row_of[start:stop]] - (np.cumsum(counts) - counts)
        entries = np.repeat(shifts, counts) + np.arange(counts.sum())
        keys = np.repeat(np.arange(stop - start) * matrix.width, counts) + workspace.take(matrix.indices, entries)
        values = workspace.take(matrix.values, entries).astype(np.float32, copy=False)
        if (np.diff(keys) <= 0).any():
            keys, inverse = np.unique(keys, return_inverse=True)
            values = np.bincount(inverse, values).astype(np.float32)
        rows, columns = np.divmod(keys[values != 0], matrix.width)
        offsets = np.searchsorted(rows, np.arange(stop - start + 1))
        yield SparseMatrix(offsets, columns.astype(np.int32), values[values != 0], matrix.width)


def _write_sparse(pieces: Iterable[SparseMatrix], width: int, workspace: Workspace) -> SparseMatrix:
    offsets, indices, values = (workspace.new_array(dtype) for dtype in (np.int64, np.int32, np.float32))
    offsets.append(np.zeros(1, np.int64))
    total = 0
    for piece in pieces:
        offsets.append(piece.offsets[1:] + total)
        indices.append(piece.indices)
        values.append(piece.values)
        total += len(piece.values)
    return SparseMatrix(offsets.finish(), indices.finish(), values.finish(), width)


def _densify(pieces: Iterable[SparseMatrix], width: int, workspace: Workspace) -> Array:
    result = workspace.new_array(np.float32, (width,))
    for piece in pieces:
        result.append(piece.dense())
    return result.finish()
