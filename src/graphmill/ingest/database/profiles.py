"""What one pass over a column tells of it, in a fixed amount of memory and whatever the order of its rows."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.spelling import MISSING_WORDS
from graphmill.ingest.tables import RowBatch, values
from graphmill.ingest.workspace import Array
from graphmill.kernels.cpu.strings import hash_strings

SKETCH_VALUES = 2048
GAP_WORDS = (*MISSING_WORDS, "nat", "0000-00-00", "0000-00-00 00:00:00")  # in place of a number, a date or an id

_HASHES = 1 << 32


@dataclass
class ColumnProfile:
    """The distinct values with the smallest hashes are a uniform sample of them all, and tell how many there are."""

    type: pa.DataType
    rows: int = 0
    filled: int = 0
    gap_words: int = 0  # about how many of the filled are NULL or the like
    width: int = 0  # of its longest list
    hashes: Array = field(default_factory=lambda: np.empty(0, np.int64))
    examples: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    _extremes: set[pa.Scalar] = field(default_factory=set)  # of each batch of dates, which have no examples

    @property
    def distinct(self) -> int:
        """Exact below SKETCH_VALUES, and within a few percent above."""
        if len(self.hashes) < SKETCH_VALUES:
            return len(self.hashes)
        return min(self.filled, (SKETCH_VALUES - 1) * _HASHES // max(int(self.hashes[-1]), 1))

    @property
    def is_nearly_unique(self) -> bool:
        return self.distinct >= 0.9 * self.filled

    def add(self, batch: RowBatch, column: int) -> None:
        array = batch.columns[column]
        self.rows += len(array)
        if not has_examples(array.type):
            self.filled += len(array) - array.null_count
            if values.is_list(array):
                self.width = max(self.width, pc.max(pc.list_value_length(array)).as_py() or 0)
            elif pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
                self._extremes |= {end for end in pc.min_max(array).values() if end.is_valid}
            return
        texts = cell_texts(batch, column)
        offsets, utf8 = values.string_buffers(texts)
        hashes, filled = hash_strings(offsets, utf8), np.diff(offsets) > 0
        self.filled += int(np.count_nonzero(filled))
        self.gap_words += int(np.count_nonzero(np.isin(hashes, _gap_hashes(), kind="sort")))
        new = pc.unique(texts.filter(filled & (hashes < self.hashes[-1]) if self._is_full else filled))
        if len(new):
            both = pa.concat_arrays([self.examples, new])
            hashes, first = np.unique(hash_strings(*values.string_buffers(both)), return_index=True)
            self.hashes, self.examples = hashes[:SKETCH_VALUES], both.take(first[:SKETCH_VALUES])

    @property
    def _is_full(self) -> bool:
        return len(self.hashes) == SKETCH_VALUES

    @property
    def is_constant(self) -> bool:
        return len(self.hashes) == 1 or len(self._extremes) == 1

    def whole_numbers(self) -> Array:
        """float64: the examples that are."""
        examples = self.values()
        return np.asarray(examples.filter(pc.match_substring_regex(examples, r"^-?[0-9]+(\.0)?$")).cast(pa.float64()))

    def values(self) -> pa.Array:
        """The examples, without the words for a gap."""
        trimmed = pc.utf8_trim_whitespace(self.examples)
        return trimmed.filter(pc.invert(is_gap(trimmed)))


def has_examples(kind: pa.DataType) -> bool:
    return is_textual(kind) or any(
        is_of(kind) for is_of in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    )


def is_textual(kind: pa.DataType) -> bool:
    """Whether `cell_texts` is the way to read it."""
    if isinstance(kind, pa.ListType | pa.LargeListType):
        return bool(pa.types.is_string(kind.value_type) or pa.types.is_large_string(kind.value_type))
    return bool(pa.types.is_string(kind) or pa.types.is_time(kind))


def cell_texts(batch: RowBatch, column: int) -> pa.Array:
    """A list of words is one text."""
    array = batch.columns[column]
    if values.is_list(array) and is_textual(array.type):
        return pc.binary_join(array.cast(pa.list_(pa.string())), ", ").fill_null("")
    return values.texts(batch, column)


@cache
def _gap_hashes() -> Array:
    return hash_strings(*values.string_buffers(pa.array(["NULL", "null", "NA", "N/A", "NaT", "None", "0000-00-00"])))


def is_gap(texts: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(texts), pa.array(GAP_WORDS))


def without_gap_words(batch: RowBatch, column: int) -> RowBatch:
    """That column alone, with a null for NA and the like."""
    array = batch.columns[column]
    if pa.types.is_string(array.type):
        array = pc.ascii_trim_whitespace(array)
        array = pc.if_else(is_gap(array), None, array)
    return RowBatch(batch.table, {column: array}, batch.place)
