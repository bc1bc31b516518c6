"""The pipeline: seeds are cut into batches, and each batch passes through the stages in order."""

from __future__ import annotations

import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphmill.kernels import gpu
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.sampling import permutation
from graphmill.sampling.batch import Batch, Pairs
from graphmill.sampling.checks import check_nodes, edge_type_of, end_types, is_typed, node_numbers
from graphmill.sampling.device import stages as device_stages
from graphmill.sampling.edge_columns import as_times, check_dated, seed_times
from graphmill.sampling.pairs import negative_stage
from graphmill.sampling.read_ahead import reading_ahead
from graphmill.sampling.sampler import Fanout, Temporal
from graphmill.sampling.stages import fetch_stage, sample_stage, typed_fetch_stage
from graphmill.sampling.walks import walk_stage
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.threads import MAX_THREADS, run_serially

_SHUFFLE = -1  # Stands where a hop's number would, so that the order of seeds has a stream of its own.


Stage = Callable[[Batch], Batch]


def batches(
    seeds: ArrayLike,
    size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    node_type: str | None = None,
    times: ArrayLike | None = None,
) -> Batches:
    """Start a pipeline over `seeds`, which are node numbers, such as `graph.splits["train"]`.

    A graph of several node types needs their `node_type`. With `times`, each seed sees only what came before its own.
    """
    nodes = node_numbers(seeds, "seeds")
    given = _Seeds(nodes, node_type, *_times(times, len(nodes)))
    return Batches(given, _check_size(size), shuffle, seed, drop_last)


def pair_batches(
    graph: Graph,
    sources: ArrayLike,
    targets: ArrayLike,
    size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    edge_type: str | None = None,
    times: ArrayLike | None = None,
) -> Batches:
    """Start a pipeline over pairs of nodes, which may or may not be edges of the graph. See `Batch.pairs`."""
    name = edge_type_of(graph, edge_type)
    source_type, target_type = end_types(graph, graph.edge_sets[name])
    origins = check_nodes(node_numbers(sources, "sources"), graph, source_type)
    ends = check_nodes(node_numbers(targets, "targets"), graph, target_type)
    if len(origins) != len(ends):
        raise InputError(f"{len(origins):,} sources and {len(ends):,} targets are not pairs. Give as many of each.")
    given = _Seeds(origins, source_type, *_times(times, len(ends)), ends, (name, source_type, target_type))
    return Batches(given, _check_size(size), shuffle, seed, drop_last, graph)


@dataclass(frozen=True, eq=False)
class _Seeds:
    nodes: Array
    node_type: str | None
    times: Array | None
    dated: bool  # whether they were given as dates
    targets: Array | None = None  # of pairs, whose sources are `nodes`
    types: tuple[str, str, str] = ("", "", "")  # of pairs: the edge's, the source's and the target's

    def batch(self, items: Array, step: int, seed: int) -> Batch:
        nodes, times = torch.from_numpy(self.nodes[items]), None
        if self.times is not None:
            times = torch.from_numpy(self.times[items])
        pairs = (
            None if self.targets is None else Pairs(*self.types, nodes, torch.from_numpy(self.targets[items]), times)
        )
        return Batch(
            nodes, step, seed, node_type=self.node_type, times=times, items=torch.from_numpy(items), pairs=pairs
        )


class _Move(NamedTuple):
    """A pipeline's last `.to`."""

    device: torch.device
    pinned: bool | None
    at: int  # among the stages
    sampled: bool = False  # The blocks are the GPU's own.
    on_host: bool = False  # A stage after it has no kernel.


class _Parts(NamedTuple):
    before: Batches
    after: tuple[Stage, ...]
    device: torch.device
    graph: Graph


