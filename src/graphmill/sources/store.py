"""A whole graph, which every rank can read: mapped from disk, in shared memory, or made of a store's edges."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from graphmill.sampling.rows import Table, is_feature_table
from graphmill.sampling.shards import held_count
from graphmill.sampling.stages import sample_stage, typed_fetch_stage
from graphmill.sources.base import SnapshotSource, Stage
from graphmill.sources.features import LocalFeatures
from graphmill.sources.shard import LocalShard
from graphmill.store import FEATURES, Graph
from graphmill.support.errors import InputError


class StoreSource(SnapshotSource):
    def sample_stage(self) -> Stage:
        graph, sampling = self.graph, self.sampling
        fanout = sampling.by_type(graph) if sampling.type_fanout else sampling.fanout
        return sample_stage(graph, fanout, exclude=sampling.exclude, parallel=True, **sampling.method)

    def fetch_stage(self) -> Stage:
        return typed_fetch_stage(self.graph, [FEATURES])

    @cached_property
    def shard(self) -> LocalShard:
        return LocalShard.of_whole(self.graph, self.ranks)

    def features(self, node_type: str) -> LocalFeatures | None:
        table = features_of(self.graph, node_type)
        return None if table is None else LocalFeatures(table)

    def with_features(self, tables: Mapping[str, Table]) -> StoreSource:
        return replace(self, graph=with_feature_tables(self.graph, tables))


def features_of(graph: Graph, node_type: str) -> Table | None:
    nodes = graph.node_sets[node_type]
    table: Any = nodes.columns.get(FEATURES)
    if table is not None and not (
        is_feature_table(table) and len(table) == held_count(graph, node_type) and table.shape[1]
    ):
        raise InputError(
            f"{graph.name}: the features of {node_type!r} are not a row of float32 a node. Import it again."
        )
    return table  # type: ignore[no-any-return]


def with_feature_tables(graph: Graph, tables: Mapping[str, Table]) -> Graph:
    sets = graph.node_sets
    changed = {
        kind: replace(sets[kind], columns=sets[kind].columns | {FEATURES: rows}) for kind, rows in tables.items()
    }
    return Graph(sets | changed, graph.edge_sets, graph.path)
