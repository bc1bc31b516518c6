"""Published versions of whole graphs, and of one network on links, as the predictors of their runs. They need torch."""

from __future__ import annotations

from graphmill.models.base import NodeOutputs
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.prediction.graphs.predictor import GraphsPredictor
from graphmill.runtime.run_folder import RunFolder
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store import Graph
from graphmill.stream.tasks.networks import NetworkTask
from graphmill.stream.tasks.whole_graphs import GraphsTask, whole_graphs
from graphmill.stream.versions import OpenVersion
from graphmill.support.progress import quietly


class PublishedGraphs(GraphsPredictor):
    def __init__(self, version: OpenVersion) -> None:
        self._task = task = GraphsTask(version.model, version.segments(later_too=True))
        super().__init__(task.run.path, whole_graphs(SegmentRows.of(task.history, task.until)))
        self.model, self.version = task.graphs_model(), version.model.version  # type: ignore[assignment]
        self.model.without_network = f"{version.folder}: {self.lacks_embeddings('trees', 'gin')}"


class PublishedNetwork(RunPredictor):
    """Its embeddings are the stream's tables, so no feature and no message changes them."""

    _task: NetworkTask  # It keeps the run's folder.

    @classmethod
    def of(cls, version: OpenVersion) -> PublishedNetwork:
        task = NetworkTask(version.model, version.segments(later_too=True))
        with quietly():
            found = cls.on_graph(RunFolder(task.run.path), task.graph(task.until))
        assert isinstance(found, cls)
        found._task, found._outputs = task, NodeOutputs(task.embeddings(found.graph), None)
        found.version = version.model.version  # type: ignore[assignment]
        return found

    def keep_layers(self) -> None:
        """A new node gets its embedding with the slice that brings it."""

    def with_graph(self, graph: Graph) -> RunPredictor:
        other = super().with_graph(graph)
        other._outputs = self._outputs
        return other
