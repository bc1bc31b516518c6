"""Tables whose columns have types: Parquet and its kin, and NumPy arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from graphmill.ingest.array_files import EDGE_NAMES, NamedArrays, edge_ends, load_npy
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Array, Workspace
from graphmill.support.errors import InputError

_SAMPLE_ROWS = 1000


class ColumnarTable(TableReader):
    """A file of Parquet, ORC or Arrow's own format, which Feather is too."""

    def __init__(self, path: Path, form: str, workspace: Workspace) -> None:
        self.path, self._form = path, form
        with self._opened() as file:
            super().__init__(path, (file.schema_arrow if form == "Parquet" else file.schema).names, workspace)
        if len(set(self.names)) < len(self.names):
            raise InputError(f"{path}: has two columns of the same name. Rename one.")

    def _sample(self) -> RowBatch | None:
        return next(map(decoded, self._batches(range(len(self.names)), _SAMPLE_ROWS)), None)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        for batch in self._batches(columns):
            yield partial(decoded, batch)

    def _batches(self, columns: Sequence[int], rows: int | None = None) -> Iterator[RowBatch]:
        names, first = [self.names[column] for column in columns], 0
        with self._opened() as file:
            for part in self._record_batches(file, names, rows):
                step = rows or self._workspace.rows_per_piece(part.nbytes // max(len(part), 1))
                step = max(len(part), 1) if self._form == "Parquet" else step
                for start in range(0, len(part), step):
                    arrays = dict(zip(columns, part.select(names).slice(start, step).columns, strict=True))
                    yield RowBatch(self, arrays, partial(row_place, self.path, first + start))
                first += len(part)

    def _record_batches(self, file: Any, names: list[str], rows: int | None) -> Iterator[pa.RecordBatch]:
        if self._form == "ORC":
            yield from (file.read_stripe(stripe, names) for stripe in range(file.nstripes))
        elif isinstance(file, pa.ipc.RecordBatchFileReader):
            yield from map(file.get_batch, range(file.num_record_batches))
        elif self._form == "Arrow":
            yield from file
        elif file.metadata.num_rows:
            group = file.metadata.row_group(0)
            values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
            row_bytes = max(group.total_byte_size, 8 * values) // max(group.num_rows, 1)
            size = rows or self._workspace.rows_per_piece(max(row_bytes, 16))
            yield from file.iter_batches(size, columns=names, use_threads=False)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:  # Arrow would take some paths as URLs.
                if self._form == "Parquet":  # Buffered, or Arrow reads each column of a row group whole.
                    yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
                else:
                    yield import_module("pyarrow.orc").ORCFile(file) if self._form == "ORC" else _open_ipc(file)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            cause = f"is truncated, damaged or not {self._form} ({error})"
            raise InputError(f"{self.path}: {cause}. Copy or save it again.") from error


def _open_ipc(file: BinaryIO) -> Any:
    """Arrow's files and its streams both end in .arrow."""
    try:
        return pa.ipc.open_file(file)
    except pa.ArrowInvalid:
        file.seek(0)
        return pa.ipc.open_stream(file)


def is_parquet(path: Path) -> bool:
    """For a file whose name does not say, as Hive's and a pipe's do not."""
    with suppress(pa.ArrowException, OSError), path.open("rb") as file:
        return pyarrow.parquet.read_metadata(file) is not None
    return False


class ArrayTable(TableReader):
    def __init__(self, path: Path, arrays: dict[str, Array], workspace: Workspace, *, named: bool = True) -> None:
        super().__init__(path, list(arrays), workspace, named=named)
        self._arrays = list(arrays.values())
        for name, array in arrays.items():
            if array.ndim not in (1, 2) or array.dtype.kind not in "biufUSM" or len(array) != len(self._arrays[0]):
                raise InputError(
                    f"{path}, array {name!r}: is {array.dtype} of shape {array.shape}. "
                    "The arrays are the columns of a table: give each one number, string or time a row."
                )

    def _sample(self) -> RowBatch | None:
        return self._batch(range(len(self.names)), 0, _SAMPLE_ROWS) if len(self._arrays[0]) else None

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        step = self._workspace.rows_per_piece(sum(max(self._arrays[column][:1].nbytes, 8) for column in columns))
        for start in range(0, len(self._arrays[0]), step):
            yield partial(self._batch, columns, start, start + step)

    def _batch(self, columns: Sequence[int], start: int, stop: int) -> RowBatch:
        arrays = {column: to_arrow(self._arrays[column][start:stop]) for column in columns}
        self._workspace.release(*self._arrays)
        return RowBatch(self, arrays, partial(row_place, self.path, start))


def open_array_table(path: Path, form: str, role: str, workspace: Workspace) -> TableReader:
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
        columns = list(array.T) if array.ndim == 2 and array.shape[1] and role != "features" else [array]
    return ArrayTable(path, {str(number): column for number, column in enumerate(columns, 1)}, workspace, named=False)


def decoded(batch: RowBatch) -> RowBatch:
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
