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
    coming = ranks.swap(sent) if coming is None else coming
    row_bytes = [rows.itemsize * math.prod(rows.shape[1:]) for rows in arrays]
    outgoing, incoming = (_Packed(counts.tolist(), row_bytes, ranks.rank) for counts in (sent, coming))
    own = []
    for at, (rows, counts) in enumerate(zip(arrays, sent.T.tolist(), strict=True)):
        for rank, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
            if rank == ranks.rank:
                own.append(rows[end - count : end])
            elif count:
                outgoing.rows(rank, at, rows)[...] = rows[end - count : end]
    ranks.start_all_to_all(outgoing.bytes, outgoing.sizes, incoming.sizes, incoming.bytes)()

    received = []
    for at, mine in enumerate(own):
        pieces = [mine if rank == ranks.rank else incoming.rows(rank, at, mine) for rank in range(ranks.size)]
        out = buffers.empty((sum(map(len, pieces)), *mine.shape[1:]), mine.dtype)
        received.append(np.concatenate(pieces, out=out))
    return received, coming


class _Packed:
    """One buffer with the rows of every array for each other rank. `counts` is [ranks, arrays]."""

    def __init__(self, counts: list[list[int]], row_bytes: list[int], own_rank: int) -> None:
        self._counts, self._starts, self.sizes, end = counts, list[list[int]](), list[int](), 0
        for rank, theirs in enumerate(counts):
            widths = row_bytes if rank != own_rank else ()
            sizes = (-(-count * width // _ALIGNMENT) * _ALIGNMENT for count, width in zip(theirs, widths, strict=False))
            self._starts.append(starts := list(accumulate(sizes, initial=end)))
            self.sizes.append(starts[-1] - end)
            end = starts[-1]
        self.bytes = buffers.empty((end,), np.uint8)

    def rows(self, rank: int, array: int, like: Array) -> Array:
        shape = self._counts[rank][array], *like.shape[1:]
        return np.ndarray(shape, like.dtype, self.bytes, self._starts[rank][array])
