"""A column of references: to the numbers of the rows that they name, and from those to edges."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.database.profiles import is_gap
from graphmill.ingest.dates import as_floats
from graphmill.ingest.id_columns import IdColumns
from graphmill.ingest.sorting import sort_edges
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.tables import RowBatch, values
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import EdgeSet

_ENOUGH_ROWS, _MOSTLY = 10, 0.8
_Converted = tuple[RowBatch, Array | None, values.Keys]  # with the mask of the rows that the keys are of


@dataclass
class Reference:
    table: str
    column: str
    parent: str
    rows: Array  # int32 [the table's rows]: the parent's row, or -1
    blank: int
    dangling: Array  # the rows that name an id which the parent lacks
    example: str  # the first of those, with its place


class ReferenceReader:
    """Takes each batch through `convert`, on any thread, and then through `add`, in order."""

    def __init__(self, column: int, ids: IdColumns, vocabulary: VocabularyBuilder, workspace: Workspace) -> None:
        self.column, self._ids, self._vocabulary = column, ids, vocabulary
        self._rows, self._dangling = workspace.new_array(np.int32), workspace.new_array(np.int32)
        self._count = self._blank = 0
        self._example = ""
        # `NA` is no gap where the parent has that id. Only text can, and a look-up of text would slow one of numbers.
        self._has_words = vocabulary.holds_text

    def convert(self, batch: RowBatch) -> _Converted:
        array = batch.columns[self.column]
        if pa.types.is_integer(array.type) and not array.null_count:
            return batch, None, self._ids.keys(batch, self.column)
        texts = values.texts(batch, self.column)
        filled = np.asarray(pc.not_equal(texts, "") if self._has_words else pc.invert(is_gap(texts)))
        if not filled.any():
            return batch, filled, np.empty(0, np.int64)
        rest = RowBatch(
            batch.table, {self.column: array.filter(filled)}, lambda row: batch.place(int(np.flatnonzero(filled)[row]))
        )
        return batch, filled, self._ids.keys(rest, self.column)

    def add(self, converted: _Converted) -> None:
        batch, filled, keys = converted
        rows = np.full(len(batch), -1, np.int32)
        rows[slice(None) if filled is None else filled] = self._vocabulary.number(keys, add=False)
        if len(unmatched := np.flatnonzero(rows < 0)):
            texts = values.texts(batch, self.column)
            dangling = unmatched[~np.asarray(is_gap(texts.take(unmatched)))]
            self._blank += len(unmatched) - len(dangling)
            self._dangling.append(self._count + dangling)
            if len(dangling) and not self._example:
                self._example = f"{texts[dangling[0]].as_py()[:80]!r} at {batch.place(int(dangling[0]))}"
        self._rows.append(rows)
        self._count += len(rows)

    def finish(self, table: str, column: str, parent: str) -> Reference:
        return Reference(
            table, column, parent, self._rows.finish(), self._blank, self._dangling.finish(), self._example
        )


def names_latest_child(reference: Reference, back: Reference, times: Array) -> bool:
    """As a customer's `last_order_id` does. `back` goes the other way, from rows that have these `times`."""
    children = np.flatnonzero((back.rows >= 0) & (times == times))
    owners, moments = back.rows[children], as_floats(times[children])
    first, last = np.full((2, len(reference.rows)), np.nan)
    np.fmin.at(first, owners, moments)
    np.fmax.at(last, owners, moments)
    rows = np.flatnonzero((first < last) & (reference.rows >= 0))
    named = reference.rows[rows]
    latest = (back.rows[named] == rows) & (as_floats(times[named]) == last[rows])
    return len(rows) >= _ENOUGH_ROWS and bool(latest.mean() >= _MOSTLY)


def time_order(times: Array | None) -> Array | None:
    """int32 [rows]: the rows by time and then by number, those without a time first. None if they stand so."""
    if times is None:
        return None
    keys = np.nan_to_num(times, nan=-np.inf) if times.dtype.kind == "f" else times.view(np.int64)
    return None if (keys[1:] >= keys[:-1]).all() else np.argsort(keys, kind="stable").astype(np.int32)


def edges_to_parents(reference: Reference, parents: int, order: Array | None, workspace: Workspace) -> EdgeSet:
    """The edges into each parent are in the `order` of their sources, for they are sorted by their ranks in that."""

    def batches() -> Iterator[EdgeBatch]:
        for start, piece in workspace.pieces(reference.rows if order is None else order):
            targets = piece if order is None else reference.rows[piece]
            ranks = np.flatnonzero(targets >= 0)
            if len(ranks):
                yield EdgeBatch((ranks + start).astype(np.int32), targets[ranks])

    offsets, sources = np.zeros(parents + 1, np.int64), workspace.new_array(np.int32)
    for part in sort_edges(batches(), max(len(reference.rows), parents), workspace):
        degrees = np.diff(part.offsets[: max(parents - part.first_target, 0) + 1])
        offsets[part.first_target + 1 :][: len(degrees)] += degrees
        for _, ranks in workspace.pieces(part.sources):
            sources.append(ranks if order is None else order[ranks])
        del part  # before the next one is sorted
    workspace.release(reference.rows)
    offsets = workspace.stored(np.cumsum(offsets, out=offsets))
    return EdgeSet(offsets, sources.finish(), {}, source_type=reference.table, target_type=reference.parent)


def edges_from_parents(reference: Reference, workspace: Workspace) -> EdgeSet:
    offsets, sources, total = workspace.new_array(np.int64), workspace.new_array(np.int32), 0
    offsets.append(np.zeros(1, np.int64))
    for _, piece in workspace.pieces(reference.rows):
        offsets.append(total + np.cumsum(piece >= 0))
        sources.append(matched := piece[piece >= 0])
        total += len(matched)
    return EdgeSet(offsets.finish(), sources.finish(), {}, source_type=reference.parent, target_type=reference.table)
