"""Several processes of one machine training one model. Rank 0 is the process that the user started."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from graphmill.support.errors import InputError, RankFailed
from graphmill.support.threads import set_threads, thread_count

if TYPE_CHECKING:
    import torch

MAX_RANKS = 256
TIMEOUT = timedelta(minutes=10)  # How long a rank waits for the others before it takes them for stalled.
_JOB = "GRAPHMILL_RANK"  # "rank ranks threads meeting-place", for the processes that rank 0 starts


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    followers: list[subprocess.Popen[bytes]] = field(default_factory=list)  # known to rank 0 alone

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace `tensor`, on every rank, with the sum of all of theirs."""
        if self.size > 1:
            import torch.distributed as dist

            try:
                dist.all_reduce(tensor)
            except RuntimeError as error:
                time.sleep(0.2)  # A dead process closes its sockets a moment before it can be seen to have ended.
                self.check_followers()
                raise RankFailed(f"rank {self.rank} lost the other ranks: {error}") from error

    def check_followers(self) -> None:
        """Name the rank that failed first. The others then lose it, and end with status 1."""
        ended = [(process.returncode == 1, at + 1) for at, process in enumerate(self.followers) if process.poll()]
        if ended:
            rank = min(ended)[1]
            status = self.followers[rank - 1].returncode
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise RankFailed(f"rank {rank} {how}. The last checkpoint stands; go on from it with --resume.")


@contextmanager
def lead(size: int, follower_command: Sequence[str]) -> Iterator[Ranks]:
    """Be rank 0 of `size`. The others run `python FOLLOWER_COMMAND`, which calls `follow`. They share the threads."""
    if size == 1:
        yield Ranks()
        return
    import torch.distributed as dist

    if not dist.is_available() or dist.is_initialized():
        raise InputError("--procs needs torch.distributed, and a process that is in no group yet. Leave it out.")
    ranks, threads = Ranks(0, size), thread_count()
    with tempfile.TemporaryDirectory(prefix="graphmill-ranks-") as folder:
        try:
            for rank in range(1, size):
                environment = os.environ | {_JOB: f"{rank} {size} {max(1, threads // size)} {folder}"}
                # In a session of its own, so that Ctrl-C reaches rank 0 alone, which tells the others.
                process = subprocess.Popen(
                    [sys.executable, *follower_command],
                    env=environment,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
                ranks.followers.append(process)
            deadline = time.monotonic() + TIMEOUT.total_seconds()
            while len(list(Path(folder).glob("ready-*"))) < size - 1:
                ranks.check_followers()
                if time.monotonic() > deadline:
                    raise RankFailed(f"the other ranks did not start within {TIMEOUT}.")
                time.sleep(0.05)
            set_threads(max(1, threads // size))
            with _group(ranks, folder):
                yield ranks
        finally:
            set_threads(threads)
            for process in ranks.followers:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                process.kill()
                process.wait()


@contextmanager
def follow() -> Iterator[Ranks]:
    rank, size, threads, folder = os.environ[_JOB].split(" ", 3)
    set_threads(int(threads))
    ranks = Ranks(int(rank), int(size))
    Path(folder, f"ready-{rank}").touch()
    with _group(ranks, folder):
        yield ranks


@contextmanager
def _group(ranks: Ranks, folder: str) -> Iterator[None]:
    import torch.distributed as dist

    # They meet through a file and talk over loopback, so nothing listens on the network.
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    store = dist.FileStore(str(Path(folder, "store")), ranks.size)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=ranks.rank, world_size=ranks.size, timeout=TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()
