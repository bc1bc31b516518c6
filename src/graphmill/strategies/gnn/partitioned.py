"""Any encoder on a partition. An embedding table is sharded: a rank holds the rows of its own nodes, and lends them."""

from typing import Any

import numpy as np
import torch

from graphmill.models.gnn.encoder_model import LEARNED, EncoderModel
from graphmill.runtime.embedding import sum_by_id
from graphmill.sampling import Batch
from graphmill.sources.base import GraphSource, SnapshotSource, Stage
from graphmill.sources.partition import REQUEST, fetched_rows
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.strategies.gnn.sharded_rows import ShardedRows


class Partitioned(DataParallel):
    """The ranks divide the seeds. A step fetches each row that it reads once, and returns its gradient to the owner.

    Every use changes a learned row, so none is cached, and no batch is made before the step in front of it has ended.
    """

    def __init__(self, model: EncoderModel, source: SnapshotSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self._shard, self._learned = source.shard, model.learned  # of its one node type, if that learns rows
        self._traffic = np.zeros(2, np.int64)  # of training: steps, bytes
        self._sent_before = 0

    def after_step(self, batch: Batch) -> None:
        for kind, one in self._learned.items():
            rows, request = batch[LEARNED][kind], batch[REQUEST]
            gradients = rows.detach() if rows.grad is None else rows.grad  # Only a rank without seeds has none.
            received = sum_by_id([request.asked_rows.astype(np.int64)], [request.send_back(gradients.numpy())])
            one.table(self.model.settings.embedding_lr).update(*received)
        self._traffic += 1, self.ranks.bytes_sent - self._sent_before

    def optimizer_state(self) -> dict[str, Any]:
        return {name: ShardedRows(self._shard, array) for name, array in self.model.optimizer_state().items()}

    def sharded_weights(self) -> dict[str, ShardedRows]:
        return {
            f"inputs.{at}.rows": ShardedRows(self._shard, one.rows.numpy())
            for at, one in enumerate(self._learned.values())
        }

    def results(self) -> dict[str, Any]:
        self.ranks.all_reduce(totals := self._traffic.copy())
        steps, sent = totals.tolist()
        each_step = sent * self.ranks.size / steps if steps else None
        return {"divided": "seeds", "fetched_bytes_per_step": each_step, "cache_hit_rate": None}

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        stages = super()._stages(source)

        def sample(batch: Batch) -> None:
            self._sent_before = self.ranks.bytes_sent
            stages["sample"](batch)

        def lend(batch: Batch) -> None:
            rows = {kind: fetched_rows(batch[REQUEST], one.rows.numpy()) for kind, one in self._learned.items()}
            batch[LEARNED] = {kind: torch.from_numpy(some).requires_grad_() for kind, some in rows.items()}

        return stages | {"sample": sample, "fetch:learned": lend}
