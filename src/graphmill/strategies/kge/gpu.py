"""Taking the steps on the GPU. The host draws the next steps' chunks while the GPU takes those before."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from graphmill.models.kge.chunks import ChunkSampler
from graphmill.models.kge.device.ranking import GpuRanker
from graphmill.models.kge.device.step import CapturedStep
from graphmill.models.kge.device.tables import DeviceTables
from graphmill.models.kge.embeddings import Embeddings
from graphmill.runtime.hardware import Hardware

_PIECE_STEPS, _PIECE_WORDS = 32, 1 << 22


class GpuSteps:
    def __init__(self, embeddings: Embeddings, chunks: ChunkSampler, hardware: Hardware) -> None:
        self.chunks, self.tables = chunks, DeviceTables(embeddings, hardware, trains=True)
        self.ranker = GpuRanker(self.tables)
        self._rates = np.array([embeddings.tables[name].lr for name in embeddings.model.widths()])
        self._step, self._host_is_behind = CapturedStep(self.tables, chunks.layout), False
        chunks.pack(0, np.empty((1, chunks.layout.words), np.int32))  # It compiles now, and not within a step.

    def take(self, first: int, count: int, lr_scale: Callable[[int], float]) -> tuple[float, int]:
        """The sum of the losses, and the number of examples."""
        layout, examples, self._host_is_behind = self.chunks.layout, 0, True
        size = max(1, min(_PIECE_STEPS, _PIECE_WORDS // layout.words))
        self._step.loss.zero_()
        for start in range(first, first + count, size):
            steps = range(start, min(first + count, start + size))
            staged = torch.empty((len(steps), layout.words), dtype=torch.int32, pin_memory=True)
            examples += self.chunks.pack(start, rows := staged.numpy())
            rates = rows.view(np.float32)[:, layout.rates : layout.rates + len(self._rates)]
            rates[...] = np.outer([lr_scale(step) for step in steps], self._rates)
            self._step.take(staged)
        return float(self._step.loss.sum()), examples

    def to_host(self) -> None:
        if self._host_is_behind:
            self.tables.to_host()
        self._host_is_behind = False
