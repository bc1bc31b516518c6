"""Nodes that learn rows, on a partition: a rank holds the rows of its own nodes, and lends them for each step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphmill.inference.distributed import Inference
from graphmill.inference.layerwise import room_for_layers
from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import Stack, evaluating
from graphmill.models.gnn.building import sampler_options
from graphmill.models.gnn.network import Network
from graphmill.runtime.embedding import sum_by_id
from graphmill.sampling import Batch
from graphmill.sources.partition import remote_sample_stage
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard
from graphmill.store import FEATURES, NODE, SparseMatrix
from graphmill.strategies.gnn.sharded_rows import ShardedRows
from graphmill.tasks.examples.nodes import NetworkNodeTask, node_logits
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Metrics, Target

_REQUEST, _ROWS = "request", "rows"  # in a batch


class HeldNodeTask(NetworkNodeTask):
    """The ranks divide the seeds. A step fetches each row that it reads once, and returns its gradient to the owner.

    Every use changes a row, so none is cached, and no batch is made before the step in front of it has ended.
    """

    def __init__(
        self, shard: LocalShard, network: Network, target: Target, visible: Visibility, resources: Resources
    ) -> None:
        self.shard, ((_, self._input),) = shard, network.named_inputs()
        super().__init__(shard.graph, network, target, visible, shard.ranks, replace(resources, workers=0))
        self._traffic = np.zeros(2, np.int64)  # of training: steps, bytes
        self._sent_before = 0

    def start(self) -> None:
        self._features = self._input.scaler.scale(self.shard.features) if self._input.features else None

    def held_weights(self) -> dict[str, ShardedRows]:
        return {"inputs.0.rows": ShardedRows(self.shard, self._input.rows.numpy())}

    def extra_state(self) -> dict[str, Any]:
        return {"accumulators.0": ShardedRows(self.shard, self._input.accumulators)}

    def room_for_layers(self) -> int | None:
        return room_for_layers(self.graph, self.resources.memory, self.ranks.local_size)

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        assert self.network.body is not None
        x, nodes = batch[_ROWS], batch.seeds.numpy()
        if self._features is not None:
            x = x + self._input.projected(self.graph, batch[FEATURES], np.arange(len(x), dtype=np.int32))
        logits = self.network.head(self.network.body(batch.blocks, x), nodes.astype(np.int32))
        return self.target.loss_sum(logits, self.target.labels_of(nodes), self.class_weights)

    def after_step(self, batch: Batch) -> None:
        rows, request = batch[_ROWS], batch[_REQUEST]
        gradients = rows.detach() if rows.grad is None else rows.grad  # Only a rank without seeds has none.
        received = request.send_back(gradients.numpy())
        self._input.table(self.settings.embedding_lr).update(
            *sum_by_id([request.asked_rows.astype(np.int64)], [received])
        )
        self._traffic += 1, self.ranks.bytes_sent - self._sent_before

    def traffic(self) -> dict[str, Any]:
        self.ranks.all_reduce(totals := self._traffic.copy())
        steps, sent = totals.tolist()
        each_step = sent * self.ranks.size / steps if steps else None
        return {"divided": "seeds", "fetched_bytes_per_step": each_step, "cache_hit_rate": None}

    def score(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]:
        body, own = self.network.body, self.shard.own
        assert isinstance(body, Stack)
        with evaluating(self.network):
            inputs = self._input.whole(own, None if self._features is None else self.shard.features)
        own = replace(own, node_sets={NODE: replace(own.nodes, columns={FEATURES: inputs})})

        def condense(embeddings: Array, nodes: Array) -> Array:
            return self.target.condense(node_logits(self.network, embeddings), nodes)

        nodes = {name: np.sort(self.splits[name]) for name in splits}
        condensed = Inference(replace(self.shard, own=own), body).condensed(nodes, condense, memory, scratch)
        return {name: self.target.score(condensed[name], nodes[name]) for name in splits}

    def _start_network(self, visible: Visibility) -> None:
        if self._input.features:
            self._input.scaler.fit(self.shard, visible.node_rows(self.graph, NODE))
        self._input.start_rows(self.settings.seed, 0, self.shard.nodes)

    def _make_stages(self) -> dict[str, Callable[[Batch], None]]:
        options = sampler_options(self.settings) | {"with_weights": self.settings.edge_weights}
        sample = remote_sample_stage(self.shard, self.ranks, self.settings.fanout, **options)

        def begin(batch: Batch) -> None:
            self._sent_before = self.ranks.bytes_sent
            sample(batch)

        return {"sample": begin, "fetch": self._fetch}

    def _fetch(self, batch: Batch) -> None:
        request = batch[_REQUEST] = RowRequest(self.shard, self.ranks, batch.blocks[0].host.sources)

        def rows_of(table: Array) -> Array:
            request.fill(table, out := buffers.empty((request.size, table.shape[1])))
            return out

        batch[_ROWS] = torch.from_numpy(rows_of(self._input.rows.numpy())).requires_grad_()
        if isinstance(self._features, SparseMatrix):
            batch[FEATURES] = request.sparse_rows(self._features)
        elif self._features is not None:
            batch[FEATURES] = rows_of(np.asarray(self._features))