@dataclass(eq=False, repr=False)
class Batches:
    """A pipeline. Each method returns a longer one, and each `for` loop over it runs the next epoch."""

    _seeds: _Seeds
    _size: int
    _shuffle: bool
    _seed: int
    _drop_last: bool
    _graph: Graph | None = None
    _stages: tuple[Stage, ...] = ()
    _workers: int = 0
    _in_background: int = 0  # How many of the stages run on the workers.
    _next_epoch: int = 0
    _move: _Move | None = None

    def map(self, stage: Callable[[Batch], Batch | None]) -> Batches:
        """Add a stage of your own. It returns a batch, or changes the one it was given and returns None."""

        def apply(batch: Batch) -> Batch:
            result = stage(batch)
            return batch if result is None else result

        return dataclasses.replace(self, _stages=(*self._stages, apply))

    def sample_neighbors(
        self,
        graph: Graph,
        fanout: Fanout,
        *,
        replace: bool = False,
        weight: str | None = None,
        temporal: Temporal | None = None,
        strict: bool = True,
        labor: bool = False,
        exclude: bool = True,
        reverse: Sequence[str] | None = None,
    ) -> Batches:
        """Add a block for each number of `fanout`, the input layer's first.

        Each node gets that many of its incoming edges of each type, uniformly and without replacement; -1 takes them
        all. A dict gives each edge type its own numbers.

        Args:
            replace: Draw with replacement.
            weight: Draw in proportion to this edge column.
            temporal: Of the edges before a seed's time, draw a "uniform" sample (the default), or the most "recent".
            strict: False also admits edges at the seed's own time.
            labor: Have nodes agree on their neighbours, so that the batch has fewer rows.
            exclude: For pairs, keep their own edges and the reverses of those out of every hop.
            reverse: The edge types that hold those reverses, if their names do not say so.
        """
        seeds = self._seeds
        check_nodes(seeds.nodes, graph, seeds.node_type)
        if seeds.dated:
            check_dated(graph)
        if seeds.targets is not None:
            edge_type_of(graph, seeds.types[0])
        method = {"replace": replace, "weight": weight, "temporal": temporal, "strict": strict, "labor": labor}
        stage = sample_stage(graph, fanout, None, exclude=exclude, reverse=reverse, parallel=False, **method)
        move, special = self._move, replace or weight or temporal or labor
        plain = not special and seeds.targets is None and seeds.times is None
        if not (move and plain and gpu.runs_on(move.device) and device_stages.has_sampler(graph, fanout)):
            return dataclasses.replace(self._on_host(stage, keeps_blocks=False), _graph=graph)
        placement = device_stages.choose_placement(graph, move.device, move.pinned)
        longer = self.map(device_stages.sample_stage(graph, fanout, placement))
        return dataclasses.replace(
            longer, _graph=graph, _move=move._replace(sampled=self._graph is None or move.sampled)
        )

    def sample_negatives(self, count: int, *, shared: bool = False, among: ArrayLike | None = None) -> Batches:
        """Give each pair `count` other targets: nodes of the target's type, or of `among`, drawn uniformly.

        With `shared`, the batch draws one set for all its pairs, which takes far fewer rows.
        """
        if self._graph is None or self._seeds.targets is None:
            raise InputError("negatives are drawn for pairs. Start the pipeline with pair_batches.")
        return self._on_host(negative_stage(self._graph, count, shared=shared, among=among))

    def random_walks(
        self,
        graph: Graph,
        length: int,
        *,
        p: float = 1.0,
        q: float = 1.0,
        weight: str | None = None,
        edge_type: str | None = None,
    ) -> Batches:
        """Put a walk from each seed into `batch["walks"]`, as `graphmill.random_walks` makes them."""
        return dataclasses.replace(self._on_host(walk_stage(graph, length, p, q, weight, edge_type)), _graph=graph)

    def fetch(
        self, *names: str, graph: Graph | None = None, for_seeds: bool | None = None, node_type: str | None = None
    ) -> Batches:
        """Put node columns into the batch: labels for the seeds, and other columns for the input nodes.

        `for_seeds` overrides that choice. `graph` is needed only if no stage before has sampled one. Of several node
        types, the columns are those of `node_type`, or else of the seeds' type.
        """
        source = self._source(graph)
        own_type = node_type or (self._seeds.node_type if len(source.node_sets) > 1 else None)
        stage = fetch_stage(source, names, for_seeds, own_type)
        if self._move and self._move.sampled and device_stages.can_fetch(source, names):
            return self.map(device_stages.fetch_stage(source, names, for_seeds))
        return self._on_host(stage)

    def fetch_by_type(self, *names: str, graph: Graph | None = None) -> Batches:
        """Put the input nodes' columns into the batch, each as a dict by node type: what typed layers take."""
        return self._on_host(typed_fetch_stage(self._source(graph), names))

    def to(self, device: str | torch.device, *, pinned: bool | None = None) -> Batches:
        """Move what the batch holds so far to a device, and run the later stages there.

        On a GPU, those stages read a copy of the graph: in the GPU's memory, or with `pinned` in the host's. By
        default it is pinned if it would take over half of the GPU's free memory.
        """
        move = _Move(gpu.resolve(device), pinned, len(self._stages))
        return dataclasses.replace(self.map(device_stages.move_stage(move.device)), _move=move)

    def prefetch(self, workers: int = 1) -> Batches:
        """Run the stages so far on background threads, ahead of their use. The batches stay the same."""
        check_workers(workers)
        return dataclasses.replace(self, _workers=workers, _in_background=len(self._stages) if workers else 0)

    def epoch(self, number: int, start: int = 0) -> Generator[Batch, None, None]:
        """The batches of one epoch, from its batch `start` on. The same arguments always give the same batches."""
        count = len(self._seeds.nodes)
        order = permutation(count, derive_key(self._seed, number, _SHUFFLE)) if self._shuffle else np.arange(count)
        early, late = self._stages[: self._in_background], self._stages[self._in_background :]

        def prepare(index: int) -> Batch:
            items = order[index * self._size : (index + 1) * self._size].copy()
            return _through(early, self._seeds.batch(items, number * len(self) + index, self._seed))

        indices = range(start, len(self))
        prepared = _ahead(prepare, indices, self._workers) if self._workers else (prepare(at) for at in indices)
        with closing(prepared):
            yield from reading_ahead(_through(late, batch) for batch in prepared)

    def __iter__(self) -> Iterator[Batch]:
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def __len__(self) -> int:
        count = len(self._seeds.nodes)
        return count // self._size if self._drop_last else -(-count // self._size)

    def _on_host(self, stage: Callable[[Batch], None], keeps_blocks: bool = True) -> Batches:
        if (move := self._move) is None or move.device.type != gpu.KIND:
            return self.map(stage)
        move = move._replace(on_host=True, sampled=move.sampled and keeps_blocks)
        return dataclasses.replace(self.map(device_stages.through_host(stage, move.device)), _move=move)

    def _around_move(self) -> _Parts | None:
        """None unless all the sampling and fetching is done by the GPU."""
        if (move := self._move) is None or self._graph is None or move.on_host or not move.sampled:
            return None
        before = dataclasses.replace(self, _stages=self._stages[: move.at], _move=None)
        return _Parts(before, self._stages[move.at + 1 :], move.device, self._graph)

    def _source(self, graph: Graph | None) -> Graph:
        source = graph or self._graph
        if source is None:
            raise InputError("fetch does not know the graph. Call sample_neighbors first, or give graph=.")
        if self._graph and _counts(source) != _counts(self._graph):
            raise InputError(f"{source.name}: has other nodes than the graph that was sampled. Fetch from that one.")
        return source


def _counts(graph: Graph) -> int | dict[str, int]:
    return {name: nodes.count for name, nodes in graph.node_sets.items()} if is_typed(graph) else graph.num_nodes


def _times(times: ArrayLike | None, count: int) -> tuple[Array | None, bool]:
    if times is None:
        return None, False
    array = as_times(times)
    return seed_times(array, count), array.dtype.kind == "M"


def check_workers(workers: int) -> None:
    if not 0 <= workers <= MAX_THREADS:
        raise InputError(f"{workers} workers cannot be used. Give a number from 0 to {MAX_THREADS}.")


def _check_size(size: int) -> int:
    if operator.index(size) < 1:
        raise InputError(f"a batch size of {size} cannot be used. Give at least 1.")
    return size


def _through(stages: Iterable[Stage], batch: Batch) -> Batch:
    for stage in stages:
        batch = stage(batch)
    return batch


def _ahead(prepare: Callable[[int], Batch], indices: Iterable[int], workers: int) -> Generator[Batch, None, None]:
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
