"""The steps of a neural model under a strategy: backward pass, exchange between ranks, optimiser."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from graphmill.inference.base import InferenceOptions
from graphmill.inference.layerwise import room_for_layers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.base import NeuralModel
from graphmill.ranking.decoder import Decoder
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.loop import Schedule, StepTotals
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.trace import Recorder
from graphmill.sampling import Batch
from graphmill.sources.base import WHOLE_SIZE, GraphSource, items_of
from graphmill.store.tensors import Arrays
from graphmill.strategies.gnn.base import Strategy
from graphmill.strategies.gnn.gradient_exchange import GradientExchange
from graphmill.strategies.gnn.sharded_rows import ShardedRows
from graphmill.strategies.trainer import Trainer
from graphmill.tasks.base import Task
from graphmill.tasks.examples.base import ExampleQuery
from graphmill.tasks.targets import Metrics

_WARM_UP = 0.1  # of the steps
_DROPOUT = -2  # Stands where a hop's number would, so that PyTorch's generator has a stream of its own.


class StepOutput(NamedTuple):
    """This rank's share of a batch."""

    loss_sum: float
    examples: int
    edges: int


def seed_step(seed: int, step: int) -> None:
    torch.default_generator.manual_seed(int(derive_key(seed, step, _DROPOUT)))


def linear_schedule(step: int, steps: int) -> float:
    """The share of the learning rate: it warms up, and then falls to nothing."""
    return min(1, (step + 1) / (_WARM_UP * steps), (steps - step) / ((1 - _WARM_UP) * steps))


