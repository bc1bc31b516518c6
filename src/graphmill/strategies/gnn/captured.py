"""The trainer of the modes in which the GPU takes whole steps. If one runs out of memory, it goes on in the next."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from graphmill.kernels.gpu.device import release_memory
from graphmill.runtime.hardware import GpuFailed, has_own_gpus
from graphmill.runtime.loop import StepTotals, Validation
from graphmill.runtime.signals import StopRequest
from graphmill.store.tensors import Arrays
from graphmill.strategies.gnn.bursts import Bursts
from graphmill.strategies.gnn.gpu import GpuOffload
from graphmill.strategies.gnn.gpu_resident import gpu_strategy
from graphmill.strategies.gnn.trainer import GradientTrainer

BURST = 256  # steps between two looks by the host


class CapturedTrainer(GradientTrainer):
    """The host's model and optimiser are brought up to date whenever they are read, so the rest of the run never sees
    the GPU's. Below the resident modes, it is an ordinary trainer."""

    strategy: GpuOffload
    _bursts: Bursts | None = None

    def start(self) -> None:
        super().start()
        if self.hardware.resident:
            by_nccl = has_own_gpus(self.hardware, self.ranks) and torch.distributed.is_nccl_available()
            try:
                with self.hardware.together(self.ranks, starting=True):
                    self._bursts = Bursts(self, self.strategy, by_nccl)
                return
            except GpuFailed as failure:
                cause = str(failure)
            self._step_down(cause)

    def stop(self) -> None:
        self._to_host()
        self._bursts = None
        super().stop()

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        while first < last and self._bursts:
            with self.strategy.recorder.span("step", step=first) as facts, self.strategy.recorder.span("compute"):
                steps, loss_sum, examples, failure = self._bursts.take(first, min(BURST, last - first))
                facts.update(steps=steps, examples=examples)
            if failure:
                self._step_down(failure)
            if steps:
                first += steps
                yield StepTotals(steps, loss_sum, examples, max(self.ranks.all_gather_json(request.signal)))
        if first < last:
            yield from super().steps(first, last, request)

    def validate(self) -> Validation | None:
        self._to_host()
        try:
            return super().validate()
        except GpuFailed as failure:
            cause = str(failure)
        self._step_down(cause)
        return self.validate()

    def weights(self) -> dict[str, Any]:
        self._to_host()
        return super().weights()

    def optimizer_state(self) -> dict[str, Any]:
        self._to_host()
        return super().optimizer_state()

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        self._to_host()
        super().load(weights, optimizer_state)
        if self._bursts:
            self._bursts.from_host()

    def _to_host(self) -> None:
        if self._bursts:
            self._bursts.to_host()

    def _step_down(self, cause: str) -> None:
        self.stop()
        release_memory()
        earlier, self.hardware = self.strategy, self.hardware.step_down(cause)
        self.strategy = gpu_strategy(self.model, self.source, earlier.given, self.hardware)
        self.strategy.recorder = earlier.recorder
        self.start()
