"""Scaling input features. It is part of the model, so that prediction scales as training did."""

from dataclasses import replace
from typing import Any, Literal, TypeAlias, get_args, overload

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.remote.holdings import Holdings
from graphmill.sampling import Rows
from graphmill.sampling.rows import Table, feature_table
from graphmill.store import PackedMatrix, SparseMatrix
from graphmill.store.arrays import release_pages
from graphmill.support.errors import InputError, suggest

Scaling: TypeAlias = Literal["none", "rows", "standard"]

_SAMPLE_FLOATS = 1 << 22


def column_moments(table: Table, holdings: Holdings | None = None) -> tuple[Array, Array]:
    """Each column's (centre, spread), from evenly spaced rows. Sparse columns are not centred: that would fill them.

    With `holdings`, each rank gives the rows that it holds, and all get the moments of the whole table.
    """
    if isinstance(table, SparseMatrix):
        squares = np.bincount(table.indices, np.square(table.values, dtype=np.float64), table.width)
        sums = np.stack([squares, np.bincount(table.indices, None, table.width)], dtype=np.float64)
        if holdings:
            holdings.ranks.add_up(sums)
        return np.zeros(table.width), np.sqrt(sums[0] / np.maximum(1, sums[1]))
    spacing = max(1, (holdings.graph.nodes.count if holdings else len(table)) * table.shape[1] // _SAMPLE_FLOATS)
    sample = table[::spacing]
    if holdings and isinstance(table, np.ndarray):  # A partition's table is never packed.
        own = np.flatnonzero(holdings.nodes % spacing == 0)
        nodes, rows = (np.concatenate(holdings.ranks.all_gather(some[own])) for some in (holdings.nodes, table))
        sample = rows[np.argsort(nodes)]
        release_pages(table)
    sample = sample.astype(np.float64)
    return sample.mean(0), sample.std(0)


def feature_moments(holdings: Holdings) -> tuple[Array, Array]:
    if holdings.is_partition:
        return column_moments(holdings.features, holdings)
    return column_moments(feature_table(holdings.graph))


def usable_spread(centre: Array, spread: Array) -> Array:
    """A constant column is only centred: its spread is rounding."""
    return np.where(spread > 1e-7 * np.abs(centre) + 1e-30, spread, 1)


def magnitudes(rows: Array) -> Array:
    """[rows, 1]: what the scaling "rows" divides by."""
    return np.maximum(np.abs(rows).sum(1, keepdims=True), np.float32(1e-30))  # type: ignore[no-any-return]


class Scaler(nn.Module):
    """ "rows" divides each row by the sum of its magnitudes; "standard" gives each column mean 0 and deviation 1."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, scaling: Scaling) -> None:
        super().__init__()
        if scaling not in get_args(Scaling):
            raise InputError(f"{scaling!r} is not a scaling. {suggest(str(scaling), get_args(Scaling))}")
        self.scaling = scaling
        if scaling == "standard":
            self.register_buffer("centre", torch.zeros(width))
            self.register_buffer("spread", torch.ones(width))
        self._last: tuple[Table, int, list[Any], Table] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model does not copy the feature tables."""
        return self.__dict__ | {"_last": None}

    def fit(self, table: Table | Holdings) -> None:
        if self.scaling == "standard":
            centre, spread = feature_moments(table) if isinstance(table, Holdings) else column_moments(table)
            self.centre.copy_(torch.from_numpy(centre))
            self.spread.copy_(torch.from_numpy(usable_spread(centre, spread)))

    def forward(self, x: Tensor | Rows) -> Tensor | Rows:
        if self.scaling == "none":
            return x
        if isinstance(x, Rows):
            if x.gathered is None:
                return x.of_table(self._scaled_table(x.table))
            x = x.gathered
        if self.scaling == "rows":
            return x / x.abs().sum(1, keepdim=True).clamp(min=1e-30)
        return (x - self.centre.to(x.device)) / self.spread.to(x.device)

    @overload
    def scale(self, table: SparseMatrix) -> SparseMatrix: ...
    @overload
    def scale(self, table: Array) -> Array: ...
    @overload
    def scale(self, table: PackedMatrix) -> PackedMatrix: ...
    def scale(self, table: Table) -> Table:
        """A scaled copy of a table, or of some of its rows. Of a packed table, a view."""
        if self.scaling == "none":
            return table
        if isinstance(table, SparseMatrix):
            if self.scaling == "standard":
                return replace(table, values=table.values / self.spread.cpu().float().numpy()[table.indices])
            rows = np.repeat(np.arange(len(table)), np.diff(table.offsets))
            sums = np.bincount(rows, np.abs(table.values), len(table)).astype(np.float32)
            return replace(table, values=np.asarray(table.values / sums.clip(1e-30)[rows], np.float32))
        if isinstance(table, PackedMatrix):
            if self.scaling == "rows":
                return table.with_unit_rows()
            return table.standardised(self.centre.cpu().float().numpy(), self.spread.cpu().float().numpy())
        if self.scaling == "rows":
            return table / magnitudes(table)
        centred: Array = table - self.centre.cpu().float().numpy()
        centred /= self.spread.cpu().float().numpy()
        return centred

    def _scaled_table(self, table: Table) -> Table:
        """Scaled once and kept, so that batches still aggregate straight from a table."""
        version = self.spread._version if self.scaling == "standard" else 0  # It moves when weights are loaded.
        last = self._last if self._last and self._last[0] is table else None
        if last is None or last[1] != version:
            # A resume loads the same moments again, and a new table would be a second copy on the GPU.
            moments = [buffer.tolist() for buffer in self.buffers()]
            last = self._last = table, version, moments, last[3] if last and last[2] == moments else self.scale(table)
        return last[3]
