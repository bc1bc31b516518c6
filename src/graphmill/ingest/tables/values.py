"""A batch's columns as ids, text or numbers. Whatever does not fit is refused with its place."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.features import as_float32
from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.spelling import MISSING_WORDS
from graphmill.ingest.tables.numbers import (
    COMMA,
    GAP,
    DecimalMarks,
    first_doubtful,
    has_byte,
    marks_in,
    normalised,
    with_point,
)
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Array
from graphmill.kernels.cpu.strings import parse_integers
from graphmill.support.errors import InputError

Keys: TypeAlias = Array | pa.Array
"""Ids: int64 if each is written as a plain integer, else strings. The integer 7 and the text "7" are one id."""

_Fault: TypeAlias = Callable[[int, str], InputError]

_DIGITS = rf"([0-9]+|[0-9]{{1,3}}(([.,]|{GAP})[0-9]{{3}})+)([.,][0-9]*)?|[.,][0-9]+"
_LIKE_A_NUMBER = rf"^([-+\x{{2212}}(]?[$€£]?({_DIGITS})(e[-+]?[0-9]+)? ?[%€)]?|[-+]?inf|true|false)$"
# Whole numbers that went through a float with too few digits, as pandas and spreadsheets then write them.
_ROUNDED = (
    r"^-?([1-9](\.[0-9]{1,9})?[eE]\+1[1-4]|[1-9](\.[0-9]+)?[eE]\+(1[5-9]|[2-9][0-9])|(9[0-9]{15}|[0-9]{17,})\.0)$"
)
_FLOAT = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_FRACTION = r"-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?"  # Whole numbers with spaces between are as likely a telephone number.
_VECTOR = rf"^(\[\s*{_FLOAT}([,\s]+{_FLOAT})+\s*\]|{_FLOAT}(\s*,\s*{_FLOAT})+|{_FRACTION}( +{_FRACTION})+)$"


def string_buffers(strings: pa.Array) -> tuple[Array, Array]:
    """The offsets, as int64, and the bytes."""
    _, offsets, utf8 = strings.buffers()
    dtype = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    rows = np.frombuffer(offsets, dtype, strings.offset + len(strings) + 1)[strings.offset :]
    return rows.astype(np.int64, copy=False), np.frombuffer(utf8 or b"", np.uint8)


def keys_of(strings: pa.Array) -> Keys:
    numbers = parse_integers(*string_buffers(strings))
    return strings if numbers is None else numbers


def is_list(array: pa.Array) -> bool:
    return isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def first_true(mask: pa.Array) -> int | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else int(row)


def ids(batch: RowBatch, column: int) -> Keys:
    array = batch.columns[column]
    if pa.types.is_integer(array.type) and array.type != pa.uint64() and not array.null_count:
        return array.to_numpy().astype(np.int64, copy=False)
    strings = texts(batch, column)
    keys = keys_of(strings)
    if (keys is strings or pa.types.is_floating(array.type)) and (row := _first_rounded(array)) is not None:
        cause = f"{array[row].as_py()} is a float, and floats cannot hold ids of this size, so two may have become one."
        raise batch.fault(row, column, f"{cause} Export the ids again, as integers or as text.")
    if keys is strings and (row := first_true(pc.equal(strings, ""))) is not None:
        raise batch.fault(row, column, "the id is blank. Fill it in, or remove the row.")
    return keys


def _first_rounded(array: pa.Array) -> int | None:
    if pa.types.is_floating(array.type):
        exact = 2.0 ** (np.finfo(array.type.to_pandas_dtype()).nmant + 1)
        return first_true(pc.greater_equal(pc.abs(array.cast(pa.float64())), exact))
    if not pa.types.is_string(array.type) or not NUMBER.fullmatch(array[0].as_py() or ""):
        return None
    if not (has_byte(array, b"+") or has_byte(array, b".")):
        return None
    row = first_true(pc.match_substring_regex(array, _ROUNDED))
    # Among words, such an id is one more.
    return row if row is not None and pc.all(pc.match_substring_regex(array, f"^{_FLOAT}$")).as_py() else None


def texts(batch: RowBatch, column: int) -> pa.Array:
    """A missing value is the empty string."""
    array = batch.columns[column]
    try:
        if pa.types.is_floating(array.type):  # pandas makes floats of integers as soon as one is missing.
            values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
            whole = (values == np.floor(values)) & (np.abs(values) < 2**53)
            integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
            array = pc.if_else(np.isnan(values), "", pc.if_else(whole, integers, array.cast(pa.string())))
        array = array.cast(pa.string())
    except pa.ArrowException:
        raise batch.fault(0, column, f"holds {array.type} values, which are not text. Save it as text.") from None
    return array.fill_null("") if array.null_count else array


def numbers(batch: RowBatch, column: int) -> Array:
    """float64, with NaN for a blank."""
    array = batch.columns[column]
    plain = plain_numbers(batch.table, array)
    return (
        _floats(batch, column, array, lambda row, message: batch.fault(row, column, message))
        if plain is None
        else plain
    )


def plain_numbers(table: TableReader, cells: pa.Array) -> Array | None:
    """Cells of any of the table's columns. None unless all are written as programs write numbers."""
    with suppress(pa.ArrowException):
        found = _cast(cells)
        return found if DecimalMarks.are_points(table, cells) else None
    return None


