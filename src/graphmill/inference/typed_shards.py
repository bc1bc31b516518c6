"""Exact inference for a stack of typed layers on a divided graph.

Each rank computes and keeps every layer's rows for its own nodes. It takes a range of them at a time, and fetches the
rows that their edges read.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from graphmill.inference.base import Engine
from graphmill.inference.typed import bytes_before, range_hop, typed_layers
from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import TypedStack, evaluating
from graphmill.layers.typed import TypedLayer
from graphmill.sampling import Block
from graphmill.sampling.checks import check_offsets
from graphmill.sampling.rows import Table
from graphmill.sources.partition import InputRequest
from graphmill.sources.sharding import by_node
from graphmill.sources.store import features_of

_PIECE_BYTES, _LEAST_PIECE_BYTES = 1 << 30, 1 << 20  # as if each edge read a row of its own


@dataclass(eq=False)
class ShardedTypedEngine(Engine):
    model: TypedStack

    def tables(self) -> dict[str, Array]:
        graph = self.source.graph
        for edges in graph.edge_sets.values():
            check_offsets(graph, edges)
        tables = {kind: table for kind in graph.node_sets if (table := features_of(graph, kind)) is not None}
        outputs: dict[str, Array] = {}
        with evaluating(self.model):
            for layer in typed_layers(self.model):
                inputs = dict[str, Table](outputs or tables)
                outputs = {kind: self._own_rows(layer, inputs, kind) for kind in graph.node_sets}
        buffers.release_idle()
        return {kind: by_node(graph, kind, rows) for kind, rows in outputs.items()}

    def _own_rows(self, layer: TypedLayer, tables: dict[str, Table], kind: str) -> Array:
        source, graph, ranks = self.source, self.source.graph, self.source.ranks
        into = [name for name, (_, target) in layer.edge_types.items() if target == kind and name in graph.edge_sets]
        read = dict.fromkeys([kind, *(layer.edge_types[name][0] for name in into)])
        spent, memory = bytes_before(layer, graph, kind, into), self.options.memory
        room = min(_PIECE_BYTES, max(_LEAST_PIECE_BYTES, memory // ranks.local_size)) if memory else _PIECE_BYTES
        pieces = int(ranks.all_gather_equal(np.array([spent[-1] // room + 1])).max())
        out = np.empty((len(spent) - 1, layer.out_features), np.float32)
        for start, stop in pairwise(spent.searchsorted(spent[-1] * np.arange(pieces + 1) // pieces).tolist()):
            hop = range_hop(graph, kind, into, start, stop)
            x = {name: InputRequest.of(source, name, hop.sources(name)).features(graph, tables[name]) for name in read}
            out[start:stop] = layer(Block(hop), x)[kind].numpy()
        return out
