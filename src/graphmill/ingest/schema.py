"""`import --from SCHEMA` and `--bipartite`: the tables of a graph with several types of node or edge."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from graphmill.ingest.dates import is_moment
from graphmill.ingest.edge_table import EdgeTable, for_edges_alone, open_edges
from graphmill.ingest.encoding import earlier_encodings
from graphmill.ingest.formats import GraphTable, as_declared
from graphmill.ingest.locations import beside
from graphmill.ingest.options import Options, parse_delimiter, parse_encoding
from graphmill.ingest.splits import BY_TIME, RANDOM
from graphmill.ingest.table_nodes import TableNodes
from graphmill.ingest.tables import TableReader, open_table
from graphmill.ingest.tables.table import id_names, plain
from graphmill.ingest.typed import Relation, TypedParts, check_types
from graphmill.ingest.workspace import Workspace, log
from graphmill.store.edge_types import edge_type_name
from graphmill.support.errors import InputError, suggest

ColumnNames = str | list[str] | None
_Entry = TypeVar("_Entry", bound=Struct)
PLAIN_RELATION = "to"
_TIME_KEY = "the schema's 'time'"


class TableKeys(Struct, kw_only=True):
    """Each key but `file` is the flag of that name."""

    file: str | None = None
    id: str | None = None
    label: ColumnNames = None
    label_kind: Literal["classes", "numbers"] | None = None
    label_separator: str | None = None
    unlabelled: str | None = None
    split: str | None = None
    time: str | None = None
    feature_columns: ColumnNames = None
    categorical: ColumnNames = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    time_format: str | None = None
    decimal: Literal["point", "comma"] | None = None
    hash_rows: Literal["ids", "comments"] | None = None


class _Nodes(TableKeys, kw_only=True):
    as_of: str | None = None
    features: str | None = None
    feature_lists: Literal["vectors", "indices"] | None = None


class _Edges(TableKeys, kw_only=True):
    source: str
    target: str
    relation: str = PLAIN_RELATION
    src: str | None = None
    dst: str | None = None
    weight: str | None = None
    undirected: bool | None = None
    reverse: bool | None = None
    duplicates: Literal["keep", "merge"] | None = None
    self_loops: Literal["keep", "drop"] | None = None


_COLUMN_KEYS = ("label", "split", "time", "categorical")
_OF_EDGES = {"id": "edge_id", "label": "edge_label", "split": "edge_split", "feature_columns": "edge_features"}


def read_schema(path: Path, document: dict[str, Any], options: Options, workspace: Workspace) -> TypedParts:
    nodes, edges = parse_graph_schema(path, document)
    check_types(str(path), nodes, [(entry.source, entry.relation, entry.target) for entry in edges])
    fixed, find = earlier_encodings(options.encoding_from), partial(beside, path, workspace=workspace)
    if options.split not in (None, RANDOM, BY_TIME) and not any(entry.file for entry in nodes.values()):
        raise InputError(f"--split {options.split}: names a column of nodes, and {path} has no such table. Add one.")
    tables, types, own = [], {}, {}
    for entry in edges:  # Every table is opened first, so that a wrong name is reported at once.
        chosen = replace(entry_options(entry, options, path), expected=id_names(entry.source, entry.target))
        table = open_edges(find(str(entry.file)), chosen, workspace)
        if entry.source != entry.target:
            src, dst = (
                chosen.src or column_of_type(table, entry.source),
                chosen.dst or column_of_type(table, entry.target),
            )
            chosen = replace(chosen, src=src, dst=dst)
        chosen = as_declared(table, replace(chosen, time=entry.time), two_sided=entry.source != entry.target)
        time = table.require(chosen.time, _TIME_KEY) if chosen.time else None
        encoding = fixed.edges.get(edge_type_name(entry.source, entry.relation, entry.target))
        edges_table = EdgeTable(table, time, chosen, workspace, encoding, two_sided=entry.source != entry.target)
        tables.append((entry, chosen, edges_table))
    for name, listed in nodes.items():
        chosen = replace(entry_options(listed, options, path), expected=id_names(name))
        listing = open_table(find(listed.file), "nodes", chosen, workspace) if listed.file else None
        if listing and chosen.id is None and listing.find("id") is None and not listing.declared.roles:
            chosen = replace(chosen, id=column_of_type(listing, name))
        if listed.label or (listing and listing.find("label") is not None):
            chosen = replace(chosen, split=options.split or chosen.split)
        elif options.as_of and not (listing and options.as_of in listing.names) and not is_moment(options.as_of):
            chosen = replace(chosen, as_of=listed.as_of)  # The flag names a column of another table.
        own[name] = chosen
        with workspace.about(name):
            types[name] = TableNodes(listing, find(listed.features) if listed.features else None, chosen, workspace)
            time = listing.require(listed.time, _TIME_KEY) if listing and listed.time else None
            _add_ends(types[name], name, tables)
            types[name].read(time, fixed.nodes.get(name), typed=True)
    if options.as_of and not any(one.as_of for one in own.values()):
        raise InputError(f"--as-of {options.as_of}: is no time, and no table of nodes in {path} has that column.")
    return _read(str(path), types, tables, own, workspace)


def read_two_sided(path: Path, sides: tuple[str, ...], options: Options, workspace: Workspace) -> TypedParts:
    """One table whose two ends are of different types. Without `sides`, the header names those."""
    options = replace(options, expected=id_names(*sides))
    table = open_edges(path, options, workspace)
    options = for_edges_alone(table, options)
    if sides:
        options = replace(
            options,
            src=options.src or column_of_type(table, sides[0]),
            dst=options.dst or column_of_type(table, sides[1]),
        )
    options = as_declared(table, options, two_sided=True)
    sides = sides or (table.sides if isinstance(table, GraphTable) else table.declared.sides) or ()
    fixed = next(iter(earlier_encodings(options.encoding_from).edges.values()), None)
    time = table.require(options.time, "--time") if options.time else None
    edges = EdgeTable(table, time, options, workspace, fixed, two_sided=True)
    source, target = sides or side_names(table, edges.src, edges.dst)
    check_types("--bipartite", (source, target), [(source, PLAIN_RELATION, target)])
    log.info(f"{path}: the two types of node are {source!r} and {target!r}")
    types = {name: TableNodes(None, None, options, workspace) for name in (source, target)}
    tables = [(_Edges(source=source, target=target), options, edges)]
    for name, nodes in types.items():
        _add_ends(nodes, name, tables)
        nodes.read(None, None)
    return _read(str(path), types, tables, {}, workspace)


def _add_ends(nodes: TableNodes, kind: str, tables: list[tuple[_Edges, Options, EdgeTable]]) -> None:
    for entry, _, edges in tables:
        ends = (entry.source, edges.src), (entry.target, edges.dst)
        nodes.ids.add(edges.table, *(column for name, column in ends if name == kind))


def _read(
    where: str,
    types: dict[str, TableNodes],
    tables: list[tuple[_Edges, Options, EdgeTable]],
    options: dict[str, Options],
    workspace: Workspace,
) -> TypedParts:
    parts = TypedParts(where, {}, [], options)
    for entry, chosen, table in tables:
        ends = types[entry.source], types[entry.target]
        relation = Relation(entry.source, entry.relation, entry.target, table.batches(*ends), chosen, entry.reverse)
        with workspace.about(relation.name):
            table.read(*ends)
        parts.relations.append(replace(relation, examples=table.examples))
    for name, nodes in types.items():
        with workspace.about(name):
            parts.nodes[name] = nodes.finish(where)
    return parts


def parse_graph_schema(path: Path, document: dict[str, Any]) -> tuple[dict[str, _Nodes], list[_Edges]]:
    check_keys(str(path), document, ("version", "nodes", "edges", "tables"))
    if document.get("version", "1") != "1":
        raise InputError(f"{path}: has another version than 1, which is the only one. Upgrade graphmill.")
    listed, related = document.get("nodes") or {}, document.get("edges") or []
    if isinstance(related, dict):
        related = [{"relation": name} | entry if isinstance(entry, dict) else entry for name, entry in related.items()]
    if not (isinstance(listed, dict) and isinstance(related, list)):
        raise InputError(
            f"{path}: 'nodes' maps each type to its table, and 'edges' lists the tables of edges. Correct it."
        )
    nodes = {name: parse_entry(f"{path}, nodes.{name}", entry or {}, _Nodes) for name, entry in listed.items()}
    for name, own in nodes.items():
        columns = [key for key in _COLUMN_KEYS if getattr(own, key) and getattr(own, key) not in (RANDOM, BY_TIME)]
        if columns and not own.file:
            raise InputError(f"{path}, nodes.{name}: {columns[0]!r} names a column, and there is no 'file'. Add it.")
    only = dict.fromkeys(("source", "target"), next(iter(nodes))) if len(nodes) == 1 else {}
    edges = []
    for number, entry in enumerate(related, 1):
        where = f"{path}, entry {number} of edges"
        entry = {"file": entry} if isinstance(entry, str) else entry
        alone = isinstance(entry, dict) and entry.keys().isdisjoint(only)
        edges.append(parse_entry(where, only | entry if alone else entry, _Edges))
        if not edges[-1].file:
            raise InputError(f"{where}: has no 'file'. Name its table.")
    joined = {name for entry in edges for name in (entry.source, entry.target)}
    if apart := [name for name in nodes if name not in joined and edges]:
        raise InputError(f"{path}, nodes.{apart[0]}: no edge has this type. {suggest(apart[0], sorted(joined))}")
    return {name: nodes.get(name) or _Nodes() for name in sorted(joined)}, edges


def parse_entry(where: str, entry: Any, kind: type[_Entry]) -> _Entry:
    entry = {"file": entry} if isinstance(entry, str) else entry
    if isinstance(entry, dict):
        entry = {key.replace("-", "_"): value for key, value in entry.items()}
        check_keys(where, entry, kind.__struct_fields__)
        for key in entry.keys() & {"header", "undirected", "reverse"}:
            entry[key] = {"yes": True, "no": False}.get(str(entry[key]).lower(), entry[key])
    try:
        return msgspec.convert(entry, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: cannot be used: {error}. Correct that entry.") from None


def check_keys(where: str, entry: dict[str, Any], known: tuple[str, ...]) -> None:
    if wrong := [key for key in entry if key not in known]:
        raise InputError(f"{where}: {wrong[0]!r} is not a key. {suggest(wrong[0], known)}")


def entry_options(entry: TableKeys, shared: Options, path: Path) -> Options:
    """The command line's flags, with the entry's keys in their place."""
    given: dict[str, Any] = {"split": None}
    for key, value in msgspec.structs.asdict(entry).items():
        key = _OF_EDGES.get(key, key) if isinstance(entry, _Edges) else key
        if key == "header" and value is not None:
            given["header" if value else "no_header"] = ("edges", "nodes")
        elif value is not None and hasattr(shared, key) and not isinstance(value, dict):
            given[key] = ",".join(value) if isinstance(value, list) else value
    try:
        if entry.delimiter is not None:
            given["delimiter"] = parse_delimiter(entry.delimiter)
        if entry.encoding is not None:
            given["encoding"] = parse_encoding(entry.encoding)
    except InputError as error:
        raise InputError(f"{path}, for {entry.file}: {error}. Correct it.") from None
    return replace(shared, **given)


def column_of_type(table: TableReader, kind: str) -> str | None:
    """The one that is called after a type of node."""
    spellings = [plain(name) for name in id_names(kind)]
    return next(
        (name for spelling in spellings[::-1] for name in table.names if table.named and plain(name) == spelling), None
    )


def side_names(table: TableReader, src: int, dst: int) -> tuple[str, str]:
    names = table.names[src], table.names[dst]
    both = all(re.search(r"(?i)[a-z]{3}id$", name) for name in names)  # as in USERID and ITEMID, unlike `grid` alone
    ending = "(?i:id)$" if both else "([ _-]+(?i:id)|(?<=[a-z])I[dD])$"
    source, target = (re.sub(f"{ending}|[:,;=]", "", name).lower() for name in names)
    return (source, target) if table.named and source and target and source != target else ("source", "target")
