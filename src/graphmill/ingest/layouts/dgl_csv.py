"""DGL's CSVDataset: a meta.yaml that names a table for each type of node and of edge."""

from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from graphmill.ingest.layouts.metadata import read_metadata
from graphmill.ingest.locations import beside
from graphmill.ingest.options import Options, parse_delimiter
from graphmill.ingest.parts import Parts
from graphmill.ingest.schema import read_schema
from graphmill.ingest.tables import open_table, values
from graphmill.ingest.tabular import read_tables
from graphmill.ingest.typed import TypedParts
from graphmill.ingest.whole_graphs import read_whole_graphs
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError


class _Nodes(Struct):
    file_name: str
    ntype: str = "_V"
    node_id_field: str = "node_id"
    graph_id_field: str = "graph_id"


class _Edges(Struct):
    file_name: str
    etype: tuple[str, str, str] = ("_V", "_E", "_V")
    src_id_field: str = "src_id"
    dst_id_field: str = "dst_id"
    graph_id_field: str = "graph_id"


class _Graphs(Struct):
    file_name: str


class _Meta(Struct):
    node_data: list[_Nodes]
    edge_data: list[_Edges]
    separator: str = ","
    graph_data: _Graphs | None = None


def read_dgl_csv(path: Path, options: Options, workspace: Workspace) -> Parts | TypedParts:
    """`path` is the meta.yaml."""
    try:
        meta = msgspec.convert(read_metadata(path, as_text=True), _Meta)
        options = replace(options, delimiter=parse_delimiter(meta.separator), header=("nodes", "edges"))
    except (msgspec.ValidationError, InputError) as error:
        raise InputError(f"{path}: does not describe a CSVDataset of DGL: {error}. Correct it.") from None
    several = False
    for entry in meta.node_data:
        table = open_table(beside(path, entry.file_name, workspace), "nodes", options, workspace)
        if columns := table.columns_called(entry.graph_id_field):
            graphs = table.read(columns, lambda batch: values.texts(batch, min(batch.columns)).unique().to_pylist())
            several = len({graph for some in graphs for graph in some}) > 1
            if several and len(meta.node_data) + len(meta.edge_data) > 2:
                raise InputError(f"{table.path}: holds several graphs with types. Keep the rows of one, or one type.")
    if len(meta.node_data) == len(meta.edge_data) == 1:
        [nodes], [edges] = meta.node_data, meta.edge_data
        options = replace(
            options, id=nodes.node_id_field, src=edges.src_id_field, dst=edges.dst_id_field, one_sided=True
        )
        files = [beside(path, one.file_name, workspace) for one in (edges, nodes)]
        if several:
            listed = beside(path, meta.graph_data.file_name, workspace) if meta.graph_data else None
            return read_whole_graphs(
                files[0], files[1], listed, replace(options, graph_id=nodes.graph_id_field), workspace
            )
        return read_tables(files[0], files[1], None, options, workspace)
    schema = {
        "nodes": {one.ntype: {"file": one.file_name, "id": one.node_id_field} for one in meta.node_data},
        "edges": [
            dict(zip(("source", "relation", "target"), one.etype, strict=True))
            | {"file": one.file_name, "src": one.src_id_field, "dst": one.dst_id_field}
            for one in meta.edge_data
        ],
    }
    return read_schema(path, schema, options, workspace)
