"""Taking the steps on the GPU. The host draws the next steps' chunks while the GPU takes those before."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.chunks import ChunkSampler
from graphmill.models.kge.device.ranking import GpuRanker
from graphmill.models.kge.device.step import CapturedStep
from graphmill.models.kge.device.tables import DeviceTables
from graphmill.models.kge.embeddings import Embeddings
from graphmill.runtime.hardware import Hardware

_PIECE_STEPS, _PIECE_WORDS = 32, 1 << 22


class GpuSteps(GpuRanker):
    """Training and validation share the tables, so they step down together."""

    trains = True

    def __init__(self, embeddings: Embeddings, chunks: ChunkSampler, hardware: Hardware) -> None:
        super().__init__(embeddings, hardware)
        self.chunks, self._host_is_behind = chunks, False
        self._rates = np.array([embeddings.tables[name].lr for name in embeddings.model.widths()])
        self._step: CapturedStep | None = None
        self.attempt(self._captured)

    def take(
        self, first: int, count: int, lr_scale: Callable[[int], float], on_cpu: Callable[[int, int], tuple[float, int]]
    ) -> tuple[float, int]:
        """The sum of the losses, and the number of examples. `on_cpu` takes the steps that no GPU mode can."""
        layout, last, losses, examples = self.chunks.layout, first + count, list[float](), list[int]()
        size = max(1, min(_PIECE_STEPS, _PIECE_WORDS // layout.words))

        def take_rest(tables: DeviceTables) -> None:
            nonlocal first
            step, self._host_is_behind = self._captured(tables), True
            step.loss.zero_()
            try:
                while first < last:
                    staged = torch.empty((min(size, last - first), layout.words), dtype=torch.int32, pin_memory=True)
                    packed, step.taken = self.chunks.pack(first, rows := staged.numpy()), 0
                    rates = rows.view(np.float32)[:, layout.rates : layout.rates + len(self._rates)]
                    rates[...] = np.outer([lr_scale(first + at) for at in range(len(rows))], self._rates)
                    try:
                        step.take(staged)
                    finally:
                        examples.append(packed if step.taken == len(rows) else self._pack(first, step.taken)[1])
                        first += step.taken
            finally:
                losses.append(float(step.loss.cpu().sum()))

        self.attempt(take_rest)
        loss, rest = on_cpu(first, last - first) if first < last else (0.0, 0)
        return sum(losses) + loss, sum(examples) + rest

    def to_host(self) -> None:
        if self.tables and self._host_is_behind:
            self.tables.to_host()
        self._host_is_behind = False

    def from_host(self) -> None:
        if self.tables:
            self.tables.from_host()

    def release(self) -> None:
        self.to_host()
        self.tables = self._step = None

    def _captured(self, tables: DeviceTables) -> CapturedStep:
        self._step = self._step or CapturedStep(tables, self.chunks.layout, torch.from_numpy(self._pack(0, 1)[0]))
        return self._step

    def _pack(self, first: int, count: int) -> tuple[Array, int]:
        rows = np.empty((count, self.chunks.layout.words), np.int32)
        return rows, self.chunks.pack(first, rows)
