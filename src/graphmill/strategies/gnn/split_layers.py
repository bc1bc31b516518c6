"""A stack on several ranks, which divide either a batch's seeds alone or each of its layers."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import numpy as np
from torch import Tensor

from graphmill.models.gnn.stack_model import StackModel, only_features
from graphmill.sampling import Batch, Batches
from graphmill.sources.base import GraphSource, SnapshotSource, Stage
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.strategies.gnn.split_pooling import through_split_layer
from graphmill.strategies.gnn.split_routes import ROUTES, split_sample_stage
from graphmill.support.threads import run_serially

_TRIAL_BATCHES = 2
# What dividing the layers costs, as measured on one machine. In multiplications of a product: to send a float and get
# its gradient back, and a layer's exchanges however small. As a share of the step: routing, and waiting more often.
_SEND_COST, _LAYER_COST, _SHARE_LOST = 250, 100e6, 0.1


class SplitLayers(DataParallel):
    """Ranks that divide only the seeds compute a row once each if several read it. Dividing the layers saves that, but
    has to send the rows. Trial batches decide which is done, and the weights are the same either way, to rounding.

    Layers are divided only for settings that are `is_classic`.
    """

    looks_ahead = needs_every_rank = True

    def __init__(self, model: StackModel, source: SnapshotSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self.stack, self.shard, self.split = model.module, source.shard, False
        # Batches may be made on another thread, and hidden rows travel while gradients do.
        self._channel, self._hidden = self.ranks.channel(), self.ranks.channel()

    def start(self, seeds: Callable[[int], Batches]) -> None:
        self._prepare(seeds(0))
        super().start(seeds)

    def batches(self, seeds: Batches, epoch: int, start: int) -> Generator[Batch, None, None]:
        batches = self._counted(super().batches(seeds, epoch, start))
        return _one_ahead(batches) if self.resources.workers and self._has_collective_stages() else batches

    def outputs(self, batch: Batch) -> Tensor:
        h = self._first_layer(batch)
        for at, (layer, block) in enumerate(zip(list(self.stack.graph_layers())[1:], batch.blocks[1:], strict=True)):
            h = (
                through_split_layer(self._hidden, layer, block.host, batch[ROUTES][at], h)
                if self.split
                else layer(block, h)
            )
        return h

    def results(self) -> dict[str, Any]:
        return {"divided": "layers" if self.split else "seeds"}

    def _prepare(self, seeds: Batches) -> None:
        if self.model.settings.is_classic:
            self.split = self._split_pays(*(self._busiest_rank(seeds, split) for split in (False, True)))

    def _trial_batches(self, seeds: Batches, count: int) -> Generator[Batch, None, None]:
        with closing(self.shared(seeds).map(self._sampler(self.source)).epoch(0)) as trials:
            yield from islice(trials, count)

    def _busiest_rank(self, seeds: Batches, split: bool) -> float:
        """The most rows of the first layer that a rank computes for a batch, on average."""
        self.split = split
        rows = np.array([batch.blocks[0].num_dst for batch in self._trial_batches(seeds, _TRIAL_BATCHES)])
        return float(self.ranks.all_gather_equal(rows).max(0).mean())

    def _split_pays(self, by_seeds: float, by_layers: float) -> bool:
        """Each row that a rank no longer computes, it receives."""
        first, fanout, features = next(self.stack.graph_layers()), self.source.sampling.fanout, self.shard.features
        row = 1.5 * sum(weight.numel() for weight in first.parameters())  # The backward product is half as costly.
        gain = (by_seeds - by_layers) * (row - _SEND_COST * first.out_features)
        gain -= _SHARE_LOST * by_layers * row + _LAYER_COST * (len(fanout) - 1)
        # Several workers sample faster than the one that collectives allow. Sparse rows cost little to compute.
        workers, dense = set(self.ranks.all_gather_json(self.resources.workers)), isinstance(features, np.ndarray)
        return by_layers < by_seeds and gain > 0 and dense and workers in ({0}, {1})

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        return {"sample": self._sampler(source), "fetch": self._fetcher()}

    def _sampler(self, source: GraphSource) -> Stage:
        if self.split:
            return split_sample_stage(self.shard, self._channel, source.sampling.fanout)
        return replace(source, ranks=self._channel).sample_stage()

    def _fetcher(self) -> Stage:
        return self.source.fetch_stage()

    def _has_collective_stages(self) -> bool:
        return self.split or self.source.is_collective

    def _counted(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        return batches

    def _first_layer(self, batch: Batch) -> Tensor:
        return cast(Tensor, self.stack.layers[0](batch.blocks[0], self.stack.scaler(only_features(batch))))


def _one_ahead(batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    """Make each batch on another thread while the one before is used.

    Unlike `Batches.prefetch` this keeps their order and cancels nothing: the other ranks count on each collective.
    """
    with ThreadPoolExecutor(1, "graphmill-worker", initializer=run_serially) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch
