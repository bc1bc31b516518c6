"""node2vec's task (Grover and Leskovec, 2016): nodes are drawn together by the random walks that they share."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from graphmill.layers import ops
from graphmill.sampling import Batch, Batches, batches, random_walks
from graphmill.sampling.shards import ShardedNodeSet, is_sharded
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import SHARE
from graphmill.sources.edge_lists import EdgePairs, edge_set
from graphmill.sources.remote_walks import RemoteWalks
from graphmill.sources.sharding import by_node, joint_shard
from graphmill.store import EDGE, NODE, WEIGHT, Graph, NodeSet
from graphmill.support.errors import InputError
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.links import LinkTask

EPOCH_WALKS = 1 << 17
# In a batch: [walks, length + 1] and [negatives], of nodes that are numbered on from one type to the next.
WALKS, NEGATIVES = "walks", "negatives"


class WalkTask(LinkTask):
    """It is judged as a link predictor is. An epoch starts a walk at each node that has an edge."""

    def __init__(self, links: LinkExamples, settings: GnnSettings, learned: LinkExamples | None = None) -> None:
        super().__init__(links, settings, learned)
        links = self.learned
        firsts = np.cumsum([0, *(nodes.count for nodes in links.graph.node_sets.values())])
        self._walked = _as_one_type(links.graph, dict(zip(links.graph.node_sets, firsts, strict=False)))
        reached = by_node(self._walked, self._walked.node_type(None), np.diff(self._walked.edges.offsets) > 0)
        self._starts, bias = np.flatnonzero(reached[:]), (float(settings.p), float(settings.q))
        self._remote = RemoteWalks(self._walked, *bias, settings.weighted) if is_sharded(self._walked) else None
        self.steps_per_epoch = -(-min(len(self._starts), EPOCH_WALKS) // settings.batch_size)
        apart = np.abs(np.subtract.outer(*[np.arange(settings.walk_length + 1)] * 2))
        self._near = torch.from_numpy((apart > 0) & (apart <= settings.window))

    def seeds(self, epoch: int) -> Batches:
        starts = self._starts
        if len(starts) > EPOCH_WALKS:
            starts = np.random.default_rng([self.settings.seed, epoch, 2]).choice(starts, EPOCH_WALKS, replace=False)
        return batches(starts, self.settings.batch_size, shuffle=True, seed=self.settings.seed).map(self._walk)

    def loss_sum(self, outputs: Any, batch: Batch) -> torch.Tensor:
        """`outputs` are the embeddings of the walks' nodes, those of the negatives, and the bias."""
        (flat, others, bias), walks = outputs, batch[WALKS][batch[SHARE]]
        steps = flat.view(*walks.shape, flat.shape[1])
        moved = torch.from_numpy(walks[:, :, None] != walks[:, None, :])
        pairs = (self._near & moved).float()
        together = (F.softplus(-steps @ steps.transpose(1, 2) - bias) * pairs).sum()
        apart = (F.softplus(ops.linear(flat, [others.T]) + bias).mean(1) * pairs.sum(2).view(-1)).sum()
        return (together + apart) / (2 * self._near.sum())

    def _walk(self, batch: Batch) -> None:
        settings = self.settings
        options: dict[str, Any] = {"p": settings.p, "q": settings.q, "weight": WEIGHT if settings.weighted else None}
        starts, length = batch.seeds.numpy(), settings.walk_length
        if self._remote:
            batch[WALKS] = self._remote.walks(starts, length, batch.seed, batch.step)
        else:
            batch[WALKS] = random_walks(
                self._walked, starts, length, seed=batch.seed, step=batch.step, **options
            ).numpy()
        batch[NEGATIVES] = np.random.default_rng([batch.seed, batch.step, 3]).choice(self._starts, settings.negatives)


def _as_one_type(graph: Graph, firsts: dict[str, int]) -> Graph:
    """Each type's nodes are numbered on from `firsts`."""
    if len(graph.node_sets) == len(graph.edge_sets) == 1:
        return graph
    if graph.num_nodes >= 2**31:
        raise InputError(f"{graph.name}: has over 2,147,483,647 nodes in all, too many for walks. Import a part.")
    weighted, pieces = all(WEIGHT in edges.columns for edges in graph.edge_sets.values()), []
    for name, edges in graph.edge_sets.items():
        pairs = EdgePairs.of(graph, name)
        ends = pairs.sources + int(firsts[edges.source_type]), pairs.targets + int(firsts[edges.target_type])
        pieces.append(EdgePairs(*ends, {WEIGHT: pairs.columns[WEIGHT]} if weighted else {}))
    shard = joint_shard(graph)
    nodes = Graph(
        {NODE: ShardedNodeSet(shard.count, shard=shard) if shard else NodeSet(graph.num_nodes)}, {}, graph.path
    )
    return Graph(nodes.node_sets, {EDGE: edge_set(nodes, pieces, NODE, NODE)}, graph.path)
