"""`matrix @ table` for a coded table, whose numbers are widened in registers on their way into the sums.

A table in memory is read in the order of the output. One on disk passes by in its own order, so each row is added to
all the sums that want it while it is there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.arithmetic import load_part, store_part
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.rows.widening import Coding, decode, load_coding, load_widened
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, fma, prefetch, splat
from graphmill.kernels.cpu.sparse import NO_WEIGHTS, Csr, layout
from graphmill.support.threads import parallel_ranges

_GRAIN_FLOATS = 1 << 21
_LOOK_AHEAD = 16


class OutputRows(NamedTuple):
    """The rows `start:stop` of `out = matrix @ table`."""

    matrix: Csr
    out: Array
    start: int
    stop: int


class ScatterPlan(NamedTuple):
    """Entries by ascending source: the row at the address `sums[i]` gets `weights[i] * table[sources[i]]`."""

    sources: Array
    sums: Array  # int64
    weights: Array


def multiply_coded(matrix: Csr, values: Array, coding: Coding, out: Array) -> None:
    """The sums are those of `sparse.multiply` on the widened table, bit for bit."""
    weights = NO_WEIGHTS if matrix.weights is None else frozen(matrix.weights)
    table = values.ctypes.data, values.strides[0]
    given = frozen(matrix.offsets), frozen(matrix.indices), weights, table, coding, layout(out)
    grain = max(1, _GRAIN_FLOATS * matrix.rows // max(1, out.shape[1] * (len(matrix.indices) + matrix.rows)))
    parallel_ranges(lambda start, stop: _multiply(*given, start, stop), matrix.rows, grain)


def plan_scatter(spans: Sequence[OutputRows], table_rows: int) -> ScatterPlan:
    """Entries of one source keep their order. The spans' outputs must outlive the result."""
    sources, sums, weights = map(np.concatenate, zip(*(_entries(*span) for span in spans), strict=True))
    bits = len(sources).bit_length()
    if bits + table_rows.bit_length() < 64:  # Sorting numbers is several times faster than sorting their places.
        order = sources.astype(np.int64) << bits
        order |= np.arange(len(order))
        order.sort()
        order &= (1 << bits) - 1
    else:
        order = sources.argsort(kind="stable")
    return ScatterPlan(sources.take(order), sums.take(order), weights.take(order))


def scatter_add(entries: ScatterPlan, first: int, addresses: Array, coding: Coding) -> None:
    """Add the sources from `first` on, whose rows lie at `addresses`. A whole vector past each must be readable."""
    # Unpacked, since Numba takes far longer to recognise a named tuple.
    _scatter_add(*entries, first, addresses, *coding)


def _entries(matrix: Csr, out: Array, start: int, stop: int) -> tuple[Array, Array, Array]:
    span, counts = slice(matrix.offsets[start], matrix.offsets[stop]), np.diff(matrix.offsets[start : stop + 1])
    (out_at, out_row), means = layout(out), (1 / counts.clip(1)).astype(np.float32)
    weights = np.repeat(means, counts) if matrix.weights is None else matrix.weights[span]
    return matrix.indices[span], np.repeat(out_at + out_row * np.arange(start, stop), counts), weights


@inline
def _prefetch_bytes(address: int, size: int) -> None:
    for line in range(address & -CACHE_LINE, address + min(size, 8 * CACHE_LINE), CACHE_LINE):
        prefetch(line)


@kernel
def _multiply(
    offsets: Array,
    indices: Array,
    weights: Array,
    table: tuple[int, int],
    coding: Coding,
    out: tuple[int, int],
    start: int,
    stop: int,
) -> None:
    (table_at, table_row), (out_at, out_row), (element, size, columns) = table, out, coding
    columns_at, width = np.int64(columns.ctypes.data), columns.shape[1]
    for row in range(start, stop):
        first, end = offsets[row], offsets[row + 1]
        for entry in range(first + _LOOK_AHEAD, min(end + _LOOK_AHEAD, len(indices))):
            _prefetch_bytes(table_at + indices[np.uint64(entry)] * table_row, size * width)
        mean = np.float32(1 / max(1, end - first))
        for planned in range(0, width, LANES):
            column = max(0, min(planned, width - LANES))  # The last vector overlaps, so that it too is whole.
            rest, sums = width - column, splat(0)
            vectors = load_coding(columns_at, width, column)  # type: ignore[arg-type]
            for entry in range(np.uint64(first), np.uint64(end)):
                stored = load_widened(element, table_at + indices[entry] * table_row + size * column, rest)
                sums = fma(splat(weights[entry] if len(weights) else mean), decode(stored, vectors), sums)
            store_part(out_at + row * out_row + 4 * column, sums, rest)


@kernel
def _scatter_add(
    sources: Array,
    outputs: Array,
    weights: Array,
    first: int,
    addresses: Array,
    element: int,
    size: int,
    columns: Array,
) -> None:
    columns_at, width = np.int64(columns.ctypes.data), columns.shape[1]
    entry, above = 0, len(sources)
    while entry < above:
        middle = (entry + above) // 2
        entry, above = (middle + 1, above) if sources[middle] < first else (entry, middle)
    while entry < len(sources) and sources[entry] < first + len(addresses):
        later = min(entry + 4, len(sources) - 1)
        _prefetch_bytes(outputs[later], 4 * width)
        _prefetch_bytes(addresses[min(sources[later] - first, len(addresses) - 1)], size * width)
        source, sums, weight = addresses[sources[entry] - first], outputs[entry], splat(weights[entry])
        for column in range(0, width, LANES):
            rest, at = width - column, 4 * column
            stored = load_widened(element, source + size * column, LANES)
            value = decode(stored, load_coding(columns_at, width, column))  # type: ignore[arg-type]
            store_part(sums + at, fma(weight, value, load_part(sums + at, rest)), rest)
        entry += 1
