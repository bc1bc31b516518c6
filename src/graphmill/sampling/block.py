"""One layer's part of a batch: some target nodes, and the neighbours that each of them reads."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.checks import edge_type_of
from graphmill.sampling.edge_columns import edge_array, plain_times
from graphmill.sampling.neighborhoods import Hop, Neighborhoods
from graphmill.sampling.tracing import HasHandle, untraced
from graphmill.support.errors import InputError

CPU = torch.device("cpu")


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory, unless that is read-only, which a tensor cannot be."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class Block(HasHandle):
    """The edges that one layer uses, from `num_src` input rows to `num_dst` output rows.

    Of each node type, the first input rows are the output nodes themselves. As on a graph, the attributes that name
    no type need a block with one edge type: `relation` gives such a part of a typed block.
    """

    def __init__(self, host: Neighborhoods | Hop, device: torch.device = CPU) -> None:
        if isinstance(host, Neighborhoods):
            host = Hop({host.source_type: host.numbering}, {host.edge_type: host})
        self.hop, self.device = host, device
        self.counts = {kind: len(one.targets.nodes) for kind, one in host.numberings.items()}  # of output rows
        self.counts |= {hoods.target_type: len(hoods.targets) for hoods in host.relations.values()}

    @property
    def host(self) -> Neighborhoods:
        if len(self.hop.relations) != 1:
            raise InputError(
                f"the block has the edge types {', '.join(self.hop.relations)}, and this needs one. "
                "Take a typed layer, or `block.relation(edge_type)`."
            )
        return next(iter(self.hop.relations.values()))

    @untraced
    def relation(self, edge_type: str) -> Block:
        """One edge type's part: from the input rows of its source type to the output rows of its target type."""
        name = edge_type_of(self.hop.graph, edge_type)
        return Block(Hop(self.hop.numberings, {name: self.hop.relations[name]}, self.hop.moments), self.device)

    @untraced
    def src_nodes_of(self, node_type: str) -> torch.Tensor:
        """`src_nodes` of one node type."""
        return self._tensor(self.hop.sources(self.hop.graph.node_type(node_type)))

    @untraced
    def dst_nodes_of(self, node_type: str) -> torch.Tensor:
        """`dst_nodes` of one node type."""
        return self._tensor(self.hop.targets[self.hop.graph.node_type(node_type)])

    @property
    def num_dst(self) -> int:
        """The number of output rows."""
        return self.counts[self.host.target_type]

    @property
    @untraced
    def num_src(self) -> int:
        """The number of input rows."""
        return len(self.host.sources)

    @property
    @untraced
    def num_edges(self) -> int:
        """Of all types."""
        return sum(len(hoods.neighbors) for hoods in self.hop.relations.values())

    @property
    @untraced
    def dst_nodes(self) -> torch.Tensor:
        """The graph's number for each output row: int64 [num_dst]."""
        return self._tensor(self.host.targets)

    @property
    @untraced
    def src_nodes(self) -> torch.Tensor:
        """The graph's number for each input row: int64 [num_src]."""
        return self._tensor(self.host.sources)

    @property
    @untraced
    def dst_times(self) -> torch.Tensor | None:
        """In temporal sampling, the time of each output row: that of the seed which it serves."""
        return self._times(self.host.tags)

    @property
    @untraced
    def src_times(self) -> torch.Tensor | None:
        """In temporal sampling, the time of each input row."""
        return self._times(self.host.numbering.rows.tags)

    @property
    @untraced
    def edge_index(self) -> torch.Tensor:
        """int64 [2, num_edges]: each edge's input row, and its output row, which ascends."""
        dst = np.repeat(np.arange(self.num_dst), np.diff(self.host.offsets))
        return self._tensor(np.stack([self.host.positions, dst]))

    @property
    @untraced
    def edge_ids(self) -> torch.Tensor:
        """int64 [num_edges]: each edge's position in the graph's `sources` and edge columns."""
        return self._tensor(self.host.edge_ids)

    @untraced
    def edge_column(self, name: str) -> torch.Tensor:
        """A row for each edge. Categories come as their codes, and dates as microseconds."""
        hoods = self.host
        values = edge_array(hoods.graph, hoods.edge_type, name)[hoods.edge_ids]
        return to_tensor(plain_times(values) if values.dtype.kind == "M" else values).to(self.device)

    @untraced
    def to_pyg(
        self, x: Any, x_dst: Any = None, *, sparse: bool = False
    ) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
        """The arguments of a bipartite PyG layer, as in `conv(*block.to_pyg(x))`, for a tensor or `Rows`.

        Between two node types, `x_dst` is the target type's input rows. With `sparse`, the edges come as a CSR
        matrix of [num_dst, num_src], which PyG's SAGEConv and GINConv multiply without a copy for each edge.
        """
        hoods = self.host
        if x_dst is None and hoods.source_type != hoods.target_type:
            raise InputError(f"{hoods.edge_type!r} joins two node types. Give the rows of {hoods.target_type!r} too.")
        rows = x[:], (x if x_dst is None else x_dst)[: self.num_dst]
        if not sparse:
            return rows, self.edge_index
        ones = torch.ones(self.num_edges, dtype=rows[0].dtype, device=self.device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That sparse tensors are in beta.
            parts = self._tensor(hoods.offsets), self._tensor(hoods.positions), ones
            return rows, torch.sparse_csr_tensor(*parts, (self.num_dst, self.num_src), check_invariants=False)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.device)

    def _times(self, tags: Array | None) -> torch.Tensor | None:
        moments = self.hop.moments
        return None if tags is None or moments is None else torch.from_numpy(moments[tags]).to(self.device)

    def __repr__(self) -> str:
        return f"<Block of {self.num_edges:,} edges into {sum(map(len, self.hop.targets.values())):,} nodes>"
