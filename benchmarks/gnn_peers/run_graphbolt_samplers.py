"""DGL GraphBolt's side of benchmarks/sampling_cpu.py."""

from functools import partial

import dgl
import dgl.graphbolt as gb
import harness as h
import torch
import torch.nn.functional as F
from run_graphbolt import Model, sampler


class Attention(torch.nn.Module):
    def __init__(self, kind, features):
        super().__init__()
        shapes = zip(h.widths(features), [h.HEADS, h.HEADS, 1], strict=True)
        layers = [kind(into, out // heads, heads, allow_zero_in_degree=True) for (into, out), heads in shapes]
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, blocks, x):
        for layer, block in zip(self.layers[:-1], blocks, strict=False):
            x = F.dropout(layer(block, (x, x[: block.num_dst_nodes()])).flatten(1).relu(), h.DROPOUT, self.training)
        return self.layers[-1](blocks[-1], (x, x[: blocks[-1].num_dst_nodes()])).flatten(1)


def edges_of(batch):
    formats = [part.sampled_csc for part in batch.sampled_subgraphs]
    return sum(len(csc.indices) for one in formats for csc in (one.values() if isinstance(one, dict) else [one]))


def graph_and_seeds(folder, indices="indices", **columns):
    offsets, sources, seeds, *values = h.arrays(folder, "indptr", indices, "train", *columns.values())
    attributes = dict(zip(columns, values, strict=True)) or None
    graph = gb.fused_csc_sampling_graph(offsets.int(), sources, edge_attributes=attributes)
    return graph, gb.ItemSampler(gb.ItemSet(seeds.int(), names="seeds"), h.BATCH, shuffle=True)


def with_features(folder, pipe):
    (x,) = h.arrays(folder, "features")
    features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(x)})
    return gb.DataLoader(pipe.fetch_feature(features, node_feature_keys=["x"])), x.shape[1]


def typed(folder):
    offsets, sources, seeds = h.arrays(folder, "typed_indptr", "typed_indices", "train")
    even = len(offsets) // 2
    kinds = (sources >= even).to(torch.uint8)
    kinds[offsets[even] :] += 2
    names = {f"{source}:to:{target}": at for at, (source, target) in enumerate(h.EDGE_TYPES)}
    bounds = torch.tensor([0, even, len(offsets) - 1], dtype=torch.int32)
    graph = gb.fused_csc_sampling_graph(offsets.int(), sources, bounds, kinds, {"a": 0, "b": 1}, names)
    items = gb.ItemSampler(gb.ItemSetDict({"a": gb.ItemSet(seeds.int() // 2, names="seeds")}), h.BATCH, shuffle=True)
    pipe = items.sample_neighbor(graph, [torch.full((len(names),), count) for count in h.TYPED_FANOUT])
    return h.time_and_edges(lambda: pipe, edges_of)


def weighted(folder):
    graph, seeds = graph_and_seeds(folder, weight="weights")
    pipe = seeds.sample_neighbor(graph, h.FANOUT, prob_name="weight")
    return h.time_and_edges(lambda: pipe, edges_of)


def temporal(folder):
    graph, seeds = graph_and_seeds(folder, "indices_by_time", time="times_by_time")

    def add_times(batch):
        batch.timestamp = h.seed_times(len(batch.seeds))
        return batch

    pipe = seeds.transform(add_times).temporal_sample_neighbor(graph, h.FANOUT, edge_timestamp_attr_name="time")
    return h.time_and_edges(lambda: pipe, edges_of)


def labor(folder):
    graph, seeds = graph_and_seeds(folder)
    pipe = seeds.sample_layer_neighbor(graph, h.FANOUT)
    return h.time_and_edges(lambda: pipe, edges_of)


def gat(folder, kind=dgl.nn.GATConv):
    loader, width = with_features(folder, sampler(folder))
    model = Attention(kind, width)
    step = h.training_step(model, lambda b: F.cross_entropy(model(b.blocks, b.node_features["x"]), b.labels))
    return h.time_and_edges(lambda: loader, edges_of, step)


def gatv2(folder):
    return gat(folder, dgl.nn.GATv2Conv)


def link(folder):
    graph, _ = graph_and_seeds(folder)
    pipe = gb.ItemSampler(gb.ItemSet(torch.stack(h.some_edges(folder), 1), names="seeds"), h.PAIRS, shuffle=True)
    pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, h.FANOUT)
    loader, width = with_features(folder, pipe.transform(partial(gb.exclude_seed_edges, include_reverse_edges=True)))
    model = Model(width)

    def loss(batch):
        positive, negative = batch.compacted_seeds.long().split(h.PAIRS)
        return h.link_loss(model(batch.blocks, batch.node_features["x"]), *positive.T, negative[:, 1])

    return h.time_and_edges(lambda: loader, edges_of, h.training_step(model, loss))


if __name__ == "__main__":
    h.keep_freed_memory()
    h.main(typed, weighted, temporal, labor, gat, gatv2, link)
