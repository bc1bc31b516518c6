"""LightGCN (He and others, 2020): embeddings that are smoothed over the whole graph, with no weights in between."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.recommender_ops import linear_map, propagate, sum_of_powers
from graphmill.models.gnn.recommender import Recommender
from graphmill.sampling import Batch
from graphmill.sampling.shards import held_count
from graphmill.sources.base import SHARE, GraphSource, SnapshotSource, Stage
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.halo import HaloMatrix
from graphmill.sources.histories import offsets_of, spans
from graphmill.sources.sharding import joint_shard, summed
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.tasks.histories import RUNS

_GRAPH = "whole graph"  # in a batch


class LightGCN(Recommender):
    """h = (I + A + ... + A^layers) x, where A = D^-1/2 (adjacency) D^-1/2 has the edges of all types.

    A step propagates over the whole graph, so it takes many sources, each with all of its links.
    On a divided graph each rank propagates to its own nodes.
    """

    exchanges_in_layers = True

    def stages(self, source: GraphSource) -> dict[str, Stage]:
        matrix = _adjacency(source.graph)[0]
        if (shard := joint_shard(source.graph)) is None:
            return {"sample": partial(_give, (source, None, matrix, sparse.transpose(matrix, matrix.rows)))}
        self.channel = self.channel or source.ranks.channel()
        halo = HaloMatrix(matrix, shard, self.channel)
        return {"sample": partial(_give, (source, shard, halo.times, halo.transposed_times))}

    def outputs(self, batch: Batch) -> Any:
        (source, shard, *matrices), runs = batch[_GRAPH], batch[RUNS].take(batch[SHARE])
        h = self.on_sphere(propagate(matrices[0], matrices[1], self._stacked(source), self.settings.layers))
        first_source, first_target = (_firsts(source.graph)[kind] for kind in self.spec.edges[self.spec.subject])
        links, offsets = spans(runs.starts, runs.stops)
        weights, count = runs.histories.weights[links], len(runs.sources)
        totals = np.add.reduceat(weights, offsets[:-1])
        # One product gives the sources, the means of their targets, and the negatives: so `h` gets one gradient.
        targets = np.concatenate([runs.histories.indices[links], runs.negatives.ravel()]) + first_target
        sizes = np.concatenate([np.ones(count, int), np.diff(offsets), np.ones(runs.negatives.size, int)])
        shares = np.pad(weights / np.repeat(totals, np.diff(offsets)), (count, runs.negatives.size), constant_values=1)
        reading = Csr(
            offsets_of(sizes), np.concatenate([runs.sources + first_source, targets]).astype(np.int32), shares
        )
        if shard and self.channel:
            halo = HaloMatrix(reading._replace(weights=shares.astype(np.float32)), shard, self.channel)
            read = linear_map(halo.times, halo.transposed_times, h)
        else:
            read = ops.aggregate(reading, h)
        if not count:
            return 0 * read.sum()
        sources, positives, negatives = read.split([count, count, runs.negatives.size])
        return self.loss(self.module.head(sources), positives, negatives, runs.group_offsets(), totals)

    def tables(self, source: SnapshotSource) -> dict[str, Array]:
        matrix, shard = _adjacency(source.graph)[0], joint_shard(source.graph)
        times = HaloMatrix(matrix, shard, source.ranks).times if shard else matrix
        h = sum_of_powers(times, self._stacked(source).numpy(), self.settings.layers)
        return _by_type(source.graph, self.on_sphere(torch.from_numpy(h)).numpy())

    def new_node_tables(self, source: SnapshotSource) -> dict[str, Array]:
        matrix, degrees = _adjacency(source.graph)
        h = sum_of_powers(matrix, self._stacked(source).numpy(), self.settings.layers - 1)
        sent = _by_type(source.graph, h / np.sqrt(degrees.clip(1), dtype=np.float32)[:, None])
        return {name: sent[kind] for name, (kind, _) in self.spec.edges.items()}

    def embed_new(self, kind: str, x: Tensor, edges: Mapping[str, Csr], tables: Mapping[str, Array]) -> Tensor:
        roots = np.sqrt(
            sum((np.diff(one.offsets) for one in edges.values()), np.zeros(len(x))).clip(1), dtype=np.float32
        )
        h = x.numpy().copy()
        for name, one in edges.items():
            h += sparse.multiply(one._replace(weights=np.repeat(1 / roots, np.diff(one.offsets))), tables[name])
        return self.on_sphere(torch.from_numpy(h))

    def _stacked(self, source: GraphSource) -> Tensor:
        return torch.cat([self.inputs(source, kind) for kind in source.graph.node_sets])


def _give(whole: object, batch: Batch) -> None:
    batch[_GRAPH] = whole


def _firsts(graph: Graph) -> dict[str, int]:
    """Nodes are numbered on from one type to the next."""
    return dict(
        zip(
            graph.node_sets,
            offsets_of(np.array([one.count for one in graph.node_sets.values()])).tolist(),
            strict=False,
        )
    )


def _by_type(graph: Graph, rows: Array) -> dict[str, Array]:
    """Of the held nodes."""
    counts = [held_count(graph, kind) for kind in graph.node_sets]
    return dict(zip(graph.node_sets, np.split(rows, np.cumsum(counts)[:-1]), strict=True))


def _adjacency(graph: Graph) -> tuple[Csr, Array]:
    """With a row for each held node; and the nodes' numbers of outgoing edges."""
    if graph.num_nodes >= 2**31:
        raise InputError(f"{graph.name}: has over 2,147,483,647 nodes in all, too many for lightgcn. Try --model sage.")
    firsts, sources, targets = _firsts(graph), [], []
    for name, edges in graph.edge_sets.items():
        pairs = EdgePairs.of(graph, name)
        sources.append(pairs.sources + firsts[edges.source_type])
        targets.append(pairs.targets + firsts[edges.target_type])
    rows = np.concatenate(targets)
    columns = np.concatenate(sources)[np.argsort(rows, kind="stable")].astype(np.int32)
    incoming, outgoing = (np.bincount(ends, minlength=graph.num_nodes) for ends in (rows, columns))
    if shard := joint_shard(graph):
        incoming, outgoing = incoming[shard.nodes], summed(shard.ranks, outgoing)
    weights = np.repeat(incoming.astype(np.float32), incoming) * outgoing.astype(np.float32)[columns]
    return Csr(offsets_of(incoming), columns, 1 / np.sqrt(weights)), outgoing
