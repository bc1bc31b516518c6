"""Exact inference for a few nodes, over their neighbourhoods alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphmill.inference.base import Engine
from graphmill.inference.layerwise import projects_first
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.stack import Stack, evaluating
from graphmill.sampling import Neighborhoods
from graphmill.sampling.checks import end_types
from graphmill.sampling.rows import dense_rows, densify, feature_table, sparse_rows
from graphmill.store import Graph, SparseMatrix

_SHARE = 1 / 8  # of a whole inference's edges. An edge costs several times as much here, where it is numbered.


def reach_is_small(graph: Graph, node_type: str, nodes: Array, layers: int, most_rows: int) -> bool:
    """Whether `layers` hops from `nodes` have few of the graph's edges, and at most `most_rows` nodes."""
    reached, left = (
        {node_type: np.unique(nodes)},
        _SHARE * layers * sum(len(one.sources) for one in graph.edge_sets.values()),
    )
    for hop in range(layers):
        found, entries = {kind: [some] for kind, some in reached.items()}, 0
        for name, edges in graph.edge_sets.items():
            source_type, target_type = end_types(graph, edges)
            if (targets := reached.get(target_type)) is not None:
                entries += int((edges.offsets[targets + 1] - edges.offsets[targets]).sum())
                if entries > min(left, most_rows):
                    return False
                if hop < layers - 1:
                    found.setdefault(source_type, []).append(Neighborhoods.of_nodes(graph, targets, name).neighbors)
        reached, left = {kind: np.unique(np.concatenate(lists)) for kind, lists in found.items()}, left - entries
    return True


@dataclass(eq=False)
class LocalStackEngine(Engine):
    """It multiplies and aggregates in the order of `layerwise`, and so gives the same bits."""

    model: Stack

    def tables(self) -> dict[str, Array]:
        kind = self.source.graph.node_type(None)
        return {kind: self._reader(kind)(np.arange(self.source.graph.num_nodes))}

    def _reader(self, node_type: str) -> Callable[[Array], Array]:
        return lambda nodes: self._with_hidden(node_type, nodes)[0]

    def _with_hidden(self, node_type: str, nodes: Array) -> tuple[Array, Array]:
        graph, layers, hops = self.source.graph, list(self.model.graph_layers()), list[Neighborhoods]()
        for _ in layers:
            hops.insert(0, Neighborhoods.of_nodes(graph, hops[0].sources if hops else nodes))
        x, outputs = self._features(hops[0].sources), list[Tensor]()
        with evaluating(self.model):
            for layer, hoods, projected in zip(layers, hops, projects_first(self.model, graph), strict=True):
                x = densify(x, layer.in_features) if isinstance(x, Csr) and (layer.residual or not projected) else x
                outputs.append(x := layer.in_order(hoods, x, projected))
        return outputs[-1].numpy(), outputs[-2:][0][: len(nodes)].numpy()

    def _features(self, nodes: Array) -> Tensor | Csr:
        graph, scale = self.source.graph, self.model.scaler.scale
        if not isinstance(table := feature_table(graph), SparseMatrix):
            return torch.from_numpy(scale(dense_rows(graph, table, nodes).numpy()))
        rows = sparse_rows(graph, table, nodes)
        return rows._replace(
            weights=scale(SparseMatrix(rows.offsets, rows.indices, np.asarray(rows.weights), table.width)).values
        )
