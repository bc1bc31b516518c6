"""Node classification on a partition: a rank holds its part, and asks the others for the rest of each batch."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from graphmill.gnn.node_task import NodeTask, Resources
from graphmill.gnn.settings import HISTORY_MODELS, Settings
from graphmill.gnn.targets import Target
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.remote.features import RemoteFeatures, hottest_remote_nodes
from graphmill.runtime.remote.holdings import Holdings
from graphmill.runtime.remote.stages import one_ahead, remote_sample_stage
from graphmill.sampling import Batch, Batches
from graphmill.sampling.stages import fetch_stage
from graphmill.store import FEATURES, LABEL, SparseMatrix
from graphmill.support.errors import InputError

CACHE_SHARE = 0.2  # The cache's default size, as a share of the rank's own features.
_TRIAL_BATCHES = 16  # They are sampled before training, to see which remote rows are hot.


class PartitionTask(NodeTask):
    def __init__(self, holdings: Holdings, target: Target, settings: Settings, resources: Resources) -> None:
        if settings.model in HISTORY_MODELS:
            raise InputError(
                f"{holdings.graph.name}: is a partition, and {settings.model} reads the history of every neighbour "
                "in each step. Train it on the whole store, or choose sage, gcn or gcn_ns."
            )
        super().__init__(holdings, target, settings, resources)
        self.ranks.agree({"whether --num-workers is above 0": resources.workers > 0})
        self._channel = self.ranks.channel()  # Batches may be made on another thread while gradients are exchanged.
        self._traffic = np.zeros(4, np.int64)  # of training: batches, bytes, rows from the cache, rows from others

    def start(self) -> None:
        settings, resources, own = self.settings, self.resources, self.holdings.features
        most = len(own) * CACHE_SHARE if resources.cache is None else resources.cache / _row_bytes(own)
        trials = self._seeds.map(self._sampler(settings.fanout))
        with closing(trials.epoch(0)) as trial_batches:
            inputs = (batch.blocks[0].host.sources for batch in islice(trial_batches, _TRIAL_BATCHES))
            hot = hottest_remote_nodes(self.holdings, inputs, int(most))
        seeds = -(-max(settings.batch_size, settings.test_batch_size or 0) // self.ranks.size)
        reach = seeds * math.prod(self.graph.num_nodes if count < 0 else count + 1 for count in settings.fanout)
        scale, at_once = self.stack.scaler.scale, 1 + bool(resources.workers)
        self._features = RemoteFeatures(self.holdings, self._channel, hot, scale, reach, at_once)

    def batches(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        counted = self._counted(super().batches(epoch, start))
        return one_ahead(counted) if self.resources.workers else counted

    def traffic(self) -> dict[str, Any]:
        totals = self._traffic.copy()
        self.ranks.add_up(totals)
        batches, sent, hits, misses = totals.tolist()
        return {
            "fetched_bytes_per_step": sent * self.ranks.size / batches if batches else None,
            "cache_hit_rate": hits / (hits + misses) if hits + misses else None,
        }

    def stop(self) -> None:
        del self._features

    def _logits(self, batch: Batch) -> Tensor:
        return self.stack.through_layers(batch.blocks, batch[FEATURES])

    def _share_of(self, seeds: Array) -> Array:
        """As many as every other rank, and as far as that allows its own nodes, whose neighbours are mostly near."""
        return np.argsort(self.holdings.holder(seeds), kind="stable")[self.ranks.share(len(seeds))]

    def _sampler(self, fanout: Sequence[int]) -> Callable[[Batch], None]:
        return remote_sample_stage(self.holdings, self._channel, fanout)

    def _fetcher(self) -> Callable[[Batch], None]:
        fetch_labels = fetch_stage(self.graph, [LABEL])

        def fetch(batch: Batch) -> None:
            fetch_labels(batch)
            batch[FEATURES] = self._features.fetch(batch.blocks[0].host.sources)

        return fetch

    def _prefetched(self, pipeline: Batches) -> Batches:
        return pipeline  # Its workers would reach the collectives in another order on each rank.

    def _counted(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        def counters() -> Array:
            return np.array([self._channel.bytes_sent, self._features.rows_from_cache, self._features.rows_from_others])

        before = counters()
        for batch in batches:
            self._traffic += [1, *(counters() - before)]
            before = counters()
            yield batch


def _row_bytes(table: Array | SparseMatrix) -> float:
    return 8 + 8 * len(table.values) / max(1, len(table)) if isinstance(table, SparseMatrix) else 4 * table.shape[1]
