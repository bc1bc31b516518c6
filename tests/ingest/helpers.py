"""A graph in plain Python terms, to compare with what a test wrote."""

import numpy as np

from graphmill.store import SparseMatrix


def edges_of(graph, *columns):
    ids, edges = graph.ids.tolist(), graph.edges
    targets = np.repeat(np.arange(graph.num_nodes), np.diff(edges.offsets))
    ends = [ids[node] for node in edges.sources], [ids[node] for node in targets]
    return sorted(zip(*ends, *(edges.columns[name].tolist() for name in columns), strict=True))


def features_of(graph):
    features = graph.columns["feat"]
    if not isinstance(features, SparseMatrix):
        assert features.dtype == np.float32
        assert features.flags.c_contiguous
        return features
    rows = np.repeat(np.arange(len(features)), np.diff(features.offsets))
    assert (np.diff(rows * features.width + features.indices) > 0).all()
    dense = np.zeros(features.shape, np.float32)
    dense[rows, features.indices] = features.values
    return dense


def labels_of(graph):
    labels = graph.columns["label"]
    names = labels.names.tolist()
    return [names[code] if code >= 0 else None for code in labels.codes]


def splits_of(graph):
    return {name: nodes.tolist() for name, nodes in graph.splits.items()}


def triples_of(graph, split="train", *columns):
    """Training triples sorted, held-out ones in their order."""
    ids, edges = graph.ids.tolist(), graph.edges
    if split == "train":
        targets = np.repeat(np.arange(graph.num_nodes), np.diff(edges.offsets))
    else:
        edges = edges.held_out[split]
        targets = edges.targets
    names = edges.columns["relation"].names.tolist()
    relations = [names[code] for code in edges.columns["relation"].codes]
    heads, tails = ([ids[node] for node in end] for end in (edges.sources, targets))
    rows = list(zip(heads, relations, tails, *(edges.columns[name].tolist() for name in columns), strict=True))
    return sorted(rows) if split == "train" else rows


def relations_of(graph):
    return graph.edges.columns["relation"].names.tolist()


def types_of(graph):
    types = graph.columns["type"]
    names = types.names.tolist()
    return {id: names[code] if code >= 0 else None for id, code in zip(graph.ids.tolist(), types.codes, strict=True)}


def tsv(rows, delimiter="\t"):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def typed_edges_of(graph, name, *columns):
    edges = graph.edge_sets[name]
    targets = np.repeat(np.arange(len(edges.offsets) - 1), np.diff(edges.offsets))
    ends = []
    for kind, nodes in ((edges.source_type, edges.sources), (edges.target_type, targets)):
        ids = graph.node_sets[kind].ids
        ends.append(nodes.tolist() if ids is None else [ids.tolist()[node] for node in nodes])
    return sorted(zip(*ends, *(edges.columns[column].tolist() for column in columns), strict=True))
