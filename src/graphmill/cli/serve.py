"""`graphmill serve`"""

import argparse
import json
import os
import signal
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, size, whole
from graphmill.cli.import_ import encoding
from graphmill.cli.paths import RUN, STREAM, expect
from graphmill.cli.question import add_names_flag, add_version_flag
from graphmill.serve.access import TOKEN_VARIABLE, Access, read_token
from graphmill.serve.limits import Limits
from graphmill.support.errors import InputError, printable

_EXTRA = ("starlette", "uvicorn", "prometheus_client")


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "serve", "Answer queries over HTTP from a run, or from a stream as it publishes.", run
    )
    add, usual = parser.add_argument, Limits()
    add("path", type=Path, metavar="RUN_OR_PUBLISHED", help="what training wrote, or a stream's `out`")
    add("--port", type=whole(0, 65_535), default=8000, metavar="N", help="default 8000; 0 takes a free one")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default 127.0.0.1; any but loopback needs a token")
    add("--token-file", type=Path, metavar="F", help=f"holds the bearer token; default: ${TOKEN_VARIABLE}")
    add("--store", type=Path, metavar="STORE", help="the run's store if it has moved, or a new one of the same schema")
    add("--as-of", metavar="COLUMN|TIME|end", help="answer from what was known then (default: as the run was trained)")
    add("--score", metavar="FILE.py:NAME", help="the score function that a knowledge-graph run was trained with")
    add_names_flag(add)
    add("--encoding", type=encoding, metavar="NAME", help="of that table, if it is not UTF-8")
    add_version_flag(add)
    add = parser.add_argument_group("limits").add_argument
    add("--max-body", type=size, default=usual.max_body, metavar="SIZE", help="of a request (default 8M)")
    for name, least, what in (
        ("max_batch", 1, "queries in a request"),
        ("max_k", 1, "matches for a query"),
        ("max_queue", 0, "requests that wait for a thread; more get 503"),
        ("index_from", 0, "search tables of this many rows by an approximate index; 0 for never"),
    ):
        flag, default = f"--{name.replace('_', '-')}", getattr(usual, name)
        add(flag, type=whole(least, 10**12), default=default, metavar="N", help=f"{what} (default {default:,})")


def run(args: argparse.Namespace) -> Result:
    """The result is printed when the server is ready, so that a script can wait for it, and not at the end."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise InputError(
            f"serving needs {', '.join(missing)}. Install graphmill with its extra `serve`: in its folder, "
            "pip install '.[serve]'"
        )
    expect(args.path, RUN, STREAM)
    access = Access(args.host, read_token(args.token_file))

    from graphmill.serve.model_source import open_model_source
    from graphmill.serve.server import Server, bound, favour_latency, url_of

    limits = Limits(args.max_body, args.max_batch, args.max_k, args.max_queue, args.index_from)
    with (
        bound(args.host, args.port) as listener,
        closing(
            open_model_source(
                args.path, limits, args.store, args.score, args.as_of, args.names, args.version, args.encoding
            )
        ) as source,
    ):
        server, url = Server(source, access, listener), url_of(listener)
        favour_latency()
        # uvicorn has handlers of its own while it runs, and passes a signal on to these when it has stopped.
        previous = {one: signal.signal(one, lambda *_: server.stop()) for one in (signal.SIGINT, signal.SIGTERM)}
        what = "waiting for the first trained version" if source.version is None else f"version {source.version}"
        text = f"serving {args.path} ({what}) until Ctrl-C\nNext: open {url}/ to try queries"
        fields = {"url": url, "version": source.version, "pid": os.getpid()}
        print(json.dumps(fields) if args.json else printable(text), file=sys.__stdout__, flush=True)
        try:
            server.run()
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return Result(fields, "", silent=True)
