"""The CPU samples, and the GPU runs the graph layers. Their weights, the tables and the head stay on the host.

Where `CapturedTrainer` takes an encoder's steps, this is how it validates.
"""

import logging
from dataclasses import replace
from typing import Any

from graphmill.layers.device.offload import Offload
from graphmill.models.gnn.base import NeuralModel
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import COPYING
from graphmill.sampling.block import CPU
from graphmill.sampling.device.placement import release_placed
from graphmill.sources.base import GraphSource, Stage
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.support.threads import thread_count

MOST_WORKERS = 8

log = logging.getLogger("graphmill")


class GpuOffload(DataParallel):
    def __init__(self, model: NeuralModel, source: GraphSource, resources: Resources, hardware: Hardware) -> None:
        """Where the CPU samples for the GPU, its cores have nothing else to do."""
        workers = resources.workers or min(MOST_WORKERS, thread_count()) * hardware.on_gpu
        super().__init__(model, source, replace(resources, workers=workers))
        self.given, self.hardware = resources, hardware
        self._offload = model.offload = Offload(hardware.device) if hardware.on_gpu else None

    def results(self) -> dict[str, Any]:
        """Each rank leaves the GPU on its own."""
        left = self.ranks.all_gather_json(self._offload is not None and self._offload.device == CPU)
        if any(left) and not left[0]:
            log.warning(f"the GPU of rank {left.index(True)} ran out of memory, so its layers went on as cpu-cpu")
        return Hardware().results() if any(left) and self.hardware.mode == COPYING else {}

    def stop(self) -> None:
        self._training_stages = {}  # They may hold copies of the graph.
        release_placed()

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        send = {"fetch:send": self._offload.sending_stage(self.model.types_read_on_host())} if self._offload else {}
        return super()._stages(source) | send
