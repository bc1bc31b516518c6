import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphmill.profile.numerics import covered_until, describe, median, median_of_others
from graphmill.profile.readers.timeline import Spans, nanoseconds
from graphmill.profile.tables import Timings, ints


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), max_size=12))
def test_a_union_covers_what_a_set_of_points_does(intervals):
    points = {point for start, length in intervals for point in range(start, start + length)}
    start, end = ints([s for s, _ in intervals]), ints([s + length for s, length in intervals])
    expected = [sum(point < time for point in points) for time in range(-2, 90)]
    assert covered_until(start, end, np.arange(-2, 90)).tolist() == expected


@given(st.lists(st.one_of(st.integers(-5, 5).map(float), st.just(np.nan)), min_size=1, max_size=9))
def test_medians_agree_with_numpy(row):
    def reference(values):
        known = [value for value in values if not np.isnan(value)]
        return np.median(known) if known else np.nan

    others = [np.nan if np.isnan(row[i]) else reference(row[:i] + row[i + 1 :]) for i in range(len(row))]
    np.testing.assert_array_equal(median(np.array([row])), [reference(row)])
    np.testing.assert_array_equal(median_of_others(np.array([row])), [others])


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 10**10)), min_size=1, max_size=30))
def test_grouped_statistics_agree_with_numpy(events):
    halves = [Timings.of([(name,) for name, _ in half], [ns for _, ns in half]) for half in (events[::2], events[1::2])]
    stats = describe(Timings.join(halves))
    assert {name for (name,) in stats.labels} == {name for name, _ in events}
    for index, (label,) in enumerate(stats.labels):
        values = [ns for name, ns in events if name == label]
        assert (stats.count[index], stats.total[index]) == (len(values), sum(values))
        assert stats.squares[index] == pytest.approx(np.var(values) * len(values))
        assert stats.quartiles[:, index] == pytest.approx(np.quantile(values, [0, 0.25, 0.5, 0.75, 1]))


def test_times_since_the_epoch_convert_exactly():
    assert nanoseconds([1694128201436255, 4458676524648.797]).tolist() == [1694128201436255000, 4458676524648797]


def test_own_time_leaves_out_nested_spans_of_the_same_thread_only():
    spans = Spans.of(list("abcde"), [0, 1, 2, 6, 1], [10, 4, 1, 2, 5], [1, 1, 1, 1, 2])
    assert spans.own_time().tolist() == [4000, 3000, 1000, 2000, 5000]
