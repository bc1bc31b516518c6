"""The one training loop. A task says what a step is; the loop owns everything around the steps."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import nn

from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import Checkpoint, Position, RunFolder
from graphmill.runtime.signals import StopRequest, deferred_stop
from graphmill.runtime.tensors import Arrays
from graphmill.runtime.trace import Recorder
from graphmill.support.errors import InputError, Interrupted
from graphmill.support.progress import progress

SAVE_SECONDS = 60  # Within an epoch, a checkpoint is written this often.
_EPOCH_SAVE_SECONDS = 2  # After one, unless the last is younger than this: a small graph's epoch is a millisecond.
_EPOCH_NOTICE_SECONDS = 1
_DROPOUT = -2  # Stands where a hop's number would, so that PyTorch's generator has a stream of its own.

log = logging.getLogger("graphmill")


class Step(NamedTuple):
    """This rank's share of a batch."""

    loss_sum: float
    examples: int
    edges: int


class Validation(NamedTuple):
    metrics: dict[str, float | None]
    score: list[float]  # compared in order; higher is better


class Task(Protocol):
    model: nn.Module
    optimizer: Adam
    steps_per_epoch: int

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        """An epoch's batches from number `start` on: a function of its arguments alone."""

    def backward(self, batch: Any) -> Step:
        """Leave gradients on the model that, added over the ranks, are those of the whole batch's mean loss."""

    def validate(self) -> Validation | None:
        """The same answer on every rank. None if the run does not validate."""


@dataclass(frozen=True)
class Schedule:
    epochs: int
    max_steps: int | None
    patience: int  # epochs without a better score before the run stops; 0 for never
    seed: int


@dataclass(frozen=True)
class Outcome:
    position: Position
    ended_by: Literal["epochs", "max_steps", "patience"]
    step_ms: float | None  # the median, waiting for the batch included; None if no step was left to take


def weights_of(model: nn.Module) -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Arrays) -> None:
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


