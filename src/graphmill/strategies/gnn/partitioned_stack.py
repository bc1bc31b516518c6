"""A stack on a partition, with a cache of hot remote rows and a first layer that reads them where they lie."""

import math
from collections.abc import Generator
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.models.gnn.stack_model import StackModel
from graphmill.sampling import Batch, Batches
from graphmill.sampling.rows import PlacedRows, Table
from graphmill.sources.base import SnapshotSource, Stage
from graphmill.sources.remote_features import RemoteFeatures, hottest_remote_nodes
from graphmill.store import FEATURES, SparseMatrix
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.split_layers import SplitLayers
from graphmill.support.memory import trim_heap

CACHE_SHARE = 0.2  # The cache's default size, as a share of the rank's own features.
_TRIAL_BATCHES = 16  # They are sampled before training, to see which remote rows are hot.
_MOST_UNEVEN = 1.2  # Owners may compute their nodes if the busiest then has at most this much of an even share's work.


class _PlacedMatrix(NamedTuple):
    """The first layer's aggregation, with the table's rows as its columns. The hop then needs no numbering."""

    matrix: Csr
    table: Array
    own_rows: Array | None


class PartitionedStack(SplitLayers):
    """Where the layers are divided, each node's row is computed by its owner, which has its edges and most of its
    neighbours. Otherwise a rank takes an equal share of the seeds, and fetches all that they reach."""

    def __init__(self, model: StackModel, source: SnapshotSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self.ranks.require_equal({"whether --num-workers is above 0": resources.workers > 0})
        self._traffic = np.zeros(4, np.int64)  # of training: batches, bytes, rows from the cache, rows from others
        self._hidden_bytes = self._sent_before = 0  # apart, since another thread may count the rest

    def outputs(self, batch: Batch) -> Tensor:
        self._sent_before = self._hidden.bytes_sent
        return self._logits(batch)

    def after_step(self, batch: Batch) -> None:
        self._hidden_bytes += self._hidden.bytes_sent - self._sent_before

    def results(self) -> dict[str, Any]:
        totals = self._traffic + np.array([0, self._hidden_bytes, 0, 0])
        self.ranks.all_reduce(totals)
        batches, sent, hits, misses = totals.tolist()
        return super().results() | {
            "fetched_bytes_per_step": sent * self.ranks.size / batches if batches else None,
            "cache_hit_rate": hits / (hits + misses) if hits + misses else None,
        }

    def stop(self) -> None:
        self._training_stages = {}
        del self._features

    def _prepare(self, seeds: Batches) -> None:
        super()._prepare(seeds)
        settings, resources, own = self.model.settings, self.resources, self.shard.features
        most = len(own) * CACHE_SHARE if resources.cache is None else resources.cache / _row_bytes(own)
        inputs = (batch.blocks[0].host.sources for batch in self._trial_batches(seeds, _TRIAL_BATCHES))
        hot = hottest_remote_nodes(self.shard, inputs, int(most))
        buffers.release_idle()
        trim_heap()
        size = -(-max(settings.batch_size, settings.test_batch_size or 0) // (1 if self.split else self.ranks.size))
        reach = size * math.prod(self.source.graph.num_nodes if count < 0 else count + 1 for count in settings.fanout)
        scale, at_once = self.stack.scaler.scale, 1 + bool(resources.workers)
        self._features = RemoteFeatures(self.shard, self._channel, hot, scale, reach, at_once)

    def _split_pays(self, by_seeds: float, by_layers: float) -> bool:
        """It always sends less, but the training nodes may lie in a few of the parts."""
        return by_layers <= _MOST_UNEVEN * by_seeds

    def _logits(self, batch: Batch) -> Tensor:
        return super().outputs(batch)

    def _first_layer(self, batch: Batch) -> Tensor:
        layer, block, inputs = next(self.stack.graph_layers()), batch.blocks[0], batch[FEATURES]
        if isinstance(inputs, _PlacedMatrix):
            return layer.finish(ops.aggregate_table(*inputs), block.host.targets)
        return cast(Tensor, layer(block, inputs))

    def _share(self, batch: Batch) -> Array:
        if self.split:
            return np.flatnonzero(self.shard.holder(batch.seeds.numpy()) == self.ranks.rank)
        return super()._share(batch)

    def _fetcher(self) -> Stage:
        layer = next(self.stack.graph_layers())
        is_sum = layer.pools_by_column and not layer.takes_largest
        wants_rows = isinstance(self.shard.features, SparseMatrix) or layer.input_dropout or not is_sum

        def fetch(batch: Batch) -> None:
            hoods = batch.blocks[0].host
            if wants_rows or layer._projects_first(hoods):
                batch[FEATURES] = self._features.fetch(hoods.sources)
                return
            matrix, own = layer.adjacency(hoods, True), hoods.targets if layer.weight_self is not None else None
            read = matrix.indices if own is None else np.concatenate([matrix.indices, own])
            table, places = cast(PlacedRows, self._features.fetch(read))
            places, own_rows = np.split(places, [len(matrix.indices)])
            batch[FEATURES] = _PlacedMatrix(matrix._replace(indices=places), table, None if own is None else own_rows)

        return fetch

    def _cache_counts(self) -> tuple[int, int]:
        return self._features.rows_from_cache, self._features.rows_from_others

    def _counted(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        def counters() -> Array:
            return np.array([self._channel.bytes_sent, *self._cache_counts()])

        before = counters()
        for batch in batches:
            self._traffic += [1, *(counters() - before)]
            before = counters()
            yield batch


def _row_bytes(table: Table) -> float:
    return 8 + 8 * len(table.values) / max(1, len(table)) if isinstance(table, SparseMatrix) else 4 * table.shape[1]
