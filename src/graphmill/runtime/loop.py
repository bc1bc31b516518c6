"""The one training loop. A trainer says what a step is; the loop owns everything around the steps."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import BestModelInfo, Checkpoint, RunFolder, RunRecord, TrainerState
from graphmill.runtime.signals import StopRequest, deferred_stop
from graphmill.runtime.timing import StepInterval
from graphmill.runtime.trace import Recorder, seconds_in
from graphmill.store.tensors import Arrays, ArraySource, pieces
from graphmill.support.errors import Interrupted, NotFinite
from graphmill.support.progress import progress

SAVE_SECONDS = 60  # Between validations, a checkpoint is written this often.
_ROUND_SAVE_SECONDS = 2  # After one, unless the last is younger than this: a small graph's epoch is a millisecond.
_SAVE_SHARE = 0.05  # A large model is saved more rarely, so that saving takes about this share of the time at most.
_AGREE_STEPS = 32  # Ranks that save together ask rank 0's clock this often.
_NOTICE_SECONDS = 1
_STEP_SPANS = ("wait", "exchange")  # The rest of a step is compute.

log = logging.getLogger("graphmill")


class StepTotals(NamedTuple):
    """One or more steps that were taken, over all ranks."""

    steps: int
    loss_sum: float
    examples: int
    stop_signal: int  # as all ranks agreed on it


class Validation(NamedTuple):
    metrics: dict[str, float | None]
    score: list[float]  # compared in order; higher is better
    converged: bool = False  # The trainer's own reason to stop, which counts unless patience is endless.


class Trainable(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def best_in_checkpoint(self) -> bool:
        """Whether a second copy of the weights is affordable. If not, the best ones live in the model's file alone,
        and the weights may be spread over the ranks, which then all take part in a save."""

    @property
    def if_diverged(self) -> str:
        """What the user should do when numbers stop being finite."""

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        """Take the steps of `range(first, last)`, which lie in one epoch. At each yield the weights are whole."""

    def validate(self) -> Validation | None:
        """The same answer on every rank. None if the run does not validate."""

    def weights(self) -> Mapping[str, ArraySource]:
        """Not copies. Every rank reads them in the same order, so their rows may be fetched from other ranks."""

    def optimizer_state(self) -> Mapping[str, ArraySource]: ...

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None: ...


class _Lengths(Protocol):
    """Of any trainer's settings."""

    @property
    def epochs(self) -> int: ...
    @property
    def epochs_given(self) -> bool: ...
    @property
    def max_steps(self) -> int | None: ...
    @property
    def patience(self) -> int: ...


