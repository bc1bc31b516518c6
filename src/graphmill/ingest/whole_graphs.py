"""`import --graph-id`: tables of many small graphs, whose labels are those of whole graphs."""

import csv
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.edge_table import EdgeTable, as_gephi_says, open_edges
from graphmill.ingest.encoding import earlier_encodings
from graphmill.ingest.id_columns import IdColumns
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import BY_TIME, RANDOM
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.table_features import column_list
from graphmill.ingest.table_labels import split_columns
from graphmill.ingest.table_nodes import TableNodes
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.table import LABEL_NAMES, id_names
from graphmill.ingest.typed import Relation, TypedParts
from graphmill.ingest.vocabulary import as_strings
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import NODE
from graphmill.store.whole_graphs import EDGES, GRAPH, MEMBERSHIP, WITHIN
from graphmill.support.errors import InputError

_FLAG = "--graph-id"
_REFUSED = ("edge_label", "edge_split", "node_time", "as_of")


def read_whole_graphs(
    edges_path: Path, nodes_path: Path | None, graphs_path: Path | None, options: Options, workspace: Workspace
) -> TypedParts:
    """Where the edges name their graph too, a node's id need only be unique within its graph."""
    if wrong := [name for name in _REFUSED if getattr(options, name)]:
        raise InputError(f"--{wrong[0].replace('_', '-')}: does not apply to whole graphs. Leave it out.")
    options = replace(options, expected=(options.graph_id or "", *id_names(GRAPH)))
    fixed, table = earlier_encodings(options.encoding_from), open_edges(edges_path, options, workspace)
    listing = open_table(nodes_path, "nodes", options, workspace) if nodes_path else None
    first = listing or table
    name = options.graph_id or first.names[_usual_column(first)]
    owner, in_edges = (
        first.require(name, _FLAG),
        table.find(first.names[first.require(name, _FLAG)] if listing else name),
    )
    in_edges = None if listing and not (listing.named and table.named) else in_edges
    if graphs_path:
        of_graphs = open_table(graphs_path, "nodes", options, workspace)
        if of_graphs.sample is None:
            raise InputError(f"{of_graphs.path}: has no rows. Give a row for each graph, or leave out --graphs.")
    else:
        of_graphs = _table_of_graphs(first, owner, options, workspace)

    inner = [(one, at) for one, at in ((listing, owner), (table, in_edges)) if one and at is not None]
    own = replace(options, feature_columns=None if graphs_path else "", graph_id=None)
    own = replace(own, id=name if of_graphs.find(name) is not None and not name.isdecimal() else None)
    graphs = TableNodes(of_graphs, None, with_own_categories(own, of_graphs), workspace)
    for one, at in inner:
        graphs.ids.add(one, at)
    with workspace.about(GRAPH):
        graphs.read(of_graphs.require(options.time, "--time") if options.time else None, fixed.nodes.get(GRAPH))
    for category in (options.categorical or "").split(","):
        if category and all(one is None or one.find(category.strip()) is None for one in (listing, table, of_graphs)):
            first.require(category.strip(), "--categorical")

    plain = replace(as_gephi_says(table, options), label=None, split=None, time=None, label_kind=None)
    plain = replace(plain, label_separator=None, one_sided=True)
    ids = _NodeIds(graphs.ids, {one.path: at for one, at in inner}, options, is_local=in_edges is not None)
    nodes = TableNodes(listing, None, with_own_categories(plain, listing), workspace, ids)
    apart = ids.reserved(table)
    described = table.named and len(table.names) > 2 + len(apart) and options.edge_features != ""
    edges = EdgeTable(
        table,
        None,
        with_own_categories(plain, table),
        workspace,
        fixed.edges.get(EDGES),
        apart=apart,
        in_full=described,
    )
    nodes.ids.add(table, edges.src, edges.dst)
    with workspace.about(NODE):
        nodes.read(None, fixed.nodes.get(NODE), typed=True)
    with workspace.about(EDGES):
        edges.read(nodes, nodes)

    owners = _owners(nodes, graphs, owner, edges, in_edges)
    graphs.check_matched(int(owners.min()), first.path)
    with workspace.about(NODE):
        of_nodes = nodes.finish(str(edges_path))
    with workspace.about(GRAPH):
        parts = graphs.finish(str(first.path))
    owners[nodes.final(np.arange(len(owners)))] = graphs.final(owners).copy()
    whole = whole_graph_parts(of_nodes, parts, owners, edges.batches(nodes, nodes), str(edges_path), plain, workspace)
    whole.relations[0].examples, whole.options[GRAPH] = edges.examples, own
    return whole


