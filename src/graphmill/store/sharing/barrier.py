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
    """A worker that waits holds a lock on one byte of the file: its seat. The system frees the seat of one that is
    killed, which a counter would go on counting. Byte 0 guards the state, and each meeting has a range of seats."""

    def __init__(self, path: Path, shown_as: str) -> None:
        self._file, self._shown_as = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), shown_as
        self._one_thread = threading.Lock()  # These locks belong to the process, so its threads take turns.
        weakref.finalize(self, os.close, self._file)

    def wait(self, workers: int, timeout: float) -> int:
        """This worker's seat: each gets another, from 0 to `workers` - 1."""
        deadline = time.monotonic() + timeout
        with self._one_thread:
            with self._guard():
                meeting, expected = self._state()
                free = self._free_seats(meeting, max(workers, expected))
                if expected != workers and len(free) < max(workers, expected):
                    raise InputError(
                        f"{self._shown_as}: others wait there for {expected} workers, and this one for {workers}. "
                        "Give all the same number, or give each group a name= of its own."
                    )
                seat = free[0]
                if workers == 1 or len(free) == 1:
                    os.pwrite(self._file, _STATE.pack(meeting + 1, 0), 0)
                    return seat
                os.pwrite(self._file, _STATE.pack(meeting, workers), 0)
                fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _byte(meeting, seat))
            try:
                self._await_end(meeting, workers, seat, deadline, timeout)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(meeting, seat))
            return seat

    def _await_end(self, meeting: int, workers: int, seat: int, deadline: float, timeout: float) -> None:
        nap = _SHORTEST_NAP
        while self._state()[0] == meeting and time.monotonic() < deadline:
            time.sleep(nap)
            nap = min(1.1 * nap, _LONGEST_NAP)
        with self._guard():  # So that the last cannot count on this worker just as it gives up.
            if self._state()[0] == meeting:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(meeting, seat))
                present = 1 + workers - len(self._free_seats(meeting, workers))
                raise RankFailed(
                    f"{self._shown_as}: only {present} of {workers} workers came within {timeout:g} s. "
                    "See whether the others are running, or give a longer timeout=."
                )

    def _state(self) -> tuple[int, int]:
        meeting, workers = _STATE.unpack(os.pread(self._file, _STATE.size, 0).ljust(_STATE.size, b"\0"))
        return meeting, workers

    def _free_seats(self, meeting: int, seats: int) -> list[int]:
        free = []
        for seat in range(seats):
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte(meeting, seat))
            except (BlockingIOError, PermissionError):
                continue
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(meeting, seat))
            free.append(seat)
        return free

    @contextmanager
    def _guard(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, 0)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 0)


def _byte(meeting: int, seat: int) -> int:
    return 1 + meeting * MAX_WORKERS + seat
