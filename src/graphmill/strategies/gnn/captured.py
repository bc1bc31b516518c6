"""A stack's whole step as one CUDA graph: sampling, gather, model, loss and Adam, without a wait for the host.

Blocks are padded to the room that trial batches needed. A step that needs more is not taken, nor is any after it,
until the host has looked in. Then the room grows, and those steps are taken again.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.adam import rates
from graphmill.kernels.gpu.adam import adam_step
from graphmill.kernels.gpu.device import CudaGraphs
from graphmill.runtime.loop import StepTotals
from graphmill.runtime.signals import StopRequest
from graphmill.sampling import Batch
from graphmill.sampling.device.static_inputs import StaticInputs
from graphmill.sources.base import WHOLE_SIZE
from graphmill.store import FEATURES
from graphmill.strategies.gnn.gpu_resident import GpuResident
from graphmill.strategies.gnn.trainer import GradientTrainer, seed_step
from graphmill.tasks.supervised import SupervisedTask

BURST = 256  # steps between two looks by the host
SPARE_SHARE, SPARE_ROWS = 1.04, 256
_TRIALS, _GROWTH = 8, 1.25


class CapturedTrainer(GradientTrainer):
    """Between bursts the host's model and optimiser are up to date, so the rest of the run never sees the GPU's."""

    task: SupervisedTask
    strategy: GpuResident

    def start(self) -> None:
        super().start()
        task, self.device, self._parameters = self.task, self.hardware.device, self.optimizer.parameters
        self._sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._state = torch.zeros(3, sum(self._sizes), device=self.device)  # the weights and Adam's two moments
        self._gradient = torch.zeros(sum(self._sizes) + 2, device=self.device)  # It ends with the loss and a flag.
        self._totals = torch.zeros(2, dtype=torch.float64, device=self.device)  # of the steps taken: loss, count
        self._overflowed = torch.zeros(1, device=self.device)
        target, weights = task.target, task.class_weights
        self._labels = target.wanted(task.training_labels).to(self.device)
        self._class_weights = None if weights is None else weights.to(self.device)
        self._graphs, self._stages = CudaGraphs(self.device), self.strategy.device_stages()
        self._replays: dict[int, tuple[StaticInputs, Callable[[], None]]] = {}
        own_gpus = self.ranks.all_gather_json(self.ranks.local_size <= torch.cuda.device_count())
        self._by_nccl = all(own_gpus) and torch.distributed.is_nccl_available()  # It refuses ranks that share a GPU.
        self.rooms = self._try_rooms()
        self._record()

    def stop(self) -> None:
        for name in "_replays", "_graphs", "_state", "_gradient", "_labels", "_stages":
            vars(self).pop(name, None)
        super().stop()

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        while first < last:
            with self.strategy.recorder.span("step", step=first) as facts, self.strategy.recorder.span("compute"):
                taken = self._burst(first, min(BURST, last - first), request)
                facts.update(steps=taken.steps, examples=taken.examples)
            first += taken.steps
            yield taken

    def _burst(self, first: int, count: int, request: StopRequest) -> StepTotals:
        optimizer, whole_sizes = self.optimizer, list[int]()
        self._state.copy_(torch.from_numpy(np.stack([np.concatenate(part) for part in self._on_host()])))
        self._totals.zero_()
        while len(whole_sizes) < count:
            with closing(self._seeds(first + len(whole_sizes))) as batches, torch.random.fork_rng([]):
                for batch in islice(batches, count - len(whole_sizes)):
                    whole_sizes.append(batch[WHOLE_SIZE])
                    self._replay(batch, int(optimizer.state["steps"][0]) + len(whole_sizes))
            self.ranks.synchronize()
            loss_sum, taken = self._totals.tolist()  # the one wait
            if taken < len(whole_sizes):
                del whole_sizes[int(taken) :]
                self.rooms = [int(_GROWTH * room) + 1 for room in self.rooms]
                self._record()
        for own, flat in zip(self._on_host(), self._state.cpu().numpy(), strict=True):
            for array, values in zip(own, np.split(flat, np.cumsum(self._sizes)[:-1]), strict=True):
                array[...] = values
        optimizer.state["steps"] += count
        return StepTotals(count, loss_sum, sum(whole_sizes), max(self.ranks.all_gather_json(request.signal)))

    def _replay(self, batch: Batch, number: int) -> None:
        feed, replay = self._replays[len(batch.seeds)]
        seed_step(self.seed, batch.step)
        feed.send(batch, [*rates(number, self.optimizer.lr), 1 / batch[WHOLE_SIZE]])
        replay()
        if self.ranks.size > 1:
            summed = self._gradient if self._by_nccl else self._gradient.cpu()
            self.ranks.all_reduce(summed)
            self._gradient.copy_(summed)
            self._update(feed)

    def _work(self, feed: StaticInputs) -> None:
        """It is what the graph holds."""
        pieces = zip(self._parameters.items(), self._state[0].split(self._sizes), strict=True)
        weights = {name: flat.view(like.shape).detach().requires_grad_() for (name, like), flat in pieces}
        with feed.active(), torch.enable_grad():
            batch = self._sampled(Batch(feed.seeds, 0, self.seed))
            logits = torch.func.functional_call(self.model.module, weights, (batch.blocks, batch[FEATURES])).float()
            loss = self.task.target.loss_sum(logits, self._labels.index_select(0, feed.items), self._class_weights)
            gradients = torch.autograd.grad(loss, list(weights.values()), feed.reals[2].float(), materialize_grads=True)
        flat = [gradient.reshape(-1) for gradient in (*gradients, loss.detach(), self._overflowed)]
        torch.cat(flat, out=self._gradient)
        if self.ranks.size == 1:
            self._update(feed)

    def _update(self, feed: StaticInputs) -> None:
        adam_step(self._state, self._gradient, feed.reals, self._totals, self.optimizer.weight_decay)

    def _record(self) -> None:
        """A graph for a whole batch, and one for an epoch's short last one."""
        self.model.module.train()
        self._replays.clear()
        self._overflowed.fill_(1)  # So a rehearsal changes nothing.
        for step in sorted({0, self.steps_per_epoch - 1}):
            with closing(self._seeds(step)) as batches, torch.random.fork_rng([]):
                batch = next(batches)
                feed = StaticInputs(len(batch.seeds), self.device, self.rooms, self._overflowed)
                feed.send(batch)
            if not len(batch.seeds):  # There are fewer seeds than ranks.
                self._replays[0] = feed, self._nothing
            elif len(batch.seeds) not in self._replays:
                self._graphs.warm_up(lambda: self._work(feed))  # noqa: B023
                self._replays[len(batch.seeds)] = feed, self._graphs.capture(lambda: self._work(feed))[0]  # noqa: B023
        self._overflowed.zero_()

    def _nothing(self) -> None:
        self._gradient.zero_()[-1:].copy_(self._overflowed)

    def _try_rooms(self) -> list[int]:
        """For each hop from the seeds on. The last needs a numbering only for dropout on the input."""
        with closing(self._seeds(0)) as batches:
            trials = (self._sampled(batch).blocks[::-1] for batch in islice(batches, _TRIALS))
            added = np.max([[block.num_src - block.num_dst for block in blocks] for blocks in trials], 0)
        return [int(SPARE_SHARE * count) + SPARE_ROWS for count in added]

    def _sampled(self, batch: Batch) -> Batch:
        for stage in self._stages:
            stage(batch)
        return batch

    def _seeds(self, step: int) -> Generator[Batch, None, None]:
        return self.strategy.shared(self.task.seeds(0)).epoch(*divmod(step, self.steps_per_epoch))

    def _on_host(self) -> Iterable[list[np.ndarray]]:
        """Flat views, in the order of `_state`."""
        yield [_flat(parameter) for parameter in self._parameters.values()]
        for moment in "mean", "square":
            yield [self.optimizer.state[f"{name}.{moment}"] for name in self._parameters]


def _flat(parameter: Tensor) -> np.ndarray:
    return parameter.detach().view(-1).numpy()
