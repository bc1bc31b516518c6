"""A thread's working arrays."""

import math

from graphmill.kernels import buffers
from graphmill.kernels.cpu.embedding.workspace import work_floats
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.simd import LANES


class Scratch:
    """Arrays by name. Each keeps its memory from one chunk to the next, and so stays in cache."""

    def __init__(self) -> None:
        self._memory: dict[str, Array] = {}
        self._latest: dict[str, Array] = {}

    def array(self, name: str, *shape: int) -> Array:
        latest = self._latest.get(name)
        if latest is None or latest.shape != shape:
            size = math.prod(shape)
            if latest is None or len(self._memory[name]) < size:
                self._memory[name] = buffers.fresh((size + size // 4,))
            latest = self._latest[name] = self._memory[name][:size].reshape(shape)
        return latest

    def scores(self, name: str, queries: int, candidates: int) -> Array:
        """Rows are an odd number of vectors, since a stride of a power of two would crowd one set of the cache."""
        return self.array(name, queries, (-(-candidates // LANES) | 1) * LANES)

    def work(self, queries: Array, candidates: int) -> Array:
        """For a measure's kernels."""
        return self.array("work", work_floats(len(queries), candidates, queries.shape[1]))
