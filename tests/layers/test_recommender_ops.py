"""The operations of recommenders and the pair decoder's paths, each against plain PyTorch or NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.pairs import paths
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.recommender_ops import causal_attention, propagate, sampled_softmax, with_length


def agree(ours, plain, *shapes):
    """In their values and their gradients."""
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=random, requires_grad=True) for shape in shapes]
    found, expected = ours(*inputs), plain(*inputs)
    upstream = torch.randn(expected.shape, generator=random)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def rows_of(dense):
    rows, columns = np.nonzero(dense)
    offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
    return Csr(offsets, columns.astype(np.int32), dense[rows, columns].astype(np.float32))


def test_rows_get_a_length():
    agree(lambda x: with_length(x, 3.0), lambda x: 3 * F.normalize(x), (7, 5))
    assert not with_length(torch.zeros(1, 5), 3.0).any()


def test_propagation_sums_the_powers_of_a_matrix():
    dense = np.random.default_rng(0).random((9, 9), np.float32).round() / 4
    matrix, a = rows_of(dense), torch.from_numpy(dense)
    agree(lambda x: propagate(matrix, sparse.transpose(matrix, 9), x, 2), lambda x: x + a @ x + a @ a @ x, (9, 5))


@pytest.mark.parametrize("width", [5, 40])
def test_attention_sees_its_own_sequence_up_to_itself(width):
    offsets = np.array([0, 1, 5, 11])
    sequence, distance = torch.tensor([0] + [1] * 4 + [2] * 6), torch.arange(11)[:, None] - torch.arange(11)

    def plain(queries, x, by_distance):
        logits = queries @ x.T + by_distance[distance.clamp(0, 5)]
        return logits.masked_fill((distance < 0) | (sequence[:, None] != sequence), -torch.inf).softmax(1) @ x

    agree(lambda *inputs: causal_attention(offsets, *inputs), plain, (11, width), (11, width), (6,))


@pytest.mark.parametrize(("negatives", "scale"), [(3, 1), (70, 1), (70, 30)])
def test_the_sampled_softmax_is_a_cross_entropy_within_each_group(negatives, scale):
    groups, weights = np.array([0, 4, 4, 9]), np.linspace(0.5, 2, 9, dtype=np.float32)

    def plain(queries, positives, others):
        candidates = torch.cat([positives[:, None], others.view(3, negatives, 6)[[0] * 4 + [2] * 5]], 1)
        logits = (candidates @ (scale * queries)[:, :, None])[:, :, 0]
        return -logits.log_softmax(1)[:, 0] @ torch.from_numpy(weights)

    def ours(queries, *others):
        return sampled_softmax(scale * queries, *others, groups, weights)[0]

    agree(ours, plain, (9, 6), (9, 6), (3 * negatives, 6))


@pytest.mark.parametrize("one_type", [False, True])
def test_path_signals_are_products_of_the_adjacency_matrix(one_type):
    a = (np.random.default_rng(1).random((12, 12 if one_type else 9)) < 0.3).astype(float)
    a = np.triu(a, 1) + np.triu(a, 1).T if one_type else a
    recent = a / a[:, ::-1].cumsum(1)[:, ::-1].clip(1)  # A row lists its latest last.
    out, into, others = a.sum(1).clip(1), a.sum(0).clip(1), 1 - np.eye(12)
    count, share, root, by_recency = (
        first @ a.T * others for first in (a, a / into, a / into**0.5, recent / into**0.5)
    )
    two = [count, share, by_recency] if one_type else [0 * a] * 3
    expected = np.stack([a, recent, *two, count @ a, root / out**0.5 @ a, by_recency / out**0.5 @ a], 2)
    found = paths.path_signals(rows_of(a), rows_of(a.T), one_type, *np.indices(a.shape).reshape(2, -1))
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-5)


def test_a_path_leaves_a_hub_by_its_latest_links():
    a = np.zeros((paths.REACH + 2, 3))
    a[:, 0] = a[1, 1] = a[-1, 2] = 1  # All have the hub. An early one and a late one have something else too.
    found = paths.path_signals(rows_of(a), rows_of(a.T), False, np.array([0, 0]), np.array([1, 2]))
    assert found[:, 5].tolist() == [0, 1]