@dataclass(frozen=True)
class Schedule:
    epochs: int
    max_steps: int | None
    patience: int  # validations without a better score before the run stops; 0 for never
    validate_every: int | None = None  # steps; by default an epoch's
    log_every: int | None = None  # steps between notices of the loss
    deadline: float = math.inf  # of `time.monotonic`, on any rank. The first step is taken in any case.

    def last_step(self, steps_per_epoch: int) -> int:
        return min(self.epochs * steps_per_epoch, self.max_steps or 2**63)

    @classmethod
    def of(
        cls, settings: _Lengths, steps_per_epoch: int, validate_every: int | None = None, log_every: int | None = None
    ) -> Schedule:
        """Epochs that the user did not give do not cut `max_steps` short."""
        epochs = settings.epochs
        if settings.max_steps and not settings.epochs_given:
            epochs = max(epochs, -(-settings.max_steps // steps_per_epoch))
        return cls(epochs, settings.max_steps, settings.patience, validate_every, log_every)


@dataclass(frozen=True)
class LoopResult:
    position: TrainerState
    ended_by: Literal["epochs", "max_steps", "patience", "deadline"]
    step_ms: float | None  # the median, waiting for the batch included; None if no step was left to take

    def results(self, earlier: RunRecord | None) -> dict[str, Any]:
        """Those of every trainer. `earlier` is the record of the run that was resumed."""
        position = self.position
        return {
            "steps": position.step,
            "ended_by": self.ended_by,
            "loss": position.loss_sum / position.examples if position.examples else position.epochs[-1]["loss"],
            "step_ms": self.step_ms or (earlier and earlier.results.get("step_ms")),
            "train_seconds": position.seconds,
        }


class Loop:
    """Everything that a step depends on is in the checkpoint or follows from the step's number, so a resumed run
    ends in the same weights as an unbroken one. A *round* is the steps from one validation to the next."""

    def __init__(
        self, trainer: Trainable, schedule: Schedule, folder: RunFolder, ranks: Ranks, recorder: Recorder
    ) -> None:
        self.trainer, self.schedule, self.folder, self.ranks, self.recorder = trainer, schedule, folder, ranks, recorder
        self.position = TrainerState()
        self.best_weights: dict[str, Any] = {}  # copies of the trainer's weights
        self._round = schedule.validate_every or trainer.steps_per_epoch
        self._step_seconds: deque[float] = deque(maxlen=10_000)
        self._clock = self._saved_at = time.perf_counter()
        self._saved_step, self._save_seconds = -1, 0.0
        self._noticed_at = -math.inf
        self._since_notice = np.zeros(3)  # loss, examples, seconds
        self._stop_signal, self._late = 0, False
        self._all_save = ranks.size > 1 and (
            not trainer.best_in_checkpoint or bool(getattr(trainer, "sharded_state", ()))
        )

    def restore(self, checkpoint: Checkpoint, best: BestModelInfo | None = None) -> None:
        """`best` is what the model's file says of itself, if the checkpoint does not hold the best weights."""
        self.position = checkpoint.position
        if checkpoint.best_weights:  # Through the trainer, which knows what each rank keeps of them.
            self.trainer.load(checkpoint.best_weights)
            self._copy_weights()
        self.trainer.load(checkpoint.weights, checkpoint.optimizer)
        if best and best.score > self.position.best_score:  # It was written after the checkpoint.
            self.position.best_epoch, self.position.best_score = best.round, best.score

    def run(self) -> LoopResult:
        """Train to the schedule's end. The best weights are left in the folder, and in a trainer that keeps them."""
        position, schedule = self.position, self.schedule
        all_epochs = schedule.epochs * self.trainer.steps_per_epoch
        last_step = schedule.last_step(self.trainer.steps_per_epoch)
        with deferred_stop() as request, progress("training", last_step if self.ranks.rank == 0 else 0) as advance:
            advance(position.step)
            self._clock = time.perf_counter()
            while position.step < last_step and not (self._out_of_patience() or self._stop_signal or self._late):
                periods = filter(None, [self.trainer.steps_per_epoch, self._round, schedule.log_every])
                until = min(last_step, *((position.step // period + 1) * period for period in periods))
                self._train(until, request, advance)
                if schedule.log_every and position.step % schedule.log_every == 0:
                    self._report_loss()
                if position.step % self._round == 0:
                    self._end_round()
            self._save()
            if self._stop_signal:
                self.ranks.barrier()  # A launcher ends every rank once one has left, so none leaves before the save.
            if number := self._stop_signal or request.signal:
                raise Interrupted(f"stopped after step {position.step:,} and saved; go on with --resume", number)
            self._keep_best()
        step_ms = 1e3 * statistics.median(self._step_seconds) if self._step_seconds else None
        if position.step >= all_epochs:
            return LoopResult(position, "epochs", step_ms)
        if self._out_of_patience():
            return LoopResult(position, "patience", step_ms)
        return LoopResult(position, "deadline" if position.step < last_step else "max_steps", step_ms)

    def _train(self, until: int, request: StopRequest, advance: Callable[..., None]) -> None:
        position = self.position
        epoch = position.step // self.trainer.steps_per_epoch
        with closing(self.trainer.steps(position.step, until, request)) as steps:
            while position.step < until and not (self._stop_signal or self._late):
                if not self._all_save or position.step % _AGREE_STEPS == 0:
                    self._save_if_due(SAVE_SECONDS)
                before, started = [*map(seconds_in, _STEP_SPANS)], time.perf_counter()
                taken = next(steps)
                seconds = time.perf_counter() - started
                if not math.isfinite(taken.loss_sum):
                    raise self._diverged("the loss", position.step + taken.steps)
                position.step += taken.steps
                position.loss_sum += taken.loss_sum
                position.examples += taken.examples
                position.all_examples += taken.examples
                position.step_seconds += seconds
                self._note_times(taken, seconds, before)
                self._stop_signal = taken.stop_signal
                self._late = self._is_past_deadline()
                self._step_seconds.append(seconds / taken.steps)
                self._since_notice += (taken.loss_sum, taken.examples, seconds)
                advance(taken.steps, note=f"epoch {epoch + 1}, loss {position.loss_sum / position.examples:.4f}")

    def _note_times(self, taken: StepTotals, seconds: float, spans_before: list[float]) -> None:
        position, timing = self.position, self.position.timing
        at = position.seconds + time.perf_counter() - self._clock
        timing.add_interval(StepInterval(position.step, at, taken.steps, taken.examples, seconds, taken.loss_sum))
        for name, before in zip(_STEP_SPANS, spans_before, strict=True):
            timing.spend(name, spent := seconds_in(name) - before)
            seconds -= spent
        timing.spend("compute", seconds)

    def _report_loss(self) -> None:
        loss, examples, seconds = self._since_notice
        log.info(
            f"step {self.position.step:,}: loss {loss / examples:.4f}, {examples / seconds:,.0f} examples a second"
        )
        self._since_notice[:] = 0

    def _end_round(self) -> None:
        position = self.position
        with self._stage("evaluate"):
            validation = self._validate()
        whole, part = divmod(position.step, self.trainer.steps_per_epoch)
        epoch = round(position.step / self.trainer.steps_per_epoch, 3) if part else whole
        figures = {"loss": position.loss_sum / position.examples, **(validation.metrics if validation else {})}
        position.epochs.append({"epoch": epoch, "step": position.step, **figures})
        position.loss_sum, position.examples = 0.0, 0
        position.converged = bool(validation and validation.converged)
        if validation and validation.score > position.best_score:
            self._note_best(validation, len(position.epochs))
        if time.perf_counter() - self._noticed_at > _NOTICE_SECONDS:
            text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if value is not None)
            log.info(f"epoch {epoch}/{self.schedule.epochs}: {text}")
            self._noticed_at = time.perf_counter()
        self._save_if_due(_ROUND_SAVE_SECONDS if self._saved_step >= 0 or len(position.epochs) > 1 else 0)

    def _validate(self) -> Validation | None:
        validation = self.trainer.validate()
        if validation and not all(map(math.isfinite, validation.score)):
            raise self._diverged("a validation score", self.position.step + 1)
        return validation

    def _is_past_deadline(self) -> bool:
        if (deadline := self.schedule.deadline) == math.inf:
            return False
        self.ranks.all_reduce(late := np.array([time.monotonic() > deadline], np.int32))
        return bool(late[0])

    def _out_of_patience(self) -> bool:
        best = self.position.best_epoch
        waited = math.inf if self.position.converged else len(self.position.epochs) - (best or 0)
        return best is not None and 0 < self.schedule.patience <= waited

    def _note_best(self, validation: Validation, round_: int) -> None:
        self.position.best_epoch, self.position.best_score = round_, validation.score
        if self.trainer.best_in_checkpoint:
            self._copy_weights()
        else:
            weights, best = self.trainer.weights(), BestModelInfo(round_, self.position.step, validation.score)
            self._write(lambda: self.folder.write_model(weights, best), weights, [weights])

    def _copy_weights(self) -> None:
        weights: Mapping[str, Any] = self.trainer.weights()
        self.best_weights = {name: array.copy() for name, array in weights.items()}

    def _keep_best(self) -> None:
        """A round that was cut short competes too, but stays out of the checkpoint: an unbroken run never saw it."""
        position = self.position
        cut_short = position.step % self._round != 0
        if cut_short if position.best_score else not self.trainer.best_in_checkpoint:
            validation = self._validate()
            if validation and validation.score > position.best_score:
                self._note_best(validation, len(position.epochs) + 1)
                if best := self.best_weights:
                    self._write(lambda: self.folder.write_model(best), best, [best])
        if self.best_weights:
            self.trainer.load(self.best_weights)

    def _save_if_due(self, seconds: float) -> None:
        due = time.perf_counter() - self._saved_at > max(seconds, self._save_seconds / _SAVE_SHARE)
        if self.ranks.broadcast_json(due) if self._all_save else due:
            self._save()

    def _save(self) -> None:
        started = time.perf_counter()
        self.position.seconds += started - self._clock
        self._clock = started
        if self._saved_step != self.position.step or self.trainer.best_in_checkpoint:
            weights, state = self.trainer.weights(), self.trainer.optimizer_state()
            model = self.best_weights or weights if self.trainer.best_in_checkpoint else {}

            def write() -> None:
                self.folder.write_checkpoint(self.position, weights, state, self.best_weights)
                if model:
                    self.folder.write_model(model)

            self._write(write, weights, [self.best_weights, state, weights, model])
        self._saved_at, self._saved_step = time.perf_counter(), self.position.step
        self._save_seconds = self._saved_at - started

    def _write(
        self, write: Callable[[], None], weights: Mapping[str, ArraySource], read: list[Mapping[str, ArraySource]]
    ) -> None:
        """`read` is what `write` reads, in its order. The other ranks go through it too, to give their rows."""
        if self.ranks.rank and not self._all_save:
            return
        with self._stage("save"):
            if not all(np.isfinite(piece).all() for array in weights.values() for piece in pieces(array)):
                raise self._diverged("a weight", self.position.step + 1)
            if self.ranks.rank == 0:
                write()
            else:
                for array in (group[name] for group in read for name in sorted(group)):
                    deque(pieces(array), maxlen=0)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        with self.recorder.span(name):
            yield
        self.position.timing.spend(name, time.perf_counter() - started)

    def _diverged(self, what: str, step: int) -> NotFinite:
        kept = "Any checkpoint from before" if self.folder.home == self.folder.path else "The run from before"
        return NotFinite(
            f"{self.folder.home}: {what} is not a finite number at step {step:,}. {kept} stands. "
            + self.trainer.if_diverged
        )
