"""The table of --edges: its two ends, times and weights, and what makes its rows examples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.ingest.edge_ends import ROW_IDS, choose_ends
from graphmill.ingest.edge_examples import EdgeExampleRows
from graphmill.ingest.edges import ROW
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.formats import GraphTable
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, RANDOM
from graphmill.ingest.spool import EdgeBatch, EdgeSpool
from graphmill.ingest.table_encoder import FeatureColumns
from graphmill.ingest.table_features import NO_FEATURE, FeatureReader, choose_columns, column_list, listed
from graphmill.ingest.table_labels import LabelReader, split_codes, split_columns
from graphmill.ingest.table_nodes import TableNodes
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.table import TELLING_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import TIME, WEIGHT, Names, Text
from graphmill.support.errors import InputError

_ROWS_TO_JUDGE = 50
_END_NAMES = ("src", "dst", "source", "target", "srcid", "dstid", "sourceid", "targetid")


def open_edges(path: Path, options: Options, workspace: Workspace) -> TableReader:
    table = open_table(path, "edges", options, workspace)
    if not table.names:
        raise InputError(f"{path}: is empty. Give a row for each edge, with its source and its target.")
    return table


def as_gephi_says(table: TableReader, options: Options) -> Options:
    """Its tables of edges have a column Type, of Directed or Undirected."""
    columns, sample = table.columns_called("type", plain), table.sample
    if (
        options.undirected is not None
        or len(columns) != 1
        or sample is None
        or values.is_list(sample.columns[columns[0]])
    ):
        return options

    def kinds(batch: RowBatch) -> set[str]:
        return {text.casefold() for text in values.texts(batch, columns[0]).unique().to_pylist()}

    if not kinds(sample) <= {"directed", "undirected"} or "undirected" not in (
        found := set().union(*table.read(columns, kinds))
    ):
        return options
    if len(found) > 1:
        raise InputError(
            f"{table.path}, {table.describe(columns[0])}: some edges are undirected, and others are not. "
            "Say how to take all of them, with --undirected or --directed."
        )
    log.info(f"{table.path}: the edges are undirected, as {table.describe(columns[0])} says (see --directed)")
    return replace(options, undirected=True)


def for_edges_alone(table: TableReader, options: Options) -> Options:
    """Without a table of nodes, --label and --split can only mean columns of the edges."""
    if options.label and not options.edge_label and table.find(options.label.split(",")[0]) is not None:
        options = replace(options, label=None, edge_label=options.label)
    named = options.split not in (None, RANDOM, BY_TIME) and not options.edge_split
    if named and table.find(str(options.split)) is not None:
        options = replace(options, split=None, edge_split=options.split)
    return options


class EdgeTable:
    """Columns are chosen at once, so that a wrong name is reported before any file is read through."""

    def __init__(
        self,
        table: TableReader,
        time: int | None,
        options: Options,
        workspace: Workspace,
        fixed: Encoding | None = None,
        *,
        two_sided: bool = False,
        apart: Collection[int] = (),
        in_full: bool = False,
    ) -> None:
        """The columns that are `apart` are those of whole graphs. `in_full` takes features without being asked."""
        self._in_full, self._apart = in_full, apart
        self.table, self._options, self._workspace = table, options, workspace
        self.examples: EdgeExampleRows | None = None
        self._spool = EdgeSpool(workspace)
        self._time = None if time is None else TimeColumn(table, time, options.time_format)
        self._weight = table.choose(options.weight, "--weight", ())
        self._labels = column_list(table, options.edge_label, "--edge-label") if options.edge_label else []
        if options.edge_split in (RANDOM, BY_TIME) and table.find(options.edge_split) is None:
            raise InputError(f"--edge-split {options.edge_split}: names no column. Give that to `gnn train` instead.")
        described = bool(self._labels or options.edge_features or options.categorical or fixed or in_full)
        self._splits = (
            split_columns(table, options.edge_split, "--edge-split")
            if (described or options.edge_split) and not apart
            else []
        )
        self._id = table.choose(options.edge_id, "--edge-id", ROW_IDS if described else ())
        taken = {time, self._weight, *self._splits, self._id, *self._labels, *apart}
        self.src, self.dst = choose_ends(table, options, taken, two_sided)
        for flag, columns in ("--time", [time]), ("--weight", [self._weight]), ("--edge-label", self._labels):
            _refuse_ends(table, columns, flag, (self.src, self.dst), guessed=None in (options.src, options.dst))
        self._announce(taken, described, two_sided)
        self._features = self._choose_features(taken, fixed) if described and table.sample else FeatureColumns()
        self._has_examples = described or bool(self._splits) or self._id is not None
        if self._has_examples and options.duplicates == "merge":
            raise InputError(f"{table.path}: its rows are examples, which --duplicates merge would mix. Leave it out.")

    def _announce(self, taken: set[int | None], described: bool, two_sided: bool) -> None:
        table, options, used = self.table, self._options, {self.src, self.dst, *taken}
        others = [at for at in range(len(table.names)) if not (described or at in used or table.is_row_counter(at))]
        guessed = None in (options.src, options.dst)
        if guessed and not (described or two_sided or options.one_sided) and self._looks_like_triples(self.dst):
            raise InputError(
                f"{table.path}: its second column has few values, as relations do. If its rows are triples, import it "
                "with --triples; otherwise name the two ends with --src and --dst."
            )
        if others or (guessed and table.named):
            log.info(f"{table.path}: edges go from {table.describe(self.src)} to {table.describe(self.dst)}")
        if others:
            flags = "--time, --weight, --edge-features or --edge-label"
            log.info(f"{table.path}: columns that are left out, unless {flags} names them: {listed(table, others)}")
        for column in others:
            self._workspace.leave_out(table.names[column], "no flag names it", of_edges=True)

    def _looks_like_triples(self, dst: int) -> bool:
        sample = self.table.sample
        if sample is None or dst != 1 or len(self.table.names) != 3 or len(sample) < _ROWS_TO_JUDGE:
            return False
        if any(values.is_list(sample.columns[at]) or values.numeric_share(sample, at) > 0 for at in (1, 2)):
            return False
        heads, middles, tails = (len(values.texts(sample, column).unique()) for column in range(3))
        return 5 * middles < min(heads, tails)

    def _choose_features(self, taken: set[int | None], fixed: Encoding | None) -> FeatureColumns:
        table, options = self.table, self._options
        telling = {at for at, name in enumerate(table.names) if plain(name) in TELLING_NAMES}
        used = {column for column in (*taken, *telling, self.src, self.dst) if column is not None} - {self._weight}
        named = "" if options.edge_features is None and not (self._labels or self._in_full) else options.edge_features
        columns = choose_columns(table, named, "--edge-features", options.categorical, used, fixed)
        columns.guessed.discard(self._weight)
        for column in columns.unused:
            self._workspace.leave_out(table.names[column], NO_FEATURE, of_edges=True)
        if set(columns.used) & set(self._labels):
            raise InputError(
                f"{table.path}: the label is among the edges' features, which gives it away. Leave it out."
            )
        return columns

    def read(self, sources: TableNodes, targets: TableNodes) -> None:
        """Ids that are new become nodes."""
        if sources.table and targets.table and self.table.may_have_header and self._names_no_node(sources, targets):
            log.info(f"{self.table.path}: its first row is the header after all, for it names no node")
            self.table = open_table(
                self.table.path, "edges", replace(self._options, header=("edges",)), self._workspace
            )
        table, spool = self.table, self._spool
        labels = LabelReader(table, self._labels, self._options)
        features = FeatureReader(table, self._features, self._workspace, of_edges=True)
        splits, ids, lowest = [], [], [sources.listed, targets.listed]

        def convert(batch: RowBatch) -> tuple[RowBatch, values.Keys, values.Keys, dict[str, Array], Any]:
            extras = {TIME: self._time.read(batch, required=True)} if self._time else {}
            if self._weight is not None:
                extras[WEIGHT] = values.weights(batch, self._weight)
            ends = sources.ids.keys(batch, self.src), targets.ids.keys(batch, self.dst)
            return batch, *ends, extras, features.convert(batch)

        optional = self._weight, *self._apart, *self._splits, self._id, self._time.column if self._time else None
        used = {self.src, self.dst, *self._labels, *self._features.used, *(at for at in optional if at is not None)}
        for rows, src, dst, extras, cells in table.read(used, convert):
            batch = EdgeBatch(sources.vocabulary.number(src), targets.vocabulary.number(dst), extras)
            lowest = [min(low, int(end.min())) for low, end in zip(lowest, (batch.src, batch.dst), strict=True)]
            if self._has_examples:
                extras[ROW] = np.arange(spool.rows, spool.rows + len(batch))
                labels.add(rows)
                features.add(cells)
                if self._splits:
                    splits.append(split_codes(rows, self._splits))
                if self._id is not None:
                    ids.append(values.texts(rows, self._id).cast(pa.large_string()))
            spool.append(batch)
        if isinstance(table, GraphTable):
            for nodes, column in (sources, self.src), (targets, self.dst):
                for keys in table.ids(column, shared=sources is targets):
                    nodes.vocabulary.number(keys)
        if not spool.rows:
            log.warning(f"{table.path}: has no rows, so the graph has no edges")
            return
        for nodes, low in (
            [(sources, min(lowest))] if sources is targets else zip((sources, targets), lowest, strict=True)
        ):
            nodes.check_matched(low, table.path)
        if self._has_examples:
            codes, names = np.concatenate(splits) if splits else None, _names(ids) if ids else None
            reader = features if self._features.used else None
            self.examples = EdgeExampleRows(spool.rows, labels.finish(), reader, codes, names)

    def batches(self, sources: TableNodes, targets: TableNodes) -> Iterator[EdgeBatch]:
        """With their final numbers, so after both types of node are finished."""
        for batch in self._spool.drain():
            yield EdgeBatch(sources.final(batch.src), targets.final(batch.dst), batch.columns)

    def _names_no_node(self, sources: TableNodes, targets: TableNodes) -> bool:
        """Whether that is so of the first row alone."""
        assert self.table.sample is not None
        ends = [values.keys_of(values.texts(self.table.sample, column)) for column in (self.src, self.dst)]
        numbers = [
            nodes.vocabulary.number(keys, add=False) for nodes, keys in zip((sources, targets), ends, strict=True)
        ]
        unknown = np.all(np.array(numbers) < 0, axis=0)
        return bool(unknown[0] and len(unknown) > 1 and unknown[1:].mean() < 0.01)


def _refuse_ends(
    table: TableReader, columns: Sequence[int | None], flag: str, ends: tuple[int, int], *, guessed: bool
) -> None:
    """A flag that names an end must not make another column stand in for it."""
    unnamed = guessed and flag != "--edge-label" and any(plain(table.names[end]) not in _END_NAMES for end in ends)
    for column in (column for column in columns if column is not None):
        if column in ends or (unnamed and plain(table.names[column]) in _END_NAMES):
            raise InputError(
                f"{table.path}: {table.describe(column)}, which {flag} names, is an end of the edges. "
                "Name another column, or the two ends with --src and --dst."
            )


def _names(pieces: list[pa.Array]) -> Names:
    keys = values.keys_of(pa.concat_arrays(pieces))
    return keys if isinstance(keys, np.ndarray) else Text(*values.string_buffers(keys))
