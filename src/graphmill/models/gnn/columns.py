"""An encoder for each kind of column. Their sum is a node's input to the graph layers.

Numbers become piecewise-linear over their quantiles (Gorishniy and others, 2022), which lets a network find
thresholds as trees do. So do degrees, which a mean over neighbours hides. Times and dates become ages at the example's
time, and text a sum of its words' embeddings. Categories are one-hot among the features already.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.ingest.dates import CYCLE_WIDTH, cycles
from graphmill.ingest.moments import evenly
from graphmill.kernels.cpu.activation import drop_entries
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.models.gnn.heads import Dense
from graphmill.models.spec import ColumnsSpec, NodeInputSpec
from graphmill.sampling.edge_columns import degrees_before, plain_times, time_column, time_limits
from graphmill.sampling.neighborhoods import Frontier
from graphmill.sampling.rows import Table, dense_rows, sparse_rows
from graphmill.sampling.shards import held_rows, is_whole
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.message_graph import DEGREES, latest_seen, whole_history
from graphmill.sources.sharding import Listing
from graphmill.store import TIME, Graph, SparseMatrix

DECAYS = 8  # time scales, each a quarter of the one before
TERM_BUCKETS = 4096
_RATES = 4.0 ** np.arange(DECAYS, dtype=np.float32)
_CLIP = 4  # deviations. The pieces tell the order of what lies beyond.
_ALWAYS = -(2.0**61)  # A time before this stands for none.


def decays(ages: Array, span: float) -> Array:
    """float32 [ages, DECAYS]: from 1 for what is new to 0 for what is old, and for an age that is NaN."""
    shares = np.nan_to_num((ages / span).clip(0, 50), nan=50).astype(np.float32)
    return np.asarray(np.exp(-np.minimum(shares[:, None] * _RATES, 50)))


def as_floats(times: Array) -> Array:
    """Dates as microseconds, with NaN for a gap."""
    floats = plain_times(times).astype(np.float64)
    return np.where(floats < _ALWAYS, np.nan, floats)


def some_columns(graph: Graph, table: Table, nodes: Array, columns: list[int]) -> Array:
    if not isinstance(table, SparseMatrix):
        return np.asarray(dense_rows(graph, table, nodes).numpy()[:, columns])
    rows, places = sparse_rows(graph, table, nodes), np.full(table.width, len(columns))
    places[columns] = np.arange(len(columns))
    out = np.zeros((len(nodes), len(columns) + 1), np.float32)
    out[np.repeat(np.arange(len(nodes)), np.diff(rows.offsets)), places[rows.indices]] = rows.weights
    return out[:, :-1]


def degrees_at(graph: Graph, name: str, rows: Frontier, moments: Array | None, strict: bool) -> Array:
    """Of nodes that this rank holds."""
    times, edges = None if moments is None else time_column(graph, name), graph.edge_sets[name]
    if moments is None or times is None:
        held = held_rows(graph, edges.target_type, rows.nodes)
        return np.asarray(edges.offsets[held + 1] - edges.offsets[held])
    return degrees_before(graph, name, rows.nodes, time_limits(times, moments, strict)[rows.tags])


class PiecewiseLinear(nn.Module):
    """For each column and each of its bins, a ramp from -h below the bin to h above it. NaN gives zeros.

    h is such that a column's ramps together weigh twice as much as a standardised number, however many they are.
    """

    knots: Tensor

    def __init__(self, columns: int, bins: int) -> None:
        super().__init__()
        self.bins, self.width = bins, columns * bins
        self.register_buffer("knots", torch.zeros(columns, bins + 1))

    def fit(self, values: Array) -> None:
        for knots, column in zip(self.knots.numpy(), values.T, strict=True):
            if len(known := column[~np.isnan(column)]):
                knots[:] = np.quantile(known, np.linspace(0, 1, self.bins + 1))

    def encode(self, values: Array) -> Array:
        knots = self.knots.numpy()
        widths, centres = np.diff(knots).ravel(), (knots[:, 1:] + knots[:, :-1]).ravel() / 2
        ramps = np.repeat(values.astype(np.float32, copy=False), self.bins, 1)
        ramps -= centres
        ramps *= 2 * (height := 2 * self.bins**-0.5) / np.where(widths > 1e-12, widths, np.inf)
        ramps.clip(-height, height, out=ramps)
        return np.nan_to_num(ramps, copy=False) if np.isnan(values).any() else ramps


class ColumnEncoder(nn.Module):
    """dropout(relu(features @ projection + [pieces | context | more] @ weight + words' embeddings + bias))

    The *context* depends on the example's time: degrees, and the ages of the row, its dates and its latest edges.
    The dropout is `input_dropout`, which applies to the entries of sparse features too.
    """

    latest: Tensor  # float64 [1 + dates]: of all that training saw, and of each date column
    spans: Tensor  # likewise, back to the earliest

    def __init__(self, name: str, kind: NodeInputSpec, settings: GnnSettings, more: int) -> None:
        super().__init__()
        assert kind.columns is not None
        self.name, self.settings, width = name, settings, settings.hidden
        self.spec: ColumnsSpec = kind.columns
        spec = self.spec
        self.numbers = PiecewiseLinear(len(spec.numbers), settings.bins)
        self.degrees = PiecewiseLinear(len(spec.degrees), settings.bins)
        self.ages = PiecewiseLinear(len(spec.dates), settings.bins)
        self.register_buffer("latest", torch.zeros(1 + len(spec.dates), dtype=torch.float64))
        self.register_buffer("spans", torch.ones(1 + len(spec.dates), dtype=torch.float64))
        decaying = spec.aged + len(spec.dates) + len(spec.degrees) * bool(settings.temporal)
        dates = self.ages.width + (1 + CYCLE_WIDTH) * len(spec.dates)
        self.context_width = 1 + self.degrees.width + len(spec.degrees) + dates + DECAYS * decaying
        self.dense = Dense(kind.features * (not kind.sparse) + self.numbers.width + self.context_width + more, width)
        self.projection = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(kind.features, width))) if kind.sparse else None
        )
        self.words = nn.ParameterList(torch.zeros(TERM_BUCKETS, width) for _ in spec.texts)
        self._last: tuple[Any, ...] = (None, None, None, None)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": (None, None, None, None)}

    @property
    def span(self) -> float:
        return float(self.spans[0])

    def fit(self, graph: Graph, table: Table | None, nodes: Array, period: tuple[float, float], until: Any) -> None:
        """On the `nodes` that training may see, as they were by `until`. `period` is that of the graph's times."""
        spec, nodes = self.spec, evenly(nodes, 64 + (table.shape[1] if isinstance(table, np.ndarray) else 0))
        moments = None if until is None else plain_times(np.array([until]))
        listing = Listing.of_nodes(graph, self.name)
        own, held = listing.find(nodes := nodes.astype(np.int32))
        rows, of_all = (
            Frontier(nodes[own], np.zeros(len(held), np.int32)),
            partial(listing.joined, own, count=len(nodes)),
        )
        if table is not None and spec.numbers:
            self.numbers.fit(of_all(some_columns(graph, table, held.astype(np.int32), spec.numbers)))
        if spec.degrees:
            self.degrees.fit(
                of_all(np.log1p([degrees_at(graph, name, rows, moments, False) for name in spec.degrees]).T)
            )
        self.latest[0], self.spans[0] = period[1], period[1] - period[0] or 1
        for at, key in enumerate(spec.dates, 1):
            dates = of_all(as_floats(self._cells(graph, key, rows.nodes)))
            if len(dates := dates[dates <= (np.inf if moments is None else moments[0])]):
                self.latest[at], self.spans[at] = dates.max(), np.ptp(dates) or 1
        if spec.dates:
            ages = self._ages(graph, rows.nodes, None if moments is None else moments[rows.tags])
            self.ages.fit(of_all(ages) / self.spans[1:].numpy())

    def context(self, graph: Graph, rows: Frontier, moments: Array | None) -> Array:
        """[rows, context_width], of held nodes. Where the model is temporal, the graph is one of `in_time_order`."""
        spec, nodes, strict = self.spec, rows.nodes, self.settings.is_strict
        now, parts = None if moments is None else moments[rows.tags], [np.ones((len(nodes), 1), np.float32)]
        if spec.degrees:
            degrees, recency, cutoffs = [], [], latest_seen(rows, moments, strict)
            for name in spec.degrees:
                whole = whole_history(graph, (DEGREES, name), self.name, nodes, cutoffs)
                degrees.append(whole.counts if whole else degrees_at(graph, name, rows, moments, strict))
                if self.settings.temporal:
                    latest = whole.latest if whole else _latest_edges(graph, name, nodes, degrees[-1])
                    recency.append(decays(now - latest, self.span))
            logs = np.log1p(degrees, dtype=np.float32).T
            parts += [self.degrees.encode(logs), logs / 2, *recency]
        if spec.aged:
            times = as_floats(self._cells(graph, TIME, nodes))
            parts.append(decays((float(self.latest[0]) if now is None else now) - times, self.span))
        if spec.dates:
            ages, spans = self._ages(graph, nodes, now), self.spans[1:].numpy()
            parts += [self.ages.encode(ages / spans), ~np.isnan(ages)]
            for key, own, span in zip(spec.dates, ages.T, spans, strict=True):
                parts += [decays(own, span), cycles(self._cells(graph, key, nodes)) * ~np.isnan(own)[:, None]]
        return np.hstack(parts, dtype=np.float32)

    def forward(
        self, graph: Graph, table: Table | None, nodes: Array, more: Array, rows: Tensor | None, names: Array
    ) -> Tensor:
        """`table` is the scaled features. `more`, with the context, and the learned `rows` are those of `nodes`, whose
        `names` decide the dropout."""
        dropout = self.settings.input_dropout if self.training else 0
        own, weight = self._from_table(graph, table, nodes), self.dense.weight
        terms = [] if rows is None else [rows]
        if own.shape[1]:
            terms.append(ops.linear(own, [weight[: own.shape[1]]]))
        if self.projection is not None:
            assert isinstance(table, SparseMatrix)
            entries, mask = sparse_rows(graph, table, nodes), ops.draw_activation(False, dropout, names)
            entries = entries._replace(weights=drop_entries(*entries, mask)) if dropout else entries  # type: ignore[arg-type]
            terms.append(ops.aggregate(entries, self.projection))
        for key, words in zip(self.spec.texts, self.words, strict=True):
            terms.append(ops.aggregate(_bag_of_words(graph, self._column(graph, key), nodes), words))
        z = ops.linear(torch.from_numpy(more), [weight[own.shape[1] :]])
        while len(terms) > 1:
            z = ops.activate(z, None, ops.draw_activation(False, 0, nodes), terms.pop())
        return ops.activate(z, self.dense.bias, ops.draw_activation(True, dropout, names), terms[0] if terms else None)

    def _from_table(self, graph: Graph, table: Table | None, nodes: Array) -> Tensor:
        """[dense features | pieces]. A full batch has the same nodes in every step."""
        last = self._last
        if last[0] is nodes and last[1] is table and last[2] == self.numbers.knots._version:
            return last[3]  # type: ignore[no-any-return]
        parts, numbers = [np.empty((len(nodes), 0), np.float32)], self.spec.numbers
        if table is not None and self.projection is None:
            dense = dense_rows(graph, table, nodes).numpy()
            parts += [dense, self.numbers.encode(values := dense[:, numbers])]
            dense[:, numbers] = values.clip(-_CLIP, _CLIP)
        elif table is not None and numbers:
            parts.append(self.numbers.encode(some_columns(graph, table, nodes, numbers)))
        own = torch.from_numpy(np.hstack(parts))
        if self.training and self.settings.is_full_batch:
            self._last = nodes, table, self.numbers.knots._version, own
        return own

    def _ages(self, graph: Graph, nodes: Array, now: Array | None) -> Array:
        """[nodes, dates]. A date that is later than `now` has not been written yet."""
        dates = np.stack([as_floats(self._cells(graph, key, nodes)) for key in self.spec.dates], 1)
        if now is None:
            return np.asarray(self.latest[1:].numpy() - dates)
        return np.where(dates <= now[:, None], now[:, None] - dates, np.nan)

    def _cells(self, graph: Graph, key: str, nodes: Array) -> Array:
        return np.asarray(self._column(graph, key)[nodes if is_whole(key) else held_rows(graph, self.name, nodes)])

    def _column(self, graph: Graph, key: str) -> Any:
        return graph.node_sets[self.name].columns[key]


def _latest_edges(graph: Graph, name: str, nodes: Array, degrees: Array) -> Array:
    """The time of the last of each node's first `degrees` edges, or NaN."""
    edges, times, out = graph.edge_sets[name], time_column(graph, name), np.full(len(nodes), np.nan)
    if times is not None:
        places = (edges.offsets[held_rows(graph, edges.target_type, nodes)] + degrees - 1)[degrees > 0]
        out[degrees > 0] = as_floats(times[places if TIME in edges.columns else edges.sources[places]])
    return out


def _bag_of_words(graph: Graph, terms: SparseMatrix, nodes: Array) -> Csr:
    """Scaled so that a long text weighs about as much as a short one."""
    rows = sparse_rows(graph, terms, nodes)
    lengths = np.diff(rows.offsets)
    weights = np.repeat(4 / np.sqrt(lengths.clip(1), dtype=np.float32), lengths)
    return Csr(rows.offsets, rows.indices % TERM_BUCKETS, weights)
