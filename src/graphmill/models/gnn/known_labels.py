"""Labels as a part of their rows' input (Shi and others, 2021). No example reads its own.

A label with a time is there only from then on. One without is hidden from the batch that it is an example of, and in
prediction together with the others of its fold: over several layers a label would come back to its row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.columns import DECAYS, decays
from graphmill.sampling.edge_columns import ID_HASHES
from graphmill.sources.examples import KnownLabels
from graphmill.store import NodeSet
from graphmill.store.tensors import Arrays
from graphmill.tasks.targets import Target

FOLDS = 4


def label_width(outputs: int, timed: bool) -> int:
    return 2 * outputs + 2 + DECAYS if timed else outputs + 1


def training_labels(target: Target, rows: Array) -> KnownLabels:
    wanted = target.wanted(target.take(rows)).numpy()
    if wanted.ndim == 2:
        return KnownLabels(rows, np.where(wanted < 0, np.float32(np.nan), wanted))
    return KnownLabels(
        rows, wanted[:, None] if wanted.dtype.kind == "f" else np.eye(target.classes, dtype=np.float32)[wanted]
    )


@dataclass(frozen=True, eq=False)
class LabelIndex:
    """The labels of one type's nodes, by node and time."""

    labels: KnownLabels
    nodes: NodeSet

    def columns(self, nodes: Array, cutoffs: Array | None, span: float, hidden: Array | None = None) -> Array:
        """Of each node's labels: [mean | whether it has any], and with times [count, the latest and its age].

        `cutoffs` [nodes] are the latest times that count. Without times, the nodes `hidden` have no labels.
        """
        known_at, (offsets, order, sums) = self.labels.known_at, self._by_node
        first, stop = offsets[nodes], offsets[nodes + 1]
        if known_at is not None and cutoffs is not None:
            some, (moments, keys) = np.flatnonzero(stop > first), self._by_time
            limits = nodes[some].astype(np.int64) * (len(moments) + 1) + moments.searchsorted(cutoffs[some], "right")
            stop[some] = keys.searchsorted(limits)
        elif known_at is None and hidden is not None:
            stop = np.where(np.isin(nodes, hidden, kind="table"), first, stop)
        out = np.zeros((len(nodes), label_width(sums.shape[1], known_at is not None)), np.float32)
        some = np.flatnonzero(stop > first)
        first, stop = first[some], stop[some]
        counts = (stop - first)[:, None]
        parts = [2 * (sums[stop] - sums[first]) / counts, np.ones(counts.shape)]
        if known_at is not None:
            latest = order[stop - 1]
            ages = np.zeros(len(some)) if cutoffs is None else cutoffs[some] - known_at[latest]
            parts += [np.nan_to_num(self.labels.values[latest]), np.log(counts), decays(ages, span)]
        out[some] = np.hstack(parts)
        return out

    def folds(self, nodes: Array) -> Iterator[tuple[Array, LabelIndex]]:
        """Positions in `nodes`, each with labels that they may read. Which those are follows from the node alone."""
        if self.labels.known_at is not None:
            yield np.arange(len(nodes)), self
            return
        offsets = self._by_node[0]
        folds = np.where(offsets[nodes + 1] > offsets[nodes], self._fold(nodes), -1)
        for fold in np.unique(folds):
            others = (
                self if fold < 0 else LabelIndex(self.labels.take(self._fold(self.labels.rows) != fold), self.nodes)
            )
            yield np.flatnonzero(folds == fold), others

    def arrays(self) -> Arrays:
        return {name: array for name, array in vars(self.labels).items() if array is not None}

    def _fold(self, nodes: Array) -> Array:
        names = self.nodes.columns.get(ID_HASHES)
        return (scramble(nodes if names is None else np.asarray(names)[nodes], 0) % FOLDS).astype(np.int64)

    @cached_property
    def _by_node(self) -> tuple[Array, Array, Array]:
        """Offsets [nodes + 1] into the order [labels], and the running sums [1 + labels, outputs] along that."""
        labels = self.labels
        values = np.nan_to_num(labels.values)
        # Labels of one time go by their values, so that "the latest" does not depend on the order of a table.
        ties = () if labels.known_at is None else (values @ np.arange(1.0, 1 + values.shape[1]), labels.known_at)
        order = np.lexsort((*ties, labels.rows))
        offsets = np.append(0, np.cumsum(np.bincount(labels.rows, minlength=self.nodes.count)))
        return offsets, order, np.vstack([np.zeros(values.shape[1]), np.cumsum(values[order], 0, np.float64)])

    @cached_property
    def _by_time(self) -> tuple[Array, Array]:
        """The distinct times, and for each label in order a key that ascends with its node and its time."""
        order = self._by_node[1]
        moments, ranks = np.unique(np.asarray(self.labels.known_at)[order], return_inverse=True)
        return moments, self.labels.rows[order].astype(np.int64) * (len(moments) + 1) + ranks
