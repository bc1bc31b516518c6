"""A schema file with `tables`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from msgspec import field

from graphmill.ingest.database.profiles import ColumnProfile
from graphmill.ingest.schema import ColumnNames, TableKeys, check_keys, parse_entry
from graphmill.ingest.typed import MAX_TYPES, is_type_name
from graphmill.store.database import ColumnKind, reference_edges
from graphmill.store.edge_types import reverse_name
from graphmill.support.errors import InputError, suggest

MAX_COLUMNS = 20_000  # of all tables

_KINDS: tuple[str, ...] = get_args(ColumnKind)
_NAMES = "Give up to 200 characters, without : , ; ="


class TableEntry(TableKeys, kw_only=True, omit_defaults=True):
    table: str | None = None  # its name in a SQLite or DuckDB file, if that is another
    references: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)  # kinds
    ignore: ColumnNames = None
    as_of: str | None = None


@dataclass(frozen=True)
class DatabaseSchema:
    path: Path  # Files are named from its folder.
    tables: dict[str, TableEntry]
    text_model: str | None = None
    profiles: Mapping[str, Sequence[ColumnProfile]] | None = None  # A proposal's, whose files are paths as given.


def parse_database(path: Path, document: dict[str, Any]) -> DatabaseSchema:
    if mixed := [key for key in ("nodes", "edges") if key in document]:
        raise InputError(f"{path}: has both 'tables' and {mixed[0]!r}. List all under 'tables', with 'references'.")
    check_keys(str(path), document, ("version", "tables", "text_model"))
    if document.get("version", "1") != "1":
        raise InputError(f"{path}: has another version than 1, which is the only one. Upgrade graphmill.")
    listed, model = document["tables"], document.get("text_model")
    if not isinstance(listed, dict) or not 0 < len(listed) <= MAX_TYPES:
        raise InputError(f"{path}: 'tables' maps the names of 1 to {MAX_TYPES:,} tables to their files. Correct it.")
    if not isinstance(model, str | None):
        raise InputError(f"{path}: 'text_model' is the name or the folder of one sentence model. Correct it.")
    tables = {name: _table(f"{path}, tables.{name}", name, entry) for name, entry in listed.items()}
    _check_references(path, tables)
    return DatabaseSchema(path, tables, model)


def _table(where: str, name: str, entry: Any) -> TableEntry:
    if not (isinstance(name, str) and is_type_name(name)):
        raise InputError(f"{where}: that cannot name a table. {_NAMES}")
    if isinstance(entry, dict):
        entry = {key: value for key, value in entry.items() if value is not None}
    table = parse_entry(where, entry or {}, TableEntry)
    if not table.file:
        raise InputError(f"{where}: has no 'file'. Name it.")
    for column, kind in table.columns.items():
        if kind not in _KINDS:
            raise InputError(f"{where}, columns.{column}: {kind!r} is not a kind. {suggest(kind, _KINDS)}")
    return table


def _check_references(path: Path, tables: dict[str, TableEntry]) -> None:
    for name, table in tables.items():
        for column, parent in table.references.items():
            where = f"{path}, tables.{name}.references.{column}"
            if parent not in tables:
                raise InputError(f"{where}: {parent!r} is not a table. {suggest(parent, tables)}")
            if not tables[parent].id:
                raise InputError(f"{where}: {parent!r} has no 'id', so nothing can refer to it. Name that column.")


def check_edge_names(path: Path, references: list[tuple[str, str, str]]) -> None:
    """Each is a table, its column as the file spells it, and the table that it refers to."""
    if 2 * len(references) > MAX_TYPES:
        raise InputError(f"{path}: has {len(references):,} references, and the limit is {MAX_TYPES // 2:,}. Drop some.")
    names = {reference_edges(*reference) for reference in references}
    for table, column, parent in references:
        where = f"{path}, tables.{table}.references"
        if not is_type_name(column):
            raise InputError(f"{where}: the column {column[:80]!r} cannot name edges. Rename it. {_NAMES}")
        if (reverse := reverse_name(reference_edges(table, column, parent), table, parent)) in names:
            raise InputError(f"{where}: the reverse of {column!r} is called {reverse!r}, as another is. Rename one.")
