from collections import Counter
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from graphmill.kernels.cpu import sampling
from graphmill.kernels.cpu.random import derive_key


def draw(degrees, rows, fanout, key):
    """Each edge's value is its position."""
    offsets = np.concatenate([[0], np.cumsum(degrees)]).astype(np.int64)
    rows = np.asarray(rows, np.int32)
    out = sampling.sample_offsets(offsets, offsets[-1], rows, fanout)
    values = sampling.sample(offsets, np.arange(offsets[-1], dtype=np.int32), rows, out, derive_key(key))
    return [values[out[at] : out[at + 1]] - offsets[row] for at, row in enumerate(rows)]


@given(
    st.lists(st.sampled_from([0, 1, 9, 10, 11, 128, 129, 700]), min_size=1), st.sampled_from([-1, 0, 1, 10, 128, 200])
)
def test_each_row_gets_distinct_edges_of_its_own(degrees, fanout):
    for degree, picks in zip(degrees, draw(degrees, range(len(degrees)), fanout, 0), strict=True):
        assert len(set(picks)) == len(picks) == (degree if fanout < 0 else min(degree, fanout))
        assert all(0 <= pick < degree for pick in picks)


def test_every_subset_is_equally_likely():
    subsets = Counter(frozenset(picks.tolist()) for picks in draw([7] * 20_000, range(20_000), 3, 1))
    assert len(subsets) == comb(7, 3)
    assert chisquare(list(subsets.values())).pvalue > 0.001


@pytest.mark.parametrize("fanout", [10, 150])
def test_every_edge_is_equally_likely(fanout):
    counts = np.bincount(np.concatenate(draw([400] * 4000, range(4000), fanout, 2)), minlength=400)
    share = fanout / 400
    assert np.abs(counts - 4000 * share).max() < 4.5 * np.sqrt(4000 * share * (1 - share))


def test_a_draw_depends_on_the_node_and_the_key_alone():
    together, alone = draw([50] * 9, range(9), 5, 3), draw([50] * 9, [4], 5, 3)
    assert together[4].tolist() == alone[0].tolist()
    assert together[4].tolist() != together[5].tolist()
    assert together[4].tolist() != draw([50] * 9, [4], 5, 4)[0].tolist()


def test_offsets_past_two_to_the_31(tmp_path):
    first = 2**31 + 5
    values = np.memmap(tmp_path / "sparse-file", np.int32, "w+", shape=first + 20)  # Holes take no room.
    values[first:] = np.arange(100, 120)
    offsets, rows = np.array([0, first, first + 20]), np.array([1], np.int32)
    for fanout in 5, -1:
        out = sampling.sample_offsets(offsets, len(values), rows, fanout)
        picks = sampling.sample(offsets, np.asarray(values), rows, out, derive_key(0))
        assert len(set(picks)) == out[-1] and set(picks) <= set(range(100, 120))


@pytest.mark.parametrize(("offsets", "row"), [([0, 2], 1), ([0, 2], -1), ([0, 9], 0), ([2, 1], 0), ([-1, 1], 0)])
def test_out_of_range_is_refused(offsets, row):
    with pytest.raises(IndexError):
        sampling.sample_offsets(np.array(offsets), 3, np.array([row], np.int32), 2)


@given(st.lists(st.integers(0, 30)), st.lists(st.integers(0, 30)), st.sampled_from([31, 100_000]))
def test_relabel(targets, neighbors, nodes):
    expected = targets + [node for node in dict.fromkeys(neighbors) if node not in targets]
    sources, positions = sampling.relabel(np.array(targets, np.int32), np.array(neighbors, np.int32), nodes)
    assert sources.tolist() == expected
    assert positions.tolist() == [expected.index(node) for node in neighbors]


def test_every_order_is_equally_likely():
    orders = Counter(tuple(sampling.permutation(4, derive_key(key))) for key in range(6000))
    assert len(orders) == 24
    assert chisquare(list(orders.values())).pvalue > 0.001
