"""A block, and its input rows, on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.gpu.device import product_type
from graphmill.kernels.gpu.tables import Matrix, PlacedTable, Sample
from graphmill.sampling.block import Block
from graphmill.sampling.device.placement import Placement, place_edges, place_table
from graphmill.sampling.device.static_inputs import active_feed
from graphmill.sampling.neighborhoods import Hop, Neighborhoods, Numbering
from graphmill.sampling.rows import Rows, Table
from graphmill.store import Graph
from graphmill.support.errors import InputError

PIECE_NODES, PIECE_EDGES = 1 << 18, 1 << 24


def node_ranges(graph: Graph, edges: int) -> Iterator[tuple[int, int]]:
    """The whole graph in pieces, each of which passes `edges` by one node's at most."""
    by_edges = graph.edges.offsets.searchsorted(np.arange(edges, graph.num_edges, edges))
    return pairwise(np.union1d(by_edges, [*range(0, graph.num_nodes, PIECE_NODES), graph.num_nodes]).tolist())


class DeviceBlock(Block):
    """In a padded block, some rows are the node -1."""

    targets: Tensor  # int32
    drawn: Sample
    fanout = 0  # each target's places in `drawn.neighbors`, if that is fixed
    padded = whole = False

    def __init__(self, graph: Graph, placement: Placement) -> None:
        self.graph, self.placement, self.device = graph, placement, placement.device
        self.edges = place_edges(graph, placement)

    def numbered(self) -> tuple[Tensor, Tensor]:
        """The input rows' nodes, and the neighbours as positions among them."""
        raise NotImplementedError

    def means(self, by_node: bool) -> Matrix:
        """Over the graph's nodes, or over the block's input rows."""
        return Matrix(*self.drawn[:2], self.drawn.neighbors if by_node else self.numbered()[1])

    def sums(self, means: Matrix, symmetric: bool = False) -> Matrix:
        """Scaled up from each target's sample to all of its neighbours. If `symmetric`, it is the GCN's matrix."""
        from graphmill.kernels.gpu.sparse import entry_weights

        weights, own_weights = entry_weights(self.drawn, self.targets, self.edges.offsets, self.fanout, symmetric)
        return means._replace(weights=weights, own_weights=own_weights)

    def on_host(self) -> Neighborhoods:
        raise NotImplementedError

    @cached_property
    def hop(self) -> Hop:  # type: ignore[override]
        """For the layers and attributes that have no kernel."""
        if self.padded:
            raise InputError(
                "a captured step cannot use a layer, or an attribute of a block, that has no GPU kernel. SAGEConv "
                "(mean or sum), GCNConv and GINConv have, without edge weights. Loop over the batches instead."
            )
        return Block(self.on_host()).hop

    @property
    def num_dst(self) -> int:
        return len(self.targets)

    @property
    def num_src(self) -> int:
        return len(self.numbered()[0])

    @property
    def dst_nodes(self) -> Tensor:
        return self.targets.long()

    @property
    def src_nodes(self) -> Tensor:
        return self.numbered()[0].long()

    def __repr__(self) -> str:
        return f"<Block of {self.num_dst:,} nodes on {self.device}>"


class SampledBlock(DeviceBlock):
    """With the neighbours and the numbering that the CPU gives for the same (seed, step, hop)."""

    def __init__(
        self, graph: Graph, placement: Placement, targets: Tensor, fanout: int, coordinates: tuple[int, int, int]
    ) -> None:
        from graphmill.kernels.gpu.sampling import sample

        super().__init__(graph, placement)
        self.targets, self.fanout, self.coordinates, self._feed = targets, fanout, coordinates, active_feed()
        self.padded, self._numbered = self._feed is not None, tuple[Tensor, ...]()
        if self._feed:
            key = self._feed.key
        else:
            key = torch.full((1,), int(derive_key(*coordinates[:2]).astype(np.int64)), device=self.device)
        arrays = self.edges.offsets, self.edges.sources
        self.drawn = sample(*arrays, targets, fanout, key, coordinates[2])

    def numbered(self) -> tuple[Tensor, Tensor]:
        from graphmill.kernels.gpu.sampling import free_slots, relabel

        if not self._numbered:
            feed, hop, count = self._feed, self.coordinates[2], self.graph.num_nodes
            room, owner = (
                min(len(self.drawn.neighbors), count, *(feed.rooms[hop : hop + 1] if feed else ())),
                feed or self.edges,
            )
            with self.edges.numbering:
                # They go back only once they are free again: not after an error, nor while a stream still uses them.
                slots, owner.slots = free_slots(count, self.device) if owner.slots is None else owner.slots, None
                overflowed = feed.overflowed if feed else None
                sources, positions, found = relabel(self.targets, self.drawn.neighbors, slots, room, overflowed)
                self._numbered = sources if feed else sources[: len(self.targets) + int(found)], positions
                owner.slots = slots
        return self._numbered[0], self._numbered[1]

    def on_host(self) -> Neighborhoods:
        return Neighborhoods.sample(
            self.graph, self.targets.cpu().numpy(), self.fanout, derive_key(*self.coordinates, 0)
        )


class RangeBlock(DeviceBlock):
    """Every neighbour of the nodes `start:stop`. Only that of the whole graph has a numbering."""

    def __init__(self, graph: Graph, placement: Placement, start: int, stop: int) -> None:
        super().__init__(graph, placement)
        first, last = graph.edges.offsets[[start, stop]].tolist()
        offsets = self.edges.offsets[start : stop + 1] - first
        self.drawn = Sample(offsets[:-1], offsets[1:], self.edges.sources[first:last], offsets.diff())
        self.targets = torch.arange(start, stop, dtype=torch.int32, device=self.device)
        self.start, self.stop, self.whole = start, stop, stop - start == graph.num_nodes

    @classmethod
    def pieces(cls, graph: Graph, placement: Placement, edges: int = PIECE_EDGES) -> Iterator[RangeBlock]:
        return (cls(graph, placement, start, stop) for start, stop in node_ranges(graph, edges))

    def numbered(self) -> tuple[Tensor, Tensor]:
        assert self.whole
        return self.targets, self.drawn.neighbors

    def on_host(self) -> Neighborhoods:
        return Neighborhoods.of_range(self.graph, self.start, self.stop)


class DeviceRows(Rows):
    """A block's input features. The first layer aggregates them straight from the placed table."""

    block: DeviceBlock

    def __init__(self, table: Table, block: DeviceBlock) -> None:
        vars(self).update(table=table, block=block, neighborhoods=None, read_request=None, gathered=None)

    def placed(self, dtype: torch.dtype) -> PlacedTable:
        """bfloat16 is stored as such, which halves what is read. float16 has too little range."""
        stored = dtype if dtype == torch.bfloat16 else torch.float32
        return place_table(self.block.graph, self.table, self.block.placement, stored)

    def tensor(self) -> Tensor:
        from graphmill.kernels.gpu.sparse import gather

        if self.gathered is None:
            self.gathered = gather(self.placed(product_type(torch.float32)), self.block.numbered()[0])
        return self.gathered

    def stands_for(self, numbering: Numbering) -> bool:
        return False

    def of_table(self, table: Table) -> Rows:
        return DeviceRows(table, self.block)

    def __len__(self) -> int:
        return self.block.num_src
