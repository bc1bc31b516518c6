"""`from graphmill.pyg import NeighborLoader` stands in for PyG's, and needs neither pyg-lib nor torch-sparse."""

from typing import Any

from torch_geometric import loader

from graphmill.interop.pyg_sampler import SubgraphSampler

__all__ = ["NeighborLoader"]


class NeighborLoader(loader.NeighborLoader):  # type: ignore[misc]
    """It takes the arguments of `torch_geometric.loader.NeighborLoader`, and gives the same kind of batches.

    Temporal sampling sees only what is strictly earlier than a seed; `strict=False` admits its own time, as PyG does.
    `labor=True` draws by LABOR, which gives smaller subgraphs.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Any = None,
        transform_sampler_output: Any = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        strict: bool = True,
        labor: bool = False,
        **kwargs: Any,
    ) -> None:
        if neighbor_sampler is None:
            neighbor_sampler = SubgraphSampler(
                data,
                num_neighbors,
                replace=replace,
                subgraph_type=subgraph_type if directed else "induced",
                disjoint=disjoint,
                temporal_strategy=temporal_strategy,
                time_attr=time_attr,
                weight_attr=weight_attr,
                strict=strict,
                labor=labor,
            )
        super().__init__(
            data,
            num_neighbors,
            input_nodes,
            input_time,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler,
            **kwargs,
        )
