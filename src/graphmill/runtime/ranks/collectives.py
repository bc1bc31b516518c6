"""`Ranks`: who this process is in its job, and what all of the job's processes do together."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphmill.runtime.ranks.rendezvous import name_ranks
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    import torch

    from graphmill.runtime.ranks.service import CallService
    from graphmill.runtime.ranks.transport import Transport

Array = NDArray[Any]

_PIECE_BYTES = 64 << 20  # Each piece of a broadcast has the whole time limit to itself.


@dataclass(eq=False)
class Ranks:
    """`Ranks()` is a job of one. Every rank must call the same collectives in the same order, from one thread at a
    time. Each raises `RankFailed`, which names the rank, if another has died or stalled. Nothing is pickled."""

    rank: int = 0
    size: int = 1
    machines: Sequence[int] = (0,)  # for each rank, the first rank on its machine
    restarted: bool = False  # whether torchrun began this job before, and it got as far as `mark_begun`
    launched: bool = False  # by torchrun or the like, so that the ranks may have no folder in common
    mark_begun: Callable[[], None] = lambda: None
    bytes_sent: int = 0  # by this rank to others, through `all_to_all` on this channel
    _transport: Transport | None = None
    service: CallService | None = None  # inside `serving`

    @property
    def local_size(self) -> int:
        return list(self.machines).count(self.machines[self.rank])

    @property
    def local_rank(self) -> int:
        return list(self.machines[: self.rank]).count(self.machines[self.rank])

    def local_slice(self, count: int) -> slice:
        """This rank's part of `range(count)`. The parts are in order, and differ in size by one at most."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def channel(self) -> Ranks:
        """The same ranks with an order of collectives of their own, for another thread. Itself a collective."""
        return replace(self, bytes_sent=0, _transport=self._transport and self._transport.another())

    def barrier(self) -> None:
        self.all_reduce(np.zeros(1, np.int32))

    def all_reduce(self, values: Array | torch.Tensor) -> None:
        """Replace contiguous `values` with their sum over the ranks, which is the same on each bit for bit."""
        self.start_all_reduce(values)()

    def start_all_reduce(self, values: Array | torch.Tensor) -> Callable[[], None]:
        """`all_reduce` in the background. Leave `values` alone until the function that comes back has returned."""
        return self._transport.all_reduce(values) if self._transport else lambda: None

    def synchronize(self) -> None:
        """Wait for the sums of tensors on a GPU, which are only queued. Call it before anything else waits for the
        GPU: that would block for as long as a dead rank does not answer."""
        if self._transport:
            self._transport.synchronize()

    def broadcast(self, array: Array, source: int = 0) -> None:
        """Fill a contiguous array with `source`'s, which has the same shape and dtype."""
        if self._transport:
            if not array.flags.c_contiguous or not (array.flags.writeable or self.rank == source):
                raise ValueError("a broadcast fills a contiguous, writable array")
            flat = array.reshape(-1).view(np.uint8)
            for start in range(0, len(flat), _PIECE_BYTES):
                self._transport.broadcast(flat[start : start + _PIECE_BYTES], source)

    def all_gather_slices(self, rows: Array, own: slice) -> None:
        """Each rank has filled its `own` range of a contiguous array, and gets the others'."""
        for source, (start, stop) in enumerate(self.all_gather_equal(np.array([own.start, own.stop])).tolist()):
            self.broadcast(rows[start:stop], source)

    def all_gather_rows(self, rows: Array, own: Array) -> None:
        """The same for rows that lie anywhere: `own` are their positions."""
        if self.size > 1:
            rows[np.concatenate(self.all_gather(own))] = np.concatenate(self.all_gather(rows[own]))

    def broadcast_json(self, value: object, kind: Any = Any, source: int = 0) -> Any:
        """`source`'s value, as it comes back from JSON, and as the type `kind` if one is given."""
        text = np.frombuffer(msgspec.json.encode(value) if self.rank == source else b"", np.uint8)
        length = np.array([len(text)], np.int64)
        self.broadcast(length, source)
        text = text if self.rank == source else np.empty(length[0], np.uint8)
        self.broadcast(text, source)
        return msgspec.json.decode(text.data, type=kind)

    def agreed(self, decision: object) -> bool:
        """Rank 0's, for what follows from its clock or its files."""
        return bool(self.broadcast_json(bool(decision)))

    def broadcast_arrays(self, arrays: Mapping[str, Array] | None, source: int = 0) -> dict[str, Array]:
        """`source`'s named arrays. The others need not know their names or shapes, and give None."""
        own = {name: np.asarray(array, order="C") for name, array in (arrays or {}).items() if self.rank == source}
        layout = self.broadcast_json([(name, a.shape, a.dtype.str) for name, a in own.items()], source=source)
        result = own or {name: np.empty(shape, dtype) for name, shape, dtype in layout}
        for array in result.values():
            self.broadcast(array, source)
        return result

    def all_gather_equal(self, array: Array) -> Array:
        """[ranks, *array.shape], for an array of the same shape on every rank."""
        out = np.empty((self.size, *array.shape), array.dtype)
        if self._transport and array.size:
            self._transport.all_gather(out, np.ascontiguousarray(array))
        else:
            out[:] = array
        return out

    def all_gather(self, rows: Array) -> list[Array]:
        """Each rank's rows, of which they may have different numbers."""
        counts = self.all_gather_equal(np.array([len(rows)], np.int64))[:, 0]
        padded = np.zeros((counts.max(), *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        return [theirs[:count] for theirs, count in zip(self.all_gather_equal(padded), counts, strict=True)]

    def all_gather_json(self, value: object) -> list[Any]:
        texts = self.all_gather(np.frombuffer(msgspec.json.encode(value), np.uint8))
        return [msgspec.json.decode(text.data) for text in texts]

    def gather(self, rows: Array, target: int = 0) -> list[Array]:
        """On `target`, each rank's rows. Elsewhere, an empty array for each rank."""
        received, counts = self.all_to_all(rows, len(rows) * (np.arange(self.size) == target))
        return np.split(received, np.cumsum(counts)[:-1])

    def all_to_all(
        self, rows: Array, counts: ArrayLike, incoming: ArrayLike | None = None, out: Array | None = None
    ) -> tuple[Array, Array]:
        """Send the first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, and so on.

        Returns the rows received, in the order of their senders, and how many each sent. Giving those counts as
        `incoming`, as for the reply to a request, saves an exchange.
        """
        got = self.swap(np.array(self._counts(rows, counts))) if incoming is None else np.asarray(incoming, np.int64)
        out = np.empty((sum(got.tolist()), *rows.shape[1:]), rows.dtype) if out is None else out
        self.start_all_to_all(rows, counts, got, out)()
        return out, got

    def swap(self, rows: Array) -> Array:
        """`all_to_all` with one row for each rank."""
        self.start_all_to_all(rows, ones := [1] * self.size, ones, out := np.empty(rows.shape, rows.dtype))()
        return out

    def start_all_to_all(self, rows: Array, counts: ArrayLike, incoming: ArrayLike, out: Array) -> Callable[[], None]:
        """`all_to_all` in the background. Leave both arrays alone until the function that comes back has returned."""
        sent, got = self._counts(rows, counts), np.asarray(incoming).tolist()
        if (out.shape, out.dtype) != (shape := (sum(got), *rows.shape[1:]), rows.dtype):
            raise ValueError(f"{out.dtype} of shape {out.shape} cannot take {rows.dtype} of shape {shape}")
        row_bytes = rows.itemsize * math.prod(rows.shape[1:])
        self.bytes_sent += (len(rows) - sent[self.rank]) * row_bytes
        if not self._transport:
            out[:] = rows
            return lambda: None
        sizes = ([count * row_bytes for count in side] for side in (got, sent))
        return self._transport.all_to_all(out, np.ascontiguousarray(rows), *sizes)

    def _counts(self, rows: Array, counts: ArrayLike) -> list[int]:
        sent: list[int] = np.asarray(counts, np.int64).tolist()  # For so few numbers, NumPy's calls cost more.
        if len(sent) != self.size or sum(sent) != len(rows) or min(sent) < 0:
            raise ValueError(f"the counts {sent} do not divide {len(rows)} rows among {self.size} ranks")
        return sent

    def require_equal(self, facts: Mapping[str, object]) -> None:
        """Refuse, on every rank, to go on with ranks whose facts differ. The keys are what the user calls them."""
        if self.size == 1:
            return
        first, *others = self.all_gather_json(facts)
        for key in dict.fromkeys(key for theirs in (first, *others) for key in theirs):
            if differing := [at + 1 for at, theirs in enumerate(others) if theirs.get(key) != first.get(key)]:
                theirs = others[differing[0] - 1].get(key)
                alike = [rank for rank in differing if others[rank - 1].get(key) == theirs]
                members = self._transport.watchdog.membership.members if self._transport else ()
                raise InputError(
                    f"the ranks differ in {key}: {_shown(theirs)} on {name_ranks(alike, members)}, and "
                    f"{_shown(first.get(key))} on {name_ranks([0], members)}. Give every rank the same data, "
                    "settings and version."
                )


def _shown(value: object) -> str:
    return "not given" if value is None else str(value)[:200]
