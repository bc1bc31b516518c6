import numpy as np
import pytest
import torch
from torch.testing import assert_close

import graphmill as gm
from graphmill.inference.layerwise import infer_in_chunks, plan_slabs
from graphmill.layers.scaling import Scaler
from tests.graphs import dense_features, random_graph, whole_graph_model


@pytest.fixture(autouse=True)
def _many_pieces(monkeypatch):
    monkeypatch.setattr("graphmill.inference.layerwise.CHUNK_ROWS", 7)
    monkeypatch.setattr("graphmill.layers.base.CHUNK_ROWS", 7)


@pytest.mark.parametrize("kind", [gm.nn.GraphSAGE, gm.nn.GCN])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("memory", [None, 4 * 400 * 4])
@pytest.mark.parametrize(
    ("hidden", "classes", "layers", "scaling"),
    [(32, 5, 3, "none"), (8, 9, 2, "standard"), (8, 5, 1, "rows"), (24, 30, 2, "rows")],
)
def test_it_equals_the_formula_in_memory_and_on_disk(kind, sparse, memory, hidden, classes, layers, scaling, tmp_path):
    graph = random_graph(400, 3000, sparse=sparse)
    model = kind(21, hidden, classes, layers=layers, scaling=scaling, input_dropout=0.2)
    model.scaler.fit(graph.columns["feat"])
    assert memory is None or plan_slabs(model, graph, memory, True) == 4
    expected = whole_graph_model(model, graph)
    chunks = list(infer_in_chunks(model, graph, memory=memory, scratch=tmp_path, embeddings=True))
    for part, reference in ("logits", expected[-1]), ("embeddings", expected[max(0, layers - 2)]):
        assert_close(torch.tensor(np.concatenate([getattr(c, part) for c in chunks])), reference, rtol=1e-4, atol=1e-4)
    assert_close(gm.infer(model, graph, memory=memory), expected[-1], rtol=1e-4, atol=1e-4)
    assert model.training and torch.is_grad_enabled()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sparse", [False, True])
def test_a_subclass_with_its_own_forward_is_obeyed(sparse):
    class Doubled(gm.nn.GraphSAGE):
        def forward(self, blocks, x):
            return 2 * super().forward(blocks, x)

    graph, model = random_graph(sparse=sparse), Doubled(21, 32, 3, scaling="rows")
    assert_close(gm.infer(model, graph), 2 * whole_graph_model(model, graph)[-1], rtol=1e-4, atol=1e-4)


def test_a_hook_is_obeyed():
    graph, model = random_graph(), gm.nn.GCN(21, 8, 3)
    plain = gm.infer(model, graph)
    model.layers[-1].register_forward_hook(lambda layer, inputs, out: -out)
    assert_close(gm.infer(model, graph), -plain)


def test_a_short_or_overflowing_feature_table_is_an_error():
    graph, model = random_graph(), gm.nn.GCN(21, 32, 3)
    graph.columns["feat"][0] = np.inf
    with pytest.raises(gm.InputError, match="node '0' is not a finite number"):
        gm.infer(model, graph)
    graph.columns["feat"] = graph.columns["feat"][:10]
    for use in lambda: gm.infer(model, graph), lambda: gm.batches([59], 1).fetch("feat", graph=graph):
        with pytest.raises(gm.InputError, match="10 rows for 60 nodes"):
            use()


def test_too_little_memory_says_how_much_is_needed():
    with pytest.raises(gm.InputError, match=r"needs at least 6\.2 KiB"):
        gm.infer(gm.nn.GCN(21, 8, 3), random_graph(400), memory="1K")


def test_standard_scaling_leaves_a_constant_column_finite():
    table = dense_features(random_graph()).numpy() * 1000 + 5e4
    table[:, 0] = 7
    scaler = Scaler(21, "standard")
    scaler.fit(table)
    scaled = scaler.scale(table)
    np.testing.assert_allclose(scaled.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(scaled.std(0), [0] + [1] * 20, atol=1e-4)
