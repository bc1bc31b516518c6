"""Where a database's tables lie: in files of their own, or in one SQLite or DuckDB file, which is only ever read."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, open_table
from graphmill.ingest.tables.binary import decoded, row_place
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError, suggest
from graphmill.support.files import starts_with

_SAMPLE_ROWS = 1000
_SHADOW_TABLES = "data idx content docsize config segments segdir stat node rowid parent"  # of a virtual table


class ForeignKey(NamedTuple):
    columns: list[str]
    parent: str
    parent_columns: list[str]  # none stands for its primary key


class DeclaredKeys(NamedTuple):
    primary: list[str]
    foreign: list[ForeignKey]


class DatabaseFile(ABC):
    """Views are not read: their rows have no order, and they may compute anything."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.path, self._workspace = path, workspace

    @abstractmethod
    def tables(self) -> list[str]: ...

    @abstractmethod
    def columns(self, table: str) -> list[str]: ...

    @abstractmethod
    def keys(self, table: str) -> DeclaredKeys: ...

    @abstractmethod
    def batches(self, table: str, columns: list[str], rows: int) -> Iterator[list[pa.Array]]:
        """In one order, whichever columns are asked for."""

    def _unreadable(self, error: Exception) -> InputError:
        cause = str(error).partition("\n")[0][:300].removesuffix(".")
        return InputError(f"{self.path}: cannot be read: {cause}. Close what writes to it, or copy it again.")


