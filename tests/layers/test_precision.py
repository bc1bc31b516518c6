"""Models in int16: near float32's, the same for a node in any batch, and the same by every way of inference."""

import copy

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.inference.base import InferenceOptions
from graphmill.inference.exact import exact_inference
from graphmill.inference.layerwise import infer_in_chunks
from graphmill.kernels.cpu.locality import community_order
from graphmill.sources.store import StoreSource
from tests.graphs import make_graph, random_graph

MODELS = {
    "sage": lambda: gm.nn.GraphSAGE(70, 128, 5, precision="int16"),
    "narrowing": lambda: gm.nn.GraphSAGE(300, 128, 64, precision="int16", residual=True, scaling="rows"),
    "gcn": lambda: gm.nn.GCN(70, 136, 5, precision="int16", norm="layer"),
    "gatv2": lambda: gm.nn.GATv2(70, 128, 5, heads=4, layers=2, precision="int16"),
}
each_model = pytest.mark.parametrize("name", MODELS)


def model_and_graph(name, **options):
    torch.manual_seed(0)
    model = MODELS[name]()
    return model, random_graph(300, 1500, model.layers[0].in_features, **options)


def outputs(model, graph, seeds):
    (batch,) = gm.batches(seeds, len(seeds)).sample_neighbors(graph, [-1] * len(model.layers)).fetch("feat")
    return model(batch.blocks, batch["feat"])


def distance(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


@each_model
def test_outputs_and_gradients_are_near_those_of_float32(name):
    narrow, graph = model_and_graph(name)
    gm.nn.set_precision(wide := copy.deepcopy(narrow), "fp32")
    results = []
    for model in narrow, wide:
        torch.manual_seed(1)
        out = outputs(model, graph, np.arange(200))
        out.square().sum().backward()
        results.append([out, gm.infer(model, graph), *(weight.grad for weight in model.parameters())])
    distances = [distance(*pair) for pair in zip(*results, strict=True)]
    # A unit that rounding takes across the ReLU's kink changes its whole gradient.
    assert 0 < min(distances[:2]) <= max(distances[:2]) < 4e-3 and max(distances) < 5e-2


@each_model
def test_an_answer_does_not_depend_on_its_batch(name):
    model, graph = model_and_graph(name)
    everyone = gm.infer(model.eval(), graph)
    for seeds in [17], [3, 17, 250], np.arange(300):
        torch.testing.assert_close(outputs(model, graph, seeds), everyone[seeds], rtol=0, atol=2e-6)


@each_model
@pytest.mark.parametrize("sparse", [False, True])
def test_every_way_of_inference_gives_the_same_bits(name, sparse, tmp_path, monkeypatch):
    model, graph = model_and_graph(name, sparse=sparse)
    monkeypatch.setattr("graphmill.inference.layerwise.CHUNK_ROWS", 37)

    def chunked(**options):
        chunks = list(infer_in_chunks(model, graph, embeddings=True, **options))
        return [np.concatenate([getattr(chunk, part) for chunk in chunks]) for part in ("logits", "embeddings")]

    wanted, few = chunked(), np.array([4, 90, 299])
    np.testing.assert_equal(chunked(memory=300 * 4 * 32, scratch=tmp_path), wanted)
    engine = exact_inference(model, StoreSource(graph), InferenceOptions(only=few), layers=len(model.layers))
    (chunk,) = engine.chunks(graph.node_type(None), embeddings=True)
    np.testing.assert_equal([chunk.logits, chunk.embeddings], [rows[few] for rows in wanted])

    orders = []
    monkeypatch.setattr("graphmill.inference.layerwise._ORDER_FROM_BYTES", 0)
    monkeypatch.setattr("graphmill.inference.layerwise._ORDER_FROM_DEGREE", 0)
    shuffled = np.random.default_rng(0).permutation(300).astype(np.int32)
    monkeypatch.setattr("graphmill.inference.layerwise.community_order", lambda *_: orders.append(1) or shuffled)
    np.testing.assert_equal([*chunked(), gm.infer(model, graph).numpy()], [*wanted, wanted[0]])
    assert len(orders) == 2


@pytest.mark.parametrize("options", [{}, {"aggregation": "max"}])
def test_a_layer_that_was_replaced_gets_the_rows_that_a_batch_would_give_it(options):
    model, graph = gm.nn.GraphSAGE(70, 128, 128, layers=2, precision="int16"), random_graph(300, 1500, 70)
    model.layers[-1] = gm.nn.SAGEConv(128, 4, **options)
    torch.testing.assert_close(gm.infer(model, graph), outputs(model.eval(), graph, np.arange(300)), rtol=0, atol=1e-5)


def test_the_order_keeps_communities_together_and_is_none_without_them():
    random, count = np.random.default_rng(0), 20_000
    members, dst = random.permutation(count).reshape(40, -1), np.repeat(np.arange(count), 20)
    community = np.argsort(members.ravel()) // members.shape[1]
    src = members[community[dst], random.integers(members.shape[1], size=len(dst))]
    edges = make_graph(src, dst, count).edges
    order = community_order(edges.offsets, edges.sources)
    assert np.array_equal(np.sort(order), np.arange(count))
    assert (np.diff(community[order]) == 0).mean() > 0.6  # By chance it is 0.025.
    star = make_graph(dst * 0, dst, count).edges
    assert community_order(star.offsets, star.sources) is None


def test_an_unknown_precision_is_refused():
    with pytest.raises(gm.InputError, match="precision='bf16' is not known"):
        gm.nn.SAGEConv(4, 4, precision="bf16")
