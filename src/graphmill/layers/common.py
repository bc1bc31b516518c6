"""What layers of one type and typed layers share: their options, the forms of their input, and their matrices."""

from typing import Literal, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphmill.kernels import gpu
from graphmill.kernels.cpu.activation import Activation, drop_entries
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops, row_ops
from graphmill.runtime.modes import CPU_PRECISIONS, FULL, NARROW, Precision
from graphmill.sampling import Neighborhoods, Rows
from graphmill.sampling.edge_columns import edge_weights, row_sums
from graphmill.sampling.neighborhoods import Numbering
from graphmill.sampling.rows import sparse_rows
from graphmill.sampling.tracing import HasHandle
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError

Aggregation: TypeAlias = Literal["mean", "sum", "max"]
Norm: TypeAlias = Literal["layer", "batch"]
READ_COST = 32  # Adding a float from a random row takes about as long as this many multiplications in a product.


def check_options(in_features: int, out_features: int, activation: str | None, *dropouts: float) -> None:
    if min(in_features, out_features) < 1:
        raise InputError(f"a layer of {in_features} to {out_features} features cannot be made. Give at least 1.")
    if activation not in ("relu", None):
        raise InputError(f"activation={activation!r} is not fused. Give 'relu', or apply it to the layer's output.")
    if not all(0 <= dropout < 1 for dropout in dropouts):
        raise InputError("a dropout is a share of at least 0 and below 1.")


