"""Any encoder on a partition. An embedding table is sharded: a rank holds the rows of its own nodes, and lends them."""

from typing import Any

import numpy as np

from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.inputs import BORROWED
from graphmill.sampling import Batch, Batches
from graphmill.sources.base import SnapshotSource
from graphmill.sources.partition import own_shard
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.strategies.gnn.sharded_rows import ShardedRows


class Partitioned(DataParallel):
    """The ranks divide the examples. A step fetches each row that it reads once, and returns its gradient to the owner.

    Every use changes a learned row, so none is cached, and no batch is made before the step in front of it has ended.
    """

    model: EncoderModel

    def __init__(self, model: EncoderModel, source: SnapshotSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self.needs_every_rank = model.exchanges_in_layers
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
        inputs = [(at, one) for at, (_, one) in enumerate(self.model.module.named_inputs()) if one.learns]
        return {
            f"inputs.{at}.rows": ShardedRows(shard, one.rows.numpy())
            for (at, one), shard in zip(inputs, self._shards, strict=True)
        }

    def results(self) -> dict[str, Any]:
        self.ranks.all_reduce(totals := self._traffic.copy())
        steps, sent = totals.tolist()
        each_step = sent * self.ranks.size / steps if steps else None
        return {"divided": "seeds", "fetched_bytes_per_step": each_step, "cache_hit_rate": None}

    def _count_from_here(self, batch: Batch) -> None:
        self._sent_before = self._bytes_sent()

    def _bytes_sent(self) -> int:
        return self.ranks.bytes_sent + (self.model.channel.bytes_sent if self.model.channel else 0)
