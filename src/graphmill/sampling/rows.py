"""Rows of a node table that have been asked for but not yet copied."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from graphmill.kernels.cpu import sampling as sampling_kernels
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.block import to_tensor
from graphmill.sampling.checks import damaged, in_range
from graphmill.sampling.neighborhoods import Neighborhoods, Numbering
from graphmill.sampling.packed_rows import Picks, read_packed
from graphmill.sampling.read_ahead import Inputs, ReadRequest
from graphmill.sampling.tracing import HasHandle, untraced
from graphmill.store import FEATURES, Column, Graph, PackedMatrix, SparseMatrix
from graphmill.support.errors import InputError, suggest

Table = Array | SparseMatrix | PackedMatrix


def sparse_rows(graph: Graph, table: SparseMatrix, nodes: Array) -> sparse.Csr:
    try:
        offsets = sampling_kernels.sample_offsets(table.offsets, len(table.indices), nodes, sampling_kernels.ALL)
    except IndexError:
        raise damaged(graph, "a node's features lie outside their array") from None
    indices = sampling_kernels.sample(table.offsets, table.indices, nodes, offsets)
    if not in_range(indices, table.width):
        raise damaged(graph, "a feature's index is past the table's width")
    # As integers, so that the kernel that copied the indices serves again.
    values = sampling_kernels.sample(table.offsets, table.values.view(np.int32), nodes, offsets)
    return sparse.Csr(offsets, indices, values.view(np.float32))


def densify(matrix: sparse.Csr, width: int) -> torch.Tensor:
    assert matrix.weights is not None
    return torch.from_numpy(SparseMatrix(matrix.offsets, matrix.indices, matrix.weights, width).dense())


def dense_rows(graph: Graph, table: Table, nodes: Array) -> torch.Tensor:
    if isinstance(table, SparseMatrix):
        return densify(sparse_rows(graph, table, nodes), table.width)
    if isinstance(table, PackedMatrix):
        return torch.from_numpy(read_packed(table, [[nodes]])[0])
    return to_tensor(sparse.gather(table, nodes) if is_feature_table(table) else table[nodes])


def is_feature_table(column: object) -> bool:
    if isinstance(column, np.ndarray):
        return column.ndim == 2 and column.dtype == np.float32 and column.flags.c_contiguous
    return isinstance(column, SparseMatrix | PackedMatrix)


def node_column(graph: Graph, name: str, node_type: str | None = None) -> Column:
    """Users may put columns of their own into a graph, and the kernels trust that each node has a row."""
    nodes = graph.nodes if node_type is None else graph.node_sets[graph.node_type(node_type)]
    if name not in nodes.columns:
        what = node_type if len(graph.node_sets) > 1 else "node"
        raise InputError(f"{graph.name}: has no {what} column {name!r}. {suggest(name, nodes.columns)}")
    column = nodes.columns[name]
    if len(column) != nodes.count:
        raise InputError(
            f"{graph.name}: column {name!r} has {len(column):,} rows for {nodes.count:,} nodes. Give one each."
        )
    return column


def feature_table(graph: Graph) -> Table:
    table = node_column(graph, FEATURES) if FEATURES in graph.columns else None
    if not is_feature_table(table) or not table.shape[1]:  # type: ignore[union-attr]
        raise InputError(f"{graph.name}: has no node features (float32, in rows). Import it again with --features.")
    return table  # type: ignore[return-value]


class PlacedRows(NamedTuple):
    """A block's input rows, where they lie in a table that is not the whole graph's."""

    table: Array
    places: Array  # [num_src]


class PlacedMatrix(NamedTuple):
    """A layer's aggregation, with the rows of such a table as its columns. The hop then needs no numbering."""

    matrix: sparse.Csr
    table: Array
    own_rows: Array  # of the targets, if the layer reads them


Placed = PlacedRows | PlacedMatrix


class Rows(HasHandle):
    """The input features of a batch. graphmill's layers aggregate them straight from the table.

    Anything else may treat them as the tensor of [num_src, width] that they stand for, which is then gathered once.
    """

    def __init__(self, table: Table, neighborhoods: Inputs, read_request: ReadRequest | None = None) -> None:
        self.table, self.neighborhoods, self.read_request = table, neighborhoods, read_request
        self.gathered: torch.Tensor | None = None  # Once it exists it may have been changed in place, so it counts.

    def stands_for(self, numbering: Numbering) -> bool:
        """Whether a layer whose input rows are those of `numbering` may read them from the table."""
        own = self.neighborhoods
        return self.gathered is None and numbering is (own.numbering if isinstance(own, Neighborhoods) else own)

    @untraced
    def tensor(self) -> torch.Tensor:
        """float32 [num_src, width], gathered on the first call."""
        if self.gathered is None and self.read_request:
            self.gathered = self.packed(None, lambda inputs: [inputs.sources])
        elif self.gathered is None:
            self.gathered = dense_rows(self.neighborhoods.graph, self.table, self.neighborhoods.sources)
        return self.gathered

    def packed(self, asker: Hashable, picks: Callable[[Inputs], Picks]) -> torch.Tensor:
        """Rows and sums of rows of a packed table, side by side. From the disk, `asker` gets later batches' too."""
        assert isinstance(self.table, PackedMatrix)
        if self.read_request:
            return torch.from_numpy(self.read_request.read(self.table, asker, picks))
        return torch.from_numpy(read_packed(self.table, [picks(self.neighborhoods)])[0])

    @untraced
    def of_table(self, table: Table) -> Rows:
        """The same rows of a scaled form of the table."""
        return Rows(table, self.neighborhoods, self.read_request)

    @property
    @untraced
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.table.shape[1]))

    @untraced
    def __len__(self) -> int:
        return len(self.neighborhoods.sources)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("table", "neighborhoods", "read_request", "gathered"):
            super().__setattr__(name, value)
        else:
            setattr(self.tensor(), name, value)

    @classmethod
    @untraced
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_gathered(args), **{name: _gathered(value) for name, value in (kwargs or {}).items()})

    def __repr__(self) -> str:
        return f"<Rows of width {self.table.shape[1]}>"


def _gathered(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_gathered, value))
    return value.tensor() if isinstance(value, Rows) else value


def _forward_operators() -> None:
    """Python looks operators up on the class, where `__getattr__` does not reach."""
    both_sides = ["add", "sub", "mul", "truediv", "matmul", "pow"]
    for name in [*both_sides, "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem"]:
        apply = getattr(operator, name)
        setattr(Rows, f"__{name}__", lambda *args, apply=apply: apply(*_gathered(args)))
        if name in both_sides:
            setattr(Rows, f"__r{name}__", lambda rows, other, apply=apply: apply(other, rows.tensor()))


_forward_operators()
