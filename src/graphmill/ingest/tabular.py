"""`import --edges --nodes --features`: tables with the user's own ids."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graphmill.ingest.arrays import unless_numbers
from graphmill.ingest.assemble import Parts
from graphmill.ingest.feature_files import FeatureFile
from graphmill.ingest.features import FeatureRows, check_length
from graphmill.ingest.node_table import NodeData, choose_node_columns, read_nodes
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, NO_SPLIT, RANDOM
from graphmill.ingest.spool import EdgeBatch, EdgeSpool
from graphmill.ingest.tables import Batch, Table, open_table, values
from graphmill.ingest.tables.table import SOURCE_NAMES, TARGET_NAMES
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.vocabulary import Vocabulary
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import TIME, WEIGHT, Categories, Names, Text
from graphmill.support.errors import InputError, suggest


@dataclass(frozen=True)
class _EdgeColumns:
    src: int
    dst: int
    time: TimeColumn | None
    weight: int | None

    @property
    def used(self) -> set[int]:
        optional = self.weight, self.time.column if self.time else None
        return {self.src, self.dst, *(column for column in optional if column is not None)}


def read_tables(
    edges_path: Path, nodes_path: Path | None, features_path: Path | None, options: Options, workspace: Workspace
) -> Parts:
    edges = open_table(edges_path, "edges", options, workspace)
    if not edges.names:
        raise InputError(f"{edges_path}: is empty. Give a row for each edge, with its source and its target.")
    nodes = open_table(nodes_path, "nodes", options, workspace) if nodes_path else None
    features = FeatureFile(features_path, options, workspace) if features_path else None
    edge_time, node_time = _time_columns(edges, nodes, options)
    edge_columns = _choose_edge_columns(edges, options, edge_time)

    vocabulary = Vocabulary(workspace)
    data, id_name = NodeData(), None
    if nodes:
        columns = choose_node_columns(nodes, options, node_time, with_features=features is None)
        data, id_name = read_nodes(nodes, columns, vocabulary, options, workspace), nodes.names[columns.id]
        if features and features.array:
            check_length(len(features.array.matrix), str(features.path), data.count, str(nodes.path))
        if edges.may_have_header and _only_first_row_is_unknown(edges, edge_columns, vocabulary):
            log.info(f"{edges_path}: its first row is the header after all, for it names no node")
            edges = open_table(edges_path, "edges", replace(options, header=("edges",)), workspace)
    else:
        _refuse_node_flags(options)

    spool = _read_edges(edges, edge_columns, vocabulary, nodes, workspace)
    with_edges = vocabulary.count
    rows = features.read(vocabulary, id_name, add_ids=nodes is None) if features else data.features
    if rows and rows.nodes is None and nodes:
        check_length(len(rows.matrix), rows.where, data.count, str(nodes.path))
        rows = replace(rows, nodes=np.arange(data.count, dtype=np.int32))
    elif rows and rows.nodes is None:
        vocabulary.number(np.arange(len(rows.matrix)))
    ids, renumber = vocabulary.finish(fixed=data.count)
    if rows and rows.nodes is None:
        _check_row_numbers(ids, rows, edges)
    elif rows and rows.nodes is not None and renumber is not None:
        rows = replace(rows, nodes=np.where(rows.nodes < 0, -1, renumber[rows.nodes]))

    extra = with_edges - data.count if nodes else 0
    notice = f"ids in the edges but not in {nodes_path}, such as {str(ids[data.count])!r}" if extra else ""
    workspace.count("ids_only_in_edges", extra, f"{notice} (added as nodes)", logging.WARNING)
    parts = Parts(str(nodes_path or edges_path), len(ids), _renumbered(spool, renumber), unless_numbers(ids), rows)
    if data.labels:
        parts.labels = Categories(_extended(data.labels.codes, extra, -1), data.labels.names)
    if data.splits:
        parts.splits = replace(data.splits, codes=_extended(data.splits.codes, extra, NO_SPLIT))
    if data.times is not None:
        parts.times = _extended(data.times, extra, np.datetime64("NaT") if data.times.dtype.kind == "M" else np.nan)
    return parts


def _time_columns(edges: Table, nodes: Table | None, options: Options) -> tuple[int | None, int | None]:
    """--time is looked for in both tables, unless it is a position, which only the edges' table is asked for."""
    edge_time = edges.find(options.time) if options.time else None
    node_time = None
    if nodes and options.node_time:
        node_time = nodes.require(options.node_time, "--node-time")
    elif nodes and options.time and not options.time.isdigit():
        node_time = nodes.find(options.time)
    elif nodes and options.split == BY_TIME and not options.time:
        node_time = nodes.find(TIME)
    if options.time and edge_time is None and (node_time is None or options.node_time):
        if nodes is None or options.node_time or options.time.isdigit():
            edges.require(options.time, "--time")
        else:
            raise InputError(
                f"{edges.path} and {nodes.path}: neither has a column {options.time!r}, which --time names. "
                + suggest(options.time, [*edges.names, *nodes.names])
            )
    return edge_time, node_time


