"""The node task in the three GPU modes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch

from graphmill.inference.device import DeviceInference
from graphmill.layers.device.offload import offloaded, sending_stage
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import PINNED
from graphmill.sampling import Batch, Batches
from graphmill.sampling.device import stages
from graphmill.sampling.device.placement import Placement, release_placed
from graphmill.settings.gnn import Settings
from graphmill.sources.shard import LocalShard
from graphmill.store import FEATURES
from graphmill.strategies.gnn.trainer import GradientSteps
from graphmill.support.threads import thread_count
from graphmill.tasks.supervised import NodeTask, Resources
from graphmill.tasks.targets import Target
from graphmill.training.gnn.gpu_needs import MOST_WORKERS


def with_workers(resources: Resources, hardware: Hardware) -> Resources:
    """Where the CPU samples for the GPU, its cores have nothing else to do."""
    return replace(
        resources, workers=0 if hardware.resident else resources.workers or min(MOST_WORKERS, thread_count())
    )


class DeviceNodeTask(NodeTask):
    def __init__(
        self, shard: LocalShard, target: Target, settings: Settings, resources: Resources, hardware: Hardware
    ) -> None:
        super().__init__(shard, target, settings, with_workers(resources, hardware))
        self.hardware, self.shares = hardware, self._seeds.map(_note_items)
        cache = hardware.spare // 2 if resources.cache is None else resources.cache  # The step's memory comes later.
        self.placement = Placement(hardware.device, hardware.mode == PINNED, cache)
        self._captured: GradientSteps | None = None
        if not resources.memory:  # Only the CPU's inference keeps to a limit.
            self.inference = DeviceInference(self.graph, self.stack, hardware)

    def start(self) -> None:
        if self.hardware.resident:
            from graphmill.strategies.gnn.captured import CapturedSteps

            self._captured = CapturedSteps(self)

    def steps(self) -> GradientSteps:
        return self._captured or super().steps()

    def stop(self) -> None:
        self._captured = None
        release_placed()

    def device_stages(self, fanout: Sequence[int]) -> list[Callable[[Batch], None]]:
        return [
            stages.sample_stage(self.graph, fanout, self.placement),
            stages.fetch_stage(self.graph, [FEATURES], False),
        ]

    def _pipeline(self, seeds: Batches, fanout: Sequence[int], traced: bool) -> Batches:
        if not self.hardware.resident:
            return super()._pipeline(seeds, fanout, traced)
        sample, fetch = self.device_stages(fanout)
        return seeds.map(sample).map(fetch)

    def _prefetched(self, pipeline: Batches) -> Batches:
        return super()._prefetched(pipeline.map(sending_stage(self.hardware.device)))

    def _logits(self, batch: Batch) -> torch.Tensor:
        return cast(torch.Tensor, offloaded(self.stack, batch.blocks, batch[FEATURES], self.hardware.device))


def _note_items(batch: Batch) -> None:
    assert batch.items is not None
    batch.items = torch.from_numpy(batch.items.numpy()[batch["share"]])
