"""What every candidate of `graphmill train` is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sources.examples import ExampleRows, KnownLabels, Subject
from graphmill.sources.message_graph import Histories
from graphmill.sources.sharding import ALONE
from graphmill.store import Graph
from graphmill.tasks.targets import Target


@dataclass(frozen=True)
class Problem:
    graph: Graph
    subject: Subject
    examples: ExampleRows  # all that have a label
    splits: dict[str, Array]  # "train", "valid" and "test": positions in `examples`
    target: Target  # Its rows are positions in `examples` too.
    metric: str  # the one that chooses
    labels: KnownLabels | None  # one for each example; None if labels are no input
    seed: int = 0
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by node type: columns that tell the future
    own_labels: bool = False  # The examples, times and splits are those that `gnn train` finds in the store.
    as_of: str | None = None  # with `own_labels`, as `gnn train` takes it
    memory: int | None = None
    known: KnownLabels | None = None  # In place of `labels`, where the examples are only some of those with a label.
    ranks: Ranks = ALONE  # that divide the work
    histories: Histories | None = None  # where the graph has only the latest edges around the examples

    def learned(self, refit: bool) -> Array:
        """The examples that a model is fitted on. A refit adds those that it was validated on."""
        return np.concatenate([self.splits["train"], self.splits["valid"]]) if refit else self.splits["train"]

    def labels_for(self, stage: Literal["train", "valid", "refit"]) -> KnownLabels | None:
        """No label of a later split reaches a fit. In time order, a validation example reads those of earlier ones."""
        if self.labels is None:
            return self.known
        return self.labels.take(self.learned(stage == "refit" or (stage == "valid" and self.in_time_order)))

    @property
    def in_time_order(self) -> bool:
        times, splits = self.examples.times, self.splits
        if times is None or times.min() == times.max():
            return False
        times = times if self.examples.lags is None else times + self.examples.lags
        return bool(times[splits["train"]].max() <= times[splits["valid"]].min())


class Trial(Struct):
    """One candidate, as planned before any is fitted. The run records it, so a resume or a repeat tries the same."""

    name: str  # in the table of what was tried, and of its folder
    kind: Literal["constant", "trees", "network"]
    settings: dict[str, Any] = {}
    seconds: float = 0.0  # expected on two cores, from the data's size alone


@dataclass(frozen=True)
class Fit:
    """One fit of a trial."""

    folder: Path  # It is the trial's own, and may hold what an interrupted fit left.
    deadline: float  # of `time.monotonic`. The plan should end well before; past it, a fit keeps its best so far.
    rounds: int | None = None  # A refit learns from the validation examples too, as long as the first fit found best.
    warm_start: Path | None = None  # the folder of the same trial in an earlier run, on other data
    rate: float | None = None  # the learning rate of a warm start, in place of that run's


@dataclass(frozen=True)
class Fitted:
    rounds: int  # the epochs or boosting rounds that validated best
    valid_logits: Array | None  # float32 [validation examples, outputs], as `Target` reads them; None after a refit
    cut_short: bool = False  # by the deadline
