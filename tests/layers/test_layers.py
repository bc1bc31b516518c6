import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import graphmill as gm
from graphmill.nn import GCNConv, SAGEConv
from tests.graphs import dense_features, learnable_graph, make_graph, random_graph, whole_graph_layer

LAYERS = pytest.mark.parametrize("kind", [SAGEConv, GCNConv])


def one_batch(graph, seeds, fanout, seed=0):
    (batch,) = gm.batches(seeds, len(seeds), seed=seed).sample_neighbors(graph, fanout).fetch("feat")
    return batch


def gradients(out, inputs):
    return torch.autograd.grad((out * torch.linspace(-1, 1, out.numel()).view_as(out)).sum(), inputs)


@LAYERS
@pytest.mark.parametrize("given", ["rows", "sparse rows", "tensor", "float64"])
@pytest.mark.parametrize(
    ("outputs", "options"), [(2, {}), (3, {"activation": "relu"}), (40, {"activation": "relu"}), (40, {"bias": False})]
)
def test_output_and_gradients_follow_the_formula(kind, given, outputs, options):
    """The narrow layers multiply before they aggregate, and the wide ones after."""
    graph, seeds = random_graph(sparse=given == "sparse rows"), [*range(20, 60), 20]
    torch.manual_seed(0)
    dtype = torch.float64 if given == "float64" else torch.float32
    layer, table = kind(21, outputs, **options).to(dtype), dense_features(graph).to(dtype).requires_grad_()
    if layer.bias is not None:
        torch.nn.init.normal_(layer.bias)
    batch = one_batch(graph, seeds, [-1])
    (block,) = batch.blocks
    assert layer._projects_first(block.host) == (outputs < 21)
    out = layer(block, batch["feat"] if "rows" in given else table[block.src_nodes])
    expected = whole_graph_layer(layer, graph, table)[seeds]
    assert_close(out, expected, rtol=1e-4, atol=1e-5)
    inputs = [*layer.parameters(), *([] if "rows" in given else [table])]
    assert_close(gradients(out, inputs), gradients(expected, inputs), rtol=1e-4, atol=1e-4)


@LAYERS
@pytest.mark.parametrize("activation", ["relu", None])
@pytest.mark.parametrize("outputs", [3, 40])
@pytest.mark.parametrize("input_needs_gradient", [False, True])
def test_gradients_pass_through_the_dropout_mask(kind, activation, outputs, input_needs_gradient):
    graph = random_graph()
    torch.manual_seed(0)
    layer = kind(21, outputs, activation=activation, dropout=0.3)
    table = dense_features(graph).requires_grad_(input_needs_gradient)
    (block,) = one_batch(graph, range(60), [-1]).blocks
    out, plain = layer(block, table), whole_graph_layer(layer, graph, table)
    assert 0.15 < (out == 0)[plain != 0].float().mean() < 0.45
    expected = plain * (out != 0) / 0.7
    assert_close(out, expected, rtol=1e-4, atol=1e-5)
    inputs = [*layer.parameters(), *[table] * input_needs_gradient]
    assert_close(gradients(out, inputs), gradients(expected, inputs), rtol=1e-4, atol=1e-4)
    assert_close(layer.eval()(block, table), plain, rtol=1e-4, atol=1e-5)


@LAYERS
def test_input_dropout_is_the_same_on_sparse_and_dense_features(kind):
    graph, layer = random_graph(sparse=True), kind(21, 8, input_dropout=0.5)
    batch = one_batch(graph, range(10), [3])
    outputs = []
    for seed, x in (1, batch["feat"]), (1, dense_features(graph)[batch.blocks[0].src_nodes]), (2, batch["feat"]):
        torch.manual_seed(seed)
        outputs.append(layer(batch.blocks[0], x))
    assert_close(outputs[0], outputs[1], rtol=1e-4, atol=1e-5)
    assert not torch.allclose(outputs[0], outputs[2])


@LAYERS
def test_sampling_is_unbiased(kind):
    graph, layer = random_graph(), kind(21, 4)
    batches = [one_batch(graph, range(60), [3], seed) for seed in range(400)]
    mean = torch.stack([layer(batch.blocks[0], batch["feat"]) for batch in batches]).mean(0)
    assert_close(mean, whole_graph_layer(layer, graph, dense_features(graph)), rtol=0, atol=0.15)


@LAYERS
def test_a_graph_without_edges_gives_no_nan(kind):
    graph, layer = make_graph([], [], 5, feat=np.ones((5, 3), np.float32)), kind(3, 4)
    batch = one_batch(graph, [0, 4], [10])
    own = layer.weight if kind is GCNConv else layer.weight_self
    assert_close(layer(batch.blocks[0], batch["feat"]), torch.ones(2, 3) @ own)


def test_rows_that_were_changed_in_place_count_as_changed():
    layer, batch = SAGEConv(21, 40), one_batch(random_graph(), [1, 2], [3])
    batch["feat"].zero_()
    assert not layer(batch.blocks[0], batch["feat"]).any()


def test_rows_can_be_given_a_gradient():
    layer, batch = SAGEConv(21, 40), one_batch(random_graph(), [1, 2], [3])
    batch["feat"].requires_grad = True
    layer(batch.blocks[0], batch["feat"]).sum().backward()
    assert batch["feat"].grad.any()


def test_the_wrong_block_or_width_is_explained():
    batch = one_batch(random_graph(), [1, 2], [3, 3])
    for layer, block in (SAGEConv(21, 4), batch.blocks[1]), (SAGEConv(20, 4), batch.blocks[0]):
        with pytest.raises(gm.InputError, match="got rows of shape"):
            layer(block, batch["feat"])


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = SAGEConv(12, 16), torch.nn.LayerNorm(16), GCNConv(16, 3)

    def forward(self, blocks, x):
        return self.second(blocks[1], F.gelu(self.norm(self.first(blocks[0], x).relu_())))


def test_a_users_own_module_and_loop():
    graph = learnable_graph()
    torch.manual_seed(0)
    model = Own()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    batches = gm.batches(graph.splits["train"], 64, shuffle=True).sample_neighbors(graph, [5, 5])
    for _ in range(5):
        for batch in batches.fetch("feat", "label").prefetch(1):
            optimizer.zero_grad()
            F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"]).backward()
            optimizer.step()
    logits, test = gm.infer(model, graph), graph.splits["test"]
    assert (logits.argmax(1).numpy() == graph.columns["label"].codes)[test].mean() > 0.9
    assert model.training
    batch = one_batch(graph, test, [-1, -1])
    assert_close(logits[test], copy.deepcopy(model)(batch.blocks, batch["feat"]), rtol=1e-4, atol=1e-4)
