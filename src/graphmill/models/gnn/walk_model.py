"""node2vec: an embedding table for each node type, and no graph layers."""

from typing import Any

import numpy as np
import torch

from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.heads import take_rows
from graphmill.sampling import Batch
from graphmill.sources.base import SHARE, GraphSource, Stage
from graphmill.tasks.walks import NEGATIVES, WALKS


class WalkModel(EncoderModel):
    def stages(self, source: GraphSource) -> dict[str, Stage]:
        return {}

    def outputs(self, batch: Batch) -> Any:
        visited, firsts = (
            batch[WALKS][batch[SHARE]].ravel(),
            np.cumsum([0, *(one.rows for one in self.spec.nodes.values())]),
        )
        nodes, places = np.unique(np.concatenate([visited, batch[NEGATIVES]]), return_inverse=True)
        by_type = zip(self.learned.values(), np.split(nodes, nodes.searchsorted(firsts[1:-1])), firsts, strict=False)
        rows = torch.cat([one.read(own - first) for one, own, first in by_type])
        return take_rows(rows, places[: len(visited)]), take_rows(rows, places[len(visited) :]), self.module.head.bias
