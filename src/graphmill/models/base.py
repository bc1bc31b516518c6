"""`Model`: examples and a source in, outputs out. It knows neither files nor ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from graphmill.inference.base import InferenceOptions, OutputChunk
from graphmill.inference.scratch import collect, place_results
from graphmill.kernels.cpu.jit import Array
from graphmill.models.spec import ModelSpec
from graphmill.ranking.decoder import Decoder
from graphmill.runtime.modes import Precision
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.store import Graph
from graphmill.store.tensors import Arrays
from graphmill.tasks.examples.base import ExampleQuery


class NodeOutputs(NamedTuple):
    embeddings: dict[str, Array]  # by type. Under a limit they may be read-only maps, for `gather_mapped`.
    logits: Array | None  # of the labelled type, if nodes are what is predicted


class Model(ABC):
    """An `Estimator` is fitted in one call, and a `NeuralModel` in steps. What takes a source is a collective."""

    def __init__(self, spec: ModelSpec, settings: GnnSettings) -> None:
        self.spec, self.settings = spec, settings

    @abstractmethod
    def weights(self) -> Arrays:
        """All that it has learned. They are not copies."""

    @abstractmethod
    def load(self, weights: Arrays) -> None: ...

    def use_precision(self, precision: Precision) -> None:  # noqa: B027
        """Of its products on the CPU, if it has any."""

    @abstractmethod
    def predict(self, source: GraphSource, query: ExampleQuery, options: InferenceOptions) -> dict[str, Array]:
        """Every rank gets the whole answer."""

    @abstractmethod
    def chunks(self, source: GraphSource, options: InferenceOptions, embeddings: bool = False) -> Iterator[OutputChunk]:
        """On rank 0, the logits of every node of the labelled type, in order."""

    def infer(self, source: GraphSource, options: InferenceOptions) -> NodeOutputs:
        """For every node at once."""
        kind, logits = self.node_type(source.graph), list[Array]()
        count = source.graph.node_sets[kind].count
        on_disk, memory = place_results(options.memory, 4 * self.settings.hidden * count)

        def embeddings() -> Iterator[Array]:
            for chunk in self.chunks(source, options._replace(memory=memory), embeddings=True):
                logits.append(np.array(chunk.logits))
                yield np.asarray(chunk.embeddings)

        first = next(pieces := embeddings())
        rows = collect(chain([first], pieces), count, first.shape[1], on_disk, options.scratch)
        return NodeOutputs({kind: rows}, np.concatenate(logits))

    def decoder(self, source: GraphSource, options: InferenceOptions) -> Decoder:
        raise NotImplementedError(f"{self.settings.model} scores no links")

    def node_type(self, graph: Graph) -> str:
        """The labelled one, or that of the edges' sources."""
        if self.spec.head == "none":
            return graph.node_type(None)
        return self.spec.subject if self.spec.head == "node" else self.spec.edges[self.spec.subject][0]
