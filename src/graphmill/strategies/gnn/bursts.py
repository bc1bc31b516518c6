"""Whole steps as CUDA graphs: sampling, gather, model, loss and Adam, without a wait for the host.

Blocks are padded to the room that trial batches needed. A step that needs more is not taken, nor is any after it,
until the host has looked in. Then the room grows, and those steps are taken again.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.adam import rates
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.gpu import is_out_of_memory
from graphmill.kernels.gpu.adam import adam_step
from graphmill.kernels.gpu.graphs import CudaGraphs, Work
from graphmill.runtime.hardware import GpuFailed
from graphmill.sampling import Batch
from graphmill.sampling.device.static_inputs import StaticInputs
from graphmill.sources.base import WHOLE_SIZE
from graphmill.strategies.gnn.encoder_step import EncoderStep
from graphmill.strategies.gnn.gpu import GpuOffload
from graphmill.strategies.gnn.gpu_resident import GpuResident
from graphmill.strategies.gnn.static_step import StackStep
from graphmill.strategies.gnn.trainer import GradientTrainer, seed_step

_TRIALS = 8


class Burst(NamedTuple):
    """The steps that were taken, over all ranks; and why there were no more, if the GPU ran out of memory."""

    steps: int
    loss_sum: float
    examples: int
    failure: str


class Bursts:
    """It has the weights, their moments and the learned rows on the GPU. Making one is no collective."""

    def __init__(self, trainer: GradientTrainer, strategy: GpuOffload, by_nccl: bool) -> None:
        self._trainer, self._strategy, self._by_nccl = trainer, strategy, by_nccl
        self.device, self.ranks, self._optimizer = strategy.hardware.device, trainer.ranks, trainer.optimizer
        self._sizes = [parameter.numel() for parameter in self._optimizer.parameters.values()]
        self._state = torch.zeros(3, sum(self._sizes), device=self.device)  # the weights and Adam's two moments
        self._gradient = torch.zeros(sum(self._sizes) + 2, device=self.device)  # It ends with the loss and a flag.
        self._totals = torch.zeros(2, dtype=torch.float64, device=self.device)  # of the steps taken: loss, count
        self._overflowed, self._graphs = torch.zeros(1, device=self.device), CudaGraphs(self.device)
        self._replays: dict[int, tuple[StaticInputs, Work]] = {}
        self._used: set[str] = set()  # The host's Adam leaves the other weights alone.
        self._ran_out = self._host_is_behind = False
        with closing(self._seeds(0)) as batches:
            trials = list(islice(batches, _TRIALS))
        is_stack = isinstance(strategy, GpuResident)
        self.step = (StackStep if is_stack else EncoderStep)(trainer.task, strategy, trials)  # type: ignore[arg-type]
        self.from_host()
        self._record()

    def take(self, first: int, count: int) -> Burst:
        whole_sizes, failure, self._host_is_behind = list[int](), "", True
        self._totals.zero_()
        while len(whole_sizes) < count and not failure:
            # Plain PyTorch waits for the GPU, and behind NCCL that wait would never miss a dead rank.
            self._by_nccl = all(self.ranks.all_gather_json(self._by_nccl and self._graphs.can_capture))
            with closing(self._seeds(first + len(whole_sizes))) as batches, torch.random.fork_rng([]):
                for batch in islice(batches, count - len(whole_sizes)):
                    whole_sizes.append(batch[WHOLE_SIZE])
                    self._replay(batch, int(self._optimizer.state["steps"][0]) + len(whole_sizes))
            self.ranks.synchronize()
            loss_sum, taken = self._totals.tolist()  # the one wait
            if taken < len(whole_sizes):  # The flag is summed with the gradients, so every rank comes here.
                del whole_sizes[int(taken) :]
                failure = self._make_room()
        self._optimizer.state["steps"] += len(whole_sizes)
        return Burst(len(whole_sizes), loss_sum, sum(whole_sizes), failure)

    def from_host(self) -> None:
        rows = zip(*(arrays for _, arrays in self._on_host()), strict=True)
        self._state.copy_(torch.from_numpy(np.stack([np.concatenate(row) for row in rows])))
        for placed, array in self.step.tables():
            placed.copy_(torch.from_numpy(array))

    def to_host(self) -> None:
        if self._host_is_behind:
            parts = np.split(self._state.cpu().numpy(), np.cumsum(self._sizes)[:-1], 1)
            for (name, arrays), part in zip(self._on_host(), parts, strict=True):
                for array, values in zip(arrays, part, strict=True) if name in self._used else ():
                    array[...] = values
            for placed, array in self.step.tables():
                torch.from_numpy(array).copy_(placed)
        self._host_is_behind = False

    def _make_room(self) -> str:
        try:
            with self._strategy.hardware.together(self.ranks):
                if self._ran_out:
                    raise torch.cuda.OutOfMemoryError
                self.step.grow()
                self._record()
        except GpuFailed as failure:
            return str(failure)
        return ""

    def _replay(self, batch: Batch, number: int) -> None:
        """A rank whose step is void still takes part in the sum, which voids that of the others."""
        feed, replay = self._replays[len(batch.seeds)]
        seed_step(self._trainer.seed, batch.step)
        extras, reals = self.step.extras(batch) if len(batch.seeds) else {}, self._reals(batch, number)
        try:
            if fits := feed.takes(extras) and not self._ran_out:
                feed.send(batch, reals, extras)
                replay()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            fits, self._ran_out = False, True
        if not fits:
            self._overflowed.fill_(1)
            self._nothing()
        if self.ranks.size > 1:
            summed = self._gradient if self._by_nccl else self._gradient.cpu()
            self.ranks.all_reduce(summed)
            self._gradient.copy_(summed)
            self._update(feed)

    def _reals(self, batch: Batch, number: int) -> list[float]:
        return [*rates(number, self._trainer.learning_rate(batch.step)), 1 / batch[WHOLE_SIZE]]

    def _work(self, feed: StaticInputs) -> None:
        """It is what the graph holds."""
        pieces = zip(self._optimizer.parameters.items(), self._state[0].split(self._sizes), strict=True)
        weights = {name: flat.view(like.shape).detach().requires_grad_() for (name, like), flat in pieces}
        with feed.active(), torch.enable_grad():
            loss, rows = self.step.loss_sum(weights, feed)
            gradients = torch.autograd.grad(loss, [*weights.values(), *rows], feed.reals[2].float(), allow_unused=True)
        found = {name: gradient for name, gradient in zip(weights, gradients, strict=False) if gradient is not None}
        self._used |= found.keys()
        flat = [found[name] if name in found else torch.zeros_like(weight) for name, weight in weights.items()]
        torch.cat([part.reshape(-1) for part in (*flat, loss.detach(), self._overflowed)], out=self._gradient)
        self.step.update_tables(gradients[len(weights) :], self._overflowed)
        if self.ranks.size == 1:
            self._update(feed)

    def _update(self, feed: StaticInputs) -> None:
        adam_step(self._state, self._gradient, feed.reals, self._totals, self._optimizer.weight_decay)

    def _record(self) -> None:
        """A graph for a whole batch, and one for an epoch's short last one."""
        self._trainer.model.module.train()
        self._replays.clear()
        self._overflowed.fill_(1)  # So a rehearsal changes nothing.
        examples: dict[int, Batch] = {}
        for step in sorted({0, self._trainer.steps_per_epoch - 1}):
            with closing(self._seeds(step)) as batches:
                examples.setdefault(len((batch := next(batches)).seeds), batch)
        for size, batch in examples.items():
            extras = self.step.extras(batch) if size else {}
            feed = StaticInputs(size, self.device, self.step.rooms, self._overflowed, extras)
            send = partial(self._send_example, feed, batch, extras)
            send()
            if size:
                self._graphs.warm_up(work := partial(self._work, feed))
                model = self._trainer.model
                form = repr((size, model.settings, model.spec, self._strategy.hardware.mode))
                self._replays[size] = feed, self._graphs.checked(work, partial(self._trial, send), form)
            else:  # There are fewer seeds than ranks.
                self._replays[0] = feed, self._nothing
                self._nothing()
            # Among ranks the update is not in the graph, so it is checked here.
            self._graphs.warm_up(partial(self._update, feed))
        self._overflowed.zero_()

    def _send_example(self, feed: StaticInputs, batch: Batch, extras: dict[Hashable, Array], later: int = 0) -> None:
        with torch.random.fork_rng([]):
            seed_step(self._trainer.seed, later)
            feed.send(replace(batch, step=batch.step + later), self._reals(batch, 1), extras)

    def _trial(self, send: Callable[[int], None], work: Work) -> list[Tensor]:
        """With other draws than at the recording, so that a number which was fixed then shows."""
        send(1)
        self._gradient[:-1].zero_()
        work()
        return list(self._gradient[:-1].cpu().split([sum(self._sizes), 1]))

    def _nothing(self) -> None:
        self._gradient.zero_()[-1:].copy_(self._overflowed)

    def _seeds(self, step: int) -> Generator[Batch, None, None]:
        epoch, start = divmod(step, self._trainer.steps_per_epoch)
        return self._strategy.shared(self._trainer.task.seeds(epoch)).map(_with_own_seeds).epoch(epoch, start)

    def _on_host(self) -> Iterator[tuple[str, list[Array]]]:
        """Flat views of each parameter and its moments."""
        for name, parameter in self._optimizer.parameters.items():
            moments = (self._optimizer.state[f"{name}.{moment}"] for moment in ("mean", "square"))
            yield name, [parameter.detach().view(-1).numpy(), *moments]


def _with_own_seeds(batch: Batch) -> None:
    """A rank's share of pairs keeps the whole batch's until it is sampled."""
    batch.seeds = batch.pairs.sources if batch.pairs else batch.seeds
