"""Users' own modules and loops on the GPU, against the same on the CPU."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import graphmill as gm
from graphmill.kernels.gpu.device import precision
from graphmill.sampling.device.block import SampledBlock
from tests.graphs import learnable_graph, random_graph

GRAPH = random_graph(70, 500, 9)
MODELS = {
    "sage": lambda: gm.nn.GraphSAGE(9, 8, 3, scaling="rows"),
    "sums": lambda: gm.nn.GraphSAGE(9, 8, 3, aggregation="sum", norm="layer", residual=True, input_dropout=0.2),
    "gcn": lambda: gm.nn.GCN(9, 12, 3),
    "gin": lambda: gm.nn.GIN(9, 8, 3, eps=0.3),
    "largest": lambda: gm.nn.GraphSAGE(9, 8, 3, aggregation="max"),
    "gat": lambda: gm.nn.GAT(9, 8, 3, heads=2),
    "gatv2": lambda: gm.nn.GATv2(9, 8, 3, heads=2),
}


def pipelines(device, graph=GRAPH, fanout=(2, 3, 2), pinned=None, **options):
    """On the CPU, sampled on the GPU, and moved there at the end."""
    seeds = gm.batches(range(25), 10, shuffle=True, seed=4)
    sampled = lambda start: start.sample_neighbors(graph, fanout, **options).fetch("feat", "label")  # noqa: E731
    return sampled(seeds), sampled(seeds.to(device, pinned=pinned)), sampled(seeds).to(device)


def gradients(model, batch):
    torch.manual_seed(1)
    logits = model(batch.blocks, batch["feat"])
    found = torch.autograd.grad(F.cross_entropy(logits.float(), batch["label"]), list(model.parameters()))
    return [tensor.detach().float().cpu() for tensor in (logits, *found)]


@pytest.mark.parametrize(
    "options", [{}, {"pinned": True}, {"fanout": [-1, 2]}, {"labor": True}, {"graph": random_graph(sparse=True)}]
)
def test_batches_are_the_cpus_wherever_they_are_made(device, options):
    on_cpu, on_gpu, moved = pipelines(device, **options)
    for expected, *others in zip(on_cpu.epoch(1, 1), on_gpu.epoch(1, 1), moved.prefetch(2).epoch(1, 1), strict=True):
        assert isinstance(others[0].blocks[0], SampledBlock) == (not options.keys() & {"fanout", "labor"})
        for batch in others:
            assert batch.seeds.device == batch["label"].device == batch["feat"][:].device == device
            assert_close([batch["feat"].cpu(), batch["label"].cpu()], [expected["feat"][:], expected["label"]])
            for block, wanted in zip(batch.blocks, expected.blocks, strict=True):
                for name in "src_nodes", "dst_nodes", "edge_index", "edge_ids":
                    assert torch.equal(getattr(block, name).cpu(), getattr(wanted, name))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_cpus_output_gradients_and_inference(device, name):
    model = MODELS[name]()
    there = copy.deepcopy(model).to(device)
    expected, *others = (next(batches.epoch(0)) for batches in pipelines(device))
    for batch in others:
        assert_close(gradients(there, batch), gradients(model, expected), atol=1e-4, rtol=1e-4)
    assert_close(gm.infer(there, GRAPH).cpu(), gm.infer(model, GRAPH), atol=1e-3, rtol=1e-4)


class Own(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.first, self.second = gm.nn.SAGEConv(12, 16, activation="relu"), gm.nn.GCNConv(16, 3)
        self.norm = norm(16)

    def forward(self, blocks, x):
        return self.second(blocks[1], self.norm(self.first(blocks[0], x)))


def stepper(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, foreach=False)

    def step(batch):
        loss = F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step.calls += 1
        return {"loss": loss}

    step.calls = 0
    return step


def test_a_captured_step_of_ones_own_is_the_ordinary_one(device):
    graph, model = learnable_graph(100), Own()
    there = copy.deepcopy(model).to(device)
    on_cpu, on_gpu, _ = pipelines(device, graph, [3, 2])
    ordinary, captured = gm.capture(stepper(model), on_cpu), gm.capture(step := stepper(there), on_gpu)
    got, expected = ([one["loss"] for _ in range(4) for one in steps] for steps in (captured, ordinary))
    assert_close([loss.cpu() for loss in got], expected, atol=1e-4, rtol=1e-4)
    assert step.calls == 6  # Of 12 steps: two rehearsals and a recording, for each size of batch.
    assert_close(gm.infer(there, graph).cpu(), gm.infer(model, graph), atol=1e-3, rtol=1e-3)


def test_a_replay_draws_new_dropout_masks_and_never_waits(device, simulator):
    model, steps = gm.nn.GraphSAGE(9, 8, 3, layers=1, input_dropout=0.5).to(device), gm.batches([5], 1).to(device)
    steps = steps.sample_neighbors(GRAPH, [100]).fetch("feat")
    captured = gm.capture(lambda batch: model(batch.blocks, batch["feat"]), steps)
    outputs = [logits for _ in range(3) for logits in captured]
    waits = simulator.waits
    outputs += [logits for _ in range(3) for logits in captured]
    assert simulator.waits == waits
    assert len({tuple(logits[0].tolist()) for logits in outputs}) == 6


@pytest.mark.parametrize(
    ("model", "message"),
    [(lambda: Own(nn.BatchNorm1d), "batch norm"), (lambda: gm.nn.GAT(12, 8, 3, layers=2), "no GPU kernel")],
)
def test_what_padding_would_spoil_is_refused(device, model, message):
    with pytest.raises(gm.InputError, match=message):
        next(iter(gm.capture(stepper(model().to(device)), pipelines(device, learnable_graph(100), [3, 2])[1])))


def test_a_seed_that_a_stage_made_up_never_reaches_a_kernel(device):
    def spoil(batch):
        batch.seeds = batch.seeds + 1000

    with pytest.raises(gm.InputError, match="has no node 1000"):
        next(iter(gm.batches([0], 1).to(device).map(spoil).sample_neighbors(GRAPH, [2])))


def test_a_numbering_that_fails_halfway_does_not_spoil_the_next(device):
    on_cpu, on_gpu, _ = pipelines(device)
    with (
        mock.patch.object(torch.Tensor, "cumsum", side_effect=torch.cuda.OutOfMemoryError),
        pytest.raises(RuntimeError),
    ):
        next(on_gpu.epoch(1))
    assert torch.equal(*(next(batches.epoch(0)).blocks[0].src_nodes.cpu() for batches in (on_gpu, on_cpu)))


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "fp32_precision"), reason="PyTorch has it from 2.9 on")
def test_a_programs_own_choice_of_tf32_is_set_aside_and_comes_back(request):
    products = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    with precision("fp32"):
        assert products.fp32_precision == "ieee"
    assert products.fp32_precision == "tf32"
