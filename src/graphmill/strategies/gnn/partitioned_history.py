"""Control variates on a partition. A node's owner holds its precomputed means and history, and computes its rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sampling import ALL, relabel
from graphmill.layers.means import HistoryLayer
from graphmill.models.gnn.precompute import own_neighbor_means
from graphmill.sampling import Batch, Neighborhoods
from graphmill.settings.gnn import Settings
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard
from graphmill.strategies.gnn.partitioned_stack import PartitionTask
from graphmill.strategies.gnn.sharded_rows import ShardedRows
from graphmill.strategies.gnn.split_pooling import pool_across
from graphmill.strategies.gnn.split_routes import ROUTES, split_sample_stage
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Target


class PartitionHistoryTask(PartitionTask):
    """No feature travels after the start. A step fetches the history of its targets' neighbours, and each owner then
    keeps the rows that it computed, so the history is that of one process."""

    def __init__(self, shard: LocalShard, target: Target, settings: Settings, resources: Resources) -> None:
        super().__init__(shard, target, settings, resources)
        self._first, *self._later = cast(Iterator[HistoryLayer], self.stack.graph_layers())
        self._fresh: list[tuple[Array, Array]] = []  # for each history: (its rows, their values) of the last pass

    def start(self) -> None:
        self.split, count = True, len(self.shard.nodes)
        self._means = own_neighbor_means(self._first, self.shard, self.stack.scaler.scale)
        self._own = None if self._first.weight_self is None else self.stack.scaler.scale(self.shard.features)
        self._history = [np.zeros((count, layer.in_features), np.float32) for layer in self._later]

    def stop(self) -> None:
        del self._means, self._own, self._history

    def extra_state(self) -> dict[str, ShardedRows]:
        return {f"history.{at + 1}": ShardedRows(self.shard, table) for at, table in enumerate(self._history)}

    def after_step(self, batch: Batch) -> None:
        for table, (rows, values) in zip(self._history, self._fresh, strict=True):
            table[rows] = values

    def _logits(self, batch: Batch) -> Tensor:
        routes, self._fresh = batch[ROUTES], []
        rows = [self.shard.rows_of(route.nodes) for route in routes]
        h = self._first.from_means(self.graph, routes[0].nodes, self._means, self._own, rows[0])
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
        nodes, places = relabel(read[:0], read, self.graph.nodes.count)
        rows, width = buffers.empty((len(nodes), layer.in_features)), layer.in_features
        RowRequest(self.shard, self._hidden, nodes).fill(history, rows)
        out = np.zeros((len(sample.targets), width * (1 + (layer.weight_self is not None))), np.float32)
        sparse.multiply(exact._replace(indices=places[: len(exact.indices)]), rows, out[:, -width:])
        out[:, -width:] -= sparse.multiply(estimate._replace(indices=places[len(exact.indices) :]), rows)
        return torch.from_numpy(out)

    def _sampler(self, fanout: Sequence[int]) -> Callable[[Batch], None]:
        return split_sample_stage(self.shard, self._channel, fanout, inputs_computed=True)

    def _fetcher(self) -> Callable[[Batch], None]:
        return self._fetch_labels

    def _cache_counts(self) -> tuple[int, int]:
        return 0, 0
