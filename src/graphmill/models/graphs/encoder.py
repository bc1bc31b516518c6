"""From whole graphs to what the models read: a row for each node for networks, and one for each graph for trees.

Both are functions of one graph alone, whatever the order of its nodes, and whatever else is in the batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling.maximum import maximum
from graphmill.kernels.cpu.sparse import Csr
from graphmill.models.graphs.data import GraphData
from graphmill.models.graphs.structure import pooled, structure_of, undirected
from graphmill.sampling.whole_graphs import GraphUnion
from graphmill.store.tensors import Arrays

_MOST_VALUES, _MOST_LEVELS = 128, 32  # A column with so few values is a category too, with its commonest as levels.
_MOST_CATEGORIES = 64
_SUBTREE_DEPTH, _MOST_SUBTREES, _LEAST_GRAPHS = 3, 512, 4
_LIMIT = 8.0  # in deviations
_SUMMARISED = 256  # Of more columns, trees get only the means.


class Encoded(NamedTuple):
    union: GraphUnion  # undirected
    x: Array  # float32 [nodes, width]
    context: Array  # float32 [graphs, width]: the graph's own features, and its size
    table: Array  # float32 [graphs, features], for trees

    def take(self, graphs: Array) -> Encoded:
        union, nodes, _ = self.union.take(graphs)
        return Encoded(union, self.x.take(nodes, 0), self.context[graphs], self.table[graphs])

    @classmethod
    def joined(cls, parts: Sequence[Encoded]) -> Encoded:
        union = GraphUnion.joined([part.union for part in parts])
        return cls(union, *(np.concatenate([one[at] for one in parts]) for at in (1, 2, 3)))


class _Unscaled(NamedTuple):
    union: GraphUnion
    own: Array  # [nodes, width]: features and levels
    around: Array  # [nodes, width]: the sums of the edges' features and levels, and the structure
    context: Array
    colours: tuple[Array, Array]  # uint64 hashes of the nodes' and of the edges' levels


@dataclass
class GraphEncoder:
    """`state` is all that it has fitted."""

    directed: bool
    cycles: bool
    state: Arrays

    @classmethod
    def fit(cls, data: GraphData, *, directed: bool, cycles: bool) -> GraphEncoder:
        state = {"node_levels": _levels(data.of_nodes), "edge_levels": _levels(data.of_edges)}
        raw = (encoder := cls(directed, cycles, state))._unscaled(data)
        for name, rows in ("x", np.hstack([raw.own, raw.around])), ("context", raw.context):
            centre, spread = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
            flags = ((rows == 0) | (rows == 1)).all(0) | (spread <= 1e-6 * np.abs(centre))  # A rare flag stays 1.
            state[f"{name}_scale"] = np.stack([centre, np.where(flags, 1, spread)]).astype(np.float32)
        pairs = [
            np.unique(np.stack([colours, raw.union.owners.astype(np.uint64)], 1), axis=0)[:, 0]
            for colours in _subtrees(raw)
        ]
        subtrees, counts = np.unique(np.concatenate(pairs), return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_SUBTREES]
        state["subtrees"] = np.sort(subtrees[commonest[counts[commonest] >= _LEAST_GRAPHS]]).view(np.int64)
        state["bag"] = np.array([_bag(raw).shape[1]])
        return encoder

    @property
    def bag_features(self) -> int:
        """How many of the table's first columns need no edge."""
        return int(self.state["bag"][0])

    def encode(self, data: GraphData) -> Encoded:
        raw = self._unscaled(data)
        union, subtrees = raw.union, self.state["subtrees"].view(np.uint64)
        counts, owners = np.zeros((union.graphs, len(subtrees)), np.float32), union.owners
        for colours in _subtrees(raw) if len(subtrees) else ():
            places = subtrees.searchsorted(colours).clip(max=len(subtrees) - 1)
            known = subtrees[places] == colours
            np.add.at(counts, (owners[known], places[known]), np.float32(1))
        edges = np.diff(union.offsets[union.starts]) / 2
        shape = edges, edges - union.sizes, edges / np.maximum(1, union.sizes * (union.sizes - 1) / 2)
        table = np.column_stack([_bag(raw), *shape, _summary(union, raw.around), counts]).astype(np.float32)
        return Encoded(
            union, self._scaled("x", np.hstack([raw.own, raw.around])), self._scaled("context", raw.context), table
        )

    def _scaled(self, name: str, rows: Array) -> Array:
        centre, spread = self.state[f"{name}_scale"]
        with np.errstate(over="ignore"):
            return np.asarray(((rows - centre) / spread).clip(-_LIMIT, _LIMIT), np.float32)

    def _unscaled(self, data: GraphData) -> _Unscaled:
        own, node_colours = _with_levels(data.of_nodes, self.state["node_levels"])
        of_edges = _with_levels(data.of_edges, self.state["edge_levels"])[0]
        union, both = undirected(data.union, np.hstack([data.of_edges, of_edges]))
        edge_colours = _with_levels(both[:, : data.of_edges.shape[1]], self.state["edge_levels"])[1]
        count = len(union.sources)
        into = Csr(union.offsets, np.arange(count, dtype=np.int32), np.ones(count, np.float32))
        structure = structure_of(data.union, union, directed=self.directed, cycles=self.cycles)
        around = np.hstack([pooled(into, both[:, data.of_edges.shape[1] :]), structure])
        context = np.column_stack([data.of_graphs, np.log1p(union.sizes)]).astype(np.float32)
        return _Unscaled(union, own, around, context, (node_colours, edge_colours))


