"""Many small all-to-all messages in one exchange, since each exchange has a latency of its own."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.runtime.ranks.collectives import Array, Ranks

_ALIGNMENT = 8


class Message(NamedTuple):
    """Rows in the order of their ranks: those that they go to, or those that they came from."""

    rows: Array
    peers: Array  # each row's rank, ascending
    senders: Array | None = None  # The same of the rows that will come. If every rank knows it, that saves an exchange.


# It yields what it sends and is given what came, message for message. Every rank yields the same kinds in turn.
Exchanges = Generator[list[Message], list[Message], Any]


def run_coalesced(ranks: Ranks, coroutines: Sequence[Exchanges]) -> list[Any]:
    """Take the coroutines to their ends side by side, a turn in each exchange, and return what they return."""
    results: list[Any] = [None] * len(coroutines)
    received: dict[int, Any] = dict.fromkeys(range(len(coroutines)))
    while received:
        sent = {}
        for at, messages in received.items():
            try:
                sent[at] = coroutines[at].send(messages)
            except StopIteration as end:
                results[at] = end.value
        arrived = iter(all_to_all_coalesced(ranks, [message for messages in sent.values() for message in messages]))
        received = {at: list(islice(arrived, len(messages))) for at, messages in sent.items()}
    return results


def all_to_all_coalesced(ranks: Ranks, messages: Sequence[Message]) -> list[Message]:
    """An all-to-all exchange of each message. What a rank sends itself does not pass through the transport."""
    if not messages:
        return []
    sent = np.stack([np.bincount(message.peers, minlength=ranks.size) for message in messages], 1)
    senders = [np.bincount(one.senders, minlength=ranks.size) for one in messages if one.senders is not None]
    known = np.stack(senders, 1) if len(senders) == len(messages) else None
    received, coming = all_to_all_counted(ranks, [message.rows for message in messages], sent, known)
    return [
        Message(rows, np.arange(ranks.size).repeat(counts)) for rows, counts in zip(received, coming.T, strict=True)
    ]


def all_to_all_counted(
    ranks: Ranks, arrays: Sequence[Array], sent: Array, coming: Array | None = None
) -> tuple[list[Array], Array]:
    """The same, given how many rows go to each rank, as [ranks, arrays]. Returns what came, and those counts of it."""
    ones = np.ones(ranks.size, np.int64)
    coming = ranks.all_to_all(sent, ones, ones)[0] if coming is None else coming
    row_bytes = np.array([rows.itemsize * math.prod(rows.shape[1:]) for rows in arrays])
    sizes, room = (-(-counts * row_bytes // _ALIGNMENT) * _ALIGNMENT for counts in (sent, coming))
    sizes[ranks.rank] = room[ranks.rank] = 0

    packed, own = buffers.empty((int(sizes.sum()),), np.uint8), []
    for rows, counts, starts in zip(arrays, sent.T.tolist(), _starts(sizes).T.tolist(), strict=True):
        for rank, (count, end, start) in enumerate(zip(counts, accumulate(counts), starts, strict=True)):
            if rank == ranks.rank:
                own.append(rows[end - count : end])
            elif count:
                np.ndarray((count, *rows.shape[1:]), rows.dtype, packed, start)[...] = rows[end - count : end]
    arrived = buffers.empty((int(room.sum()),), np.uint8)
    ranks.all_to_all(packed, sizes.sum(1), room.sum(1), arrived)

    received = []
    for mine, counts, starts in zip(own, coming.T.tolist(), _starts(room).T.tolist(), strict=True):
        pieces = [
            mine if rank == ranks.rank else np.ndarray((count, *mine.shape[1:]), mine.dtype, arrived, start)
            for rank, (count, start) in enumerate(zip(counts, starts, strict=True))
        ]
        received.append(np.concatenate(pieces, out=buffers.empty((sum(counts), *mine.shape[1:]), mine.dtype)))
    return received, coming


def _starts(sizes: Array) -> Array:
    starts: Array = np.cumsum(sizes).reshape(sizes.shape) - sizes
    return starts
