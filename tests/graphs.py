"""Small graphs for tests, built with NumPy alone, and the layers' formulas in plain PyTorch."""

import numpy as np
import torch

from graphmill.store import EDGE, NODE, Categories, EdgeSet, Graph, NodeSet, SparseMatrix, Text


def make_graph(src, dst, count, *, ids=None, splits=None, dtype=np.int32, **columns):
    src, dst = np.asarray(src, dtype), np.asarray(dst, np.int64)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(dst, minlength=count))])
    edges = EdgeSet(offsets, src[np.lexsort((src, dst))])
    return Graph({NODE: NodeSet(count, ids, columns, splits or {})}, {EDGE: edges})


def to_sparse(dense):
    rows, columns = np.nonzero(dense)
    offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
    return SparseMatrix(offsets, columns.astype(np.int32), dense[rows, columns], dense.shape[1])


def random_graph(count=60, edges=400, width=21, *, sparse=False, seed=0, dtype=np.int32):
    """Directed, with repeated edges and self-loops; the last few nodes have no edge at all."""
    random = np.random.default_rng(seed)
    features = random.standard_normal((count, width), np.float32)
    if sparse:
        features = to_sparse(features * (random.random(features.shape) < 0.2))
    labels = Categories(random.integers(3, size=count, dtype=np.int32), np.arange(3))
    return make_graph(*random.integers(count - 4, size=(2, edges)), count, feat=features, label=labels, dtype=dtype)


def learnable_graph(count=600, classes=("ant", "bee", "cat"), *, shares=None, several=False, signal=0.6, ids=None):
    """Edges mostly join nodes of one class, whose features are its mean plus noise."""
    random = np.random.default_rng(1)
    codes = random.choice(len(classes), count, p=shares).astype(np.int32)
    src, dst = random.integers(count, size=(2, 30 * count))
    kept = (codes[src] == codes[dst]) & (random.random(len(src)) < 0.7) | (random.random(len(src)) < 0.03)
    means = random.standard_normal((len(classes), 12))
    features = (signal * means[codes] + random.standard_normal((count, 12))).astype(np.float32)
    if several:
        codes = np.stack([codes == 0, codes >= 1, codes != 1], 1).astype(np.int8)
        codes[::7, 0] = -1
    parts = np.split(random.permutation(count).astype(np.int32), [count // 2, 3 * count // 4])
    splits = dict(zip(("train", "valid", "test"), map(np.sort, parts), strict=True))
    labels = Categories(codes, Text.of(classes))
    return make_graph(src[kept], dst[kept], count, ids=ids, splits=splits, feat=features, label=labels)


def dense_features(graph):
    table = graph.columns["feat"]
    if not isinstance(table, SparseMatrix):
        return torch.tensor(table)
    dense = np.zeros(table.shape, np.float32)
    dense[np.repeat(np.arange(len(table)), np.diff(table.offsets)), table.indices] = table.values
    return torch.from_numpy(dense)


def whole_graph_layer(layer, graph, x):
    """A SAGEConv or GCNConv over all neighbours, with a dense adjacency matrix."""
    count, edges = graph.num_nodes, graph.edges
    counts = np.zeros((count, count))
    np.add.at(counts, (np.repeat(np.arange(count), np.diff(edges.offsets)), edges.sources), 1)
    adjacency = torch.from_numpy(counts).to(x)
    degree = adjacency.sum(1, keepdim=True)
    if layer.weight_self is None:
        out = (adjacency + torch.eye(count)) / ((degree + 1) * (degree + 1).T).sqrt() @ x @ layer.weight
    else:
        out = x @ layer.weight_self + adjacency / degree.clamp(min=1) @ x @ layer.weight
    out = out if layer.bias is None else out + layer.bias
    return out.relu() if layer.activation else out


def whole_graph_model(model, graph):
    """Each layer's output."""
    outputs = [model.scaler(dense_features(graph))]
    for layer in model.layers:
        outputs.append(whole_graph_layer(layer, graph, outputs[-1]))
    return outputs[1:]
