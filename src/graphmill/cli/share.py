"""`graphmill share`"""

import argparse
import json
import logging
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from graphmill.cli.command import Commands, add_command
from graphmill.cli.paths import PARTITION, STORE, expect
from graphmill.support.errors import Interrupted
from graphmill.support.memory import format_size


def register(commands: Commands) -> None:
    parser = add_command(commands, "share", "Hold a store in shared memory, until this process is ended.", run)
    parser.add_argument("store", type=Path, metavar="STORE", help="what `graphmill import` wrote")
    parser.add_argument("--name", required=True, help="what --graph-name and graphmill.attach know it by")


def run(args: argparse.Namespace) -> NoReturn:
    """The result is printed when the graph is ready, so that a script can wait for it, and not at the end."""
    expect(args.store, STORE, PARTITION)

    from graphmill.store.sharing import share

    stops = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {number: signal.getsignal(number) for number in stops}

    def stop(number: int, _: object) -> NoReturn:
        raise Interrupted(f"stopped before {args.name!r} was shared", number)

    try:
        for number, handler in previous.items():
            if handler != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is respected.
                signal.signal(number, stop)
        with share(args.store, args.name) as notice, suppress(Interrupted):
            fields = {
                key: getattr(notice, key) for key in ("name", "store", "digest", "nodes", "edges", "bytes", "pid")
            }
            text = (
                f"sharing {notice.nodes:,} nodes and {notice.edges:,} edges ({format_size(notice.bytes)}) as "
                f"{notice.name}, until Ctrl-C or `kill {notice.pid}`\n"
                f"Next, in another shell: graphmill gnn train --graph-name {notice.name} --out RUN"
            )
            print(json.dumps(fields) if args.json else text, file=sys.__stdout__, flush=True)
            while True:
                time.sleep(1)
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    logging.getLogger("graphmill").info(f"{args.name} is no longer shared; workers that are attached keep their view")
    raise SystemExit(0)
