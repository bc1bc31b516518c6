"""`import --edges --nodes --features`: tables with the user's own ids."""

from dataclasses import replace
from pathlib import Path

from graphmill.ingest.edge_ends import has_two_kinds
from graphmill.ingest.edge_table import EdgeTable, as_gephi_says, for_edges_alone, open_edges
from graphmill.ingest.encoding import earlier_encodings
from graphmill.ingest.formats import GraphTable, as_declared
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.schema import read_two_sided
from graphmill.ingest.splits import BY_TIME
from graphmill.ingest.table_nodes import TableNodes
from graphmill.ingest.tables import TableReader, open_table
from graphmill.ingest.typed import TypedParts
from graphmill.ingest.workspace import Workspace
from graphmill.store import EDGE, NODE, TIME
from graphmill.support.errors import InputError, suggest


def read_tables(
    edges_path: Path, nodes_path: Path | None, features_path: Path | None, options: Options, workspace: Workspace
) -> Parts | TypedParts:
    fixed = earlier_encodings(options.encoding_from)
    table = open_edges(edges_path, options, workspace)
    listing = open_table(nodes_path, "nodes", options, workspace) if nodes_path else None
    if isinstance(table, GraphTable) and table.sides and not options.one_sided:
        if listing or features_path:
            raise InputError(
                f"{table.path}: has two types of node. List each type's table in a schema, and give that to --from."
            )
        return read_two_sided(edges_path, (), options, workspace)
    if isinstance(table, GraphTable) and not listing:
        listing = table.numbered_nodes if features_path else table.nodes
    options = as_gephi_says(table, as_declared(table, options))
    if options.id and not (listing or features_path):
        raise InputError(
            f"--id {options.id}: names a column of --nodes or --features. For the edges' own, use --edge-id."
        )
    if options.feature_columns and not (listing or features_path):
        raise InputError(
            "--feature-columns: names columns of --nodes or --features. For the edges', use --edge-features."
        )
    options = options if listing else for_edges_alone(table, options)
    edge_time, node_time = _time_columns(table, listing, options)
    of_nodes, of_edges = share_categorical(listing, table, options)
    if has_two_kinds(table, of_edges, edge_time, workspace, alone=not (listing or features_path)):
        return read_two_sided(edges_path, (), options, workspace)
    nodes = TableNodes(listing, features_path, of_nodes, workspace)
    edges = EdgeTable(table, edge_time, of_edges, workspace, fixed.edges.get(EDGE))
    nodes.ids.add(table, edges.src, edges.dst)
    nodes.read(node_time, fixed.nodes.get(NODE))
    edges.read(nodes, nodes)
    parts = replace(nodes.finish(str(edges_path)), undirected=options.undirected)
    return replace(parts, edges=edges.batches(nodes, nodes), examples=edges.examples)


def share_categorical(nodes: TableReader | None, edges: TableReader, options: Options) -> tuple[Options, Options]:
    """The options for each table, with the columns of --categorical that are its own."""
    if not options.categorical:
        return options, options
    if nodes is None:
        return replace(options, categorical=None), options
    names = [name.strip() for name in options.categorical.split(",")]
    theirs = [name for name in names if not name.isdigit() and edges.find(name) is not None]
    if not (options.edge_label or options.edge_features):  # A column that both have is then the nodes'.
        theirs = [name for name in theirs if nodes.find(name) is None]
    if not theirs:
        return options, replace(options, categorical=None)
    ours = [name for name in names if name not in theirs or nodes.find(name) is not None]
    return replace(options, categorical=",".join(ours) or None), replace(options, categorical=",".join(theirs) or None)


def _time_columns(edges: TableReader, nodes: TableReader | None, options: Options) -> tuple[int | None, int | None]:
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
