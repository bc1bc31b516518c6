"""node2vec: an embedding table for each node type, and no graph layers."""

from typing import Any

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.heads import take_rows
from graphmill.models.gnn.inputs import BORROWED
from graphmill.sampling import Batch
from graphmill.sources.base import SHARE, GraphSource, Stage
from graphmill.tasks.walks import NEGATIVES, WALKS


class WalkModel(EncoderModel):
    def stages(self, source: GraphSource) -> dict[str, Stage]:
        if not source.is_collective:
            return {}
        return {"fetch": lambda batch: self.fetch_inputs(source, self._nodes(batch)[0], batch)}

    def outputs(self, batch: Batch) -> Any:
        nodes, visited, negatives = self._nodes(batch)
        borrowed = batch.data.get(BORROWED)
        rows = torch.cat(
            [borrowed[kind].rows if borrowed else one.read(nodes[kind]) for kind, one in self.learned.items()]
        )
        return take_rows(rows, visited), take_rows(rows, negatives), self.module.head.bias

    def _nodes(self, batch: Batch) -> tuple[dict[str, Array], Array, Array]:
        """The distinct ones by type, and among all of those the places of the visited nodes and of the negatives."""
        visited = batch[WALKS][batch[SHARE]].ravel()
        firsts = np.cumsum([0, *(one.rows for one in self.spec.nodes.values())])
        nodes, places = np.unique(np.concatenate([visited, batch[NEGATIVES]]), return_inverse=True)
        by_type = zip(self.learned, np.split(nodes, nodes.searchsorted(firsts[1:-1])), firsts, strict=False)
        return {kind: own - first for kind, own, first in by_type}, places[: len(visited)], places[len(visited) :]
