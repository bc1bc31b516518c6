"""What the kernels read rows from, and sparse matrices over such rows. It needs no Triton."""

from typing import NamedTuple

from torch import Tensor


class PlacedTable(NamedTuple):
    """`rows` may lie in pinned host memory. Then `cache[slots[i]]` is a copy of row i, unless that slot is -1."""

    rows: Tensor
    cache: Tensor | None = None
    slots: Tensor | None = None


class Matrix(NamedTuple):
    """Row i has the columns `indices[starts[i]:stops[i]]`. Starts ascend, and an entry of no row is -1."""

    starts: Tensor
    stops: Tensor
    indices: Tensor
    weights: Tensor | None = None  # None for a mean
    own_weights: Tensor | None = None  # [rows]: of each row's own column, besides its entries
