"""A schema for a database that has none, which is written out to be edited."""

import math
import os
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import yaml

from graphmill.ingest.database.keys import KeyFinder
from graphmill.ingest.database.listing import ListedTable, list_tables
from graphmill.ingest.database.schema import MAX_COLUMNS, DatabaseSchema, TableEntry
from graphmill.ingest.database.time_choice import DateColumn, choose_time, date_columns, time_counter, unreadable_times
from graphmill.ingest.options import Options
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError, without_secrets
from graphmill.support.files import write_atomically

_READER_KEYS = ("delimiter", "encoding", "time_format", "decimal", "hash_rows")
_PREFACE = """\
# Proposed by `graphmill import`. Correct it, and give this file to --from.
# A table's keys: id, time, references: {COLUMN: TABLE}, ignore: [COLUMN], label,
# and columns: {COLUMN: KIND}, where a kind is number, boolean, date, category, text or vector.
"""


def propose_schema(source: Path, store: Path, options: Options, workspace: Workspace) -> DatabaseSchema:
    """For a folder of tables or a database file. It is written beside the store."""
    tables = list_tables(source, options, workspace)
    if wide := [table.reader.path for table in tables if len(table.reader.names) > MAX_COLUMNS]:
        raise InputError(f"{wide[0]}: has over {MAX_COLUMNS:,} columns. Save them as one column of lists.")
    notes: dict[str, list[str]] = {table.name: [] for table in tables}
    entries = proposed_entries(tables, notes, options, workspace)
    for name, entry in entries.items():
        references = ", ".join(f"{column} to {parent}" for column, parent in entry.references.items())
        chosen = f"id {entry.id or 'none'}; time {entry.time or 'none'}; references {references or 'none'}"
        log.info("; ".join([f"{name}: {chosen}", *notes[name]]))
    if len(tables) > 1 and not any(entry.references for entry in entries.values()):
        log.warning(f"{source}: no column seems to refer to another table. Add 'references' to the schema")
    store = Path(os.path.abspath(store))  # noqa: PTH100
    file = _write(store, _as_yaml(entries, notes, store.parent, options, workspace))
    file = Path(os.path.relpath(file)) if file.is_relative_to(Path.cwd()) else file
    log.info(f"that schema is in {file}. To change it, edit that file and give it to --from")
    profiles = {table.name: table.profiles for table in tables}
    return DatabaseSchema(file, entries, profiles=profiles)


def proposed_entries(
    tables: list[ListedTable], notes: dict[str, list[str]], options: Options, workspace: Workspace
) -> dict[str, TableEntry]:
    keys = KeyFinder(tables, lambda table, note: notes[table.name].append(note), workspace)
    references = {table: keys.references(table) for table in tables}
    free = {
        table: [at for at in range(len(table.profiles)) if at != keys.id_of(table) and at not in references[table]]
        for table in tables
    }
    dates = {table: date_columns(table, free[table], options.time_format) for table in tables}
    likely = {table: choose_time(dates[table], [])[0] for table in tables}
    entries = {}
    for table in tables:
        children = (likely[other] for other in tables if other is not table and table in references[other].values())
        time, passed = choose_time(dates[table], [one for one in children if one])
        notes[table.name] += [f"{name!r} is passed over as the time: {reason}" for name, reason in passed.items()]
        column = time.column if time else None if any(likely.values()) else time_counter(table, free[table])
        for name in unreadable_times(table, free[table], dates[table]) if column is None else ():
            notes[table.name].append(f"{name!r} is passed over as the time: it holds no dates that can be read")
            if not any(likely[parent] for parent in references[table].values()):
                log.warning(
                    f"{table.reader.path}: has no time, so every example would see all its rows. If {name!r} is its "
                    "time, say so in the schema, with a 'time_format'"
                )
        name_of, identifier = table.reader.unique_name, keys.id_of(table)
        entries[table.name] = TableEntry(
            file=str(table.file),
            table=None if table.inner == table.name else table.inner,
            id=None if identifier is None else name_of(identifier),
            time=None if column is None else name_of(column),
            references={name_of(at): parent.name for at, parent in references[table].items()},
            columns={one.name: "date" for one in dates[table] if one.numeric_format and one is not time},
            ignore=[name_of(at) for at in keys.changing[table]] or None,
            **_reader_keys(options, time),
        )
    return entries


def _reader_keys(options: Options, time: DateColumn | None) -> dict[str, Any]:
    """So that the schema alone repeats this import."""
    keys = {key: getattr(options, key) for key in _READER_KEYS}
    keys["header"] = False if "nodes" in options.no_header else None
    return keys | ({"time_format": time.numeric_format} if time and time.numeric_format else {})


def _as_yaml(
    entries: dict[str, TableEntry], notes: dict[str, list[str]], folder: Path, options: Options, workspace: Workspace
) -> str:
    lines = [*([f"text_model: {_inline(options.text_model)}"] if options.text_model else []), "tables:"]
    for name, entry in entries.items():
        keys = msgspec.to_builtins(entry) | {"file": _file_from(folder, str(entry.file), workspace)}
        lines.append(f"  {_inline(name)}:")
        lines += [f"    {key}: {_inline(value)}" for key, value in keys.items()]
        lines += [f"    # {''.join(filter(str.isprintable, note))}" for note in notes[name]]
    return _PREFACE + "\n".join(lines) + "\n"


def _inline(value: Any) -> str:
    return str(yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf))[
        1:-2
    ]


def _file_from(folder: Path, file: str, workspace: Workspace) -> str:
    for copy, original in workspace.originals.items():
        if file.startswith(copy):
            return without_secrets(original.rstrip("/") + file.removeprefix(copy))
    whole = Path(file).parent.resolve() / Path(file).name
    near = Path(os.path.relpath(whole, folder.resolve())) if whole.anchor == folder.anchor else whole
    return (near if near.parts.count("..") <= 2 else whole).as_posix()


def _write(store: Path, text: str) -> Path:
    """A file that is there may have been edited, so it stays."""
    content = text.encode(errors="backslashreplace")
    files = (store.with_name(f"{store.name}.schema{f'-{number}' * (number > 1)}.yaml") for number in count(1))
    for file in files:
        if not os.path.lexists(file):
            write_atomically(file, content)
            break
        if file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content:
            break
        log.warning(f"{file}: is another schema, which is kept and not used. To use it, give it to --from")
    return file
