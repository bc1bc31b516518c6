"""Classes or numbers for the nodes of one type."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from graphmill.gnn.models import evaluating
from graphmill.gnn.node_tasks.base import Resources
from graphmill.gnn.settings import Settings
from graphmill.gnn.targets import Metrics, Target
from graphmill.gnn.tasks.base import NetworkTask
from graphmill.gnn.tasks.edge_lists import by_relation
from graphmill.gnn.tasks.network import Network, end_of_time
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, batches
from graphmill.sampling.block import to_tensor
from graphmill.store import TIME, Graph
from graphmill.store.arrays import gather_mapped
from graphmill.store.tensors import pieces, row_ranges


def node_messages(graph: Graph, settings: Settings) -> Graph:
    """The graph that carries a node task's messages."""
    return by_relation(graph) if settings.model == "rgcn" else graph


def node_times(network: Network, graph: Graph, nodes: Array) -> Array | None:
    """When a temporal model is asked about each node: at its own time, or without one after everything."""
    if not network.settings.temporal:
        return None
    kind = network.blueprint.subject
    times = graph.node_sets[kind].columns.get(TIME)
    if not isinstance(times, np.ndarray):
        return np.full(len(nodes), end_of_time(graph))
    return np.where(times[nodes] == times[nodes], times[nodes], end_of_time(graph))


def embed_nodes(network: Network, graph: Graph, nodes: Array, memory: int | None, scratch: Path | None) -> Array:
    kind = network.blueprint.subject
    if network.settings.infers_on_samples:
        return network.embed_sampled(graph, kind, nodes, node_times(network, graph, nodes))
    return gather_mapped(network.embed_all(graph, memory, scratch)[kind], nodes)


def node_logits(network: Network, embeddings: Array) -> Array:
    logits = np.empty((len(embeddings), network.blueprint.outputs), np.float32)
    with evaluating(network):
        for rows, piece in zip(row_ranges(embeddings), pieces(embeddings), strict=True):
            logits[rows] = network.head(to_tensor(piece), np.empty(0, np.int32)).numpy()
    return logits


class NetworkNodeTask(NetworkTask):
    target: Target

    def __init__(self, graph: Graph, network: Network, target: Target, ranks: Ranks, resources: Resources) -> None:
        super().__init__(graph, network, ranks, resources)
        self.target, self.kind, settings = target, network.blueprint.subject, network.settings
        self.splits = graph.node_sets[self.kind].splits
        train = self.splits["train"]
        self.class_weights = target.balancing_weights(train) if settings.class_weights == "balanced" else None
        times = node_times(network, graph, train)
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
            embeddings = [embed_nodes(self.network, self.graph, nodes, memory, scratch) for nodes in parts]
        else:
            everything = self.network.embed_all(self.graph, memory, scratch)[self.kind]
            embeddings = [gather_mapped(everything, nodes) for nodes in parts]
        return {
            name: self.target.score(self.target.condense(node_logits(self.network, rows), nodes), nodes)
            for name, nodes, rows in zip(splits, parts, embeddings, strict=True)
        }
