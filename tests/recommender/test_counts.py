"""The kernels and the similarities, against dense NumPy."""

import numpy as np
import pytest

from graphmill.kernels.cpu.paths.products import Csr, sampled_dots, sampled_products, top_products, weighted_rows
from graphmill.models.ranker import RankingData
from graphmill.retrieval import similarities


def sparse(dense):
    rows, columns = np.nonzero(dense)
    return Csr.of(np.count_nonzero(dense, 1), columns, dense[rows, columns])


def dense(matrix, width):
    out = np.zeros((matrix.count, width))
    out[matrix.rows(), matrix.columns] = matrix.values
    return out


def drawn(random, shape, share, low=1):
    """Whole numbers, so that sums are exact and ties are many."""
    return (random.integers(low, 4, shape) * (random.random(shape) < share)).astype(np.float32)


@pytest.mark.parametrize("k", [1, 2, 7, 100])
def test_top_products_are_the_largest_positive_ones_with_ties_by_column(k):
    random = np.random.default_rng(k)
    left, right, barred = drawn(random, (300, 30), 0.1), drawn(random, (30, 50), 0.3, -2), drawn(random, (300, 50), 0.1)
    scale = random.integers(0, 3, 50).astype(np.float32)
    found, plain = (
        top_products(sparse(left), sparse(right), k, scale, sparse(barred)),
        left @ right * scale * (barred == 0),
    )
    for row, own in enumerate(plain):
        best, entries = (
            [at for at in np.argsort(-own, kind="stable")[:k] if own[at] > 0],
            slice(*found.offsets[row : row + 2]),
        )
        assert (found.columns[entries].tolist(), found.values[entries].tolist()) == (best, own[best].tolist())


def test_sampled_products_and_dots_are_entries_of_the_dense_ones():
    random = np.random.default_rng(0)
    left, right, wanted = (
        drawn(random, (300, 30), 0.2),
        drawn(random, (30, 50), 0.3),
        sparse(drawn(random, (300, 50), 0.2)),
    )
    both = sparse(left).having(np.column_stack([sparse(left).values, sparse(left).values ** 2]))
    at = wanted.rows(), wanted.columns
    sums, strongest, middles = sampled_products(both, sparse(right), 50, wanted)
    terms = left[at[0]] * right.T[at[1]]
    np.testing.assert_array_equal(sums, np.column_stack([(left @ right)[at], (left**2 @ right)[at]]))
    np.testing.assert_array_equal(strongest, terms.max(1))
    np.testing.assert_array_equal(middles, np.where(terms.any(1), terms.argmax(1), -1))
    own = sparse(drawn(random, (300, 30), 0.3))
    np.testing.assert_array_equal(sampled_products(both, None, 30, own).sums[:, 0], left[own.rows(), own.columns])

    table, targets = random.normal(size=(30, 19)).astype(np.float32), random.normal(size=(50, 19)).astype(np.float32)
    profiles = weighted_rows(both, table)
    np.testing.assert_allclose(profiles, np.stack([left @ table, left**2 @ table], 1), atol=1e-4)
    np.testing.assert_allclose(
        sampled_dots(profiles, targets, wanted), (profiles @ targets.T)[at[0], :, at[1]], atol=1e-3
    )


def test_similarities_are_those_of_their_formulas():
    links = (np.random.default_rng(0).random((80, 25)) < 0.3).astype(np.float32)
    inverse = np.linalg.inv(links.T @ links + 25 * np.sqrt(links.sum() / 25) * np.eye(25))
    np.testing.assert_allclose(
        dense(similarities.ease(sparse(links), 25, 25), 25), np.eye(25) - inverse / inverse.diagonal(), atol=1e-5
    )

    normalised = links / np.sqrt(np.outer(np.maximum(links.sum(1), 1), links.sum(0)))
    linear = similarities.together(sparse(links.T), sparse(links), 25, 1.0)
    np.testing.assert_allclose(dense(linear, 25), normalised.T @ normalised * (1 - np.eye(25)), atol=1e-5)
    leading, found = (
        np.linalg.svd(normalised)[2][:9].T * np.sqrt(links.sum(0))[:, None],
        similarities.low_rank(sparse(links), 25, 9),
    )
    np.testing.assert_allclose(found @ found.T, leading @ leading.T, atol=1e-2)

    history = Csr.of(np.array([3]), np.array([2, 0, 1]), np.ones(3))  # the latest first
    follows, precedes, _ = (dense(one, 3) for one in similarities.sequences(history, 3, 4))
    np.testing.assert_allclose(4 * follows, [[0, 0, 1], [1, 0, 0.5], [0, 0, 0]])
    np.testing.assert_allclose(precedes, follows.T)


def test_a_hub_is_followed_only_so_far(monkeypatch):
    monkeypatch.setattr(similarities, "SECOND_HOP", 5)
    hub = np.ones((1, 40), np.float32)
    assert similarities.together(sparse(hub.T), sparse(hub), 40, 1.0).sizes.tolist() == [4] * 5 + [5] * 35


def test_the_rankers_gradient_is_that_of_its_loss():
    random = np.random.default_rng(0)
    weights, scores = np.array([1, 0, 0, 0.5, 0, 0.5, 0.0]), random.normal(size=7)
    data = RankingData(np.array([3, 4]), np.zeros((7, 1)), weights, random.normal(size=7))
    slopes = [(data.loss(scores + step) - data.loss(scores - step)) / 2e-5 for step in 1e-5 * np.eye(7)]
    np.testing.assert_allclose(data.derivatives(scores)[0] / weights.sum(), slopes, atol=1e-6)
