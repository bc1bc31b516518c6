"""From the config's list to executors: built in, registered by name, or found by an entry point."""

from __future__ import annotations

import inspect
import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeVar

from msgspec import Struct

from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Executor
from graphmill.stream.executors.evaluate import Evaluate
from graphmill.stream.executors.learner import Learner
from graphmill.support.errors import InputError, suggest

ENTRY_POINTS = "graphmill.executors"
_BUILT_IN = {
    "evaluate": "evaluate:Evaluate",
    "kge": "kge:TrainKge",
    "gnn": "gnn:TrainGnn",
    "train": "train:TrainSearch",
}
_METRICS = {
    "evaluate": (
        *("mrr", "mr", "hits@1", "hits@3", "hits@10", "accuracy", "f1", "auc", "ap"),
        *("rmse", "mae", "r2", "loss", "unknown"),
    ),
    "kge": ("train_loss",),
    "gnn": ("train_loss",),
    "train": ("train_loss",),
}

log = logging.getLogger("graphmill")

_Class = TypeVar("_Class", bound=type[Executor])
_registered: dict[str, type[Executor]] = {}


class _Common(Struct, rename={"kind": "class"}):
    kind: str
    name: str | None = None
    is_dump_all_model: bool = False  # Paddle's name for `publish`
    publish: bool = False


@dataclass(frozen=True)
class PipelineStep:
    executor: Executor
    name: str  # in the timings
    prefix: str  # of its metrics
    place: str  # in the config
    publishes: bool
    starts_last: bool
    position: int  # in the config


def register(name: str) -> Callable[[_Class], _Class]:
    """A decorator that lets configs call an `Executor` by `name`. List its module under their `imports`."""
    if name in _BUILT_IN:
        raise InputError(f"{name!r} is a built-in executor. Choose another name.")

    def note(kind: _Class) -> _Class:
        _registered[name] = kind
        return kind

    return note


def build_steps(config: Config) -> list[PipelineStep]:
    file, steps, reported = config.file, list[PipelineStep](), list[str]()
    for at, module in enumerate(config.written.imports):
        _import(config, module, ("imports", at))
    for at, written in enumerate(config.written.executor):
        key: Key = ("executor", at)
        options = {"class": written} if isinstance(written, str) else dict(written)
        names = ("class", *_Common.__struct_fields__[1:])
        if "class" not in options:
            file.require_known(get_close_matches("class", map(str, options), n=1), names, key)
        common = file.convert({name: options.pop(name) for name in names if name in options}, _Common, key)
        prefix = f"{common.name}_" if common.name else ""
        if any(step.prefix == prefix and step.name == common.kind == "evaluate" for step in steps):
            raise file.fault(key, "would replace the metrics of an earlier `evaluate`. Give it a `name`.")
        if common.kind in _BUILT_IN:
            module, _, attribute = _BUILT_IN[
                "train" if config.searches and common.kind == "gnn" else common.kind
            ].partition(":")
            kind = getattr(import_module(f"graphmill.stream.executors.{module}"), attribute)
            file.require_known(options, [*kind.keys(), *names], key)
            executor = kind(config, options, key)
            reported += [prefix + metric for metric in _METRICS[common.kind]]
        else:
            executor = _build_own(config, _find(config, common.kind, (*key, "class")), options, key, names)
        publishes, name = common.publish or common.is_dump_all_model, common.name or common.kind
        steps.append(PipelineStep(executor, name, prefix, file.place(key), publishes, common.kind == "evaluate", at))
    gate = config.written.gate
    of_lists = gate and config.searches and re.search(r"(recall|ndcg|hits)@[0-9]+$", gate.metric)
    if (
        gate
        and not of_lists
        and gate.metric not in reported
        and all(type(s.executor).__module__.startswith(__package__) for s in steps)
    ):
        raise file.fault(("gate", "metric"), f"no executor reports {gate.metric!r}. {suggest(gate.metric, reported)}")
    return _in_order(steps, gate.metric if gate else None)


def _in_order(steps: list[PipelineStep], gated: str | None) -> list[PipelineStep]:
    """The first `evaluate` of the slice precedes the learners, or it would score what has just been learned. One of a
    fixed table that the gate goes by follows them, or it would blame each slice for the one before."""

    def learners() -> list[int]:
        return [at for at, step in enumerate(steps) if isinstance(step.executor, Learner)]

    judges = [(step, step.executor.scores_slices) for step in steps if isinstance(step.executor, Evaluate)]
    for step, scores_slices in judges if learners() else ():
        at = steps.index(step)
        if scores_slices and step is next(one for one, own in judges if own) and at > learners()[0]:
            log.info(f"{step.place}: runs before the slice is learned, so that it scores unseen data")
            steps.insert(learners()[0], steps.pop(at))
        elif (
            not scores_slices
            and at < learners()[-1]
            and (gated or "").partition("@")[0]
            in [step.prefix + one.partition("@")[0] for one in (*_METRICS["evaluate"], "recall", "ndcg")]
        ):
            log.info(f"{step.place}: runs after the slice is learned, so that the gate judges what it would publish")
            steps.pop(at)
            steps.insert(learners()[-1] + 1, step)
    return steps


def _find(config: Config, name: str, key: Key) -> type[Executor]:
    installed = {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    module, colon, attribute = name.partition(":")
    if name in _registered:
        found: Any = _registered[name]
    elif name in installed:
        found = installed[name].load()
    elif colon:
        found = getattr(_import(config, module, key), attribute, None)
    else:
        remedy = suggest(name, [*_BUILT_IN, *_registered, *installed])
        raise config.file.fault(key, f"{name[:80]!r} is not an executor. {remedy} Or write module:Class.")
    if not (isinstance(found, type) and issubclass(found, Executor)) or inspect.isabstract(found):
        raise config.file.fault(key, f"{name!r} is not a subclass of graphmill.stream.Executor with a `run` method.")
    return found


def _import(config: Config, module: str, key: Key) -> Any:
    """Modules beside the config are found too."""
    if (folder := str(config.file.path.parent.resolve())) not in sys.path:
        sys.path.append(folder)
    module = module.removesuffix(".py")
    try:
        if re.fullmatch(r"\w+(\.\w+)*", module):
            return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise config.file.fault(key, f"{module} cannot be imported: {error}. Install what it needs.") from None
    raise config.file.fault(key, f"there is no module {module[:80]!r}. Install it, or put it beside the config.")


def _build_own(config: Config, kind: type[Executor], options: dict[str, Any], key: Key, common: Any) -> Executor:
    signature = inspect.signature(kind)
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        config.file.require_known(options, [*signature.parameters, *common], key)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise config.file.fault(key, f"does not fit {kind.__name__}: {error}. Add the key.") from None
    return kind(**options)
