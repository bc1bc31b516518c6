"""Exchanges between ranks of one machine, over Unix sockets that the calling thread reads and writes itself.

Gloo hands each collective to two threads of its own. Where every core is busy with a rank, those wait for one, and
even a small exchange takes a millisecond.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_RANKS = 16  # Each channel takes a socket for every other rank.

_BUFFER_BYTES = 4 << 20  # The system may allow less.
_NAME_BYTES = 16


@dataclass
class Exchange:
    unfinished: int = 0  # messages, in both directions


class _Peer:
    """Messages need no framing, since both ends know their order and their sizes."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.connection = connection
        self.outgoing, self.incoming = deque[tuple[memoryview, Exchange]](), deque[tuple[memoryview, Exchange]]()

    def advance(self) -> None:
        _move(self.outgoing, lambda part: self.connection.send(part, socket.MSG_NOSIGNAL))
        _move(self.incoming, self.connection.recv_into)


class SocketMesh:
    """A connection to each other rank. An exchange moves only inside `start` and `wait`."""

    def __init__(self, connections: dict[int, socket.socket]) -> None:
        self._peers = {rank: _Peer(connection) for rank, connection in connections.items()}

    @classmethod
    def connect(cls, rank: int, all_gather: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]) -> SocketMesh | None:
        """A collective. None on every rank, unless all reach each other: these names are Linux's, and each network
        namespace has its own."""
        name, connections = secrets.token_bytes(_NAME_BYTES), dict[int, socket.socket]()

        def all_could(attempt: Callable[[], None]) -> bool:
            done = np.zeros(1, np.uint8)
            with suppress(OSError):
                attempt()
                done[0] = 1
            return bool(all_gather(done).all())

        def call() -> None:
            for other in range(rank):
                connections[other] = connection = opened.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                connection.connect(_address(names[other].tobytes()))
                connection.sendall(bytes([rank]))

        def answer() -> None:  # The calls are already waiting.
            while len(connections) < len(names) - 1:
                connection = opened.enter_context(listener.accept()[0])
                if _user_of(connection) != os.geteuid():
                    raise PermissionError("another user's process has called")
                connections[ord(connection.recv(1, socket.MSG_DONTWAIT) or b"\0")] = connection

        with socket.socket(socket.AF_UNIX) as listener, ExitStack() as opened:
            listener.setblocking(False)
            with suppress(OSError):  # The others then cannot call.
                listener.bind(_address(name))
                listener.listen(MAX_RANKS)
            names = all_gather(np.frombuffer(name, np.uint8))
            if not (all_could(call) and all_could(answer)):
                return None
            opened.pop_all()
        return cls(connections)

    def start(self, sent: Sequence[NDArray[Any]], received: Sequence[NDArray[Any]]) -> Exchange:
        """Each has flat bytes for every rank. This rank's own are left aside."""
        exchange = Exchange()
        for rank, peer in self._peers.items():
            for queue, message in (peer.outgoing, sent[rank]), (peer.incoming, received[rank]):
                if len(message):
                    queue.append((message.data, exchange))
                    exchange.unfinished += 1
            with suppress(OSError):  # `wait` meets it again.
                peer.advance()
        return exchange

    def wait(self, exchange: Exchange, seconds: float) -> bool:
        """False if nothing moved for that long. OSError if a rank has gone."""
        while exchange.unfinished:
            poll, peers = select.poll(), {}
            for peer in self._peers.values():
                if events := select.POLLOUT * bool(peer.outgoing) | select.POLLIN * bool(peer.incoming):
                    poll.register(peer.connection, events)
                    peers[peer.connection.fileno()] = peer
            if not (ready := poll.poll(1e3 * seconds)):
                return False
            for descriptor, _ in ready:
                peers[descriptor].advance()
        return True

    def close(self) -> None:
        for peer in self._peers.values():
            peer.connection.close()


def _move(queue: deque[tuple[memoryview, Exchange]], transfer: Callable[[memoryview], int]) -> None:
    while queue:
        rest, exchange = queue[0]
        try:
            count = transfer(rest)
        except BlockingIOError:
            return
        if not count:
            raise ConnectionResetError("a rank has closed its connection")
        if count < len(rest):
            queue[0] = rest[count:], exchange
            return
        queue.popleft()
        exchange.unfinished -= 1


def _address(name: bytes) -> str:
    return f"\0graphmill-{name.hex()}"


def _user_of(connection: socket.socket) -> int:
    layout = struct.Struct("iII")  # process, user, group
    return int(layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))[1])
