"""Control variates on a partition. A node's owner holds its precomputed means and history, and computes its rows."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sampling import ALL, relabel
from graphmill.layers.means import HistoryLayer
from graphmill.models.gnn.precompute import own_neighbor_means
from graphmill.models.gnn.stack_model import StackModel
from graphmill.sampling import Batch, Batches, Neighborhoods
from graphmill.sources.base import GraphSource, SnapshotSource, Stage
from graphmill.sources.requests import RowRequest
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.partitioned_stack import PartitionedStack
from graphmill.strategies.gnn.sharded_rows import ShardedRows
from graphmill.strategies.gnn.split_pooling import pool_across
from graphmill.strategies.gnn.split_routes import ROUTES, split_sample_stage


class PartitionedHistory(PartitionedStack):
    """No feature travels after the start. A step fetches the history of its targets' neighbours, and each owner then
    keeps the rows that it computed, so the history is that of one process."""

    def __init__(self, model: StackModel, source: SnapshotSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self._first, *self._later = cast(Iterator[HistoryLayer], self.stack.graph_layers())
        self._fresh: list[tuple[Array, Array]] = []  # for each history: (its rows, their values) of the last pass

    def _prepare(self, seeds: Batches) -> None:
        self.split, count = True, len(self.shard.nodes)
        self._means = own_neighbor_means(self._first, self.shard, self.stack.scaler.scale)
        self._own = None if self._first.weight_self is None else self.stack.scaler.scale(self.shard.features)
        self._history = [np.zeros((count, layer.in_features), np.float32) for layer in self._later]

    def stop(self) -> None:
        del self._means, self._own, self._history

    def optimizer_state(self) -> dict[str, Any]:
        return {f"history.{at + 1}": ShardedRows(self.shard, table) for at, table in enumerate(self._history)}

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        for table, (rows, values) in zip(self._history, self._fresh, strict=True):
            table[rows] = values

    def _logits(self, batch: Batch) -> Tensor:
        routes, self._fresh = batch[ROUTES], []
        rows = [self.shard.rows_of(route.nodes) for route in routes]
        h = self._first.from_means(self.source.graph, routes[0].nodes, self._means, self._own, rows[0])
        for layer, block, route, own, history in zip(
            self._later, batch.blocks, routes, rows, self._history, strict=True
        ):
            self._fresh.append((own, h.detach().numpy()))
            pooled = pool_across(self._hidden, layer, block.host, route, h)
            correction = self._history_term(layer, block.host, history) if layer.training else None
            h = layer.corrected(pooled, correction, block.host.targets)
        return h

    def _history_term(self, layer: HistoryLayer, sample: Neighborhoods, history: Array) -> Tensor:
        """The history's mean over all neighbours, less its mean over the sample."""
        whole = self.shard.sample_own(sample.targets, ALL, np.uint64(0))
        exact, estimate = (layer.adjacency(hoods, True) for hoods in (whole, sample))
        read = np.concatenate([exact.indices, estimate.indices])
        nodes, places = relabel(read[:0], read, self.source.graph.nodes.count)
        rows, width = buffers.empty((len(nodes), layer.in_features)), layer.in_features
        RowRequest(self.shard, self._hidden, nodes).fill(history, rows)
        out = np.zeros((len(sample.targets), width * (1 + (layer.weight_self is not None))), np.float32)
        sparse.multiply(exact._replace(indices=places[: len(exact.indices)]), rows, out[:, -width:])
        out[:, -width:] -= sparse.multiply(estimate._replace(indices=places[len(exact.indices) :]), rows)
        return torch.from_numpy(out)

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        return {"sample": split_sample_stage(self.shard, self._channel, source.sampling.fanout, inputs_computed=True)}

    def _cache_counts(self) -> tuple[int, int]:
        return 0, 0
