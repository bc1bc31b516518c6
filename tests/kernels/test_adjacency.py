import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphmill.kernels.cpu.adjacency import LOOP, REPEAT, UPWARD, build_adjacency, mark_edges


def check(src, dst, num_sources, num_targets, cuts=()):
    pieces = list(zip(np.split(src, cuts), np.split(dst, cuts), strict=True))
    order = np.lexsort((src, dst))
    for with_order in (False, True):
        built = build_adjacency(pieces, num_sources, num_targets, with_order=with_order)
        assert built.offsets.dtype == np.int64
        np.testing.assert_array_equal(built.offsets, np.searchsorted(dst[order], np.arange(num_targets + 1)))
        np.testing.assert_array_equal(built.sources, src[order])
    np.testing.assert_array_equal(built.order, order)
    return built


@given(st.integers(1, 2**31 - 1), st.integers(1, 200_000), st.integers(0, 300), st.integers(0, 99))
def test_matches_a_stable_sort(num_sources, num_targets, edges, seed):
    random = np.random.default_rng(seed)
    src, dst = (random.integers(count, size=edges, dtype=np.int32) for count in (num_sources, num_targets))
    check(src, dst, num_sources, num_targets, [edges // 3, edges // 3])


@pytest.mark.parametrize("nodes", [1, 7, 65_536, 300_001])
def test_many_buckets_with_a_hub_and_repeats(nodes):
    src, dst = np.random.default_rng(nodes).integers(nodes, size=(2, 600_000), dtype=np.int32)
    dst[::3] = nodes - 1
    check(src, dst, nodes, nodes, [250_000])


def test_sources_beyond_32_bits():
    src = np.array([2**40, 5, 2**31, 2**32 + 5, 5])
    assert check(src, np.array([1, 1, 1, 1, 0]), 2**40 + 1, 2).sources.dtype == np.int64


@pytest.mark.parametrize(("src", "dst"), [([-1], [0]), ([0], [-1]), ([3], [0]), ([0], [3]), ([2**32], [0]), ([0], [])])
def test_refuses_what_is_not_an_edge(src, dst):
    with pytest.raises(ValueError, match=r"not the number of a node|differ in length"):
        build_adjacency([(np.array(src, np.int64), np.array(dst, np.int64))], 3, 3)


def test_marks():
    offsets, sources = np.array([0, 3, 3, 7]), np.array([4, 5, 5, 5, 7, 7, 9], np.int32)
    marks, _ = mark_edges(offsets, sources, 5)
    assert marks.tolist() == [UPWARD, LOOP, LOOP | REPEAT, UPWARD, LOOP, LOOP | REPEAT, 0]


@given(st.sets(st.tuples(st.integers(0, 3), st.integers(0, 3))), st.booleans())
def test_balance_is_zero_just_for_symmetric_graphs(edges, mirror):
    edges |= {(v, u) for u, v in edges if mirror}
    src, dst = np.array(sorted(edges), np.int32).reshape(-1, 2).T
    built = build_adjacency([(src, dst)], 4, 4)
    assert (mark_edges(built.offsets, built.sources, 0)[1] == 0) == all((v, u) in edges for u, v in edges)