def whole_graph_parts(
    nodes: Parts,
    graphs: Parts,
    owners: Array,
    edges: Iterable[EdgeBatch],
    where: str,
    options: Options,
    workspace: Workspace,
) -> TypedParts:
    """`owners` has each node's graph, and `where` is the place of the edges."""

    def called(parts: Parts, number: int) -> str:
        return repr(str(number if parts.ids is None else parts.ids[number])[:80])

    def within() -> Iterator[EdgeBatch]:
        for batch in edges:
            if len(across := np.flatnonzero(owners[batch.src] != owners[batch.dst])):
                ends = (int(end[across[0]]) for end in (batch.src, batch.dst))
                source, target = (f"{called(nodes, end)} of graph {called(graphs, owners[end])}" for end in ends)
                raise InputError(f"{where}: an edge joins node {source} to node {target}. Keep each edge in one graph.")
            yield batch

    if len(empty := np.flatnonzero(np.bincount(owners, minlength=graphs.num_nodes) == 0)):
        notice = f"graphs without a node, such as {called(graphs, empty[0])}"
        workspace.count("empty_graphs", len(empty), notice, logging.WARNING)
    members = [EdgeBatch(np.arange(len(owners), dtype=np.int32), owners.astype(np.int32), {})]
    relations = [Relation(*WITHIN, within(), options, False), Relation(*MEMBERSHIP, members, Options(), False)]
    return TypedParts(where, {NODE: nodes, GRAPH: graphs}, relations, {NODE: options, GRAPH: options})


def own_node_id(stored: object, graph_id: object) -> str:
    """As the user wrote it, without the graph's id that makes it unique in the store."""
    return str(stored).removeprefix(f"{_escaped(pa.array([str(graph_id)]))[0].as_py()}/")


class _NodeIds(IdColumns):
    """Ids that are local to their graph become GRAPH/ID."""

    def __init__(self, of_graphs: IdColumns, owners: dict[Path, int], options: Options, *, is_local: bool) -> None:
        super().__init__()
        self._of_graphs, self._owners, self._options, self._is_local = of_graphs, owners, options, is_local

    def reserved(self, table: TableReader) -> set[int]:
        """The graph's id, and its label, split and time where they are repeated for each row."""
        names = (self._options.label or "").split(","), [self._options.split or "", self._options.time or ""]
        found = (table.find(name.strip()) for name in (*names[0], *names[1]) if name and not name.isdecimal())
        return {at for at in (self._owners.get(table.path), *found) if at is not None}

    def keys(self, batch: RowBatch, column: int) -> values.Keys:
        keys = super().keys(batch, column)
        if not self._is_local:
            return keys
        graphs = as_strings(self._of_graphs.keys(batch, self._owners[batch.table.path]))
        return within_graphs(graphs, as_strings(keys))


def within_graphs(graphs: pa.Array, ids: pa.Array) -> pa.Array:
    """Ids that are unique in the store, from those that are so in their graph."""
    return pc.binary_join_element_wise(_escaped(graphs.cast(pa.string())), ids.cast(pa.string()), "/")


def _escaped(ids: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(ids, "%", "%25"), "/", "%2F")


def _usual_column(table: TableReader) -> int:
    found = (table.find(name) for name in id_names(GRAPH)[::-1])
    return next((at for at in found if at is not None), None) or table.require("graph_id", _FLAG)


