"""Slices of time: their numbers, their labels, and lengths as people write them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphmill.support.errors import InputError

SECOND = 1_000_000  # Times are microseconds since 1970, in UTC.
DAY = 86_400 * SECOND
_MONTH = 2_629_746 * SECOND  # on average
_MONDAY = 4 * DAY  # the first one
_EPOCH = datetime(1970, 1, 1)
_UNITS = {
    "s|secs?|seconds?": SECOND,
    "m|mins?|minutes?": 60 * SECOND,
    "h|hrs?|hours?|hourly": 3600 * SECOND,
    "d|days?|daily": DAY,
    "w|weeks?|weekly": 7 * DAY,
}
_MONTHS = {"mo|months?|monthly": 1, "y|yrs?|years?|yearly": 12}


class Span(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class Interval:
    """Slice i is the times from `start(i)` up to `start(i + 1)`."""

    unit: Literal["microseconds", "months", "numbers"]
    size: int

    @classmethod
    def parse(cls, written: str | int) -> Interval:
        """A bare number is for times that are plain numbers, such as steps of a simulation."""
        match = re.fullmatch(r"([0-9]{1,15})?\s*([a-z]*)", str(written).strip().lower())
        count, unit = (int(match[1] or 1), match[2]) if match and match[0] else (0, "")
        if count and not unit:
            return cls("numbers", count)
        for kind, units in ("microseconds", _UNITS), ("months", _MONTHS):
            for spellings, size in units.items():
                interval = cls(kind, count * size)  # type: ignore[arg-type]
                if re.fullmatch(spellings, unit) and 0 < interval.length <= 12_000 * _MONTH:
                    return interval
        raise InputError(f"{written!r} is not a length of time. Write one such as 90s, 15m, 1h, 1d, 1w, 1mo or 1y.")

    @property
    def dated(self) -> bool:
        return self.unit != "numbers"

    @property
    def length(self) -> int:
        return self.size * _MONTH if self.unit == "months" else self.size

    def slices_in(self, written: str | int) -> int:
        """A bare number counts slices, and a length of time is rounded up to them."""
        other = Interval.parse(written)
        if other.dated and not self.dated:
            raise InputError(f"{written!r} is a length of time, and the interval is a plain number. Count slices.")
        return -(-other.length // self.length) if other.dated else other.size

    def ticks_in(self, written: str | int) -> int:
        """In the unit of its times. A bare number counts slices."""
        slices, other = self.slices_in(written), Interval.parse(written)
        return other.length if other.dated else slices * self.length

    def index(self, time: int) -> int:
        return int(self.indices(np.array([time], np.int64))[0])

    def indices(self, times: NDArray[Any]) -> NDArray[Any]:
        if self.unit == "months":
            times = times.view("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        return np.asarray((times - self._origin) // self.size)

    def start(self, index: int) -> int:
        start = index * self.size + self._origin
        return (
            int(np.datetime64(start, "M").astype("datetime64[us]").view(np.int64)) if self.unit == "months" else start
        )

    def times(self, index: int) -> Span:
        """One that is too early for 64 bits counts as the earliest that fits."""
        index = max(index, -(2**62) // self.length)
        return Span(self.start(index), self.start(index + 1))

    def label(self, index: int) -> str:
        if not self.dated:
            return str(self.start(index))
        digits = re.sub(r"\D", "", (_EPOCH + timedelta(microseconds=self.start(index))).isoformat())
        if self.unit == "months":
            return digits[: 6 if self.size % 12 else 4]
        clock = digits[8 : 14 if self.size % (60 * SECOND) else 12]
        return f"{digits[:8]}/{clock}" if self.size % DAY else digits[:8]

    def span(self, label: str) -> Span | None:
        """The times that a label stands for: 2014, 2014-11, 20141101/0930, dt=2014-11-01/hour=9. None if it is none."""
        parts = [part.rpartition("=")[2] for part in label.strip().split("/") if part]
        if not all(re.fullmatch(r"-?[0-9][-0-9_.:T ]*Z?", part) for part in parts):
            return None
        if not self.dated:
            is_number = len(parts) == 1 and re.fullmatch(r"-?[0-9]{1,18}", parts[0])
            return Span(int(parts[0]), int(parts[0]) + 1) if is_number else None
        return _date_span("".join(group.zfill(2) for group in re.findall("[0-9]+", " ".join(parts))))

    def required_span(self, label: object, where: str) -> Span:
        if (span := self.span(str(label))) is None:
            example = "20141101 or 20141101/0930" if self.dated else "a whole number"
            raise InputError(f"{where}: {str(label)[:80]!r} is not the label of a slice. Write it as {example}.")
        return span

    @property
    def _origin(self) -> int:
        return _MONDAY if self.unit == "microseconds" and self.size % (7 * DAY) == 0 else 0


def _date_span(digits: str) -> Span | None:
    if len(digits) not in (4, 6, 8, 10, 12, 14):
        return None
    fields = [int(digits[:4]), *(int(digits[at : at + 2]) for at in range(4, len(digits), 2))]
    year, month, day, hour, minute, second = fields + [1, 1, 0, 0, 0][len(fields) - 1 :]
    try:
        start = datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None
    first = np.datetime64(start).astype(f"datetime64[{'YMDhms'[len(fields) - 1]}]")
    return Span(*np.array([first, first + 1]).astype("datetime64[us]").view(np.int64).tolist())