class SqliteFile(DatabaseFile):
    """A column may hold values of any type, so all are read as text, as those of a CSV file are."""

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(f"{self.path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
                connection.execute("PRAGMA trusted_schema = OFF")
                yield connection
        except sqlite3.Error as error:
            raise self._unreadable(error) from None

    def _ask(self, query: str, *parameters: str) -> list[Any]:
        with self._connected() as connection:
            return connection.execute(query, parameters).fetchall()

    def tables(self) -> list[str]:
        found = self._ask("SELECT name, rootpage FROM sqlite_master WHERE type = 'table' ORDER BY name")
        virtual = tuple(f"{name}_" for name, page in found if not page)  # Such as a text index, with its own tables.
        inner = {prefix + part for prefix in virtual for part in _SHADOW_TABLES.split()}
        return [name for name, page in found if page and name not in inner and not name.startswith("sqlite_")]

    def columns(self, table: str) -> list[str]:
        return [name for (name,) in self._ask("SELECT name FROM pragma_table_xinfo(?) ORDER BY cid", table)]

    def keys(self, table: str) -> DeclaredKeys:
        primary = self._ask("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", table)
        foreign: dict[int, ForeignKey] = {}
        query = 'SELECT id, "from", "table", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq'
        for number, column, parent, target in self._ask(query, table):
            key = foreign.setdefault(number, ForeignKey([], parent, []))
            key.columns.append(column)
            key.parent_columns.extend([target] if target else [])
        return DeclaredKeys([name for (name,) in primary], list(foreign.values()))

    def blobs(self, table: str) -> list[str]:
        query = "SELECT name FROM pragma_table_xinfo(?) WHERE type LIKE '%blob%'"
        return [name for (name,) in self._ask(query, table)]

    def batches(self, table: str, columns: list[str], rows: int) -> Iterator[list[pa.Array]]:
        with self._connected() as connection:
            # An index that covers the columns would give the rows in its own order. So name the one that is the table.
            query = "SELECT name FROM pragma_index_list(?) AS i WHERE origin = 'pk' AND NOT EXISTS "
            query += "(SELECT 1 FROM pragma_index_xinfo(i.name) WHERE cid = -1)"
            clustered = connection.execute(query, [table]).fetchone()
            index = f"INDEXED BY {quoted(clustered[0])}" if clustered else "NOT INDEXED"
            cursor = connection.execute(f"SELECT {', '.join(map(quoted, columns))} FROM {quoted(table)} {index}")
            # Few Python objects at a time, or the garbage collector takes most of the time.
            step = min(rows, _SAMPLE_ROWS)
            pieces = ([*map(_as_texts, zip(*some, strict=True))] for some in iter(lambda: cursor.fetchmany(step), []))
            while found := list(islice(pieces, rows // step)):
                yield [pa.concat_arrays(column) for column in zip(*found, strict=True)]


def _as_texts(cells: tuple[Any, ...]) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(cells)
        small = array.type == pa.float64() and pc.max(pc.abs(array)).as_py() < 1e9  # Arrow gives others an exponent.
        if small or array.type in (pa.int64(), pa.string(), pa.null()):
            return array.cast(pa.string()).fill_null("")
    return pa.array(map(_as_text, cells), pa.string())


def _as_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return "" if cell is None else cell.hex() if isinstance(cell, bytes) else str(cell)


class DuckdbFile(DatabaseFile):
    """A table outside the schema `main` is called SCHEMA.TABLE."""

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        import duckdb

        off = ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions")
        config: dict[str, Any] = {**dict.fromkeys(off, False), "threads": 1}
        config["memory_limit"] = f"{max(self._workspace.memory >> 23, 128)}MiB"
        try:
            with duckdb.connect(str(self.path.resolve()), read_only=True, config=config) as connection:
                yield connection
        except (duckdb.Error, pa.ArrowException) as error:
            raise self._unreadable(error) from None

    def _ask(self, query: str, *parameters: str) -> list[Any]:
        with self._connected() as connection:
            return list(connection.execute(query, parameters).fetchall())

    def _places(self) -> dict[str, tuple[str, str]]:
        found = self._ask("SELECT schema_name, table_name FROM duckdb_tables() WHERE NOT internal ORDER BY ALL")
        return {_in_schema(schema, table): (schema, table) for schema, table in found}

    def tables(self) -> list[str]:
        return list(self._places())

    def columns(self, table: str) -> list[str]:
        query = "SELECT column_name FROM duckdb_columns() WHERE schema_name = ? AND table_name = ? AND NOT internal"
        return [name for (name,) in self._ask(f"{query} ORDER BY column_index", *self._places()[table])]

    def keys(self, table: str) -> DeclaredKeys:
        query = "SELECT constraint_type, constraint_column_names, referenced_table, referenced_column_names "
        query += "FROM duckdb_constraints() WHERE schema_name = ? AND table_name = ?"
        found = self._ask(query, *(place := self._places()[table]))
        return DeclaredKeys(
            next((columns for kind, columns, _, _ in found if kind == "PRIMARY KEY"), []),
            [ForeignKey(own, _in_schema(place[0], to), ends) for kind, own, to, ends in found if kind == "FOREIGN KEY"],
        )

    def batches(self, table: str, columns: list[str], rows: int) -> Iterator[list[pa.Array]]:
        place = self._places()[table]
        with self._connected() as connection:
            [(catalog,)] = connection.execute("SELECT current_database()").fetchall()
            source = ".".join(map(quoted, (catalog, *place)))
            result = connection.sql(f"SELECT {', '.join(map(quoted, columns))} FROM {source}")
            read = getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader  # its name before 1.5
            yield from (batch.columns for batch in read(rows))


def _in_schema(schema: str, table: str) -> str:
    return table if schema == "main" else f"{schema}.{table}"


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


class SqlTable(TableReader):
    decimal = "point"

    def __init__(self, file: DatabaseFile, name: str, workspace: Workspace) -> None:
        tables = file.tables()
        found = name if name in tables else next((one for one in tables if one.lower() == name.lower()), None)
        if found is None:
            raise InputError(f"{file.path}: has no table {name!r}. {suggest(name, tables)}")
        super().__init__(Path(f"{file.path}#{found}"), file.columns(found), workspace)
        self._file, self._name = file, found
        if isinstance(file, SqliteFile):
            self.declared.ignored = set(map(self.names.index, file.blobs(found)))

    def _sample(self) -> RowBatch | None:
        with closing(self._batches(range(len(self.names)), _SAMPLE_ROWS)) as batches:
            return next(map(decoded, batches), None)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        sample = self.sample
        row_bytes = sum(sample.columns[column].nbytes // len(sample) + 32 for column in columns) if sample else 1
        for batch in self._batches(columns, self._workspace.rows_per_piece(row_bytes)):
            yield partial(decoded, batch)

    def _batches(self, columns: Sequence[int], rows: int) -> Any:
        first = 0
        for arrays in self._file.batches(self._name, [self.names[column] for column in columns], rows):
            yield RowBatch(self, dict(zip(columns, arrays, strict=True)), partial(row_place, self.path, first))
            first += len(arrays[0])


def database_file(path: Path, workspace: Workspace) -> DatabaseFile | None:
    """By its first bytes."""
    if starts_with(path, b"SQLite format 3\0"):
        return SqliteFile(path, workspace)
    return DuckdbFile(path, workspace) if starts_with(path, b".{8}DUCK..\0{6}") else None


def open_database_table(path: Path, name: str, options: Options, workspace: Workspace) -> TableReader:
    """`name` counts only in a file of several tables. A table has a header, unless `options` say otherwise."""
    if file := database_file(path, workspace):
        return SqlTable(file, name, workspace)
    options = options if "nodes" in options.no_header else replace(options, header=("nodes",))
    return open_table(path, "nodes", options, workspace)
