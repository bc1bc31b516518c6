"""The threads that compute answers, behind a queue of bounded length and bounded wait."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from graphmill.serve import limits
from graphmill.serve.limits import Refused
from graphmill.support.threads import thread_count

BUSY = "the server is overloaded. Try again in a second."

T = TypeVar("T")


class Workers:
    """Only the event loop calls this."""

    def __init__(self, max_queue: int) -> None:
        count = max(2, thread_count())  # With one, a long search would hold up every new node.
        self._pool, self.room, self.pending = ThreadPoolExecutor(count, "graphmill-answer"), count + max_queue, 0

    @contextmanager
    def seat(self) -> Iterator[None]:
        if self.pending >= self.room:
            raise Refused(BUSY, 503)
        self.pending += 1
        try:
            yield
        finally:
            self.pending -= 1

    async def run(self, work: Callable[[], T]) -> T:
        """For the holder of a seat."""
        deadline = time.monotonic() + limits.WAIT_SECONDS

        def unless_late() -> T:
            if time.monotonic() > deadline:  # Its client has probably given up.
                raise Refused(BUSY, 503)
            return work()

        return await asyncio.get_running_loop().run_in_executor(self._pool, unless_late)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class TimeBudget:
    """A token bucket of seconds, for optional work that is done one piece at a time. Only the event loop calls this."""

    def __init__(self, share: float, burst: float) -> None:
        self._share, self._burst, self._left, self._since, self._taken = share, burst, burst, time.monotonic(), False

    @contextmanager
    def turn(self) -> Iterator[None]:
        now = time.monotonic()
        self._left, self._since = min(self._burst, self._left + self._share * (now - self._since)), now
        if self._taken or self._left <= 0:
            raise Refused(BUSY, 503)
        self._taken = True
        try:
            yield
        finally:
            self._taken, self._left = False, self._left - (time.monotonic() - now)
