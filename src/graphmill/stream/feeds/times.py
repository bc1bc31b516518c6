"""A column of times as a stream counts them: microseconds since 1970, or plain numbers."""

from __future__ import annotations

import numpy as np

from graphmill.store.records import Array
from graphmill.stream.clock import SECOND, Interval
from graphmill.support.errors import InputError

_FIRST_TIME, _LAST_TIME = (int(np.datetime64(year, "us").view(np.int64)) for year in ("1000", "9000"))


def moments_of(times: Array, interval: Interval, where: str) -> Array:
    """A date far in the future, such as 9999-12-31 for "never", is kept: its slice waits."""
    if times.dtype.kind == "M":
        if not interval.dated:
            raise InputError(f"{where}: its times are dates, and the interval is a bare number. Give it a unit: 1d.")
        moments = times.astype("datetime64[us]").view(np.int64)
    elif np.abs(times.astype(np.float64)).max(initial=0) >= 2.0**62:
        raise InputError(f"{where}: has a time of {np.abs(times).max():g}, which is too large. Check the column.")
    else:
        moments = _as_dates(times, interval, where) if interval.dated else np.floor(times).astype(np.int64)
    if interval.dated and moments.min(initial=0) < _FIRST_TIME:
        raise InputError(f"{where}: has a time before the year 1000. Check the column of times.")
    return np.minimum(moments, _LAST_TIME) if interval.dated else moments


def _as_dates(numbers: Array, interval: Interval, where: str) -> Array:
    """Numbers are digits of dates, such as 2014 or 20141101, if all can be; else a count since 1970."""
    different, places = np.unique(numbers, return_inverse=True)
    if (different == np.floor(different)).all() and len(different):
        digits = {len(str(int(different[end]))) for end in (0, -1)}
        if digits <= {4, 6, 8, 12, 14} and len(digits) == 1 and 10 <= int(str(int(different[0]))[:2]) <= 29:
            spans = [interval.span(str(int(number))) for number in different]
            if all(spans):
                return np.array([span.start for span in spans if span], np.int64)[places]
    usual = float(np.median(numbers)) if len(numbers) else 1e9  # One stray value must not decide the unit.
    if usual < 1e8:  # before 1973, as seconds
        raise InputError(
            f"{where}: its times, such as {usual:g}, are neither dates nor seconds since 1970. "
            "If they are plain numbers, give the interval as one, without a unit."
        )
    scale = next(scale for scale in (SECOND, 1000, 1, 0.001) if usual * scale < 1e17 or scale < 1)
    if scale < 1:
        return (numbers // 1000).astype(np.int64)
    numbers = np.clip(numbers, -_LAST_TIME // scale, _LAST_TIME // scale)
    return np.floor(numbers * scale).astype(np.int64) if numbers.dtype.kind == "f" else numbers * int(scale)
