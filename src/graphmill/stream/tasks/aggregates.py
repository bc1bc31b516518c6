"""A run's running aggregates, which follow a stream's rows. They are worked out again at a start and after a refit."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphmill.features.running import RunningAggregates, RunningFeatures
from graphmill.features.running_lists import NoSuchEntry
from graphmill.features.tables import Tables
from graphmill.questions.asking import as_known
from graphmill.sources.examples import KnownLabels
from graphmill.sources.segment_rows import Chosen, SegmentRows, together
from graphmill.store import Graph
from graphmill.store.row_tables import ID, LABELS_OF
from graphmill.support.memory import machine_memory
from graphmill.training.auto.model import RunModel

ModelOn = Callable[[Graph], RunModel]

_MEMORY_SHARE = 0.25


class StreamAggregates:
    """They hold what the paths find in `rows.graph(settled=settled)`."""

    def __init__(self, aggregates: RunningAggregates) -> None:
        self._aggregates, self._subject = aggregates, aggregates.plan.subject.name
        self._rows: SegmentRows | None = None
        self._settled = 0

    def fit(self, rows: SegmentRows) -> bool:
        """Whether there is the memory for them."""
        counts = {name: rows.count(name) * (1 + one.undirected) for name, one in rows.formats.tables.items()}
        return self._aggregates.expected_bytes(counts) < _MEMORY_SHARE * machine_memory()

    def can_follow(self, rows: SegmentRows, settled: int) -> bool:
        if (old := self._rows) is None:
            return True
        is_later = rows.stop >= old.stop and rows.since >= old.since and settled >= self._settled
        return is_later and rows.reads_as(old) and not self._aggregates.is_mostly_removed

    def follow(self, rows: SegmentRows, settled: int, model_on: ModelOn) -> RunModel:
        """The model on a graph that has every row whose label became known from `settled` on."""
        old, self._rows = self._rows, None  # What is interrupted is not half used.
        if not (model := old and self._changed(old, rows, settled, model_on)):
            self._aggregates = RunningAggregates(self._aggregates.plan, self._aggregates.projections)
            self._aggregates.change(None, _with_labels(model := model_on(rows.graph(settled=settled))))
        self._rows, self._settled = rows, settled
        model.use_features(RunningFeatures(self._aggregates, model.tables))
        return model

    def _changed(self, old: SegmentRows, new: SegmentRows, settled: int, model_on: ModelOn) -> RunModel | None:
        before, after = self._touched(old, new, settled)
        earlier = _with_labels(model_on(old.graph(before, self._settled))) if any(map(len, before.values())) else None
        model = model_on(new.graph(after, settled))
        try:
            self._aggregates.change(earlier, _with_labels(model))
        except NoSuchEntry:  # A projection may round otherwise beside other rows.
            return None
        return model

    def _touched(self, old: SegmentRows, new: SegmentRows, settled: int) -> tuple[Chosen, Chosen]:
        """The same rows among the old and among the new, but for those that have expired or arrived."""
        names = [prefix + name for name in new.formats.tables for prefix in ("", LABELS_OF)]
        arrived = {name: new.arrived(name, old.stop) for name in names}
        gone = {name: old.count(name) - new.count(name) + len(arrived[name]) for name in names}
        expired = {name: np.arange(count) for name, count in gone.items()}
        left = {name: own[own >= gone[name]] - gone[name] for name, own in old.closure(expired).items()}
        # A correction counts from the slice after its own, and only rows with ids have any.
        labels = new.labels(self._subject, self._settled if new.has_ids(self._subject) else min(settled, old.stop))
        parts = [arrived, left, labels]
        for name in {parent for one in new.formats.tables.values() for parent in one.references.values()} & {*names}:
            keys = new.keys(name, ID, arrived[name])  # Earlier rows may have named one that comes only now.
            keys = np.setdiff1d(keys, old.keys(name, ID, old.find(name, ID, keys)), True)
            if name == self._subject and self._aggregates.reads_neighbors_labels:
                relabelled = [new.keys(own, ID, positions) for own, positions in labels.items()]
                lapsed = old.keys(LABELS_OF + name, ID, expired[LABELS_OF + name])
                keys = np.unique(np.concatenate([keys, *relabelled, lapsed]))
            parts.append(new.descendants(name, keys))
        after = new.closure(together(*parts))
        shifted = {name: own[own + gone[name] < old.count(name)] + gone[name] for name, own in after.items()}
        return together(expired, shifted), after


def _with_labels(model: RunModel) -> Tables:
    if not (outputs := model.plan.labels):
        return model.tables
    labels = as_known(model.question, model.labelled) if model.labelled else None
    none = KnownLabels(np.empty(0, np.int64), np.empty((0, max(outputs.values()) + 1), np.float32), np.empty(0))
    return model.tables.with_labels(labels or none, outputs, model.question.subject.name)
