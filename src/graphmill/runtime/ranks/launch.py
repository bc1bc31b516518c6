"""How a command becomes a job: alone, with processes that it starts itself, or as one of those that torchrun did."""

from __future__ import annotations

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from graphmill import __version__
from graphmill.runtime.ranks import network
from graphmill.runtime.ranks.boards import UNREACHABLE, Board, FolderBoard, StoreBoard
from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.meeting import Member, meet
from graphmill.runtime.ranks.watch import POLL_SECONDS, Watch
from graphmill.support.errors import InputError, RankFailed
from graphmill.support.threads import set_threads, thread_count

MAX_RANKS = 256  # that `procs` starts
TIMEOUT, MAX_TIMEOUT = 600.0, 7 * 86400.0  # seconds that a rank waits for another

_START_SECONDS = 60  # However short the timeout, processes get this long to load PyTorch and meet.
_EXIT_SECONDS = 5  # After the job, they get this long to close their files.
_FOLLOWER = "GRAPHMILL_RANK"  # "rank ranks threads timeout leader's-pid meeting-place"
_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_jobs_so_far: Counter[str] = Counter()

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
    launched = launched_rank() is not None
    if procs == 1 and not launched:
        return work(Ranks(), request)
    note = [_name(work), _name(type(request)), msgspec.to_builtins(request, enc_hook=_to_json)]
    follower = ["-m", "graphmill.runtime.ranks"]
    with _join_launched(note, timeout) if launched else lead(procs, follower, timeout, note) as ranks:
        if procs not in (1, ranks.size):
            log.warning(f"--procs {procs} is left aside: the launcher started {ranks.size} ranks")
        return _work_together(ranks, work, request)


def launched_rank() -> int | None:
    """This process's rank, if torchrun or the like started it and the program has no process group of its own."""
    dist = sys.modules.get("torch.distributed")
    if not all(name in os.environ for name in _LAUNCHER) or (dist and dist.is_available() and dist.is_initialized()):
        return None
    if os.environ["WORLD_SIZE"] == "1" and "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return _from_environment("RANK", 0, _from_environment("WORLD_SIZE", 1, 1 << 16) - 1)


def run_follower() -> int:
    """The program of the processes that rank 0 starts."""
    name, kind, fields = FolderBoard(Path(os.environ[_FOLLOWER].split(" ", 5)[5])).read("job")
    work, request = _named(name), msgspec.convert(fields, _named(kind), dec_hook=_from_json)
    try:
        with follow() as ranks:
            try:
                _work_together(ranks, work, request)
            except Exception as error:
                if not isinstance(error, InputError | RankFailed | MemoryError | OSError):
                    traceback.print_exc()  # Now, since rank 0 ends this process as soon as it hears of the error.
                raise
    except (Exception, KeyboardInterrupt):  # Rank 0 reports it.
        return 1
    return 0


@contextmanager
def lead(size: int, command: Sequence[str], timeout: float = TIMEOUT, note: object = None) -> Iterator[Ranks]:
    """Be rank 0 of `size`. The others run `python COMMAND`, which calls `follow`. They share the threads."""
    if size == 1:
        yield Ranks()
        return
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
                    [sys.executable, *command],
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


@contextmanager
def follow() -> Iterator[Ranks]:
    rank, size, threads, timeout, leader, folder = os.environ[_FOLLOWER].split(" ", 5)
    set_threads(int(threads))

    def ended() -> dict[int, str]:
        return {} if os.getppid() == int(leader) else {0: "died"}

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


def _work_together(ranks: Ranks, work: Callable[[Ranks, _Request], _Result], request: _Request) -> _Result:
    ranks.agree({"graphmill's version": __version__, "the command": _name(work), "byte order": sys.byteorder})
    result = work(ranks, request)
    ranks.barrier()  # No rank reports success before rank 0 has written the results.
    return result


@contextmanager
def _join_local(
    rank: int, size: int, timeout: float, folder: Path, ended: Callable[[], dict[int, str]]
) -> Iterator[tuple[Ranks, Watch]]:
    """They meet through files and talk over loopback, so nothing listens on the network."""
    dist, board = _distributed(), FolderBoard(folder)
    me = Member(socket.gethostname(), os.getpid(), "", size)
    watch = Watch(board, meet(board, rank, me, max(timeout, _START_SECONDS), ended), rank, timeout, ended)
    with _connected(watch, dist.FileStore(str(folder / "store"), -1), network.loopback_interface()) as ranks:
        yield ranks, watch


