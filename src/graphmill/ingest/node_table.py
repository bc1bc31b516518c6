"""The table of --nodes: ids, labels, splits, times and features."""

import re
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from graphmill.ingest.dates import AS_OF, DATE_PREFIX, is_moment
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.id_columns import IdColumns
from graphmill.ingest.labels import Labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, NO_SPLIT, RANDOM, GivenSplits
from graphmill.ingest.table_encoder import FeatureColumns
from graphmill.ingest.table_features import NO_FEATURE, FeatureReader, by_name, choose_columns, column_list, holds_dates
from graphmill.ingest.table_labels import LabelReader, label_column, split_codes, split_columns
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, TELLING_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.tables.totals import names_total
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.support.errors import InputError, suggest

_LIKE_LABELS = ("class", "target", "y", "category", "mltarget")
_MAX_DATE_COLUMNS = 32


@dataclass
class NodeData:
    """A row for each row of the table."""

    count: int = 0
    labels: Labels | None = None
    splits: GivenSplits | None = None
    times: Array | None = None
    dates: dict[str, Array] = field(default_factory=dict)  # further times, by their names in the store
    features: FeatureReader | None = None


@dataclass
class NodeColumns:
    id: int
    labels: list[int]
    splits: list[int]  # one of their names, or a mask for each
    time: TimeColumn | None
    as_of: TimeColumn | None = None
    dates: list[TimeColumn] = field(default_factory=list)  # that nothing names, kept for `gnn train --as-of`
    features: FeatureColumns = field(default_factory=FeatureColumns)

    @property
    def used(self) -> set[int]:
        times = (one.column for one in (self.time, self.as_of, *self.dates) if one)
        return {self.id, *self.labels, *self.features.used, *times, *self.splits}


def choose_node_columns(
    table: TableReader,
    options: Options,
    time: int | None,
    *,
    with_features: bool,
    fixed: Encoding | None = None,
    typed: bool = False,
    apart: Collection[int] = (),
) -> NodeColumns:
    """`fixed` is an earlier encoding of the features. In a `typed` graph, most tables have no labels.

    The columns that are `apart` are those of whole graphs, which then have the labels and the splits.
    """
    if table.sample is None:
        raise InputError(f"{table.path}: has no rows. Give a row for each node, or leave out --nodes.")
    if apart:
        labels = []
    elif options.label is not None:
        labels = column_list(table, options.label, "--label")
    else:
        label = (
            table.choose(None, "--label", LABEL_NAMES)
            if options.label_separator or options.label_kind
            else label_column(table)
        )
        labels = [] if label is None else [label]
    rule = options.split in (RANDOM, BY_TIME) or apart
    splits = [] if rule else split_columns(table, options.split, "--split")
    # Labels and splits stay out of the features even when another column was chosen: they would give it away.
    telling = {number for number, name in enumerate(table.names) if plain(name) in TELLING_NAMES} | set(apart)
    of_splits = (column for column in telling if plain(table.names[column]) not in LABEL_NAMES)
    as_of = _as_of_column(table, options.as_of)
    identifier = choose_id(table, options.id, {*labels, *splits, time, as_of, *of_splits})
    if identifier in labels:
        raise InputError(
            f"{table.path}: {table.describe(identifier)} is both the id and the label. Set --id or --label."
        )
    times = (None if at is None else TimeColumn(table, at, options.time_format) for at in (time, as_of))
    columns = NodeColumns(identifier, labels, splits, next(times), next(times))
    if with_features:
        named, taken = options.feature_columns, columns.used | telling
        columns.features = choose_columns(table, named, "--feature-columns", options.categorical, taken, fixed)
        if set(columns.features.used) & set(labels):
            raise InputError(f"{table.path}: the label is among --feature-columns, which gives it away. Leave it out.")
    spare = by_name(table, list(set(range(len(table.names))) - columns.used - set(apart)))
    for column in spare if table.named else ():
        formats = (one for one in dict.fromkeys([options.time_format, None]) if holds_dates(table, column, one))
        if len(columns.dates) < _MAX_DATE_COLUMNS:
            columns.dates += [TimeColumn(table, column, one) for one in islice(formats, 1)]
    if not (labels or typed or fixed or options.edge_label or len(table.names) == 1 or table.find("label") is not None):
        likely = next((name for name in table.names if plain(name) in _LIKE_LABELS), "COLUMN")
        log.warning(f"{table.path}: no column is called label, so the nodes have no labels. Try --label {likely}")
    return columns


