"""The steps of a PyTorch module: backward pass, exchange between ranks, optimiser."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.loop import Advance, Validation
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.tensors import Arrays
from graphmill.runtime.trace import Recorder

_DROPOUT = -2  # Stands where a hop's number would, so that PyTorch's generator has a stream of its own.


class Step(NamedTuple):
    """This rank's share of a batch."""

    loss_sum: float
    examples: int
    edges: int


class ModuleTask(Protocol):
    """It may also have `after_step(batch)`, called after the optimiser, and `extra_state()`, which returns arrays
    that belong in a checkpoint and are restored in place."""

    model: nn.Module
    optimizer: Adam
    steps_per_epoch: int

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        """An epoch's batches from number `start` on: a function of its arguments alone."""

    def backward(self, batch: Any) -> Step:
        """Leave gradients on the model that, added over the ranks, are those of the whole batch's mean loss."""

    def validate(self) -> Validation | None: ...


def load_weights(model: nn.Module, weights: Arrays) -> None:
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


class GradientSteps:
    """A `ModuleTask` as a task of the loop."""

    best_in_checkpoint = True
    if_diverged = "Train again with --force and a lower --lr, or with --scaling standard if the features are large."

    def __init__(self, task: ModuleTask, seed: int, ranks: Ranks, recorder: Recorder) -> None:
        self.task, self.seed, self.ranks, self.recorder = task, seed, ranks, recorder
        self.steps_per_epoch, self.validate = task.steps_per_epoch, task.validate

    def weights(self) -> Arrays:
        return {name: tensor.detach().cpu().numpy() for name, tensor in self.task.model.state_dict().items()}

    def optimizer_state(self) -> Arrays:
        extra: Arrays = getattr(self.task, "extra_state", dict)()
        return self.task.optimizer.state | {f"extra/{name}": array for name, array in extra.items()}

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        load_weights(self.task.model, weights)
        if optimizer_state is not None:
            for name, array in self.optimizer_state().items():
                array[...] = optimizer_state[name]

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[Advance, None, None]:
        self.task.model.train()
        with torch.random.fork_rng([]), closing(self.task.batches(*divmod(first, self.steps_per_epoch))) as batches:
            for step in range(first, last):
                yield self._step(step, batches, request)

    def _step(self, step: int, batches: Generator[Any, None, None], request: StopRequest) -> Advance:
        span = self.recorder.span
        with span("step", step=step) as facts:
            with span("wait"):
                batch = next(batches)
            with span("compute"):
                torch.default_generator.manual_seed(int(derive_key(self.seed, step, _DROPOUT)))
                share = self.task.backward(batch)
            facts.update(examples=share.examples, edges=share.edges)
            whole = self._exchange(share, request.signal)
            if math.isfinite(whole.loss_sum):
                with span("compute"):
                    self.task.optimizer.step()
                    if after_step := getattr(self.task, "after_step", None):
                        after_step(batch)
        return whole

    def _exchange(self, share: Step, signal: int) -> Advance:
        """Add up the ranks' gradients, losses and examples. A request to stop rides along, so all stop at one step."""
        if self.ranks.size == 1:
            return Advance(1, share.loss_sum, share.examples, signal)
        gradients = [
            parameter.grad.view(-1) for parameter in self.task.model.parameters() if parameter.grad is not None
        ]
        flat = torch.cat([*gradients, torch.tensor([share.loss_sum, share.examples, bool(signal)])])
        with self.recorder.span("exchange", bytes=flat.nbytes):
            self.ranks.add_up(flat)
        *parts, extras = flat.split([*map(len, gradients), 3])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part)
        loss_sum, examples, requests = extras.tolist()
        return Advance(1, loss_sum, round(examples), (signal or 15) if requests else 0)
