"""The encoders of columns and of known labels, and the full batch, against plain NumPy and PyTorch."""

import numpy as np
import pytest
import torch

from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.models.gnn.columns import PiecewiseLinear, decays, some_columns
from graphmill.models.gnn.known_labels import LabelIndex
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.edge_rows import row_type, with_edge_rows
from graphmill.sources.examples import KnownLabels
from tests.graphs import dense_features, random_graph


def test_a_number_becomes_a_ramp_for_each_quantile():
    values = np.random.default_rng(0).lognormal(size=(200, 2)).astype(np.float32)
    values[:120, 1], values[-1] = 0, np.nan
    pieces = PiecewiseLinear(2, 4)
    pieces.fit(values)
    ramps = pieces.encode(values).reshape(200, 2, 4)
    for column, at in np.ndindex(2, 4):
        low, high = np.nanquantile(values[:, column], [at / 4, (at + 1) / 4])
        expected = np.interp(values[:-1, column], [low, high], [-1, 1]) if high > low else 0
        np.testing.assert_allclose(ramps[:-1, column, at], expected, atol=1e-5)
    assert not ramps[-1].any()


def test_ages_decay_and_an_unknown_one_is_old():
    np.testing.assert_allclose(
        decays(np.array([0, 5, np.nan]), 10)[:, :2], [[1, 1], np.exp([-0.5, -2]), [0, 0]], atol=1e-6
    )


def test_columns_of_sparse_features():
    graph, nodes = random_graph(sparse=True), np.array([5, 0, 5], np.int32)
    expected = dense_features(graph).numpy()[nodes][:, [2, 7]]
    assert np.array_equal(some_columns(graph, graph.columns["feat"], nodes, [2, 7]), expected)


@pytest.mark.parametrize("timed", [False, True])
def test_a_node_reads_the_mean_and_the_number_of_its_edges_labels_that_it_may_see(timed):
    random, graph = np.random.default_rng(0), random_graph()
    pairs, rows = EdgePairs.of(graph, "edge"), random.permutation(400)[:300]
    known_at, hidden = random.integers(10, size=300).astype(float) if timed else None, rows[:80]
    labels = KnownLabels(rows, random.normal(size=(300, 1)).astype(np.float32), known_at)
    index = LabelIndex(labels, with_edge_rows(graph, ["edge"]), row_type("edge"), ("node", "node"))
    nodes, cutoffs = random.integers(60, size=100), random.integers(10, size=100).astype(float)
    for ends, columns in zip(
        (pairs.sources, pairs.targets), index.columns("node", nodes, cutoffs, 10, hidden), strict=True
    ):
        for node, cutoff, found in zip(nodes, cutoffs, columns, strict=True):
            seen = labels.values[(ends[rows] == node) & (known_at <= cutoff if timed else ~np.isin(rows, hidden))]
            expected = [4 * seen.mean(), 1, np.log(len(seen))] if len(seen) else [0, 0, 0]
            np.testing.assert_allclose(found[:3], expected, atol=1e-5)


def test_a_kept_transpose_gives_the_same_gradient_and_goes_with_its_arrays():
    edges, gradients, before = random_graph().edges, [], len(ops._transposes)
    offsets = edges.offsets.copy()
    ops.keep_transpose(offsets, edges.sources, 60)
    for matrix in Csr(offsets, edges.sources), Csr(edges.offsets, edges.sources):
        x = torch.ones(60, 3, requires_grad=True)
        gradients += torch.autograd.grad(ops.aggregate(matrix, x) @ torch.ones(3), x, torch.arange(60.0))
    assert torch.equal(*gradients) and len(ops._transposes) == before + 1
    del offsets
    assert len(ops._transposes) == before
