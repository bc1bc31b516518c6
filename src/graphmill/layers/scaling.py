"""Scaling input features. It is part of the model, so that prediction scales as training did."""

from dataclasses import replace
from typing import Any, Literal, TypeAlias, get_args, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Rows
from graphmill.sampling.rows import Placed, Table
from graphmill.sampling.tracing import untraced
from graphmill.sources.features import FeatureTable, LocalFeatures
from graphmill.store import PackedMatrix, SparseMatrix
from graphmill.support.errors import InputError, suggest

Scaling: TypeAlias = Literal["none", "rows", "standard"]


def magnitudes(rows: Array) -> Array:
    """[rows, 1]: what the scaling "rows" divides by."""
    return np.maximum(np.abs(rows).sum(1, keepdims=True), np.float32(1e-30))  # type: ignore[no-any-return]


class Scaler(nn.Module):
    """ "rows" divides each row by the sum of its magnitudes; "standard" gives each column mean 0 and deviation 1,
    and clips values that lie far outside those that it was fitted on."""

    centre: Tensor
    spread: Tensor
    limits: Tensor  # [2, width], of the standardised values

    def __init__(self, width: int, scaling: Scaling) -> None:
        super().__init__()
        if scaling not in get_args(Scaling):
            raise InputError(f"{scaling!r} is not a scaling. {suggest(str(scaling), get_args(Scaling))}")
        self.scaling = scaling
        if scaling == "standard":
            self.register_buffer("centre", torch.zeros(width))
            self.register_buffer("spread", torch.ones(width))
            self.register_buffer("limits", _no_limits(width))
        self._last: tuple[Table, int, list[Any], Table] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model does not copy the feature tables."""
        return self.__dict__ | {"_last": None}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.scaling == "standard":  # A model that was saved without limits has none.
            state.setdefault(f"{prefix}limits", _no_limits(len(self.spread)))
        super()._load_from_state_dict(state, prefix, *rest)

    def fit(self, table: Table | FeatureTable, rows: ArrayLike | None = None) -> None:
        """On `rows` alone, if they are given: those that training may see."""
        if self.scaling == "standard":
            features = LocalFeatures(table) if isinstance(table, np.ndarray | SparseMatrix | PackedMatrix) else table
            low, high, centre, spread = features.moments(None if rows is None else np.sort(np.asarray(rows)))
            self.centre.copy_(torch.from_numpy(centre))
            self.spread.copy_(torch.from_numpy(spread))
            self.limits.copy_(torch.from_numpy((np.stack([low, high]) - centre) / spread))

    def forward(self, x: Tensor | Rows) -> Tensor | Rows:
        if self.scaling == "none" or isinstance(x, Placed):  # Those were scaled where they live.
            return x
        if isinstance(x, Rows):
            if x.gathered is None:
                return x.of_table(self.scaled_table(x.table))
            x = x.gathered
        if self.scaling == "rows":
            return x / x.abs().sum(1, keepdim=True).clamp(min=1e-30)
        return ((x - self.centre.to(x.device)) / self.spread.to(x.device)).clamp(*self.limits.to(x.device))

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
        if self.scaling == "rows":
            return _with_unit_rows(table)
        centre, spread, limits = (buffer.cpu().float().numpy() for buffer in (self.centre, self.spread, self.limits))
        if isinstance(table, PackedMatrix):
            return table.standardised(centre, spread, limits)
        with np.errstate(over="ignore"):
            if isinstance(table, SparseMatrix):
                values = table.values / spread[table.indices]
                return replace(table, values=values.clip(*limits[:, table.indices], out=values))
            centred: Array = table - centre
            centred /= spread
        return centred.clip(*limits, out=centred)

    @untraced
    def scaled_table(self, table: Table) -> Table:
        """Scaled once and kept, so that batches still aggregate straight from a table."""
        version = self.spread._version if self.scaling == "standard" else 0  # It moves when weights are loaded.
        last = self._last if self._last and self._last[0] is table else None
        if last is None or last[1] != version:
            # A resume loads the same moments again, and a new table would be a second copy on the GPU.
            moments = [buffer.tolist() for buffer in self.buffers()]
            last = self._last = table, version, moments, last[3] if last and last[2] == moments else self.scale(table)
        return last[3]


def _no_limits(width: int) -> Tensor:
    """Finite, as every saved weight is."""
    return torch.tensor([[-1.0], [1.0]]).repeat(1, width) * torch.finfo(torch.float32).max


def _with_unit_rows(table: Table) -> Table:
    if isinstance(table, SparseMatrix):
        rows = np.repeat(np.arange(len(table)), np.diff(table.offsets))
        sums = np.bincount(rows, np.abs(table.values), len(table)).astype(np.float32)
        return replace(table, values=np.asarray(table.values / sums.clip(1e-30)[rows], np.float32))
    return table.with_unit_rows() if isinstance(table, PackedMatrix) else table / magnitudes(table)
