"""A store's columns as Arrow arrays, and back. A row that is null there has no value."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.store.columns import Categories, Column, Names, SparseMatrix, Text, names_to_arrow
from graphmill.store.records import as_text
from graphmill.store.row_tables import SEPARATOR, Array

_WHOLE = "^(0|-?[1-9][0-9]{0,17})$"


def texts_of(names: Names) -> pa.Array:
    return names_to_arrow(names).cast(pa.large_string())


def to_arrow(column: Column) -> pa.Array:
    if isinstance(column, Text):
        return names_to_arrow(column)
    if isinstance(column, Categories):
        return texts_of(column.names).take(pa.array(column.codes, mask=column.codes < 0))
    if isinstance(column, SparseMatrix):
        entries = pa.StructArray.from_arrays([column.indices, column.values], ["index", str(column.width)])
        return pa.LargeListArray.from_arrays(column.offsets, entries)
    array = np.ascontiguousarray(column)
    return pa.array(array) if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])


def from_arrow(array: pa.Array, *, categories: bool = False, gap: float = np.nan) -> Column:
    """`gap` fills a matrix's missing rows."""
    kind = array.type
    if pa.types.is_large_string(kind):
        return coded(array) if categories else as_text(array.fill_null(""))
    if pa.types.is_large_list(kind):
        entries, sizes = array.flatten(), np.asarray(pc.list_value_length(array).fill_null(0))
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        return SparseMatrix(
            offsets, np.asarray(entries.field(0)), np.asarray(entries.field(1)), int(kind.value_type[1].name)
        )
    if not pa.types.is_fixed_size_list(kind):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    given: Array = np.asarray(array.flatten()).reshape(-1, kind.list_size)
    if not array.null_count:
        return given
    matrix = np.full((len(array), kind.list_size), gap, given.dtype)
    matrix[np.asarray(array.is_valid())] = given
    return matrix


def coded(texts: pa.Array, as_classes: bool = False) -> Categories:
    """In the order that import gives them."""
    listed = pc.unique(texts).drop_null()
    names = listed.to_pylist()
    try:
        names.sort(key=lambda name: (float(name), len(name), name))
    except ValueError:
        names.sort(key=lambda name: (name.casefold(), name))
    ordered = pa.array(names, pa.large_string())
    whole = as_classes and pc.all(pc.match_substring_regex(ordered, _WHOLE)).as_py()
    codes = np.asarray(pc.index_in(texts, ordered).fill_null(-1), np.int32)
    return Categories(codes, np.asarray(ordered.cast(pa.int64())) if whole else as_text(ordered))


def label_texts(labels: Column) -> pa.Array:
    """Null for none. Several classes are joined by `SEPARATOR`, which alone stands for no class at all."""
    if not isinstance(labels, Categories):
        return pa.array(np.asarray(labels), from_pandas=True).cast(pa.large_string())
    if labels.codes.ndim == 1:
        return to_arrow(labels)
    offsets = np.concatenate([[0], np.cumsum((labels.codes == 1).sum(1))])
    lists = pa.LargeListArray.from_arrays(offsets, texts_of(labels.names).take((labels.codes == 1).nonzero()[1]))
    joined = pc.binary_join(lists, separator := pa.scalar(SEPARATOR, pa.large_string()))
    return pc.if_else((labels.codes >= 0).any(1), pc.if_else(pc.equal(joined, ""), separator, joined), None)


def labels_of(texts: pa.Array, kind: str | None) -> Column:
    if kind == "numbers":
        return np.asarray(texts.cast(pa.float32()).to_numpy(zero_copy_only=False))
    if kind != "several":
        return coded(texts, as_classes=True)
    lists = pc.split_pattern(texts, SEPARATOR)
    listed = pc.utf8_trim_whitespace(lists.flatten())
    classes = coded(pc.if_else(pc.equal(listed, ""), None, listed), as_classes=True)
    codes = np.where(np.asarray(texts.is_valid())[:, None], 0, -1).astype(np.int8).repeat(len(classes.names), 1)
    codes[np.asarray(pc.list_parent_indices(lists))[classes.codes >= 0], classes.codes[classes.codes >= 0]] = 1
    return Categories(codes, classes.names)
