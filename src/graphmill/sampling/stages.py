"""A batch, and the built-in stages that fill it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.sampling import ALL
from graphmill.sampling.block import Block, Neighborhoods, in_range, to_tensor
from graphmill.sampling.rows import Rows, dense_rows, is_feature_table, node_column
from graphmill.store import LABEL, Categories, Graph, Text
from graphmill.support.errors import InputError

MAX_LAYERS = 64


@dataclass(eq=False)
class Batch:
    """What the stages have made so far. `batch[name]` holds fetched columns, and whatever a stage puts there."""

    seeds: torch.Tensor  # int64 [size]: node numbers
    step: int  # Counts batches over all epochs. With `seed`, it decides every draw.
    seed: int
    blocks: list[Block] = field(default_factory=list)  # the input layer's first
    data: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self.data:
            raise KeyError(f"the batch has no {name!r}: add .fetch({name!r}) to the pipeline")
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self.data


def sample_stage(
    graph: Graph, fanout: Sequence[int], draw: Callable[[Array, int, np.uint64], Neighborhoods] | None = None
) -> Callable[[Batch], None]:
    """`draw` stands in for `Neighborhoods.sample` where this process does not hold all the edges."""
    draw = draw or partial(Neighborhoods.sample, graph)
    counts, dtype = _check_fanout(fanout), graph.edges.sources.dtype

    def sample(batch: Batch) -> None:
        for count in reversed(counts):
            targets = batch.blocks[0].host.sources if batch.blocks else _seed_nodes(batch, graph).astype(dtype)
            key = derive_key(batch.seed, batch.step, len(batch.blocks), 0)  # The last is the edge type.
            batch.blocks.insert(0, Block(draw(targets, count, key)))

    return sample


def fetch_stage(graph: Graph, names: Sequence[str], for_seeds: bool | None = None) -> Callable[[Batch], None]:
    readers = {name: _column_reader(graph, name, for_seeds) for name in names}
    return lambda batch: batch.data.update({name: read(batch) for name, read in readers.items()})


def move_stage(device: torch.device) -> Callable[[Batch], None]:
    def move(batch: Batch) -> None:
        batch.seeds = batch.seeds.to(device)
        batch.blocks = [Block(block.host, device) for block in batch.blocks]
        for name, value in batch.data.items():
            # On the CPU, rows stay where they are, ungathered.
            if isinstance(value, torch.Tensor) or (isinstance(value, Rows) and device.type != "cpu"):
                batch[name] = value.to(device)

    return move


def _check_fanout(fanout: Iterable[int]) -> list[int]:
    try:
        counts = [operator.index(count) for count in fanout]
    except TypeError:
        counts = []
    if not 1 <= len(counts) <= MAX_LAYERS or not all(ALL <= count < 2**31 for count in counts):
        raise InputError(
            f"{fanout!r} is not a fanout. Give a whole number of neighbours for each of 1 to {MAX_LAYERS} layers, "
            "such as [10, 10, 10]; -1 takes all."
        )
    return counts


def check_seeds(seeds: Array, graph: Graph) -> Array:
    count = graph.nodes.count
    if not in_range(seeds, count):
        wrong = seeds[(seeds < 0) | (seeds >= count)][0]
        raise InputError(f"{graph.name}: has no node {wrong}. Seeds are node numbers, from 0 to {count - 1}.")
    return seeds


def _seed_nodes(batch: Batch, graph: Graph) -> Array:
    # Checked again, and copied, because a user's stage may change them.
    return check_seeds(batch.seeds.cpu().numpy().astype(np.int64), graph)


def _column_reader(graph: Graph, name: str, for_seeds: bool | None) -> Callable[[Batch], Any]:
    column = node_column(graph, name)
    if for_seeds is None:
        for_seeds = name == LABEL or isinstance(column, Categories)

    def read(batch: Batch) -> Any:
        inputs = None if for_seeds or not batch.blocks else batch.blocks[0].host
        if inputs and is_feature_table(column):
            return Rows(column, inputs)  # type: ignore[arg-type]
        nodes = inputs.sources if inputs else _seed_nodes(batch, graph)
        if isinstance(column, Text):
            return [column[node] for node in nodes.tolist()]
        if isinstance(column, Categories):  # In the types that PyTorch's losses take.
            return to_tensor(column.codes[nodes]).to(torch.int64 if column.codes.ndim == 1 else torch.float32)
        return dense_rows(graph, column, nodes)

    return read
