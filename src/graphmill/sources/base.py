"""`GraphSource`: neighbours before a time, and rows. It does not know what is learned."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, Block, batches
from graphmill.sampling.rows import Table
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.features import FeatureTable
from graphmill.sources.message_graph import MessageGraph
from graphmill.sources.shard import LocalShard
from graphmill.sources.times import end_of_time
from graphmill.store import FEATURES, LABEL, WEIGHT, Graph
from graphmill.store.edge_types import find_edge_type
from graphmill.support.errors import InputError

Stage: TypeAlias = Callable[[Batch], None]
WHOLE_SIZE, SHARE = "whole size", "share"  # in a batch: its size over all ranks, and the positions that this one took


@dataclass(frozen=True)
class Sampling:
    """How a source draws neighbours."""

    fanout: Sequence[int] = ()
    type_fanout: Mapping[str, Sequence[int]] = field(default_factory=dict)
    method: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Method` that are off their defaults
    seed: int = 0
    batch_size: int = 1024  # of `GraphSource.map`
    with_weights: bool = False  # Layers read the edges' weights.
    exclude: bool = False  # No edge of any type joins one of a batch's own pairs.
    dated: bool = False  # Nodes may be added, and must change nothing that was drawn before their time.
    with_degrees: bool = True  # Layers may read the neighbours' degrees, as a GCN does.

    def by_type(self, graph: Graph) -> dict[str, Sequence[int]]:
        own = {find_edge_type(graph, name): counts for name, counts in self.type_fanout.items()}
        return dict.fromkeys(graph.edge_sets, self.fanout) | own

    @classmethod
    def of(cls, settings: GnnSettings) -> Sampling:
        given = {"replace": settings.replace, "temporal": settings.temporal, "labor": settings.sampler == "labor"}
        method = {name: value for name, value in (given | {"weight": settings.weighted and WEIGHT}).items() if value}
        return cls(
            settings.fanout,
            settings.type_fanout,
            method | ({"strict": False} if settings.temporal and not settings.is_strict else {}),
            settings.seed,
            settings.test_batch_size or settings.batch_size,
            with_weights=settings.edge_weights,
            exclude=settings.task in ("link", "embed"),  # A labelled edge is there when it is judged.
            dated=settings.as_of is not None,
            with_degrees=settings.reads_degrees,
        )

    def for_evaluation(self) -> Sampling:
        """LABOR gives each edge the uniform chance, but by its source's number, which later nodes may shift."""
        method = {name: value for name, value in self.method.items() if not (name == "labor" and self.dated)}
        return replace(self, method=method, exclude=False)


