"""A barrier for processes that know nothing of each other but a file."""

import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphmill.support.errors import InputError, RankFailed

if sys.platform != "win32":
    import fcntl

MAX_WORKERS = 1024

_STATE = struct.Struct("<qq")  # how many meetings have ended, and how many workers the next one is for
_SHORTEST_NAP, _LONGEST_NAP = 2e-5, 1e-2


class Barrier:
    """A worker that waits holds a lock on one byte of the file: its slot. The system frees the slot of one that is
    killed, which a counter would go on counting. Byte 0 guards the state, and each generation has a range of slots."""

    def __init__(self, path: Path, shown_as: str) -> None:
        self._file, self._shown_as = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), shown_as
        self._one_thread = threading.Lock()  # These locks belong to the process, so its threads take turns.
        weakref.finalize(self, os.close, self._file)

    def wait(self, workers: int, timeout: float) -> int:
        """This worker's slot: each gets another, from 0 to `workers` - 1."""
        deadline = time.monotonic() + timeout
        with self._one_thread:
            with self._guard():
                generation, expected = self._state()
                free = self._free_slots(generation, max(workers, expected))
                if expected != workers and len(free) < max(workers, expected):
                    raise InputError(
                        f"{self._shown_as}: others wait there for {expected} workers, and this one for {workers}. "
                        "Give all the same number, or give each group a name= of its own."
                    )
                slot = free[0]
                if workers == 1 or len(free) == 1:
                    os.pwrite(self._file, _STATE.pack(generation + 1, 0), 0)
                    return slot
                os.pwrite(self._file, _STATE.pack(generation, workers), 0)
                fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _byte(generation, slot))
            try:
                self._await_end(generation, workers, slot, deadline, timeout)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(generation, slot))
            return slot

    def _await_end(self, generation: int, workers: int, slot: int, deadline: float, timeout: float) -> None:
        nap = _SHORTEST_NAP
        while self._state()[0] == generation and time.monotonic() < deadline:
            time.sleep(nap)
            nap = min(1.1 * nap, _LONGEST_NAP)
        with self._guard():  # So that the last cannot count on this worker just as it gives up.
            if self._state()[0] == generation:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(generation, slot))
                present = 1 + workers - len(self._free_slots(generation, workers))
                raise RankFailed(
                    f"{self._shown_as}: only {present} of {workers} workers came within {timeout:g} s. "
                    "See whether the others are running, or give a longer timeout=."
                )

    def _state(self) -> tuple[int, int]:
        generation, workers = _STATE.unpack(os.pread(self._file, _STATE.size, 0).ljust(_STATE.size, b"\0"))
        return generation, workers

    def _free_slots(self, generation: int, slots: int) -> list[int]:
        free = []
        for slot in range(slots):
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte(generation, slot))
            except (BlockingIOError, PermissionError):
                continue
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(generation, slot))
            free.append(slot)
        return free

    @contextmanager
    def _guard(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, 0)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 0)


def _byte(generation: int, slot: int) -> int:
    return 1 + generation * MAX_WORKERS + slot
