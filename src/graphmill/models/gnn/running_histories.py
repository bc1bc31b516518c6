"""What a temporal network sums up of each node's whole history, kept as rows arrive: degrees, labels, edge features.

With these, a graph that has only the latest edges of the nodes that are sampled gives the whole graph's outputs. They
change as `features.running` does, by two small graphs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.features.running_lists import Changes, Entries, NodeNumbers, RunningLists
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows import running
from graphmill.kernels.cpu.windows.aggregates import MAX, SUM
from graphmill.models.gnn.columns import as_floats
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.known_labels import tie_order
from graphmill.sampling.edge_columns import time_column
from graphmill.sources.message_graph import DEGREES, EDGE_FEATURES, END_LABELS, HistorySummary, featured_graph
from graphmill.store import FEATURES, TIME, Graph

_What = tuple[str, str | int]
Reading = tuple[EncoderModel, Graph]  # a model with its labels, and the graph that carries its messages


class RunningHistories:
    def __init__(self) -> None:
        self.lists: dict[_What, RunningLists] = {}
        self._numbers = NodeNumbers()

    def change(self, before: Reading | None, after: Reading) -> None:
        parts: dict[_What, list[Changes]] = {}
        for count, reading in (1, after), (-1, before):
            for what, kind, nodes, entries in _entries(*reading) if reading else ():
                if reading and reading[1].node_sets[kind].ids is not None:
                    owners = self._numbers.of(reading[1], kind, nodes)[0]
                    parts.setdefault(what, []).append(Changes(owners, entries, np.full(len(nodes), count)))
                    self.lists.setdefault(what, RunningLists(entries.values.shape[1]))
        for what, own in parts.items():
            self.lists[what].change(own)

    def __call__(self, what: _What, graph: Graph, kind: str, nodes: Array, cutoffs: Array) -> HistorySummary:
        own = self.lists[what]
        (firsts, stops), pool = own.find(self._numbers.of(graph, kind, nodes)[0]), own.pool
        highs = running.search(pool.times, firsts, stops, np.ascontiguousarray(cutoffs))
        width, wanted = pool.values.shape[1], (SUM, MAX) if what[0] == EDGE_FEATURES else (SUM,)
        program = np.array([(one, 0, 0, column) for one in wanted for column in range(width)], np.int64).reshape(-1, 4)
        out = np.empty((len(program), len(nodes)), np.float32)
        running.aggregate(pool.values, own.checkpoints, firsts[None], highs, program, out)
        latest = np.where(highs > firsts, pool.times[highs - 1], -np.inf)
        latest[np.isneginf(latest)] = np.nan
        return HistorySummary(highs - firsts, latest, out[:width].T, out[width:].T, pool.values[highs - 1])


def _entries(model: EncoderModel, graph: Graph) -> Iterator[tuple[_What, str, Array, Entries]]:
    """Each with its nodes' type, and each entry's node."""
    for kind, one in model.spec.nodes.items():
        for name in one.columns.degrees if one.columns else ():
            yield (DEGREES, name), kind, *_of_edges(graph, name, np.empty((len(graph.edge_sets[name].sources), 0)))
        for name, scaler in model.module.pooling.into(kind):
            table: Any = (featured := featured_graph(graph)).edge_sets[name].columns[FEATURES]
            yield (EDGE_FEATURES, name), kind, *_of_edges(featured, name, np.asarray(scaler.scaled_table(table)))
    for side, index in enumerate(model.labels.at_ends if model.labels else ()):
        values = np.nan_to_num(index.labels.values)
        entries = _plain(np.asarray(index.labels.known_at), values)
        bits = (tie_order(values).astype(np.float32) + 0).view(np.int32)
        ranks = np.where(bits < 0, ~bits, bits | np.int32(-(2**31))).view(np.uint32).astype(np.uint64)
        marks = ranks << np.uint64(32) | entries.marks >> np.uint64(32)  # They ascend as the ties do.
        yield (END_LABELS, side), index.kind, index.labels.rows, entries._replace(marks=marks)


def _of_edges(graph: Graph, name: str, values: Array) -> tuple[Array, Entries]:
    edges, column = graph.edge_sets[name], time_column(graph, name)
    times = np.full(len(edges.sources), -np.inf)
    if column is not None:  # An edge whose time is not known may be from the future.
        times = np.where(column == column, np.where(np.isnan(own := as_floats(column)), -np.inf, own), np.inf)
        times = times if TIME in edges.columns else times[edges.sources]
    return np.repeat(np.arange(len(edges.offsets) - 1), np.diff(edges.offsets)), _plain(times, values)


def _plain(times: Array, values: Array) -> Entries:
    none = np.full(len(times), -1)
    return Entries.of(times, none, none, values.astype(np.float64))
