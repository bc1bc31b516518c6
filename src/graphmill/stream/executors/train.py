"""The executor `train`: the model of `graphmill train`, kept up with each slice and refitted on a schedule."""

from __future__ import annotations

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, SEARCHES, RunFolder, RunRecord
from graphmill.runtime.signals import StopRequest, stopping_at_once
from graphmill.settings import completion
from graphmill.settings.auto import NETWORKS, NEVER, TREES, AutoSettings
from graphmill.settings.gnn import LINK_TASKS, GnnSettings, make_settings
from graphmill.settings.gnn_presets import TASK_DEFAULTS
from graphmill.settings.keywords import convert_settings
from graphmill.sources.durations import budget_seconds
from graphmill.sources.segment_rows import SegmentRows
from graphmill.stream import gate
from graphmill.stream.config import WALKS, Config, Length
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Slice, Stopped
from graphmill.stream.executors.learner import KIND, SEARCH, TASK, TRAINED, Epochs, Learner
from graphmill.stream.feeds.wording import in_config_words
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import UNTIL, WARM, StreamTask, Unseen, model_name
from graphmill.support.errors import InputError, Interrupted, WriteFailed
from graphmill.support.progress import quietly
from graphmill.training.refits import StreamRefit

SCRATCH = ".refit"  # in the stream's folder

_BUDGET = "1m"
_FEWEST, _PLENTY = 20, 20_000  # examples. Between them, a search that fails is taken to lack data.
_GROWTH, _SLOW_GROWTH, _SLOW_SLICES = 1.5, 1.1, 30
_JUDGED = 10_000
_MISASKED = re.compile(
    r"(--for|--over|`for`) |--target .*Give one aggregate", re.DOTALL
)  # More rows mend none of these.
_FLAGS = {"for": "table", "model": "models"}
_KEPT: tuple[str, ...] = (
    "table",
    "target",
    "over",
    "window",
    "active",
    "label_delay",
    "task",
    "as_of",
    "label_kind",
    "budget",
    "models",
)
_KEPT += "metric", "positive", "keep_columns", "repeats", "top_k"
_OF_NETWORKS = {"dim": "embedding_dim", "first_epochs": "epochs"}
_OF_ONE_NETWORK = "decoder", "walk_length", "p", "q", "weighted", "negatives"
_OF_WALKS = "walk_length", "window", "p", "q", "weighted"
_NETWORK = "network"  # among the flags of a warm start: the settings of its one network

log = logging.getLogger("graphmill")


class _Options(Struct, rename={"table": "for"}):
    task: Literal["node", "regression", "edge", "link", "embed"] | None = None
    table: str | None = None
    target: str | None = None
    over: str | None = None
    window: Length | None = None
    active: Length | None = None
    as_of: str | None = None
    budget: Length | None = None
    model: list[str] | str | None = None
    metric: str | None = None
    positive: str | int | bool | None = None
    keep_columns: list[str] | None = None
    repeats: bool | None = None
    top_k: int | None = None
    warm_start: str | None = None
    refit_every: Length | None = None
    epochs: Epochs | None = None


