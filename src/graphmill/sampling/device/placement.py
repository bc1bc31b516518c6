"""A graph's arrays where the GPU can read them. Each is placed on first use, and stays while its original lives."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.gpu import device as gpu_device
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.sampling.block import to_tensor
from graphmill.sampling.checks import check_offsets, damaged, end_types, in_range, is_typed
from graphmill.sampling.device.static_inputs import active_feed
from graphmill.sampling.rows import Table, dense_rows
from graphmill.store import Graph, PackedMatrix

Placed = TypeVar("Placed")

_CACHE_SHARE = 0.5  # of the GPU's free memory
_COUNTED_EDGES = 1 << 24

_placed: dict[tuple[int, Hashable], Any] = {}
_placing = threading.RLock()


@dataclass(frozen=True)
class Placement:
    device: torch.device
    pinned: bool = False  # Edges and features stay in host memory. What has a number for each node goes to the GPU.
    # Then the bytes for copies of the hottest rows. A table keeps its first cache: another must not pin it again.
    cache: int | None = field(default=None, compare=False)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return gpu_device.pinned(shape, dtype) if self.pinned else torch.empty(shape, dtype=dtype, device=self.device)


@dataclass(eq=False)
class PlacedEdges:
    offsets: Tensor  # int64 [nodes + 1]
    sources: Tensor  # int32 [edges]
    slots: Tensor | None = None  # for numbering a block's rows
    numbering: threading.Lock = field(default_factory=threading.Lock)  # The slots serve one block at a time.


def can_place(graph: Graph) -> bool:
    return not is_typed(graph) and graph.edges.sources.dtype == np.int32


def is_on_disk(table: Table) -> bool:
    return isinstance(table, PackedMatrix) and table.file is not None


def bytes_on_device(graph: Graph, width: int, pinned: bool, float_bytes: int = 4) -> int:
    """Of the edges, features of `width`, and the arrays that sampling keeps for each node."""
    return 24 * graph.num_nodes + (0 if pinned else 4 * graph.num_edges + float_bytes * width * graph.num_nodes)


def placed(original: object, form: Hashable, build: Callable[[], Placed]) -> Placed:
    """What `build` returns must not refer to `original`."""
    key = id(original), form
    with _placing:
        if key not in _placed:
            _placed[key] = build()
            weakref.finalize(original, _placed.pop, key, None).atexit = False
        if feed := active_feed():
            feed.reads[key] = _placed[key]
        return _placed[key]  # type: ignore[no-any-return]


def release_placed() -> None:
    _placed.clear()


@contextmanager
def released_on_error() -> Iterator[None]:
    """What was placed for work that failed would stand in the way of the next try."""
    before = set(_placed)
    try:
        yield
    except BaseException:
        for key in _placed.keys() - before:
            _placed.pop(key, None)
        raise


def place_edges(graph: Graph, placement: Placement, edge_type: str | None = None) -> PlacedEdges:
    edges = graph.edges if edge_type is None else graph.edge_sets[edge_type]

    def build() -> PlacedEdges:
        check_offsets(graph, edges)  # The kernels read memory at these numbers unchecked.
        if not in_range(edges.sources, graph.node_sets[end_types(graph, edges)[0]].count):
            raise damaged(graph, "an edge comes from a node that does not exist")
        sources = placement.empty(edges.sources.shape, torch.int32)
        _fill(sources, lambda start, stop: to_tensor(edges.sources[start:stop]))
        return PlacedEdges(gpu_device.upload(edges.offsets, placement.device), sources)

    return placed(edges, (placement.device, placement.pinned), build)


def place_table(graph: Graph, table: Table, placement: Placement, dtype: torch.dtype) -> PlacedTable:
    """Dense, whatever form it has on the host."""

    def build() -> PlacedTable:
        rows = placement.empty(tuple(table.shape), dtype)
        _fill(rows, lambda start, stop: dense_rows(graph, table, np.arange(start, stop, dtype=np.int32)))
        return _with_cache(graph, rows, placement) if placement.pinned else PlacedTable(rows)

    return placed(table, (placement, dtype), build)


def hottest_nodes(graph: Graph, count: int) -> Array:
    """Those that most edges come from, by an evenly spaced sample of the edges."""
    sources = graph.edges.sources
    uses = np.bincount(sources[:: 1 + len(sources) // _COUNTED_EDGES], minlength=graph.num_nodes)
    return np.sort(np.argpartition(-uses, count - 1)[:count]).astype(np.int32)


def _with_cache(graph: Graph, rows: Tensor, placement: Placement) -> PlacedTable:
    from graphmill.kernels.gpu.sparse import gather

    device = placement.device
    size = _CACHE_SHARE * gpu_device.free_bytes(device) if placement.cache is None else placement.cache
    if not (count := min(len(rows), int(size // (rows.shape[1] * rows.element_size())))):
        return PlacedTable(rows)
    hot, slots = hottest_nodes(graph, count), np.full(len(rows), -1, np.int32)
    slots[hot] = np.arange(count)
    cache = gather(PlacedTable(rows), gpu_device.upload(hot, device), rows.dtype)
    return PlacedTable(rows, cache, gpu_device.upload(slots, device))


def _fill(out: Tensor, read: Callable[[int, int], Tensor]) -> None:
    rows = max(1, gpu_device.PIECE_BYTES // (4 * out.shape[1:].numel()))
    for start in range(0, len(out), rows):
        stop = min(start + rows, len(out))
        out[start:stop].copy_(read(start, stop).to(out.device))  # The GPU narrows floats faster than the host.
