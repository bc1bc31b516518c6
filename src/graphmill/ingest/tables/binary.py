"""Tables whose columns have types: Parquet, and NumPy arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from graphmill.ingest.array_files import NamedArrays, edge_ends, load_npy
from graphmill.ingest.layouts.named_arrays import EDGE_NAMES
from graphmill.ingest.tables.table import Batch, Table
from graphmill.ingest.workspace import Array, Workspace
from graphmill.support.errors import InputError

_SAMPLE_ROWS = 1000


class ParquetTable(Table):
    """One file, or a folder of them with the same columns, as Spark writes it."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self._files = sorted(path.glob("[!._]*.parquet")) if path.is_dir() else [path]
        if not self._files:
            raise InputError(f"{path}: has no Parquet files. Check the path.")
        with _opened(self._files[0]) as file:
            super().__init__(path, file.schema_arrow.names, workspace)
        if len(set(self.names)) < len(self.names):
            raise InputError(f"{path}: has two columns of the same name. Rename one.")

    def _sample(self) -> Batch | None:
        return next(self._batches(range(len(self.names)), _SAMPLE_ROWS), None)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], Batch]]:
        for batch in self._batches(columns):
            yield partial(decoded, batch)

    def _batches(self, columns: Sequence[int], rows: int | None = None) -> Iterator[Batch]:
        names = [self.names[column] for column in columns]
        for path in self._files:
            with _opened(path) as file:
                if file.schema_arrow.names != self.names:
                    raise InputError(f"{path}: has other columns than {self._files[0]}. Give every part the same.")
                if not file.metadata.num_rows:
                    continue
                group = file.metadata.row_group(0)
                values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
                row_bytes = max(group.total_byte_size, 8 * values) // max(group.num_rows, 1)
                first = 0
                size = rows or self._workspace.rows_per_piece(max(row_bytes, 16))
                for part in file.iter_batches(size, columns=names, use_threads=False):
                    arrays = dict(zip(columns, part.select(names).columns, strict=True))
                    batch = Batch(self, arrays, partial(row_place, path, first))
                    yield decoded(batch) if rows else batch
                    first += part.num_rows


class ArrayTable(Table):
    def __init__(self, path: Path, arrays: dict[str, Array], workspace: Workspace, *, named: bool = True) -> None:
        super().__init__(path, list(arrays), workspace, named=named)
        self._arrays = list(arrays.values())
        for name, array in arrays.items():
            if array.ndim not in (1, 2) or array.dtype.kind not in "biufUSM" or len(array) != len(self._arrays[0]):
                raise InputError(
                    f"{path}, array {name!r}: is {array.dtype} of shape {array.shape}. "
                    "The arrays are the columns of a table: give each one number, string or time a row."
                )

    def _sample(self) -> Batch | None:
        return self._batch(range(len(self.names)), 0, _SAMPLE_ROWS) if len(self._arrays[0]) else None

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], Batch]]:
        step = self._workspace.rows_per_piece(sum(max(self._arrays[column][:1].nbytes, 8) for column in columns))
        for start in range(0, len(self._arrays[0]), step):
            yield partial(self._batch, columns, start, start + step)

    def _batch(self, columns: Sequence[int], start: int, stop: int) -> Batch:
        arrays = {column: to_arrow(self._arrays[column][start:stop]) for column in columns}
        self._workspace.release(*self._arrays)
        return Batch(self, arrays, partial(row_place, self.path, start))


def open_array_table(path: Path, form: str, role: str, workspace: Workspace) -> Table:
    if form == "npy":
        array = load_npy(path)
    else:
        arrays = NamedArrays(path, workspace)
        name = arrays.names[0] if len(arrays.names) == 1 else arrays.find(EDGE_NAMES if role == "edges" else ())
        if name is None or (role != "edges" and arrays[name].ndim == 1):
            if not arrays.names or "format" in arrays.names:
                raise InputError(f"{path}: is not a table of {role}. Save its columns as arrays, such as src and dst.")
            return ArrayTable(path, {name: arrays[name] for name in arrays.names}, workspace)
        array = arrays[name]
    if array.dtype.names:
        return ArrayTable(path, {name: array[name] for name in array.dtype.names}, workspace)
    if role == "edges" and not (array.ndim == 2 and 2 < array.shape[1] <= min(len(array), 16)):
        columns = list(edge_ends(array, str(path)))
    else:
        columns = list(array.T) if array.ndim == 2 and array.shape[1] else [array]
    return ArrayTable(path, {str(number): column for number, column in enumerate(columns, 1)}, workspace, named=False)


@contextmanager
def _opened(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        # Buffered, or Arrow reads each column of a row group whole. From a file, or it takes some paths as URLs.
        with path.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{path}: is truncated, damaged or not Parquet ({error}). Copy or save it again.") from error


def decoded(batch: Batch) -> Batch:
    for column, array in batch.columns.items():
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_large_string(array.type) or pa.types.is_string_view(array.type):
            array = array.cast(pa.string())
        batch.columns[column] = array
    return batch


def to_arrow(rows: Array) -> pa.Array:
    values = np.array(rows, rows.dtype.newbyteorder("="), order="C").reshape(-1)
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]")
    elif values.dtype.kind == "f" and values.itemsize not in (4, 8):
        values = values.astype(np.float64)
    array = pa.array(values)
    return array if rows.ndim == 1 else pa.FixedSizeListArray.from_arrays(array, rows.shape[1])


def row_place(path: Path, first: int, row: int) -> str:
    return f"{path}, row {first + row} (counted from 0)"