class Loop:
    """Everything that a step depends on is in the checkpoint or follows from the step's number, so a resumed run
    ends in the same weights as an unbroken one."""

    def __init__(self, task: Task, schedule: Schedule, folder: RunFolder, ranks: Ranks, recorder: Recorder) -> None:
        self.task, self.schedule, self.folder, self.ranks, self.recorder = task, schedule, folder, ranks, recorder
        self.position = Position()
        self.best_weights: Arrays = {}
        self._step_seconds: deque[float] = deque(maxlen=10_000)
        self._clock = self._saved_at = time.perf_counter()
        self._noticed_at = -math.inf
        self._stop_signal = 0  # as all ranks agreed on it

    def restore(self, checkpoint: Checkpoint) -> None:
        self.position, self.best_weights = checkpoint.position, checkpoint.best_weights
        self.task.optimizer.state = checkpoint.optimizer
        load_weights(self.task.model, checkpoint.weights)

    def run(self) -> Outcome:
        """Train to the schedule's end, and leave the best weights in the model and in the folder."""
        position, per_epoch = self.position, self.task.steps_per_epoch
        last_step = min(self.schedule.epochs * per_epoch, self.schedule.max_steps or 2**63)
        with (
            deferred_stop() as request,
            torch.random.fork_rng([]),
            progress("training", last_step if self.ranks.rank == 0 else 0) as advance,
        ):
            advance(position.step)
            self._clock = time.perf_counter()
            while position.step < last_step and not (self._out_of_patience() or self._stop_signal):
                self._train_epoch(last_step, request, advance)
                if position.step % per_epoch == 0:
                    self._end_epoch()
            self._save()
            if number := self._stop_signal or request.signal:
                raise Interrupted(f"stopped after step {position.step:,} and saved; go on with --resume", number)
            self._keep_best()
        finished = position.step >= self.schedule.epochs * per_epoch
        ended_by: Any = "epochs" if finished else "patience" if self._out_of_patience() else "max_steps"
        return Outcome(position, ended_by, 1e3 * statistics.median(self._step_seconds) if self._step_seconds else None)

    def _train_epoch(self, last_step: int, request: StopRequest, advance: Callable[..., None]) -> None:
        position, per_epoch = self.position, self.task.steps_per_epoch
        epoch, start = divmod(position.step, per_epoch)
        self.task.model.train()
        with closing(self.task.batches(epoch, start)) as batches:
            while position.step < min(last_step, (epoch + 1) * per_epoch) and not self._stop_signal:
                if time.perf_counter() - self._saved_at > SAVE_SECONDS:
                    self._save()
                started = time.perf_counter()
                self._step(batches, request)
                self._step_seconds.append(time.perf_counter() - started)
                advance(note=f"epoch {epoch + 1}, loss {position.loss_sum / position.examples:.4f}")

    def _step(self, batches: Generator[Any, None, None], request: StopRequest) -> None:
        position, span = self.position, self.recorder.span
        with span("step", step=position.step) as facts:
            with span("wait"):
                batch = next(batches)
            with span("compute"):
                torch.default_generator.manual_seed(int(derive_key(self.schedule.seed, position.step, _DROPOUT)))
                share = self.task.backward(batch)
            facts.update(examples=share.examples, edges=share.edges)
            loss_sum, examples, self._stop_signal = self._exchange(share, request.signal)
            if not math.isfinite(loss_sum):
                raise self._diverged("the loss")
            with span("compute"):
                self.task.optimizer.step()
        position.step += 1
        position.loss_sum += loss_sum
        position.examples += examples

    def _exchange(self, share: Step, signal: int) -> tuple[float, int, int]:
        """Add up the ranks' gradients, losses and examples. A request to stop rides along, so all stop at one step."""
        if self.ranks.size == 1:
            return share.loss_sum, share.examples, signal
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
        return loss_sum, round(examples), (signal or 15) if requests else 0

    def _end_epoch(self) -> None:
        position = self.position
        with self.recorder.span("evaluate"):
            validation = self._validate()
        line = {"epoch": len(position.epochs) + 1, "step": position.step, "loss": position.loss_sum / position.examples}
        position.epochs.append({**line, **(validation.metrics if validation else {})})
        position.loss_sum, position.examples = 0.0, 0
        if validation and validation.score > position.best_score:
            position.best_epoch, position.best_score = len(position.epochs), validation.score
            self.best_weights = weights_of(self.task.model)
        now = time.perf_counter()
        if now - self._noticed_at > _EPOCH_NOTICE_SECONDS:
            figures = [
                f"{name} {value:.4f}" for name, value in list(position.epochs[-1].items())[2:] if value is not None
            ]
            log.info(f"epoch {line['epoch']}/{self.schedule.epochs}: {', '.join(figures)}")
            self._noticed_at = now
        if now - self._saved_at > _EPOCH_SAVE_SECONDS or len(position.epochs) == 1:
            self._save()

    def _validate(self) -> Validation | None:
        validation = self.task.validate()
        if validation and not all(map(math.isfinite, validation.score)):
            raise self._diverged("the validation loss")
        return validation

    def _out_of_patience(self) -> bool:
        best = self.position.best_epoch
        return best is not None and 0 < self.schedule.patience <= len(self.position.epochs) - best

    def _keep_best(self) -> None:
        """An epoch that was cut short competes too, but stays out of the checkpoint: an unbroken run never saw it."""
        if self.best_weights and self.position.step % self.task.steps_per_epoch:
            validation = self._validate()
            if validation and validation.score > self.position.best_score:
                self.best_weights, self.position.best_epoch = weights_of(self.task.model), len(self.position.epochs) + 1
                if self.ranks.rank == 0:
                    self.folder.write_model(self.best_weights)
        if self.best_weights:
            load_weights(self.task.model, self.best_weights)

    def _save(self) -> None:
        now = time.perf_counter()
        self.position.seconds += now - self._clock
        self._clock = now
        if self.ranks.rank == 0:
            with self.recorder.span("save"):
                if not all(parameter.isfinite().all() for parameter in self.task.model.parameters()):
                    raise self._diverged("a weight")
                weights, state = weights_of(self.task.model), self.task.optimizer.state
                self.folder.write_checkpoint(Checkpoint(self.position, weights, state, self.best_weights))
        self._saved_at = time.perf_counter()

    def _diverged(self, what: str) -> InputError:
        return InputError(
            f"{self.folder.path}: {what} is not a finite number at step {self.position.step + 1:,}. Any checkpoint "
            "from before stands. Train again with --force and a lower --lr, or with --scaling standard if the "
            "features are large."
        )
