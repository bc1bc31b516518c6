"""`Trainer`: a task, a model and a source, as what the training loop drives."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.inference.base import InferenceOptions
from graphmill.models.base import Model
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.loop import StepTotals, Validation
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.trace import Recorder
from graphmill.settings.auto import LOWER_IS_BETTER
from graphmill.sources.base import GraphSource
from graphmill.store.tensors import Arrays
from graphmill.tasks.base import Task
from graphmill.tasks.targets import Metrics


class Trainer(ABC):
    """A `Trainable`. Every rank has one, and calls it alike."""

    best_in_checkpoint = True
    if_diverged = "Train again with --force and a lower --lr, or with --scaling standard if the features are large."
    sharded_state: Sequence[str] = ()  # the arrays that all ranks take part in saving, and that rank 0 alone loads
    hardware = Hardware()

    def __init__(self, task: Task, model: Model, source: GraphSource) -> None:
        self.task, self.model, self.source, self.ranks = task, model, source, source.ranks
        self.steps_per_epoch = task.steps_per_epoch

    def start(self) -> None:  # noqa: B027
        """The costly part of getting ready: after bad input has failed, and before an earlier run is replaced."""

    def record_with(self, recorder: Recorder) -> None:  # noqa: B027
        """For a profile."""

    @abstractmethod
    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]: ...

    def stop(self) -> None:  # noqa: B027
        """Let go of what only training needs, before the final inference."""

    def weights(self) -> dict[str, Any]:
        return dict(self.model.weights())

    def optimizer_state(self) -> dict[str, Any]:
        return {}

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        self.model.load(weights)

    def inference_options(self, scratch: Path | None = None) -> InferenceOptions:
        return InferenceOptions(scratch=scratch)

    def validate(self) -> Validation | None:
        """The loss breaks ties, and decides alone where the metric is undefined on this split."""
        if not self.model.settings.evaluate:
            return None
        own, metric = self._validation_metrics(), self.model.settings.metric
        figures = np.array([value or 0.0 for value in own.values()])
        self.ranks.broadcast(figures)  # Ranks on different processors round differently, and must stop together.
        first = dict(zip(own, figures.tolist(), strict=True))
        scores = [-first[metric] if metric in LOWER_IS_BETTER else first[metric], -first["loss"]]
        return Validation({f"valid_{name}": None if own[name] is None else first[name] for name in own}, scores)

    def results(self) -> dict[str, Any]:
        return self.hardware.results()

    def _validation_metrics(self) -> Metrics:
        return self.task.evaluate(self.model, self.source, ["valid"], self.inference_options())["valid"]
