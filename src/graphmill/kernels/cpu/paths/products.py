"""Sparse products of which only a few entries are wanted: each row's largest, or those of given candidates.

A row is summed alone and in order, so it is the same in any batch and on any number of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.arithmetic import load_part, row_at, total
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import LANES, fma, splat
from graphmill.support.threads import parallel_ranges

_ROWS_A_PIECE = 128
_ID = 0x7FFFFFFF


class Csr(NamedTuple):
    offsets: Array  # int64 [rows + 1]
    columns: Array  # int32 [entries], each at most once in a row
    values: Array  # float32 [entries], or [entries, weights]

    @classmethod
    def of(cls, sizes: Array, columns: Array, values: Array) -> Csr:
        offsets = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=offsets[1:])
        return cls(offsets, np.ascontiguousarray(columns, np.int32), np.ascontiguousarray(values, np.float32))

    @classmethod
    def stacked(cls, parts: list[Csr]) -> Csr:
        return cls.of(*map(np.concatenate, zip(*((one.sizes, *one[1:]) for one in parts), strict=True)))

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Array:
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    def rows(self) -> Array:
        """Of each entry."""
        return np.repeat(np.arange(self.count), self.sizes)

    def places(self) -> Array:
        """Of each entry in its row."""
        return np.asarray(np.arange(len(self.columns)) - np.repeat(self.offsets[:-1], self.sizes))

    def having(self, values: Array) -> Csr:
        return Csr(self.offsets, self.columns, np.ascontiguousarray(values, np.float32))

    def where(self, mask: Array) -> Csr:
        kept = np.flatnonzero(mask)
        return Csr(kept.searchsorted(self.offsets), self.columns[kept], self.values[kept])

    def head(self, most: int) -> Csr:
        """The first entries of each row."""
        return self if self.sizes.max(initial=0) <= most else self.where(self.places() < most)

    def take(self, rows: Array) -> Csr:
        """Row -1 is empty."""
        firsts = self.offsets[rows]
        sizes = np.where(rows < 0, 0, self.offsets[rows + 1] - firsts)
        entries = np.arange(sizes.sum()) + np.repeat(firsts - np.cumsum(sizes) + sizes, sizes)
        return Csr.of(sizes, self.columns[entries], self.values[entries])

    def sums(self, values: Array) -> Array:
        """Of each row, given a value for each entry."""
        return np.bincount(self.rows(), values, self.count)


def _reading(function: Callable[..., None], *arrays: Array) -> Callable[..., None]:
    return partial(function, *map(frozen, arrays))


def top_products(left: Csr, right: Csr, k: int, scale: Array, exclude: Csr | None = None) -> Csr:
    """The `k` largest positive entries in each row of `left @ right * scale`: best first, and then by column.

    `scale` is float32 [columns of right]. `exclude` has, for each row, the columns that may not appear.
    """
    width, grain = len(scale), max(_ROWS_A_PIECE, len(scale) >> 9)  # A piece must pay for its scratch.
    exclude = exclude or Csr.of(np.zeros(left.count, np.int64), left.columns[:0], left.values[:0])
    run, pieces = _reading(_top_products, *left, *right, *exclude[:2], scale), dict[int, Csr]()

    def work(start: int, stop: int) -> None:
        keys, sums = np.zeros((stop - start, min(k, width)), np.int64), np.zeros(width, np.float32)
        scratch = sums, sums.view(np.int32), np.zeros(width, np.uint8), np.empty(width + 1, np.int64)
        run(start, *scratch, keys)
        keys.sort(axis=1)
        found = -keys[keys < 0]
        values = (found >> 32).astype(np.int32).view(np.float32)
        pieces[start] = Csr.of((keys < 0).sum(1), _ID - (found & _ID), values)

    parallel_ranges(work, left.count, grain)
    if len(pieces) == 1:
        return pieces[0]
    return Csr.stacked([pieces[start] for start in sorted(pieces)]) if pieces else exclude


@kernel
def _top_products(
    offsets: Array,
    middles: Array,
    weights: Array,
    right_offsets: Array,
    columns: Array,
    values: Array,
    exclude_offsets: Array,
    excluded: Array,
    scale: Array,
    start: int,
    sums: Array,
    bits: Array,
    seen: Array,
    touched: Array,
    keys: Array,
) -> None:
    """`bits` is a view of `sums`. A key orders as its sum does and then as its column, and is written negated."""
    for at in range(len(keys)):
        row, count = start + at, 0
        for entry in range(offsets[row], offsets[row + 1]):
            weight, middle = weights[entry], middles[entry]
            for place in range(right_offsets[middle], right_offsets[middle + 1]):
                column = np.uint32(columns[place])
                sums[column] += weight * values[place]
                touched[count] = column
                count += 1 - seen[column]  # without a branch, which would be a toss-up
                seen[column] = 1
        for entry in range(exclude_offsets[row], exclude_offsets[row + 1]):
            sums[excluded[entry]] = 0
        found = 0
        for place in range(count):
            column = np.uint32(touched[place])
            sums[column] *= scale[column]
            touched[found] = -(np.int64(bits[column]) << 32 | (_ID - np.int64(column)))
            found += sums[column] > 0
            sums[column], seen[column] = 0, 0
        if found > keys.shape[1]:
            _move_least_forward(touched, found, keys.shape[1])
        for place in range(min(found, keys.shape[1])):
            keys[at, place] = touched[place]


@inline
def _move_least_forward(keys: Array, count: int, k: int) -> None:
    """Quickselect, of different keys."""
    low, high = 0, count
    while low < k < high:
        first, middle, last = keys[low], keys[(low + high) // 2], keys[high - 1]
        pivot, cut = max(min(first, middle), min(max(first, middle), last)), low
        for at in range(low, high):
            key = keys[at]
            keys[at], keys[cut] = keys[cut], key
            cut += key < pivot
        if cut == low:  # The pivot is the least, as of two keys.
            for at in range(low, high):
                if keys[at] == pivot:
                    keys[at], keys[low] = keys[low], pivot
            cut += 1
        if cut <= k:
            low = cut
        else:
            high = cut


class PathSums(NamedTuple):
    sums: Array  # [pairs, weights]
    strongest: Array  # [pairs] the largest term of the first weight's sum
    middles: Array  # [pairs] the node that this term leads through, or -1


def sampled_products(left: Csr, right: Csr | None, width: int, wanted: Csr) -> PathSums:
    """The entries of `left @ right` that `wanted` has, for each of left's weights. None is the identity."""
    pairs = len(wanted.columns)
    out = np.zeros((pairs, left.values.shape[1]), np.float32), np.zeros(pairs, np.float32), np.full(pairs, -1, np.int32)
    matrix = right or Csr.of(left.offsets[:0], left.columns[:0], np.empty(0))
    run = _reading(_sampled_products, *left, *matrix, *wanted[:2])

    def work(start: int, stop: int) -> None:
        scratch = np.zeros(width, np.int32), np.empty(width + 1, np.int64)
        run(right is None, start, stop, *scratch, *out)

    parallel_ranges(work, left.count, max(_ROWS_A_PIECE, width >> 9))
    return PathSums(*out)