@contextmanager
def _join_launched(note: object, timeout: float) -> Iterator[Ranks]:
    rank, size, host = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), socket.gethostname()
    hosting = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = _open_store(hosting, timeout)
    board = StoreBoard(store)
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    machine = f"{host} {os.environ.get('GROUP_RANK')}"
    me = Member(host, os.getpid(), machine, size, network.own_address(os.environ["MASTER_ADDR"]), restarts)
    try:
        try:
            meeting = meet(board, rank, me, max(timeout, _START_SECONDS), dict)
            key = _state_key(note)
            restarted = rank == 0 and _was_begun(board, key, any(member.restarts for member in meeting.members))
        except RankFailed:
            raise
        except UNREACHABLE as error:
            raise _no_store(error) from None
        # With a connection of its own, since one serves a single call at a time.
        watch = Watch(StoreBoard(_open_store(False, timeout)), meeting, rank, timeout, dict)
        interface = network.choose_interface(rank, [member.address for member in meeting.members])
        with _connected(watch, store, interface) as ranks:
            ranks.launched, ranks.restarted = True, ranks.broadcast_json(restarted)
            if rank == 0:
                ranks.mark_begun = partial(board.post, key, "begun")
            yield ranks
    except BaseException:
        if rank == 0:
            time.sleep(3 * POLL_SECONDS)  # The store may end with this process, and the others read the cause there.
        raise


@contextmanager
def _connected(watch: Watch, store: object, interface: str | None) -> Iterator[Ranks]:
    from graphmill.runtime.ranks.transport import Transport

    machines = [member.machine for member in watch.meeting.members]
    firsts = {machine: rank for rank, machine in reversed(list(enumerate(machines)))}
    ranks = Ranks(watch.rank, len(machines), [firsts[machine] for machine in machines])
    if ranks.size == 1:
        yield ranks
        return
    ranks._transport = Transport(watch, interface)
    disabled, log.disabled = log.disabled, log.disabled or watch.rank > 0  # Rank 0 speaks for all.
    try:
        with watch.watching(), ranks._transport.connected(store):
            yield ranks
    finally:
        log.disabled = disabled


def _state_key(note: object) -> str:
    """One process may run several jobs, and the same one twice."""
    name = xxhash.xxh3_64_hexdigest(msgspec.json.encode(note, order="sorted"))
    _jobs_so_far[name] += 1
    return f"state.{name}.{_jobs_so_far[name]}"


def _was_begun(board: Board, key: str, counted_as_restart: bool) -> bool:
    """A start that was refused, because a run is in the way, must not come back as a resume of that run."""
    state = board.read(key) or ("begun" if counted_as_restart else "pending")  # The store itself may be a new one.
    board.post(key, state)
    return bool(state == "begun")


def _open_store(hosting: bool, timeout: float) -> Any:
    address, port = os.environ["MASTER_ADDR"], _from_environment("MASTER_PORT", 1, 65535)
    options: dict[str, Any] = {"timeout": timedelta(seconds=max(timeout, _START_SECONDS)), "wait_for_workers": False}
    try:
        if hosting and network.is_loopback(address) and ":" not in address:  # PyTorch would listen on every address.
            options["master_listen_fd"] = socket.create_server((address, port)).detach()
        return _distributed().TCPStore(address, port, is_master=hosting, **options)
    except UNREACHABLE as error:
        raise _no_store(error) from None


def _no_store(error: Exception) -> RankFailed:
    place, cause = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", str(error).partition("\n")[0]
    return RankFailed(f"rank 0's store at {place} cannot be used: {cause}. Check MASTER_ADDR and MASTER_PORT.")


def _distributed() -> Any:
    import torch.distributed as dist

    if not dist.is_available() or dist.is_initialized():
        raise InputError("--procs needs torch.distributed, and a process that is in no group yet. Leave it out.")
    return dist


def _from_environment(name: str, least: int, most: int) -> int:
    with suppress(ValueError):
        if least <= int(os.environ[name]) <= most:
            return int(os.environ[name])
    raise InputError(f"{name}={os.environ[name]!r} in the environment is not a number from {least} to {most}.")


def _name(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__name__}"


def _named(name: str) -> Any:
    module, attribute = name.split(":")
    return getattr(import_module(module), attribute)


def _to_json(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _from_json(kind: Any, value: Any) -> object:
    return kind(value)
