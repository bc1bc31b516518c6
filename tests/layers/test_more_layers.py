"""Attention, GIN, sums, maxima, edge weights, norms and residuals, against their formulas on a dense matrix."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import graphmill as gm
from graphmill.inference.layerwise import infer_in_chunks
from graphmill.layers import row_ops
from graphmill.store import EDGE, NODE, Graph, NodeSet
from tests.graphs import dense_features, make_graph, random_graph
from tests.typed_graphs import edge_set, ends_of, market

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def weighted_graph(**options):
    graph = random_graph(**options)
    graph.edges.columns["w"] = np.random.default_rng(0).integers(4, size=graph.num_edges).astype(np.float32)
    return graph


def counts_of(graph, column=None):
    (src, dst), matrix = ends_of(graph.edges), np.zeros((graph.num_nodes,) * 2, np.float32)
    np.add.at(matrix, (dst, src), graph.edges.columns[column] if column else 1)
    return torch.from_numpy(matrix)


def attention(layer, a, x):
    h = (x @ layer.weight).unflatten(1, (layer.heads, -1))
    if layer.weight_self is None:
        scores = (h * layer.attention[0]).sum(2) + (h * layer.attention[1]).sum(2)[:, None]
        scores = F.leaky_relu(scores, layer.negative_slope)
    else:
        joint = h + (x @ layer.weight_self).view_as(h)[:, None]
        scores = (F.leaky_relu(joint, layer.negative_slope) * layer.attention[0]).sum(3)
    a = a.fill_diagonal_(1) if layer.self_loops else a
    shares = (scores + a.clamp(min=1e-30).log()[:, :, None]).softmax(1) * (a > 0)[:, :, None]
    out = torch.einsum("vuh,uhc->vhc", shares, h)
    return (out.flatten(1) if layer.concat else out.mean(1)) + layer.bias


def formula(layer, graph, x):
    a, one = counts_of(graph, getattr(layer, "edge_weight", None)), torch.eye(len(x))
    degrees = a.sum(1, keepdim=True)
    if isinstance(layer, gm.nn.GATConv):
        z = attention(layer, a, x)
    elif isinstance(layer, gm.nn.GINConv):
        z = (
            (a + (1 + layer.eps) * one) @ x @ layer.weight + layer.bias
        ).relu() @ layer.second_weight + layer.second_bias
    elif isinstance(layer, gm.nn.GCNConv):
        z = (a + one) / ((degrees + 1) * (degrees + 1).T).sqrt() @ x @ layer.weight + layer.bias
    else:
        largest = torch.where(a[:, :, None] > 0, x, -torch.inf).amax(1).nan_to_num(neginf=0)
        pooled = {"mean": a / degrees.clamp(min=1e-9) @ x, "sum": a @ x, "max": largest}[layer.aggregation]
        z = x @ layer.weight_self + pooled @ layer.weight + layer.bias
    if (norm := layer.normaliser) is not None and norm.kind == "layer":
        z = F.layer_norm(z, z.shape[1:], norm.weight, norm.bias)
    elif norm is not None:
        z = F.batch_norm(z, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    z = z.relu() if layer.activation else z
    return z + x if layer.residual else z


def perturbed(module):
    with torch.no_grad():
        for tensor in [*module.parameters(), *module.buffers()]:
            tensor += 0.1 * torch.rand_like(tensor)
    return module


LAYERS = [
    ("GATConv", 36, {"heads": 2, "activation": "relu"}),
    ("GATConv", 5, {"heads": 3, "concat": False, "self_loops": False}),
    ("GATConv", 21, {"residual": True, "norm": "layer", "activation": "relu", "negative_slope": 0}),
    ("GATv2Conv", 36, {"heads": 2, "self_loops": False}),
    ("GATv2Conv", 5, {"heads": 3, "concat": False}),
    ("GINConv", 9, {"eps": 0.3, "hidden": 30, "activation": "relu"}),
    ("GINConv", 21, {"edge_weight": "w", "norm": "layer", "residual": True}),
    ("SAGEConv", 9, {"aggregation": "max", "activation": "relu"}),
    ("SAGEConv", 9, {"aggregation": "sum"}),
    ("SAGEConv", 9, {"aggregation": "sum", "edge_weight": "w"}),
    ("SAGEConv", 21, {"edge_weight": "w", "residual": True, "activation": "relu"}),
    ("GCNConv", 9, {"edge_weight": "w"}),
]


@pytest.mark.parametrize("form", ["table", "sparse", "tensor", "projected", "float64"])
@pytest.mark.parametrize(("kind", "width", "options"), LAYERS, ids=str)
def test_outputs_and_gradients_equal_the_formula(kind, width, options, form):
    torch.manual_seed(0)
    graph, reference = weighted_graph(sparse=form == "sparse"), perturbed(getattr(gm.nn, kind)(21, width, **options))
    layer, seeds = copy.deepcopy(reference), [3, 59, 3, *range(10, 40)]
    if kind != "GATv2Conv" and not layer.takes_largest:
        layer._projects_first = lambda hoods: form == "projected"
    (batch,) = gm.batches(seeds, 99).sample_neighbors(graph, [-1]).fetch("feat")
    block, whole, mine = batch.blocks[0], *(dense_features(graph).requires_grad_() for _ in range(2))
    x = batch["feat"] if form in ("table", "sparse") else mine[block.src_nodes]
    out = layer.double()(block, x.double()).float() if form == "float64" else layer(block, x)
    expected, direction = formula(reference, graph, whole)[seeds], torch.randn(len(seeds), width)
    assert_close(out, expected, **CLOSE)
    (out * direction).sum().backward()
    (expected * direction).sum().backward()
    for ours, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.float(), theirs.grad, **CLOSE)
    if isinstance(x, torch.Tensor):
        assert_close(mine.grad, whole.grad, **CLOSE)


MODELS = [
    ("GAT", {"heads": 2, "residual": True}),
    ("GATv2", {"norm": "layer"}),
    ("GIN", {"norm": "batch", "residual": True}),
    ("GraphSAGE", {"aggregation": "max", "residual": True}),
    ("GraphSAGE", {"aggregation": "sum", "edge_weight": "w", "norm": "layer"}),
    ("GCN", {"edge_weight": "w", "residual": True, "norm": "batch"}),
]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("kind", "options"), MODELS, ids=str)
def test_inference_equals_the_formula_in_memory_on_disk_and_through_forward(kind, options, sparse, monkeypatch):
    monkeypatch.setattr("graphmill.inference.layerwise.CHUNK_ROWS", 17)
    monkeypatch.setattr("graphmill.layers.base.CHUNK_ROWS", 17)
    torch.manual_seed(0)
    graph, model = weighted_graph(sparse=sparse), perturbed(getattr(gm.nn, kind)(21, 16, 3, **options))
    outputs = [dense_features(graph)]
    for layer in model.layers:
        outputs.append(formula(layer, graph, outputs[-1]))
    close = {"rtol": 1e-3, "atol": 1e-5 * outputs[-1].abs().max().item()}
    for memory in None, 4 * 60 * 4:
        chunks = list(infer_in_chunks(model, graph, memory=memory, embeddings=True))
        assert_close(torch.tensor(np.concatenate([chunk.logits for chunk in chunks])), outputs[-1], **close)
        assert_close(torch.tensor(np.concatenate([chunk.embeddings for chunk in chunks])), outputs[-2], **close)
    del graph.columns["feat"]
    model.register_forward_hook(lambda *_: None)  # So that inference calls `forward`.
    assert_close(gm.infer(model, graph, inputs=outputs[0]), outputs[-1], **close)


@pytest.mark.parametrize(("kind", "options"), MODELS[:4], ids=str)
def test_a_graph_without_edges_and_a_batch_of_one_give_finite_numbers(kind, options):
    graph = make_graph([], [], 3, feat=np.ones((3, 4), np.float32))
    model = getattr(gm.nn, kind)(4, 8, 2, **options | ({"self_loops": False} if "GAT" in kind else {}))
    (batch,) = gm.batches([1], 1).sample_neighbors(graph, [2, 2, 2]).fetch("feat")
    model(batch.blocks, batch["feat"]).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert gm.infer(model, graph).isfinite().all()


@pytest.mark.parametrize("kind", [gm.nn.GATConv, gm.nn.GATv2Conv])
def test_attention_dropout_is_unbiased_and_its_gradient_is_that_of_its_mask(kind):
    torch.manual_seed(0)
    (batch,) = gm.batches(range(20), 20).sample_neighbors(random_graph(), [5]).fetch("feat")
    block, x = batch.blocks[0], batch["feat"].tensor().requires_grad_()
    layer = kind(21, 8, heads=2, attention_dropout=0.4, negative_slope=1)  # With no kink to step over.
    with torch.no_grad():
        draws = torch.stack([layer(block, x) for _ in range(400)])
        assert (draws.mean(0) - layer.eval()(block, x)).abs().max() < 0.2 < draws.std(0).mean()

    def loss(rows):
        torch.manual_seed(1)
        return layer.train()(block, rows).square().sum()

    loss(x).backward()
    step = 0.01 * x.grad / x.grad.norm()
    assert (loss(x + step) - loss(x - step)).item() / 2 == pytest.approx((x.grad * step).sum().item(), rel=0.01)


def test_huge_scores_do_not_overflow_and_any_thread_count_gives_the_same_bits():
    graph, results = random_graph(4000, 60000, 40), []
    graph.columns["feat"][:] *= 300
    (batch,) = gm.batches(range(3000), 3000).sample_neighbors(graph, [10, 10]).fetch("feat")
    for threads in 1, 3:
        gm.set_threads(threads)
        torch.manual_seed(0)
        model = gm.nn.GAT(40, 64, 3, layers=2, attention_dropout=0.1, norm="batch")
        model(batch.blocks, batch["feat"]).sum().backward()
        results.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert results[0].isfinite().all() and torch.equal(*results)


def test_batch_norm_and_its_statistics_are_pytorchs():
    x, gain = (
        (3 + torch.randn(50, 7)).index_fill(1, torch.tensor(2), 2).requires_grad_(),
        torch.randn(7).requires_grad_(),
    )
    ours, theirs, slopes = torch.ones(2, 7), torch.ones(2, 7), torch.randn(50, 7)
    outputs = [row_ops.batch_norm(x, gain, *ours), F.batch_norm(x, *theirs, gain, training=True)]
    torch.testing.assert_close((outputs[0], ours), (outputs[1], theirs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*[torch.autograd.grad(out, [x, gain], slopes) for out in outputs], atol=1e-3, rtol=1e-4)


def test_a_samples_sum_is_scaled_up_to_the_edges_that_it_could_have_drawn():
    graph = make_graph(range(1, 11), [0] * 10, 11, feat=np.ones((11, 1), np.float32))
    graph.edges.columns["time"] = np.arange(10)
    layer = gm.nn.SAGEConv(1, 1, aggregation="sum", bias=False)
    layer.load_state_dict({"weight": torch.ones(1, 1), "weight_self": torch.zeros(1, 1)})
    for times, temporal, expected in (None, None, 10), ([6], "uniform", 6), ([6], "recent", 2):
        (batch,) = gm.batches([0], 1, times=times).sample_neighbors(graph, [2], temporal=temporal).fetch("feat")
        assert layer(batch.blocks[0], batch["feat"]).item() == expected


@pytest.mark.parametrize("weight", [None, "weight"])
def test_gcn_at_a_time_is_gcn_on_the_graph_as_it_was(weight):
    random = np.random.default_rng(0)
    (src, dst), x = random.integers(30, size=(2, 200)), random.normal(size=(30, 3)).astype(np.float32)
    columns = {"time": random.integers(10, size=200), "weight": random.random(200)}
    model, times = gm.nn.GCN(3, 4, 2, layers=2, dropout=0, edge_weight=weight), random.choice([0, 3, 7], 30)

    def graph_before(time):
        kept = columns["time"] < time
        edges = edge_set(src[kept], dst[kept], 30, **{name: column[kept] for name, column in columns.items()})
        return Graph({NODE: NodeSet(30, None, {"feat": x})}, {EDGE: edges})

    (batch,) = gm.batches(range(30), 30, times=times).sample_neighbors(graph_before(10), [-1, -1]).fetch("feat")
    expected = torch.stack([gm.infer(model, graph_before(time))[node] for node, time in enumerate(times)])
    torch.testing.assert_close(model(batch.blocks, batch["feat"]), expected)


def test_node2vec_tells_two_communities_apart():
    torch.manual_seed(0)
    src, dst = np.random.default_rng(0).integers(20, size=(2, 400)) + 20 * (np.arange(400) % 2)
    graph, model = make_graph([*src, 0, 20], [*dst, 20, 0], 40), gm.nn.Node2Vec(40, 8, window=2)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.05)
    for batch in gm.batches(np.tile(np.arange(40), 60), 40).random_walks(graph, 8, q=2):
        optimizer.zero_grad()
        model(batch["walks"]).backward()
        optimizer.step()
    nearest = torch.cdist(*[model.embedding.weight] * 2).fill_diagonal_(99).argmin(1)
    assert torch.equal(nearest // 20, torch.arange(40) // 20)


def typed_block():
    return next(iter(gm.batches([0], 1, node_type="item").sample_neighbors(market(), [2]))).blocks[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.nn.GAT(4, 10, 2), "4 heads cannot share 10"),
        (lambda: gm.nn.SAGEConv(4, 8, residual=True), "cannot join 4 to 8"),
        (lambda: gm.nn.GraphSAGE(4, 8, 2, aggregation="min"), "'mean', 'sum' or 'max'"),
        (lambda: gm.nn.SAGEConv(4, 8, aggregation="max", edge_weight="w"), "no edge weights"),
        (lambda: gm.nn.GCNConv(4, 8, edge_weight=torch.ones(3)), "name of an edge column"),
        (lambda: gm.nn.GIN(4, 8, 2, norm="group"), "'layer', 'batch' or None"),
        (lambda: gm.infer(gm.nn.GCN(21, 8, 2, edge_weight="w"), random_graph()), "no edge column 'w'"),
        (lambda: gm.infer(gm.nn.GCN(21, 8, 2), random_graph(), inputs=torch.ones(3, 21)), "a row for each of 60"),
        (lambda: gm.nn.SAGEConv(4, 8)(typed_block().relation("buys"), torch.ones(2, 4)), "joins two node types"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gm.InputError, match=message):
        build()
