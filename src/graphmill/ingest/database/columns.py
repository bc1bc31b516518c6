"""A table's columns on their way to the store, unencoded: a writer for each kind."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.database import sentences
from graphmill.ingest.database.kinds import FALSE_WORDS, MAX_CATEGORIES, TRUE_WORDS
from graphmill.ingest.database.profiles import cell_texts, without_gap_words
from graphmill.ingest.database.terms import BUCKETS, hashed_terms
from graphmill.ingest.float_ids import spelled_as_floats, without_fraction
from graphmill.ingest.tables import RowBatch, values
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, GrowingArray, Workspace
from graphmill.store import Categories, Column, Names, SparseMatrix, Text
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import EMBEDDING, TERMS, VALUES
from graphmill.store.records import as_text

_NULL_WORDS = ("NULL", "null", "NaN", "nan", "<NA>", "#N/A", "\\N")  # Among words, `NA` and `none` may be values.


class ColumnWriter(ABC):
    """Takes each batch through `convert`, on any thread, and then through `add`, in order."""

    def __init__(self, column: int, workspace: Workspace) -> None:
        self.column, self._workspace = column, workspace

    @abstractmethod
    def convert(self, batch: RowBatch) -> Any: ...

    @abstractmethod
    def add(self, converted: Any) -> None: ...

    @abstractmethod
    def finish(self) -> dict[str, Column]:
        """The node columns, by their prefix."""


class ArrayColumn(ColumnWriter):
    """Its type is that of the first batch, until a later one needs a wider type."""

    def __init__(self, column: int, workspace: Workspace) -> None:
        super().__init__(column, workspace)
        self._dtype: np.dtype[Any] | None = None
        self._array: GrowingArray

    def add(self, converted: Array) -> None:
        dtype = converted.dtype if self._dtype is None else np.result_type(self._dtype, converted.dtype)
        if self._dtype is None or dtype != self._dtype:
            earlier = converted[:0] if self._dtype is None else self._array.finish()
            self._dtype, self._array = dtype, self._workspace.new_array(dtype, converted.shape[1:])
            self._array.append(earlier)
        self._array.append(converted)

    def array(self) -> Array:
        return self._array.finish()

    def finish(self) -> dict[str, Column]:
        return {VALUES: self.array()}


class NumberColumn(ArrayColumn):
    def convert(self, batch: RowBatch) -> Array:
        array = batch.columns[self.column]
        if pa.types.is_duration(array.type):
            return np.asarray(array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
        if pa.types.is_integer(array.type) and not array.null_count:
            with suppress(pa.ArrowInvalid):
                return np.asarray(array.cast(pa.int64()))
        if pa.types.is_string(array.type):
            if isinstance(whole := values.keys_of(values.texts(batch, self.column)), np.ndarray):
                return whole
            batch = without_gap_words(batch, self.column)
        numbers = values.numbers(batch, self.column).astype(np.float64)
        return np.where(np.isinf(numbers), np.nan, numbers)


class BooleanColumn(ArrayColumn):
    def convert(self, batch: RowBatch) -> Array:
        texts = values.texts(without_gap_words(batch, self.column), self.column)
        true, false = (*TRUE_WORDS, "1", "1.0"), (*FALSE_WORDS, "0", "0.0")
        places = pc.index_in(pc.ascii_lower(texts), pa.array([*true, *false, ""]))
        if (row := values.first_true(places.is_null())) is not None:
            raise batch.fault(row, self.column, f"{texts[row].as_py()[:80]!r} is not true or false. Correct it.")
        return np.asarray(np.array([1] * len(true) + [0] * len(false) + [np.nan], np.float32)[places.to_numpy()])


class TimesColumn(ArrayColumn):
    """Dates, or for a table's time also numbers."""

    def __init__(self, reader: TimeColumn, workspace: Workspace, *, dates_only: bool) -> None:
        super().__init__(reader.column, workspace)
        self._reader, self._dates_only = reader, dates_only

    def convert(self, batch: RowBatch) -> Array:
        times = self._reader.read(without_gap_words(batch, self.column), required=False)
        if times.dtype.kind == "M" or not self._dates_only:
            return times
        if (filled := ~np.isnan(times)).any():
            cause = "holds a number, not a date. Write dates as 2024-12-31, or give 'time_format', such as %Y%m%d."
            raise batch.fault(int(filled.argmax()), self.column, cause)
        return np.full(len(times), "NaT", "datetime64[us]")


