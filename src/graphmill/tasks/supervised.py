"""Classes or numbers, for nodes or for edges."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphmill.inference.base import InferenceOptions
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Batches
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource, items_of
from graphmill.tasks.base import HELD_OUT, Evaluable
from graphmill.tasks.examples.base import ExampleQuery, Examples, with_own_rows
from graphmill.tasks.examples.edges import EdgeExamples
from graphmill.tasks.targets import Metrics, Target


class SupervisedTask:
    held_out = HELD_OUT

    def __init__(self, examples: Examples, target: Target, settings: GnnSettings) -> None:
        self.examples, self.target, self.metrics = examples, target, target.metrics
        train = examples.splits["train"]
        target.name_positive(settings.positive)
        self.class_weights = target.balancing_weights(train) if settings.class_weights == "balanced" else None
        self.training_labels = target.take(train)  # by a batch's items
        self._seeds = examples.batches(train, settings.batch_size, shuffle=True)
        if settings.known_labels:
            self._seeds = with_own_rows(self._seeds, train)
        self.steps_per_epoch = len(self._seeds)
        self.outputs: dict[str, Array] = {}  # of the last evaluation, condensed, in each split's order

    def seeds(self, epoch: int) -> Batches:
        return self._seeds

    def loss_sum(self, outputs: Tensor, batch: Batch) -> Tensor:
        wanted = self.target.wanted(self.training_labels[items_of(batch)])
        return self.target.loss_sum(outputs, wanted, self.class_weights)

    def evaluate(
        self, model: Evaluable, source: GraphSource, splits: Sequence[str], options: InferenceOptions
    ) -> dict[str, Metrics]:
        rows = {name: self.examples.splits[name] for name in splits}
        self.outputs = model.predict(source, ExampleQuery(self.examples, rows, self.target.condense), options)
        return {name: self.target.score(self.outputs[name], rows[name]) for name in splits}

    def describe(self) -> dict[str, Any]:
        return self.target.describe()

    def results(self, source: GraphSource) -> dict[str, Any]:
        sizes = {name: len(rows) for name, rows in self.examples.splits.items()}
        return {"split_edges": sizes} if isinstance(self.examples, EdgeExamples) else {}
