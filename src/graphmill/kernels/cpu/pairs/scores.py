"""Dot products at a sparse matrix's entries, and the terms of a softmax."""

import numpy as np

from graphmill.kernels.cpu.arithmetic import at_least, exp, largest, load_part, row_at, total
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.simd import LANES, fma, load, splat, store
from graphmill.kernels.cpu.sparse import Csr
from graphmill.support.threads import parallel_ranges

_GRAIN_ROWS = 2048


def entry_products(matrix: Csr, left: Array, right: Array) -> Array:
    """float32 [entries]: left[row] · right[column]. Both are contiguous."""
    out = np.empty(len(matrix.indices), np.float32)
    given = frozen(matrix.offsets), frozen(matrix.indices), frozen(left), frozen(right), out
    parallel_ranges(lambda start, stop: _entry_products(*given, start, stop), matrix.rows, _GRAIN_ROWS)
    return out


@kernel
def _entry_products(
    offsets: Array, indices: Array, left: Array, right: Array, out: Array, start: int, stop: int
) -> None:
    width = left.shape[1]
    for row in range(start, stop):
        own = row_at(left, row)
        for at in range(offsets[row], offsets[row + 1]):
            other, sums = row_at(right, indices[at]), splat(0)
            for column in range(0, width, LANES):
                rest = width - column
                sums = fma(load_part(own + 4 * column, rest), load_part(other + 4 * column, rest), sums)
            out[at] = total(sums)


@kernel
def exponentiate(scores: Array, peaks: Array, sums: Array) -> None:
    """In place, exp(scores - peaks), where `peaks` first rise to their rows' largest. It writes the rows' sums."""
    width = scores.shape[1]
    whole = width - width % LANES
    for row in range(len(scores)):
        address, tops = row_at(scores, row), splat(peaks[row])
        for column in range(0, whole, LANES):
            tops = at_least(load(address + 4 * column), tops)
        peak = largest(tops)
        for column in range(whole, width):
            peak = max(peak, scores[row, column])
        added = splat(0)
        for column in range(0, whole, LANES):
            terms = exp(load(address + 4 * column) - splat(peak))
            store(address + 4 * column, terms)
            added += terms
        peaks[row], sums[row] = peak, total(added)
        for column in range(whole, width):
            scores[row, column] = np.exp(scores[row, column] - peak)
            sums[row] += scores[row, column]