def weights(batch: RowBatch, column: int) -> Array:
    return feature_matrix(batch, [column], "weight").reshape(len(batch))


def example_weights(batch: RowBatch, column: int | None) -> Array:
    """How much each row counts in a loss: 1 without a column, and unlike an edge's weight, never negative."""
    found = np.ones(len(batch), np.float32) if column is None else weights(batch, column)
    if column is not None and (found < 0).any():
        row = int(np.argmax(found < 0))
        raise batch.fault(row, column, f"the weight {found[row]:g} is negative. Give 0 or more, or remove the row.")
    return found


def feature_matrix(batch: RowBatch, columns: Sequence[int], what: str = "value") -> Array:
    """float32 [rows, width]. A column of lists gives as many features as each list is long."""
    cells, rows, width = batch.stacked(columns), len(batch), None
    if cells is None or (len(columns) > 1 and is_list(cells)):
        return np.hstack([feature_matrix(batch, [column]) for column in columns])
    if is_list(cells) and what == "value":
        cells, width = cells.flatten(), _list_width(batch, columns[0])

    def place(cell: int) -> tuple[int, int]:
        return (cell // width, columns[0]) if width else (cell % rows, columns[cell // rows])

    def name(cell: int) -> str:
        row, column = place(cell)
        if cells[cell].as_py() in ("", None):
            raise batch.fault(row, column, f"the {what} is missing. Fill it in with a number, such as 0.")
        return f"{batch.place(row)}, {batch.table.describe(column)}"

    if (found := plain_numbers(batch.table, cells)) is None:
        if len(columns) > 1 and not have_one_mark(batch.table, cells):
            found = np.concatenate([numbers(batch, column) for column in columns])
        else:
            found = _floats(batch, columns[0], cells, lambda cell, message: batch.fault(*place(cell), message))
    values = as_float32(found, name)
    return values.reshape(rows, width) if width else np.ascontiguousarray(values.reshape(len(columns), rows).T)


def numeric_share(batch: RowBatch, column: int) -> float:
    return numeric_shares(batch, [column])[0]


def numeric_shares(batch: RowBatch, columns: Sequence[int]) -> list[float]:
    """Of each column's values that are not blank, the share that are numbers."""
    shares, checks = {}, (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    written = [column for column in columns if pa.types.is_string(batch.columns[column].type)]
    for column in set(columns).difference(written):
        array = batch.columns[column]
        shares[column] = float(any(check(array.type.value_type if is_list(array) else array.type) for check in checks))
    if written:  # All at once, for a pattern takes longer to compile than a wide table's column to match.
        cells = pa.concat_arrays([batch.columns[column] for column in written]).fill_null("").dictionary_encode()
        codes, distinct = cells.indices.to_numpy().reshape(len(written), -1), cells.dictionary
        filled = ~np.asarray(pc.is_in(pc.utf8_lower(distinct), pa.array(MISSING_WORDS)))[codes]
        numeric = np.asarray(pc.match_substring_regex(distinct, _LIKE_A_NUMBER, ignore_case=True))[codes]
        shares |= zip(written, (numeric.sum(1) / np.maximum(filled.sum(1), 1)).tolist(), strict=True)
    return [shares[column] for column in columns]


def holds_vectors(batch: RowBatch, column: int) -> bool:
    """Whether each cell lists equally many numbers, as in `0.5, 1.2` or `[0.5 1.2]`."""
    cells = batch.columns[column]
    if not pa.types.is_string(cells.type) or not pc.all(pc.match_substring_regex(cells, _VECTOR)).as_py():
        return False
    telling = len(cells) > 2 or has_byte(cells, b".")  # Two lists of codes may be equally long by chance.
    return telling and len(pc.list_value_length(_split(cells)).unique()) == 1


def vectors(batch: RowBatch, column: int) -> pa.Array:
    """Such cells as lists."""
    if not pa.types.is_string(batch.columns[column].type):
        return batch.columns[column]
    lists = _split(batch.columns[column])
    try:
        return lists.cast(pa.list_(pa.float64()))
    except pa.ArrowInvalid:
        cell = first_failure(cells := lists.flatten(), _cast)
        row = pc.list_parent_indices(lists)[cell].as_py()
        raise batch.fault(
            row, column, f"{cells[cell].as_py()[:80]!r} is not a number. Give every row its vector."
        ) from None


def _split(cells: pa.Array) -> pa.Array:
    spaced = pc.replace_substring(pc.replace_substring(cells, ",", " "), ";", " ")
    return pc.ascii_split_whitespace(pc.ascii_trim(spaced, "[] \t\n"))


def _list_width(batch: RowBatch, column: int) -> int:
    lengths = pc.list_value_length(batch.columns[column]).fill_null(0)
    assert batch.table.sample is not None
    width = len(batch.table.sample.columns[column][0].as_py() or ())
    row = first_true(pc.not_equal(lengths, width))
    if row is not None or not width:
        cause = f"has {lengths[row].as_py()} values, and the first row has {width}" if width else "is empty"
        raise batch.fault(row if row and width else 0, column, f"{cause}. Give every row the same number of values.")
    return width


def _floats(batch: RowBatch, column: int, array: pa.Array, fault: _Fault) -> Array:
    """Cells that are not plain. Where they leave the decimal mark in doubt, they are those of that column."""
    if not pa.types.is_string(array.type):
        raise fault(0, f"holds {array.type} values, not numbers. Choose another column.")
    spelled, table = normalised(array), batch.table
    marks = {table.decimal} if table.decimal else marks_in(spelled)
    doubtful = first_true(pc.match_substring(spelled, ",")) if len(marks) > 1 else None
    if not marks and (doubtful := first_doubtful(spelled)) is not None:
        marks = {mark for mark in [DecimalMarks.of(table).mark(batch, column, spelled[doubtful].as_py())] if mark}
    if len(marks) != 1 and doubtful is not None:
        text = array[doubtful].as_py()[:80]
        raise fault(
            doubtful,
            f"in {text!r}, it is not clear what the {'comma' if ',' in text else 'point'} marks. Add --decimal point "
            "or --decimal comma, or save the numbers with a decimal point and nothing between thousands.",
        )
    spelled = with_point(spelled, marks.pop()) if marks else spelled
    try:
        return _cast(spelled)
    except pa.ArrowInvalid:
        row = first_failure(spelled, _cast)
        text = array[row].as_py()[:80]
        hint = ", or add --decimal comma" if re.fullmatch("-?[0-9]+,[0-9]+", text) else ""
        raise fault(row, f"{text!r} is not a number. Write a plain one, such as -1234.5{hint}.") from None


def have_one_mark(table: TableReader, cells: pa.Array) -> bool:
    """Whether cells of several columns can be read together, which a wide table needs."""
    if table.decimal or not pa.types.is_string(cells.type):
        return True
    marks, doubt = marks_in(cells, of_one_column=False), first_doubtful(cells) is not None
    return len(marks) < 2 and (not doubt or (marks == {COMMA} and table.delimiter == ";"))


def _cast(array: pa.Array) -> Array:
    if array.type != pa.float32():
        array = array.cast(pa.float64(), safe=False)
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def first_failure(array: pa.Array, convert: Callable[[pa.Array], object]) -> int:
    """Arrow does not say which row it could not convert, so halve the array until one is left."""
    low, high = 0, len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(array[low:middle])
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
