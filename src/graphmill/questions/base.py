"""`Question`: what a run predicts, and from what. `Labelled`: its examples."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from msgspec import Struct

from graphmill.features.spec import Step
from graphmill.ingest.fields import category_text
from graphmill.ingest.labels import Labels, take_labels
from graphmill.ingest.spelling import positions
from graphmill.ingest.splits import SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.store import Categories, Text
from graphmill.support.errors import InputError

MAX_DATES = 1000  # of a question about the future: the latest
MAX_LABEL_COLUMNS = 16  # Of more classes, only the commonest are features.

log = logging.getLogger("graphmill")


class Aggregate(Struct):
    """`--target`, over the rows at the end of `path` whose time lies in (t, t + window]."""

    sql: str
    path: list[Step]
    window: float
    active: float | None = None
    anchor: float = 0.0  # The examples' dates lie whole steps from it.
    step: float = 0.0
    dates: int = 0  # how many there were

    def dates_in(self, after: float, until: float) -> Array:
        """Those of the run's calendar in (after, until], and none before its first."""
        first = max(np.floor((after - self.anchor) / self.step) + 1, 1 - self.dates)
        last = np.floor((until - self.anchor) / self.step)
        return np.asarray(self.anchor + self.step * np.arange(max(first, last + 1 - 2 * MAX_DATES), last + 1))


class Question(Struct, omit_defaults=True):
    """Times and lengths of time are as in `ExampleRows`."""

    subject: Subject
    origin: Literal["labels", "examples", "target"]
    dated: bool = False
    timed: bool = False  # Each example has a time.
    aggregate: Aggregate | None = None
    # Of a store's own labels, as `gnn train` has them.
    as_of: str | None = None
    split: str | None = None
    split_fractions: tuple[float, float, float] = (0.8, 0.1, 0.1)
    seed: int = 0
    # Earlier labels as input.
    label_delay: float | None = 0.0  # None for never
    label_batches: tuple[float, float] | None = None  # Up to the first number, labels arrive together, this far apart.
    # An example long after the last row is answered as of that row. See `staleness`.
    longest_gap: float | None = None
    usual_gap: float = 0.0


@dataclass(frozen=True)
class Labelled:
    examples: ExampleRows
    labels: Labels  # [examples]
    split: Array  # int8 [examples]: a position in `SPLITS`, or -1
    arrived: Array | None = None  # [examples] when a stream got each label

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, chosen: Array) -> Labelled:
        arrived = None if self.arrived is None else self.arrived[chosen]
        return Labelled(self.examples.take(chosen), take_labels(self.labels, chosen), self.split[chosen], arrived)

    @property
    def splits(self) -> dict[str, Array]:
        return {name: np.flatnonzero(self.split == code) for code, name in enumerate(SPLITS)}

    @property
    def classes(self) -> list[object]:
        """Empty for a regression."""
        return [*self.labels.names.tolist()] if isinstance(self.labels, Categories) else []

    def outputs(self, chosen: Array | slice = slice(None)) -> Array:
        """float32 [examples, outputs]: one-hot classes, or the number. NaN is not known."""
        if not isinstance(self.labels, Categories):
            return np.asarray(self.labels[chosen], np.float32)[:, None]
        codes = self.labels.codes[chosen]
        if codes.ndim == 2:
            return np.where(codes < 0, np.nan, codes).astype(np.float32)
        hot = np.zeros((len(codes), len(self.labels.names)), np.float32)
        hot[np.arange(len(codes)), codes] = 1
        return hot

    def label_columns(self, positive: int = 1) -> dict[str, int]:
        """The outputs that are worth aggregating, by name."""
        if not isinstance(self.labels, Categories):
            return {"label": 0}
        names, codes = self.classes, self.labels.codes[self.split == 0]
        if codes.ndim == 1 and len(names) == 2:
            return {f"label = {category_text(names[positive])}": positive}
        counts = np.bincount(codes, minlength=len(names)) if codes.ndim == 1 else (codes == 1).sum(0)
        common = np.sort(np.argsort(-counts, kind="stable")[:MAX_LABEL_COLUMNS]).tolist()
        return {f"label = {category_text(names[at])}": at for at in common}

    def with_classes(self, classes: Sequence[object], where: object | None) -> Labelled:
        """With a run's classes. Another class is refused, or without `where`, its examples are dropped."""
        labels = self.labels
        if not classes:
            return replace(self, labels=_as_numbers(labels, where))
        if not isinstance(labels, Categories):
            distinct, codes = np.unique(labels, return_inverse=True)
            labels = Categories(codes, distinct)
        own, wanted = ([_class_text(name) for name in names] for names in (labels.names.tolist(), classes))
        places = np.array(positions(own, wanted), np.int32)
        names = Text.of(map(str, classes)) if isinstance(classes[0], str) else np.array(classes)
        if labels.codes.ndim == 2:
            hot = np.where((labels.codes >= 0).any(1, keepdims=True), 0, -1).astype(np.int8).repeat(len(wanted), 1)
            hot[:, places[places >= 0]] = labels.codes[:, places >= 0]
            return replace(self, labels=Categories(hot, names))
        codes = places[labels.codes]
        if where is not None and (codes < 0).any():
            raise InputError(
                f"{where}: has the label {own[labels.codes[codes.argmin()]][:80]!r}, which the run was not trained on. "
                f"Its classes are such as {wanted[0][:80]!r}. Write them the same way, or train anew."
            )
        return replace(self, labels=Categories(codes, names)).take(np.flatnonzero(codes >= 0))


def _class_text(name: object) -> str:
    text = category_text(name)
    return {"true": "1", "false": "0"}.get(text.lower(), text)


def _as_numbers(labels: Labels, where: object) -> Array:
    if not isinstance(labels, Categories):
        return labels
    try:
        return np.asarray(np.array(labels.names.tolist(), np.float32)[labels.codes])
    except ValueError:
        raise InputError(f"{where}: its labels are not numbers, and the run predicts one. Correct them.") from None


def split_by_time(times: Array, window: float, fractions: tuple[float, float, float]) -> Array:
    """int8 codes. From the end: test, validation and the rest, with -1 where a window reaches into the next."""
    codes, left = np.full(len(times), -1, np.int8), np.ones(len(times), bool)
    for code in 2, 1:
        dates, counts = np.unique(times[left], return_counts=True)
        if not fractions[code] or not len(dates):
            continue
        earlier = dates.searchsorted(dates - window, "right" if window else "left")  # dates left for the other splits
        allowed = np.flatnonzero(earlier >= (code if len(dates) > code else 0))
        sizes = np.cumsum(counts[::-1])[::-1]
        first = dates[allowed[np.abs(sizes[allowed] - fractions[code] * len(times)).argmin()] if len(allowed) else -1]
        codes[left & (times >= first)] = code
        left &= (times < first) & (times + window <= first)
    codes[left] = 0
    return codes
