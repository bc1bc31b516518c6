"""`Strategy`: who takes which examples, where the layers run, and what the ranks exchange. It knows no task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from graphmill.models.gnn.base import NeuralModel
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.trace import NO_RECORDER
from graphmill.sampling import Batch, Batches
from graphmill.sampling.pipeline import check_workers
from graphmill.sources.base import GraphSource
from graphmill.strategies.gnn.sharded_rows import ShardedRows


@dataclass(frozen=True)
class Resources:
    """What changes a run's speed and size, but not its weights."""

    workers: int = 0
    memory: int | None = None  # of the processes of a machine
    cache: int | None = None  # for a partition's remote rows, or those of features on disk
    direct_io: bool | None = None

    def __post_init__(self) -> None:
        check_workers(self.workers)


class Strategy(ABC):
    """Every rank has one, and calls it alike. Each gives the weights of one process, to rounding."""

    hardware, recorder = Hardware(), NO_RECORDER
    looks_ahead = False  # A batch may be made before the optimiser's step for the one in front of it.
    needs_every_rank = False  # `outputs` is called even on a rank that has no example of the batch.

    def __init__(self, model: NeuralModel, source: GraphSource, resources: Resources) -> None:
        self.model, self.source, self.ranks, self.resources = model, source, source.ranks, resources

    @abstractmethod
    def start(self, seeds: Callable[[int], Batches]) -> None:
        """The costly part of getting ready, before an earlier run is replaced. `seeds` gives an epoch's examples."""

    @abstractmethod
    def batches(self, seeds: Batches, epoch: int, start: int) -> Generator[Batch, None, None]:
        """This rank's share of each training batch, sampled and fetched."""

    @abstractmethod
    def validation_batches(self, seeds: Batches, source: GraphSource) -> Generator[Batch, None, None]:
        """The same with the fanout of `source`."""

    def together(self) -> AbstractContextManager[None]:
        """Around those batches, where a failure on one rank must reach all."""
        return nullcontext()

    def outputs(self, batch: Batch) -> Any:
        return self.model.outputs(batch)

    def after_step(self, batch: Batch) -> None:
        self.model.after_step(self.ranks)

    def optimizer_state(self) -> dict[str, Any]:
        """What belongs in a checkpoint besides Adam's. It is restored in place."""
        return self.model.optimizer_state()

    def sharded_weights(self) -> dict[str, ShardedRows]:
        """Those of the model's buffers of which each rank has a part."""
        return {}

    def results(self) -> dict[str, Any]:
        """About what the ranks sent each other, besides gradients."""
        return {}

    def stop(self) -> None:  # noqa: B027
        """Let go of what only training needs, before the final inference."""
