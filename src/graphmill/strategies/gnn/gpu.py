"""The CPU samples, and the GPU runs the graph layers. Their weights, the tables and the head stay on the host."""

from dataclasses import replace

from graphmill.layers.device.offload import sending_stage
from graphmill.models.gnn.base import NeuralModel
from graphmill.runtime.hardware import Hardware
from graphmill.sampling.device.placement import release_placed
from graphmill.sources.base import GraphSource, Stage
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.support.threads import thread_count

MOST_WORKERS = 8


class GpuOffload(DataParallel):
    def __init__(self, model: NeuralModel, source: GraphSource, resources: Resources, hardware: Hardware) -> None:
        """Where the CPU samples for the GPU, its cores have nothing else to do."""
        workers = 0 if hardware.resident else resources.workers or min(MOST_WORKERS, thread_count())
        super().__init__(model, source, replace(resources, workers=workers))
        self.hardware, model.device = hardware, hardware.device

    def stop(self) -> None:
        self._training_stages = {}  # They may hold copies of the graph.
        release_placed()

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        send = sending_stage(self.hardware.device, self.model.types_read_on_host())
        return super()._stages(source) | {"fetch:send": send}
