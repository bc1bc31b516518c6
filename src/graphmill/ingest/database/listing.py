"""Which tables a folder or a database file has, before any schema says so."""

import glob
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from graphmill.ingest.database.files import DatabaseFile, DeclaredKeys, database_file, open_database_table
from graphmill.ingest.database.profiles import ColumnProfile
from graphmill.ingest.options import Options
from graphmill.ingest.tables import TableReader, is_table_name
from graphmill.ingest.tables.folders import is_clutter
from graphmill.ingest.tables.streams import plain_name
from graphmill.ingest.typed import MAX_TYPES
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError

_OF_GRAPHS = {"edges", "nodes", "features", "labels"}
_PART = re.compile(r"(?i)(part|data|chunk)\b.*|.*[0-9].*")


@dataclass(eq=False)
class ListedTable:
    name: str
    file: Path
    reader: TableReader
    inner: str | None = None  # its name in a database file
    declared: DeclaredKeys = field(default_factory=lambda: DeclaredKeys([], []))

    @cached_property
    def profiles(self) -> list[ColumnProfile]:
        assert self.reader.sample is not None
        profiles = [ColumnProfile(self.reader.sample.columns[at].type) for at in range(len(self.reader.names))]
        for batch in self.reader.read(range(len(profiles)), lambda batch: batch):
            for column, profile in enumerate(profiles):
                profile.add(batch, column)
        return profiles

    @property
    def rows(self) -> int:
        return self.profiles[0].rows


def is_database(path: Path, workspace: Workspace) -> bool:
    """A database file, or a folder with several tables that are not a graph's nodes and edges."""
    if not path.is_dir():
        return database_file(path, workspace) is not None
    names = {_stem(file).lower() for file in _table_files(path)}
    return len({_without_number(name) for name in names}) > 1 and not ("edges" in names and names <= _OF_GRAPHS)


def list_tables(path: Path, options: Options, workspace: Workspace) -> list[ListedTable]:
    """Those that have rows."""
    database = database_file(path, workspace)
    inner = database.tables() if database else _table_files(path)
    if len(inner) > MAX_TYPES:
        raise InputError(f"{path}: has {len(inner):,} tables, and the limit is {MAX_TYPES:,}. List some in a schema.")
    tables = _in_database(database, options, workspace) if database else _in_folder(path, options, workspace)
    if empty := [repr(table.name) for table in tables if table.reader.sample is None]:
        log.info(f"{path}: tables without rows are left out: {', '.join(empty)}")
    kept: dict[str, ListedTable] = {}
    for table in (table for table in tables if table.reader.sample is not None):
        table.name = (
            "".join("_" if char in ":,;=" or not char.isprintable() else char for char in table.name)[:200] or "_"
        )
        if (other := kept.setdefault(table.name, table)) is not table:
            raise InputError(
                f"{other.reader.path} and {table.reader.path}: both would be the table {table.name!r}. Remove one, or "
                "list the tables in a schema."
            )
    if not kept:
        raise InputError(f"{path}: has no table with rows. Check that this is the right database.")
    return [kept[name] for name in sorted(kept)]


def _in_database(database: DatabaseFile, options: Options, workspace: Workspace) -> list[ListedTable]:
    path = database.path
    return [
        ListedTable(name, path, open_database_table(path, name, options, workspace), name, database.keys(name))
        for name in database.tables()
    ]


def _in_folder(folder: Path, options: Options, workspace: Workspace) -> list[ListedTable]:
    """Files such as orders_2023.csv and orders_2024.csv are one table, if they have the same columns."""
    files, groups = _table_files(folder), dict[tuple[str, str], list[ListedTable]]()
    if others := sorted(entry.name for entry in folder.iterdir() if entry not in files and not is_clutter(entry.name)):
        log.info(f"{folder}: passed over, as no tables: {', '.join(others[:12])}" + ", ..." * (len(others) > 12))
    for file in files:
        table = ListedTable(stem := _stem(file), file, open_database_table(file, stem, options, workspace))
        groups.setdefault((_without_number(stem), file.name[len(stem) :]), []).append(table)
    tables = []
    for (start, ending), group in groups.items():
        pattern = folder / f"{glob.escape(start)}[0-9]*{glob.escape(ending)}"
        alike = len({tuple(sorted(table.reader.names)) for table in group}) == 1
        if len(group) > 1 and alike and set(folder.glob(pattern.name)) == {table.file for table in group}:
            name = start.rstrip(" ._-") or folder.name
            group = [ListedTable(name, pattern, open_database_table(pattern, name, options, workspace))]
        tables += group
    return tables


def _table_files(folder: Path) -> list[Path]:
    entries = (entry for entry in sorted(folder.iterdir()) if not is_clutter(entry.name) and "=" not in entry.name)
    return [entry for entry in entries if (_holds_parts(entry) if entry.is_dir() else is_table_name(entry))]


def _holds_parts(folder: Path) -> bool:
    """As Spark and its kin write a table."""
    entries = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    parts = ("=" in one.name if one.is_dir() else is_table_name(one) and _PART.fullmatch(one.stem) for one in entries)
    starts = {re.sub("[0-9].*", "", entry.name.partition("=")[0]) for entry in entries}
    return len(starts) == 1 and all(parts)


def _stem(file: Path) -> str:
    return file.name if file.is_dir() else file.name[: len(plain_name(file).stem)]


def _without_number(stem: str) -> str:
    return re.sub("[0-9][-_.0-9]*$", "", stem[-255:])
