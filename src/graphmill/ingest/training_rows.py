"""The rows that training may see under its default split. An encoding is fitted on these alone."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from graphmill.ingest.dates import AS_OF, END, as_floats, parse_moment
from graphmill.ingest.edges import EDGE_SPLIT, ROW
from graphmill.ingest.labels import known
from graphmill.ingest.splits import (
    BY_TIME,
    EDGE_FRACTIONS,
    LINK_FRACTIONS,
    SPLIT_OF_EDGES,
    scramble,
    split_in_order,
    split_sample,
    usual_split,
)
from graphmill.ingest.workspace import Array
from graphmill.store import LABEL, NODE, TIME, Categories, EdgeSet, Graph
from graphmill.store.sets import not_held_out
from graphmill.store.whole_graphs import GRAPH, are_whole_graphs, graph_of_each_node


class TrainingRows:
    """`dates` gives the node types that have any the times by which their labels are ordered."""

    def __init__(self, graph: Graph, report: Mapping[str, Any], dates: Mapping[str, Array | None]) -> None:
        self._graph, self._dates, self._as_of = graph, dates, report.get(AS_OF, END)
        self._split_codes: dict[EdgeSet, Array] = {}
        self._asked = report.get(SPLIT_OF_EDGES, {})
        self._owners = graph_of_each_node(graph) if are_whole_graphs(graph.edge_sets) else None
        self._labelled = [kind for kind, nodes in graph.node_sets.items() if LABEL in nodes.columns]

    def of_nodes(self, kind: str) -> tuple[Array, Array]:
        """The masks of the nodes that training may see, and of those that it trains on."""
        if self._owners is not None and kind == NODE:
            seen, trained = self.of_nodes(GRAPH)
            return seen[self._owners], trained[self._owners]
        nodes = self._graph.node_sets[kind]
        trained = np.zeros(nodes.count, bool)
        trained[nodes.splits.get("train", [])] = True
        seen = not_held_out(nodes.splits, nodes.count)
        early = seen.copy()
        for times in (self._dates.get(kind), nodes.columns.get(TIME)):
            if _are_times(times) and self._horizon < np.inf:
                early &= ~(as_floats(times) > self._horizon) | trained
        return early if early.any() else seen, trained  # If it sees none, no choice can change what it learns.

    def of_edges(self, name: str) -> Array:
        """The mask of the stored edges that training may see. Of labelled edges, those that it trains on."""
        edges = self._graph.edge_sets[name]
        if self._owners is not None:
            return np.asarray(self.of_nodes(NODE)[0][edges.sources])
        examples, times = LABEL in edges.columns or not self._labelled, edges.columns.get(TIME)
        seen = self._codes(edges) == 0 if examples else np.ones(len(edges.sources), bool)
        early = seen & (as_floats(times) <= self._horizon) if _are_times(times) else seen
        return next((mask for mask in (early, seen) if mask.any()), np.ones(len(seen), bool))

    @cached_property
    def _horizon(self) -> float:
        """The last time that training sees. Of several tasks the latest, since training can only narrow an encoding."""
        if self._labelled:
            last = max(map(self._last_of_nodes, self._labelled))
            return last if self._as_of == END else min(last, float(as_floats(parse_moment(self._as_of))))
        every = list(self._graph.edge_sets.values())
        subjects = [one for one in every if LABEL in one.columns] or [one for one in every if TIME in one.columns]
        return max(map(self._last_of_edges, subjects), default=np.inf)

    def _last_of_nodes(self, kind: str) -> float:
        splits, dates = self._graph.node_sets[kind].splits, self._dates.get(kind)
        if dates is None or "train" not in splits:
            return np.inf
        held = ~not_held_out(splits, len(dates))
        last = np.fmax.reduce(as_floats(dates[splits["train"]]))
        return float(last) if last <= np.fmin.reduce(as_floats(dates[held]), initial=np.nan) else np.inf

    def _last_of_edges(self, edges: EdgeSet) -> float:
        if not _are_times(times := edges.columns.get(TIME)):
            return np.inf
        rule, times = self._rule(edges), np.asarray(times)
        if rule == BY_TIME and LABEL not in edges.columns:  # Links may be too many to hold.
            times = split_sample(times)
            codes = split_in_order(times, self._fractions(edges))
        elif rule == BY_TIME or EDGE_SPLIT in edges.columns:
            codes = self._codes(edges)
        else:
            return np.inf
        if not ((codes == 0).any() and (codes > 0).any()):
            return np.inf
        last, cut = float(as_floats(times[codes == 0].max())), float(as_floats(times[codes > 0].min()))
        return np.inf if last > cut else last if LABEL in edges.columns else max(last, np.nextafter(cut, -np.inf))

    def _rule(self, edges: EdgeSet) -> str:
        rule = self._asked.get("split")
        return usual_split(edges) if rule is None or (rule == BY_TIME and TIME not in edges.columns) else str(rule)

    def _fractions(self, edges: EdgeSet) -> Any:
        return self._asked.get("split_fractions", EDGE_FRACTIONS if LABEL in edges.columns else LINK_FRACTIONS)

    def _codes(self, edges: EdgeSet) -> Array:
        """The split of each stored edge, as `gnn train` makes it, or -1 for an edge that is no example."""
        if edges not in self._split_codes:
            self._split_codes[edges] = self._split(edges)
        return self._split_codes[edges]

    def _split(self, edges: EdgeSet) -> Array:
        rule, labels, chosen = self._rule(edges), edges.columns.get(LABEL), np.arange(len(edges.sources))
        labelled = isinstance(labels, np.ndarray | Categories) and ROW in edges.columns
        if labelled:
            assert isinstance(labels, np.ndarray | Categories)
            rows = np.asarray(edges.columns[ROW])
            chosen = np.flatnonzero((rows >= 0) & known(labels))
            chosen = chosen if rule == "given" else chosen[np.argsort(rows[chosen])]
        codes = np.full(len(edges.sources), -1, np.int8)
        if rule == "given":
            codes[chosen] = np.asarray(edges.columns[EDGE_SPLIT])[chosen] if EDGE_SPLIT in edges.columns else 0
            return codes
        if rule == BY_TIME:
            order = np.asarray(edges.columns[TIME])[chosen]
        else:
            order = scramble(np.arange(len(chosen)) if labelled else _pair_keys(edges), 0)
        codes[chosen] = split_in_order(order, self._fractions(edges))
        return codes


def _are_times(column: object) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1


def _pair_keys(edges: EdgeSet) -> Array:
    """A link's repeats share its key, and so does its reverse."""
    first, second = edges.sources.astype(np.int64), np.repeat(np.arange(len(edges.offsets) - 1), np.diff(edges.offsets))
    if edges.source_type == edges.target_type:
        first, second = np.minimum(first, second), np.maximum(first, second)
    return np.asarray(first << 32 | second)
