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
from graphmill.runtime.ranks.boards import FolderBoard
from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.group import START_SECONDS, connected, distributed
from graphmill.runtime.ranks.meeting import Member, meet
from graphmill.runtime.ranks.watch import POLL_SECONDS, Watch
from graphmill.support.threads import set_threads, thread_count

_EXIT_SECONDS = 5  # After the job, they get this long to close their files.
_FOLLOWER = "GRAPHMILL_RANK"  # "rank ranks threads timeout leader's-pid meeting-place"


@contextmanager
def lead(size: int, timeout: float, note: object) -> Iterator[Ranks]:
    """Be rank 0 of `size`. The others find `note` with `read_note`, and call `follow`. They share the threads."""
    followers: dict[int, subprocess.Popen[bytes]] = {}
    threads = thread_count()

    def ended() -> dict[int, str]:
        statuses = {rank: status for rank, process in followers.items() if (status := process.poll()) is not None}
        return {
            rank: f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            for rank, status in statuses.items()
        }

    with tempfile.TemporaryDirectory(prefix="graphmill-ranks-", ignore_cleanup_errors=True) as folder:
        FolderBoard(Path(folder)).post("job", note)
        try:
            for rank in range(1, size):
                place = f"{rank} {size} {max(1, threads // size)} {timeout} {os.getpid()} {folder}"
                # In a session of its own, so that Ctrl-C reaches rank 0 alone, which tells the others.
                followers[rank] = subprocess.Popen(
                    [sys.executable, "-m", __package__],
                    env=os.environ | {_FOLLOWER: place},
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


def read_note() -> Any:
    return FolderBoard(Path(os.environ[_FOLLOWER].split(" ", 5)[5])).read("job")


@contextmanager
def follow() -> Iterator[Ranks]:
    rank, size, threads, timeout, leader, folder = os.environ[_FOLLOWER].split(" ", 5)
    set_threads(int(threads))

    def ended() -> dict[int, str]:
        # On Windows a virtual environment's python is a go-between, and so is the parent.
        return {} if os.name == "nt" or os.getppid() == int(leader) else {0: "died"}

    watch = None
    try:
        with _join_local(int(rank), int(size), float(timeout), Path(folder), ended) as (ranks, watch):
            yield ranks
    finally:
        if rank == "1" and watch and watch.verdict and 0 in watch.verdict.silent:  # Rank 0 cannot say so itself.
            print(f"error: {watch.verdict.message}", file=sys.stderr)
        if rank == "1" and ended():
            time.sleep(2 * POLL_SECONDS)  # The others read their verdict from it.
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _join_local(
    rank: int, size: int, timeout: float, folder: Path, ended: Callable[[], dict[int, str]]
) -> Iterator[tuple[Ranks, Watch]]:
    """They meet through files and talk over loopback, so nothing listens on the network."""
    dist, board = distributed(), FolderBoard(folder)
    me = Member(socket.gethostname(), os.getpid(), "", size)
    watch = Watch(board, meet(board, rank, me, max(timeout, START_SECONDS), ended), rank, timeout, ended)
    with connected(watch, dist.FileStore(str(folder / "store"), -1), network.loopback_interface()) as ranks:
        yield ranks, watch
