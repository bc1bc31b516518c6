"""Sampling and labels on a divided graph, and running a pipeline of collectives ahead of its use."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Neighborhoods
from graphmill.sampling.sampler import Method, Sampler
from graphmill.sampling.stages import fetch_stage, sample_stage
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard
from graphmill.store import LABEL, Categories, Graph
from graphmill.store.arrays import release_pages
from graphmill.support.threads import run_serially


def remote_sample_stage(
    shard: LocalShard, ranks: Ranks, fanout: Sequence[int], *, with_weights: bool = False, **options: Any
) -> Callable[[Batch], None]:
    """It gives the blocks that `sample_stage` gives on the whole graph with the same `options`."""
    sampler = Sampler(shard.with_all_nodes, Method(**options)) if options or with_weights else None

    def draw(targets: Array, count: int, key: np.uint64) -> Neighborhoods:
        request = RowRequest(shard, ranks, targets)
        if sampler:
            return request.neighbors_by(sampler, with_weights, targets, count, key)
        return request.neighbors(targets, count, key)

    return sample_stage(shard.graph, fanout, draw)


def held_labels_stage(graph: Graph) -> Callable[[Batch], None]:
    """Fetches the labels of seeds. Those of the training nodes are copied out first: read from their column a few at a
    time, they would in the end make all of it resident."""
    fetch, nodes = fetch_stage(graph, [LABEL]), np.sort(graph.splits["train"]).astype(np.int64)
    everyone, column = Batch(torch.from_numpy(nodes), 0, 0), graph.columns[LABEL]
    fetch(everyone)
    release_pages(column.codes if isinstance(column, Categories) else np.asarray(column))

    def fetch_held(batch: Batch) -> None:
        places = nodes.searchsorted(batch.seeds.numpy()).clip(max=len(nodes) - 1)
        if np.array_equal(nodes[places], batch.seeds.numpy()):
            batch[LABEL] = torch.from_numpy(everyone[LABEL].numpy()[places])
        else:
            fetch(batch)

    return fetch_held


def one_ahead(batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    """Make each batch on another thread while the one before is used.

    Unlike `Batches.prefetch` this keeps their order and cancels nothing: the other ranks count on each collective.
    """
    with ThreadPoolExecutor(1, "graphmill-worker", initializer=run_serially) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch
