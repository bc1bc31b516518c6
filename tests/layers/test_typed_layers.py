"""The typed layers and their inference, against their formulas on dense matrices."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import graphmill as gm
from graphmill.models.gnn.typed_stacks import TypedGAT
from graphmill.sampling.rows import dense_rows
from tests.graphs import random_graph
from tests.typed_graphs import ends_of, market

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
WIDTHS = {"user": 7, "item": 40, "shop": 50}
MODELS = [
    (gm.nn.RGCN, {}),
    (gm.nn.RGCN, {"bases": 2, "norm": "layer", "residual": True}),
    (gm.nn.TypedGraphSAGE, {"edge_weight": "weight"}),
    (gm.nn.TypedGraphSAGE, {"aggregation": "sum"}),
    (gm.nn.TypedGraphSAGE, {"aggregation": "max", "norm": "layer"}),
    (TypedGAT, {}),
    (TypedGAT, {"v2": True, "norm": "layer", "residual": True}),
]


def attended(layer, at, a, h, own):
    """`a` counts the edges from each source to each target."""
    h, own = (rows.unflatten(1, (layer.heads, -1)) for rows in (h, own))
    vectors = layer.attention[at]
    if layer.v2:
        scores = (F.leaky_relu(h + own[:, None], 0.2) * vectors[0]).sum(3)
    else:
        scores = F.leaky_relu((h * vectors[0]).sum(2) + (own * vectors[1]).sum(2)[:, None], 0.2)
    return torch.einsum("vuk,ukw->vkw", F.normalize(a[:, :, None] * scores.exp(), 1, eps=1e-30), h).flatten(1)


def formula(layer, graph, x):
    out = {kind: x[kind] @ layer.weight_self[at] + layer.bias[at] for at, kind in enumerate(layer.node_types)}
    for at, (name, (source, target)) in enumerate(layer.edge_types.items()):
        edges, a = graph.edge_sets[name], np.zeros((len(x[target]), len(x[source])), np.float32)
        np.add.at(a, ends_of(edges)[::-1], edges.columns.get(layer.edge_weight, 1))
        a, rows = torch.from_numpy(a), x[source]
        if isinstance(layer, gm.nn.TypedGATConv):
            own = x[target] @ layer.weight_self[layer.node_types.index(target)]
            out[target] = out[target] + attended(layer, at, a, rows @ layer.weight[at], own) / 2
            continue
        largest = torch.where(a[:, :, None] > 0, rows, -torch.inf).amax(1).nan_to_num(neginf=0)
        pooled = {"mean": F.normalize(a, 1) @ rows, "sum": a @ rows, "max": largest}[layer.aggregation]
        if isinstance(layer, gm.nn.TypedSAGEConv):
            weight = layer.weight[at] / 2  # Two edge types lead to users, and two to items.
        elif layer.mixture is None:
            weight = layer.weight[at]
        else:
            bases = next(bases for bases in layer.weight if bases.shape[1] == rows.shape[1])
            weight = (layer.mixture[at, :, None, None] * bases).sum(0)
        out[target] = out[target] + pooled @ weight
    for kind, norm in zip(layer.node_types, layer.normalisers, strict=False):
        out[kind] = F.layer_norm(out[kind], norm.weight.shape, norm.weight, norm.bias)
    return {kind: (z.relu() if layer.activation else z) + (x[kind] if layer.residual else 0) for kind, z in out.items()}


def every_layer(model, graph, shops):
    tables = {kind: nodes.columns["feat"] for kind, nodes in graph.node_sets.items() if nodes.columns}
    outputs = [
        {kind: dense_rows(graph, table, np.arange(len(table), dtype=np.int32)) for kind, table in tables.items()}
    ]
    outputs[0]["shop"] = shops
    for layer in model.layers:
        outputs.append(formula(layer, graph, outputs[-1]))
    return outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "options"), MODELS, ids=str)
def test_outputs_and_gradients_equal_the_formula_with_dense_sparse_and_learned_rows(kind, options, dtype):
    torch.manual_seed(0)
    graph, seeds, shops = market(), [4, 19, 4, 0], torch.randn(3, 50, requires_grad=True)
    reference = kind(graph, WIDTHS, 8, 3, layers=3, dropout=0, **options)
    model, learned = copy.deepcopy(reference).to(dtype), shops.detach().to(dtype).requires_grad_()
    (batch,) = gm.batches(seeds, 4, node_type="user").sample_neighbors(graph, [-1] * 3).fetch_by_type("feat")
    out = model(batch.blocks, batch["feat"] | {"shop": learned[batch.blocks[0].src_nodes_of("shop")]})
    expected, direction = every_layer(reference, graph, shops)[-1]["user"][seeds], torch.randn(4, 3)
    assert out["item"].shape == (0, 3)
    assert_close(out["user"].float(), expected, **CLOSE)
    (out["user"] * direction).sum().backward()
    (expected * direction).sum().backward()
    assert learned.grad.abs().sum() > 0
    for ours, theirs in zip([learned, *model.parameters()], [shops, *reference.parameters()], strict=True):
        pair = [torch.zeros(one.shape) if one.grad is None else one.grad.float() for one in (ours, theirs)]
        assert_close(*pair, rtol=2e-4, atol=2e-5 * (1 + pair[1].abs().max().item()))


@pytest.mark.parametrize(("kind", "options"), MODELS, ids=str)
def test_inference_equals_the_formula(kind, options, monkeypatch):
    monkeypatch.setattr("graphmill.layers.base.CHUNK_ROWS", 7)
    torch.manual_seed(0)
    graph, shops = market(), torch.randn(3, 50)
    model = kind(graph, WIDTHS, 8, 3, layers=3, input_dropout=0.3, **options)
    expected = every_layer(model, graph, shops)
    assert_close(gm.infer_by_type(model, graph, {"shop": shops}), expected[-1], **CLOSE)
    assert_close(gm.infer_by_type(model, graph, {"shop": shops.numpy()}, hidden=True), expected[-2], **CLOSE)
    assert model.training


def test_each_head_attends_for_itself():
    torch.manual_seed(0)
    graph, shops = market(), torch.randn(3, 50)
    model = TypedGAT(graph, WIDTHS, 12, 6, heads=3)
    assert_close(gm.infer_by_type(model, graph, {"shop": shops}), every_layer(model, graph, shops)[-1], **CLOSE)


def test_on_a_graph_of_one_type_it_is_graphsage():
    graph, plain = random_graph(), gm.nn.SAGEConv(21, 5)
    typed = gm.nn.RGCNConv({"edge": ("node", "node")}, 21, 5)
    typed.load_state_dict({f"{name}.0": value for name, value in plain.state_dict().items()})
    (batch,) = gm.batches(range(9), 9).sample_neighbors(graph, [3]).fetch_by_type("feat")
    assert_close(typed(batch.blocks[0], batch["feat"])["node"], plain(batch.blocks[0], batch["feat"]["node"]))


def test_edge_types_with_nothing_sampled_add_nothing():
    graph, layer = market(), gm.nn.RGCNConv(market(), WIDTHS, 3)
    (batch,) = gm.batches([1], 1, node_type="user").sample_neighbors(graph, [0]).fetch_by_type("feat")
    own = batch["feat"]["user"].tensor() @ layer.weight_self[layer.node_types.index("user")]
    assert_close(layer(batch.blocks[0], batch["feat"])["user"], own)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: gm.nn.RGCN(g, {"user": 7}, 8, 3), "no width for item, shop"),
        (lambda g: gm.infer_by_type(gm.nn.RGCN(g, WIDTHS, 8, 3), g), "no rows for 'shop'"),
        (lambda g: gm.infer_by_type(gm.nn.RGCN(g, 50, 8, 3), g, {"shop": torch.ones(3, 50)}), "match the widths"),
        (lambda g: gm.infer_by_type(gm.nn.RGCN(g, WIDTHS, 8, 3), g, {"shop": torch.ones(2, 50)}), "each of 3"),
        (lambda g: gm.infer_by_type(gm.nn.RGCN(g, WIDTHS, 8, 3), random_graph()), "without the node type 'node'"),
        (lambda g: gm.infer(gm.nn.RGCN(g, WIDTHS, 8, 3), g), "infer_by_type"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gm.InputError, match=message):
        build(market())
