"""torch.distributed, under a watchdog. Gloo carries what is on the CPU, and NCCL what is on a GPU. Ranks that all run
on one machine use Unix sockets in place of Gloo."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from graphmill.runtime.ranks.network import loopback_interface
from graphmill.runtime.ranks.unix_sockets import MAX_RANKS, Exchange, SocketMesh
from graphmill.runtime.ranks.watchdog import POLL_SECONDS, Watchdog

_Result = TypeVar("_Result")
_SLICE = timedelta(seconds=POLL_SECONDS)
_SLICES_AFTER_ALARM = 10  # The rank that left may have done its share of this collective first.
# The host marks the GPU's queue this often, and waits for the mark before last. Left to fill the queue, it would block
# inside CUDA, where it hears nothing of the other ranks.
MARK_EVERY = 16
_DIRECT_SUM_BYTES = 4 << 20  # Up to this much in all, each rank adds up every rank's copy. Beyond, a slice of each.
_NCCL_GRACE = timedelta(minutes=1)  # NCCL's own time limit names no rank, so it comes after ours.


class Transport:
    """One ordered stream of collectives. Arrays travel as bytes, so any dtype will do."""

    def __init__(self, watchdog: Watchdog, interface: str | None) -> None:
        self.watchdog, self.interface, self.channel = watchdog, interface, watchdog.new_channel()
        self.timeout = timedelta(seconds=watchdog.timeout)
        self.group: Any = None  # PyTorch's default one
        self._gloo: object = None
        self._mesh: SocketMesh | None = None
        self.rank, self.size = watchdog.rank, len(watchdog.membership.members)
        self._others: list[Transport] = []
        self._nccl: Any = None  # a group of its own, from the first tensor on a GPU
        self._marks, self._queued = deque[Any](), 0

    @contextmanager
    def connected(self, store: Any) -> Iterator[None]:
        store = dist.PrefixStore(f"graphmill.{self.watchdog.membership.token}", store)  # type: ignore[attr-defined]
        start = partial(dist.init_process_group, "gloo", store=store, rank=self.rank, world_size=self.size)
        hook = sys.excepthook  # Each start wraps it to put the rank before every line, and nothing unwraps it.
        try:
            self._connect(partial(start, timeout=self.timeout))
            self._gloo = _gloo_of(dist.group.WORLD)
            self._connect_mesh()
            yield
        except BaseException as error:
            self.watchdog.leave(error)  # Before the sockets close, so that the others do not take this rank for dead.
            self._abort_nccl()
            raise
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
            self._drop_groups()
            sys.excepthook = hook

    def another(self) -> Transport:
        other = Transport(self.watchdog, self.interface)
        other._mesh = self._mesh and SocketMesh.connect(self.rank, self._gathered)
        if not other._mesh:
            other.group = other._connect(partial(dist.new_group, timeout=self.timeout))
            other._gloo = _gloo_of(other.group)
        self._others.append(other)
        return other

    def all_reduce(self, values: NDArray[Any] | torch.Tensor) -> Callable[[], None]:
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        if tensor.is_cpu and self._mesh:
            is_small = self.size * tensor.nbytes <= _DIRECT_SUM_BYTES
            return (self._add_copies if is_small else self._add_slices)(tensor.numpy())
        if tensor.is_cpu:
            return partial(self._wait, self._start(dist.all_reduce, tensor))
        if self._nccl is None:
            self.all_reduce(np.zeros(1))()  # NCCL's start blocks until all have come, and would not miss a dead rank.
            self._connect(partial(self._start_nccl, tensor.new_zeros(1)))
        self._queued += 1
        if self._queued % MARK_EVERY == 0:
            self._mark()
            if len(self._marks) > 1:
                self._await_mark(self._marks.popleft())
        return dist.all_reduce(tensor, group=self._nccl, async_op=True).wait  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        if self._nccl is not None:
            self._mark()
            self._await_mark(self._marks.pop())
            self._marks.clear()

    def broadcast(self, array: NDArray[Any], source: int) -> None:
        if self._mesh:
            flat, none = _flat(array), np.empty(0, np.uint8)
            sent = [flat if self.rank == source != rank else none for rank in range(self.size)]
            self._exchange(sent, [flat if rank == source != self.rank else none for rank in range(self.size)])()
        else:
            self._wait(self._start(dist.broadcast, _as_bytes(array), source))

    def all_gather(self, out: NDArray[Any], array: NDArray[Any]) -> None:
        """`out` is [ranks, *array.shape]."""
        if self._mesh:
            self._exchange([_flat(array)] * self.size, list(_flat(out).reshape(self.size, -1)))()
        else:
            self._wait(self._start(dist.all_gather, list(_as_bytes(out).view(len(out), -1)), _as_bytes(array)))

    def all_to_all(
        self, out: NDArray[Any], rows: NDArray[Any], got: Sequence[int], sent: Sequence[int]
    ) -> Callable[[], None]:
        """`got` and `sent` are bytes, for each rank. Returns the function that waits for it."""
        if self._mesh:
            return self._exchange(_cut(rows, sent), _cut(out, got))
        work = self._start(dist.all_to_all_single, _as_bytes(out), _as_bytes(rows), list(got), list(sent))
        return partial(self._wait, work)

    def _connect_mesh(self) -> None:
        machines = {member.machine for member in self.watchdog.membership.members}
        if len(machines) == 1 and self.size <= MAX_RANKS and sys.platform == "linux":
            if self._gathered(np.array([not os.environ.get("GLOO_SOCKET_IFNAME")], np.uint8)).all():
                self._mesh = SocketMesh.connect(self.rank, self._gathered)

    def _gathered(self, own: NDArray[np.uint8]) -> NDArray[np.uint8]:
        self.all_gather(out := np.empty((self.size, len(own)), np.uint8), own)
        return out

    def _add_slices(self, values: NDArray[Any]) -> Callable[[], None]:
        """A piece at a time, so that it takes little memory. All of it waits for the function that comes back."""
        flat, step = _flat(values).view(values.dtype), _DIRECT_SUM_BYTES // values.itemsize

        def add() -> None:
            for start in range(0, len(flat), step):
                slices = np.array_split(flat[start : start + step], self.size)
                copies, places = np.empty((self.size, len(own := slices[self.rank])), flat.dtype), [*map(_flat, slices)]
                self._exchange(places, [*map(_flat, copies)])()
                with np.errstate(all="ignore"):
                    np.add.reduce(copies, out=own)
                self._exchange([places[self.rank]] * self.size, places)()

        return add

    def _add_copies(self, values: NDArray[Any]) -> Callable[[], None]:
        copies = np.empty((self.size, values.size), values.dtype)
        arrived = self._exchange([_flat(values)] * self.size, list(copies.view(np.uint8)))

        def add() -> None:
            arrived()
            with np.errstate(all="ignore"):
                np.add.reduce(copies, out=values.reshape(-1))  # in the ranks' order, so that all round alike

        return add

    def _exchange(self, sent: list[NDArray[np.uint8]], received: list[NDArray[np.uint8]]) -> Callable[[], None]:
        assert self._mesh
        self.watchdog.calls[self.channel] += 1
        exchange = self._mesh.start(sent, received)
        received[self.rank][:] = sent[self.rank]
        return partial(self._wait_for_mesh, self._mesh, exchange)

    def _wait_for_mesh(self, mesh: SocketMesh, exchange: Exchange) -> None:
        watchdog, patience, started = self.watchdog, _SLICES_AFTER_ALARM, time.monotonic()
        watchdog.waiting[self.channel] = True
        try:
            while not mesh.wait(exchange, POLL_SECONDS):
                patience -= watchdog.failure is not None
                if not patience or time.monotonic() - started > watchdog.timeout:
                    raise TimeoutError("an exchange did not end")
        except OSError as error:
            watchdog.fail(self.channel, error)
        finally:
            watchdog.waiting[self.channel] = False

    def _start_nccl(self, first: torch.Tensor) -> None:
        self._nccl = dist.new_group(timeout=self.timeout + _NCCL_GRACE, backend="nccl")
        dist.all_reduce(first, group=self._nccl)  # Only this makes the communicator, and opens its sockets.

    def _mark(self) -> None:
        self._marks.append(torch.cuda.Event())
        self._marks[-1].record()

    def _await_mark(self, mark: Any) -> None:
        """NCCL's wait only orders streams, and its kernel spins for as long as a dead rank does not answer. So the
        ranks tell each other over Gloo whether their GPUs have arrived, and Gloo misses a dead one at once."""
        started, pause = time.monotonic(), 1e-4
        try:
            while True:
                self.all_reduce(behind := np.array([not mark.query()], np.int32))()
                if not behind[0]:
                    return
                if time.monotonic() - started > self.watchdog.timeout:
                    self.watchdog.fail(self.channel, TimeoutError("NCCL's exchange did not end"))
                time.sleep(pause := min(2 * pause, 1e-3))
        except BaseException:
            self._abort_nccl()  # Now, or whatever frees memory on the way out would wait for the GPU.
            raise

    def _abort_nccl(self) -> None:
        """From PyTorch 2.6 on, destroying a group waits for its collectives. Before, it aborts them."""
        group, self._nccl = self._nccl, None
        if group is not None:
            getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)(group)

    def _drop_groups(self) -> None:
        """A group keeps its sockets and threads for as long as anything refers to it."""
        self.group = self._nccl = None
        self._gloo = None  # After its group.
        if self._mesh:
            self._mesh.close()
        for other in self._others:
            other._drop_groups()

    def _connect(self, connect: Callable[[], _Result]) -> _Result:
        variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}  # Or PyTorch ends the process before the roll call.
        if self.interface:
            variables["GLOO_SOCKET_IFNAME"] = self.interface
        if self.interface and self.interface == loopback_interface():  # NCCL would take any other first.
            variables["NCCL_SOCKET_IFNAME"] = f"={self.interface}"
        self.watchdog.calls[self.channel] += 1
        self.watchdog.waiting[self.channel] = True
        try:
            with _environment(variables), _stdout_on_stderr():
                return connect()
        except RuntimeError as error:
            self.watchdog.fail(self.channel, error)
        finally:
            self.watchdog.waiting[self.channel] = False

    def _start(self, collective: Callable[..., Any], *arguments: Any) -> Any:
        self.watchdog.calls[self.channel] += 1
        return collective(*arguments, group=self.group, async_op=True)

    def _wait(self, work: Any) -> None:
        """In slices, so that signals and the other ranks' alarms get through. Gloo itself keeps the time limit."""
        watchdog, patience = self.watchdog, _SLICES_AFTER_ALARM
        watchdog.waiting[self.channel] = True
        try:
            while True:
                ended = work.is_completed()
                try:
                    work.wait(_SLICE)  # It raises both where the work failed and where it is only unfinished.
                    return
                except RuntimeError as error:
                    patience -= watchdog.failure is not None
                    if ended or not patience:
                        watchdog.fail(self.channel, error)
        finally:
            watchdog.waiting[self.channel] = False


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    theirs = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(theirs)


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """In some releases of PyTorch, 2.10 among them, Gloo announces its connections from C++ on stdout."""
    with ExitStack() as stack:
        with suppress(OSError):  # Either may be closed.
            stack.callback(os.close, kept := os.dup(1))
            stack.callback(os.dup2, kept, 1)
            os.dup2(2, 1)
        yield


def _gloo_of(group: Any) -> object:
    """The backend, which must outlive its group before PyTorch 2.8.

    There a group's end holds the GIL while it joins Gloo's threads, one of which may need the GIL to free its last
    tensor. The backend's own end releases it.
    """
    return group._get_backend(torch.device("cpu")) if torch.__version__ < "2.8" else None


def _as_bytes(array: NDArray[Any]) -> torch.Tensor:
    if not array.size:
        return torch.empty(0, dtype=torch.uint8)
    flat = _flat(array)
    return torch.from_numpy(flat if flat.flags.writeable else flat.copy())


def _flat(array: NDArray[Any]) -> NDArray[np.uint8]:
    if not array.flags.c_contiguous:
        raise ValueError("a collective needs a contiguous array")
    return array.reshape(-1).view(np.uint8) if array.size else np.empty(0, np.uint8)


def _cut(array: NDArray[Any], sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    flat = _flat(array)
    return [flat[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
