"""Link prediction, which also gives embeddings without labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphmill.inference.base import InferenceOptions
from graphmill.sampling import Batch, Batches, pair_batches
from graphmill.sampling.edge_columns import plain_times
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.sources.edge_lists import EdgePairs, times_to_split
from graphmill.sources.sharding import anywhere, gathered, latest_first
from graphmill.store import FEATURES
from graphmill.store.times import times_of
from graphmill.support.errors import InputError
from graphmill.tasks.base import HELD_OUT, Evaluable
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_evaluation import LinkEvaluation, link_metrics
from graphmill.tasks.targets import Metrics

EPOCH_LINKS = 1 << 20  # An epoch draws at most this many, so that a large graph validates now and then.
SCORE, LOGIT = "score", "logit"  # In a run's model. Without it, a score is the logit's sigmoid.

NEVER = -1e4  # The logit of a negative that is none.

_PIECE_LINKS = 1 << 17


class LinkScores(NamedTuple):
    """What a model gives for a batch. A logit is a score plus the bias."""

    positive: Tensor  # [links]
    negative: Tensor  # [links, negatives]
    bias: Tensor


class LinkTask:
    def __init__(self, links: LinkExamples, settings: GnnSettings, learned: LinkExamples | None = None) -> None:
        """`learned` are the links that the steps are taken on, if some more are held out for a pair decoder."""
        self.links, self.settings, self.metrics = links, settings, link_metrics(settings.top_k)
        self.learned = learned or links
        self.held_out = HELD_OUT if settings.task == "link" else HELD_OUT[:1]
        train = self.learned.train
        self._loops = train.loops() if links.one_type else np.empty(0, np.int64)  # They are not learned.
        self._with_loops = train.of_all_ranks()
        loops = np.sort(gathered(train.ranks, train.listing().positions_of(self._loops)))
        self._before_loops, self._count = loops - np.arange(len(loops)), len(self._with_loops) - len(loops)
        nodes = links.whole.node_sets[links.edges.target_type]
        targets, born = links.targets_for("train"), times_of(nodes)
        # Until a node has a link it may not be there, and to push it away would teach that new nodes get none.
        if links.cutoff is not None or (settings.learn_rows == "all" and FEATURES in nodes.columns):
            linked = np.zeros(links.candidates, bool)
            for _, some in train.pieces():
                some = some.take(some.sources != some.targets) if len(self._loops) else some
                linked[some.targets] = linked[some.sources if links.one_type else some.targets] = True
            linked = anywhere(train.ranks, linked)
            targets = targets[linked[targets]] if linked.sum() > 1 else targets
        self._among = None if len(targets) == links.candidates else targets
        self._born = None if born is None else torch.tensor(plain_times(born))
        if not self._count or len(targets) < 2:
            raise InputError(f"{links.whole.name}: has no links to train on, or only one target. Import more edges.")
        self.evaluations = {name: LinkEvaluation(links, name, settings) for name in self.held_out if settings.evaluate}
        links.release_index()
        self._size, self._by_age = min(self._count, EPOCH_LINKS), None
        if settings.recency:
            self._by_age = latest_first(times_to_split(links.whole, self._own_links().of_all_ranks()))
        self.steps_per_epoch = -(-self._size // settings.batch_size)

    def seeds(self, epoch: int) -> Batches:
        settings, count = self.settings, self._count
        random = np.random.default_rng([settings.seed, epoch, 2])
        if self._by_age is not None:
            # The latest share x of the links gets x ** (1 / (1 + recency)) of the draws.
            drawn = self._by_age[(count * random.random(self._size) ** (1 + settings.recency)).astype(np.int64)]
        else:
            drawn = random.integers(count, size=self._size) if self._size < count else np.arange(count)
        pieces = np.array_split(drawn, 1 + len(drawn) // _PIECE_LINKS)
        pairs = EdgePairs.joined(
            [self._with_loops.take(some + self._before_loops.searchsorted(some, "right")) for some in pieces]
        )
        times = times_to_split(self.learned.graph, pairs) if settings.temporal else None
        ends, size = (pairs.sources, pairs.targets), settings.batch_size
        seeds = pair_batches(
            self.learned.graph, *ends, size, edge_type=self.links.name, times=times, shuffle=True, seed=settings.seed
        )
        return seeds.sample_negatives(settings.negatives, shared=times is None, among=self._among)

    def _own_links(self) -> EdgePairs:
        """Those that this rank holds of the ones that are learned."""
        train = self.learned.train
        return train.take(np.delete(np.arange(len(train)), self._loops)) if len(self._loops) else train

    def loss_sum(self, outputs: Any, batch: Batch) -> Tensor:
        (positive, negative, bias), pairs = outputs, batch.pairs
        assert pairs is not None and pairs.negatives is not None
        real = pairs.negatives != pairs.targets[:, None]
        if self.links.one_type:
            real &= pairs.negatives != pairs.sources[:, None]
        if self._born is not None and pairs.times is not None:  # A node that was not there yet is no candidate.
            self._born = self._born.to(pairs.times.device)  # A captured step calls this on the GPU.
            real &= ~(self._born[pairs.negatives] > pairs.times[:, None])
        return link_loss(positive, torch.where(real, negative, NEVER), bias, self.settings.loss)

    def evaluate(
        self, model: Evaluable, source: GraphSource, splits: Sequence[str], options: InferenceOptions
    ) -> dict[str, Metrics]:
        decoder = model.decoder(replace(source, graph=self.links.graph), options)
        return {name: self.evaluations[name].metrics(decoder, source.ranks) for name in splits}

    def describe(self) -> dict[str, Any]:
        return {"kind": self.settings.task, "classes": [], SCORE: LOGIT}

    def results(self, source: GraphSource) -> dict[str, Any]:
        results: dict[str, Any] = {"split_edges": self.links.sizes()}
        if evaluation := self.evaluations.get("test"):
            scores = evaluation.baseline_metrics(ranks=source.ranks)
            results |= {"ranked_sources": len(evaluation.ranked), "baselines": scores}
        return results


def link_loss(positive: Tensor, negative: Tensor, bias: Tensor, kind: str) -> Tensor:
    """The sum over links, of [links] and [links, negatives]. A link's negatives together weigh as much as it does."""
    loss = (F.softplus(-positive - bias) + F.softplus(negative + bias).mean(1)).sum() / 2
    if kind == "logistic":
        return loss
    return loss + (torch.logaddexp(positive, negative.logsumexp(1)) - positive).sum()
