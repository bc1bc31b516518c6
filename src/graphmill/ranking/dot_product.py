"""The decoder of links: the dot product of a source's vector and a target's embedding, plus a bias."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import Candidates
from graphmill.ranking.decoder import BuildBlock, even_blocks, slabs
from graphmill.ranking.measures import DOT
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.vectors import QueryVectors
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.store.arrays import gather_mapped


class DotProduct:
    threaded = True

    def __init__(self, sources: Array, targets: Array, bias: float = 0.0) -> None:
        """A row for each node of either type. Read-only ones are taken for mapped files, and do not stay in memory."""
        self._sources, self._targets, self.bias = sources, np.ascontiguousarray(targets, np.float32), bias
        self.candidates = Candidates.of(EmbeddingTable(self._targets), on_disk=not self._targets.flags.writeable)

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        out = np.empty(len(queries), np.float32)
        for slab in slabs(len(queries), self._targets.shape[1]):
            rows = gather_mapped(self._sources, queries[slab]), gather_mapped(self._targets, candidates[slab])
            out[slab] = np.einsum("ij,ij->i", *rows) + self.bias
        return out

    def blocks(self, queries: Array) -> Iterator[tuple[slice, BuildBlock]]:
        return ((span, partial(self._block, queries[span])) for span in even_blocks(0, len(queries)))

    def _block(self, queries: Array, scratch: Scratch) -> QueryVectors:
        return QueryVectors(np.ascontiguousarray(gather_mapped(self._sources, queries), np.float32), DOT)
