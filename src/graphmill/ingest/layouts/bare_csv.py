"""The CSV files inside OGB's and GraphBolt's folders: numbers and commas, with no header."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, values
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.workspace import Array, Workspace
from graphmill.kernels.cpu.strings import parse_integers
from graphmill.support.errors import InputError


def read_integers(path: Path, workspace: Workspace, width: int | None = None) -> Array:
    """int64 [rows, columns], mapped."""
    return _read(path, np.int64, workspace, width, lambda batch: _stacked(batch, _integers))


def read_numbers(path: Path, workspace: Workspace) -> Array:
    """float64 [rows, columns], mapped, with NaN for a blank."""
    return _read(path, np.float64, workspace, None, lambda batch: _stacked(batch, values.numbers))


def read_features(path: Path, workspace: Workspace) -> Array:
    """float32 [rows, columns], mapped."""
    return _read(path, np.float32, workspace, None, lambda batch: values.feature_matrix(batch, list(batch.columns)))


def _read(
    path: Path, dtype: DTypeLike, workspace: Workspace, width: int | None, convert: Callable[[RowBatch], Array]
) -> Array:
    table = TextTable(path, None, Options(), workspace)
    found = len(table.names)
    if width and found and found != width:
        raise InputError(f"{path}, line 1: has {found} fields, and this file should have {width}. Fetch it again.")
    result = workspace.new_array(dtype, (found or width or 1,))
    for rows in table.read(range(found), convert):
        result.append(rows)
    return result.finish()


def _stacked(batch: RowBatch, convert: Callable[[RowBatch, int], Array]) -> Array:
    return np.stack([convert(batch, column) for column in batch.columns], axis=1)


def _integers(batch: RowBatch, column: int) -> Array:
    plain = parse_integers(*values.string_buffers(batch.columns[column]))
    if plain is not None:
        return plain
    numbers = values.numbers(batch, column)  # such as 1.0e+00, which is how numpy.savetxt writes 1
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) <= 2**53)
    if not whole.all():
        row = int(np.argmin(whole))
        raise batch.fault(row, column, f"{batch.columns[column][row].as_py()!r} is not a whole number. Correct it.")
    return numbers.astype(np.int64)
