import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from graphmill.ranking.lists import CandidateLists

PAIRS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)))


def lists_of(pairs):
    return CandidateLists.of(*np.array(pairs, np.int64).reshape(-1, 2).T, 5)


@given(PAIRS, PAIRS, st.lists(st.integers(0, 4)))
def test_lists_are_sets_of_pairs(some, others, chosen):
    lists = (lists_of(some) | lists_of(others))[np.array(chosen, np.int64)]
    wanted = sorted({(at, one) for at, query in enumerate(chosen) for own, one in some + others if own == query})
    assert [*zip(*lists.pairs(), strict=True)] == wanted
    contained = lists.contain(np.tile(np.arange(-1, 11), (len(chosen), 1)))
    assert [(at, column - 1) for at, column in zip(*contained.nonzero(), strict=True)] == wanted
