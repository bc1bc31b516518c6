"""How a command becomes a job: alone, with processes that it starts itself, or as one of those that torchrun did."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import msgspec

from graphmill import __version__
from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.ranks import local, torchrun
from graphmill.runtime.ranks.collectives import Ranks
from graphmill.support.errors import InputError, RankFailed
from graphmill.support.systems import refuse_on_windows

MAX_RANKS = 256  # that `procs` starts
MAX_TIMEOUT = 7 * 86400.0

_Request = TypeVar("_Request")
_Result = TypeVar("_Result")

log = logging.getLogger("graphmill")


def run_job(
    work: Callable[[Ranks, _Request], _Result], request: _Request, *, procs: int = 1, timeout: float = TIMEOUT
) -> _Result:
    """Call `work(ranks, request)` on every rank, and return this one's result once all have finished.

    `work` is a function at the top of a module, and `request` a Struct or dataclass there, of JSON's types and paths.
    Under torchrun this process is one of the ranks. Otherwise it is rank 0, and starts `procs - 1` more.
    """
    if not 1 <= procs <= MAX_RANKS:
        raise InputError(f"{procs} processes cannot be used. Give a number from 1 to {MAX_RANKS}.")
    if not 1 <= timeout <= MAX_TIMEOUT:
        raise InputError(f"a timeout of {timeout} seconds cannot be used. Give from 1 to {MAX_TIMEOUT:.0f}.")
    launched = torchrun.launched_rank() is not None
    if procs == 1 and not launched:
        return work(Ranks(), request)
    refuse_on_windows("a job of several processes")
    try:
        fields = msgspec.json.decode(msgspec.json.encode(request, enc_hook=_to_json))
        request = msgspec.convert(fields, type(request), dec_hook=_from_json)  # As the other ranks will see it.
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(f"an argument cannot be sent to the other ranks: {error}. Give plain values.") from None
    job = [_name(work), _name(type(request)), fields]
    with torchrun.join(job, timeout) if launched else local.lead(procs, timeout, job) as ranks:
        if procs not in (1, ranks.size):
            log.warning(f"--procs {procs} is left aside: the launcher started {ranks.size} ranks")
        return _work_together(ranks, work, request)


def run_follower() -> int:
    """The program of the processes that rank 0 starts."""
    name, kind, fields = local.read_job()
    work, request = _named(name), msgspec.convert(fields, _named(kind), dec_hook=_from_json)
    try:
        with local.follow() as ranks:
            try:
                _work_together(ranks, work, request)
            except Exception as error:
                if not isinstance(error, InputError | RankFailed | MemoryError | OSError):
                    traceback.print_exc()  # Now, since rank 0 ends this process as soon as it hears of the error.
                raise
    except (Exception, KeyboardInterrupt):  # Rank 0 reports it.
        return 1
    return 0


def _work_together(ranks: Ranks, work: Callable[[Ranks, _Request], _Result], request: _Request) -> _Result:
    ranks.require_equal({"graphmill's version": __version__, "the command": _name(work), "byte order": sys.byteorder})
    result = work(ranks, request)
    ranks.barrier()  # No rank reports success before rank 0 has written the results.
    return result


def _name(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__name__}"


def _named(name: str) -> Any:
    module, attribute = name.split(":")
    return getattr(import_module(module), attribute)


def _to_json(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _from_json(kind: Any, value: Any) -> object:
    return kind(value)
