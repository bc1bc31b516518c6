"""The labelled nodes that a stream learns a slice from."""

from dataclasses import dataclass

import numpy as np
import torch

from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.sampling import Batch, Batches, batches

_ORDER = 1  # A stream of draws


@dataclass(frozen=True)
class SliceExamples:
    """The nodes of a `SegmentSource`. Their batches are of even size: a slice has too few to spare a tiny last one."""

    count: int
    seed: int

    @property
    def splits(self) -> dict[str, Array]:
        return {"train": np.arange(self.count)}

    def batches(self, rows: Array, size: int, *, shuffle: bool = False) -> Batches:
        steps = -(-len(rows) // size)

        def fill(batch: Batch) -> None:
            epoch, number = divmod(batch.step, steps)
            first, stop = (len(rows) * at // steps for at in (number, number + 1))
            key = derive_key(self.seed, _ORDER, epoch)
            items = shuffled_range(key, first, stop, len(rows)) if shuffle else np.arange(first, stop)
            batch.seeds, batch.items = torch.from_numpy(rows[items]), torch.from_numpy(items)

        return batches(np.arange(steps), 1, seed=self.seed).map(fill)