def with_own_categories(options: Options, table: TableReader | None) -> Options:
    if not options.categorical:
        return options
    names = [name for name in map(str.strip, options.categorical.split(",")) if table and table.find(name) is not None]
    return replace(options, categorical=",".join(names) or None)


def _table_of_graphs(table: TableReader, owner: int, options: Options, workspace: Workspace) -> TableReader:
    """From a table that repeats each graph's label, split and time in its rows. Some rows may leave them blank."""
    labels = (
        column_list(table, options.label, "--label") if options.label else [table.choose(None, "--label", LABEL_NAMES)]
    )
    splits = [] if options.split in (RANDOM, BY_TIME) else split_columns(table, options.split, "--split")
    time = table.require(options.time, "--time") if options.time else None
    columns = [at for at in dict.fromkeys([*labels, *splits, time]) if at is not None and at != owner]
    if not table.named:
        raise InputError(f"{table.path}: has no header row. Add one, or list the graphs' labels in --graphs.")
    for named in filter(None, (options.feature_columns, options.edge_features)):
        if {table.find(name.strip()) for name in named.split(",")} & set(labels) - {None}:
            raise InputError(f"{table.path}: the label is among the features, which gives it away. Leave it out.")
    rows: dict[str, list[str]] = {}
    for batch in table.read([owner, *columns], lambda batch: batch):
        values.ids(batch, owner)  # It refuses a blank.
        texts = {str(at): values.texts(batch, at) for at in (owner, *columns)}
        distinct = pa.table(texts | {"row": np.arange(len(batch))}).group_by(list(texts), use_threads=False)
        for line in distinct.aggregate([("row", "min")]).to_pylist():
            known = rows.setdefault(graph := line[str(owner)], [""] * len(columns))
            for place, column in enumerate(columns):
                if (cell := line[str(column)]) and known[place] not in ("", cell):
                    cause = f"is {cell[:80]!r}, and {known[place][:80]!r} in another row of the graph {graph[:80]!r}"
                    raise batch.fault(line["row_min"], column, f"{cause}. Give one, or list the graphs in --graphs.")
                known[place] = cell or known[place]
    path = workspace.scratch_file().with_suffix(".tsv")
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerows([[table.names[at] for at in (owner, *columns)], *([key, *row] for key, row in rows.items())])
    workspace.originals[str(path)] = f"{table.path} (a row for each graph)"
    log.info(f"{table.path}: {table.describe(owner)} names {len(rows):,} graphs")
    return open_table(path, "nodes", replace(options, delimiter="\t", encoding=None, header=("nodes",)), workspace)


def _owners(nodes: TableNodes, graphs: TableNodes, owner: int, edges: EdgeTable, in_edges: int | None) -> Array:
    """Each node's graph, both by the numbers that they have before `finish`."""
    owners, done = np.full(nodes.vocabulary.count, -1, np.int32), 0
    if nodes.table:
        for keys in nodes.table.read([owner], lambda batch: graphs.ids.keys(batch, owner)):
            owners[done : (done := done + len(keys))] = graphs.vocabulary.number(keys)
    if done < len(owners) and in_edges is None:
        assert nodes.table
        raise InputError(
            f"{edges.table.path}: has the node {nodes.vocabulary.name(done)[:80]!r}, which {nodes.table.path} lacks, "
            "so its graph is not known. Give it a row there."
        )
    if in_edges is not None and done < len(owners):
        for batch in edges.table.read([in_edges, edges.src, edges.dst], lambda batch: batch):
            numbers = graphs.vocabulary.number(graphs.ids.keys(batch, in_edges))
            for end in edges.src, edges.dst:
                owners[nodes.vocabulary.number(nodes.ids.keys(batch, end), add=False)] = numbers
    if not len(owners):
        raise InputError(f"{edges.table.path}: has no rows. Give the graphs' edges, or their nodes with --nodes.")
    return owners
