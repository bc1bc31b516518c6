"""`capture`: a user's own step, with its sampling, as one CUDA graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphmill.kernels.gpu.graphs import CudaGraphs
from graphmill.sampling.batch import Batch
from graphmill.sampling.checks import check_nodes
from graphmill.sampling.device.static_inputs import StaticInputs
from graphmill.sampling.pipeline import Batches
from graphmill.support.errors import InputError

_REHEARSALS = 2  # ordinary steps first, in which the optimiser makes its state
_MOST_SIZES = 4  # Each size of batch has a graph, and memory, of its own.

log = logging.getLogger("graphmill")


def capture(step: Callable[[Batch], Any], batches: Batches) -> CapturedSteps:
    """Run `step(batch)` and the stages after `.to("cuda")` as one CUDA graph, which never waits for the host.

    Each `for` loop over the result runs the next epoch, and yields what `step` returns, detached. `step` must do the
    same GPU work each time, and its Python runs only for the first few batches. The optimiser needs
    `capturable=True`. Where the pipeline does not sample on a GPU, these are ordinary steps.
    """
    return CapturedSteps(step, batches)


@dataclass
class _Size:
    feed: StaticInputs
    rehearsed: int = 0
    replay: Callable[[], None] | None = None
    result: Any = None


class CapturedSteps:
    def __init__(self, step: Callable[[Batch], Any], batches: Batches) -> None:
        self._step, self._batches, self._parts = step, batches, batches._around_move()
        self._sizes: dict[int, _Size] = {}
        self._next_epoch = 0
        if self._parts:
            self._graphs = CudaGraphs(self._parts.device)
        elif batches._move and batches._move.device.type != "cpu":
            log.warning("the steps are not captured: that needs Triton, and uniform sampling after .to(device)")

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def epoch(self, number: int, start: int = 0) -> Iterator[Any]:
        with closing((self._parts.before if self._parts else self._batches).epoch(number, start)) as batches:
            for batch in batches:
                yield _copied(self._replayed(batch) if self._parts else self._step(batch))

    def _replayed(self, batch: Batch) -> Any:
        assert self._parts
        count = len(check_nodes(batch.seeds.numpy().astype("int64"), self._parts.graph))
        if batch.data or batch.blocks:
            raise InputError("only the seeds go into a captured step. Put the stages that add more after .to(device).")
        if count not in self._sizes and len(self._sizes) < _MOST_SIZES:
            self._sizes[count] = _Size(StaticInputs(count, self._parts.device))
        size = self._sizes.get(count) or _Size(StaticInputs(count, self._parts.device))
        size.feed.send(batch)
        work = partial(self._padded_step, size.feed, batch)
        if size.rehearsed < _REHEARSALS:
            size.rehearsed += 1
            with nn.modules.module.register_module_forward_pre_hook(partial(_refuse_batch_norm, count)):
                return self._graphs.warm_up(work)
        if size.replay is None and not self._graphs.can_capture:
            return work()
        if size.replay is None:
            size.replay, size.result = self._graphs.capture(work)
        size.replay()
        return size.result

    def _padded_step(self, feed: StaticInputs, like: Batch) -> Any:
        assert self._parts
        with feed.active():
            batch = Batch(feed.seeds.long(), like.step, like.seed, node_type=like.node_type, items=feed.items.long())
            for stage in self._parts.after:
                batch = stage(batch)
            return _mapped(self._step(batch), Tensor.detach)


def _refuse_batch_norm(seeds: int, module: nn.Module, arguments: tuple[Any, ...]) -> None:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm) or getattr(module, "kind", None) == "batch"
    if is_norm and module.training and arguments and len(arguments[0]) != seeds:
        raise InputError("a batch norm would count a captured step's padding. Use a layer norm, or a plain loop.")


def _copied(result: Any) -> Any:
    return _mapped(result, lambda tensor: torch.clone(tensor.detach()))


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if type(value) is dict:
        return {name: _mapped(item, change) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value