def _as_of_column(table: TableReader, as_of: str | None) -> int | None:
    """None where it is one time for all, or the end."""
    if as_of is None or (as_of not in table.names and is_moment(as_of)):
        return None
    if (column := table.find(as_of)) is None:
        raise InputError(
            f"{table.path}: has no column {as_of!r}, which --as-of names, and that is neither 'end' nor a time such "
            f"as 2024-12-31. {suggest(as_of, table.names)}"
        )
    return column


def choose_id(table: TableReader, named: str | None, taken: Container[int | None]) -> int:
    """The first free column, unless a name or the values speak for another."""
    if (chosen := table.choose(named, "--id", ID_NAMES)) is not None:
        return chosen
    sample, free = table.sample, [column for column in range(len(table.names)) if column not in taken]
    assert sample is not None
    first = free[0] if free else 0
    # A nameless first column is the id, unless it merely counts the rows of a table whose ids follow.
    if table.is_row_counter(first) and first + 1 in free and values.numeric_share(sample, first) == 1:
        first += values.numeric_share(sample, first + 1) < 0.5 or plain(table.names[first + 1]).endswith("id")
    called_id = [at for at in free if table.named and re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", table.names[at])]
    if called_id and first not in called_id and not _could_be_ids(sample, first):
        first = next((column for column in called_id if _could_be_ids(sample, column)), first)
        log.info(f"{table.path}: the ids are in {table.describe(first)} (see --id)")
    return first


def _could_be_ids(sample: RowBatch, column: int) -> bool:
    """They differ, none is blank, and they are no measurements."""
    if values.is_list(sample.columns[column]):
        return False
    texts = values.texts(sample, column).to_pylist()
    fractions = sum(bool(re.fullmatch(r"-?[0-9]+[.,][0-9]+", text)) for text in texts)
    return len(set(texts) - {""}) == len(texts) > 2 * fractions


def read_nodes(
    table: TableReader,
    columns: NodeColumns,
    vocabulary: VocabularyBuilder,
    ids: IdColumns,
    options: Options,
    workspace: Workspace,
) -> NodeData:
    labels = LabelReader(table, columns.labels, options)
    splits, times, as_of = [], [], []
    dates: dict[TimeColumn, list[Array]] = {one: [] for one in columns.dates}
    features = FeatureReader(table, columns.features, workspace)
    batches = table.read(
        columns.used | ids.reserved(table), lambda batch: (batch, ids.keys(batch, columns.id), features.convert(batch))
    )
    for batch, keys, cells in batches:
        first = vocabulary.count
        repeated = vocabulary.number(keys) != np.arange(first, first + len(batch))
        if repeated.any():
            row = int(np.argmax(repeated))
            name = values.texts(batch, columns.id)[row].as_py()
            message = f"the id {name!r} is repeated. Give each node one row, or name the column of ids with --id."
            raise batch.fault(row, columns.id, message)
        labels.add(batch)
        if columns.splits:
            splits.append(split_codes(batch, columns.splits))
        if columns.time:
            times.append(columns.time.read(batch, required=False))
        if columns.as_of:
            as_of.append(columns.as_of.read(batch, required=False))
        for one in list(dates):
            try:
                dates[one].append(one.read(batch, required=False))
            except InputError:  # Nothing asked for it. --as-of at import says what is wrong with it.
                del dates[one]
        features.add(cells)

    if names_total(last := vocabulary.name(vocabulary.count - 1)):
        log.warning(f"{table.path}: its last row, {last!r}, sums no column, so it is a node. Remove it if it is none.")
    data = NodeData(vocabulary.count, labels.finish(), times=np.concatenate(times) if times else None)
    if columns.splits:
        codes = np.concatenate(splits)
        named = frozenset(np.unique(codes).tolist()) - {NO_SPLIT}
        data.splits = GivenSplits(codes, named, f"{table.path}, {table.describe(columns.splits[0])}")
    data.dates = {DATE_PREFIX + table.names[one.column]: np.concatenate(pieces) for one, pieces in dates.items()}
    data.dates |= {AS_OF: np.concatenate(as_of)} if as_of else {}
    data.features = features if columns.features.used else None
    for column in columns.features.unused:
        workspace.leave_out(table.names[column], NO_FEATURE, of_edges=False)
    return data
