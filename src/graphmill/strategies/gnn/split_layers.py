"""Node classification on several ranks, which divide either a batch's seeds alone or each of its layers."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, cast

import numpy as np
from torch import Tensor

from graphmill.sampling import Batch, Batches
from graphmill.settings.gnn import Settings
from graphmill.sources.partition import one_ahead
from graphmill.sources.shard import LocalShard
from graphmill.store import FEATURES
from graphmill.strategies.gnn.split_pooling import through_split_layer
from graphmill.strategies.gnn.split_routes import ROUTES, split_sample_stage
from graphmill.tasks.supervised import NodeTask, Resources
from graphmill.tasks.targets import Target

_TRIAL_BATCHES = 2
# What dividing the layers costs, as measured on one machine. In multiplications of a product: to send a float and get
# its gradient back, and a layer's exchanges however small. As a share of the step: routing, and waiting more often.
_SEND_COST, _LAYER_COST, _SHARE_LOST = 250, 100e6, 0.1


class SplitTask(NodeTask):
    """Ranks that divide only the seeds compute a row once each if several read it. Dividing the layers saves that, but
    has to send the rows. Trial batches decide which is done, and the weights are the same either way, to rounding.

    Layers are divided only for settings that are `is_classic`.
    """

    looks_ahead = True

    def __init__(self, shard: LocalShard, target: Target, settings: Settings, resources: Resources) -> None:
        super().__init__(shard, target, settings, resources)
        self.split = False
        # Batches may be made on another thread, and hidden rows travel while gradients do.
        self._channel, self._hidden = self.ranks.channel(), self.ranks.channel()

    def start(self) -> None:
        if self.settings.is_classic:
            self.split = self._split_pays(*(self._busiest_rank(split) for split in (False, True)))

    def batches(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        batches = self._made(epoch, start)
        return one_ahead(batches) if self.resources.workers and self._collective_batches() else batches

    def traffic(self) -> dict[str, Any]:
        return {"divided": "layers" if self.split else "seeds"}

    def _busiest_rank(self, split: bool) -> float:
        """The most rows of the first layer that a rank computes for a batch, on average."""
        self.split = split
        with closing(self._seeds.map(self._sampler(self.settings.fanout)).epoch(0)) as trials:
            rows = np.array([batch.blocks[0].num_dst for batch in islice(trials, _TRIAL_BATCHES)])
        return float(self.ranks.all_gather_equal(rows).max(0).mean())

    def _split_pays(self, by_seeds: float, by_layers: float) -> bool:
        """Each row that a rank no longer computes, it receives."""
        first, fanout, features = next(self.stack.graph_layers()), self.settings.fanout, self.shard.features
        row = 1.5 * sum(weight.numel() for weight in first.parameters())  # The backward product is half as costly.
        gain = (by_seeds - by_layers) * (row - _SEND_COST * first.out_features)
        gain -= _SHARE_LOST * by_layers * row + _LAYER_COST * (len(fanout) - 1)
        # Several workers sample faster than the one that collectives allow. Sparse rows cost little to compute.
        workers, dense = set(self.ranks.all_gather_json(self.resources.workers)), isinstance(features, np.ndarray)
        return by_layers < by_seeds and gain > 0 and dense and workers in ({0}, {1})

    def _collective_batches(self) -> bool:
        return self.split

    def _made(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        return super().batches(epoch, start)

    def _logits(self, batch: Batch) -> Tensor:
        return self._through_later_layers(batch, self._first_layer(batch)) if self.split else super()._logits(batch)

    def _first_layer(self, batch: Batch) -> Tensor:
        return cast(Tensor, self.stack.layers[0](batch.blocks[0], self.stack.scaler(batch[FEATURES])))

    def _through_later_layers(self, batch: Batch, h: Tensor) -> Tensor:
        for at, (layer, block) in enumerate(zip(list(self.stack.graph_layers())[1:], batch.blocks[1:], strict=True)):
            if self.split:
                h = through_split_layer(self._hidden, layer, block.host, batch[ROUTES][at], h)
            else:
                h = layer(block, h)
        return h

    def _sampler(self, fanout: Sequence[int]) -> Callable[[Batch], None]:
        return split_sample_stage(self.shard, self._channel, fanout) if self.split else super()._sampler(fanout)

    def _prefetched(self, pipeline: Batches) -> Batches:
        """Its workers would reach the collectives in another order on each rank."""
        return pipeline if self._collective_batches() else super()._prefetched(pipeline)
