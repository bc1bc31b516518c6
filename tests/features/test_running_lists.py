"""Lists whose entries come and go, against plain NumPy."""

import numpy as np
import pytest

from graphmill.features.computing import program_of
from graphmill.features.running_lists import Changes, Entries, NoSuchEntry, RunningLists
from graphmill.kernels.cpu.windows import running


def changes(rows, count):
    """`rows` are [entries, owner | time | two values]."""
    none = np.full(len(rows), -1)
    return Changes(rows[:, 0].astype(np.int64), Entries.of(rows[:, 1], none, none, rows[:, 2:]), none * -count)


def statistics(lists, owners, spans):
    firsts, stops = lists.find(owners)
    lows, highs = (running.search(lists.pool.times, firsts, stops, np.ascontiguousarray(one)) for one in spans.T)
    stats = program_of(["sum w", "mean w", "min w", "max w", "trend w all"], ["all", "w"])
    program = np.vstack([np.column_stack([stats, [column] * 5]) for column in range(2)])
    out = np.empty((10, len(owners)), np.float32)
    running.aggregate(lists.pool.values, lists.checkpoints, np.stack([firsts, lows]), highs, program, out)
    return out.T


@pytest.mark.parametrize("seed", range(3))
def test_windows_are_those_of_the_entries_that_are_left_in_whatever_order_they_came(seed):
    random, lists, held = np.random.default_rng(seed), RunningLists(2), np.empty((0, 4))
    for step in range(25):
        times = np.where(random.random(80) < 0.02, -np.inf, 10 * step + random.integers(-15, 10, 80))
        values = np.where(random.random((80, 2)) < 0.2, np.nan, random.normal(size=(80, 2)).round(1) * [1, 1e9])
        new, goes = np.column_stack([random.geometric(0.3, 80) << 33, times, values]), random.random(len(held)) < 0.01
        same = held[:5]
        lists.change([changes(new, 1), changes(same, 1), changes(held[goes], -1), changes(same, -1)])
        held = np.vstack([held[~goes], new])
    owners, spans = random.geometric(0.25, 300) << 33, np.sort(random.integers(-20, 270, (300, 2))).astype(float)
    found = statistics(lists, owners, spans)
    for owner, (low, high), row in zip(owners, spans, found, strict=True):
        own, wanted = held[(held[:, 0] == owner) & (held[:, 1] <= high)], []
        for column in own[:, 2:].T:
            every, some = column[column == column], column[(column == column) & (own[:, 1] > low)]
            rest = [some.mean(), some.min(), some.max(), some.mean() - every.mean()] if len(some) else [np.nan] * 4
            wanted += [some.sum(), *rest]
        np.testing.assert_allclose(row, wanted, rtol=1e-6, atol=1e-6)

    (at_once := RunningLists(2)).change([changes(random.permutation(held), 1)])
    assert statistics(at_once, owners, spans).tobytes() == found.tobytes() and lists.count == len(held)
    with pytest.raises(NoSuchEntry):
        lists.change([changes(np.add(held[-1:], [0, 0.5, 1e-3, 7]), -1)])
