"""`StreamTask`: what the executors and the predictors ask of a searched model, whatever it predicts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, RunFolder, RunRecord
from graphmill.settings.gnn import LINK_TASKS
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store import Graph, open_store
from graphmill.store.manifest import TableFormats
from graphmill.store.records import UNDATED, Records
from graphmill.store.tensors import Arrays
from graphmill.stream.executors.learner import SETTINGS, TASK
from graphmill.stream.model import ModelState
from graphmill.stream.subscriber import PublishedModel
from graphmill.stream.tasks.runs import RUN, UnpackedRun, run_digest
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

# In a model's notes, in the stream's time: it has taken in, and its run has seen, what arrived before these.
UNTIL, FITTED_UNTIL = "until", "fitted_until"
WARM = "warm_start"  # Whether its first run was the user's.

_CLASSES = {RECOMMENDER: "links:LinkTask", AUTO: "labels:LabelTask", COMPLETION: "triples:TripleTask"}
_CLASSES |= {GRAPHS: "whole_graphs:GraphsTask"} | dict.fromkeys(LINK_TASKS, "networks:NetworkTask")


@dataclass(frozen=True)
class Unseen:
    """What a model is scored on: all that arrived from `since` up to `stop`, or else the rows of a file."""

    since: int
    stop: int
    most: int | None  # examples
    seed: int
    file: Records | None = None
    formats: TableFormats | None = None  # with the file's
    candidates: int | None = None  # entities that a triple is ranked among, besides the examples' own

    def rows(self, history: SegmentReader) -> SegmentRows:
        rows = SegmentRows.of(history, self.stop)
        return (
            rows if self.file is None else rows.until(self.since).followed_by(self.file, self.formats or rows.formats)
        )


class StreamTask(ABC):
    """It keeps nothing but in `model`, so a restart, a rollback and a subscriber all have the same."""

    def __init__(self, model: ModelState | PublishedModel, history: SegmentReader) -> None:
        self.model, self.history = model, history

    @staticmethod
    def of(model: ModelState | PublishedModel, history: SegmentReader, task: str | None = None) -> StreamTask:
        module, _, name = _CLASSES[task or model.notes[TASK]].partition(":")
        found: StreamTask = getattr(import_module(f"graphmill.stream.tasks.{module}"), name)(model, history)
        return found

    @property
    def until(self) -> int:
        return int(self.model.notes.get(UNTIL, UNDATED))

    @cached_property
    def run(self) -> UnpackedRun:
        return UnpackedRun.of(self.model.fitted, self.model.notes[RUN])

    @abstractmethod
    def count(self, flags: dict[str, Any], stop: int) -> int:
        """The examples that had arrived by then, for the schedule of refits."""

    def arrive(self, slice: Slice, context: Context) -> None:  # noqa: B027
        """Note what belongs to the data, whether or not the slice is learned."""

    def lend(self, rival: ModelState) -> None:  # noqa: B027
        """Give a model that is tried beside this one what it needs of that."""

    def may_refit(self, stop: int) -> bool:
        return True

    @abstractmethod
    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        """A run of `graphmill train` on all that arrived before `stop`."""

    def adopt(self, model: ModelState, run: Path, stop: int) -> None:
        """Make that run `model`, which is this task's."""
        for table in (model.tables[name] for name in model.notes.get("own_tables", ())):
            table.remove(np.arange(len(table)))
        record, before = RunFolder(run).read_record(), set(model.tables)
        model.fitted = {name: array for name, array in model.fitted.items() if not name.startswith(f"{RUN}/")}
        model.fitted |= self._pack(run)
        model.notes |= {RUN: run_digest(model.fitted), TASK: record.task, FITTED_UNTIL: stop}
        model.notes[SETTINGS] = {"model": model_name(record)}
        vars(self).pop("run", None)
        self._take_up(model, run, stop)
        model.notes["own_tables"] = sorted({*model.notes.get("own_tables", ()), *model.tables.keys() - before})

    @abstractmethod
    def score(self, unseen: Unseen) -> dict[str, float]:
        """With the baselines' figures, each after its name, and the number of `examples`. Empty if there are none."""

    @abstractmethod
    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        """Take in what arrived from `until` up to `stop`."""

    @abstractmethod
    def _pack(self, run: Path) -> Arrays: ...

    def _take_up(self, model: ModelState, run: Path, stop: int) -> None:  # noqa: B027
        """What it keeps outside the run's files."""


def model_name(record: RunRecord) -> str:
    return str(record.results.get("model") or record.settings["model"])


def saved(graph: Graph, scratch: Path) -> Graph:
    """A run needs its store on disk."""
    graph.save(scratch / "store", force=True)
    return open_store(scratch / "store")


def with_baselines(figures: dict[str, dict[str, Any]], shown: tuple[str, ...]) -> dict[str, float]:
    """The model's figures stand under the name "", and of the others only those that are `shown` are kept."""
    return {
        f"{name.replace('-', '_')}_{metric}" if name else metric: float(value)
        for name, own in figures.items()
        for metric, value in own.items()
        if value is not None and (not name or metric in shown)
    }
