"""The socket and uvicorn."""

from __future__ import annotations

import gc
import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import uvicorn

from graphmill.serve import limits
from graphmill.serve.access import Access
from graphmill.serve.app import App
from graphmill.serve.connections import Connections, with_deadlines
from graphmill.serve.model_source import ModelSource
from graphmill.support.errors import InputError
from graphmill.support.files import allow_open_files

_GRACE_SECONDS = 10  # for the requests under way, when the server is stopped
_OTHER_FILES = 200  # descriptors that are kept for the model's files


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """Before the model is loaded, so that a port which is taken is told at once. It does not listen yet."""
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    ) as one:
        try:
            one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            one.bind((host, port))
        except (OSError, TypeError) as error:
            raise _cannot_listen(host, port, error) from None
        yield one


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    """It listens from the start, and answers once it runs."""

    def __init__(self, source: ModelSource, access: Access, listener: socket.socket) -> None:
        self._app, self._listener = App(source, access), listener
        config = uvicorn.Config(
            with_deadlines(self._app.asgi),
            http=cast(Any, Connections(_room_for_connections())),
            lifespan="off",
            ws="none",
            access_log=False,
            log_config=None,
            log_level="error",
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=math.ceil(limits.IDLE_SECONDS),
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        try:
            listener.listen(config.backlog)
        except OSError as error:
            host, port = listener.getsockname()[:2]
            raise _cannot_listen(host, port, error) from None

    def run(self) -> None:
        """Until `stop`, or on the main thread SIGINT or SIGTERM."""
        with closing(self._app):
            self._uvicorn.run([self._listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _room_for_connections() -> int:
    """Each is an open file."""
    soft = allow_open_files(4 * limits.MAX_CONNECTIONS)  # Many are accepted before any gives way.
    return int(min(limits.MAX_CONNECTIONS, max(soft - _OTHER_FILES, soft / 2)))


def favour_latency() -> None:
    """For a process that only serves."""
    gc.collect()
    gc.freeze()  # A full collection would walk all of PyTorch's objects, for tens of milliseconds.
    sys.setswitchinterval(0.001)  # The event loop waits this long for a thread that holds the GIL.


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(
        f"cannot listen on {host}, port {port}: {cause}. Choose another --port, or 0 for a free one, or --host."
    )
