"""The graph convolution's layer."""

from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling.entries import with_own_first
from graphmill.kernels.cpu.sparse import Csr, normalise_symmetrically
from graphmill.kernels.gpu.tables import Matrix
from graphmill.layers import common
from graphmill.layers.graph_layer import GraphLayer
from graphmill.sampling import Neighborhoods
from graphmill.sampling.device.block import DeviceBlock
from graphmill.sampling.edge_columns import edge_weights, weighted_degrees


class GCNConv(GraphLayer):
    """The graph convolution of Kipf and Welling (2017):

        out[v] = sum(x[u] / sqrt(d[u] * d[v]) for u in v and its neighbours) @ weight + bias

    d is the in-degree in the whole graph, plus one for the self-loop that the layer adds. A sample of neighbours is
    scaled up to all of them, so the sum is unbiased, and exact at fanout -1. `edge_weight` names an edge column that
    multiplies each term, and whose sums are then the degrees. In a temporal block, only the edges before a row's
    time count.
    """

    _has_own_weight = False

    def __init__(self, in_features: int, out_features: int, *, edge_weight: str | None = None, **options: Any) -> None:
        common.check_aggregation("sum", edge_weight)
        super().__init__(in_features, out_features, **options)
        self.edge_weight = edge_weight

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        columns = hoods.neighbors if by_node else hoods.positions
        own = hoods.targets if by_node else np.arange(len(hoods.targets), dtype=columns.dtype)
        if hoods.limits is not None:
            return self._at_their_times(hoods, Csr(hoods.offsets, columns), own)
        if self.edge_weight is None:
            sample = Csr(hoods.offsets, columns)
            return normalise_symmetrically(sample, own, hoods.targets, hoods.neighbors, hoods.edges.offsets)
        sums = common.pooling_matrix(hoods, by_node, "sum", self.edge_weight)
        degrees, matrix = weighted_degrees(hoods.graph, hoods.edge_type, self.edge_weight), with_own_first(sums, own)
        nodes = matrix.indices if by_node else hoods.sources[matrix.indices]
        roots = np.sqrt(1 + degrees[nodes]) * np.repeat(np.sqrt(1 + degrees[hoods.targets]), np.diff(matrix.offsets))
        return matrix._replace(weights=matrix.weights / roots)

    def device_adjacency(self, block: DeviceBlock, means: Matrix) -> Matrix:
        return block.sums(means, symmetric=True)

    def _at_their_times(self, hoods: Neighborhoods, sample: Csr, own: Array) -> Csr:
        (ours, theirs), counts = hoods.degrees_before(self.edge_weight), np.diff(hoods.offsets)
        edges = ours if self.edge_weight is None else hoods.degrees_before(None)[0]
        ours, theirs = 1 + ours, 1 + theirs
        weights = np.repeat(edges / counts.clip(1) / np.sqrt(ours), counts) / np.sqrt(theirs)
        if self.edge_weight is not None:
            weights *= edge_weights(hoods.graph, hoods.edge_type, self.edge_weight)[hoods.edge_ids]
        matrix = with_own_first(sample._replace(weights=weights.astype(np.float32)), own)
        assert matrix.weights is not None
        matrix.weights[matrix.offsets[:-1]] = 1 / ours
        return matrix
