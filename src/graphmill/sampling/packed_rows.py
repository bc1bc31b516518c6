"""Sums and copies of a packed table's rows, for one batch or for several at once."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.rows.sums import OutputRows, ScatterPlan, multiply_coded, plan_scatter, scatter_add
from graphmill.kernels.cpu.rows.widening import Coding
from graphmill.kernels.cpu.sparse import Csr
from graphmill.store import id_dtype
from graphmill.store.packed import ELEMENTS, PackedMatrix
from graphmill.store.row_file import RowAddresses, RowFile
from graphmill.support.threads import parallel_ranges, thread_count

Picks = Sequence[Csr | Array]
"""What stands side by side in a result: for a matrix its product with the table, and for row numbers those rows."""

_BYTES_AN_ENTRY = 48  # for the block that it comes from, and for putting it in order
_MOST_ENTRIES = 1 << 18  # in a piece, which one thread sorts and delivers


def read_packed(table: PackedMatrix, requests: Sequence[Picks]) -> list[Array]:
    """A float32 result for each request. A table on disk is passed through once for all of them."""
    width, jobs = table.shape[1], []
    allocate = table.file.budget.zeros if table.file else buffers.empty
    results = [allocate((_rows(picks[0]), len(picks) * width)) for picks in requests]
    for picks, result in zip(requests, results, strict=True):
        jobs += [(_matrix(table, one), result[:, at * width : (at + 1) * width]) for at, one in enumerate(picks)]
    if table.file:
        _sweep(table, table.file, jobs)
    else:
        for matrix, out in jobs:
            multiply_coded(matrix, table.values, _coding(table), out)
    return results


def entries_of(picks: Picks) -> int:
    return sum(len(one.indices if isinstance(one, Csr) else one) for one in picks)


def bytes_needed(table: PackedMatrix, picks: Picks) -> int:
    return 4 * _rows(picks[0]) * len(picks) * table.shape[1] + _BYTES_AN_ENTRY * entries_of(picks)


def _sweep(table: PackedMatrix, file: RowFile, jobs: list[tuple[Csr, Array]]) -> None:
    """A sum's terms are added by ascending node, so it does not depend on the cache, the company or the threads."""
    pieces, entries, coding = _pieces(jobs), dict[int, ScatterPlan](), _coding(table)

    def sort(at: int, _: int) -> None:
        entries[at] = plan_scatter(pieces[at], len(table))

    def number(at: int, _: int) -> None:
        sources = entries[at].sources
        sources[:] = wanted.searchsorted(sources)

    def add(arrival: RowAddresses, first: int, last: int) -> None:
        for at in range(first, last):
            scatter_add(entries[at], *arrival, coding)

    if not pieces:
        return
    parallel_ranges(sort, len(pieces), 1)
    wanted = _distinct([piece.sources for piece in entries.values()], len(table))
    parallel_ranges(number, len(pieces), 1)
    with closing(file.sweep(wanted + table.first_row if table.first_row else wanted)) as arrivals:
        for arrival in arrivals:
            parallel_ranges(partial(add, arrival), len(pieces), 1)


def _pieces(jobs: list[tuple[Csr, Array]]) -> list[list[OutputRows]]:
    """Equal shares of all the jobs' entries, and few of them: each costs a call for every slot that is read."""
    ends = np.cumsum([0, *(len(matrix.indices) for matrix, _ in jobs)])
    threads = max(1, min(thread_count(), ends[-1] >> 14))
    cuts = np.linspace(0, ends[-1], 1 + threads * -(-ends[-1] // (threads * _MOST_ENTRIES)))
    pieces: list[list[OutputRows]] = [[] for _ in cuts]
    for (matrix, out), before in zip(jobs, ends, strict=False):
        rows = matrix.offsets.searchsorted((cuts - before).clip(0, len(matrix.indices))).tolist()
        for piece, (start, stop) in zip(pieces, pairwise(rows), strict=False):
            piece += [OutputRows(matrix, out, start, stop)] * (start < stop)
    return [piece for piece in pieces if piece]


def _distinct(lists: list[Array], count: int) -> Array:
    if 16 * sum(map(len, lists)) > count:
        present = np.zeros(count, bool)
        for numbers in lists:
            present[numbers] = True
        return np.flatnonzero(present).astype(lists[0].dtype)
    numbers = np.sort(np.concatenate(lists))
    return np.asarray(numbers[np.append(True, numbers[1:] != numbers[:-1])])


def _rows(picks: Csr | Array) -> int:
    return picks.rows if isinstance(picks, Csr) else len(picks)


def _matrix(table: PackedMatrix, picks: Csr | Array) -> Csr:
    matrix = picks if isinstance(picks, Csr) else Csr(np.arange(len(picks) + 1), picks)
    # One type of index, so that one compiled kernel serves.
    matrix = matrix._replace(indices=matrix.indices.astype(id_dtype(len(table)), copy=False))
    if table.row_factors is None:
        return matrix
    counts = np.diff(matrix.offsets)
    weights = np.repeat((1 / counts.clip(1)).astype(np.float32), counts) if matrix.weights is None else matrix.weights
    return matrix._replace(weights=weights * table.row_factors[matrix.indices])


def _coding(table: PackedMatrix) -> Coding:
    columns = np.tile(np.array([[0], [1], [-np.inf], [np.inf]], np.float32), table.shape[1])
    if table.shift is not None:
        columns[:2] = table.shift, table.step
    if table.limits is not None:
        columns[2:] = table.limits
    return Coding(ELEMENTS.index(table.element), table.values.itemsize, frozen(columns))
