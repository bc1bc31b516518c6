"""Deadlines for clients. uvicorn times a connection only between requests, so one that is silent from the start, or
stops in the middle of a request or of reading an answer, would keep its place for good."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from graphmill.serve import limits


class Connections:
    """Those of one server. Only the event loop calls this."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.open: set[Connection] = set()
        self.deadlines: dict[Connection, float] = {}  # of those that wait for their client, the longest wait first
        self._sweeping = False

    def __call__(self, **arguments: Any) -> Connection:
        """Stands in for uvicorn's protocol class."""
        return Connection(self, arguments)

    def admit(self, connection: Connection) -> None:
        """When all places are taken, the one that has waited longest for its client makes room."""
        self.open.add(connection)
        connection.allow(limits.HEADER_SECONDS)
        if len(self.open) > self._most:
            next(iter(self.deadlines)).drop()
        if not self._sweeping:
            self._sweep()

    def _sweep(self) -> None:
        now = time.monotonic()
        for connection in [connection for connection, deadline in self.deadlines.items() if deadline < now]:
            connection.drop()
        self._sweeping = bool(self.open)
        if self._sweeping:
            asyncio.get_running_loop().call_later(limits.HEADER_SECONDS / 20, self._sweep)


class Connection(asyncio.Protocol):
    """uvicorn's protocol, with a deadline whenever it is the client's turn."""

    def __init__(self, connections: Connections, arguments: dict[str, Any]) -> None:
        state = arguments["app_state"] | {"connection": self}  # Each request's scope gets a copy.
        self._all, self._http = connections, AutoHTTPProtocol(**arguments | {"app_state": state})
        self.between_requests = False

    def allow(self, seconds: float | None) -> None:
        """None while the server is the one that takes time."""
        self._all.deadlines.pop(self, None)
        if seconds is not None and self in self._all.open:
            self._all.deadlines[self] = time.monotonic() + seconds

    def drop(self) -> None:
        self._forget()
        self._transport.abort()  # Closing would wait until the client has read what is left.

    def _forget(self) -> None:
        self._all.open.discard(self)
        self.allow(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._all.admit(self)

    def data_received(self, data: bytes) -> None:
        if self.between_requests:  # Only the first bytes start the clock, so a trickle gains nothing.
            self.between_requests = False
            self.allow(limits.HEADER_SECONDS)
        self._http.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        self._http.connection_lost(error)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


def with_deadlines(app: ASGIApp) -> ASGIApp:
    async def timed(scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        connection.between_requests = False
        connection.allow(2 * limits.BODY_SECONDS)  # The app's own timer comes first, since it can answer 408.
        try:
            await app(scope, receive, send)
        finally:
            connection.between_requests = True
            connection.allow(limits.IDLE_SECONDS)

    return timed


@contextmanager
def computing(scope: Scope) -> Iterator[None]:
    """The client waits for the server, so its connection is neither timed nor made to give way."""
    connection: Connection = scope["state"]["connection"]
    connection.allow(None)
    try:
        yield
    finally:
        connection.allow(limits.IDLE_SECONDS)
