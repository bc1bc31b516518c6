"""graphmill's side of benchmarks/gnn_cpu.py, through its public API and an ordinary PyTorch loop."""

import os
from unittest import mock

import harness as h
import numpy as np
import torch
import torch.nn.functional as F

import graphmill as gm

PRECISION = os.environ.get("BENCHMARK_PRECISION")  # None for the default


def pipeline(graph):
    return gm.batches(graph.splits["train"], h.BATCH, shuffle=True).sample_neighbors(graph, h.FANOUT)


def open_and_read(folder):
    """The peers have loaded their arrays before the clock starts, so ours are paged in before it too."""
    graph = gm.open(folder / "store")
    graph.edges.sources.max(), graph.columns["feat"].max()
    return graph


def sample(folder):
    """With the outermost hop relabelled, as the peers' is, although training never asks for that."""
    batches, sizes = pipeline(gm.open(folder / "store")), []
    ms = h.median_ms(lambda: batches, lambda b: sizes.append([(x.num_src, x.num_dst, x.num_edges) for x in b.blocks]))
    _, rows, edges = np.mean(sizes, 0).T
    return {"ms": ms, "edges": edges.sum(), "rows": rows.tolist()}


def train(folder):
    graph = open_and_read(folder)
    model = gm.nn.GraphSAGE(graph.columns["feat"].shape[1], h.HIDDEN, h.CLASSES, dropout=h.DROPOUT, precision=PRECISION)
    step = h.training_step(model, lambda batch: F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"]))
    batches = pipeline(graph).fetch("feat", "label")
    return {"ms": h.median_ms(lambda: batches, step)}


def quality(folder):
    graph = gm.open(folder / "store")
    model = gm.nn.GraphSAGE(
        graph.columns["feat"].shape[1], h.HIDDEN, h.CLASSES, layers=len(h.FANOUT), dropout=h.DROPOUT
    )
    batches = pipeline(graph).fetch("feat", "label")
    validation = (
        gm.batches(np.load(folder / "some_valid.npy"), h.BATCH).sample_neighbors(graph, h.FANOUT).fetch("feat", "label")
    )
    return h.time_to_quality(
        model, lambda: batches, lambda: validation, lambda b: (model(b.blocks, b["feat"]), b["label"])
    )


def warm_up(model, small, memory):
    """Load the kernels, those too that only a graph of this size uses."""
    with mock.patch("graphmill.inference.layerwise._ORDER_FROM_BYTES", 0):
        gm.infer(model, small, memory=memory and "16M")


def infer(folder, memory=None):
    graph = open_and_read(folder)
    features = graph.columns["feat"].shape[1]
    model = gm.nn.GraphSAGE(features, h.HIDDEN, h.CLASSES, precision=PRECISION)
    for layer, (own, neighbor, bias) in zip(model.layers, h.shared_weights(features), strict=True):
        layer.load_state_dict({"weight_self": own.T, "weight": neighbor.T, "bias": bias})
    warm_up(model, gm.open(folder.parent / "warm-up/store"), memory)
    return h.inference_result(*h.timed(lambda: gm.infer(model, graph, memory=memory)))


def infer_in_1g(folder):
    return infer(folder, "1G")


def build(folder):
    src, dst, offsets = h.arrays(folder, "shuffled_src", "shuffled_dst", "indptr")
    gm.from_arrays(src[:1000], dst[:1000], num_nodes=len(offsets) - 1)  # Loads the compiled kernels.
    seconds, graph = h.timed(lambda: gm.from_arrays(src, dst, num_nodes=len(offsets) - 1))
    assert torch.equal(torch.tensor(graph.edges.offsets), offsets)
    return {"seconds": seconds}


if __name__ == "__main__":
    h.main(sample, train, infer, infer_in_1g, build, quality)
