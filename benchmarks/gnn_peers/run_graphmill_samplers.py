"""graphmill's side of benchmarks/sampling_cpu.py. Its times are in no order, as in a store."""

import harness as h
import numpy as np
import torch.nn.functional as F
from run_graphmill import PRECISION, open_and_read

import graphmill as gm
from graphmill.store import EdgeSet, NodeSet


def edges_of(batch):
    return sum(block.num_edges for block in batch.blocks)


def sampling(batches):
    """With the outermost hop relabelled, as the peers' is, although training never asks for that."""

    def relabel(batch):
        for kind in batch.blocks[0].hop.targets:
            batch.blocks[0].hop.sources(kind)

    batches = batches.map(relabel)
    return h.time_and_edges(lambda: batches, edges_of)


def with_method(folder, column=None, **method):
    graph = gm.open(folder / "store")
    graph.edges.sources.max()
    if column:
        graph.edges.columns[column] = np.load(folder / f"{column}s.npy")
    seeds = graph.splits["train"]
    times = h.seed_times(len(seeds)) if column == "time" else None
    return sampling(gm.batches(seeds, h.BATCH, shuffle=True, times=times).sample_neighbors(graph, h.FANOUT, **method))


def typed(folder):
    nodes, edges = {}, {}
    for source, target in h.EDGE_TYPES:
        offsets, sources = (np.load(folder / f"{name}_{source}{target}.npy") for name in ("indptr", "indices"))
        nodes[target] = NodeSet(len(offsets) - 1)
        edges[f"{source}:to:{target}"] = EdgeSet(offsets, sources, {}, source, target)
    seeds = gm.batches(np.load(folder / "train.npy") // 2, h.BATCH, shuffle=True, node_type="a")
    return sampling(seeds.sample_neighbors(gm.Graph(nodes, edges), h.TYPED_FANOUT))


def weighted(folder):
    return with_method(folder, "weight", weight="weight")


def temporal(folder):
    return with_method(folder, "time", temporal="uniform")


def recent(folder):
    return with_method(folder, "time", temporal="recent")


def labor(folder):
    return with_method(folder, labor=True)


def gat(folder, kind=gm.nn.GAT):
    graph = open_and_read(folder)
    model = kind(
        graph.columns["feat"].shape[1],
        h.HIDDEN,
        h.CLASSES,
        dropout=h.DROPOUT,
        heads=h.HEADS,
        self_loops=False,
        precision=PRECISION,
    )
    step = h.training_step(model, lambda batch: F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"]))
    batches = gm.batches(graph.splits["train"], h.BATCH, shuffle=True).sample_neighbors(graph, h.FANOUT)
    batches = batches.fetch("feat", "label")
    return h.time_and_edges(lambda: batches, edges_of, step)


def gatv2(folder):
    return gat(folder, gm.nn.GATv2)


def link(folder):
    graph = open_and_read(folder)
    model = gm.nn.GraphSAGE(graph.columns["feat"].shape[1], h.HIDDEN, h.CLASSES, dropout=h.DROPOUT, precision=PRECISION)
    batches = gm.pair_batches(graph, *h.some_edges(folder), h.PAIRS, shuffle=True).sample_negatives(1)
    batches = batches.sample_neighbors(graph, h.FANOUT).fetch("feat")

    def loss(batch):
        rows = batch.pairs.source_rows, batch.pairs.target_rows, batch.pairs.negative_rows[:, 0]
        return h.link_loss(model(batch.blocks, batch["feat"]), *rows)

    return h.time_and_edges(lambda: batches, edges_of, h.training_step(model, loss))


if __name__ == "__main__":
    h.main(typed, weighted, temporal, recent, labor, gat, gatv2, link)
