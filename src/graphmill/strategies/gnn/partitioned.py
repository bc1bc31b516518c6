"""Any encoder on a partition. An embedding table is sharded: a rank holds the rows of its own nodes, and lends them."""

from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import Any, cast

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import Stack
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.inputs import BORROWED
from graphmill.sampling import Batch, Batches
from graphmill.settings.gnn import MODEL_NAMES
from graphmill.sources.base import GraphSource, SnapshotSource
from graphmill.sources.partition import own_shard
from graphmill.store import FEATURES
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.placed_inputs import TRIAL_BATCHES, cache_hit_rate, cached_features, fetch_for, reach
from graphmill.strategies.gnn.sharded_rows import ShardedRows
from graphmill.strategies.gnn.shared_negatives import SharedNegatives


class Partitioned(SharedNegatives):
    """The ranks divide the examples. A step fetches each row that it reads once, and returns its gradient to the owner.

    Every use changes a learned row, so none is cached, and no batch is made before the step in front of it has ended.
    """

    looks_ahead = False

    def __init__(self, model: EncoderModel, source: SnapshotSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self._shards = [own_shard(source.graph, kind) for kind in model.learned]
        self._traffic = np.zeros(2, np.int64)  # of training: steps, bytes
        self._sent_before = 0

    def shared(self, seeds: Batches) -> Batches:
        return super().shared(seeds).map(self._count_from_here)

    def after_step(self, batch: Batch) -> None:
        for kind, borrowed in batch.data.get(BORROWED, {}).items():
            if kind in self.model.learned:
                self.model.learned[kind].take_back(borrowed)
        super().after_step(batch)
        self._traffic += 1, self._bytes_sent() - self._sent_before

    def optimizer_state(self) -> dict[str, Any]:
        state = self.model.optimizer_state().items()
        return {name: ShardedRows(shard, array) for (name, array), shard in zip(state, self._shards, strict=True)}

    def sharded_weights(self) -> dict[str, ShardedRows]:
        tables = zip(self.model.named_tables().items(), self._shards, strict=True)
        return {name: ShardedRows(shard, one.rows.numpy()) for (name, one), shard in tables}

    def results(self) -> dict[str, Any]:
        self.ranks.all_reduce(totals := self._traffic.copy())
        steps, sent = totals.tolist()
        each_step = sent * self.ranks.size / steps if steps else None
        return {"divided": "seeds", "fetched_bytes_per_step": each_step, "cache_hit_rate": None}

    def _by_rank(self, kind: str, nodes: Array) -> Array:
        return np.argsort(own_shard(self.source.graph, kind).holder(nodes), kind="stable")

    def _count_from_here(self, batch: Batch) -> None:
        self._sent_before = self._bytes_sent()

    def _bytes_sent(self) -> int:
        return self.ranks.bytes_sent + (self.model.channel.bytes_sent if self.model.channel else 0)


def reads_plain_features(model: EncoderModel, source: GraphSource) -> bool:
    """Whether it is a built-in stack on dense features as they are, of one type of node and of edge."""
    network, graph = model.module, source.graph
    if network.is_typed or not isinstance(network.body, Stack) or model.settings.model not in MODEL_NAMES:
        return False
    return next(network.named_inputs())[1].is_plain and isinstance(graph.columns.get(FEATURES), np.ndarray)


class PartitionedPlain(Partitioned):
    """For a model that `reads_plain_features`, which never change: its first layer reads them through a cache."""

    def start(self, seeds: Callable[[int], Batches]) -> None:
        settings, source = self.model.settings, cast(SnapshotSource, self.source)
        size = -(-settings.batch_size // self.ranks.size)
        negatives = settings.negatives if self.model.spec.head == "link" else 0
        rows = reach(source, 2 * size + negatives * (size if settings.temporal else 1))
        scale = next(self.model.module.named_inputs())[1].scaler.scale
        with closing(self.shared(seeds(0)).map(source.sample_stage()).epoch(0)) as batches:
            trials = islice(batches, TRIAL_BATCHES)
            self._features = cached_features(source.shard, self.ranks, trials, scale, rows, self.resources)
        self._training_stages = {"sample": source.sample_stage(), "fetch": self._fetch}

    def stop(self) -> None:
        self._cache_counts = np.array([self._features.rows_from_cache, self._features.rows_from_others])
        del self._features

    def results(self) -> dict[str, Any]:
        self.ranks.all_reduce(counts := self._cache_counts.copy())
        return super().results() | {"cache_hit_rate": cache_hit_rate(*counts.tolist())}

    def _fetch(self, batch: Batch) -> None:
        layer, hoods = next(cast(Stack, self.model.module.body).graph_layers()), batch.blocks[0].host
        batch[FEATURES], batch[BORROWED] = {hoods.source_type: fetch_for(layer, hoods, self._features)}, {}
