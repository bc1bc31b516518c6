"""Link prediction by sources: an example is a run of one source's links, which shares the work on the source."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.sampling import Batch, Batches, batches
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.histories import histories, offsets_of, spans
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.links import LinkTask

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
    degrees = np.bincount(links.train.sources, minlength=1)
    if model == "sasrec":
        runs, count = int((-(-degrees // longest)).sum()), max(1, len(links.train))
        return max(1, round(min(_STEP_LINKS, max(256, count / EPOCH_STEPS)) * runs / count)), runs
    # Then the loss costs about as much as the propagation over the whole graph.
    return max(1 << 14, links.graph.num_nodes // 4), int(np.count_nonzero(degrees))


class HistoryTask(LinkTask):
    """A sequence model asks once for each link, in runs as long as it reads. Another asks once for a whole history."""

    def __init__(self, links: LinkExamples, settings: GnnSettings, learned: LinkExamples | None = None) -> None:
        super().__init__(links, settings, learned)
        matrix, order = histories(links.whole, links.name, self._train)
        weights = np.ones(len(order))
        if self._by_age is not None:  # The density of `LinkTask`'s draws.
            weights[self._by_age] = np.linspace(0, 1, len(order)).clip(_LATEST) ** (1 / (1 + settings.recency) - 1)
        longest = settings.fanout[0] if settings.model == "sasrec" else len(order)
        counts = -(-np.diff(matrix.offsets) // longest)
        self._sources = np.repeat(np.arange(matrix.rows), counts)
        self._stops = matrix.offsets[self._sources + 1] - longest * spans(0 * counts, counts)[0]
        self._starts = np.maximum(self._stops - longest, matrix.offsets[self._sources])
        # A run weighs 1 on average, so the loss that is reported is a link's.
        self._histories = matrix._replace(
            weights=(weights[order] * len(self._stops) / weights.sum()).astype(np.float32)
        )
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
        batch[RUNS] = Runs(self._histories, self._sources[runs], starts, stops, groups, np.resize(drawn, shape))
