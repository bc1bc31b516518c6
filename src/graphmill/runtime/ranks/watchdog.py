"""Finding out which rank a failed collective was waiting for.

A transport says only that a socket closed or that time ran out, and often of a rank that was itself merely waiting.
So each rank has a thread that listens for an alarm, and answers it with what its process is doing. A rank that gives no
answer is dead or frozen; one that answers, but is neither in a collective nor past the one that failed, is stalled.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import msgspec
from msgspec import Struct

from graphmill.runtime.ranks.key_value import UNREACHABLE, KeyValueStore
from graphmill.runtime.ranks.rendezvous import Membership, name_ranks
from graphmill.support.errors import InputError, RankFailed

POLL_SECONDS = 0.2
_ANSWER_SECONDS = 3  # A rank that has not answered an alarm by then counts as dead.
_LEAVE_SECONDS = 5  # A stalled rank is asked to leave the job, and its process is ended this much later.
_RESUME = "Any checkpoint stands; go on from it with --resume."


class _Alarm(Struct):
    channel: int
    call: int  # the number of the collective that failed
    error: str


class _Status(Struct):
    calls: list[int]  # collectives begun, for each channel
    waiting: bool
    cause: str = ""  # why the rank left, if it did so of itself
    bad_input: bool = False


class RankFailure(Struct):
    message: str
    silent: list[int] = []
    stalled: list[int] = []
    bad_input: bool = False

    def error(self) -> Exception:
        return InputError(self.message) if self.bad_input else RankFailed(self.message)


class Watchdog:
    def __init__(
        self, kv: KeyValueStore, membership: Membership, rank: int, timeout: float, ended: Callable[[], dict[int, str]]
    ) -> None:
        self.kv, self.membership, self.rank, self.timeout, self.ended = kv, membership, rank, timeout, ended
        self.calls: list[int] = []  # Each channel is used by one thread at a time, so these need no lock.
        self.waiting: list[bool] = []
        self.failure: RankFailure | None = None
        self._alarm: _Alarm | None = None
        self._left: tuple[str, bool] = "", False
        self._wake, self._answered, self._diagnosed, self._done = (threading.Event() for _ in range(4))
        # Only this thread touches the key-value store, which may itself hang.
        self._thread = threading.Thread(target=self._run, name="graphmill-watch", daemon=True)

    def new_channel(self) -> int:
        self.calls.append(0)
        self.waiting.append(False)
        return len(self.calls) - 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGURG")
        previous = signal.signal(signal.SIGURG, self._interrupt) if in_main else None  # Ignored by default.
        self._thread.start()
        try:
            yield
        finally:
            self._done.set()
            self._wake.set()
            self._thread.join(1)
            if in_main:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def fail(self, channel: int, error: BaseException | None) -> NoReturn:
        """A collective failed: raise the error that names the rank behind it."""
        self._raise_alarm(_Alarm(channel, self.calls[channel], str(error).partition("\n")[0][:300]))
        if not self._diagnosed.wait(2 * _ANSWER_SECONDS):
            self.failure = self._store_lost()
            self._diagnosed.set()
        assert self.failure
        raise self.failure.error() from None

    def leave(self, error: BaseException) -> None:
        """This rank ends on an error of its own, of which the others should hear."""
        if self._alarm or self.failure:
            return
        if isinstance(error, InputError):
            self._left = f": {error}", True
        elif isinstance(error, KeyboardInterrupt):
            self._left = f" was stopped by a signal. {_RESUME}", False
        else:
            self._left = f" failed with {type(error).__name__}: {str(error)[:500]}. {_RESUME}", False
        self._raise_alarm(_Alarm(0, 0, ""))
        self._answered.wait(_ANSWER_SECONDS)

    def _raise_alarm(self, alarm: _Alarm) -> None:
        self._alarm = self._alarm or alarm
        self._wake.set()

    def _run(self) -> None:
        try:
            alarm = self._await_alarm()
            failure = alarm and self._collect_statuses(alarm)
        except UNREACHABLE:
            # The collectives do not need the key-value store, so its loss matters only once one of them fails.
            self._answered.set()
            self._wake.wait()
            failure = self._store_lost()
        if failure:
            self.failure = failure
            self._diagnosed.set()
            if self.rank in failure.stalled:
                self._end_stall(failure)

    def _await_alarm(self) -> _Alarm | None:
        key = f"{self.membership.token}.alarm"
        while not self._done.is_set():
            if posted := self.kv.get(key):
                return msgspec.convert(posted, _Alarm)
            if self._alarm:
                self.kv.set(key, self._alarm)
                return self._alarm
            self._wake.wait(POLL_SECONDS)
        return None

    def _collect_statuses(self, alarm: _Alarm) -> RankFailure | None:
        token, size = self.membership.token, len(self.membership.members)
        answers = {self.rank: _Status(list(self.calls), any(self.waiting) or bool(self._alarm), *self._left)}
        self.kv.set(f"{token}.answer.{self.rank}", answers[self.rank])
        self._answered.set()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._done.is_set():
            ended, late = self.ended(), time.monotonic() > deadline  # Before reading: a rank answers, then ends.
            for rank in set(range(size)) - answers.keys():
                if posted := self.kv.get(f"{token}.answer.{rank}"):
                    answers[rank] = msgspec.convert(posted, _Status)
            if late or len(answers.keys() | ended.keys()) == size or any(answer.cause for answer in answers.values()):
                return self._diagnose(alarm, answers, ended)
            time.sleep(0.02)
        return None

    def _diagnose(self, alarm: _Alarm, answers: dict[int, _Status], ended: dict[int, str]) -> RankFailure:
        members = self.membership.members
        for rank, answer in sorted(answers.items()):
            if answer.cause:
                return RankFailure(name_ranks([rank], members) + answer.cause, bad_input=answer.bad_input)
        if silent := [rank for rank in range(len(members)) if rank not in answers]:
            known = [f"rank {rank} {ended[rank]}" for rank in silent if rank in ended]
            how = "; ".join(known) or f"{name_ranks(silent, members)} stopped answering: dead, frozen or cut off"
            return RankFailure(f"{how}. {_RESUME}", silent=silent)
        busy = [rank for rank, answer in sorted(answers.items()) if not answer.waiting]
        behind = [rank for rank in busy if sum(answers[rank].calls[alarm.channel : alarm.channel + 1]) < alarm.call]
        if stalled := behind or busy:
            return RankFailure(
                f"{name_ranks(stalled, members)} stalled, and kept the others waiting for {self.timeout:g} seconds. "
                f"{_RESUME} If it was only slow, raise --rank-timeout.",
                stalled=stalled,
            )
        return RankFailure(
            f"every rank answers, but they cannot reach each other: {alarm.error}. Check the network between the "
            f"machines, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. {_RESUME}"
        )

    def _store_lost(self) -> RankFailure:
        if self.rank == 0:
            return RankFailure(
                f"rank 0 lost the other ranks, and the launcher's store through which they meet. {_RESUME}"
            )
        first = name_ranks([0], self.membership.members)
        return RankFailure(
            f"{first} stopped answering, with the launcher's store on its machine. {_RESUME}", silent=[0]
        )

    def _end_stall(self, failure: RankFailure) -> None:
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if not self._done.wait(_LEAVE_SECONDS):  # It is stuck where Python cannot raise an error.
            with suppress(OSError, ValueError):
                print(f"error: {failure.message}", file=sys.stderr, flush=True)
            os._exit(1)

    def _interrupt(self, *_: object) -> None:
        if self.failure and self.rank in self.failure.stalled and not self._done.is_set():
            raise self.failure.error()