class VectorColumn(ArrayColumn):
    def __init__(self, column: int, workspace: Workspace, width: int) -> None:
        super().__init__(column, workspace)
        self._width = width

    def convert(self, batch: RowBatch) -> Array:
        lists = values.vectors(without_gap_words(batch, self.column), self.column)
        if not values.is_list(lists):
            raise batch.fault(0, self.column, f"holds {lists.type} values, not lists of numbers. Correct it.")
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if (wrong := (lengths != self._width) & (lengths > 0)).any():
            cause = f"has {lengths[wrong][0]} values, and other rows have {self._width}. Give each the same number."
            raise batch.fault(int(wrong.argmax()), self.column, cause)
        out = np.full((len(lists), self._width), np.nan, np.float32)
        cells = lists.flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        out[lengths > 0] = np.where(np.isinf(cells), np.nan, cells).reshape(-1, self._width)
        return out


class CategoryColumn(ColumnWriter):
    """Its names are sorted, and are integers if all are written as such."""

    def __init__(self, column: int, workspace: Workspace) -> None:
        super().__init__(column, workspace)
        self._names, self._codes = VocabularyBuilder(workspace), workspace.new_array(np.int32)

    def convert(self, batch: RowBatch) -> tuple[RowBatch, pa.Array, Array]:
        encoded = cell_texts(batch, self.column).dictionary_encode()
        names = pc.utf8_normalize(pc.utf8_trim_whitespace(encoded.dictionary), "NFC")
        return batch, _without_nulls(names), encoded.indices.to_numpy()

    def add(self, converted: tuple[RowBatch, pa.Array, Array]) -> None:
        batch, names, places = converted
        codes, filled = np.full(len(names), -1, np.int32), np.asarray(pc.not_equal(names, ""))
        codes[filled] = self._names.number(names.filter(filled))
        if self._names.count > 2 * MAX_CATEGORIES:
            raise batch.fault(0, self.column, f"has over {2 * MAX_CATEGORIES:,} values, too many for categories.")
        self._codes.append(codes[places])

    def finish(self) -> dict[str, Column]:
        (names, renumber), codes = self._names.finish(fixed=0), self._codes.finish()
        if renumber is not None:
            final, out = np.append(renumber, np.int32(-1)), self._workspace.new_array(np.int32)
            for _, piece in self._workspace.pieces(codes):
                out.append(final[piece])
            codes = out.finish()
        return {VALUES: Categories(codes, _as_whole_numbers(names))}


class TextColumn(ColumnWriter):
    """With `terms`, it is free text that models read."""

    def __init__(self, column: int, workspace: Workspace, *, terms: bool, model: str | None) -> None:
        super().__init__(column, workspace)
        self._text = _RaggedArray(workspace, np.uint8)
        self._terms = _RaggedArray(workspace, np.int32) if terms else None
        self._model = model if terms else None
        if self._model:
            self._embeddings = workspace.new_array(np.float32, (sentences.embedding_width(self._model),))

    def convert(self, batch: RowBatch) -> tuple[pa.Array, SparseMatrix | None]:
        texts = _without_nulls(cell_texts(batch, self.column))
        return texts, hashed_terms(texts) if self._terms else None

    def add(self, converted: tuple[pa.Array, SparseMatrix | None]) -> None:
        texts, terms = converted
        self._text.append(*values.string_buffers(texts))
        if self._terms and terms is not None:
            self._terms.append(terms.offsets, terms.indices)
        for start in range(0, len(texts), 4096) if self._model else ():
            self._embeddings.append(sentences.embed(str(self._model), texts[start : start + 4096]))

    def finish(self) -> dict[str, Column]:
        columns: dict[str, Column] = {VALUES: Text(*self._text.finish())}
        if self._terms:
            (offsets, indices), ones = self._terms.finish(), self._workspace.new_array(np.float32)
            ones.append(np.broadcast_to(np.float32(1), len(indices)))
            columns[TERMS] = SparseMatrix(offsets, indices, ones.finish(), BUCKETS)
        return columns | ({EMBEDDING: self._embeddings.finish()} if self._model else {})


class _RaggedArray:
    def __init__(self, workspace: Workspace, dtype: type) -> None:
        self._offsets, self._items, self._size = workspace.new_array(np.int64), workspace.new_array(dtype), 0
        self._offsets.append(np.zeros(1, np.int64))

    def append(self, offsets: Array, items: Array) -> None:
        self._offsets.append(offsets[1:] - offsets[0] + self._size)
        self._items.append(items[offsets[0] : offsets[-1]])
        self._size += int(offsets[-1] - offsets[0])

    def finish(self) -> tuple[Array, Array]:
        return self._offsets.finish(), self._items.finish()


def _without_nulls(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(texts, pa.array(_NULL_WORDS)), "", texts)


def _as_whole_numbers(names: Names) -> Names:
    """pandas writes `3.0` in a column of codes as soon as one is missing."""
    if not isinstance(names, Text) or spelled_as_floats(texts := names_to_arrow(names)) < len(names):
        return names
    keys = values.keys_of(without_fraction(texts))
    return keys if isinstance(keys, np.ndarray) else as_text(keys)
