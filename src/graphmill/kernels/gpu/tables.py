"""What the kernels read rows from, and sparse matrices over such rows. It needs no Triton."""

from typing import NamedTuple

from torch import Tensor

FREE_SLOT = 2**31 - 1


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


class Candidates(NamedTuple):
    """Which of its edges a row draws from, as in `kernels.cpu.neighbors`. A *place* counts edges in order of time."""

    times: Tensor | None = None  # int64 [edges], by place
    order: Tensor | None = None  # int32 [edges]: which of its node's edges stands at each place, if not that one
    limits: Tensor | None = None  # int64 [rows]: each sees the edges whose time is below its own
    excluded: Tensor | None = None  # int64: places, ascending
    names: Tensor | None = None  # int64 [nodes]: what keys a draw, in place of the node's number and its limit
    recent: bool = False  # The latest are taken.


class Sample(NamedTuple):
    """Row i reads `neighbors[starts[i]:stops[i]]`, which stand for `available[i]` edges. The other places are -1."""

    starts: Tensor
    stops: Tensor
    neighbors: Tensor
    available: Tensor
