"""DGL GraphBolt's side of benchmarks/gnn_cpu.py."""

from functools import cache

import dgl
import dgl.graphbolt as gb
import harness as h
import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.layers = torch.nn.ModuleList([dgl.nn.SAGEConv(*pair, "mean") for pair in h.widths(features)])

    def forward(self, blocks, x):
        for layer, block in zip(self.layers[:-1], blocks, strict=False):
            x = F.dropout(layer(block, x).relu_(), h.DROPOUT, self.training)
        return self.layers[-1](blocks[-1], x)


def sampler(folder, split="train"):
    offsets, sources, seeds, labels = h.arrays(folder, "indptr", "indices", split, "labels")
    graph = gb.fused_csc_sampling_graph(offsets.int(), sources)
    items = gb.ItemSet((seeds.int(), labels[seeds.long()]), names=("seeds", "labels"))
    return gb.ItemSampler(items, h.BATCH, shuffle=True).sample_neighbor(graph, h.FANOUT)


def sample(folder):
    pipe, edges = sampler(folder), []

    def count(batch):
        edges.append(sum(len(part.sampled_csc.indices) for part in batch.sampled_subgraphs))

    return {"ms": h.median_ms(lambda: pipe, count), "edges": sum(edges) / len(edges)}


def train(folder):
    (x,) = h.arrays(folder, "features")
    features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(x)})
    loader = gb.DataLoader(sampler(folder).fetch_feature(features, node_feature_keys=["x"]))
    model = Model(x.shape[1])
    step = h.training_step(model, lambda b: F.cross_entropy(model(b.blocks, b.node_features["x"]), b.labels))
    return {"ms": h.median_ms(lambda: loader, step)}


def quality(folder):
    (x,) = h.arrays(folder, "features")
    features, model = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(x)}), Model(x.shape[1])

    def loader(split="train"):
        return gb.DataLoader(sampler(folder, split).fetch_feature(features, node_feature_keys=["x"]))

    training, validation = loader(), cache(lambda: list(loader("some_valid")))
    return h.time_to_quality(
        model, lambda: training, validation, lambda b: (model(b.blocks, b.node_features["x"]), b.labels)
    )


@torch.no_grad()
def infer(folder):
    """On the whole graph at once, which is several times faster than the batches of DGL's example."""
    offsets, sources, x = h.arrays(folder, "indptr", "indices", "features")
    model = Model(x.shape[1]).eval()
    for layer, (own, neighbor, bias) in zip(model.layers, h.shared_weights(x.shape[1]), strict=True):
        layer.load_state_dict({"fc_self.weight": own, "fc_self.bias": bias, "fc_neigh.weight": neighbor})
    graph = dgl.graph(("csc", (offsets.int(), sources, [])), num_nodes=len(x), idtype=torch.int32)
    return h.inference_result(*h.timed(lambda: model([graph] * 3, x)))


def build(folder):
    src, dst, offsets = h.arrays(folder, "shuffled_src", "shuffled_dst", "indptr")
    seconds, (built, _, _) = h.timed(lambda: dgl.graph((src, dst), num_nodes=len(offsets) - 1).adj_tensors("csc"))
    assert torch.equal(built.long(), offsets)
    return {"seconds": seconds}


if __name__ == "__main__":
    h.keep_freed_memory()
    h.main(sample, train, infer, build, quality)
