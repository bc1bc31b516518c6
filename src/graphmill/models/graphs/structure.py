"""What a node's place in its graph tells. Messages cannot count cycles, nor see a component's size."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.whole_graphs import GraphUnion, in_pieces

LONGEST_CYCLE, HIGHEST_DEGREE = 12, 6
MAX_CYCLE_WORK = 1 << 22  # A graph's nodes times its edges both ways. Past it, its cycles are not counted.
_SLAB, _PIECE_NODES = 32, 1 << 12  # Walks from so many nodes of each graph are taken at once, and stay in the cache.


def undirected(union: GraphUnion, features: Array) -> tuple[GraphUnion, Array]:
    """With each pair of neighbours once in each direction, and no loops. Its features are the mean of its edges'."""
    sources, targets = union.sources.astype(np.int64), union.targets.astype(np.int64)
    keys = np.concatenate([targets << 32 | sources, sources << 32 | targets])
    order = np.argsort(keys, kind="stable")
    order = order[np.tile(sources != targets, 2)[order]]
    firsts = np.flatnonzero(np.diff(keys := keys[order], prepend=-1))
    pairs = sparse.Csr(np.append(firsts, len(keys)), (order % max(1, len(sources))).astype(np.int32))
    offsets = np.searchsorted(keys[firsts] >> 32, np.arange(union.nodes + 1))
    return GraphUnion(union.starts, offsets, keys[firsts].astype(np.int32)), pooled(pairs, features)


def pooled(matrix: sparse.Csr, rows: Array) -> Array:
    if not rows.size:
        return np.zeros((matrix.rows, rows.shape[1]), np.float32)
    return sparse.multiply(matrix, np.ascontiguousarray(rows))


def structure_names(*, directed: bool, cycles: bool) -> list[str]:
    names = ["degree", *(f"degree = {count}" for count in range(1, HIGHEST_DEGREE + 1)), "loop", "component's size"]
    names += ["in-degree", "out-degree", "strong component's size"] * directed
    return [*names, "share of the graph in reach"] + [f"cycles of {n}" for n in range(3, LONGEST_CYCLE + 1)] * cycles


def structure_of(given: GraphUnion, simple: GraphUnion, *, directed: bool, cycles: bool) -> Array:
    """float32 [nodes, len(structure_names)]. Counts are given as the log of one more. `simple` is `undirected`."""
    degrees, count, reached = np.diff(simple.offsets), given.nodes, _component_sizes(simple)
    loops = np.bincount(given.sources[given.sources == given.targets], minlength=count) > 0
    columns = [np.log1p(degrees), degrees[:, None] == np.arange(1, HIGHEST_DEGREE + 1), loops, np.log1p(reached)]
    if directed:
        ways = np.diff(given.offsets), np.bincount(given.sources, minlength=count), _component_sizes(given)
        columns += map(np.log1p, ways)
    columns.append(reached / np.repeat(given.sizes, given.sizes))
    return np.column_stack([*columns, *([np.log1p(closed_walks(simple))] if cycles else [])]).astype(np.float32)


def cycle_work(sizes: Array, edges: Array) -> Array:
    """For each graph, in additions of each step of `closed_walks`."""
    return np.where(sizes * edges <= MAX_CYCLE_WORK, -(-sizes // _SLAB) * _SLAB * (edges + 4 * sizes), 0)


def closed_walks(simple: GraphUnion) -> Array:
    """[nodes, lengths from 3]: the walks from each node back to it that never turn straight round. A tree has none.

    Their counts between all nodes are W[1] = A, W[2] = A² - D, and W[k] = A W[k - 1] - (D - I) W[k - 2].
    """
    out = np.zeros((simple.nodes, LONGEST_CYCLE - 2), np.float32)
    sizes, edges = simple.sizes, np.diff(simple.offsets[simple.starts])
    for first in range(0, int(sizes[counted := cycle_work(sizes, edges) > 0].max(initial=0)), _SLAB):
        for some in in_pieces(np.flatnonzero(counted & (sizes > first)), sizes, _PIECE_NODES):
            part, nodes, _ = simple.take(some)
            places = np.arange(part.nodes) - np.repeat(part.starts[:-1], part.sizes) - first
            own = np.flatnonzero((places >= 0) & (places < _SLAB))
            matrix = sparse.Csr(part.offsets, part.sources, np.ones(len(part.sources), np.float32))
            degrees, earlier = (
                np.diff(part.offsets).astype(np.float32)[:, None],
                np.zeros((part.nodes, _SLAB), np.float32),
            )
            earlier[own, places[own]] = 1
            latest = sparse.multiply(matrix, earlier)
            for length in range(2, LONGEST_CYCLE + 1):
                earlier *= degrees - np.float32(length > 2)
                latest, earlier = np.subtract(sparse.multiply(matrix, latest), earlier, out=earlier), latest
                if length > 2:
                    out[nodes[own], length - 3] = latest[own, places[own]]
    return out.clip(0)  # Past 2**24 the counts are rounded.


def _component_sizes(union: GraphUnion) -> Array:
    """For each node, how many it reaches that reach it too."""
    if not union.nodes:
        return np.zeros(0)
    matrix = csr_array(
        (np.ones(len(union.sources)), union.sources.copy(), union.offsets.astype(np.int32)), (union.nodes,) * 2
    )
    matrix.sum_duplicates()
    labels = connected_components(matrix, connection="strong")[1]
    return np.asarray(np.bincount(labels)[labels])
