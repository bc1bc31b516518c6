"""What the tasks on a `Network` share: the optimisers, the ranks' shares, and the choice of the best epoch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphmill.inference.layerwise import room_for_layers
from graphmill.layers.device.offload import sending_stage
from graphmill.models.gnn.building import sampling_stage
from graphmill.models.gnn.network import Network, items_of
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.loop import Validation
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.trace import NO_RECORDER
from graphmill.sampling import Batch, Batches
from graphmill.store import Graph
from graphmill.strategies.gnn.gpu import with_workers
from graphmill.strategies.gnn.trainer import GradientSteps, Step
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.supervised import Resources, as_validation
from graphmill.tasks.targets import Metrics, Target


class NetworkTask(ABC):
    """Every rank takes its share of each batch and of each evaluation. It holds the graph and the tables whole."""

    steps_per_epoch: int
    hardware = Hardware()
    target: Target | None = None
    excludes = True  # A batch's own edges are kept out of its samples.

    def __init__(self, graph: Graph, network: Network, visible: Visibility, ranks: Ranks, resources: Resources) -> None:
        """`graph` is the one that carries the messages."""
        self.graph, self.network, self.ranks, self.resources = graph, network, ranks, resources
        self.settings, self.recorder = network.settings, NO_RECORDER
        self.model: torch.nn.Module = network
        network.ranks = ranks
        self._start_network(visible)
        self.optimizer = Adam(network, self.settings.lr, self.settings.weight_decay)
        self.learned_types = [name for name, one in network.named_inputs() if one.learns]
        self._learned = [one for _, one in network.named_inputs() if one.learns]
        self._stages = self._make_stages()

    @abstractmethod
    def seeds(self, epoch: int) -> Batches: ...

    @abstractmethod
    def loss_sum(self, batch: Batch) -> torch.Tensor: ...

    @abstractmethod
    def score(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]: ...

    def use(self, hardware: Hardware) -> None:
        """On a GPU, the graph layers run there. The tables and the head stay on the CPU."""
        if hardware.on_gpu:
            self.hardware = self.network.hardware = hardware
            self.resources = with_workers(self.resources, hardware)
            projected = [name for name, one in self.network.named_inputs() if not one.is_plain]
            self._stages["send"] = sending_stage(hardware.device, projected)

    def room_for_layers(self) -> int | None:
        embeddings = 4 * self.settings.hidden * self.graph.num_nodes
        return room_for_layers(self.graph, self.resources.memory, self.ranks.local_size, embeddings)

    def report(self) -> dict[str, Any]:
        """Further results, once training has ended."""
        return {}

    # What `NodeTask` has, and these do not need.

    def start(self) -> None: ...  # noqa: B027

    def stop(self) -> None: ...  # noqa: B027

    def traffic(self) -> dict[str, Any]:
        return {}

    # As a task of `GradientSteps`.

    def steps(self) -> GradientSteps:
        return GradientSteps(self, self.settings.seed, self.ranks, self.recorder)

    def batches(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        pipeline = self.seeds(epoch).map(self._take_share)
        for name, stage in self._stages.items():
            pipeline = pipeline.map(self.recorder.around("fetch" if name == "send" else name, stage))
        return pipeline.prefetch(self.resources.workers).epoch(epoch, start)

    def backward(self, batch: Batch) -> Step:
        if not len(items_of(batch)):  # There were fewer examples than ranks.
            return Step(0.0, 0, 0)
        loss = self.loss_sum(batch)
        (loss / batch["whole_size"]).backward()
        return Step(loss.item(), len(items_of(batch)), sum(block.num_edges for block in batch.blocks))

    def after_step(self, batch: Batch) -> None:
        for one in self._learned:
            one.update(self.settings.embedding_lr, self.ranks)

    def extra_state(self) -> dict[str, Any]:
        return {f"accumulators.{number}": one.accumulators for number, one in enumerate(self._learned)}

    def validate(self) -> Validation | None:
        if not self.settings.evaluate:
            return None
        metrics = self.score(["valid"], self.room_for_layers())["valid"]
        figures = np.array([value or 0.0 for value in metrics.values()])
        self.ranks.broadcast(figures)  # Ranks on different processors round differently, and must stop together.
        agreed = zip(metrics.items(), figures.tolist(), strict=True)
        return as_validation(
            {name: None if own is None else first for (name, own), first in agreed}, self.settings.metric
        )

    def _start_network(self, visible: Visibility) -> None:
        self.network.start(self.graph, visible)

    def _make_stages(self) -> dict[str, Callable[[Batch], None]]:
        sample = sampling_stage(self.graph, self.settings, exclude=self.excludes)
        return {"sample": sample, "fetch": self.network.fetch_stage(self.graph, exclude=self.excludes)}

    def _take_share(self, batch: Batch) -> None:
        batch["whole_size"] = size = len(items_of(batch))
        if self.ranks.size == 1:
            return
        share = torch.from_numpy(np.arange(self.ranks.rank, size, self.ranks.size))
        batch.items = torch.from_numpy(items_of(batch))[share]
        if batch.pairs is None:
            batch.seeds, batch.times = batch.seeds[share], None if batch.times is None else batch.times[share]
        else:
            batch.pairs = batch.pairs.take(share)
