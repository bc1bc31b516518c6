"""What is known of one run or stream, in the terms in which it is shown."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphmill.runtime.timing import StepInterval
from graphmill.support.errors import InputError

Array: TypeAlias = NDArray[Any]
Metrics: TypeAlias = Mapping[str, float | None]

NEXT_SLICE = "next-slice"  # A stream's split: each slice is scored before it is learned.

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class ReportOptions:
    split: str | None = None  # by default the last that the run was scored on
    store: Path | None = None
    score: str | None = None
    quick: bool = False  # The model is not run.
    seed: int = 0
    exact: bool = False  # It is run on the whole graph, however large.
    version: int | None = None  # of a stream


class ExampleGroup(NamedTuple):
    """Some of a split's examples."""

    name: str | int  # A degree's group is the number of its bucket.
    examples: int
    metrics: Metrics  # The first is the one that is drawn.


class Confusion(NamedTuple):
    truth: str
    predicted: str
    examples: int
    share: float  # of the true class


@dataclass
class ErrorAnalysis:
    split: str
    examples: int
    by: dict[str, list[ExampleGroup]]  # such as "class", "degree" and "relation"
    confusions: list[Confusion] = field(default_factory=list)  # the commonest first
    note: str = ""


@dataclass
class EmbeddingMap:
    """A sample of the embeddings."""

    what: str
    places: Array  # [dots, 2]
    ids: list[str]
    coloured_by: str = ""
    groups: list[str] | None = None
    mistaken_for: list[str | None] | None = None


class Curve(NamedTuple):
    axis: str
    x: Array  # ascending
    lines: dict[str, Array]
    diagonal: bool = False  # Whether y = x is drawn beside them.
    ringed: float | None = None  # a value of x


@dataclass
class SearchFindings:
    """Of a run of `graphmill train`."""

    question: str
    results: dict[str, Any]  # as its `--json` printed them; empty until it has finished
    left_out: dict[str, dict[str, str]]  # by table and column: why
    split: str = ""  # that the curves are of
    curves: dict[str, Curve] = field(default_factory=dict)
    explanation: dict[str, Any] | None = None  # as `explain --json` prints it
    rules: list[dict[str, Any]] = field(default_factory=list)  # of a knowledge graph, likewise


@dataclass
class Outcome:
    """A model's held-out figures, beside those of simple methods on the same examples."""

    split: str
    metric: str
    figures: Metrics
    interval: list[float] | None = None  # 95%, of the metric
    baselines: dict[str, Metrics] = field(default_factory=dict)


@dataclass
class HeldOutSet:
    """What tells one run's held-out examples from another's."""

    traits: dict[str, object]  # by what they are called on the page; None where it is not known
    digest: str | None = None  # of the examples' ids, times and labels, if the report has read them

    def differences(self, other: HeldOutSet) -> list[str]:
        """Empty if the figures of the two can be compared."""
        if self.digest and self.digest == other.digest:
            return []
        pairs = {name: (own, other.traits.get(name)) for name, own in self.traits.items()}
        found = [name for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]]
        return found or ["examples"] * bool(self.digest and other.digest)


def sample_of(drawn: int, count: int, what: str) -> str:
    return f"{drawn:,} of " * (drawn < count) + f"{count:,} {what}"


@dataclass
class Experiment:
    name: str
    path: Path
    summary: dict[str, Any]  # what was trained, and for how long
    scores: dict[str, float | None]
    settings: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None  # of validation, which picked the best model
    rounds: list[dict[str, float | None]] = field(default_factory=list)  # a run's log
    learner: str | None = None  # of a search: the network whose rounds and intervals those are
    best_step: int | None = None
    intervals: list[StepInterval] = field(default_factory=list)
    slices: list[dict[str, Any]] = field(default_factory=list)  # a stream's log
    stages: dict[str, float] = field(default_factory=dict)  # seconds
    errors: ErrorAnalysis | None = None
    map: EmbeddingMap | None = None
    search: SearchFindings | None = None
    outcome: Outcome | None = None
    held_out: HeldOutSet | None = None
    notes: list[str] = field(default_factory=list)

    def logged(self, name: str) -> list[float | None]:
        return [line.get(name) for line in self.rounds]

    def seconds_at(self, steps: Any) -> Array:
        """The time of training when those steps were done."""
        known = [0, *(interval.step for interval in self.intervals)], [0, *(interval.at for interval in self.intervals)]
        return np.asarray(np.interp(np.array(steps, np.float64), *known))

    @contextmanager
    def optional(self, part: str) -> Iterator[None]:
        """The rest of a report is of use without this part, so it says why the part is missing and goes on."""
        try:
            yield
        except InputError as error:
            self.notes.append(f"{part} left out: {error}")
            log.warning(f"{self.name}: {self.notes[-1]}")
