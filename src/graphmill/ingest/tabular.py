"""`import --edges --nodes --features`: tables with the user's own ids."""

from dataclasses import replace
from pathlib import Path

from graphmill.ingest.assemble import Parts
from graphmill.ingest.edge_table import EdgeTable, open_edges
from graphmill.ingest.encoding import Encodings, read_encodings
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, RANDOM
from graphmill.ingest.table_nodes import TableNodes
from graphmill.ingest.tables import Table, open_table
from graphmill.ingest.workspace import Workspace
from graphmill.store import EDGE, NODE, TIME
from graphmill.support.errors import InputError, suggest


def read_tables(
    edges_path: Path, nodes_path: Path | None, features_path: Path | None, options: Options, workspace: Workspace
) -> Parts:
    fixed = earlier_encodings(options)
    table = open_edges(edges_path, options, workspace)
    listing = open_table(nodes_path, "nodes", options, workspace) if nodes_path else None
    options = options if listing else for_edges_alone(table, options)
    edge_time, node_time = _time_columns(table, listing, options)
    of_nodes, of_edges = share_categorical(listing, table, options)
    nodes = TableNodes(listing, features_path, of_nodes, workspace)
    edges = EdgeTable(table, edge_time, of_edges, workspace, fixed.edges.get(EDGE))
    nodes.read(node_time, fixed.nodes.get(NODE))
    edges.read(nodes, nodes)
    return replace(nodes.finish(str(edges_path)), edges=edges.batches(nodes, nodes), examples=edges.examples)


def earlier_encodings(options: Options) -> Encodings:
    return read_encodings(options.encoding_from) if options.encoding_from else Encodings()


def for_edges_alone(table: Table, options: Options) -> Options:
    """Without a table of nodes, --label and --split can only mean columns of the edges."""
    if options.label and not options.edge_label and table.find(options.label.split(",")[0]) is not None:
        options = replace(options, label=None, edge_label=options.label)
    named = options.split not in (None, RANDOM, BY_TIME) and not options.edge_split
    if named and table.find(str(options.split)) is not None:
        options = replace(options, split=None, edge_split=options.split)
    return options


def share_categorical(nodes: Table | None, edges: Table, options: Options) -> tuple[Options, Options]:
    """The options for each table, with the columns of --categorical that are its own."""
    if not options.categorical or nodes is None:
        return options, options
    if not (options.edge_label or options.edge_features):
        return options, replace(options, categorical=None)
    names = [name.strip() for name in options.categorical.split(",")]
    theirs = [name for name in names if not name.isdigit() and edges.find(name) is not None]
    ours = [name for name in names if name not in theirs or nodes.find(name) is not None]
    return replace(options, categorical=",".join(ours) or None), replace(options, categorical=",".join(theirs) or None)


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
