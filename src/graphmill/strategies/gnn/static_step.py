"""A model's loss on a padded batch, in shapes that never change. This is that of a stack; see also `encoder_step`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch
from graphmill.sampling.device.static_inputs import StaticInputs, more_room, room_for
from graphmill.store import FEATURES
from graphmill.strategies.gnn.gpu import GpuOffload
from graphmill.strategies.gnn.gpu_resident import GpuResident
from graphmill.tasks.base import Task
from graphmill.tasks.supervised import SupervisedTask


class StaticStep:
    rooms: Sequence[int] = ()  # those of `StaticInputs`

    def __init__(self, task: Task, strategy: GpuOffload) -> None:
        self.task, self.model, self.device = task, strategy.model, strategy.hardware.device
        if isinstance(task, SupervisedTask):
            self._labels = task.target.wanted(task.training_labels).to(self.device)
            self._class_weights = None if task.class_weights is None else task.class_weights.to(self.device)

    def grow(self) -> None:
        """After a step that needed more room."""
        self.rooms = [more_room(room) for room in self.rooms]

    def extras(self, batch: Batch) -> dict[Hashable, Array]:
        """What the host sends for a batch, besides its seeds."""
        return {}

    def loss_sum(self, weights: dict[str, Tensor], feed: StaticInputs) -> tuple[Tensor, list[Tensor]]:
        """And the rows of embedding tables that it read."""
        raise NotImplementedError

    def update_tables(self, gradients: Sequence[Tensor], overflowed: Tensor) -> None:
        """With the gradients of those rows."""

    def tables(self) -> list[tuple[Tensor, Array]]:
        """Each array of theirs, on the GPU and on the host."""
        return []

    def _supervised_loss(self, logits: Tensor, feed: StaticInputs) -> Tensor:
        assert isinstance(self.task, SupervisedTask)
        return self.task.target.loss_sum(logits.float(), self._labels.index_select(0, feed.items), self._class_weights)


class StackStep(StaticStep):
    def __init__(self, task: Task, strategy: GpuResident, trials: Sequence[Batch]) -> None:
        super().__init__(task, strategy)
        self._stages = strategy.device_stages()
        added = [[block.num_src - block.num_dst for block in self._sampled(batch).blocks[::-1]] for batch in trials]
        self.rooms = [room_for(count) for count in np.max(added, 0)]

    def loss_sum(self, weights: dict[str, Tensor], feed: StaticInputs) -> tuple[Tensor, list[Tensor]]:
        batch = self._sampled(Batch(feed.seeds, 0, 0))
        logits = torch.func.functional_call(self.model.module, weights, (batch.blocks, batch[FEATURES]))
        return self._supervised_loss(logits, feed), []

    def _sampled(self, seeds: Batch) -> Batch:
        batch = Batch(seeds.seeds, seeds.step, seeds.seed)  # So that a trial's blocks are not kept.
        for stage in self._stages:
            stage(batch)
        return batch
