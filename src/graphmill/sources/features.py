"""`FeatureTable`: one node type's features, and what has to be known of all their rows, wherever those lie."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from graphmill.ingest.moments import REACH, Moments, evenly, fit_moments, usable_spread
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.rows import Table
from graphmill.sources.sharding import Listing
from graphmill.store import SparseMatrix
from graphmill.store.arrays import release_pages
from graphmill.store.packed import pieces


class FeatureTable(Protocol):
    """Batches get their rows from the source's `fetch_stage`. The methods are collectives."""

    @property
    def local(self) -> Table:
        """The rows that this process holds: dense, narrow, sparse or on disk."""

    def moments(self, rows: Array | None = None) -> Moments:
        """Of `rows`, which ascend, or else of all. Sparse columns are not centred: that would fill them."""

    def exceeds(self, limit: float) -> bool:
        """Whether any value's magnitude does."""


@dataclass(frozen=True)
class LocalFeatures:
    local: Table

    def moments(self, rows: Array | None = None) -> Moments:
        table = self.local
        rows = np.arange(len(table)) if rows is None else rows
        if isinstance(table, SparseMatrix):
            return _sparse_moments(table, np.isin(np.arange(len(table)), rows), Ranks())
        return fit_moments(table[evenly(rows, table.shape[1])])

    def exceeds(self, limit: float) -> bool:
        table = self.local
        parts = [table.values] if isinstance(table, SparseMatrix) else (rows for _, rows in pieces(table))
        return any(max(rows.max(initial=0), -rows.min(initial=0)) > limit for rows in parts)


@dataclass(frozen=True)
class ShardedFeatures:
    """Each rank has the rows of its own items of `listing`."""

    listing: Listing
    local: Table

    def moments(self, rows: Array | None = None) -> Moments:
        listing, table = self.listing, self.local
        if isinstance(table, SparseMatrix):
            counted = np.full(len(table), rows is None)
            counted[[] if rows is None else listing.find(rows)[1]] = True
            return _sparse_moments(table, counted, listing.ranks)
        assert isinstance(table, np.ndarray)  # A partition's table is never packed.
        every: Any = range(listing.count) if rows is None else rows
        sample = listing.array(table)[np.asarray(evenly(every, table.shape[1]), np.int64)]
        release_pages(table)
        return fit_moments(sample)

    def exceeds(self, limit: float) -> bool:
        return any(self.listing.ranks.all_gather_json(LocalFeatures(self.local).exceeds(limit)))


def _sparse_moments(table: SparseMatrix, counted: Array, ranks: Ranks) -> Moments:
    entries = np.repeat(counted, np.diff(table.offsets))
    indices, values, width = table.indices[entries], np.abs(table.values[entries]), table.width
    squares = np.bincount(indices, np.square(values, dtype=np.float64), width)
    sums = np.stack([squares, np.bincount(indices, None, width)], dtype=np.float64)
    np.maximum.at(largest := np.zeros(width, np.float32), indices, values)
    ranks.all_reduce(sums)
    largest = ranks.all_gather_equal(largest).max(0)
    high, centre = (1 + REACH) * np.where(largest > 0, largest, 1.0), np.zeros(width)
    return Moments(-high, high, centre, usable_spread(centre, np.sqrt(sums[0] / np.maximum(1, sums[1]))))