class GradientTrainer(Trainer):
    model: NeuralModel

    def __init__(self, task: Task, strategy: Strategy, validation: GraphSource | None = None) -> None:
        """With `validation`, the epochs are compared on samples of that source, and not by exact inference."""
        super().__init__(task, strategy.model, strategy.source)
        self.strategy, self.hardware, self.seed, self._validation = (
            strategy,
            strategy.hardware,
            self.source.sampling.seed,
            validation,
        )
        module, settings = self.model.module, self.model.settings
        self.optimizer = Adam(module, settings.lr, settings.weight_decay)
        self._exchange = GradientExchange(module, self.ranks, scalars=3) if self.ranks.size > 1 else None

    def start(self) -> None:
        self.strategy.start(self.task.seeds)
        state = self.optimizer_state() | self.strategy.sharded_weights()
        self.sharded_state = [name for name, array in state.items() if isinstance(array, ShardedRows)]

    def record_with(self, recorder: Recorder) -> None:
        self.strategy.recorder = recorder

    def stop(self) -> None:
        self.strategy.stop()

    def weights(self) -> dict[str, Any]:
        return super().weights() | self.strategy.sharded_weights()

    def optimizer_state(self) -> dict[str, Any]:
        return self.optimizer.state | {
            f"extra/{name}": array for name, array in self.strategy.optimizer_state().items()
        }

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        for name, rows in (sharded := self.strategy.sharded_weights()).items():
            rows.load(weights.get(name))
        self.model.load({**weights, **{name: rows.local for name, rows in sharded.items()}})
        if optimizer_state is not None:
            for name, array in self.optimizer_state().items():
                if isinstance(array, ShardedRows):
                    array.load(optimizer_state.get(name))
                else:
                    array[...] = optimizer_state[name]

    def inference_options(self, scratch: Path | None = None) -> InferenceOptions:
        """Only the CPU's inference keeps to a limit."""
        limit, kept = self.strategy.resources.memory, self.model.retained_bytes(self.source)
        room = room_for_layers(self.source.graph, limit, self.ranks.local_size, kept)
        return InferenceOptions(room, scratch, Hardware() if limit else self.hardware)

    def results(self) -> dict[str, Any]:
        return super().results() | self.strategy.results()

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        self.model.module.train()
        epoch, start = divmod(first, self.steps_per_epoch)
        with (
            torch.random.fork_rng([]),
            closing(self.strategy.batches(self.task.seeds(epoch), epoch, start)) as batches,
            self._exchange.during_backward() if self._exchange else nullcontext(),
        ):
            made: list[Batch] = []  # the next batch, if the step before has made it
            ahead = self._exchange is not None and self.strategy.looks_ahead
            for step in range(first, last):
                yield self._step(step, batches, made, ahead and step + 1 < last, request)

    def _step(
        self,
        step: int,
        batches: Generator[Batch, None, None],
        made: list[Batch],
        look_ahead: bool,
        request: StopRequest,
    ) -> StepTotals:
        span = self.strategy.recorder.span
        with span("step", step=step) as facts:
            if not made:
                with span("wait"):
                    made.append(next(batches))
            batch = made.pop()
            with span("compute"):
                seed_step(self.seed, step)
                share = self._backward(batch)
                if self._exchange:  # Losses, examples and a request to stop ride along, so all stop at one step.
                    self._exchange.send_rest([share.loss_sum, share.examples, bool(request.signal)])
            if look_ahead:  # The last gradients travel meanwhile, and a rank that is early loses no time.
                with span("wait"):
                    made.append(next(batches))
            facts.update(examples=share.examples, edges=share.edges)
            whole = self._all_reduce(share, request.signal)
            if math.isfinite(whole.loss_sum):
                with span("compute"):
                    self.optimizer.lr = self.learning_rate(step)
                    self.optimizer.step()
                    self.strategy.after_step(batch)
        return whole

    def learning_rate(self, step: int) -> float:
        settings = self.model.settings
        if settings.lr_schedule == "constant":
            return settings.lr
        steps = Schedule.of(settings, self.steps_per_epoch).last_step(self.steps_per_epoch)
        return settings.lr * linear_schedule(step, steps)

    def _backward(self, batch: Batch) -> StepOutput:
        """It leaves gradients that, added over the ranks, are those of the batch's mean loss."""
        if not (count := len(items_of(batch))) and not self.strategy.needs_every_rank:
            return StepOutput(0.0, 0, 0)
        loss = self.task.loss_sum(self.strategy.outputs(batch), batch)
        (loss / batch[WHOLE_SIZE]).backward()
        return StepOutput(loss.item(), count, sum(block.num_edges for block in batch.blocks))

    def _all_reduce(self, share: StepOutput, signal: int) -> StepTotals:
        if self._exchange is None:
            return StepTotals(1, share.loss_sum, share.examples, signal)
        with self.strategy.recorder.span("exchange", bytes=self._exchange.bytes):
            loss_sum, examples, requests = self._exchange.finish()
        return StepTotals(1, loss_sum, round(examples), (signal or 15) if requests else 0)

    def _validation_metrics(self) -> Metrics:
        if self._validation is None:
            return super()._validation_metrics()
        return self.task.evaluate(_OnSamples(self.strategy), self._validation, ["valid"], InferenceOptions())["valid"]


@dataclass(frozen=True)
class _OnSamples:
    """The model as the strategy runs it. The samples never change, so epochs differ by their weights alone."""

    strategy: Strategy

    def predict(self, source: GraphSource, query: ExampleQuery, options: InferenceOptions) -> dict[str, Array]:
        (examples, rows, reduce), model, out = query, self.strategy.model, {}
        width = reduce(np.zeros((0, model.spec.outputs), np.float32), np.zeros(0, np.int64)).shape[1]
        for name, some in rows.items():
            out[name], seeds = (
                np.zeros((len(some), width), np.float32),
                examples.batches(some, source.sampling.batch_size),
            )
            with evaluating(model.module), self.strategy.together():
                for batch in self.strategy.validation_batches(seeds, source):
                    out[name][items_of(batch)] = reduce(self.strategy.outputs(batch).numpy(), some[items_of(batch)])
            source.ranks.all_reduce(out[name])  # Each row was filled by one rank.
        return out

    def decoder(self, source: GraphSource, options: InferenceOptions) -> Decoder:
        return self.strategy.model.decoder(source, options)
