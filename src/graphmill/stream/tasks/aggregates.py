"""A run's running aggregates, which follow a stream's rows. They are worked out again at a start and after a refit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphmill.features.running import RunningAggregates, RunningFeatures
from graphmill.features.running_lists import NoSuchEntry, RunningLists
from graphmill.features.spec import FeaturePlan
from graphmill.features.tables import Tables
from graphmill.features.values import Projections
from graphmill.questions.asking import as_known
from graphmill.sources.examples import KnownLabels
from graphmill.sources.segment_rows import Chosen, SegmentRows, together
from graphmill.store import Graph
from graphmill.store.row_tables import ID, LABELS_OF
from graphmill.support.memory import machine_memory
from graphmill.training.auto.model import RunModel

if TYPE_CHECKING:
    from graphmill.models.gnn.running_histories import Reading, RunningHistories

ModelOn = Callable[[Graph], RunModel]

_MEMORY_SHARE = 0.25
_NETWORK_COLUMNS = 16  # A network's lists take about as much as one list that is this wide.


class StreamAggregates:
    """Those of the features and of each network, as they are in `rows.graph(settled=settled)`."""

    def __init__(self, plan: FeaturePlan, projections: Projections, networks: Sequence[str]) -> None:
        self._features, self._networks = RunningAggregates(plan, projections), networks
        self._histories: dict[str, RunningHistories] = {}
        self._rows: SegmentRows | None = None
        self._settled = 0

    def fit(self, rows: SegmentRows) -> bool:
        """Whether there is the memory for them."""
        counts = {name: rows.count(name) * (1 + one.undirected) for name, one in rows.formats.tables.items()}
        of_networks = len(self._networks) * sum(counts.values()) * RunningLists.entry_bytes(_NETWORK_COLUMNS)
        return self._features.expected_bytes(counts) + of_networks < _MEMORY_SHARE * machine_memory()

    def follow(self, rows: SegmentRows, settled: int, model_on: ModelOn) -> None:
        old, self._rows = self._rows, None  # What is interrupted is not half used.
        if not (old and self._can_follow(old, rows, settled) and self._changed(old, rows, settled, model_on)):
            self._features = RunningAggregates(self._features.plan, self._features.projections)
            if self._networks:
                from graphmill.models.gnn.running_histories import RunningHistories  # It loads torch.

                self._histories = {name: RunningHistories() for name in self._networks}
            self._change(None, model_on(rows.graph(settled=settled)))
        self._rows, self._settled = rows, settled

    def lend(self, model: RunModel) -> RunModel:
        """To a model whose graph has only its examples, and the rows that its networks sample for them."""
        model.use_running(RunningFeatures(self._features, model.tables), {**self._histories})
        return model

    def _can_follow(self, old: SegmentRows, new: SegmentRows, settled: int) -> bool:
        """The room of entries and nodes that went is not used again, so once they are most, all is made anew."""
        is_later = new.stop >= old.stop and new.since >= old.since and settled >= self._settled
        lists = [
            *self._features.lists.values(),
            *(own for one in self._histories.values() for own in one.lists.values()),
        ]
        return is_later and new.reads_as(old) and sum(own.removed - own.count for own in lists) <= 0

    def _changed(self, old: SegmentRows, new: SegmentRows, settled: int, model_on: ModelOn) -> bool:
        if (old.since, old.stop, self._settled) == (new.since, new.stop, settled):
            return True
        before, after = self._touched(old, new, settled)
        earlier = model_on(old.graph(before, self._settled)) if any(map(len, before.values())) else None
        try:
            self._change(earlier, model_on(new.graph(after, settled)))
        except NoSuchEntry:  # A projection may round otherwise beside other rows.
            return False
        return True

    def _change(self, before: RunModel | None, after: RunModel) -> None:
        self._features.change(None if before is None else _with_labels(before), _with_labels(after))
        for name, histories in self._histories.items():
            histories.change(None if before is None else _reading(before, name), _reading(after, name))

    def _touched(self, old: SegmentRows, new: SegmentRows, settled: int) -> tuple[Chosen, Chosen]:
        """The same rows among the old and among the new, but for those that have expired or arrived."""
        subject = self._features.plan.subject.name
        names = [prefix + name for name in new.formats.tables for prefix in ("", LABELS_OF)]
        arrived = {name: new.arrived(name, old.stop) for name in names}
        gone = {name: old.count(name) - new.count(name) + len(arrived[name]) for name in names}
        expired = {name: np.arange(count) for name, count in gone.items()}
        left = {name: own[own >= gone[name]] - gone[name] for name, own in old.closure(expired).items()}
        # A correction counts from the slice after its own, and only rows with ids have any.
        labels = new.labels(subject, self._settled if new.has_ids(subject) else min(settled, old.stop))
        parts = [arrived, left, labels]
        for name in {parent for one in new.formats.tables.values() for parent in one.references.values()} & {*names}:
            keys = new.keys(name, ID, arrived[name])  # Earlier rows may have named one that comes only now.
            keys = np.setdiff1d(keys, old.keys(name, ID, old.find(name, ID, keys)), True)
            if name == subject and self._features.reads_neighbors_labels:
                relabelled = [new.keys(own, ID, positions) for own, positions in labels.items()]
                lapsed = old.keys(LABELS_OF + name, ID, expired[LABELS_OF + name])
                keys = np.unique(np.concatenate([keys, *relabelled, lapsed]))
            parts.append(new.descendants(name, keys))
        after = new.closure(together(*parts))
        shifted = {name: own[own + gone[name] < old.count(name)] + gone[name] for name, own in after.items()}
        return together(expired, shifted), after


def _own_labels(model: RunModel) -> KnownLabels:
    """Those of its graph alone, even if that has none."""
    labels = as_known(model.question, model.labelled) if model.labelled else None
    return labels or KnownLabels(
        np.empty(0, np.int64), np.empty((0, max(1, len(model.classes))), np.float32), np.empty(0)
    )


def _with_labels(model: RunModel) -> Tables:
    names, subject = model.plan.labels, model.question.subject.name
    return model.tables.with_labels(_own_labels(model), names, subject) if names else model.tables


def _reading(model: RunModel, network: str) -> Reading:
    return model.network_on(network, model.graph, _own_labels(model)).reading
