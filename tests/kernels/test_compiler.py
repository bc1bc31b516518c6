"""What the shortened compiler must keep: references to arrays, and Numba's language."""

import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest

from graphmill.kernels.compiler import cache, signatures
from graphmill.kernels.cpu.jit import frozen, inline, kernel


class Span(NamedTuple):
    start: int
    values: np.ndarray


@pytest.fixture(autouse=True)
def _no_cache(monkeypatch):
    monkeypatch.setattr(cache, "places", list)


@inline
def total(values, scale=1):
    result = 0.0
    for value in values[1:]:
        result += scale * value
    return result


@inline
def tail(values):
    return values[1:]


def test_a_kernel_that_only_reads_counts_no_references_and_has_its_helpers_inlined():
    @kernel
    def reads(table):
        return total(table[0], 2) + total(table[1], scale=3) + total(table[1])

    assert reads(np.ones((2, 3))) == 12
    code = reads.inspect_llvm(reads.signatures[0])
    assert "NRT_incref" not in code
    assert not [line for line in code.splitlines() if line.startswith("define") and "total" in line]


def test_arrays_that_are_made_or_handed_on_live_as_long_as_they_should():
    @kernel
    def makes(values):
        return tail(values), tail(values.copy()), total(values)

    values = np.arange(4.0)
    before = sys.getrefcount(values)
    view, copy, result = makes(values)
    assert (view.tolist(), copy.tolist(), result) == ([1, 2, 3], [1, 2, 3], 6)
    assert sys.getrefcount(values) == before + 1
    del view
    assert sys.getrefcount(values) == before


def test_signatures_come_back_from_their_text():
    table = np.ones((2, 3), np.float32)
    values = [table, frozen(table), table.T, table[:, 0], table > 0, True, np.uint64(1), 1.0, None, (1, 2), (1, table)]
    kinds = tuple(map(numba.typeof, [*values, Span(1, table), ()]))
    assert signatures.from_text(signatures.to_text(kinds)) == kinds
