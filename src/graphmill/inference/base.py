"""`Engine`: one way to compute a module's output for every node."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.hardware import Hardware
from graphmill.sources.base import GraphSource
from graphmill.store import Graph
from graphmill.store.arrays import gather_mapped
from graphmill.support.errors import NotFinite

CHUNK_NODES = 1 << 16

Reduce: TypeAlias = Callable[[Array, Array], Array]
"""From some examples' outputs, and their numbers, to the little of each that the caller needs."""


class InferenceOptions(NamedTuple):
    memory: int | None = None  # for the layers' outputs, on all the ranks of a machine; by default half of its memory
    scratch: Path | None = None  # for what does not fit
    hardware: Hardware = Hardware()
    only: Array | None = None  # the few nodes, ascending, that will be asked for, where `local.reach_is_small`


@dataclass(frozen=True)
class OutputChunk:
    """The results for the nodes `start:stop`."""

    start: int
    stop: int
    logits: Array  # the module's output
    embeddings: Array | None  # its last hidden layer; the output, where it has none
    nodes: Array | None = None  # those that the rows are of, if not all


@dataclass(eq=False)
class Engine(ABC):
    """Each method is a collective, and runs the module anew."""

    source: GraphSource
    options: InferenceOptions

    @abstractmethod
    def tables(self) -> dict[str, Array]:
        """On every rank, [nodes, outputs] by type. Under a limit they may be read-only maps, for `gather_mapped`.

        On a divided graph each is a `ShardedArray`, which the ranks read together.
        """

    def tensors(self) -> dict[str, torch.Tensor]:
        """The same, on the module's device."""
        return {kind: torch.from_numpy(in_memory(rows)) for kind, rows in self.tables().items()}

    def at(self, node_type: str, nodes: Mapping[str, Array], reduce: Reduce) -> dict[str, Array]:
        """On every rank, `reduce(outputs, nodes)` for each list of nodes."""
        read = self._reader(node_type)
        return {name: reduce(read(some), some) for name, some in nodes.items()}

    def chunks(self, node_type: str, embeddings: bool = False) -> Iterator[OutputChunk]:
        """On rank 0, every node's results in order. The other ranks go through it too, and get none."""
        graph = self.source.graph
        if (only := self.options.only) is not None:
            rows, hidden = self._with_hidden(node_type, only)
            check_finite(graph, node_type, rows, only)
            yield OutputChunk(0, graph.node_sets[node_type].count, rows, hidden if embeddings else None, only)
            return
        read = self._reader(node_type)
        for start, stop in chunk_ranges(graph.node_sets[node_type].count):
            rows = read(nodes := np.arange(start, stop))
            check_finite(graph, node_type, rows, nodes)
            if self.source.ranks.rank == 0:
                yield OutputChunk(start, stop, rows, rows if embeddings else None)

    def check_memory(self) -> None:  # noqa: B027
        """Refuse a limit that is too small, before any work is done."""

    def _with_hidden(self, node_type: str, nodes: Array) -> tuple[Array, Array]:
        return (rows := self._reader(node_type)(nodes)), rows

    def _reader(self, node_type: str) -> Callable[[Array], Array]:
        table = self.tables()[node_type]
        return lambda nodes: gather_mapped(table, nodes)


@dataclass(eq=False)
class Precomputed(Engine):
    """For a model without layers, whose rows are its outputs."""

    rows: dict[str, Array]

    def tables(self) -> dict[str, Array]:
        return self.rows


def chunk_ranges(count: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + CHUNK_NODES, count)) for start in range(0, count, CHUNK_NODES))


def in_memory(rows: Array) -> Array:
    return rows if rows.flags.writeable else gather_mapped(rows, np.arange(len(rows)))


def check_finite(graph: Graph, node_type: str, rows: Array, nodes: Array) -> None:
    if not np.isfinite(rows).all():
        node, ids = int(nodes[np.isfinite(rows).all(1).argmin()]), graph.node_sets[node_type].ids
        raise not_finite(graph, node if ids is None else ids[node])


def not_finite(graph: Graph, node_id: object) -> NotFinite:
    return NotFinite(
        f"{graph.name}: the model's output for the node {str(node_id)!r} is not a finite number. Look for huge "
        "features near it, or train again with --force and a lower --lr."
    )
