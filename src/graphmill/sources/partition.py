"""A graph that is divided among the ranks. Each holds its parts, and asks the others for the rest of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Rows
from graphmill.sampling.rows import Table
from graphmill.sampling.shards import NodeShard, shard_of
from graphmill.sampling.stages import sample_stage
from graphmill.sources.base import GraphSource, SnapshotSource, Stage
from graphmill.sources.features import ShardedFeatures
from graphmill.sources.remote_sampler import RemoteSampler
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard
from graphmill.sources.sharding import Listing
from graphmill.sources.store import features_of, with_feature_tables
from graphmill.store import FEATURES, Graph

INPUTS = "input requests"  # in a batch, by type: an `InputRequest`, which can fetch other tables' rows too


class InputRequest(NamedTuple):
    """For a batch's input nodes of one type. One that is there at several times is asked for once."""

    request: RowRequest
    places: Array  # [input nodes]: their rows in what is fetched
    repeats: bool  # Without, those are 0, 1, ...

    @classmethod
    def of(cls, source: GraphSource, kind: str, nodes: Array, repeats: bool = False) -> InputRequest:
        nodes, places = np.unique(nodes, return_inverse=True) if repeats else (nodes, np.arange(len(nodes)))
        return cls(RowRequest(own_shard(source.graph, kind), source.ranks, nodes), places.astype(np.int32), repeats)

    def features(self, graph: Graph, table: Table) -> Rows:
        """Of a table of which each rank has its own nodes' rows."""
        positions: Any = _Positions(graph, self.places)
        return Rows(self.request.rows(table), positions)


class _Positions(NamedTuple):
    """The input nodes, as rows of a table that was fetched for their batch."""

    graph: Graph
    sources: Array


class PartitionSource(SnapshotSource):
    """Its `graph` has sharded nodes, and its samples are those that the whole graph gives. `ranks` may be another
    channel than the shards'."""

    is_collective = True

    def sample_stage(self) -> Stage:
        graph, sampling = self.graph, self.sampling
        fanout = sampling.by_type(graph) if sampling.type_fanout else sampling.fanout
        sampler = partial(RemoteSampler, ranks=self.ranks, sampling=sampling)
        return sample_stage(graph, fanout, sampler, exclude=sampling.exclude, parallel=True, **sampling.method)

    def fetch_stage(self) -> Stage:
        tables = {kind: features_of(self.graph, kind) for kind in self.graph.node_sets}

        def fetch(batch: Batch) -> None:
            batch[INPUTS], batch[FEATURES] = {}, {}
            for kind, table in tables.items():
                nodes, tags = batch.blocks[0].hop.numberings[kind].rows
                inputs = batch[INPUTS][kind] = InputRequest.of(self, kind, nodes, tags is not None)
                if table is not None:
                    batch[FEATURES][kind] = inputs.features(self.graph, table)

        return fetch

    def share(self, batch: Batch) -> Array:
        """As many as every other rank takes, and as far as that allows its own. A pair goes with its target."""
        kind, nodes = (batch.pairs.target_type, batch.pairs.targets) if batch.pairs else (batch.node_type, batch.seeds)
        if kind is None:  # The seeds are no nodes.
            return super().share(batch)
        holders = own_shard(self.graph, kind).holder(nodes.numpy())
        return np.argsort(holders, kind="stable")[self.ranks.local_slice(len(holders))]

    @cached_property
    def shard(self) -> LocalShard:
        return LocalShard.of_sharded(self.graph)

    def features(self, node_type: str) -> ShardedFeatures | None:
        table = features_of(self.graph, node_type)
        return None if table is None else ShardedFeatures(Listing.of_nodes(self.graph, node_type), table)

    def with_features(self, tables: Mapping[str, Table]) -> PartitionSource:
        return replace(self, graph=with_feature_tables(self.graph, tables))


def own_shard(graph: Graph, kind: str) -> NodeShard:
    shard = shard_of(graph, kind)
    assert shard is not None
    return shard