@kernel
def _sampled_products(
    offsets: Array,
    middles: Array,
    weights: Array,
    right_offsets: Array,
    columns: Array,
    values: Array,
    wanted_offsets: Array,
    wanted: Array,
    identity: bool,
    start: int,
    stop: int,
    slots: Array,
    hits: Array,
    sums: Array,
    strongest: Array,
    through: Array,
) -> None:
    for row in range(start, stop):
        before = wanted_offsets[row] - 1  # A column's slot counts from 1, and is 0 if it is not wanted.
        for pair in range(before + 1, wanted_offsets[row + 1]):
            slots[wanted[pair]] = pair - before
        for entry in range(offsets[row], offsets[row + 1]):
            middle = middles[entry]
            count = 0
            if identity:
                count = 1 if slots[middle] else 0
            else:
                for place in range(right_offsets[middle], right_offsets[middle + 1]):
                    hits[count] = place
                    count += slots[np.uint32(columns[place])] != 0
            for hit in range(count):
                column, value = middle, np.float32(1)
                if not identity:
                    column, value = columns[hits[hit]], values[hits[hit]]
                pair = before + slots[column]
                for weight in range(weights.shape[1]):
                    sums[pair, weight] += weights[entry, weight] * value
                term = weights[entry, 0] * value
                if term > strongest[pair]:
                    strongest[pair], through[pair] = term, middle
        for pair in range(before + 1, wanted_offsets[row + 1]):
            slots[wanted[pair]] = 0


def weighted_rows(left: Csr, table: Array) -> Array:
    """[rows, weights, width]: `left @ table` for each of left's weights."""
    out = np.zeros((left.count, left.values.shape[1], table.shape[1]), np.float32)
    run = _reading(_weighted_rows, *left, table)
    parallel_ranges(lambda start, stop: run(start, stop, out), left.count, _ROWS_A_PIECE)
    return out


@kernel
def _weighted_rows(
    offsets: Array, middles: Array, weights: Array, table: Array, start: int, stop: int, out: Array
) -> None:
    for row in range(start, stop):
        for entry in range(offsets[row], offsets[row + 1]):
            middle = middles[entry]
            for at in range(weights.shape[1]):
                weight = weights[entry, at]
                if weight != 0:
                    for place in range(table.shape[1]):
                        out[row, at, place] += weight * table[middle, place]


def sampled_dots(vectors: Array, table: Array, wanted: Csr) -> Array:
    """[pairs, vectors]: each of a row's `vectors` [rows, vectors, width] times the table's rows that it wants."""
    out = np.empty((len(wanted.columns), vectors.shape[1]), np.float32)
    rows = np.ascontiguousarray(vectors, np.float32).reshape(-1, table.shape[1])
    run = _reading(_sampled_dots, rows, np.ascontiguousarray(table), *wanted[:2])
    parallel_ranges(lambda start, stop: run(start, stop, out), len(vectors), _ROWS_A_PIECE)
    return out


@kernel
def _sampled_dots(
    vectors: Array, table: Array, offsets: Array, wanted: Array, start: int, stop: int, out: Array
) -> None:
    width = table.shape[1]
    for row in range(start, stop):
        for pair in range(offsets[row], offsets[row + 1]):
            target = row_at(table, wanted[pair])
            for at in range(out.shape[1]):
                vector, sums = row_at(vectors, row * out.shape[1] + at), splat(0)
                for place in range(0, width, LANES):
                    rest = width - place
                    sums = fma(load_part(vector + 4 * place, rest), load_part(target + 4 * place, rest), sums)
                out[pair, at] = total(sums)
