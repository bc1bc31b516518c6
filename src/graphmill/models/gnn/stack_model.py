"""A stack whose last layer gives a node's logits. It is the form that every fused path takes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphmill.inference.base import Engine, InferenceOptions, OutputChunk
from graphmill.inference.exact import exact_inference
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import Stack
from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.building import build_stack
from graphmill.models.spec import ModelSpec
from graphmill.sampling import Batch
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.store import FEATURES, NODE
from graphmill.tasks.examples.base import ExampleQuery

COSTLY_READS = 1 << 25  # of rows by exact inference, which then takes over a second


class StackModel(NeuralModel):
    module: Stack

    def __init__(self, spec: ModelSpec, settings: GnnSettings) -> None:
        super().__init__(spec, settings)
        self.module = build_stack(settings, spec.nodes[NODE].features, spec.outputs, spec.nodes[NODE].scaling)

    def outputs(self, batch: Batch) -> Tensor:
        logits: Tensor = self.through(self.module, batch, only_features(batch))
        return logits

    def engine(self, source: GraphSource, options: InferenceOptions) -> Engine:
        return exact_inference(self.module, source, options, layers=self.settings.layers, width=self.spec.outputs)

    def predict(self, source: GraphSource, query: ExampleQuery, options: InferenceOptions) -> dict[str, Array]:
        return self.engine(source, options).at(self.node_type(source.graph), query.rows, query.reduce)

    def chunks(self, source: GraphSource, options: InferenceOptions, embeddings: bool = False) -> Iterator[OutputChunk]:
        return self.engine(source, options).chunks(self.node_type(source.graph), embeddings)


def is_costly_to_infer(model: object, source: GraphSource) -> bool:
    """Whether a run keeps its test's outputs, and a report does without exact inference."""
    if type(model) is not StackModel or source.is_collective:
        return False
    return sum(len(edges.sources) for edges in source.graph.edge_sets.values()) * model.settings.layers >= COSTLY_READS


def only_features(batch: Batch) -> Any:
    """A source gives them by node type, and a fused stage as they are."""
    x = batch[FEATURES]
    return next(iter(x.values())) if isinstance(x, dict) else x