@dataclass(frozen=True, eq=False)
class GraphSource(ABC):
    """Every rank has one, and calls it alike."""

    graph: Graph  # Its types, ids, labels and splits can be read. Edges and features come through the stages.
    ranks: Ranks = field(default_factory=Ranks)
    sampling: Sampling = Sampling()

    is_collective: ClassVar[bool] = False  # Whether the stages need every rank, even one without seeds.

    @abstractmethod
    def sample_stage(self) -> Stage:
        """It gives a batch its blocks."""

    @abstractmethod
    def fetch_stage(self) -> Stage:
        """It sets `batch[FEATURES]` to the input nodes' lazy `Rows`, for each type that has features."""

    def share(self, batch: Batch) -> Array:
        """The positions in a batch that this rank takes."""
        return np.arange(self.ranks.rank, len(batch.seeds), self.ranks.size)

    def seeds(self, nodes: Array, node_type: str | None, size: int, *, shuffle: bool = False) -> Batches:
        """Batches of nodes, each with its time if the sampler is temporal."""
        return batches(nodes, size, shuffle=shuffle, seed=self.sampling.seed, node_type=node_type)

    def with_fanout(self, fanout: Sequence[int]) -> GraphSource:
        return replace(self, sampling=replace(self.sampling, fanout=fanout))

    def map(
        self,
        compute: Callable[[Batch], Array],
        seeds: Batches,
        count: int,
        stages: Callable[[GraphSource], Iterable[Stage]] | None = None,
    ) -> Array:
        """`compute`'s row for each of `count` examples. The ranks divide every batch, and each gets all the rows.

        Every batch draws as the first, so an example's samples do not depend on the others.
        """

        def prepare(batch: Batch) -> None:
            batch.step = 0
            take_share(batch, self.share(batch) if self.ranks.size > 1 else None)

        source, seeds = replace(self, sampling=self.sampling.for_evaluation()), seeds.map(prepare)
        for stage in stages(source) if stages else (source.sample_stage(), source.fetch_stage()):
            seeds = seeds.map(stage)
        out = np.zeros((count, 0), np.float32)
        for batch in seeds.epoch(0):
            if len(items := items_of(batch)):
                rows = np.asarray(compute(batch)).reshape(len(items), -1)
                out = out if out.shape[1] else np.zeros((count, rows.shape[1]), np.float32)
                out[items] = rows
        width = max(self.ranks.all_gather_json(out.shape[1]))
        out = out if out.shape[1] else np.zeros((count, width), np.float32)
        self.ranks.all_reduce(out)
        return out

    def map_nodes(
        self, compute: Callable[[list[Block], Any], Any], nodes: Array, node_type: str | None = None
    ) -> Array:
        """float32 [nodes, width]: `compute(blocks, x)` on each node's sampled neighbourhood, as of its time.

        `x` has the input nodes' features: by type, if the graph has several. `nodes` are then of the labelled type,
        unless `node_type` names another.
        """
        labelled = [name for name, one in self.graph.node_sets.items() if LABEL in one.columns]
        kind = self.graph.node_type(node_type or (labelled[0] if len(labelled) == 1 else None))

        @torch.no_grad()
        def rows(batch: Batch) -> Any:
            x = batch[FEATURES]
            out = compute(batch.blocks, x if len(self.graph.node_sets) > 1 else next(iter(x.values()), None))
            if len(out) != (count := len(batch.seeds)):
                raise InputError(
                    f"map_nodes: `compute` returned {len(out):,} rows for {count:,} nodes. Return one for each output "
                    "node of the last block."
                )
            return out

        return self.map(rows, self.seeds(np.asarray(nodes), kind, self.sampling.batch_size), len(nodes))


class SnapshotSource(GraphSource):
    """A graph that no longer changes. Its tables can be fitted on, and inference can go through it layer by layer."""

    @property
    @abstractmethod
    def shard(self) -> LocalShard:
        """The nodes that this rank answers for, in a graph of one type."""

    @abstractmethod
    def features(self, node_type: str) -> FeatureTable | None: ...

    def seeds(self, nodes: Array, node_type: str | None, size: int, *, shuffle: bool = False) -> Batches:
        """Examples see what came before their times, and other nodes all that has happened."""
        graph, times = self.graph, None
        if isinstance(graph, MessageGraph) and node_type in graph.times:
            times = graph.times[node_type][nodes]
        elif self.sampling.method.get("temporal"):
            times = np.full(len(nodes), end_of_time(graph))
        return batches(nodes, size, shuffle=shuffle, seed=self.sampling.seed, node_type=node_type, times=times)

    def as_of_now(self) -> SnapshotSource:
        """The same, where no node has a time of its own as an example."""
        graph = self.graph
        return replace(self, graph=replace(graph, times={})) if isinstance(graph, MessageGraph) else self

    @abstractmethod
    def with_features(self, tables: Mapping[str, Table]) -> SnapshotSource:
        """The same graph with other rows, laid out as `FeatureTable.local`."""


def take_share(batch: Batch, positions: Array | None) -> None:
    """Before sampling: keep those examples of the batch, or with None all."""
    batch[WHOLE_SIZE], batch[SHARE] = len(items_of(batch)), slice(None) if positions is None else positions
    if positions is None:
        return
    share = torch.from_numpy(positions)
    batch.items = torch.from_numpy(items_of(batch)[positions])
    if batch.pairs is None:
        batch.seeds, batch.times = batch.seeds[share], None if batch.times is None else batch.times[share]
    else:
        batch.pairs = batch.pairs.take(share)


def items_of(batch: Batch) -> Array:
    assert batch.items is not None
    return batch.items.numpy()
