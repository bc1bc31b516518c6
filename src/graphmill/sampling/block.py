"""One layer's part of a batch: some target nodes, and the neighbours that each of them reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from graphmill.kernels.cpu import sampling as kernels
from graphmill.kernels.cpu.jit import Array
from graphmill.store import Graph
from graphmill.support.errors import InputError

CPU = torch.device("cpu")


def damaged(graph: Graph, what: str) -> InputError:
    return InputError(f"{graph.name}: is corrupt: {what}. `graphmill info --verify` names the file; import it again.")


def in_range(numbers: Array, count: int) -> bool:
    # Seen as unsigned, a negative number is a huge one, so one pass finds both.
    return not numbers.size or int(numbers.view(f"u{numbers.itemsize}").max()) < count


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory, unless that is read-only, which a tensor cannot be."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class Neighborhoods:
    """A block's arrays, in NumPy on the host. Target i reads the nodes `neighbors[offsets[i]:offsets[i + 1]]`.

    Numbering the nodes within the batch waits until it is asked for: the outermost hop, by far the largest, is
    usually aggregated straight from the feature table and never needs it.
    """

    def __init__(self, graph: Graph, targets: Array, offsets: Array, neighbors: Array, *, whole: bool = False) -> None:
        # The kernels read memory at these numbers unchecked, so a damaged store must stop here.
        if not in_range(neighbors, graph.nodes.count):
            raise damaged(graph, "an edge comes from a node that does not exist")
        self.graph, self.targets, self.offsets, self.neighbors, self.whole = graph, targets, offsets, neighbors, whole
        self._numbered = (targets, neighbors) if whole else None

    @classmethod
    def sample(cls, graph: Graph, targets: Array, fanout: int, key: np.uint64) -> Neighborhoods:
        edges = graph.edges
        try:
            offsets = kernels.sample_offsets(edges.offsets, len(edges.sources), targets, fanout)
        except IndexError:
            raise damaged(graph, "a node's edges lie outside the edge list") from None
        return cls(graph, targets, offsets, kernels.sample(edges.offsets, edges.sources, targets, offsets, key))

    @classmethod
    def of_range(cls, graph: Graph, start: int, stop: int) -> Neighborhoods:
        """Every neighbour of the nodes `start:stop`, without a copy of the edges."""
        edges = graph.edges
        offsets = edges.offsets[start : stop + 1]
        if offsets[0] < 0 or offsets[-1] > len(edges.sources) or (offsets[1:] < offsets[:-1]).any():
            raise damaged(graph, "a node's edges lie outside the edge list")
        targets = np.arange(start, stop, dtype=edges.sources.dtype)
        neighbors = edges.sources[offsets[0] : offsets[-1]]
        return cls(graph, targets, offsets - offsets[0], neighbors, whole=stop - start == graph.nodes.count)

    @property
    def sources(self) -> Array:
        """The nodes whose rows the layer takes in: the targets first, then the others that they read."""
        return self._number()[0]

    @property
    def positions(self) -> Array:
        """`neighbors` as positions in `sources`."""
        return self._number()[1]

    def _number(self) -> tuple[Array, Array]:
        if self._numbered is None:
            self._numbered = kernels.relabel(self.targets, self.neighbors, self.graph.nodes.count)
        return self._numbered


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """The edges that one layer uses, from `num_src` input rows to `num_dst` output rows.

    The first `num_dst` input rows are the output nodes themselves.
    """

    host: Neighborhoods
    device: torch.device = CPU

    @property
    def num_dst(self) -> int:
        return len(self.host.targets)

    @property
    def num_src(self) -> int:
        return len(self.host.sources)

    @property
    def num_edges(self) -> int:
        return len(self.host.neighbors)

    @property
    def dst_nodes(self) -> torch.Tensor:
        """The graph's number for each output row: int64 [num_dst]."""
        return self._tensor(self.host.targets)

    @property
    def src_nodes(self) -> torch.Tensor:
        """The graph's number for each input row: int64 [num_src]."""
        return self._tensor(self.host.sources)

    @property
    def edge_index(self) -> torch.Tensor:
        """int64 [2, num_edges]: each edge's input row, and its output row, which ascends."""
        dst = np.repeat(np.arange(self.num_dst), np.diff(self.host.offsets))
        return self._tensor(np.stack([self.host.positions, dst]))

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.device)

    def __repr__(self) -> str:
        return f"<Block of {self.num_edges:,} edges into {self.num_dst:,} nodes>"
