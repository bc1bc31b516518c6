"""From a schema's tables to a `Graph`."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from graphmill.ingest.assemble import assemble_nodes, split_by_edge_times
from graphmill.ingest.database import sentences
from graphmill.ingest.database.files import open_database_table
from graphmill.ingest.database.references import (
    Reference,
    edges_from_parents,
    edges_to_parents,
    names_latest_child,
    time_order,
)
from graphmill.ingest.database.schema import MAX_COLUMNS, DatabaseSchema, check_edge_names
from graphmill.ingest.database.table import DatabaseTable
from graphmill.ingest.database.times import inherit_times
from graphmill.ingest.dates import check_time_kinds
from graphmill.ingest.encoding import Encodings, earlier_encodings
from graphmill.ingest.fields import TextEmbedding
from graphmill.ingest.finishing import finish_graph
from graphmill.ingest.locations import beside
from graphmill.ingest.options import Options
from graphmill.ingest.schema import entry_options
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import TIME, EdgeSet, Graph, NodeSet
from graphmill.store.database import TABLES, TEXT_MODEL, UNMATCHED, TableSchema, reference_edges
from graphmill.store.edge_types import reverse_name
from graphmill.store.manifest import LEFT_OUT
from graphmill.support.errors import InputError
from graphmill.support.files import allow_open_files

_FILES_A_COLUMN, _OTHER_FILES = 12, 128


def build_database(schema: DatabaseSchema, options: Options, workspace: Workspace) -> Graph:
    fixed = earlier_encodings(options.encoding_from)
    options = replace(options, text_model=options.text_model or schema.text_model or _earlier_model(fixed))
    tables = _open_tables(schema, options, fixed, workspace)
    if options.text_model:
        sentences.load_model(options.text_model)
        workspace.report[TEXT_MODEL] = options.text_model
    references = _read_tables(tables, schema, workspace)

    own = {name: table.own_times for name, table in tables.items() if table.own_times is not None}
    dated = {name: NodeSet(len(times), None, {TIME: times}, {}) for name, times in own.items()}
    check_time_kinds(Graph(dated, {}), str(schema.path))
    references = [one for one in references if not _dropped_for_leaking(one, references, tables, workspace)]
    counts = {name: table.count for name, table in tables.items()}
    times = inherit_times(own, counts, references, workspace)

    parts, node_sets = {name: table.parts(times.get(name)) for name, table in tables.items()}, {}
    for name, table in tables.items():
        with workspace.about(name, quiet=parts[name].labels is None):
            nodes = assemble_nodes(parts[name], table.options, workspace, features_follow=True)
            split_by_edge_times(parts[name], nodes, [], table.options, workspace, name)
            parts[name].table = table.features(nodes.splits.get("train"))
        node_sets[name] = replace(nodes, columns=dict(sorted((nodes.columns | table.columns).items())))
    edge_sets = _edge_sets(references, counts, times, workspace)

    workspace.report |= {TABLES: {}, "nodes_without_features": 0}  # Both are known once the features are.
    graph = finish_graph(Graph(node_sets, edge_sets), parts, {}, options, workspace)
    del workspace.report["nodes_without_features"]
    for name, table in tables.items():
        workspace.report[TABLES][name] = msgspec.to_builtins(_described(table, workspace))
    return graph


def _earlier_model(fixed: Encodings) -> str | None:
    fields = (field for encoding in fixed.nodes.values() for field in encoding.fields)
    return next((field.model for field in fields if isinstance(field, TextEmbedding)), None)


def _open_tables(
    schema: DatabaseSchema, options: Options, fixed: Encodings, workspace: Workspace
) -> dict[str, DatabaseTable]:
    tables = {}
    for name, entry in sorted(schema.tables.items()):
        own = entry_options(entry, options, schema.path)
        own = replace(own, split=options.split or own.split) if entry.label else replace(own, as_of=entry.as_of)
        file = Path(str(entry.file)) if schema.profiles else beside(schema.path, str(entry.file), workspace)
        reader = open_database_table(file, entry.table or name, own, workspace)
        tables[name] = DatabaseTable(name, entry, reader, own, fixed.nodes.get(name), workspace)
    if not any(entry.label for entry in schema.tables.values()):
        for flag, value in (("--split", options.split), ("--as-of", options.as_of)):
            if value:
                raise InputError(
                    f"{flag} {value}: is for labels, and no table in {schema.path} has a 'label'. Add one."
                )
    named = [
        (name, table.reader.unique_name(column), parent)
        for name, table in tables.items()
        for column, parent in table.parents.items()
    ]
    check_edge_names(schema.path, named)
    _make_room(schema.path, sum(table.width for table in tables.values()) + len(named) + 2 * len(tables))
    for table in tables.values():
        if table.id is not None:
            table.id_columns.add(table.reader, table.id)
        for column, parent in table.parents.items():
            tables[parent].id_columns.add(table.reader, column)
    return tables


def _make_room(path: Path, columns: int) -> None:
    """Each of a store's arrays is an open file."""
    allowed = allow_open_files(_FILES_A_COLUMN * columns + _OTHER_FILES)
    if columns > (most := min(MAX_COLUMNS, (allowed - _OTHER_FILES) // 3)):
        remedy = "" if most == MAX_COLUMNS else ", or allow more open files (ulimit -n)"
        raise InputError(
            f"{path}: its tables have about {columns:,} columns, and the limit is {most:,.0f}. Leave some out with "
            f"'ignore', or save many numbers as one column of lists{remedy}."
        )


def _read_tables(tables: Mapping[str, DatabaseTable], schema: DatabaseSchema, workspace: Workspace) -> list[Reference]:
    """A table's ids are in memory only for as long as references to it remain to be read."""
    waiting = Counter(parent for table in tables.values() for parent in table.parents.values())
    for name, table in tables.items():
        with workspace.about(name):
            table.id_columns.settle()
            table.scan(schema.profiles[name] if schema.profiles else None)
        if not waiting[name]:
            table.finish_ids()
    references = []
    for name, table in tables.items():
        with workspace.about(name):
            found = table.store(tables)
        for reference in found:
            _report_unmatched(reference, table, tables[reference.parent], workspace)
            waiting[reference.parent] -= 1
            if not waiting[reference.parent]:
                tables[reference.parent].finish_ids()
        references += found
    return references


def _report_unmatched(reference: Reference, table: DatabaseTable, parent: DatabaseTable, workspace: Workspace) -> None:
    counts = {"blank": reference.blank, "dangling": len(reference.dangling)}
    if counts["dangling"] > 1 and sum(counts.values()) == table.count:
        raise InputError(
            f"{table.reader.path}, column {reference.column!r}: none of its ids, such as {reference.example}, is among "
            f"those of {parent.name!r}, such as {parent.vocabulary.name(0)[:80]!r}. Write them the same way, or "
            "correct 'references' in the schema."
        )
    with workspace.about(f"{table.name}.{reference.column}"):
        workspace.count("blank_references", counts["blank"], "blank references (no edge)")
        notice = f"references to ids that {parent.name!r} lacks, such as {reference.example} (no edge)"
        workspace.count("dangling_references", counts["dangling"], notice, logging.WARNING)
    if any(counts.values()):
        workspace.report.setdefault(UNMATCHED, {}).setdefault(table.name, {})[reference.column] = counts


def _dropped_for_leaking(
    reference: Reference, references: list[Reference], tables: Mapping[str, DatabaseTable], workspace: Workspace
) -> bool:
    """A row's pointer to its latest event would show every example whether more are to come."""
    times = tables[reference.parent].own_times
    backs = (one for one in references if (one.table, one.parent) == (reference.parent, reference.table))
    if times is None or not any(names_latest_child(reference, one, times) for one in backs if one.table != one.parent):
        return False
    with workspace.about(reference.table):
        tables[reference.table].drop_reference(reference, f"names the latest of each row's {reference.parent}")
    return True


def _edge_sets(
    references: list[Reference], counts: Mapping[str, int], times: Mapping[str, Array], workspace: Workspace
) -> dict[str, EdgeSet]:
    edge_sets = {}
    for table in dict.fromkeys(reference.table for reference in references):
        order = time_order(times.get(table))
        workspace.release(*times.values())
        for one in (one for one in references if one.table == table):
            name = reference_edges(table, one.column, one.parent)
            edge_sets[name] = edges_to_parents(one, counts[one.parent], order, workspace)
            edge_sets[reverse_name(name, table, one.parent)] = edges_from_parents(one, workspace)
    return dict(sorted(edge_sets.items()))


def _described(table: DatabaseTable, workspace: Workspace) -> TableSchema:
    """With the copies of the label that the encoder found among the unused."""
    schema = table.schema()
    left_out = {entry["column"] for entry in workspace.report.get(LEFT_OUT, ()) if entry["type"] == table.name}
    return msgspec.structs.replace(schema, unused=[name for name in schema.columns if name in left_out])
