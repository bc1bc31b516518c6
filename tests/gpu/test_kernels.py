"""Each Triton kernel of the graph networks against plain PyTorch, or bit for bit against the CPU's."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import graphmill as gm
from graphmill.kernels.cpu import sampling as cpu_sampling
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.adam import rates
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.sparse import Csr
from graphmill.kernels.gpu import sampling, sparse
from graphmill.kernels.gpu.adam import adam_step
from graphmill.kernels.gpu.device import pinned, upload
from graphmill.kernels.gpu.tables import Matrix, PlacedTable
from graphmill.layers import ops
from graphmill.sampling import Neighborhoods
from tests.graphs import random_graph


@pytest.mark.parametrize("fanout", [0, 1, 3, 8, 10])
def test_the_same_key_draws_the_cpus_neighbours(device, fanout):
    graph, targets = random_graph(90, 900), np.int32([5, 88, -1, 5, *range(80)])
    key = torch.full((1,), int(derive_key(7, 11).astype(np.int64)), device=device)
    arrays = (upload(array, device) for array in (graph.edges.offsets, graph.edges.sources, targets))
    starts, stops, neighbors, _ = (array.cpu().numpy() for array in sampling.sample(*arrays, fanout, key, 2))
    expected = Neighborhoods.sample(graph, targets[targets >= 0], fanout, derive_key(7, 11, 2, 0))
    assert neighbors[neighbors >= 0].tolist() == expected.neighbors.tolist()
    assert (stops - starts).tolist() == np.insert(np.diff(expected.offsets), 2, 0).tolist()
    assert starts.tolist() == [row * fanout for row in range(len(targets))]


@pytest.mark.parametrize("short_by", [-5, 0, 1, 30])
def test_relabelling_gives_the_cpus_numbers_or_says_that_they_do_not_fit(device, short_by):
    random = np.random.default_rng(0)
    targets, neighbors = np.int32([4, 9, 4, 200]), random.integers(-1, 300, 1200, np.int32)
    expected, places = cpu_sampling.relabel(targets, neighbors[neighbors >= 0], 300)
    slots, overflowed, room = (
        sampling.free_slots(300, device),
        torch.zeros(1, device=device),
        len(expected) - 4 - short_by,
    )
    results = sampling.relabel(upload(targets, device), upload(neighbors, device), slots, room, overflowed)
    sources, positions, found = (array.cpu().numpy() for array in results)
    assert (found, overflowed.item()) == (len(expected) - 4, short_by > 0)
    assert sources.tolist() == [*expected, *[-1] * 5][: 4 + room]
    assert positions[neighbors >= 0].tolist() == np.where(places < 4 + room, places, -1).tolist()
    assert (positions[neighbors < 0] == -1).all()
    assert torch.equal(slots.cpu(), sampling.free_slots(300, "cpu"))


def random_matrix(weighted):
    random = np.random.default_rng(1)
    offsets = np.cumsum([0, 0, 40, 1, 0, 0, *random.integers(6, size=70), 0])
    weights = random.standard_normal(offsets[-1], np.float32) if weighted else None
    return Csr(offsets, random.integers(90, size=offsets[-1], dtype=np.int32), weights)


def outputs_and_gradients(function, inputs, device, dtype):
    leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
    out = function(*leaves)
    slopes = torch.randn(out.shape, generator=torch.Generator().manual_seed(3)).to(out)
    return [tensor.detach().cpu().double() for tensor in (out, *torch.autograd.grad(out, leaves, slopes))]


@pytest.mark.parametrize(("width", "weighted", "keep_own"), [(1, False, True), (21, True, False), (260, False, False)])
def test_aggregation_and_its_gradient(device, width, weighted, keep_own):
    matrix, x = random_matrix(weighted), [torch.randn(95, width)]
    got, expected = (
        outputs_and_gradients(lambda x: ops.aggregate(matrix, x, keep_own), x, *where)
        for where in [(device, torch.float32), ("cpu", torch.float64)]
    )
    assert_close(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_come_from_the_cache_if_it_has_them_and_else_from_pinned_memory(device, dtype):
    rows, hot, slots = torch.randn(90, 5).to(dtype), torch.tensor([3, 70, 8]), torch.full((90,), -1, dtype=torch.int32)
    slots[hot] = torch.arange(3, dtype=torch.int32)
    table = PlacedTable(
        pinned((90, 5), dtype).copy_(rows).index_fill_(0, hot, 999), rows[hot].to(device), slots.to(device)
    )
    nodes, csr = torch.tensor([8, -1, 3, 4] * 19, dtype=torch.int32), random_matrix(False)
    own = rows.float()[nodes] * (nodes >= 0)[:, None]
    assert_close(sparse.gather(table, nodes.to(device)).cpu(), own)
    offsets = upload(csr.offsets, device)
    pooled = sparse.pool(
        Matrix(offsets[:-1], offsets[1:], upload(csr.indices, device)), table, nodes.to(device), True, dtype
    )
    assert_close(pooled.cpu(), torch.cat([own, ops.aggregate(csr, rows.double())], 1).to(dtype))


@pytest.mark.parametrize(("relu", "dropout"), [(True, 0.4), (True, 0), (False, 0.7), (False, 0)])
def test_activations_have_the_cpus_mask_and_the_plain_gradient(device, relu, dropout):
    activation = Activation.with_dropout(relu, dropout, 2**61 + 5, np.arange(70)[::-1] * 1000)
    inputs = torch.randn(70, 300), torch.randn(300), torch.randn(70, 300)
    mask = ops.activate(torch.ones(70, 300), None, activation).double()
    assert (mask == 0).double().mean() == pytest.approx(dropout, abs=0.02)
    plain = lambda x, bias, addend: (x + bias + addend).clamp(min=0 if relu else -torch.inf) * mask  # noqa: E731
    got = outputs_and_gradients(lambda x, b, a: ops.activate(x, b, activation, a), inputs, device, torch.float32)
    assert_close(got, outputs_and_gradients(plain, inputs, "cpu", torch.float64), atol=1e-4, rtol=1e-5)


def test_adam_is_pytorchs_and_skips_a_flagged_step(device):
    weight = torch.randn(1500, requires_grad=True)
    optimizer, totals = torch.optim.Adam([weight], 0.1, weight_decay=0.01), torch.zeros(2).double().to(device)
    state = torch.cat([weight.detach()[None], torch.zeros(2, 1500)]).to(device)
    for step, flag in (1, 0), (2, 1), (2, 0), (3, 0):
        weight.grad = torch.randn(1500)
        gradient = torch.cat([weight.grad, torch.tensor([2.5, flag])]).to(device)
        adam_step(state, gradient, torch.tensor(rates(step, 0.1), dtype=torch.float64).to(device), totals, 0.01)
        if not flag:
            optimizer.step()
    assert_close(state[0].cpu(), weight.detach(), atol=1e-5, rtol=1e-5)
    assert totals.tolist() == [7.5, 3]


def test_a_hubs_gradient_is_added_up_in_runs(device, simulator, monkeypatch):
    indices, slopes = torch.tensor([3, 5, 5, 5, 5, 1] * 500, dtype=torch.int32), torch.randn(3000, 4)
    offsets = torch.arange(3001, device=device)
    monkeypatch.setattr(sparse, "read_rows", mock.Mock(side_effect=sparse.read_rows))
    got = sparse.pool_backward(Matrix(offsets[:-1], offsets[1:], indices.to(device)), slopes.to(device), False, 7)
    assert_close(got.cpu(), torch.zeros(7, 4).index_add(0, indices, slopes), atol=1e-3, rtol=1e-4)
    assert sparse.read_rows.call_count < 100  # Two at a time, the hub's 2,000 entries would take 1,000 turns.


def test_a_gcns_weights_are_one_kernel(device, simulator, monkeypatch):
    batches = gm.batches(range(9), 9).to(device).sample_neighbors(random_graph(90, 900), [3])
    block, layer, tensors = next(iter(batches)).blocks[0], gm.nn.GCNConv(2, 2), []
    launches = simulator.launches
    monkeypatch.setattr(simulator, "on_allocation", tensors.append)
    layer.device_adjacency(block, block.means(True))
    assert (simulator.launches - launches, len(tensors)) == (1, 2)
