"""Link prediction by sources: an example is a run of one source's links, which shares the work on the source."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.sampling import Batch, Batches, batches
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.histories import histories, offsets_of, spans
from graphmill.sources.sharding import ALONE, Listing, readable, summed, whole_offsets
from graphmill.store import WEIGHT
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.links import EPOCH_LINKS, LinkTask

RUNS = "runs"  # in a batch
EPOCH_STEPS = 8  # at least, in several passes if need be: a validation costs more than a step.
_GROUP_QUERIES = 256  # share their negatives. Each group has its own, so that a step meets much of the catalogue.
_STEP_LINKS = 6144  # of a sequence model, on data that is not small
_LATEST = 0.01  # With recency, this share of the links weighs alike.


class Runs(NamedTuple):
    """A whole batch, of which a rank takes some runs."""

    histories: Csr  # Its weights are the links' in the loss.
    sources: Array  # [runs]
    starts: Array  # [runs], among the entries of `histories`
    stops: Array
    groups: Array  # [runs], ascending
    negatives: Array  # [groups, negatives]

    def take(self, share: slice | Array) -> "Runs":
        columns = self.sources[share], self.starts[share], self.stops[share], self.groups[share]
        return Runs(self.histories, *columns, self.negatives)

    def group_offsets(self) -> Array:
        return self.groups.searchsorted(np.arange(len(self.negatives) + 1))


def usual_batch(links: LinkExamples, model: str, longest: int) -> tuple[int, int]:
    """The runs of a step, and all of them. `longest` is that of a sequence model."""
    degrees = summed(
        links.train.ranks,
        np.bincount(links.train.sources, minlength=links.whole.node_sets[links.edges.source_type].count),
    )
    if model == "sasrec":
        runs, count = int((-(-degrees // longest)).sum()), max(1, int(degrees.sum()))
        return max(1, round(min(_STEP_LINKS, max(256, count / EPOCH_STEPS)) * runs / count)), runs
    # Then the loss costs about as much as the propagation over the whole graph.
    return max(1 << 14, links.graph.num_nodes // 4), int(np.count_nonzero(degrees))


class HistoryTask(LinkTask):
    """A sequence model asks once for each link, in runs as long as it reads. Another asks once for a whole history."""

    def __init__(self, links: LinkExamples, settings: GnnSettings, learned: LinkExamples | None = None) -> None:
        super().__init__(links, settings, learned)
        own = self._own_links()
        pairs = replace(own, columns=own.columns | {WEIGHT: self._weights(own)}).at_sources()
        (matrix, order), listing = histories(links.whole, links.name, pairs), Listing(ALONE, len(pairs))
        if pairs.shards:
            listing = Listing.by_node(pairs.shards[0], matrix.offsets)
            matrix = Csr(whole_offsets(pairs.shards[0], matrix.offsets), listing.array(matrix.indices))
        longest = settings.fanout[0] if settings.model == "sasrec" else listing.count
        counts = -(-np.diff(matrix.offsets) // longest)
        self._sources = np.repeat(np.arange(matrix.rows), counts)
        self._stops = matrix.offsets[self._sources + 1] - longest * spans(0 * counts, counts)[0]
        self._starts = np.maximum(self._stops - longest, matrix.offsets[self._sources])
        # A run weighs 1 on average, so the loss that is reported is a link's.
        weights = pairs.columns[WEIGHT]
        weights = weights[order] * len(self._stops) / summed(pairs.ranks, weights.sum(keepdims=True))
        self._histories = matrix._replace(weights=listing.array(weights.astype(np.float32)))
        self._candidates = np.arange(links.candidates) if self._among is None else self._among
        self._steps_per_pass = -(-len(self._stops) // settings.batch_size)
        self._passes = -(-EPOCH_STEPS // self._steps_per_pass)
        self.steps_per_epoch = self._passes * self._steps_per_pass

    def seeds(self, epoch: int) -> Batches:
        """The batches are of one size, since a small last one would take as large a step."""
        random, count = np.random.default_rng([self.settings.seed, epoch, 2]), len(self._stops)
        size = -(-count // self._steps_per_pass)
        passes = [np.resize(random.permutation(count), size * self._steps_per_pass) for _ in range(self._passes)]
        return batches(np.concatenate(passes), size, seed=self.settings.seed).map(self._describe)

    def loss_sum(self, outputs: Any, batch: Batch) -> Tensor:
        """The model gives the loss itself, since its scores would not fit in the cache."""
        return outputs  # type: ignore[no-any-return]

    def _weights(self, pairs: EdgePairs) -> Array:
        """Of this rank's links: the density of `LinkTask`'s draws."""
        weights, listing = np.ones(len(pairs)), pairs.listing()
        for start in range(0, 0 if self._by_age is None else listing.count, EPOCH_LINKS):
            ages = np.arange(start, min(start + EPOCH_LINKS, listing.count))
            own, links = listing.find(self._by_age[ages])  # type: ignore[index]
            weights[links] = (ages[own] / max(1, listing.count - 1)).clip(_LATEST) ** (
                1 / (1 + self.settings.recency) - 1
            )
        return weights

    def _describe(self, batch: Batch) -> None:
        runs, count = batch.seeds.numpy(), self.settings.negatives
        starts, stops = self._starts[runs], self._stops[runs]
        queries = stops - starts if self.settings.model == "sasrec" else np.ones(len(runs), np.int64)
        groups = offsets_of(queries)[:-1] // _GROUP_QUERIES
        random, shape = (
            np.random.default_rng([batch.seed, batch.step, 3]),
            (groups[-1] + 1, min(count, len(self._candidates))),
        )
        # In turn from a shuffled catalogue, so that no target is pushed away more often than another.
        drawn = random.choice(self._candidates, min(len(self._candidates), shape[0] * shape[1]), replace=False)
        past = self._histories
        if self.learned.train.shards:  # A run also reads the link before its first.
            links = spans(np.maximum(starts - 1, 0), stops)[0]
            past = Csr(past.offsets, readable(past.indices, links), readable(past.weights, links))  # type: ignore[arg-type]
        batch[RUNS] = Runs(past, self._sources[runs], starts, stops, groups, np.resize(drawn, shape))
