"""The rendezvous: the ranks find each other, and learn who is where.

torchrun keeps its store over restarts, and counts them for each machine apart. So neither the values in the store nor
that count can be trusted to be this start's: rank 0 draws a token, and hands it to those who ask with a fresh nonce.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import msgspec
from msgspec import Struct

from graphmill.runtime.ranks.key_value import KeyValueStore
from graphmill.support.errors import RankFailed

_POLL_SECONDS = 0.01
_LISTED = 8


class Member(Struct):
    host: str
    pid: int
    machine: str  # equal for the ranks that can share memory
    size: int  # of the job, as this rank was told
    address: str = ""  # its own end of the route to rank 0's machine
    restarts: int = 0


class Membership(Struct):
    token: str  # begins the keys of this start
    members: list[Member]
    failure: str = ""


def name_ranks(ranks: Iterable[int], members: Sequence[Member] = ()) -> str:
    """Such as "rank 2 (on node-b)", with the host where the job has several machines."""
    several = len({member.machine for member in members}) > 1
    names = [f"rank {rank}" + (f" (on {members[rank].host})" if several else "") for rank in ranks]
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def rendezvous(
    kv: KeyValueStore, rank: int, me: Member, timeout: float, ended: Callable[[], dict[int, str]]
) -> Membership:
    """Return once every rank is there. `ended` says which ranks are known to be gone, and how they went."""
    deadline = time.monotonic() + timeout
    membership = _host(kv, me, deadline, ended) if rank == 0 else _join(kv, rank, me, deadline, ended)
    if membership.failure:
        raise RankFailed(membership.failure.replace("TIMEOUT", f"{timeout:g} seconds"))
    return membership


def _late(ranks: Iterable[int]) -> str:
    return (
        f"{name_ranks(ranks)} did not join the job within TIMEOUT. Check that every rank was started and can reach "
        "rank 0's machine, or raise --rank-timeout. If each process is to work by itself, set GRAPHMILL_ALONE=1."
    )


def _gone(ended: dict[int, str]) -> str:
    return "; ".join(f"rank {rank} {how} before the job began" for rank, how in ended.items()) + "."


def _host(kv: KeyValueStore, me: Member, deadline: float, ended: Callable[[], dict[int, str]]) -> Membership:
    token, present, failure = secrets.token_hex(8), {0: me}, ""
    while missing := [rank for rank in range(me.size) if rank not in present]:
        if (gone := ended()) or time.monotonic() > deadline:
            failure = _gone(gone) if gone else _late(missing)
            break
        for rank in missing:
            if member := kv.get(f"{token}.here.{rank}"):
                present[rank] = msgspec.convert(member, Member)
            elif nonce := kv.get(f"hello.{rank}"):
                kv.set(f"welcome.{nonce}", token)
        time.sleep(_POLL_SECONDS)
    if other := next((rank for rank, member in present.items() if member.size != me.size), None):
        failure = f"rank {other} was started as one of {present[other].size} ranks, and rank 0 as one of {me.size}."
    membership = Membership(token, [present[rank] for rank in sorted(present)], failure)
    kv.set(f"{token}.membership", membership)
    return membership


def _join(kv: KeyValueStore, rank: int, me: Member, deadline: float, ended: Callable[[], dict[int, str]]) -> Membership:
    nonce, token, started = secrets.token_hex(8), None, time.monotonic()
    kv.set(f"hello.{rank}", nonce)
    for polls in count():
        if token is None and (token := kv.get(f"welcome.{nonce}")):
            kv.set(f"{token}.here.{rank}", me)
            deadline += time.monotonic() - started + 1  # Rank 0 knows who is missing, so it must give up first.
        if token and (membership := kv.get(f"{token}.membership")):
            return msgspec.convert(membership, Membership)
        if (gone := ended()) or time.monotonic() > deadline:
            return Membership("", [], _gone(gone) if gone else _late([0]))
        time.sleep(_POLL_SECONDS * min(20, 1 + polls // 100))
    raise AssertionError("unreachable")
