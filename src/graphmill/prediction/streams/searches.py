"""A published version of a searched model, as the predictor of a run: the same class, on the stream's own rows."""

from __future__ import annotations

from functools import cached_property

from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.prediction.base import Predictor
from graphmill.prediction.completion.predictor import CompletionPredictor
from graphmill.prediction.links.predictor import Counts, LinkPredictor
from graphmill.runtime.run_folder import AUTO, GRAPHS, RECOMMENDER
from graphmill.settings.gnn import LINK_TASKS
from graphmill.sources.ids import ids_of
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store.row_columns import texts_of
from graphmill.stream.tasks.runs import RUN
from graphmill.stream.versions import OpenVersion
from graphmill.support.errors import InputError


class PublishedRecommender(LinkPredictor):
    def __init__(self, version: OpenVersion, at: object, memory: int | None) -> None:
        from graphmill.stream.tasks.links import LinkTask

        self._task = task = LinkTask(version.model, version.segments(later_too=True))
        graph = task.graph(task.until, first_ids=task.numbering()[1])
        super().__init__(task.run.path, graph, at, memory)
        self.version = version.model.version  # type: ignore[assignment]
        if self._at is None:  # Now, since a subscriber's tables change in place.
            ends = self.plan.link.start, self.plan.link.end
            self.counts = Counts(
                *task.recommender({kind: texts_of(ids_of(graph.node_sets[kind])) for kind in ends})[1:]
            )


class PublishedLabels(AutoPredictor):
    def __init__(self, version: OpenVersion, memory: int | None) -> None:
        from graphmill.stream.tasks.labels import LabelTask

        self._task = task = LabelTask(version.model, version.segments(later_too=True))
        self._number, rows = version.model.version, SegmentRows.of(task.history, task.until)
        super().__init__(task.run.path, rows.graph(held_out=(0.15, 0.0)), memory)
        self.model = task.model_on(self.graph, rows)

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._number


class PublishedCompletion(CompletionPredictor):
    def __init__(self, version: OpenVersion) -> None:
        from graphmill.stream.tasks.triples import StreamCompletion, TripleTask

        task, self._number = TripleTask(version.model, version.segments(later_too=True)), version.model.version
        super().__init__(StreamCompletion(task))

    @cached_property
    def version(self) -> int:  # type: ignore[override]
        return self._number


def search_predictor(version: OpenVersion, at: object = None, memory: int | None = None) -> Predictor | None:
    """None until it has a model. `at` is for a recommender: the others take a time with each question."""
    if RUN not in version.model.notes:
        return None
    if version.task in (GRAPHS, *LINK_TASKS):
        from graphmill.prediction.streams.networks import PublishedGraphs, PublishedNetwork

        if at is not None:
            raise InputError(f"--at: {version.folder} always predicts after all its data. Give --version instead.")
        return PublishedGraphs(version) if version.task == GRAPHS else PublishedNetwork.of(version)
    if version.task == RECOMMENDER:
        return PublishedRecommender(version, at, memory)
    return PublishedLabels(version, memory) if version.task == AUTO else PublishedCompletion(version)
