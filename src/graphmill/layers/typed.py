"""Layers for graphs with node and edge types. They take and give a dict by node type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import base, common, ops
from graphmill.layers.common import Aggregation, Normaliser
from graphmill.layers.compiling import as_operator
from graphmill.layers.pooling import PooledColumns, side_by_side
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.checks import end_types
from graphmill.sampling.neighborhoods import Hop
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges

Schema: TypeAlias = Graph | Mapping[str, tuple[str, str]]  # A graph, or each edge type's (source type, target type).
Input: TypeAlias = Tensor | Csr | Array
_Term: TypeAlias = tuple[Tensor | Array, Tensor | None]  # Rows, and the weight that they still need.


class TypedLayer(common.FusedLayer, ABC):
    """out[t] = activation(x[t] @ weight_self[t] + sum((A[r] @ x[source of r]) @ weight[r] for r into t) + bias[t])

    Each node type's own rows and its edge types' pooled rows are written side by side, and multiplied in one product.
    Parameters are listed in the order of `node_types` and `edge_types`, which are sorted. The options are those of
    `GraphLayer`.
    """

    aggregation: Aggregation = "mean"
    edge_weight: str | None = None

    def __init__(self, graph: Schema, in_features: int | Mapping[str, int], out_features: int, **options: Any) -> None:
        super().__init__(**options)
        ends = {n: end_types(graph, e) for n, e in graph.edge_sets.items()} if isinstance(graph, Graph) else graph
        self.edge_types = {name: (ends[name][0], ends[name][1]) for name in sorted(ends)}
        kinds = {kind for pair in ends.values() for kind in pair} | set(
            graph.node_sets if isinstance(graph, Graph) else ()
        )
        widths = in_features if isinstance(in_features, Mapping) else dict.fromkeys(kinds, in_features)
        if missing := sorted(kinds - set(widths)):
            raise InputError(f"in_features has no width for {', '.join(missing)}. Give one for every node type.")
        self.node_types, self.in_features, self.out_features = sorted(widths), dict(widths), out_features
        for width in widths.values():
            self._check_widths(width, out_features)
        self.weight_self = nn.ParameterList(glorot(widths[kind], out_features) for kind in self.node_types)
        self.bias = nn.ParameterList(torch.zeros(out_features) for _ in self.node_types if self._has_bias)
        self.normalisers = nn.ModuleList(
            Normaliser(self._norm, out_features) for _ in self.node_types if self._norm is not None
        )

    @abstractmethod
    def relation_weight(self, edge_type: str) -> Tensor:
        """[the source type's in_features, out_features]"""

    @as_operator
    def forward(self, block: Block, x: Mapping[str, Tensor | Rows]) -> dict[str, Tensor]:
        """From each type's input rows to its output rows, of which there may be none."""
        hop, dropout = block.hop, self.input_dropout if self.training else 0
        self._check(hop, x)
        active = [hoods for hoods in hop.relations.values() if len(hoods.neighbors)]
        read = {hoods.source_type for hoods in active} | {kind for kind, nodes in hop.targets.items() if len(nodes)}
        dense = self.aggregation == "max"
        inputs = {
            kind: common.layer_inputs(self, x[kind], hop.numberings[kind], weight, dropout, dense=dense)
            for kind, weight in zip(self.node_types, self.weight_self, strict=True)
            if kind in read
        }
        out = {}
        for kind, targets in hop.targets.items():
            into = [hoods for hoods in active if hoods.target_type == kind]
            empty = self.weight_self[0].new_zeros(0, self.out_features)
            out[kind] = self._for_type(hop, kind, into, x, inputs) if len(targets) else empty
        return out

    @property
    def _narrow(self) -> bool:
        """Which edge types share a product depends on the batch, and they would share a scale."""
        return self._is_narrow(one_order=False)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, activation={self.activation}, dropout={self.dropout}"

    def _for_type(
        self, hop: Hop, kind: str, into: list[Neighborhoods], x: Mapping[str, Tensor | Rows], inputs: dict[str, Input]
    ) -> Tensor:
        targets, own, weight = hop.targets[kind], inputs[kind], self.weight_self[self.node_types.index(kind)]
        terms: list[_Term] = [
            (ops.aggregate(common.leading_rows(own, len(targets)), weight), None)
            if isinstance(own, Csr)
            else (own, weight),
            *(self._messages(hoods, x[hoods.source_type], inputs[hoods.source_type]) for hoods in into),
        ]
        skipped = dense_input(x[kind], weight) if self.residual else None
        if not hop.numberings[kind].whole or self.training or torch.is_grad_enabled() or not ops.has_kernels(weight):
            return self._combine(kind, targets, into, terms, skipped)
        out = buffers.empty((len(targets), self.out_features))
        tables: list[_Term] = [(_table(rows), weight) for rows, weight in terms]
        skipped_table = None if skipped is None else _table(skipped)

        @torch.no_grad()
        def fill(start: int, stop: int) -> None:
            parts = [Neighborhoods.of_range(hop.graph, start, stop, hoods.edge_type) for hoods in into]
            out[start:stop] = self._combine(kind, targets[start:stop], parts, tables, skipped_table).numpy()

        parallel_ranges(fill, len(targets), base.CHUNK_ROWS)
        return torch.from_numpy(out)

    def _messages(self, hoods: Neighborhoods, x: Tensor | Rows, inputs: Input) -> _Term:
        weight = self.relation_weight(hoods.edge_type)
        if isinstance(inputs, Csr):
            return ops.aggregate(inputs, weight), None
        if self.aggregation != "max" and common.projecting_first_pays(hoods, *weight.shape):
            return ops.linear(
                inputs if isinstance(inputs, Tensor) else dense_input(x, weight), [weight], narrow=self._narrow
            ), None
        return inputs, weight

    def _combine(
        self, kind: str, targets: Array, into: list[Neighborhoods], terms: list[_Term], skipped: Tensor | Array | None
    ) -> Tensor:
        """An array among `terms` has a row for each node, and a tensor one for each input row of the block."""
        parts, at = [PooledColumns(terms[0][0], targets)], self.node_types.index(kind)
        for hoods, (rows, _) in zip(into, terms[1:], strict=True):
            column = self.edge_weight if self.edge_weight in hoods.edges.columns else None
            matrix = common.pooling_matrix(hoods, isinstance(rows, np.ndarray), self.aggregation, column)
            parts.append(PooledColumns(rows, matrix, self.aggregation == "max"))
        activation = ops.draw_activation(self.activation == "relu", self.dropout if self.training else 0, targets)
        fused, bias = Activation() if self.normalisers else activation, self.bias[at] if self.bias else None
        waiting = [part for part, (_, weight) in zip(parts, terms, strict=True) if weight is not None]
        weights = [weight for _, weight in terms if weight is not None]
        if len(waiting) == len(parts):
            z = ops.linear(side_by_side(parts), weights, bias, fused, self._narrow)
        else:
            addends = [side_by_side([part]) for part, (_, weight) in zip(parts, terms, strict=True) if weight is None]
            z = ops.linear(side_by_side(waiting), weights, narrow=self._narrow) if waiting else addends.pop()
            for addend in addends[1:]:
                z = ops.activate(z, None, Activation(), addend)
            z = ops.activate(z, bias, fused, addends[0] if addends else None)
        z = cast(Tensor, self.normalisers[at](z, activation)) if self.normalisers else z
        return (
            z
            if skipped is None
            else ops.activate(z, None, Activation(), side_by_side([PooledColumns(skipped, targets)]))
        )

    def _check(self, hop: Hop, x: Mapping[str, Tensor | Rows]) -> None:
        name = self._get_name()
        if not isinstance(x, Mapping):
            raise InputError(f"{name} takes a dict of rows by node type. Fetch them with fetch_by_type.")
        for kind, numbering in hop.numberings.items():
            if kind not in self.in_features:
                raise InputError(f"{name} was made without the node type {kind!r}. Make it from this graph.")
            if kind not in x and len(numbering.sources):
                raise InputError(f"{name} got no rows for {kind!r}. Give features, or learned rows, for every type.")
        for edge_type, hoods in hop.relations.items():
            if self.edge_types.get(edge_type) != (hoods.source_type, hoods.target_type):
                raise InputError(f"{name} was made without the edge type {edge_type!r}. Make it from this graph.")
        if self.edge_weight is not None and not any(
            self.edge_weight in h.edges.columns for h in hop.relations.values()
        ):
            raise InputError(f"{hop.graph.name}: has no edge column {self.edge_weight!r}, which {name} weighs by.")


class TypedSAGEConv(TypedLayer):
    """GraphSAGE with weights of their own for each node type and edge type. For a node v of type t:

        out[v] = x[v] @ weight_self[t] + mean(pooled(r, v) @ weight[r] for each edge type r into t) + bias[t]

    `pooled` is the mean, sum or max of v's neighbours by r, as in `SAGEConv`, and zero where there are none. Edge types
    that lack the column `edge_weight` are unweighted.
    """

    def __init__(
        self,
        graph: Schema,
        in_features: int | Mapping[str, int],
        out_features: int,
        *,
        aggregation: Aggregation = "mean",
        edge_weight: str | None = None,
        **options: Any,
    ) -> None:
        common.check_aggregation(aggregation, edge_weight)
        super().__init__(graph, in_features, out_features, **options)
        self.aggregation, self.edge_weight = aggregation, edge_weight
        self.weight = nn.ParameterList(glorot(self.in_features[s], out_features) for s, _ in self.edge_types.values())

    def relation_weight(self, edge_type: str) -> Tensor:
        alongside = sum(target == self.edge_types[edge_type][1] for _, target in self.edge_types.values())
        return cast(Tensor, self.weight[list(self.edge_types).index(edge_type)] / alongside)


class RGCNConv(TypedLayer):
    """The relational graph convolution (Schlichtkrull et al., 2018). For a node v of type t:

        out[v] = x[v] @ weight_self[t] + sum(mean(x[u] for u in neighbours of v by r) @ W[r] for each r) + bias[t]

    W[r] is `weight[r]`. With `bases`, it is `sum(mixture[r, b] * weight[i][b] for b in range(bases))`, where the edge
    types whose sources are equally wide share one `weight[i]`.
    """

    def __init__(
        self,
        graph: Schema,
        in_features: int | Mapping[str, int],
        out_features: int,
        *,
        bases: int | None = None,
        **options: Any,
    ) -> None:
        if bases is not None and bases < 1:
            raise InputError(f"bases={bases} cannot be used. Give at least 1, or None for a weight for each edge type.")
        super().__init__(graph, in_features, out_features, **options)
        widths = [self.in_features[source] for source, _ in self.edge_types.values()]
        self._widths = sorted(set(widths))
        if bases is None:
            self.weight, self.mixture = nn.ParameterList(glorot(width, out_features) for width in widths), None
        else:
            stacks = (torch.stack([glorot(width, out_features) for _ in range(bases)]) for width in self._widths)
            self.weight = nn.ParameterList(stacks)
            self.mixture = nn.Parameter(torch.randn(len(widths), bases) / bases**0.5)

    def relation_weight(self, edge_type: str) -> Tensor:
        at = list(self.edge_types).index(edge_type)
        if self.mixture is None:
            return cast(Tensor, self.weight[at])
        bases = self.weight[self._widths.index(self.in_features[self.edge_types[edge_type][0]])]
        return ops.linear(self.mixture[at : at + 1], [bases.flatten(1)]).view(bases.shape[1:])


def glorot(inputs: int, outputs: int) -> Tensor:
    return nn.init.xavier_uniform_(torch.empty(inputs, outputs))


def dense_input(x: Tensor | Rows, like: Tensor) -> Tensor:
    return x.tensor().to(like) if isinstance(x, Rows) else x


def _table(rows: Tensor | Array) -> Array:
    return rows.detach().contiguous().numpy() if isinstance(rows, Tensor) else rows
