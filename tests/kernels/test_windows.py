"""The aggregates over windows, against NumPy on each window alone."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from graphmill.kernels.cpu.windows.aggregates import MAX, MEAN, MIN, SUM, TREND, aggregate, latest, locate, time_order

PROGRAM = np.array([[MEAN, 1, 0], [SUM, 1, 0], [MIN, 1, 0], [MAX, 1, 0], [MEAN, 2, 0], [MAX, 0, 0], [TREND, 2, 0]])


def plain(values, function):
    known = values[~np.isnan(values)]
    return function(known) if len(known) or function is np.sum else np.nan


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_each_statistic_is_that_of_its_window(seed, last):
    random = np.random.default_rng(seed)
    starts, firsts = (np.concatenate([[0], np.cumsum(random.integers(0, most, 6))]) for most in (30, 4))
    times = random.choice([-np.inf, -0.0, *range(-5, 12)], starts[-1])
    order = time_order(starts, times)
    times = times if order is None else times[order]
    values = np.where(random.random(len(times)) < 0.2, np.nan, random.normal(size=len(times)).round(1))
    owners = np.repeat(np.arange(6), np.diff(firsts))
    now = random.integers(-7, 14, len(owners)).astype(float)
    now = now[np.lexsort((now, owners))]

    highs, lows = locate(starts, times, firsts, np.stack([now, now - 4]))
    windows = np.stack([starts[owners], lows, latest(times, starts[owners], highs, last)])
    out = np.empty((len(PROGRAM), len(now)), np.float32)
    aggregate(values, starts, firsts, windows, highs, PROGRAM, out)

    for example, owner in enumerate(owners):
        when, own = (array[starts[owner] : starts[owner + 1]] for array in (times, values))
        assert (when[1:] >= when[:-1]).all()
        when, own = when[when <= now[example]], own[when <= now[example]]
        recent, newest = own[when > now[example] - 4], own[when >= when[-last:].min(initial=np.inf)]
        wanted = [plain(recent, function) for function in (np.mean, np.sum, np.min, np.max)]
        wanted += [plain(newest, np.mean), plain(own, np.max), plain(newest, np.mean) - plain(own, np.mean)]
        np.testing.assert_allclose(out[:, example], wanted, atol=1e-6)


def test_a_huge_value_does_not_spoil_the_windows_after_it():
    values, out = np.array([1e18, 0.25, 0.5]), np.empty((1, 1), np.float32)
    aggregate(values, np.array([0, 3]), np.array([0, 1]), np.array([[1]]), np.array([3]), np.array([[SUM, 0, 0]]), out)
    assert out[0, 0] == 0.75
