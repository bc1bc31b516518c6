"""Ranks that torchrun started, or anything else that sets its variables."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import xxhash

from graphmill.runtime.ranks import network
from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.group import START_SECONDS, connected, distributed
from graphmill.runtime.ranks.key_value import UNREACHABLE, KeyValueStore, LauncherStore
from graphmill.runtime.ranks.rendezvous import Member, rendezvous
from graphmill.runtime.ranks.watchdog import POLL_SECONDS, Watchdog
from graphmill.support.errors import InputError, RankFailed

_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
ALONE = "GRAPHMILL_ALONE"
_jobs_so_far: Counter[str] = Counter()
_stores: dict[tuple[str, str], tuple[Any, bool]] = {}


def launched_rank() -> int | None:
    """This process's rank, if torchrun or the like started it and the program has no process group of its own."""
    if os.environ.get(ALONE, "0") not in ("", "0"):
        return None
    dist = sys.modules.get("torch.distributed")
    if not all(name in os.environ for name in _LAUNCHER) or (dist and dist.is_available() and dist.is_initialized()):
        return None
    if os.environ["WORLD_SIZE"] == "1" and "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return _from_environment("RANK", 0, _from_environment("WORLD_SIZE", 1, 1 << 16) - 1)


@contextmanager
def join(job: object, timeout: float) -> Iterator[Ranks]:
    rank, size, host = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), socket.gethostname()
    hosting = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store, is_new = _main_store(hosting, timeout)
    kv = LauncherStore(store)
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    machine = f"{host} {os.environ.get('GROUP_RANK')}"
    me = Member(host, os.getpid(), machine, size, network.own_address(os.environ["MASTER_ADDR"]), restarts)
    try:
        try:
            membership = rendezvous(kv, rank, me, max(timeout, START_SECONDS), dict)
            key = _state_key(job)
            restarted = rank == 0 and _was_begun(kv, key, is_new and any(one.restarts for one in membership.members))
        except RankFailed:
            raise
        except UNREACHABLE as error:
            raise _no_store(error) from None
        # With a connection of its own, since one serves a single call at a time.
        watchdog = Watchdog(LauncherStore(_open_store(False, timeout)), membership, rank, timeout, dict)
        interface = network.choose_interface(rank, [member.address for member in membership.members])
        with connected(watchdog, store, interface) as ranks:
            ranks.launched, ranks.restarted = True, ranks.broadcast_json(restarted)
            if rank == 0:
                ranks.mark_begun = partial(kv.set, key, "begun")
            yield ranks
    except BaseException:
        if rank == 0:
            time.sleep(3 * POLL_SECONDS)  # The store may end with this process, and the others read the cause there.
        raise


def _state_key(job: object) -> str:
    """One process may run several jobs, and the same one twice."""
    name = xxhash.xxh3_64_hexdigest(msgspec.json.encode(job, order="sorted"))
    _jobs_so_far[name] += 1
    return f"state.{name}.{_jobs_so_far[name]}"


def _was_begun(kv: KeyValueStore, key: str, counted_as_restart: bool) -> bool:
    """A start that was refused, because a run is in the way, must not come back as a resume of that run."""
    state = kv.get(key) or ("begun" if counted_as_restart else "pending")  # The store itself may be a new one.
    kv.set(key, state)
    return bool(state == "begun")


def _main_store(hosting: bool, timeout: float) -> tuple[Any, bool]:
    """The store, and whether rank 0 found it unused. It lasts as long as the process, whose next job needs its port."""
    place = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    if place not in _stores:
        kv = LauncherStore(store := _open_store(hosting, timeout))
        is_new = os.environ["RANK"] == "0" and kv.get("opened") is None
        if is_new:
            kv.set("opened", True)
        _stores[place] = store, is_new
    return _stores[place]


def _open_store(hosting: bool, timeout: float) -> Any:
    address, port = os.environ["MASTER_ADDR"], _from_environment("MASTER_PORT", 1, 65535)
    dist = distributed()
    options: dict[str, Any] = {"timeout": timedelta(seconds=max(timeout, START_SECONDS)), "wait_for_workers": False}
    try:
        if hosting and network.is_loopback(address) and ":" not in address:  # PyTorch would listen on every address.
            options["master_listen_fd"] = socket.create_server((address, port)).detach()
            options["use_libuv"] = sys.modules["torch"].__version__ >= "2.8"  # Before, libuv's store takes no socket.
        return dist.TCPStore(address, port, is_master=hosting, **options)
    except UNREACHABLE as error:
        raise _no_store(error) from None


def _no_store(error: Exception) -> RankFailed:
    place, cause = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", str(error).partition("\n")[0]
    return RankFailed(f"rank 0's store at {place} cannot be used: {cause}. Check MASTER_ADDR and MASTER_PORT.")


def _from_environment(name: str, least: int, most: int) -> int:
    with suppress(ValueError):
        if least <= int(os.environ[name]) <= most:
            return int(os.environ[name])
    raise InputError(f"{name}={os.environ[name]!r} in the environment is not a number from {least} to {most}.")
