"""A recommender's embeddings of nodes that the graph does not have, from their features and their links."""

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.models.gnn.recommender import Recommender
from graphmill.prediction.gnn.inductive import InductiveInference, NewEdges
from graphmill.sources.base import SnapshotSource
from graphmill.sources.histories import offsets_of


class RecommenderInference(InductiveInference):
    @torch.no_grad()
    def __init__(self, model: Recommender, source: SnapshotSource) -> None:
        self._model, self._graph, self._tables = model, source.graph, model.new_node_tables(source)
        self.edge_types = {name: model.spec.edges[name] for name in self._tables}
        self.width = max(model.settings.hidden, *(one.features for one in model.spec.nodes.values()))
        self._mean_rows = {kind: one.mean_row() for kind, one in model.learned.items()}

    @torch.no_grad()
    def infer(self, kind: str, features: Array, edges: dict[str, NewEdges]) -> tuple[Array, Array | None]:
        one, count = dict(self._model.module.named_inputs())[kind], len(features)
        x = torch.from_numpy(np.zeros((count, self._model.settings.hidden), np.float32) + self._mean_rows.get(kind, 0))
        if one.features and count:
            x = one.join(x, self._graph, one.scaler.scale(features), np.arange(count, dtype=np.int32), None)
        lists = {
            name: Csr(offsets_of(np.bincount(own.owners, minlength=count)), own.sources.astype(np.int32))
            for name, own in edges.items()
        }
        return np.array(self._model.embed_new(kind, x, lists, self._tables).numpy()), None
