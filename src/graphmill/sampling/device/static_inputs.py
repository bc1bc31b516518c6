"""All that differs between two replays of a CUDA graph. The host writes it as one row, and sends it without waiting."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.sampling.batch import Batch

_MASKS, _REALS = 129, 4  # Two dropouts for each layer, and one more so that the seeds are aligned.
_MASK_KEYS = 2**62
SPARE_SHARE, SPARE_ROWS, _GROWTH = 1.04, 256, 1.25

_active: ContextVar[StaticInputs | None] = ContextVar("feed", default=None)


class StaticInputs:
    """For batches of `size` seeds. While it is `active`, blocks are padded, and nothing waits for the GPU.

    `rooms` has, for each hop from the seeds on, how many nodes it may add. Past that, `overflowed` becomes 1 and the
    step is wrong. Without them, there is room for the worst case. `extras` are further inputs, of the shapes and types
    of those that are given.
    """

    def __init__(
        self,
        size: int,
        device: torch.device,
        rooms: Sequence[int] = (),
        overflowed: Tensor | None = None,
        extras: Mapping[Any, Array] | None = None,
    ) -> None:
        self.rooms, self.overflowed, extras = list(rooms), overflowed, extras or {}
        self._sizes = [1, _MASKS, _REALS, size, size % 2, *(-(-array.nbytes // 16) * 2 for array in extras.values())]
        self._row = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        self.key, self._masks, reals, numbers, _, *rest = self._row.split(self._sizes)
        self.extras = {
            name: words.view(torch.from_numpy(np.empty(0, like.dtype)).dtype)[: like.size].view(like.shape)
            for (name, like), words in zip(extras.items(), rest, strict=True)
        }
        self.reals = reals.view(torch.float64)
        self.seeds, self.items = numbers.view(torch.int32).view(2, size).unbind()
        self.slots: Tensor | None = None  # Its own, since a replay takes no lock.
        self.reads: dict[object, object] = {}  # A CUDA graph has the addresses of these, and keeps none alive.
        self._masks_used = 0

    def takes(self, extras: Mapping[Any, Array]) -> bool:
        return all(array.shape == self.extras[name].shape for name, array in extras.items())

    def send(self, batch: Batch, reals: Sequence[float] = (), extras: Mapping[Any, Array] | None = None) -> None:
        """The dropouts' keys come from PyTorch's generator, as they do on the CPU."""
        staged = torch.empty(len(self._row), dtype=torch.int64, pin_memory=True)
        row, size, starts = staged.numpy(), len(self.seeds), np.cumsum([0, *self._sizes])
        row.view(np.uint64)[0] = derive_key(batch.seed, batch.step)
        torch.randint(_MASK_KEYS, (_MASKS,), out=staged[1 : 1 + _MASKS])
        row.view(np.float64)[1 + _MASKS : 1 + _MASKS + len(reals)] = reals
        numbers = row[starts[3] : starts[4]].view(np.int32)
        numbers[:size] = batch.seeds.numpy()
        numbers[size:] = batch.items.numpy() if batch.items is not None and len(batch.items) == size else -1
        for name, start in zip(self.extras, starts[5:], strict=False):
            array = (extras or {})[name]
            row[start:].view(array.dtype)[: array.size] = array.reshape(-1)
        self._row.copy_(staged, non_blocking=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        self._masks_used, token = 0, _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def room_for(count: int) -> int:
    """From the most that trial batches needed."""
    return int(SPARE_SHARE * count) + SPARE_ROWS


def more_room(room: int) -> int:
    return int(_GROWTH * room) + 1


def active_feed() -> StaticInputs | None:
    return _active.get()


def mask_key(device: torch.device) -> Tensor:
    """int64 [1], for one dropout."""
    if (feed := _active.get()) and feed._masks_used < _MASKS:
        feed._masks_used += 1
        return torch.narrow(feed._masks, 0, feed._masks_used - 1, 1)
    if feed or torch.cuda.is_current_stream_capturing():  # A number from the host would be the same in every replay.
        return torch.randint(_MASK_KEYS, (1,), device=device)
    return torch.full((1,), int(torch.randint(_MASK_KEYS, (), device="cpu")), device=device)
