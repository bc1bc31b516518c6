"""Clients that are silent or slow, on real sockets."""

import resource
import select
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from graphmill.serve import limits
from graphmill.serve.app import App
from tests.serving import eventually, serving

HEAD = b"POST /v1/similar HTTP/1.1\r\nHost: localhost\r\n"
STALLS = {
    "silent": b"",
    "half a request": HEAD,
    "small body": HEAD + b"Content-Length: 100\r\n\r\n{",
    "large body": HEAD + b"Content-Length: 1000000\r\n\r\n{",
    "chunked body": HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n",
    "after an answer": b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
}


def connect(client, sent=b""):
    one = socket.create_connection(("127.0.0.1", int(client.url.rpartition(":")[2])), timeout=60)
    one.sendall(sent)
    return one


def read_to_the_end(one):
    received = b""
    with suppress(ConnectionResetError):
        while piece := one.recv(1 << 16):
            received += piece
    return received


@pytest.fixture
def impatient(monkeypatch):
    for name in "HEADER_SECONDS", "BODY_SECONDS", "IDLE_SECONDS":
        monkeypatch.setattr(limits, name, 0.3)


@pytest.mark.parametrize("stall", STALLS)
def test_a_thousand_stalled_connections_block_nobody(nodes, stall):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2500:
        pytest.skip("needs 2,500 open files")
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(nodes, STALLS[stall])) for _ in range(limits.MAX_CONNECTIONS + 20)]
        assert nodes.get("/healthz")["status"] == "ok"
        assert len(nodes.ask("similar", ids=["n7"] * 100, k=2)["results"]) == 100  # It goes through the queue.
        read_to_the_end(stalled[0])


def test_every_stall_is_timed_out(node_run, impatient):
    with serving(node_run) as client, ExitStack() as stack:
        stalled = {name: stack.enter_context(connect(client, sent)) for name, sent in STALLS.items()}
        statuses = {name: read_to_the_end(one)[9:12] for name, one in stalled.items()}
    assert list(statuses.values()) == [b"", b"", b"408", b"408", b"408", b"200"]


def test_a_trickle_is_timed_out(node_run, impatient):
    with serving(node_run) as client, connect(client, HEAD + b"X: ") as one:

        def is_closed():
            with suppress(OSError):
                one.sendall(b"x")
                poll = select.poll()
                poll.register(one, select.POLLIN)
                return poll.poll(0)
            return True

        eventually(is_closed, 60)


def test_a_connection_that_waits_for_its_answer_keeps_its_place(node_run, impatient, monkeypatch):
    started, go_on, answer = threading.Event(), threading.Event(), App._answer_now
    monkeypatch.setattr(App, "_answer_now", lambda *given: (started.set(), go_on.wait(), answer(*given))[-1])
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    body = b'{"ids": ["n7"]}' + b" " * 20_000
    request = HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body
    with serving(node_run) as client, connect(client, request) as waiting, ExitStack() as stack:
        stack.callback(go_on.set)
        assert started.wait(60)
        for _ in range(3):  # Together they outlast every deadline of the first.
            for silent in [stack.enter_context(connect(client)) for _ in range(3)]:
                assert read_to_the_end(silent) == b""
        go_on.set()
        assert read_to_the_end(waiting).startswith(b"HTTP/1.1 200")
