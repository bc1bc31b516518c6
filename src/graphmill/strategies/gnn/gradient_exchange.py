"""Adding up the ranks' gradients while the backward pass is still making the rest.

That pass goes from the last layer to the first, and the first, which has by far the most rows, takes the longest. So
each layer's gradients leave as soon as they are whole, and only the first layer's are left when it ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from graphmill.runtime.ranks import Ranks

_LEAST_BYTES = 32 << 10  # A smaller layer travels with the next: a message has a cost of its own.


@dataclass
class _Bucket:
    parameters: list[nn.Parameter]
    flat: Tensor
    views: list[Tensor]  # of `flat`, one for each parameter
    rest: Tensor  # what follows them

    @classmethod
    def of(cls, parameters: list[nn.Parameter], extra: int) -> _Bucket:
        sizes = [parameter.numel() for parameter in parameters]
        flat = parameters[0].new_zeros(sum(sizes) + extra)
        *parts, rest = flat.split([*sizes, extra])
        return cls(parameters, flat, [part.view_as(like) for part, like in zip(parts, parameters, strict=True)], rest)

    def fill(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            elif view.is_cpu:  # PyTorch's copy would wake its threads, which then spin against the kernels'.
                view.numpy()[...] = parameter.grad.numpy()
            else:
                view.copy_(parameter.grad)


class GradientExchange:
    """`scalars` more numbers are added up with each step's last message."""

    def __init__(self, model: nn.Module, ranks: Ranks, scalars: int) -> None:
        self.ranks, self.scalars = ranks, scalars
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        *early, last = _by_layer(model)
        # The last also counts, for each parameter, the ranks that had a gradient for it.
        self.buckets = [*(_Bucket.of(group, 0) for group in early), _Bucket.of(last, len(self.parameters) + scalars)]
        self.bytes = sum(bucket.flat.nbytes for bucket in self.buckets)
        self._sent: list[Callable[[], None]] = []

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for bucket in self.buckets[:-1]:
                for parameter in bucket.parameters:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(self._send_what_is_whole).remove)
            yield

    def send_rest(self, scalars: Sequence[float]) -> None:
        """After the backward pass."""
        had = [parameter.grad is not None for parameter in self.parameters]
        self.buckets[-1].rest.copy_(torch.tensor([*had, *scalars]))
        while len(self._sent) < len(self.buckets):
            self._send_next()

    def finish(self) -> list[float]:
        """Leave the sums as the gradients, until the next step's are sent, and return the scalars' sums."""
        while self._sent:
            self._sent.pop(0)()
        sums: list[float] = self.buckets[-1].rest.tolist()
        used = {id(parameter) for parameter, ranks in zip(self.parameters, sums, strict=False) if ranks}
        for bucket in self.buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = view if id(parameter) in used else None
        return sums[len(self.parameters) :]

    def _send_what_is_whole(self, _: Tensor) -> None:
        """Always in the buckets' order, which is the same on every rank even where that of the gradients is not."""
        for bucket in self.buckets[len(self._sent) : -1]:
            if any(parameter.grad is None for parameter in bucket.parameters):
                return
            self._send_next()

    def _send_next(self) -> None:
        bucket = self.buckets[len(self._sent)]
        bucket.fill()
        self._sent.append(self.ranks.start_all_reduce(bucket.flat))


def _by_layer(model: nn.Module) -> list[list[nn.Parameter]]:
    """The parameters of each module, the last module's first."""
    groups: list[list[nn.Parameter]] = [[]]
    visible: set[int] = set()
    for module in reversed(list(model.modules())):
        own = [one for one in module.parameters(recurse=False) if one.requires_grad and id(one) not in visible]
        visible.update(map(id, own))
        if own and sum(parameter.nbytes for parameter in groups[-1]) >= _LEAST_BYTES:
            groups.append([])
        groups[-1] += own
    return groups
