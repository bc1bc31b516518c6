"""The row of totals that a spreadsheet or a report puts under a table."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.tables.numbers import COMMA, POINT, normalised, with_point
from graphmill.ingest.tables.table import RowBatch, plain
from graphmill.ingest.workspace import Array

_WORDS = {"total", "totals", "grandtotal", "sum", "summe", "gesamt", "totaal", "totale", "合计", "总计", "合計"}
_TOLERANCE = 0.005  # Each figure may have been rounded for show.


def names_total(cell: str) -> bool:
    return plain(cell) in _WORDS


def is_total(last: Sequence[str], batches: Iterable[RowBatch]) -> bool:
    """A node may be called Total too. So the `last` row must be empty but for its name, or some cell of it must sum or
    count those above. `batches` are the whole table, that row included."""
    if not any(last[1:]):
        return len(last) > 1
    sums, own, rows = np.zeros((len(last), 2)), np.zeros((len(last), 2)), -1  # by either decimal mark
    for batch in filter(len, batches):
        rows += len(batch)
        for column in (column for column in range(1, len(last)) if last[column]):
            numbers = np.stack([_numbers(batch.columns[column], mark) for mark in (POINT, COMMA)], axis=1)
            sums[column], own[column] = sums[column] + np.nansum(numbers, axis=0), numbers[-1]
    adds_up = (own != 0) & (np.abs(sums - 2 * own) <= _TOLERANCE * np.abs(own))
    counts = sum(map(bool, last[1:])) == 1 and (own == rows).any()
    return rows > 1 and bool(adds_up.any() or counts)


def _numbers(cells: pa.Array, mark: str) -> Array:
    """NaN for whatever is no number with that decimal mark."""
    spelled = with_point(normalised(cells), mark)
    numbers = pc.if_else(pc.match_substring_regex(spelled, f"^{NUMBER.pattern}$"), spelled, None).cast(pa.float64())
    return np.asarray(pc.if_else(pc.is_finite(numbers), numbers, None).to_numpy(zero_copy_only=False))
