"""Node classification and regression on a graph of one type, as a task of the training loop."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from graphmill.inference.distributed import Inference
from graphmill.inference.layerwise import room_for_layers
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.building import build_model, sampler_options
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.loop import Validation
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.trace import NO_RECORDER
from graphmill.sampling import Batch, Batches, batches
from graphmill.sampling.stages import fetch_stage, sample_stage
from graphmill.settings.gnn import HISTORY_MODELS, MEAN_MODELS, Settings
from graphmill.sources.shard import LocalShard
from graphmill.store import FEATURES, LABEL
from graphmill.strategies.gnn.trainer import GradientSteps, Step
from graphmill.tasks.examples.visibility import visible_nodes
from graphmill.tasks.targets import Metrics, Target
from graphmill.training.gnn.defaults import is_large

_LOWER_IS_BETTER = ("loss", "rmse", "mae")


def as_validation(metrics: Metrics, metric: str) -> Validation:
    """The loss breaks ties, and decides alone where the metric is undefined on this split."""
    chosen, loss = metrics[metric] or 0.0, metrics["loss"] or 0.0
    scores = [-chosen if metric in _LOWER_IS_BETTER else chosen, -loss]
    return Validation({f"valid_{name}": value for name, value in metrics.items()}, scores)


@dataclass(frozen=True)
class Resources:
    """What changes a run's speed and size, but not its weights."""

    workers: int = 0
    memory: int | None = None  # of the processes of a machine
    cache: int | None = None  # for a partition's remote rows, or those of features on disk
    direct_io: bool | None = None


class NodeTask:
    """Every rank builds it and calls it alike, and takes its share of each batch and of inference."""

    hardware = Hardware()

    def __init__(self, shard: LocalShard, target: Target, settings: Settings, resources: Resources) -> None:
        self.shard, self.graph, self.ranks, self.recorder = shard, shard.graph, shard.ranks, NO_RECORDER
        self.target, self.settings, self.resources = target, settings, resources
        train = self.graph.splits["train"]
        self.stack = build_model(settings, shard.features.shape[1], target.classes)
        self.stack.scaler.fit(shard, visible_nodes(self.graph))
        self.model: torch.nn.Module = self.stack
        self.inference = Inference(shard, self.stack)
        self.optimizer = Adam(self.model, settings.lr, settings.weight_decay)
        self.class_weights = target.balancing_weights(train) if settings.class_weights == "balanced" else None
        self._seeds = batches(train, settings.batch_size, shuffle=True, seed=settings.seed).map(self._take_share)
        self.steps_per_epoch = len(self._seeds)
        self._seeds.prefetch(resources.workers)  # A number that cannot be used is refused now.

    def start(self) -> None:
        """The costly part of getting ready: after bad input has failed, and before an earlier run is replaced."""

    def stop(self) -> None:
        """Let go of what only training needs, before the final inference."""

    def steps(self) -> GradientSteps:
        return GradientSteps(self, self.settings.seed, self.ranks, self.recorder)

    def batches(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        return self._pipeline(self._seeds, self.settings.fanout, traced=True).epoch(epoch, start)

    def backward(self, batch: Batch) -> Step:
        loss = self.target.loss_sum(self._logits(batch), batch[LABEL], self.class_weights)
        (loss / batch["whole_size"]).backward()
        return Step(loss.item(), len(batch.seeds), sum(block.num_edges for block in batch.blocks))

    def traffic(self) -> dict[str, Any]:
        """Results about what the ranks sent each other, besides gradients."""
        return {}

    def validate(self) -> Validation | None:
        if not self.settings.evaluate:
            return None
        fanout = self._validation_fanout()
        metrics = (
            self._score_sampled("valid", fanout)
            if fanout
            else self.score_exactly(["valid"], self.room_for_layers())["valid"]
        )
        return as_validation(metrics, self.settings.metric)

    def room_for_layers(self) -> int | None:
        return room_for_layers(self.graph, self.resources.memory, self.ranks.local_size)

    def score_exactly(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]:
        """By inference over the whole graph."""
        nodes = {name: np.sort(self.graph.splits[name]) for name in splits}
        condensed = self.inference.condensed(nodes, self.target.condense, memory, scratch)
        if self.inference.ranks.size < self.ranks.size:  # Each did the whole, and rank 0's counts.
            for rows in condensed.values():
                self.ranks.broadcast(rows)
        return {name: self.target.score(condensed[name], nodes[name]) for name in splits}

    def _validation_fanout(self) -> list[int] | None:
        """None for inference over the whole graph. The models of plain means never validate on a sample."""
        settings = self.settings
        if settings.model in MEAN_MODELS:  # Over several hops, batches would read most of the graph again and again.
            return [-1] if settings.model in HISTORY_MODELS and len(settings.fanout) == 1 else None
        return settings.fanout if is_large(self.graph) else None

    def _score_sampled(self, split: str, fanout: Sequence[int]) -> Metrics:
        """With the same samples each time, so that epochs differ by their weights alone."""
        nodes, size = self.graph.splits[split], self.settings.test_batch_size or self.settings.batch_size
        seeds, condensed = batches(nodes, size, seed=self.settings.seed).map(self._take_share), self._no_scores(nodes)
        with evaluating(self.model):
            for batch in self._pipeline(seeds, fanout, traced=False).epoch(0):
                share = self.target.condense(self._logits(batch).numpy(), batch.seeds.numpy())
                condensed[batch.step * size + batch["share"]] = share
        return self._score_together(condensed, nodes)

    def _no_scores(self, nodes: Array) -> Array:
        width = self.target.condense(np.zeros((0, self.target.classes), np.float32), nodes[:0]).shape[1]
        return np.zeros((len(nodes), width), np.float32)

    def _score_together(self, condensed: Array, nodes: Array) -> Metrics:
        """Each row was filled by one rank and is zero on the others, so each node counts once, in any metric."""
        self.ranks.all_reduce(condensed)
        return self.target.score(condensed, nodes)

    def _take_share(self, batch: Batch) -> None:
        seeds = batch.seeds.numpy()
        batch["whole_size"], batch["share"] = len(seeds), self._share_of(seeds)
        batch.seeds = torch.from_numpy(seeds[batch["share"]])

    def _pipeline(self, seeds: Batches, fanout: Sequence[int], traced: bool) -> Batches:
        for name, stage in ("sample", self._sampler(fanout)), ("fetch", self._fetcher()):
            seeds = seeds.map(self.recorder.around(name, stage) if traced else stage)
        return self._prefetched(seeds)

    # What differs where the graph is divided.

    def _logits(self, batch: Batch) -> torch.Tensor:
        return cast(torch.Tensor, self.model(batch.blocks, batch[FEATURES]))

    def _share_of(self, seeds: Array) -> Array:
        """The positions in a batch that this rank takes."""
        return np.arange(self.ranks.rank, len(seeds), self.ranks.size)

    def _sampler(self, fanout: Sequence[int]) -> Callable[[Batch], None]:
        return sample_stage(self.graph, fanout, **sampler_options(self.settings))

    def _fetcher(self) -> Callable[[Batch], None]:
        return fetch_stage(self.graph, [FEATURES, LABEL])

    def _prefetched(self, pipeline: Batches) -> Batches:
        return pipeline.prefetch(self.resources.workers)
