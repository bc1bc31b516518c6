"""The general strategy, for any model on any source: each rank takes a share of a batch's examples."""

from collections.abc import Callable, Generator

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Batches
from graphmill.sources.base import GraphSource, Stage, take_share
from graphmill.strategies.gnn.base import Strategy


class DataParallel(Strategy):
    """One process is its simplest case. The other strategies change its share, its stages or its outputs."""

    def start(self, seeds: Callable[[int], Batches]) -> None:
        self._training_stages = self._stages(self.source)

    def batches(self, seeds: Batches, epoch: int, start: int) -> Generator[Batch, None, None]:
        seeds = self.shared(seeds)
        for name, stage in self._training_stages.items():
            seeds = seeds.map(self.recorder.around(name.partition(":")[0], stage))
        return self._prefetched(seeds).epoch(epoch, start)

    def validation_batches(self, seeds: Batches, source: GraphSource) -> Generator[Batch, None, None]:
        seeds = self.shared(seeds)
        for stage in self._stages(source).values():
            seeds = seeds.map(stage)
        return self._prefetched(seeds).epoch(0)

    def shared(self, seeds: Batches) -> Batches:
        return seeds.map(lambda batch: take_share(batch, self._share(batch) if self.ranks.size > 1 else None))

    def _share(self, batch: Batch) -> Array:
        return self.source.share(batch)

    def _stages(self, source: GraphSource) -> dict[str, Stage]:
        """In a profile, a stage goes by what its name has before any colon."""
        return self.model.stages(source)

    def _has_collective_stages(self) -> bool:
        return self.source.is_collective

    def _prefetched(self, pipeline: Batches) -> Batches:
        """Workers would reach the collectives in another order on each rank."""
        return pipeline if self._has_collective_stages() else pipeline.prefetch(self.resources.workers)
