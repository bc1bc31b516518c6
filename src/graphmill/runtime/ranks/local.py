"""`--procs`: rank 0 is the process that the user started, and it starts the others."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from graphmill.runtime.ranks import network
from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.group import START_SECONDS, connected, distributed
from graphmill.runtime.ranks.key_value import FolderStore
from graphmill.runtime.ranks.rendezvous import Member, rendezvous
from graphmill.runtime.ranks.watchdog import POLL_SECONDS, Watchdog
from graphmill.support.threads import set_threads, thread_count

_EXIT_SECONDS = 5  # After the job, they get this long to close their files.
_FOLLOWER = "GRAPHMILL_RANK"  # "rank ranks threads timeout leader's-pid rendezvous-folder"


@contextmanager
def lead(size: int, timeout: float, job: object) -> Iterator[Ranks]:
    """Be rank 0 of `size`. The others find `job` with `read_job`, and call `follow`. They share the threads."""
    followers: dict[int, subprocess.Popen[bytes]] = {}
    threads = thread_count()
    path = os.pathsep.join(map(str, sys.path))  # So that they find a model's module beside the user's script.

    def ended() -> dict[int, str]:
        statuses = {rank: status for rank, process in followers.items() if (status := process.poll()) is not None}
        return {
            rank: f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            for rank, status in statuses.items()
        }

    with tempfile.TemporaryDirectory(prefix="graphmill-ranks-", ignore_cleanup_errors=True) as folder:
        FolderStore(Path(folder)).set("job", job)
        try:
            for rank in range(1, size):
                place = f"{rank} {size} {max(1, threads // size)} {timeout} {os.getpid()} {folder}"
                # In a session of its own, so that Ctrl-C reaches rank 0 alone, which tells the others.
                followers[rank] = subprocess.Popen(
                    [sys.executable, "-m", __package__],
                    env=os.environ | {_FOLLOWER: place, "PYTHONPATH": path},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            set_threads(max(1, threads // size))
            with _join_local(0, size, timeout, Path(folder), ended) as (ranks, _):
                try:
                    yield ranks
                except Exception:
                    # Before the group is closed, which would wait for the collectives that a stalled rank holds up.
                    for process in followers.values():
                        process.kill()
                    raise
        finally:
            set_threads(threads)
            deadline = time.monotonic() + _EXIT_SECONDS
            for process in followers.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
                process.kill()
                process.wait()


def read_job() -> Any:
    return FolderStore(Path(os.environ[_FOLLOWER].split(" ", 5)[5])).get("job")


@contextmanager
def follow() -> Iterator[Ranks]:
    rank, size, threads, timeout, leader, folder = os.environ[_FOLLOWER].split(" ", 5)
    set_threads(int(threads))

    def ended() -> dict[int, str]:
        return {} if os.getppid() == int(leader) else {0: "died"}

    watchdog = None
    try:
        with _join_local(int(rank), int(size), float(timeout), Path(folder), ended) as (ranks, watchdog):
            yield ranks
    finally:
        if (
            rank == "1" and watchdog and watchdog.failure and 0 in watchdog.failure.silent
        ):  # Rank 0 cannot say so itself.
            print(f"error: {watchdog.failure.message}", file=sys.stderr)
        if rank == "1" and ended():
            time.sleep(2 * POLL_SECONDS)  # The others read the cause from it.
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _join_local(
    rank: int, size: int, timeout: float, folder: Path, ended: Callable[[], dict[int, str]]
) -> Iterator[tuple[Ranks, Watchdog]]:
    """They meet through files and talk over loopback, so nothing listens on the network."""
    dist, kv = distributed(), FolderStore(folder)
    me = Member(socket.gethostname(), os.getpid(), "", size)
    watchdog = Watchdog(kv, rendezvous(kv, rank, me, max(timeout, START_SECONDS), ended), rank, timeout, ended)
    with connected(watchdog, dist.FileStore(str(folder / "store"), -1), network.loopback_interface()) as ranks:
        yield ranks, watchdog
