"""Sparse matrices whose rows lie with several ranks. Each has all the rows, and those of the others are empty.

All of it is collective, and gives what one process would, bit for bit.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import scipy.sparse

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, top_products
from graphmill.runtime.ranks import Ranks
from graphmill.sources.histories import offsets_of
from graphmill.sources.sharding import Listing, routed, summed

_PIECE_ENTRIES = 1 << 22  # of a product's left side and of its result, that a rank is sent at a time


def spread(own: Csr, rows: Array, count: int) -> Csr:
    """With its rows at those ascending places among `count`."""
    (sizes := np.zeros(count, np.int64))[rows] = own.sizes
    return Csr(offsets_of(sizes), own.columns, own.values)


def entries_of(matrix: Csr, ranks: Ranks) -> tuple[Array, Listing]:
    """The whole matrix's offsets, and where this rank's entries stand among those of all."""
    offsets = summed(ranks, matrix.offsets)
    return offsets, Listing(ranks, int(offsets[-1]), offsets[:-1], matrix.offsets)


def all_rows(matrix: Csr, ranks: Ranks) -> Csr:
    if ranks.size == 1:
        return matrix
    offsets, entries = entries_of(matrix, ranks)
    assert entries.positions is not None
    return Csr(offsets, *(entries.joined(entries.positions, own, entries.count) for own in matrix[1:]))


def summed_rows(matrix: scipy.sparse.sparray, ranks: Ranks) -> scipy.sparse.csr_array:
    """The sum of the ranks' matrices, of which each gets some rows."""
    if ranks.size == 1:
        return matrix.tocsr()
    own = matrix.tocoo()
    rows, columns, values = routed(
        ranks, lambda piece: own.row[piece] % ranks.size, [_int32(own.row), _int32(own.col), own.data]
    )
    return scipy.sparse.csr_array((values, (rows, columns)), matrix.shape)


def strongest_products(left: Csr, right: Csr, k: int, scale: Array, exclude: Csr | None, ranks: Ranks) -> Csr:
    """`top_products`, whole on every rank as `exclude` is.

    Each takes some of the columns of `right`, and the rows of `left` pass by it in pieces. So an entry travels once,
    where fetching the rows that each needs would send a hub's again and again.
    """
    if ranks.size == 1 or not left.count:
        return top_products(left, right, k, scale, exclude)
    right, work = _dealt(right, right.columns, ranks), np.cumsum(summed(ranks, left.sizes) + k)
    cuts, found = np.flatnonzero(np.diff(work // _PIECE_ENTRIES, prepend=-1)), []
    for some in (np.arange(*ends) for ends in pairwise([*cuts, left.count])):
        own = top_products(all_rows(left.take(some), ranks), right, k, scale, exclude and exclude.take(some))
        lists, rows = _dealt(own, own.rows(), ranks), np.arange(ranks.rank, len(some), ranks.size)
        best = top_products(Csr.of(np.ones_like(rows), rows, np.ones(len(rows))), lists, k, np.ones_like(scale))
        found.append(all_rows(spread(best, rows, len(some)), ranks))
    return Csr.stacked(found)


def _dealt(matrix: Csr, numbers: Array, ranks: Ranks) -> Csr:
    """Each entry goes to the rank whose turn its number is."""
    entries = [_int32(matrix.rows()), matrix.columns, matrix.values]
    rows, columns, values = routed(ranks, lambda piece: (numbers[piece] % ranks.size).astype(np.uint16), entries)
    order = np.argsort(rows, kind="stable")
    return Csr.of(np.bincount(rows, minlength=matrix.count), columns[order], values[order])


def _int32(numbers: Array) -> Array:
    return numbers.astype(np.int32, copy=False)
