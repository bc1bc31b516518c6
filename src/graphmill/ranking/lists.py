"""Some candidates for each query: those that a filter leaves out, or the right answers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array


@dataclass(frozen=True, eq=False)
class CandidateLists:
    """Query i has `ids[starts[i]:stops[i]]`, in ascending order. All are int64. Queries may share a list."""

    starts: Array
    stops: Array
    ids: Array

    @classmethod
    def of(cls, queries: Array, ids: Array, count: int) -> CandidateLists:
        """For `count` queries, from pairs in any order and with repeats. Ids are below 2^32."""
        keys = np.unique(queries.astype(np.int64) << 32 | ids)
        offsets = np.searchsorted(keys >> 32, np.arange(count + 1))
        return cls(offsets[:-1], offsets[1:], keys & 0xFFFFFFFF)

    @classmethod
    def one_each(cls, ids: Array) -> CandidateLists:
        offsets = np.arange(len(ids) + 1)
        return cls(offsets[:-1], offsets[1:], ids.astype(np.int64))

    @classmethod
    def empty(cls, count: int) -> CandidateLists:
        zeros = np.zeros(count, np.int64)
        return cls(zeros, zeros, zeros[:0])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, queries: slice | Array) -> CandidateLists:
        return CandidateLists(self.starts[queries], self.stops[queries], self.ids)

    def __or__(self, other: CandidateLists) -> CandidateLists:
        queries, ids = map(np.concatenate, zip(self.pairs(), other.pairs(), strict=True))
        return CandidateLists.of(queries, ids, len(self))

    @property
    def sizes(self) -> Array:
        return np.asarray(self.stops - self.starts)

    def pairs(self) -> tuple[Array, Array]:
        """(queries, ids), in the order of the lists."""
        sizes = self.sizes
        queries = np.repeat(np.arange(len(self)), sizes)
        return queries, self.ids[np.arange(len(queries)) + (self.stops - np.cumsum(sizes))[queries]]

    def contain(self, ids: Array) -> Array:
        """Whether query i has ids[i], which may be a row of ids."""
        low, high = (np.broadcast_to(ends, ids.T.shape).T.flatten() for ends in (self.starts, self.stops))
        wanted, found = ids.ravel(), np.zeros(ids.size, bool)
        searching = np.flatnonzero(low < high)
        while len(searching):  # A bisection of each list, all at once.
            middle = (low[searching] + high[searching]) // 2
            excess = self.ids[middle] - wanted[searching]
            found[searching] = excess == 0
            low[searching] = np.where(excess <= 0, middle + 1, low[searching])
            high[searching] = np.where(excess >= 0, middle, high[searching])
            searching = searching[low[searching] < high[searching]]
        return found.reshape(ids.shape)


def different(numbers: Array) -> Array:
    """`np.unique`, by sorting, which is several times as fast as its table and lets other threads run."""
    ascending = np.sort(numbers, axis=None)
    return np.concatenate([ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]]])
