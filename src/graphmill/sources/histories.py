"""Each node's links of one type, in the order in which it made them."""

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.sampling.shards import held_count, held_rows
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.times import id_hashes
from graphmill.store import Graph


def histories(graph: Graph, name: str, pairs: EdgePairs | None = None, turned: bool = False) -> tuple[Csr, Array]:
    """A row of targets for each source of the edge type, the latest last; and where its entries are among `pairs`.

    Those are by default all of the type's. If `turned`, each target has a row of sources. Ids decide the order of
    equal times, so that neither the nodes' numbers nor a file's order does. Of a divided graph the rows are those of
    the held nodes, and the pairs are taken `at_sources`.
    """
    edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name) if pairs is None else pairs
    kind, other = (edges.source_type, edges.target_type)[:: -1 if turned else 1]
    owners, others, pairs = (
        graph.node_sets[kind],
        graph.node_sets[other],
        (pairs.turned() if turned else pairs).at_sources(),
    )
    ties = scramble(id_hashes(owners)[pairs.sources] << 32 | id_hashes(others)[pairs.targets], 0)
    if pairs.times is None:
        order = np.argsort(pairs.sources.astype(np.int64) << 32 | ties)
    else:
        order = np.lexsort((ties, pairs.times, pairs.sources))
    sizes = np.bincount(held_rows(graph, kind, pairs.sources), minlength=held_count(graph, kind))
    return Csr(offsets_of(sizes), pairs.targets[order].astype(np.int32)), order


def offsets_of(sizes: Array) -> Array:
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def spans(starts: Array, stops: Array) -> tuple[Array, Array]:
    """The numbers of all these ranges, one range after another, and the offsets of the ranges among them."""
    offsets = offsets_of(stops - starts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts), offsets
