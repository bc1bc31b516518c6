"""`Task`: a target's loss, metrics and baselines. It does not know the model, where the graph lies, or the ranks."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from graphmill.inference.base import InferenceOptions
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.decoder import Decoder
from graphmill.sampling import Batch, Batches
from graphmill.sources.base import GraphSource
from graphmill.tasks.examples.base import ExampleQuery
from graphmill.tasks.targets import Metrics

HELD_OUT = ("valid", "test")


class Evaluable(Protocol):
    """What a task asks of a model. Both methods are collectives, and give every rank the whole answer."""

    def predict(self, source: GraphSource, query: ExampleQuery, options: InferenceOptions) -> dict[str, Array]: ...

    def decoder(self, source: GraphSource, options: InferenceOptions) -> Decoder:
        """What scores a pair of nodes."""


class Task(Protocol):
    @property
    def metrics(self) -> tuple[str, ...]: ...

    @property
    def held_out(self) -> Sequence[str]:
        """The splits that are scored at the end."""

    @property
    def steps_per_epoch(self) -> int: ...

    def seeds(self, epoch: int) -> Batches:
        """The training examples, in batches that are not sampled yet."""

    def loss_sum(self, outputs: Any, batch: Batch) -> Tensor:
        """Over the examples of the batch, from what the model gave for it."""

    def evaluate(
        self, model: Evaluable, source: GraphSource, splits: Sequence[str], options: InferenceOptions
    ) -> dict[str, Metrics]: ...

    def describe(self) -> dict[str, Any]:
        """What a run records of the target."""

    def results(self, source: GraphSource) -> dict[str, Any]:
        """Those that do not depend on the model, such as baselines."""
