"""Link prediction, which also gives embeddings without labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from graphmill.inference.scratch import collect
from graphmill.kernels.cpu.jit import Array
from graphmill.layers import ops
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.heads import LinkHead, take_rows
from graphmill.models.gnn.network import Network
from graphmill.ranking.dot_product import DotProduct
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, pair_batches
from graphmill.sampling.block import to_tensor
from graphmill.sampling.edge_columns import plain_times
from graphmill.sources.edge_lists import times_to_split
from graphmill.sources.times import times_of
from graphmill.store.tensors import pieces
from graphmill.support.errors import InputError
from graphmill.tasks.base import NetworkTask
from graphmill.tasks.examples.links import Links
from graphmill.tasks.link_baselines import baselines
from graphmill.tasks.link_evaluation import Exam
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Metrics

EPOCH_LINKS = 1 << 20  # An epoch draws at most this many, so that a large graph validates now and then.
SCORE, LOGIT = "score", "logit"  # In a run's model. Without it, a score is the logit's sigmoid.

_NEVER = -1e4  # The logit of a negative that is none.


def link_ranker(network: Network, embeddings: dict[str, Array]) -> DotProduct:
    """Its scores are logits."""
    sources, targets = (embeddings[kind] for kind in network.spec.edges[network.spec.subject])
    with evaluating(network):
        turned = (network.head(to_tensor(piece)).numpy() for piece in pieces(sources))
        on_disk, bias = not sources.flags.writeable, link_bias(network).item()
        queries = collect(turned, len(sources), sources.shape[1], on_disk, None) if network.spec.directed else sources
    return DotProduct(queries, targets, bias)


def link_bias(network: Network) -> torch.Tensor:
    assert isinstance(network.head, LinkHead)
    return network.head.bias


class LinkTask(NetworkTask):
    def __init__(
        self, links: Links, network: Network, splits: Sequence[str], ranks: Ranks, resources: Resources
    ) -> None:
        """`splits` are those that will be scored."""
        super().__init__(links.graph, network, links.visible, ranks, resources)
        self.links, settings = links, network.settings
        train = links.train
        if links.one_type and (loops := train.sources == train.targets).any():
            train = train.take(np.flatnonzero(~loops))
        targets, born = links.targets_for("train"), times_of(links.whole.node_sets[links.edges.target_type])
        self._among = None if len(targets) == links.candidates else targets
        self._born = None if born is None else plain_times(born)
        if not len(train) or len(targets) < 2:
            raise InputError(f"{links.whole.name}: has no links to train on, or only one target. Import more edges.")
        self.exams = {name: Exam(links, name, settings) for name in splits}
        self._train, self._size = train, min(len(train), EPOCH_LINKS)
        self._by_age = np.argsort(times_to_split(links.whole, train), kind="stable")[::-1] if settings.recency else None
        self.steps_per_epoch = -(-self._size // settings.batch_size)

    def seeds(self, epoch: int) -> Batches:
        settings, pairs = self.settings, self._train
        random = np.random.default_rng([settings.seed, epoch, 2])
        if self._by_age is not None:
            # The latest share x of the links gets x ** (1 / (1 + recency)) of the draws.
            pairs = pairs.take(
                self._by_age[(len(pairs) * random.random(self._size) ** (1 + settings.recency)).astype(np.int64)]
            )
        elif self._size < len(pairs):
            pairs = pairs.take(random.integers(len(pairs), size=self._size))
        times = times_to_split(self.graph, pairs) if settings.temporal else None
        ends, size = (pairs.sources, pairs.targets), settings.batch_size
        seeds = pair_batches(
            self.graph, *ends, size, edge_type=self.links.name, times=times, shuffle=True, seed=settings.seed
        )
        return seeds.sample_negatives(settings.negatives, shared=times is None, among=self._among)

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        h, pairs = self.network.embed(batch), batch.pairs
        assert pairs is not None and pairs.negatives is not None
        assert pairs.source_rows is not None and pairs.target_rows is not None and pairs.negative_rows is not None
        queries, targets = self.network.head(take_rows(h[pairs.source_type], pairs.source_rows)), h[pairs.target_type]
        positive = (queries * take_rows(targets, pairs.target_rows)).sum(1)
        others = take_rows(targets, pairs.negative_rows.reshape(-1))
        if self.settings.temporal:  # Each link has negatives of its own, as they were at its time.
            negative = (queries[:, None] * others.view(*pairs.negative_rows.shape, others.shape[1])).sum(2)
        else:
            negative = ops.linear(queries, [others.T])  # [links, negatives]
        real = pairs.negatives != pairs.targets[:, None]
        if self.links.one_type:
            real &= pairs.negatives != pairs.sources[:, None]
        if self._born is not None and pairs.times is not None:  # A node that was not there yet is no rival.
            real &= ~torch.from_numpy(self._born[pairs.negatives.numpy()] > pairs.times.numpy()[:, None])
        return link_loss(positive, torch.where(real, negative, _NEVER), link_bias(self.network), self.settings.loss)

    def score(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]:
        ranker = link_ranker(self.network, self.network.embed_all(self.graph, memory, scratch))
        return {name: self.exams[name].take(ranker, self.ranks) for name in splits}

    def report(self) -> dict[str, Any]:
        sizes = {"train": len(self.links.train)} | {name: len(pairs) for name, pairs in self.links.held_out.items()}
        results: dict[str, Any] = {"split_edges": sizes}
        if exam := self.exams.get("test"):
            scores = {name: exam.take(ranker, self.ranks) for name, ranker in baselines(self.links).items()}
            for metrics in scores.values():
                del metrics["loss"], metrics["accuracy"]  # A baseline's scores are no logits.
            results |= {"ranked_sources": len(exam.ranked), "baselines": scores}
        return results


def link_loss(positive: torch.Tensor, negative: torch.Tensor, bias: torch.Tensor, kind: str) -> torch.Tensor:
    """The sum over links, of [links] and [links, negatives]. A link's negatives together weigh as much as it does."""
    loss = (F.softplus(-positive - bias) + F.softplus(negative + bias).mean(1)).sum() / 2
    if kind == "logistic":
        return loss
    return loss + (torch.logaddexp(positive, negative.logsumexp(1)) - positive).sum()
