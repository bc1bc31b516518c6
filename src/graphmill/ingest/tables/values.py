"""A batch's columns as ids, text or numbers. Whatever does not fit is refused with its place."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.features import as_float32
from graphmill.ingest.tables.table import Batch
from graphmill.ingest.workspace import Array
from graphmill.kernels.cpu.strings import parse_integers
from graphmill.support.errors import InputError

Keys: TypeAlias = Array | pa.Array
"""Ids: int64 if each is written as a plain integer, else strings. The integer 7 and the text "7" are one id."""

_Fault: TypeAlias = Callable[[int, str], InputError]

_GAP = r"[' \x{a0}\x{202f}]"  # between thousands
_THOUSANDS = r"^[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?$"
_DIGITS = rf"([0-9]+|[0-9]{{1,3}}(([.,]|{_GAP})[0-9]{{3}})+)([.,][0-9]*)?|[.,][0-9]+"
_LIKE_A_NUMBER = rf"^([-+\x{{2212}}(]?[$€£]?({_DIGITS})(e[-+]?[0-9]+)? ?[%€)]?|[-+]?inf|true|false)$"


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


def ids(batch: Batch, column: int) -> Keys:
    array = batch.columns[column]
    if pa.types.is_integer(array.type) and array.type != pa.uint64() and not array.null_count:
        return array.to_numpy().astype(np.int64, copy=False)
    strings = texts(batch, column)
    keys = keys_of(strings)
    if keys is strings and (row := first_true(pc.equal(strings, ""))) is not None:
        raise batch.fault(row, column, "the id is blank. Fill it in, or remove the row.")
    return keys


def texts(batch: Batch, column: int) -> pa.Array:
    """A missing value is the empty string."""
    array = batch.columns[column]
    try:
        if pa.types.is_floating(array.type):  # pandas makes floats of integers as soon as one is missing.
            values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
            whole = (values == np.floor(values)) & (np.abs(values) <= 2**53)
            integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
            array = pc.if_else(np.isnan(values), "", pc.if_else(whole, integers, array.cast(pa.string())))
        array = array.cast(pa.string())
    except pa.ArrowException:
        raise batch.fault(0, column, f"holds {array.type} values, which are not text. Save it as text.") from None
    return array.fill_null("") if array.null_count else array


def numbers(batch: Batch, column: int) -> Array:
    """float64, with NaN for a blank."""
    return _floats(batch.columns[column], lambda row, message: batch.fault(row, column, message))


def weights(batch: Batch, column: int) -> Array:
    return feature_matrix(batch, [column], "weight").reshape(len(batch))


def example_weights(batch: Batch, column: int | None) -> Array:
    """How much each row counts in a loss: 1 without a column, and unlike an edge's weight, never negative."""
    found = np.ones(len(batch), np.float32) if column is None else weights(batch, column)
    if column is not None and (found < 0).any():
        row = int(np.argmax(found < 0))
        raise batch.fault(row, column, f"the weight {found[row]:g} is negative. Give 0 or more, or remove the row.")
    return found


def feature_matrix(batch: Batch, columns: Sequence[int], what: str = "value") -> Array:
    """float32 [rows, width]. A column of lists gives as many features as each list is long."""
    arrays, rows = [batch.columns[column] for column in columns], len(batch)
    if len({array.type for array in arrays}) > 1 or (len(arrays) > 1 and is_list(arrays[0])):
        return np.hstack([feature_matrix(batch, [column]) for column in columns])
    width = None
    if is_list(arrays[0]) and what == "value":
        width = _list_width(batch, columns[0])
    # One conversion for all columns: a wide table has few rows in a batch.
    cells = arrays[0].flatten() if width else pa.concat_arrays(arrays)

    def place(cell: int) -> tuple[int, int]:
        return (cell // width, columns[0]) if width else (cell % rows, columns[cell // rows])

    def name(cell: int) -> str:
        row, column = place(cell)
        if cells[cell].as_py() in ("", None):
            raise batch.fault(row, column, f"the {what} is missing. Fill it in with a number, such as 0.")
        return f"{batch.place(row)}, {batch.table.describe(column)}"

    values = as_float32(_floats(cells, lambda cell, message: batch.fault(*place(cell), message)), name)
    return values.reshape(rows, width) if width else np.ascontiguousarray(values.reshape(len(columns), rows).T)


def numeric_share(batch: Batch, column: int) -> float:
    """Of the values that are not blank, the share that are numbers."""
    array = batch.columns[column]
    kind = array.type.value_type if is_list(array) else array.type
    if not pa.types.is_string(array.type):
        checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
        return float(any(check(kind) for check in checks))
    blank = pc.match_substring_regex(array, r"^(|na|n/a|#n/a|nan|null|none|-|\?)$", ignore_case=True)
    numeric = pc.match_substring_regex(array.filter(pc.invert(blank)), _LIKE_A_NUMBER, ignore_case=True)
    return float(pc.mean(numeric).as_py() or 0)


def _list_width(batch: Batch, column: int) -> int:
    lengths = pc.list_value_length(batch.columns[column]).fill_null(0)
    assert batch.table.sample is not None
    width = len(batch.table.sample.columns[column][0].as_py() or ())
    row = first_true(pc.not_equal(lengths, width))
    if row is not None or not width:
        cause = f"has {lengths[row].as_py()} values, and the first row has {width}" if width else "is empty"
        raise batch.fault(row if row and width else 0, column, f"{cause}. Give every row the same number of values.")
    return width


def _floats(array: pa.Array, fault: _Fault) -> Array:
    try:
        return _cast(array)
    except pa.ArrowException:
        if not pa.types.is_string(array.type):
            raise fault(0, f"holds {array.type} values, not numbers. Choose another column.") from None
    spelled = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(array)), "\u2212", "-")
    for word, value in (("true", "1"), ("false", "0"), ("", "nan")):
        spelled = pc.if_else(pc.equal(spelled, word), value, spelled)
    grouped = pc.match_substring_regex(spelled, rf"^[-+]?[0-9]{{1,3}}({_GAP}[0-9]{{3}})+([.,][0-9]*)?$")
    spelled = pc.if_else(grouped, pc.replace_substring_regex(spelled, _GAP, ""), spelled)
    if (row := first_true(commas := pc.match_substring(spelled, ","))) is not None:
        thousands = pc.all(pc.match_substring_regex(spelled.filter(commas), _THOUSANDS)).as_py()
        decimals = not pc.any(pc.match_substring_regex(spelled, r"\.|,.*,")).as_py()
        if thousands == decimals:
            message = f"in {array[row].as_py()[:80]!r}, it is not clear what the comma marks."
            raise fault(row, f"{message} Save the numbers with a decimal point and nothing between thousands.")
        spelled = pc.replace_substring(spelled, ",", "." if decimals else "")
    try:
        return _cast(spelled)
    except pa.ArrowInvalid:
        row = first_failure(spelled, _cast)
        raise fault(row, f"{array[row].as_py()[:80]!r} is not a number. Write a plain one, such as -1234.5.") from None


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
