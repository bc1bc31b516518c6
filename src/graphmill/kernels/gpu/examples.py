"""Small random arguments for each kernel, on which it is checked.

A function gets the arguments of a real call, and keeps of them all that chooses a compiled variant: types, widths,
options, which are absent, and which lie in pinned memory. The values are new, since a real call's may be all padding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.gpu.device import pinned
from graphmill.kernels.gpu.tables import FREE_SLOT, Candidates, Matrix, PlacedTable, Sample

_ROWS, _NODES, _HUB = 100, 150, 300


class Examples:
    """Its methods have the kernels' names. Two of these give the same values."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._random = device, np.random.default_rng(0)

    def sample(self, offsets, sources, targets, fanout, key, hop, edge_type=0, among=Candidates()):  # noqa: B008
        degrees = self._random.integers(2 * fanout + 2, size=_NODES)
        edges, order = degrees.sum(), np.concatenate([self._random.permutation(degree) for degree in degrees])
        among = Candidates(
            self._like(among.times, np.concatenate([np.arange(degree) for degree in degrees])),
            self._like(among.order, order),
            self._ids(among.limits, 2 * fanout + 2, _ROWS),
            self._like(among.excluded, np.arange(0, edges, 3)),
            self._ids(among.names, 2**62, _NODES),
            among.recent,
        )
        graph = self._like(offsets, np.cumsum([0, *degrees])), self._ids(sources, _NODES, edges, least=0)
        return *graph, self._ids(targets, _NODES, _ROWS), fanout, self._ids(key, 2**62, 1), 2, 3, among

    def relabel(self, targets, neighbors, slots, room, overflowed=None):
        nodes = self._ids(targets, _NODES, 20), self._ids(neighbors, _NODES, 1200)
        return *nodes, self._like(slots, np.full(_NODES, FREE_SLOT)), _ROWS, self._like(overflowed, np.zeros(1))

    def entry_weights(self, drawn, targets, offsets, fanout, symmetric):
        counts = self._random.integers((fanout or 9) + 1, size=_ROWS)
        starts = np.arange(_ROWS) * fanout if fanout else np.cumsum(counts) - counts
        neighbors = self._random.integers(_NODES, size=_ROWS * fanout or counts.sum())
        neighbors[np.flatnonzero(np.arange(fanout) >= counts[:, None])] = -1
        drawn = Sample(*map(self._like, drawn, (starts, starts + counts, neighbors, counts + 2)))
        offsets = self._like(offsets, self._random.integers(9, size=_NODES + 1).cumsum())
        return drawn, self._ids(targets, _NODES, _ROWS), offsets, fanout, symmetric

    def gather(self, table, rows, dtype=torch.float32):
        return self._table(table), self._ids(rows, _NODES, _ROWS), dtype

    def pool(self, matrix, table, own_rows, beside, dtype):
        return self._matrix(matrix), self._table(table), self._ids(own_rows, _NODES, _ROWS), beside, dtype

    def pool_backward(self, matrix, gradient, beside, count):
        return self._matrix(matrix), self._floats(gradient), beside, _NODES

    def activate(self, x, addend, bias, relu, dropout, keys, nodes):
        masks = self._ids(keys, 2**62, 2), self._ids(nodes, _NODES, _ROWS)
        return self._floats(x), self._floats(addend), self._floats(bias, x.shape[1]), relu, dropout, *masks

    def gate(self, gradient, output, scale):
        return self._floats(gradient), self._floats(output), scale

    def adam_step(self, state, gradient, rates, totals, weight_decay):
        state, gradient = self._floats(state, 3, 1500).abs_(), self._like(gradient, [*self._random.random(1501), 0])
        return state, gradient, self._like(rates, [0.5, 2.0]), self._floats(totals, 2), weight_decay

    def complex_product(self, a, b, inner, conjugate, outer):
        return self._floats(a), self._floats(b), self._floats(inner), conjugate, self._floats(outer)

    def adagrad(self, table, accumulators, slots, ids, gradients, uses, lr, penalty, loss):
        state = self._floats(table), self._floats(accumulators).abs_(), self._like(slots, np.full(_ROWS, FREE_SLOT))
        step = self._ids(ids, _ROWS, _ROWS), self._floats(gradients), self._floats(uses).abs_(), self._like(lr, [0.5])
        return *state, *step, penalty, torch.zeros_like(loss)

    def distances(self, queries, candidates, moduli):
        return self._floats(queries, 2, 19, queries.shape[2]), self._floats(candidates, 2, 21, queries.shape[2]), moduli

    def distance_gradient(self, own, others, slopes, moduli):
        slopes = self._floats(slopes, 2, 19, 21) if slopes.is_contiguous() else self._floats(slopes, 2, 21, 19).mT
        return *self.distances(own, others, moduli)[:2], slopes, moduli

    def loss_gradients(self, positives, negatives, answers, candidates, bonuses, weights, form, loss):
        chunks, (_, size, width) = min(2, len(negatives)), negatives.shape
        scores = self._floats(positives, chunks, size), self._floats(negatives, chunks, size, width)
        ids = self._ids(answers, 20, chunks * size), self._ids(candidates, 20, chunks * width)
        terms = self._floats(bonuses, chunks * width), self._floats(weights, chunks, size).abs_()
        return *scores, *ids, *terms, form, torch.zeros_like(loss)

    def count_ahead(self, scores, marks, counts):
        values = self._random.choice([-np.inf, *range(9)], (20, 1220))
        values[:, -20:] = 4
        return self._like(scores, values), self._ids(marks, 50, 1220), self._ids(counts, 9, 20)

    def _table(self, table: PlacedTable) -> PlacedTable:
        rows, slots = self._floats(table.rows, _NODES, table.rows.shape[1]), np.full(_NODES, -1)
        slots[::2] = np.arange(len(slots[::2]))
        cache = None if table.cache is None else rows[::2].contiguous().to(self._device)
        return PlacedTable(rows, cache, self._like(table.slots, slots))

    def _matrix(self, matrix: Matrix) -> Matrix:
        """With a long row, and a column that it reads again and again."""
        offsets = np.cumsum([0, 0, _HUB, *self._random.integers(6, size=_ROWS - 2)])
        indices = np.where(np.arange(offsets[-1]) % 4, 7, self._random.integers(_NODES, size=offsets[-1]))
        weights = self._floats(matrix.weights, len(indices)), self._floats(matrix.own_weights)
        starts, stops, columns = map(self._like, matrix, (offsets[:-1], offsets[1:], indices))
        return Matrix(starts, stops, columns, *weights)

    def _floats(self, like: Tensor | None, *shape: int) -> Any:
        return None if like is None else self._like(like, self._random.normal(size=shape or (_ROWS, *like.shape[1:])))

    def _ids(self, like: Tensor | None, bound: int, count: int, least: int = -1) -> Any:
        return self._like(like, self._random.integers(least, bound, count))

    def _like(self, like: Tensor | None, values: Any) -> Any:
        if like is None:
            return None
        tensor = torch.from_numpy(np.array(values)).to(like.dtype)
        return pinned(tuple(tensor.shape), like.dtype).copy_(tensor) if like.is_cpu else tensor.to(self._device)
