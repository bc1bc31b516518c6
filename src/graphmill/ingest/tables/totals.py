"""The row of totals that a spreadsheet or a report puts under a table."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from graphmill.ingest.tables import values
from graphmill.ingest.tables.table import Batch, plain
from graphmill.ingest.workspace import Array
from graphmill.support.errors import InputError

_WORDS = {"total", "totals", "grandtotal", "sum", "summe", "gesamt", "totaal", "totale", "合计", "总计", "合計"}
_TOLERANCE = 0.005  # Each figure may have been rounded for show.


def names_total(cell: str) -> bool:
    return plain(cell) in _WORDS


def is_total(last: Sequence[str], batches: Iterable[Batch]) -> bool:
    """A node may be called Total too. So the `last` row must be empty but for its name, or some cell of it must sum or
    count those above. `batches` are the whole table, that row included."""
    if not any(last[1:]):
        return len(last) > 1
    sums, own, rows = np.zeros(len(last)), np.zeros(len(last)), -1
    for batch in filter(len, batches):
        rows += len(batch)
        for column in (column for column in range(1, len(last)) if last[column]):
            numbers = _numbers(batch, column)
            sums[column], own[column] = sums[column] + np.nansum(numbers), numbers[-1]
    adds_up = (own != 0) & (np.abs(sums - 2 * own) <= _TOLERANCE * np.abs(own))
    counts = sum(map(bool, last[1:])) == 1 and (own == rows).any()
    return rows > 1 and bool(adds_up.any() or counts)


def _numbers(batch: Batch, column: int) -> Array:
    """NaN for whatever is no number."""
    texts = batch.columns[column]
    texts = pc.if_else(pc.match_substring_regex(texts, r"^[-+\x{2212}]?[.,]?[0-9]"), texts, "")
    with suppress(InputError):
        numbers = values.numbers(Batch(batch.table, {column: texts}, batch.place), column)
        return np.where(np.isfinite(numbers), numbers, np.nan)
    return np.full(len(batch), np.nan)
