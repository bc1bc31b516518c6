"""An estimator's whole fit, as the one step of a run."""

from collections.abc import Generator

from graphmill.models.estimator import Estimator
from graphmill.runtime.loop import StepTotals
from graphmill.runtime.signals import StopRequest
from graphmill.sources.base import GraphSource
from graphmill.strategies.trainer import Trainer
from graphmill.tasks.examples.base import ExampleQuery
from graphmill.tasks.supervised import SupervisedTask

_LOSS_EXAMPLES = 10_000  # The training loss in the log is that of so many at most.


class EstimatorTrainer(Trainer):
    task: SupervisedTask
    model: Estimator

    if_diverged = "Check the model's `fit`, and the size of the features."

    def __init__(self, task: SupervisedTask, model: Estimator, source: GraphSource) -> None:
        super().__init__(task, model, source)
        self.steps_per_epoch = 1

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        task, target, nodes = self.task, self.task.target, self.task.examples.splits["train"]
        for _ in range(first, last):
            self.model.fit(self.source, nodes, target.wanted(task.training_labels).numpy())
            self.model.check_state()
            some = nodes[:: -(-len(nodes) // _LOSS_EXAMPLES)]
            query = ExampleQuery(task.examples, {"train": some}, target.condense)
            loss = (
                target.score(self.model.predict(self.source, query, self.inference_options())["train"], some)["loss"]
                or 0.0
            )
            yield StepTotals(1, loss * len(nodes), len(nodes), max(self.ranks.all_gather_json(request.signal)))
