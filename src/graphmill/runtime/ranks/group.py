"""From ranks that have met to `Ranks` that can exchange arrays."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.watchdog import Watchdog
from graphmill.support.errors import InputError

START_SECONDS = 60  # However short the timeout, processes get this long to load PyTorch and join.

log = logging.getLogger("graphmill")


@contextmanager
def connected(watchdog: Watchdog, store: object, interface: str | None) -> Iterator[Ranks]:
    from graphmill.runtime.ranks.transport import Transport

    machines = [member.machine for member in watchdog.membership.members]
    firsts = {machine: rank for rank, machine in reversed(list(enumerate(machines)))}
    ranks = Ranks(watchdog.rank, len(machines), [firsts[machine] for machine in machines])
    if ranks.size == 1:
        yield ranks
        return
    ranks._transport = Transport(watchdog, interface)
    disabled, log.disabled = log.disabled, log.disabled or watchdog.rank > 0  # Rank 0 speaks for all.
    try:
        with watchdog.watching(), ranks._transport.connected(store):
            yield ranks
    finally:
        log.disabled = disabled


def distributed() -> Any:
    import torch.distributed as dist

    if not dist.is_available() or dist.is_initialized():
        raise InputError("--procs needs torch.distributed, and a process that is in no group yet. Leave it out.")
    return dist
