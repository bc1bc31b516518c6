"""Calls of one rank to functions of the others, at any time and from any thread.

Graph features follow paths whose length the data decides, so the ranks cannot keep in step as collectives must. A
thread on each rank does: in every round it sends the calls that are waiting, and answers those that came.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from graphmill.runtime.ranks.collectives import Array, Ranks
from graphmill.support.errors import InputError

Function: TypeAlias = Callable[[Any, Array], Sequence[Array]]  # from an argument of JSON's types, and rows

_LEAST_PAUSE, _MOST_PAUSE = 2e-4, 0.05  # Seconds between rounds without a call. They grow while all is quiet.
_LEAVE_SECONDS = 2
_ALIGNMENT = 16


class _Call(NamedTuple):
    function: int
    argument: Any
    rows: Mapping[int, Array]  # by the rank that is asked
    answers: Future[dict[int, list[Array]]]


class CallService:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._functions, self._waiting = ranks.channel(), list[Function](), list[_Call]()
        self._news, self._done, self._failed = threading.Condition(), False, False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="graphmill-calls", daemon=True)

    def offer(self, function: Function) -> int:
        """The number by which it is called. All ranks offer theirs in the same order, and meet before they call one."""
        self._functions.append(function)
        return len(self._functions) - 1

    def call(self, function: int, argument: Any, rows: Mapping[int, Array]) -> dict[int, list[Array]]:
        """What each of those ranks answers for its rows."""
        rank, answers = self._ranks.rank, Future[dict[int, list[Array]]]()
        if others := {peer: some for peer, some in rows.items() if peer != rank}:
            with self._news:
                if self._error:
                    raise self._error
                self._waiting.append(_Call(function, argument, others, answers))
                self._news.notify()
        own = {rank: list(self._functions[function](argument, rows[rank]))} if rank in rows else {}
        return own | answers.result() if others else own

    def _run(self) -> None:
        pause, calls = _MOST_PAUSE, list[_Call]()
        try:
            while True:
                with self._news:
                    self._news.wait_for(lambda: self._waiting or self._failed, pause)
                    if self._failed:
                        raise InterruptedError("the job has ended")
                    calls, self._waiting = self._waiting, []
                any_calls, all_done = self._round(calls)
                if all_done:
                    return
                pause = _LEAST_PAUSE if any_calls else min(1.2 * pause, _MOST_PAUSE)
        except BaseException as error:
            with self._news:
                self._error = error
                for call in (*calls, *self._waiting):
                    if not call.answers.done():
                        call.answers.set_exception(error)

    def _round(self, calls: list[_Call]) -> tuple[bool, bool]:
        """Whether any rank had a call, and whether all are done."""
        ranks, ones = self._ranks, np.ones(self._ranks.size, np.int64)
        theirs = [[call for call in calls if peer in call.rows] for peer in range(ranks.size)]
        sent = [
            _packed([([call.function, call.argument], [call.rows[peer]]) for call in own])
            for peer, own in enumerate(theirs)
        ]
        state = np.stack([[*map(len, sent)], len(calls) * ones, self._done * ones], 1)
        sizes, counts, done = ranks.swap(state).T
        if not counts.any():
            return False, bool(done.all())
        asked = self._exchange(sent, sizes)
        came = self._exchange(
            [_packed([self._answer(note[0], note[1], rows) for note, (rows,) in own]) for own in asked], None
        )
        found: dict[int, dict[int, tuple[Any, list[Array]]]] = {id(call): {} for call in calls}
        for peer, (own, answers) in enumerate(zip(theirs, came, strict=True)):
            for call, answer in zip(own, answers, strict=True):
                found[id(call)][peer] = answer
        for call in calls:
            if faults := [fault for fault, _ in found[id(call)].values() if fault]:
                call.answers.set_exception(InputError(faults[0]))
            else:
                call.answers.set_result({peer: arrays for peer, (_, arrays) in found[id(call)].items()})
        return True, False

    def _answer(self, function: int, argument: Any, rows: Array) -> tuple[str | None, Sequence[Array]]:
        try:
            return None, self._functions[function](argument, rows)
        except InputError as error:
            return str(error), []

    def _exchange(self, messages: list[bytes], sizes: Array | None) -> list[list[tuple[Any, list[Array]]]]:
        came, sizes = self._ranks.all_to_all(np.frombuffer(b"".join(messages), np.uint8), [*map(len, messages)], sizes)
        return [_unpacked(message) for message in np.split(came, np.cumsum(sizes)[:-1])]

    def _leave(self, failed: bool) -> None:
        with self._news:
            self._done, self._failed = True, failed
            self._news.notify()
        self._thread.join(_LEAVE_SECONDS if failed else None)
        if self._error and not failed:
            raise self._error


@contextmanager
def serving(ranks: Ranks) -> Iterator[None]:
    """Inside the block the ranks have a `service`. It answers until the last of them has left."""
    if ranks.size == 1:
        yield
        return
    service = ranks.service = CallService(ranks)
    service._thread.start()
    try:
        yield
        ranks.barrier()  # It names a rank that fails meanwhile.
    except BaseException:
        service._leave(failed=True)
        raise
    finally:
        ranks.service = None
    service._leave(failed=False)


def _packed(items: Sequence[tuple[Any, Sequence[Array]]]) -> bytes:
    """Notes of JSON's types, each with some arrays."""
    if not items:
        return b""
    head = msgspec.json.encode([(note, [(one.dtype.str, one.shape) for one in arrays]) for note, arrays in items])
    parts = [len(head).to_bytes(_ALIGNMENT, "little"), head, *(one.tobytes() for _, arrays in items for one in arrays)]
    return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))


def _unpacked(message: Array) -> list[tuple[Any, list[Array]]]:
    if not len(message):
        return []
    at = _ALIGNMENT + int.from_bytes(message[:_ALIGNMENT].tobytes(), "little")
    items = []
    for note, layouts in msgspec.json.decode(message[_ALIGNMENT:at].data):
        items.append((note, arrays := list[Array]()))
        for dtype, shape in layouts:
            at += -at % _ALIGNMENT
            arrays.append(np.frombuffer(message, dtype, int(np.prod(shape)), at).reshape(shape))
            at += arrays[-1].nbytes
    return items
