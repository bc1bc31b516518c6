"""Standardising columns of numbers, such that one wild value can neither flatten a column nor swamp a model."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_FLOATS = 1 << 22  # Enough of a table for its moments.

_TAIL = 0.01
_REACH = 10  # A value is clipped this many times the range of the middle 98% beyond that range.


class Moments(NamedTuple):
    """float64 [columns] each. A value x stands for (clip(x, low, high) - centre) / spread."""

    low: NDArray[Any]
    high: NDArray[Any]
    centre: NDArray[Any]
    spread: NDArray[Any]


def fit_moments(rows: NDArray[Any]) -> Moments:
    """From [rows, columns], with NaN for a gap. Give only rows that training may see."""
    rows = np.array(rows if len(rows) else np.zeros((1, rows.shape[1])), np.float64)
    gaps = np.isnan(rows)
    rows[0, gaps.all(0)] = 0
    quantiles = np.nanquantile if gaps.any() else np.quantile
    least, low, high, most = quantiles(rows, [0, _TAIL, 1 - _TAIL, 1], axis=0, method="nearest")
    low, high = np.where(high > low, [low, high], [least, most])  # A rare flag is no outlier.
    reach = _REACH * np.where(high > low, high - low, 1)
    np.clip(rows, low - reach, high + reach, out=rows)
    centre, spread = np.nanmean(rows, 0), np.nanstd(rows, 0)
    return Moments(low - reach, high + reach, centre, usable_spread(centre, spread))


def usable_spread(centre: NDArray[Any], spread: NDArray[Any]) -> NDArray[Any]:
    """A constant column is only centred: its spread is rounding."""
    return np.where(spread > 1e-7 * np.abs(centre) + 1e-30, spread, 1)


def evenly(rows: NDArray[Any], width: int) -> NDArray[Any]:
    """Evenly spaced ones of the row numbers `rows`, enough for the moments of a table of that width."""
    return rows[:: max(1, len(rows) * width // SAMPLE_FLOATS)]
