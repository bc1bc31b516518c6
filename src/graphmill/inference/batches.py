"""Any module on any source, a batch at a time. A neighbour is computed again for each batch that reads it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor, nn

from graphmill.inference.base import Engine, chunk_ranges
from graphmill.inference.scratch import collect, place_results
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import evaluating
from graphmill.sampling import Batch
from graphmill.sampling.shards import held_count, is_sharded
from graphmill.sources.base import GraphSource, Stage
from graphmill.sources.sharding import Listing


@dataclass(eq=False)
class BatchEngine(Engine):
    """The batches are sampled as the source says. So it also serves a model of which the sampler is a part."""

    module: nn.Module
    forward: Callable[[Batch], Mapping[str, Tensor]]
    width: int
    stages: Callable[[GraphSource], Iterable[Stage]] | None = None

    def tables(self) -> dict[str, Array]:
        graph, tables = self.source.graph, {}
        on_disk, _ = place_results(self.options.memory, 4 * self.width * graph.num_nodes * self.source.ranks.local_size)
        for kind, nodes in graph.node_sets.items():
            listing, pieces = Listing.of_nodes(graph, kind), (np.arange(*span) for span in chunk_ranges(nodes.count))
            parts = (self._compute(kind, some)[listing.find(some)[0]] for some in pieces)
            own = collect(
                parts, held_count(graph, kind), self.width, on_disk and not is_sharded(graph), self.options.scratch
            )
            tables[kind] = listing.array(own)
        return tables

    def _reader(self, node_type: str) -> Callable[[Array], Array]:
        return partial(self._compute, node_type)

    def _compute(self, kind: str, nodes: Array) -> Array:
        seeds = self.source.seeds(nodes, kind, self.source.sampling.batch_size)
        with evaluating(self.module):
            rows = self.source.map(lambda batch: self.forward(batch)[kind].numpy(), seeds, len(nodes), self.stages)
        return rows.reshape(len(nodes), self.width)
