"""Processes that make some arrays together, and then all hold the same ones."""

from __future__ import annotations

import math
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from graphmill.store.sharing.arrays import create_array, open_array
from graphmill.store.sharing.attached import SharedGraph
from graphmill.store.sharing.folders import folder_of, out_of_room, owning, root


@dataclass(frozen=True)
class LocalGroup:
    """By default, one process on its own. Every member makes the same calls in the same order."""

    index: int = 0
    size: int = 1
    wait: Callable[[], object] = lambda: None  # returns once every member has called it
    path: Path | None = None  # where an array is while the members open it

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, what: str) -> NDArray[Any]:
        """Once all have it, the array has no name, so it goes with the last of them however that ends."""
        shared = self.path if self.size > 1 and all(shape) else None
        try:
            if shared and self.index == 0:
                shared.unlink(missing_ok=True)
                create_array(shared, shape, np.dtype(dtype), what)
        finally:
            self.wait()  # After a failure too, so that the others fail at once and for the same reason.
        try:
            array = open_array(shared) if shared else np.zeros(shape, dtype)
        except FileNotFoundError:
            raise out_of_room(np.dtype(dtype).itemsize * math.prod(shape), what) from None
        self.wait()
        if shared and self.index == 0:
            shared.unlink(missing_ok=True)
        return array


def attached_group(graph: SharedGraph, workers: int, name: str) -> LocalGroup:
    """Of the `workers` processes that call this with one name."""
    index = graph.barrier(workers, name=name)
    return LocalGroup(index, workers, lambda: graph.barrier(workers, name=name), graph.workspace / f"team-{name}")


@contextmanager
def machine_group(rank: int, gather: Callable[[NDArray[Any]], NDArray[Any]]) -> Iterator[LocalGroup]:
    """Of those ranks of a job that see the same shared memory. `gather` returns what each rank gave it.

    Arrays are made inside the block, and outlive it.
    """
    everyone = gather(np.array([_machine(), secrets.randbits(62)], np.int64)).tolist()
    members = [other for other, (machine, _) in enumerate(everyone) if machine == everyone[rank][0]]
    name = f"+job-{everyone[members[0]][1]:x}"
    with ExitStack() as stack:
        if len(members) > 1 and members[0] == rank:
            stack.enter_context(owning(name))
        path = folder_of(name) / "array" if len(members) > 1 else None
        yield LocalGroup(members.index(rank), len(members), lambda: gather(np.zeros(1)), path)


def _machine() -> int:
    """The same number in processes that see one folder of shared memory, and in no others."""
    if sys.platform == "win32" or not root().is_dir():
        return secrets.randbits(62)
    facts = [socket.gethostname(), folder_of("").name, root().stat().st_dev, root().stat().st_ino]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return xxhash.xxh3_64_intdigest(repr(facts).encode()) >> 2
