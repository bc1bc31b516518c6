"""Users' files as rows by table: two-sided and typed graphs, edges with labels, and databases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace as changed

from graphmill.ingest.database.files import open_database_table
from graphmill.ingest.database.profiles import is_gap
from graphmill.ingest.edge_ends import ROW_IDS, choose_ends
from graphmill.ingest.node_table import choose_id
from graphmill.ingest.options import Options
from graphmill.ingest.schema import PLAIN_RELATION, column_of_type, side_names
from graphmill.ingest.table_features import column_list
from graphmill.ingest.table_labels import LabelReader, label_column
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.headings import TIME_NAMES
from graphmill.ingest.tables.table import LABEL_NAMES
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.typed import check_types
from graphmill.ingest.workspace import Workspace
from graphmill.store import EDGE, NODE, TIME, WEIGHT, Graph
from graphmill.store.database import REFERENCE
from graphmill.store.edge_types import edge_type_name
from graphmill.store.manifest import TableFormat, TableFormats
from graphmill.store.records import Array, Records, hash_ids
from graphmill.store.row_columns import label_texts
from graphmill.store.row_tables import (
    ARRIVAL,
    ID,
    KNOWN,
    LABEL_TEXT,
    LABELS_OF,
    SEPARATOR,
    SOURCE,
    TARGET,
    UNDATED,
    with_column,
)
from graphmill.stream.clock import Interval
from graphmill.stream.config import Config, DataConfig
from graphmill.stream.feeds.cells import Cells, database_cells, graph_cells, with_features
from graphmill.stream.feeds.history import rows_of_store, with_keys
from graphmill.stream.feeds.meanings import name_labels
from graphmill.stream.feeds.nodes import coded, id_column
from graphmill.stream.feeds.reading import EdgeColumns, SliceReader, check_one_kind, ends_by_position
from graphmill.stream.feeds.schemas import TableSource, schema_sources, source_like, table_of_file
from graphmill.stream.feeds.times import moments_of
from graphmill.stream.feeds.wording import in_config_words
from graphmill.stream.ledger import InputSchema, Ledger
from graphmill.support.errors import InputError

_UNUSED = "--weight, --edge-features or --edge-label would name it", "the stream's first rows settled what is read"
_Roles = dict[str, int | None]  # from a name among the rows to a column of the file


@dataclass
class RowReader(SliceReader):
    clock: Interval = field(kw_only=True)
    label_delay: int = 0
    is_replayed: bool = False
    _listed: dict[str, TableSource] = field(default_factory=dict)  # in the schema

    @classmethod
    def of(cls, config: Config, reading: InputSchema | None = None) -> RowReader:
        is_replayed = Path(config.locate(config.data.path)).is_file()
        own = {"label_delay": config.label_delay, "is_replayed": is_replayed, "_listed": schema_sources(config)}
        return cls(config.data, reading=reading, clock=config.interval, **own)  # type: ignore[arg-type]

    @classmethod
    def like(cls, ledger: Ledger, data: DataConfig) -> RowReader:
        """Without the config, columns go by the names that the stream's first files gave them."""
        return cls(data, reading=ledger.cursor.reading, clock=ledger.interval)

    @property
    def formats(self) -> TableFormats:
        own = (self.reading and self.reading.formats) or TableFormats(dates=self.clock.dated)
        listed = {name: source.format for name, source in self._listed.items()}
        return changed(own, tables=dict(sorted((listed | own.tables).items())))

    @formats.setter
    def formats(self, formats: TableFormats) -> None:
        self.reading = changed(self.reading or InputSchema(), formats=formats)

    @property
    def sources(self) -> dict[str, TableSource]:
        known = self.formats.tables.items()
        return {name: self._listed.get(name) or source_like(format, self.data) for name, format in known}

    @property
    def has_several_tables(self) -> bool:
        """If not, files are told apart as those of a plain graph are."""
        kinds = [format.kind for format in self.formats.tables.values()]
        return bool(self._listed) or "rows" in kinds or kinds.count("edges") > 1

    def read_graph(self, graph: Graph) -> Records:
        records, self.formats = rows_of_store(graph, self.clock)
        if unknown := self._listed.keys() - records.tables.keys():
            raise InputError(
                f"{graph.name}: has no table {min(unknown)!r}, which the schema lists. Give its own schema."
            )
        self._spelled(*(table[ID].combine_chunks() for table in records.tables.values() if ID in table.column_names))
        return records

    def _read_files(self, paths: Sequence[Path]) -> Iterator[tuple[list[Path], Records]]:
        """Rows come before labels, so that those find their table."""
        for path in sorted(paths, key=lambda path: "label" in path.name.lower()):
            own = path.name.lower()
            if own.startswith("label"):
                yield [path], self.read_labels(path)
            elif self.has_several_tables or (self._is_two_sided and own.startswith(self._node_types)):
                name, labels_alone = table_of_file(path, self.sources)
                yield [path], self.read_labels(path, name) if labels_alone else self.read_table(path, name)
            else:
                yield [path], self.read_table(path, NODE if own.startswith("node") else None)

    def read_examples(self, path: Path) -> Records:
        """A file like those of a slice. Its labels are known at once."""
        return self.known_at_once(next(self._read_files([path]))[1], path)

    @staticmethod
    def known_at_once(records: Records, path: Path) -> Records:
        if not records.tables:
            raise InputError(f"{path}: has no rows. Give some.")
        tables = records.tables.items()
        return Records(
            tables={
                name: with_column(one, KNOWN, np.full(len(one), UNDATED)) if KNOWN in one.column_names else one
                for name, one in tables
            }
        )

    @in_config_words()
    def read_table(self, path: Path, name: str | None, timed: bool = False, features: Path | None = None) -> Records:
        """Without a `name`, they are the graph's only edges. Unless `timed`, they need no times."""
        name = name or next((key for key, one in self.formats.tables.items() if one.kind == "edges"), None)
        if name == NODE and self._is_two_sided:
            raise InputError(f"{path}: the stream has two types of node. List their tables in a `data.schema`.")
        format = self.formats.tables.get(name or "") or self._first_format(name)
        source = self.sources.get(name or "") or source_like(format, self.data)
        if (table := self._open(path, name or EDGE, format, source)).sample is None:
            return Records()
        labels, known = self._label_columns(table, format, source.options), self._known_column(table)
        roles = self._roles(table, name or EDGE, format, source, {*labels, known}, timed)
        if name is None:
            name, format = self._first_edges(table, format, roles)
        named = source.options.edge_label if format.kind == "edges" else source.options.label  # They may come later.
        taken, labelled = {*roles.values(), *labels, known}, bool(labels or format.label_kind or named)
        if format.kind == "rows":
            cells = database_cells(name, table, format, source, taken - {roles[TIME]}, labelled)
        elif features:
            cells = Cells(format, {}, ())
        else:
            cells = self._cells(table, format, source, taken - {roles.get(WEIGHT)}, labelled)
        if format.label_kind and format.kind != "rows" and not (labels or named or self.has_several_tables):
            _check_no_labels_lost(table, {*taken, *cells.used}, "--edge-label" if format.kind == "edges" else "--label")
        self._note_unused(table, {*taken, *cells.used}, _UNUSED[format.settled or format.kind != "edges"])
        format, columns = cells.format, cells.columns | self._read_keys(table, cells.format, roles)
        if features:
            format, columns = self._with_feature_rows(format, columns, path, features)
        times = self._read_times(table, roles[TIME], source.options, timed) if cells.times is None else cells.times
        arrival = self._arrival(table, times, len(next(iter(columns.values()))))
        columns |= {ARRIVAL: arrival} | (
            {TIME: self._own(times, arrival)} if format.timed and times is not None else {}
        )
        if labels:
            format, columns[LABEL_TEXT] = self._read_labels(table, labels, format, source.options)
            columns[KNOWN] = self._when_known(table, known, source.options, arrival, columns[LABEL_TEXT])
        headings = {key: table.names[at] for key, at in roles.items() if at is not None and table.named}
        if table.named and (labels or named):
            headings[LABEL_TEXT] = ",".join(table.names[at] for at in labels) or str(named)
        self._keep(name, changed(format, headings=headings | format.headings))
        return Records(tables={name: with_keys(pa.table(columns), format)})

    @in_config_words()
    def read_labels(self, path: Path, name: str | None = None, timed: bool = False) -> Records:
        """Of rows that have come, or will. Their time is when they were known, or that of an example."""
        name = name or self._labelled_table(path)
        format, options = self.formats.tables[name], self.sources[name].options
        if (
            table := open_table(path, "nodes", replace(options, expected=(ID[1:], "label")), Workspace())
        ).sample is None:
            return Records()
        has_ids = format.kind == "nodes" or ID in format.headings or (format.schema or {}).get("id")
        if not has_ids and (format.headings or format.kind == "rows"):
            raise InputError(f"{path}: the rows of {name!r} have no ids to label. Name theirs with --edge-id.")
        named = options.edge_label if format.kind == "edges" else options.label
        is_there = named and table.find(named.split(",")[0]) is not None
        labels = column_list(table, str(named), "--label") if is_there else [table.choose(None, "--label", LABEL_NAMES)]
        if labels == [None]:
            raise InputError(f"{path}: has no column {named or 'label'!r}. Give the id and the label of each row.")
        time = self._known_column(table)
        time = table.choose(None, "--label-time", TIME_NAMES) if time is None else time
        if timed and time is None:
            raise InputError(f"{path}: has no column of times. Say when each label was known, with --label-time.")
        heading = format.headings.get(ID) or (format.schema or {}).get("id")
        key = choose_id(table, heading if heading and table.find(heading) is not None else None, {*labels, time})
        columns = self._read_keys(table, TableFormat("edges"), {ID: key})
        format, columns[LABEL_TEXT] = self._read_labels(table, [at for at in labels if at is not None], format, options)
        times = self._read_times(table, time, options, required=True)
        arrival = self._arrival(table, times, len(columns[ID]))
        if (delay := self.formats.examples_delay) is not None and times is not None:
            columns[TIME], arrival = self._own(times, arrival), arrival + delay
        self._keep(name, format)
        rows = with_keys(pa.table(columns | {ARRIVAL: arrival, KNOWN: arrival}), TableFormat("nodes"))
        return Records(tables={LABELS_OF + name: rows.filter(rows[LABEL_TEXT].is_valid())})

    @property
    def _node_types(self) -> tuple[str, ...]:
        return tuple({kind.lower() for one in self.formats.tables.values() for kind in one.references.values()})

    @property
    def _is_two_sided(self) -> bool:
        return bool(self.data.two_sided) or len(self._node_types) > 1

    def _keep(self, name: str, format: TableFormat) -> None:
        self.formats = changed(self.formats, tables=self.formats.tables | {name: format})

    def _first_format(self, name: str | None) -> TableFormat:
        if name == NODE:
            return TableFormat("nodes", timed=self.data.node_time is not None)
        sides = self.data.two_sided.split(",") if isinstance(self.data.two_sided, str) else [NODE, NODE]
        if len(sides) != 2:
            raise InputError("`data.two_sided`: is `true`, or two names such as user,item. Give one of those.")
        ends = dict(zip((SOURCE, TARGET), map(str.strip, sides), strict=True))
        return TableFormat("edges", ends, True, self.data.undirected, self.data.weight is not None)

    def _first_edges(self, table: TableReader, format: TableFormat, roles: _Roles) -> tuple[str, TableFormat]:
        """Unless the config names the two sides, the header does."""
        source, target = format.references.values()
        if not self.data.two_sided:
            return EDGE, format
        if self.data.two_sided is True:
            source, target = side_names(table, roles[SOURCE] or 0, roles[TARGET] or 0)
        check_types("`data.two_sided`", (source, target), [(source, PLAIN_RELATION, target)])
        format = changed(format, references={SOURCE: source, TARGET: target}, reverse=True)
        return edge_type_name(source, PLAIN_RELATION, target), format

    def _labelled_table(self, path: Path) -> str:
        formats, sources = self.formats.tables, self.sources
        names = [name for name, format in formats.items() if format.label_kind] or [
            name
            for name, source in sources.items()
            if (source.options.edge_label if source.format.kind == "edges" else source.options.label)
        ]
        if not names and not self.has_several_tables and not self._is_two_sided and not self.data.edge_label:
            self._keep(NODE, formats.get(NODE) or self._first_format(NODE))
            return NODE
        if len(names) != 1:
            raise InputError(f"{path}: it is not plain whose labels these are. Call the file TABLE_labels.")
        return names[0]

    def _open(self, path: Path, name: str, format: TableFormat, source: TableSource) -> TableReader:
        if format.kind == "rows":
            return open_database_table(path, (source.entry and source.entry.table) or name, source.options, Workspace())
        options = replace(source.options, expected=(*source.options.expected, *format.headings.values()))
        return open_table(path, format.kind, options, Workspace())

    def _cells(
        self, table: TableReader, format: TableFormat, source: TableSource, taken: set[int | None], labelled: bool
    ) -> Cells:
        return graph_cells(table, format, source, taken, labelled)

    def _roles(
        self,
        table: TableReader,
        name: str,
        format: TableFormat,
        source: TableSource,
        taken: set[int | None],
        timed: bool,
    ) -> _Roles:
        """Columns are found by the names that the first file gave them, so that one that moved is not mistaken."""
        options = source.options

        def heading(key: str, given: str | None) -> str | None:
            earlier = format.headings.get(key)
            return earlier if given is None and earlier and table.named and table.find(earlier) is not None else given

        if format.kind == "rows":
            named: dict[str, Any] = {key: key.removeprefix(REFERENCE) for key in format.references}
            named |= {key: (format.schema or {}).get(own) for key, own in ((ID, "id"), (TIME, "time"))}
            return {key: table.require(one, "the schema") if one else None for key, one in named.items()}
        if format.kind == "nodes":
            usual = TIME_NAMES if format.timed else ()
            time = table.choose(heading(TIME, options.node_time), "--node-time", usual)
            key = heading(ID, options.id) or (column_of_type(table, name) if table.find("id") is None else None)
            return {TIME: time, ID: choose_id(table, key, {*taken, time})}
        guessed = TIME_NAMES if format.timed and (timed or len(table.names) > 2) else ()
        roles = {TIME: table.choose(heading(TIME, options.time), "--time", guessed)}
        roles[WEIGHT] = table.choose(heading(WEIGHT, options.weight), "--weight", [WEIGHT] * format.weighted)
        labelled = options.edge_label or format.label_kind
        roles[ID] = table.choose(heading(ID, options.edge_id), "--edge-id", ROW_IDS if labelled else ())
        for key, is_needed in (TIME, timed), (WEIGHT, format.weighted):
            if is_needed and roles[key] is None:
                raise InputError(f"{table.path}: has no column that is plainly of {key}s. Name one with --{key}.")
        if labelled and roles[ID] is None and taken <= {None}:
            raise InputError(
                f"{table.path}: has neither its edges' labels, nor ids by which they could come later. Name one with "
                "--edge-label or --edge-id."
            )
        kinds, taken = [*format.references.values()], {*taken, *roles.values()}
        src, dst = (
            heading(key, given) or (column_of_type(table, kind) if kinds[0] != kinds[1] else None)
            for key, given, kind in zip((SOURCE, TARGET), (options.src, options.dst), kinds, strict=True)
        )
        if table.named:
            ends = choose_ends(table, replace(options, src=src, dst=dst), taken, self._is_two_sided)
        else:  # By position alone, since what the values suggest may differ from slice to slice.
            ends = ends_by_position(table, src, dst, taken)
        return roles | dict(zip((SOURCE, TARGET), ends, strict=True))

    def _read_keys(self, table: TableReader, format: TableFormat, roles: _Roles) -> dict[str, Any]:
        """Its ids, references and weights."""
        keys = {key: at for key, at in roles.items() if at is not None and key != TIME}

        def convert(batch: RowBatch) -> dict[str, pa.Array]:
            found = {key: id_column(batch, at) for key, at in keys.items() if key in (ID, SOURCE, TARGET)}
            for key in (key for key in keys if key.startswith(REFERENCE)):
                texts = values.texts(batch, keys[key]).cast(pa.large_string())
                found[key] = pc.if_else(is_gap(texts), None, texts)
            return found | ({WEIGHT: pa.array(values.weights(batch, keys[WEIGHT]))} if WEIGHT in keys else {})

        parts = list(table.read({*keys.values()}, convert)) if keys else []
        columns = {key: pa.concat_arrays([part[key] for part in parts]) for key in keys}
        for key in columns.keys() - {WEIGHT}:
            given = columns[key].is_valid()
            [spelled] = self._spelled(columns[key].drop_null())
            columns[key] = pc.replace_with_mask(columns[key], given, spelled)
        if SOURCE in keys and table.named and not (self._is_two_sided or self._listed or self.data.one_sided):
            ids, ends = coded([columns[SOURCE], columns[TARGET]])
            check_one_kind(table, EdgeColumns(keys[SOURCE], keys[TARGET], None, None, None), ids, np.split(ends, 2))
        if format.kind != "edges" and ID in keys and len(ids := pc.value_counts(columns[ID])) < len(columns[ID]):
            repeated = ids.filter(pc.greater(ids.field("counts"), 1))[0]["values"].as_py()
            raise InputError(f"{table.path}: the id {repeated[:200]!r} is repeated. Give each one row in a file.")
        return columns

    def _with_feature_rows(
        self, format: TableFormat, columns: dict[str, Any], nodes: Path, features: Path
    ) -> tuple[TableFormat, dict[str, Any]]:
        with Workspace() as workspace:
            found = self._with_feature_file(Records(columns[ID], hash_ids(columns[ID])), nodes, features, workspace)
        matrix, listed = np.zeros((len(columns[ID]), found.features.shape[1]), np.float32), found.feature_nodes
        if (listed >= len(matrix)).any():
            raise InputError(f"{features}: has the id {found.ids[len(matrix)].as_py()!r}, and {nodes} has not. Add it.")
        matrix[listed], self.schema = found.features, None
        format, more = with_features(format, matrix, str(features))
        return format, columns | more

    def _read_times(self, table: TableReader, column: int | None, options: Options, required: bool) -> Array | None:
        if column is None:
            return None
        times = TimeColumn(table, column, options.time_format)
        return np.concatenate(list(table.read([column], lambda batch: times.read(batch, required=required))))

    def _arrival(self, table: TableReader, times: Array | None, count: int) -> Array:
        moments = np.full(count, UNDATED)
        if times is not None:
            moments[times == times] = moments_of(times[times == times], self.clock, str(table.path))
        return moments

    def _own(self, times: Array, moments: Array) -> pa.Array:
        """In the unit of the stream's first rows."""
        if self.formats.dates:
            return pa.array(moments.view("datetime64[us]"))
        own = moments / self.formats.ticks if self.clock.dated else times
        return pa.array(own, mask=moments == UNDATED)

    def _label_columns(self, table: TableReader, format: TableFormat, options: Options) -> list[int]:
        """Rows that have ids may come without their labels."""
        named = options.edge_label if format.kind == "edges" else options.label
        if named and table.named and table.find(named) is None and table.find(named.split(",")[0]) is None:
            has_ids = format.kind != "edges" or options.edge_id or table.choose(None, "--edge-id", ROW_IDS) is not None
            if has_ids and (format.settled or self.data.labels or not self.is_replayed):
                return []
        if named:
            return column_list(table, named, "--edge-label" if format.kind == "edges" else "--label")
        found = label_column(table) if format.kind == "nodes" or format.label_kind else None
        return [] if found is None else [found]

    def _known_column(self, table: TableReader) -> int | None:
        return None if self.data.label_time is None else table.find(str(self.data.label_time))

    def _read_labels(
        self, table: TableReader, columns: list[int], format: TableFormat, options: Options
    ) -> tuple[TableFormat, pa.Array]:
        assert table.sample is not None
        if len(columns) > 1 or options.label_separator or values.is_list(table.sample.columns[columns[0]]):
            reader = LabelReader(table, columns, options)
            for batch in table.read(columns, lambda batch: batch):
                reader.add(batch)
            found = reader.finish()
            assert found is not None
            return changed(format, label_kind="several"), label_texts(found)
        texts = pa.concat_arrays(list(table.read(columns, lambda batch: values.texts(batch, columns[0]))))
        written, codes = coded([texts.cast(pa.large_string())])
        if format.label_kind == "several":
            raise InputError(f"{table.path}: the stream's rows have several labels each. Give --label-separator.")
        where, before = f"{table.path}, {table.describe(columns[0])}", msgspec.convert(format.labels or {}, InputSchema)
        seen, names = name_labels(before, written.to_pylist(), np.bincount(codes).tolist(), options, where)
        assert seen
        kind: Any = "numbers" if seen.numeric_labels else "classes"
        labels = pa.array([name.replace(SEPARATOR, " ") or None for name in names], pa.large_string()).take(codes)
        return changed(format, label_kind=kind, labels=msgspec.to_builtins(seen)), labels

    def _when_known(
        self, table: TableReader, column: int | None, options: Options, arrival: Array, labels: pa.Array
    ) -> Array:
        if column is None:
            if self.data.label_time is not None and not self.data.labels:
                table.require(str(self.data.label_time), "--label-time")
            return np.where(arrival == UNDATED, UNDATED, arrival + self.label_delay)
        known = self._arrival(table, self._read_times(table, column, options, required=False), len(arrival))
        if (undated := (known == UNDATED) & np.asarray(labels.is_valid())).any():
            raise InputError(
                f"{table.path}, {table.describe(column)}: row {undated.argmax() + 1:,} of the data has a label, but "
                "not the time when it was known. Fill that in, or leave the label blank."
            )
        return known


def _check_no_labels_lost(table: TableReader, used: set[int | None], flag: str) -> None:
    """A run's store does not say what its labels were called, and a slice that is read without them stays so."""
    if others := [name for at, name in enumerate(table.names) if at not in used and not table.is_row_counter(at)]:
        raise InputError(
            f"{table.path}: the stream has labels, and does not know their column. Name it with {flag}, whether it is "
            f"one such as {others[0][:80]!r} or comes in files of its own."
        )