def _levels(rows: Array) -> Array:
    """float64 [levels, 2]: a column and one of its values. An atomic number is a category, though it is a number."""
    found: list[list[tuple[int, float]]] = []
    for column in range(rows.shape[1] if rows.shape[1] <= _SUMMARISED else 0):
        values, counts = np.unique(rows[:, column], return_counts=True)
        if 1 < len(values) <= min(_MOST_VALUES, len(rows) / 8) and len(found) < _MOST_CATEGORIES:
            found.append(
                [(column, value) for value in np.sort(values[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]])]
            )
    return np.array([level for levels in found for level in levels], np.float64).reshape(-1, 2)


def _with_levels(rows: Array, levels: Array) -> tuple[Array, Array]:
    """With a flag for each level of a column that is no flag already; and a hash of each row's levels."""
    columns = levels[:, 0].astype(np.int64)
    flags = np.abs(rows[:, columns] - levels[:, 1].astype(np.float32)) <= 1e-5 * (
        1 + np.abs(levels[:, 1])
    )  # Recoding rounds.
    colours = np.einsum(
        "ij,j->i", flags, _mixed(np.arange(1, len(levels) + 1, dtype=np.uint64)), dtype=np.uint64, casting="unsafe"
    )
    return np.hstack([rows, flags[:, np.bincount(columns)[columns] > 2]]), colours


def _subtrees(raw: _Unscaled) -> Iterator[Array]:
    """Each node's colour in each round of Weisfeiler and Leman. Of a molecule, their counts are its fingerprint."""
    union, (colours, of_edges) = raw.union, raw.colours
    for depth in range(_SUBTREE_DEPTH):
        heard = np.append(np.uint64(0), np.cumsum(_mixed(_mixed(colours)[union.sources] + of_edges), dtype=np.uint64))
        yield (colours := _mixed(colours + _mixed(np.diff(heard[union.offsets]) + np.uint64(depth))))


def _mixed(bits: Array) -> Array:
    """SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> np.uint64(31))


def _bag(raw: _Unscaled) -> Array:
    return np.hstack([raw.context, _summary(raw.union, raw.own)])


def _summary(union: GraphUnion, rows: Array) -> Array:
    """Each graph's means, sums, maxima and minima. Sums are in float64, so the nodes' order leaves no trace."""
    filled, sums = union.sizes > 0, np.zeros((union.graphs, rows.shape[1]))
    if not rows.size:
        return np.tile(sums, 1 if rows.shape[1] > _SUMMARISED else 4)
    sums[filled] = np.add.reduceat(rows, union.starts[:-1][filled], dtype=np.float64)
    means, members = sums / np.maximum(union.sizes, 1)[:, None], Csr(union.starts, np.arange(len(rows), dtype=np.int32))
    if rows.shape[1] > _SUMMARISED:
        return np.asarray(means)
    rows = np.ascontiguousarray(rows)
    return np.hstack([means, sums, maximum(members, rows), -maximum(members, -rows)])
