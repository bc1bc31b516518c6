"""The GPU samples and gathers too, from a copy of the graph in its own memory or in the host's pinned memory."""

from contextlib import AbstractContextManager

from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.stack_model import StackModel
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import PINNED
from graphmill.sampling import Batches
from graphmill.sampling.device import stages
from graphmill.sampling.device.placement import Placement
from graphmill.sources.base import GraphSource, Stage
from graphmill.store import FEATURES
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.gpu import GpuOffload


class GpuResident(GpuOffload):
    """`CapturedTrainer` takes its steps."""

    def __init__(self, model: StackModel, source: GraphSource, resources: Resources, hardware: Hardware) -> None:
        super().__init__(model, source, resources, hardware)
        cache = hardware.spare // 2 if resources.cache is None else resources.cache  # The step's memory comes later.
        self.placement = Placement(hardware.device, hardware.mode == PINNED, cache)

    def device_stages(self) -> list[Stage]:
        return list(self._training_stages.values())

    def together(self) -> AbstractContextManager[None]:
        return self.hardware.together(self.ranks)

    def _prefetched(self, pipeline: Batches) -> Batches:
        return pipeline

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        sample = stages.sample_stage(source.graph, source.sampling.fanout, self.placement)
        return {"sample": sample, "fetch": stages.fetch_stage(source.graph, [FEATURES], False)}


def gpu_strategy(model: NeuralModel, source: GraphSource, resources: Resources, hardware: Hardware) -> GpuOffload:
    if isinstance(model, StackModel) and hardware.resident:
        return GpuResident(model, source, resources, hardware)
    return GpuOffload(model, source, resources, hardware)
