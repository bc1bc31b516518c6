"""An example is an entity at a time. These are the arrays in which features and models are asked about some."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import Struct

from graphmill.kernels.cpu.jit import Array


class Subject(Struct, frozen=True):
    """What the examples are about."""

    kind: Literal["node", "edge"]
    name: str  # of the type
    strict: bool = False  # Their time is their own: one sees itself, what it refers to, and strictly earlier rows.


@dataclass(frozen=True)
class ExampleRows:
    """Times are float64, with dates as microseconds since 1970. They are None where all the data is seen."""

    rows: Array  # [examples] a node's number, or an edge's position in the store; a row may come at several times
    times: Array | None = None  # [examples] nothing later is seen
    lags: Array | None = None  # [examples] how long after that time the label holds, where the data had ended before

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Array | slice) -> ExampleRows:
        return ExampleRows(
            self.rows[chosen], *(None if one is None else one[chosen] for one in (self.times, self.lags))
        )


@dataclass(frozen=True)
class KnownLabels:
    """Labels that may be a model's input. An example never reads its own, and with times only those known by then."""

    rows: Array  # [labels] of the subject
    values: Array  # float32 [labels, outputs]: one-hot classes, or a standardised number; NaN for not known
    known_at: Array | None = None  # [labels] an example at this time or later sees it, if `strict` only a later one

    def take(self, chosen: Array) -> KnownLabels:
        return KnownLabels(
            self.rows[chosen], self.values[chosen], None if self.known_at is None else self.known_at[chosen]
        )


def cutoffs(examples: ExampleRows, subject: Subject) -> Array:
    """The latest time that each example sees of other rows."""
    if examples.times is None:
        return np.full(len(examples), np.inf)
    return np.asarray(np.nextafter(examples.times, -np.inf)) if subject.strict else examples.times
