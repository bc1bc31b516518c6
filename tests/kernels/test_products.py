"""The dense and sparse products, the activation and Adam, each against NumPy or PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.kernels import buffers
from graphmill.kernels.cpu import dense, sparse
from graphmill.kernels.cpu.activation import NO_BIAS, Activation, activate, drop_entries, gate
from graphmill.kernels.cpu.adam import adam_step
from graphmill.kernels.cpu.gated import gated_weight_gradient
from graphmill.kernels.cpu.layer import aggregate_and_multiply
from tests.graphs import to_sparse
from tests.kernels.operands import ROWS, normal

WIDTHS = st.sampled_from([1, 3, 15, 16, 17, 33, 47, 100, 256, 300])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * max(1, np.abs(expected).max(initial=0)))


@given(ROWS, WIDTHS, WIDTHS, st.booleans(), st.booleans())
def test_linear(rows, inputs, outputs, relu, transposed):
    x, bias = normal(rows, inputs), normal(outputs)
    weight = normal(outputs, inputs, seed=1).T if transposed else normal(inputs, outputs, seed=1)
    expected = x @ weight + bias
    close(dense.linear(x, weight, bias, Activation(relu)), expected.clip(0) if relu else expected)


@given(ROWS, WIDTHS, WIDTHS, st.sampled_from([None, 0.0, 0.7, 9.0]))
def test_weight_gradient(rows, inputs, outputs, cut):
    x, gradient = normal(rows, inputs), normal(rows, outputs, seed=1)
    output = None if cut is None else (normal(rows, outputs, seed=2) - cut).clip(0)
    gated = gradient if output is None else 2 * gradient * (output > 0)
    for_weight, for_bias = (
        dense.weight_gradient(x, gradient) if output is None else gated_weight_gradient(x, gradient, output, 2)
    )
    close(for_weight, x.T @ gated)
    close(for_bias, gated.sum(0))
    if output is not None:
        close(gate(gradient, output, 2), gated)


def test_any_thread_count_rounds_alike():
    x, weight, gradient = normal(9000, 200), normal(200, 256), normal(9000, 256)
    results = []
    for threads in 1, 2, 5:
        gm.set_threads(threads)
        out = dense.linear(x, weight, NO_BIAS, Activation.with_dropout(True, 0.5, 7, np.arange(len(x))))
        results.append(
            [
                array.tobytes()
                for array in (out, *dense.weight_gradient(x, gradient), *gated_weight_gradient(x, gradient, out, 2))
            ]
        )
    assert results[0] == results[1] == results[2]


@given(ROWS, WIDTHS, st.booleans(), st.sampled_from([np.int32, np.int64]))
def test_sparse_product_and_its_transpose(rows, width, weighted, dtype):
    random = np.random.default_rng(rows + width)
    counts = random.integers(0, 22, rows)
    indices = random.integers(50, size=counts.sum()).astype(dtype)
    weights = normal(len(indices)) if weighted else None
    matrix = sparse.Csr(np.concatenate([[0], np.cumsum(counts)]), indices, weights)
    reference, row_of = np.zeros((rows, 50)), np.repeat(np.arange(rows), counts)
    np.add.at(reference, (row_of, indices), weights if weighted else 1 / counts[row_of])

    table, out = normal(50, width + 2)[:, 1:-1], np.full((rows, width + 2), 7, np.float32)
    close(sparse.multiply(matrix, table, out[:, 1:-1]), reference @ table)
    assert (out[:, [0, -1]] == 7).all()
    gradient = normal(rows, width)
    close(sparse.multiply(sparse.transpose(matrix, 50), gradient), reference.T @ gradient)
    own, weight, bias = random.integers(50, size=rows).astype(dtype), normal(2 * width, 19), normal(19)
    both = np.hstack([table[own], reference @ table]) @ weight + bias
    close(aggregate_and_multiply(matrix, table, own, weight, bias, Activation(True)), both.clip(0))
    close(
        aggregate_and_multiply(matrix, table, None, weight[:width], NO_BIAS, Activation()),
        reference @ table @ weight[:width],
    )
    np.testing.assert_array_equal(sparse.gather(table, indices), table[indices])


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_keeps_the_right_share_independently(share):
    ones = np.ones((4000, 64), np.float32)
    first, second = (activate(ones, NO_BIAS, Activation.with_dropout(False, share, k, np.arange(4000))) for k in (1, 2))
    assert np.unique(first).tolist() == pytest.approx([0, 1 / (1 - share)])
    assert np.abs((first == 0).mean(0) - share).max() < 0.035
    correlations = np.corrcoef(np.hstack([first, second, np.roll(first, 1, 0)]).T) - np.eye(192)
    assert np.abs(correlations).max() < 0.08  # Five standard errors.


def test_a_node_has_one_mask_whether_its_row_is_dense_sparse_or_elsewhere():
    x = normal(30, 40) * (normal(30, 40, seed=1) > 0.5)
    nodes = np.arange(100, 130)
    dropped = activate(x, NO_BIAS, Activation.with_dropout(False, 0.4, 5, nodes))
    rows = to_sparse(x)
    values = drop_entries(rows.offsets, rows.indices, rows.values, Activation.with_dropout(False, 0.4, 5, nodes))
    np.testing.assert_array_equal(values, dropped[x != 0])
    backwards = activate(x[::-1], NO_BIAS, Activation.with_dropout(False, 0.4, 5, nodes[::-1]))
    np.testing.assert_array_equal(backwards[::-1], dropped)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_relu_does_not_hide_a_nan(dropout):
    x = np.full((1, 40), np.nan, np.float32)
    assert np.isnan(activate(x, NO_BIAS, Activation.with_dropout(True, dropout, 1, np.arange(1)))).all()


def test_adam_follows_pytorch():
    weight, mean, square = normal(1000), np.zeros(1000, np.float32), np.zeros(1000, np.float32)
    reference = torch.nn.Parameter(torch.tensor(weight))
    optimizer = torch.optim.Adam([reference], lr=0.01, weight_decay=0.1)
    for step in range(1, 30):
        reference.grad = torch.tensor(normal(1000, seed=step))
        optimizer.step()
        adam_step(weight, normal(1000, seed=step), mean, square, step, 0.01, 0.1)
    close(weight, reference.detach().numpy())


def test_a_buffer_is_reused_only_once_nothing_refers_to_it():
    buffers.release_idle()
    first = buffers.empty((1000, 1000))
    address, tensor = first.ctypes.data, torch.from_numpy(first[5:, 3])[10:]
    del first
    second = buffers.empty((1000, 1000))
    assert second.ctypes.data != address
    del tensor
    assert buffers.empty((990, 1000)).ctypes.data == address
