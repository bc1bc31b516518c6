"""Ctrl-C and SIGTERM, put off until the weights are whole and can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphmill.support.errors import Interrupted


@dataclass
class StopRequest:
    signal: int = 0  # 0 until one arrives


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Note the first signal, for the caller to act on. A second one stops at once."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        # A scheduler signals torchrun and its workers alike, and torchrun passes its own signal on.
        if request.signal and not (number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ):
            raise Interrupted("stopped at once; the last checkpoint stands", number)
        request.signal = number

    with _handled_by(note):
        yield request


@contextmanager
def stopping_at_once(request: StopRequest) -> Iterator[None]:
    """Inside `deferred_stop`, for long work of which nothing need be saved."""

    def interrupt(number: int, _: object) -> None:
        request.signal = number
        raise Interrupted("stopped", number)

    if request.signal:
        interrupt(request.signal, None)
    with _handled_by(interrupt):
        yield


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only it receives signals.
        yield
        return
    previous = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
