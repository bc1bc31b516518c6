"""PyG's side of benchmarks/sampling_cpu.py. pyg-lib is called directly, and each layer gets just its own rows.

Its link step keeps the target edges in the graph, since PyG has no way to leave them out.
"""

import os
import site
import statistics
from itertools import accumulate

import harness as h
import pyg_lib
import torch
import torch.nn.functional as F
from run_pyg import Model
from torch_geometric import nn
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

OPTIONS = {"csc": True, "return_edge_id": False}


class Attention(torch.nn.Module):
    def __init__(self, kind, features):
        super().__init__()
        shapes = zip(h.widths(features), [h.HEADS, h.HEADS, 1], strict=True)
        layers = [kind(into, out // heads, heads, add_self_loops=False) for (into, out), heads in shapes]
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, edge_index, rows_by_layer, edges_by_layer, x):
        for layer, rows, edges in zip(self.layers, rows_by_layer, edges_by_layer, strict=True):
            x = layer((x, x[:rows]), edge_index[:, :edges])
            if layer is not self.layers[-1]:
                x = F.dropout(x.relu_(), h.DROPOUT, self.training)
        return x


def seed_batches(folder):
    seeds = h.arrays(folder, "train")[0].int()
    return lambda: seeds[torch.randperm(len(seeds))].split(h.BATCH)


def samples(folder, indices="indices", **options):
    (offsets, sources), seeds = (array.int() for array in h.arrays(folder, "indptr", indices)), seed_batches(folder)

    def epoch():
        for part in seeds():
            times = {"seed_time": h.seed_times(len(part))} if "edge_time" in options else {}
            yield pyg_lib.sampler.neighbor_sample(offsets, sources, part, h.FANOUT, **OPTIONS, **options, **times)

    return epoch


def edges_of(sample):
    return len(sample[0])


def typed(folder):
    offsets, sources = (
        {(s, "to", t): h.arrays(folder, f"{name}_{s}{t}")[0].int() for s, t in h.EDGE_TYPES}
        for name in ("indptr", "indices")
    )
    seeds, fanout = seed_batches(folder), dict.fromkeys(offsets, h.TYPED_FANOUT)

    def epoch():
        for part in seeds():
            yield pyg_lib.sampler.hetero_neighbor_sample(offsets, sources, {"a": part // 2}, fanout, **OPTIONS)

    return h.time_and_edges(epoch, lambda sample: sum(map(len, sample[0].values())))


def weighted(folder):
    return h.time_and_edges(samples(folder, edge_weight=h.arrays(folder, "weights")[0]), edges_of)


def temporal(folder, strategy="uniform"):
    options = {"edge_time": h.arrays(folder, "times_by_time")[0], "disjoint": True, "temporal_strategy": strategy}
    return h.time_and_edges(samples(folder, "indices_by_time", **options), edges_of)


def recent(folder):
    return temporal(folder, "last")


def gat(folder, kind=nn.GATConv):
    x, labels = h.arrays(folder, "features", "labels")
    model = Attention(kind, x.shape[1])

    def loss(sample):
        src, dst, nodes, _, nodes_by_hop, edges_by_hop = sample
        sizes = (list(accumulate(by_hop))[::-1] for by_hop in (nodes_by_hop[:-1], edges_by_hop))
        logits = model(torch.stack([src, dst]).long(), *sizes, x.index_select(0, nodes))
        return F.cross_entropy(logits, labels[nodes[: len(logits)]])

    return h.time_and_edges(samples(folder), edges_of, h.training_step(model, loss))


def gatv2(folder):
    return gat(folder, nn.GATv2Conv)


def link(folder):
    offsets, sources, x = h.arrays(folder, "indptr", "indices", "features")
    offsets, pairs, model = offsets.int(), torch.stack(h.some_edges(folder)), Model(x.shape[1])

    def epoch():
        for part in pairs[:, torch.randperm(pairs.shape[1])].split(h.PAIRS, 1):
            ends = torch.cat([part, torch.randint(len(x), (1, h.PAIRS), dtype=part.dtype)])
            seeds, rows = ends.unique(return_inverse=True)
            yield *pyg_lib.sampler.neighbor_sample(offsets, sources, seeds, h.FANOUT, **OPTIONS), rows

    def loss(sample):
        src, dst, nodes, _, by_hop, _, rows = sample
        rows_by_layer = list(accumulate(by_hop[:-1]))[::-1]
        starts = torch._convert_indices_from_coo_to_csr(dst, rows_by_layer[0], out_int32=True)
        return h.link_loss(model(starts, src, rows_by_layer, x.index_select(0, nodes)), *rows)

    return h.time_and_edges(epoch, edges_of, h.training_step(model, loss))


def loader(folder):
    """PyG's own GraphSAGE, trimmed by layer, on its loader and on graphmill's. They take turns, step by step."""
    site.addsitedir(os.environ["GRAPHMILL_SITE"])
    from graphmill.pyg import NeighborLoader as Ours

    offsets, sources, seeds, x, labels = h.arrays(folder, "indptr", "indices", "train", "features", "labels")
    targets = torch.arange(len(x)).repeat_interleave(offsets.diff())
    data = Data(x, torch.stack([sources.long(), targets]), y=labels)
    del sources, targets
    options = {"num_neighbors": [15, 10], "input_nodes": seeds.long(), "batch_size": h.BATCH, "shuffle": True}
    loaders = {"ours": Ours(data, **options), "theirs": NeighborLoader(data, is_sorted=True, **options)}

    def in_turns(work, workers=0):
        epochs = {
            side: iter(type(first)(data, neighbor_sampler=first.node_sampler, num_workers=workers, **options))
            for side, first in loaders.items()
        }
        rounds = [
            {side: h.timed(lambda side=side: work(next(epochs[side])))[0] for side in sorted(epochs, reverse=at % 2)}
            for at in range(2 + 16)
        ][2:]
        medians = {side: 1e3 * statistics.median(one[side] for one in rounds) for side in epochs}
        return medians | {"won": statistics.mean(one["ours"] < one["theirs"] for one in rounds)}

    def step(hidden):
        model = nn.GraphSAGE(x.shape[1], hidden, 2, h.CLASSES, dropout=h.DROPOUT)

        def loss(b):
            sizes = {"num_sampled_nodes_per_hop": b.num_sampled_nodes, "num_sampled_edges_per_hop": b.num_sampled_edges}
            return F.cross_entropy(model(b.x, b.edge_index, **sizes)[: b.batch_size], b.y[: b.batch_size])

        return h.training_step(model, loss)

    lines = {"a batch": in_turns(id)}
    lines |= {f"a step of PyG's GraphSAGE, {hidden} wide": in_turns(step(hidden)) for hidden in (h.HIDDEN, 64)}
    return {"lines": lines | {"the same with a worker": in_turns(step(64), workers=1)}}


if __name__ == "__main__":
    h.keep_freed_memory()
    h.main(typed, weighted, temporal, recent, gat, gatv2, link, loader)
