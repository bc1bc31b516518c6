"""A stack on a partition, with a cache of hot remote rows and a first layer that reads them where they lie."""

from collections.abc import Generator
from typing import Any, cast

import numpy as np
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.stack_model import StackModel
from graphmill.sampling import Batch, Batches
from graphmill.sources.base import SnapshotSource, Stage
from graphmill.store import FEATURES
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.placed_inputs import TRIAL_BATCHES, cache_hit_rate, cached_features, fetch_for, reach
from graphmill.strategies.gnn.split_layers import SplitLayers

_MOST_UNEVEN = 1.2  # Owners may compute their nodes if the busiest then has at most this much of an even share's work.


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
            "cache_hit_rate": cache_hit_rate(hits, misses),
        }

    def stop(self) -> None:
        self._training_stages = {}
        del self._features

    def _prepare(self, seeds: Batches) -> None:
        super()._prepare(seeds)
        settings, trials = self.model.settings, self._trial_batches(seeds, TRIAL_BATCHES)
        size = -(-max(settings.batch_size, settings.test_batch_size or 0) // (1 if self.split else self.ranks.size))
        scale, rows = self.stack.scaler.scale, reach(self.source, size)
        self._features = cached_features(self.shard, self._channel, trials, scale, rows, self.resources)

    def _split_pays(self, by_seeds: float, by_layers: float) -> bool:
        """It always sends less, but the training nodes may lie in a few of the parts."""
        return by_layers <= _MOST_UNEVEN * by_seeds

    def _logits(self, batch: Batch) -> Tensor:
        return super().outputs(batch)

    def _first_layer(self, batch: Batch) -> Tensor:
        return cast(Tensor, self.stack.layers[0](batch.blocks[0], batch[FEATURES]))

    def _share(self, batch: Batch) -> Array:
        if self.split:
            return np.flatnonzero(self.shard.holder(batch.seeds.numpy()) == self.ranks.rank)
        return super()._share(batch)

    def _fetcher(self) -> Stage:
        def fetch(batch: Batch) -> None:
            batch[FEATURES] = fetch_for(next(self.stack.graph_layers()), batch.blocks[0].host, self._features)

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
