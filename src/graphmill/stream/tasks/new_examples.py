"""A slice's labelled examples, with the model on as small a graph as gives it the whole graph's answers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from graphmill.features.planning import sample_of
from graphmill.features.spec import FeaturePlan
from graphmill.questions.base import Aggregate, Labelled
from graphmill.questions.own_labels import own_labelled, own_rows
from graphmill.runtime.run_folder import RunFolder
from graphmill.settings.gnn import GnnSettings, make_settings
from graphmill.sources.examples import ExampleRows
from graphmill.sources.segment_rows import Chosen, SegmentRows, together
from graphmill.store import Categories
from graphmill.store.row_tables import KNOWN, LABELS_OF, UNDATED
from graphmill.store.tensors import Arrays
from graphmill.stream.tasks.aggregates import StreamAggregates
from graphmill.stream.tasks.base import FITTED_UNTIL
from graphmill.stream.tasks.neighborhood import neighborhood
from graphmill.stream.tasks.recent_rows import reads_latest, recent_rows, same_rows
from graphmill.training.auto.files import AutoFolder
from graphmill.training.auto.model import RunModel

if TYPE_CHECKING:
    from graphmill.stream.tasks.labels import LabelTask

_STRETCHES = 6
_AGGREGATES = "aggregates"  # among what is derived from the store


class ModelAndExamples(NamedTuple):
    model: RunModel
    made: Labelled


@dataclass(frozen=True)
class NewExamples:
    """Those whose labels became known from `since` on. To learn from, they come with as many that `replay` draws."""

    task: LabelTask
    rows: SegmentRows
    since: int
    most: int | None = None
    replay: np.random.Generator | None = None

    def find(self, kept: bool = True) -> ModelAndExamples | None:
        """`kept` rows are the stream's own, which running aggregates can follow."""
        question = self.task.found.question
        if question.aggregate:
            return self._of_the_future(question.aggregate)
        if not self.rows.count_labels(question.subject.name, self.since):
            return None
        aggregates = self._aggregates() if kept else None
        return self._on_few_rows(aggregates) if aggregates else self._on_all_that_is_read()

    @property
    def _settled(self) -> int:
        """A row whose label the model has had is no test of it."""
        return UNDATED if self.replay else self.since

    @property
    def _after(self) -> float:
        """An earlier example's window overlaps those that the run has learned from."""
        return -np.inf if self.replay else self.task.model.notes[FITTED_UNTIL] / self.rows.formats.ticks - 1

    def _of_the_future(self, asked: Aggregate) -> ModelAndExamples | None:
        from graphmill.questions.future import FutureLabels

        rows, subject = self.rows, self.task.found.question.subject
        ends = (np.nextafter(time / rows.formats.ticks, -np.inf) - asked.window for time in (self.since, rows.stop))
        if not len(dates := (dates := asked.dates_in(*ends))[dates > self._after]):
            return None
        model = self.task.model_on(rows.graph(), rows)
        return self._chosen(
            model, FutureLabels(model.tables, subject, asked).examples(dates, self.most or 1 << 40, None)
        )

    def _on_all_that_is_read(self) -> ModelAndExamples | None:
        task, rows, question = self.task, self.rows, self.task.found.question
        if question.subject.strict and question.origin == "labels" and not task.networks:
            if not len(labelled := rows.labelled(question.subject.name, self.since)):
                return None
            graph = rows.graph(neighborhood(rows, self._features[0], labelled), self._settled)
        else:
            graph = rows.graph(settled=self._settled)
        # Without times, nothing else keeps the new labels from the model.
        model = task.model_on(graph if question.timed or self.replay else rows.graph(labels_until=self.since), rows)
        every = own_labelled(graph, question) if question.origin == "labels" else model.more_labels
        if every is None or every.arrived is None:
            return None
        is_new = every.arrived >= self.since / rows.formats.ticks
        if question.origin == "examples" and every.examples.times is not None:
            is_new &= every.examples.times > self._after
        return self._chosen(model, every.take(np.flatnonzero(is_new)))

    def _on_few_rows(self, aggregates: StreamAggregates) -> ModelAndExamples | None:
        """The graph has only the examples, and what the networks sample for them."""
        rows, question, model_on = self.rows, self.task.found.question, partial(self.task.model_on, rows=self.rows)
        subject, chosen = question.subject, rows.labels(question.subject.name, self.since)
        # With the last row of each table it has times, even if the examples' nodes have none.
        chosen = together(
            chosen, {name: np.arange(max(0, rows.count(name) - 1), rows.count(name)) for name in rows.formats.tables}
        )
        if self.replay:
            chosen = together(chosen, _older_labels(rows, subject.name, self.since, self.replay))
        every = own_labelled(graph := rows.graph(chosen, self._settled), question)
        if every is None or every.arrived is None:
            return None
        is_new, model = every.arrived >= self.since / rows.formats.ticks, model_on(graph)
        older = every.take(np.flatnonzero(~is_new)).with_classes(model.classes, None)
        if not (found := self._chosen(model, every.take(np.flatnonzero(is_new)), older)):
            return None
        made = found.made
        if sampled := [recent_rows(rows, graph, subject, made.examples, one.fanout) for one in self._network_settings]:
            model = model_on(rows.graph(together(chosen, *sampled), self._settled))
            among = own_rows(model.graph, question)
            own = among[same_rows(graph, model.graph, subject, made.examples.rows, among)]
            made = replace(made, examples=replace(made.examples, rows=own))
        aggregates.follow(rows, self.since, model_on)
        return ModelAndExamples(aggregates.lend(model), made)

    def _chosen(self, model: RunModel, new: Labelled, older: Labelled | None = None) -> ModelAndExamples | None:
        if not self.replay:
            return ModelAndExamples(model, new.take(sample_of(len(new), self.most or len(new)))) if len(new) else None
        if not len(new := new.with_classes(model.classes, None)):
            return None
        return ModelAndExamples(
            model, _with_older(new, (model.labelled if older is None else older) or new, self.replay)
        )

    @property
    def _features(self) -> tuple[FeaturePlan, Arrays]:
        return self.task.run.once("features", AutoFolder(self.task.run.path).read_features)

    @property
    def _network_settings(self) -> list[GnnSettings]:
        task, folder = self.task, AutoFolder(self.task.run.path)
        records = (RunFolder(folder.final(task.found, name)).read_record() for name in task.networks)
        return task.run.once("network settings", lambda: [make_settings(one.settings) for one in records])

    def _aggregates(self) -> StreamAggregates | None:
        """None where the model reads more than they and the latest rows hold, or they would take too much memory."""
        task, question = self.task, self.task.found.question
        if not (question.timed and question.origin == "labels" and all(map(reads_latest, self._network_settings))):
            return None
        digest, kept = task.history.derived.pop(_AGGREGATES, (None, None))
        if digest != task.search_digest:
            kept = StreamAggregates(*self._features, task.networks)
        if not kept.fit(self.rows):
            return None
        task.history.derived[_AGGREGATES] = task.search_digest, kept
        return cast(StreamAggregates, kept)


