"""The measures' kernels in 16-bit integers, against autograd in float64."""

import numpy as np
import pytest
import torch

from graphmill.kernels.cpu.embedding.octagons import LEAST_WIDTH
from graphmill.kernels.cpu.embedding.products import NO_ADDRESSES
from graphmill.kernels.cpu.jit import frozen
from graphmill.ranking.measures import DOT, EUCLIDEAN, MANHATTAN, MODULI
from graphmill.ranking.scratch import Scratch
from tests.triples import as_complex

MEASURES = {"dot": DOT, "l2": EUCLIDEAN, "l1": MANHATTAN, "moduli": MODULI}
FORMULAS = {
    "dot": lambda q, c: (q * c).sum(-1),
    "l2": lambda q, c: -(q - c).norm(2, -1),
    "l1": lambda q, c: -(q - c).norm(1, -1),
    "moduli": lambda q, c: -as_complex(q - c).abs().sum(-1),
}
each_measure = pytest.mark.parametrize("name", MEASURES)


def operands(queries=9, candidates=21, width=38):
    shapes = (queries, width), (candidates, width), (queries, candidates)
    return [np.random.default_rng(at).standard_normal(shape, np.float32) for at, shape in enumerate(shapes)]


def narrow(name, queries, candidates, slopes):
    """The scores, and both sides' gradients. Whatever the kernels do not write themselves is NaN."""
    measure, scratch, count = MEASURES[name], Scratch(), len(candidates)
    scores, d_scores = (scratch.scores(one, len(queries), count) for one in "ab")
    work, gradients = scratch.work(queries, count), [np.full_like(side, np.nan) for side in (queries, candidates)]
    work[:] = scores[:] = d_scores[:] = np.nan
    d_scores[:, :count] = slopes
    measure.narrow.forward(measure.code, queries, frozen(candidates), scores, work, False)
    measure.narrow.backward(measure.code, queries, frozen(candidates), scores, d_scores, *gradients, work, NO_ADDRESSES)
    return scores[:, :count], *gradients


def check(name, queries, candidates, slopes, tolerance=1.0):
    """Each row by itself, so that a large one hides no other's error."""
    leaves = [torch.tensor(side, dtype=torch.float64, requires_grad=True) for side in (queries, candidates)]
    scores = FORMULAS[name](leaves[0][:, None], leaves[1])
    scores.backward(torch.tensor(slopes))
    wanted = scores.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)
    limits = [2e-3, *[0.12 if name == "l1" else 5e-3] * 2]  # A sign that rounding turns is a whole term.
    if name == "moduli" and queries.shape[1] >= LEAST_WIDTH:
        limits[0] = 8e-3
    for found, exact, limit in zip(narrow(name, queries, candidates, slopes), wanted, limits, strict=True):
        assert (np.linalg.norm(found - exact, axis=1) <= tolerance * limit * np.linalg.norm(exact, axis=1)).all()


@each_measure
@pytest.mark.parametrize("shape", [(1, 1, 2), (9, 21, 38), (5, 17, 1100), (270, 531, 6)], ids=str)
def test_scores_and_gradients(name, shape):
    check(name, *operands(*shape), tolerance=4 if shape[2] == 6 else 1)


@pytest.mark.parametrize("name", ["dot", "l2", "l1"])
@pytest.mark.parametrize("width", [3, 33])
def test_an_odd_width(name, width):
    check(name, *operands(width=width), tolerance=4)


@each_measure
def test_outliers_and_rows_of_zeros(name):
    queries, candidates, slopes = operands()
    queries[2, 5], candidates[3, 7], queries[4], candidates[8, 1:] = 30, -40, 0, 0
    check(name, queries, candidates, slopes)


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_a_row_of_a_product_has_a_scale_of_its_own(size):
    queries, candidates, slopes = operands()
    alone = narrow("dot", queries[1:2], candidates, slopes[1:2])[0]
    queries[0] *= size
    check("dot", queries, candidates, slopes)
    np.testing.assert_array_equal(narrow("dot", queries, candidates, slopes)[0][1:2], alone)


@each_measure
def test_a_row_with_tiny_gradients_or_none_is_as_exact_as_any(name):
    queries, candidates, slopes = operands()
    slopes[2] *= 1e-12
    slopes[:, 5] *= 1e-12
    slopes[3] = slopes[:, 6] = 0
    check(name, queries, candidates, slopes)


@each_measure
@pytest.mark.parametrize("one_column", [False, True])
def test_the_largest_sums_do_not_overflow(name, one_column):
    """All terms have one sign, every difference is the largest, and every weight is rounded up."""
    queries, candidates = np.ones((256, 4), np.float32), np.full((256, 4), 1 if name == "dot" else -1, np.float32)
    if one_column:
        queries[:, 1:] = candidates[:, 1:] = 0
    check(name, queries, candidates, np.ones((256, 256), np.float32), tolerance=2)
    wide = np.ones((1, 16_384), np.float32)  # These lie where an octagon errs most.
    check(name, wide, wide * candidates[0, 0], np.ones((1, 1), np.float32), tolerance=7)


def test_octagons_are_right_on_average_and_leave_outliers_to_16_bits():
    queries, candidates, slopes = operands(31, 45, 130)

    def errors():
        exact = FORMULAS["moduli"](torch.tensor(queries)[:, None], torch.tensor(candidates)).numpy()
        return narrow("moduli", queries, candidates, slopes)[0] / exact - 1

    queries[0], candidates[3, 5] = 0, 15
    assert abs(errors().mean()) < 1e-3 < errors().std() < 5e-3
    candidates[3, 5] = 100
    assert errors().std() < 1e-3


@each_measure
def test_equal_rows_have_finite_gradients(name):
    queries, candidates, slopes = operands()
    candidates[:9] = queries
    scores, *gradients = narrow(name, queries, candidates, slopes)
    assert all(np.abs(one).max() < 100 for one in gradients)
    assert name == "dot" or np.abs(scores.diagonal()).max() < 0.02


@each_measure
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", range(3), ids=["query", "candidate", "slope"])
def test_what_is_not_finite_is_noticed(name, bad, where):
    given = operands(width=130)
    given[where][1, 1] = bad
    scores, *gradients = narrow(name, *given)
    assert not any(np.isfinite(one[1]).all() for one in (gradients if where == 2 else [scores]))
