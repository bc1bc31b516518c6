"""Small graphs with edge columns and with types, built with NumPy alone."""

import numpy as np

from graphmill.store import EDGE, NODE, Categories, EdgeSet, Graph, NodeSet
from tests.graphs import to_sparse

BUYS, BOUGHT, FOLLOWS, SELLS = "user:buys:item", "item:rev_buys:user", "user:follows:user", "shop:sells:item"


def edge_set(src, dst, targets, types=(NODE, NODE), *, by_source=True, **columns):
    src, dst = np.asarray(src, np.int32), np.asarray(dst, np.int64)
    order = np.lexsort((src, dst)) if by_source else np.argsort(dst, kind="stable")
    offsets = np.concatenate([[0], np.cumsum(np.bincount(dst, minlength=targets))])
    return EdgeSet(offsets, src[order], {name: np.asarray(column)[order] for name, column in columns.items()}, *types)


def with_columns(src, dst, count, *, by_source=True, nodes=None, **columns):
    edges = edge_set(src, dst, count, by_source=by_source, **columns)
    return Graph({NODE: NodeSet(count, columns=nodes or {})}, {EDGE: edges})


def ends_of(edges):
    return edges.sources, np.repeat(np.arange(len(edges.offsets) - 1), np.diff(edges.offsets))


def market(seed=0, *, by_source=True, edges=150):
    """Users with dense features, items with sparse ones, and shops with none. Edges repeat, and times tie."""
    random = np.random.default_rng(seed)
    counts = {"user": 20, "item": 12, "shop": 3}
    sparse = random.standard_normal((12, 40), np.float32) * (random.random((12, 40)) < 0.2)
    label = Categories(random.integers(3, size=20, dtype=np.int32), np.arange(3))
    columns = {
        "user": {"feat": random.standard_normal((20, 7), np.float32), "label": label},
        "item": {"feat": to_sparse(sparse)},
        "shop": {},
    }
    sets = {}
    for name in BUYS, FOLLOWS, SELLS:
        source, _, target = name.split(":")
        src, dst = random.integers(counts[source], size=edges), random.integers(counts[target] - 1, size=edges)
        values = {"time": random.integers(12, size=edges), "weight": random.integers(4, size=edges).astype(np.float32)}
        values = {} if name == SELLS else values
        sets[name] = edge_set(src, dst, counts[target], (source, target), by_source=by_source, **values)
        if name == BUYS:
            sets[BOUGHT] = edge_set(dst, src, counts[source], (target, source), by_source=by_source, **values)
    return Graph({name: NodeSet(count, columns=columns[name]) for name, count in counts.items()}, sets)