def _older_labels(rows: SegmentRows, name: str, since: int, draws: np.random.Generator) -> Chosen:
    """About as many as are new, in a few stretches of time, since those share most of the rows that they read."""
    share = rows.count_labels(name, since) / rows.count_labels(name)
    chosen = {}
    for own in name, LABELS_OF + name:
        count = rows.count(own)
        firsts, length = draws.integers(max(1, count), size=_STRETCHES), math.ceil(share * count / _STRETCHES)
        positions = np.unique((firsts[:, None] + np.arange(length)) % max(1, count))
        known = rows.column(own, KNOWN, positions)
        chosen[own] = positions[known != UNDATED] if len(known) == len(positions) else positions
    return chosen


def _with_older(new: Labelled, older: Labelled, draws: np.random.Generator) -> Labelled:
    """One example is there twice, if need be: a fit wants two splits."""
    older = older.take(np.sort(draws.choice(len(older), min(len(older), len(new)), replace=False)))
    times = None if new.examples.times is None else np.append(older.examples.times, new.examples.times)  # type: ignore[arg-type]
    codes = np.concatenate([one.codes if isinstance(one, Categories) else one for one in (older.labels, new.labels)])
    labels = replace(new.labels, codes=codes) if isinstance(new.labels, Categories) else codes
    return Labelled(
        ExampleRows(np.append(older.examples.rows, new.examples.rows), times), labels, np.zeros(len(codes), np.int8)
    )
