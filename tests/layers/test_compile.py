"""Under torch.compile the layers are custom operators, and give what they give without it."""

import copy
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import graphmill as gm
from tests.graphs import random_graph

# "inductor", the default of torch.compile, takes half a minute for its first C++.
BACKEND = os.environ.get("GRAPHMILL_TEST_BACKEND", "aot_eager_decomp_partition")
GRAPH = random_graph(200, 1500, 21)
MODELS = {
    "sage": lambda: gm.nn.GraphSAGE(21, 128, 3, layers=2, scaling="rows"),
    "sage max": lambda: gm.nn.GraphSAGE(21, 16, 3, layers=2, aggregation="max", norm="batch"),
    "gcn": lambda: gm.nn.GCN(21, 16, 3, layers=2, input_dropout=0.2),
    "gat": lambda: gm.nn.GAT(21, 16, 3, layers=2, attention_dropout=0.3),
    "gatv2": lambda: gm.nn.GATv2(21, 16, 3, layers=2),
    "gin": lambda: gm.nn.GIN(21, 16, 3, layers=2, norm="layer"),
    "gcn_ns": lambda: gm.nn.SampledGCN(21, 16, 3, layers=2),
    "gcn_cv": lambda: gm.nn.ControlVariateGCN(21, 16, 3, layers=3),
}


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    torch.compiler.reset()


def batches(graph=GRAPH):
    return gm.batches(np.arange(100), 40).sample_neighbors(graph, [4, 4]).fetch("feat")


def assert_same(model, pipeline, **options):
    """In training, with the same dropout, on batches of several sizes; and then in evaluation."""
    twin = copy.deepcopy(model)
    for one in (model, twin) if hasattr(model, "prepare") else ():
        one.prepare(GRAPH)
    compiled = torch.compile(twin, **{"backend": BACKEND, "fullgraph": True, "dynamic": True} | options)

    def run(module, batch):
        torch.manual_seed(batch.step)
        out = module(batch.blocks, batch["feat"])
        return torch.cat(list(out.values())) if isinstance(out, dict) else out

    for ours, theirs in zip(pipeline.epoch(0), pipeline.epoch(0), strict=True):
        outputs = run(model, ours), run(compiled, theirs)
        torch.testing.assert_close(*outputs)
        for out in outputs:
            out.square().sum().backward()
        for first, second in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(torch.zeros_like(first) if first.grad is None else first.grad, second.grad)
    assert any(one.grad.any() for one in twin.parameters())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())  # with a norm's running statistics
    with torch.no_grad():
        torch.testing.assert_close(run(model.eval(), ours), run(compiled.eval(), theirs))


@pytest.mark.parametrize("name", MODELS)
def test_a_built_in_model_compiles_whole_and_gives_its_outputs_and_gradients(name):
    assert_same(MODELS[name](), batches())


def test_sparse_features_stay_lazy():
    assert_same(MODELS["gcn"](), batches(random_graph(200, 1500, 21, sparse=True)))


@pytest.mark.parametrize("kind", [gm.nn.RGCN, gm.nn.TypedGraphSAGE])
def test_typed_models(kind):
    rng = np.random.default_rng(0)
    nodes = {name: {"id": np.arange(50), "x": rng.normal(size=50), "z": rng.normal(size=50)} for name in "ab"}
    graph = gm.from_arrow(
        {("a", "to", "b"): dict(zip(("src", "dst"), rng.integers(50, size=(2, 300)), strict=True))}, nodes
    )
    pipeline = gm.batches(np.arange(50), 20, node_type="a").sample_neighbors(graph, [3, 3]).fetch_by_type("feat")
    assert_same(kind(graph, 2, 8, 3), pipeline)


class Twice(torch.nn.Module):
    """Two calls that differ in their dropout alone, and an output that is changed in place."""

    def __init__(self):
        super().__init__()
        self.first = gm.nn.SAGEConv(21, 16, activation="relu", dropout=0.5)
        self.second, self.out = gm.nn.GINConv(16, 16, activation="relu"), torch.nn.Linear(16, 3)

    def forward(self, blocks, x):
        h = self.first(blocks[0], x) - 2 * self.first(blocks[0], x)
        return self.out(self.second(blocks[1], h).tanh() + h[: blocks[1].num_dst])


def test_layers_among_pytorchs_own():
    assert_same(Twice(), batches())


class ReadsRowsAndEdges(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv = torch.nn.Linear(21, 8), gm.nn.GCNConv(8, 8)

    def forward(self, blocks, x):
        h = self.conv(blocks[0], self.first(x) + x[:, :8] / len(x))
        sources, targets = blocks[1].edge_index
        return h[: blocks[1].num_dst].index_add(0, targets, h[sources]) / blocks[1].num_src


def test_what_has_no_operator_breaks_the_graph_and_is_right():
    assert_same(ReadsRowsAndEdges(), batches(), fullgraph=False, dynamic=None)


def test_new_batches_compile_nothing_and_leave_nothing_behind():
    from graphmill.layers import operators

    graphs = []
    model = torch.compile(MODELS["gcn"](), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for batch in batches():
        model(batch.blocks, batch["feat"])  # No backward pass follows.
    gc.collect()
    assert len(graphs) == 1 and "graphmill.layers" in graphs[0].code and not operators._tapes
    torch.testing.assert_close(gm.infer(model, GRAPH), gm.infer(model._orig_mod, GRAPH))


def test_eager_layers_do_not_load_the_compiler():
    code = (
        "import sys, graphmill as gm; from tests.graphs import random_graph\n"
        "(batch,) = gm.batches([0], 1).sample_neighbors(random_graph(), [2]).fetch('feat')\n"
        "gm.nn.GCN(21, 4, 3, layers=1)(batch.blocks, batch['feat'].tensor()).sum().backward()\n"
        "assert not {'torch._dynamo', 'graphmill.layers.operators'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
