"""Drawing one hop over every edge type, by the method that was asked for."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors import draws
from graphmill.kernels.cpu.neighbors.candidates import NO_EXCLUSIONS, Exclusions, find_exclusions
from graphmill.kernels.cpu.neighbors.indexes import NO_TABLES, NO_TIMES, TimeOrder
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.sampling import ALL
from graphmill.sampling import edge_columns
from graphmill.sampling.checks import damaged, edge_type_of, end_types
from graphmill.sampling.neighborhoods import Frontier, Neighborhoods
from graphmill.sampling.shards import held_rows, shard_of
from graphmill.store import TIME, Graph
from graphmill.support.errors import InputError, suggest

MAX_LAYERS = 64
Fanout: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]]
Temporal: TypeAlias = Literal["uniform", "recent"]


@dataclass(frozen=True, kw_only=True)
class Method:
    replace: bool = False
    weight: str | None = None
    temporal: Temporal | None = None
    strict: bool = True
    labor: bool = False

    def __post_init__(self) -> None:
        if self.temporal not in (None, "uniform", "recent"):
            raise InputError(f"temporal={self.temporal!r} is not a way to sample. Give 'uniform' or 'recent'.")
        if self.temporal == "recent" and (self.replace or self.labor or self.weight is not None):
            raise InputError("temporal='recent' draws nothing at random. Leave replace, weight and labor out.")
        if self.labor and self.replace:
            raise InputError("LABOR draws without replacement. Give labor or replace, not both.")


def fanouts_by_type(graph: Graph, fanout: Fanout) -> dict[str, list[int]]:
    if not isinstance(fanout, Mapping):
        return dict.fromkeys(graph.edge_sets, _check_fanout(fanout))
    counts = {edge_type_of(graph, name): _check_fanout(numbers) for name, numbers in fanout.items()}
    if missing := [name for name in graph.edge_sets if name not in counts]:
        raise InputError(f"the fanout has nothing for {', '.join(missing)}. Name every edge type; 0 leaves one out.")
    if len({len(numbers) for numbers in counts.values()}) != 1:
        raise InputError(f"{fanout!r} is not a fanout. Give each edge type the same number of layers.")
    return counts


class Sampler:
    """Edge types without the weight column are drawn uniformly, and those without times are always there."""

    def __init__(self, graph: Graph, method: Method) -> None:
        self.graph, self.method = graph, method
        self._rule = draws.SamplingRule(bool(method.replace), method.temporal == "recent", bool(method.labor))
        self._tables = dict.fromkeys(graph.edge_sets, NO_TABLES)
        if not graph.edge_sets:
            raise InputError(f"{graph.name}: has no edges to sample.")
        if method.weight is not None:
            weighted = [name for name, edges in graph.edge_sets.items() if method.weight in edges.columns]
            if not weighted:
                known = {column for edges in graph.edge_sets.values() for column in edges.columns}
                hint = suggest(str(method.weight), sorted(known))
                raise InputError(f"{graph.name}: has no edge column {method.weight!r}. {hint}")
            self._tables |= {name: edge_columns.alias_tables(graph, name, method.weight) for name in weighted}

    def index_times(self) -> None:
        if not sum(self._by_time(name, True)[0] is not None for name in self.graph.edge_sets):
            raise InputError(f"{self.graph.name}: has no times to sample by. Import it again with --time.")

    def relations(
        self,
        targets: dict[str, Frontier],
        moments: Array | None,
        fanouts: Mapping[str, int],
        exclusions: Mapping[str, Exclusions],
        coordinates: tuple[int, int, int],
        with_ids: bool = False,
    ) -> list[Neighborhoods]:
        """One hop, for each edge type. `coordinates` are (seed, step, hop)."""
        relations, graph = [], self.graph
        for number, (name, edges) in enumerate(graph.edge_sets.items()):
            source_type, target_type = end_types(graph, edges)
            # LABOR's edge types share their tickets, so that they too agree on the neighbours.
            key = derive_key(*coordinates, list(graph.node_sets).index(source_type) if self._rule.labor else number)
            rows, skipped = targets[target_type], exclusions.get(name, NO_EXCLUSIONS)
            relations.append(self.draw(name, rows, moments, fanouts[name], skipped, key, with_ids))
        return relations

    def exclusions(self, edge_type: str, sources: Array, targets: Array, times: Array | None) -> Exclusions:
        """Where the edges from `sources` to `targets` stand. With `times`, only those of the same time."""
        edges, (column, by_time) = self.graph.edge_sets[edge_type], self._by_time(edge_type, times is not None)
        if shard := shard_of(self.graph, end_types(self.graph, edges)[1]):
            own = np.flatnonzero(shard.holds(targets))
            sources, targets, times = sources[own], shard.rows_of(targets[own]), None if times is None else times[own]
        ascending, windows = edge_columns.sources_ascend(self.graph, edges) and not len(by_time.order), None
        if times is not None and column is not None and TIME in edges.columns:
            windows = edge_columns.time_limits(column, times, True), edge_columns.time_limits(column, times, False)
        return find_exclusions(edges.offsets, edges.sources, by_time, ascending, (sources, targets), windows)

    def _by_time(self, edge_type: str, timed: bool) -> tuple[Array | None, TimeOrder]:
        column = edge_columns.time_column(self.graph, edge_type) if timed else None
        return column, NO_TIMES if column is None else edge_columns.time_order(self.graph, edge_type, column)

    def draw(
        self,
        name: str,
        rows: Frontier,
        moments: Array | None,
        fanout: int,
        exclusions: Exclusions,
        key: np.uint64,
        with_ids: bool,
    ) -> Neighborhoods:
        """The edges of one type."""
        graph, tables, (column, by_time) = self.graph, self._tables[name], self._by_time(name, moments is not None)
        rule = self._rule._replace(recent=False) if column is None else self._rule
        edges, limits = graph.edge_sets[name], None
        hashes = graph.node_sets[end_types(graph, edges)[1]].columns.get(edge_columns.ID_HASHES)
        names = None if hashes is None else np.asarray(hashes)[rows.nodes]
        is_plain = column is None and names is None and tables is NO_TABLES and exclusions is NO_EXCLUSIONS
        if is_plain and not (any(rule) or with_ids):
            return Neighborhoods.sample(graph, rows.nodes, fanout, key, name)
        if column is not None and moments is not None:
            limits = edge_columns.time_limits(column, moments, self.method.strict)[rows.tags]
        held, how = held_rows(graph, end_types(graph, edges)[1], rows.nodes), (by_time, tables, exclusions, rule)
        try:
            drawn = draws.draw(edges.offsets, edges.sources, *how, held, limits, fanout, key, names, rows.nodes)
        except IndexError:
            raise damaged(graph, "a node's edges lie outside the edge list") from None
        except OverflowError as error:
            raise InputError(f"one hop would draw {error}. Lower the fanout or the batch size.") from None
        edge_ids, available = drawn.edge_ids, np.diff(drawn.offsets) if rule.recent else drawn.candidates()
        return Neighborhoods(
            graph, rows.nodes, *drawn[:2], edge_type=name, edge_ids=lambda: edge_ids, available=available, limits=limits
        )


def _check_fanout(fanout: Iterable[int]) -> list[int]:
    try:
        counts = [operator.index(count) for count in fanout]
    except TypeError:
        counts = []
    if not 1 <= len(counts) <= MAX_LAYERS or not all(ALL <= count < 2**31 for count in counts):
        raise InputError(
            f"{fanout!r} is not a fanout. Give a whole number of neighbours for each of 1 to {MAX_LAYERS} layers, "
            "such as [10, 10, 10]; -1 takes all."
        )
    return counts
