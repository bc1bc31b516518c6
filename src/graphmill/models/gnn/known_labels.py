"""Labels as a part of their rows' input (Shi and others, 2021). No example reads its own.

A label with a time is there only from then on. One without is hidden from the batch that it is an example of, and in
prediction together with the others of its fold: over several layers a label would come back to its row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.columns import DECAYS, decays
from graphmill.models.spec import ModelSpec
from graphmill.sampling.edge_columns import ID_HASHES
from graphmill.sources.edge_rows import ENDS
from graphmill.sources.examples import KnownLabels
from graphmill.sources.message_graph import END_LABELS, whole_history
from graphmill.store import Graph
from graphmill.store.tensors import Arrays
from graphmill.tasks.targets import Target

FOLDS = 4  # Also, a batch has at most one in so many of the training labels, and reads the rest.
_SCALE = 4  # Labels have a few columns among hundreds, and would be slow to be heard.


def training_labels(target: Target, rows: Array) -> KnownLabels:
    wanted = target.wanted(target.take(rows)).numpy()
    if wanted.ndim == 2:
        return KnownLabels(rows, np.where(wanted < 0, np.float32(np.nan), wanted))
    return KnownLabels(
        rows, wanted[:, None] if wanted.dtype.kind == "f" else np.eye(target.classes, dtype=np.float32)[wanted]
    )


def label_columns(spec: ModelSpec, kind: str) -> int:
    """How many a type of node reads. The labels of edges also reach both of their ends."""
    readers = [spec.labelled, *(spec.edges[spec.subject] if spec.labelled and spec.head == "edge" else ())]
    return readers.count(kind) * _width(spec.outputs, spec.timed_labels)


@dataclass(frozen=True, eq=False)
class LabelIndex:
    """The labels of one type's nodes, by node and time. Those of edges are those of their rows."""

    labels: KnownLabels
    graph: Graph
    kind: str
    ends: tuple[str, ...] = ()  # of edges: the source type and the target type

    def columns(self, kind: str, nodes: Array, cutoffs: Array | None, span: float, hidden: Array | None) -> list[Array]:
        """For nodes of any type. `cutoffs` [nodes] are the latest times that count.

        Without times, the labels of the rows `hidden` do not.
        """
        own = None if hidden is None or self.labels.known_at is not None else self._labels_of(hidden)
        parts = [self._summary(nodes, cutoffs, span, own)] if kind == self.kind else []
        for side, index in ((side, index) for side, index in enumerate(self.at_ends) if index.kind == kind):
            if whole := whole_history(self.graph, (END_LABELS, side), kind, nodes, cutoffs):
                some = np.flatnonzero(whole.counts)
                parts.append(out := np.zeros((len(nodes), _width(whole.sums.shape[1], True)), np.float32))
                recency = [whole.last[some], decays((cutoffs - whole.latest)[some], span)]
                out[some] = np.hstack([*_means(whole.sums[some], whole.counts[some]), *recency])
            else:
                parts.append(index._summary(nodes, cutoffs, span, own and self._moved(own, side)))
        return parts

    def _summary(self, nodes: Array, cutoffs: Array | None, span: float, hidden: KnownLabels | None) -> Array:
        """Of each node's labels: [mean | whether it has any | their number], with times also the latest and its age."""
        known_at, (offsets, order, sums) = self.labels.known_at, self._by_node
        out = np.zeros((len(nodes), _width(sums.shape[1], known_at is not None)), np.float32)
        some = np.flatnonzero(offsets[nodes + 1] > offsets[nodes])
        nodes = nodes[some].astype(np.int64)
        first, stop = offsets[nodes], offsets[nodes + 1]
        if known_at is not None and cutoffs is not None:
            moments, keys = self._by_time
            stop = keys.searchsorted(nodes * (len(moments) + 1) + moments.searchsorted(cutoffs[some], "right"))
        totals, counts = sums[stop] - sums[first], stop - first
        if hidden is not None:
            rows = hidden.rows[by_row := np.argsort(hidden.rows, kind="stable")]
            low, high, less = (
                rows.searchsorted(nodes),
                rows.searchsorted(nodes, "right"),
                _running(hidden.values[by_row]),
            )
            totals, counts = totals - (less[high] - less[low]), counts - (high - low)
        some, stop, totals, counts = (part[counts > 0] for part in (some, stop, totals, counts))
        parts = _means(totals, counts)
        if known_at is not None:
            latest = order[stop - 1]
            ages = np.zeros(len(some)) if cutoffs is None else cutoffs[some] - known_at[latest]
            parts += [np.nan_to_num(self.labels.values[latest]), decays(ages, span)]
        out[some] = np.hstack(parts)
        return out

    def _labels_of(self, rows: Array) -> KnownLabels:
        offsets, order, _ = self._by_node
        counts = offsets[(rows := np.unique(rows)) + 1] - offsets[rows]
        return self.labels.take(order[np.repeat(offsets[rows + 1] - counts.cumsum(), counts) + np.arange(counts.sum())])

    def _moved(self, labels: KnownLabels, side: int) -> KnownLabels:
        return replace(labels, rows=np.asarray(self.graph.node_sets[self.kind].columns[ENDS[side]])[labels.rows])

    @cached_property
    def at_ends(self) -> list[LabelIndex]:
        return [LabelIndex(self._moved(self.labels, side), self.graph, kind) for side, kind in enumerate(self.ends)]

    def folds(self, nodes: Array) -> Iterator[tuple[Array, LabelIndex]]:
        """Positions in `nodes`, each with labels that they may read. Which those are follows from the node alone."""
        if self.labels.known_at is not None:
            yield np.arange(len(nodes)), self
            return
        offsets = self._by_node[0]
        folds = np.where(offsets[nodes + 1] > offsets[nodes], self._fold(nodes), -1)
        for fold in np.unique(folds):
            others = self if fold < 0 else replace(self, labels=self.labels.take(self._fold(self.labels.rows) != fold))
            yield np.flatnonzero(folds == fold), others

    def arrays(self) -> Arrays:
        return {name: array for name, array in vars(self.labels).items() if array is not None}

    def _fold(self, nodes: Array) -> Array:
        names = self.graph.node_sets[self.kind].columns.get(ID_HASHES)
        return (scramble(nodes if names is None else np.asarray(names)[nodes], 0) % FOLDS).astype(np.int64)

    @cached_property
    def _by_node(self) -> tuple[Array, Array, Array]:
        """Offsets [nodes + 1] into the order [labels], and the running sums [1 + labels, outputs] along that."""
        labels = self.labels
        values = np.nan_to_num(labels.values)
        ties = () if labels.known_at is None else (tie_order(values), labels.known_at)
        order = np.lexsort((*ties, labels.rows))
        offsets = np.append(0, np.cumsum(np.bincount(labels.rows, minlength=self.graph.node_sets[self.kind].count)))
        return offsets, order, _running(values[order])

    @cached_property
    def _by_time(self) -> tuple[Array, Array]:
        """The distinct times, and for each label in order a key that ascends with its node and its time."""
        order = self._by_node[1]
        moments, ranks = np.unique(np.asarray(self.labels.known_at)[order], return_inverse=True)
        return moments, self.labels.rows[order].astype(np.int64) * (len(moments) + 1) + ranks


def tie_order(values: Array) -> Array:
    """Labels of one time go by their values, so that "the latest" does not depend on the order of a table."""
    return np.asarray(values @ np.arange(1.0, 1 + values.shape[1]))


def _means(totals: Array, counts: Array) -> list[Array]:
    return [_SCALE * totals / counts[:, None], np.ones((len(counts), 1)), np.log(counts)[:, None]]


def _width(outputs: int, timed: bool) -> int:
    return outputs + 2 + timed * (outputs + DECAYS)


def _running(values: Array) -> Array:
    return np.vstack([np.zeros(values.shape[1]), np.cumsum(np.nan_to_num(values), 0, np.float64)])