class FusedLayer(HasHandle, nn.Module):
    """Every layer's options. `activation` and `dropout` are among them so that they run in the product's kernel."""

    def __init__(
        self,
        *,
        bias: bool = True,
        activation: Literal["relu"] | None = None,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        norm: Norm | None = None,
        residual: bool = False,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        self.precision = checked_precision(precision)
        self.activation, self.dropout, self.input_dropout, self.residual = activation, dropout, input_dropout, residual
        self._has_bias, self._norm = bias, norm

    def _is_narrow(self, one_order: bool = True) -> bool:
        """Whether a product takes 16-bit integers. Where it is the batch that decides between multiplying first and
        aggregating first, and not `one_order`, their rounding would make an answer depend on the batch."""
        return self.precision == NARROW and (self.training or one_order)

    def _check_widths(self, in_features: int, out_features: int) -> None:
        check_options(in_features, out_features, self.activation, self.dropout, self.input_dropout)
        if self.residual and in_features != out_features:
            raise InputError(f"a residual connection cannot join {in_features} to {out_features} features. Match them.")


def checked_precision(precision: Precision | None) -> Precision:
    if precision not in (None, *CPU_PRECISIONS):
        raise InputError(f"precision={precision!r} is not known. Give {NARROW!r} or {FULL!r}.")
    return precision or (NARROW if NARROW_PAYS else FULL)


def set_precision(module: nn.Module, precision: Precision) -> None:
    """Have every graph layer in `module` multiply as "int16" or as "fp32" on the CPU."""
    precision = checked_precision(precision)
    for layer in module.modules():
        if isinstance(layer, FusedLayer):
            layer.precision = precision


def check_aggregation(aggregation: str, edge_weight: str | None) -> None:
    if aggregation not in ("mean", "sum", "max"):
        raise InputError(f"aggregation={aggregation!r} is not known. Give 'mean', 'sum' or 'max'.")
    if edge_weight is not None and not isinstance(edge_weight, str):
        raise InputError("edge_weight is the name of an edge column. Put the weights into `graph.edges.columns`.")
    if aggregation == "max" and edge_weight is not None:
        raise InputError("the maximum takes no edge weights. Give aggregation='mean' or 'sum'.")


def check_shape(layer: nn.Module, shape: tuple[int, ...], rows: int, width: int) -> None:
    if tuple(shape) != (rows, width):
        raise InputError(
            f"{layer._get_name()} got rows of shape {tuple(shape)}, and its block and width need "
            f"{rows, width}. Give each layer its own block, in order, and match the widths."
        )


def layer_inputs(
    layer: nn.Module,
    x: Tensor | Rows | Csr,
    numbering: Numbering,
    weight: Tensor,
    dropout: float,
    *,
    dense: bool = False,
) -> Tensor | Csr | Array:
    """x after input dropout: the block's dense rows, its sparse rows (unless `dense`), or the whole graph's table."""
    graph, width = numbering.graph, len(weight)
    has_kernels = weight.dtype == torch.float32 and (weight.is_cpu or gpu.takes(weight))
    if isinstance(x, Rows) and x.stands_for(numbering) and has_kernels:
        check_shape(layer, x.table.shape, graph.node_sets[numbering.node_type].count, width)
        if isinstance(x.table, SparseMatrix):
            x = x if dense else sparse_rows(graph, x.table, numbering.sources)
        elif weight.is_cpu and not dropout and isinstance(x.table, np.ndarray):
            return x.table
    if isinstance(x, Csr):
        mask = ops.draw_activation(False, dropout, numbering.sources)
        return x._replace(weights=drop_entries(*x, mask)) if dropout else x  # type: ignore[arg-type]
    x = x.tensor().to(weight) if isinstance(x, Rows) else x
    check_shape(layer, x.shape, len(numbering.sources), width)
    return ops.activate(x, None, ops.draw_activation(False, dropout, numbering.sources)) if dropout else x


def leading_rows(x: Csr, count: int) -> Csr:
    return Csr(x.offsets[: count + 1], *(part[: x.offsets[count]] for part in x[1:]))  # type: ignore[index]


def unseen_rows(hoods: Neighborhoods) -> int:
    """At most how many input rows are not targets, without numbering them."""
    own = len(hoods.targets) if hoods.source_type == hoods.target_type else 0
    return min(len(hoods.neighbors), max(0, hoods.graph.node_sets[hoods.source_type].count - own))


def projecting_first_pays(hoods: Neighborhoods, in_features: int, out_features: int) -> bool:
    """Multiplying first works on more rows, but aggregates narrower ones."""
    saved = READ_COST * len(hoods.neighbors) * (in_features - out_features)
    return saved > unseen_rows(hoods) * in_features * (out_features + READ_COST)


def pooling_matrix(hoods: Neighborhoods, by_node: bool, aggregation: Aggregation, edge_weight: str | None) -> Csr:
    """A sum over a sample is scaled up to the edges that it was drawn from, so that it is unbiased."""
    matrix = Csr(hoods.offsets, hoods.neighbors if by_node else hoods.positions)
    if aggregation != "sum" and edge_weight is None:
        return matrix
    counts = np.diff(hoods.offsets)
    weights = None if edge_weight is None else edge_weights(hoods.graph, hoods.edge_type, edge_weight)[hoods.edge_ids]
    if aggregation == "sum":
        factors = hoods.available / counts.clip(1)
    else:
        sums = row_sums(hoods.offsets, np.asarray(weights))
        factors = 1 / np.where(sums > 1e-37, sums, np.inf)
    by_edge = np.repeat(factors.astype(np.float32), counts)
    return matrix._replace(weights=by_edge if weights is None else np.multiply(by_edge, weights, out=by_edge))


class Normaliser(nn.Module):
    """A layer norm or a batch norm, and the activation that follows it."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, kind: Norm, width: int) -> None:
        super().__init__()
        if kind not in ("layer", "batch"):
            raise InputError(f"norm={kind!r} is not known. Give 'layer', 'batch' or None.")
        self.kind, self.weight, self.bias = kind, nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        if kind == "batch":
            self.register_buffer("running_mean", torch.zeros(width))
            self.register_buffer("running_var", torch.ones(width))

    def reset_parameters(self) -> None:
        self.load_state_dict(Normaliser(self.kind, len(self.weight)).state_dict())

    def forward(self, z: Tensor, activation: Activation) -> Tensor:
        if z.element_size() < self.weight.element_size():  # A GPU's products may be narrower than the weights.
            return self.forward(z.to(self.weight.dtype), activation).to(z.dtype)
        if self.kind == "layer":
            return ops.activate(row_ops.layer_norm(z, self.weight), self.bias, activation)
        running = self.running_mean, self.running_var
        if self.training and len(z) > 1:  # One row has no variance, so it is normalised as in evaluation.
            return ops.activate(row_ops.batch_norm(z, self.weight, *running), self.bias, activation)
        return ops.activate(F.batch_norm(z, *running, self.weight, self.bias), None, activation)

    def extra_repr(self) -> str:
        return self.kind