class TrainSearch(Learner):
    """Under the name `gnn` it tries networks too. Rank 0 does all of it."""

    kind, own_options, shapes_the_model = SEARCH, _Options, ()
    task_settings = (
        *("hidden", "heads", "aggregation", "norm", "residual", "fanout", "dropout", "input_dropout", "batch_size"),
        *("lr", "weight_decay", "embedding_lr", *_OF_NETWORKS, *_OF_ONE_NETWORK),
    )

    def __init__(self, config: Config, options: dict[str, Any], key: Key) -> None:
        super().__init__(config, options, key)
        self.options, self._config = self.convert(_Options), config
        self._network = {_OF_NETWORKS.get(name, name): value for name, value in self.given.items()}
        self._is_one_network = self.options.task == "embed" or self.options.model == WALKS or "decoder" in self.given
        if self._is_one_network and self.options.window is not None:  # Of its walks, and not of a question.
            self._network["window"], self.options.window = self.options.window, None
        self.convert(GnnSettings, self._network)
        if config.triples and self.given:
            raise self.fault(
                "is a setting of networks, and the data are triples. Leave it out.", next(iter(self.given))
            )
        try:
            every = self.options.refit_every
            self._every = None if every in (None, NEVER) else config.interval.slices_in(every or 0)
        except InputError as error:
            raise self.fault(str(error), "refit_every") from None

    @classmethod
    def keys(cls) -> list[str]:
        return [*_Options.__struct_encode_fields__, *cls.task_settings]

    def epochs(self, usual: float) -> float:
        return usual if self.options.epochs is None else self.options.epochs

    def start(self, context: Context) -> None:
        notes, run = context.model.notes, self._config.run
        self.claim(context, {})
        if run and WARM not in notes:
            record = RunFolder(run).read_record()
            if record.task not in (*SEARCHES, *LINK_TASKS) or record.status != "finished":
                wanted = "`graphmill train` that tried several models, nor one of links or embeddings"
                raise self.fault(f"{run} is no finished run of {wanted}.", "warm_start")
            notes[WARM] = _inherited(record)
        earlier = notes.get(WARM) and dict(notes[WARM])
        if earlier and _NETWORK in earlier:
            self._network = earlier.pop(_NETWORK) | self._network
            self._is_one_network |= self._config.data.graph_id is None
        self._flags = self._flags_of(earlier)
        task = self._task()
        if notes.setdefault(TASK, task) != task:
            raise self.fault(f"the model in {self._config.out} has another task. Keep that, or choose another `out`.")

    def run(self, slice: Slice, context: Context) -> dict[str, float]:
        if context.ranks.size == 1:
            try:
                with stopping_at_once(context.stop):
                    return self._run(slice, context)
            except Interrupted:
                raise Stopped from None
        alone = Context(context.config, context.model, context.history, Ranks(), StopRequest())
        alone.begin(slice, int(self._key[-1]))
        return {} if context.ranks.rank else self._run(slice, alone)

    def _run(self, slice: Slice, context: Context) -> dict[str, float]:
        model, stop = context.model, context.config.interval.start(slice.index + 1)
        task, figures = StreamTask.of(model, context.history), dict[str, float]()
        task.arrive(slice, context)
        if not model.state.get(TRAINED):
            self._begin(task, slice, context, stop)
        elif self.options.epochs != 0:
            # With a gate, a refit leaves the slice out, so that both models can be judged on it.
            seen = task.until if self._config.written.gate else stop
            is_refitted = self._is_due(task, slice, model, seen) and self._refit(task, slice, context, seen, stop)
            if not (is_refitted and seen == stop):
                figures = task.learn(self, slice, context, stop)
        model.notes[UNTIL] = stop
        return figures

    def _task(self) -> str:
        """As the record of its runs names it."""
        if self._config.triples or self._config.data.graph_id is not None:
            return COMPLETION if self._config.triples else GRAPHS
        task = str(self._flags.get("task"))
        return task if self._is_one_network else RECOMMENDER if task == "link" else AUTO

    def _flags_of(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """The config's, over those of the run that it started from."""
        own = {_FLAGS.get(name, name): value for name, value in msgspec.to_builtins(self.options).items()}
        own = {name: value for name, value in own.items() if name in _KEPT and value is not None}
        own |= {name: str(own[name]) for name in own.keys() & {"window", "active", "budget", "positive"}}
        own |= {"models": [own["models"]]} if isinstance(own.get("models"), str) else {}
        flags = (
            ({"budget": _BUDGET} if earlier is None else earlier) | own | {"seed": self._config.written.seed % 2**31}
        )
        try:
            budget_seconds(str(flags.get("budget", _BUDGET)))
            if self._config.triples:
                completion.make_settings(flags)
                return flags
            if self._is_one_network:
                return self._checked_for_one_network(flags)
            of_examples = earlier and "window" in earlier and "target" not in earlier  # The stream writes their file.
            convert_settings(flags | {"examples": "" if of_examples else None}, AutoSettings, "train").check()
        except InputError as error:
            raise self.fault(str(error).replace("--", "")) from None
        written = self._config.written.executor[int(self._key[-1])]
        of_networks = (written if isinstance(written, str) else written["class"]) == "gnn" or bool(self._network)
        of_networks |= self._config.data.graph_id is not None
        if "models" not in flags and earlier is None and flags.get("task") != "link":
            flags["models"] = [TREES, *[NETWORKS] * of_networks]  # A network reads the whole graph for each slice.
        return flags

    def _checked_for_one_network(self, flags: dict[str, Any]) -> dict[str, Any]:
        if wrong := sorted(flags.keys() - {"task", "table", "models", "budget", "seed", "top_k", "repeats"}):
            raise InputError(f"`{wrong[0]}` does not apply to one network of links or embeddings. Leave it out.")
        flags = {"budget": _BUDGET, "task": "embed" if flags.get("models") == [WALKS] else "link"} | flags
        if len(models := flags.setdefault("models", ["sage"])) != 1 or flags["task"] not in LINK_TASKS:
            raise InputError("trains one network, of `task: link` or `embed`. Name one `model`.")
        from graphmill.models.registry import find_model  # It loads PyTorch.

        find_model(models[0])
        usual = TASK_DEFAULTS.get(models[0], TASK_DEFAULTS["link"])
        make_settings(usual | self._network | {"task": flags["task"], "model": models[0]})
        return flags

    def _begin(self, task: StreamTask, slice: Slice, context: Context, stop: int) -> None:
        model, count = context.model, task.count(self._flags, stop)
        if run := self._config.run:
            task.adopt(model, run, stop)
        elif count < max(_FEWEST, _SLOW_GROWTH * model.state.get("tried", 0)):
            log.info(f"{slice.label}: has {count:,} examples so far, and waits for more before it fits a model")
            return
        else:
            with self._searched(task, slice, context, stop) as found:
                if found is None:
                    return
                task.adopt(model, found, stop)
        model.state |= {TRAINED: True, "tried": count, "tried_in": slice.index}

    def _is_due(self, task: StreamTask, slice: Slice, model: ModelState, stop: int) -> bool:
        """By default the examples must have grown by a share, so that each pays a constant part of the refits."""
        slices, growth = (
            slice.index - model.state["tried_in"],
            task.count(self._flags, stop) / max(1, model.state["tried"]),
        )
        if self.options.refit_every is not None:
            return self._every is not None and slices >= self._every
        is_slow = growth >= _SLOW_GROWTH or self._config.expire_after is not None
        return (growth >= _GROWTH or (is_slow and slices >= _SLOW_SLICES)) and task.may_refit(stop)

    def _refit(self, task: StreamTask, slice: Slice, context: Context, before: int, stop: int) -> bool:
        """Whether a model of what came `before` that time has taken the old one's place."""
        model, rules = context.model, self._config.written.gate
        with self._searched(task, slice, context, before) as found:
            if found and rules:
                other = ModelState(self._config.limits, self._config.written.seed)
                other.notes = {name: model.notes[name] for name in model.notes.keys() & {KIND, TASK, UNTIL, WARM}}
                task.lend(other)
                (rival := StreamTask.of(other, context.history)).adopt(other, found, before)
                old, new = (one.score(Unseen(before, stop, _JUDGED, context.seed)) for one in (task, rival))
                if reason := gate.objection_to_refit(rules, old, new):
                    log.warning(f"{slice.label}: the model that was refitted is held back, since its {reason}")
                    return False
            if found:
                task.adopt(model, found, before)
            return found is not None

    @contextmanager
    def _searched(self, task: StreamTask, slice: Slice, context: Context, stop: int) -> Iterator[Path | None]:
        """None if the data does not yet allow a search."""
        scratch, count, found = self._config.out / SCRATCH, task.count(self._flags, stop), None
        context.model.state |= {"tried": count, "tried_in": slice.index}
        ticks = context.history.formats.ticks if context.history.formats else 1

        def slice_of(times: Array) -> Array:
            return self._config.interval.indices(np.floor(as_floats(times) * ticks).astype(np.int64))

        shutil.rmtree(scratch, ignore_errors=True)
        try:
            try:
                with in_config_words(), quietly():
                    found = task.search(self._flags, StreamRefit(self._network, slice_of), stop, scratch)
                results = (record := RunFolder(found).read_record()).results
                used = sum(results["examples"].values()) if isinstance(results.get("examples"), dict) else count
                log.info(f"{slice.label}: fitted {model_name(record)} on {used:,} examples")
            except InputError as error:
                message = str(error).replace(str(scratch / "store"), "the stream's data")
                if isinstance(error, WriteFailed) or isinstance(error.__context__, OSError):
                    raise
                rows = SegmentRows.of(context.history, stop)
                is_misasked = _MISASKED.match(message) and all(map(rows.count, rows.formats.tables))
                if (count >= _PLENTY or is_misasked) and not context.model.state.get(TRAINED):
                    raise self.fault(message.removeprefix("--")) from None
                log.warning(f"{slice.label}: no model is fitted yet, and more data may help: {message}")
            yield found
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _inherited(record: RunRecord) -> dict[str, Any]:
    """The flags of a run that hold for every refit."""
    settings = record.settings
    if record.task in LINK_TASKS:
        own = "hidden", "decoder", *(_OF_WALKS if settings["model"] == WALKS else ["fanout"])
        flags = {"task": record.task, "models": [settings["model"]], "table": settings["edge_type"]}
        flags |= {name: settings[name] for name in ("top_k", "repeats")}
        return flags | {_NETWORK: {name: settings[name] for name in own if settings.get(name) is not None}}
    flags = {name: settings[name] for name in (*_KEPT, _NETWORK) if settings.get(name) not in (None, [], {})}
    flags |= {"task": "link"} if record.task == RECOMMENDER else {}
    return flags | ({"table": record.model["search"]["question"]["subject"]["name"]} if record.task == AUTO else {})
