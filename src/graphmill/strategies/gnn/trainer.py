"""The steps of a PyTorch module: backward pass, exchange between ranks, optimiser."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.loop import StepTotals, Validation
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.trace import Recorder
from graphmill.store.tensors import Arrays
from graphmill.strategies.gnn.gradient_exchange import GradientExchange
from graphmill.strategies.gnn.sharded_rows import ShardedRows

_DROPOUT = -2  # Stands where a hop's number would, so that PyTorch's generator has a stream of its own.


class Step(NamedTuple):
    """This rank's share of a batch."""

    loss_sum: float
    examples: int
    edges: int


class ModuleTask(Protocol):
    """It may also have `after_step(batch)`, called after the optimiser, and `extra_state()`, which returns arrays
    that belong in a checkpoint and are restored in place, or `ShardedRows` where each rank has a part of one;
    `held_weights()` gives those for the model's buffers. If it has `looks_ahead` true,
    a batch may be made before the optimiser's step for the one before."""

    model: nn.Module
    optimizer: Adam
    steps_per_epoch: int

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        """An epoch's batches from number `start` on: a function of its arguments alone."""

    def backward(self, batch: Any) -> Step:
        """In one backward pass, leave gradients that, added over the ranks, are those of the batch's mean loss."""

    def validate(self) -> Validation | None: ...


def seed_step(seed: int, step: int) -> None:
    torch.default_generator.manual_seed(int(derive_key(seed, step, _DROPOUT)))


def load_weights(model: nn.Module, weights: Arrays) -> None:
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


class GradientSteps:
    """A `ModuleTask` as a task of the loop."""

    best_in_checkpoint = True
    if_diverged = "Train again with --force and a lower --lr, or with --scaling standard if the features are large."

    def __init__(self, task: ModuleTask, seed: int, ranks: Ranks, recorder: Recorder) -> None:
        self.task, self.seed, self.ranks, self.recorder = task, seed, ranks, recorder
        self.steps_per_epoch, self.validate = task.steps_per_epoch, task.validate
        self._exchange = GradientExchange(task.model, ranks, scalars=3) if ranks.size > 1 else None

    def weights(self) -> dict[str, Any]:
        state = self.task.model.state_dict()
        return {name: tensor.detach().cpu().numpy() for name, tensor in state.items()} | self._held_weights()

    @property
    def sharded_state(self) -> list[str]:
        """The names of the arrays that all ranks take part in saving, and that rank 0 alone needs to load."""
        state = self.optimizer_state() | self._held_weights()
        return [name for name, array in state.items() if isinstance(array, ShardedRows)]

    def optimizer_state(self) -> dict[str, Any]:
        extra: dict[str, Any] = getattr(self.task, "extra_state", dict)()
        return self.task.optimizer.state | {f"extra/{name}": array for name, array in extra.items()}

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        for name, rows in (held := self._held_weights()).items():
            rows.load(weights.get(name))
        load_weights(self.task.model, {**weights, **{name: rows.local for name, rows in held.items()}})
        if optimizer_state is not None:
            for name, array in self.optimizer_state().items():
                if isinstance(array, ShardedRows):
                    array.load(optimizer_state.get(name))
                else:
                    array[...] = optimizer_state[name]

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        self.task.model.train()
        with (
            torch.random.fork_rng([]),
            closing(self.task.batches(*divmod(first, self.steps_per_epoch))) as batches,
            self._exchange.during_backward() if self._exchange else nullcontext(),
        ):
            made: list[Any] = []  # the next batch, if the step before has made it
            ahead = self._exchange is not None and getattr(self.task, "looks_ahead", False)
            for step in range(first, last):
                yield self._step(step, batches, made, ahead and step + 1 < last, request)

    def _held_weights(self) -> dict[str, ShardedRows]:
        held: dict[str, ShardedRows] = getattr(self.task, "held_weights", dict)()
        return held

    def _step(
        self, step: int, batches: Generator[Any, None, None], made: list[Any], look_ahead: bool, request: StopRequest
    ) -> StepTotals:
        span = self.recorder.span
        with span("step", step=step) as facts:
            if not made:
                with span("wait"):
                    made.append(next(batches))
            batch = made.pop()
            with span("compute"):
                seed_step(self.seed, step)
                share = self.task.backward(batch)
                if self._exchange:  # Losses, examples and a request to stop ride along, so all stop at one step.
                    self._exchange.send_rest([share.loss_sum, share.examples, bool(request.signal)])
            if look_ahead:  # The last gradients travel meanwhile, and a rank that is early loses no time.
                with span("wait"):
                    made.append(next(batches))
            facts.update(examples=share.examples, edges=share.edges)
            whole = self._all_reduce(share, request.signal)
            if math.isfinite(whole.loss_sum):
                with span("compute"):
                    self.task.optimizer.step()
                    if after_step := getattr(self.task, "after_step", None):
                        after_step(batch)
        return whole

    def _all_reduce(self, share: Step, signal: int) -> StepTotals:
        if self._exchange is None:
            return StepTotals(1, share.loss_sum, share.examples, signal)
        with self.recorder.span("exchange", bytes=self._exchange.bytes):
            loss_sum, examples, requests = self._exchange.finish()
        return StepTotals(1, loss_sum, round(examples), (signal or 15) if requests else 0)
