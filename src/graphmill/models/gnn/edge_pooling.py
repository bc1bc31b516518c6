"""The features of a node's edges, as a part of that node's input. So every model can read them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from graphmill.ingest.encoding import Encoding, Encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.candidates import NO_EXCLUSIONS, Exclusions
from graphmill.kernels.cpu.pooling.maximum import maximum
from graphmill.kernels.cpu.pooling.running import running_pools
from graphmill.kernels.cpu.sampling import ALL
from graphmill.kernels.cpu.sparse import Csr, gather, multiply
from graphmill.layers.scaling import Scaler
from graphmill.models.spec import EdgeInputSpec
from graphmill.sampling import Batch
from graphmill.sampling.edge_columns import degrees_before, kept, time_column, time_limits
from graphmill.sampling.neighborhoods import Frontier
from graphmill.sampling.pairs import excluded_edges
from graphmill.sampling.sampler import Method, Sampler
from graphmill.sampling.shards import held_rows, is_sharded
from graphmill.sources.edge_lists import edge_listing
from graphmill.sources.features import ShardedFeatures
from graphmill.sources.message_graph import EDGE_FEATURES, latest_seen, whole_history
from graphmill.sources.requests import at_holders
from graphmill.store import FEATURES, TIME, Graph
from graphmill.store.edge_types import relation_of, reverse_name

POOLED = "pooled edge features"  # in a batch: by node type, a row for each input node

_NO_KEY = np.uint64(0)  # Nothing here is drawn at random.


def encoding_of_edges(encodings: Encodings, name: str) -> Encoding | None:
    """The reverse of an edge type has that type's features."""
    parts = name.split(":")
    forward = reverse_name(name, parts[0], parts[-1])
    return next((encodings.edges[key] for key in (name, forward, relation_of(forward)) if key in encodings.edges), None)


def pool(offsets: Array, edges: Array, table: Array) -> Array:
    """[rows, 2 * features + 1]: the mean and the maximum of each row's edges' features, and the log of its degree."""
    matrix, counts = Csr(offsets, edges), np.log1p(np.diff(offsets), dtype=np.float32)
    return np.hstack([multiply(matrix, table), maximum(matrix, table), counts[:, None]])


class EdgePooling(nn.Module):
    """The edge types are those of a `MessageGraph`'s `featured`. A node type's stand side by side."""

    def __init__(self, kinds: dict[str, EdgeInputSpec], strict: bool) -> None:
        super().__init__()
        self.kinds, self._method = kinds, Method(strict=strict)
        self.scalers = nn.ModuleList(Scaler(kind.features, kind.scaling) for kind in kinds.values())

    def width(self, node_type: str) -> int:
        return sum(2 * kind.features + 1 for kind in self.kinds.values() if kind.target == node_type)

    def into(self, node_type: str) -> Iterator[tuple[str, Scaler]]:
        named: Any = zip(self.kinds.items(), self.scalers, strict=True)
        return ((name, scaler) for (name, kind), scaler in named if kind.target == node_type)

    def fit(self, graph: Graph, rows: Mapping[str, Array]) -> None:
        """`rows` are positions among the edges that this rank holds."""
        named: Any = zip(self.kinds, self.scalers, strict=True)
        for name, scaler in named:
            table, own = np.asarray(graph.edge_sets[name].columns[FEATURES]), rows[name]
            if is_sharded(graph) and scaler.scaling == "standard":
                scaler.fit(ShardedFeatures(edge_listing(graph, name).subset(own), table[own]))
            else:
                scaler.fit(table, own)

    def stage(self, graph: Graph, *, exclude: bool) -> Callable[[Batch], None]:
        """After the sampler. With `exclude`, the edges between a batch's own pairs are left out."""
        sampler = Sampler(graph, self._method)

        def add(batch: Batch) -> None:
            exclusions = excluded_edges(batch.pairs, sampler, None, parallel=True) if batch.pairs and exclude else {}
            hop = batch.blocks[0].hop
            batch[POOLED] = {
                kind: at_holders(
                    graph, kind, numbering.rows, hop.moments, partial(self.rows, graph, kind, exclusions=exclusions)
                )
                for kind, numbering in hop.numberings.items()
                if self.width(kind)
            }

        return add

    def rows(
        self, graph: Graph, kind: str, rows: Frontier, moments: Array | None, exclusions: Mapping[str, Exclusions]
    ) -> Array:
        """Of held nodes. With `moments`, the graph is one of `in_time_order`."""
        parts, held = [], held_rows(graph, kind, rows.nodes)
        cutoffs = latest_seen(rows, moments, self._method.strict)
        for name, scaler in self.into(kind):
            if whole := whole_history(graph, (EDGE_FEATURES, name), kind, rows.nodes, cutoffs):
                counts = whole.counts[:, None]
                own = [whole.sums / np.maximum(counts, 1), np.where(counts, whole.maxima, 0), np.log1p(counts)]
                parts.append(np.hstack(own, dtype=np.float32))
                continue
            edges, times = graph.edge_sets[name], None if moments is None else time_column(graph, name)
            table = np.asarray(scaler.scaled_table(np.asarray(edges.columns[FEATURES])))
            if moments is None or times is None:
                parts.append(gather(kept(edges, POOLED, table, partial(_pool_all, edges.offsets, table)), held))
            else:
                limits = time_limits(times, moments, self._method.strict)[rows.tags]
                degrees = degrees_before(graph, name, rows.nodes, limits)
                running = kept(edges, "running pools", table, partial(running_pools, edges.offsets, table))
                last = np.where(degrees, edges.offsets[held] + degrees, 0)
                parts.append(np.hstack([gather(running, last), np.log1p(degrees, dtype=np.float32)[:, None]]))
            skipped = exclusions.get(name, NO_EXCLUSIONS)
            if len(skipped.places) and not (moments is not None and TIME in edges.columns):  # Else they are too late.
                again = np.flatnonzero(skipped.suspects[held % len(skipped.suspects)])
                some = Frontier(rows.nodes[again], None if rows.tags is None else rows.tags[again])
                hoods = Sampler(graph, self._method).draw(name, some, moments, ALL, skipped, _NO_KEY, True)
                parts[-1][again] = pool(hoods.offsets, hoods.edge_ids, table)
        return np.hstack(parts)


def _pool_all(offsets: Array, table: Array) -> Array:
    return pool(offsets, np.arange(len(table)), table)
