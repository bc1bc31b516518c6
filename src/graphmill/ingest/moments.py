"""Standardising columns of numbers, such that one wild value can neither flatten a column nor swamp a model."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_FLOATS = 1 << 22  # Enough of a table for its moments.
REACH = 10  # A value is clipped this many times the range of the middle 98% beyond that range.

_TAIL = 0.01
_PIECE_FLOATS = 1 << 18
_HEAVY_KURTOSIS = 6  # A normal distribution has 3, and an exponential one 9.


class Moments(NamedTuple):
    """float64 [columns] each. A value x stands for (clip(x, low, high) - centre) / spread."""

    low: NDArray[Any]
    high: NDArray[Any]
    centre: NDArray[Any]
    spread: NDArray[Any]


def fit_moments(rows: NDArray[Any]) -> Moments:
    """From [rows, columns], with NaN for a gap. Give only rows that training may see."""
    rows = rows if len(rows) else np.zeros((1, rows.shape[1]))
    out, step = np.empty((4, rows.shape[1])), max(1, _PIECE_FLOATS // len(rows))
    for start in range(0, rows.shape[1], step):
        out[:, start : start + step] = _fit_columns(np.array(rows[:, start : start + step].T, np.float64, order="C"))
    return Moments(*out)


def _fit_columns(columns: NDArray[Any]) -> Moments:
    gaps = np.isnan(columns)
    columns[gaps.all(1), 0] = 0
    quantiles = np.nanquantile if gaps.any() else np.quantile
    least, low, high, most = quantiles(columns, [0, _TAIL, 1 - _TAIL, 1], axis=1, method="nearest")
    low, high = np.where(high > low, [low, high], [least, most])  # A rare flag is no outlier.
    reach = REACH * np.where(high > low, high - low, 1)
    low, high = low - reach, high + reach
    np.clip(columns, low[:, None], high[:, None], out=columns)
    centre, spread = np.nanmean(columns, 1), np.nanstd(columns, 1)
    return Moments(low, high, centre, usable_spread(centre, spread))


def fit_log_scale(values: NDArray[Any]) -> tuple[float, tuple[float, float, float, float]] | None:
    """None unless asinh(value / knee) tames a heavy tail. Else the knee, and `Moments` of which the limits are values.

    A rare flag has a high kurtosis too, but on every scale.
    """
    values = values[~np.isnan(values)].astype(np.float64)
    if (before := _kurtosis(values)) < _HEAVY_KURTOSIS:
        return None
    knee = float(np.quantile(np.abs(values[values != 0]), 0.25, method="nearest"))
    logs = np.arcsinh(values / knee)
    if _kurtosis(logs) > 0.6 * before:
        return None
    centre, spread = float(logs.mean()), float(logs.std())
    low, high = (knee * np.sinh(np.clip([centre - REACH * spread, centre + REACH * spread], -200, 200))).tolist()
    return knee, (low, high, centre, spread)


def _kurtosis(values: NDArray[Any]) -> float:
    if not len(values) or values.min() == values.max():
        return 0
    squares = np.square(values - values.mean())
    return float(np.square(squares / squares.mean()).mean())


def usable_spread(centre: NDArray[Any], spread: NDArray[Any]) -> NDArray[Any]:
    """A constant column is only centred: its spread is rounding."""
    return np.where(spread > 1e-7 * np.abs(centre) + 1e-30, spread, 1)


def evenly(rows: NDArray[Any], width: int) -> NDArray[Any]:
    """Evenly spaced ones of the row numbers `rows`, enough for the moments of a table of that width."""
    return rows[:: max(1, len(rows) * width // SAMPLE_FLOATS)]
