"""Classes or numbers for the nodes of one type."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.network import Network
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, batches
from graphmill.sampling.block import to_tensor
from graphmill.sources.message_graph import times_of_nodes
from graphmill.store import Graph
from graphmill.store.arrays import gather_mapped
from graphmill.store.tensors import pieces, row_ranges
from graphmill.tasks.base import NetworkTask
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Metrics, Target


def node_logits(network: Network, embeddings: Array) -> Array:
    logits = np.empty((len(embeddings), network.spec.outputs), np.float32)
    with evaluating(network):
        for rows, piece in zip(row_ranges(embeddings), pieces(embeddings), strict=True):
            logits[rows] = network.head(to_tensor(piece), np.empty(0, np.int32)).numpy()
    return logits


class NetworkNodeTask(NetworkTask):
    target: Target

    def __init__(
        self, graph: Graph, network: Network, target: Target, visible: Visibility, ranks: Ranks, resources: Resources
    ) -> None:
        super().__init__(graph, network, visible, ranks, resources)
        self.target, self.kind, settings = target, network.spec.subject, network.settings
        self.splits = graph.node_sets[self.kind].splits
        train = self.splits["train"]
        self.class_weights = target.balancing_weights(train) if settings.class_weights == "balanced" else None
        times = times_of_nodes(graph, self.kind, train)
        self._seeds = batches(
            train, settings.batch_size, shuffle=True, seed=settings.seed, node_type=self.kind, times=times
        )
        self.steps_per_epoch = len(self._seeds)

    def seeds(self, epoch: int) -> Batches:
        return self._seeds

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        nodes = batch.seeds.numpy()
        logits = self.network.head(self.network.embed(batch)[self.kind], nodes.astype(np.int32))
        return self.target.loss_sum(logits, self.target.labels_of(nodes), self.class_weights)

    def score(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]:
        parts = [self.splits[name] for name in splits]
        if self.settings.infers_on_samples:
            embeddings = [self.network.embed_sampled(self.graph, self.kind, nodes) for nodes in parts]
        else:
            everything = self.network.embed_all(self.graph, memory, scratch)[self.kind]
            embeddings = [gather_mapped(everything, nodes) for nodes in parts]
        return {
            name: self.target.score(self.target.condense(node_logits(self.network, rows), nodes), nodes)
            for name, nodes, rows in zip(splits, parts, embeddings, strict=True)
        }
