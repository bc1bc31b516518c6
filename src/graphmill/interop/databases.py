"""A database that is given as data frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from graphmill.ingest.database.building import build_database
from graphmill.ingest.database.files import DeclaredKeys, open_database_table
from graphmill.ingest.database.listing import ListedTable
from graphmill.ingest.database.proposal import proposed_entries
from graphmill.ingest.database.schema import parse_database
from graphmill.ingest.workspace import Workspace, log
from graphmill.interop.tables import import_options, temporary_files
from graphmill.store import Graph
from graphmill.support.errors import InputError, suggest


def from_tables(
    tables: Mapping[str, Any], references: Mapping[str, Any] | None = None, label: str | None = None, **flags: Any
) -> Graph:
    """A graph in memory from a database's tables, as `graphmill import --from FOLDER` reads them.

    Each table's id, time and references are found, unless they are given. In a notebook the graph shows what was found.

    Args:
        tables: By name, a data frame or an Arrow table; or a dict of the `table` and any keys that a schema file gives
            it, such as `{"table": orders, "time": "placed", "ignore": ["status"]}`. An index with a name is a column.
        references: Such as `{"orders.customer_id": "customers"}`, or `{"orders": {"customer_id": "customers"}}`. The
            table that is referred to may come with its id, as in `"customers.number"`.
        label: A column to predict, such as `"customers.churned"`.
        **flags: Those of `graphmill import`, such as `time_format`.
    """
    if not isinstance(tables, Mapping) or not tables or not all(isinstance(name, str) for name in tables):
        raise InputError('the tables are a dict of data frames by name. Give such as {"orders": frame}.')
    given = {
        name: dict(one) if isinstance(one, Mapping) and "table" in one else {"table": one}
        for name, one in tables.items()
    }
    if label is not None:
        name, column = _table_and_column("label", label, given)
        if not column:
            raise InputError(f'label: {label!r} needs a column. Give such as "{name}.COLUMN".')
        given[name]["label"] = column
    more, options, workspace = _references(references or {}, given), import_options(flags), Workspace()
    with temporary_files() as files:
        listed = []
        for name, keys in sorted(given.items()):
            path = files.write(keys.pop("table"), name)
            if (reader := open_database_table(path, name, options, workspace)).sample is None:
                raise InputError(f"{path}: has no rows. Give it some, or leave it out.")
            listed.append(
                ListedTable(name, path, reader, declared=DeclaredKeys([str(keys["id"])] if keys.get("id") else [], []))
            )
        notes: dict[str, list[str]] = {name: [] for name in given}
        entries = {
            name: msgspec.to_builtins(one) for name, one in proposed_entries(listed, notes, options, workspace).items()
        }
        for table in listed:
            entry = entries[table.name] = _with_given(entries[table.name], given[table.name], more[table.name])
            log.info("; ".join([f"{table.name}: id {entry.get('id')}; time {entry.get('time')}", *notes[table.name]]))
        for column, parent in (pair for own in more.values() for pair in own.items()):
            if (
                not entries[parent].get("id")
                and column in next(one for one in listed if one.name == parent).reader.names
            ):
                entries[parent]["id"] = column
        if len(entries) > 1 and not any(entry["references"] for entry in entries.values()):
            log.warning("no column seems to refer to another table. Give references=")
        schema = parse_database(Path("the schema"), {"tables": entries})
        return build_database(
            dataclasses.replace(schema, profiles={one.name: one.profiles for one in listed}), options, workspace
        )


def _with_given(proposed: dict[str, Any], given: dict[str, Any], references: dict[str, str]) -> dict[str, Any]:
    """A column to which the user gives a role loses the one that was proposed for it."""

    def named(*keys: str) -> set[str]:
        values = (given.get(key) or [] for key in keys)
        return {name for value in values for name in (value.split(",") if isinstance(value, str) else value)}

    taken = named("id", "time", "label", "split", "ignore", "as_of", "references") | references.keys()
    entry = proposed | {"time": None if proposed.get("time") in taken else proposed.get("time")}
    entry |= {"id": None if proposed.get("id") in named("time", "label", "ignore") else proposed.get("id")}
    entry["references"] = {
        key: one for key, one in proposed.get("references", {}).items() if key not in taken - named("id")
    }
    kinds = {key: kind for key, kind in proposed.get("columns", {}).items() if key not in taken}
    ignored = [*(name for name in proposed.get("ignore") or () if name not in taken), *sorted(named("ignore"))]
    entry |= given | {"columns": kinds | (given.get("columns") or {}), "ignore": ignored or None}
    return entry | {"references": (entry["references"] or {}) | references}


def _table_and_column(argument: str, named: object, tables: Mapping[str, Any]) -> tuple[str, str]:
    text = ".".join(map(str, named)) if isinstance(named, tuple) else str(named)
    if not (names := [name for name in tables if text == name or text.startswith(f"{name}.")]):
        hint = suggest(text.partition(".")[0], tables) if argument == "references" or "." in text else ""
        raise InputError(f"{argument}: {text!r} names no table. {hint or 'Write it as TABLE.COLUMN.'}")
    return max(names, key=len), text[len(max(names, key=len)) + 1 :]


def _references(references: Mapping[str, Any], given: dict[str, dict[str, Any]]) -> dict[str, dict[str, str]]:
    """By table and column. An id that one names goes into `given`."""
    if not isinstance(references, Mapping):
        raise InputError('references: is no dict. Give such as {"orders.customer_id": "customers"}.')
    found: dict[str, dict[str, str]] = {name: {} for name in given}
    for key, value in references.items():
        table, column = _table_and_column("references", key, given)
        if bool(column) == isinstance(value, Mapping):
            raise InputError(f'references: {key!r} needs one column. Give such as {{"{table}.COLUMN": "TABLE"}}.')
        for name, target in ({column: value} if column else value).items():
            found[table][name], identifier = _table_and_column("references", target, given)
            if identifier:
                given[found[table][name]].setdefault("id", identifier)
    return found
