"""gcn_ns, gcn_cv and graphsage_cv: neighbour sampling, and the control variates of Chen, Zhu and Song (2018)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.layers.compiling import as_operator
from graphmill.layers.means import HistoryLayer, MeanLayer, NormedSAGELayer
from graphmill.layers.scaling import Scaling
from graphmill.layers.stack import Stack
from graphmill.models.gnn.precompute import neighbor_means
from graphmill.sampling import Block, Rows
from graphmill.sampling.rows import Table, feature_table
from graphmill.store import Graph
from graphmill.store.sharing import LocalGroup, SharedGraph, attached_group
from graphmill.support.errors import InputError


class MeanStack(Stack):
    """Dropout is on each layer's input. For the first layer that is `input_dropout`, which is `dropout` by default."""

    layer_type: type[MeanLayer]
    keeps_narrow_rows = False  # A history is of float32.

    def __init__(
        self,
        in_features: int,
        hidden: int,
        out_features: int,
        *,
        layers: int = 2,
        dropout: float = 0.5,
        input_dropout: float | None = None,
        scaling: Scaling = "none",
        self_loop: bool = False,
    ) -> None:
        first = dropout if input_dropout is None else input_dropout
        super().__init__(
            in_features, hidden, out_features, layers=layers, dropout=dropout, input_dropout=first, scaling=scaling
        )
        for layer in self.layers:
            cast(MeanLayer, layer).self_loop = bool(self_loop)

    def _make_layers(self, widths: Sequence[int], dropout: float, input_dropout: float) -> Iterator[MeanLayer]:
        """ReLU after each hidden layer, but for the last of them, which gives [z | relu(z)]."""
        inputs, count = widths[0], len(widths) - 1
        for at, width in enumerate(widths[1:]):
            layer = self.layer_type(
                inputs, width, relu=at < count - 2, skip=at == count - 2, input_dropout=dropout if at else input_dropout
            )
            inputs = layer.out_features
            yield layer


class SampledGCN(MeanStack):
    """gcn_ns: each layer takes the mean of a sample. It needs a block for each layer."""

    layer_type = MeanLayer


@dataclass
class _Prepared:
    graph: Graph
    features: Table
    means: Table
    history: list[Array]  # for each layer but the first: float32 [nodes, in_features]
    fresh: list[tuple[Array, Array]] = field(default_factory=list)  # likewise: (nodes, rows) of the last training pass


class HistoryStack(MeanStack):
    """The first layer reads precomputed means, so it needs no block. Each other has a history of its inputs."""

    _prepared: _Prepared | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model does not copy the tables."""
        return self.__dict__ | {"_prepared": None}

    def prepare(self, graph: Graph, *, workers: int = 1, name: str = "history") -> None:
        """Precompute the first layer's means, and start the history at zero.

        With `workers`, that many processes call this on a shared graph under one `name`, and share both.
        """
        if workers == 1:
            self.prepare_with(graph, LocalGroup())
        elif isinstance(graph, SharedGraph):
            self.prepare_with(graph, attached_group(graph, workers, name))
        else:
            raise InputError(f"{graph.name}: is not in shared memory. For workers=, get it from graphmill.attach.")

    def prepare_with(self, graph: Graph, team: LocalGroup) -> None:
        (first, *later), features = self.graph_layers(), feature_table(graph)
        first._check_shape(features.shape, graph.nodes.count)
        history = [team.zeros((len(features), layer.in_features), np.float32, "the history") for layer in later]
        means = neighbor_means(first, graph, self.scaler.scale(features), team)
        self._prepared = _Prepared(graph, features, means, history)

    @property
    def history(self) -> list[Array]:
        """For each layer but the first, every node's input as it was last seen: writable float32 [nodes, width]."""
        return self._tables().history

    def update_history(self) -> None:
        """Keep the inputs that the last training pass computed. Call it after the optimiser's step."""
        for table, (nodes, rows) in zip(self.history, self.take_fresh_rows(), strict=False):
            table[nodes] = rows

    def take_fresh_rows(self) -> list[tuple[Array, Array]]:
        tables = self._tables()
        fresh, tables.fresh = tables.fresh, []
        return fresh

    @as_operator
    def forward(self, blocks: Sequence[Block], x: Tensor | Rows) -> Tensor:
        if len(blocks) == len(self.layers) and not self.training:  # As `infer` calls it: nothing is precomputed.
            return super().forward(blocks, x)
        if len(blocks) != len(self.layers) - 1 or not blocks:
            raise InputError(
                f"{len(self.layers)} layers got {len(blocks)} blocks. The first layer is precomputed: give at least "
                "two layers, and a fanout for each of the others."
            )
        tables, inputs = self._tables(), blocks[0].host
        if inputs.graph is not tables.graph or not (isinstance(x, Rows) and x.table is tables.features):
            raise InputError(
                f"{self._get_name()} reads means of the features that it was prepared with. Sample from that graph, "
                "and give batch['feat'] as it was fetched."
            )
        first, *later = cast(Iterator[HistoryLayer], self.graph_layers())
        own = None if first.weight_self is None else self.scaler(Rows(x.table, inputs)).table
        h, fresh = first.from_means(tables.graph, inputs.sources, tables.means, own), []
        for layer, block, history in zip(later, blocks, tables.history, strict=True):
            fresh.append((block.host.sources, h.detach().cpu().float().numpy()))
            h = layer(block, h, history)
        if self.training:
            tables.fresh = fresh
        return h

    def _tables(self) -> _Prepared:
        if self._prepared is None:
            raise InputError(f"{self._get_name()} has no precomputed means and no history. Call prepare(graph) first.")
        return self._prepared


class ControlVariateGCN(HistoryStack):
    """gcn_cv: `SampledGCN` with a precomputed first layer, a history in the others, and dropout after each mean."""

    layer_type = HistoryLayer


class ControlVariateSAGE(HistoryStack):
    """graphsage_cv: layers of two linear maps with layer norms, on a node's own row and the estimated mean."""

    def _make_layers(self, widths: Sequence[int], dropout: float, input_dropout: float) -> Iterator[MeanLayer]:
        hidden, count = widths[1], len(widths) - 1
        for at in range(count):
            layer = NormedSAGELayer(
                widths[at],
                hidden,
                widths[at + 1],
                last=at == count - 1,
                dropout=dropout,
                input_dropout=dropout if at else input_dropout,
            )
            layer.without_own = at > 0
            yield layer
