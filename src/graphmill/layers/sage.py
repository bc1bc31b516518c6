"""GraphSAGE's layer."""

from typing import Any

from graphmill.kernels.cpu.sparse import Csr
from graphmill.kernels.gpu.tables import Matrix
from graphmill.layers import common
from graphmill.layers.common import Aggregation
from graphmill.layers.graph_layer import GraphLayer
from graphmill.sampling import Neighborhoods
from graphmill.sampling.device.block import DeviceBlock


class SAGEConv(GraphLayer):
    """GraphSAGE (Hamilton, Ying and Leskovec, 2017):

        out[v] = x[v] @ weight_self + aggregation(x[u] for u in neighbours of v) @ weight + bias

    The aggregation is the "mean", "sum" or "max", and over no neighbours it is zero. A sample's sum is scaled up to
    all neighbours. `edge_weight` names an edge column that weights the mean or the sum.
    """

    _has_own_weight = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        aggregation: Aggregation = "mean",
        edge_weight: str | None = None,
        **options: Any,
    ) -> None:
        common.check_aggregation(aggregation, edge_weight)
        super().__init__(in_features, out_features, **options)
        self.aggregation, self.edge_weight, self.takes_largest = aggregation, edge_weight, aggregation == "max"

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        return common.pooling_matrix(hoods, by_node, self.aggregation, self.edge_weight)

    def device_adjacency(self, block: DeviceBlock, means: Matrix) -> Matrix:
        return means if self.aggregation == "mean" else block.sums(means)
