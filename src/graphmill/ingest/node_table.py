"""The table of --nodes: ids, labels, splits, times and features."""

import re
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from graphmill.ingest.encoding import Encoding
from graphmill.ingest.features import FeatureRows
from graphmill.ingest.labels import Labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, NO_SPLIT, RANDOM, GivenSplits
from graphmill.ingest.table_features import FeatureColumns, FeatureReader, choose_columns, column_list
from graphmill.ingest.table_labels import LabelReader, split_codes
from graphmill.ingest.tables import Batch, Table, values
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, SPLIT_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.tables.totals import names_total
from graphmill.ingest.vocabulary import Vocabulary
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.support.errors import InputError

_LIKE_LABELS = ("class", "target", "y", "category", "mltarget")


@dataclass
class NodeData:
    """A row for each row of the table."""

    count: int = 0
    labels: Labels | None = None
    splits: GivenSplits | None = None
    times: Array | None = None
    features: FeatureRows | None = None
    encoding: Encoding | None = None


@dataclass
class NodeColumns:
    id: int
    labels: list[int]
    split: int | None
    time: TimeColumn | None
    features: FeatureColumns = field(default_factory=FeatureColumns)

    @property
    def used(self) -> set[int]:
        optional = self.split, self.time.column if self.time else None
        return {self.id, *self.labels, *self.features.used, *(column for column in optional if column is not None)}


def choose_node_columns(
    table: Table,
    options: Options,
    time: int | None,
    *,
    with_features: bool,
    fixed: Encoding | None = None,
    typed: bool = False,
) -> NodeColumns:
    """`fixed` is an earlier encoding of the features. In a `typed` graph, most tables have no labels."""
    if table.sample is None:
        raise InputError(f"{table.path}: has no rows. Give a row for each node, or leave out --nodes.")
    if options.label is not None:
        labels = column_list(table, options.label, "--label")
    else:
        labels = [column for column in [table.choose(None, "--label", LABEL_NAMES)] if column is not None]
    rule = options.split in (RANDOM, BY_TIME)
    split = table.choose(None if rule else options.split, "--split", SPLIT_NAMES)
    identifier = choose_id(table, options.id, {*labels, split, time})
    if identifier in labels:
        raise InputError(
            f"{table.path}: {table.describe(identifier)} is both the id and the label. Set --id or --label."
        )
    times = None if time is None else TimeColumn(table, time, options.time_format)
    columns = NodeColumns(identifier, labels, split, times)
    if with_features:
        # Labels and splits stay out of the features even when another column was chosen: they would give it away.
        telling = {number for number, name in enumerate(table.names) if plain(name) in (*LABEL_NAMES, *SPLIT_NAMES)}
        named, taken = options.feature_columns, columns.used | telling
        columns.features = choose_columns(table, named, "--feature-columns", options.categorical, taken, fixed)
        if set(columns.features.used) & set(labels):
            raise InputError(f"{table.path}: the label is among --feature-columns, which gives it away. Leave it out.")
    if rule:
        columns.split = None
    if not (labels or typed or fixed or options.edge_label):
        likely = next((name for name in table.names if plain(name) in _LIKE_LABELS), "COLUMN")
        log.warning(f"{table.path}: no column is called label, so the nodes have no labels. Try --label {likely}")
    return columns


def choose_id(table: Table, named: str | None, taken: Container[int | None]) -> int:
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


def _could_be_ids(sample: Batch, column: int) -> bool:
    """They differ, none is blank, and they are no measurements."""
    if values.is_list(sample.columns[column]):
        return False
    texts = values.texts(sample, column).to_pylist()
    fractions = sum(bool(re.fullmatch(r"-?[0-9]+[.,][0-9]+", text)) for text in texts)
    return len(set(texts) - {""}) == len(texts) > 2 * fractions


def read_nodes(
    table: Table, columns: NodeColumns, vocabulary: Vocabulary, options: Options, workspace: Workspace
) -> NodeData:
    labels = LabelReader(table, columns.labels, options)
    splits, times = [], []
    features = FeatureReader(table, columns.features, workspace)
    batches = table.read(columns.used, lambda batch: (batch, values.ids(batch, columns.id), features.convert(batch)))
    for batch, keys, cells in batches:
        first = vocabulary.count
        repeated = vocabulary.number(keys) != np.arange(first, first + len(batch))
        if repeated.any():
            row = int(np.argmax(repeated))
            name = values.texts(batch, columns.id)[row].as_py()
            message = f"the id {name!r} is repeated. Give each node one row, or name the column of ids with --id."
            raise batch.fault(row, columns.id, message)
        labels.add(batch)
        if columns.split is not None:
            splits.append(split_codes(batch, columns.split))
        if columns.time:
            times.append(columns.time.read(batch, required=False))
        features.add(cells)

    if names_total(last := vocabulary.name(vocabulary.count - 1)):
        log.warning(f"{table.path}: its last row, {last!r}, sums no column, so it is a node. Remove it if it is none.")
    data = NodeData(vocabulary.count, labels.finish(), times=np.concatenate(times) if times else None)
    if columns.split is not None:
        codes = np.concatenate(splits)
        named = frozenset(np.unique(codes).tolist()) - {NO_SPLIT}
        data.splits = GivenSplits(codes, named, f"{table.path}, {table.describe(columns.split)}")
    if found := features.finish(data.labels):
        data.features = FeatureRows(found[0], str(table.path), np.arange(data.count, dtype=np.int32))
        data.encoding = found[1]
    return data
