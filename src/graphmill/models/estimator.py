"""`Estimator`: a model of nodes that is fitted in one call, without gradients."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from graphmill.inference.base import InferenceOptions, OutputChunk, check_finite, chunk_ranges
from graphmill.kernels.cpu.jit import Array
from graphmill.models.base import Model
from graphmill.models.spec import ModelSpec
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.store.tensors import DTYPE_NAMES, Arrays
from graphmill.support.errors import InputError
from graphmill.tasks.examples.base import ExampleQuery


class Estimator(Model):
    """Keep what `fit` learns in `state`, a dict of arrays: it is all that a run saves.

    Every rank calls both methods with the same arguments, and `source.map_nodes` divides the work among them.
    """

    def __init__(self, spec: ModelSpec, settings: GnnSettings) -> None:
        super().__init__(spec, settings)
        self.state: dict[str, Array] = {}
        self.outputs = spec.outputs  # the number of classes; 1 in a regression

    @abstractmethod
    def fit(self, source: GraphSource, nodes: Array, labels: Array) -> None:
        """`labels` are the classes' codes, standardised numbers, or [nodes, classes] of 0, 1 and -1 for unknown."""

    @abstractmethod
    def logits(self, source: GraphSource, nodes: Array) -> ArrayLike:
        """[nodes, outputs]. In a regression, the one column is the standardised number."""

    def check_state(self) -> None:
        """After `fit`: refuse what a run could not save."""
        if not self.state:
            raise InputError(f"--model {self.settings.model}: `fit` left `state` empty. Keep there all that it learns.")
        for name, array in self.weights().items():
            if array.dtype not in DTYPE_NAMES or not np.isfinite(array).all():
                raise InputError(
                    f"--model {self.settings.model}: state[{name!r}] is not an array of finite numbers, which is all "
                    "that a run saves. Keep text or bytes as np.frombuffer(data, np.uint8)."
                )

    def weights(self) -> Arrays:
        return {name: np.asarray(array) for name, array in self.state.items()}

    def load(self, weights: Arrays) -> None:
        self.state = {name: np.array(array) for name, array in weights.items()}

    def predict(self, source: GraphSource, query: ExampleQuery, options: InferenceOptions) -> dict[str, Array]:
        def reduced(nodes: Array) -> Array:
            pieces = (nodes[start:stop] for start, stop in chunk_ranges(len(nodes)))
            return np.concatenate([query.reduce(self._checked_logits(source, some), some) for some in pieces])

        return {name: reduced(nodes) for name, nodes in query.rows.items()}

    def chunks(self, source: GraphSource, options: InferenceOptions, embeddings: bool = False) -> Iterator[OutputChunk]:
        """It has no hidden layer, so its logits stand for embeddings."""
        for start, stop in chunk_ranges(source.graph.node_sets[self.spec.subject].count):
            rows = self._checked_logits(source, nodes := np.arange(start, stop))
            check_finite(source.graph, self.spec.subject, rows, nodes)
            if source.ranks.rank == 0:
                yield OutputChunk(start, stop, rows, rows if embeddings else None)

    def _checked_logits(self, source: GraphSource, nodes: Array) -> Array:
        logits, shape = np.array(self.logits(source, nodes), np.float32), (len(nodes), self.outputs)
        if logits.shape != shape:
            raise InputError(f"--model {self.settings.model}: gave logits of shape {logits.shape}. Return {shape}.")
        return logits
