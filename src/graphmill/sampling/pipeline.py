"""The pipeline: seeds are cut into batches, and each batch passes through the stages in order."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.sampling import permutation
from graphmill.sampling.stages import Batch, check_seeds, fetch_stage, move_stage, sample_stage
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.threads import MAX_THREADS, run_serially

_SHUFFLE = -1  # Stands where a hop's number would, so that the order of seeds has a stream of its own.


Stage = Callable[[Batch], Batch]


def batches(seeds: ArrayLike, size: int, *, shuffle: bool = False, seed: int = 0, drop_last: bool = False) -> Batches:
    """Start a pipeline over `seeds`, which are node numbers, such as `graph.splits["train"]`."""
    nodes = np.asarray(seeds)
    if nodes.ndim != 1 or (nodes.size and nodes.dtype.kind not in "iu"):
        raise InputError(f"seeds must be a list of node numbers, not {nodes.dtype} of shape {nodes.shape}.")
    if operator.index(size) < 1:
        raise InputError(f"a batch size of {size} cannot be used. Give at least 1.")
    return Batches(nodes.astype(np.int64), size, shuffle, seed, drop_last)


@dataclass(eq=False, repr=False)
class Batches:
    """A pipeline. Each method returns a longer one, and each `for` loop over it runs the next epoch."""

    _seeds: Array
    _size: int
    _shuffle: bool
    _seed: int
    _drop_last: bool
    _graph: Graph | None = None
    _stages: tuple[Stage, ...] = ()
    _workers: int = 0
    _in_background: int = 0  # How many of the stages run on the workers.
    _next_epoch: int = 0

    def map(self, stage: Callable[[Batch], Batch | None]) -> Batches:
        """Add a stage of your own. It returns a batch, or changes the one it was given and returns None."""

        def apply(batch: Batch) -> Batch:
            result = stage(batch)
            return batch if result is None else result

        return replace(self, _stages=(*self._stages, apply))

    def sample_neighbors(self, graph: Graph, fanout: Sequence[int]) -> Batches:
        """Add a block for each number of `fanout`, the input layer's first.

        Each node gets that many of its incoming edges, uniformly and without replacement; -1 takes them all.
        """
        check_seeds(self._seeds, graph)
        return replace(self.map(sample_stage(graph, fanout)), _graph=graph)

    def fetch(self, *names: str, graph: Graph | None = None, for_seeds: bool | None = None) -> Batches:
        """Put node columns into the batch: labels for the seeds, and other columns for the input nodes.

        `for_seeds` overrides that choice. `graph` is needed only if no stage before has sampled one.
        """
        source = graph or self._graph
        if source is None:
            raise InputError("fetch does not know the graph. Call sample_neighbors first, or give graph=.")
        if self._graph and source.nodes.count != self._graph.nodes.count:
            raise InputError(f"{source.name}: has other nodes than the graph that was sampled. Fetch from that one.")
        return self.map(fetch_stage(source, names, for_seeds))

    def to(self, device: str | torch.device) -> Batches:
        """Move what the batch holds so far to a device."""
        return self.map(move_stage(torch.device(device)))

    def prefetch(self, workers: int = 1) -> Batches:
        """Run the stages so far on background threads, ahead of their use. The batches stay the same."""
        if not 0 <= workers <= MAX_THREADS:
            raise InputError(f"{workers} workers cannot be used. Give a number from 0 to {MAX_THREADS}.")
        return replace(self, _workers=workers, _in_background=len(self._stages) if workers else 0)

    def epoch(self, number: int, start: int = 0) -> Generator[Batch, None, None]:
        """The batches of one epoch, from its batch `start` on. The same arguments always give the same batches."""
        seeds = self._seeds
        if self._shuffle:
            seeds = seeds[permutation(len(seeds), derive_key(self._seed, number, _SHUFFLE))]
        early, late = self._stages[: self._in_background], self._stages[self._in_background :]

        def prepare(index: int) -> Batch:
            part = seeds[index * self._size : (index + 1) * self._size].copy()
            return _through(early, Batch(torch.from_numpy(part), number * len(self) + index, self._seed))

        indices = range(start, len(self))
        for batch in _ahead(prepare, indices, self._workers) if self._workers else map(prepare, indices):
            yield _through(late, batch)

    def __iter__(self) -> Iterator[Batch]:
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def __len__(self) -> int:
        return len(self._seeds) // self._size if self._drop_last else -(-len(self._seeds) // self._size)


def _through(stages: Iterable[Stage], batch: Batch) -> Batch:
    for stage in stages:
        batch = stage(batch)
    return batch


def _ahead(prepare: Callable[[int], Batch], indices: Iterable[int], workers: int) -> Iterator[Batch]:
    """Threads suffice, because the kernels release the GIL; and nothing has to be copied between processes."""
    pool = ThreadPoolExecutor(workers, "graphmill-worker", initializer=run_serially)
    pending: deque[Future[Batch]] = deque()
    try:
        for index in indices:
            pending.append(pool.submit(prepare, index))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
