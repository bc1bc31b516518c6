"""Each node's links of one type, in the order in which it made them."""

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.times import id_hashes
from graphmill.store import Graph


def histories(graph: Graph, name: str, pairs: EdgePairs | None = None, turned: bool = False) -> tuple[Csr, Array]:
    """A row of targets for each source of the edge type, the latest last; and where its entries are among `pairs`.

    Those are by default all of the type's. If `turned`, each target has a row of sources. Ids decide the order of
    equal times, so that neither the nodes' numbers nor a file's order does.
    """
    edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name) if pairs is None else pairs
    owners, others = (graph.node_sets[kind] for kind in (edges.source_type, edges.target_type))
    if turned:
        owners, others, pairs = others, owners, pairs.turned()
    ties = scramble(id_hashes(owners)[pairs.sources] << 32 | id_hashes(others)[pairs.targets], 0)
    if pairs.times is None:
        order = np.argsort(pairs.sources.astype(np.int64) << 32 | ties)
    else:
        order = np.lexsort((ties, pairs.times, pairs.sources))
    return Csr(
        offsets_of(np.bincount(pairs.sources, minlength=owners.count)), pairs.targets[order].astype(np.int32)
    ), order


def offsets_of(sizes: Array) -> Array:
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def spans(starts: Array, stops: Array) -> tuple[Array, Array]:
    """The numbers of all these ranges, one range after another, and the offsets of the ranges among them."""
    offsets = offsets_of(stops - starts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts), offsets
