"""Node classification on a partition: a rank holds its part, and asks the others for the rest of each batch."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.models.gnn.building import sampler_options
from graphmill.sampling import Batch
from graphmill.sampling.rows import PlacedRows, Table
from graphmill.settings.gnn import Settings
from graphmill.sources.partition import held_labels_stage, remote_sample_stage
from graphmill.sources.remote_features import RemoteFeatures, hottest_remote_nodes
from graphmill.sources.shard import LocalShard
from graphmill.store import FEATURES, SparseMatrix
from graphmill.store.arrays import release_pages
from graphmill.strategies.gnn.split_layers import SplitTask
from graphmill.strategies.gnn.trainer import Step
from graphmill.support.memory import trim_heap
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Target

CACHE_SHARE = 0.2  # The cache's default size, as a share of the rank's own features.
_TRIAL_BATCHES = 16  # They are sampled before training, to see which remote rows are hot.
_MOST_UNEVEN = 1.2  # Owners may compute their nodes if the busiest then has at most this much of an even share's work.


class _PlacedMatrix(NamedTuple):
    """The first layer's aggregation, with the table's rows as its columns. The hop then needs no numbering."""

    matrix: Csr
    table: Array
    own_rows: Array | None


class PartitionTask(SplitTask):
    """Where the layers are divided, each node's row is computed by its owner, which has its edges and most of its
    neighbours. Otherwise a rank takes an equal share of the seeds, and fetches all that they reach."""

    def __init__(self, shard: LocalShard, target: Target, settings: Settings, resources: Resources) -> None:
        super().__init__(shard, target, settings, resources)
        self.ranks.require_equal({"whether --num-workers is above 0": resources.workers > 0})
        self._traffic = np.zeros(4, np.int64)  # of training: batches, bytes, rows from the cache, rows from others
        self._hidden_bytes = 0  # apart, since another thread may count the rest
        self._fetch_labels = held_labels_stage(self.graph)
        release_pages(getattr(target, "codes", np.zeros(0)))  # Checking the splits' labels read most of its pages.

    def start(self) -> None:
        super().start()
        settings, resources, own = self.settings, self.resources, self.shard.features
        most = len(own) * CACHE_SHARE if resources.cache is None else resources.cache / _row_bytes(own)
        trials = self._seeds.map(self._sampler(settings.fanout))
        with closing(trials.epoch(0)) as trial_batches:
            inputs = (batch.blocks[0].host.sources for batch in islice(trial_batches, _TRIAL_BATCHES))
            hot = hottest_remote_nodes(self.shard, inputs, int(most))
        buffers.release_idle()
        trim_heap()
        seeds = -(-max(settings.batch_size, settings.test_batch_size or 0) // (1 if self.split else self.ranks.size))
        reach = seeds * math.prod(self.graph.num_nodes if count < 0 else count + 1 for count in settings.fanout)
        scale, at_once = self.stack.scaler.scale, 1 + bool(resources.workers)
        self._features = RemoteFeatures(self.shard, self._channel, hot, scale, reach, at_once)

    def backward(self, batch: Batch) -> Step:
        before = self._hidden.bytes_sent
        step = super().backward(batch)
        self._hidden_bytes += self._hidden.bytes_sent - before
        return step

    def traffic(self) -> dict[str, Any]:
        totals = self._traffic + np.array([0, self._hidden_bytes, 0, 0])
        self.ranks.all_reduce(totals)
        batches, sent, hits, misses = totals.tolist()
        return super().traffic() | {
            "fetched_bytes_per_step": sent * self.ranks.size / batches if batches else None,
            "cache_hit_rate": hits / (hits + misses) if hits + misses else None,
        }

    def stop(self) -> None:
        del self._features

    def _split_pays(self, by_seeds: float, by_layers: float) -> bool:
        """It always sends less, but the training nodes may lie in a few of the parts."""
        return by_layers <= _MOST_UNEVEN * by_seeds

    def _collective_batches(self) -> bool:
        return True

    def _logits(self, batch: Batch) -> Tensor:
        return self._through_later_layers(batch, self._first_layer(batch))

    def _first_layer(self, batch: Batch) -> Tensor:
        layer, block, inputs = next(self.stack.graph_layers()), batch.blocks[0], batch[FEATURES]
        if isinstance(inputs, _PlacedMatrix):
            return layer.finish(ops.aggregate_table(*inputs), block.host.targets)
        return cast(Tensor, layer(block, inputs))

    def _share_of(self, seeds: Array) -> Array:
        """Its own nodes; or as many as every other rank, and as far as that allows its own."""
        holders = self.shard.holder(seeds)
        if self.split:
            return np.flatnonzero(holders == self.ranks.rank)
        return np.argsort(holders, kind="stable")[self.ranks.local_slice(len(seeds))]

    def _sampler(self, fanout: Sequence[int]) -> Callable[[Batch], None]:
        if self.split:
            return super()._sampler(fanout)
        options = sampler_options(self.settings) | {"with_weights": self.settings.edge_weights}
        return remote_sample_stage(self.shard, self._channel, fanout, **options)

    def _fetcher(self) -> Callable[[Batch], None]:
        layer = next(self.stack.graph_layers())
        is_sum = layer.pools_by_column and not layer.takes_largest
        wants_rows = isinstance(self.shard.features, SparseMatrix) or layer.input_dropout or not is_sum

        def fetch(batch: Batch) -> None:
            self._fetch_labels(batch)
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

    def _made(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        def counters() -> Array:
            return np.array([self._channel.bytes_sent, *self._cache_counts()])

        before = counters()
        for batch in super()._made(epoch, start):
            self._traffic += [1, *(counters() - before)]
            before = counters()
            yield batch


def _row_bytes(table: Table) -> float:
    return 8 + 8 * len(table.values) / max(1, len(table)) if isinstance(table, SparseMatrix) else 4 * table.shape[1]