def _choose_edge_columns(table: Table, options: Options, time: int | None) -> _EdgeColumns:
    weight = table.choose(options.weight, "--weight", ())
    dst = table.choose(options.dst, "--dst", ())
    src = table.choose(options.src, "--src", SOURCE_NAMES, [dst, time, weight])
    dst = table.choose(options.dst, "--dst", TARGET_NAMES, [src, time, weight])
    others = [column for column in range(len(table.names)) if column not in (src, dst, time, weight)]
    if len(others) > [src, dst].count(None):
        others.sort(key=table.is_row_counter)
    if len(others) < [src, dst].count(None) or (src is not None and src == dst):
        raise InputError(
            f"{table.path}: an edge needs two columns, a source and a target, and the columns are {table.names}. "
            "Name them with --src and --dst, or the character between them with --delimiter."
        )
    guessed = None in (src, dst)
    src = others.pop(0) if src is None else src
    dst = others.pop(0) if dst is None else dst
    if others or (guessed and table.named):
        rest = ". Other columns are left out, unless --time or --weight names them" if others else ""
        log.info(f"{table.path}: edges go from {table.describe(src)} to {table.describe(dst)}{rest}")
    return _EdgeColumns(src, dst, None if time is None else TimeColumn(table, time, options.time_format), weight)


def _only_first_row_is_unknown(table: Table, columns: _EdgeColumns, vocabulary: Vocabulary) -> bool:
    assert table.sample is not None
    ends = (values.keys_of(values.texts(table.sample, column)) for column in (columns.src, columns.dst))
    unknown = np.all([vocabulary.number(keys, add=False) < 0 for keys in ends], axis=0)
    return bool(unknown[0] and len(unknown) > 1 and unknown[1:].mean() < 0.01)


def _refuse_node_flags(options: Options) -> None:
    split = None if options.split in (RANDOM, BY_TIME) else options.split
    for flag, value in (("--label", options.label), ("--split", split), ("--node-time", options.node_time)):
        if value:
            raise InputError(f"{flag} {value}: names a column of the nodes' table. Give that table with --nodes.")


def _read_edges(
    table: Table, columns: _EdgeColumns, vocabulary: Vocabulary, nodes: Table | None, workspace: Workspace
) -> EdgeSpool:
    def convert(batch: Batch) -> tuple[values.Keys, values.Keys, dict[str, Array]]:
        extras = {}
        if columns.time:
            extras[TIME] = columns.time.read(batch, required=True)
        if columns.weight is not None:
            extras[WEIGHT] = values.weights(batch, columns.weight)
        return values.ids(batch, columns.src), values.ids(batch, columns.dst), extras

    spool = EdgeSpool(workspace)
    listed, rows, matched = vocabulary.count, 0, False
    for src, dst, extras in table.read(columns.used, convert):
        batch = EdgeBatch(vocabulary.number(src), vocabulary.number(dst), extras)
        matched = matched or min(batch.src.min(), batch.dst.min()) < listed
        rows += len(batch)
        spool.append(batch)
    if nodes and rows and not matched:
        raise InputError(
            f"{table.path}: none of its ids, such as {vocabulary.name(listed)!r}, is among those of {nodes.path}, such "
            f"as {vocabulary.name(0)!r}. Write them the same way, or name the right columns with --src, --dst and --id."
        )
    if not rows:
        log.warning(f"{table.path}: has no rows, so the graph has no edges")
    return spool


def _check_row_numbers(ids: Names, rows: FeatureRows, edges: Table) -> None:
    """Without a table of nodes, row i of the features belongs to the id i."""
    count = len(rows.matrix)
    if len(ids) > count:
        if isinstance(ids, Text):
            numbers = set(map(str, range(count)))
            stray: object = next(name for name in map(ids.__getitem__, range(len(ids))) if name not in numbers)
        else:
            stray = int(ids[0] if ids[0] < 0 else ids[-1])
        raise InputError(
            f"{rows.where}: has {count:,} rows, for the ids 0 to {count - 1}, but {edges.path} has the id {stray!r}. "
            "Give a row for each node, or list the ids in the order of the rows with --nodes."
        )


def _renumbered(spool: EdgeSpool, renumber: Array | None) -> Iterator[EdgeBatch]:
    for batch in spool.drain():
        yield batch if renumber is None else EdgeBatch(renumber[batch.src], renumber[batch.dst], batch.columns)


def _extended(column: Array, extra: int, fill: object) -> Array:
    if not extra:
        return column
    return np.concatenate([column, np.full((extra, *column.shape[1:]), fill, column.dtype if fill == -1 else None)])
