"""Writing results as CSV or Parquet, a piece at a time, and under their name only once they are whole."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from graphmill.support.errors import InputError
from graphmill.support.files import replacing

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^([=@\t\r]|[+-].*[^0-9.])"  # Text that a spreadsheet would run. A plain signed number is not.

log = logging.getLogger("graphmill")


class TableFile:
    def __init__(self, path: Path, *, force: bool, for_spreadsheet: bool) -> None:
        self.path, self.for_spreadsheet = path, for_spreadsheet
        self.gzipped = path.suffix.lower() == ".gz"
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if self.suffix not in _DELIMITERS and (self.suffix != ".parquet" or self.gzipped):
            raise InputError(f"{path}: its ending names no format. End it in .parquet, .csv, .tsv or .csv.gz.")
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file.")
        if path.exists() and not force:
            raise InputError(f"{path}: is already there. Choose another name, or add --force to replace it.")
        self.rows = 0
        self.columns: list[str] = []
        self._warned = False

    @contextmanager
    def writing(self) -> Iterator[Callable[[pa.Table], None]]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial, ExitStack() as stack:
            sink = stack.enter_context(pa.output_stream(str(partial), "gzip" if self.gzipped else None))
            writer = None

            def write(table: pa.Table) -> None:
                nonlocal writer
                table = self._flatten(table) if self.suffix in _DELIMITERS else table
                if writer is None:
                    writer, self.columns = stack.enter_context(self._open(sink, table.schema)), table.column_names
                writer.write_table(table)
                self.rows += len(table)

            yield write

    def _open(self, sink: pa.NativeFile, schema: pa.Schema) -> pyarrow.csv.CSVWriter | pyarrow.parquet.ParquetWriter:
        if self.suffix == ".parquet":
            return pyarrow.parquet.ParquetWriter(sink, schema, use_dictionary=["prediction"])
        options = pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[self.suffix])
        return pyarrow.csv.CSVWriter(sink, schema, write_options=options)

    def _flatten(self, table: pa.Table) -> pa.Table:
        """Text files have no lists, so a vector becomes a column for each of its numbers."""
        columns: dict[str, object] = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_fixed_size_list(column.type):
                vectors = pc.list_flatten(column).to_numpy().reshape(len(table), column.type.list_size)
                columns |= {f"{name}_{at}": values for at, values in enumerate(vectors.T)}
            elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
                columns[name] = self._guard(name, column)
            else:
                columns[name] = column
        return pa.table(columns)

    def _guard(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if self.for_spreadsheet:
            return pc.replace_substring_regex(column, _FORMULA, r"'\1")
        if not self._warned and pc.any(pc.match_substring_regex(column, _FORMULA)).as_py():
            self._warned = True
            log.warning(
                f"{self.path}: column {name!r} holds text that a spreadsheet would take for a formula. It is written "
                "as it came; add --for-spreadsheet to put an apostrophe before it."
            )
        return column
