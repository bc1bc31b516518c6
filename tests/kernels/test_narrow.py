"""The layers' kernels with 16-bit operands, each against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.kernels.cpu import bfloat16, dense, sparse
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.gated import gated_weight_gradient
from graphmill.kernels.cpu.layer import aggregate_and_multiply
from graphmill.kernels.cpu.narrow import MAX_DEPTH
from tests.kernels.operands import ROWS, normal

SHAPES = st.sampled_from([(64, 128), (65, 127), (129, 64), (200, 256), (257, 97), (515, 70)])


def products(x, weight, gradient, output):
    return (
        dense.linear(x, weight, narrow=True),
        *dense.weight_gradient(x, gradient, True),
        *gated_weight_gradient(x, gradient, output, 2, True),
    )


def exact(x, weight, gradient, output):
    x, gradient = x.astype(np.float64), gradient.astype(np.float64)
    gated = 2 * gradient * (output > 0)
    return x @ weight, x.T @ gradient, gradient.sum(0), x.T @ gated, gated.sum(0)


def operands(rows=300, inputs=200, outputs=100):
    output = (normal(rows, outputs, seed=3) - 0.5).clip(0)
    return normal(rows, inputs), normal(inputs, outputs, seed=1), normal(rows, outputs, seed=2), output


def assert_near(found, wanted, axis=None, share=1.5e-3):
    errors, sizes = (np.sqrt(np.square(one, dtype=np.float64).sum(axis)) for one in (found - wanted, wanted))
    assert found.shape == wanted.shape and (errors <= share * sizes).all()


@given(ROWS, SHAPES)
def test_products_and_gradients(rows, shape):
    given = operands(rows, *shape)
    for found, wanted in zip(products(*given), exact(*given), strict=True):
        assert_near(found, wanted)
    if rows:
        assert not np.array_equal(dense.linear(*given[:2]), dense.linear(*given[:2], narrow=True))


@pytest.mark.parametrize("shape", [(63, 300), (64, 64), (MAX_DEPTH + 1, 64)])
def test_a_weight_that_would_not_gain_stays_float32(shape):
    x, weight, *_ = operands(9, *shape)
    np.testing.assert_array_equal(dense.linear(x, weight, narrow=True), dense.linear(x, weight))


def test_a_rows_answer_depends_on_no_other_row():
    x, weight, *_ = operands()
    x *= np.float32(10.0) ** np.random.default_rng(0).integers(-28, 28, (len(x), 1))
    x[7], x[8, 3] = 0, 1e30
    together = dense.linear(x, weight, narrow=True)
    assert_near(together, x.astype(np.float64) @ weight, axis=1)
    assert not together[7].any()
    for rows in [5], [299, 7, 0], slice(None, None, -1):
        np.testing.assert_array_equal(dense.linear(x[rows], weight, narrow=True), together[rows])


def test_a_large_column_takes_no_bits_from_the_others():
    x, weight, gradient, output = operands()
    weight[:, 0] *= 1e9
    gradient[:, 1] *= 1e9
    gradient[:, 2] = 0
    assert_near(dense.linear(x, weight, narrow=True), x @ weight, axis=0)
    x[:, 5] *= 1e6
    found, wanted = products(x, weight, gradient, output), exact(x, weight, gradient, output)
    for at in 1, 3:
        assert_near(found[at][:5], wanted[at][:5], axis=0, share=5e-3)
        assert_near(found[at][:, 3:], wanted[at][:, 3:], axis=1)


@pytest.mark.parametrize("size", [1e-25, 1e-12, 1e20])
def test_tiny_and_huge_gradients_keep_their_precision(size):
    x, weight, gradient, output = operands()
    gradient *= np.float32(size)
    for found, wanted in zip(products(x, weight, gradient, output), exact(x, weight, gradient, output), strict=True):
        assert_near(found, wanted)
    assert_near(dense.linear(gradient, weight.T, narrow=True), gradient.astype(np.float64) @ weight.T)


@pytest.mark.parametrize("inputs", [128, 1001, MAX_DEPTH])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows_when_every_term_is_as_large_as_can_be(inputs, sign):
    x, weight, gradient, output = (np.ones_like(one) for one in operands(513, inputs, 64))
    x[1, 1:] = 0  # All of this row's norm is in one number.
    given = sign * x, weight, gradient, output
    for found, wanted in zip(products(*given), exact(*given), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("operand", "spoiled"), [(0, [0, 1, 3]), (1, [0]), (2, [1, 2, 3, 4])])
def test_what_is_not_finite_is_noticed(bad, operand, spoiled):
    given = operands()
    given[operand][4, 9], given[3][4] = bad, 1
    assert [at for at, found in enumerate(products(*given)) if not np.isfinite(found).all()] == spoiled


def test_any_thread_count_gives_the_same_bits():
    given, results = operands(9000, 200, 256), []
    matrix = sparse.Csr(3 * np.arange(3001), np.random.default_rng(0).permutation(9000).astype(np.int32))
    for threads in 1, 2, 7, 64:
        gm.set_threads(threads)
        layer = aggregate_and_multiply(matrix, given[0], None, given[1], given[1][0], Activation(True), True)
        results.append([one.tobytes() for one in (layer, *products(*given))])
    assert all(one == results[0] for one in results)


@pytest.mark.parametrize("width", [3, 16, 100, 113, 256, 300])
def test_a_table_of_bfloat16_gives_what_its_numbers_would_in_float32(width):
    table, random = normal(50, width) * np.float32(1e30), np.random.default_rng(0)
    narrow = bfloat16.narrowed(table)
    np.testing.assert_allclose(wide := bfloat16.widened(narrow), table, rtol=2**-8)
    bfloat16.round_in_place(table)
    np.testing.assert_array_equal(wide, table)
    matrix = sparse.Csr(np.array([0, 0, 1, 18, 70]), random.integers(50, size=70).astype(np.int32))
    np.testing.assert_array_equal(sparse.multiply(matrix, narrow), sparse.multiply(matrix, table))
    np.testing.assert_array_equal(sparse.gather(narrow, matrix.indices), table[matrix.indices])
