"""What LightGCN and SASRec share. They sample no neighbours, and learn by a sampled softmax over cosines."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from graphmill.inference.base import Engine, InferenceOptions, Precomputed
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.recommender_ops import sampled_softmax, with_length
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.inputs import BORROWED
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch
from graphmill.sampling.shards import held_count
from graphmill.sources.base import GraphSource, SnapshotSource
from graphmill.sources.sharding import by_node
from graphmill.store import FEATURES


class Recommender(EncoderModel):
    _normalisers = (0.0, 0)  # of the step: their sum and their number

    @abstractmethod
    def tables(self, source: SnapshotSource) -> dict[str, Array]:
        """Every held node's embedding, for the types that have one."""

    @abstractmethod
    def new_node_tables(self, source: SnapshotSource) -> dict[str, Array]:
        """By edge type: what a new node reads of each neighbour. It reads no other type of edge."""

    @abstractmethod
    def embed_new(self, kind: str, x: Tensor, edges: Mapping[str, Csr], tables: Mapping[str, Array]) -> Tensor:
        """Nodes with the inputs `x`, and by edge type their neighbours, the latest last."""

    def engine(self, source: GraphSource, options: InferenceOptions) -> Engine:
        assert isinstance(source, SnapshotSource)
        with evaluating(self.module):
            return Precomputed(
                source, options, {kind: by_node(source.graph, kind, own) for kind, own in self.tables(source).items()}
            )

    def inputs(self, source: GraphSource, kind: str, nodes: Array | None = None) -> Tensor:
        """The learned rows of `nodes`, by default all that this rank holds, plus their projected features."""
        assert isinstance(source, SnapshotSource)
        one, features = dict(self.module.named_inputs())[kind], source.features(kind)
        nodes = np.arange(held_count(source.graph, kind), dtype=np.int32) if nodes is None else nodes
        table = one.scaler.scaled_table(features.local) if one.features and features else None
        return one.join(one.read(nodes) if one.learns else None, source.graph, table, nodes, None)

    def borrowed_inputs(self, batch: Batch, kind: str) -> Tensor:
        """The same of the nodes that `fetch_inputs` was given."""
        one, borrowed = dict(self.module.named_inputs())[kind], batch[BORROWED][kind]
        table = one.scaler.scale(batch[FEATURES][kind]) if one.features else None
        return one.join(borrowed.rows, borrowed.texts, table, borrowed.inputs.places, None)

    def on_sphere(self, x: Tensor) -> Tensor:
        """The product of two such rows is their cosine over the temperature."""
        return with_length(x, self.settings.temperature**-0.5)

    def loss(self, queries: Tensor, positives: Tensor, negatives: Tensor, groups: Array, weights: Array) -> Tensor:
        loss, normalisers = sampled_softmax(queries, positives, negatives, groups, weights)
        means = normalisers - np.log(1 + len(negatives) / (len(groups) - 1))
        self._normalisers = float(means.sum()), len(means)
        return loss

    def after_step(self, ranks: Ranks) -> None:
        """A softmax leaves the bias open. This one makes a score the log-odds against a uniform target."""
        super().after_step(ranks)
        ranks.all_reduce(totals := np.array(self._normalisers))
        self._normalisers = 0.0, 0
        with torch.no_grad():
            self.module.head.bias.fill_(-totals[0] / totals[1])  # type: ignore[operator]
