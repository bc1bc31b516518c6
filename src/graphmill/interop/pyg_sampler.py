"""graphmill's sampler behind PyG's sampler interface.

PyG's batch is one subgraph and not a block for each layer, so a hop expands only the nodes that the one before found.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput

from graphmill.interop.pyg import edges_of, node_count, stores_of, to_array
from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.draws import take
from graphmill.kernels.cpu.sampling import ALL
from graphmill.sampling.checks import check_nodes
from graphmill.sampling.edge_columns import seed_times
from graphmill.sampling.neighborhoods import Frontier, Neighborhoods, Numbering, node_dtype
from graphmill.sampling.sampler import Method, Sampler, fanouts_by_type
from graphmill.store import EDGE, NODE, TIME, WEIGHT, Graph, NodeSet
from graphmill.support.errors import InputError

_WHERE = "NeighborLoader"
_Found = tuple[Array, Array, Array, int]  # Of one hop: positions, edge ids, each row's edge count, and its first row.


class SubgraphSampler(BaseSampler):  # type: ignore[misc]
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        *,
        replace: bool,
        subgraph_type: Any,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
        strict: bool,
        labor: bool,
    ) -> None:
        self.subgraph_type = getattr(subgraph_type, "value", subgraph_type)
        self.disjoint, self.is_temporal = disjoint or time_attr is not None, time_attr is not None
        if self.subgraph_type not in ("directional", "bidirectional", "induced"):
            raise InputError(
                f"{_WHERE}: subgraph_type is {subgraph_type!r}. Give directional, bidirectional or induced."
            )
        if self.subgraph_type == "induced" and self.disjoint:
            raise InputError(
                f"{_WHERE}: an induced subgraph cannot be disjoint or temporal. Give another subgraph_type."
            )
        if temporal_strategy not in ("uniform", "last"):
            raise InputError(f"{_WHERE}: temporal_strategy is {temporal_strategy!r}. Give 'uniform' or 'last'.")
        self.graph, self._orders = _structure(data, time_attr, weight_attr)
        self._keys = (
            dict(zip(self.graph.edge_sets, data.edge_types, strict=True)) if hasattr(data, "node_types") else None
        )
        self.num_neighbors = num_neighbors if isinstance(num_neighbors, NumNeighbors) else NumNeighbors(num_neighbors)
        counts = self.num_neighbors.get_values(None if self._keys is None else list(self._keys.values()))
        by_name = {EDGE: counts} if self._keys is None else {name: counts[key] for name, key in self._keys.items()}
        self._fanouts = fanouts_by_type(self.graph, by_name) if self.num_neighbors.num_hops else by_name
        self._method = Method(
            replace=replace,
            weight=None if weight_attr is None else WEIGHT,
            temporal=None if time_attr is None else "recent" if temporal_strategy == "last" else "uniform",
            strict=strict,
            labor=labor,
        )
        # Before a loader's workers are forked, so that they share the indexes.
        self._sampler = Sampler(self.graph, self._method)
        if self.is_temporal:
            self._sampler.index_times()

    def sample_from_nodes(self, index: Any, **_: Any) -> Any:
        graph, kind, dtype = self.graph, index.input_type or NODE, node_dtype(self.graph)
        seeds, moments = check_nodes(to_array(index.node).astype(np.int64), graph, kind), None
        if self.is_temporal:
            own_times = graph.node_sets[kind].columns.get(TIME)
            if index.time is None and own_times is None:
                raise InputError(f"{_WHERE}: the input nodes have no times of their own. Give input_time.")
            given = np.asarray(own_times)[seeds] if index.time is None else to_array(index.time)
            moments = seed_times(given, len(seeds))
        tags = np.arange(len(seeds), dtype=np.int32) if self.disjoint else None
        rows = {
            name: _slice(Frontier(seeds.astype(dtype), tags), None if name == kind else 0) for name in graph.node_sets
        }
        sizes = {name: [0, len(known.nodes)] for name, known in rows.items()}  # where each hop's rows end
        found: dict[str, list[_Found]] = {name: [] for name in graph.edge_sets}
        seed = int(torch.randint(2**62, (), device="cpu"))  # So `torch.manual_seed` governs it, as it does PyG's.
        for hop in range(self.num_neighbors.num_hops):
            fresh = {name: _slice(known, None, sizes[name][-2]) for name, known in rows.items()}
            fanouts = {name: counts[hop] for name, counts in self._fanouts.items()}
            relations = self._sampler.relations(fresh, moments, fanouts, {}, (seed, 0, hop), with_ids=True)
            rows = self._number(rows, fresh, relations)
            for hoods in relations:
                entry = hoods.positions, hoods.edge_ids, np.diff(hoods.offsets), sizes[hoods.target_type][-2]
                found[hoods.edge_type].append(entry)
            for name, known in rows.items():
                sizes[name].append(len(known.nodes))
        if self.subgraph_type == "induced":
            found = self._induced(rows)
        out = self._output(rows, sizes, found)
        out.metadata = index.input_id, index.time
        return out.to_bidirectional() if self.subgraph_type == "bidirectional" else out

    def sample_from_edges(self, *_: Any, **__: Any) -> Any:
        raise InputError(f"{_WHERE}: its sampler starts from nodes. For pairs, take graphmill.pair_batches.")

    def _number(
        self, rows: dict[str, Frontier], targets: dict[str, Frontier], relations: list[Neighborhoods]
    ) -> dict[str, Frontier]:
        numberings = {name: Numbering(self.graph, name, known) for name, known in rows.items()}
        for hoods in relations:
            hoods.number_with(numberings[hoods.source_type], targets[hoods.target_type].tags)
        return {name: numbering.rows for name, numbering in numberings.items()}

    def _induced(self, rows: dict[str, Frontier]) -> dict[str, list[_Found]]:
        everything = dict.fromkeys(self.graph.edge_sets, ALL)
        relations = Sampler(self.graph, Method()).relations(rows, None, everything, {}, (0, 0, 0), with_ids=True)
        self._number(rows, rows, relations)
        found = {}
        for hoods in relations:
            inside = np.flatnonzero(hoods.positions < len(rows[hoods.source_type].nodes))
            counts = np.diff(np.searchsorted(inside, hoods.offsets))
            found[hoods.edge_type] = [(hoods.positions[inside], hoods.edge_ids[inside], counts, 0)]
        return found

    def _output(self, rows: dict[str, Frontier], sizes: dict[str, list[int]], found: dict[str, list[_Found]]) -> Any:
        induced, edges = (
            self.subgraph_type == "induced",
            {name: self._edges(name, hops) for name, hops in found.items()},
        )
        fields: dict[str, dict[str, Any] | None] = {
            "node": {name: _long(known.nodes) for name, known in rows.items()},
            "batch": {name: _long(np.asarray(known.tags)) for name, known in rows.items()} if self.disjoint else None,
            "num_sampled_nodes": None if induced else {name: np.diff(ends).tolist() for name, ends in sizes.items()},
            "num_sampled_edges": None if induced else {n: [len(hop[0]) for hop in hops] for n, hops in found.items()},
        }
        fields |= {
            key: {name: parts[at] for name, parts in edges.items()} for at, key in enumerate(["row", "col", "edge"])
        }
        if (keys := self._keys) is None:
            return SamplerOutput(**{key: value and next(iter(value.values())) for key, value in fields.items()})
        by_type = {key: value and {keys.get(n, n): part for n, part in value.items()} for key, value in fields.items()}
        return HeteroSamplerOutput(**by_type)

    def _edges(self, name: str, hops: list[_Found]) -> list[torch.Tensor]:
        """Each edge's source row, target row, and place in the user's `edge_index`."""
        source, target, ids = (buffers.empty((sum(len(hop[0]) for hop in hops),), np.int64) for _ in range(3))
        start = 0
        for positions, edge_ids, counts, first in hops:
            span, start = slice(start, start + len(positions)), start + len(positions)
            source[span], target[span] = positions, np.repeat(np.arange(first, first + len(counts)), counts)
            ids[span] = take(self._orders[name], edge_ids)
        return [torch.from_numpy(part) for part in (source, target, ids)]


def _structure(data: Any, time_attr: str | None, weight_attr: str | None) -> tuple[Graph, dict[str, Array]]:
    """The edges with their times and weights, and by edge type where each stood in `data`."""
    node_stores, edge_stores = stores_of(data, _WHERE)
    nodes, edges, orders = {}, {}, {}
    for name, store in node_stores.items():
        timed = time_attr is not None and time_attr in store and store.is_node_attr(time_attr)
        nodes[name] = NodeSet(
            node_count(store, f"{_WHERE}, {name}"), columns={TIME: to_array(store[time_attr])} if timed else {}
        )
    for name, (types, store) in edge_stores.items():
        wanted = {WEIGHT: weight_attr} | ({} if store is data and nodes[NODE].columns else {TIME: time_attr})
        columns = {ours: to_array(store[key]) for ours, key in wanted.items() if key is not None and key in store}
        counts = nodes[types[0]].count, nodes[types[1]].count
        edges[name], orders[name] = edges_of(store, counts, types, columns, f"{_WHERE}, {name}")
    for ours, key in (TIME, time_attr), (WEIGHT, weight_attr):
        if key is not None and not any(ours in one.columns for one in (*nodes.values(), *edges.values())):  # type: ignore[attr-defined]
            raise InputError(f"{_WHERE}: the data has no attribute {key!r}. Correct {ours}_attr.")
    return Graph(nodes, edges), orders


def _slice(rows: Frontier, stop: int | None, start: int = 0) -> Frontier:
    return Frontier(rows.nodes[start:stop], None if rows.tags is None else rows.tags[start:stop])


def _long(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int64))
