"""A weight's gradient behind a ReLU and dropout. Three quarters of that gradient are zero, and are skipped.

A tile of input rows is held in the first-level cache. For each output, one word has a bit for each row that was
active, and only those rows are added to the output's sums, which stay in registers meanwhile.
"""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import narrow_gated
from graphmill.kernels.cpu.dense import sum_in_groups
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.narrow_dense import suits
from graphmill.kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    VECTOR_BYTES,
    fma,
    load,
    load_first,
    lowest_bit,
    padded,
    prefetch,
    splat_at,
    store,
)

_TILE = 1024 // LANES  # At most the 64 bits of a word.
_SLAB = 5  # Vectors of a row that are summed at once: ten registers.
_SLAB_BYTES = _SLAB * VECTOR_BYTES


def gated_weight_gradient(
    x: Array, gradient: Array, output: Array, scale: float, narrow: bool = False
) -> tuple[Array, Array]:
    """x.T @ g and the column sums of g, where g is `gradient * scale`, and zero wherever `output` is not positive."""
    inputs, outputs = x.shape[1], gradient.shape[1]
    x, gradient, output = (frozen(np.ascontiguousarray(array)) for array in (x, gradient, output))

    def add_rows(sums: Array, start: int, stop: int) -> None:
        packed, words, bias = (
            buffers.empty((_TILE, _SLAB * LANES)),
            np.empty((2, outputs), np.uint32),
            np.zeros(outputs, np.float32),
        )
        _add_rows(x, gradient, output, packed, words, sums, bias, start, stop)
        sums[:, -1] = bias

    if narrow and suits(inputs, outputs):
        total, bias = narrow_gated.gated_sums(x, gradient, output)
    else:
        total = sum_in_groups(add_rows, len(x), (outputs, padded(inputs) + LANES))
        bias = total[:, -1]
    return np.multiply(total[:, :inputs].T, np.float32(scale), order="C"), bias[:outputs] * np.float32(scale)


@inline
def _add_active_rows(word: np.uint64, packed: np.int64, factors: int, factor_row: int, sums: int, vectors: int) -> None:
    """sums += factors[row] * packed[row] for each bit `row` of `word`. `vectors` is a constant at each call."""
    step = VECTOR_BYTES
    s0 = s1 = s2 = s3 = s4 = load(sums)
    if vectors > 1:
        s1 = load(sums + step)
    if vectors > 2:
        s2 = load(sums + 2 * step)
    if vectors > 3:
        s3 = load(sums + 3 * step)
    if vectors > 4:
        s4 = load(sums + 4 * step)
    while word:
        row = lowest_bit(word)
        word &= word - np.uint64(1)
        factor, at = splat_at(factors + row * factor_row), packed + row * _SLAB_BYTES
        # Sums past `vectors` are never stored, so the compiler drops them.
        s0, s1 = fma(factor, load(at), s0), fma(factor, load(at + step), s1)
        s2, s3 = fma(factor, load(at + 2 * step), s2), fma(factor, load(at + 3 * step), s3)
        s4 = fma(factor, load(at + 4 * step), s4)
    store(sums, s0)
    if vectors > 1:
        store(sums + step, s1)
    if vectors > 2:
        store(sums + 2 * step, s2)
    if vectors > 3:
        store(sums + 3 * step, s3)
    if vectors > 4:
        store(sums + 4 * step, s4)


@inline
def _mark_active(gradient: Array, output: Array, words: Array, bias: Array, first: int, rows: int) -> None:
    """Each word is kept as two halves, which are as wide as the floats that they are made from."""
    words[:] = 0
    for row in range(rows):
        half, bit = words[row >> 5], np.uint32(1 << (row & 31))
        outs, gradients = output[first + row], gradient[first + row]
        for column in range(len(half)):
            half[column] |= bit if outs[column] > 0 else np.uint32(0)
        for column in range(len(bias)):
            value = gradients[column]
            bias[column] += value if outs[column] > 0 else np.float32(0)


@kernel
def _add_rows(
    x: Array,
    gradient: Array,
    output: Array,
    packed: Array,
    words: Array,
    sums: Array,
    bias: Array,
    start: int,
    stop: int,
) -> None:
    inputs, outputs = x.shape[1], gradient.shape[1]
    x_at, gradient_at, output_at = np.int64(x.ctypes.data), np.int64(gradient.ctypes.data), np.int64(output.ctypes.data)
    packed_at, sums_at = np.int64(packed.ctypes.data), np.int64(sums.ctypes.data)
    vectors = (inputs + LANES - 1) // LANES
    slabs = (vectors + _SLAB - 1) // _SLAB
    lines = (4 * _TILE // CACHE_LINE + slabs - 1) // slabs  # of the next tile, to ask for at each output
    for tile in range(start, stop, _TILE):
        rows, ahead = min(_TILE, stop - tile), 0
        _mark_active(gradient, output, words, bias, tile, rows)
        for slab in range(slabs):
            first = vectors * slab // slabs
            count = vectors * (slab + 1) // slabs - first
            for row in range(rows):
                for vector in range(count):
                    column = (first + vector) * LANES
                    values = load_first(x_at + 4 * ((tile + row) * inputs + column), inputs - column)
                    store(packed_at + row * _SLAB_BYTES + vector * VECTOR_BYTES, values)
            for column in range(outputs):
                for _ in range(lines):
                    prefetch(gradient_at + 4 * (tile + _TILE) * outputs + min(ahead, 4 * _TILE * outputs))
                    prefetch(output_at + 4 * (tile + _TILE) * outputs + min(ahead, 4 * _TILE * outputs))
                    prefetch(x_at + 4 * (tile + _TILE) * inputs + min(ahead, 4 * _TILE * inputs))
                    ahead += CACHE_LINE
                word = np.uint64(words[0, column]) | np.uint64(words[1, column]) << np.uint64(32)
                factors, target = (
                    gradient_at + 4 * (tile * outputs + column),
                    sums_at + 4 * (column * sums.shape[1] + first * LANES),
                )
                if count == 5:
                    _add_active_rows(word, packed_at, factors, 4 * outputs, target, 5)
                elif count == 4:
                    _add_active_rows(word, packed_at, factors, 4 * outputs, target, 4)
                else:
                    _add_active_rows(word, packed_at, factors, 4 * outputs, target, count)
