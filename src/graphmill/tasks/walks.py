"""node2vec (Grover and Leskovec, 2016): rows of the embedding table, drawn together by the walks that they share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from graphmill.layers import ops
from graphmill.models.gnn.heads import take_rows
from graphmill.models.gnn.network import Network
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, batches, random_walks
from graphmill.sources.edge_lists import EdgePairs, edge_set
from graphmill.store import EDGE, NODE, WEIGHT, Graph, NodeSet
from graphmill.support.errors import InputError
from graphmill.tasks.examples.links import Links
from graphmill.tasks.links import LinkTask, link_bias
from graphmill.tasks.supervised import Resources

EPOCH_WALKS = 1 << 17


class WalkTask(LinkTask):
    """It is judged as a link predictor is. An epoch starts a walk at each node that has an edge."""

    def __init__(
        self, links: Links, network: Network, splits: Sequence[str], ranks: Ranks, resources: Resources
    ) -> None:
        self._bounds = np.cumsum([0, *(links.graph.node_sets[kind].count for kind in network.spec.nodes)])
        self._walked = _as_one_type(links.graph, dict(zip(network.spec.nodes, self._bounds, strict=False)))
        super().__init__(links, network, splits, ranks, resources)
        self._starts = np.flatnonzero(np.diff(self._walked.edges.offsets))
        self.steps_per_epoch = -(-min(len(self._starts), EPOCH_WALKS) // self.settings.batch_size)
        apart = np.abs(np.subtract.outer(*[np.arange(self.settings.walk_length + 1)] * 2))
        self._near = torch.from_numpy((apart > 0) & (apart <= self.settings.window))

    def seeds(self, epoch: int) -> Batches:
        starts = self._starts
        if len(starts) > EPOCH_WALKS:
            starts = np.random.default_rng([self.settings.seed, epoch, 2]).choice(starts, EPOCH_WALKS, replace=False)
        return batches(starts, self.settings.batch_size, shuffle=True, seed=self.settings.seed).map(self._walk)

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        walks = batch["walks"][self.ranks.rank :: self.ranks.size]  # [walks, length + 1]
        visited = walks.ravel()
        nodes, places = np.unique(np.concatenate([visited, batch["negatives"]]), return_inverse=True)
        by_type = zip(
            self.network.named_inputs(),
            np.split(nodes, np.searchsorted(nodes, self._bounds[1:-1])),
            self._bounds,
            strict=False,
        )
        rows = torch.cat([one.read(own - first) for (_, one), own, first in by_type])
        flat, others = take_rows(rows, places[: len(visited)]), take_rows(rows, places[len(visited) :])
        steps, bias = flat.view(*walks.shape, flat.shape[1]), link_bias(self.network)
        moved = torch.from_numpy(walks[:, :, None] != walks[:, None, :])
        pairs = (self._near & moved).float()
        together = (F.softplus(-steps @ steps.transpose(1, 2) - bias) * pairs).sum()
        apart = (F.softplus(ops.linear(flat, [others.T]) + bias).mean(1) * pairs.sum(2).view(-1)).sum()
        return (together + apart) / (2 * self._near.sum())

    def _make_stages(self) -> dict[str, Callable[[Batch], None]]:
        return {}

    def _walk(self, batch: Batch) -> None:
        settings = self.settings
        with self.recorder.span("sample"):
            options: dict[str, Any] = {
                "p": settings.p,
                "q": settings.q,
                "weight": WEIGHT if settings.weighted else None,
            }
            walks = random_walks(
                self._walked, batch.seeds, settings.walk_length, seed=batch.seed, step=batch.step, **options
            )
            batch["walks"] = walks.numpy()
            batch["negatives"] = np.random.default_rng([batch.seed, batch.step, 3]).choice(
                self._starts, settings.negatives
            )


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
    nodes = Graph({NODE: NodeSet(graph.num_nodes)}, {}, graph.path)
    return Graph(nodes.node_sets, {EDGE: edge_set(nodes, pieces, NODE, NODE)}, graph.path)
