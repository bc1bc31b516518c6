"""A slice's files of whole graphs as rows by table: the graphs, their nodes, their edges, and whose each node is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace as changed

from graphmill.ingest.column_names import by_roles
from graphmill.ingest.options import Options
from graphmill.ingest.tables import TableReader
from graphmill.ingest.tables.table import LABEL_NAMES, SOURCE_NAMES, TARGET_NAMES
from graphmill.ingest.whole_graphs import with_own_categories, within_graphs
from graphmill.runtime.run_folder import GRAPHS
from graphmill.store import NODE, Graph
from graphmill.store.manifest import TableFormat, TableFormats
from graphmill.store.records import Records, join
from graphmill.store.row_tables import ARRIVAL, ID, SOURCE, TARGET, UNDATED
from graphmill.store.whole_graphs import EDGES, GRAPH, MEMBERS, are_whole_graphs
from graphmill.stream.config import Config, DataConfig
from graphmill.stream.feeds.cells import Cells
from graphmill.stream.feeds.history import with_keys
from graphmill.stream.feeds.reading import ParsedSlice
from graphmill.stream.feeds.rows import RowReader
from graphmill.stream.feeds.schemas import TableSource
from graphmill.stream.feeds.wording import in_config_words
from graphmill.stream.ledger import FilePrefix, InputSchema, Ledger
from graphmill.support.errors import InputError

OWNER = ":graph"  # of a node or an edge, until the slice is whole

_FILES = {"graph": GRAPH, "label": None, "node": NODE, "edge": EDGES}  # by how their names begin
_Roles = dict[str, int | None]


def row_reader(config: Config, reading: InputSchema | None = None) -> RowReader:
    return (RowReader if config.data.graph_id is None else GraphReader).of(config, reading)


def reader_like(ledger: Ledger, data: DataConfig) -> RowReader:
    return (GraphReader if ledger.task == GRAPHS else RowReader).like(ledger, data)


@dataclass
class GraphReader(RowReader):
    _table = ""  # that is being read

    def __post_init__(self) -> None:
        self.data = changed(self.data, one_sided=True)

    @property
    def formats(self) -> TableFormats:
        first = {
            GRAPH: TableFormat("nodes", timed=True),
            NODE: TableFormat("nodes"),
            EDGES: TableFormat("edges", {SOURCE: NODE, TARGET: NODE}, undirected=self.data.undirected),
            MEMBERS: TableFormat("edges", {SOURCE: NODE, TARGET: GRAPH}, settled=True),
        }
        own = super().formats
        return changed(own, tables=dict(sorted((first | own.tables).items())))

    @formats.setter
    def formats(self, formats: TableFormats) -> None:
        self.reading = changed(self.reading or InputSchema(), formats=formats)

    @property
    def sources(self) -> dict[str, TableSource]:
        """The label and the time are the graphs', and `id` and `feature_columns` the nodes'."""
        found = {}
        for name, source in super().sources.items():
            own: dict[str, Any] = {"node_time": source.options.time, "feature_columns": None, "id": None}
            own = own if name == GRAPH else {"label": None, "edge_label": None}
            found[name] = replace(source, options=replace(source.options, time=None, **own))
        return found

    def read_graph(self, graph: Graph) -> Records:
        if not are_whole_graphs(graph.edge_sets):
            raise InputError(f"{graph.name}: is one graph, and no set of whole graphs. Import it with --graph-id.")
        return super().read_graph(graph)

    def read_slice(self, paths: Sequence[Path], taken: Mapping[Path, FilePrefix] | None = None) -> ParsedSlice:
        parsed = super().read_slice(paths, taken)
        tables, members = dict(parsed.records.tables), []
        for name in (name for name in (NODE, EDGES) if name in tables and OWNER in tables[name].column_names):
            ends = [ID] if name == NODE else [SOURCE, TARGET]
            members += [pa.table({SOURCE: tables[name][end], TARGET: tables[name][OWNER]}) for end in ends]
            tables[name] = tables[name].drop_columns([OWNER])
        if members:
            table = pa.concat_tables(members).group_by([SOURCE, TARGET], use_threads=False).aggregate([])
            table = table.append_column(ARRIVAL, pa.array(np.full(len(table), UNDATED)))
            tables[MEMBERS] = with_keys(table, self.formats.tables[MEMBERS])
        return parsed._replace(records=join([Records(tables=tables)]))

    def read_examples(self, path: Path) -> Records:
        if not path.is_dir():
            raise InputError(f"{path}: whole graphs come in several files. Give a folder, like that of a slice.")
        files = sorted(one for one in path.iterdir() if one.is_file() and not one.name.startswith((".", "_")))
        return self.known_at_once(self.read_slice(files).records, path)

    def _read_files(self, paths: Sequence[Path]) -> Iterator[tuple[list[Path], Records]]:
        """Edges come first, since they tell whether a node's id is unique only within its graph."""
        kinds = {path: self._kind_of(path) for path in paths}
        for path in sorted(paths, key=lambda path: [EDGES, NODE, GRAPH, None].index(kinds[path])):
            self._table = name = kinds[path] or GRAPH
            yield [path], self.read_table(path, name) if kinds[path] else self.read_labels(path, GRAPH)

    @in_config_words()
    def _kind_of(self, path: Path) -> str | None:
        """By its name, or else by its columns. None for labels."""
        if word := next((word for word in _FILES if path.name.lower().startswith(word)), None):
            return _FILES[word]
        table, options = self._open(path, NODE, TableFormat("nodes"), self.sources[NODE]), self.data.options()
        known = self.formats.tables[EDGES].headings
        ends = [table.find(one) for one in (options.src or known.get(SOURCE), options.dst or known.get(TARGET)) if one]
        if not ends:
            ends = list(by_roles(dict(enumerate(table.names))) or [table.choose(None, "--src", SOURCE_NAMES)])
            ends += [table.choose(None, "--dst", TARGET_NAMES)] * (len(ends) < 2)
        if table.sample is None or None not in ends or (owner := table.find(self._heading_of_graphs)) is None:
            return EDGES
        graphs = table.sample.columns[owner]
        return GRAPH if pc.count_distinct(graphs).as_py() == len(graphs) else NODE

    def _open(self, path: Path, name: str, format: TableFormat, source: TableSource) -> TableReader:
        table = super()._open(
            path, name, format, replace(source, options=replace(source.options, expected=(self._heading_of_graphs,)))
        )
        if table.sample is not None and not table.named:
            raise InputError(f"{path}: has no header row. Add one that names the column {self._heading_of_graphs!r}.")
        return table

    def _cells(
        self, table: TableReader, format: TableFormat, source: TableSource, taken: set[int | None], labelled: bool
    ) -> Cells:
        """Edges have features unless told otherwise, and `categorical` names columns of any of the tables."""
        return super()._cells(
            table, format, replace(source, options=with_own_categories(source.options, table)), taken, True
        )

    @property
    def _is_two_sided(self) -> bool:
        return False

    @property
    def _heading_of_graphs(self) -> str:
        known = (format.headings[OWNER] for format in self.formats.tables.values() if OWNER in format.headings)
        return next(known, "graph_id") if self.data.graph_id is None else str(self.data.graph_id)

    def _roles(
        self,
        table: TableReader,
        name: str,
        format: TableFormat,
        source: TableSource,
        taken: set[int | None],
        timed: bool,
    ) -> _Roles:
        owner = table.find(heading := self._heading_of_graphs)
        if name == GRAPH:
            source = replace(source, options=replace(source.options, id=None if owner is None else heading))
            return super()._roles(table, name, format, source, taken, timed)
        if name == NODE or OWNER in format.headings:
            owner = table.require(heading, "`data.graph_id`")
        # A graph's label or time that its rows repeat is no feature of theirs.
        graphs = self.sources[GRAPH].options
        repeated = [*(graphs.label or "").split(","), graphs.node_time, *LABEL_NAMES]
        apart: _Roles = {f":{one}": table.find(one) for one in repeated if one and not one.isdecimal()}
        own = super()._roles(table, name, format, source, {*taken, owner, *apart.values()}, timed)
        return {f":repeated{key}": at for key, at in apart.items()} | own | {OWNER: owner}

    def _read_keys(self, table: TableReader, format: TableFormat, roles: _Roles) -> dict[str, Any]:
        own = {key: at for key, at in roles.items() if key != OWNER and not key.startswith(":repeated")}
        if (owner := roles.get(OWNER)) is None:
            return super()._read_keys(table, format, own)
        plain, edges = TableFormat("edges"), self.formats.tables[EDGES].headings
        columns, graphs = super()._read_keys(table, plain, own), super()._read_keys(table, plain, {ID: owner})[ID]
        if format.kind == "edges" or OWNER in edges or not edges:
            for key in columns.keys() & {ID, SOURCE, TARGET}:
                columns[key] = within_graphs(graphs, columns[key]).cast(pa.large_string())
        if format.kind == "nodes" and pc.count_distinct(columns[ID]).as_py() < len(graphs):
            raise InputError(
                f"{table.path}: a node's id is repeated. Give each node one row; or if ids start anew in each graph, "
                f"give the edges the column {self._heading_of_graphs!r} too."
            )
        return columns | {OWNER: graphs}

    def _label_columns(self, table: TableReader, format: TableFormat, options: Options) -> list[int]:
        return super()._label_columns(table, format, options) if self._table == GRAPH else []
