"""A graph that is divided among the ranks. Each holds its parts, and asks the others for the rest of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Neighborhoods, Rows
from graphmill.sampling.rows import Table
from graphmill.sampling.sampler import Method, Sampler
from graphmill.sampling.stages import sample_stage
from graphmill.sources.base import SnapshotSource, Stage
from graphmill.sources.features import ShardedFeatures
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard
from graphmill.sources.store import with_feature_tables
from graphmill.store import FEATURES, NODE, Graph, SparseMatrix

REQUEST = "row request"  # in a batch: the one for its input nodes, which can fetch other tables' rows too


class _Positions(NamedTuple):
    """The input nodes, as rows of a table that was fetched for their batch."""

    graph: Graph
    sources: Array


@dataclass(frozen=True, eq=False)
class PartitionSource(SnapshotSource):
    """Its samples are those that the whole graph gives. `ranks` may be another channel than the shard's."""

    local: LocalShard = field(kw_only=True)

    is_collective = True

    def sample_stage(self) -> Stage:
        shard, method, with_weights = self.local, self.sampling.method, self.sampling.with_weights
        sampler = Sampler(shard.with_all_nodes, Method(**method)) if method or with_weights else None

        def draw(targets: Array, count: int, key: np.uint64) -> Neighborhoods:
            request = RowRequest(shard, self.ranks, targets)
            if sampler:
                return request.neighbors_by(sampler, with_weights, targets, count, key)
            return request.neighbors(targets, count, key)

        return sample_stage(self.graph, self.sampling.fanout, draw)

    def fetch_stage(self) -> Stage:
        kind, table = self.graph.node_type(None), self.local.own.columns.get(FEATURES)

        def fetch(batch: Batch) -> None:
            request = batch[REQUEST] = RowRequest(self.local, self.ranks, batch.blocks[0].host.sources)
            positions: Any = _Positions(self.graph, np.arange(request.size, dtype=np.int32))
            batch[FEATURES] = {} if table is None else {kind: Rows(fetched_rows(request, table), positions)}

        return fetch

    def share(self, batch: Batch) -> Array:
        """As many as every other rank takes, and as far as that allows its own."""
        holders = self.local.holder(batch.seeds.numpy())
        return np.argsort(holders, kind="stable")[self.ranks.local_slice(len(holders))]

    @property
    def shard(self) -> LocalShard:
        return self.local

    def features(self, node_type: str) -> ShardedFeatures | None:
        return ShardedFeatures(self.local) if FEATURES in self.local.own.columns else None

    def with_features(self, tables: Mapping[str, Table]) -> PartitionSource:
        (table,) = tables.values()
        return replace(self, local=replace(self.local, own=with_feature_tables(self.local.own, {NODE: table})))


def fetched_rows(request: RowRequest, table: Any) -> Table:
    """A row for each node of the request, of a table of which each rank has its own nodes' rows."""
    if isinstance(table, SparseMatrix):
        return request.sparse_rows(table)
    request.fill(np.asarray(table), out := buffers.empty((request.size, table.shape[1])))
    return out
