"""Writing results as CSV or Parquet, a piece at a time, and under their name only once they are whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from graphmill.support.errors import InputError
from graphmill.support.files import check_not_an_input, replacing
from graphmill.support.spreadsheets import Escaper

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


class TableFile:
    def __init__(self, path: Path, *, force: bool, verbatim: bool, inputs: Iterable[Path | None] = ()) -> None:
        self.path, self._escaper = path, Escaper(verbatim)
        self.gzipped = path.suffix.lower() == ".gz"
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if self.suffix not in _DELIMITERS and (self.suffix != ".parquet" or self.gzipped):
            raise InputError(f"{path}: its ending names no format. End it in .parquet, .csv, .tsv or .csv.gz.")
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file.")
        check_not_an_input(path, inputs)
        if path.exists() and not force:
            raise InputError(f"{path}: is already there. Choose another name, or add --force to replace it.")
        self.rows = 0
        self.columns: list[str] = []

    @property
    def escaped(self) -> int:
        """How many cells got an apostrophe."""
        return self._escaper.count

    @contextmanager
    def writing(self) -> Iterator[Callable[[pa.Table], None]]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial, ExitStack() as stack:
            sink = stack.enter_context(pa.output_stream(str(partial), "gzip" if self.gzipped else None))
            writer = None

            def write(table: pa.Table) -> None:
                nonlocal writer
                table = self._as_text(table) if self.suffix in _DELIMITERS else table
                if writer is None:
                    self.columns = header = table.column_names
                    if self.suffix in _DELIMITERS:
                        header = [*map(self._escaper.cell, header)]
                    writer = stack.enter_context(self._open(sink, table.rename_columns(header).schema))
                writer.write_table(table)
                self.rows += len(table)

            yield write
        self._escaper.announce(self.path)

    def _open(self, sink: pa.NativeFile, schema: pa.Schema) -> pyarrow.csv.CSVWriter | pyarrow.parquet.ParquetWriter:
        if self.suffix == ".parquet":
            # The extremes of floats would double the time of writing, and let no reader skip rows that are not sorted.
            keys = [field.name for field in schema if not pa.types.is_floating(field.type)]
            return pyarrow.parquet.ParquetWriter(
                sink, schema, use_dictionary=["prediction"], write_statistics=keys, write_page_checksum=True
            )
        options = pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[self.suffix])
        return pyarrow.csv.CSVWriter(sink, schema, write_options=options)

    def _as_text(self, table: pa.Table) -> pa.Table:
        """Text files have no lists, so a vector becomes a column for each of its numbers."""
        columns: dict[str, object] = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_fixed_size_list(column.type):
                vectors = pc.list_flatten(column).to_numpy().reshape(len(table), column.type.list_size)
                columns |= {f"{name}_{at}": values for at, values in enumerate(vectors.T)}
            else:
                columns[name] = self._escaper.column(column)
        return pa.table(columns)
