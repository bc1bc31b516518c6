"""A limit on the process's resident memory, under which large feature tables stay on disk.

What a training step needs is not worked out but watched, so any model will do. The first step is served alone, and
what it leaves of the limit goes to the rows of later batches and to a cache of hot rows.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.row_file import RowFile
from graphmill.support.memory import anonymous_pages, resident_memory

MAX_BATCHES = 32  # that one pass through a file serves
_USABLE = 0.93  # Steps differ in size.
_HOT_ROW_BYTES = 8  # its number


class BudgetedFile(RowFile):
    def __init__(
        self, path: Path, values: NDArray[Any], direct: bool, budget: MemoryBudget, degrees: Callable[[], NDArray[Any]]
    ) -> None:
        """`degrees` gives each row's outgoing edges: a node is sampled about as often as it has those."""
        super().__init__(path, values, direct)
        self.budget, self._degrees = budget, degrees
        budget.files.add(self)
        budget.size += self.size

    def hottest(self, size: int) -> NDArray[np.int64]:
        """The rows that are most worth `size` bytes of cache."""
        count = min(self.rows, size // (self.row_bytes + _HOT_ROW_BYTES))
        if count in (0, self.rows):
            return np.arange(count)
        return np.sort(np.argpartition(self._degrees(), -count)[-count:])


class MemoryBudget:
    """Each file has a share of what is spare, by its size."""

    def __init__(self, structure: list[NDArray[Any]], memory: int, cache: int | None) -> None:
        """`structure` is the mapped arrays of the edges."""
        self.memory, self.size = memory, 0
        self.files: weakref.WeakSet[RowFile] = weakref.WeakSet()
        self._structure, self._cache, self._lock = structure, cache, threading.RLock()
        self._planned: weakref.WeakSet[RowFile] = weakref.WeakSet()
        self._lent = self._most_lent = 0  # to batches
        self._others = 0  # the most that all else has been seen to take during a step
        self._peak_before = 0

    def zeros(self, shape: tuple[int, int]) -> NDArray[np.float32]:
        """For a batch's rows. The memory goes back to the system with its last reference."""
        pages = anonymous_pages(4 * shape[0] * shape[1])
        self._lend(pages.nbytes)
        weakref.finalize(pages, self._lend, -pages.nbytes).atexit = False
        return pages.view(np.float32).reshape(shape)

    def before_step(self) -> None:
        if not self._others:  # The edges become resident as they are sampled, so they count from the start.
            arrays = self._structure
            for array in arrays if sum(array.nbytes for array in arrays) < self.memory else ():
                array[:: mmap.PAGESIZE // array.itemsize].sum()
        self._peak_before, self._most_lent = resident_memory().peak, self._lent

    def after_step(self) -> None:
        """A peak that is older than the step only bounds what the step took, and is no use above the limit."""
        resident, hot = resident_memory(), sum(map(_hot_bytes, self.files))
        tells = resident.peak > self._peak_before or (not self._others and resident.peak <= self.memory)
        at_peak = resident.peak - self._most_lent if tells else 0
        self._others = max(1, self._others, resident.now - self._lent - hot, at_peak - hot)

    def room(self, file: BudgetedFile, batch_bytes: int, batch_rows: int) -> int:
        """Bytes for the batches of the next pass through `file`. The first answer also fills its cache."""
        with self._lock:
            if not self._others:
                return 0
            share = max(0, int((_USABLE * self.memory - self._others) * file.size / self.size))
            if file not in self._planned:
                self._planned.add(file)
                file.keep(file.hottest(self._cache_bytes(file, share, batch_bytes, batch_rows)))
            return share - _hot_bytes(file)

    def release(self) -> None:
        """Empty the caches, for work that has better use for the memory. The next batch fills them again."""
        with self._lock:
            for file in self.files:
                file.keep(np.empty(0, np.int64))
            self._planned.clear()

    def _lend(self, size: int) -> None:
        with self._lock:
            self._lent += size
            self._most_lent = max(self._most_lent, self._lent)

    def _cache_bytes(self, file: RowFile, share: int, batch_bytes: int, batch_rows: int) -> int:
        """Reading ahead comes first: a batch more to a pass saves far more than the hot rows that would fit there."""
        spare = max(0, share - batch_bytes)
        if self._cache is not None:
            return min(spare, self._cache * file.size // self.size)
        if spare >= file.size + _HOT_ROW_BYTES * file.rows:
            return spare
        batches = share // max(1, batch_bytes)
        saves_reads = batches >= 8 and not file.reads_through(min(batches, MAX_BATCHES) * batch_rows)
        return max(share - MAX_BATCHES * batch_bytes, share // 8 if saves_reads else 0)


def _hot_bytes(file: RowFile) -> int:
    return len(file.hot) * int(file.row_bytes + _HOT_ROW_BYTES)
