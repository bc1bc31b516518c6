"""What the two built-in trainers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from msgspec import Meta, Struct

from graphmill.runtime.loop import StepTotals
from graphmill.runtime.signals import StopRequest
from graphmill.store.tensors import Arrays
from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Executor, Stopped
from graphmill.support.errors import InputError

KIND, SETTINGS, TASK = "kind", "settings", "task"  # in a model's notes
SEARCH = "train"  # the kind of a model of `graphmill train`
TRAINED = "trained"  # in its state
Epochs = Annotated[float, Meta(ge=0, le=1e6)]

_Options = TypeVar("_Options", bound=Struct)


Steps = Callable[[int, int, StopRequest], Generator[StepTotals, None, None]]  # from the first up to the last


def by_epoch(trainer: Any) -> Steps:
    """For one whose `steps` end with their epoch."""

    def steps(first: int, last: int, stop: StopRequest) -> Generator[StepTotals, None, None]:
        for start in range(first, last, trainer.steps_per_epoch):
            yield from trainer.steps(start, min(start + trainer.steps_per_epoch, last), stop)

    return steps


class Learner(Executor):
    kind: ClassVar[str]
    own_options: ClassVar[type[Struct]]
    task_settings: ClassVar[tuple[str, ...]]  # those of the task's that make sense on a slice
    shapes_the_model: ClassVar[tuple[str, ...]]

    def __init__(self, config: Config, options: dict[str, Any], key: Key) -> None:
        self._file, self._key = config.file, key
        self._own = {name: value for name, value in options.items() if name not in self.task_settings}
        self.given = {name: value for name, value in options.items() if name in self.task_settings}

    @classmethod
    def keys(cls) -> list[str]:
        return [*cls.own_options.__struct_fields__, *cls.task_settings]

    def convert(self, kind: type[_Options], values: dict[str, Any] | None = None) -> _Options:
        return self._file.convert(self._own if values is None else values, kind, self._key)

    def fault(self, message: str, *key: str) -> InputError:
        return self._file.fault((*self._key, *key), message)

    def claim(self, context: Context, given: dict[str, Any]) -> dict[str, Any] | None:
        """The settings of the model that is there already, once it is certain that `given` fits them."""
        notes, out = context.model.notes, context.config.out
        if notes.setdefault(KIND, self.kind) != self.kind:
            raise self.fault(f"the model in {out} is a {notes[KIND]} one. Train each kind in a stream of its own.")
        stored: dict[str, Any] | None = notes.get(SETTINGS)
        for name in self.shapes_the_model if stored else ():
            if stored and name in given and given[name] != stored.get(name):
                remedy = "Keep that, or choose another `out`."
                raise self.fault(f"the stream's model was made with {stored.get(name)!r}. {remedy}", name)
        return stored

    def take_steps(self, steps: Steps, count: int, context: Context) -> dict[str, float]:
        loss, examples = 0.0, 0
        with closing(steps(0, count, context.stop)) as advances:
            for advance in advances:
                loss, examples = loss + advance.loss_sum, examples + advance.examples
                if advance.stop_signal:
                    raise Stopped
                if not math.isfinite(loss):
                    raise self._diverged("the loss")
        context.model.state[TRAINED] = True
        return {"train_loss": loss / examples} if examples else {}

    def finite(self, weights: Arrays) -> Arrays:
        """No loss is computed after the last step, so none would show that it went wrong."""
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._diverged("a weight")
        return weights

    def _diverged(self, what: str) -> InputError:
        return self.fault(f"{what} is no longer finite, so nothing of the slice was kept. Lower `lr`.")
